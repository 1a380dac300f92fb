package pgslots

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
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
// from before the wait. Options.Line and Options.TxOptions must be unset. After an error, roll the transaction back.
func Acquire(ctx context.Context, tx pgx.Tx, opts Options) error {
	return acquire(ctx, opts, tx.Conn().PgConn().CancelRequest, func(ctx context.Context, statements string) error {
		_, err := tx.Exec(ctx, statements)
		return err
	})
}

func acquire(ctx context.Context, opts Options, cancel func(context.Context) error, exec func(context.Context, string) error) error {
	if opts.Line != nil || opts.TxOptions != (pgx.TxOptions{}) {
		return fmt.Errorf("%w: Options.Line and Options.TxOptions apply only when beginning a transaction", ErrInvalid)
	}
	return attempt(ctx, opts, true, func(ctx context.Context, r *request) error {
		return interrupt.Gently(ctx, cancel, func(ctx context.Context) error { return exec(ctx, r.acquireSQL()) })
	})
}

func begin[D DB](ctx context.Context, db D, opts Options, mayWait bool) (pgx.Tx, error) {
	var tx pgx.Tx
	err := attempt(ctx, opts, mayWait, func(ctx context.Context, r *request) error {
		conn, release, err := idleConnection(ctx, db)
		if err != nil {
			return err
		}
		s := &pgxSession{conn: conn, begin: "BEGIN " + modesSQL(r.TxOptions) + "; "}
		err = interrupt.Gently(ctx, conn.PgConn().CancelRequest, func(ctx context.Context) error { return r.admit(ctx, s) })
		if err != nil {
			s.abandon(ctx, r.mayHoldReservation(err))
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

// pgxSession uses the simple protocol only, which prepares nothing and so passes through any pooler.
type pgxSession struct {
	conn *pgx.Conn
	// begin goes in front of the first message.
	begin string
}

func (s *pgxSession) message(statements string) string {
	statements, s.begin = s.begin+statements, ""
	return statements
}

func (s *pgxSession) exec(ctx context.Context, statements string) error {
	_, err := s.conn.Exec(ctx, s.message(statements))
	return err
}

func (s *pgxSession) text(ctx context.Context, query string) (string, error) {
	results, err := s.conn.PgConn().Exec(ctx, s.message(query)).ReadAll()
	if err != nil {
		return "", err
	}
	return lastValue(results)
}

func lastValue(results []*pgconn.Result) (string, error) {
	if n := len(results); n > 0 && len(results[n-1].Rows) == 1 && len(results[n-1].Rows[0]) == 1 {
		return string(results[n-1].Rows[0][0]), nil
	}
	return "", errors.New("pgslots: the server's answer has no value")
}

// abandon leaves the connection idle and holding nothing, or else closed.
func (s *pgxSession) abandon(ctx context.Context, reserved bool) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	statements := "ROLLBACK"
	if reserved {
		statements = admit.UnreserveSQL + "; ROLLBACK"
	} else if s.conn.PgConn().TxStatus() == 'I' {
		return
	}
	if _, err := s.conn.Exec(ctx, statements); err != nil {
		_ = s.conn.Close(ctx)
	}
}
