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
	"github.com/pgslots/pgslots/internal/pgcall"
)

// deadLetterJSON is the format of "batch dead list --json". Fields may be added, and never renamed or removed.
type deadLetterJSON struct {
	MessageID  int64     `json:"message_id"`
	Priority   int       `json:"priority"`
	EnqueuedAt time.Time `json:"enqueued_at"`
	DiedAt     time.Time `json:"died_at"`
	Attempts   int       `json:"attempts"`
	Error      string    `json:"error"`
	Payload    string    `json:"payload"`
}

func scanDeadLetter(row pgx.CollectableRow) (d deadLetterJSON, err error) {
	var enqueued, died int64
	err = row.Scan(&d.MessageID, &d.Priority, &enqueued, &died, &d.Attempts, &d.Error, &d.Payload)
	d.EnqueuedAt, d.DiedAt = time.UnixMicro(enqueued).UTC(), time.UnixMicro(died).UTC()
	return d, err
}

func batchDeadCommand() *cli.Command {
	discard := deadLetterChange("discard", "delete dead letters for good", "Discarded")
	discard.Flags = append(discard.Flags, deleteWithoutAskingFlag())
	return &cli.Command{
		Name: "dead", Usage: "list, replay or discard the messages that have failed for good",
		Description: "Example:\n  pgslots batch dead list events\n  pgslots batch dead replay events",
		Commands: []*cli.Command{
			{
				Name: "list", ArgsUsage: "DESTINATION", Usage: "show the first hundred dead letters with their errors",
				Description: "Example:\n  pgslots batch dead list events --json",
				Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print all of them, whole, a line of JSON each"}},
				Action:      connected(listDeadLetters),
			},
			deadLetterChange("replay", "give dead letters a fresh set of attempts", "Replayed"),
			discard,
		},
	}
}

func listDeadLetters(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	const page = 100
	table := display.NewTable("ID", "DIED AT", "ATTEMPTS", "PAYLOAD", "ERROR")
	for afterID := int64(0); ; {
		letters, err := pgcall.Collect(ctx, conn, scanDeadLetter, `
			SELECT id, priority, (extract(epoch FROM enqueued_at) * 1e6)::bigint, (extract(epoch FROM died_at) * 1e6)::bigint,
			       attempts, coalesce(error, ''), payload
			FROM pgslots._batch_dead_page($1, $2, $3)`, argument(cmd, 0), afterID, page)
		if err != nil {
			return err
		}
		for _, d := range letters {
			afterID = d.MessageID
			if !cmd.Bool("json") {
				table.Add(fmt.Sprint(d.MessageID), d.DiedAt.Local().Format(time.DateTime), fmt.Sprint(d.Attempts), display.Excerpt(d.Payload, 40), display.Excerpt(d.Error, 160))
			} else if err := json.NewEncoder(os.Stdout).Encode(d); err != nil {
				return err
			}
		}
		if !cmd.Bool("json") {
			fmt.Print(table)
			if len(letters) == page {
				fmt.Println("There may be more: --json prints them all.")
			}
			return nil
		}
		if len(letters) < page {
			return nil
		}
	}
}

func deadLetterChange(name, usage, done string) *cli.Command {
	return &cli.Command{
		Name: name, ArgsUsage: "DESTINATION", Usage: usage,
		Description: "Example:\n  pgslots batch dead " + name + " events --id 17,18",
		Flags:       []cli.Flag{&cli.Int64SliceFlag{Name: "id", Usage: "only the messages with these `ids`, instead of all"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			if name == "discard" && !cmd.IsSet("id") {
				if err := confirmDeleting(ctx, cmd, "every dead letter of"); err != nil {
					return err
				}
			}
			call, args := name+"($1)", []any{argument(cmd, 0)}
			if cmd.IsSet("id") {
				call, args = name+"_ids($1, $2)", append(args, cmd.Int64Slice("id"))
			}
			var count int
			err := conn.QueryRow(ctx, "SELECT pgslots.batch_"+call, args...).Scan(&count)
			if err == nil {
				fmt.Printf("%s %s.\n", done, english.Plural(count, "message", ""))
			}
			return err
		}),
	}
}
