package slots_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const begin = "BEGIN; SELECT pgslots.prepare_wait(); "

func TestALongWaitKeepsItsPlaceAmongAllCallers(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient().NobodyIsAbsent()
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
	if looks := h.Value[int](s, "SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = '_are_free'"); looks < 2 || looks > 250 {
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

func TestATimeoutIsNotRoundedAsText(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	s := db.Connect(db.LimitedRole(0)).Exec("SET extra_float_digits = -15; BEGIN")
	h.Expect(s, "waiting", "SELECT pgslots.slot_wait(timeout => '1400 s')")
	h.Expect(s, 1_400_000, "SELECT (pgslots._own_ticket()).timeout::integer")
	h.Expect(s.Exec("SET pgslots.queue_timeout = '1300 s'"), "1300000", "SELECT pgslots.slot_bounds() ->> 'timeout_ms'")
}

func TestTimeoutsAndChangesReachTheBench(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	line := []h.Waiter{db.Wait(role), db.Wait(role), db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()")}
	db.AwaitSeated(line[2].PID)
	h.Contains(t, db.Connect(role).Fails("55Q01", "SELECT slot_acquire(timeout => '150 ms')").Detail, `"cause":"timeout"`, `"ahead":3`)
	db.Connect(role).Exec("SET statement_timeout = 150").Fails("57014", "SELECT slot_acquire()")

	// Long after the change, only their own locks show that some came before it.
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 3)", role.Name)
	h.AwaitValue(db.Admin, true, "SELECT pgslots._now() > bounded_at + 3000 FROM pgslots._queue")
	db.Connect(role).Fails("55Q02", h.Acquire)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '100 ms')", role.Name)
	for _, w := range line {
		w.Refused("55Q01")
	}
	db.AwaitNoLocks()
}

func TestTheLockTableIsReadOnlyByTheWatch(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("ALTER ROLE " + role.Name + " SET track_functions = pl")
	db.AwaitSeated(db.Wait(role).PID)
	behind := db.Wait(role)
	db.AwaitSeated(behind.PID)
	db.SetLimit(role, 2)
	h.Expect(behind.Admitted(), "", `SELECT coalesce(string_agg(funcname, ' '), '') FROM pg_stat_xact_user_functions
		WHERE funcname IN ('_sessions', '_blocking_waiters')`)
}

func TestPlacesCloseUpSoThatTheBenchNeverRunsOut(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient().NobodyIsAbsent()
	role := db.LimitedRole(0)
	first := db.Wait(role)
	db.AwaitSeated(first.PID)
	// It stands in for the last of some 65,000 who came and went behind the first.
	passing := h.Connect(t, db.DSN).Exec(`BEGIN; SELECT pg_advisory_xact_lock(pgslots._key('place', id, 65533)),
		pg_advisory_xact_lock_shared(pgslots._row_key(id, 65533)), pg_advisory_xact_lock_shared(pgslots._section_key(id, 65533))
		FROM (SELECT (pgslots._route_of('` + role.Name + `')).queue_id) q (id)`)
	line := []h.Waiter{first, db.Wait(role), db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()")}
	const last = "SELECT max(pgslots._number_of(key)) FROM pgslots._locks() WHERE pgslots._kind_of(key) = 'place' AND mode = 'ShareLock' AND granted"
	h.AwaitValue(db.Admin, 65535, last)
	h.Contains(t, db.Connect(role).Fails("55Q02", h.Acquire).Message, "no place left")
	passing.Exec("ROLLBACK")
	h.AwaitValue(db.Admin, true, "SELECT ("+last+") < 10")
	line = append(line, db.Wait(role))
	db.SetLimit(role, 1)
	for _, next := range line {
		leave(next.Admitted())
	}
}

func TestHeavyWaitersNeedFewEntriesInTheLockTable(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(600)
	configure(db, role.Name, `{"key_limit": 600}`)
	holder := db.Hold(role)
	var line []h.Waiter
	for key := range 40 {
		line = append(line, db.WaitIn(db.Connect(role), fmt.Sprintf("SET pgslots.key = %d; %s", key, weighing(600))))
	}
	db.AwaitSeated(line[39].PID)
	h.Expect(db.Admin, true, "SELECT count(key) < 40 * 20 FROM pgslots._locks()")
	holder.Exec("COMMIT")
	for _, next := range line {
		next.Admitted().Exec("COMMIT")
	}
}

func TestSwitchingKeysOnKeepsTheOrderOfThoseWhoWait(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient().NobodyIsAbsent()
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	var line []h.Waiter
	join := func(keys ...string) {
		for _, key := range keys {
			line = append(line, forms[len(line)%len(forms)].wait(db, db.Connect(role).Exec("SET pgslots.key = "+key), 1))
		}
	}
	join("a", "a", "b", "a", "c", "b")
	configure(db, role.Name, `{"key_from": "pgslots.key", "active_limit": 0}`)
	leave(holder)
	join("d", "a")
	h.AwaitValue(db.Admin, 8, "SELECT count(*) FROM pgslots._sessions() WHERE queue_rank[1] = 0")
	configure(db, role.Name, `{"active_limit": 1}`)
	for _, next := range line {
		leave(next.Admitted())
	}
}
