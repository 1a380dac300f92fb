package govern

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/census"
)

// office is what the acting governor holds on its session. After an error only the server knows that, so the connection
// must be closed.
type office struct {
	conn    *pgx.Conn
	queueID int
	// allowed is the announced limit, or -1 before there is one.
	capacity, allowed int
	// held has a flag for each slot. settled says that they are the right number, and that no holder shares any.
	held     []bool
	settled  bool
	runaways map[census.Identity]runaway
}

// allow takes or frees what slots it can at once, and then announces the limit.
func (o *office) allow(ctx context.Context, capacity, allowed int) error {
	if capacity == o.capacity && allowed == o.allowed {
		return nil
	}
	var former *int
	if o.allowed >= 0 {
		former = new(o.allowed)
	}
	o.capacity, o.allowed = capacity, allowed
	o.held = append(o.held, make([]bool, max(capacity+1-len(o.held), 0))...)
	if err := o.withhold(ctx, 0); err != nil {
		return err
	}
	_, err := o.conn.Exec(ctx, "SELECT pgslots._announce($1, $2, $3)", o.queueID, allowed, former)
	return err
}

func (o *office) withhold(ctx context.Context, patience time.Duration) error {
	return o.conn.QueryRow(ctx, "SELECT held, settled FROM pgslots._withhold($1, $2, $3, $4, $5)",
		o.queueID, o.capacity, o.allowed, patience.Milliseconds(), o.held).Scan(&o.held, &o.settled)
}

// withholdUntil keeps each statement short, since the server notices only between two that the governor has died.
func (o *office) withholdUntil(ctx context.Context, deadline time.Time) error {
	for !o.settled && time.Until(deadline) > time.Millisecond {
		if err := o.withhold(ctx, min(time.Until(deadline), tick)); err != nil {
			return err
		}
	}
	interrupt.Sleep(ctx, time.Until(deadline))
	return ctx.Err()
}

func (o *office) leave(ctx context.Context) error {
	_, err := o.conn.Exec(ctx, "SELECT pg_catalog.pg_advisory_unlock_all()")
	return err
}
