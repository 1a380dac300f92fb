package load_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

const changingTables = `DROP SCHEMA IF EXISTS s, old, other CASCADE; CREATE SCHEMA s; CREATE SCHEMA other; SET search_path = s;
	CREATE TABLE t AS SELECT 1 AS parent, 7 AS value; CREATE TABLE spare (LIKE t); CREATE TABLE other.t (LIKE t);
	CREATE TABLE parted (LIKE t) PARTITION BY LIST (parent); CREATE TABLE part PARTITION OF parted FOR VALUES IN (1);
	CREATE TABLE bare (LIKE t) PARTITION BY LIST (parent); CREATE TABLE base (LIKE t); CREATE TABLE heir () INHERITS (base);
	INSERT INTO parted TABLE t; INSERT INTO heir TABLE t;
	CREATE VIEW v AS TABLE t; CREATE MATERIALIZED VIEW m AS TABLE t;
	CREATE FUNCTION f() RETURNS SETOF t LANGUAGE plpgsql STABLE AS 'BEGIN RETURN QUERY EXECUTE ''TABLE s.t''; END'`

const reinsert = "TRUNCATE t; INSERT INTO t VALUES (1, 7)"

// changingPlan runs the statement between its root query and its children.
func changingPlan(db *h.DB, from, statement string) load.Plan[item] {
	return load.Query("SELECT 1::bigint", child("other", "SELECT unnest($1::bigint[]) AS parent"),
		child("rows", "SELECT parent, value FROM s."+from+" WHERE parent = ANY($1)")).WithScan(func(row pgx.CollectableRow) (root item, err error) {
		return root, errors.Join(row.Scan(&root.ID), db.Admin.Try(statement))
	})
}

func TestALoadGivesTheRowsOrAnErrorWhenATableChanges(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, h.Route(t, db.DSN), 2)
	for _, c := range []struct {
		from, statement string
		harmless        bool
	}{
		{from: "t", statement: reinsert},
		{from: "v", statement: reinsert},
		{from: "f()", statement: reinsert},
		{from: "t", statement: "ALTER TABLE t ADD r float DEFAULT random()"},
		{from: "t", statement: "DROP TABLE t CASCADE; CREATE TABLE t AS SELECT 1 AS parent, 7 AS value"},
		{from: "t", statement: "INSERT INTO spare TABLE t; ALTER TABLE t RENAME TO gone; ALTER TABLE spare RENAME TO t"},
		{from: "t", statement: "ALTER SCHEMA s RENAME TO old; ALTER SCHEMA other RENAME TO s"},
		{from: "v", statement: "INSERT INTO spare TABLE t; CREATE OR REPLACE VIEW v AS TABLE spare"},
		{from: "m", statement: "UPDATE t SET value = 8; REFRESH MATERIALIZED VIEW m"},
		{from: "parted", statement: "TRUNCATE part"},
		{from: "parted", statement: "ALTER TABLE parted DETACH PARTITION part"},
		{from: "parted", statement: "DROP TABLE part"},
		{from: "bare", statement: "ALTER TABLE bare ATTACH PARTITION t DEFAULT"},
		{from: "base", statement: "ALTER TABLE heir NO INHERIT base"},
		{from: "t", statement: "VACUUM FULL t", harmless: true},
		{from: "m", statement: "VACUUM FULL m", harmless: true},
		{from: "t", statement: "CREATE INDEX i ON t (parent); CLUSTER t USING i", harmless: true},
		{from: "t", statement: "TRUNCATE spare; ALTER TABLE t ADD n integer; ANALYZE t; GRANT SELECT ON t TO PUBLIC", harmless: true},
		{from: "t", statement: "BEGIN; TRUNCATE t; ROLLBACK", harmless: true},
		{from: "parted", statement: "CREATE TABLE next PARTITION OF parted DEFAULT", harmless: true},
	} {
		for name, run := range loaders[item]() {
			db.Admin.Exec(changingTables)
			rows, err := run(t.Context(), load.Snapshot(pool), changingPlan(db, c.from, c.statement), load.Options{})
			if c.harmless && (err != nil || len(rows[0].Below["rows"]) != 1) || !c.harmless && !errors.Is(err, load.ErrTableChanged) {
				t.Errorf("%s from %s after %s: got %v, %v", name, c.from, c.statement, rows, err)
			}
		}
	}
	allReturned(db, pool)
}

func TestEveryKindOfLoadNoticesATruncation(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(changingTables)
	ctx, pool, plan := t.Context(), h.Pool(t, h.Route(t, db.DSN), 2), changingPlan(db, "t", reinsert)

	_, err := load.All(ctx, load.Conn(h.Connect(t, db.DSN).Conn), plan, load.Options{})
	h.ErrorIs(t, err, load.ErrTableChanged)
	h.ErrorIs(t, pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		_, err := load.All(ctx, load.Tx(tx), plan, load.Options{})
		return err
	}), load.ErrTableChanged)
	rows, err := load.All(ctx, load.ReadCommitted(pool), plan, load.Options{})
	h.Check(t, err)
	h.Equal(t, "rows at read committed", len(rows[0].Below["rows"]), 1)

	kind := load.NewKind("item", itemID)
	load.LinkMany(kind, "rows", kind, load.Query[item]("SELECT 2 AS id, parent FROM s.t WHERE parent = ANY($1)"),
		itemID, func(i *item) *int64 { return &i.Parent }, func(*item, []*item) {})
	_, _, err = load.Graph(ctx, load.Snapshot(pool), kind, load.Query[item]("SELECT 1").WithScan(func(pgx.CollectableRow) (item, error) {
		return item{ID: 1}, db.Admin.Try(reinsert)
	}), load.Options{})
	h.ErrorIs(t, err, load.ErrTableChanged)

	group, err := load.OpenGroup(ctx, pool, load.Options{})
	h.Check(t, err)
	defer func() { h.Check(t, group.Close(ctx)) }()
	db.Admin.Exec(reinsert)
	reading := func(table string) func(context.Context, *pgx.Conn) error {
		return func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "TABLE s."+table)
			return err
		}
	}
	h.Check(t, group.Run(ctx, reading("spare"), reading("spare")))
	h.ErrorIs(t, group.Run(ctx, reading("spare"), reading("t")), load.ErrTableChanged)
}
