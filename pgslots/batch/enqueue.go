package batch

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// Enqueue adds a message and returns its id. Given a transaction, the message is delivered if and when that commits.
// A higher priority is more urgent, and 0 never is.
func Enqueue(ctx context.Context, db pgslots.Querier, destination, payload string, priority int) (int64, error) {
	return enqueue(ctx, db, "SELECT pgslots.batch_enqueue($1, $2, $3)", destination, payload, priority)
}

// EnqueueMany adds all the messages in one statement, or none of them.
func EnqueueMany(ctx context.Context, db pgslots.Querier, destination string, payloads []string, priority int) error {
	if payloads == nil {
		payloads = []string{}
	}
	_, err := enqueue(ctx, db, "SELECT pgslots.batch_enqueue_many($1, $2, $3)", destination, payloads, priority)
	return err
}

// enqueue uses the connection's own query mode, which is usually a prepared statement.
func enqueue(ctx context.Context, db pgslots.Querier, sql string, args ...any) (result int64, err error) {
	rows, err := db.Query(ctx, sql, args...)
	if err == nil {
		result, err = pgx.CollectExactlyOneRow(rows, pgx.RowTo[int64])
	}
	return result, errorsBySQLState.Classify(err)
}
