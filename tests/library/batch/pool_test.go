package batch_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestHandlersThatHoldSlotsHaveTheWholePool(t *testing.T) {
	f := setUp(t, 1)
	f.pool = h.Pool(t, f.DSN, 4)
	f.Admin.Exec("SELECT pgslots.create_queue('writes', 4)")
	f.enqueue(4)
	g, _ := newGate()
	stop := f.work(batch.AtLeastOnce(func(ctx context.Context, b batch.Batch) error {
		return errors.Join(g.pass(ctx, b), f.pool.Ping(ctx))
	}), batch.Config{Workers: 4, Slots: &pgslots.Options{Queue: "writes"}})
	for range 4 {
		h.Receive(t, "a batch", g.entered)
	}
	close(g.finish)
	f.awaitCounts(0, 0, 0)
	stop()
}

func TestTransactionsLeaveAConnectionToTheirHandlers(t *testing.T) {
	f := setUp(t, 1)
	f.pool = h.Pool(t, f.DSN, 4)
	f.enqueue(4)
	g, _ := newGate()
	stop := f.work(batch.ExactlyOnce(func(ctx context.Context, _ pgx.Tx, b batch.Batch) error {
		return errors.Join(g.pass(ctx, b), f.pool.Ping(ctx))
	}), batch.Config{Workers: 4})
	for range 3 {
		h.Receive(t, "a batch", g.entered)
	}
	f.awaitCounts(0, 4, 0)
	close(g.finish)
	f.awaitCounts(0, 0, 0)
	stop()
}
