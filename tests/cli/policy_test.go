package cli_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// ownRoles gives a test a server to itself, since an export lists the server's roles.
func ownRoles(t *testing.T, roles ...string) *h.DB {
	t.Helper()
	t.Parallel()
	db := h.NewDBOn(t, h.OwnServer(t))
	for _, role := range roles {
		db.Admin.Exec("CREATE ROLE " + h.Ident(role) + " LOGIN PASSWORD 'secret'")
	}
	return db
}

func apply(t *testing.T, db *h.DB, policy string, flags ...string) h.Output {
	t.Helper()
	return run(db, append([]string{"apply", writeFile(t, "policy.yaml", policy)}, flags...)...)
}

func exportAppliesWithNoChange(t *testing.T, db *h.DB) string {
	t.Helper()
	exported := succeed(db, "export").Stdout
	h.Equal(t, "applying\n"+exported, apply(t, db, exported, "--prune"), h.Output{Stdout: "No changes.\n"})
	return exported
}

func TestTheExamplePolicy(t *testing.T) {
	db := ownRoles(t, "web_production", "management_reports", "power_users")
	example, err := filepath.Abs("../../examples/policy.yaml")
	h.Check(t, err)
	before := succeed(db, "export").Stdout
	dry := succeed(db, "apply", example, "--dry-run").Stdout
	h.Contains(t, dry, "~ role power_users: connection_limit none -> 10\n", "+ queue management_reports: queue_timeout 5min\n")
	h.Equal(t, "after a dry run", succeed(db, "export").Stdout, before)
	h.Equal(t, "the real run", succeed(db, "apply", example), h.Output{Stdout: strings.Replace(dry, "A dry run: nothing was changed", "Applied", 1)})

	for role, want := range map[string]string{
		"web_production": "20 20 0 0 1s 1MB", "management_reports": "50 4 300 5min 30s 64MB", "power_users": "10 2 0 0 30s 256MB",
	} {
		h.Expect(h.Connect(t, db.DSN+"&password=secret&user="+role), want, `SELECT concat_ws(' ', rolconnlimit, active_limit, extract(epoch FROM queue_timeout)::integer,
			current_setting('statement_timeout'), current_setting('deadlock_timeout'), current_setting('work_mem'))
			FROM pgslots.queues JOIN pg_roles ON rolname = own_role WHERE rolname = current_user`)
	}
	exportAppliesWithNoChange(t, db)

	text, err := os.ReadFile(example)
	h.Check(t, err)
	typed := "\ufeff" + strings.NewReplacer("\n", "\r\n", "timeout: 5min", "timeout: 5m", "64MB", "64 mb", "30s", "30 Seconds", "none", "0",
		"active_limit", "Active_Limit", "work_mem", "WORK_MEM", ": 20", `: "20"`).Replace(string(text))
	h.Equal(t, "the same, as someone else types it", apply(t, db, typed), h.Output{Stdout: "No changes.\n"})
}

func TestApplyRemovesOnlyWhenAskedAndExportRoundTrips(t *testing.T) {
	odd := `it's "odd"; --: #`
	db := ownRoles(t, "web", "analysts", "null", "007", odd)
	db.Admin.Exec("ALTER ROLE web IN DATABASE " + db.Name + " SET work_mem = '2MB'")
	out := apply(t, db, `
queues:
  exports: {active_limit: 2, max_waiting: 5, idle_timeout: 1.5s, granted_to: [web, public]}
roles:
  web: {settings: {work_mem: 8MB, search_path: [$user, "My, Schema"], app.note: "a'; b\n", DateStyle: "ISO, DMY", application_name: ""}}
  analysts: {queue: exports}
  "null": &observed {active_limit: 1, observe: yes, granted_to: web}
  007: {queue: "null"}
  'it''s "odd"; --: #': {<<: *observed, active_limit: none}
destinations:
  events: {max_count: 10, max_bytes: 2 MiB, max_age: 1 day, max_backlog: none}
`)
	h.Equal(t, "errors", out.Stderr, "")
	h.Expect(h.Connect(t, db.DSN+"&password=secret&user=web"), `8MB|"$user", "My, Schema"|a'; b`+"\n|ISO, DMY",
		"SELECT string_agg(current_setting(name), '|') FROM unnest('{work_mem,search_path,app.note,datestyle}'::text[]) name")
	h.Expect(db.Admin, "{007,\"null\"} {web} t", "SELECT concat_ws(' ', roles, granted_to, observe) FROM pgslots.queues WHERE queue = 'null'")
	whole := exportAppliesWithNoChange(t, db)
	h.Contains(t, whole, "max_bytes: 2MiB", "max_age: 24h", "idle_timeout: 1500ms")

	const little = "queues: {exports: {granted_to: web}}\nroles: {web: {settings: {work_mem: 8MB}}, analysts: }"
	h.Equal(t, "without --prune", apply(t, db, little).Stdout, "No changes.\n")
	h.Contains(t, apply(t, db, little, "--prune").Stdout, "- role web: search_path", "- queue exports: granted_to public",
		"- role analysts: queue exports", "- queue null", "- destination events")
	h.Expect(db.Admin, "exports 2 {} {web}", "SELECT string_agg(concat_ws(' ', queue, active_limit, roles, granted_to), ';') FROM pgslots.queues")
	h.Equal(t, "going back", apply(t, db, whole).Stderr, "")
	h.Equal(t, "the export", succeed(db, "export").Stdout, whole)
}

func TestPruneReturnsWhatIsLeftOutToItsDefault(t *testing.T) {
	db := ownRoles(t, "web", "unbound", "unlisted")
	db.Admin.Exec("ALTER ROLE unlisted CONNECTION LIMIT 3; ALTER ROLE unlisted SET work_mem = '2MB'")
	const bare = `
queues: {total: {active_limit: 9}, shared: {active_limit: 2}}
roles: {web: {active_limit: 2}, unbound: {active_limit: 2}}
destinations: {events: }`
	h.Equal(t, "errors", apply(t, db, bare).Code, 0)
	defaults := succeed(db, "export").Stdout

	out := apply(t, db, `
queues:
  shared: &all {active_limit: 2, queue_timeout: 1s, max_waiting: 3, idle_timeout: 2s, observe: true, key_from: app.tenant,
                key_limit: 1, key_max_waiting: 2, parent: total, granted_to: web}
roles:
  web: {<<: *all, connection_limit: 7, when: {application_name=job: shared}, settings: {work_mem: 8MB}}
  unbound: *all
destinations:
  events: {max_count: 7, max_bytes: 1kB, max_age: 7s, urgent_priority: 7, max_attempts: 7, max_backlog: 7, retry_delay: 7s, retry_for: 7s,
           ordered: true, max_in_flight: 7, rate: 7/min, dedup_window: 7s}`)
	h.Equal(t, "errors", out.Stderr, "")
	h.Equal(t, "without --prune", apply(t, db, bare).Stdout, "No changes.\n")
	db.Admin.Exec("SELECT pgslots.unbind_role('unbound')")

	h.Contains(t, apply(t, db, bare, "--prune").Stdout, "~ queue shared: observe true -> false", "~ role web: connection_limit 7 -> none",
		"~ destination events: ordered true -> false")
	h.Equal(t, "the export", succeed(db, "export").Stdout, defaults)
	h.Equal(t, "a repeat", apply(t, db, bare, "--prune").Stdout, "No changes.\n")
}

func TestAPolicyMeansTheSameUnderAwkwardSettings(t *testing.T) {
	db := ownRoles(t, "piña", "NULL")
	const policy = `
roles:
  piña: {active_limit: 1, queue_timeout: 1 day 1500 ms, granted_to: ["NULL"], settings: {search_path: [$user, public], app.path: 'C:\it''s'}}
destinations:
  events: {max_age: 1 day -1h, rate: 1000/h, dedup_window: 36h}`
	h.Equal(t, "exit code", apply(t, db, policy).Code, 0)
	plain := succeed(db, "export").Stdout
	h.Equal(t, "exit code", apply(t, db, "roles: {piña: }", "--prune").Code, 0)
	for _, setting := range h.AwkwardSettings {
		name, value, _ := strings.Cut(setting, "=")
		db.Admin.Exec(fmt.Sprintf("ALTER DATABASE %s SET %s = '%s'", db.Name, name, value))
	}
	h.Equal(t, "exit code", apply(t, db, policy).Code, 0)
	h.Equal(t, "a repeat", apply(t, db, policy).Stdout, "No changes.\n")
	h.Equal(t, "the export", exportAppliesWithNoChange(t, db), plain)
}

func TestPruneLosesNoMessage(t *testing.T) {
	db := ownRoles(t)
	db.Admin.Exec("SELECT pgslots.create_queue('q', 1), pgslots.batch_set_destination('events'), pgslots.batch_enqueue('events', 'x')")
	before := succeed(db, "export").Stdout
	h.Contains(t, apply(t, db, "queues:", "--prune").Stderr, `"events" still has messages`)
	h.Equal(t, "the database", succeed(db, "export").Stdout, before)
}

func TestSettingsMeanWhatWasTyped(t *testing.T) {
	db := ownRoles(t, "web")
	const stored = "SELECT coalesce(array_to_string(rolconfig, '|'), '') FROM pg_roles WHERE rolname = 'web'"
	for _, c := range []struct{ typed, want string }{
		{`search_path: Sales , "Old ""One""" ,$user`, `search_path=sales, "Old ""One""", "$user"`},
		{`search_path: [Sales, "a, b"]`, `search_path="Sales", "a, b"`},
		{"log_min_duration_statement: none", "log_min_duration_statement=-1"},
		{"temp_file_limit: none", "temp_file_limit=-1"},
		{"lock_timeout: none", "lock_timeout=0"},
		{"statement_timeout: 30", "statement_timeout=30ms"},
	} {
		h.Equal(t, c.typed, apply(t, db, "roles:\n  web:\n    settings:\n      "+c.typed, "--prune").Stderr, "")
		h.Expect(db.Admin, c.want, stored)
		exportAppliesWithNoChange(t, db)
	}

	db.Admin.Exec(`ALTER ROLE web RESET ALL; ALTER ROLE web SET "App.Tenant" = 1`)
	apply(t, db, "roles: {web: {settings: {app.tenant: 2}}}")
	h.Expect(db.Admin, "App.Tenant=2", stored)
	apply(t, db, "roles: {web: }", "--prune")
	h.Expect(db.Admin, "", stored)
}

func TestAWrongPolicyNamesItsLineAndChangesNothing(t *testing.T) {
	db := ownRoles(t, "web", "reports")
	before := succeed(db, "export").Stdout
	const start = "roles:\n  web: {active_limit: 1, connection_limit: 5}\n  reports:\n"
	for policy, want := range map[string][]string{
		"":                                    {"empty"},
		"role:\n  web:":                       {"line 1", `nearest is "roles"`},
		"roles:\n- web":                       {"line 1", "without dashes"},
		start + "    activ_limit: 4":          {"line 4", `nearest is "active_limit"`},
		start + "    work_mem: 4MB":           {"line 4", "goes under settings"},
		start + "    granted_to: [web, null]": {"line 4", "put it in quotes"},
		start + "    settings:\n      search_path: a, 'b'":        {"line 5", "not a list of names"},
		start + "    settings:\n      search_path: a b":           {"line 5", "not a list of names"},
		start + "    max_waiting: 4":                              {"line 3", "needs an active_limit"},
		start + "    active_limit: lots":                          {"line 4", "whole number"},
		start + "    active_limit: 20000":                         {"line 4", "between -1 and 10000"},
		start + "    active_limit:":                               {"line 4", "needs one value"},
		start + "    queue: nowhere":                              {"line 4", `queue "nowhere" does not exist`},
		start + "    connection_limit: -5":                        {"line 4", "invalid connection limit"},
		start + "  reprots: {queue: web}":                         {"line 4", `nearest is "reports"`},
		start + "  web: {}":                                       {"line 4", "already defined"},
		start + "\tqueue: web":                                    {"line 4", "indented with spaces"},
		start + "    queue:\u00a0web\n    observe: true":          {"line 4 has a no-break space"},
		"```yaml\n" + start + "```":                               {"remove the ``` on line 1"},
		start + "queues: {web: {}}":                               {"line 2", "line 4 defines another"},
		start + "destinations:\n  e:\n    max_count: 0":           {"line 6", "at least 1"},
		start + "destinations:\n  e:\n    max_age: none":          {"line 6", "cannot be none"},
		start + "    active_limit: 1\n    queue_timeout: 30":      {"line 5", "needs a unit"},
		start + "    active_limit: 1\n    queue: web":             {"line 5", "keep one"},
		start + "destinations:\n  e:\n    max_bytes: 1,5MB":       {"line 6", "has a comma"},
		start + "destinations:\n  e:\n    max_age: 1,5h":          {"line 6", "has a comma"},
		start + "    settings:\n      work_men: 4MB":              {"line 5", "nearest is work_mem"},
		start + "    settings:\n      work_mem: much":             {"line 5", `invalid value for parameter "work_mem"`},
		start + "    settings:\n      shared_buffers: 1GB":        {"line 5", "restart"},
		start + "    settings:\n      statement_timeout: shortly": {"line 5", "a duration"},
	} {
		out := apply(t, db, policy)
		h.Contains(t, out.Stderr, want...)
		h.Equal(t, policy, fmt.Sprint(out.Code, out.Stdout), "1")
	}
	h.Equal(t, "the database", succeed(db, "export").Stdout, before)
}
