package slots_test

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestTicketsShowWhoHoldsAndWhoWaits(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	now := func() time.Time { return h.Value[time.Time](db.Admin, "SELECT clock_timestamp()") }
	idler := db.Connect(role).Exec("BEGIN; SELECT pg_sleep(0.02)")
	beforeAdmission := now()
	idler.Exec("SELECT slot_acquire(weight => 2)")
	worker := db.Hold(role)
	worker.Start("SELECT pg_sleep(60)")
	beforeArrival := now()
	first, second := db.WaitIn(db.Connect(role), weighing(3)), db.Wait(role)

	const ticket = "SELECT concat_ws(' ', queue, role, state, position, weight, idle, idle_since IS NOT NULL) FROM pgslots.tickets WHERE pid = $1"
	prefix := role.Name + " " + role.Name
	h.AwaitValue(db.Admin, prefix+" active 1 f f", ticket, worker.PID)
	h.Expect(db.Admin, prefix+" active 2 t t", ticket, idler.PID)
	h.Expect(db.Admin, prefix+" waiting 1 3 f f", ticket, first.PID)
	h.Expect(db.Admin, prefix+" waiting 2 1 f f", ticket, second.PID)
	const between = "SELECT since BETWEEN $2::timestamptz - interval '1 ms' AND $3::timestamptz + interval '1 ms' FROM pgslots.tickets WHERE pid = $1"
	h.Expect(db.Admin, true, between, idler.PID, beforeAdmission, beforeArrival)
	h.Expect(db.Admin, true, between, first.PID, beforeArrival, now())
	h.Expect(db.Admin, "3 3 2 1 t", `SELECT concat_ws(' ', active_limit, active, waiting, idle_holders,
		waiting_since = (SELECT since FROM pgslots.tickets WHERE position = 1)) FROM pgslots.queues`)
}

func TestViewsHideWhatPgStatActivityHides(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, stranger := db.LimitedRole(1), db.Role("stranger")
	db.Hold(role)
	db.Wait(role)
	const details = "SELECT ARRAY[count(*), count(since) + count(idle) + count(idle_since) + count(query)] FROM pgslots.tickets WHERE role = $1"
	const summary = "SELECT concat_ws(' ', active, waiting, idle_holders, waiting_since IS NOT NULL) FROM pgslots.queues"
	reader := db.Connect(stranger)
	h.Expect(reader, [2]int{2, 0}, details, role.Name)
	h.Expect(reader, "1 1 f", summary)
	h.Expect(db.Connect(role), [2]int{2, 7}, details, role.Name)
	db.Admin.Exec("GRANT pg_read_all_stats TO " + stranger.Name)
	h.Expect(reader, [2]int{2, 7}, details, role.Name)
	h.Expect(reader, "1 1 1 t", summary)
}

func TestViewsIgnoreOtherDatabasesAndOtherLocks(t *testing.T) {
	t.Parallel()
	db, other := h.NewDB(t), h.NewDB(t)
	role := db.LimitedRole(1)
	other.Hold(other.LimitedRole(1))
	db.Admin.Exec("SELECT pg_advisory_lock(1), pg_advisory_lock(-1), pg_advisory_lock(x'70731000'::integer, 65537)")
	reader := h.Connect(t, db.DSN).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ")
	h.Expect(reader, 0, "SELECT count(*) FROM pgslots.tickets")
	db.Hold(role)
	h.Expect(reader, role.Name, "SELECT string_agg(role, ' ') FROM pgslots.tickets")
}

// The server reads a session's virtual transaction id anew for each of its locks.
func TestAHolderThatRunsManyTransactionsHasOneTicket(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	holder := db.Connect(db.LimitedRole(50)).Exec("SELECT pgslots.slot_hold(weight => 50)")
	db.Admin.Exec("SELECT pg_advisory_lock(n) FROM generate_series(1, 500) n")
	holder.Start("DO $$ BEGIN WHILE NOT pg_try_advisory_xact_lock(1) LOOP COMMIT; END LOOP; END $$")
	for range 100 {
		h.Expect(db.Admin, "50 0", "SELECT string_agg(weight::text, ',') || ' ' || (SELECT count(*) FROM pgslots._stray_locks()) FROM pgslots.tickets")
	}
	db.Admin.Exec("SELECT pg_advisory_unlock_all()")
}
