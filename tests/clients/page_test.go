//go:build clients

package clients_test

import (
	"bufio"
	"cmp"
	"os"
	"os/exec"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// PGSLOTS_SCREENSHOTS names a folder for pictures of each state.
func TestThePageInTwoBrowsersAndTimeZones(t *testing.T) {
	t.Parallel()
	chromium, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium"))
	h.Check(t, err)
	firefox, err := exec.LookPath(cmp.Or(os.Getenv("FIREFOX"), "firefox-esr"))
	h.Check(t, err)
	db := h.NewDB(t)
	role, watcher := db.Role("reports"), db.Role("watcher")
	db.Admin.Exec("GRANT pg_read_all_stats TO " + watcher.Name).Exec("GRANT EXECUTE ON FUNCTION pgslots.history_record, pgslots.history_prune TO " + watcher.Name)
	monitor := h.Start(t, h.CLI(t, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", watcher.DSN))
	const name = `"><img src=x onerror=alert(1)> & <script>alert(2)</script>`

	steps := map[string]func(){
		"fill": func() {
			// Two incidents, a few pixels apart.
			db.Admin.Exec(`INSERT INTO pgslots._history_level SELECT date_bin('5 min', now() - interval '6 hours', 'epoch') + n * interval '25 min',
				1, 90000 - n * 30000, 300, 1, 1, 1, 40, $1 FROM generate_series(0, 1) n`, name)
			db.Admin.Exec(`INSERT INTO pgslots._history_ticket
				SELECT l.longest_wait_ms + t.id, l.since, l.since + l.longest_wait_ms * interval '1ms', l.longest_wait_ms + t.id, 1, t.state, l.queue, NULL, 'reports', l.queue,
				       'SELECT ''the runaway ' || l.queue || '''', CASE t.id WHEN 1 THEN '{}' ELSE ARRAY[l.longest_wait_ms + 1] END
				FROM pgslots._history_level l, (VALUES (1, 'active'), (2, 'ended')) t (id, state)`)
			db.Admin.Exec(`INSERT INTO pgslots._history_event VALUES (1, now() - interval '12 hours', 'governor', $1, $1, 'reports', $1, $1)`, name)
			h.Succeed(t, h.CLI(t, nil, "queue", "create", name, "1", "--key-from", "pgslots.key", "--dsn", db.DSN))
			db.Admin.Exec("SELECT pgslots.bind_role($1, $2)", name, role.Name)
			db.Connect(role).Exec("SET pgslots.key = '" + name + "'").Exec(h.Acquire).Exec("SELECT '" + name + "',\n  'a second line, which is far too long for a phone'")
			db.Wait(role)
		},
		"close the database": func() {
			db.Admin.Exec("ALTER ROLE "+watcher.Name+" NOLOGIN").Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1", watcher.Name)
		},
		"open the database": func() { db.Admin.Exec("ALTER ROLE " + watcher.Name + " LOGIN") },
		"stop the monitor":  func() { h.Check(t, monitor.Kill()) },
	}
	browsers := h.Command(t, []string{"CHROMIUM=" + chromium, "FIREFOX=" + firefox, "HOME=" + t.TempDir()}, "node", absolute(t, "testdata/page.js"),
		monitor.AwaitOutput(`Open the page at (\S+)\n`), name, os.Getenv("PGSLOTS_SCREENSHOTS"))
	// Told to end, the script closes its browsers.
	ownShare(browsers).Cancel = func() error { return browsers.Process.Signal(os.Interrupt) }
	var errors h.Transcript
	browsers.Stderr = &errors
	asked, err := browsers.StdoutPipe()
	h.Check(t, err)
	h.Check(t, browsers.Start())
	// The script has the deadlines, since a browser can take minutes on a busy machine.
	for lines := bufio.NewScanner(asked); lines.Scan(); delete(steps, lines.Text()) {
		steps[lines.Text()]()
	}
	if err := browsers.Wait(); err != nil || len(steps) > 0 {
		t.Fatal(err, errors.String())
	}
}
