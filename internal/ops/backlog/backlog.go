// Package backlog reads the batch queue's destinations, for operators.
package backlog

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// Rules are a row of the view pgslots.batch_destinations.
type Rules struct {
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

// ReadRules lists the destinations by name.
//
// The rate is read with 17 digits, which neither a cast nor every extra_float_digits would keep.
func ReadRules(ctx context.Context, db pgcall.Querier) ([]Rules, error) {
	return pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (d Rules, err error) {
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
	RecentReasons                    map[string]int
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
func ReadStatus(ctx context.Context, db pgcall.Querier) ([]Status, error) {
	return pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (s Status, err error) {
		var nextAttempt, lastError *int64
		err = row.Scan(&s.Destination, &s.Backlog, &s.BacklogBytes, &s.Retrying, (*int64)(&s.OldestAge), &s.HighestPriority, &s.Leased,
			&s.DeadLetters, &s.ConsumersRegistered, &s.ConsumersAlive, &s.RecentBatches, &s.RecentMeanCount, &s.RecentMeanBytes,
			&s.MaxCount, &s.MaxBytes, &s.RecentReasons, &s.Delayed, &s.InFlight, &s.Paused, &nextAttempt, &s.LastError, &lastError)
		s.NextAttemptAt, s.LastErrorAt = pgcall.Time(nextAttempt), pgcall.Time(lastError)
		return s, err
	}, `SELECT destination, backlog, backlog_bytes, retrying, coalesce(extract(epoch FROM oldest_age) * 1e9, 0)::bigint,
	           coalesce(highest_priority, 0), leased, dead_letters, consumers_registered, consumers_alive, recent_batches,
	           coalesce(recent_mean_count, 0)::numeric, coalesce(recent_mean_bytes, 0)::numeric,
	           max_count, max_bytes, recent_reasons, delayed, in_flight, paused,
	           (extract(epoch FROM next_attempt_at) * 1e6)::bigint, coalesce(last_error, ''), (extract(epoch FROM last_error_at) * 1e6)::bigint
	    FROM pgslots.batch_status`)
}
