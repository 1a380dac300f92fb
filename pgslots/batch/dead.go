package batch

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// DeadLetter is a message that has used up its attempts, or its destination's RetryFor. Its Attempt is the last one.
type DeadLetter struct {
	Message
	DiedAt time.Time
	Error  string
}

// DeadLetters returns up to limit of a destination's dead letters with ids above afterID, in order.
func DeadLetters(ctx context.Context, db pgslots.Querier, destination string, afterID int64, limit int) ([]DeadLetter, error) {
	return collect(ctx, db, func(row pgx.CollectableRow) (d DeadLetter, err error) {
		var enqueued, died int64
		err = row.Scan(&d.ID, &d.Payload, &d.Attempt, &d.Priority, &enqueued, &died, &d.Error)
		d.EnqueuedAt, d.DiedAt = time.UnixMicro(enqueued), time.UnixMicro(died)
		return d, err
	}, `SELECT id, payload, attempts, priority, (extract(epoch FROM enqueued_at) * 1e6)::bigint,
	           (extract(epoch FROM died_at) * 1e6)::bigint, coalesce(error, '')
	    FROM pgslots._batch_dead_page($1, $2, $3)`, destination, afterID, limit)
}

// ReplayIDs gives the named dead letters a fresh set of attempts, and returns how many there were. No ids means none.
func ReplayIDs(ctx context.Context, db pgslots.Querier, destination string, ids []int64) (int64, error) {
	return one[int64](ctx, db, "SELECT pgslots.batch_replay_ids($1, $2)", destination, ids)
}

// ReplayAll gives all of a destination's dead letters a fresh set of attempts, and returns how many.
func ReplayAll(ctx context.Context, db pgslots.Querier, destination string) (int64, error) {
	return one[int64](ctx, db, "SELECT pgslots.batch_replay($1)", destination)
}

// DiscardIDs deletes the named dead letters for good, and returns how many there were. No ids means none.
func DiscardIDs(ctx context.Context, db pgslots.Querier, destination string, ids []int64) (int64, error) {
	return one[int64](ctx, db, "SELECT pgslots.batch_discard_ids($1, $2)", destination, ids)
}

// DiscardAll deletes all of a destination's dead letters for good, and returns how many.
func DiscardAll(ctx context.Context, db pgslots.Querier, destination string) (int64, error) {
	return one[int64](ctx, db, "SELECT pgslots.batch_discard($1)", destination)
}
