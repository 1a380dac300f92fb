package doctor

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// server is the settings that bound what pgslots may use.
type server struct {
	version, maxConnections, reservedConnections, locksPerTransaction, lockTable int
	owner                                                                        string
	ownerSetsDeadlockTimeout, seesAll                                            bool
}

// login is a role that can log in and use a queue. One with no name stands for everyone.
type login struct {
	queue, role string
	// bound is false if it may only name the queue.
	bound bool
	// connections is -1 where nothing bounds them.
	connections      int
	statementTimeout time.Duration
}

func (e *exam) readFacts(ctx context.Context) error {
	s := &e.server
	err := e.conn.QueryRow(ctx, `
		SELECT current_setting('server_version_num')::integer / 10000, current_setting('max_connections')::integer,
		       current_setting('superuser_reserved_connections')::integer + coalesce(current_setting('reserved_connections', true), '0')::integer,
		       current_setting('max_locks_per_transaction')::integer,
		       current_setting('max_connections')::integer + current_setting('max_prepared_transactions')::integer,
		       r.rolname, pgslots._await(NULL, false, NULL), pg_has_role('pg_read_all_stats', 'USAGE')
		FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner WHERE p.oid = 'pgslots._await'::regproc`,
	).Scan(&s.version, &s.maxConnections, &s.reservedConnections, &s.locksPerTransaction, &s.lockTable, &s.owner, &s.ownerSetsDeadlockTimeout, &s.seesAll)
	s.lockTable *= s.locksPerTransaction
	if err != nil {
		return err
	}

	rows, _ := e.conn.Query(ctx, `
		SELECT u.queue, coalesce(r.rolname, ''), u.bound, CASE WHEN NOT r.rolsuper THEN r.rolconnlimit ELSE -1 END,
		       (extract(epoch FROM CASE WHEN t.value ~ '^[0-9.]+$' THEN t.value || 'ms' ELSE t.value END::interval) * 1e9)::bigint
		FROM pgslots._users() u LEFT JOIN pg_roles r ON r.oid = u.role,
		LATERAL (SELECT coalesce(
			(SELECT split_part(c, '=', 2) FROM pg_db_role_setting s, unnest(s.setconfig) c
			 WHERE s.setrole IN (r.oid, 0) AND c LIKE 'statement_timeout=%'
			   AND s.setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
			 ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
			(SELECT reset_val FROM pg_settings WHERE name = 'statement_timeout' AND source IN ('configuration file', 'command line')),
			'0') AS value) t
		WHERE u.role = 0 OR r.rolcanlogin
		ORDER BY 1, 2`)
	e.logins, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (l login, err error) {
		err = row.Scan(&l.queue, &l.role, &l.bound, &l.connections, (*int64)(&l.statementTimeout))
		return l, err
	})
	return err
}
