package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// All loads every root of the plan with everything beneath it, in the root query's order. The context governs the whole
// load. The first error cancels the other queries and gives no rows; every connection and slot is back on return.
//
// A plan whose loads keep taking under 2 ms runs on one lane of a snapshot pool, until it takes longer.
func All[T any](ctx context.Context, source Source, plan Plan[T], opts Options) ([]T, error) {
	roots := []T{}
	var t tree
	root := plan.query(RootPath, nil, &roots)
	root.then = func() ([]*query, error) { return plan.startRelations("", roots, &t), nil }
	pace, width := cmp.Or(plan.pace, new(pace)), plan.widestLevel()
	if pace.isQuick() {
		width = 1
	}
	err := using(ctx, source, opts, demand{width: width}, func(r runner) error {
		defer func(started time.Time) { pace.record(time.Since(started)) }(time.Now())
		doubt := true
		if g, own := r.(*Group); own && g.Lanes() == 1 {
			t.ending = glance(&doubt)
		}
		if err := t.load(ctx, r, []*query{root}); err != nil || !doubt {
			return err
		}
		return r.checkTables(ctx)
	})
	if err != nil {
		return nil, err
	}
	t.assemble()
	return roots, nil
}

// query is one statement of a level.
type query struct {
	path string
	sql  string
	args []any
	// scan takes each row, on the goroutine of the query's lane.
	scan func(pgx.CollectableRow) error
	// once says not to leave the statement prepared. It must be alone in its level.
	once bool
	// leaf says that no query can follow from this one.
	leaf bool
	// then runs once the whole level is in, and returns this query's share of the next.
	then func() ([]*query, error)
}

// tree is one load in progress.
type tree struct {
	// attach hands rows to their parents, from the top down.
	attach []func()
	// meter, if set, bounds the bytes that the queries may return.
	meter *meter
	// ending, if set, is pipelined behind the last level, which saves a round trip.
	ending *query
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
			sent = append(level, t.ending) //nolint:gocritic // level must stay without it
		}
		if err := r.run(ctx, sent); err != nil {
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

func (q *query) failed(err error) error {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == "55P03" {
		err = fmt.Errorf("a table stayed locked, perhaps by DDL that waits for this load; try again: %w", err)
	}
	return &Error{Path: q.path, Err: err}
}

func (q *query) read(rows pgx.Rows, err error) error {
	if err == nil {
		defer rows.Close()
		for err == nil && rows.Next() {
			err = q.scan(rows)
		}
		if err == nil {
			err = rows.Err()
		}
	}
	if err != nil {
		return q.failed(err)
	}
	return nil
}

// querier is a connection or a transaction.
type querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults
}

// unpreparedMode keeps the wire format of the connection's other queries, since pgx does not decode both alike.
func (q *query) unpreparedMode(db querier) pgx.QueryExecMode {
	if len(q.args) == 0 && q.scan == nil {
		return pgx.QueryExecModeExec
	}
	conn, isConn := db.(*pgx.Conn)
	if !isConn {
		conn = db.(pgx.Tx).Conn()
	}
	if mode := conn.Config().DefaultQueryExecMode; mode == pgx.QueryExecModeExec || mode == pgx.QueryExecModeSimpleProtocol {
		return mode
	}
	return pgx.QueryExecModeDescribeExec
}

// pipeline runs queries on one connection in one round trip.
func pipeline(ctx context.Context, db querier, queries []*query) error {
	if len(queries) == 1 {
		q, args := queries[0], queries[0].args
		if q.once {
			args = append([]any{q.unpreparedMode(db)}, args...)
		}
		return q.read(db.Query(ctx, q.sql, args...))
	}
	var batch pgx.Batch
	for _, q := range queries {
		batch.Queue(q.sql, q.args...)
	}
	results := db.SendBatch(ctx, &batch)
	for _, q := range queries {
		rows, err := results.Query()
		// pgx prepares the whole batch first, and reports any query's failure at the first result.
		if unprepared, ok := errors.AsType[pgx.ErrPreprocessingBatch](err); ok {
			q = queries[max(0, slices.IndexFunc(queries, func(q *query) bool { return q.sql == unprepared.SQL() }))]
		}
		if err := q.read(rows, err); err != nil {
			_ = results.Close()
			return err
		}
	}
	return results.Close()
}
