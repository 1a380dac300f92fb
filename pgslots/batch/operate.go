package batch

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// Pause stops a destination's batches until Resume. It still takes messages, and batches that are out carry on.
func Pause(ctx context.Context, db pgslots.Querier, destination string) error {
	_, err := one[string](ctx, db, "SELECT pgslots.batch_pause($1)", destination)
	return err
}

// Resume ends a pause, if there is one.
func Resume(ctx context.Context, db pgslots.Querier, destination string) error {
	_, err := one[string](ctx, db, "SELECT pgslots.batch_resume($1)", destination)
	return err
}

// Purge deletes a destination's backlog for good, and returns its size. Leased messages and dead letters stay. It must
// run at READ COMMITTED.
func Purge(ctx context.Context, db pgslots.Querier, destination string) (int64, error) {
	return one[int64](ctx, db, "SELECT pgslots.batch_purge($1)", destination)
}

// Waiting is a message in a backlog. Its Attempt is the next one.
type Waiting struct {
	Message
	// State is "new", "retrying" or "delayed". A new message has no DueAt.
	State string
	DueAt time.Time
	// Error is that of its last failure.
	Error string
}

// Peek returns up to limit messages from the front of a backlog, and leaves them there.
func Peek(ctx context.Context, db pgslots.Querier, destination string, limit int) ([]Waiting, error) {
	return collect(ctx, db, func(row pgx.CollectableRow) (w Waiting, err error) {
		var enqueued, due *int64
		err = row.Scan(&w.ID, &w.Payload, &w.Attempt, &w.Priority, &enqueued, &w.State, &due, &w.Error)
		w.EnqueuedAt, w.DueAt = timeOf(enqueued), timeOf(due)
		return w, err
	}, `SELECT message_id, payload, attempts + 1, priority, (extract(epoch FROM enqueued_at) * 1e6)::bigint, state,
	           (extract(epoch FROM due_at) * 1e6)::bigint, coalesce(error, '') FROM pgslots.batch_peek($1, $2)`, destination, limit)
}

func timeOf(microseconds *int64) time.Time {
	if microseconds == nil {
		return time.Time{}
	}
	return time.UnixMicro(*microseconds)
}

// Action is what a grant allows.
type Action string

// The actions. Manage is to peek, pause, resume, purge, replay and discard.
const (
	ActionProduce Action = "produce"
	ActionConsume Action = "consume"
	ActionManage  Action = "manage"
)

// Grant allows a role an action on one destination, or on those that match a pattern such as "hook.*". From its first
// such grant on, the role has that action on no others.
func Grant(ctx context.Context, db pgslots.Querier, destinations, role string, action Action) error {
	_, err := one[string](ctx, db, "SELECT pgslots.batch_grant($1, $2, $3)", destinations, role, string(action))
	return err
}

// Revoke undoes a Grant.
func Revoke(ctx context.Context, db pgslots.Querier, destinations, role string, action Action) error {
	_, err := one[string](ctx, db, "SELECT pgslots.batch_revoke($1, $2, $3)", destinations, role, string(action))
	return err
}
