package upkeep_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

const functionIDs = `SELECT string_agg(concat(oid, ' ', oid::regprocedure), E'\n' ORDER BY oid) FROM pg_proc
	WHERE pronamespace = 'pgslots'::regnamespace AND proname <> '_installed_version'`

func TestPrivateFunctionsAreRetiredAndReshaped(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	reader := db.Role("reader")
	before := h.Value[string](db.Admin, functionIDs)
	// What an earlier release might have had: other arguments, other result columns, and a function that a view needed.
	db.Admin.Exec(`
		CREATE FUNCTION pgslots._gone() RETURNS boolean LANGUAGE sql RETURN true;
		CREATE FUNCTION pgslots._gone_too() RETURNS boolean LANGUAGE sql RETURN pgslots._gone();
		CREATE FUNCTION pgslots._publish(argument integer DEFAULT 0) RETURNS void LANGUAGE sql AS '';
		DROP FUNCTION pgslots._installed_version;
		CREATE FUNCTION pgslots._installed_version(OUT version bigint) LANGUAGE sql RETURN 2;
		DO $$ BEGIN
			EXECUTE format('CREATE OR REPLACE VIEW pgslots.queues AS SELECT * FROM (%s) q WHERE pgslots._gone_too() AND pgslots._installed_version() = 2',
				rtrim(pg_get_viewdef('pgslots.queues'), ';'));
		END $$;
		CREATE VIEW dashboard AS SELECT queue FROM pgslots.queues;
		CREATE VIEW prying AS SELECT pgslots._gone();
		REVOKE SELECT ON pgslots.queues FROM PUBLIC;
		GRANT SELECT ON dashboard, pgslots.queues TO ` + reader.Name)

	_, err := schema.Migrate(t.Context(), h.Config(t, db.DSN))
	h.Contains(t, h.WantSQLState(t, "an upgrade under a view of a private function", err, "2BP01").Message, "on view", "prying")
	db.Admin.Exec("DROP VIEW prying")

	migrate(t, db.DSN)
	h.Expect(db.Admin, before, functionIDs)
	h.Expect(db.Admin, "integer", "SELECT pg_typeof(pgslots._installed_version())::text")
	db.SetLimit(reader, 1)
	h.Expect(db.Connect(reader), reader.Name, "SELECT queue FROM dashboard JOIN pgslots.queues USING (queue)")
}
