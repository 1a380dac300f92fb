package bench_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

func BenchmarkServerWide(b *testing.B) {
	server := h.OwnServer(b, "max_connections=100", "max_locks_per_transaction=1024")
	var db *h.DB
	var dsns []string
	for range 20 {
		db = h.NewDBOn(b, server)
		role := db.Role("app")
		db.Admin.Exec(`SELECT pgslots.bind_role(pgslots.configure_queue(pgslots.create_queue('reports', 4), '{"server_wide": true}'), $1)`, role.Name)
		dsns = append(dsns, role.DSN)
	}
	ours, peer := h.Connect(b, dsns[0]), db.Connect(db.LimitedRole(4))
	for _, locks := range []int{0, 50000} {
		db.Admin.Exec("BEGIN").Exec("SELECT count(pg_advisory_xact_lock(n)) FROM generate_series(1, $1) n", locks)
		compare(fmt.Sprintf("a server-wide acquire beside %d locks, against a plain one", locks), "ms", 5,
			milliseconds(20, func() { ours.Exec(oneAcquire) }), milliseconds(20, func() { peer.Exec(oneAcquire) }))
		var pids []int
		var awaits []func()
		var done atomic.Int64
		ctx, stop := context.WithCancel(b.Context())
		for _, dsn := range dsns {
			s := h.Connect(b, dsn)
			pids, awaits = append(pids, s.PID), append(awaits, join(b, 1, func(context.Context) (err error) {
				for ; err == nil && ctx.Err() == nil; done.Add(1) {
					err = s.Try(h.Acquire + "; SELECT pg_sleep(1); COMMIT")
				}
				return err
			}))
		}
		time.Sleep(3500 * time.Millisecond)
		used, before := processorSeconds(b, pids), done.Load()
		time.Sleep(8 * time.Second)
		fmt.Printf("| 20 databases with work of 1 s, beside %d locks | %.1f of 4 slots in use | %.0f%% of a core |\n",
			locks, float64(done.Load()-before)/8, (processorSeconds(b, pids)-used)/8*100)
		stop()
		for _, await := range awaits {
			await()
		}
		db.Admin.Exec("COMMIT")
	}
}
