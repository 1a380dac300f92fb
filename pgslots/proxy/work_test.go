package proxy_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// ways send one statement as different drivers do, and give the summary of the answers.
var ways = map[string]func(client *raw, sql string) string{
	"simple":   func(client *raw, sql string) string { return client.send(simple(sql)).until("Ready") },
	"extended": func(client *raw, sql string) string { return client.send(extended(sql), syncPoint).until("Ready") },
	"prepared": func(client *raw, sql string) string {
		prepared := client.send(messages{&pgproto3.Close{ObjectType: 'S', Name: "s"}, &pgproto3.Parse{Name: "s", Query: sql}}, syncPoint).until("Ready")
		if strings.Contains(prepared, "Error") {
			return prepared
		}
		return client.send(messages{&pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}}, syncPoint).until("Ready")
	},
	"described first": func(client *raw, sql string) string {
		client.send(messages{&pgproto3.Parse{Query: sql}, &pgproto3.Describe{ObjectType: 'S'}}, flush)
		if answer := client.until(""); answer != "ParseComplete" {
			return answer + ", " + client.send(syncPoint).until("Ready")
		}
		return client.send(messages{&pgproto3.Bind{}, &pgproto3.Execute{}}, syncPoint).until("Ready")
	},
}

func TestHowAStatementArrivesDoesNotChangeWhatItNeeds(t *testing.T) {
	s := newScene(t, 0, allQueries)
	s.shut()
	other := serve(t, s.DSN, proxy.Config{})
	for name, send := range ways {
		strict, lenient := connectRaw(t, s.dsn(s.role.DSN)), connectRaw(t, other.dsn(s.role.DSN))
		// A shape of its own, since one that has stalled for a second counts as work from then on.
		tickets := "SELECT * FROM pgslots.tickets AS " + h.Ident(name)
		for sql, want := range map[string][2]bool{
			"SET work_mem = '2MB'": {true, true}, "SELECT pg_advisory_unlock_all()": {true, true}, "ROLLBACK PREPARED 'none'": {true, true},
			"SELECT 1": {false, true}, tickets: {false, true}, "SELECT set_config('a.b', 'c', false)": {false, true},
			"TABLE items": {false, false}, "SELECT count(*) FROM pg_class, items": {false, false}, "SELECT pg_sleep(0)": {false, false},
		} {
			for i, client := range []*raw{strict, lenient} {
				h.Equal(t, fmt.Sprintf("%s, %s, proxy %d: passed", sql, name, i), !strings.Contains(send(client, sql), "55Q02"), want[i])
			}
		}
	}
}

func TestAnIdlePrepareHoldsNoSlot(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	client := connectRaw(t, s.dsn(s.role.DSN))
	client.send(messages{&pgproto3.Parse{Query: "INSERT INTO items VALUES (1)"}, &pgproto3.Describe{ObjectType: 'S'}}, flush).until("NoData")
	holder := s.Hold(s.role)
	client.send(messages{&pgproto3.Bind{}, &pgproto3.Execute{}}, syncPoint)
	s.AwaitCounts(1, 1)
	holder.Exec("ALTER TABLE items ADD note text; COMMIT") // The waiter has let go of the lock that its Parse took.
	client.expect("BindComplete, INSERT 0 1, Ready:I")
}

func TestAFailedParseDoesNotDisguiseWork(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	client := connectRaw(t, s.dsn(s.role.DSN))
	prepare := func(sql string) *raw { return client.send(messages{&pgproto3.Parse{Name: "s", Query: sql}}, syncPoint) }
	run := func() *raw {
		return client.send(messages{&pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}}, syncPoint)
	}
	prepare("TABLE items").expect("ParseComplete, Ready:I")
	prepare("SELECT 1").expect("Error:42P05, Ready:I")
	run().expect("Error:55Q02, Ready:I")
	client.send(simple("DEALLOCATE s")).until("Ready")
	prepare("SELECT 1").expect("ParseComplete, Ready:I")
	client.send(simple("DEALLOCATE s; PREPARE s AS TABLE items")).expect("DEALLOCATE, PREPARE, Ready:I")
	h.Contains(t, run().until("Ready"), "Error:55Q02")
}

func TestEveryCatalogCanBeReadWithNoSlot(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	client := s.client()
	for _, name := range h.Value[[]string](s.Admin, `SELECT array_agg(oid::regclass::text) FROM pg_class
		WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind IN ('r', 'v') AND relname <> 'pg_largeobject'`) {
		if failure, failed := errors.AsType[*pgconn.PgError](client.Try("SELECT FROM " + name + " LIMIT 0")); failed && failure.Code != "42501" {
			t.Errorf("%s: %v", name, failure)
		}
	}
}

func TestATransactionWaitsOutsideItselfAndKeepsWhatItHasSet(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant"}')`, s.role.Name)
	client := s.impatient().Exec("BEGIN ISOLATION LEVEL REPEATABLE READ").Exec("SET work_mem = '3MB'; SET LOCAL statement_timeout = '50s'").
		Exec("SAVEPOINT a; SET LOCAL lock_timeout = '7s'").Exec("ROLLBACK TO a").Exec("SET LOCAL app.tenant = 'acme'")
	if s.ServerVersion() >= 17 {
		client.Exec("SET LOCAL transaction_timeout = '50s'")
	}
	holder := s.Hold(s.role).Exec("INSERT INTO items VALUES (1)")
	waiter := s.WaitIn(client, "CREATE TEMP TABLE seen AS SELECT count(*), now() AS began FROM items")
	s.awaitNextSlice(client.PID)
	h.AwaitValue(s.Admin, "acme", "SELECT key FROM pgslots.tickets WHERE state = 'waiting'")
	freed := h.Value[time.Time](holder, "SELECT clock_timestamp()")
	holder.Exec("COMMIT")
	const settings = `SELECT concat_ws(' ', current_setting('transaction_isolation'), current_setting('work_mem'),
		current_setting('statement_timeout'), current_setting('lock_timeout'), current_setting('app.tenant'))`
	h.Expect(waiter.Admitted(), true, "SELECT count = 1 AND began > $1 FROM seen", freed)
	h.Expect(client, "repeatable read 3MB 50s 0 acme", settings)
	client.Exec("ROLLBACK TO a")
	s.AwaitCounts(1, 0)
	h.Expect(client.Exec("ROLLBACK"), "read committed 4MB 0 0 ", settings)
	s.AwaitNoLocks()
}

func TestSettingsInTheSameMessageOrPipelineCount(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec("SELECT pgslots.create_queue('shut', 0, max_waiting => 0), pgslots.grant_queue('shut', $1)", s.role.Name)
	client := connectRaw(t, s.dsn(s.role.DSN))
	client.send(simple("BEGIN; SET LOCAL pgslots.queue = shut; TABLE items")).expect("Error:55Q02, Ready:E")
	client.send(simple("ROLLBACK; TABLE items")).expect("ROLLBACK, RowDescription, SELECT 0, Ready:I")
	for _, begin := range []string{"BEGIN", "BEGIN; SELECT 1"} {
		for _, sql := range []string{"SET LOCAL pgslots.queue = shut; TABLE items", "SELECT set_config('pgslots.queue', 'shut', true); TABLE items"} {
			client.send(simple(begin)).until("Ready")
			client.send(simple(sql)).expect("Error:55Q02, Ready:E")
			client.send(simple("ROLLBACK")).expect("ROLLBACK, Ready:I")
		}
	}
	client.send(simple("SET LOCAL pgslots.queue = nowhere; TABLE items")).expect("Error:42704, Ready:I")
	client.send(simple("BEGIN; SET work_mem = lots; TABLE items; COMMIT")).expect("BEGIN, Error:22023, Ready:E")
	client.send(simple("ROLLBACK")).expect("ROLLBACK, Ready:I")
	client.send(extended("SET pgslots.queue = shut"), extended("TABLE items"), syncPoint).expect("ParseComplete, BindComplete, SET, Error:55Q02, Ready:I")
	// The refusal has undone that SET, as an error would. So does this error, after a wait.
	client.send(extended("SET work_mem = '3MB'"), extended("SELECT current_setting('work_mem'), count(*) FROM items"), extended("TABLE nowhere"), syncPoint).
		expect("ParseComplete, BindComplete, SET, ParseComplete, BindComplete, [3MB 0], SELECT 1, Error:42P01, Ready:I")
	client.send(simple("SHOW work_mem")).expect("RowDescription, [4MB], SHOW, Ready:I")
}

func TestATransactionThatHasReadKeepsItsSnapshotAndWaitsWhereItIs(t *testing.T) {
	inParallel(t)
	db := h.NewDBOn(t, h.OwnServer(t, "max_prepared_transactions=1"))
	s := scene{DB: db, running: serve(t, db.DSN, proxy.Config{}), role: db.LimitedRole(1)}
	s.Admin.Exec("CREATE TABLE items (id integer); GRANT ALL ON items TO PUBLIC")
	client := s.impatient().Exec("BEGIN ISOLATION LEVEL REPEATABLE READ").Exec("SELECT 1").Exec("SAVEPOINT a")
	holder := s.Hold(s.role).Exec("INSERT INTO items VALUES (1)")

	waiter := s.WaitIn(client, "TABLE items")
	s.awaitQueries(client.PID, 2)
	h.Check(t, client.Conn.PgConn().CancelRequest(t.Context()))
	waiter.Refused("57014")
	s.AwaitCounts(1, 0)
	client.Fails("25P02", "TABLE items")

	// This one is prepared first, which would lock the table.
	counted := h.Go(func() int {
		return h.Value[int](client.Exec("ROLLBACK TO a"), "SELECT count(*) FROM items WHERE id > $1", 0)
	})
	s.AwaitCounts(1, 1)
	s.awaitQueries(client.PID, 2)
	holder.Exec("COMMIT")
	h.Equal(t, "rows in the old snapshot", h.Receive(t, "the count", counted), 0)
	client.Exec("SELECT slot_acquire()").Exec("ROLLBACK TO a").Exec("INSERT INTO items VALUES (2)")
	s.AwaitCounts(1, 0)
	client.Exec("PREPARE TRANSACTION 'x'")
	s.AwaitNoLocks()

	// A holder may be waiting for what it has locked.
	holder = s.Hold(s.role)
	client.Exec("COMMIT PREPARED 'x'")
	h.Expect(holder, 2, "SELECT count(*) FROM items")
}

// awaitQueries waits until the session has begun that many more statements.
func (s scene) awaitQueries(pid, count int) {
	for range count {
		h.AwaitValue(s.Admin, true, "SELECT query_start > $2 FROM pg_stat_activity WHERE pid = $1", pid, h.Value[time.Time](s.Admin, "SELECT clock_timestamp()"))
	}
}

func TestAWaitInPlaceHasTheTransactionsKeyAndAtReadCommittedNoOldSnapshot(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.Admin.Exec("INSERT INTO items VALUES (1)").Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant"}')`, s.role.Name)
	client := s.impatient().Exec("BEGIN").Exec("SELECT count(*) FROM pgslots.tickets").Exec("SELECT set_config('app.tenant', $1, true)", "acme")
	began := h.Value[time.Time](client, "SELECT now()")
	waiter := s.WaitIn(client, "TABLE items")
	h.AwaitValue(s.Admin, "acme", "SELECT key FROM pgslots.tickets")
	s.Admin.Exec("DELETE FROM items")
	h.Await(t, "vacuum removing the dead row", 0, func() int {
		return h.Value[int](s.Admin.Exec("VACUUM items"), "SELECT pg_relation_size('items')")
	})
	s.SetLimit(s.role, 1)
	h.Expect(waiter.Admitted(), true, "SELECT now() = $1", began)
}

func TestAWaiterThatHasWrittenUnnoticedHangsNobody(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec(disguises)
	wait := func() h.Waiter {
		waiter := s.WaitIn(s.client().Exec("BEGIN").Exec("SELECT translate('a', 'b')"), "TABLE items")
		s.awaitQueries(waiter.PID, 1)
		return waiter
	}
	holder := s.Hold(s.role)
	waiter := wait()
	locked := holder.Start("LOCK notes")
	waiter.Admitted().Exec("ROLLBACK")
	h.Check(t, h.Receive(t, "the holder's lock", locked))
	holder.Exec("ROLLBACK")

	s.Hold(s.role)
	waiter = wait()
	locked = h.Connect(t, s.DSN).Start("ALTER TABLE notes ADD more text")
	waiter.Admitted().Exec("ROLLBACK")
	h.Check(t, h.Receive(t, "a bystander's lock", locked))
	s.AwaitCounts(1, 0)
	h.Expect(s.Admin, 0, "SELECT count(*) FROM notes")
}

func TestASlowStatementThatPassedCountsAsWorkFromThenOn(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	s.Admin.Exec("BEGIN; LOCK pg_seclabel")
	slow := s.client().Exec("SET lock_timeout = '1100ms'")
	slow.Fails("55P03", "SELECT count(*) FROM pg_seclabel WHERE objoid > 1")
	s.Admin.Exec("COMMIT")
	s.client().Exec("SELECT count(*) FROM pg_seclabel").Fails("55Q02", "select count(*) from pg_seclabel where objoid > 22 -- again")
}

func TestTwoMigratorsFinishUnderALimitOfOne(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	first, second := s.impatient().Exec("SELECT pg_advisory_lock(42)"), s.client()
	locked := second.Start("SELECT pg_advisory_lock(42)")
	h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM pg_locks WHERE pid = $1 AND objid = 42 AND NOT granted", second.PID)
	bystander := s.WaitIn(s.impatient(), "INSERT INTO items VALUES (3)")
	h.Check(t, h.Receive(t, "the first migration", first.Start("INSERT INTO items VALUES (1)")))
	first.Exec("BEGIN").Exec("INSERT INTO items VALUES (2)").Exec("COMMIT")
	s.AwaitCounts(1, 1)
	first.Exec("SELECT pg_advisory_unlock(42)")
	h.Check(t, h.Receive(t, "the second one's lock", locked))
	bystander.Admitted()
	second.Exec("SELECT pg_advisory_unlock(42)")
	s.AwaitNoLocks()
}

func TestTagsPickTheQueueAndTheKey(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	free := s.Role("rails")
	s.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "pgslots.tag.userid"}')`, s.role.Name).
		Exec("SELECT pgslots.create_queue('jobs', 0, max_waiting => 0), pgslots.bind_role_when('jobs', $1, 'pgslots.tag.job', '*')", free.Name)
	for sql, key := range map[string]string{
		"-- Metabase:: userID: 7 queryType: MBQL\nTABLE items":                       "7",
		"TABLE items" + strings.Repeat(" ", 3_000_000) + "/*userid='far'*/":          "far",
		`TABLE items /*userID='%27%29%3B%20DROP%20%C3%A9%00%FF\''*/`:                 "'); DROP é%00%FF'",
		"/* {\"userid\": \"*\\/\\n\"} */ TABLE items -- " + strings.Repeat("é", 200): "*/\n",
		"TABLE items": "",
	} {
		waiter := s.WaitIn(s.client().Exec("BEGIN"), sql)
		h.Expect(s.Admin, key, "SELECT key FROM pgslots.tickets")
		h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
		waiter.Refused("57014")
	}

	app := h.Connect(t, s.dsn(free.DSN))
	for range 3 {
		app.Exec("SELECT random() /*controller='index'*/").Exec("SELECT random() /*controller='show'*/")
		var value float64
		err := app.Conn.QueryRow(t.Context(), "SELECT random() /*application='shop',job='Export'*/", pgx.QueryExecModeCacheStatement).Scan(&value)
		h.WantSQLState(t, "a job", err, "55Q02")
	}
	h.Expect(app, "", "SELECT coalesce(current_setting('pgslots.tag.controller', true), '')")
}
