package upkeep_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// These tests use public calls and views alone, which every release has.

// fromEachRelease runs a test on each released schema, once for each way to upgrade.
func fromEachRelease(t *testing.T, test func(t *testing.T, db *h.DB, upgrade func())) {
	t.Parallel()
	for version := range h.ReleasedScripts(t) {
		t.Run(fmt.Sprintf("v%d/migrate", version), func(t *testing.T) {
			t.Parallel()
			db := h.NewReleasedDB(t, version)
			test(t, db, func() {
				result := db.Upgrade()
				h.Equal(t, "versions", [2]int{result.From, result.To}, [2]int{version, schema.Latest})
			})
		})
		t.Run(fmt.Sprintf("v%d/script", version), func(t *testing.T) {
			t.Parallel()
			db := h.NewReleasedDB(t, version)
			test(t, db, func() { h.Psql(t, db.DSN, script(t)) })
		})
	}
}

// staff are the roles of a database that is in use.
type staff struct{ reports, bound, guest, deputy pgtest.Role }

// furnish stores one of everything but messages.
func furnish(db *h.DB, s staff) {
	db.Admin.Exec(fmt.Sprintf(`
		SELECT pgslots.set_role_limit('%[1]s', 3), pgslots.set_role_limit('%[1]s', 1, '1 hour', 20);
		SELECT pgslots.create_queue('etl', 2, idle_timeout => '10 min'), pgslots.bind_role('etl', '%[2]s'), pgslots.grant_queue('etl', '%[3]s');
		SELECT pgslots.create_queue('paused', 5), pgslots.grant_queue('paused', 'public'), pgslots.pause_queue('paused');
		SELECT pgslots.create_queue('closed', 5), pgslots.pause_queue('closed', reject => true);
		SELECT pgslots.create_queue('watched', 1, observe => true);
		GRANT EXECUTE ON FUNCTION pgslots.set_role_limit, pgslots.batch_enqueue TO %[4]s;
		GRANT SELECT ON pgslots.batch_dead_letters TO %[4]s;
		REVOKE SELECT ON pgslots.bypassers FROM PUBLIC;
		CREATE VIEW dashboard AS
			SELECT q.queue, q.active, q.waiting, (SELECT count(*) FROM pgslots.tickets) AS tickets, (SELECT count(*) FROM pgslots.bypassers) AS bypassers,
			       (SELECT sum(backlog) FROM pgslots.batch_status) AS backlog
			FROM pgslots.queues q;
		GRANT SELECT ON dashboard TO %[4]s`, s.reports.Name, s.bound.Name, s.guest.Name, s.deputy.Name))
}

func hire(db *h.DB) staff {
	return staff{db.Role("reports"), db.Role("bound"), db.Role("guest"), db.Role("deputy")}
}

// rowsOf reads columns of a view as one text.
func rowsOf(s *h.Session, view, columns string) string {
	return h.Value[string](s, fmt.Sprintf("SELECT string_agg(r::text, E'\n' ORDER BY r::text) FROM (SELECT %s FROM pgslots.%s) r", columns, view))
}

func TestAnUpgradeKeepsLimitsGrantsAndHolders(t *testing.T) {
	fromEachRelease(t, func(t *testing.T, db *h.DB, upgrade func()) {
		s := hire(db)
		furnish(db, s)
		holder := db.Hold(s.reports)
		keeper := db.Connect(s.bound).Exec("SELECT pgslots.slot_hold(weight => 2)")
		state := func() string {
			return rowsOf(db.Admin, "queues", `queue, active_limit, active, waiting, waiting_since, queue_timeout, max_waiting, idle_timeout,
				roles, granted_to, own_role, observe, paused, rejecting`) + "\n" +
				rowsOf(db.Admin, "tickets", "queue, pid, role, state, position, weight, since")
		}
		before := state()

		upgrade()
		h.Equal(t, "queues and tickets", state(), before)
		deputy := db.Connect(s.deputy)
		h.Expect(deputy, "1 0", "SELECT concat_ws(' ', active, waiting) FROM dashboard WHERE queue = $1", s.reports.Name)
		deputy.Fails("42501", "SELECT FROM pgslots.bypassers")
		deputy.Fails("42501", "SELECT slot_try_acquire('etl')")

		line := []h.Waiter{db.Wait(s.reports), db.Wait(s.reports)}
		guest := db.WaitIn(db.Connect(s.guest), "BEGIN; SELECT slot_acquire('etl')")
		paused := db.WaitIn(db.Connect(s.guest), "BEGIN; SELECT slot_acquire('paused')")
		holder.Exec("SELECT slot_acquire()")
		keeper.Exec("SELECT slot_acquire()")
		for i, next := range line {
			db.StaysAtHead(next, 0)
			holder.Exec("COMMIT")
			holder = next.Admitted()
			h.AwaitValue(db.Admin, [2]int{1, len(line) - 1 - i}, "SELECT ARRAY[active, waiting] FROM pgslots.queues WHERE queue = $1", s.reports.Name)
		}
		last := db.Wait(s.reports)
		deputy.Exec("SELECT pgslots.set_role_limit($1, 2)", s.reports.Name)
		last.Admitted().Exec("COMMIT")
		holder.Exec("COMMIT")

		db.StaysAtHead(guest, 0)
		h.Expect(keeper, true, "SELECT pgslots.slot_release()")
		guest.Admitted().Exec("COMMIT")
		db.StaysAtHead(paused, 0)
		db.Admin.Exec("SELECT pgslots.resume_queue('paused')")
		paused.Admitted().Exec("COMMIT")
		db.AwaitNoLocks()
	})
}

func TestAnUpgradeKeepsMessages(t *testing.T) {
	fromEachRelease(t, func(t *testing.T, db *h.DB, upgrade func()) {
		s := db.Admin.Exec(`
			SELECT pgslots.batch_set_destination('events', max_count => 2, max_age => '0', max_backlog => 100);
			SELECT pgslots.batch_set_destination('retrying', max_age => '0', retry_delay => '1 ms');
			SELECT pgslots.batch_set_destination('dead', max_age => '0', max_attempts => 1)`)
		s.Exec("SELECT pgslots.batch_enqueue_many('events', '{acked1,acked2,leased1,leased2,waiting1}')")
		s.Exec("SELECT pgslots.batch_enqueue('events', 'waiting2'), pgslots.batch_enqueue('retrying', 'again'), pgslots.batch_enqueue('dead', 'bad')")
		claim := func(consumer, destination, want string) (batch int64) {
			t.Helper()
			h.Await(t, "a batch of "+destination, true, func() bool {
				var got string
				h.Check(t, s.Conn.QueryRow(t.Context(), `SELECT coalesce(min(batch_id), 0), coalesce(string_agg(payload || '/' || attempt, ' '), '')
					FROM pgslots.batch_claim($1, '1 hour', ARRAY[$2])`, consumer, destination).Scan(&batch, &got))
				if batch != 0 {
					h.Equal(t, "the batch of "+destination, got, want)
				}
				return batch != 0
			})
			return batch
		}
		s.Exec("SELECT pgslots.batch_ack($1)", claim("worker", "events", "acked1/1 acked2/1"))
		s.Exec("SELECT pgslots.batch_fail($1, 'later')", claim("worker", "retrying", "again/1"))
		s.Exec("SELECT pgslots.batch_fail($1, 'never')", claim("worker", "dead", "bad/1"))
		leased := claim("slow", "events", "leased1/1 leased2/1")
		const figures = "destination, backlog, retrying, leased, dead_letters"
		h.Equal(t, "what is stored", rowsOf(s, "batch_status", figures), "(dead,0,0,0,1)\n(events,2,0,2,0)\n(retrying,1,1,0,0)")
		state := func() string {
			return strings.Join([]string{
				rowsOf(s, "batch_status", figures+", backlog_bytes"),
				rowsOf(s, "batch_destinations", "destination, max_count, max_bytes, max_age, urgent_priority, max_attempts, max_backlog, retry_delay"),
				rowsOf(s, "batch_dead_letters", "destination, message_id, priority, enqueued_at, died_at, attempts, error, payload"),
				rowsOf(s, "batch_consumers", "consumer, role, alive, batch_id"),
				rowsOf(s, "batch_history", "destination, batch_id, claimed_at, reason, messages, bytes"),
			}, "\n")
		}
		before := state()

		upgrade()
		h.Equal(t, "the batch queue", state(), before)
		s.Exec("SELECT pgslots.batch_enqueue('events', 'new')").Exec("SELECT pgslots.batch_sweep()")
		s.Exec("SELECT pgslots.batch_heartbeat($1)", leased)
		s.Exec("SELECT pgslots.batch_ack($1)", claim("worker", "events", "waiting1/1 waiting2/1"))
		s.Exec("SELECT pgslots.batch_ack($1)", claim("worker", "events", "new/1"))
		s.Exec("SELECT pgslots.batch_release($1, '0')", leased)
		h.Expect(s, 2, "SELECT pgslots.batch_ack($1)", claim("worker", "events", "leased1/1 leased2/1"))
		s.Exec("SELECT pgslots.batch_ack($1)", claim("worker", "retrying", "again/2"))
		s.Exec("SELECT pgslots.batch_replay('dead')")
		s.Exec("SELECT pgslots.batch_ack($1)", claim("worker", "dead", "bad/1"))
		h.Equal(t, "what is left", rowsOf(s, "batch_status", figures), "(dead,0,0,0,0)\n(events,0,0,0,0)\n(retrying,0,0,0,0)")
	})
}

// The published copy of the tables is data, and says where and after how many changes it was made.
var unstable = regexp.MustCompile(`(?m)^\\(un)?restrict .*$|IF pgslots\._origin\(\) = .*$`)

// definitions are the lines of a schema dump. Privileges come last and sorted, since a dump has them in the order granted.
func definitions(t *testing.T, dsn string) []string {
	t.Helper()
	var lines, privileges []string
	// A database of a release has this setting, whatever its server has.
	dsn += "&options=-cstandard_conforming_strings%3Don"
	for line := range strings.Lines(unstable.ReplaceAllString(dump(t, dsn, "--schema-only"), "")) {
		if strings.HasPrefix(line, "GRANT ") || strings.HasPrefix(line, "REVOKE ") {
			privileges = append(privileges, line)
		} else {
			lines = append(lines, line)
		}
	}
	slices.Sort(privileges)
	return append(append(lines, privileges...), "the end")
}

func expectSameDefinitions(t *testing.T, gotDSN, wantDSN string) {
	t.Helper()
	got, want := definitions(t, gotDSN), definitions(t, wantDSN)
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("after:\n%sgot:\n%s\nwant:\n%s", strings.Join(got[max(0, i-5):i], ""), got[i], want[i])
		}
	}
}

func TestAnUpgradeEqualsAFreshInstall(t *testing.T) {
	fromEachRelease(t, func(t *testing.T, db *h.DB, upgrade func()) {
		s := hire(db)
		fresh := h.NewDB(t)
		furnish(db, s)
		furnish(fresh, s)
		upgrade()
		expectSameDefinitions(t, db.DSN, fresh.DSN)
	})
}

func TestWhatWasRevokedFromPublicStaysRevoked(t *testing.T) {
	fromEachRelease(t, func(_ *testing.T, db *h.DB, upgrade func()) {
		app, stranger := db.LimitedRole(1), db.Role("stranger")
		db.Admin.Exec(`REVOKE ALL ON SCHEMA pgslots FROM PUBLIC; REVOKE ALL ON ALL TABLES IN SCHEMA pgslots FROM PUBLIC;
			REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgslots, public FROM PUBLIC;
			GRANT USAGE ON SCHEMA pgslots TO ` + app.Name + `; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgslots, public TO ` + app.Name)
		for _, again := range []func(){upgrade, func() { db.Upgrade() }} {
			again()
			h.Expect(db.Admin, false, `SELECT has_schema_privilege('public', 'pgslots', 'USAGE')
				OR has_table_privilege('public', 'pgslots.tickets', 'SELECT') OR has_table_privilege('public', 'pgslots.batch_status', 'SELECT')
				OR EXISTS (SELECT FROM pg_proc WHERE proname IN ('slot_acquire', 'slot_hold') AND has_function_privilege('public', oid, 'EXECUTE'))`)
			db.Connect(stranger).Fails("42501", "SELECT slot_acquire()")
			holder, waiter := db.Hold(app), db.Wait(app)
			holder.Exec("COMMIT")
			waiter.Admitted().Exec("COMMIT")
		}
	})
}

func TestAnotherTernUsersLockIsNoObstacle(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	// The key that tern takes while it migrates, whatever its version table.
	db.Admin.Exec("SELECT pg_advisory_lock(9628173550095224)")
	h.Equal(t, "version", db.Upgrade().To, schema.Latest)
}
