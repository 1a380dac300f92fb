package pgslots_test

import (
	"context"
	"database/sql"
	"errors"
	"net"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

type countingConn struct {
	net.Conn
	writes *atomic.Int64
}

func (c countingConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

func TestAnUncontendedBeginIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	config := h.Config(t, h.Route(t, db.LimitedRole(1).DSN))
	var writes atomic.Int64
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return countingConn{conn, &writes}, err
	}
	conn, err := pgx.ConnectConfig(t.Context(), config)
	h.Check(t, err)
	defer func() { h.Check(t, conn.Close(t.Context())) }()

	for _, level := range []pgx.TxIsoLevel{"", pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
		writes.Store(0)
		tx, err := pgslots.Begin(t.Context(), conn, at(level))
		h.Check(t, err)
		h.Equal(t, "messages to begin", writes.Load(), 1)
		db.AwaitCounts(1, 0)

		_, err = pgslots.Begin(t.Context(), conn, at(level))
		h.ErrorIs(t, err, pgslots.ErrInvalid)
		h.Check(t, tx.Commit(t.Context()))
		h.Equal(t, "messages in all", writes.Load(), 2)
	}
}

func TestACancelKeepsAPgxConnection(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	conn, err := h.Pool(t, h.Route(t, db.LimitedRole(0).DSN), 1).Acquire(t.Context())
	h.Check(t, err)
	defer conn.Release()
	for _, level := range bothForms {
		ctx, cancel := context.WithCancel(t.Context())
		result := h.Go(func() error { _, err := pgslots.Begin(ctx, conn, at(level)); return err })
		db.AwaitCounts(0, 1)
		cancel()
		h.ErrorIs(t, h.Receive(t, "the cancel", result), context.Canceled)
		h.Check(t, conn.Ping(t.Context()))
	}
}

func TestTheTransactionBehavesAsPgxsOwn(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	db.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
	pool := h.Pool(t, h.Route(t, db.LimitedRole(1).DSN), 1)
	begin := func(commitQuery string) pgx.Tx {
		tx, err := pgslots.Begin(ctx, pool, pgslots.Options{TxOptions: pgx.TxOptions{CommitQuery: commitQuery}})
		h.Check(t, err)
		return tx
	}

	tx := begin("")
	_, err := tx.CopyFrom(ctx, pgx.Identifier{"ledger"}, []string{"n"}, pgx.CopyFromRows([][]any{{1}}))
	h.Check(t, err)
	var batch pgx.Batch
	batch.Queue("INSERT INTO ledger VALUES (2)")
	h.Check(t, tx.SendBatch(ctx, &batch).Close())
	undone := errors.New("undone")
	h.ErrorIs(t, pgx.BeginFunc(ctx, tx, func(savepoint pgx.Tx) error {
		_, err := savepoint.Exec(ctx, "INSERT INTO ledger VALUES (40)")
		return errors.Join(err, undone)
	}), undone)
	objects := tx.LargeObjects()
	_, err = objects.Create(ctx, 0)
	h.Check(t, err)
	db.AwaitCounts(1, 0)
	h.Check(t, tx.Commit(ctx))

	next := begin("INSERT INTO ledger VALUES (4); COMMIT")
	_, execErr := tx.Exec(ctx, "INSERT INTO ledger VALUES (80)")
	_, savepointErr := tx.Begin(ctx)
	_, objectErr := objects.Create(ctx, 0)
	for _, err := range []error{execErr, savepointErr, objectErr, tx.QueryRow(ctx, "SELECT").Scan(), tx.Commit(ctx), tx.Rollback(ctx)} {
		h.ErrorIs(t, err, pgx.ErrTxClosed)
	}
	h.Check(t, next.Commit(ctx))

	failed := begin("")
	_, _ = failed.Exec(ctx, "SELECT 1 / 0")
	h.ErrorIs(t, failed.Commit(ctx), pgx.ErrTxCommitRollback)
	h.Expect(db.Admin, 7, "SELECT sum(n) FROM ledger")
	h.Equal(t, "connections opened", pool.Stat().NewConnsCount(), 1)
}

func TestBeginFuncCommitsOnlyOnSuccess(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	db.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
	dsn := h.Route(t, db.LimitedRole(1).DSN)
	pool, sqlDB := h.Pool(t, dsn, 1), stdlib.OpenDB(*h.Config(t, dsn))
	defer func() { h.Check(t, sqlDB.Close()) }()
	const insert = "INSERT INTO ledger VALUES (1)"
	failure := errors.New("failure")

	for _, run := range []func(end func() error) error{
		func(end func() error) error {
			return pgslots.BeginFunc(ctx, pool, pgslots.Options{}, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, insert)
				return errors.Join(err, end())
			})
		},
		func(end func() error) error {
			return pgslots.BeginFuncSQL(ctx, sqlDB, pgslots.Options{}, func(tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, insert)
				return errors.Join(err, end())
			})
		},
	} {
		h.ErrorIs(t, run(func() error { return failure }), failure)
		func() {
			defer func() { h.Equal(t, "panicked", recover() != nil, true) }()
			_ = run(func() error { panic(failure) })
		}()
		db.AwaitNoLocks()
		h.Check(t, run(func() error { return nil }))
	}
	h.Expect(db.Admin, 2, "SELECT count(*) FROM ledger")

	ending, end := context.WithCancel(ctx)
	_, err := pgslots.BeginSQL(ending, sqlDB, pgslots.Options{})
	h.Check(t, err)
	db.AwaitCounts(1, 0)
	end()
	db.AwaitNoLocks()
}
