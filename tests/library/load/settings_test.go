package load_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
)

const ownRows = "SELECT count(*) FROM docs"

// tenantDB has two rows that the tenant a may see.
func tenantDB(t *testing.T) (*h.DB, *pgxpool.Pool) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`CREATE TABLE docs (tenant) AS VALUES ('a'), ('a'), ('b'); GRANT SELECT ON docs TO PUBLIC;
		ALTER TABLE docs ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON docs USING (tenant = current_setting('app.tenant', true));
		CREATE VIEW by_view AS SELECT current_setting('app.view', true);
		CREATE FUNCTION by_function() RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN Current_Setting ('app.Function', true); END $$`)
	return db, h.Pool(t, h.Route(t, db.LimitedRole(3).DSN), 3)
}

func executing(sql string) func(context.Context, *pgx.Conn) error {
	return func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql)
		return err
	}
}

var asTenant = executing("SET LOCAL app.tenant = 'a'")

func everyChildSees(t *testing.T, want int64, source load.Source, plan load.Plan[item], opts load.Options) {
	t.Helper()
	for _, run := range loaders[item]() {
		for name, rows := range finished(t, start(t.Context(), run, source, plan, opts))[0].Below {
			h.Equal(t, name, rows[0].Value, want)
		}
	}
}

func TestSetupReachesEveryLaneAndEndsWithTheLoad(t *testing.T) {
	db, pool := tenantDB(t)
	ctx, plan, opts := t.Context(), fan(ownRows, ownRows, ownRows), load.Options{Setup: asTenant}
	everyChildSees(t, 2, load.Snapshot(pool), plan, opts)
	everyChildSees(t, 2, load.ReadCommitted(pool), plan, opts)
	h.Check(t, pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		everyChildSees(t, 2, load.Conn(conn.Conn()), plan, opts)
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error { everyChildSees(t, 2, load.Tx(tx), plan, opts); return nil })
	}))
	for _, o := range [][2]load.Options{{opts, {}}, {{}, opts}} {
		group, err := load.OpenGroup(ctx, pool, o[0])
		h.Check(t, err)
		h.Equal(t, "lanes", group.Lanes(), 3)
		everyChildSees(t, 2, group.Source(), plan, o[1])
		h.Check(t, group.Close(ctx))
	}
	everyChildSees(t, 0, load.Snapshot(pool), plan, load.Options{})

	failure := errors.New("no tenant")
	for _, run := range loaders[item]() {
		_, err := run(ctx, load.Snapshot(pool), plan, load.Options{Setup: func(context.Context, *pgx.Conn) error { return failure }})
		h.ErrorIs(t, err, failure)
		_, err = run(ctx, load.Snapshot(pool), plan, load.Options{Setup: executing("COMMIT")})
		h.Contains(t, err.Error(), "ended its transaction")
		allReturned(db, pool)
	}
}

func TestASettingThatARootQueryMakesReachesItsChildren(t *testing.T) {
	db, pool := tenantDB(t)
	const counting = "SELECT unnest($1::bigint[]) AS parent, (" + ownRows + ") AS value"
	db.Admin.Exec(`CREATE FUNCTION "Enter"() RETURNS void LANGUAGE plpgsql AS $$ BEGIN SET LOCAL app.tenant = 'a'; END $$;
		CREATE FUNCTION log_in() RETURNS text LANGUAGE sql RETURN set_config('app.tenant', 'a', true);
		CREATE FUNCTION outer_one(n integer) RETURNS text LANGUAGE plpgsql AS $$
		BEGIN RETURN CASE WHEN n > 0 THEN outer_one(n - 1) ELSE Log_In () END; END $$`)
	for _, call := range []string{"set_config('app.tenant', 'a', true)", `public."Enter"()`, "OUTER_ONE(2)"} {
		root := "SELECT 1 AS id FROM " + call
		for _, plan := range []load.Plan[item]{load.Query(root, child("a", counting)), load.Query(root, child("a", counting), child("b", counting))} {
			everyChildSees(t, 2, load.Snapshot(pool), plan, load.Options{})
			everyChildSees(t, 2, load.ReadCommitted(pool), plan, load.Options{})
			group, err := load.OpenGroup(t.Context(), pool, load.Options{})
			h.Check(t, err)
			t.Cleanup(func() { h.Check(t, group.Close(context.Background())) })
			everyChildSees(t, 2, group.Source(), plan, load.Options{})
			h.Check(t, group.Close(t.Context()))
		}
	}
	// A function that only reads costs no lanes.
	pid := "pg_backend_pid() + length(coalesce(by_function(), ''))"
	below := finished(t, start(t.Context(), load.All[item], load.Snapshot(pool), fan(pid, pid), load.Options{}))[0].Below
	h.Equal(t, "on different lanes", below["c0"][0].Value != below["c1"][0].Value, true)
}

func TestASettingOnOneLaneGivesNoWrongResult(t *testing.T) {
	_, pool := tenantDB(t)
	ctx, plan, nothing := t.Context(), fan(ownRows, ownRows, ownRows), executing("SELECT")
	after := func(functions ...func(context.Context, *pgx.Conn) error) func(func(*load.Group)) {
		return func(check func(*load.Group)) {
			group, err := load.OpenGroup(ctx, pool, load.Options{})
			h.Check(t, err)
			defer func() { h.Check(t, group.Close(ctx)) }()
			h.Check(t, group.Run(ctx, functions...))
			check(group)
		}
	}
	after(asTenant)(func(group *load.Group) { everyChildSees(t, 2, group.Source(), plan, load.Options{}) })
	for _, name := range []string{"app.tenant", "app.view", "app.function", "search_path"} {
		after(executing("SET LOCAL " + name + " = 'a'"))(func(group *load.Group) {
			sees := executing("SELECT 1 / (btrim(current_setting('" + name + "'), chr(34)) = 'a')::integer")
			h.Check(t, group.Run(ctx, sees, sees, sees))
		})
	}
	after(nothing, asTenant)(func(group *load.Group) {
		_, err := load.All(ctx, group.Source(), plan, load.Options{})
		h.ErrorIs(t, err, pgslots.ErrInvalid)
		h.Contains(t, err.Error(), "app.tenant", "Options.Setup")
		h.ErrorIs(t, group.Run(ctx, nothing, nothing), pgslots.ErrInvalid)
		h.ErrorIs(t, group.Run(ctx, nothing), pgslots.ErrInvalid)
	})
	unlisted, seesUnlisted := executing("SET LOCAL app.unlisted = 'a'"), executing("SELECT 1 / (current_setting('app.unlisted') = 'a')::integer")
	after(unlisted)(func(group *load.Group) { h.Check(t, group.Run(ctx, seesUnlisted, seesUnlisted, seesUnlisted)) })
	after(unlisted, unlisted)(func(group *load.Group) { h.Check(t, group.Run(ctx, seesUnlisted, seesUnlisted, seesUnlisted)) })
	for name, value := range map[string]string{"timezone": "'Asia/Tokyo'", "search_path": "a", "app.unlisted": "a"} {
		after(nothing, executing("SET LOCAL "+name+" = "+value))(func(group *load.Group) {
			_, err := load.All(ctx, group.Source(), fan("length(current_setting('app.unlisted', true))"), load.Options{})
			h.ErrorIs(t, err, pgslots.ErrInvalid)
			h.Contains(t, err.Error(), name)
		})
	}
	after()(func(group *load.Group) {
		_, err := load.All(ctx, group.Source(), load.Query[item]("SELECT 1 AS id FROM set_config('app.tenant', 'a', true)"), load.Options{})
		h.Check(t, err)
		everyChildSees(t, 2, group.Source(), plan, load.Options{})
	})
	after(asTenant, asTenant, asTenant)(func(group *load.Group) {
		var together sync.WaitGroup
		together.Add(3)
		meet := func(ctx context.Context, _ *pgx.Conn) error { together.Done(); together.Wait(); return ctx.Err() }
		h.Check(t, h.Receive(t, "three functions at once", h.Go(func() error { return group.Run(ctx, meet, meet, meet) })))
	})
}
