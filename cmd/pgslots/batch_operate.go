package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// waitingJSON is the format of "batch peek --json". Fields may be added, and never renamed or removed.
type waitingJSON struct {
	MessageID  int64      `json:"message_id"`
	State      string     `json:"state"`
	Priority   int        `json:"priority"`
	EnqueuedAt time.Time  `json:"enqueued_at"`
	DueAt      *time.Time `json:"due_at"`
	Attempts   int        `json:"attempts"`
	Error      *string    `json:"error"`
	Payload    string     `json:"payload"`
}

func batchPeekCommand() *cli.Command {
	return &cli.Command{
		Name: "peek", ArgsUsage: "DESTINATION", Usage: "show the front of a backlog, and leave it there",
		Description: "Example:\n  pgslots batch peek events --limit 3",
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "limit", Value: 10, Usage: "show this `number` of messages, up to 10000"},
			&cli.BoolFlag{Name: "json", Usage: "print them whole, a line of JSON each"},
		},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			if limit := cmd.Int("limit"); limit < 1 || limit > 10_000 {
				return usagef(cmd, "--limit must be 1 to 10000")
			}
			messages, err := batch.Peek(ctx, conn, argument(cmd, 0), cmd.Int("limit"))
			if err != nil {
				return err
			}
			table := display.NewTable("ID", "STATE", "PRIORITY", "DUE AT", "ATTEMPTS", "PAYLOAD", "ERROR")
			for _, m := range messages {
				due := ""
				if !m.DueAt.IsZero() {
					due = m.DueAt.Format(time.DateTime)
				}
				if !cmd.Bool("json") {
					table.Add(fmt.Sprint(m.ID), m.State, fmt.Sprint(m.Priority), due, fmt.Sprint(m.Attempt-1), display.Excerpt(m.Payload, 60), display.Excerpt(m.Error, 160))
				} else if err := json.NewEncoder(os.Stdout).Encode(
					waitingJSON{m.ID, m.State, m.Priority, m.EnqueuedAt.UTC(), nullIfZero(m.DueAt.UTC()), m.Attempt - 1, nullIfZero(m.Error), m.Payload}); err != nil {
					return err
				}
			}
			if !cmd.Bool("json") {
				fmt.Print(table)
			}
			return nil
		}),
	}
}

func deleteWithoutAskingFlag() cli.Flag {
	return &cli.BoolFlag{Name: "yes", Usage: "do not ask on a terminal"}
}

func confirmDeleting(ctx context.Context, cmd *cli.Command, what string) error {
	if cmd.Bool("yes") {
		return nil
	}
	fmt.Fprintf(os.Stderr, "This deletes %s %s.\n", what, display.Text(argument(cmd, 0)))
	return confirmOnTerminal(ctx)
}

func batchPurgeCommand() *cli.Command {
	return &cli.Command{
		Name: "purge", ArgsUsage: "DESTINATION", Usage: "delete a destination's backlog for good",
		Description: "It deletes new, retrying and delayed messages. Those with a worker, and dead letters, stay.\n\nExample:\n  pgslots batch purge events",
		Flags:       []cli.Flag{deleteWithoutAskingFlag()},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			if err := confirmDeleting(ctx, cmd, "every message that waits for"); err != nil {
				return err
			}
			var count int64
			err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
				count, err = batch.Purge(ctx, tx, argument(cmd, 0))
				return err
			})
			if err == nil {
				fmt.Printf("Purged %s.\n", english.Plural(int(count), "message", ""))
			}
			return err
		}),
	}
}

func batchGrantCommand(name string) *cli.Command {
	apply, usage, done := batch.Grant, "allow a role some destinations only", "Role %s may %s for %s.\n"
	if name == "revoke" {
		apply, usage, done = batch.Revoke, "undo a grant", "Role %s has lost its grant to %s for %s.\n"
	}
	return &cli.Command{
		Name: name, ArgsUsage: "DESTINATIONS ROLE", Usage: usage,
		Description: "DESTINATIONS is a name, or a pattern in which * stands for any text.\n\nExample:\n  pgslots batch " + name + " 'hook.*' web --produce",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: string(batch.ActionProduce), Usage: "to enqueue and send"},
			&cli.BoolFlag{Name: string(batch.ActionConsume), Usage: "to claim and settle batches"},
			&cli.BoolFlag{Name: string(batch.ActionManage), Usage: "to peek, pause, resume, purge, replay and discard"},
		},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			var actions []string
			err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) (err error) {
				for _, action := range []batch.Action{batch.ActionProduce, batch.ActionConsume, batch.ActionManage} {
					if err == nil && cmd.Bool(string(action)) {
						actions, err = append(actions, string(action)), apply(ctx, tx, argument(cmd, 0), argument(cmd, 1), action)
					}
				}
				return err
			})
			if err != nil {
				return err
			} else if actions == nil {
				return usagef(cmd, "give at least one of --produce, --consume and --manage")
			}
			fmt.Printf(done, display.Text(argument(cmd, 1)), english.WordSeries(actions, "and"), display.Text(argument(cmd, 0)))
			return nil
		}),
	}
}
