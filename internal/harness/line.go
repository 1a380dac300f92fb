package harness

import (
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// Acquire is the plainest way to ask for a slot.
const Acquire = "BEGIN; SELECT slot_acquire()"

// Hold returns a new session that has been admitted.
func (db *DB) Hold(role pgtest.Role) *Session {
	db.T.Helper()
	return db.Connect(role).Exec(Acquire)
}

// Waiter is a session that has been seen waiting.
type Waiter struct {
	*Session
	Result <-chan error
}

// Wait returns a new session that has joined the line.
func (db *DB) Wait(role pgtest.Role) Waiter {
	db.T.Helper()
	return db.WaitIn(db.Connect(role), Acquire)
}

// WaitIn starts statements in a session, and returns once the server shows it in the line.
func (db *DB) WaitIn(s *Session, sql string) Waiter {
	db.T.Helper()
	return db.AwaitInLine(Waiter{Session: s, Result: s.Start(sql)}, sql)
}

// NextSlice is what the manual sends between two calls of slot_wait().
const NextSlice = "SELECT pgslots.keep_place(); COMMIT AND CHAIN; "

// WaitInSlices is WaitIn for a call of slot_wait(). It sends first before the first call, and between before each of the others.
func (db *DB) WaitInSlices(s *Session, first, between, call string) Waiter {
	db.T.Helper()
	return db.AwaitInLine(Waiter{Session: s, Result: s.StartSlices(first, between, call)}, call)
}

// StartSlices calls slot_wait() in the background, for as long as it says "waiting".
func (s *Session) StartSlices(first, between, call string) <-chan error {
	result := make(chan error, 1)
	s.running.Go(func() {
		for before := first; ; before = between {
			results, err := s.Conn.PgConn().Exec(s.ctx, before+"SELECT pgslots."+call).ReadAll()
			if err != nil || string(results[len(results)-1].Rows[0][0]) != "waiting" {
				result <- err
				return
			}
		}
	})
	return result
}

// Impatient makes new sessions of the database sit down after 20 ms instead of half a second.
func (db *DB) Impatient() *DB {
	db.T.Helper()
	db.Admin.Exec("ALTER DATABASE " + db.Name + " SET pgslots._patience = 20")
	return db
}

// NobodyIsAbsent is for tests of order: a waiter whose client stalls for seconds between two slices is then not passed.
func (db *DB) NobodyIsAbsent() *DB {
	db.T.Helper()
	db.Admin.Exec("CREATE OR REPLACE FUNCTION pgslots._is_absent(place bigint) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN false; END'")
	return db
}

// StayConnected keeps the server from ending a waiter that has stopped asking.
const StayConnected = "SET idle_session_timeout = 0"

// AwaitSeated waits until the session has a place on a bench.
func (db *DB) AwaitSeated(pid int) {
	db.T.Helper()
	AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots._locks() WHERE pid = $1 AND pgslots._kind_of(key) = 'place' AND mode = 'ShareLock' AND granted)", pid)
}

// AwaitInLine returns once the server shows the waiter, which has sent sql, in the line.
func (db *DB) AwaitInLine(w Waiter, sql string) Waiter {
	db.T.Helper()
	Await(db.T, "joining the line", true, func() bool {
		db.T.Helper()
		if len(w.Result) > 0 {
			db.T.Fatalf("%s: did not wait, and gave %v", sql, <-w.Result)
		}
		return Value[bool](db.Admin, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE pid = $1 AND state = 'waiting')", w.PID)
	})
	return w
}

// Admitted waits for the waiter's statements to succeed.
func (w Waiter) Admitted() *Session {
	w.t.Helper()
	Check(w.t, Receive(w.t, "admission", w.Result))
	return w.Session
}

// Refused waits for the waiter's statements to fail with the SQLSTATE.
func (w Waiter) Refused(code string) pgconn.PgError {
	w.t.Helper()
	return WantSQLState(w.t, "the wait", Receive(w.t, "refusal", w.Result), code)
}

// StaysAtHead shows that the waiter looks for a slot and finds none: it is asleep between two looks, and is so
// again after the given time, which lets a timeout that must not fire have its chance.
func (db *DB) StaysAtHead(w Waiter, atLeast time.Duration) {
	db.T.Helper()
	until := time.Now().Add(max(atLeast, 30*time.Millisecond))
	Await(db.T, "the head sleeping", true, func() bool {
		db.T.Helper()
		if len(w.Result) > 0 {
			db.T.Fatalf("the waiter stopped waiting, with %v", <-w.Result)
		}
		return time.Now().After(until) &&
			Value[bool](db.Admin, "SELECT wait_event IS NOT DISTINCT FROM 'PgSleep' FROM pg_stat_activity WHERE pid = $1", w.PID)
	})
}

// AwaitCounts waits until the database's queues hold that weight, with that many waiting.
func (db *DB) AwaitCounts(active, waiting int) {
	db.T.Helper()
	AwaitValue(db.Admin, [2]int{active, waiting},
		"SELECT ARRAY[coalesce(sum(active), 0), coalesce(sum(waiting), 0)] FROM pgslots.queues")
}

// AwaitNoLocks waits until nobody in the database holds or wants an advisory lock.
func (db *DB) AwaitNoLocks() {
	db.T.Helper()
	AwaitValue(db.Admin, 0, `SELECT count(*) FROM pg_locks
		WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`)
}

// ServerVersion is the server's major version.
func (db *DB) ServerVersion() int {
	db.T.Helper()
	return Value[int](db.Admin, "SELECT current_setting('server_version_num')::integer / 10000")
}
