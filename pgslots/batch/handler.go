package batch

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/jackc/pgx/v5"
)

// Batch is messages of one destination.
type Batch struct {
	ID          int64
	Destination string
	Reason      Reason
	Messages    []Message
	// Ordered says that the destination is, so that a handler should stop at the first message that it wants retried.
	Ordered bool
	// Stopping is closed when Work has been asked to stop. A slow handler can then return the [Results] that it has.
	Stopping <-chan struct{} `json:"-"`

	progress *progress
}

func (b Batch) ids() []int64 {
	ids := make([]int64, len(b.Messages))
	for i, m := range b.Messages {
		ids[i] = m.ID
	}
	return ids
}

func (b Batch) isStopping() bool {
	select {
	case <-b.Stopping:
		return true
	default:
		return false
	}
}

// Message is one payload. Its ID stays the same through retries, and so can make a sink idempotent.
type Message struct {
	ID      int64
	Payload string
	// Attempt counts from 1.
	Attempt    int
	Priority   int
	EnqueuedAt time.Time
	// ExpiresAt is by this host's clock, and zero for a message that never expires.
	ExpiresAt time.Time
}

// Reason is the rule that released a batch.
type Reason string

// The reasons.
const (
	ReasonCount    Reason = "count"
	ReasonBytes    Reason = "bytes"
	ReasonAge      Reason = "age"
	ReasonPriority Reason = "priority"
	ReasonRetry    Reason = "retry"
	ReasonExpiry   Reason = "expiry"
)

// Handler is a destination's sink. Its context ends when Config.HandlerTimeout passes or the batch is lost, and not when Work is
// asked to stop, which Batch.Stopping tells. A panic counts as Reject.
type Handler struct {
	inside  func(context.Context, pgx.Tx, Batch) error
	outside func(context.Context, Batch) error
}

// ExactlyOnce runs fn in the READ COMMITTED transaction that acknowledges the batch, so that what it writes there happens
// once. fn must not end the transaction.
func ExactlyOnce(fn func(context.Context, pgx.Tx, Batch) error) Handler { return Handler{inside: fn} }

// AtLeastOnce runs fn, and acknowledges the batch afterwards. A crash in between delivers it again.
func AtLeastOnce(fn func(context.Context, Batch) error) Handler { return Handler{outside: fn} }

// PerMessage is an at-least-once handler that runs fn for each message in turn, and takes its error as that message's
// result: see [Results]. Results are recorded twice a second. It skips a message that has expired meanwhile. It hands the
// rest of the batch back at a stop, when the sink fails or asks for time, and in an ordered destination when a message is
// to be retried.
func PerMessage(fn func(context.Context, Batch, Message) error) Handler {
	return AtLeastOnce(func(ctx context.Context, b Batch) error {
		results := resultsByID{}
		for _, m := range b.Messages {
			if b.isStopping() || b.progress.isCut() || ctx.Err() != nil && len(results) > 0 {
				break
			}
			err := Dead(errExpired)
			if m.ExpiresAt.IsZero() || time.Now().Before(m.ExpiresAt) {
				err = guarded(func() error { return fn(ctx, b, m) })
			}
			if err != nil && ctx.Err() != nil && len(results) > 0 {
				break // The earlier messages used up its time.
			}
			// A failure that may come from a lost slot is judged when the batch ends.
			if results[m.ID] = err; err == nil || ctx.Err() == nil {
				b.progress.add(m.ID, err)
			}
			if err == nil {
				continue
			}
			if v := judge(err); v.fault == sinkFault || v.throttled || b.Ordered && v.outcome != OutcomeDead {
				break
			}
		}
		return results
	})
}

// Call runs the handler as a worker would, with no database, and returns a result for each message. It is for unit tests.
// Only an ExactlyOnce handler is given tx.
func (h Handler) Call(ctx context.Context, tx pgx.Tx, b Batch) []Result {
	b.progress = nil // The caller may overrule these results.
	return resultsOf(b, h.call(ctx, tx, b))
}

func (h Handler) call(ctx context.Context, tx pgx.Tx, b Batch) error {
	return checkResults(b, guarded(func() error {
		if h.inside != nil {
			return h.inside(ctx, tx, b)
		}
		return h.outside(ctx, b)
	}))
}

func guarded(fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = Reject(fmt.Errorf("panic: %v\n%s", value, debug.Stack()))
		}
	}()
	return usable(fn())
}
