package pgslots

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Status is the state of a database's queues. Its parts are read a moment apart.
type Status struct {
	// Enabled is false while all queuing is switched off.
	Enabled bool
	Queues  []Queue
	// Bindings are by role.
	Bindings []Binding
	// Tickets are by queue: holders, oldest first, then waiters in order.
	Tickets []Ticket
	// Bypassers are those that pg_stat_activity shows to the reader, by queue and oldest first.
	Bypassers []Bypasser
	// Time is the server's clock, against which to take ages.
	Time time.Time
}

// Queue is a row of the view pgslots.queues.
type Queue struct {
	Name        string
	ActiveLimit int
	// Active is the weight held, which stays above a lowered limit until earlier holders end.
	Active       int
	Waiting      int
	QueueTimeout time.Duration
	MaxWaiting   int
	IdleTimeout  time.Duration
	// Roles use the queue when they name none. GrantedTo may name it.
	Roles     []string
	GrantedTo []string
	// OwnRole is the role whose own queue this is, if any.
	OwnRole string
	// Observe says that nobody waits. WouldWait is how many of those running are beyond the limit, whether they
	// called for a slot or not.
	Observe   bool
	WouldWait int
	// Paused says that nobody is admitted, and Rejecting that newcomers do not wait either.
	Paused    bool
	Rejecting bool
	// KeyFrom is the setting whose values share the queue, or empty.
	KeyFrom                 string
	KeyLimit, KeyMaxWaiting int
	// Parent is empty for none. A parent's Active and Waiting include its children's.
	Parent string
	// EffectiveLimit is ActiveLimit less what the queue's governor withholds. GovernorPID is 0 where there is none.
	EffectiveLimit, GovernorPID int
	// SlowerThan is zero where every transaction takes a slot.
	SlowerThan time.Duration
	// ServerWide says that the limit also counts ActiveElsewhere, the weight held in other databases.
	ServerWide      bool
	ActiveElsewhere int
}

// Binding is a row of the view pgslots.bindings.
type Binding struct {
	Role, Queue string
	// Setting and Pattern are empty unless the binding applies only while that setting matches.
	Setting, Pattern string
}

// Ticket is a row of the view pgslots.tickets. Since, IdleSince and Query are zero where pg_stat_activity hides that
// session from the reader.
type Ticket struct {
	Queue string
	// PID is 0 for a prepared transaction.
	PID int
	// Role is the role that logged in.
	Role  string
	State TicketState
	// Position counts from 1 for waiters, and is 0 for holders.
	Position int
	Weight   int
	// Since is when a holder was admitted, or a waiter arrived.
	Since time.Time
	// IdleSince is set for a holder that is idle in its transaction.
	IdleSince       time.Time
	ApplicationName string
	Query           string
	// Lanes are the process ids of other connections that work under this ticket, as those of a parallel load do.
	Lanes []int
	// WouldWait marks those beyond the limit of an observed queue.
	WouldWait bool
	// Key is the first 25 bytes of its key.
	Key string
}

// Bypasser is a row of the view pgslots.bypassers: a transaction of a limited role that holds no slot.
type Bypasser struct {
	Queue string
	PID   int
	Role  string
	// Since is when the transaction began.
	Since           time.Time
	Idle            bool
	ApplicationName string
	Query           string
}

// TicketState says whether a ticket holds or waits.
type TicketState string

// The states.
const (
	TicketActive  TicketState = "active"
	TicketWaiting TicketState = "waiting"
)

// ReadStatus reads the queues and tickets of the database that db is connected to.
func ReadStatus(ctx context.Context, db Querier) (Status, error) {
	// Durations and times travel as numbers, which no DateStyle or IntervalStyle can change.
	queues, err := collect(ctx, db, scanQueue, `
		SELECT queue, active_limit, active, waiting, (extract(epoch FROM queue_timeout) * 1e9)::bigint, max_waiting,
		       (extract(epoch FROM idle_timeout) * 1e9)::bigint, roles, granted_to, coalesce(own_role, ''),
		       observe, would_wait, paused, rejecting, coalesce(key_from, ''), key_limit, key_max_waiting, coalesce(parent, ''),
		       effective_limit, coalesce(governor_pid, 0), (extract(epoch FROM slower_than) * 1e9)::bigint, server_wide, active_elsewhere
		FROM pgslots.queues`)
	if err != nil {
		return Status{}, err
	}
	tickets, err := collect(ctx, db, scanTicket, `
		SELECT queue, coalesce(pid, 0), coalesce(role, ''), state, coalesce(position, 0), weight,
		       (extract(epoch FROM since) * 1e6)::bigint, (extract(epoch FROM idle_since) * 1e6)::bigint,
		       coalesce(application_name, ''), coalesce(query, ''), lanes, would_wait, coalesce(key, '')
		FROM pgslots.tickets`)
	if err != nil {
		return Status{}, err
	}
	bypassers, err := collect(ctx, db, scanBypasser, `
		SELECT queue, pid, coalesce(role, ''), (extract(epoch FROM since) * 1e6)::bigint, idle, application_name, query
		FROM pgslots.bypassers`)
	if err != nil {
		return Status{}, err
	}
	bindings, err := collect(ctx, db, pgx.RowToStructByPos[Binding],
		"SELECT role, queue, coalesce(setting, ''), coalesce(pattern, '') FROM pgslots.bindings")
	if err != nil {
		return Status{}, err
	}
	overall, err := collect(ctx, db, scanOverall, "SELECT pgslots.is_enabled(), (extract(epoch FROM clock_timestamp()) * 1e6)::bigint")
	if err != nil {
		return Status{}, err
	}
	status := overall[0]
	status.Queues, status.Bindings, status.Tickets, status.Bypassers = queues, bindings, tickets, bypassers
	return status, nil
}

func scanOverall(row pgx.CollectableRow) (s Status, err error) {
	var now int64
	err = row.Scan(&s.Enabled, &now)
	s.Time = time.UnixMicro(now)
	return s, err
}

func scanBypasser(row pgx.CollectableRow) (b Bypasser, err error) {
	var since int64
	err = row.Scan(&b.Queue, &b.PID, &b.Role, &since, &b.Idle, &b.ApplicationName, &b.Query)
	b.Since = time.UnixMicro(since)
	return b, err
}

func scanQueue(row pgx.CollectableRow) (q Queue, err error) {
	err = row.Scan(&q.Name, &q.ActiveLimit, &q.Active, &q.Waiting, (*int64)(&q.QueueTimeout), &q.MaxWaiting,
		(*int64)(&q.IdleTimeout), &q.Roles, &q.GrantedTo, &q.OwnRole, &q.Observe, &q.WouldWait, &q.Paused, &q.Rejecting,
		&q.KeyFrom, &q.KeyLimit, &q.KeyMaxWaiting, &q.Parent, &q.EffectiveLimit, &q.GovernorPID, (*int64)(&q.SlowerThan),
		&q.ServerWide, &q.ActiveElsewhere)
	return q, err
}

func scanTicket(row pgx.CollectableRow) (t Ticket, err error) {
	var since, idleSince *int64
	err = row.Scan(&t.Queue, &t.PID, &t.Role, &t.State, &t.Position, &t.Weight, &since, &idleSince, &t.ApplicationName, &t.Query, &t.Lanes,
		&t.WouldWait, &t.Key)
	if since != nil {
		t.Since = time.UnixMicro(*since)
	}
	if idleSince != nil {
		t.IdleSince = time.UnixMicro(*idleSince)
	}
	return t, err
}
