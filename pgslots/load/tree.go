package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

// All loads every root of the plan with everything beneath it, in the root query's order. The context governs the whole
// load. The first error cancels the other queries and gives no rows; every connection and slot is back on return.
//
// It holds the whole result at once: bound that with Options.MaxTotalBytes or Budget, or use Stream. A plan whose parallel
// queries keep taking under 2 ms runs on one lane of a snapshot pool, until they take longer. A load may start again if it is
// quick and meets DDL, or if it has to wait for its Budget.
func All[T any](ctx context.Context, source Source, plan Plan[T], opts Options) (roots []T, err error) {
	if opts, err = source.check(opts); err != nil {
		return nil, err
	}
	pace := paceOf(plan.shape)
	err = withinBudget(ctx, source, &opts, func(c *claim) (err error) {
		if roots, err = all(ctx, source, plan, opts, c, pace, pace.mayEndEarly()); errors.Is(err, errEndedEarly) {
			pace.becomeWary()
			roots, err = all(ctx, source, plan, opts, c, pace, false)
		}
		return err
	})
	return roots, err
}

var errEndedEarly = errors.New("the transaction ended before its tables were checked")

func all[T any](ctx context.Context, source Source, plan Plan[T], opts Options, c *claim, pace *pace, endEarly bool) ([]T, error) {
	roots := []T{}
	var t tree
	found := plan.watchers.origins(plan, nil)
	root := plan.query(RootPath, nil, found, &roots)
	root.then = func() ([]*query, error) { return plan.startRelations("", roots, []origins{found}, &t), nil }
	width := plan.shape.lanes()
	if pace.isQuick() {
		width = 1
	}
	err := using(ctx, source, opts, demand{width: width, shape: plan.shape}, func(r runner) error {
		defer func(started time.Time) { pace.record(time.Since(started), t.wideTime) }(time.Now())
		return t.loadWhole(ctx, r, root, opts.MaxTotalBytes, c, endEarly)
	})
	if err != nil {
		return nil, err
	}
	t.assemble()
	return roots, nil
}

// loadWhole loads a tree within maxBytes or a claim, if it has either, and checks its tables.
func (t *tree) loadWhole(ctx context.Context, r runner, root *query, maxBytes int64, c *claim, endEarly bool) error {
	bound := "MaxTotalBytes"
	if c != nil {
		bound, maxBytes = "the whole Budget", c.from.Stats().Capacity
	}
	if maxBytes > 0 || c != nil {
		t.meter = &meter{final: true, claim: c, first: maxBytes}
		t.meter.room.Store(maxBytes)
	}
	doubt := true
	g, own := r.(*Group)
	if own && g.Lanes() == 1 {
		if t.ending = []*query{glance(&doubt)}; endEarly {
			t.ending = append(t.ending, &query{path: RootPath, sql: "ROLLBACK"})
		}
	}
	switch err := t.load(ctx, r, []*query{root}); {
	case errors.Is(err, errNoRoom) && c != nil && t.meter.room.Load() >= 0:
		return errClaimShort
	case errors.Is(err, errNoRoom):
		return &Error{Path: t.meter.overflow.Load().path, Err: fmt.Errorf(
			"%w: the result is above %s, %d; raise that, select less, or use Stream", ErrTooLarge, bound, maxBytes)}
	case err != nil || !doubt:
		return err
	case own && g.lanes[0].conn.PgConn().TxStatus() == 'I':
		return errEndedEarly
	}
	return r.checkTables(ctx)
}

// tree is one load in progress.
type tree struct {
	// attach hands rows to their parents, from the top down.
	attach []func()
	// meter, if set, bounds the bytes that the queries may return.
	meter *meter
	// ending, if set, is pipelined behind the last level, which saves a round trip.
	ending []*query
	// wideTime is what the levels of several queries have taken.
	wideTime time.Duration
	// collations keeps the answer of looseCollations.
	collations atomic.Pointer[[]string]
}

func (t *tree) load(ctx context.Context, r runner, level []*query) error {
	for len(level) > 0 {
		if t.meter != nil {
			for _, q := range level {
				t.meter.bound(q)
			}
		}
		sent := level
		if t.ending != nil && !slices.ContainsFunc(level, func(q *query) bool { return !q.leaf }) {
			sent = slices.Concat(level, t.ending)
		}
		started := time.Now()
		err := r.run(ctx, sent)
		if len(level) > 1 {
			t.wideTime += time.Since(started)
		}
		if err != nil {
			return err
		}
		var next []*query
		for _, q := range level {
			below, err := q.then()
			if err != nil {
				return q.failed(err)
			}
			next = append(next, below...)
		}
		level = next
	}
	return nil
}

// assemble works from the leaves up, so that a setter may copy what it is given.
func (t *tree) assemble() {
	for _, attach := range slices.Backward(t.attach) {
		attach()
	}
}
