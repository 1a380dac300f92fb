package load

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// TRUNCATE and most DDL ignore snapshots: a query finds its tables in the latest catalog, and then reads them with an older
// snapshot. A table stays locked once it has been read, so a look after the queries is enough. It compares the catalog as
// the snapshot shows it with the latest one, which functions such as pg_relation_filenode read.

// sinceSnapshot is a condition: the transaction may have ended after the snapshot was taken.
func sinceSnapshot(xid string) string {
	return "pg_catalog.age(" + xid + ") <= (SELECT pg_catalog.age(pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot())::pg_catalog.xid))"
}

// glanceSQL is false when nothing can have changed, which spares the server a look at pg_locks. A large catalog takes
// longer to read than that does.
var glanceSQL = `SELECT pg_catalog.current_setting('transaction_isolation') IN ('repeatable read', 'serializable') AND (
	pg_catalog.pg_relation_size('pg_catalog.pg_class') > 1000000 OR EXISTS (
		SELECT FROM (SELECT xmax FROM pg_catalog.pg_class UNION ALL SELECT xmax FROM pg_catalog.pg_namespace
			UNION ALL SELECT xmax FROM pg_catalog.pg_rewrite UNION ALL SELECT xmax FROM pg_catalog.pg_inherits) r
		WHERE r.xmax <> '0' AND ` + sinceSnapshot("r.xmax") + `))`

const rewritten = "was truncated, refreshed or rewritten"

// changesSQL lists what happened to the tables that this transaction has read. A new partition of one of them is as empty
// as the snapshot would have it.
var changesSQL = `WITH locked AS MATERIALIZED (
	SELECT relation AS oid FROM pg_catalog.pg_locks
	WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation' AND mode = 'AccessShareLock' AND relation >= 16384)
SELECT name, change, readable FROM (
	SELECT latest.identity AS name, CASE
		WHEN c.oid IS NULL THEN CASE WHEN NOT reached.by_parent THEN 'was created' END
		WHEN ARRAY[n.nspname, c.relname]::text[] <> address.object_names AND c.relpersistence <> 't' THEN 'was renamed'
		WHEN reached.by_parent AND NOT c.relispartition THEN 'was attached as a partition'
		WHEN c.relhassubclass AND EXISTS (SELECT FROM pg_catalog.pg_inherits i WHERE i.inhparent = c.oid AND ` + sinceSnapshot("i.xmax") + `)
			THEN 'lost a partition'
		WHEN c.relkind = 'v' AND EXISTS (SELECT FROM pg_catalog.pg_rewrite r WHERE r.ev_class = c.oid AND ` + sinceSnapshot("r.xmax") + `)
			THEN 'was replaced'
		WHEN c.relfilenode <> pg_catalog.pg_relation_filenode(c.oid) THEN '` + rewritten + `' END AS change,
		coalesce(pg_catalog.has_table_privilege(c.oid, 'SELECT') AND pg_catalog.has_schema_privilege(c.relnamespace, 'USAGE'), false) AS readable
	FROM locked l
	CROSS JOIN pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass, l.oid, 0) latest
	CROSS JOIN pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::pg_catalog.regclass, l.oid, 0) address
	CROSS JOIN LATERAL (SELECT EXISTS (SELECT FROM pg_catalog.pg_partition_ancestors(l.oid) a
		WHERE a.relid <> l.oid AND a.relid IN (SELECT oid FROM locked))) reached (by_parent)
	LEFT JOIN LATERAL (SELECT * FROM pg_catalog.pg_class WHERE oid = l.oid OFFSET 0) c ON true
	LEFT JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
	WHERE latest.type IN ('table', 'view', 'materialized view')) t
WHERE change IS NOT NULL`

// oldRowSQL tells VACUUM FULL and CLUSTER, which keep each row's transaction id, from what writes every row anew. REFRESH
// and COPY FREEZE make rows that any snapshot sees, so to see one is not enough. $1 is the table's name.
func oldRowSQL(table string) string {
	return `SELECT EXISTS (SELECT FROM ONLY ` + table + ` t
	WHERE pg_catalog.age(t.xmin) > (SELECT pg_catalog.age(pg_catalog.pg_snapshot_xmax(pg_catalog.pg_current_snapshot())::pg_catalog.xid))
	AND t.xmin <> ALL (ARRAY(SELECT pg_catalog.pg_snapshot_xip(pg_catalog.pg_current_snapshot())::pg_catalog.xid
		UNION ALL SELECT xmax FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.regclass)))`
}

// glance returns a query that sets *doubt if checkTables has to look closer.
func glance(doubt *bool) *query {
	return &query{path: RootPath, sql: glanceSQL, scan: func(row pgx.CollectableRow) error { return row.Scan(doubt) }}
}

// checkTables gives ErrTableChanged if the transaction may have missed rows.
func checkTables(ctx context.Context, db querier) error {
	var doubt bool
	if err := pipeline(ctx, db, []*query{glance(&doubt)}); err != nil || !doubt {
		return err
	}
	rows, _ := db.Query(ctx, changesSQL)
	changes, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct {
		Table, Change string
		Readable      bool
	}])
	if err != nil {
		return fmt.Errorf("load: cannot tell whether a table changed under the snapshot: %w", err)
	}
	for _, c := range changes {
		keptRows := false
		if c.Change == rewritten && c.Readable {
			rows, _ := db.Query(ctx, oldRowSQL(c.Table), pgx.QueryExecModeExec, c.Table)
			if keptRows, err = pgx.CollectOneRow(rows, pgx.RowTo[bool]); err != nil {
				return fmt.Errorf("%w: %s %s: %w", ErrTableChanged, c.Table, c.Change, err)
			}
		}
		if !keptRows {
			return fmt.Errorf("%w: %s %s after the load began, so rows may be missing; try again", ErrTableChanged, c.Table, c.Change)
		}
	}
	return nil
}
