package pgslots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
)

// request is one attempt to take a slot, whatever the driver.
type request struct {
	Options
	// pool is what the connection will come from, and nil if the caller has one.
	pool    any
	mayWait bool
	arrived time.Time
	// waiter is set if it goes through a Line, its own or the pool's.
	waiter *waiter
	// keepalives is for a connection that may or may not have been seen before.
	keepalives bool
	// deadline is the earlier of the context's and the one that Timeout gives, or zero.
	deadline time.Time
	// queueDeadline is when the queue's timeout ends a wait that began in the process, or zero.
	queueDeadline time.Time
	// serverDeadline is when the server was told to give up.
	serverDeadline time.Time
	// accepts is the kind of turn that it can use, and inherited the one that the Line has given it.
	accepts   turnKind
	inherited *turn
	// aheadInLine is set if it gave up in the Line, and queueName if Options.NameQueue was answered.
	aheadInLine int
	queueName   string
}

// taker gets a connection and a slot. After an error it holds neither.
type taker func(context.Context, *request) error

// attempt runs take at the front of the Line, under a context that includes Options.Timeout, and reports how it ended.
func attempt(ctx context.Context, r *request, take taker) error {
	opts := r.Options
	r.arrived, r.Weight = time.Now(), cmp.Or(r.Weight, 1)
	err := opts.validate()
	if err == nil {
		err = r.run(ctx, take)
	}
	if opts.OnWait != nil {
		if refusal, refused := errors.AsType[*Refusal](err); refused && r.NameQueue {
			r.queueName = refusal.Queue
		}
		opts.OnWait(ctx, Wait{Queue: cmp.Or(r.queueName, r.Queue), Key: r.Key, Weight: r.Weight, Duration: time.Since(r.arrived), Outcome: outcomeOf(err), Err: err})
	}
	return err
}

func (r *request) run(callers context.Context, take taker) error {
	ctx := callers
	if r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.Timeout)
		defer cancel()
	}
	r.deadline, _ = ctx.Deadline()
	line := r.Line
	if line == nil && r.mayWait {
		var done func() bool
		if line, done = lineOfPool(r.pool); line != nil {
			defer done()
		}
	}
	if line != nil {
		r.waiter = &waiter{request: r, line: line, inQueue: r.Queue, inKey: r.Key, ready: make(chan *turn, 1)}
	}
	err := ctx.Err()
	switch {
	case err != nil:
	case line == nil:
		err = take(ctx, r)
	case line.seats != nil:
		err = line.takeSeated(ctx, r.waiter, take)
	default:
		err = line.takeAtFront(ctx, r.waiter, take)
	}
	err = r.explain(callers, ctx, err)
	if _, described := errors.AsType[*Refusal](err); !described && errors.Is(err, ErrTimeout) {
		queue := r.Queue
		if line != nil {
			queue = line.trueName(r.waiter.inQueue)
		}
		return &Refusal{Cause: CauseTimeout, Queue: queue, Key: r.Key, Ahead: r.aheadInLine, err: err}
	}
	return err
}

// explain makes an error match everything that is true of it, wherever the wait ended.
func (r *request) explain(callers, ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	err = classifyOwn(err)
	if errors.Is(ctx.Err(), context.Canceled) {
		return alsoMatching(context.Canceled, err)
	}
	ranOut := ctx.Err() != nil ||
		errors.Is(err, ErrTimeout) && !r.serverDeadline.IsZero() && !time.Now().Before(r.serverDeadline)
	if !ranOut {
		return err
	}
	if deadline, ok := callers.Deadline(); ok && deadline.Equal(r.deadline) {
		return alsoMatching(ErrTimeout, alsoMatching(context.DeadlineExceeded, err))
	}
	if errors.Is(err, context.DeadlineExceeded) {
		// That deadline was ours, from Timeout. The caller's context is still good.
		return fmt.Errorf("%w after %v", ErrTimeout, r.Timeout)
	}
	return alsoMatching(ErrTimeout, err)
}

func alsoMatching(kind, err error) error {
	if errors.Is(err, kind) {
		return err
	}
	return fmt.Errorf("%w: %w", kind, err)
}

// newAttempt has each answer bring the queue's name, if that was asked for.
func (r *request) newAttempt(ask admit.Asker) *admit.Attempt {
	a := &admit.Attempt{Ask: ask, Call: r.call}
	if r.NameQueue {
		a.Ask = admit.Naming(ask, &r.queueName)
	}
	if w := r.waiter; w != nil {
		a.BeforeWait = func(ctx context.Context) error { return w.line.beforeWait(ctx, w, ask) }
	}
	return a
}

// admit takes the slot in a new transaction.
func (r *request) admit(ctx context.Context, a *admit.Attempt) error {
	if r.mayWait {
		return a.Begin(ctx, r.TxOptions.IsoLevel)
	}
	admitted, err := a.TryBegin(ctx, r.TxOptions.IsoLevel)
	if err == nil && !admitted {
		return ErrBusy
	}
	return err
}

// modesSQL is what follows BEGIN or SET TRANSACTION.
func modesSQL(tx pgx.TxOptions) string {
	modes := string(tx.AccessMode) + " " + string(tx.DeferrableMode)
	if tx.IsoLevel != "" {
		modes = "ISOLATION LEVEL " + string(tx.IsoLevel) + " " + modes
	}
	return strings.TrimSpace(modes)
}

// call gives the server the time that is left, if the call is to wait.
func (r *request) call(forWait bool) admit.Call {
	call := admit.Call{Queue: r.Queue, Key: r.Key, Weight: r.Weight, Keepalives: r.keepalives}
	if left := time.Until(r.deadline); forWait && !r.deadline.IsZero() && left.Milliseconds() <= math.MaxInt32 {
		// A little early, so that the refusal is back by the deadline.
		call.Timeout = max(left-min(left/20, 20*time.Millisecond), time.Millisecond).Truncate(time.Millisecond)
		r.serverDeadline = time.Now().Add(call.Timeout)
	}
	if left := max(time.Until(r.queueDeadline), 0).Truncate(time.Millisecond) + time.Millisecond; forWait && !r.queueDeadline.IsZero() {
		call.Timeout = min(cmp.Or(call.Timeout, left), left)
	}
	return call
}
