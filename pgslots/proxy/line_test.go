package proxy_test

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// impatient is a client that sits down, and ends each slice of its wait, within a tenth of a second.
func (s scene) impatient() *h.Session {
	return h.Connect(s.t, s.dsn(s.role.DSN)+" pgslots._patience=30")
}

// awaitNextSlice waits until the session waits in a later transaction than it does now.
func (s scene) awaitNextSlice(pid int) {
	s.t.Helper()
	h.AwaitValue(s.Admin, true, "SELECT coalesce(xact_start > $2, false) FROM pg_stat_activity WHERE pid = $1",
		pid, h.Value[string](s.Admin, "SELECT clock_timestamp()::text"))
}

func TestALongWaiterKeepsItsPlaceAndNoOldSnapshot(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.NobodyIsAbsent()
	s.Admin.Exec("CREATE TABLE arrivals (turn serial, who text); GRANT ALL ON arrivals, arrivals_turn_seq TO PUBLIC; INSERT INTO items VALUES (1)")
	s.Admin.Exec("SELECT pgslots.pause_queue($1)", s.role.Name)
	var line []h.Waiter
	for _, who := range []string{"a", "b", "c"} {
		line = append(line, s.WaitIn(s.impatient(), "INSERT INTO arrivals (who) VALUES ('"+who+"')"))
	}
	s.Admin.Exec("DELETE FROM items")
	h.Check(t, h.Receive(t, "an index beside the waiters", s.Admin.Start("CREATE INDEX CONCURRENTLY ON items (id)")))
	h.Await(t, "vacuum removing the dead row", 0, func() int {
		return h.Value[int](s.Admin.Exec("VACUUM items"), "SELECT pg_relation_size('items')")
	})
	s.Admin.Exec("SELECT pgslots.resume_queue($1)", s.role.Name)
	for _, waiter := range line {
		h.Expect(waiter.Admitted(), "0 0", "SELECT current_setting('idle_session_timeout') || ' ' || current_setting('idle_in_transaction_session_timeout')")
	}
	h.Expect(s.Admin, "abc", "SELECT string_agg(who, '' ORDER BY turn) FROM arrivals")
	s.AwaitNoLocks()
}

func TestLeavingTheBenchFromFarBackLeavesNothing(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	first := s.WaitIn(s.impatient(), work)
	doze := func(session *h.Session) h.Waiter {
		waiter := s.WaitIn(session, "INSERT INTO items VALUES (1)")
		s.awaitNextSlice(waiter.PID)
		return waiter
	}
	awaitNoLocksOf := func(waiter h.Waiter) {
		h.AwaitValue(s.Admin, 0, "SELECT count(key) FROM pgslots._locks() WHERE pid = $1", waiter.PID)
	}
	waiter := doze(s.impatient())
	h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
	waiter.Refused("57014")
	awaitNoLocksOf(waiter)

	waiter = doze(s.impatient())
	h.Check(t, waiter.Conn.PgConn().Conn().Close())
	awaitNoLocksOf(waiter)

	waiter = doze(s.impatient())
	s.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '1ms')", s.role.Name)
	first.Refused("55Q01")
	waiter.Refused("55Q01")
	s.AwaitNoLocks()
}

func TestLeavingTheBenchLeavesNothing(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	sit := func() h.Waiter {
		waiter := s.WaitIn(s.impatient(), "INSERT INTO items VALUES (1)")
		s.awaitNextSlice(waiter.PID)
		return waiter
	}
	waiter := sit()
	h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
	waiter.Refused("57014")
	s.AwaitNoLocks()

	h.Check(t, sit().Conn.PgConn().Conn().Close())
	s.AwaitNoLocks()

	waiter = sit()
	s.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '1ms')", s.role.Name)
	waiter.Refused("55Q01")
	s.AwaitNoLocks()
	s.SetLimit(s.role, 1)
	h.Expect(waiter.Session, 0, "SELECT count(*) FROM items")
	h.Expect(waiter.Session, "0 0", "SELECT current_setting('tcp_user_timeout') || ' ' || current_setting('idle_session_timeout')")
}

func TestSettingsPickTheKeyAndTheParentCounts(t *testing.T) {
	s := newScene(t, 5, proxy.Config{})
	s.Admin.Exec("SELECT pgslots.create_queue('total', 2)").
		Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant", "key_limit": 1, "parent": "total"}')`, s.role.Name)
	first := h.Connect(t, s.dsn(s.role.DSN)+" options='-c app.tenant=a'").Exec(hold)
	second, third := s.client().Exec("SET app.tenant = 'b'"), s.client().Exec("SELECT set_config('app.tenant', 'c', false)")
	sameKey := s.WaitIn(s.client().Exec("SET app.tenant = 'a'"), hold)
	second.Exec(hold)
	overTotal := s.WaitIn(third, hold)
	h.Expect(s.Admin, "a active, a waiting, b active, c waiting", "SELECT string_agg(key || ' ' || state, ', ' ORDER BY key, state) FROM pgslots.tickets")
	second.Exec("COMMIT")
	overTotal.Admitted().Exec("COMMIT")
	first.Exec("COMMIT")
	sameKey.Admitted().Exec("COMMIT")
	s.AwaitNoLocks()
}

func TestASettingGivesAFreeRoleAQueueAtOnce(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	named, bound := s.Role("named"), s.Role("bound")
	s.Admin.Exec("SELECT pgslots.create_queue('shut', 0, max_waiting => 0), pgslots.grant_queue('shut', $1)", named.Name).
		Exec("SELECT pgslots.bind_role_when('shut', $1, 'app.kind', 'job*')", bound.Name).
		Exec("CREATE FUNCTION become_job() RETURNS text RETURN set_config('app.kind', 'job', false)")
	for _, sql := range []string{"SET pgslots.queue = shut", "SELECT set_config('pgslots.queue', 'shut', false)"} {
		h.Connect(t, s.dsn(named.DSN)).Exec(work).Exec(work).Exec(sql).Fails("55Q02", work)
	}
	for _, sql := range []string{"SET app.kind = job", "SELECT become_job()"} {
		h.Connect(t, s.dsn(bound.DSN)).Exec(work).Exec(work).Exec(sql).Fails("55Q02", work)
	}
	h.Connect(t, s.dsn(named.DSN)+" options='-c pgslots.queue=shut'").Fails("55Q02", work)
	h.Connect(t, s.dsn(bound.DSN)+" options='-c app.kind=jobs'").Fails("55Q02", work)
}

func TestAnOlderSchemaPassesUntilItIsMigrated(t *testing.T) {
	inParallel(t)
	db := h.NewReleasedDB(t, 3)
	role := db.LimitedRole(0)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", role.Name)
	p := serve(t, db.DSN, proxy.Config{Turn: time.Millisecond, LogWaits: time.Hour})
	client := h.Connect(t, p.dsn(role.DSN)).Exec("BEGIN").Exec("SET LOCAL work_mem = '1MB'").Exec(work).Exec("COMMIT")
	h.Contains(t, p.log.String(), "pgslots migrate")
	db.Upgrade()
	h.Await(t, "the limit applying", true, func() bool { return client.Try(work) != nil })
	client.Fails("55Q02", work)
}
