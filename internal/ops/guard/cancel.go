package guard

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

const (
	// turnSQL lets one guard at a time deal with a session. Its key is one of pgslots' signals.
	turnSQL = "SELECT pg_try_advisory_xact_lock(x'7073c00000000000'::bigint + $1::integer)"
	// blocksSQL says whether session $1 is still in the way of one of $2.
	blocksSQL = "EXISTS (SELECT FROM unnest($2::integer[]) behind WHERE $1::integer = ANY (pg_blocking_pids(behind)))"
	// cancelSQL checks at the last moment that the same statement still waits.
	cancelSQL = `
SELECT CASE WHEN ` + blocksSQL + ` AND EXISTS (
                SELECT FROM pg_stat_get_activity($1::integer)
                WHERE wait_event = 'relation' AND coalesce((extract(epoch FROM query_start) * 1e6)::bigint, 0) = $3::bigint)
            THEN pg_cancel_backend($1::integer) ELSE false END`
)

// end cancels the change, unless it has moved on or another guard has it.
func (g *guard) end(ctx context.Context, conn *pgx.Conn, p pileUp) (denied bool, err error) {
	event := Cancel{Time: p.seen, Table: p.table, Mode: p.mode, Behind: len(p.behind), Stood: p.seen.Sub(p.since)}
	var canceled bool
	err = transact(ctx, conn, func(ctx context.Context, tx pgx.Tx) error {
		var ours bool
		if err := tx.QueryRow(ctx, turnSQL, p.pid).Scan(&ours); err != nil || !ours {
			return err
		}
		sessions, err := blocking.Read(ctx, tx, []int{p.pid})
		if err != nil {
			return err
		}
		event.Change, event.InTheWay = describe(p.pid, sessions)
		if _, err := tx.Exec(ctx, "SELECT pg_stat_clear_snapshot()"); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, cancelSQL, p.pid, p.behind, p.started).Scan(&canceled); err != nil || !canceled {
			return err
		}
		return awaitEffect(ctx, tx, p)
	})
	about := []any{"pid", p.pid, "role", event.Change.Role, "application", event.Change.Application, "statement", event.Change.Query,
		"table", p.table, "behind", event.Behind, "stood", event.Stood.Round(time.Millisecond), "in_its_way", event.inTheWay()}
	switch {
	case pgcall.SQLState(err) == "42501":
		g.metrics.cancels.WithLabelValues("denied").Inc()
		g.Logger.Error("cannot cancel a statement that others stand behind; that takes pg_signal_backend, and only a superuser can cancel a superuser",
			append(about, "error", err)...)
		return true, nil
	case canceled:
		g.metrics.cancels.WithLabelValues("canceled").Inc()
		g.Logger.Warn("canceled a statement that waited for a table while others stood behind it", about...)
		if g.OnCancel != nil {
			g.OnCancel(ctx, event)
		}
	}
	return false, err
}

// awaitEffect keeps the turn until the cancel has landed. A second one could hit the session's next statement.
func awaitEffect(ctx context.Context, tx pgx.Tx, p pileUp) error {
	for until := time.Now().Add(200 * time.Millisecond); time.Now().Before(until) && interrupt.Sleep(ctx, time.Millisecond); {
		var blocks bool
		if err := tx.QueryRow(ctx, "SELECT "+blocksSQL, p.pid, p.behind).Scan(&blocks); err != nil || !blocks {
			return err
		}
	}
	return nil
}

func describe(pid int, sessions []blocking.Session) (change blocking.Session, inTheWay []blocking.Session) {
	for _, s := range sessions {
		if s.Query = sqlscan.Read([]byte(s.Query), sqlscan.Options{}).Excerpt(); s.PID == pid {
			change = s
		} else {
			inTheWay = append(inTheWay, s)
		}
	}
	return change, slices.DeleteFunc(inTheWay, func(s blocking.Session) bool { return !slices.Contains(change.BlockedBy, s.PID) })
}

// inTheWay names the oldest few.
func (c Cancel) inTheWay() string {
	const few = 3
	var parts []string
	for _, s := range c.InTheWay[:min(len(c.InTheWay), few)] {
		parts = append(parts, s.Describe(c.Time)+": "+display.Excerpt(s.Query, 100))
	}
	if len(c.InTheWay) > few {
		parts = append(parts, fmt.Sprintf("%d more", len(c.InTheWay)-few))
	}
	return strings.Join(parts, "; ")
}
