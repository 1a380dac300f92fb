package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

const drainInterval = 200 * time.Millisecond

func pauseCommand() *cli.Command {
	return &cli.Command{
		Name: "pause", ArgsUsage: "QUEUE", Usage: "admit nobody to a queue; its holders carry on",
		Description: "A role's own queue has the role's name.\n\nExample:\n  pgslots pause reports && pgslots drain reports",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "reject", Usage: "fail newcomers at once, instead of letting them wait"}},
		Action: connected(func(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
			if err := pgslots.PauseQueue(ctx, conn, argument(cmd, 0), cmd.Bool("reject")); err != nil {
				return err
			}
			status, q, err := readQueue(ctx, conn, argument(cmd, 0))
			if err != nil {
				return err
			}
			fmt.Printf("Queue %s is %s: %d active, %d waiting.\n", display.Text(q.Name), display.Mode(q), q.Active, q.Waiting)
			warnIfOff(status)
			return nil
		}),
	}
}

func resumeCommand() *cli.Command {
	return change("resume", "QUEUE", "reports", "end a pause, and go back to the queue's limit", "Queue %s is not paused.", ofOne(pgslots.ResumeQueue))
}

func drainCommand() *cli.Command {
	return &cli.Command{
		Name: "drain", ArgsUsage: "QUEUE", Usage: "wait until a queue has no holder",
		Description: "Pause the queue first, or newcomers take the slots that come free.\n\nExample:\n  pgslots drain reports --timeout 2min",
		Flags:       []cli.Flag{&cli.StringFlag{Name: "timeout", Usage: "fail, listing the holders, after this `duration`"}},
		Action:      connected(drain),
	}
}

func drain(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	var timedOut <-chan time.Time
	if cmd.IsSet("timeout") {
		timeout, err := positiveDuration(cmd, "timeout")
		if err != nil {
			return err
		}
		timedOut = time.After(timeout)
	}
	for reported := 0; ; {
		status, q, err := readQueue(ctx, conn, argument(cmd, 0))
		if err != nil {
			return err
		}
		family := withChildren(status, q.Name)
		holders := slices.DeleteFunc(status.Tickets, func(t pgslots.Ticket) bool { return !family[t.Queue] || t.State != pgslots.TicketActive })
		if reported == 0 {
			warnIfOff(status)
			if !q.Paused {
				warn(`the queue is not paused, so newcomers can keep it busy; see "pgslots pause"`)
			}
		}
		if len(holders) == 0 {
			if bypassers := slices.DeleteFunc(status.Bypassers, func(b pgslots.Bypasser) bool { return !family[b.Queue] }); len(bypassers) > 0 {
				warn(fmt.Sprintf(`%d transactions of its roles still run with no slot; "pgslots status" lists them`, len(bypassers)))
			}
			fmt.Printf("Queue %s has no holder.\n", display.Text(q.Name))
			return nil
		}
		if reported != len(holders) {
			reported = len(holders)
			fmt.Fprintf(os.Stderr, "Holders left: %d\n", reported)
		}
		select {
		case <-time.After(drainInterval):
		case <-ctx.Done():
			return ctx.Err()
		case <-timedOut:
			fmt.Print(ticketsText(holders, status.Time))
			return fmt.Errorf(`queue %q still has holders; "pgslots evict PID" ends one`, q.Name)
		}
	}
}

func readQueue(ctx context.Context, conn *pgx.Conn, name string) (pgslots.Status, pgslots.Queue, error) {
	status, err := pgslots.ReadStatus(ctx, conn)
	if err != nil {
		return status, pgslots.Queue{}, err
	}
	i := slices.IndexFunc(status.Queues, func(q pgslots.Queue) bool { return q.Name == name })
	if i < 0 {
		return status, pgslots.Queue{}, fmt.Errorf(`queue %q does not exist; "pgslots queue list" has the exact names`, name)
	}
	return status, status.Queues[i], nil
}

// withChildren is the set of queues whose holders count in this one.
func withChildren(status pgslots.Status, queue string) map[string]bool {
	family := map[string]bool{queue: true}
	for _, q := range status.Queues {
		if q.Parent == queue {
			family[q.Name] = true
		}
	}
	return family
}

func warnIfOff(status pgslots.Status) {
	if !status.Enabled {
		warn(`queuing is off in this database; "pgslots enable" turns it on`)
	}
}
