package cli_test

import (
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// On Supabase a hook lets the owner change deadlock_timeout with SET. The functions know nothing of that right.
const likeSupabase = `
	ALTER FUNCTION pg_catalog.set_config RENAME TO stock_set_config;
	CREATE FUNCTION pg_catalog.set_config(name text, value text, is_local boolean) RETURNS text LANGUAGE plpgsql AS $$
	BEGIN
		IF name = 'deadlock_timeout' THEN
			RAISE insufficient_privilege;
		END IF;
		RETURN pg_catalog.stock_set_config(name, value, is_local);
	END $$;
	CREATE OR REPLACE FUNCTION pg_catalog.has_parameter_privilege(name, text, text) RETURNS boolean LANGUAGE sql RETURN false`

func TestAnOwnerThatMayOnlySETDeadlockTimeoutAvoidsDeadlockChecks(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	if db.ServerVersion() < 15 {
		t.Skip("the right to set a parameter can be granted from PostgreSQL 15")
	}
	owner, role := db.Role("owner"), db.Role("reports")
	db.Admin.Exec("ALTER DATABASE " + db.Name + " OWNER TO " + owner.Name + "; GRANT SET ON PARAMETER deadlock_timeout TO " + owner.Name + ";" + likeSupabase)
	defer db.Admin.Exec("REVOKE SET ON PARAMETER deadlock_timeout FROM " + owner.Name)
	h.Equal(t, "warnings", h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", owner.DSN)).Stderr, "")
	db.SetLimit(role, 1)
	h.Equal(t, "the doctor warns", strings.Contains(run(db, "doctor").Stdout, "may not raise"), false)

	// A deadlock check logs the wait.
	db.Admin.Exec("ALTER ROLE " + role.Name + " SET deadlock_timeout = '1ms'; ALTER ROLE " + role.Name + " SET log_lock_waits = on; ALTER ROLE " + role.Name + " SET client_min_messages = log")
	holder, first, second := db.Hold(role), db.Wait(role), db.Wait(role)
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pg_locks WHERE pid = $1 AND waitstart < clock_timestamp() - interval '50 ms')", second.PID)
	holder.Exec("COMMIT")
	first.Admitted().Exec("COMMIT")
	admitted := second.Admitted()
	h.Expect(admitted, "1ms", "SHOW deadlock_timeout")
	h.Equal(t, "waits logged", len(admitted.Notices), 0)
}
