package sched

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/pgslots/pgslots/pgslots/budget"
)

// ErrPanicked is the error of an operation that panicked. Its message has the value and the stack.
var ErrPanicked = errors.New("sched: the operation panicked")

// Func is an operation. It may shrink its permit to the size of its result.
type Func[T any] func(context.Context, *budget.Permit) (T, error)

// Task is an accepted operation.
type Task[T any] struct {
	scheduler *Scheduler
	op        *operation
	result    T
}

// Submit queues fn, which will retain at most that many bytes, and waits while the queue is full. ctx is the
// operation's own context: when it ends, a queued operation leaves without running, and a running one is told but
// keeps its place and bytes until it returns. After an error fn never runs.
func Submit[T any](ctx context.Context, s *Scheduler, bytes int64, fn Func[T]) (*Task[T], error) {
	return submit(ctx, s, bytes, fn, true)
}

// TrySubmit is Submit that returns ErrFull rather than wait.
func TrySubmit[T any](ctx context.Context, s *Scheduler, bytes int64, fn Func[T]) (*Task[T], error) {
	return submit(ctx, s, bytes, fn, false)
}

func submit[T any](ctx context.Context, s *Scheduler, bytes int64, fn Func[T], mayWait bool) (*Task[T], error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	op := &operation{bytes: bytes, accepted: make(chan error, 1), done: make(chan struct{})}
	op.ctx, op.cancel = context.WithCancel(ctx)
	task := &Task[T]{scheduler: s, op: op}
	op.work = func() error {
		result, err := fn(op.ctx, op.permit)
		if err == nil {
			// Whoever cancelled may be gone, and could never release the result.
			err = op.ctx.Err()
		}
		if err == nil {
			task.result = result
		}
		return err
	}
	if err := s.submit(op, mayWait); err != nil {
		op.cancel()
		return nil, err
	}
	return task, nil
}

// Wait returns the operation's outcome; one that was cancelled before it returned gives the context's error. ctx
// governs the wait only: if it ends first, the operation goes on.
func (t *Task[T]) Wait(ctx context.Context) (result T, err error) {
	select {
	case <-t.op.done:
		return t.result, t.op.err
	case <-ctx.Done():
		return result, ctx.Err()
	}
}

// Cancel ends the operation's context and releases the task.
func (t *Task[T]) Cancel() {
	t.op.cancel()
	t.Release()
}

// Release returns the result's bytes: now, or as soon as the operation ends. Call it when the result is no longer
// needed; a failed operation's bytes return by themselves. It does not cancel, and a second call does nothing.
func (t *Task[T]) Release() {
	t.scheduler.mu.Lock()
	defer t.scheduler.mu.Unlock()
	t.op.unwanted = true
	if t.op.finished {
		t.op.permit.Release()
	}
}

// operation is a Task without its type.
type operation struct {
	ctx      context.Context
	cancel   context.CancelFunc
	bytes    int64
	work     func() error
	accepted chan error
	done     chan struct{}

	// The Scheduler's mutex guards the rest. in is nil once the operation has started or been withdrawn.
	in                 *list.List
	place              *list.Element
	acceptedAt         time.Time
	permit             *budget.Permit
	finished, unwanted bool
	err                error
}

func (op *operation) accept() {
	op.acceptedAt = time.Now()
	op.accepted <- nil
}

func (op *operation) run(finish func(error)) {
	err := fmt.Errorf("%w: it ended its goroutine", ErrPanicked)
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v\n%s", ErrPanicked, value, debug.Stack())
		}
		finish(err)
	}()
	err = op.work()
}
