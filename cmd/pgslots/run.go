package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/supervise"
	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// The codes of timeout(1) and env(1), which leave the others to the command.
const (
	exitNoSlot     = 125
	exitCannotRun  = 126
	exitNoSuchFile = 127
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name: "run", ArgsUsage: "COMMAND...", Usage: "hold a slot while a command runs",
		Description: "Signals go to the command, and its exit code comes back. 125 means that there was no slot, or that it was lost\n" +
			"and the command was stopped.\n\n" +
			"Example:\n  pgslots run --queue nightly --timeout 1h -- ./rebuild-reports.sh",
		StopOnNthArg: new(1),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "queue", Usage: "take a slot of this `queue` instead of the role's"},
			keyFlag(),
			&cli.IntFlag{Name: "weight", Value: 1, Usage: "the `number` of slots to take"},
			&cli.StringFlag{Name: "timeout", Usage: "give up waiting after this `duration`"},
			&cli.StringFlag{Name: "kill-after", Value: "10s", Usage: "once the slot is lost, the `duration` from SIGTERM to SIGKILL"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			err := connectedBy(plainConfig, runHoldingSlot)(ctx, cmd)
			_, hasCode := errors.AsType[exitError](err)
			if _, isUsage := errors.AsType[usageError](err); err == nil || hasCode || isUsage {
				return err
			}
			return exitError{err, exitNoSlot}
		},
	}
}

func runHoldingSlot(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	killAfter, err := positiveDuration(cmd, "kill-after")
	if err != nil {
		return err
	}
	// An unset shell variable must not let the command run under some other limit, or none.
	if cmd.IsSet("queue") && cmd.String("queue") == "" {
		return usagef(cmd, "--queue is empty; give a queue's name or leave the flag out")
	}
	var args []string
	for i := range cmd.NArg() {
		args = append(args, argument(cmd, i))
	}
	// Before the wait, which may be long.
	if _, err := exec.LookPath(args[0]); errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{err, exitNoSuchFile}
	} else if err != nil {
		return exitError{err, exitCannotRun}
	}
	hold, err := holdSlot(ctx, cmd, conn)
	if err != nil {
		return err
	}
	defer hold.Release(ctx)

	if !cmd.IsSet("queue") {
		if limited, err := hold.Limited(ctx); err != nil {
			return err
		} else if !limited {
			warn("no limit is in force for this role, so the command holds no slot; name a queue with --queue")
		}
	}

	// From here on, signals are the command's.
	var code int
	lost := hold.Watch(context.WithoutCancel(ctx), func(held context.Context) { code, err = supervise.Run(held, args, killAfter) })
	switch {
	case lost != nil:
		return fmt.Errorf("stopped the command: %w", lost)
	case err != nil:
		return exitError{err, exitCannotRun}
	case code != 0:
		return exitError{code: code}
	}
	return nil
}

// holdSlot leaves the timeout to the server alone, so that the shortest one still gets a slot that is free.
func holdSlot(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (hold *admit.Hold, err error) {
	call := admit.Call{Queue: cmd.String("queue"), Key: cmd.String("key"), Weight: cmd.Int("weight")}
	if cmd.IsSet("timeout") {
		if call.Timeout, err = positiveDuration(cmd, "timeout"); err != nil {
			return nil, err
		}
	}
	attempt := func(ask admit.Asker) *admit.Attempt {
		return &admit.Attempt{Ask: ask, Call: func(bool) admit.Call { return call }}
	}
	switch hold, err = admit.NewHold(ctx, conn, attempt); {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case pgcall.SQLState(err) == "3F000":
		return nil, pgslots.ErrNotInstalled
	}
	return hold, err
}
