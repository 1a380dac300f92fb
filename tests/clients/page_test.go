//go:build clients

package clients_test

import (
	"cmp"
	"os"
	"os/exec"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// PGSLOTS_SCREENSHOTS names a folder for pictures of each state.
func TestThePageInABrowser(t *testing.T) {
	t.Parallel()
	chromium, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium"))
	h.Check(t, err)
	db := h.NewDB(t)
	role, watcher := db.Role("reports"), db.Role("watcher")
	db.Admin.Exec("GRANT pg_read_all_stats TO " + watcher.Name).Exec("GRANT EXECUTE ON FUNCTION pgslots.history_record, pgslots.history_prune TO " + watcher.Name)
	monitor := h.Start(t, h.CLI(t, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", watcher.DSN))
	const name = `"><img src=x onerror=alert(1)> & <script>alert(2)</script>`
	browser := h.Start(t, h.Command(t, []string{"CHROMIUM=" + chromium}, "node", absolute(t, "testdata/page.js"),
		monitor.AwaitOutput(`Open the page at (\S+)\n`), name, os.Getenv("PGSLOTS_SCREENSHOTS")))

	browser.AwaitOutput("step fill")
	db.Admin.Exec(`INSERT INTO pgslots._history_level VALUES (date_bin('5 min', now() - interval '6 hours', 'epoch'), 1, 90000, 300, 1, 1, 1, 40, $1)`, name)
	db.Admin.Exec(`INSERT INTO pgslots._history_ticket
		SELECT t.id, l.since, l.since + '90s', t.pid, 1, t.state, l.queue, NULL, 'reports', l.queue, 'SELECT ''the runaway ' || l.queue || '''', t.holders
		FROM pgslots._history_level l, (VALUES (1, 4711, 'active', '{}'::bigint[]), (2, 4712, 'admitted', '{1}')) t (id, pid, state, holders)`)
	h.Succeed(t, h.CLI(t, nil, "queue", "create", name, "1", "--key-from", "pgslots.key", "--dsn", db.DSN))
	db.Admin.Exec("SELECT pgslots.bind_role($1, $2)", name, role.Name)
	db.Connect(role).Exec("SET pgslots.key = '" + name + "'").Exec(h.Acquire).Exec("SELECT '" + name + "'")
	db.Wait(role)

	browser.AwaitOutput("step close the database")
	db.Admin.Exec("ALTER ROLE "+watcher.Name+" NOLOGIN").Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1", watcher.Name)
	browser.AwaitOutput("step open the database")
	db.Admin.Exec("ALTER ROLE " + watcher.Name + " LOGIN")
	browser.AwaitOutput("step stop the monitor")
	h.Check(t, monitor.Kill())
	if browser.ExitCode() != 0 {
		t.Fatal(browser.Output.String())
	}
}
