package batch

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"github.com/pgslots/pgslots/pgslots"
)

// SendOptions are all optional.
type SendOptions struct {
	// Priority is more urgent the higher it is, and 0 never is.
	Priority int
	// NotBefore keeps the message back until then, by the server's clock.
	NotBefore time.Time
	// ExpiresAt makes the message a dead letter if it has not gone out by then, by the server's clock.
	ExpiresAt time.Time
	// DedupKey drops the message if another was sent to the destination with this key, within its DedupWindow.
	DedupKey string
}

// Sent says what became of a message. A duplicate has no ID.
type Sent struct {
	ID        int64
	Duplicate bool
}

func (o SendOptions) call(destination, payload string) (sql string, args []any) {
	var notBefore *time.Time
	if !o.NotBefore.IsZero() {
		notBefore = new(o.NotBefore.Add(time.Microsecond - 1).Truncate(time.Microsecond))
	}
	args = []any{destination, payload, o.Priority, notBefore, o.DedupKey}
	// Programs are deployed before the schema is migrated.
	if o.ExpiresAt.IsZero() {
		return "SELECT coalesce(pgslots.batch_send($1, $2, $3, $4, nullif($5, '')), 0)", args
	}
	return "SELECT coalesce(pgslots.batch_send($1, $2, $3, $4, nullif($5, ''), $6), 0)", append(args, o.ExpiresAt.Truncate(time.Microsecond))
}

// Send is Enqueue with options. Given a transaction, the message is delivered, and its key used, if and when that commits.
func Send(ctx context.Context, db pgslots.Querier, destination, payload string, opts SendOptions) (Sent, error) {
	call, args := opts.call(destination, payload)
	id, err := enqueue(ctx, db, call, args...)
	return Sent{ID: id, Duplicate: id == 0 && err == nil}, err
}

// SQLQuerier is a *sql.Tx, *sql.Conn or *sql.DB, or GORM's tx.Statement.ConnPool.
type SQLQuerier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// SendSQL is Send for database/sql, with any PostgreSQL driver, and for GORM.
func SendSQL(ctx context.Context, db SQLQuerier, destination, payload string, opts SendOptions) (Sent, error) {
	call, args := opts.call(destination, payload)
	rows, err := db.QueryContext(ctx, call, args...)
	if err != nil {
		return Sent{}, errorsBySQLState.Classify(err)
	}
	defer func() { _ = rows.Close() }()
	var id int64
	for err == nil && rows.Next() {
		err = rows.Scan(&id)
	}
	if err = cmp.Or(err, rows.Err()); err != nil {
		return Sent{}, errorsBySQLState.Classify(err)
	}
	return Sent{ID: id, Duplicate: id == 0}, nil
}
