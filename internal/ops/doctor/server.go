package doctor

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// serverWide compares each server-wide queue with its copies, since every database has its own settings.
func (e *exam) serverWide(ctx context.Context) error {
	queues := slices.DeleteFunc(slices.Clone(e.status.Queues), func(q pgslots.Queue) bool { return !q.ServerWide })
	if len(queues) == 0 {
		return nil
	}
	databases, err := census.Databases(ctx, e.conn)
	visits, cancel := context.WithTimeout(ctx, visitsTimeout)
	defer cancel()
	const cure = `Use "pgslots migrate --all-databases" and "pgslots apply --all-databases".`
	for _, database := range databases {
		config := e.conn.Config()
		config.Database = database
		limits, err := serverWideLimits(visits, config)
		if err != nil {
			e.report(Warning, cure, "the server-wide queues cannot be compared with those of database %q: %v", database, err)
		}
		for _, q := range queues {
			if limit, counts := limits[q.Name]; limits != nil && !counts {
				e.report(Warning, cure, "queue %q is not server-wide in database %q, so work there does not count", q.Name, database)
			} else if counts && limit != q.ActiveLimit {
				e.report(Fault, cure, "server-wide queue %q has limit %d here, and %d in database %q", q.Name, q.ActiveLimit, limit, database)
			}
		}
	}
	return err
}

// serverWideLimits is nil for a database without pgslots, which otherDatabases reports if it matters.
func serverWideLimits(ctx context.Context, config *pgx.ConnConfig) (map[string]int, error) {
	if version, err := schema.Version(ctx, config); err != nil || version == 0 {
		return nil, err
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close(ctx) }()
	limits, err := pgcall.Collect(ctx, conn, pgx.RowTo[map[string]int],
		"SELECT coalesce(pg_catalog.jsonb_object_agg(queue, active_limit), '{}') FROM pgslots.queues WHERE server_wide")
	if err != nil {
		return nil, err
	}
	return limits[0], nil
}
