package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
)

func (e *exam) inForce(context.Context) error {
	if !e.status.Enabled {
		e.report(Warning, `Run "pgslots enable".`, "queuing is off in this database")
	}
	for _, q := range e.status.Queues {
		if q.Paused {
			e.report(Warning, `Run "pgslots resume" on it.`, "queue %q is paused", q.Name)
		}
	}
	return nil
}

func (e *exam) visibility(context.Context) error {
	if !e.server.seesAll {
		e.report(Warning, "GRANT pg_read_all_stats to this role.", "other roles' old waiters, bypassers and idle holders are hidden from this one")
	}
	return nil
}

func (e *exam) droppedRoles(ctx context.Context) error {
	return e.reportRows(ctx, "SELECT * FROM pgslots._deserted_queues() ORDER BY 1",
		Warning, `Run "pgslots queue drop" on it. A role that was created again has no limit until "pgslots limit".`,
		"queue %q limits nobody: its role was dropped or unbound")
}

func (e *exam) missingRoles(ctx context.Context) error {
	rows, _ := e.conn.Query(ctx, "SELECT stored_name, current_name, queue FROM pgslots._stale_roles() ORDER BY 1, 3")
	var stored, queue string
	var current *string
	_, err := pgx.ForEachRow(rows, []any{&stored, &current, &queue}, func() error {
		if current == nil {
			e.report(Warning, `Create the role and run "pgslots migrate". If it is not wanted, "pgslots queue unbind" and "pgslots queue revoke" forget it.`,
				"role %q of queue %q did not exist on this server when pgslots was restored, and has no limit here", stored, queue)
		} else {
			e.report(Warning, `Run "pgslots migrate" before the next backup.`,
				"role %q of queue %q is now called %q, and a dump would still give its old name", stored, queue, *current)
		}
		return nil
	})
	return err
}

func (e *exam) otherDatabases(ctx context.Context) error {
	limiting := map[string]bool{}
	for _, q := range e.limiting() {
		limiting[q.Name] = true
	}
	roles := []string{}
	for _, l := range e.logins {
		if l.bound && limiting[l.queue] {
			roles = append(roles, l.role)
		}
	}
	rows, _ := e.conn.Query(ctx, `
		SELECT d.datname, array_agg(r.rolname::text ORDER BY r.rolname) FROM pg_database d, pg_roles r
		WHERE r.rolname = ANY ($1) AND d.datallowconn AND d.datname <> current_database() AND has_database_privilege(r.oid, d.oid, 'CONNECT')
		  AND NOT d.datistemplate
		GROUP BY 1 ORDER BY 1`, roles)
	type reachable struct {
		Database string
		Roles    []string
	}
	databases, err := pgx.CollectRows(rows, pgx.RowToStructByPos[reachable])

	visits, cancel := context.WithTimeout(ctx, visitsTimeout)
	defer cancel()
	for _, d := range databases {
		cure := fmt.Sprintf("Install pgslots there too, or REVOKE CONNECT ON DATABASE %s FROM PUBLIC and from those roles, or close it in pg_hba.conf.",
			pgx.Identifier{d.Database}.Sanitize())
		if v := e.visit(visits, d.Database); v.err != nil {
			e.report(Warning, cure, "limited roles %s may connect to database %q, where this role cannot look for pgslots", some(d.Roles), d.Database)
		} else if !v.installed {
			e.report(Warning, cure, "limited roles %s may connect to database %q, which has no pgslots", some(d.Roles), d.Database)
		}
	}
	return err
}

func (e *exam) statementTimeout(context.Context) error {
	timeouts := map[string]time.Duration{}
	for _, q := range e.limiting() {
		timeouts[q.Name] = q.QueueTimeout
	}
	for _, l := range e.logins {
		if timeout, limiting := timeouts[l.queue]; limiting && l.statementTimeout > 0 && (timeout == 0 || l.statementTimeout <= timeout) {
			e.report(Warning, "Call pgslots.prepare_wait() first, as the Go library and the proxy do, or make the queue timeout the shorter.",
				"role %q has a statement_timeout of %s, which ends a plain slot_acquire() before queue %q does (timeout %s)",
				l.role, display.Timeout(l.statementTimeout), l.queue, display.Timeout(timeout))
		}
	}
	return nil
}
