package cli_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

func run(db *h.DB, args ...string) h.Output {
	db.T.Helper()
	return h.Run(db.T, h.CLI(db.T, []string{"PGSLOTS_DSN=" + db.DSN}, args...))
}

func succeed(db *h.DB, args ...string) h.Output {
	db.T.Helper()
	return h.Succeed(db.T, h.CLI(db.T, nil, append(args, "--dsn", db.DSN)...))
}

func TestFromNothingToALimitAndBack(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	h.Contains(t, succeed(db, "uninstall").Stdout, "Removed")
	h.Contains(t, succeed(db, "uninstall").Stdout, "not installed")
	h.Contains(t, run(db, "status").Stderr, "pgslots migrate")
	h.Contains(t, run(db, "limit", role.Name, "1").Stderr, "pgslots migrate")
	h.Contains(t, succeed(db, "migrate").Stdout, "Installed")
	h.Contains(t, succeed(db, "migrate").Stdout, "up to date")

	h.Equal(t, "warnings", succeed(db, "limit", role.Name, "1").Stderr, "")
	holder, waiter := db.Hold(role), db.Wait(role)
	h.Contains(t, succeed(db, "status").Stdout, role.Name, "waiting #1", strconv.Itoa(holder.PID), strconv.Itoa(waiter.PID))
	h.Contains(t, run(db, "uninstall").Stderr, "--force")

	succeed(db, "disable")
	waiter.Admitted()
	h.Contains(t, succeed(db, "status").Stdout, "Queuing is off")
	succeed(db, "enable")
	waiter = db.Wait(role)
	h.Contains(t, succeed(db, "limit", role.Name, "-1").Stdout, "limit none")
	waiter.Admitted()
	succeed(db, "uninstall", "--force")

	h.Psql(t, db.DSN, h.Succeed(t, h.CLI(t, nil, "migrate", "--print")).Stdout)
	h.Contains(t, succeed(db, "migrate").Stdout, "up to date")
	h.Contains(t, succeed(db, "version").Stdout, fmt.Sprint("schema version ", schema.Latest))
}

func TestQueueCommands(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("analysts")
	db.Admin.Exec("SET IntervalStyle = postgres")
	const state = "SELECT coalesce(min(concat_ws(' ', active_limit, max_waiting, idle_timeout, roles, granted_to)), '') FROM pgslots.queues"
	for _, step := range []struct{ command, want string }{
		{"create help 2 --max-waiting 3 --idle-timeout 2s", "2 3 00:00:02 {} {}"},
		{"alter help --active-limit -1 --max-waiting=-1", "-1 -1 00:00:02 {} {}"},
		{"alter help --idle-timeout NONE", "-1 -1 00:00:00 {} {}"},
		{"bind help " + role.Name, "-1 -1 00:00:00 {" + role.Name + "} {}"},
		{"unbind " + role.Name, "-1 -1 00:00:00 {} {}"},
		{"grant help public", "-1 -1 00:00:00 {} {public}"},
		{"revoke help public", "-1 -1 00:00:00 {} {}"},
		{"drop help", ""},
	} {
		succeed(db, strings.Fields("queue "+step.command)...)
		h.Equal(t, step.command, h.Value[string](db.Admin, state), step.want)
	}
	h.Contains(t, succeed(db, "queue", "list").Stdout, "No queues yet")
}

func TestDurationsAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	for _, typed := range []string{"5m", "5min", "5 min", "5 Minutes", " 300s ", "4m60s", "00:05:00", "300000ms"} {
		h.Contains(t, succeed(db, "queue", "create", typed, "1", "--queue-timeout", typed).Stdout, "queue timeout 5m,")
	}
}

func TestBadInputNamesTheCause(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	for _, c := range []struct {
		command string
		code    int
		says    string
	}{
		{"limit ROLE -2", 1, "between -1 and 10000"},
		{"limit ROLE 10001", 1, "between -1 and 10000"},
		{"limit ROLE four", 2, "whole number"},
		{"limit ROLE", 2, "pgslots limit ROLE N"},
		{"limit nobody 1", 1, `role "nobody" does not exist`},
		{"limit ROLE 1 --queue-timeout 30", 2, "30s"},
		{"limit ROLE 1 --queue-timeout soon", 2, "--queue-timeout"},
		{"limit ROLE 1 --queue-timeout -5s", 1, "negative"},
		{"limit ROLE 1 --timeout 5s", 2, "timeout"},
		{"limit ROLE 1 --dsn=", 2, "--dsn is empty"},
		{"queue alter ROLE", 2, "at least one setting"},
		{"queue drop missing", 1, `queue "missing" does not exist`},
		{"staus", 2, `"status"`},
	} {
		out := run(db, strings.Fields(strings.ReplaceAll(c.command, "ROLE", role.Name))...)
		h.Contains(t, out.Stderr, c.says)
		h.Equal(t, c.command, out.Code, c.code)
	}
	h.Expect(db.Admin, 4, "SELECT active_limit FROM pgslots.queues")
}

func TestStatusAsJSON(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	compact := func(dsn string) string {
		text, err := json.Marshal(json.RawMessage(h.Succeed(t, h.CLI(t, nil, "status", "--json", "--dsn", dsn)).Stdout))
		h.Check(t, err)
		return string(text)
	}
	h.Equal(t, "empty status", compact(db.DSN), `{"enabled":true,"queues":[],"tickets":[],"bypassers":[],"bindings":[],"blocking":[]}`)
	role := db.Role("reports")
	succeed(db, "limit", role.Name, "1", "--queue-timeout", "5m")
	holder, waiter := db.Hold(role), db.Wait(role)
	h.Equal(t, "a stranger's status", compact(db.Role("stranger").DSN), fmt.Sprintf(`{"enabled":true,"queues":[{"queue":"%s",`+
		`"active_limit":1,"active":1,"waiting":1,"queue_timeout_ms":300000,"max_waiting":-1,"idle_timeout_ms":0,"roles":["%[1]s"],"granted_to":[],"own_role":%[1]q,"observe":false,"would_wait":0,"paused":false,"rejecting":false,`+
		`"key_from":null,"key_limit":-1,"key_max_waiting":-1,"parent":null,"effective_limit":1,"governor_pid":null,"slower_than_ms":0,"server_wide":false,"active_elsewhere":0}],`+
		`"tickets":[{"queue":"%[1]s","pid":%d,"role":"%[1]s","state":"active","position":null,"weight":1,"since":null,"idle_since":null,"application_name":"","query":null,"lanes":[],"would_wait":false,"key":null},`+
		`{"queue":"%[1]s","pid":%[3]d,"role":"%[1]s","state":"waiting","position":1,"weight":1,"since":null,"idle_since":null,"application_name":"","query":null,"lanes":[],"would_wait":false,"key":null}],`+
		`"bypassers":[],"bindings":[{"role":"%[1]s","queue":"%[1]s","setting":null,"pattern":null}],"blocking":[]}`,
		role.Name, holder.PID, waiter.PID))
	h.Equal(t, "times shown to a superuser", len(regexp.MustCompile(`since":"\d{4}-[^"]+Z"`).FindAllString(compact(db.DSN), -1)), 3)
}

func TestNamesAndQueriesCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("red\x1b[31m\nline")
	out := succeed(db, "limit", role.Name, "1")
	db.Hold(role).Exec("SELECT '\x1b[2J'")
	status := succeed(db, "status").Stdout
	h.Contains(t, status, `red\x1b[31m\nline`, `\x1b[2J`)
	all := out.Stdout + out.Stderr + status + run(db, "queue", "drop", "\x1b[2J").Stderr
	h.Equal(t, "has an escape character", strings.Contains(all, "\x1b"), false)
}

func TestWhereTheConnectionComesFrom(t *testing.T) {
	t.Parallel()
	var dbs [4]*h.DB
	for i := range dbs {
		dbs[i] = h.NewDB(t)
		dbs[i].Admin.Exec("SELECT pgslots.create_queue(current_database(), 1)")
	}
	last := h.Config(t, dbs[3].DSN)
	passwords := filepath.Join(t.TempDir(), "pgpass")
	h.Check(t, os.WriteFile(passwords, []byte("*:*:*:*:"+last.Password+"\n"), 0o600))
	env := []string{
		"PGSLOTS_DSN=" + dbs[1].DSN, "DATABASE_URL=" + dbs[2].DSN,
		"PGHOST=" + last.Host, fmt.Sprint("PGPORT=", last.Port), "PGUSER=" + last.User, "PGDATABASE=" + last.Database, "PGPASSFILE=" + passwords,
	}
	h.Contains(t, h.Succeed(t, h.CLI(t, env, "--dsn", dbs[0].DSN, "status")).Stdout, dbs[0].Name)
	for i := range 3 {
		h.Contains(t, h.Succeed(t, h.CLI(t, env[i:], "status")).Stdout, dbs[i+1].Name)
	}
}

func TestNoErrorShowsAPassword(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	config := h.Config(t, db.DSN)
	address := fmt.Sprintf("%s:%d", config.Host, config.Port)
	wrongPassword := "postgres://nobody:hunter2@" + address
	for _, args := range [][]string{
		{"status", "--dsn", wrongPassword},
		{"status", "--dsn", "postgres://nobody:hunter2/x@" + address},
		{"status", "--dsn", "postgres://nobody:hunter2%zz@" + address},
		{"status", "--dsn", "password='hunter2"},
		{"demo", "--dsn", "password=hunter2 port=x"},
		{"migrate", wrongPassword},
		{wrongPassword},
		{"help", wrongPassword},
	} {
		out := run(db, args...)
		if out.Code == 0 || strings.Contains(out.Stdout+out.Stderr, "hunter2") {
			t.Errorf("%q gave %+v", args, out)
		}
	}
}
