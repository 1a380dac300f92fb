package doctor

import (
	"context"
	"io/fs"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/sql"
)

// lostPrivileges reads only the catalog, since the doctor's own role may be among those shut out.
func (e *exam) lostPrivileges(ctx context.Context) error {
	query, err := fs.ReadFile(sql.Files, "install/lost_privileges.sql")
	if err != nil {
		return err
	}
	var lost bool
	if err = e.conn.QueryRow(ctx, string(query)).Scan(&lost); lost {
		e.report(Fault, `Run "pgslots migrate" as the owner of schema pgslots, then repeat any grants of your own.`,
			"pgslots was restored without its privileges, so other roles can neither take a slot nor work through the proxy")
	}
	return err
}

// closedToPublic is for an administrator who narrowed the privileges on purpose, and may have forgotten a role.
func (e *exam) closedToPublic(ctx context.Context) error {
	rows, _ := e.conn.Query(ctx, `
		SELECT r.rolname FROM pg_roles r
		WHERE r.rolcanlogin AND has_database_privilege(r.oid, current_database(), 'CONNECT')
		  AND NOT (has_schema_privilege(r.oid, 'pgslots', 'USAGE') AND (
		      SELECT bool_and(has_function_privilege(r.oid, p.oid, 'EXECUTE')) FROM pg_proc p
		      WHERE p.pronamespace = 'pgslots'::regnamespace AND p.proname IN ('prepare_wait', 'slot_wait', 'slot_hold', 'slot_release', 'slot_acquire')))
		ORDER BY 1`)
	roles, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if len(roles) > 0 {
		e.report(Warning, "If they need to, grant them USAGE on schema pgslots, and EXECUTE on the functions that were revoked from PUBLIC.",
			"roles %s may not take a slot, so all their work through the proxy fails", some(roles))
	}
	return err
}

func (e *exam) publications(ctx context.Context) error {
	return e.reportRows(ctx, "SELECT DISTINCT pubname FROM pg_publication_tables WHERE schemaname = 'pgslots' ORDER BY 1",
		Warning, `Run "pgslots migrate" on every subscriber, and before each upgrade here; or publish only your own tables.`,
		"publication %q carries pgslots' tables, and a subscriber that lacks them stops receiving all rows")
}
