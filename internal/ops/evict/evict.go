// Package evict takes holders and waiters out of their queues.
package evict

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// Filter picks tickets. A ticket must meet every field that is set, and only PID picks a waiter.
type Filter struct {
	PID int
	// Queue covers its children too.
	Queue           string
	Idle, OlderThan time.Duration
}

// errHidden comes with the tickets that could be judged.
var errHidden = errors.New("cannot tell whether other roles' holders are idle; that takes pg_read_all_stats")

// Pick never picks a prepared transaction, which has no session to end.
func (f Filter) Pick(c census.Census) (picked []*census.Ticket, err error) {
	tickets := c.Tickets()
	if f.Queue != "" {
		q, err := c.Queue(f.Queue)
		if err != nil {
			return nil, err
		}
		tickets = slices.Concat(q.Holders, q.Waiters)
	}
	for _, t := range tickets {
		switch {
		case t.PID == 0, f.PID != 0 && t.PID != f.PID, f.PID == 0 && t.Waiting, f.OlderThan > 0 && c.Time.Sub(t.Since) < f.OlderThan:
		case f.Idle > 0 && t.Hidden:
			err = errHidden
		case f.Idle == 0 || !t.IdleSince.IsZero() && c.Time.Sub(t.IdleSince) >= f.Idle:
			picked = append(picked, t)
		}
	}
	return picked, err
}

// Manner is how a ticket is ended.
type Manner int

const (
	// Disconnect ends the session, and those of its lanes.
	Disconnect Manner = iota
	// DisconnectIfStillIdle spares a holder that has run a statement since the census.
	DisconnectIfStillIdle
	// Cancel ends their running statements. That frees a transaction's slot, unless a savepoint catches the error.
	Cancel
)

// End says whether the ticket was still there. A session that has moved on since the census is left alone.
func End(ctx context.Context, db pgcall.Querier, t *census.Ticket, manner Manner) (bool, error) {
	sent, err := pgcall.Collect(ctx, db, pgx.RowTo[bool], `
		SELECT CASE WHEN $4 THEN pg_cancel_backend(p) ELSE pg_terminate_backend(p) END FROM pgslots._occupants() t, unnest(t.pid || t.lanes) p
		WHERE t.pid = $1 AND t.stamp = $2 AND t.state = CASE WHEN $3 THEN 'waiting' ELSE 'active' END
		  AND (NOT $5 OR (extract(epoch FROM t.idle_since) * 1e6)::bigint = $6)`,
		t.PID, t.Since.UnixMilli(), t.Waiting, manner == Cancel, manner == DisconnectIfStillIdle, t.IdleSince.UnixMicro())
	if pgcall.SQLState(err) == "42501" {
		return false, fmt.Errorf("cannot evict %d; that takes pg_signal_backend, or a superuser for a superuser's session: %w", t.PID, err)
	}
	return slices.Contains(sent, true), err
}

// Staying gives the tickets a second to go, and returns those that have not.
func Staying(ctx context.Context, db pgcall.Querier, tickets []*census.Ticket) ([]*census.Ticket, error) {
	for until := time.Now().Add(time.Second); len(tickets) > 0 && time.Now().Before(until); {
		time.Sleep(50 * time.Millisecond)
		c, err := census.Read(ctx, db)
		if err != nil {
			return nil, err
		}
		present := map[census.Identity]bool{}
		for _, t := range c.Tickets() {
			present[t.Identity()] = true
		}
		tickets = slices.DeleteFunc(slices.Clone(tickets), func(t *census.Ticket) bool { return !present[t.Identity()] })
	}
	return tickets, nil
}
