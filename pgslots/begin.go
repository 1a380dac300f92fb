package pgslots

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
)

// DB is a pgx pool or connection, or a type or interface of yours that wraps one. If the wrapper hides both a pool's
// Acquire and a pooled connection's Conn, each call takes two more round trips. If it hides the pool's Config or Stat,
// waiters and holds use the pool's connections without bound.
type DB interface {
	BeginTx(ctx context.Context, opts pgx.TxOptions) (pgx.Tx, error)
}

// Begin waits for a slot and returns a transaction that holds it until Commit or Rollback. When there is no wait it
// takes one round trip. The wait does not count against statement_timeout, and a REPEATABLE READ or SERIALIZABLE
// snapshot dates from after it.
//
// Waiters with no Options.Line use at most half of a pool's connections. The rest wait in the process.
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

// Acquire waits for a slot in a transaction that is already open, and should be its first statement: one whose
// locks hold others up gets ErrHoldsLocks. Unlike with Begin, a REPEATABLE READ snapshot dates
// from before the wait, and a concurrent index build waits for the transaction. Options.Line and Options.TxOptions must be
// unset. After an error, roll the transaction back.
func Acquire(ctx context.Context, tx pgx.Tx, opts Options) error {
	return acquire(ctx, opts, tx.Conn().PgConn(), func(ctx context.Context, statements []string, expr string) (value string, err error) {
		if statements != nil {
			if _, err := tx.Exec(ctx, strings.Join(statements, "; ")); err != nil {
				return "", err
			}
		}
		err = tx.QueryRow(ctx, "SELECT "+expr, pgx.QueryExecModeExec).Scan(&value)
		return value, err
	})
}

func acquire(ctx context.Context, opts Options, conn *pgconn.PgConn, ask admit.Asker) error {
	if opts.Line != nil || opts.TxOptions != (pgx.TxOptions{}) {
		return fmt.Errorf("%w: Options.Line and Options.TxOptions apply only when beginning a transaction", ErrInvalid)
	}
	return attempt(ctx, &request{Options: opts, mayWait: true, keepalives: true}, func(ctx context.Context, r *request) error {
		return interrupt.Gently(ctx, conn, r.newAttempt(ask).Acquire)
	})
}

func begin(ctx context.Context, db DB, opts Options, mayWait bool) (tx pgx.Tx, err error) {
	r := &request{Options: opts, pool: db, mayWait: mayWait}
	if mayWait {
		r.accepts = opts.Line.turnKindFor(db, opts)
	}
	err = attempt(ctx, r, func(ctx context.Context, r *request) (err error) {
		if r.inherited != nil {
			tx, err = r.beginIn(ctx, r.inherited)
		} else {
			tx, err = r.beginOn(ctx, db)
		}
		return err
	})
	return tx, err
}

func (r *request) beginOn(ctx context.Context, db DB) (pgx.Tx, error) {
	conn, release, err := idleConnection(ctx, db)
	if err != nil {
		return nil, err
	}
	if r.accepts != (turnKind{}) {
		// Behind a pooler, a session's slot would go to someone else.
		if direct, err := admit.IsDirect(ctx, conn); err != nil {
			release()
			return nil, err
		} else if direct {
			t, err := r.startTurn(ctx, conn, release)
			if err != nil {
				return nil, err
			}
			return r.beginIn(ctx, t)
		}
	}
	a := r.newAttempt(admit.InNewTransaction(conn, "BEGIN "+modesSQL(r.TxOptions)))
	if err := a.Run(ctx, conn.PgConn(), func(ctx context.Context) error { return r.admit(ctx, a) }); err != nil {
		release()
		return nil, err
	}
	return &transaction{conn: conn, commitQuery: r.TxOptions.CommitQuery, release: release}, nil
}

func idleConnection(ctx context.Context, db DB) (*pgx.Conn, func(), error) {
	conn, release, err := connection(ctx, db)
	if err == nil && (conn.PgConn().IsBusy() || conn.PgConn().TxStatus() != 'I') {
		release()
		return nil, nil, fmt.Errorf("%w: the connection is in use or in a transaction; call Acquire for an open transaction", ErrInvalid)
	}
	return conn, release, err
}

func connection(ctx context.Context, db DB) (conn *pgx.Conn, release func(), err error) {
	switch db := db.(type) {
	case *pgx.Conn:
		return db, func() {}, nil
	case interface{ Conn() *pgx.Conn }:
		return db.Conn(), func() {}, nil
	case interface {
		Acquire(context.Context) (*pgxpool.Conn, error)
	}:
		pooled, err := db.Acquire(ctx)
		if err != nil {
			return nil, nil, err
		}
		return pooled.Conn(), pooled.Release, nil
	}
	// A transaction that begins and commits nothing is the only way to borrow the connection.
	loan, err := db.BeginTx(ctx, pgx.TxOptions{BeginQuery: ";", CommitQuery: ";"})
	if err != nil {
		return nil, nil, err
	}
	return loan.Conn(), func() {
		ctx, cancel := interrupt.CleanupContext(ctx)
		defer cancel()
		_ = loan.Commit(ctx) // It gives the connection back even if it fails.
	}, nil
}
