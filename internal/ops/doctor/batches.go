package doctor

import (
	"context"

	"github.com/jackc/pgx/v5"
)

func (e *exam) strandedMessages(ctx context.Context) error {
	var destination string
	var messages int64
	rows, _ := e.conn.Query(ctx, "SELECT destination, messages FROM pgslots._batch_count_stranded()")
	_, err := pgx.ForEachRow(rows, []any{&destination, &messages}, func() error {
		e.report(Fault, "Keep a worker running, whose sweep sends them. Enqueue and consume on one server only.",
			"claims have passed over %d messages of destination %q, which were copied in from another server", messages, destination)
		return nil
	})
	return err
}
