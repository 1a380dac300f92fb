package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// silences are the ways in which a waiter can keep its place and stop calling.
var silences = []string{
	"BEGIN; SELECT pgslots.slot_wait()",
	"BEGIN; SELECT pgslots.slot_wait(); SELECT pgslots.keep_place(); COMMIT",
	"BEGIN; SELECT pgslots.slot_wait(); SELECT pgslots.keep_place(); ROLLBACK",
	"SELECT pgslots.slot_wait(hold => true)",
	"SELECT pgslots.slot_wait(hold => true); COMMIT; RESET ALL",
}

func TestWaitersThatStopCallingHoldNobodyUpForLong(t *testing.T) {
	t.Parallel()
	for _, settings := range []string{"{}", `{"key_limit": 1}`} {
		t.Run(settings, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t).Impatient()
			role := db.LimitedRole(0)
			configure(db, role.Name, settings)
			var absent []*h.Session
			for _, silence := range silences {
				absent = append(absent, db.Connect(role).Exec(silence))
			}
			absent[1].Exec(h.StayConnected)
			behind := db.Wait(role)
			db.SetLimit(role, 1)
			behind.Admitted().Exec("COMMIT")

			// They have had their time, all at once, and do not get it again.
			h.Equal(t, "a try", tries(behind.Session), true)
			h.Expect(behind.Exec("BEGIN"), 0.0, "SELECT slot_acquire()")

			// One that comes back still has its place.
			later := db.Wait(role)
			db.AwaitSeated(later.PID)
			db.StaysAtHead(later, 0)
			back := db.WaitInSlices(absent[1], "BEGIN; ", h.NextSlice, "slot_wait()")
			h.AwaitValue(db.Admin, true, "SELECT $1 = ANY (pg_blocking_pids($2))", back.PID, later.PID)
			behind.Exec("COMMIT")
			back.Admitted().Exec("COMMIT")
			later.Admitted()
		})
	}
}

func TestAWaiterThatIsAwayForAMomentKeepsItsTurn(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	// However slow the machine, this one has only just left.
	db.Admin.Exec("CREATE OR REPLACE FUNCTION pgslots._lease(place bigint, seconds_ago integer) RETURNS bigint RETURN pgslots._signal(place, 1)")
	away := db.Connect(role).Exec(silences[1])
	behind := db.Wait(role)
	db.SetLimit(role, 1)
	h.Equal(t, "a try", tries(db.Connect(role)), false)
	db.StaysAtHead(behind, 0)
	h.Expect(away.Exec("BEGIN"), "admitted", "SELECT pgslots.slot_wait()")

	// Nor does it stand in the way of the off switch.
	db.Connect(role).Exec(silences[1])
	last := db.Wait(role)
	db.Admin.Exec("SELECT pgslots.set_enabled(false)")
	behind.Admitted()
	last.Admitted()
}

func TestASessionThatHoldsASlotIsEndedWhenItIsIdle(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Connect(role).Exec("SET LOCAL pgslots.hold_timeout = '50 ms'; SELECT pgslots.slot_hold()")
	db.Hold(role).Exec("COMMIT")
	db.Admin.Exec("SELECT pgslots.alter_queue($1, idle_timeout => '50 ms')", role.Name)
	db.Connect(role).Exec("SELECT pgslots.slot_hold()")
	db.AwaitNoLocks()

	db.Admin.Exec("SELECT pgslots.alter_queue($1, idle_timeout => '1 h')", role.Name)
	s := db.Connect(role).Exec("SET idle_session_timeout = '2h'").Exec("SET LOCAL pgslots.hold_timeout = '3h'; SELECT pgslots.slot_hold()")
	const timeouts = "SELECT concat_ws(' ', current_setting('idle_in_transaction_session_timeout'), current_setting('idle_session_timeout'))"
	h.Expect(s, "1h 3h", timeouts)
	h.Expect(s.Exec("SELECT pgslots.slot_release()"), "0 2h", timeouts)
}

// An alarm that nobody answers would keep the first of every line from its slot, again and again.
func TestAnAbsentWaiterRaisesNoAlarmUntilItComesBack(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	away := db.Connect(role).Exec("SELECT pg_advisory_lock(1)").Exec(silences[1])
	block(db, holder, "SELECT pg_advisory_xact_lock(1)")
	h.AwaitValue(db.Admin, 0, "SELECT count(*) FROM pgslots._blocking_waiters()")
	away.Exec("BEGIN").Fails("25Q01", "SELECT slot_acquire()")
}
