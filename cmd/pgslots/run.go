package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"strconv"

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
			"Example:\n  pgslots run --queue nightly --timeout 1h -- ./rebuild-reports.sh\n  pgslots run --queue app --weight all --timeout 30s -- ./migrate.sh",
		StopOnNthArg: new(1),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "queue", Usage: "take a slot of this `queue` instead of the role's"},
			keyFlag(),
			&cli.StringFlag{Name: "weight", Value: "1", Usage: "the `number` of slots to take, or all to keep the queue's work out, but not the command's"},
			&cli.StringFlag{Name: "timeout", Usage: "give up waiting after this `duration`"},
			&cli.StringFlag{Name: "kill-after", Value: "10s", Usage: "once the slot is lost, the `duration` from SIGTERM to SIGKILL"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			err := connectedBy(plainConfig, runHoldingSlot)(ctx, cmd)
			if _, hasCode := errors.AsType[exitError](err); err == nil || hasCode {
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
	call, all, err := slotFlags(cmd)
	if err != nil {
		return err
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
	var hold *admit.Hold
	var env []string
	if all {
		hold, env, err = holdAll(ctx, conn, call)
	} else {
		hold, err = holdSlot(ctx, conn, call)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case pgcall.SQLState(err) == "3F000":
		return pgslots.ErrNotInstalled
	case err != nil:
		return err
	}
	defer hold.Release(ctx)

	// From here on, signals are the command's.
	var code int
	lost := hold.Watch(context.WithoutCancel(ctx), func(held context.Context) { code, err = supervise.Run(held, args, env, killAfter) })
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

func slotFlags(cmd *cli.Command) (call admit.Call, all bool, err error) {
	call, all = admit.Call{Queue: cmd.String("queue"), Key: cmd.String("key")}, cmd.String("weight") == "all"
	call.Weight, err = strconv.Atoi(cmd.String("weight"))
	switch {
	// An unset shell variable must not let the command run under some other limit, or none.
	case cmd.IsSet("queue") && call.Queue == "":
		return call, all, usagef(cmd, "--queue is empty; give a queue's name or leave the flag out")
	case err != nil && !all:
		return call, all, usagef(cmd, "--weight must be a number of slots, or all")
	case all && cmd.IsSet("key"):
		return call, all, usagef(cmd, "--weight all keeps out the work of every key; leave --key out")
	}
	err = optionalDurations(cmd, durationFlags{"timeout": &call.Timeout})
	return call, all, err
}

// holdSlot leaves the timeout to the server alone, so that the shortest one still gets a slot that is free.
func holdSlot(ctx context.Context, conn *pgx.Conn, call admit.Call) (*admit.Hold, error) {
	hold, err := admit.NewHold(ctx, conn, admit.TakeSlot(conn, func(ask admit.Asker) *admit.Attempt {
		return &admit.Attempt{Ask: ask, Call: func(bool) admit.Call { return call }}
	}))
	if err != nil || call.Queue != "" {
		return hold, err
	}
	limited, err := hold.Limited(ctx)
	if err == nil && !limited {
		warn("no limit is in force for this role, so the command holds no slot; name a queue with --queue")
	}
	return hold, err
}
