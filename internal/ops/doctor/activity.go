package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// foreignLocks looks twice, because an acquire holds its first locks for an instant before its stamp.
func (e *exam) foreignLocks(ctx context.Context) error {
	const strays = "SELECT coalesce(array_agg(format('%s by pid %s', to_hex(key), pid) ORDER BY key), '{}') FROM pgslots._stray_locks()"
	var first, second []string
	if err := e.conn.QueryRow(ctx, strays).Scan(&first); err != nil || len(first) == 0 {
		return err
	}
	time.Sleep(200 * time.Millisecond)
	err := e.conn.QueryRow(ctx, strays).Scan(&second)
	if lasting := slices.DeleteFunc(first, func(lock string) bool { return !slices.Contains(second, lock) }); len(lasting) > 0 {
		e.report(Fault, "Move that application's keys out of 0x7073000000000000 to 0x7073FFFFFFFFFFFF.",
			"advisory locks in pgslots' range are not its own, and can block a slot or a line: %s", some(lasting))
	}
	return err
}

func (e *exam) oldWaiters(ctx context.Context) error {
	var waiters []int
	var oldest time.Time
	for _, t := range e.status.Tickets {
		if t.State == pgslots.TicketWaiting && e.isOld(t.Since) {
			if waiters = append(waiters, t.PID); oldest.IsZero() || t.Since.Before(oldest) {
				oldest = t.Since
			}
		}
	}
	if waiters == nil {
		return nil
	}
	// Those that come back every few seconds, in a new transaction, cost the server nothing.
	var old []int
	if err := e.conn.QueryRow(ctx, `SELECT array_agg(pid ORDER BY pid) FROM pg_stat_activity
		WHERE pid = ANY ($1) AND xact_start <= $2::timestamptz`,
		waiters, e.status.Time.Add(-e.tooLong)).Scan(&old); err != nil {
		return err
	}
	const cure = "Set a --queue-timeout, raise the limit, or cancel them with pg_cancel_backend()."
	if old == nil {
		e.report(Warning, cure, "waiters %s have waited up to %s", some(waiters), display.Age(oldest, e.status.Time))
		return nil
	}
	e.report(Warning, cure+" Waiting with pgslots.slot_wait() holds no old snapshot.",
		"waiters %s have waited up to %s, and their snapshots hold back vacuum", some(old), display.Age(oldest, e.status.Time))
	rows, _ := e.conn.Query(ctx, `SELECT DISTINCT pid FROM pg_locks
		WHERE locktype = 'virtualxid' AND NOT granted AND pg_blocking_pids(pid) && $1 ORDER BY 1`, old)
	builds, err := pgx.CollectRows(rows, pgx.RowTo[int])
	if len(builds) > 0 {
		e.report(Fault, cure, "the concurrent index builds of pids %s wait for those waiters", some(builds))
	}
	return err
}

// absentWaiters finds a client that has a place in line, and neither comes back nor gives it up.
func (e *exam) absentWaiters(ctx context.Context) error {
	var absent []int
	if err := e.conn.QueryRow(ctx, "SELECT array_agg(pid ORDER BY pid) FROM pgslots._occupants() WHERE absent").Scan(&absent); absent == nil {
		return err
	}
	fillsALine := slices.ContainsFunc(e.status.Tickets, func(t pgslots.Ticket) bool {
		own := e.queues[t.Queue]
		return slices.Contains(absent, t.PID) && (isFull(own) || isFull(e.queues[own.Parent]))
	})
	e.report(faultIf(fillsALine), "End them with pg_terminate_backend(). After keep_place(), a client must call slot_wait() again, or slot_unreserve().",
		"sessions %s have a place in line but have stopped asking; others pass them, but they count against max_waiting", some(absent))
	return nil
}

func isFull(q pgslots.Queue) bool { return q.MaxWaiting > 0 && q.Waiting >= q.MaxWaiting }

func (e *exam) isOld(moment time.Time) bool {
	return !moment.IsZero() && e.status.Time.Sub(moment) >= e.tooLong
}

func (e *exam) bypassers(context.Context) error {
	sources := map[string][]int{}
	for _, b := range e.status.Bypassers {
		source := fmt.Sprintf("role %q (application %q) runs with no slot of queue %q", b.Role, b.ApplicationName, b.Queue)
		sources[source] = append(sources[source], b.PID)
	}
	for _, source := range slices.Sorted(maps.Keys(sources)) {
		e.report(Fault, `Call slot_acquire() first in each transaction, with autocommit off, or send the client through "pgslots proxy".`,
			"%s: pids %s", source, some(sources[source]))
	}
	return nil
}

func (e *exam) idleHolders(context.Context) error {
	idle := map[string][]int{}
	for _, t := range e.status.Tickets {
		if e.isOld(t.IdleSince) {
			idle[t.Queue] = append(idle[t.Queue], t.PID)
		}
	}
	for _, q := range e.status.Queues {
		if pids := idle[q.Name]; pids != nil {
			e.report(faultIf(q.Waiting > 0), fmt.Sprintf(`Run "pgslots evict --idle %s", and give the queue an --idle-timeout.`, display.Timeout(e.tooLong)),
				"holders %s of queue %q have been idle for over %s, while %d wait", some(pids), q.Name, display.Timeout(e.tooLong), q.Waiting)
		}
	}
	return nil
}

func (e *exam) consumers(ctx context.Context) error {
	destinations, err := batch.ReadStatus(ctx, e.conn)
	for _, d := range destinations {
		if d.ConsumersAlive == 0 {
			e.report(faultIf(d.Backlog+d.Leased > 0), `Start a worker, such as "pgslots batch work".`,
				"destination %q has no live consumer (%d registered), and %d messages wait", d.Destination, d.ConsumersRegistered, d.Backlog+d.Leased)
		}
	}
	return err
}
