package govern

import (
	"context"
	"maps"
	"time"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/evict"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// cancelGrace is how long a holder gets to go, after a cancel and again after a disconnection.
const cancelGrace = 2 * time.Second

// runaway is what has been done about a holder.
type runaway struct {
	cancelled, disconnected time.Time
	// refused says that the role may not end it.
	refused bool
}

// isBeyondReach says that a waiter must get another holder's slots.
func (r runaway) isBeyondReach(now time.Time) bool {
	return r.refused || !r.disconnected.IsZero() && now.Sub(r.disconnected) > cancelGrace
}

// endRunaways ends those of the queue's holders who are older than MaxHold, and whose slots the head of some line needs.
func (g *governor) endRunaways(ctx context.Context, o *office, q *census.Queue, prospects map[*census.Ticket]census.Prospect, now time.Time) {
	old := map[census.Identity]bool{}
	for _, t := range q.Holders {
		// A prepared transaction has no session to end.
		old[t.Identity()] = now.Sub(t.Since) >= g.MaxHold && t.PID != 0
	}
	maps.DeleteFunc(o.runaways, func(id census.Identity, _ runaway) bool { return !old[id] })
	mayGo := func(t *census.Ticket) bool { return old[t.Identity()] && !o.runaways[t.Identity()].isBeyondReach(now) }
	for w, prospect := range prospects {
		if prospect.Line == nil || prospect.Line.Head != w {
			continue
		}
		for _, t := range prospect.Line.InTheWay(mayGo) {
			o.runaways[t.Identity()] = g.endRunaway(ctx, o, t, w, now)
		}
	}
}

// endRunaway takes the next step against a holder, if one is due.
func (g *governor) endRunaway(ctx context.Context, o *office, t, waiter *census.Ticket, now time.Time) runaway {
	r := o.runaways[t.Identity()]
	manner, message, done := evict.Cancel, "cancelled a holder that is too old", &r.cancelled
	if !r.cancelled.IsZero() {
		manner, message, done = evict.Disconnect, "disconnected a holder that stayed after a cancel", &r.disconnected
	}
	if now.Sub(r.cancelled) < cancelGrace || !r.disconnected.IsZero() {
		return r
	}
	found, err := evict.End(ctx, o.conn, t, manner)
	if err != nil {
		r.refused = pgcall.SQLState(err) == "42501"
		g.log.Warn("cannot end a holder that is too old", "pid", t.PID, "role", t.Role, "error", err)
	} else if found {
		*done = now
		// Not its statement, which the log's readers may have no right to see.
		g.log.Warn(message, "pid", t.PID, "role", t.Role, "application", t.Application, "held", now.Sub(t.Since).Round(time.Millisecond), "waiter", waiter.PID)
		g.metrics.noteEviction(manner)
		if g.OnRunaway != nil {
			g.OnRunaway(Runaway{Queue: t.Queue, Role: t.Role, Key: t.Key, Query: t.Query, PID: t.PID, Held: now.Sub(t.Since), Disconnected: manner == evict.Disconnect})
		}
	}
	return r
}
