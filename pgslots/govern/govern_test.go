package govern_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/govern"
)

func TestMain(m *testing.M) { h.Main(m, h.NoGoroutineLeft) }

type governor struct {
	t       *testing.T
	log     h.Transcript
	stop    func()
	metrics *prometheus.Registry
}

func start(t *testing.T, dsn string, config govern.Config) *governor {
	return startWith(t, h.Config(t, dsn), config)
}

func startWith(t *testing.T, connection *pgx.ConnConfig, config govern.Config) *governor {
	g := &governor{t: t, metrics: prometheus.NewRegistry()}
	config.Metrics = g.metrics
	config.Logger = slog.New(slog.NewTextHandler(&g.log, nil))
	ctx, cancel := context.WithCancel(context.Background())
	ended := h.Go(func() error { return govern.Run(ctx, connection, config) })
	g.stop = sync.OnceFunc(func() {
		cancel()
		h.Check(t, h.Receive(t, "the governor's end", ended))
	})
	t.Cleanup(func() {
		if g.stop(); t.Failed() {
			t.Log(g.log.String())
		}
	})
	return g
}

func (g *governor) awaitLog(text string) {
	g.t.Helper()
	h.Await(g.t, "a log line with "+text, true, func() bool { return strings.Contains(g.log.String(), text) })
}

func awaitLimit(s *h.Session, limit int) {
	h.AwaitValue(s, limit, "SELECT effective_limit FROM pgslots.queues")
}

// dial is a signal that the test sets. It starts unhealthy.
func dial(db *h.DB) []govern.Signal {
	db.Admin.Exec("CREATE TABLE dial AS SELECT 100 AS value")
	return []govern.Signal{{SQL: "SELECT value FROM dial", Below: 10}}
}

func TestACutAdmitsNobodyUntilTheHoldersAreFewerAndARaiseDoes(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	// Holders that came through the line hold their slots in another way than those that found one free.
	early := []*h.Session{db.Hold(role), db.Hold(role), db.Hold(role), db.Hold(role)}
	holders := early[:1]
	for _, s := range early[1:] {
		waiter := db.Wait(role)
		s.Exec("COMMIT")
		holders = append(holders, waiter.Admitted())
	}
	next := db.Wait(role)
	g := start(t, db.DSN, govern.Config{Queue: role.Name, Floor: new(2), Signals: dial(db)})
	awaitLimit(db.Admin, 2)
	g.awaitLog(`from=4 to=2 reason="signal_1 is 100, against a goal of 10"`)
	for _, holder := range holders[2:] {
		holder.Exec("COMMIT")
		db.StaysAtHead(next, 100*time.Millisecond)
	}
	holders[1].Exec("COMMIT")
	next.Admitted()
	h.Expect(db.Admin, "4 2 0 t", "SELECT concat_ws(' ', active_limit, active, waiting, governor_pid > 0) FROM pgslots.queues")
	h.Expect(db.Admin, "2 0 0", "SELECT concat_ws(' ', count(*), (SELECT count(*) FROM pgslots.bypassers), (SELECT count(*) FROM pgslots._stray_locks())) FROM pgslots.tickets")
	h.Check(t, testutil.GatherAndCompare(g.metrics, strings.NewReader(fmt.Sprintf(`# HELP pgslots_governor_signal_healthy Whether the signal is below its goal.
# TYPE pgslots_governor_signal_healthy gauge
pgslots_governor_signal_healthy{database=%q,queue=%q,signal="signal_1"} 0
`, db.Name, role.Name)), "pgslots_governor_signal_healthy"))

	last := db.Wait(role)
	db.Admin.Exec("UPDATE dial SET value = 0")
	last.Admitted()
	g.awaitLog("from=2 to=3")
}

func TestAHeavyWaiterPassesAndTheConfiguredLimitIsFollowed(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	g := start(t, db.DSN, govern.Config{Queue: role.Name, Signals: []govern.Signal{{SQL: "SELECT 1 / 0", Below: 1}}})
	awaitLimit(db.Admin, 1)
	g.awaitLog("division by zero")
	heavy := db.Connect(role).Exec("BEGIN; SELECT slot_acquire(weight => 3)")
	awaitLimit(db.Admin, 1)
	heavy.Exec("COMMIT")

	const withheld = "SELECT count(*) FROM pgslots._locks() l, pgslots.queues q WHERE l.pid = q.governor_pid AND pgslots._kind_of(l.key) = 'slot'"
	for _, limit := range []int{9, 2} {
		db.SetLimit(role, limit)
		h.AwaitValue(db.Admin, limit-1, withheld)
		holder := db.Hold(role)
		h.Expect(db.Connect(role), false, "SELECT slot_try_acquire()")
		holder.Exec("COMMIT")
	}
	db.SetLimit(role, -1)
	g.awaitLog("standing by, because the queue has no limit")
	db.AwaitNoLocks()
}

func TestASecondGovernorTakesOverAndALostOneComesBack(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	signals := dial(db)
	first := start(t, db.DSN, govern.Config{Queue: role.Name, Floor: new(2), Signals: signals})
	awaitLimit(db.Admin, 2)
	second := start(t, db.DSN, govern.Config{Queue: role.Name, Floor: new(3), Signals: signals})
	second.awaitLog("another governor has the queue")
	first.stop()
	awaitLimit(db.Admin, 3)

	lost := h.Value[int](db.Admin, "SELECT governor_pid FROM pgslots.queues")
	db.Admin.Exec("SELECT pg_terminate_backend($1)", lost)
	h.AwaitValue(db.Admin, true, "SELECT coalesce(governor_pid <> $1 AND effective_limit = 3, false) FROM pgslots.queues", lost)
	second.awaitLog("lost the server")
	second.stop()
	db.AwaitNoLocks()
}

func TestASlowProbeCutsTheLimitEvenAsTheQueuesOwnRole(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Hold(role)
	start(t, role.DSN, govern.Config{Queue: role.Name, Floor: new(0), Latency: time.Millisecond, Probe: []string{"BEGIN", "SELECT pg_sleep(0.02)", "COMMIT"}}).awaitLog("latency is")
	awaitLimit(db.Admin, 0)
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.bypassers")
}

func TestRunawaysAreCancelledAndThenDisconnectedOnceSomeoneWaits(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	busy, idle := db.Hold(role), db.Hold(role)
	report := busy.Start("SELECT pg_sleep(600)")
	h.AwaitValue(db.Admin, 1, "SELECT idle_holders FROM pgslots.queues")
	g := start(t, db.DSN, govern.Config{Queue: role.Name, MaxHold: time.Millisecond})
	h.AwaitValue(db.Admin, true, "SELECT governor_pid IS NOT NULL FROM pgslots.queues")
	time.Sleep(300 * time.Millisecond) // The governor gets a chance to act when it must not.
	db.AwaitCounts(2, 0)

	waited := db.Connect(role).Start("BEGIN; SELECT slot_acquire(weight => 2); COMMIT")
	h.WantSQLState(t, "the runaway", h.Receive(t, "the cancel", report), "57014")
	h.Check(t, h.Receive(t, "the waiter", waited))
	g.awaitLog(fmt.Sprintf(`disconnected a holder that stayed after a cancel" queue=%s pid=%d`, role.Name, idle.PID))
	busy.Exec("ROLLBACK")
}

func TestWhatCannotWorkIsAnErrorAtTheStart(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	queue, plain := db.LimitedRole(2), db.Role("plain")
	db.Admin.Exec("SELECT pgslots.create_queue('open', -1), pgslots.create_queue('vast', 1001); CREATE TABLE secret (n integer)")
	db.Admin.Exec("CREATE FUNCTION page_view() RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM slot_acquire(); END'")
	signal := func(sql string) govern.Config {
		return govern.Config{Queue: queue.Name, Signals: []govern.Signal{{SQL: sql, Below: 1}}}
	}
	refuse := func(dsn string, config govern.Config, says string, kinds ...error) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
		defer cancel()
		err := govern.Run(ctx, h.Config(t, dsn), config)
		h.ErrorIs(t, err, kinds...)
		h.Contains(t, fmt.Sprint(err), says)
	}
	refuse(plain.DSN, govern.Config{Queue: queue.Name}, "nothing to govern by", pgslots.ErrInvalid)
	refuse(plain.DSN, govern.Config{Queue: "nowhere", Latency: 1}, "does not exist", pgslots.ErrNotFound)
	refuse(plain.DSN, govern.Config{Queue: "open", Latency: 1}, "needs a limit", pgslots.ErrInvalid)
	refuse(plain.DSN, govern.Config{Queue: "vast", Latency: 1}, "at most 1000", pgslots.ErrInvalid)
	refuse(plain.DSN, govern.Config{Queue: queue.Name, Latency: 1, Floor: new(3)}, "floor of 3", pgslots.ErrInvalid)
	refuse(plain.DSN, govern.Config{Queue: queue.Name, ReplicaLag: 1}, "pg_read_all_stats", pgslots.ErrPermission)
	refuse(plain.DSN, govern.Config{Queue: queue.Name, MaxHold: 1}, "pg_signal_backend", pgslots.ErrPermission)
	refuse(plain.DSN, signal("SELECT count(*) FROM secret"), "secret", pgslots.ErrPermission)
	for sql, says := range map[string]string{"SELEC 1": "syntax", "SELECT 1, 2": "2 columns", "VALUES (1), (2)": "2 rows", "SELECT interval '1s'": "epoch"} {
		refuse(plain.DSN, signal(sql), says, pgslots.ErrInvalid)
	}
	for _, probe := range []string{"BEGIN; SELECT slot_acquire(); COMMIT", "SELECT page_view()"} {
		refuse(queue.DSN, govern.Config{Queue: queue.Name, Latency: time.Minute, Probe: []string{probe}}, "takes a slot", pgslots.ErrInvalid)
	}
	refuse(db.DSN, govern.Config{Queue: queue.Name, Latency: time.Minute, Probe: []string{"INSERT INTO secret VALUES (1)"}}, "must change nothing", pgslots.ErrInvalid)
	refuse(db.DSN, govern.Config{Queue: queue.Name, Latency: time.Minute, Probe: []string{"BEGIN", "COMMIT", "INSERT INTO secret VALUES (1)"}}, "must change nothing", pgslots.ErrInvalid)
	h.Expect(db.Admin, 0, "SELECT count(*) FROM secret")
	refuse(h.Via(t, h.StartProxy(t, db.DSN).Address, queue.DSN), signal("SELECT 0"), "server itself")
}
