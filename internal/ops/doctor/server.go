package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/pgslots"
)

// visitsTimeout bounds a check's logins to the server's other databases.
const visitsTimeout = 10 * time.Second

// visit is what another database has. limits are those of its server-wide queues, and are read only if this one has any.
type visit struct {
	installed bool
	limits    map[string]int
	err       error
}

func isServerWide(q pgslots.Queue) bool { return q.ServerWide }

// visit logs in to each database once, whichever checks ask.
func (e *exam) visit(ctx context.Context, database string) (v visit) {
	if earlier, made := e.visits[database]; made {
		return earlier
	}
	defer func() { e.visits[database] = v }()
	config := e.conn.Config()
	config.Database, config.DefaultQueryExecMode = database, pgx.QueryExecModeExec
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return visit{err: err}
	}
	defer func() { _ = conn.Close(ctx) }()
	v.err = conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'pgslots' AND tablename = 'schema_version')").Scan(&v.installed)
	if v.installed && slices.ContainsFunc(e.status.Queues, isServerWide) {
		v.err = conn.QueryRow(ctx, "SELECT coalesce(pg_catalog.jsonb_object_agg(queue, active_limit), '{}') FROM pgslots.queues WHERE server_wide").Scan(&v.limits)
	}
	return v
}

// serverWide compares each server-wide queue with its copies, since every database has its own settings.
func (e *exam) serverWide(ctx context.Context) error {
	if !slices.ContainsFunc(e.status.Queues, isServerWide) {
		return nil
	}
	databases, err := census.Databases(ctx, e.conn)
	visits, cancel := context.WithTimeout(ctx, visitsTimeout)
	defer cancel()
	const cure = `Use "pgslots migrate --all-databases" and "pgslots apply --all-databases".`
	for _, database := range databases {
		v := e.visit(visits, database)
		if v.err != nil {
			e.report(Warning, cure, "the server-wide queues cannot be compared with those of database %q: %v", database, v.err)
		}
		for _, q := range e.status.Queues {
			switch limit, counts := v.limits[q.Name]; {
			case !q.ServerWide || v.limits == nil: // otherDatabases reports a database without pgslots, if that matters.
			case !counts:
				e.report(Warning, cure, "queue %q is not server-wide in database %q, so work there does not count", q.Name, database)
			case limit != q.ActiveLimit:
				e.report(Fault, cure, "server-wide queue %q has limit %d here, and %d in database %q", q.Name, q.ActiveLimit, limit, database)
			}
		}
	}
	return err
}
