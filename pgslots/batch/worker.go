package batch

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
)

type worker struct {
	Config
	routes   routes
	breakers *breakers
	consumer *consumer
	// transactions leaves one of the pool's connections, or handlers that also use the pool would wait for each other.
	transactions *semaphore.Weighted

	// maxBytes is the largest max_bytes of the destinations, as of lookedUp.
	maxBytes int64
	lookedUp time.Time
	// pause is the wait before the next reconnection.
	pause time.Duration
	// began is when the batch in hand was claimed.
	began time.Time
}

func (w *worker) run(ctx context.Context) error {
	for {
		err := errors.Join(w.serve(ctx), w.acknowledge(ctx))
		if err == nil || ctx.Err() != nil {
			return nil //nolint:nilerr // an error on the way out follows from the stop
		}
		if !w.consumer.started.Load() {
			return err
		}
		w.pause = min(max(2*w.pause, 50*time.Millisecond), 2*time.Second)
		w.Logger.Warn("reconnecting", "error", err, "in", w.pause)
		interrupt.Sleep(ctx, w.pause+rand.N(w.pause/4)) //nolint:gosec // jitter
	}
}

// serve works until a call fails or it is time to stop.
func (w *worker) serve(ctx context.Context) error {
	// Idle workers poll in turn, and each often enough to count as alive.
	interval := min(w.PollInterval, max(w.PollInterval, w.Lease/2)/time.Duration(w.Workers))
	for ctx.Err() == nil {
		if err := w.consumer.connect(ctx); err != nil {
			return err
		}
		worked, err := w.workOne(ctx)
		if err != nil {
			return err
		}
		if w.consumer.busy = worked; worked {
			continue
		}
		if w.UntilEmpty {
			if empty, err := w.consumer.isEmpty(ctx); empty || err != nil {
				w.consumer.wake()
				return err
			}
		}
		w.consumer.awaitWork(ctx, interval)
	}
	return nil
}

func (w *worker) workOne(ctx context.Context) (worked bool, err error) {
	permit, err := w.reserve(ctx)
	if err != nil {
		return false, err
	}
	defer permit.Release()
	// From here on, a stop waits for the batch.
	b, done, err := w.claim(ctx, permit.Bytes())
	defer done()
	// The last batch is still to acknowledge if the claim failed, perhaps for that very reason.
	if ackErr := w.acknowledge(ctx); ackErr != nil || errors.Is(err, errLost) {
		return true, ackErr
	} else if err != nil {
		return false, err
	}
	w.consumer.started.Store(true)
	if w.pause = 0; len(b.Messages) == 0 {
		return false, nil
	}
	if w.Workers > 1 {
		w.consumer.wake()
	}
	b.Stopping = ctx.Done()
	var bytes int64
	for _, m := range b.Messages {
		bytes += int64(len(m.Payload))
	}
	permit.Shrink(bytes)

	if err = w.process(ctx, b); errors.Is(err, errLost) {
		w.Logger.Warn("a batch went to another consumer", "destination", b.Destination, "batch", b.ID)
		return true, nil
	}
	return true, err
}

func (w *worker) acknowledge(ctx context.Context) error {
	id := w.consumer.finished
	err := w.consumer.acknowledge(ctx)
	if errors.Is(err, errLost) {
		w.Logger.Warn("a batch went to another consumer", "batch", id)
		return nil
	}
	return err
}

func (w *worker) reserve(ctx context.Context) (permit *budget.Permit, err error) {
	if w.Budget == nil {
		return nil, nil
	}
	if time.Since(w.lookedUp) > time.Second {
		if w.maxBytes, err = w.consumer.largestBatch(ctx); err != nil {
			return nil, err
		}
		w.lookedUp = time.Now()
	}
	return w.Budget.Reserve(ctx, min(w.maxBytes, w.Budget.Stats().Capacity))
}

// claim returns a batch from the first source that has one. The caller calls done when it has finished with it.
func (w *worker) claim(ctx context.Context, maxBytes int64) (b Batch, done func(), err error) {
	for _, s := range w.breakers.sources(w.consumer.destinations) {
		if done = func() {}; len(s.destinations) == 0 {
			continue
		} else if s.failing {
			if done = w.breakers.enter(s); done == nil {
				continue
			}
		}
		if b, err = w.consumer.claim(ctx, s.destinations, maxBytes, s.maxCount); err == nil && len(b.Messages) == 0 {
			done()
			continue
		}
		// It may have failed for another worker while this claim was on its way.
		if err == nil && !s.failing && w.breakers.isFailing(b.Destination) {
			if done = w.breakers.enter(s); done == nil {
				return Batch{}, func() {}, w.consumer.release(ctx, b, nil, 0)
			}
		}
		return b, done, err
	}
	return b, func() {}, nil
}

// process handles a batch and settles it. Its errors are the queue's, not the handler's.
func (w *worker) process(stopping context.Context, b Batch) error {
	w.began, b.progress = time.Now(), &progress{pending: resultsByID{}, recorded: resultsByID{}}
	settled, handlerErr, err := w.handleWithHeartbeats(stopping, b)
	if err != nil && !settled {
		return err
	}
	b, handlerErr = b.progress.unrecorded(b, handlerErr)
	if skipped, ok := errors.AsType[notRun](handlerErr); ok {
		if stopping.Err() != nil {
			return w.consumer.release(stopping, b, nil, 0)
		}
		w.Logger.Warn("a batch got no slot or connection", "destination", b.Destination, "error", skipped.error)
		w.breakers.record(b, w.began, Unavailable(skipped))
		return w.consumer.release(stopping, b, skipped, w.ProbeInterval)
	}

	if settled && hasResults(handlerErr) {
		return nil // Its results have been noted, and committed.
	}
	blamed := w.note(b, handlerErr)
	switch {
	case settled:
		return nil
	case handlerErr == nil && w.Budget == nil: // A wait for bytes must not keep the batch leased.
		w.consumer.finished = b.ID
		return nil
	case !singlesOut(b, handlerErr):
		return w.consumer.call(stopping, settlement(b, resultsOf(b, handlerErr), blamed))
	}
	if err = w.consumer.fail(stopping, b, handlerErr, judge(handlerErr).messageIDs); errors.Is(err, pgslots.ErrInvalid) {
		return w.consumer.fail(stopping, b, errors.Join(handlerErr, err), nil) // The handler named a message that it was not given.
	}
	return err
}

// note logs what a handler returned, and learns from it. It returns the messages that this shows to be at fault.
func (w *worker) note(b Batch, handlerErr error) (blamed map[int64]bool) {
	if byID, ok := errors.AsType[resultsByID](handlerErr); ok && len(byID.failed()) > 0 {
		w.Logger.Warn("messages failed", "destination", b.Destination, "error", handlerErr)
	} else if !ok && handlerErr != nil {
		w.Logger.Warn("a batch failed", "destination", b.Destination, "messages", len(b.Messages), "error", handlerErr)
	}
	return w.breakers.record(b, w.began, handlerErr)
}
