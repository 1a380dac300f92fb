package cli_test

import (
	"strconv"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// standIns puts a function and an operator that fail ahead of each of these built-in ones.
const standIns = `
	CREATE SCHEMA odd;
	DO $$
	DECLARE
		statement text;
	BEGIN
		FOR statement IN
			SELECT format('CREATE FUNCTION odd.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L', proname, oidvectortypes(proargtypes),
			              prorettype::regtype, 'BEGIN RAISE division_by_zero; END')
			FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND proname IN
				('pg_has_role', 'pg_is_in_recovery', 'pg_terminate_backend', 'current_setting', 'texteq', 'textne', 'int4eq', 'int48eq', 'int4lt')
		LOOP
			EXECUTE statement;
		END LOOP;
		FOR statement IN
			SELECT format('CREATE OPERATOR odd.%s (LEFTARG = %s, RIGHTARG = %s, FUNCTION = odd.%I)', oprname, oprleft::regtype, oprright::regtype, proname)
			FROM pg_operator JOIN pg_proc p ON p.oid = oprcode WHERE proname IN ('texteq', 'textne', 'int4eq', 'int48eq', 'int4lt')
		LOOP
			EXECUTE statement;
		END LOOP;
		EXECUTE format('ALTER DATABASE %I SET search_path = odd, pg_catalog, public', current_database());
	END $$`

func TestCommandsUseBuiltInsWhateverTheSearchPath(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	db.Admin.Exec(standIns)
	for _, command := range []string{"migrate", "status", "export", "history", "pause " + role.Name, "resume " + role.Name, "evict " + strconv.Itoa(holder.PID)} {
		succeed(db, strings.Fields(command)...)
	}
	db.AwaitCounts(0, 0)
	h.Start(t, h.CLI(t, nil, "govern", role.Name, "--latency", "1s", "--max-hold", "1h", "--dsn", db.DSN)).AwaitOutput("governing")
}

func TestACommandLeavesNoSearchPathBehindAPooler(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pooled := h.Route(t, db.DSN)
	h.Succeed(t, h.CLI(t, nil, "status", "--dsn", pooled))
	h.Equal(t, "the next client's", h.Value[string](h.Connect(t, pooled), "SHOW search_path"), h.Value[string](db.Admin, "SHOW search_path"))
}

func TestResumePassesAProxyThatQueuesAllQueries(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.resume_queue TO " + h.Ident(role.Name))
	succeed(db, "pause", role.Name)
	h.Succeed(t, h.CLI(t, nil, "resume", role.Name, "--dsn", h.Via(t, h.StartProxy(t, db.DSN, "--only-work=false").Address, role.DSN)))
}

func TestAnOlderSchemaIsNamedAndStartsNoWorker(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3)
	db.Admin.Exec("CREATE TABLE events (n integer); SELECT pgslots.batch_set_destination('events')")
	for _, command := range []string{"export", "batch list", "batch work events --table events --until-empty"} {
		h.Contains(t, run(db, strings.Fields(command)...).Stderr, "pgslots migrate")
	}
	h.Contains(t, run(h.NewEmptyDB(t), "evict", "1").Stderr, "pgslots migrate")
}
