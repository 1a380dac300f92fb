package pgslots

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// transaction is the pgx.Tx of a transaction that is already open. pgx hands out its own only from a BEGIN whose
// result it discards, and we need that result to learn in one round trip whether we were admitted.
type transaction struct {
	conn        *pgx.Conn
	commitQuery string
	release     func()
	// quickCommit, if set, may commit in its own way, and says whether it tried.
	quickCommit func(context.Context) (tried bool, err error)
	// native is pgx's own transaction, made on demand for savepoints and large objects.
	native pgx.Tx
	closed bool
}

// statementRunner is what a connection and a transaction have in common.
type statementRunner interface {
	Querier
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error)
	SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults
	CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error)
}

// closedTx answers everything with pgx.ErrTxClosed.
func closedTx() pgx.Tx {
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&batch, pgx.ErrTxClosed).Tx()
}

func (t *transaction) runner() statementRunner {
	if t.closed {
		return closedTx()
	}
	return t.conn
}

func (t *transaction) nativeTx(ctx context.Context) (tx pgx.Tx, err error) {
	if t.closed {
		return nil, pgx.ErrTxClosed
	}
	if t.native == nil {
		t.native, err = t.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: ";", CommitQuery: t.commitQuery})
	}
	return t.native, err
}

func (t *transaction) Commit(ctx context.Context) error {
	return t.end(ctx, pgx.Tx.Commit, func() error {
		if t.quickCommit != nil && t.commitQuery == "" {
			if tried, err := t.quickCommit(ctx); tried {
				return err
			}
		}
		tag, err := t.conn.Exec(ctx, cmp.Or(t.commitQuery, "commit"))
		if err == nil && tag.String() == "ROLLBACK" {
			return pgx.ErrTxCommitRollback
		}
		return err
	})
}

func (t *transaction) Rollback(ctx context.Context) error {
	return t.end(ctx, pgx.Tx.Rollback, func() error {
		if conn := t.conn.PgConn(); conn.TxStatus() == 'I' && !conn.IsBusy() && !conn.IsClosed() {
			return nil // A statement has ended it.
		}
		_, err := t.conn.Exec(ctx, "rollback")
		return err
	})
}

func (t *transaction) end(ctx context.Context, natively func(pgx.Tx, context.Context) error, directly func() error) error {
	if t.closed {
		return pgx.ErrTxClosed
	}
	t.closed = true
	defer t.release()
	if t.native != nil {
		return natively(t.native, ctx)
	}
	err := directly()
	if err != nil && t.conn.PgConn().TxStatus() != 'I' {
		_ = t.conn.Close(ctx) // The only way left to end the transaction.
	}
	return err
}

func (t *transaction) Begin(ctx context.Context) (pgx.Tx, error) {
	native, err := t.nativeTx(ctx)
	if err != nil {
		return nil, err
	}
	return native.Begin(ctx)
}

func (t *transaction) LargeObjects() pgx.LargeObjects {
	native, err := t.nativeTx(context.Background())
	if err != nil {
		native = closedTx()
	}
	return native.LargeObjects()
}

func (t *transaction) Conn() *pgx.Conn { return t.conn }

func (t *transaction) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return t.runner().Exec(ctx, sql, args...)
}

func (t *transaction) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return t.runner().Query(ctx, sql, args...)
}

func (t *transaction) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return t.runner().QueryRow(ctx, sql, args...)
}

func (t *transaction) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	return t.runner().Prepare(ctx, name, sql)
}

func (t *transaction) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return t.runner().SendBatch(ctx, b)
}

func (t *transaction) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return t.runner().CopyFrom(ctx, table, columns, rows)
}
