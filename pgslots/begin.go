package pgslots

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
)

// DB is a pgx pool or connection.
type DB interface {
	*pgxpool.Pool | *pgxpool.Conn | *pgx.Conn
}

// Begin waits for a slot and returns a transaction that holds it until Commit or Rollback. When there is no wait it
// takes one round trip. The wait does not count against statement_timeout, and a REPEATABLE READ or SERIALIZABLE
// snapshot dates from after it.
//
// The context governs the wait only, and its deadline is sent to the server as the timeout. When it ends the caller
// leaves the line; if that meets a grant, the context wins and the slot is given back. After an error nothing is
// held, and the connection stays usable unless the server failed to answer within two seconds.
func Begin[D DB](ctx context.Context, db D, opts Options) (pgx.Tx, error) {
	return begin(ctx, db, opts, true)
}

// TryBegin is like Begin, but returns ErrBusy rather than wait for a slot or pass anyone, in the database or in the
// Line. It can still wait for a pool's connection.
func TryBegin[D DB](ctx context.Context, db D, opts Options) (pgx.Tx, error) {
	return begin(ctx, db, opts, false)
}

// BeginFunc runs fn in a transaction from Begin. It commits if fn returns nil, and rolls back if fn fails or panics.
func BeginFunc[D DB](ctx context.Context, db D, opts Options, fn func(pgx.Tx) error) error {
	tx, err := Begin(ctx, db, opts)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := interrupt.CleanupContext(ctx)
		defer cancel()
		_ = tx.Rollback(ctx) // A rollback that fails closes the connection, which frees the slot too.
	}()
	if err := fn(tx); err != nil {
		return err
	}
	return tx.Commit(ctx)
}

// Acquire waits for a slot in a transaction that is already open, and should be its first statement: one that has
// written or read a table gets ErrHoldsLocks instead of a wait. Unlike with Begin, a REPEATABLE READ snapshot dates
// from before the wait, and a concurrent index build waits for the transaction. Options.Line and Options.TxOptions must be unset. After an error, roll the transaction back.
func Acquire(ctx context.Context, tx pgx.Tx, opts Options) error {
	return acquire(ctx, opts, tx.Conn().PgConn().CancelRequest, func(ctx context.Context, statements, query string) (value string, err error) {
		if statements != "" {
			if _, err := tx.Exec(ctx, statements); err != nil {
				return "", err
			}
		}
		err = tx.QueryRow(ctx, query, pgx.QueryExecModeExec).Scan(&value)
		return value, err
	})
}

func acquire(ctx context.Context, opts Options, cancel func(context.Context) error, ask admit.Asker) error {
	if opts.Line != nil || opts.TxOptions != (pgx.TxOptions{}) {
		return fmt.Errorf("%w: Options.Line and Options.TxOptions apply only when beginning a transaction", ErrInvalid)
	}
	return attempt(ctx, opts, true, func(ctx context.Context, r *request) error {
		return interrupt.Gently(ctx, cancel, (&admit.Attempt{Ask: ask, Call: r.call}).Acquire)
	})
}

func begin[D DB](ctx context.Context, db D, opts Options, mayWait bool) (pgx.Tx, error) {
	var tx pgx.Tx
	err := attempt(ctx, opts, mayWait, func(ctx context.Context, r *request) error {
		conn, release, err := idleConnection(ctx, db)
		if err != nil {
			return err
		}
		a := &admit.Attempt{Ask: admit.AskerFor(conn.PgConn(), "BEGIN "+modesSQL(r.TxOptions)+"; "), Call: r.call}
		err = interrupt.Gently(ctx, conn.PgConn().CancelRequest, func(ctx context.Context) error { return r.admit(ctx, a) })
		if err != nil {
			admit.Abandon(ctx, conn.PgConn(), a.MayHoldLocks(err))
			release()
			return err
		}
		tx = &transaction{conn: conn, commitQuery: r.TxOptions.CommitQuery, release: release}
		return nil
	})
	return tx, err
}

func idleConnection[D DB](ctx context.Context, db D) (*pgx.Conn, func(), error) {
	conn, release, err := connection(ctx, db)
	if err == nil && (conn.PgConn().IsBusy() || conn.PgConn().TxStatus() != 'I') {
		release()
		return nil, nil, fmt.Errorf("%w: the connection is in use or in a transaction; call Acquire for an open transaction", ErrInvalid)
	}
	return conn, release, err
}

func connection[D DB](ctx context.Context, db D) (conn *pgx.Conn, release func(), err error) {
	switch db := any(db).(type) {
	case *pgxpool.Pool:
		pooled, err := db.Acquire(ctx)
		if err != nil {
			return nil, nil, err
		}
		return pooled.Conn(), pooled.Release, nil
	case *pgxpool.Conn:
		conn = db.Conn()
	case *pgx.Conn:
		conn = db
	}
	return conn, func() {}, nil
}
