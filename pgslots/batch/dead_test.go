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
	f.enqueue(4)
	kill()
	h.Expect(f.Admin, 0, "SELECT pgslots.batch_discard_ids('d', NULL)")
	h.Expect(f.Admin, 0, "SELECT pgslots.batch_replay_ids('d', NULL)")
	h.Expect(f.Admin, 0, "SELECT pgslots.batch_discard_ids('d', array_agg(message_id)) FROM pgslots.batch_dead_letters WHERE error = 'other'")
	f.Connect(f.Role("stranger")).Fails("42501", "SELECT pgslots.batch_discard_ids('d', '{1}')")
	h.Expect(f.Admin, 1, "SELECT pgslots.batch_discard_ids('d', '{1}')")
	h.Expect(f.Admin, 1, "SELECT pgslots.batch_replay_ids('d', '{2}')")
	h.Expect(f.Admin, 2, "SELECT pgslots.batch_replay('d')")
	kill()
	kill()
	h.Expect(f.Admin, 3, "SELECT pgslots.batch_discard('d')")
}
