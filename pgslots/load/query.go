package load

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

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
	// after, if set, runs on the query's connection once its rows are in. resultTypes is filled in for it.
	after       func(context.Context, querier) error
	resultTypes []uint32
	// bytes is what a meter has counted for it.
	bytes int64
	// then runs once the whole level is in, and returns this query's share of the next.
	then func() ([]*query, error)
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
			if q.after != nil && q.resultTypes == nil {
				for _, field := range rows.FieldDescriptions() {
					q.resultTypes = append(q.resultTypes, field.DataTypeOID)
				}
			}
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

func connOf(db querier) *pgx.Conn {
	if tx, isTx := db.(pgx.Tx); isTx {
		return tx.Conn()
	}
	return db.(*pgx.Conn)
}

// readsText reports whether the connection gets every value as text.
func readsText(db querier) bool {
	mode := connOf(db).Config().DefaultQueryExecMode
	return mode == pgx.QueryExecModeExec || mode == pgx.QueryExecModeSimpleProtocol
}

// unpreparedMode keeps the wire format of the connection's other queries, since pgx does not decode both alike.
func (q *query) unpreparedMode(db querier) pgx.QueryExecMode {
	switch {
	case len(q.args) == 0 && q.scan == nil:
		return pgx.QueryExecModeExec
	case readsText(db):
		return connOf(db).Config().DefaultQueryExecMode
	}
	return pgx.QueryExecModeDescribeExec
}

// pipeline runs queries on one connection in one round trip, and then what they have to do afterwards.
func pipeline(ctx context.Context, db querier, queries []*query) error {
	if err := send(ctx, db, queries); err != nil {
		return err
	}
	for _, q := range queries {
		if q.after == nil {
			continue
		}
		if err := q.after(ctx, db); err != nil {
			return q.failed(err)
		}
	}
	return nil
}

func send(ctx context.Context, db querier, queries []*query) error {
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
