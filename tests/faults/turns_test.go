package faults_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

const turnLength = 10 * time.Millisecond

// calls are a client's latest, in the order in which they began. One that goes on has no end.
type calls struct {
	mu     sync.Mutex
	latest []*span
}

// make gives a call the earliest time at which its slot can have been asked for. A turn that it inherits was admitted
// during a call that had not ended one turn ago. So a turn that lasts too long shows as a broken order.
func (c *calls) make(call func(asked time.Time) error) error {
	c.mu.Lock()
	own := &span{From: time.Now()}
	c.latest = append(slices.DeleteFunc(c.latest, func(s *span) bool { return !s.To.IsZero() && own.From.Sub(s.To) > turnLength }), own)
	asked := c.latest[0].From
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		own.To = time.Now()
	}()
	return call(asked)
}

func (c client) callInTurn(ctx context.Context, random *rand.Rand) error {
	ctx = context.WithoutCancel(ctx)
	return c.calls.make(func(asked time.Time) error {
		return pgslots.BeginFunc(ctx, c.pool, pgslots.Options{Line: c.turnLine}, func(tx pgx.Tx) error { return stay(ctx, tx, random, asked, 1) })
	})
}

func (c client) callThroughProxyInTurn(ctx context.Context, random *rand.Rand) error {
	return c.calls.make(func(asked time.Time) error { return c.callPlainly(context.WithoutCancel(ctx), random, asked) })
}
