package cli_test

import (
	"io"
	"path/filepath"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// migration is psql under "run --weight all".
type migration struct {
	*h.Daemon
	db    *h.DB
	input io.WriteCloser
}

func startMigration(db *h.DB, runDSN, ownDSN string, flags ...string) migration {
	db.T.Helper()
	cmd := h.CLI(db.T, nil, append(append([]string{"run", "--dsn", runDSN, "--weight", "all"}, flags...),
		"--", filepath.Join(h.Binaries(db.T), "psql"), "-XqAt", "--set=ON_ERROR_STOP=1", "-c", `\echo started`, "-f-", ownDSN)...)
	input, err := cmd.StdinPipe()
	h.Check(db.T, err)
	return migration{h.Start(db.T, cmd), db, input}
}

func (m migration) send(sql string) {
	m.db.T.Helper()
	_, err := io.WriteString(m.input, sql+"\n")
	h.Check(m.db.T, err)
}

func (m migration) finish() {
	m.db.T.Helper()
	h.Check(m.db.T, m.input.Close())
	code := m.ExitCode()
	h.Equal(m.db.T, m.Output.String(), code, 0)
}

func awaitClosed(db *h.DB) {
	db.T.Helper()
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE application_name = 'pgslots')")
}

func TestRunWithAllWaitsForTheWorkAndKeepsItOut(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		// Both use the queue "app", whose limit starts as 2.
		setUp, meanwhile, closes string
	}{
		"a raised limit":  {meanwhile: "alter_queue('app', 9)"},
		"a lowered limit": {meanwhile: "alter_queue('app', 1)"},
		"keys":            {setUp: `configure_queue('app', '{"key_limit": 1}')`},
		"a child":         {setUp: `configure_queue('app', '{"parent": "top", "active_limit": -1}')`},
		"a parent":        {setUp: `configure_queue('app', '{"parent": "top"}')`, closes: "top"},
		"a governor":      {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			role, sibling := db.Role("app"), db.Role("sibling")
			db.Admin.Exec(`SELECT pgslots.create_queue('top', 3), pgslots.create_queue('app', 2), pgslots.bind_role('app', $1),
				pgslots.grant_queue('top', $1), pgslots.bind_role('top', $2)`, role.Name, sibling.Name)
			if test.setUp != "" {
				db.Admin.Exec("SELECT pgslots." + test.setUp)
			}
			if name == "a governor" {
				h.Start(t, h.CLI(t, nil, "govern", "app", "--signal", "SELECT 1", "--below", "0", "--dsn", db.DSN))
				h.AwaitValue(db.Admin, 1, "SELECT effective_limit FROM pgslots.queues WHERE queue = 'app'")
			}
			holder, newcomer := db.Hold(role), db.Connect(role).Exec("SET pgslots.key = 'another'")
			var flags []string
			if test.closes != "" {
				flags = []string{"--queue", test.closes}
			}
			m := startMigration(db, role.DSN, role.DSN, flags...)
			awaitClosed(db)
			h.Expect(newcomer, false, "SELECT slot_try_acquire()")
			h.Expect(db.Connect(sibling), test.closes == "", "SELECT slot_try_acquire()")
			waiter := db.WaitIn(newcomer, h.Acquire)
			if test.meanwhile != "" {
				db.Admin.Exec("SELECT pgslots." + test.meanwhile)
			}
			db.StaysAtHead(waiter, 0)
			h.Equal(t, "the command's output while a holder is left", m.Output.String(), "")

			holder.Exec("COMMIT")
			m.send(h.Acquire + "; SELECT 'migrated', count(*) FROM pgslots.bypassers; COMMIT;")
			m.AwaitOutput(`migrated\|0`)
			db.StaysAtHead(waiter, 0)
			m.finish()
			waiter.Admitted()
		})
	}
}

func TestRunWithAllLetsItsCommandInByEveryRoute(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE orders (id int); GRANT CREATE ON SCHEMA public TO PUBLIC; ALTER TABLE orders OWNER TO " + role.Name)
	proxied := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)
	routes := []string{proxied + " application_name=its_own"}
	if pooled := h.Route(t, role.DSN); pooled != role.DSN {
		routes = append(routes, h.PgBouncer(t, role.DSN, "transaction", 4))
	}
	for _, dsn := range routes {
		m := startMigration(db, dsn, dsn)
		m.AwaitOutput("started")
		request := db.WaitIn(h.Connect(t, proxied), "TABLE orders")
		// This one's snapshot would keep the index build waiting, for as long as the build kept it waiting.
		plain := db.Wait(role)
		m.send("CREATE INDEX CONCURRENTLY ON orders (id); " + h.Acquire + "; TRUNCATE orders; COMMIT; SELECT 'migrated';")
		plain.Refused("40P01")
		m.AwaitOutput("migrated")
		h.Equal(t, "the request's end", len(request.Result), 0)
		m.finish()
		request.Admitted()
	}

	// Quick statements take no slot here, and so go on.
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"slower_than": "10s"}')`, role.Name)
	client := h.Connect(t, proxied)
	h.Await(t, "passing with no slot", true, func() bool {
		return h.Value[bool](client, "SELECT count(*) = 0 AND coalesce(current_setting('pgslots.admission', true), '') = '' FROM orders")
	})
	m := startMigration(db, proxied, proxied)
	m.send("ALTER TABLE orders ADD note text; SELECT 'migrated';")
	m.AwaitOutput("migrated")
	h.Value[bool](client, "SELECT count(*) = 0 AND coalesce(current_setting('pgslots.admission', true), '') = '' FROM orders")
	m.finish()
}

func TestRunWithAllGivesUpTakesTurnsAndLeavesNothing(t *testing.T) {
	db := cronDB(t)
	holder := h.Connect(t, db.DSN).Exec("SELECT pgslots.alter_queue('cron', idle_timeout => '0')").Exec("BEGIN; SELECT slot_acquire('cron')")
	late := startRun(db, "echo never", "--weight", "all", "--timeout", "1ms")
	h.Equal(t, "after a timeout", late.ExitCode(), 125)
	h.Contains(t, late.Output.String(), "every slot", "1 still holding")
	holder.Exec("COMMIT")

	first := startRun(db, h.CLI(t, nil).Path+` run --queue cron --weight all -- echo "nested $PGSLOTS_PASS" && exec sleep 600`, "--weight", "all")
	pass := first.AwaitOutput(`nested (\S+)\n`)
	second := startRun(db, "echo second; exec sleep 600", "--weight", "all")
	h.AwaitValue(db.Admin, 1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE '%_hold_all(%' AND application_name = 'pgslots'`)
	holder.Exec("SET pgslots.pass = '" + pass + "'")
	h.Expect(holder, true, "SELECT slot_try_acquire('cron')")
	h.Equal(t, "the second's output so far", second.Output.String(), "")
	db.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pgslots.tickets")
	h.Equal(t, "after losing the queue", first.ExitCode(), 125)
	second.AwaitOutput("second")
	h.Expect(holder, false, "SELECT slot_try_acquire('cron')")
	h.Check(t, second.Kill())
	db.AwaitNoLocks()

	h.Contains(t, run(db, "run", "--weight", "all", "--", "true").Stderr, "no limit is in force")
	h.Equal(t, "a wrong weight", run(db, "run", "--weight", "most", "--", "true").Code, 2)
	h.Equal(t, "with a key", run(db, "run", "--weight", "all", "--key", "k", "--", "true").Code, 2)
}
