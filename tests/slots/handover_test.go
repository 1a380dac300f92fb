package slots_test

import (
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// Whether a real line is brisk depends on the machine, so these call the parts. The fault harness runs the whole.

func TestTheHeadBlocksOnlyWhereLittleCanBeLost(t *testing.T) {
	t.Parallel()
	s := h.NewDB(t).Admin
	const brisk = "SELECT pgslots._is_brisk($1, clock_timestamp() - $2::interval)"
	h.Expect(s, true, brisk, 10_000, "1 s")
	h.Expect(s, false, brisk, 10, "1 s")
	h.Expect(s, false, brisk, 3, "0")
	h.Expect(s.Exec("SET statement_timeout = '1h'"), true, brisk, 10_000, "1 s")
	h.Expect(s.Exec("SET statement_timeout = '1s'"), false, brisk, 10_000, "1 s")
}

func TestTheHeadPicksTheSlotAfterTheNewest(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	holder := h.Connect(t, db.DSN)
	const next = "SELECT coalesce(pgslots._next_slot(7, 4), 0)"
	h.Expect(db.Admin, 0, next)
	for newest, want := range map[int]int{2: 3, 4: 1} {
		holder.Exec("BEGIN").Exec(`SELECT pg_advisory_xact_lock_shared(pgslots._trace(pgslots._key('slot', 7, $1), tick))
			FROM generate_series(0, 1023) tick`, newest)
		h.Expect(db.Admin, want, next)
		holder.Exec("ROLLBACK")
	}

	holder.Exec("SELECT pg_advisory_lock_shared(pgslots._key('slot', 7, 1))")
	h.Expect(db.Admin, false, "SELECT pgslots._await_slot(7, 1)")
	db.Admin.Exec("BEGIN")
	h.AwaitValue(db.Admin, true, "SELECT pgslots._await_slot(7, 2)")
	h.Expect(holder, false, "SELECT pg_try_advisory_lock_shared(pgslots._key('slot', 7, 2))")
	h.Expect(db.Admin, "0", "SHOW lock_timeout")
	db.Admin.Exec("ROLLBACK")
}

// The timer can fire between the grant and its own disarming. Outside _await_slot, that error would pass for the
// queue's timeout. The window is too narrow to hit, so a cancel that is left pending in the same way stands in.
func TestTheHeadsOwnLockTimeoutNeverEscapes(t *testing.T) {
	t.Parallel()
	s := h.NewDB(t).Admin
	const lock = "pg_advisory_xact_lock(pgslots._key('slot', queue_id, slot))"
	source := h.Value[string](s, "SELECT pg_get_functiondef('pgslots._await_slot'::regproc)")
	h.Contains(t, source, lock, "lock_not_available")
	s.Exec(strings.NewReplacer(lock, "pg_cancel_backend(pg_backend_pid())", "lock_not_available", "query_canceled").Replace(source))
	h.Expect(s, false, "SELECT pgslots._await_slot(7, 1)")
}

func TestAHoldNeverWaitsForItsTrace(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	// The wait takes the trace of tick 1 and the hold that of tick 2, which the next head may be probing.
	db.Admin.Exec(`CREATE SEQUENCE ticks; GRANT USAGE ON ticks TO PUBLIC;
		CREATE OR REPLACE FUNCTION pgslots._tick() RETURNS bigint LANGUAGE sql RETURN nextval('ticks')`)
	for _, probe := range []string{"", "SELECT pg_advisory_xact_lock(pgslots._trace(pgslots._key('slot', id, 1), 2)) FROM pgslots._queue"} {
		db.Admin.Exec("ALTER SEQUENCE ticks RESTART")
		prober, holder := h.Connect(t, db.DSN).Exec("BEGIN; "+probe), db.Hold(role)
		waiter := db.WaitIn(db.Connect(role), "SET lock_timeout = '50ms'; SELECT pgslots.slot_hold()")
		holder.Exec("COMMIT")
		s := waiter.Admitted()
		prober.Exec("COMMIT")
		h.Expect(s, true, "SELECT pgslots.slot_release()")
		h.Equal(t, "notices", len(s.Notices), 0)
		db.AwaitNoLocks()
	}
}

func TestAHeadThatHasGatheredPartOfItsWeightIsStillAWaiter(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	holder := db.Hold(role)
	heavy := db.WaitIn(db.Connect(role), weighing(4))
	const slots = "SELECT count(*) FROM pg_locks WHERE pid = $1 AND classid::bigint >> 12 = pgslots._key('slot', 0, 0) >> 44"
	h.AwaitValue(db.Admin, 3, slots, heavy.PID)
	db.AwaitCounts(1, 1)
	db.SetLimit(role, 8)
	h.Expect(db.Admin, 4, slots+" AND mode = 'ShareLock'", heavy.Admitted().PID)
	db.AwaitCounts(5, 0)
	holder.Exec("COMMIT")
	h.Expect(holder, true, "SELECT slot_try_acquire(weight => 4)")
}
