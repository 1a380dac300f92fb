package faults_test

import (
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/schema"
)

type fault struct {
	name     string
	perRound int
	// strike notes each blow that it deals.
	strike func(*world)
}

var faults = []fault{
	{"cancels", 10, func(w *world) { w.cancel(20) }},
	{"terminated backends", 5, func(w *world) { w.terminate(3) }},
	{"killed clients", 5, (*world).killClient},
	{"stopped clients", 1, func(w *world) { w.atEase(w.stopClient) }},
	{"killed proxies", 2, func(w *world) { w.replaceProxy(w.random.IntN(2)) }},
	{"resizes", 10, func(w *world) { w.setLimit(2 + w.random.IntN(w.random.IntN(24)+1)) }},
	{"pauses", 1, func(w *world) { w.pause(10) }},
	{"crowds", 1, func(w *world) { w.atEase(w.crowd) }},
	{"governors started or killed", 2, (*world).switchGovernor},
	{"migrations", 2, (*world).migrate},
	{"pile-ups ended by the guard", 1, (*world).pileUp},
	{"crashes", 1, (*world).crash},
	{"promotions", 1, (*world).promote},
	{"clones", 1, (*world).cutOverToClone},
}

// inject must find every client at work, and leaves them so.
func (w *world) inject(f fault) {
	struck := time.Now()
	w.blows = nil
	f.strike(w)
	w.awaitProgress()
	w.history.update(func() {
		w.history.faults[f.name]++
		for _, b := range w.blows {
			w.history.excuses = append(w.history.excuses, excuse{span{struck, time.Now()}, b})
		}
	})
}

func (w *world) cancel(times int)    { w.signal("pg_cancel_backend", times, []string{cancelled}) }
func (w *world) terminate(times int) { w.signal("pg_terminate_backend", times, disconnections) }

func (w *world) signal(function string, times int, causes []string) {
	for range times {
		pid := h.Value[int](w.admin, `SELECT victim FROM (
			SELECT (array_agg(pid ORDER BY application_name, pid))[1 + $1 % count(*)] AS victim FROM pg_stat_activity WHERE usename <> 'postgres'
		) chosen, `+function+"(victim)", w.random.IntN(1000))
		w.blows = append(w.blows, blow{pid: pid, causes: causes})
	}
}

func (w *world) killClient() {
	i := w.random.IntN(len(w.clients))
	w.clients[i].kill()
	w.clients[i] = w.start(w.clients[i].spec)
}

// pause makes every waiter under the parent wait long, and strikes once that many sit on one bench or another.
func (w *world) pause(sitters int) {
	w.whilePaused(func() {
		h.AwaitValue(w.admin, true, "SELECT count(*) >= $1 FROM sitters", sitters)
		w.cancel(3)
		w.terminate(1)
		w.killClient()
	})
}

func (w *world) whilePaused(steps func()) {
	w.admin.Exec("SELECT pgslots.pause_queue('total')")
	w.cut(0, steps)
	w.admin.Exec("SELECT pgslots.resume_queue('total')")
}

// crowd makes one line over a hundred long, strikes it, and lets it run until each of the crowd can have been admitted twice.
func (w *world) crowd() {
	crowd, size := w.start(w.spec("crowd", "server", "")), kinds["crowd"].goroutines
	w.whilePaused(func() {
		h.AwaitValue(w.admin, size, "SELECT count(*) FROM sitters WHERE application_name = 'crowd'")
		w.awaitLineOf(size)
		w.cancel(10)
		w.terminate(3)
	})
	for enough := crowd.visits.Load() + int64(2*size); crowd.visits.Load() < enough; {
		w.awaitProgressOf([]*process{crowd})
	}
	w.rest(crowd)
	crowd.kill()
}

// stopClient stops a process that has a place in line, until all others have gone past it. The pause is so that it
// holds no slot, which would rightly stay taken.
func (w *world) stopClient() {
	kind := []string{"wrapper", "Go turns", "load"}[w.random.IntN(3)]
	i := slices.IndexFunc(w.clients, func(p *process) bool { return p.spec.Kind == kind })
	stopped := w.clients[i]
	const latestCall = "SELECT max(query_start) FROM pg_stat_activity WHERE application_name = $1"
	h.Await(w.t, "a waiter that has stopped between two calls", true, func() bool {
		var latest time.Time
		w.whilePaused(func() {
			h.Await(w.t, "a stopped waiter", true, func() bool {
				h.Check(w.t, stopped.cmd.Process.Signal(syscall.SIGCONT))
				h.AwaitValue(w.admin, true, "SELECT count(*) > 0 FROM sitters WHERE application_name = $1", kind)
				h.Check(w.t, stopped.cmd.Process.Signal(syscall.SIGSTOP))
				h.AwaitValue(w.admin, 0, "SELECT count(*) FROM pg_stat_activity WHERE application_name = $1 AND state = 'active'", kind)
				latest = h.Value[time.Time](w.admin, latestCall, kind)
				return h.Value[bool](w.admin, `SELECT count(*) > 0 AND bool_and(t.state = 'waiting' AND a.state <> 'active')
					FROM pgslots.tickets t JOIN pg_stat_activity a USING (pid) WHERE a.application_name = $1`, kind)
			})
		})
		w.awaitProgressOf(slices.Delete(slices.Clone(w.clients), i, i+1))
		defer func() { h.Check(w.t, stopped.cmd.Process.Signal(syscall.SIGCONT)) }()
		// A signal takes a moment to stop a process, and a call may have been on its way.
		if h.Value[bool](w.admin, "SELECT coalesce(("+latestCall+") > $2, false)", kind, latest) {
			return false
		}
		// Those who passed it were let through by its absence, and not by the end of its session.
		h.Expect(w.admin, true, "SELECT count(*) > 0 FROM sitters WHERE application_name = $1", kind)
		return true
	})
}

// cut notes that the parent has a lower limit for as long as the steps take.
func (w *world) cut(limit int, steps func()) {
	from := time.Now()
	steps()
	w.history.update(func() { w.history.cuts = append(w.history.cuts, reign{span{from, time.Now()}, limit}) })
}

func (w *world) migrate() {
	_, err := schema.Migrate(w.t.Context(), h.Config(w.t, w.server.DSN()))
	h.Check(w.t, err)
}

// upgrade follows the manual, and so may fail no call.
func (w *world) upgrade() {
	from := time.Now()
	w.admin.Exec("SELECT pgslots.set_enabled(false)")
	h.AwaitValue(w.admin, 0, "SELECT count(*) FROM pgslots.tickets WHERE state = 'waiting'")
	w.migrate()
	w.admin.Exec("SELECT pgslots.set_enabled(true)")
	w.history.update(func() { w.history.disabled = span{from, time.Now()} })
}

// crash kills a backend, at which the server drops everyone and recovers from its log.
func (w *world) crash() {
	w.blows = append(w.blows, blow{causes: disconnections})
	bystander := h.Connect(w.t, w.server.DSN())
	backend, err := os.FindProcess(w.admin.PID)
	h.Check(w.t, err)
	h.Check(w.t, backend.Kill())
	h.Await(w.t, "the crash", true, func() bool { return bystander.Try("SELECT") != nil })
	h.Await(w.t, "the recovery", true, func() bool {
		conn, err := pgx.Connect(w.t.Context(), w.server.DSN())
		return err == nil && conn.Close(w.t.Context()) == nil
	})
	w.moveTo(w.server)
}

// promote uses a synchronous standby, since any other may lose acknowledged commits by design.
func (w *world) promote() {
	var standby *localpg.Cluster
	w.atEase(func() {
		standby = h.Standby(w.t, w.server)
		w.admin.Exec("ALTER SYSTEM SET synchronous_standby_names = '*'").Exec("SELECT pg_reload_conf()")
		h.AwaitValue(w.admin, 1, "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'")
	})
	w.awaitProgress()
	w.blows = append(w.blows, blow{causes: disconnections})
	h.Check(w.t, w.server.Tool(w.t.Context(), "pg_ctl", "stop", "--pgdata", w.server.Data, "--mode", "immediate"))
	w.atEase(func() {
		h.Check(w.t, os.RemoveAll(w.server.Data))
		h.Check(w.t, standby.Tool(w.t.Context(), "pg_ctl", "promote", "--pgdata", standby.Data))
		w.moveTo(standby)
	})
}
