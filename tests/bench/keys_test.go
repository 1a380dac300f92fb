package bench_test

import (
	"context"
	"errors"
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
)

func BenchmarkKeysAtScale(b *testing.B) {
	db := h.NewDB(b)
	used, unused := db.LimitedRole(1000), db.LimitedRole(1000)
	db.Admin.Exec(`SELECT pgslots.configure_queue(queue, '{"key_limit": 1}') FROM pgslots.queues`)
	h.Check(b, <-db.Connect(used).Start(`DO $$ BEGIN FOR n IN 1 .. 1000000 LOOP
		PERFORM set_config('pgslots.key', n::text, true), slot_acquire(); COMMIT; END LOOP; END $$`))
	compare("an acquire after a million keys, against none", "µs", 7, acquireTime(db, used.DSN+"&pgslots.key=acme"), acquireTime(db, unused.DSN+"&pgslots.key=acme"))
}

func BenchmarkKeysInACrowd(b *testing.B) {
	for _, c := range []struct {
		name, settings string
		holders        int
	}{
		{"at their key limit", `{"active_limit": 1000, "key_limit": 1}`, 200},
		{"that hold one slot each of 201", `{"active_limit": 201, "key_from": "pgslots.key"}`, 200},
		{"for 8 slots", `{"active_limit": 8, "key_from": "pgslots.key"}`, 8},
	} {
		b.Run(c.name, func(b *testing.B) {
			db := h.NewDBOn(b, h.OwnServer(b, "max_connections=500"))
			used, unused := db.LimitedRole(0), db.LimitedRole(0)
			db.Admin.Exec("SELECT pgslots.configure_queue(queue, $1) FROM pgslots.queues", c.settings)
			for key := range c.holders {
				h.Connect(b, fmt.Sprint(used.DSN, "&pgslots.key=", key)).Exec(h.Acquire)
			}
			for key := range 200 {
				h.Connect(b, fmt.Sprint(used.DSN, "&pgslots.key=", key)).Start(h.Acquire)
			}
			db.AwaitCounts(c.holders, 200)
			pids := h.Value[[]int](db.Admin, "SELECT array_agg(pid) FROM pg_stat_activity WHERE usename = $1 AND state = 'active'", used.Name)
			for _, when := range []string{"first", "next"} {
				before := processorSeconds(b, pids)
				time.Sleep(3 * time.Second)
				fmt.Printf("| 200 keys with a waiter %s, in the %s 3 s | %.0f%% of a core | |\n", c.name, when, (processorSeconds(b, pids)-before)/3*100)
			}
			if c.holders == 200 {
				compare("an acquire beside them, against another queue of that server", "µs", 5,
					acquireTime(db, used.DSN+"&pgslots.key=acme"), acquireTime(db, unused.DSN+"&pgslots.key=acme"))
			}
		})
	}
}

// way runs one query under a slot, for that key.
type way func(ctx context.Context, key, query string) error

// forEachWay gives a queue of 8 with keys, and each kind of caller in turn.
func forEachWay(b *testing.B, settings string, measure func(b *testing.B, name string, run way)) {
	for _, name := range []string{"SQL", "library", "Line", "loads", "proxy"} {
		b.Run(name, func(b *testing.B) {
			db := h.NewDB(b)
			role := db.LimitedRole(8)
			db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "pgslots.key"}'::jsonb || $2)`, role.Name, settings)
			dsn, line := role.DSN, (*pgslots.Line)(nil)
			switch name {
			case "proxy":
				dsn = h.Via(b, h.StartProxy(b, db.DSN).Address, dsn)
			case "Line":
				line = pgslots.NewLineWith(pgslots.LineConfig{MaxWaiting: max(h.Value[int](db.Admin, "SELECT max_waiting FROM pgslots.queues"), 0)})
			}
			pool := h.Pool(b, dsn, 52, func(c *pgxpool.Config) { c.MinConns = 34 })
			measure(b, name, func(ctx context.Context, key, query string) error {
				switch name {
				case "library", "Line":
					return pgslots.BeginFunc(ctx, pool, pgslots.Options{Key: key, Line: line}, func(tx pgx.Tx) error {
						_, err := tx.Exec(ctx, query)
						return err
					})
				case "loads":
					_, err := load.All(ctx, load.Snapshot(pool), load.Query[User]("SELECT 1::bigint AS id, '' AS name FROM ("+query+") s"), load.Options{Key: key})
					return err
				}
				return pgslots.Classify(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
					first := "SET LOCAL pgslots.key = '" + key + "'"
					if name == "SQL" {
						first += "; SELECT slot_acquire()"
					}
					_, err := tx.Exec(ctx, first)
					if err == nil {
						_, err = tx.Exec(ctx, query)
					}
					return err
				}))
			})
		})
	}
}

// tenant is what the clients of one key did between two moments.
type tenant struct {
	mu sync.Mutex
	// slots is how many it had at work on average.
	slots float64
	// waits is the time of each call that was not its query's, in milliseconds.
	waits           sample
	calls, refusals atomic.Int64
	await           func()
}

// startTenant measures from a second from now, for that long.
func startTenant(b *testing.B, run way, key string, clients int, work, pause, length time.Duration) *tenant {
	t, from := new(tenant), time.Now().Add(time.Second)
	until := from.Add(length)
	t.await = join(b, clients, func(ctx context.Context) error {
		ctx, cancel := context.WithDeadline(ctx, until.Add(work+100*time.Millisecond))
		defer cancel()
		for ; time.Now().Before(until); time.Sleep(pause) {
			started := time.Now()
			err := run(ctx, key, fmt.Sprintf("SELECT pg_sleep(%f)", work.Seconds()))
			ended := time.Now()
			t.calls.Add(1)
			switch {
			case errors.Is(err, pgslots.ErrQueueFull):
				t.refusals.Add(1)
				time.Sleep(20 * time.Millisecond)
			case ended.After(until) && err != nil:
			case err != nil:
				return err
			case ended.After(from):
				t.mu.Lock()
				t.slots += max(min(work, ended.Sub(from))-max(ended.Sub(until), 0), 0).Seconds() / length.Seconds()
				t.waits = append(t.waits, (ended.Sub(started)-work).Seconds()*1000)
				t.mu.Unlock()
			}
		}
		return nil
	})
	return t
}

func BenchmarkKeysBesideANoisyOne(b *testing.B) {
	forEachWay(b, "{}", func(b *testing.B, name string, run way) {
		noisy := startTenant(b, run, "noisy", 16, 2*time.Second, 0, 3*time.Second)
		quiet := startTenant(b, run, "quiet", 1, 0, 130*time.Millisecond, 3*time.Second)
		noisy.await()
		quiet.await()
		fmt.Printf("| %s: a quiet key's call beside 16 clients of 2 s | %v ms | they hold %.1f slots |\n", name, quiet.waits, noisy.slots)
	})
}

func BenchmarkKeysWithUnequalWork(b *testing.B) {
	forEachWay(b, "{}", func(b *testing.B, name string, run way) {
		short := startTenant(b, run, "short", 16, 30*time.Millisecond, 0, 5*time.Second)
		long := startTenant(b, run, "long", 16, time.Second, 0, 5*time.Second)
		short.await()
		long.await()
		fmt.Printf("| %s: slot time of 16 clients at 30 ms, beside 16 at 1 s | %.1f against %.1f slots | %.0f%% |\n",
			name, short.slots, long.slots, 100*short.slots/(short.slots+long.slots))
	})
}

func BenchmarkKeysInAFullLine(b *testing.B) {
	forEachWay(b, `{"max_waiting": 20}`, func(b *testing.B, name string, run way) {
		var tenants []*tenant
		for key := range 5 {
			tenants = append(tenants, startTenant(b, run, fmt.Sprint(key), 8, 300*time.Millisecond, 0, 2*time.Second))
		}
		// Three quiet ones, so that the spare slot is often taken.
		for key := range 3 {
			tenants = append(tenants, startTenant(b, run, fmt.Sprint("quiet", key), 1, 50*time.Millisecond, 50*time.Millisecond, 2*time.Second))
		}
		var calls, refusals [2]int64
		for i, t := range tenants {
			t.await()
			calls[i/5], refusals[i/5] = calls[i/5]+t.calls.Load(), refusals[i/5]+t.refusals.Load()
		}
		fmt.Printf("| %s: refusals of quiet keys, and of five noisy ones that fill max_waiting | %d of %d | %d of %d |\n",
			name, refusals[1], calls[1], refusals[0], calls[0])
	})
}
