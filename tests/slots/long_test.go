package slots_test

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

const begin = "BEGIN; SELECT pgslots.prepare_wait(); "

func TestALongWaitKeepsItsPlaceAmongAllCallers(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	var line []h.Waiter
	for _, f := range append(forms, forms...) {
		line = append(line, f.wait(db, db.Connect(role), 1))
		db.AwaitSeated(line[len(line)-1].PID)
	}
	line = append(line, db.WaitIn(db.Connect(role).Exec("SET pgslots._patience = 100000"), h.Acquire))
	for i, next := range line {
		h.Equal(t, "a newcomer's try", tries(db.Connect(role)), false)
		h.Expect(db.Admin, next.PID, "SELECT pid FROM pgslots.tickets WHERE position = 1")
		leave(holder)
		holder = next.Admitted()
		db.AwaitCounts(1, len(line)-i-1)
	}
	leave(holder)
	db.AwaitNoLocks()
}

// A slow machine only makes the looks fewer. At one every 10 ms there would be 400.
func TestTheHeadLooksLessOftenTheLongerItWaits(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("ALTER ROLE " + role.Name + " SET track_functions = pl")
	db.Hold(role)
	s := db.Connect(role).Exec(`BEGIN; DO $$ BEGIN PERFORM slot_acquire(timeout => '4s'); EXCEPTION WHEN SQLSTATE '55Q01' THEN END $$`)
	if looks := h.Value[int](s, "SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = '_gather'"); looks < 2 || looks > 250 {
		t.Errorf("it looked for a slot %d times in 4 seconds", looks)
	}
}

func TestAWaitInSlicesHoldsBackNeitherVacuumNorAnIndexBuild(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("CREATE TABLE hot (n integer); INSERT INTO hot VALUES (1)")
	const youngerThan = "SELECT age(backend_xmin) < age($2::text::xid8::xid) IS TRUE FROM pg_stat_activity WHERE pid = $1"
	awaitYoungSnapshot := func(w h.Waiter) {
		h.AwaitValue(db.Admin, true, youngerThan, w.PID, h.Value[string](db.Admin, "UPDATE hot SET n = n + 1 RETURNING pg_current_xact_id()::text"))
	}
	line := []h.Waiter{
		db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()"),
		db.WaitInSlices(db.Connect(role), "", "", "slot_wait(hold => true)"),
		db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()"),
	}
	db.Admin.Exec("CREATE INDEX CONCURRENTLY ON hot (n)")
	line = append(line, db.WaitInSlices(db.Connect(role), begin, "", "slot_wait()"))
	for _, w := range line {
		awaitYoungSnapshot(w)
	}
	db.SetLimit(role, 4)
	for _, w := range line {
		h.Expect(w.Admitted(), "0 0 0", `SELECT concat_ws(' ', current_setting('idle_in_transaction_session_timeout'),
			current_setting('idle_session_timeout'), (SELECT count(*) FROM pg_cursors WHERE name <> ''))`)
	}
}

func TestAWaiterBetweenSlicesCanGiveUpInAnyWay(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	for _, giveUp := range []string{
		"ROLLBACK", "COMMIT", "SELECT pgslots.slot_unreserve()", "ROLLBACK TO before",
		h.NextSlice + "ROLLBACK; SELECT pgslots.slot_unreserve()",
		h.NextSlice + "SELECT pgslots.slot_wait(); ROLLBACK",
		h.NextSlice + "RESET ALL; SELECT pgslots.slot_release()",
	} {
		holder, quitter := db.Hold(role), db.Connect(role).Exec("BEGIN; SAVEPOINT before")
		h.Expect(quitter, "waiting", "SELECT pgslots.slot_wait()")
		h.Expect(quitter, "15s", "SHOW idle_in_transaction_session_timeout")
		h.Equal(t, "its own try", tries(quitter), false)
		behind := db.Wait(role)
		quitter.Exec(giveUp)
		holder.Exec("COMMIT")
		behind.Admitted()
		h.Expect(quitter, "0", "SHOW idle_in_transaction_session_timeout")

		// A note of the old place that a rollback has brought back is worth nothing.
		first := db.Wait(role)
		again := db.WaitIn(quitter.Exec("ROLLBACK"), h.Acquire)
		behind.Exec("COMMIT")
		first.Admitted().Exec("COMMIT")
		again.Admitted().Exec("COMMIT")
		db.AwaitNoLocks()
	}
}

func TestAPlaceThatARollbackRecallsNeverWaitsForItsOldSeat(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 1)", role.Name)
	s := db.Connect(role).Exec("SET lock_timeout = 50; BEGIN")
	h.Expect(s, "waiting", "SELECT pgslots.slot_wait()")
	s.Exec(h.NextSlice + "SELECT pgslots.slot_wait(); ROLLBACK")
	db.WaitIn(db.Connect(role).Exec("SET pgslots._patience = 100000"), h.Acquire)
	h.Equal(t, "a try", tries(s), false)
}

func TestGivingUpAPlaceRestoresTheStatementTimeout(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	s := db.Connect(db.LimitedRole(0)).Exec("SET statement_timeout = '1min'; BEGIN; SELECT pgslots.prepare_wait()")
	h.Expect(s, "waiting", "SELECT pgslots.slot_wait()")
	h.Expect(s.Exec("SELECT pgslots.slot_unreserve()"), "1min", "SHOW statement_timeout")
}

func TestAClientThatStaysAwayLosesItsSessionAndNotTheLine(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("CREATE OR REPLACE FUNCTION pgslots._longest_absence() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 300")
	h.Expect(db.Connect(role).Exec("BEGIN"), "waiting", "SELECT pgslots.slot_wait()")
	h.Expect(db.Connect(role), "waiting", "SELECT pgslots.slot_wait(hold => true)")
	behind := db.Wait(role)
	db.SetLimit(role, 1)
	behind.Admitted()
}

func TestTimeoutsAndChangesReachTheBench(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	line := []h.Waiter{db.Wait(role), db.Wait(role), db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()")}
	db.AwaitSeated(line[2].PID)
	h.Contains(t, db.Connect(role).Fails("55Q01", "SELECT slot_acquire(timeout => '150 ms')").Detail, `"cause":"timeout"`, `"ahead":3`)
	db.Connect(role).Exec("SET statement_timeout = 150").Fails("57014", "SELECT slot_acquire()")

	// Long after the change, only the bench shows that some came before it.
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 3)", role.Name).Exec("UPDATE pgslots._queue SET bounded_at = 1")
	db.Connect(role).Fails("55Q02", h.Acquire)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '100 ms')", role.Name)
	for _, w := range line {
		w.Refused("55Q01")
	}
	db.AwaitNoLocks()
}

func TestOnlyAFirstOrALongWaitLooksAtTheLockTable(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
	s, holder := db.Connect(role).Exec("SET pgslots._patience = 100000"), db.Hold(role)
	const readFirst = "BEGIN; SELECT FROM ledger; SELECT slot_acquire()"
	s.Fails("25Q01", readFirst)
	s.Exec("ROLLBACK").Fails("55Q01", "SELECT slot_acquire(timeout => '1 ms')")
	short := db.WaitIn(s, readFirst)
	holder.Exec("COMMIT")
	short.Admitted().Exec("ROLLBACK; SET pgslots._patience = 20")

	holder.Exec(h.Acquire)
	h.Contains(t, s.Fails("25Q01", readFirst).Message, "lock on", "ledger")
	s.Exec("ROLLBACK; SET pgslots._patience = 100000").Fails("25Q01", "BEGIN; INSERT INTO ledger VALUES (1); SELECT slot_acquire()")
}

func TestAWaiterThatADeferrableHolderWaitsForIsRefused(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(2)
	reader, other := db.Connect(role).Exec("SELECT pgslots.slot_hold()"), db.Hold(role)
	head := db.Wait(role)
	writer := db.WaitIn(db.Connect(role), "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT slot_acquire()")
	read := reader.Start("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE; SELECT 1")
	h.AwaitValue(db.Admin, true, "SELECT $2 = ANY (pg_safe_snapshot_blocking_pids($1))", reader.PID, writer.PID)

	// While another holder can end, it is only a delay.
	db.StaysAtHead(head, 200*time.Millisecond)
	db.AwaitCounts(2, 2)
	db.SetLimit(role, 1)
	other.Exec("COMMIT")
	h.Contains(t, writer.Refused("40P01").Hint, "slot_reserve")
	h.Check(t, h.Receive(t, "the safe snapshot", read))
}

func TestAWaiterDozesOnlyWhileNothingCanConcernIt(t *testing.T) {
	t.Parallel()
	const carry = "SELECT pgslots.keep_place(); COMMIT AND CHAIN"
	for name, wake := range map[string]func(db *h.DB, ahead *h.Session){
		"the rules change":   func(db *h.DB, _ *h.Session) { db.Admin.Exec("SELECT pgslots.create_queue('other', 1)") },
		"queuing is off":     func(db *h.DB, _ *h.Session) { db.Admin.Exec("SELECT pgslots.set_enabled(false)") },
		"the one ahead goes": func(_ *h.DB, ahead *h.Session) { ahead.Exec("ROLLBACK") },
		"its time is up":     nil,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t).Impatient().Crowded()
			role, timeout := db.LimitedRole(0), "1h"
			if wake == nil {
				timeout = "3s"
			}
			ahead, behind := db.Connect(role).Exec("BEGIN"), db.Connect(role).Exec("BEGIN")
			h.Expect(ahead, "waiting", "SELECT pgslots.slot_wait()")
			h.Expect(behind, "waiting", "SELECT pgslots.slot_wait(timeout => '"+timeout+"')")
			h.Expect(behind, "waiting", "SELECT pgslots.slot_wait()") // The first slice only seats it.
			h.Expect(behind.Exec(carry), true, "SELECT pgslots._doze()")
			h.Expect(db.Admin, 2, "SELECT position FROM pgslots.tickets WHERE pid = $1", behind.PID)
			if wake == nil {
				h.Await(t, "dozing", false, func() bool { return h.Value[bool](behind.Exec(carry), "SELECT pgslots._doze()") })
				return
			}
			wake(db, ahead)
			h.Expect(behind.Exec(carry), false, "SELECT pgslots._doze()")
		})
	}
}

func TestACancelledDozeGivesUpThePlace(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient().Crowded()
	role := db.LimitedRole(0)
	db.Connect(role).Exec("BEGIN; SELECT pgslots.slot_wait()")
	behind := db.Connect(role).Exec("BEGIN; SELECT pgslots.slot_wait(); SELECT pgslots.slot_wait(); SELECT pgslots.keep_place(); COMMIT AND CHAIN")
	dozing := behind.Exec("SET LOCAL pgslots._patience = 10000").Start("SELECT pgslots._doze()")
	h.AwaitValue(db.Admin, true, "SELECT cardinality(pg_blocking_pids($1)) > 0", behind.PID)
	db.Admin.Exec("SELECT pg_cancel_backend($1)", behind.PID)
	h.WantSQLState(t, "the doze", h.Receive(t, "the cancel", dozing), "57014")
	h.Expect(db.Admin, 0, "SELECT count(key) FROM pgslots._locks() WHERE pid = $1", behind.PID)
}
