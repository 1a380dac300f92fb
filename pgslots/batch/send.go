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
	// DedupKey drops the message if another was sent to the destination with this key, within its DedupWindow.
	DedupKey string
}

// Sent says what became of a message. A duplicate has no ID.
type Sent struct {
	ID        int64
	Duplicate bool
}

const sendSQL = "SELECT coalesce(pgslots.batch_send($1, $2, $3, $4, nullif($5, '')), 0)"

func (o SendOptions) arguments(destination, payload string) []any {
	var notBefore *time.Time
	if !o.NotBefore.IsZero() {
		notBefore = new(o.NotBefore.Add(time.Microsecond - 1).Truncate(time.Microsecond))
	}
	return []any{destination, payload, o.Priority, notBefore, o.DedupKey}
}

// Send is Enqueue with options. Given a transaction, the message is delivered, and its key used, if and when that commits.
func Send(ctx context.Context, db pgslots.Querier, destination, payload string, opts SendOptions) (Sent, error) {
	id, err := enqueue(ctx, db, sendSQL, opts.arguments(destination, payload)...)
	return Sent{ID: id, Duplicate: id == 0 && err == nil}, err
}

// SQLQuerier is a *sql.Tx, *sql.Conn or *sql.DB, or GORM's tx.Statement.ConnPool.
type SQLQuerier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// SendSQL is Send for database/sql, with any PostgreSQL driver, and for GORM.
func SendSQL(ctx context.Context, db SQLQuerier, destination, payload string, opts SendOptions) (Sent, error) {
	rows, err := db.QueryContext(ctx, sendSQL, opts.arguments(destination, payload)...)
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
