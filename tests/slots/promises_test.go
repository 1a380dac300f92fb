package slots_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func weighing(weight int) string {
	return fmt.Sprintf("BEGIN; SELECT slot_acquire(weight => %d)", weight)
}

// tries reports whether a slot is to be had just now, and gives it back.
func tries(s *h.Session) bool { return h.Value[bool](s, "SELECT slot_try_acquire()") }

func TestNobodyIsAdmittedAboveTheLimit(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	heavy := db.Connect(role).Exec(weighing(2))
	db.Hold(role)
	h.Equal(t, "try on a full queue", tries(db.Connect(role)), false)
	third := db.Wait(role)
	db.StaysAtHead(third, 0)
	db.AwaitCounts(3, 1)

	heavy.Exec("COMMIT")
	third.Admitted()
	db.AwaitCounts(2, 0)
	h.Expect(db.Connect(role), false, "SELECT slot_try_acquire(weight => 2)")
	h.Equal(t, "try for the last slot", tries(db.Connect(role)), true)
}

func TestWaitersAreAdmittedInArrivalOrder(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	var line []h.Waiter
	for range 8 {
		line = append(line, db.Wait(role))
	}
	for i, next := range line {
		h.Expect(db.Admin, next.PID, "SELECT pid FROM pgslots.tickets WHERE position = 1")
		holder.Exec("COMMIT")
		holder = next.Admitted()
		db.AwaitCounts(1, len(line)-i-1)
	}
}

func TestALightCallerNeverPassesAHeavyWaiter(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	holder := db.Hold(role)
	heavy := db.WaitIn(db.Connect(role), weighing(3))
	h.Equal(t, "try past a waiter, with two slots free", tries(db.Connect(role)), false)
	light := db.Wait(role)
	db.StaysAtHead(heavy, 0)
	db.AwaitCounts(1, 2)

	holder.Exec("COMMIT")
	heavy.Admitted()
	db.StaysAtHead(light, 0)
	heavy.Exec("COMMIT")
	light.Admitted()
}

func TestASlotIsFreedHoweverItsTransactionEnds(t *testing.T) {
	t.Parallel()
	endings := map[string]func(*h.DB, *h.Session){
		"commit":    func(_ *h.DB, s *h.Session) { s.Exec("COMMIT") },
		"rollback":  func(_ *h.DB, s *h.Session) { s.Exec("ROLLBACK") },
		"chain":     func(_ *h.DB, s *h.Session) { s.Exec("COMMIT AND CHAIN") },
		"savepoint": func(_ *h.DB, s *h.Session) { s.Exec("ROLLBACK TO before") },
		"error":     func(_ *h.DB, s *h.Session) { s.Exec("RELEASE before").Fails("22012", "SELECT 1 / 0") },
		"hang-up":   func(db *h.DB, s *h.Session) { h.Check(db.T, s.Conn.PgConn().Conn().Close()) },
		"terminate": func(db *h.DB, s *h.Session) { db.Admin.Exec("SELECT pg_terminate_backend($1)", s.PID) },
	}
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	const acquire = "BEGIN; SAVEPOINT before; SELECT slot_acquire()"
	for name, end := range endings {
		t.Log(name)
		// A slot taken at once and a slot taken from the line are held in different ways.
		direct := db.Connect(role).Exec(acquire)
		queued := db.WaitIn(db.Connect(role), acquire)
		end(db, direct)
		queued.Admitted()
		db.AwaitCounts(1, 0)
		end(db, queued.Session)
		db.AwaitNoLocks()
	}
}

func TestAPreparedTransactionKeepsItsSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	first := db.Hold(role)
	second := db.Wait(role)
	first.Exec("COMMIT")
	second.Admitted().Exec("PREPARE TRANSACTION '" + db.Name + "'")
	h.Expect(db.Admin, role.Name, "SELECT role FROM pgslots.tickets WHERE pid IS NULL AND state = 'active' AND weight = 1")
	third := db.Wait(role)
	db.StaysAtHead(third, 0)
	second.Exec("COMMIT PREPARED '" + db.Name + "'")
	third.Admitted()
}

func TestAWaiterThatLeavesLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 1, max_waiting => 5)", role.Name)
	holder := db.Hold(role)
	head, middle, killed, last := db.Wait(role), db.Wait(role), db.Wait(role), db.Wait(role)

	for _, leaver := range []h.Waiter{middle, head} {
		db.Admin.Exec("SELECT pg_cancel_backend($1)", leaver.PID)
		leaver.Refused("57014")
		h.Expect(db.Admin, 0, "SELECT count(*) FROM pg_locks WHERE pid = $1 AND locktype = 'advisory'", leaver.PID)
	}
	db.Admin.Exec("SELECT pg_terminate_backend($1)", killed.PID)
	killed.Refused("57P01")
	holder.Exec("COMMIT")
	last.Admitted().Exec("COMMIT")
	db.AwaitNoLocks()
}

func TestAcquiringWritesNothing(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	group, member := db.LimitedRole(1), db.Role("member")
	db.Admin.Exec("GRANT " + group.Name + " TO " + member.Name)
	const acquire = "BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY; SELECT slot_acquire()"
	direct := db.Connect(member).Exec(acquire)
	queued := db.WaitIn(db.Connect(member), acquire)
	const otherLocks = "SELECT count(*) FROM pg_locks WHERE pid = $1 AND locktype NOT IN ('advisory', 'virtualxid')"
	h.Expect(db.Admin, 0, otherLocks, direct.PID)
	h.Expect(direct, true, "SELECT pg_current_xact_id_if_assigned() IS NULL")
	direct.Exec("COMMIT")
	queued.Admitted()
	h.Expect(db.Admin, 0, otherLocks, queued.PID)
	h.Expect(queued.Session, true, "SELECT pg_current_xact_id_if_assigned() IS NULL")
}

func TestACommittedLimitReachesThoseWaiting(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	var line []h.Waiter
	for _, level := range []string{"REPEATABLE READ", "SERIALIZABLE", "READ COMMITTED"} {
		line = append(line, db.WaitIn(db.Connect(role), "BEGIN ISOLATION LEVEL "+level+"; SELECT slot_acquire()"))
	}
	changer := h.Connect(t, db.DSN).Exec("BEGIN").Exec("SELECT pgslots.set_role_limit($1, 9)", role.Name)
	db.StaysAtHead(line[0], 0)
	changer.Exec("ROLLBACK")
	db.StaysAtHead(line[0], 0)

	db.SetLimit(role, 2)
	line[0].Admitted()
	line[1].Admitted()
	db.StaysAtHead(line[2], 0)
	db.SetLimit(role, -1)
	line[2].Admitted()
	db.AwaitCounts(2, 0)
}

func TestALimitSetAfterBeginApplies(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	s := db.Connect(role)
	h.Equal(t, "try with no queue", tries(s), true)
	s.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	db.SetLimit(role, 0)
	h.Equal(t, "try under the new limit", tries(s), false)
}

func TestLoweringTheLimitDrainsFirst(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(6)
	var holders []*h.Session
	for range 6 {
		holders = append(holders, db.Hold(role))
	}
	db.SetLimit(role, -1)
	db.SetLimit(role, 4)
	db.SetLimit(role, 2)
	newcomer := db.Connect(role)
	// Slots are taken in no fixed order, so end the holders of the low ones first: those are the slots a newcomer tries.
	bySlot := func() *h.Session {
		pid := h.Value[int](db.Admin, `SELECT pid FROM pg_locks JOIN pgslots.tickets USING (pid)
			WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND state = 'active' ORDER BY objid LIMIT 1`)
		for _, s := range holders {
			if s.PID == pid {
				return s
			}
		}
		t.Fatalf("pid %d is no holder", pid)
		return nil
	}
	for range 4 {
		bySlot().Exec("SELECT 1; COMMIT")
		h.Equal(t, "try while the earlier holders fill the limit", tries(newcomer), false)
	}
	waiter := db.Wait(role)
	db.StaysAtHead(waiter, 0)
	bySlot().Exec("COMMIT")
	waiter.Admitted()
	h.Equal(t, "try beside one earlier holder and one new", tries(newcomer), false)
	for _, s := range holders {
		s.Exec("COMMIT")
	}
	h.Expect(newcomer, 0.0, "SELECT slot_acquire()")
}

func TestASecondCallReturnsAtOnce(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	db.Admin.Exec("SELECT pgslots.create_queue('other', 5), pgslots.grant_queue('other', 'public')")
	holder := db.Connect(role).Exec(weighing(2))
	db.Wait(role)
	h.Expect(holder, 0.0, "SELECT slot_acquire()")
	h.Expect(holder, 0.0, "SELECT slot_acquire($1, weight => 2)", role.Name)
	h.Equal(t, "second try", tries(holder), true)
	db.AwaitCounts(2, 1)

	for _, call := range []string{"slot_acquire(weight => 3)", "slot_acquire('other')", "slot_try_acquire('other')"} {
		refusal := holder.Exec("SAVEPOINT s").Fails("25Q02", "SELECT "+call)
		h.Contains(t, refusal.Message, role.Name, "weight 2")
		holder.Exec("ROLLBACK TO s")
	}
	db.AwaitCounts(2, 1)
}

func TestATransactionAdmittedWithNoLimitStaysAdmitted(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	early := db.Hold(role)
	db.SetLimit(role, 0)
	h.Expect(early, 0.0, "SELECT slot_acquire()")
	db.AwaitNoLocks()
	h.Equal(t, "try in the next transaction", tries(early.Exec("COMMIT")), false)
}

func TestTheCallersSettingsAreKept(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	const settings = "SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings"
	for _, call := range []string{"SELECT slot_acquire(timeout => '1 h')", "SELECT pgslots.prepare_wait(); SELECT slot_acquire()"} {
		for _, contended := range []bool{false, true} {
			s := db.Connect(role).Exec("SELECT slot_acquire()")
			s.Exec("SET statement_timeout = '1min'; SET lock_timeout = '7s'; SET search_path = public, pg_temp")
			if db.ServerVersion() >= 17 {
				s.Exec("SET transaction_timeout = '2min'")
			}
			outside := h.Value[string](s, settings)
			inside := h.Value[string](s.Exec("BEGIN; SET LOCAL statement_timeout = '50s'"), settings)
			if contended {
				holder := db.Hold(role)
				waiter := db.WaitIn(s, call)
				holder.Exec("COMMIT")
				waiter.Admitted()
			} else {
				s.Exec(call)
			}
			h.Expect(s, inside, settings)
			h.Expect(s.Exec("COMMIT"), outside, settings)
		}
	}
}
