// Package blocking follows waits for PostgreSQL's own locks to the sessions that cause them.
package blocking

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Session is one that waits for a lock, or is in the way of one that does. Its times and its query are zero where
// pg_stat_activity hides it from the reader.
type Session struct {
	// PID is 0 for a prepared transaction.
	PID int
	// Queue is the one whose slot it holds, or empty.
	Queue             string
	Role, Application string
	// Since is when its transaction began, and QuerySince its statement.
	Since, QuerySince time.Time
	Idle              bool
	Query             string
	// BlockedBy are those that hold the lock that it wants, or are ahead of it in that lock's line.
	BlockedBy []int
}

// Name is its process id, or "prepared".
func (s Session) Name() string { return Names([]int{s.PID}) }

// Activity is its statement, with a word in front if that has ended.
func (s Session) Activity() string {
	if s.Idle {
		return "idle after " + s.Query
	}
	return s.Query
}

// Describe says who it is, and how old its transaction.
func (s Session) Describe(now time.Time) string {
	who := fmt.Sprintf("pid %d of role %s", s.PID, s.Role)
	switch {
	case s.PID == 0:
		return "a prepared transaction"
	case s.Since.IsZero():
		return who
	case s.Idle:
		return who + ", idle in a transaction " + display.Age(s.Since, now) + " old"
	}
	return who + ", in a transaction " + display.Age(s.Since, now) + " old"
}

// Names lists the first few of those process ids.
func Names(pids []int) string {
	const few = 3
	var names []string
	for _, pid := range pids[:min(len(pids), few)] {
		if pid == 0 {
			names = append(names, "prepared")
		} else {
			names = append(names, strconv.Itoa(pid))
		}
	}
	if len(pids) > few {
		return fmt.Sprintf("%s +%d", strings.Join(names, ","), len(pids)-few)
	}
	return strings.Join(names, ",")
}

// chainsSQL never reads the whole lock table.
const chainsSQL = `
WITH RECURSIVE chain (pid) AS (
    SELECT pid FROM unnest($1::integer[]) pid WHERE cardinality(pg_blocking_pids(pid)) > 0
    UNION
    SELECT unnest(pg_blocking_pids(pid)) FROM chain
)
SELECT c.pid, coalesce(a.usename, ''), coalesce(a.application_name, ''), (extract(epoch FROM a.xact_start) * 1e6)::bigint,
       (extract(epoch FROM a.query_start) * 1e6)::bigint, coalesce(a.state LIKE 'idle%', false),
       CASE WHEN a.backend_start IS NULL THEN '' ELSE a.query END, ARRAY(SELECT DISTINCT unnest(pg_blocking_pids(c.pid)) ORDER BY 1)
FROM chain c LEFT JOIN pg_stat_activity a ON a.pid = c.pid
ORDER BY a.xact_start, c.pid`

// Read gives those of the sessions that are blocked, and everyone whom they wait for, however indirectly. The oldest
// transaction comes first.
func Read(ctx context.Context, db pgcall.Querier, pids []int) ([]Session, error) {
	return pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (s Session, err error) {
		var since, querySince *int64
		err = row.Scan(&s.PID, &s.Role, &s.Application, &since, &querySince, &s.Idle, &s.Query, &s.BlockedBy)
		if since != nil {
			s.Since = time.UnixMicro(*since)
		}
		if querySince != nil {
			s.QuerySince = time.UnixMicro(*querySince)
		}
		return s, err
	}, chainsSQL, pids)
}

// OfHolders is Read for the holders among the tickets, and for their lanes.
func OfHolders(ctx context.Context, db pgcall.Querier, tickets []pgslots.Ticket) ([]Session, error) {
	var pids []int
	queues := map[int]string{}
	for _, t := range tickets {
		if t.State == pgslots.TicketActive && t.PID != 0 {
			for _, pid := range append(slices.Clone(t.Lanes), t.PID) {
				pids, queues[pid] = append(pids, pid), t.Queue
			}
		}
	}
	sessions, err := Read(ctx, db, pids)
	for i := range sessions {
		sessions[i].Queue = queues[sessions[i].PID]
	}
	return sessions, err
}
