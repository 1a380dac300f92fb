package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAnObservedQueueHoldsNobodyUpAndCountsWhoWouldWait(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	first := db.Hold(role)
	waiter := db.Wait(role)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, 2, observe => true)", role.Name)
	second := waiter.Admitted()
	heavy := db.Connect(role).Exec("BEGIN; SELECT slot_acquire(weight => 3); SELECT slot_acquire()")

	db.AwaitCounts(5, 0)
	h.Expect(db.Admin, heavy.PID, "SELECT pid FROM pgslots.tickets WHERE would_wait")
	h.Expect(db.Admin, 1, "SELECT would_wait FROM pgslots.queues WHERE observe")
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.bypassers")
	heavy.Exec("COMMIT")
	h.Expect(db.Admin, 0, "SELECT would_wait FROM pgslots.queues")

	db.Admin.Exec("SELECT pgslots.alter_queue($1, 1, observe => false)", role.Name)
	next := db.Wait(role)
	first.Exec("COMMIT")
	next.Admitted().Exec("COMMIT")
	second.Exec("COMMIT")
	db.AwaitNoLocks()
}

func TestAPauseAdmitsNobodyAndKeepsTheLimit(t *testing.T) {
	t.Parallel()
	for _, limit := range []int{2, -1} {
		db := h.NewDB(t)
		role := db.LimitedRole(limit)
		holder := db.Hold(role)
		db.Admin.Exec("SELECT pgslots.pause_queue($1)", role.Name)
		waiter := db.Wait(role)
		holder.Exec("COMMIT")
		db.StaysAtHead(waiter, 0)

		db.Admin.Exec("SELECT pgslots.pause_queue($1, reject => true)", role.Name)
		h.Contains(t, db.Connect(role).Fails("55Q02", h.Acquire).Message, "paused")
		db.StaysAtHead(waiter, 0)
		h.Expect(db.Admin, limit, "SELECT active_limit FROM pgslots.queues WHERE paused AND rejecting")

		db.Admin.Exec("SELECT pgslots.resume_queue($1)", role.Name)
		waiter.Admitted()
		h.Expect(db.Admin, limit, "SELECT active_limit FROM pgslots.queues WHERE NOT paused AND NOT rejecting")
	}
}

func TestBypassersAreTransactionsOfLimitedRolesWithNoSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, member, free := db.LimitedRole(1), db.Role("member"), db.Role("free")
	db.Admin.Exec("GRANT " + h.Ident(role.Name) + " TO " + h.Ident(member.Name))
	autocommit := db.Connect(role).Exec("SELECT slot_acquire()")
	db.Hold(role).Exec("SELECT 1")
	db.Wait(role)
	db.Connect(role).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL work_mem = '8MB'")
	db.Connect(free).Exec("BEGIN; SELECT 1")
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.bypassers")

	forgetful := db.Connect(member).Exec("BEGIN; SELECT 1")
	autocommit.Start("SELECT pg_sleep(60)")
	h.AwaitValue(db.Admin, 2, "SELECT count(*) FROM pgslots.bypassers WHERE queue = $1", role.Name)
	h.Expect(db.Admin, forgetful.PID, "SELECT pid FROM pgslots.bypassers WHERE idle")
	h.Expect(db.Admin, "SELECT pg_sleep(60)", "SELECT query FROM pgslots.bypassers WHERE pid = $1", autocommit.PID)
	h.Expect(db.Connect(free), 0, "SELECT count(*) FROM pgslots.bypassers")

	db.SetLimit(role, -1)
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.bypassers")
}

func TestASessionHoldsItsSlotAcrossTransactionsUntilReleased(t *testing.T) {
	t.Parallel()
	for _, meanwhile := range []string{
		"BEGIN; SELECT slot_acquire(); SELECT pgslots.slot_hold(); ROLLBACK",
		"BEGIN; SELECT pgslots.slot_reserve(); COMMIT AND CHAIN; SELECT pgslots.slot_adopt(); COMMIT",
		"SELECT pgslots.slot_unreserve()",
		"RESET ALL",
	} {
		db := h.NewDB(t)
		role := db.LimitedRole(1)
		db.Admin.Exec("SELECT pgslots.alter_queue($1, idle_timeout => '1h')", role.Name)
		holder := db.Connect(role).Exec("SELECT pgslots.slot_hold()")
		h.Expect(holder, "1h", "SHOW idle_in_transaction_session_timeout")
		waiter := db.Wait(role)
		holder.Exec(meanwhile)
		db.StaysAtHead(waiter, 0)
		h.Expect(db.Admin, true, "SELECT backend_xmin IS NULL AND NOT idle FROM pgslots.tickets JOIN pg_stat_activity USING (pid) WHERE pid = $1", holder.PID)

		h.Expect(holder, true, "SELECT pgslots.slot_release()")
		h.Expect(holder, false, "SELECT pgslots.slot_release()")
		h.Expect(holder, "0", "SHOW idle_in_transaction_session_timeout")
		waiter.Admitted().Exec("COMMIT")
		db.AwaitNoLocks()
		h.Equal(t, "notices after "+meanwhile, len(holder.Notices), 0)
	}
}

func TestAWaiterCanAskToBeToldItsPosition(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	db.Wait(role)
	waiter := db.WaitIn(db.Connect(role), "SET pgslots.notify_position = on; "+h.Acquire)
	db.SetLimit(role, 2)
	h.Contains(t, waiter.Admitted().Notices[0].Message, role.Name, "position 2")
}
