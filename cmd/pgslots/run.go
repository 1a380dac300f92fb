package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/cmd/pgslots/internal/supervise"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// The codes of timeout(1) and env(1), which leave the others to the command.
const (
	exitNoSlot     = 125
	exitCannotRun  = 126
	exitNoSuchFile = 127
)

const (
	heartbeatInterval = time.Second
	heartbeatTimeout  = 5 * time.Second
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name: "run", ArgsUsage: "COMMAND...", Usage: "hold a slot while a command runs",
		Description: "Signals go to the command, and its exit code comes back. 125 means that there was no slot, or that it was lost\n" +
			"and the command was stopped. It needs a connection of its own: not one through a transaction pooler or the proxy.\n\n" +
			"Example:\n  pgslots run --queue nightly --timeout 1h -- ./rebuild-reports.sh",
		StopOnNthArg: new(1),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "queue", Usage: "take a slot of this `queue` instead of the role's"},
			&cli.IntFlag{Name: "weight", Value: 1, Usage: "the `number` of slots to take"},
			&cli.StringFlag{Name: "timeout", Usage: "give up waiting after this `duration`"},
			&cli.StringFlag{Name: "kill-after", Value: "10s", Usage: "once the slot is lost, the `duration` from SIGTERM to SIGKILL"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			err := connected(runHoldingSlot)(ctx, cmd)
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
	stillHeld, err := holdSlot(ctx, cmd, conn)
	if err != nil {
		return err
	}

	if !cmd.IsSet("queue") {
		if err := warnIfUnlimited(ctx, conn); err != nil {
			return err
		}
	}

	// From here on, signals are the command's.
	held, lose := context.WithCancelCause(context.WithoutCancel(ctx))
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		lose(watchSlot(held, conn, stillHeld))
	}()
	code, err := supervise.Run(held, args, killAfter)
	lost := context.Cause(held)
	lose(nil)
	<-watched
	switch {
	case lost != nil:
		return fmt.Errorf("stopped the command, because the slot was lost: %w", lost)
	case err != nil:
		return exitError{err, exitCannotRun}
	case code != 0:
		return exitError{code: code}
	}
	return nil
}

func warnIfUnlimited(ctx context.Context, conn *pgx.Conn) error {
	var held bool
	err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE pid = pg_catalog.pg_backend_pid())").Scan(&held)
	if err == nil && !held {
		warn("no limit is in force for this role, so the command holds no slot; name a queue with --queue")
	}
	return err
}

// holdSlot returns a check that the connection is still the session that was admitted.
func holdSlot(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (stillHeld func(context.Context) error, err error) {
	timeout := "NULL"
	if cmd.IsSet("timeout") {
		d, err := positiveDuration(cmd, "timeout")
		if err != nil {
			return nil, err
		}
		timeout = sqltext.Literal(*pgcall.Interval(&d))
	}
	const identitySQL = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('pgslots.admission', true)"
	var admitted string
	identify := func(ctx context.Context, statements string) (string, error) {
		results, err := conn.PgConn().Exec(ctx, statements+identitySQL).ReadAll()
		if err != nil {
			return "", err
		}
		return fmt.Sprintf("%q", results[len(results)-1].Rows), nil
	}
	err = interrupt.Gently(ctx, conn.PgConn().CancelRequest, func(ctx context.Context) (err error) {
		// Between heartbeats the session is idle, and so holds no snapshot.
		admitted, err = identify(ctx, fmt.Sprintf("BEGIN NOT DEFERRABLE; SET default_transaction_deferrable = off; SET idle_session_timeout = 0; "+
			"SELECT pgslots.prepare_wait(); "+
			"SELECT pgslots.slot_hold(%s, %s, (%d)::integer); COMMIT; ", sqltext.Literal(cmd.String("queue")), timeout, cmd.Int("weight")))
		return err
	})
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case pgcall.SQLState(err) == "3F000":
		return nil, pgslots.ErrNotInstalled
	case err != nil:
		return nil, err
	}
	stillHeld = func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, heartbeatTimeout)
		defer cancel()
		now, err := identify(ctx, "")
		if err == nil && now != admitted {
			return errors.New("the session is not ours alone; connect to the server itself, not through a transaction pooler or the proxy")
		}
		return err
	}
	return stillHeld, stillHeld(ctx)
}

// watchSlot notices at once when the server ends the session, and by a heartbeat when it goes silent.
func watchSlot(ctx context.Context, conn *pgx.Conn, stillHeld func(context.Context) error) error {
	for {
		listening, cancel := context.WithTimeout(ctx, heartbeatInterval)
		err := conn.PgConn().WaitForNotification(listening)
		cancel()
		if !conn.IsClosed() {
			err = stillHeld(ctx)
		}
		if err != nil {
			return err
		}
	}
}
