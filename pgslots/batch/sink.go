package batch

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
)

// notRun is the failure to get a slot or a transaction for a handler.
type notRun struct{ error }

// handleWithHeartbeats keeps the lease while the handler runs, and cancels the handler if the lease cannot be kept.
func (w *worker) handleWithHeartbeats(stopping context.Context, b Batch) (acknowledged bool, handlerErr, leaseErr error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(stopping))
	defer cancel()
	beating := make(chan struct{})
	go func() {
		defer close(beating)
		defer cancel()
		for ticks := time.Tick(w.Lease / 3); leaseErr == nil; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				beat, endBeat := context.WithTimeout(context.WithoutCancel(ctx), w.patience())
				leaseErr = w.consumer.heartbeat(beat, b)
				endBeat()
			}
		}
	}()
	acknowledged, handlerErr = w.handle(ctx, stopping, cancel, b)
	cancel()
	<-beating
	if errors.Is(handlerErr, errLost) {
		leaseErr = handlerErr
	}
	return acknowledged, handlerErr, leaseErr
}

// handle calls giveUp when the timeout passes, which also ends the heartbeats of a handler that hangs.
func (w *worker) handle(ctx, stopping context.Context, giveUp context.CancelFunc, b Batch) (acknowledged bool, err error) {
	handler := w.Handlers[b.Destination]
	var tx pgx.Tx
	if handler.inside != nil || w.Slots != nil {
		if tx, err = w.begin(ctx, stopping); err != nil {
			return false, notRun{err}
		}
		defer func() {
			ctx, cancel := interrupt.CleanupContext(ctx)
			defer cancel()
			_ = tx.Rollback(ctx)
		}()
	}
	ctx, cancel := context.WithTimeout(ctx, w.HandlerTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, giveUp)()

	if err := handler.call(ctx, tx, b); err != nil || handler.inside == nil {
		return false, err
	}
	if _, err := tx.Exec(ctx, ackSQL, b.ID); err != nil {
		return false, errorsBySQLState.Classify(err)
	}
	err = tx.Commit(ctx)
	return err == nil, err
}

// begin gives way to a stop, since no work has been done yet.
func (w *worker) begin(ctx, stopping context.Context) (pgx.Tx, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(stopping, cancel)()
	// A heartbeat updates the row that the acknowledgement deletes, which a stricter level would call a conflict.
	modes := pgx.TxOptions{IsoLevel: pgx.ReadCommitted}
	if w.Slots == nil {
		return w.pool.BeginTx(ctx, modes)
	}
	opts := *w.Slots
	opts.TxOptions = modes
	return pgslots.Begin(ctx, w.pool, opts)
}
