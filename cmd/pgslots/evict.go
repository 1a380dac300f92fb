package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/evict"
)

func evictCommand() *cli.Command {
	return &cli.Command{
		Name: "evict", ArgsUsage: "[PID]", Usage: "disconnect one holder or waiter, or the holders that are too old or idle for too long",
		Description: "Their transactions roll back. It needs pg_signal_backend, and --idle needs pg_read_all_stats too.\n\n" +
			"Example:\n  pgslots evict 4711\n  pgslots evict --idle 5min --queue reports\n  pgslots evict --older-than 1h --cancel",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "idle", Usage: "evict the holders that have been idle for this `duration`"},
			&cli.StringFlag{Name: "older-than", Usage: "evict the holders that have held their slot for this `duration`"},
			&cli.StringFlag{Name: "queue", Usage: "evict from this `queue` only"},
			&cli.BoolFlag{Name: "cancel", Usage: "cancel the running statement, and leave the session connected"},
		},
		Action: connected(runEvict),
	}
}

func evictionFlags(cmd *cli.Command) (filter evict.Filter, manner evict.Manner, err error) {
	filter.Queue = cmd.String("queue")
	filter.PID, _ = strconv.Atoi(argument(cmd, 0))
	switch byAge := cmd.IsSet("idle") || cmd.IsSet("older-than"); {
	case byAge && cmd.NArg() > 0 || !byAge && filter.PID < 1:
		return filter, manner, usagef(cmd, `give either a PID, from "pgslots status", or --idle or --older-than`)
	case cmd.IsSet("queue") && filter.Queue == "":
		// An unset shell variable must not widen the eviction to every queue.
		return filter, manner, usagef(cmd, "--queue is empty; name a queue or leave the flag out")
	case cmd.Bool("cancel") && cmd.IsSet("idle"):
		return filter, manner, usagef(cmd, "an idle holder has no statement to cancel; leave out --cancel")
	case cmd.Bool("cancel"):
		manner = evict.Cancel
	case cmd.IsSet("idle"):
		manner = evict.DisconnectIfStillIdle
	}
	return filter, manner, optionalDurations(cmd, durationFlags{"idle": &filter.Idle, "older-than": &filter.OlderThan})
}

func runEvict(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	filter, manner, err := evictionFlags(cmd)
	if err != nil {
		return err
	}
	now, err := census.Read(ctx, conn)
	if err != nil {
		return err
	}
	picked, failures := filter.Pick(now)
	var ended []*census.Ticket
	for _, t := range picked {
		if manner == evict.Cancel && !t.IdleSince.IsZero() {
			failures = errors.Join(failures, fmt.Errorf("%d is idle in its transaction, with no statement to cancel; leave out --cancel to disconnect it", t.PID))
			continue
		}
		found, err := evict.End(ctx, conn, t, manner)
		if failures = errors.Join(failures, err); found {
			ended = append(ended, t)
			printEviction(t, manner)
		}
	}
	if manner == evict.Cancel {
		staying, err := evict.Staying(ctx, conn, ended)
		for _, t := range staying {
			warn(fmt.Sprintf(`%d is still in queue %q; "pgslots evict %[1]d" disconnects it`, t.PID, t.Queue))
		}
		failures = errors.Join(failures, err)
	}
	switch {
	case ended != nil || failures != nil:
	case filter.Idle > 0:
		fmt.Println("No holder has been idle that long.")
	case filter.OlderThan > 0:
		fmt.Println("No holder has held its slot that long.")
	default:
		return fmt.Errorf(`process %d holds no slot here and waits for none; "pgslots status" lists those that do`, filter.PID)
	}
	return failures
}

func printEviction(t *census.Ticket, manner evict.Manner) {
	verb, place := "Evicted", "queue"
	if manner == evict.Cancel {
		verb = "Cancelled"
	}
	if t.Waiting {
		place = "waiting for queue"
	}
	fmt.Println(display.Text(fmt.Sprintf("%s %d (role %s, %s %s): %s", verb, t.PID, t.Role, place, t.Queue, display.Excerpt(t.Query, 50))))
}
