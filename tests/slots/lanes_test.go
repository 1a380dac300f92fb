package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestWideningTakesWhatIsFreeAndPassesNobody(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(5)
	db.Connect(role).Fails("55000", "SELECT pgslots.slot_widen(2)")
	leader, other := db.Hold(role), db.Hold(role)
	h.Expect(leader, 2, "SELECT pgslots.slot_widen(2)")
	heavy := db.WaitIn(db.Connect(role), weighing(3))
	h.Expect(leader, 2, "SELECT pgslots.slot_widen(9)")
	db.Admin.Exec("SELECT pg_cancel_backend($1)", heavy.PID)
	heavy.Refused("57014")
	h.Expect(leader, 4, "SELECT pgslots.slot_widen(9)")
	h.Expect(leader, 0.0, "SELECT slot_acquire(weight => 4)")
	db.AwaitCounts(5, 0)

	lane := db.Connect(role).Exec("BEGIN").Exec("SELECT pgslots.slot_share($1)", leader.PID)
	h.Expect(lane, 0.0, "SELECT slot_acquire()")
	h.Expect(db.Admin, [1]int{lane.PID}, "SELECT lanes FROM pgslots.tickets WHERE pid = $1", leader.PID)
	leader.Exec("COMMIT")
	db.SetLimit(role, 1)
	h.Expect(other, 1, "SELECT pgslots.slot_widen(2)")
	db.SetLimit(role, -1)
	h.Expect(db.Hold(role), true, "SELECT pgslots.slot_widen(2) IS NULL")
}

func TestAHolderIsNotIdleWhileALaneWorks(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	leader := db.Hold(role)
	lane := db.Connect(role).Exec("BEGIN").Exec("SELECT pgslots.slot_share($1)", leader.PID)
	const idle = "SELECT ARRAY[idle, idle_since IS NOT NULL] FROM pgslots.tickets"
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	working := lane.Start("SELECT pg_advisory_lock(1)")
	h.AwaitValue(db.Admin, [2]bool{}, idle)
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	h.Check(t, h.Receive(t, "the lane's query", working))
	h.AwaitValue(db.Admin, [2]bool{true, true}, idle)
	h.Expect(db.Admin, true, "SELECT idle_since = state_change FROM pgslots.tickets, pg_stat_activity a WHERE a.pid = $1", lane.PID)
}
