package pgslots

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
)

// BeginSQL is Begin for database/sql, with any PostgreSQL driver. It takes a round trip more, and another when
// TxOptions are set.
//
// As with sql.DB.BeginTx, the transaction is rolled back if ctx ends before it does; Options.Timeout bounds the wait
// alone. Timeouts and refusals keep the connection. Cancelling ctx is left to the driver, which usually closes it.
func BeginSQL(ctx context.Context, db *sql.DB, opts Options) (*sql.Tx, error) {
	return beginSQL(ctx, db, opts, true)
}

// TryBeginSQL is TryBegin for database/sql.
func TryBeginSQL(ctx context.Context, db *sql.DB, opts Options) (*sql.Tx, error) {
	return beginSQL(ctx, db, opts, false)
}

// BeginFuncSQL is BeginFunc for database/sql.
func BeginFuncSQL(ctx context.Context, db *sql.DB, opts Options, fn func(*sql.Tx) error) error {
	tx, err := BeginSQL(ctx, db, opts)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := fn(tx); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return tx.Commit()
}

// AcquireSQL is Acquire for database/sql.
func AcquireSQL(ctx context.Context, tx *sql.Tx, opts Options) error {
	return acquire(ctx, opts, nil, (&sqlSession{tx: tx}).ask)
}

func beginSQL(callers context.Context, db *sql.DB, opts Options, mayWait bool) (*sql.Tx, error) {
	if opts.TxOptions.CommitQuery != "" {
		return nil, fmt.Errorf("%w: database/sql has no TxOptions.CommitQuery", ErrInvalid)
	}
	var tx *sql.Tx
	err := attempt(callers, &request{Options: opts, pool: db, mayWait: mayWait, keepalives: true}, func(ctx context.Context, r *request) error {
		conn, err := db.Conn(ctx)
		if err != nil {
			return err
		}
		// Until admission the caller's deadline must not reach the transaction: database/sql would drop the connection.
		lifetime, end := context.WithCancel(context.WithoutCancel(callers))
		s := &sqlSession{modes: modesSQL(r.TxOptions)}
		a := r.newAttempt(s.ask)
		err = interrupt.Gently(ctx, nil, func(ctx context.Context) error {
			stop := context.AfterFunc(ctx, end)
			s.tx, err = conn.BeginTx(lifetime, nil)
			stop()
			if err != nil {
				return err
			}
			return r.admit(ctx, a)
		})
		if err != nil {
			s.abandon(ctx, conn, a.MayHoldLocks(err), end)
			return err
		}
		tx = s.tx
		unlink := context.AfterFunc(callers, end)
		go func() {
			_ = conn.Close() // Blocks until the transaction ends.
			unlink()
			end()
		}()
		return nil
	})
	return tx, err
}

type sqlSession struct {
	tx *sql.Tx
	// modes are yet to be set.
	modes string
}

// ask sends the query by itself, since drivers return rows for single statements only.
func (s *sqlSession) ask(ctx context.Context, statements []string, expr string) (value string, err error) {
	if s.modes != "" {
		statements, s.modes = append([]string{"SET TRANSACTION " + s.modes}, statements...), ""
	}
	if statements != nil {
		if _, err := s.tx.ExecContext(ctx, strings.Join(statements, "; ")); err != nil {
			return "", err
		}
	}
	err = s.tx.QueryRowContext(ctx, "SELECT "+expr).Scan(&value)
	return value, err
}

// abandon returns the connection to the pool holding nothing, or else discards it.
func (s *sqlSession) abandon(ctx context.Context, conn *sql.Conn, mayHoldLocks bool, end context.CancelFunc) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	context.AfterFunc(ctx, end)
	if s.tx != nil {
		finish, clean := s.tx.Rollback, true
		if mayHoldLocks {
			if _, err := s.tx.ExecContext(ctx, admit.Unreserve); err == nil {
				finish = s.tx.Commit
			} else {
				clean = false
				end() // Drivers close a connection rather than roll back under a dead context, as a pooler needs them to.
			}
		}
		if finish() != nil || !clean {
			_ = conn.Raw(func(any) error { return driver.ErrBadConn })
		}
	}
	_ = conn.Close()
}
