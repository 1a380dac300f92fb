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
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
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

func batchDeadCommand() *cli.Command {
	discard := deadLetterChange("discard", "delete dead letters for good", "Discarded", batch.DiscardIDs, discardAll)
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
			deadLetterChange("replay", "give dead letters a fresh set of attempts", "Replayed", batch.ReplayIDs, replayAll),
			discard,
		},
	}
}

func listDeadLetters(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	const page = 100
	table := display.NewTable("ID", "DIED AT", "ATTEMPTS", "PAYLOAD", "ERROR")
	for afterID := int64(0); ; {
		letters, err := batch.DeadLetters(ctx, conn, argument(cmd, 0), afterID, page)
		if err != nil {
			return err
		}
		for _, d := range letters {
			afterID = d.ID
			if !cmd.Bool("json") {
				table.Add(fmt.Sprint(d.ID), d.DiedAt.Format(time.DateTime), fmt.Sprint(d.Attempt), display.Excerpt(d.Payload, 40), display.Excerpt(d.Error, 160))
			} else if err := json.NewEncoder(os.Stdout).Encode(
				deadLetterJSON{d.ID, d.Priority, d.EnqueuedAt.UTC(), d.DiedAt.UTC(), d.Attempt, d.Error, d.Payload}); err != nil {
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

func replayAll(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (int64, error) {
	return batch.ReplayAll(ctx, conn, argument(cmd, 0))
}

func discardAll(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (int64, error) {
	if err := confirmDeleting(ctx, cmd, "every dead letter of"); err != nil {
		return 0, err
	}
	return batch.DiscardAll(ctx, conn, argument(cmd, 0))
}

func deadLetterChange(name, usage, done string,
	some func(context.Context, pgslots.Querier, string, []int64) (int64, error), all func(context.Context, *cli.Command, *pgx.Conn) (int64, error),
) *cli.Command {
	return &cli.Command{
		Name: name, ArgsUsage: "DESTINATION", Usage: usage,
		Description: "Example:\n  pgslots batch dead " + name + " events --id 17,18",
		Flags:       []cli.Flag{&cli.Int64SliceFlag{Name: "id", Usage: "only the messages with these `ids`, instead of all"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			var count int64
			var err error
			if cmd.IsSet("id") {
				count, err = some(ctx, conn, argument(cmd, 0), cmd.Int64Slice("id"))
			} else {
				count, err = all(ctx, cmd, conn)
			}
			if err == nil {
				fmt.Printf("%s %s.\n", done, english.Plural(int(count), "message", ""))
			}
			return err
		}),
	}
}
