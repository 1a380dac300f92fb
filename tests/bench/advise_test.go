package bench_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// callers are clients that each repeat a statement, with a pause.
type callers struct {
	dsn     string
	clients int
	pause   time.Duration
	sql     func() string
}

// outcome is what callers saw.
type outcome struct {
	mu      sync.Mutex
	times   []float64
	refused int
}

func (o *outcome) percentile(percent int) float64 {
	slices.Sort(o.times)
	return o.times[(len(o.times)-1)*percent/100]
}

// drive runs the callers, each through via, for as long as during takes. It counts refusals throughout, and times after the warm-up.
func drive(b *testing.B, via func(string) string, warmUp time.Duration, during func(), all ...callers) (outcomes []*outcome) {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	begin := make(chan struct{})
	var from time.Time
	for _, c := range all {
		o := new(outcome)
		outcomes = append(outcomes, o)
		for range c.clients {
			conn := h.Connect(b, via(c.dsn)).Conn.PgConn()
			context.AfterFunc(ctx, func() { _ = conn.CancelRequest(context.Background()) })
			running.Go(func() {
				defer func() { _ = conn.Close(context.Background()) }()
				for <-begin; ctx.Err() == nil; time.Sleep(c.pause) {
					started := time.Now()
					err := conn.Exec(context.Background(), c.sql()).Close()
					took, refused := time.Since(started), pgcall.SQLState(err) == "55Q02"
					o.mu.Lock()
					switch {
					case ctx.Err() != nil:
					case refused:
						o.refused++
					case err != nil:
						b.Error(err)
					case time.Now().After(from):
						o.times = append(o.times, took.Seconds()*1000)
					}
					if o.mu.Unlock(); refused {
						time.Sleep(time.Second)
					}
				}
			})
		}
	}
	from = time.Now().Add(warmUp)
	close(begin)
	time.Sleep(warmUp)
	during()
	stop()
	running.Wait()
	return outcomes
}

var (
	listenKey = regexp.MustCompile(`listen: [0-9.:]+`)
	choices   = regexp.MustCompile(`(slower_than|active_limit|max_waiting|key_from|latency): [\w.]+`)
)

const watched = 6 * time.Second

func lookUp() string {
	return fmt.Sprint("SELECT abalance FROM pgbench_accounts WHERE aid = ", 1+rand.N(100_000))
}

func sumUp(rows int) string {
	return fmt.Sprint("SELECT max(md5(aid::text || filler)), sum(abalance) FROM pgbench_accounts WHERE aid <= ", rows)
}

func sumAll() string { return sumUp(100_000) }

// followAdvice gives what the callers saw while advise watched, what they saw through serve with its advice enforced, and that advice.
func followAdvice(b *testing.B, db *h.DB, via func(string) string, all ...callers) (before, after []*outcome, chosen string) {
	var advice string
	before = drive(b, via, time.Second, func() {
		advice = h.Succeed(b, h.CLI(b, nil, "advise", "--duration", watched.String(), "--dsn", db.DSN)).Stdout
	}, all...)

	file := filepath.Join(b.TempDir(), "policy.yaml")
	enforced := listenKey.ReplaceAllString(strings.ReplaceAll(advice, "    observe: true\n", ""), "listen: '127.0.0.1:0'")
	h.Check(b, os.WriteFile(file, []byte(enforced), 0o600))
	address := h.Start(b, h.CLI(b, nil, "serve", file, "--prune", "--dsn", db.DSN)).AwaitOutput(`Point the application at (\S+)\n`)
	after = drive(b, func(dsn string) string { return h.Via(b, address, dsn) }, 2*time.Second, func() { time.Sleep(watched) }, all...)
	return before, after, strings.Join(choices.FindAllString(advice, -1), ", ")
}

// BenchmarkAdvice runs each workload on the server itself while advise watches, and then through serve with the advice enforced.
func BenchmarkAdvice(b *testing.B) {
	h.CLI(b, nil)
	db := accountsDB(b, "max_connections=100", "max_parallel_workers_per_gather=0", "jit=off")
	ofTenant := func(tenant, rows int) string { return fmt.Sprintf("/*tenant='%d'*/ %s", tenant, sumUp(rows)) }
	for _, c := range []struct {
		name string
		// proxied puts a proxy with no policy in the way at first, to tell the cost of the advice from that of the hop.
		twoRoles, proxied bool
		quick, slow       callers
	}{
		{"Mixed", false, false, callers{sql: lookUp}, callers{clients: 32, sql: sumAll}},
		{"BI", true, false, callers{sql: lookUp}, callers{clients: 32, sql: sumAll}},
		{"Tenants", false, false, callers{sql: func() string { return ofTenant(1+rand.N(20), 20) }}, callers{clients: 32, sql: func() string { return ofTenant(0, 100_000) }}},
		{"HealthyBehindAProxy", false, true, callers{sql: lookUp}, callers{clients: 1, pause: 200 * time.Millisecond, sql: sumAll}},
		{"Healthy", false, false, callers{sql: lookUp}, callers{clients: 1, pause: 200 * time.Millisecond, sql: sumAll}},
	} {
		b.Run(c.name, func(b *testing.B) {
			c.quick.dsn, c.quick.clients, c.quick.pause = db.Role("web").DSN, 4, 5*time.Millisecond
			if c.slow.dsn = c.quick.dsn; c.twoRoles {
				c.slow.dsn = db.Role("bi").DSN
			}
			db.Admin.Exec("SELECT count(pgslots.drop_queue(queue)) FROM pgslots.queues")
			via := func(dsn string) string { return dsn }
			if c.proxied {
				bare := h.StartProxy(b, db.DSN).Address
				via = func(dsn string) string { return h.Via(b, bare, dsn) }
			}
			before, after, chosen := followAdvice(b, db, via, c.quick, c.slow)
			fmt.Printf("| advice, %s: %s | quick p50 %s to %s ms, p99 %s to %s ms, %d refused; slow p50 %s to %s ms, %d to %d done, %d refused | p99 %s times lower |\n",
				c.name, chosen,
				figure(before[0].percentile(50)), figure(after[0].percentile(50)), figure(before[0].percentile(99)), figure(after[0].percentile(99)), after[0].refused,
				figure(before[1].percentile(50)), figure(after[1].percentile(50)), len(before[1].times), len(after[1].times), after[1].refused,
				figure(before[0].percentile(99)/after[0].percentile(99)))
		})
	}
}

// BenchmarkChoice is the choice that someone with one mixed role faces: a pooler at each size, or serve with the advice enforced.
func BenchmarkChoice(b *testing.B) {
	h.CLI(b, nil)
	db := accountsDB(b, "max_connections=100", "max_parallel_workers_per_gather=0", "jit=off")
	role := db.Role("web")
	for _, reporters := range []int{12, 32} {
		quick := callers{dsn: role.DSN, clients: 4, pause: 5 * time.Millisecond, sql: lookUp}
		slow := callers{dsn: role.DSN, clients: reporters, sql: sumAll}
		show := func(name string, seen []*outcome) {
			fmt.Printf("| choice, %d reporters, %s | quick p50 %s ms, p99 %s ms, %d done, %d refused | slow %d done, %d refused |\n", reporters, name,
				figure(seen[0].percentile(50)), figure(seen[0].percentile(99)), len(seen[0].times), seen[0].refused, len(seen[1].times), seen[1].refused)
		}
		for _, size := range []int{2, reporters / 2, reporters, reporters + 1, reporters + quick.clients} {
			pooled := h.PgBouncer(b, role.DSN, "transaction", size)
			b.Run(fmt.Sprint("PgBouncer", size), func(b *testing.B) {
				show(fmt.Sprint("a pool of ", size), drive(b, func(string) string { return pooled }, time.Second, func() { time.Sleep(watched) }, quick, slow))
			})
			db.Admin.Exec("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename = $1", role.Name)
		}
		b.Run("Advised", func(b *testing.B) {
			db.Admin.Exec("SELECT count(pgslots.drop_queue(queue)) FROM pgslots.queues")
			_, after, chosen := followAdvice(b, db, func(dsn string) string { return dsn }, quick, slow)
			show(chosen, after)
		})
	}
}
