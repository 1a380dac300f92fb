package batch_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestAFilterThatMatchesNothingTouchesNoDeadLetter(t *testing.T) {
	f, ctx := setUp(t, 10), t.Context()
	h.Check(t, batch.SetDestination(ctx, f.pool, "d", batch.Rules{MaxAttempts: new(1)}))
	kill := func() {
		f.Admin.Exec("SELECT pgslots.batch_fail(batch_id, 'bad', array_agg(message_id)) FROM pgslots.batch_claim('c') GROUP BY batch_id")
	}
	expect := func(want int64) func(int64, error) {
		return func(got int64, err error) { t.Helper(); h.Check(t, err); h.Equal(t, "dead letters changed", got, want) }
	}
	f.enqueue(4)
	kill()
	expect(0)(batch.DiscardIDs(ctx, f.pool, "d", nil))
	expect(0)(batch.ReplayIDs(ctx, f.pool, "d", nil))
	h.Expect(f.Admin, 0, "SELECT pgslots.batch_discard_ids('d', array_agg(message_id)) FROM pgslots.batch_dead_letters WHERE error = 'other'")
	f.Connect(f.Role("stranger")).Fails("42501", "SELECT pgslots.batch_discard_ids('d', '{1}')")
	expect(1)(batch.DiscardIDs(ctx, f.pool, "d", []int64{1}))
	expect(1)(batch.ReplayIDs(ctx, f.pool, "d", []int64{2}))
	expect(2)(batch.ReplayAll(ctx, f.pool, "d"))
	kill()
	kill()
	expect(3)(batch.DiscardAll(ctx, f.pool, "d"))
}
