package batch

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/sony/gobreaker/v2"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
)

type worker struct {
	Config
	pool         *pgxpool.Pool
	destinations []string
	breakers     map[string]*breaker
	consumer     *consumer

	// maxBytes is the largest max_bytes of the destinations, as of lookedUp.
	maxBytes int64
	lookedUp time.Time
	// started is set once a claim has worked, and pause is the wait before the next reconnection.
	started bool
	pause   time.Duration
	// busy says that the claim before this one had a batch too, so that more may be waiting.
	busy bool
}

func (w *worker) run(ctx context.Context) error {
	for {
		err := w.serve(ctx)
		if err == nil || ctx.Err() != nil {
			return nil //nolint:nilerr // an error on the way out follows from the stop
		}
		if !w.started {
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

// serve works on one connection, until that fails or it is time to stop.
func (w *worker) serve(ctx context.Context) (err error) {
	if w.consumer, err = register(ctx, w.pool, w.Name, w.destinations); err != nil {
		return err
	}
	defer w.consumer.leave(ctx)
	if !w.started {
		if err := checkExist(ctx, w.consumer.conn, w.destinations); err != nil {
			return err
		}
	}
	for ctx.Err() == nil {
		worked, err := w.workOne(ctx)
		if err != nil {
			return err
		}
		if w.busy = worked; worked {
			continue
		}
		if w.UntilEmpty {
			if empty, err := w.consumer.isEmpty(ctx, w.destinations); empty || err != nil {
				return err
			}
		}
		w.consumer.awaitNotification(ctx, w.PollInterval)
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
	finishing := context.WithoutCancel(ctx)
	b, probing, err := w.claim(finishing, permit.Bytes())
	if err != nil {
		return false, err
	}
	w.started, w.pause = true, 0
	if len(b.Messages) == 0 {
		return false, nil
	}
	var bytes int64
	for _, m := range b.Messages {
		bytes += int64(len(m.Payload))
	}
	permit.Shrink(bytes)

	if err = w.process(ctx, b, probing); errors.Is(err, errLost) {
		w.Logger.Warn("a batch went to another consumer", "destination", b.Destination, "batch", b.ID)
		return true, nil
	}
	return true, err
}

func (w *worker) reserve(ctx context.Context) (permit *budget.Permit, err error) {
	if w.Budget == nil {
		return nil, nil
	}
	if time.Since(w.lookedUp) > time.Second {
		if w.maxBytes, err = w.consumer.largestBatch(ctx, w.destinations); err != nil {
			return nil, err
		}
		w.lookedUp = time.Now()
	}
	return w.Budget.Reserve(ctx, min(w.maxBytes, w.Budget.Stats().Capacity))
}

// claim probes a sink that may be back with a single message, so that a bad one among many cannot make it look down.
func (w *worker) claim(ctx context.Context, maxBytes int64) (b Batch, probing bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, w.patience())
	defer cancel()
	byState := map[gobreaker.State][]string{}
	for _, destination := range w.destinations {
		state := w.breakers[destination].State()
		byState[state] = append(byState[state], destination)
	}
	if doubtful := byState[gobreaker.StateHalfOpen]; len(doubtful) > 0 {
		if b, err = w.consumer.claim(ctx, w.Lease, doubtful, maxBytes, 1); err != nil || len(b.Messages) > 0 {
			return b, true, err
		}
	}
	if working := byState[gobreaker.StateClosed]; len(working) > 0 {
		b, err = w.consumer.claim(ctx, w.Lease, working, maxBytes, 0)
	}
	return b, false, err
}

// patience bounds a call of our own, so that a silent network ends in a reconnection.
func (w *worker) patience() time.Duration { return max(w.Lease, 30*time.Second) }

// process handles a batch and settles it. Its errors are the queue's, not the handler's.
func (w *worker) process(stopping context.Context, b Batch, probing bool) error {
	began := time.Now()
	acknowledged, handlerErr, err := w.handleWithHeartbeats(stopping, b)
	if err != nil && !acknowledged {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(stopping), w.patience())
	defer cancel()
	if skipped, ok := errors.AsType[notRun](handlerErr); ok {
		if stopping.Err() != nil {
			return w.consumer.release(ctx, b, 0)
		}
		w.Logger.Warn("a batch got no slot or connection", "destination", b.Destination, "error", skipped.error)
		w.breakers[b.Destination].record(b, verdict{error: skipped, fault: sinkFault})
		return w.consumer.release(ctx, b, w.ProbeInterval)
	}

	var v verdict
	if handlerErr != nil {
		if v = judge(handlerErr); probing && v.fault == unknownFault {
			v.fault = sinkFault
		}
		w.Logger.Warn("a batch failed", "destination", b.Destination, "messages", len(b.Messages), "error", handlerErr)
	}
	w.breakers[b.Destination].record(b, v)
	switch {
	case acknowledged:
		return nil
	case handlerErr == nil:
		return w.consumer.ack(ctx, b)
	case v.fault == sinkFault && probing:
		// Longer than the pause, so that the next probe tries another message.
		return w.consumer.release(ctx, b, 2*w.ProbeInterval)
	case v.fault == sinkFault:
		return w.consumer.release(ctx, b, w.ProbeInterval/4)
	case v.fault == unknownFault && w.busy && w.breakers[b.Destination].setsAside(b):
		// Long enough for another retry to fail as slowly, and a new message to get its turn.
		return w.consumer.release(ctx, b, 2*time.Since(began)+w.ProbeInterval)
	}
	if err = w.consumer.fail(ctx, b, v, v.messageIDs); errors.Is(err, pgslots.ErrInvalid) {
		return w.consumer.fail(ctx, b, errors.Join(v, err), nil) // The handler named a message that it was not given.
	}
	return err
}
