package pgslots_test

import (
	"context"
	"database/sql"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func TestMain(m *testing.M) { h.Main(m, h.NoGoroutineLeft) }

// transaction is what the tests need of pgx.Tx and *sql.Tx alike.
type transaction struct {
	value  func(query string) string
	exec   func(statements string) error
	commit func() error
}

type beginFunc func(context.Context, pgslots.Options) (transaction, error)

// client is a pool of either driver.
type client struct {
	begin, tryBegin beginFunc
	// acquire begins a plain transaction, runs first in it, and calls Acquire.
	acquire func(ctx context.Context, first string, opts pgslots.Options) (transaction, error)
	opened  *atomic.Int64
}

func pgxClient(t *testing.T, dsn string, size int32) client {
	c := client{opened: new(atomic.Int64)}
	pool := h.Pool(t, dsn, size, func(config *pgxpool.Config) {
		config.AfterConnect = func(context.Context, *pgx.Conn) error { c.opened.Add(1); return nil }
	})
	ctx := context.Background()
	wrap := func(tx pgx.Tx, err error) (transaction, error) {
		if err != nil {
			return transaction{}, err
		}
		t.Cleanup(func() { _ = tx.Rollback(ctx) })
		return transaction{
			value:  func(query string) (v string) { h.Check(t, tx.QueryRow(ctx, query).Scan(&v)); return v },
			exec:   func(statements string) error { _, err := tx.Exec(ctx, statements); return err },
			commit: func() error { return tx.Commit(ctx) },
		}, nil
	}
	c.begin = func(ctx context.Context, opts pgslots.Options) (transaction, error) {
		return wrap(pgslots.Begin(ctx, pool, opts))
	}
	c.tryBegin = func(ctx context.Context, opts pgslots.Options) (transaction, error) {
		return wrap(pgslots.TryBegin(ctx, pool, opts))
	}
	c.acquire = func(waitCtx context.Context, first string, opts pgslots.Options) (transaction, error) {
		tx, err := pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: "BEGIN; " + first})
		if err == nil {
			if err = pgslots.Acquire(waitCtx, tx, opts); err != nil {
				_ = tx.Rollback(ctx)
			}
		}
		return wrap(tx, err)
	}
	return c
}

func sqlClient(t *testing.T, dsn string, size int32) client {
	c := client{opened: new(atomic.Int64)}
	db := stdlib.OpenDB(*h.Config(t, dsn), stdlib.OptionAfterConnect(func(context.Context, *pgx.Conn) error { c.opened.Add(1); return nil }))
	db.SetMaxOpenConns(int(size))
	db.SetMaxIdleConns(int(size))
	t.Cleanup(func() { h.Check(t, db.Close()) })
	ctx := context.Background()
	wrap := func(tx *sql.Tx, err error) (transaction, error) {
		if err != nil {
			return transaction{}, err
		}
		t.Cleanup(func() { _ = tx.Rollback() })
		return transaction{
			value:  func(query string) (v string) { h.Check(t, tx.QueryRowContext(ctx, query).Scan(&v)); return v },
			exec:   func(statements string) error { _, err := tx.ExecContext(ctx, statements); return err },
			commit: tx.Commit,
		}, nil
	}
	c.begin = func(ctx context.Context, opts pgslots.Options) (transaction, error) {
		return wrap(pgslots.BeginSQL(ctx, db, opts))
	}
	c.tryBegin = func(ctx context.Context, opts pgslots.Options) (transaction, error) {
		return wrap(pgslots.TryBeginSQL(ctx, db, opts))
	}
	c.acquire = func(waitCtx context.Context, first string, opts pgslots.Options) (transaction, error) {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return transaction{}, err
		}
		if _, err = tx.ExecContext(ctx, first); err == nil {
			err = pgslots.AcquireSQL(waitCtx, tx, opts)
		}
		if err != nil {
			_ = tx.Rollback()
		}
		return wrap(tx, err)
	}
	return c
}

// fixture is a database with a role limited to one slot.
type fixture struct {
	*h.DB
	role    pgtest.Role
	connect func(size int32) client
}

func forBothDrivers(t *testing.T, test func(*testing.T, fixture)) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T, string, int32) client{"pgx": pgxClient, "sql": sqlClient} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := fixture{DB: h.NewDB(t)}
			f.role = f.LimitedRole(1)
			f.connect = func(size int32) client { return open(t, h.Route(t, f.role.DSN), size) }
			test(t, f)
		})
	}
}

type outcome struct {
	tx  transaction
	err error
}

func start(ctx context.Context, begin beginFunc, opts pgslots.Options) <-chan outcome {
	return h.Go(func() outcome {
		tx, err := begin(ctx, opts)
		return outcome{tx, err}
	})
}

func admitted(t *testing.T, pending <-chan outcome) transaction {
	t.Helper()
	result := h.Receive(t, "admission", pending)
	h.Check(t, result.err)
	return result.tx
}

func at(level pgx.TxIsoLevel) pgslots.Options {
	return pgslots.Options{TxOptions: pgx.TxOptions{IsoLevel: level}}
}

// bothForms are a level that waits in its own transaction, and one that waits in an earlier one.
var bothForms = []pgx.TxIsoLevel{"", pgx.RepeatableRead}
