package batch_test

import (
	"context"
	"sync"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestHandlersThatHoldSlotsHaveTheWholePool(t *testing.T) {
	f := setUp(t, 1)
	f.pool = h.Pool(t, f.DSN, 4)
	f.Admin.Exec("SELECT pgslots.create_queue('writes', 4)")
	f.enqueue(4)
	entered, proceed := make(chan struct{}, 99), make(chan struct{})
	letGo := sync.OnceFunc(func() { close(proceed) })
	defer letGo()
	stop := f.work(batch.AtLeastOnce(func(ctx context.Context, _ batch.Batch) error {
		entered <- struct{}{}
		<-proceed
		return f.pool.Ping(ctx)
	}), batch.Config{Workers: 4, Slots: &pgslots.Options{Queue: "writes"}})
	for range 4 {
		h.Receive(t, "a batch", entered)
	}
	letGo()
	f.awaitCounts(0, 0, 0)
	stop()
}
