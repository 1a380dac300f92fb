package cli_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func TestKeysParentsAndConditionsFromTheCommandLine(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	succeed(db, "queue", "create", "total", "1")
	h.Contains(t, succeed(db, "limit", role.Name, "4", "--key-limit", "2", "--max-waiting", "9", "--parent", "total").Stdout,
		"key from pgslots.key, key limit 2, parent total.")
	h.Contains(t, succeed(db, "queue", "bind", "total", role.Name, "--when", "Application_Name = nightly*").Stdout, "when application_name=nightly*.")
	for want, args := range map[string][]string{
		"SETTING=PATTERN":   {"queue", "bind", "total", role.Name, "--when", "nightly"},
		"--parent is empty": {"queue", "alter", role.Name, "--parent", ""},
		"is the parent of":  {"queue", "drop", "total"},
		"whole number":      {"limit", role.Name, "4", "--key-limit", "two"},
		"with a dot":        {"limit", role.Name, "9", "--key-from", "tenant"},
	} {
		h.Contains(t, run(db, args...).Stderr, want)
	}

	holder := db.Connect(role).Exec("SET pgslots.key = E'acme\\033[2J'").Exec(h.Acquire)
	job := h.Start(t, h.CLI(t, nil, "run", "--dsn", role.DSN, "--key", "globex", "--", "true"))
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pgslots.tickets WHERE key = 'globex' AND state = 'waiting'")
	h.Contains(t, succeed(db, "status").Stdout, `acme\x1b[2J`, "globex", "(when application_name=nightly*)", "parent total")
	h.Contains(t, strings.Join(strings.Fields(succeed(db, "status", "--json").Stdout), " "),
		`"key": "globex"`, `"key_limit": 2`, `"parent": "total"`, `"pattern": "nightly*"`)
	h.Contains(t, run(db, "drain", "total", "--timeout", "1ms").Stdout, fmt.Sprint(holder.PID))
	holder.Exec("COMMIT")
	h.Equal(t, "the job's exit code", job.ExitCode(), 0)

	h.Contains(t, succeed(db, "queue", "unbind", role.Name).Stdout, "still uses queue total when")
	succeed(db, "queue", "unbind", role.Name, "--when", "application_name=nightly*")
	succeed(db, "queue", "alter", role.Name, "--key-limit", "NONE", "--key-from", "none", "--parent", "none")
	h.Expect(db.Admin, "4 -1 0", "SELECT concat_ws(' ', active_limit, key_from, key_limit, parent, (SELECT count(*) FROM pgslots.bindings)) FROM pgslots.queues WHERE queue = $1", role.Name)
}

func TestAGivenKeyWinsOverTheApplicationName(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	db.Admin.Exec("CREATE TABLE events (name text); GRANT ALL ON events TO PUBLIC")
	succeed(db, "limit", role.Name, "0", "--key-from", "application_name", "--max-waiting", "9")
	succeed(db, "batch", "set", "events", "--max-age", "0")
	succeed(db, "batch", "grant", "events", role.Name, "--consume")
	db.Admin.Exec(`SELECT pgslots.batch_enqueue('events', '{"name": "login"}')`)
	plan := planFile(t, "query: SELECT name FROM events")
	for _, args := range [][]string{
		{"run", "--key", "run", "--", "true"},
		{"load", plan, "--key", "load"},
		{"batch", "work", "events", "--table", "events", "--key", "work"},
		{"run", "--", "true"},
	} {
		h.Start(t, h.CLI(t, []string{"PGSLOTS_DSN=" + role.DSN, "PGAPPNAME=cron"}, args...))
	}
	h.AwaitValue(db.Admin, "cron load run work", "SELECT coalesce(string_agg(key, ' ' ORDER BY key), '') FROM pgslots.tickets")
}

func TestAPolicyWithKeysParentsAndConditions(t *testing.T) {
	db := ownRoles(t, "app")
	const policy = `
roles:
  app:
    active_limit: 8
    key_from: App.Tenant
    key_max_waiting: 5
    parent: "null"
    when:
      application_name=worker*: bulk
      "pgslots.tag.job=a: b": bulk
queues:
  bulk: {active_limit: 2, key_limit: 1, key_from: none, parent: "null"}
  "null": {active_limit: 10}
`
	first := apply(t, db, policy)
	h.Equal(t, "warnings", first.Stderr, "")
	h.Contains(t, first.Stdout, "+ queue app: key_from app.tenant\n", "+ queue bulk: parent null\n", "+ role app: when application_name=worker* queue bulk\n")
	h.Equal(t, "applying it again", apply(t, db, policy).Stdout, "No changes.\n")
	h.Contains(t, exportAppliesWithNoChange(t, db), `parent: "null"`, "application_name=worker*: bulk")

	const swapped = "roles: {app: {active_limit: 8}}\nqueues: {\"null\": {parent: bulk}, bulk: {active_limit: 2}}"
	h.Contains(t, apply(t, db, swapped).Stderr, "line 2", "cycle")
	h.Contains(t, apply(t, db, swapped, "--prune").Stdout, "~ queue null: parent none -> bulk", "- role app: when", "key_from app.tenant -> none", "Applied")
	const raised = "queues: {all: {active_limit: 9}, bulk: {parent: all}}"
	h.Contains(t, apply(t, db, raised, "--prune").Stdout, "- queue null", "~ queue bulk: parent none -> all", "Applied")
	h.Contains(t, apply(t, db, "queues: {}", "--prune").Stdout, "- queue bulk", "Applied")
}

func TestExportLeavesOutAnImpliedKeySetting(t *testing.T) {
	db := ownRoles(t, "app")
	succeed(db, "limit", "app", "4", "--key-limit", "2")
	succeed(db, "queue", "create", "bounded", "4", "--key-max-waiting", "0")
	succeed(db, "queue", "create", "given", "4", "--key-from", "pgslots.key")
	succeed(db, "queue", "create", "tenants", "4", "--key-from", "app.tenant", "--key-limit", "2")
	exported := exportAppliesWithNoChange(t, db)
	h.Equal(t, "key settings in\n"+exported, strings.Count(exported, "key_from"), 2)

	// In another database the file means the same, and there too the keys go with their bounds.
	other := h.NewDBOn(t, &pgtest.Server{DSN: db.DSN})
	h.Contains(t, apply(t, other, exported).Stdout, "Applied")
	const keyed = "SELECT string_agg(queue || '=' || key_from, ' ' ORDER BY queue) FROM pgslots.queues"
	h.Expect(other.Admin, "app=pgslots.key bounded=pgslots.key given=pgslots.key tenants=app.tenant", keyed)
	succeed(other, "queue", "alter", "app", "--key-limit", "none")
	succeed(other, "queue", "alter", "bounded", "--key-max-waiting", "none")
	h.Expect(other.Admin, "given=pgslots.key tenants=app.tenant", keyed)
}

func TestTheTenantsDemoComparesTwoSetUps(t *testing.T) {
	t.Parallel()
	out := h.Succeed(t, h.CLI(t, nil, "demo", "--tenants", "--dsn", h.Server.DSN, "--duration", "150ms", "--reporters", "6")).Stdout
	h.Contains(t, out, "quiet p50", "slot time", "no keys  ", "with keys  ")
}
