package bench_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

func BenchmarkSlotsContended(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=100"))
	role, pooled := db.LimitedRole(4), h.PgBouncer(b, db.Role("free").DSN, "transaction", 4)
	for _, work := range []string{"pg_sleep(0.005)", "pg_sleep(0.001)", "1"} {
		rest := "SELECT " + work + ";\nCOMMIT;\n"
		compare("SQL callers, 32 clients, limit 4, `SELECT "+work+"`, against PgBouncer", "a second", 5,
			pgbench(b, role.DSN, 32, 3, acquiringBegin+rest), pgbench(b, pooled, 32, 3, plainBegin+rest))
	}
}

// transactions gives how many point selects a second 256 goroutines make, each in a transaction from begin.
func transactions(b *testing.B, begin func(context.Context) (pgx.Tx, error)) func() float64 {
	run := func() float64 {
		var group errgroup.Group
		var done atomic.Int64
		ctx, started := context.Background(), time.Now()
		for range 256 {
			group.Go(func() error {
				for ; time.Since(started) < time.Second; done.Add(1) {
					tx, err := begin(ctx)
					if err == nil {
						err = tx.QueryRow(ctx, "SELECT abalance FROM pgbench_accounts WHERE aid = $1", 1+rand.IntN(100_000)).Scan(new(int))
					}
					if err == nil {
						err = tx.Commit(ctx)
					}
					if err != nil {
						return err
					}
				}
				return nil
			})
		}
		h.Check(b, group.Wait())
		return float64(done.Load()) / time.Since(started).Seconds()
	}
	run()
	return run
}

func BenchmarkSlotsFromGo(b *testing.B) {
	db := accountsDB(b)
	role := db.LimitedRole(4)
	// Debian's PgBouncer cannot carry prepared statements, so neither side has them.
	unprepared := func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec }
	peer := transactions(b, h.Pool(b, h.PgBouncer(b, db.Role("free").DSN, "transaction", 4), 256, unprepared).Begin)
	for _, c := range []struct {
		name string
		turn time.Duration
	}{{"a Line", 0}, {"a Line with turns of 10 ms", 10 * time.Millisecond}, {"a Line with turns of 25 ms", 25 * time.Millisecond}} {
		pool := h.Pool(b, role.DSN, 10, unprepared)
		opts := pgslots.Options{Line: pgslots.NewLineWith(pgslots.LineConfig{Turn: c.turn})}
		compare("Go, 256 goroutines, limit 4, "+c.name+", against PgBouncer", "a second", 5,
			transactions(b, func(ctx context.Context) (pgx.Tx, error) { return pgslots.Begin(ctx, pool, opts) }), peer)
	}
	unlined := h.Pool(b, role.DSN, 10, unprepared)
	compare("Go, 256 goroutines, limit 4, no Line, against PgBouncer", "a second", 3,
		transactions(b, func(ctx context.Context) (pgx.Tx, error) { return pgslots.Begin(ctx, unlined, pgslots.Options{}) }), peer)
	compare("Go, 256 goroutines, a pool of 4 and no pgslots, against PgBouncer", "a second", 5,
		transactions(b, h.Pool(b, role.DSN, 4, unprepared).Begin), peer)
}

func BenchmarkSlotsUncontended(b *testing.B) {
	db := accountsDB(b)
	limited, free := db.LimitedRole(4), db.Role("free")
	db.Admin.Exec("CREATE FUNCTION nothing() RETURNS float8 LANGUAGE plpgsql AS 'BEGIN RETURN 0; END'")
	measure := func(name, dsn, begin string) {
		compare("uncontended, "+name+", against no call", "a second", 15, pgbench(b, dsn, 1, 1, begin+pointSelect), pgbench(b, dsn, 1, 1, plainBegin+pointSelect))
	}
	measure("an empty function", free.DSN, "BEGIN \\; SELECT nothing();\n")
	measure("role with a limit", limited.DSN, acquiringBegin)
	measure("role with no queue", free.DSN, acquiringBegin)
	db.Admin.Exec("SELECT pgslots.set_enabled(false)")
	measure("queuing off", limited.DSN, acquiringBegin)
}

const oneAcquire = h.Acquire + "; COMMIT"

// acquireTime is the mean time of an acquire that is its own transaction, over several sessions, in microseconds.
func acquireTime(db *h.DB, dsn string) func() float64 {
	var sessions []*h.Session
	for range 16 {
		sessions = append(sessions, h.Connect(db.T, dsn))
	}
	all := milliseconds(5, func() {
		for _, s := range sessions {
			for range 100 {
				s.Exec(oneAcquire)
			}
		}
	})
	return func() float64 { return all() * 1000 / 1600 }
}

func BenchmarkSlotsAtScale(b *testing.B) {
	server := h.OwnServer(b, "max_connections=600")
	lone, many, busy := h.NewDBOn(b, server), h.NewDBOn(b, server), h.NewDBOn(b, server)
	peer := acquireTime(lone, lone.LimitedRole(4).DSN)
	many.Admin.Exec("SELECT pgslots.create_queue('q' || n, 4) FROM generate_series(1, 999) n")
	compare("an acquire with 1,000 queues, against one", "µs", 7, acquireTime(many, many.LimitedRole(4).DSN), peer)
	role := busy.LimitedRole(1000)
	for range 500 {
		busy.Hold(role)
	}
	compare("an acquire with 500 of 1,000 slots held, against an empty queue", "µs", 7, acquireTime(busy, role.DSN), peer)
}

// processorSeconds is the time that the processes have run for.
func processorSeconds(b *testing.B, pids []int) (seconds float64) {
	for _, pid := range pids {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", pid))
		h.Check(b, err)
		seconds += number(b, string(stat), `^(\d+)`) / 1e9
	}
	return seconds
}

func BenchmarkSlotsInTheDemo(b *testing.B) {
	var unlimited, limited, lower, finished sample
	for range 5 {
		out := h.Succeed(b, h.CLI(b, nil, "demo", "--dsn", h.Server.DSN)).Stdout
		before, after := number(b, out, `web p99 +([\d.]+)`), number(b, out, `web p99 .* ms +([\d.]+)`)
		unlimited, limited, lower = append(unlimited, before), append(limited, after), append(lower, before/after)
		finished = append(finished, number(b, out, `reports finished +\d+ +(\d+)`)/number(b, out, `reports finished +(\d+)`))
	}
	fmt.Printf("| web p99 with no limit, against limit 1 | %v against %v ms | %v |\n| reports finished under limit 1, against none | | %v |\n",
		unlimited, limited, lower, finished)
}
