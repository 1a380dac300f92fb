package load_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
	"github.com/pgslots/pgslots/pgslots/schema"
)

func TestSnapshotLoadsBalanceWhereReadCommittedTears(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE accounts AS SELECT n AS id, 0::bigint AS a, 0::bigint AS b, 300::bigint AS own FROM generate_series(1, 20) n")
	var stop atomic.Bool
	writer := h.Connect(t, db.DSN)
	written := h.Go(func() (err error) {
		for !stop.Load() && err == nil {
			err = writer.Try("UPDATE accounts SET own = own - 3, a = a + 1, b = b + 2")
		}
		return err
	})
	pool := h.Pool(t, db.DSN, 2)
	for _, run := range loaders[item]() {
		balances := func(source load.Source) bool {
			// New text each time, since a plan that has proved quick would use one lane.
			plan := load.Query("SELECT id, own AS value FROM accounts -- "+rand.Text(),
				child("a", "SELECT id AS parent, a AS value FROM accounts WHERE id = ANY($1)"),
				child("b", "SELECT id AS parent, b AS value FROM accounts WHERE id = ANY($1)"))
			var total int64
			for _, account := range finished(t, start(t.Context(), run, source, plan, load.Options{MaxBytes: 4096})) {
				total += account.Value + account.Below["a"][0].Value + account.Below["b"][0].Value
			}
			return total == 20*300
		}
		for range 40 {
			h.Equal(t, "a snapshot balances", balances(load.Snapshot(pool)) && balances(load.Conn(db.Admin.Conn)), true)
		}
		h.Await(t, "read committed balances", false, func() bool { return balances(load.ReadCommitted(pool)) })
	}
	stop.Store(true)
	h.Check(t, h.Receive(t, "the writer", written))
}

func TestNoQueryStartsBeforeEveryLaneHasJoined(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(10)
	pool := h.Pool(t, role.DSN, 10)
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	wide := child("first", "SELECT parent, parent AS id FROM unnest($1::bigint[]) parent",
		child("x", "SELECT unnest($1::bigint[]) AS parent"), child("y", "SELECT unnest($1::bigint[]) AS parent"), child("z", "SELECT unnest($1::bigint[]) AS parent"))
	pending := start(t.Context(), load.All[item], load.Snapshot(pool), load.Query("SELECT ("+blocked+")::bigint AS id", wide), load.Options{Lanes: 8})
	awaitBlocked(db, 1)
	h.Expect(db.Admin, [2]int{3, 1}, "SELECT ARRAY[count(backend_xmin), count(DISTINCT backend_xmin::text)] FROM pg_stat_activity WHERE usename = $1", role.Name)
	h.Expect(db.Admin, "3 2", "SELECT string_agg(weight || ' ' || cardinality(lanes), ',') FROM pgslots.tickets")
	h.Equal(t, "connections opened", pool.Stat().NewConnsCount(), 3)
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	finished(t, pending)
	allReturned(db, pool)
}

func TestALoadWaitsOnceThenRunsAsWideAsIsFree(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC; SELECT pg_advisory_lock(1)")
	role := db.LimitedRole(3)
	pool := h.Pool(t, role.DSN, 4)
	db.Hold(role)
	leaving := db.Connect(role).Exec("BEGIN; SELECT slot_acquire(weight => 2); INSERT INTO ledger VALUES (1)")

	_, err := load.All(t.Context(), load.Snapshot(pool), fan("1", "1"), load.Options{Timeout: 20 * time.Millisecond})
	h.ErrorIs(t, err, pgslots.ErrTimeout)
	var waits []pgslots.Outcome
	opts := load.Options{OnWait: func(_ context.Context, w pgslots.Wait) { waits = append(waits, w.Outcome) }}
	const rows = "SELECT count(*) FROM ledger"
	pending := start(t.Context(), load.All[item], load.Snapshot(pool), fan(blocked, rows, blocked, "slot_acquire()"), opts)
	db.AwaitCounts(3, 1)
	h.Equal(t, "connections held while waiting", pool.Stat().AcquiredConns(), 1)
	leaving.Exec("COMMIT")
	awaitBlocked(db, 2)
	db.AwaitCounts(3, 0)
	h.Equal(t, "lanes", pool.Stat().AcquiredConns(), 2)
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	h.Equal(t, "rows committed during the wait", finished(t, pending)[0].Below["c1"][0].Value, 1)
	h.Equal(t, "waits", fmt.Sprint(waits), "[admitted]")

	var key string
	_, err = load.All(t.Context(), load.Snapshot(pool), fan("1", "1"), load.Options{Key: "acme", OnWait: func(_ context.Context, w pgslots.Wait) { key = w.Key }})
	h.Check(t, err)
	h.Equal(t, "the key of a load that did not wait", key, "acme")
}

func TestAtReadCommittedEachQueryTakesASlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	pending := start(t.Context(), load.All[item], load.ReadCommitted(h.Pool(t, db.LimitedRole(2).DSN, 4)), fan(blocked, blocked, blocked), load.Options{})
	db.AwaitCounts(2, 1)
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	finished(t, pending)
}

func TestInstallingPgslotsReachesOpenConnections(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	source := load.Conn(db.Connect(role).Conn)
	db.Admin.Exec("DROP SCHEMA pgslots CASCADE")
	finished(t, start(t.Context(), load.All[item], source, fan(), load.Options{}))
	_, err := schema.Migrate(t.Context(), h.Config(t, db.DSN))
	h.Check(t, err)
	db.SetLimit(role, 0)
	_, err = load.All(t.Context(), source, fan(), load.Options{Timeout: time.Millisecond})
	h.ErrorIs(t, err, pgslots.ErrTimeout)
}

func TestFiftyLoadsAtOnceAllFinish(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	for _, limit := range []int{-1, 1} {
		pool := h.Pool(t, h.Route(t, db.LimitedRole(limit).DSN), 2)
		var pending []<-chan result
		for i := range 50 {
			source := []load.Source{load.Snapshot(pool), load.ReadCommitted(pool)}[i%2]
			pending = append(pending, start(t.Context(), loaders[item]()[[]string{"all", "all", "stream"}[i%3]], source, fan("1", "2", "3"), load.Options{}))
		}
		for _, p := range pending {
			h.Equal(t, "value", finished(t, p)[0].Below["c2"][0].Value, 3)
		}
		allReturned(db, pool)
	}
}

func TestAKilledLaneGivesAnErrorAndNoRows(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	for _, victim := range []string{"wait_event = 'advisory'", "state = 'idle in transaction'"} {
		pool := h.Pool(t, role.DSN, 3)
		db.Admin.Exec("SELECT pg_advisory_lock(1)")
		pending := start(t.Context(), load.All[item], load.Snapshot(pool), fan("1", blocked), load.Options{})
		awaitBlocked(db, 1)
		h.AwaitValue(db.Admin, 1, "SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity WHERE usename = $1 AND "+victim, role.Name)
		db.Admin.Exec("SELECT pg_advisory_unlock(1)")
		r := h.Receive(t, "the load", pending)
		h.WantSQLState(t, victim, r.err, "57P01")
		h.Equal(t, "rows", len(r.rows), 0)
		db.AwaitNoLocks()
	}
}

func TestDDLBetweenTwoLanesEndsTheLoad(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE ledger (n integer); CREATE FUNCTION count_late() RETURNS bigint LANGUAGE plpgsql AS " +
		"'BEGIN WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.005); END LOOP; RETURN (SELECT count(*) FROM ledger); END'; " +
		"SELECT pg_advisory_lock(1)")
	pending := start(t.Context(), load.All[item], load.Snapshot(h.Pool(t, db.DSN, 2)), fan("SELECT count(*) FROM ledger", "count_late()"),
		load.Options{LockTimeout: 50 * time.Millisecond})
	const locks = "SELECT count(*) FROM pg_locks WHERE relation = 'ledger'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
	h.AwaitValue(db.Admin, 1, locks)
	ddl := h.Connect(t, db.DSN).Start("ALTER TABLE ledger ADD m integer")
	h.AwaitValue(db.Admin, 2, locks)
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	err := h.Receive(t, "the load", pending).err
	wantPath(t, err, "c1")
	h.WantSQLState(t, "the load", err, "55P03")
	h.Check(t, h.Receive(t, "the DDL", ddl))
}

func TestAnIdleLaneOutlivesTheIdleTimeout(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	db.Admin.Exec("ALTER ROLE "+role.Name+" SET idle_in_transaction_session_timeout = '1s'").
		Exec("SELECT pgslots.set_role_limit($1, 3, idle_timeout => '800 ms')", role.Name)
	source := load.Snapshot(h.Pool(t, role.DSN, 3))
	// A stall of the machine can outlast the timeout too. A lane that is left idle does so every time.
	h.Await(t, "the load's error", nil, func() error {
		_, err := load.All(t.Context(), source, fan("1", "pg_sleep(1.5)::text || '0'", "1"), load.Options{})
		return err
	})
}

func TestAPoolOverTwoServersNeverMixesThem(t *testing.T) {
	t.Parallel()
	var dsns []string
	for range 2 {
		dsns = append(dsns, h.Cluster(t).DSN())
	}
	var opened atomic.Int64
	pool := h.Pool(t, dsns[0], 4, func(config *pgxpool.Config) {
		config.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error {
			other := h.Config(t, dsns[opened.Add(1)%2])
			c.Port, c.Password = other.Port, other.Password
			return nil
		}
	})
	for range 4 {
		ports := map[int64]bool{}
		const port = "inet_server_port()"
		for _, rows := range finished(t, start(t.Context(), load.All[item], load.Snapshot(pool), fan(port, port, port, port), load.Options{}))[0].Below {
			ports[rows[0].Value] = true
		}
		h.Equal(t, "servers seen", len(ports), 1)
	}
	h.Equal(t, "connections opened", opened.Load(), 4)
}

func TestAGroupsSnapshotCanBeJoined(t *testing.T) {
	t.Parallel()
	db, ctx := h.NewDB(t), t.Context()
	db.Admin.Exec("CREATE TABLE ledger AS SELECT 1 AS n; GRANT ALL ON ledger TO PUBLIC")
	role := db.LimitedRole(3)
	pool := h.Pool(t, role.DSN, 6)
	first, err := load.OpenGroup(ctx, pool, load.Options{Lanes: 3})
	h.Check(t, err)
	db.Admin.Exec("INSERT INTO ledger VALUES (2)")

	var second *load.Group
	joined := h.Go(func() (err error) {
		second, err = load.JoinGroup(ctx, pool, first.ID(), load.Options{Lanes: 2})
		return err
	})
	db.AwaitCounts(3, 1)
	var together sync.WaitGroup
	together.Add(3)
	meet := func(context.Context, *pgx.Conn) error { together.Done(); together.Wait(); return nil }
	h.Check(t, first.Run(ctx, meet, meet, meet))
	h.Check(t, first.Close(ctx))
	h.Check(t, h.Receive(t, "joining", joined))

	h.Equal(t, "lanes", second.Lanes(), 2)
	const rows = "SELECT count(*) FROM ledger"
	for _, run := range loaders[item]() {
		for _, below := range finished(t, start(ctx, run, second.Source(), fan(rows, rows, rows), load.Options{}))[0].Below {
			h.Equal(t, "rows in the snapshot", below[0].Value, 1)
		}
	}
	outsider := h.Connect(t, db.DSN).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '" + second.ID() + "'")
	h.Expect(outsider, 1, rows)
	outsider.Exec("COMMIT")
	err = second.Run(ctx, func(ctx context.Context, conn *pgx.Conn) error { _, err := conn.Exec(ctx, "COMMIT"); return err })
	h.Contains(t, fmt.Sprint(err), "ended its lane's transaction")
	h.Check(t, second.Close(ctx))

	for _, id := range []string{first.ID(), "'; DROP TABLE ledger; --"} {
		_, err = load.JoinGroup(ctx, pool, id, load.Options{})
		h.Contains(t, fmt.Sprint(err), "cannot join snapshot")
	}
	allReturned(db, pool)
}
