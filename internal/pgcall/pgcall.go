// Package pgcall is what the packages that wrap pgslots' SQL functions share.
package pgcall

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// Querier is a pgx pool, connection or transaction.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Collect prepares nothing, so that it passes through any pooler.
func Collect[T any](ctx context.Context, db Querier, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	rows, err := db.Query(ctx, sql, append([]any{pgx.QueryExecModeExec}, args...)...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, scan)
}

// Watcher is a copy of config for a session that only watches. The views know its name, and count it as no part of the workload.
func Watcher(config *pgx.ConnConfig, name string) *pgx.ConnConfig {
	config = config.Copy()
	config.RuntimeParams["application_name"], config.RuntimeParams["client_encoding"] = name, "UTF8"
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	return config
}

// Interval writes a duration for the server. It rounds away from zero, which as a timeout would mean for ever.
func Interval(d *time.Duration) *string {
	if d == nil {
		return nil
	}
	microseconds := d.Microseconds()
	if microseconds == 0 {
		microseconds = int64(max(-1, min(*d, 1)))
	}
	// PostgreSQL 14 takes 32 bits for each field.
	return new(fmt.Sprintf("%d minutes %d microseconds", microseconds/60e6, microseconds%60e6))
}

// serverError is what the errors of pgx and of lib/pq have in common.
type serverError interface {
	error
	SQLState() string
}

// SQLState returns the code of an error from the server, or "".
func SQLState(err error) string {
	if fromServer, ok := errors.AsType[serverError](err); ok {
		return fromServer.SQLState()
	}
	return ""
}

// Errors maps the SQLSTATEs of our own statements to sentinel errors.
type Errors map[string]error

// Classify makes err match its sentinel too.
func (e Errors) Classify(err error) error {
	if known := e[SQLState(err)]; known != nil {
		return fmt.Errorf("%w: %w", known, err)
	}
	return err
}
