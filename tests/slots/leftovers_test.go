package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestHoldingAgainAfterAResetLeavesNoSlotBehind(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	for _, forget := range []string{
		"SELECT pgslots.slot_hold(); COMMIT; RESET ALL", "BEGIN; SELECT pgslots.slot_hold(); ROLLBACK",
		"SELECT pgslots.slot_hold(); COMMIT; RESET ALL; SELECT pgslots.slot_hold(); COMMIT; RESET ALL",
	} {
		s := db.Connect(role).Exec(forget).Exec("SELECT pgslots.slot_hold()")
		db.AwaitCounts(1, 0)
		h.Expect(s, true, "SELECT pgslots.slot_release()")
		db.AwaitNoLocks()
	}
}

func TestASessionNeverWaitsForItsOwnForgottenSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	s := db.Connect(role).Exec("SELECT pgslots.slot_hold(), pgslots.slot_release()").Exec("BEGIN; SELECT pgslots.slot_hold(); ROLLBACK")
	waiter := db.Wait(role)
	h.Contains(t, s.Fails("25Q01", "SELECT pgslots.slot_hold()").Hint, "slot_release")
	s.Exec("SELECT pgslots.slot_release()")
	waiter.Admitted()
}

func TestAStrangerCannotMakeAHolderLookBusy(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	holder, stranger := db.Hold(db.LimitedRole(1)), db.Connect(db.Role("stranger"))
	stranger.Fails("42501", "SELECT pgslots.slot_share($1)", holder.PID)
	stranger.Exec("SELECT pg_advisory_lock_shared(pgslots._key('lane', 0, $1))", holder.PID).Start("SELECT pg_sleep(60)")
	h.AwaitValue(db.Admin, "active", "SELECT state FROM pg_stat_activity WHERE pid = $1", stranger.PID)
	h.Expect(db.Admin, true, "SELECT idle AND lanes = '{}' FROM pgslots.tickets")
}

func TestNoSettingOfTheCallersMisreadsOurNotes(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, idle_timeout => '1 h')", role.Name)
	s := db.Connect(role).Exec(`SET array_nulls = off; SET IntervalStyle = sql_standard; SET DateStyle = German; SET extra_float_digits = -15;
		SET bytea_output = escape; SET standard_conforming_strings = off; SET quote_all_identifiers = on; SET statement_timeout = '1min'`)
	for _, settings := range []string{"{}", `{"key_limit": 1}`} {
		configure(db, role.Name, settings)
		for _, f := range forms {
			holder := db.Hold(role)
			s.Fails("55Q01", "SELECT pgslots.prepare_wait(); SELECT slot_acquire(timeout => '1 ms')")
			waiter := f.wait(db, s, 1)
			db.AwaitSeated(s.PID)
			holder.Exec("COMMIT")
			h.Expect(waiter.Admitted(), "0 1", "SELECT concat_ws(' ', slot_acquire(), pgslots.slot_widen(2))")
			leave(s)
			db.AwaitNoLocks()
		}
	}
}

func TestAHoldThatARollbackRecallsAdmitsNobody(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	s := db.Connect(role).Exec("SELECT pgslots.slot_hold()").Exec("BEGIN; SELECT pgslots.slot_release(); ROLLBACK")
	db.Hold(role)
	h.Equal(t, "a try", tries(s), false)
}

func TestAReservationThatARollbackRecallsIsNotTakenForTheNext(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	// Both admissions fall in one millisecond, and so have the same keys.
	db.Admin.Exec("CREATE OR REPLACE FUNCTION pgslots._now() RETURNS bigint RETURN 1800000000000")
	s := db.Connect(db.LimitedRole(1))
	for range 2 {
		s.Exec("BEGIN; SELECT pgslots.slot_reserve(); SELECT pgslots.slot_reserve(); COMMIT AND CHAIN; SELECT pgslots.slot_adopt(); ROLLBACK")
		db.AwaitNoLocks()
	}
}

func TestGivingUpAPlaceThatARollbackRecallsLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	s := db.Connect(db.LimitedRole(0)).Exec("SELECT pgslots.slot_wait(hold => true)")
	// A second later, the next call takes another lease than the note says.
	s.Exec("BEGIN; SELECT pg_sleep(1); SELECT pgslots.slot_wait(hold => true); ROLLBACK")
	h.Expect(s, true, "SELECT pgslots.slot_release()")
	db.AwaitNoLocks()
}
