package load_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
)

func TestOnePlanGivesOneTreeOnEverySource(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	db.Admin.Exec(h.TasksSQL(120))
	role := db.LimitedRole(2)
	pool := h.Pool(t, role.DSN, 4)
	tx, err := db.Connect(role).Conn.Begin(ctx)
	h.Check(t, err)
	check := func() {
		for name, source := range map[string]load.Source{
			"conn": load.Conn(db.Connect(role).Conn), "tx": load.Tx(tx), "snapshot": load.Snapshot(pool), "read committed": load.ReadCommitted(pool),
		} {
			for how, run := range loaders[Task]() {
				got, err := run(ctx, source, tasks, load.Options{MaxBytes: 8192})
				h.Check(t, err)
				h.Equal(t, name+" "+how, h.Value[bool](db.Admin, "SELECT $1::jsonb = ("+h.TasksJSON+")", got), true)
			}
		}
	}
	check()
	db.Admin.Exec("DROP SCHEMA pgslots CASCADE")
	check()
	_, err = load.All(ctx, load.Snapshot(pool), tasks, load.Options{Queue: "exports"})
	h.ErrorIs(t, err, pgslots.ErrNotInstalled)
}

func TestALoadOnATransactionSeesItsUncommittedRows(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	db.Admin.Exec(h.TasksSQL(0))
	tx, err := db.Admin.Conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: "BEGIN; INSERT INTO tasks VALUES (1, 'new'); INSERT INTO notes VALUES (1, 1, 'draft')"})
	h.Check(t, err)
	for _, source := range []load.Source{load.Tx(tx), load.Conn(tx.Conn())} {
		for _, run := range loaders[Task]() {
			got, err := run(ctx, source, tasks, load.Options{})
			h.Check(t, err)
			h.Equal(t, "note", got[0].Notes[0].Body, "draft")
		}
		for range load.Stream(ctx, source, tasks, load.Options{}) {
			db.Admin.Exec("UPDATE tasks SET title = 'used in the loop'")
			break
		}
	}
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pg_cursors WHERE name <> ''")
	h.Check(t, tx.Commit(ctx))
}

func TestKeysAreSentOnceAndNeverAsNull(t *testing.T) {
	t.Parallel()
	type pair struct {
		Region *string
		Code   *int32
		Rank   int16
		Match  *pair `db:"-"`
		Sent   string
	}
	key := func(p *pair) *load.Key2[load.Key2[string, int32], int16] {
		return load.NewKey2(load.NewKey2(p.Region, p.Code), &p.Rank)
	}
	plan := func(roots, children string) load.Plan[pair] {
		return load.Query("SELECT *, $1::smallint AS rank FROM (VALUES "+roots+") v (region, code)",
			load.One("match", load.Query[pair](children).WithArgs("!"), key, key, func(p, match *pair) { p.Match = match })).WithArgs(9)
	}
	db := h.NewDB(t)
	for _, run := range loaders[pair]() {
		got, err := run(t.Context(), load.Conn(db.Admin.Conn), plan("('n', 1), ('n', NULL), ('s', 1), ('n', 1)",
			`SELECT *, concat($1, $2, $3, $4::text) AS sent FROM unnest($1::text[], $2::integer[], $3::smallint[]) k (region, code, rank)
			 WHERE region = 'n'; `), load.Options{})
		h.Check(t, err)
		h.Equal(t, "keys sent", got[0].Match.Sent, "{n,s}{1,1}{9,9}!")
		h.Equal(t, "matches", got[1].Match == nil && got[2].Match == nil && got[3].Match == got[0].Match, true)

		_, err = run(t.Context(), load.Conn(db.Admin.Conn), plan("('n', NULL::integer)", "not even SQL"), load.Options{})
		h.Check(t, err)
	}
}

func TestTwoHundredThousandKeysInOneLevel(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	got, err := load.All(t.Context(), load.Snapshot(h.Pool(t, db.DSN, 2)), load.Query("SELECT generate_series(1, 200000) AS id",
		child("keys", "SELECT parent, cardinality($1) AS value FROM unnest($1::bigint[]) parent ORDER BY parent DESC")), load.Options{})
	h.Check(t, err)
	h.Equal(t, "roots", len(got), 200_000)
	for _, root := range got {
		h.Equal(t, "child", [2]int64{root.Below["keys"][0].Parent, root.Below["keys"][0].Value}, [2]int64{root.ID, 200_000})
	}
}

func TestAnErrorNamesTheQuerysPath(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, db.LimitedRole(4).DSN, 4)
	const fine = "SELECT parent, parent AS id FROM unnest($1::bigint[]) parent"
	one := load.One("bad", load.Query[item](fine+", generate_series(1, 2)"), itemID, itemID, func(*item, *item) {})
	for _, c := range []struct {
		relation load.Relation[item]
		says     string
	}{
		{child("bad", "SELECT missing FROM unnest($1::bigint[])"), "42703"},
		{child("bad", "SELECT 1 / (parent - 1) AS id FROM unnest($1::bigint[]) parent"), "22012"},
		{child("bad", "SELECT parent AS surplus FROM unnest($1::bigint[]) parent"), "surplus"},
		{child("bad", "SELECT parent + 1 AS parent FROM unnest($1::bigint[]) parent"), load.ErrStrayRow.Error()},
		{one, load.ErrSeveralRows.Error()},
	} {
		for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool), load.Conn(db.Admin.Conn)} {
			for _, run := range loaders[item]() {
				rows, err := run(t.Context(), source, load.Query("SELECT 1 AS id", child("outer", fine, child("good", fine), c.relation)), load.Options{})
				wantPath(t, err, "outer.bad")
				h.Contains(t, err.Error(), c.says)
				h.Equal(t, "rows", len(rows), 0)
				allReturned(db, pool)
			}
		}
	}
}

func TestTheFirstErrorOrACancelEndsTheOtherQueries(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, db.LimitedRole(3).DSN, 3)
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool)} {
		for _, run := range loaders[item]() {
			db.Admin.Exec("SELECT pg_advisory_lock(2)")
			pending := start(t.Context(), run, source, fan(blocked, "pg_advisory_xact_lock(2)::text || 'x'", blocked), load.Options{})
			awaitBlocked(db, 3)
			db.Admin.Exec("SELECT pg_advisory_unlock(2)")
			wantPath(t, h.Receive(t, "the failure", pending).err, "c1")
			allReturned(db, pool)

			ctx, cancel := context.WithCancel(t.Context())
			pending = start(ctx, run, source, fan(blocked, blocked, blocked), load.Options{})
			awaitBlocked(db, 3)
			cancel()
			h.ErrorIs(t, h.Receive(t, "the cancel", pending).err, context.Canceled)
			allReturned(db, pool)
		}
	}
	h.Equal(t, "connections opened", pool.Stat().NewConnsCount(), 3)
}

func TestBadOptionsAreRefused(t *testing.T) {
	t.Parallel()
	source := load.Conn(h.NewDB(t).Admin.Conn)
	for _, opts := range []load.Options{{Lanes: -1}, {Lanes: 65}, {MaxBytes: 100}, {LockTimeout: -1}, {Timeout: -1}, {MaxStall: 1}} {
		_, err := collect(load.Stream(t.Context(), source, fan(), opts))
		h.Equal(t, fmt.Sprintf("%+v is invalid", opts), errors.Is(err, pgslots.ErrInvalid), true)
	}
	_, err := load.All(t.Context(), load.Source{}, fan(), load.Options{})
	h.ErrorIs(t, err, pgslots.ErrInvalid)
}
