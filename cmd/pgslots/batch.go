package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/quantity"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func batchCommand() *cli.Command {
	return &cli.Command{
		Name:  "batch",
		Usage: "turn many small writes into a few full ones",
		Description: "Example:\n  pgslots batch set events\n  pgslots batch enqueue events < events.jsonl\n" +
			"  pgslots batch work events --table events --until-empty",
		Commands: []*cli.Command{
			batchSetCommand(), batchEnqueueCommand(), batchWorkCommand(), batchStatusCommand(), batchDeadCommand(),
			batchPeekCommand(), batchPurgeCommand(), batchGrantCommand("grant"), batchGrantCommand("revoke"),
			{
				Name: "list", Usage: "list the destinations with their rules", Description: "Example:\n  pgslots batch list",
				Action: connected(func(ctx context.Context, _ *cli.Command, conn *pgx.Conn) error {
					return printDestinations(ctx, conn, "")
				}),
			},
			change("batch drop", "DESTINATION", "events", "remove a destination that has no messages", "Dropped destination %s.", ofOne(batch.DropDestination)),
			change("batch pause", "DESTINATION", "events", "send a destination no batches, while it still takes messages", "Paused destination %s.", ofOne(batch.Pause)),
			change("batch resume", "DESTINATION", "events", "end a destination's pause", "Resumed destination %s.", ofOne(batch.Resume)),
		},
	}
}

func batchSetCommand() *cli.Command {
	return &cli.Command{
		Name: "set", ArgsUsage: "DESTINATION", Usage: "create a destination, or change its rules",
		Description: "Rules that are left out stay as they are, or for a new destination get the defaults.\n\nExample:\n  pgslots batch set events --max-count 1000 --max-age 5s",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "max-count", Usage: "release at this `number` of messages (default 500)"},
			&cli.StringFlag{Name: "max-bytes", Usage: "release at this `size` of payload (default 4MiB)"},
			&cli.StringFlag{Name: "max-age", Usage: "release when a message has waited this `duration` (default 1s)"},
			&cli.StringFlag{Name: "urgent-priority", Usage: "release at once for this `priority` or a higher one (default 1)"},
			&cli.StringFlag{Name: "max-attempts", Usage: "make a dead letter after this `number` of failures that are the message's fault (default 5)"},
			&cli.StringFlag{Name: "max-backlog", Usage: "refuse messages beyond this `number` (default none)"},
			&cli.StringFlag{Name: "retry-delay", Usage: "wait this `duration` after a first failure (default 500ms)"},
			&cli.StringFlag{Name: "retry-for", Usage: "retry other failures for this `duration`, and then make a dead letter (default 24h)"},
			&cli.BoolFlag{Name: "ordered", Usage: "send one batch at a time, and let nothing pass a retry; --ordered=false ends that"},
			&cli.StringFlag{Name: "max-in-flight", Usage: "let this `number` of batches be out at once, across all workers (default none)"},
			&cli.StringFlag{Name: "rate", Usage: "send messages at this `rate` at most, such as 10/s or 600/min (default none)"},
			&cli.StringFlag{Name: "dedup-window", Usage: "drop a message whose key was used within this `duration` (default 1h)"},
		},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			rules, err := ruleFlags(ctx, cmd, conn)
			if err != nil {
				return usagef(cmd, "%w", err)
			}
			if err := batch.SetDestination(ctx, conn, argument(cmd, 0), rules); err != nil {
				return err
			}
			return printDestinations(ctx, conn, argument(cmd, 0))
		}),
	}
}

func ruleFlags(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) (rules batch.Rules, err error) {
	duration := func(what, text string) (time.Duration, error) { return quantity.Finite(ctx, conn, what, text) }
	if cmd.IsSet("ordered") {
		rules.Ordered = new(cmd.Bool("ordered"))
	}
	err = errors.Join(
		readFlag(cmd, "max-count", quantity.Count, &rules.MaxCount),
		readFlag(cmd, "max-bytes", quantity.Size, &rules.MaxBytes),
		readFlag(cmd, "max-age", duration, &rules.MaxAge),
		readFlag(cmd, "urgent-priority", quantity.Count, &rules.UrgentPriority),
		readFlag(cmd, "max-attempts", quantity.Count, &rules.MaxAttempts),
		readFlag(cmd, "max-backlog", quantity.Count, &rules.MaxBacklog),
		readFlag(cmd, "retry-delay", duration, &rules.RetryDelay),
		readFlag(cmd, "retry-for", duration, &rules.RetryFor),
		readFlag(cmd, "max-in-flight", quantity.Count, &rules.MaxInFlight),
		readFlag(cmd, "rate", quantity.Rate, &rules.Rate),
		readFlag(cmd, "dedup-window", duration, &rules.DedupWindow))
	return rules, err
}

// readFlag leaves a rule nil if its flag was not given.
func readFlag[T any](cmd *cli.Command, flag string, read func(what, text string) (T, error), rule **T) (err error) {
	if cmd.IsSet(flag) {
		*rule = new(T)
		**rule, err = read("--"+flag, cmd.String(flag))
	}
	return err
}

func printDestinations(ctx context.Context, conn *pgx.Conn, only string) error {
	destinations, err := batch.Destinations(ctx, conn)
	if err != nil {
		return err
	}
	table := display.NewTable("DESTINATION", "MAX COUNT", "MAX BYTES", "MAX AGE", "URGENT PRIORITY", "MAX ATTEMPTS", "MAX BACKLOG", "RETRY DELAY",
		"ORDERED", "MAX IN FLIGHT", "RATE", "DEDUP WINDOW", "RETRY FOR")
	for _, d := range destinations {
		if only == "" || d.Name == only {
			table.Add(d.Name, strconv.Itoa(d.MaxCount), display.Bytes(d.MaxBytes), d.MaxAge.String(), strconv.Itoa(d.UrgentPriority),
				strconv.Itoa(d.MaxAttempts), display.Count(d.MaxBacklog), d.RetryDelay.String(),
				strconv.FormatBool(d.Ordered), display.Count(d.MaxInFlight), display.Rate(d.Rate), display.Timeout(d.DedupWindow), display.Timeout(d.RetryFor))
		}
	}
	fmt.Print(table)
	return nil
}
