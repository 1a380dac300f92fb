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
	"github.com/pgslots/pgslots/pgslots"
)

func evictCommand() *cli.Command {
	return &cli.Command{
		Name: "evict", ArgsUsage: "[PID]", Usage: "disconnect one holder, or those idle in their transaction for too long",
		Description: "Their transactions roll back. It needs pg_signal_backend, and --idle needs pg_read_all_stats too.\n\n" +
			"Example:\n  pgslots evict 4711\n  pgslots evict --idle 5min --queue reports",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "idle", Usage: "evict the holders that have been idle for this `duration`"},
			&cli.StringFlag{Name: "queue", Usage: "evict from this `queue` only"},
		},
		Action: connected(evict),
	}
}

func evict(ctx context.Context, cmd *cli.Command, conn *pgx.Conn) error {
	pid, err := strconv.Atoi(argument(cmd, 0))
	var idle time.Duration
	switch {
	case cmd.IsSet("idle") && cmd.NArg() == 0:
		if idle, err = positiveDuration(cmd, "idle"); err != nil {
			return err
		}
	case cmd.IsSet("idle") || err != nil || pid < 1:
		return usagef(cmd, `give either a holder's PID, from "pgslots status", or --idle`)
	}
	status, err := pgslots.ReadStatus(ctx, conn)
	if cmd.IsSet("queue") {
		status, _, err = readQueue(ctx, conn, cmd.String("queue"))
	}
	if err != nil {
		return err
	}

	var failures []error
	evicted, hidden, family := 0, false, withChildren(status, cmd.String("queue"))
	for _, t := range status.Tickets {
		if t.State != pgslots.TicketActive || t.PID == 0 || cmd.IsSet("queue") && !family[t.Queue] {
			continue
		}
		hidden = hidden || idle > 0 && t.Since.IsZero()
		if t.PID != pid && (idle == 0 || t.IdleSince.IsZero() || status.Time.Sub(t.IdleSince) < idle) {
			continue
		}
		// The holder may have moved on since the status was read, so the statement looks again.
		ended, err := conn.Exec(ctx, `SELECT pg_terminate_backend(p) FROM pgslots.tickets t, unnest(t.pid || t.lanes) p
			WHERE t.pid = $1 AND t.state = 'active' AND (NOT $2 OR (extract(epoch FROM t.idle_since) * 1e6)::bigint = $3)`,
			t.PID, idle > 0, t.IdleSince.UnixMicro())
		if err != nil {
			failures = append(failures, fmt.Errorf("cannot evict %d; that takes pg_signal_backend, or a superuser for a superuser's session: %w", t.PID, err))
		} else if ended.RowsAffected() > 0 {
			evicted++
			fmt.Println(display.Text(fmt.Sprintf("Evicted %d (role %s, queue %s): %s", t.PID, t.Role, t.Queue, display.Excerpt(t.Query, 50))))
		}
	}
	switch {
	case hidden:
		failures = append(failures, errors.New("cannot tell whether other roles' holders are idle; that takes pg_read_all_stats"))
	case evicted > 0 || failures != nil:
	case idle > 0:
		fmt.Println("No holder has been idle that long.")
	default:
		return fmt.Errorf(`process %d holds no slot here; "pgslots status" lists the holders`, pid)
	}
	return errors.Join(failures...)
}
