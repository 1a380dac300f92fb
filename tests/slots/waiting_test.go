package slots_test

import (
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAcquireReturnsTheMillisecondsWaited(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	started := time.Now()
	waiter := db.WaitIn(db.Connect(role), "SELECT set_config('test.waited', slot_acquire()::bigint::text, false)")
	db.StaysAtHead(waiter, 100*time.Millisecond)
	holder.Exec("COMMIT")
	waited := h.Value[float64](waiter.Admitted(), "SELECT current_setting('test.waited')::float8")
	if most := float64(time.Since(started).Milliseconds() + 1); waited < 100 || waited > most {
		t.Fatalf("waited %v ms, want 100 to %v", waited, most)
	}
}

func TestACallerCanShortenTheTimeoutButNotLengthenIt(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	s := db.Connect(role)
	timesOut := func(sql string) {
		t.Helper()
		started := time.Now()
		refusal := s.Fails("55Q01", sql)
		h.Contains(t, refusal.Message+refusal.Hint, role.Name, "limit 0", "Try again")
		if waited := time.Since(started); waited < 40*time.Millisecond {
			t.Fatalf("%s: gave up after %v", sql, waited)
		}
	}
	shortened := []string{
		"SELECT slot_acquire(timeout => '40 ms')",
		"SET pgslots.queue_timeout = '40ms'; SELECT slot_acquire(timeout => '1 h')",
		"SET pgslots.queue_timeout = 40; SELECT slot_acquire()",
	}
	for _, sql := range shortened {
		timesOut(sql)
	}
	head := db.Wait(role)
	for _, sql := range shortened {
		timesOut(sql)
	}
	db.StaysAtHead(head, 0)

	db.Admin.Exec("SELECT pgslots.set_role_limit($1, NULL, '40 ms')", role.Name)
	head.Refused("55Q01")
	for _, timeout := range []string{"NULL", "'0'", "'1 h'", "'100 years'"} {
		timesOut("SELECT slot_acquire(timeout => " + timeout + ")")
	}
	timesOut("SET pgslots.queue_timeout = 0; SELECT slot_acquire()")
	s.Fails("55Q01", "SELECT slot_acquire(timeout => '1 microsecond')")
	db.AwaitNoLocks()
}

func TestAChangedTimeoutReachesTheWholeLine(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	first, second, changer := db.Connect(role), db.Connect(role), h.Connect(t, db.DSN)
	const change = "SELECT pgslots.set_role_limit($1, NULL, $2)"
	// A round counts only if the longer timeout was committed before the first one could run out.
	for timeout, timely := time.Second, false; !timely; timeout *= 2 {
		db.Admin.Exec(change, role.Name, timeout)
		changer.Exec("BEGIN").Exec(change, role.Name, time.Hour)
		started := time.Now()
		join := func(s *h.Session) h.Waiter {
			w := h.Waiter{Session: s, Result: s.Start(h.Acquire)}
			h.Await(t, "joining the line", true, func() bool {
				return len(w.Result) > 0 || h.Value[bool](db.Admin, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE pid = $1)", s.PID)
			})
			return w
		}
		head, behind := join(first), join(second)
		changer.Exec("COMMIT")
		if timely = time.Since(started) < timeout; timely {
			db.StaysAtHead(head, timeout+100*time.Millisecond)
			db.AwaitCounts(0, 2)
		}
		db.Admin.Exec(change, role.Name, timeout/2)
		for _, w := range []h.Waiter{head, behind} {
			w.Refused("55Q01")
			w.Exec("ROLLBACK")
		}
	}
}

func TestMaxWaitingIsExactInABurst(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 0, max_waiting => 5)", role.Name)
	sessions := make([]*h.Session, 20)
	for i := range sessions {
		sessions[i] = db.Connect(role)
	}
	for range 10 {
		results := make(chan error, len(sessions))
		for _, s := range sessions {
			go func() { results <- s.Try("SELECT slot_acquire()") }()
		}
		for range 15 {
			refusal := h.WantSQLState(t, "the excess", h.Receive(t, "a refusal", results), "55Q02")
			h.Contains(t, refusal.Message, role.Name, "max_waiting is 5")
		}
		db.AwaitCounts(0, 5)
		db.SetLimit(role, 1)
		for range 5 {
			h.Check(t, h.Receive(t, "an admission", results))
		}
		db.SetLimit(role, 0)
	}
}

func TestMaxWaitingCountsThoseWhoCameBeforeIt(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	first, second := db.Wait(role), db.Wait(role)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 2)", role.Name)
	db.Connect(role).Fails("55Q02", h.Acquire)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", role.Name)
	holder.Exec("COMMIT")
	first.Admitted().Exec("COMMIT")
	second.Admitted()
	db.Connect(role).Fails("55Q02", h.Acquire)
}

func TestAWeightAboveTheLimitIsRefused(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	h.Contains(t, db.Connect(role).Fails("55Q03", weighing(4)).Message, role.Name, "weight 4", "limit of 3")
	db.Connect(role).Fails("55Q03", "SELECT slot_try_acquire(weight => 4)")

	db.SetLimit(role, 0)
	heavy, light := db.WaitIn(db.Connect(role), weighing(4)), db.Wait(role)
	db.SetLimit(role, 2)
	heavy.Refused("55Q03")
	light.Admitted()
}

func TestAWaiterIsNotRefusedByALimitThatHasSinceRisen(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	heavy := db.Connect(role).Exec("BEGIN")
	h.Expect(heavy, "waiting", "SELECT pgslots.slot_wait(weight => 2)")
	db.SetLimit(role, 1)
	db.SetLimit(role, 2)
	h.Expect(heavy, "admitted", "SELECT pgslots.slot_wait(weight => 2)")
}

func TestDroppingAQueueLetsItsWaitersThrough(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Hold(role)
	first, second := db.Wait(role), db.Wait(role)
	db.Admin.Exec("SELECT pgslots.drop_queue($1)", role.Name)
	first.Admitted()
	second.Admitted()
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.tickets")
}

func TestTheSwitchKeepsLimitsAndHolders(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	waiter := db.Wait(role)
	db.Admin.Exec("SELECT pgslots.set_enabled(false)")
	waiter.Admitted()
	newcomer := db.Connect(role)
	h.Equal(t, "try while off", tries(newcomer), true)
	h.Expect(newcomer, false, "SELECT pgslots.is_enabled()")
	h.Expect(db.Admin, 1, "SELECT active_limit FROM pgslots.queues")

	db.Admin.Exec("SELECT pgslots.set_enabled(true)")
	h.Equal(t, "try when on again", tries(newcomer), false)
	holder.Exec("COMMIT")
	h.Equal(t, "try once the holder has gone", tries(newcomer), true)
}

func TestAnIdleHolderIsEnded(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	idler, next := db.Wait(role), db.WaitIn(db.Connect(role), "BEGIN; SELECT slot_acquire(); SELECT pg_sleep(0.3); COMMIT")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 1, idle_timeout => '100 ms')", role.Name)
	idler.Admitted()
	h.Expect(next.Admitted(), "0", "SHOW idle_in_transaction_session_timeout")
	if err := idler.Try("SELECT 1"); err == nil {
		t.Fatal("the idle holder is still connected")
	}

	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 1, idle_timeout => '1 h')", role.Name)
	for own, want := range map[string]string{"0": "1h", "5min": "5min", "1d": "1h"} {
		next.Exec("SET idle_in_transaction_session_timeout = '" + own + "'").Exec(h.Acquire)
		h.Expect(next.Session, want, "SHOW idle_in_transaction_session_timeout")
		next.Exec("COMMIT")
	}
}

func TestTheServersTimeoutsDoNotEndAWait(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	settings := "SET lock_timeout = '1ms'; SET statement_timeout = '3s'"
	if db.ServerVersion() >= 17 {
		settings += "; SET transaction_timeout = '3s'"
	}
	const twoStatements = "BEGIN; SELECT pgslots.prepare_wait(); SELECT slot_acquire(); COMMIT"
	head := db.WaitIn(db.Connect(role).Exec(settings), twoStatements)
	behind := db.WaitIn(db.Connect(role).Exec(settings), twoStatements)
	plain := db.WaitIn(db.Connect(role).Exec("SET lock_timeout = '1ms'"), h.Acquire)
	db.Connect(role).Exec("SET statement_timeout = '50ms'").Fails("57014", h.Acquire)
	db.StaysAtHead(head, 3100*time.Millisecond)

	db.SetLimit(role, 3)
	head.Admitted()
	plain.Admitted()
	behind.Admitted().Exec("SET statement_timeout = '500ms'").Fails("57014", "BEGIN; SELECT pgslots.prepare_wait(); SELECT slot_acquire(); SELECT pg_sleep(20)")
}

func TestTheDeadlockDetectorLeavesWaitersAlone(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	// log_lock_waits reports each run of the detector that finds the lock still taken.
	for _, setting := range []string{"deadlock_timeout = '1ms'", "log_lock_waits = on", "client_min_messages = log"} {
		db.Admin.Exec("ALTER ROLE " + role.Name + " SET " + setting)
	}
	head, behind := db.Wait(role), db.Wait(role)
	db.StaysAtHead(head, 100*time.Millisecond)
	db.SetLimit(role, 2)
	h.Expect(behind.Admitted(), "1ms", "SHOW deadlock_timeout")
	for _, notice := range behind.Notices {
		t.Errorf("the server logged: %s", notice.Message)
	}
}

func TestAClientThatDiesWhileWaitingLeavesTheLine(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	for _, form := range []string{
		"BEGIN; SELECT pgslots.prepare_wait(); SELECT slot_acquire()",
		"BEGIN; SELECT pgslots.prepare_wait(); SELECT pgslots.slot_reserve()",
		"SET client_connection_check_interval = '100ms'; BEGIN; SELECT slot_acquire()",
	} {
		// Not through pgx, which would send a cancel request on its way out.
		client := h.Tool(t, "psql", role.DSN, "-c", form)
		h.Check(t, client.Start())
		db.AwaitCounts(0, 1)
		h.Check(t, client.Process.Kill())
		_ = client.Wait()
		db.AwaitNoLocks()
	}

	// With neither, the server learns of it only at its turn, and the slot goes straight to the next.
	client := h.Tool(t, "psql", role.DSN, "-c", h.Acquire)
	h.Check(t, client.Start())
	db.AwaitCounts(0, 1)
	h.Check(t, client.Process.Kill())
	_ = client.Wait()
	next := db.Wait(role)
	db.SetLimit(role, 1)
	next.Admitted()
}

func TestAReservedSlotGivesAFreshSnapshot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
	holder := db.Hold(role).Exec("INSERT INTO ledger VALUES (1)")
	waiter := db.WaitIn(db.Connect(role), `BEGIN; SELECT pgslots.prepare_wait(); SELECT pgslots.slot_reserve(), pgslots.slot_reserve(); COMMIT AND CHAIN;
		SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT pgslots.slot_adopt()`)
	holder.Exec("COMMIT")
	s := waiter.Admitted()
	h.Expect(s, 1, "SELECT count(*) FROM ledger")
	h.Expect(s, 0.0, "SELECT slot_acquire()")
	db.AwaitCounts(1, 0)
	s.Exec("ROLLBACK")
	db.AwaitNoLocks()

	// The rollback has brought back the note of the reservation, but not the slot.
	s.Fails("55000", "SELECT pgslots.slot_adopt()")
	s.Fails("22012", "BEGIN; SELECT pgslots.slot_reserve(); SELECT 1 / 0")
	db.AwaitCounts(1, 0)
	h.Expect(s.Exec("ROLLBACK"), true, "SELECT pgslots.slot_unreserve()")
	h.Expect(s, false, "SELECT pgslots.slot_unreserve()")
	db.AwaitNoLocks()
}

func TestEveryCancelEndsAWait(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Hold(role)
	sessions := make([]*h.Session, 10)
	for i := range sessions {
		sessions[i] = db.Connect(role)
	}
	for range 15 {
		var line []h.Waiter
		for _, s := range sessions {
			line = append(line, db.WaitIn(s, "SELECT slot_acquire()"))
		}
		// Each is cancelled once, just as it becomes the head.
		for _, waiter := range line {
			db.Admin.Exec("SELECT pg_cancel_backend($1)", waiter.PID)
			waiter.Refused("57014")
		}
	}
}

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}
