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

// DropDestination removes a destination that has no messages.
func DropDestination(ctx context.Context, db pgslots.Querier, name string) error {
	_, err := one[string](ctx, db, "SELECT pgslots.batch_drop_destination($1)", name)
	return err
}

// Destination is a row of the view pgslots.batch_destinations.
type Destination struct {
	Name           string
	MaxCount       int
	MaxBytes       int64
	MaxAge         time.Duration
	UrgentPriority int
	MaxAttempts    int
	MaxBacklog     int
	RetryDelay     time.Duration
	Ordered        bool
	MaxInFlight    int
	Rate           float64
	DedupWindow    time.Duration
	RetryFor       time.Duration
}

// Destinations lists the destinations by name.
//
// The rate is read with 17 digits, which neither a cast nor every extra_float_digits would keep.
func Destinations(ctx context.Context, db pgslots.Querier) ([]Destination, error) {
	return collect(ctx, db, func(row pgx.CollectableRow) (d Destination, err error) {
		err = row.Scan(&d.Name, &d.MaxCount, &d.MaxBytes, (*int64)(&d.MaxAge), &d.UrgentPriority, &d.MaxAttempts, &d.MaxBacklog, (*int64)(&d.RetryDelay),
			&d.Ordered, &d.MaxInFlight, &d.Rate, (*int64)(&d.DedupWindow), (*int64)(&d.RetryFor))
		return d, err
	}, `SELECT destination, max_count, max_bytes, (extract(epoch FROM max_age) * 1e9)::bigint, urgent_priority, max_attempts,
	           max_backlog, (extract(epoch FROM retry_delay) * 1e9)::bigint,
	           ordered, max_in_flight, to_char(rate, '9.9999999999999999EEEE')::numeric, (extract(epoch FROM dedup_window) * 1e9)::bigint,
	           (extract(epoch FROM retry_for) * 1e9)::bigint FROM pgslots.batch_destinations`)
}

// Status is a row of the view pgslots.batch_status.
type Status struct {
	Destination string
	// Backlog counts the messages that wait, of which Retrying have been out before. OldestAge and HighestPriority are zero
	// when there are none.
	Backlog, BacklogBytes, Retrying int64
	OldestAge                       time.Duration
	HighestPriority                 int
	Leased, DeadLetters             int64
	// Fewer consumers alive than registered means that some died without a word.
	ConsumersRegistered, ConsumersAlive int
	// These describe the last hundred batches or so, beside the rules that they should come close to.
	RecentBatches                    int
	RecentMeanCount, RecentMeanBytes float64
	MaxCount                         int
	MaxBytes                         int64
	RecentReasons                    map[Reason]int
	// Delayed is the part of the backlog whose NotBefore has yet to come, and InFlight the number of batches that are out.
	Delayed  int64
	InFlight int
	Paused   bool
	// NextAttemptAt is when the next retry is due, or zero with none.
	NextAttemptAt time.Time
	// LastError is the latest among the messages that are being retried or are dead. It is empty for a role that may not
	// read payloads, which still gets LastErrorAt.
	LastError   string
	LastErrorAt time.Time
}

// ReadStatus reads every destination's state. It takes time in proportion to the backlogs.
func ReadStatus(ctx context.Context, db pgslots.Querier) ([]Status, error) {
	return collect(ctx, db, func(row pgx.CollectableRow) (s Status, err error) {
		var nextAttempt, lastError *int64
		err = row.Scan(&s.Destination, &s.Backlog, &s.BacklogBytes, &s.Retrying, (*int64)(&s.OldestAge), &s.HighestPriority, &s.Leased,
			&s.DeadLetters, &s.ConsumersRegistered, &s.ConsumersAlive, &s.RecentBatches, &s.RecentMeanCount, &s.RecentMeanBytes,
			&s.MaxCount, &s.MaxBytes, &s.RecentReasons, &s.Delayed, &s.InFlight, &s.Paused, &nextAttempt, &s.LastError, &lastError)
		s.NextAttemptAt, s.LastErrorAt = timeOf(nextAttempt), timeOf(lastError)
		return s, err
	}, `SELECT destination, backlog, backlog_bytes, retrying, coalesce(extract(epoch FROM oldest_age) * 1e9, 0)::bigint,
	           coalesce(highest_priority, 0), leased, dead_letters, consumers_registered, consumers_alive, recent_batches,
	           coalesce(recent_mean_count, 0)::numeric, coalesce(recent_mean_bytes, 0)::numeric,
	           max_count, max_bytes, recent_reasons, delayed, in_flight, paused,
	           (extract(epoch FROM next_attempt_at) * 1e6)::bigint, coalesce(last_error, ''), (extract(epoch FROM last_error_at) * 1e6)::bigint
	    FROM pgslots.batch_status`)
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
