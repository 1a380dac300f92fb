package govern_test

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/govern"
)

func TestOneClientInALoopIsPacedAndGoesOn(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	g := start(t, db.DSN, govern.Config{Queue: role.Name, Signals: dial(db)})
	g.awaitLog("to=0.05")
	h.Expect(db.Admin, 1, "SELECT effective_limit FROM pgslots.queues")

	// Whoever has the slot keeps it, and after that nobody gets it for a while.
	backfill := db.Connect(role).Exec(h.Acquire)
	const withheld = "SELECT count(*) FROM pgslots._locks() l, pgslots.queues q WHERE l.pid = q.governor_pid AND pgslots._kind_of(l.key) = 'slot' AND l.granted"
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pg_stat_activity a, pgslots.queues q WHERE a.pid = q.governor_pid AND a.wait_event IN ('advisory', 'PgSleep'))")
	backfill.Exec("COMMIT")
	h.AwaitValue(db.Admin, 4, withheld)
	next := db.WaitIn(backfill, h.Acquire)
	db.StaysAtHead(next, 300*time.Millisecond)
	next.Admitted().Exec("COMMIT")

	db.Admin.Exec("UPDATE dial SET value = 0")
	g.awaitLog("to=1 ")
	h.AwaitValue(db.Admin, true, "SELECT ("+withheld+") < 4")
}

func TestGovernorsHeedRealLatenciesAndShareARegistry(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	slow, silent := db.LimitedRole(2), db.LimitedRole(2)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	registry, changes, latencies := prometheus.NewRegistry(), make(chan govern.Change, 9), map[string]*govern.Latencies{slow.Name: {}, silent.Name: {}}
	for queue, probe := range map[string]string{slow.Name: "SELECT 1", silent.Name: "SELECT 1 / 0"} {
		running.Go(func() {
			if err := govern.Run(ctx, h.Config(t, db.DSN), govern.Config{
				Queue: queue, Floor: new(1), Latency: time.Minute, Probe: []string{probe}, Latencies: latencies[queue],
				Metrics: registry, OnChange: func(c govern.Change) { changes <- c }, Logger: slog.New(slog.DiscardHandler),
			}); err != nil {
				t.Error(err)
			}
		})
	}
	h.Await(t, "changes", 2, func() int {
		for range 100 {
			latencies[slow.Name].Observe(time.Hour)
		}
		return len(changes)
	})
	reasons := map[string]string{slow.Name: "latency is 1h0m0s", silent.Name: "division by zero"}
	for range 2 {
		change := <-changes
		h.Equal(t, "the limits", [2]float64{change.From, change.To}, [2]float64{2, 1})
		h.Contains(t, change.Reason, reasons[change.Queue])
	}
	h.Equal(t, "limits served", testutil.CollectAndCount(registry, "pgslots_governor_effective_limit"), 2)
}
