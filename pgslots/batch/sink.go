package batch

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
)

// notRun is the failure to get a slot or a transaction for a handler.
type notRun struct{ error }

// handleWithHeartbeats keeps the lease while the handler runs, and cancels the handler if the lease cannot be kept.
func (w *worker) handleWithHeartbeats(stopping context.Context, b Batch) (settled bool, handlerErr, leaseErr error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(stopping))
	defer cancel()
	beating, linkLost := make(chan struct{}), w.consumer.whenLost()
	go func() {
		defer close(beating)
		defer cancel()
		for ticks, records := time.Tick(w.Lease/3), time.Tick(recordEvery); leaseErr == nil; {
			select {
			case <-ctx.Done():
				return
			case <-linkLost:
				leaseErr = errLinkLost
			case <-ticks:
				leaseErr = w.consumer.heartbeat(ctx, b)
			case <-records:
				leaseErr = w.recordProgress(ctx, b)
			}
		}
	}()
	settled, handlerErr = w.handle(ctx, stopping, cancel, b)
	cancel()
	<-beating
	if errors.Is(handlerErr, errLost) {
		leaseErr = handlerErr
	}
	return settled, handlerErr, leaseErr
}

// handle calls giveUp when the timeout passes, which also ends the heartbeats of a handler that hangs.
func (w *worker) handle(ctx, stopping context.Context, giveUp context.CancelFunc, b Batch) (settled bool, err error) {
	timed := func(ctx context.Context, work func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, w.HandlerTimeout)
		defer cancel()
		defer time.AfterFunc(w.HandlerTimeout, func() { <-ctx.Done(); giveUp() }).Stop()
		return work(ctx)
	}
	handler := w.routes.handler(b.Destination)
	if handler.inside == nil {
		return false, w.holdingSlot(ctx, stopping, func(ctx context.Context) error {
			return timed(ctx, func(ctx context.Context) error { return handler.call(ctx, nil, b) })
		})
	}
	if err := w.transactions.Acquire(stopping, 1); err != nil {
		return false, notRun{err}
	}
	defer w.transactions.Release(1)
	tx, err := w.begin(ctx, stopping)
	if err != nil {
		return false, notRun{err}
	}
	defer func() {
		ctx, cancel := interrupt.CleanupContext(ctx)
		defer cancel()
		_ = tx.Rollback(ctx)
	}()
	err = timed(ctx, func(ctx context.Context) error {
		settle := settlement(b, nil, nil)
		handlerErr := handler.call(ctx, tx, b)
		if hasResults(handlerErr) {
			settle = settlement(b, resultsOf(b, handlerErr), w.note(b, handlerErr))
		} else if handlerErr != nil {
			return handlerErr
		}
		// Together, since between the two the lease's row is locked and nobody could take the batch over. The chained
		// transaction is empty, and is there for tx to end.
		var end pgx.Batch
		end.Queue(settle.sql, settle.args...)
		end.Queue("COMMIT AND CHAIN")
		end.Queue(fmt.Sprintf("SET LOCAL idle_in_transaction_session_timeout = %d", max(w.Lease, time.Second).Milliseconds()))
		if err := tx.SendBatch(ctx, &end).Close(); err != nil {
			return errorsBySQLState.Classify(err)
		}
		settled = true
		_ = tx.Commit(ctx)
		return handlerErr
	})
	return settled, err
}

// holdingSlot gives way to a stop until the work has started.
func (w *worker) holdingSlot(ctx, stopping context.Context, work func(context.Context) error) error {
	if w.Slots == nil {
		return work(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ignoreStop := context.AfterFunc(stopping, cancel)
	defer ignoreStop()
	opts := *w.Slots
	opts.TxOptions = pgx.TxOptions{}
	var ran bool
	var workErr error
	err := pgslots.Hold(ctx, w.consumer.pool, opts, func(ctx context.Context) error {
		if ran = ignoreStop(); !ran {
			return stopping.Err()
		}
		workErr = work(ctx)
		return workErr
	})
	switch {
	case !ran:
		return notRun{err}
	case workErr != nil && errors.Is(err, pgslots.ErrSlotLost):
		if byID, ok := errors.AsType[resultsByID](workErr); ok {
			return byID.excusing(err)
		}
		return Unavailable(err)
	}
	return workErr // Work that succeeded is not repeated for a slot that it lost.
}

// begin gives way to a stop, since no work has been done yet.
func (w *worker) begin(ctx, stopping context.Context) (pgx.Tx, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(stopping, cancel)()
	// A heartbeat updates the row that the acknowledgement deletes, which a stricter level would call a conflict.
	bound := fmt.Sprintf("SELECT pgslots._batch_bound_silence('%d ms')", w.Lease.Milliseconds())
	if w.Slots == nil {
		return w.consumer.pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: admit.BeginPlain + "; " + bound})
	}
	opts := *w.Slots
	opts.TxOptions = pgx.TxOptions{IsoLevel: pgx.ReadCommitted}
	tx, err := pgslots.Begin(ctx, w.consumer.pool, opts)
	if err != nil {
		return nil, err
	}
	if _, err := tx.Exec(ctx, bound); err != nil {
		return nil, errors.Join(err, tx.Rollback(ctx))
	}
	return tx, nil
}
