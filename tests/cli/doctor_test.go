package cli_test

import (
	"encoding/json"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// diagnose checks the doctor's verdicts other than ok, and that it fails for a fault alone.
func diagnose(t *testing.T, dsn, want string) {
	t.Helper()
	out := h.Run(t, h.CLI(t, nil, "doctor", "--json", "--older-than", "1ms", "--dsn", dsn))
	var report struct {
		Checks []struct {
			Check, Level string
			Findings     []struct{ Problem, Cure string }
		}
	}
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil {
		t.Fatal(out)
	}
	var verdicts []string
	for _, c := range report.Checks {
		if c.Level != "ok" {
			verdicts = append(verdicts, c.Check+" "+c.Level)
			h.Equal(t, c.Check+" has a problem and a cure", c.Findings[0].Problem != "" && c.Findings[0].Cure != "", true)
		}
	}
	h.Equal(t, out.Stdout, strings.Join(verdicts, ", "), want)
	h.Equal(t, "failed", out.Code == 1, strings.Contains(want, "fault"))
}

func TestDoctorFindsEachMistakeInTheSetUp(t *testing.T) {
	db := ownRoles(t, "web", "gone")
	db.Admin.Exec("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC; SELECT pgslots.set_role_limit('web', 4, '1min', 10)")
	diagnose(t, db.DSN, "")
	for _, c := range []struct{ mistake, cure, want string }{
		{"UPDATE pgslots.schema_version SET version = version + 1", "UPDATE pgslots.schema_version SET version = version - 1", "schema_version fault"},
		{"SELECT pgslots.set_enabled(false)", "SELECT pgslots.set_enabled(true)", "in_force warning"},
		{"SELECT pgslots.create_queue('a', 10000), pgslots.create_queue('b', 10000)", "SELECT pgslots.drop_queue('a'), pgslots.drop_queue('b')", "lock_table fault"},
		{"SELECT pgslots.alter_queue('web', max_waiting => 295)", "SELECT pgslots.alter_queue('web', max_waiting => 10)", "connections fault"},
		{"SELECT pgslots.alter_queue('web', 150, max_waiting => -1)", "ALTER ROLE web CONNECTION LIMIT 20", "connections fault"},
		{"ALTER FUNCTION pgslots._await OWNER TO web", "ALTER FUNCTION pgslots._await OWNER TO postgres", "deadlock_timeout warning"},
		{"SELECT pg_advisory_lock(x'7073200000010001'::bigint)", "SELECT pg_advisory_unlock_all()", "foreign_locks fault"},
		{"SELECT pg_advisory_lock(x'7073000000000007'::bigint)", "SELECT pg_advisory_unlock_all()", "foreign_locks fault"},
		{"SELECT pgslots.set_role_limit('gone', 1); DROP ROLE gone", "SELECT pgslots.drop_queue('gone')", "dropped_roles warning"},
		{"GRANT CONNECT ON DATABASE postgres TO web", "REVOKE CONNECT ON DATABASE postgres FROM web", "other_databases warning"},
		{"ALTER DATABASE " + db.Name + " SET statement_timeout = 60000", "ALTER ROLE web SET statement_timeout = '61s'", "statement_timeout warning"},
		{"SELECT pgslots.batch_set_destination('e')", "SELECT pgslots.batch_drop_destination('e')", "consumers warning"},
	} {
		db.Admin.Exec(c.mistake)
		diagnose(t, db.DSN, c.want)
		db.Admin.Exec(c.cure)
		diagnose(t, db.DSN, "")
	}
	diagnose(t, db.DSN+"&user=web&password=secret", "visibility warning")
	db.Admin.Exec("SELECT pgslots.batch_set_destination('e'), pgslots.batch_enqueue('e', 'x')")
	diagnose(t, db.DSN, "consumers fault")
	h.Contains(t, run(db, "doctor").Stdout, "fault    consumers\n", "cure: Start a worker")
	succeed(db, "uninstall", "--force")
	diagnose(t, db.DSN, "schema_version fault")
}

func TestDoctorFindsWhoIsInTheWay(t *testing.T) {
	db := ownRoles(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC; CREATE TABLE t (id integer); ALTER ROLE " + h.Ident(role.Name) + " CONNECTION LIMIT 9")
	holder := db.Hold(role)
	diagnose(t, db.DSN, "idle_holders warning")
	db.Admin.Exec("ALTER FUNCTION pgslots._await OWNER TO " + h.Ident(role.Name))
	h.Contains(t, run(db, "doctor", "--older-than", "1ms").Stdout, `"pgslots evict --idle 1ms"`, "harmless up to 256 waiters; 8 are allowed")
	db.Admin.Exec("ALTER FUNCTION pgslots._await OWNER TO postgres")
	waiter := db.Wait(role)
	diagnose(t, db.DSN, "old_waiters warning, idle_holders fault")
	builder := h.Connect(t, db.DSN)
	built := builder.Start("CREATE INDEX CONCURRENTLY ON t (id)")
	h.AwaitValue(db.Admin, true, "SELECT $2 = ANY (pg_blocking_pids($1))", builder.PID, waiter.PID)
	diagnose(t, db.DSN, "old_waiters fault, idle_holders fault")
	holder.Exec("COMMIT")
	waiter.Admitted().Exec("COMMIT").Exec("BEGIN; SELECT 1")
	h.Check(t, h.Receive(t, "the index", built))
	diagnose(t, db.DSN, "bypassers fault")
}
