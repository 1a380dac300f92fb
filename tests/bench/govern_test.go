package bench_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/govern"
)

const (
	webQuery    = "SELECT abalance FROM pgbench_accounts WHERE aid = 4711"
	reportQuery = "SELECT aid % 500, sum(abalance), avg(aid::numeric) FROM pgbench_accounts GROUP BY 1"
)

// shop is 4 web clients beside reporting clients under a limit of 16, and some more that no queue holds back.
type shop struct {
	*h.DB
	queue     string
	unqueued  atomic.Int32
	mu        sync.Mutex
	latencies []float64
	reports   int
	// times are the web's, for a governor.
	times govern.Latencies
}

func openShop(b *testing.B, reporters int, report string) *shop {
	s := &shop{DB: accountsDB(b, "max_connections=100", "max_parallel_workers_per_gather=0", "jit=off")}
	role := s.LimitedRole(16)
	s.queue = role.Name
	ctx, stop := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	client := func(dsn string, step func(conn *pgx.Conn)) {
		conn := h.Connect(b, dsn).Conn
		clients.Go(func() {
			for ctx.Err() == nil {
				step(conn)
			}
		})
	}
	run := func(conn *pgx.Conn, sql string, note func()) {
		if _, err := conn.Exec(ctx, sql); err != nil && ctx.Err() == nil {
			b.Error(err)
			stop()
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		note()
	}
	for range reporters {
		client(role.DSN, func(conn *pgx.Conn) { run(conn, h.Acquire+";"+report+"; COMMIT", func() { s.reports++ }) })
	}
	for range 4 {
		client(s.DSN, func(conn *pgx.Conn) {
			time.Sleep(5 * time.Millisecond)
			started := time.Now()
			run(conn, webQuery, func() {
				s.latencies = append(s.latencies, time.Since(started).Seconds()*1000)
				s.times.Observe(time.Since(started))
			})
		})
	}
	for i := range int32(4) {
		client(s.DSN, func(conn *pgx.Conn) {
			if i >= s.unqueued.Load() {
				time.Sleep(100 * time.Millisecond)
				return
			}
			run(conn, reportQuery, func() {})
		})
	}
	b.Cleanup(func() {
		stop()
		clients.Wait()
	})
	return s
}

// measure gives the web's p90 in milliseconds, the reports a second, and the effective limit of each second.
func (s *shop) measure(settle time.Duration, seconds int) (p90, rate float64, limits []int) {
	time.Sleep(settle)
	s.mu.Lock()
	s.latencies, s.reports = nil, 0
	s.mu.Unlock()
	started := time.Now()
	for range seconds {
		time.Sleep(time.Second)
		limits = append(limits, h.Value[int](s.Admin, "SELECT effective_limit FROM pgslots.queues"))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	slices.Sort(s.latencies)
	return s.latencies[len(s.latencies)*9/10], float64(s.reports) / time.Since(started).Seconds(), limits
}

func (s *shop) govern(b *testing.B, goal float64) *h.Daemon {
	return h.Start(b, h.CLI(b, nil, "govern", s.queue, "--latency", fmt.Sprintf("%.2fms", goal), "--probe", webQuery, "--dsn", s.DSN))
}

// bestFixed gives the most reports a second that a fixed limit finishes within the goal.
func (s *shop) bestFixed(goal float64) (most float64) {
	for limit := 2; limit <= 5; limit++ {
		s.Admin.Exec("SELECT pgslots.set_role_limit($1, $2)", s.queue, limit)
		p90, reports, _ := s.measure(time.Second/2, 6)
		fmt.Printf("| a fixed limit of %d | %s of the goal | %s reports a second |\n", limit, figure(p90/goal), figure(reports))
		if p90 <= goal {
			most = max(most, reports)
		}
	}
	return most
}

// compare takes a function that starts a governor, and returns the one that stops it.
func (s *shop) compare(start func(goal float64) (stop func())) {
	ungoverned, _, _ := s.measure(2*time.Second, 5)
	goal := ungoverned / 3
	stop := start(goal)
	p90, reports, limits := s.measure(15*time.Second, 20)
	stop()
	fmt.Printf("| web p90 from 15 s after the start, goal %s ms, ungoverned %s ms | %s ms, limits %v | %s of the goal, %s of the best fixed limit's reports |\n",
		figure(goal), figure(ungoverned), figure(p90), limits, figure(p90/goal), figure(reports/s.bestFixed(goal)))
}

func BenchmarkGovernorSettles(b *testing.B) {
	h.CLI(b, nil) // Built before the load begins.
	s := openShop(b, 32, reportQuery)
	s.compare(func(goal float64) func() {
		governor, started := s.govern(b, goal), time.Now()
		return func() {
			fmt.Printf("| the governor's backends | %s%% of a core | |\n", figure(100*backendsTime(b, s.DB, "pgslots govern").Seconds()/time.Since(started).Seconds()))
			pid := h.Value[int](s.Admin, "SELECT governor_pid FROM pgslots.queues")
			killed := time.Now()
			h.Check(b, governor.Kill())
			h.AwaitValue(s.Admin, 0, "SELECT count(*) FROM pg_locks WHERE pid = $1", pid)
			fmt.Printf("| the configured limit is back after a kill | %v | |\n", time.Since(killed).Round(time.Millisecond))
		}
	})
}

func BenchmarkGovernorHearsTheWeb(b *testing.B) {
	s := openShop(b, 32, reportQuery)
	s.compare(func(goal float64) func() {
		ctx, stop := context.WithCancel(b.Context())
		config := govern.Config{Queue: s.queue, Latency: time.Duration(goal * float64(time.Millisecond)), Latencies: &s.times, Logger: slog.New(slog.DiscardHandler)}
		ended := h.Go(func() error { return govern.Run(ctx, h.Config(b, s.DSN), config) })
		return func() {
			stop()
			h.Check(b, <-ended)
		}
	})
}

// One client, whose parallel workers fill the server.
func BenchmarkGovernorPaces(b *testing.B) {
	h.CLI(b, nil)
	s := openShop(b, 1, "SET LOCAL max_parallel_workers_per_gather = 7; SET LOCAL min_parallel_table_scan_size = 0; SET LOCAL parallel_setup_cost = 0; SET LOCAL parallel_tuple_cost = 0;"+reportQuery)
	ungoverned, allReports, _ := s.measure(time.Second, 5)
	goal := ungoverned / 2
	s.govern(b, goal)
	p90, reports, _ := s.measure(10*time.Second, 20)
	fmt.Printf("| one client, goal %s ms, ungoverned %s ms | %s of the goal | %s of its ungoverned pace |\n", figure(goal), figure(ungoverned), figure(p90/goal), figure(reports/allReports))
}

func BenchmarkGovernorFollows(b *testing.B) {
	h.CLI(b, nil)
	s := openShop(b, 32, reportQuery)
	s.unqueued.Store(2)
	ungoverned, _, _ := s.measure(2*time.Second, 5)
	goal := ungoverned / 2.5
	s.govern(b, goal)
	for _, unqueued := range []int32{2, 4, 2} {
		s.unqueued.Store(unqueued)
		p90, _, limits := s.measure(15*time.Second, 9)
		fmt.Printf("| from 15 s after the reports outside the queue become %d | %s ms, limits %v | %s of the goal |\n", unqueued, figure(p90), limits, figure(p90/goal))
	}
}
