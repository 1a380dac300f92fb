package batch_test

import (
	"context"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestAHandlerOutsideATransactionRunsOnlyWhileItHasItsSlot(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"direct", "pooler"} {
		t.Run(route, func(t *testing.T) {
			f := setUp(t, 1)
			if route == "pooler" {
				f.pool = h.Pool(t, h.PgBouncer(t, f.DSN, "transaction", 8)+"&default_query_exec_mode=exec", 4)
			}
			f.Admin.Exec("SELECT pgslots.create_queue('writes', 1, idle_timeout => '20ms')")
			f.enqueue(2)
			entered, finish := make(chan batch.Batch, 9), make(chan struct{})
			stop := f.work(batch.AtLeastOnce(func(ctx context.Context, b batch.Batch) error {
				entered <- b
				select {
				case <-finish:
					return nil
				case <-ctx.Done():
					return ctx.Err()
				}
			}), batch.Config{Workers: 2, HandlerTimeout: h.Patience, Slots: &pgslots.Options{Queue: "writes"}})

			h.Receive(t, "a batch", entered)
			select {
			case <-entered:
				t.Fatal("two handlers ran under a limit of 1")
			case <-time.After(300 * time.Millisecond): // The idle timeout has its chance.
			}
			f.AwaitCounts(1, 1)
			f.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pgslots.tickets WHERE state = 'active'")
			h.Receive(t, "the other batch", entered)
			f.AwaitCounts(1, 1) // The first handler has stopped, and its batch waits again.
			close(finish)
			h.Equal(t, "the attempt after a lost slot", h.Receive(t, "the first batch again", entered).Messages[0].Attempt, 1)
			f.awaitCounts(0, 0, 0)
			stop()
		})
	}
}
