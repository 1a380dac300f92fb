// Package census reads who is in each queue with one read of the lock table, for programs that look again and again.
package census

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Census is a database's queues at one moment.
type Census struct {
	// Time is the server's clock.
	Time    time.Time
	Enabled bool
	// SeesAll says that the reader has pg_read_all_stats.
	SeesAll bool
	Standby bool
	// sharedSeats is how many may wait in all queues that have no max_waiting.
	sharedSeats int
	// Queues are in the order of their names.
	Queues []*Queue
}

// Queue counts its children's tickets too.
type Queue struct {
	ID           int
	Name, Parent string
	Limit        int
	// EffectiveLimit is Limit less what the governor withholds. GovernorPID is 0 where there is none.
	EffectiveLimit, GovernorPID int
	KeyLimit                    int
	Paused, Observe             bool
	// Active is the weight held.
	Active, WouldWait int
	// Holders come oldest first, and Waiters in their order.
	Holders, Waiters []*Ticket
	// Uncalled are the transactions of an observed queue that have asked for no slot.
	Uncalled []*Ticket

	maxWaiting, keyMaxWaiting int
}

// Ticket is a holder or a waiter.
type Ticket struct {
	Queue string
	// PID is 0 for a prepared transaction.
	PID int
	// A Key that was cut ends in three dots, and in a number if it can be told from those that start alike.
	Role, Application, Key, Query string
	Waiting                       bool
	Position, Weight              int
	// Since comes from pg_locks, so it is known even where the session is Hidden from the reader.
	Since     time.Time
	IdleSince time.Time
	Hidden    bool
	// Absent marks a waiter that has stopped asking. It keeps its place and its seat, and the line passes it.
	Absent bool
	// WouldWait marks one who runs only because its queue is observed.
	WouldWait bool

	// keyID tells apart keys whose first bytes are the same. It is 0 for a ticket that is in no key's line.
	keyID int
	// observedIn has the ids of the queues that were only observed when they admitted it, and where it so holds no slot.
	observedIn []int
}

// IsCut says that a statement may have gone on. The server's bound is in bytes, and falls between two characters.
func IsCut(query string) bool { return len(query) >= 1020 }

// Statement looks through the proxy's call for a slot, whose first line has the start of the client's statement in a comment.
func Statement(query string) string {
	if comment, call, _ := strings.Cut(query, "\n"); strings.HasPrefix(comment, "-- ") && strings.Contains(call, "pgslots.slot_") {
		return comment[len("-- "):]
	}
	return query
}

// Identity is the same for a ticket in every census, and differs once its session has moved on.
type Identity struct {
	pid     int
	since   int64
	waiting bool
}

// Identity tells this ticket from all others.
func (t *Ticket) Identity() Identity { return Identity{t.PID, t.Since.UnixMilli(), t.Waiting} }

// Queue returns the queue of that name, or an error that matches pgslots.ErrNotFound.
func (c Census) Queue(name string) (*Queue, error) {
	for _, q := range c.Queues {
		if q.Name == name {
			return q, nil
		}
	}
	return nil, fmt.Errorf(`queue %q does not exist; "pgslots queue list" has the exact names%.0w`, name, pgslots.ErrNotFound)
}

// Read takes a census.
func Read(ctx context.Context, db pgcall.Querier) (Census, error) {
	occupants, err := pgcall.Collect(ctx, db, scanOccupant, `
		SELECT queue_id, coalesce(parent_id, 0), state, would_wait, coalesce(pid, 0), coalesce(role, ''), coalesce(application_name, ''),
		       coalesce(CASE WHEN state = 'uncalled' THEN key ELSE pgslots._key_label(queue_id, key, key_line) END, ''),
		       coalesce(pg_catalog.left(query, 1024), ''), coalesce(position, 0), weight, coalesce(stamp, 0),
		       (extract(epoch FROM idle_since) * 1e6)::bigint, since IS NULL, coalesce(key_line, 0), observed, absent
		FROM pgslots._occupants() ORDER BY position, stamp, pid`)
	if err != nil {
		return Census{}, err
	}
	c, err := ReadQueues(ctx, db)
	if err != nil {
		return Census{}, err
	}
	byID := map[int]*Queue{}
	for _, q := range c.Queues {
		byID[q.ID] = q
	}
	for _, o := range occupants {
		if q := byID[o.queueID]; q != nil {
			o.Queue = q.Name
			q.count(o)
		}
		if parent := byID[o.parentID]; parent != nil && o.Queue != "" {
			parent.count(o)
		}
	}
	return c, nil
}

// ReadQueues leaves the lock table alone, and so gives the queues with nobody in them.
func ReadQueues(ctx context.Context, db pgcall.Querier) (c Census, err error) {
	_, err = pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (struct{}, error) {
		var now int64
		q := new(Queue)
		err := row.Scan(&now, &c.Enabled, &c.SeesAll, &c.Standby, &q.ID, &q.Name, &q.Parent, &q.Limit, &q.KeyLimit, &q.Paused, &q.Observe,
			&q.maxWaiting, &q.keyMaxWaiting, &c.sharedSeats)
		if c.Time, q.EffectiveLimit = time.UnixMicro(now), q.Limit; q.ID != 0 {
			c.Queues = append(c.Queues, q)
		}
		return struct{}{}, err
	}, `WITH queues AS (
			-- Looking a name up is costly, and only the queue of a role that was renamed needs it.
			SELECT q.*, CASE WHEN q.id IN (SELECT o.id FROM pgslots._queue o JOIN pgslots._queue_role m ON m.queue_id = o.id
			                               WHERE m.relation = 'owns' AND pg_get_userbyid(m.role_oid) <> o.name)
			                 THEN coalesce(pgslots._queue_name(q.id), q.name) ELSE q.name END AS name_now
			FROM pgslots._queue q
		)
		SELECT (extract(epoch FROM pg_catalog.statement_timestamp()) * 1e6)::bigint, pgslots._enabled(),
		       pg_has_role('pg_read_all_stats', 'USAGE'), pg_is_in_recovery(),
		       coalesce(q.id, 0), coalesce(q.name_now, ''), coalesce(p.name_now, ''),
		       coalesce(q.active_limit, 0), coalesce(q.key_limit, 0), q.paused IS NOT NULL, q.observe IS TRUE,
		       coalesce(q.max_waiting, 0), coalesce(q.key_max_waiting, 0), pg_catalog.current_setting('max_connections')::integer / 2
		FROM (SELECT) always LEFT JOIN (queues q LEFT JOIN queues p ON p.id = q.parent_id) ON true ORDER BY 6`)
	return c, err
}

// Databases lists those of the server that the reader may connect to, apart from templates.
func Databases(ctx context.Context, db pgcall.Querier) ([]string, error) {
	return pgcall.Collect(ctx, db, pgx.RowTo[string], `SELECT datname::text FROM pg_catalog.pg_database
		WHERE datallowconn AND NOT datistemplate AND pg_catalog.has_database_privilege(oid, 'CONNECT') ORDER BY datname`)
}

// occupant is a row of pgslots._occupants().
type occupant struct {
	*Ticket
	queueID, parentID int
	state             string
}

func scanOccupant(row pgx.CollectableRow) (occupant, error) {
	o := occupant{Ticket: new(Ticket)}
	var stamp int64
	var idleSince *int64
	err := row.Scan(&o.queueID, &o.parentID, &o.state, &o.WouldWait, &o.PID, &o.Role, &o.Application, &o.Key, &o.Query, &o.Position,
		&o.Weight, &stamp, &idleSince, &o.Hidden, &o.keyID, &o.observedIn, &o.Absent)
	o.Since, o.Waiting = time.UnixMilli(stamp), o.state == "waiting"
	if idleSince != nil {
		o.IdleSince = time.UnixMicro(*idleSince)
	}
	return o, err
}

func (q *Queue) count(o occupant) {
	switch o.state {
	case "active":
		q.Holders, q.Active = append(q.Holders, o.Ticket), q.Active+o.Weight
	case "waiting":
		q.Waiters = append(q.Waiters, o.Ticket)
	case "uncalled":
		q.Uncalled = append(q.Uncalled, o.Ticket)
	case "governing":
		q.EffectiveLimit, q.GovernorPID = min(q.EffectiveLimit, o.Weight), o.PID
	}
	if o.WouldWait {
		q.WouldWait++
	}
}

// LongestWait is how long the oldest waiter has waited by then.
func (q *Queue) LongestWait(now time.Time) (longest time.Duration) {
	for _, w := range q.Waiters {
		longest = max(longest, now.Sub(w.Since))
	}
	return longest
}

// Tickets lists every holder and waiter once, queue by queue.
func (c Census) Tickets() (tickets []*Ticket) {
	for _, q := range c.Queues {
		for _, list := range [][]*Ticket{q.Holders, q.Waiters} {
			for _, t := range list {
				if t.Queue == q.Name {
					tickets = append(tickets, t)
				}
			}
		}
	}
	return tickets
}
