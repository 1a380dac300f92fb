package batch

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
)

type worker struct {
	Config
	routes   routes
	breakers *breakers
	consumer *consumer

	// maxBytes is the largest max_bytes of the destinations, as of lookedUp.
	maxBytes int64
	lookedUp time.Time
	// pause is the wait before the next reconnection.
	pause time.Duration
	// probing says that the batch in hand is to test a sink that seems to be down.
	probing bool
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
		select {
		case <-ctx.Done():
		case <-time.After(w.pause + rand.N(w.pause/4)): //nolint:gosec // jitter
		}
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
	b, err := w.claim(ctx, permit.Bytes())
	// The last batch is still to acknowledge if the claim failed, perhaps for that very reason, or was not made.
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

// claim probes a sink that may be back with a single message, so that a bad one among many cannot make it look down.
func (w *worker) claim(ctx context.Context, maxBytes int64) (b Batch, err error) {
	down, toProbe := w.breakers.tripped()
	if len(toProbe) > 0 {
		if b, err = w.consumer.claim(ctx, toProbe, maxBytes, 1); err != nil || len(b.Messages) > 0 {
			w.probing = true
			return b, err
		}
	}
	w.probing = false
	if working := w.routes.without(w.consumer.destinations, down); len(working) > 0 {
		return w.consumer.claim(ctx, working, maxBytes, 0)
	}
	return b, nil
}

// process handles a batch and settles it. Its errors are the queue's, not the handler's.
func (w *worker) process(stopping context.Context, b Batch) error {
	began := time.Now()
	settled, handlerErr, err := w.handleWithHeartbeats(stopping, b)
	if err != nil && !settled {
		return err
	}
	if skipped, ok := errors.AsType[notRun](handlerErr); ok {
		if stopping.Err() != nil {
			return w.consumer.release(stopping, b, nil, 0)
		}
		w.Logger.Warn("a batch got no slot or connection", "destination", b.Destination, "error", skipped.error)
		w.breakers.record(b, verdict{error: skipped, fault: sinkFault})
		return w.consumer.release(stopping, b, skipped, w.ProbeInterval)
	}

	var results []Result
	var v verdict
	if handlerErr != nil {
		results = w.results(b, handlerErr)
		v = w.blame(b, handlerErr, results)
	}
	w.breakers.record(b, v)
	switch {
	case settled:
		return nil
	case handlerErr == nil && w.Budget == nil: // A wait for bytes must not keep the batch leased.
		w.consumer.finished = b.ID
		return nil
	case handlerErr == nil || hasResults(handlerErr) || v.outcome != "":
		return w.consumer.settle(stopping, b, results)
	case v.fault == sinkFault:
		return w.consumer.release(stopping, b, v, w.outageDelay(b))
	case v.fault == unknownFault && !b.Ordered && w.consumer.busy && w.breakers.setsAside(b):
		// Long enough for another retry to fail as slowly, and a new message to get its turn.
		return w.consumer.release(stopping, b, v, 2*time.Since(began)+w.ProbeInterval)
	}
	if err = w.consumer.fail(stopping, b, v, v.messageIDs); errors.Is(err, pgslots.ErrInvalid) {
		return w.consumer.fail(stopping, b, errors.Join(v, err), nil) // The handler named a message that it was not given.
	}
	return err
}

// judge takes a probe's failure for the sink's. Not so in an ordered destination, where no other message could ever show
// that it was not.
func (w *worker) judge(b Batch, err error) verdict {
	v := judge(err)
	if w.probing && !b.Ordered && v.fault == unknownFault {
		v.fault = sinkFault
	}
	return v
}

func (w *worker) outageDelay(b Batch) time.Duration {
	if w.probing && !b.Ordered {
		return 2 * w.ProbeInterval // Longer than the pause, so that the next probe tries another message.
	}
	return w.ProbeInterval / 4
}

func (w *worker) results(b Batch, handlerErr error) []Result {
	results := resultsOf(b, handlerErr)
	for i, r := range results {
		if r.Err != nil && w.judge(b, r.Err).fault == sinkFault {
			results[i].Outcome, results[i].Delay = OutcomeRelease, w.outageDelay(b)
		}
	}
	return results
}

// blame logs a failure, and says whose it is. A sink that took any message is working.
func (w *worker) blame(b Batch, handlerErr error, results []Result) verdict {
	if !hasResults(handlerErr) {
		w.Logger.Warn("a batch failed", "destination", b.Destination, "messages", len(b.Messages), "error", handlerErr)
		return w.judge(b, handlerErr)
	}
	failed := slices.IndexFunc(results, func(r Result) bool { return r.Err != nil })
	if failed < 0 {
		return verdict{}
	}
	w.Logger.Warn("messages failed", "destination", b.Destination, "error", handlerErr)
	if slices.ContainsFunc(results, func(r Result) bool { return r.Outcome == OutcomeDone }) {
		return verdict{}
	}
	return w.judge(b, results[failed].Err)
}
