package load

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// Source is where a load runs.
type Source struct {
	open func(context.Context, Options, demand) (runner, error)
	// pooled says that the caller cannot be using the load's connections meanwhile.
	pooled bool
}

// demand is what a load needs of its source.
type demand struct {
	// width is the most lanes that it can use.
	width int
	// held asks for connections that are kept to the end, even at read committed.
	held bool
	// measured says that the server will measure its rows, which may come from a cursor.
	measured bool
	// shape tells which settings its queries make and read.
	shape shape
}

type runner interface {
	// run runs a level. The first query always goes to the same connection, if they are held.
	run(ctx context.Context, level []*query) error
	// checkTables gives ErrTableChanged if the queries so far may have missed rows.
	checkTables(ctx context.Context) error
	// Close gives back what open took.
	Close(ctx context.Context) error
}

// Tx runs loads in the caller's transaction, so that they see its uncommitted writes. The queries of a level are
// pipelined. It takes no slot: begin the transaction with pgslots.Begin for that.
func Tx(tx pgx.Tx) Source {
	return Source{open: func(ctx context.Context, opts Options, _ demand) (runner, error) {
		return borrow(ctx, tx, opts)
	}}
}

// Conn runs loads on one connection: as Tx does if it is in a transaction, and otherwise in a REPEATABLE READ transaction
// of their own, with one slot.
func Conn(conn *pgx.Conn) Source {
	return Source{open: func(ctx context.Context, opts Options, d demand) (runner, error) {
		if conn.PgConn().TxStatus() != 'I' {
			return borrow(ctx, conn, opts)
		}
		g := &Group{opts: opts, isolation: pgx.RepeatableRead, demand: demand{width: 1, measured: d.measured}}
		return g, g.begin(ctx, &lane{conn: conn, release: func() {}})
	}}
}

// Snapshot runs loads on several connections of a pool that all see one state of the database.
func Snapshot(pool *pgxpool.Pool) Source {
	return Source{pooled: true, open: func(ctx context.Context, opts Options, d demand) (runner, error) {
		if d.width > 1 {
			if err := opts.await(ctx, "a connection", func(ctx context.Context) error { return d.findSetters(ctx, pool) }); err != nil {
				return nil, err
			}
		}
		return openGroup(ctx, &Group{pool: pool, opts: opts, isolation: pgx.RepeatableRead, demand: d})
	}}
}

// ReadCommitted runs loads whose queries each see what is committed when they start, so that parts of the result can
// disagree. Under All each query takes a connection and a slot for itself alone. Stream and Graph keep theirs to the end, as
// does a plan that makes a setting.
func ReadCommitted(pool *pgxpool.Pool) Source {
	return Source{pooled: true, open: func(ctx context.Context, opts Options, d demand) (runner, error) {
		if d.width > 1 || !d.held && len(d.shape.widths) > 0 {
			if err := opts.await(ctx, "a connection", func(ctx context.Context) error { return d.findSetters(ctx, pool) }); err != nil {
				return nil, err
			}
		}
		if !d.held && !d.shape.setsConfig {
			return queryByQuery{pool, opts}, nil
		}
		return openGroup(ctx, &Group{pool: pool, opts: opts, isolation: pgx.ReadCommitted, demand: d})
	}}
}

func using(ctx context.Context, source Source, opts Options, d demand, work func(runner) error) (err error) {
	d.measured = opts.MaxTotalBytes > 0 || opts.Budget != nil
	r, err := source.open(ctx, opts, d)
	if err != nil {
		return err
	}
	defer closing(ctx, r, &err)
	// A statement that was cancelled on the context's behalf fails with the server's error.
	if err = work(r); err != nil && ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	}
	return err
}

func (s Source) check(opts Options) (Options, error) {
	if s.open == nil {
		return opts, fmt.Errorf("%w: the Source is empty; make one with load.Snapshot, load.Conn or their kin", pgslots.ErrInvalid)
	}
	return opts.withDefaults()
}

// closing reports a failure to close unless there was an earlier one.
func closing(ctx context.Context, r runner, err *error) {
	if closeErr := r.Close(ctx); *err == nil {
		*err = closeErr
	}
}

// borrowed is the caller's transaction.
type borrowed struct {
	db      querier
	formats changedFormats
}

func borrow(ctx context.Context, db querier, opts Options) (b borrowed, err error) {
	b.db = db
	if b.formats, err = swapFormats(ctx, db, sqltext.FormatNames, sqltext.FormatValues, nil); err == nil {
		err = setUp(ctx, connOf(db), opts)
	}
	if err != nil {
		_ = b.Close(ctx)
	}
	return b, err
}

func (b borrowed) run(ctx context.Context, level []*query) error { return pipeline(ctx, b.db, level) }

func (b borrowed) checkTables(ctx context.Context) error { return checkTables(ctx, b.db) }

func (b borrowed) Close(ctx context.Context) error { return b.formats.restore(ctx, b.db) }

type queryByQuery struct {
	pool *pgxpool.Pool
	opts Options
}

func (r queryByQuery) run(ctx context.Context, level []*query) error {
	queries, ctx := errgroup.WithContext(ctx)
	queries.SetLimit(r.opts.Lanes)
	for _, q := range level {
		queries.Go(func() (err error) {
			g, err := openGroup(ctx, &Group{pool: r.pool, opts: r.opts, isolation: pgx.ReadCommitted, demand: demand{width: 1}})
			if err != nil {
				return q.failed(err)
			}
			defer closing(ctx, g, &err)
			return g.run(ctx, []*query{q})
		})
	}
	return queries.Wait()
}

func (queryByQuery) checkTables(context.Context) error { return nil }

func (queryByQuery) Close(context.Context) error { return nil }
