package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/policy"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/pgslots"
)

const limitFlag = "active-limit"

// settingsFlags leaves the limit out for the commands that take it as an argument.
func settingsFlags(withLimit bool) (flags []cli.Flag) {
	for _, s := range policy.QueueSettings {
		if s.IsSwitch() {
			flags = append(flags, &cli.BoolFlag{Name: s.Flag(), Usage: s.Usage})
		} else if withLimit || s.Flag() != limitFlag {
			flags = append(flags, &cli.StringFlag{Name: s.Flag(), Usage: s.Usage})
		}
	}
	return flags
}

// configure calls an SQL function with the flags, for the role or queue that is the first argument. A second is its limit.
func configure(function string) cli.ActionFunc {
	return connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
		return applyFlags(ctx, cmd, conn, function)
	})
}

func applyFlags(ctx context.Context, cmd *cli.Command, conn *pgx.Conn, function string) error {
	name := argument(cmd, 0)
	change := policy.NewChange(name)
	var errs []error
	for _, s := range policy.QueueSettings {
		switch {
		case s.Flag() == limitFlag && cmd.NArg() > 1:
			errs = append(errs, change.Set(ctx, conn, s, "the limit", argument(cmd, 1)))
		case !cmd.IsSet(s.Flag()):
		case cmd.Value(s.Flag()) == "":
			// An unset shell variable must not take a setting away.
			errs = append(errs, fmt.Errorf("--%s is empty; give a value, or none", s.Flag()))
		default:
			errs = append(errs, change.Set(ctx, conn, s, "--"+s.Flag(), fmt.Sprint(cmd.Value(s.Flag()))))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return usagef(cmd, "%w", err)
	}
	if change.IsEmpty() {
		return usagef(cmd, "give at least one setting to change")
	}
	if err := change.Make(ctx, conn, function); err != nil {
		return err
	}

	status, err := pgslots.ReadStatus(ctx, conn)
	for _, q := range status.Queues {
		if q.Name == name {
			fmt.Printf("Queue %s: limit %s, queue timeout %s, max waiting %s, idle timeout %s.\n", display.Text(q.Name),
				display.Count(q.ActiveLimit), display.Timeout(q.QueueTimeout), display.Count(q.MaxWaiting),
				display.Text(strings.Join(append([]string{display.Timeout(q.IdleTimeout)}, policy.InUse(q)...), ", ")))
			if mode := display.Mode(q); mode != "" {
				fmt.Printf("The limit is not in force: the queue is %s.\n", mode)
			}
		}
	}
	if err == nil {
		warnIfOff(status)
	}
	return err
}

func keyFlag() cli.Flag {
	return &cli.StringFlag{Name: "key", Usage: "take turns under this `key`, in a queue that has keys"}
}

// positiveDuration reads one of the program's own timings, for which there may be no server to ask.
func positiveDuration(cmd *cli.Command, flag string) (time.Duration, error) {
	d, err := quantity.Span(cmd.String(flag))
	if err != nil || d <= 0 {
		return 0, usagef(cmd, "--%s must be a duration above zero, with its unit, such as 500ms, 30s or 5min", flag)
	}
	return d, nil
}

// durationFlags says where each flag's value goes.
type durationFlags map[string]*time.Duration

// optionalDurations reads those of the flags that were given.
func optionalDurations(cmd *cli.Command, flags durationFlags) (err error) {
	for flag, value := range flags {
		if cmd.IsSet(flag) && err == nil {
			*value, err = positiveDuration(cmd, flag)
		}
	}
	return err
}
