package bench_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

// join starts that many waiters, and returns the function that waits for them to finish.
func join(b *testing.B, waiters int, work func(context.Context) error) (await func()) {
	var group sync.WaitGroup
	for range waiters {
		group.Go(func() {
			if err := work(b.Context()); err != nil {
				b.Error(err)
			}
		})
	}
	return group.Wait
}

// oldestSnapshot watches the role's sessions for that long. It dates a snapshot by the transaction ids that it hands out.
func oldestSnapshot(db *h.DB, role string, watch time.Duration) (oldest time.Duration) {
	var issued []time.Time
	first := h.Value[int](db.Admin, "SELECT pg_current_xact_id()::text::integer")
	for until := time.Now().Add(watch); time.Now().Before(until); time.Sleep(100 * time.Millisecond) {
		for latest := h.Value[int](db.Admin, "SELECT pg_current_xact_id()::text::integer"); len(issued) < latest-first; {
			issued = append(issued, time.Now())
		}
		xmin := h.Value[int](db.Admin, "SELECT coalesce(min(backend_xmin::text::integer), 2e9::integer) FROM pg_stat_activity WHERE usename = $1", role)
		if i := max(xmin-first-1, 0); i < len(issued) {
			oldest = max(oldest, time.Since(issued[i]))
		}
	}
	return oldest
}

func BenchmarkWaitsOnTheBench(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, crowdConnections, "autovacuum=off"))
	role := db.LimitedRole(4)
	proxied := h.Via(b, h.StartProxy(b, db.DSN).Address, role.DSN)
	for _, c := range []struct {
		way     string
		waiters int
		watch   time.Duration
	}{{"library", 100, 6 * time.Second}, {"proxy", 100, 6 * time.Second}, {"library", 1000, 28 * time.Second}} {
		dsn := map[string]string{"library": role.DSN, "proxy": proxied}[c.way]
		pool := h.Pool(b, dsn, 2*int32(c.waiters)) // Waiters get half of it.
		work := func(ctx context.Context) error {
			if c.way == "proxy" {
				_, err := pool.Exec(ctx, "SELECT random()")
				return err
			}
			return pgslots.BeginFunc(ctx, pool, pgslots.Options{}, func(pgx.Tx) error { return nil })
		}
		// The first line opens the connections, and has them compile what a wait needs.
		var inLine time.Duration
		var await func()
		for round := range 2 {
			db.SetLimit(role, 0)
			started := time.Now()
			await = join(b, c.waiters, work)
			for h.Value[int](db.Admin, "SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND wait_event IN ('advisory', 'PgSleep')", role.Name) < c.waiters {
				time.Sleep(100 * time.Millisecond)
			}
			if inLine = time.Since(started); round == 0 {
				db.SetLimit(role, 4)
				await()
			}
		}
		pids := h.Value[[]int](db.Admin, "SELECT array_agg(pid) FROM pg_stat_activity WHERE usename = $1", role.Name)
		oldest := oldestSnapshot(db, role.Name, c.watch*3/7)
		used, started := processorSeconds(b, pids), time.Now()
		oldest = max(oldest, oldestSnapshot(db, role.Name, c.watch*4/7))
		share := 100 * (processorSeconds(b, pids) - used) / time.Since(started).Seconds()
		db.SetLimit(role, 4)
		started = time.Now()
		await()
		fmt.Printf("| %d waiters, %s | oldest snapshot %.1f s | %.1f%% of a core | all in line in %.1f s | drained in %.1f s |\n",
			c.waiters, c.way, oldest.Seconds(), share, inLine.Seconds(), time.Since(started).Seconds())
		pool.Close()
	}
}

// The line is a pause, which is the longest there can be.
func BenchmarkWaitsBesideAHotRow(b *testing.B) {
	server := h.OwnServer(b, "autovacuum=off")
	ours, peer := h.NewDBOn(b, server), h.NewDBOn(b, server)
	role := ours.LimitedRole(0)
	pool := h.Pool(b, role.DSN, 2*40) // Waiters get half of it.
	await := join(b, 40, func(ctx context.Context) error {
		return pgslots.BeginFunc(ctx, pool, pgslots.Options{}, func(pgx.Tx) error { return nil })
	})
	pooler := h.PgBouncer(b, peer.Role("free").DSN, "transaction", 1)
	holder := h.Connect(b, pooler).Exec("BEGIN")
	for range 40 {
		h.Connect(b, pooler).Start("SELECT")
	}
	buffers := map[*h.DB]sample{}
	for _, db := range []*h.DB{ours, peer} {
		db.Admin.Exec("CREATE TABLE hot (id integer PRIMARY KEY, n integer); INSERT INTO hot VALUES (1, 0); SET enable_seqscan = off; SET enable_bitmapscan = off")
	}
	started := time.Now()
	for _, length := range []time.Duration{10 * time.Second, time.Minute} {
		for ; time.Since(started) < length; time.Sleep(2 * time.Millisecond) {
			for _, db := range []*h.DB{ours, peer} {
				plan := h.Value[string](db.Admin.Exec("UPDATE hot SET n = n + 1 WHERE id = 1"), "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT n FROM hot WHERE id = 1")
				if time.Since(started) > length-5*time.Second {
					buffers[db] = append(buffers[db], number(b, plan, `"Shared Hit Blocks": (\d+)`))
				}
			}
		}
		fmt.Printf("| buffers for a hot row after %v, against PgBouncer | %v against %v |\n", length, buffers[ours], buffers[peer])
		clear(buffers)
	}
	holder.Exec("COMMIT")
	ours.SetLimit(role, 4)
	await()
}

func BenchmarkSlotsBesideManyLocks(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=100", "max_locks_per_transaction=1024"))
	run := pgbench(b, db.LimitedRole(4).DSN, 32, 4, acquiringBegin+"SELECT pg_sleep(0.005);\nCOMMIT;\n")
	compare("contended 5 ms transactions beside 50,000 locks, against none", "a second", 3, func() float64 {
		defer db.Admin.Exec("BEGIN; SELECT count(pg_advisory_xact_lock(n)) FROM generate_series(1, 50000) n").Exec("COMMIT")
		return run()
	}, run)
}

// firstAcquire is the median time of a new session's first acquire, in milliseconds.
func firstAcquire(db *h.DB, dsn string) func() float64 {
	return func() float64 {
		var times sample
		for range 9 {
			s := h.Connect(db.T, dsn)
			started := time.Now()
			s.Exec(oneAcquire)
			times = append(times, time.Since(started).Seconds()*1000)
			h.Check(db.T, s.Conn.Close(context.Background()))
		}
		return times.median()
	}
}

// policyOf writes a policy with that many queues, each bound to nobody and granted to all.
func policyOf(b *testing.B, queues int) string {
	var text strings.Builder
	text.WriteString("queues:\n")
	for i := range queues {
		fmt.Fprintf(&text, "  q%d: {active_limit: 4, max_waiting: 10, queue_timeout: 30s, granted_to: public}\n", i)
	}
	file := filepath.Join(b.TempDir(), "policy.yaml")
	h.Check(b, os.WriteFile(file, []byte(text.String()), 0o600))
	return file
}

func BenchmarkSlotsWithManyQueues(b *testing.B) {
	few, many, released := h.NewDB(b), h.NewDB(b), h.NewReleasedDB(b, 2)
	role := few.LimitedRole(4)
	compare("a session's first acquire, against schema 2", "ms", 5, firstAcquire(few, role.DSN), firstAcquire(released, released.LimitedRole(4).DSN))
	apply := func(db *h.DB, queues int) func() float64 {
		file := policyOf(b, queues)
		return func() float64 {
			started := time.Now()
			h.Succeed(b, h.CLI(b, nil, "apply", file, "--dsn", db.DSN))
			return time.Since(started).Seconds()
		}
	}
	h.Succeed(b, h.CLI(b, nil, "version"))
	compare("`apply` of 5,000 queues, against 500", "s", 1, apply(many, 5000), apply(few, 500))
	view := func(db *h.DB) func() float64 {
		return milliseconds(3, func() { db.Admin.Exec("SELECT * FROM pgslots.queues") })
	}
	compare("the `queues` view at 5,000 queues, against 500", "ms", 5, view(many), view(few))
	compare("a first acquire at 5,000 queues, against 500", "ms", 5, firstAcquire(many, many.LimitedRole(4).DSN), firstAcquire(few, role.DSN))
}

func BenchmarkSlotsAfterChanges(b *testing.B) {
	db, crowded, released := h.NewDB(b), h.NewDB(b), h.NewReleasedDB(b, 2)
	fresh, lowered, keyed := db.LimitedRole(4), db.LimitedRole(300), db.LimitedRole(4)
	peer := acquireTime(db, fresh.DSN)
	compare("an acquire, against schema 2", "µs", 7, peer, acquireTime(released, released.LimitedRole(4).DSN))
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, n) FROM generate_series(299, 4, -1) n", lowered.Name)
	compare("an acquire after stepping a limit down from 300, against a fresh queue", "µs", 7, acquireTime(db, lowered.DSN), peer)
	db.Admin.Exec(`SELECT pgslots.create_queue('total', 8), pgslots.configure_queue($1, '{"key_limit": 2, "parent": "total"}')`, keyed.Name)
	withKey := acquireTime(db, keyed.DSN+"&pgslots.key=acme")
	compare("an acquire with a key and a parent, against neither", "µs", 7, withKey, peer)

	for range 13 {
		db.LimitedRole(4)
	}
	for range 65 {
		crowded.LimitedRole(4)
	}
	compare("a role with no queue beside 65 bound roles, against 16", "µs", 7, acquireTime(crowded, crowded.Role("free").DSN), acquireTime(db, db.Role("free").DSN))
}
