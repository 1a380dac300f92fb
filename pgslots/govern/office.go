package govern

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/rule"
)

// office is what the acting governor holds on its session. After an error only the server knows that, so the connection
// must be closed.
type office struct {
	conn    *pgx.Conn
	queueID int
	// allowed is what has been announced, if anything. offered is its limit, or 0 while the pacer rests.
	allowed           *rule.Decision
	capacity, offered int
	pacer             rule.Pacer
	// held has a flag for each slot. settled says that they are the right number, and that no holder shares any.
	held     []bool
	settled  bool
	runaways map[census.Identity]runaway
}

// shortestTimeoutSQL gives nanoseconds, or 0 for none.
const shortestTimeoutSQL = "SELECT coalesce(min(queue_timeout_ms), 0) * 1000000::bigint FROM pgslots._queue WHERE $1 IN (id, parent_id) AND queue_timeout_ms > 0"

// allow takes or frees what slots it can at once, and then announces the limit.
func (o *office) allow(ctx context.Context, capacity int, decision rule.Decision) error {
	var former *int
	if o.allowed != nil {
		former = &o.allowed.Limit
	}
	if o.allowed, o.pacer.Share = &decision, decision.Share; o.pacer.Cycle() > 0 {
		if err := o.conn.QueryRow(ctx, shortestTimeoutSQL, o.queueID).Scan((*int64)(&o.pacer.Timeout)); err != nil {
			return err
		}
	}
	if capacity == o.capacity && former != nil && decision.Limit == *former {
		return nil
	}
	o.pace()
	o.capacity = capacity
	o.held = append(o.held, make([]bool, max(capacity+1-len(o.held), 0))...)
	if err := o.withhold(ctx, 0); err != nil {
		return err
	}
	_, err := o.conn.Exec(ctx, "SELECT pgslots._announce($1, $2, $3)", o.queueID, decision.Limit, former)
	return err
}

// pace sets what is offered now, and says for how long at most that holds.
func (o *office) pace() time.Duration {
	open, lasts := o.pacer.Step(time.Now(), o.offered == 0 && o.settled)
	offered := 0
	if open {
		offered = o.allowed.Limit
	}
	o.offered, o.settled = offered, o.settled && offered == o.offered
	return lasts
}

func (o *office) withhold(ctx context.Context, patience time.Duration) error {
	return o.conn.QueryRow(ctx, "SELECT held, settled FROM pgslots._withhold($1, $2, $3, $4, $5)",
		o.queueID, o.capacity, o.offered, patience.Milliseconds(), o.held).Scan(&o.held, &o.settled)
}

// withholdUntil keeps each statement short, since the server notices only between two that the governor has died.
func (o *office) withholdUntil(ctx context.Context, deadline time.Time) error {
	for ctx.Err() == nil && time.Until(deadline) > time.Millisecond {
		if span := min(o.pace(), time.Until(deadline), tick); o.settled {
			interrupt.Sleep(ctx, span)
		} else if err := o.withhold(ctx, span); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (o *office) leave(ctx context.Context) error {
	_, err := o.conn.Exec(ctx, "SELECT pg_catalog.pg_advisory_unlock_all()")
	return err
}
