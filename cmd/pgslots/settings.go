package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/pgslots"
)

func settingsFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "queue-timeout", Usage: "end a wait after this `duration`, such as 30s or 5min; none waits for ever"},
		&cli.StringFlag{Name: "max-waiting", Usage: "refuse newcomers once this `number` wait; none sets no bound"},
		&cli.StringFlag{Name: "idle-timeout", Usage: "disconnect a holder idle in its transaction for this `duration`; none never does"},
		&cli.BoolFlag{Name: "observe", Usage: "let everyone through, and show who would have waited; --observe=false enforces the limit"},
	}
}

// configureFunc is pgslots.SetRoleLimit or one of its kin.
type configureFunc func(context.Context, pgslots.Querier, string, pgslots.Settings) error

// configure applies the limit, if it is not nil, and the flags to the role or queue that is the first argument.
func configure(ctx context.Context, cmd *cli.Command, conn *pgx.Conn, apply configureFunc, limit *string) error {
	var settings pgslots.Settings
	var errs [4]error
	settings.ActiveLimit, errs[0] = quantity.Count("the limit", limit)
	settings.MaxWaiting, errs[1] = quantity.Count("--max-waiting", flagValue(cmd, "max-waiting"))
	settings.QueueTimeout, errs[2] = quantity.Duration(ctx, conn, "--queue-timeout", flagValue(cmd, "queue-timeout"))
	settings.IdleTimeout, errs[3] = quantity.Duration(ctx, conn, "--idle-timeout", flagValue(cmd, "idle-timeout"))
	if err := errors.Join(errs[:]...); err != nil {
		return usagef(cmd, "%w", err)
	}
	if cmd.IsSet("observe") {
		settings.Observe = new(cmd.Bool("observe"))
	}
	if settings == (pgslots.Settings{}) {
		return usagef(cmd, "give at least one setting to change")
	}
	name := argument(cmd, 0)
	if err := apply(ctx, conn, name, settings); err != nil {
		return err
	}

	status, err := pgslots.ReadStatus(ctx, conn)
	for _, q := range status.Queues {
		if q.Name == name {
			fmt.Printf("Queue %s: limit %s, queue timeout %s, max waiting %s, idle timeout %s.\n", display.Text(q.Name),
				display.Count(q.ActiveLimit), display.Timeout(q.QueueTimeout), display.Count(q.MaxWaiting), display.Timeout(q.IdleTimeout))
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

func flagValue(cmd *cli.Command, name string) *string {
	if !cmd.IsSet(name) {
		return nil
	}
	return new(cmd.String(name))
}

var spelledUnit = regexp.MustCompile(`\s*(ms|[smh])(ec(ond)?s?|in(ute)?s?|(ou)?rs?)?\s*`)

// positiveDuration reads one of the program's own timings, for which there may be no server to ask.
func positiveDuration(cmd *cli.Command, flag string) (time.Duration, error) {
	d, err := time.ParseDuration(spelledUnit.ReplaceAllString(strings.ToLower(strings.TrimSpace(cmd.String(flag))), "$1"))
	if err != nil || d <= 0 {
		return 0, usagef(cmd, "--%s must be a duration above zero, with its unit, such as 500ms, 30s or 5min", flag)
	}
	return d, nil
}
