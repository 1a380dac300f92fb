package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/pgcall"
)

func (e *exam) strandedMessages(ctx context.Context) error {
	return e.reportRows(ctx, "SELECT messages, destination FROM pgslots._batch_count_stranded()",
		Fault, "Keep a worker running, whose sweep sends them. Enqueue and consume on one server only.",
		"claims have passed over %d messages of destination %q, which were copied in from another server")
}

func (e *exam) lostBatchGrants(ctx context.Context) error {
	return e.reportRows(ctx, `
		SELECT pg_get_userbyid(a.grantee)::text COLLATE "C", action FROM unnest('{produce,consume,manage}'::text[]) action, pg_type t, aclexplode(t.typacl) a
		WHERE t.oid = pgslots._batch_mark(action) AND a.grantee NOT IN (0, t.typowner)
		EXCEPT SELECT role, action FROM pgslots.batch_grants ORDER BY 1, 2`,
		Fault, `Repeat its "pgslots batch grant", with '*' for all destinations.`,
		"role %q may %s for no destination, because its grants for some were lost, as in a restore without data")
}

// batchSpace looks twice, because a role without pg_read_all_stats cannot see how old a transaction is.
func (e *exam) batchSpace(ctx context.Context) error {
	const segments = `(SELECT relid FROM pg_partition_tree('pgslots._batch_message') WHERE isleaf)`
	var size int64
	if err := e.conn.QueryRow(ctx, "SELECT sum(pg_total_relation_size(relid))::bigint FROM "+segments+" s").Scan(&size); err != nil || size < 1<<20 {
		return err
	}
	type holder struct{ Name, Transaction string }
	look := func() ([]holder, error) {
		return pgcall.Collect(ctx, e.conn, pgx.RowToStructByPos[holder], `
			SELECT DISTINCT coalesce('pid ' || l.pid, 'a prepared transaction'), l.virtualtransaction
			FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
			WHERE l.relation IN `+segments+` AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
			  AND l.mode <> 'ShareUpdateExclusiveLock' AND (a.xact_start > now() - make_interval(secs => $1)) IS NOT TRUE
			ORDER BY 1`, e.tooLong.Seconds())
	}
	first, err := look()
	if err != nil || len(first) == 0 {
		return err
	}
	time.Sleep(200 * time.Millisecond)
	second, err := look()
	var names []string
	for _, h := range second {
		if slices.Contains(first, h) {
			names = append(names, h.Name)
		}
	}
	if names != nil {
		e.report(Warning, "Let a pg_dump finish. End any other such transaction, with pg_terminate_backend() if need be.",
			"old transactions have locked the batch queue's %s of messages, so no space returns: %s", display.Bytes(size), some(names))
	}
	return err
}
