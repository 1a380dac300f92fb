package batch

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Rules are a destination's settings. A nil field keeps its value, or for a new destination the default.
type Rules struct {
	// A batch is released by MaxCount messages, MaxBytes of payload, one message older than MaxAge, or one at
	// UrgentPriority or above. It never exceeds the first two.
	MaxCount       *int
	MaxBytes       *int64
	MaxAge         *time.Duration
	UrgentPriority *int
	// MaxAttempts is how often a message may fail through its own fault before it becomes a dead letter.
	MaxAttempts *int
	// MaxBacklog is how many messages may wait, or pgslots.Unlimited.
	MaxBacklog *int
	// RetryDelay is the wait after a message's first failure. Later waits are longer.
	RetryDelay *time.Duration
	// Ordered sends one batch at a time, in the order of the messages' ids, and lets nothing pass a retry.
	Ordered *bool
	// MaxInFlight is how many batches may be out at once, and Rate how many messages may go out a second, across all
	// workers. Either may be pgslots.Unlimited.
	MaxInFlight *int
	Rate        *float64
	// DedupWindow is how long a DedupKey stays used.
	DedupWindow *time.Duration
	// RetryFor is how long a message is retried after failures that spend no attempt, before it becomes a dead letter.
	RetryFor *time.Duration
}

// SetDestination creates a destination or changes its rules, also for the messages already waiting.
func SetDestination(ctx context.Context, db pgslots.Querier, name string, r Rules) error {
	call := "pgslots.batch_set_destination($1, $2, $3, $4, $5, $6, $7, $8, $9)"
	args := []any{
		name, r.MaxCount, r.MaxBytes, pgcall.Interval(r.MaxAge), r.UrgentPriority, r.MaxAttempts, r.MaxBacklog,
		pgcall.Interval(r.RetryDelay), pgcall.Interval(r.RetryFor),
	}
	// Only then, since it has a grant of its own.
	if r.Ordered != nil || r.MaxInFlight != nil || r.Rate != nil || r.DedupWindow != nil {
		call = "pgslots.batch_set_delivery(" + call + ", $10, $11, $12, $13)"
		args = append(args, r.Ordered, r.MaxInFlight, r.Rate, pgcall.Interval(r.DedupWindow))
	}
	_, err := one[string](ctx, db, "SELECT "+call, args...)
	return err
}

func checkExist(ctx context.Context, db pgslots.Querier, destinations []string) error {
	missing, err := collect(ctx, db, pgx.RowTo[string],
		"SELECT unnest($1::text[]) EXCEPT SELECT destination FROM pgslots.batch_destinations", destinations)
	if len(missing) > 0 {
		return fmt.Errorf("%w: destination %q does not exist; names are exact", pgslots.ErrNotFound, missing[0])
	}
	return err
}

func collect[T any](ctx context.Context, db pgslots.Querier, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	values, err := pgcall.Collect(ctx, db, scan, sql, args...)
	return values, errorsBySQLState.Classify(err)
}

func one[T any](ctx context.Context, db pgslots.Querier, sql string, args ...any) (value T, err error) {
	values, err := collect(ctx, db, pgx.RowTo[T], sql, args...)
	if err != nil {
		return value, err
	}
	return values[0], nil
}
