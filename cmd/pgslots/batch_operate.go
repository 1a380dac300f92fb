package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/pgcall"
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

func scanWaiting(row pgx.CollectableRow) (w waitingJSON, err error) {
	var enqueued, due *int64
	err = row.Scan(&w.MessageID, &w.State, &w.Priority, &enqueued, &due, &w.Attempts, &w.Error, &w.Payload)
	w.EnqueuedAt, w.DueAt = pgcall.Time(enqueued).UTC(), nullIfZero(pgcall.Time(due).UTC())
	return w, err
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
			messages, err := pgcall.Collect(ctx, conn, scanWaiting, `
				SELECT message_id, state, priority, (extract(epoch FROM enqueued_at) * 1e6)::bigint, (extract(epoch FROM due_at) * 1e6)::bigint,
				       attempts, nullif(error, ''), payload
				FROM pgslots.batch_peek($1, $2)`, argument(cmd, 0), cmd.Int("limit"))
			if err != nil {
				return err
			}
			table := display.NewTable("ID", "STATE", "PRIORITY", "DUE AT", "ATTEMPTS", "PAYLOAD", "ERROR")
			for _, m := range messages {
				due := ""
				if m.DueAt != nil {
					due = m.DueAt.Local().Format(time.DateTime)
				}
				if !cmd.Bool("json") {
					table.Add(fmt.Sprint(m.MessageID), m.State, fmt.Sprint(m.Priority), due, fmt.Sprint(m.Attempts), display.Excerpt(m.Payload, 60), display.Excerpt(*cmp.Or(m.Error, new("")), 160))
				} else if err := json.NewEncoder(os.Stdout).Encode(m); err != nil {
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
			var count int
			err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
				return tx.QueryRow(ctx, "SELECT pgslots.batch_purge($1)", argument(cmd, 0)).Scan(&count)
			})
			if err == nil {
				fmt.Printf("Purged %s.\n", english.Plural(count, "message", ""))
			}
			return err
		}),
	}
}

func batchGrantCommand(name string) *cli.Command {
	usage, done := "allow a role some destinations only", "Role %s may %s for %s.\n"
	if name == "revoke" {
		usage, done = "undo a grant", "Role %s has lost its grant to %s for %s.\n"
	}
	return &cli.Command{
		Name: name, ArgsUsage: "DESTINATIONS ROLE", Usage: usage,
		Description: "DESTINATIONS is a name, or a pattern in which * stands for any text.\n\nExample:\n  pgslots batch " + name + " 'hook.*' web --produce",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "produce", Usage: "to enqueue and send"},
			&cli.BoolFlag{Name: "consume", Usage: "to claim and settle batches"},
			&cli.BoolFlag{Name: "manage", Usage: "to peek, pause, resume, purge, replay and discard"},
		},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			actions := slices.DeleteFunc([]string{"produce", "consume", "manage"}, func(action string) bool { return !cmd.Bool(action) })
			if len(actions) == 0 {
				return usagef(cmd, "give at least one of --produce, --consume and --manage")
			}
			if _, err := conn.Exec(ctx, "SELECT pgslots.batch_"+name+"($1, $2, action) FROM unnest($3::text[]) action", argument(cmd, 0), argument(cmd, 1), actions); err != nil {
				return err
			}
			fmt.Printf(done, display.Text(argument(cmd, 1)), english.WordSeries(actions, "and"), display.Text(argument(cmd, 0)))
			return nil
		}),
	}
}
