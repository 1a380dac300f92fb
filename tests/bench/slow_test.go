package bench_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
)

// request is what one client sends at a time, each statement by itself.
type request func(client int) []string

func one(format string, args ...any) []string { return []string{fmt.Sprintf(format, args...)} }

// report computes for some 200 ms with 20 rounds, and is a point select with none.
func report(label string, rounds int) string {
	return fmt.Sprintf("SELECT sum(aid + n) AS %s FROM generate_series(1, %d) n, LATERAL (SELECT aid FROM pgbench_accounts WHERE aid > n OFFSET 0) a", label, rounds)
}

func pageView(int) []string {
	return one("SELECT abalance AS c%d FROM pgbench_accounts WHERE aid = %d", rand.IntN(20), 1+rand.IntN(100_000))
}

// storm is quick clients beside slow ones.
type storm struct {
	quickDSN, slowDSN string
	quick, slow       request
	slowClients       int
	settle, measure   time.Duration
}

type weather struct {
	p99, reportsASecond float64
	mostRunning         int
	// backAfter is when the last quick request of over 100 ms ended.
	backAfter time.Duration
}

func (s storm) run(b *testing.B, db *h.DB) (w weather) {
	var sessions []*h.Session
	for i := range 4 + s.slowClients {
		sessions = append(sessions, h.Connect(b, map[bool]string{true: s.quickDSN, false: s.slowDSN}[i < 4]))
	}
	started := time.Now()
	ctx, cancel := context.WithTimeout(b.Context(), s.settle+s.measure)
	defer cancel()
	var mu sync.Mutex
	var times []float64
	var clients sync.WaitGroup
	for i, session := range sessions {
		clients.Go(func() {
			defer func() { _ = session.Conn.PgConn().Conn().Close() }()
			next := s.slow
			if i < 4 {
				next = s.quick
				time.Sleep(20 * time.Millisecond) // The slow ones come first.
			}
			for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
				began := time.Now()
				for _, sql := range next(i) {
					if _, err := session.Conn.Exec(ctx, sql); err != nil && ctx.Err() == nil {
						b.Error(err)
					}
				}
				mu.Lock()
				took, counts := time.Since(began), time.Since(started) > s.settle
				if i < 4 && took > 100*time.Millisecond {
					w.backAfter = time.Since(started)
				}
				if i < 4 && counts {
					times = append(times, took.Seconds()*1000)
				} else if counts && ctx.Err() == nil {
					w.reportsASecond += 1 / s.measure.Seconds()
				}
				mu.Unlock()
			}
		})
	}
	for time.Sleep(s.settle); ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		w.mostRunning = max(w.mostRunning, h.Value[int](db.Admin, "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'SELECT sum%(1, 20)%'"))
	}
	clients.Wait()
	h.AwaitValue(db.Admin, 0, "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%SELECT sum%' AND pid <> pg_backend_pid()")
	slices.Sort(times)
	w.p99 = times[len(times)*99/100]
	return w
}

func BenchmarkSlowerThan(b *testing.B) {
	db := accountsDB(b, "max_connections=400", "jit=off", "max_parallel_workers_per_gather=0")
	db.Admin.Exec("GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC")
	mixed, apart, free := db.LimitedRole(1), db.LimitedRole(1), db.Role("free")
	var serial atomic.Int64
	slow := func(int) []string { return []string{report("total", 20)} }
	everNew := func(int) []string { return []string{report(fmt.Sprint("r", serial.Add(1)), 20)} }
	within := func(first func(int) string, rounds int) request {
		return func(client int) []string { return []string{"BEGIN", first(client), report("total", rounds), "COMMIT"} }
	}
	write := func(client int) string {
		return fmt.Sprintf("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = %d", client)
	}
	b.Run("Floor", func(b *testing.B) {
		dsn := h.Via(b, h.StartProxy(b, db.DSN).Address, free.DSN)
		beside := func(slowClients int) func() float64 {
			return func() float64 {
				return storm{dsn, dsn, pageView, slow, slowClients, 200 * time.Millisecond, 2 * time.Second}.run(b, db).p99
			}
		}
		compare("quick p99 beside one slow client and no queue, against none", "ms", 3, beside(1), beside(0))
	})
	for _, c := range []struct {
		name, settings string
		quick, slow    request
		clients        int
		// before is what the slow clients' statement was like earlier. A cold proxy has seen nothing.
		before request
		cold   bool
	}{
		{name: "OneShape", slow: slow},
		{name: "TenTimes", slow: slow, clients: 160},
		{name: "EverNew", slow: everNew},
		{name: "TurnsSlow", slow: slow, before: func(int) []string { return []string{report("total", 0)} }},
		{name: "AfterARead", slow: within(func(client int) string { return pageView(client)[0] }, 20)},
		{name: "AfterAWrite", slow: within(write, 20)},
		{name: "OneTenant", settings: `, "key_from": "app.tenant"`, slow: within(func(int) string { return "SET LOCAL app.tenant = large" }, 20),
			quick: within(func(int) string { return fmt.Sprint("SET LOCAL app.tenant = small", rand.IntN(50)) }, 0)},
		{name: "Outliers", slow: slow, quick: func(int) []string { return one("SELECT pg_sleep(%v)", 0.08*float64(rand.IntN(100)/99)) }},
		{name: "ColdOneShape", slow: slow, cold: true},
		{name: "ColdEverNew", slow: everNew, cold: true},
	} {
		b.Run(c.name, func(b *testing.B) {
			db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", mixed.Name, `{"slower_than": "50ms"`+cmp.Or(c.settings, `, "key_from": null`)+`}`)
			address := h.StartProxy(b, db.DSN).Address
			dsn := h.Via(b, address, mixed.DSN)
			s := storm{quickDSN: dsn, slowDSN: dsn, quick: c.quick, slow: c.slow, settle: 300 * time.Millisecond, measure: 2 * time.Second}
			if s.quick == nil {
				s.quick = pageView
			}
			alone := s.run(b, db)
			for i := 0; c.before != nil && i < 5; i++ {
				h.Connect(b, dsn).Exec(c.before(0)[0])
			}
			if c.cold {
				s.quickDSN = h.Via(b, h.StartProxy(b, db.DSN).Address, mixed.DSN)
				s.slowDSN = s.quickDSN
			}
			s.slowClients, s.settle, s.measure = max(c.clients, 16), 2*time.Second, 4*time.Second
			ours := s.run(b, db)
			s.quickDSN, s.slowDSN, s.settle = h.Via(b, address, free.DSN), h.Via(b, address, apart.DSN), 500*time.Millisecond
			peer := s.run(b, db)
			fmt.Printf("| %s | quick p99 %s ms; alone %s; ratio %s; on a role apart %s | slow %s/s; apart %s; ratio %s | at most %d at once | last stall ended at %.1f s |\n",
				c.name, figure(ours.p99), figure(alone.p99), figure(ours.p99/alone.p99), figure(peer.p99), figure(ours.reportsASecond), figure(peer.reportsASecond),
				figure(ours.reportsASecond/peer.reportsASecond), ours.mostRunning, ours.backAfter.Seconds())
		})
	}
}

func BenchmarkProxyQuick(b *testing.B) {
	db := accountsDB(b, "max_connections=400")
	sorted, free := db.LimitedRole(4), db.Role("free")
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"slower_than": "50ms"}'), pgslots.create_queue('jobs', 1)`, sorted.Name).
		Exec("SELECT pgslots.bind_role_when('jobs', role, 'pgslots.tag.job', 'Export*') FROM unnest($1::text[]) role", []string{sorted.Name, free.Name})
	const tagged = "\\set id random(1, 100000)\nSELECT abalance FROM pgbench_accounts WHERE aid = :id /*action='show',controller='orders',job='Mail:id'*/;\n"
	address, peer := h.StartProxy(b, db.DSN).Address, h.PgBouncer(b, free.DSN, "session", 64)
	for _, c := range []struct{ name, dsn, script string }{{"Plain", sorted.DSN, ""}, {"Tags", sorted.DSN, tagged}, {"FreeTags", free.DSN, tagged}} {
		for _, clients := range []int{1, 8, 64} {
			b.Run(fmt.Sprint(c.name, clients), func(b *testing.B) {
				seconds := 2 + clients/32
				compare(b.Name()+", against PgBouncer", "a second", 5, pgbench(b, h.Via(b, address, c.dsn), clients, seconds, c.script), pgbench(b, peer, clients, seconds, c.script))
			})
		}
	}
}

func BenchmarkProxyShapes(b *testing.B) {
	db := h.NewDB(b)
	role := db.LimitedRole(4)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"slower_than": "1min"}')`, role.Name)
	proxy := h.StartProxy(b, db.DSN)
	s := h.Connect(b, h.Via(b, proxy.Address, role.DSN)+" default_query_exec_mode=exec")
	for done := 0; done < 1_000_000; {
		var batch pgx.Batch
		for range 1000 {
			done++
			batch.Queue(fmt.Sprint("SELECT random() AS c", done))
		}
		h.Check(b, s.Conn.SendBatch(b.Context(), &batch).Close())
		if done == 100_000 || done == 1_000_000 {
			fmt.Printf("| proxy's peak RSS after %d shapes | %s MB | |\n", done, figure(peakResident(b, proxy.Pid)))
		}
	}
	proxy = h.StartProxy(b, db.DSN)
	s = h.Connect(b, h.Via(b, proxy.Address, role.DSN))
	for _, megabytes := range []int{100, 15} {
		for range 3 {
			s.Exec("SELECT random(), length('" + strings.Repeat("x", megabytes<<20) + "')")
		}
		fmt.Printf("| proxy's peak RSS after statements of %d MB | %s MB | |\n", megabytes, figure(peakResident(b, proxy.Pid)))
	}
}
