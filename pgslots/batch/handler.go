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
}

// Message is one payload. Its ID stays the same through retries, and so can make a sink idempotent.
type Message struct {
	ID      int64
	Payload string
	// Attempt counts from 1.
	Attempt    int
	Priority   int
	EnqueuedAt time.Time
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
)

// Handler is a destination's sink. Its context ends when Config.HandlerTimeout passes or the batch is lost, and not when Work is
// asked to stop. A panic counts as Reject.
type Handler struct {
	inside  func(context.Context, pgx.Tx, Batch) error
	outside func(context.Context, Batch) error
}

// ExactlyOnce runs fn in the READ COMMITTED transaction that acknowledges the batch, so that what it writes there happens
// once. fn must not end the transaction.
func ExactlyOnce(fn func(context.Context, pgx.Tx, Batch) error) Handler { return Handler{inside: fn} }

// AtLeastOnce runs fn, and acknowledges the batch afterwards. A crash in between delivers it again.
func AtLeastOnce(fn func(context.Context, Batch) error) Handler { return Handler{outside: fn} }

func (h Handler) call(ctx context.Context, tx pgx.Tx, b Batch) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = Reject(fmt.Errorf("panic: %v\n%s", value, debug.Stack()))
		}
	}()
	if h.inside != nil {
		return h.inside(ctx, tx, b)
	}
	return h.outside(ctx, b)
}
