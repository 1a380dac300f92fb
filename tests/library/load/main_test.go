package load_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

func TestMain(m *testing.M) { h.Main(m, h.NoGoroutineLeft) }

// item is a row of any table in these tests.
type item struct {
	ID, Parent int64
	Value      int64
	Body       string
	Below      map[string][]item `db:"-"`
}

func itemID(i *item) *int64 { return &i.ID }

func child(name, sql string, relations ...load.Relation[item]) load.Relation[item] {
	return load.Many(name, load.Query(sql, relations...), itemID, func(i *item) *int64 { return &i.Parent }, func(parent *item, rows []item) {
		if parent.Below == nil {
			parent.Below = map[string][]item{}
		}
		parent.Below[name] = rows
	})
}

// fan is one root with a child for each value, which is an SQL expression.
func fan(values ...string) load.Plan[item] {
	var children []load.Relation[item]
	for i, value := range values {
		children = append(children, child(fmt.Sprint("c", i), "SELECT parent, ("+value+")::bigint AS value FROM unnest($1::bigint[]) parent"))
	}
	return load.Query("SELECT 1 AS id", children...)
}

// blocked is a value that waits until the advisory lock 1 is free.
const blocked = "pg_advisory_xact_lock_shared(1)::text || '0'"

func awaitBlocked(db *h.DB, lanes int) {
	db.T.Helper()
	h.AwaitValue(db.Admin, lanes, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'")
}

type loader[T any] func(context.Context, load.Source, load.Plan[T], load.Options) ([]T, error)

func collect[T any](rows iter.Seq2[T, error]) (all []T, err error) {
	for row, err := range rows {
		if err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	return all, nil
}

func loaders[T any]() map[string]loader[T] {
	return map[string]loader[T]{
		"all": load.All[T],
		"stream": func(ctx context.Context, source load.Source, plan load.Plan[T], opts load.Options) ([]T, error) {
			return collect(load.Stream(ctx, source, plan, opts))
		},
	}
}

type result struct {
	rows []item
	err  error
}

func start(ctx context.Context, run loader[item], source load.Source, plan load.Plan[item], opts load.Options) <-chan result {
	return h.Go(func() result {
		rows, err := run(ctx, source, plan, opts)
		return result{rows, err}
	})
}

func finished(t *testing.T, pending <-chan result) []item {
	t.Helper()
	r := h.Receive(t, "the load", pending)
	h.Check(t, r.err)
	return r.rows
}

func wantPath(t *testing.T, err error, path string) {
	t.Helper()
	if failure, ok := errors.AsType[*load.Error](err); !ok || failure.Path != path {
		t.Fatalf("got %v, want a failure of %s", err, path)
	}
}

// allReturned does not wait: everything must be back by the time a load returns.
func allReturned(db *h.DB, pool *pgxpool.Pool) {
	db.T.Helper()
	h.Equal(db.T, "connections in use", pool.Stat().AcquiredConns(), 0)
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.tickets")
	h.Expect(db.Admin, 0, `SELECT count(*) FROM pg_stat_activity
		WHERE datname = current_database() AND backend_type = 'client backend' AND xact_start IS NOT NULL AND pid <> pg_backend_pid()`)
}
