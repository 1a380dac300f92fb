package faults_test

import (
	"os"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

type fault struct {
	name     string
	perRound int
	strike   func(*world)
	// causes are the kinds of failure that clients may see because of it.
	causes []string
}

var faults = []fault{
	{"cancels", 10, func(w *world) { w.signal("pg_cancel_backend", 20) }, []string{cancelled}},
	{"terminated backends", 5, func(w *world) { w.signal("pg_terminate_backend", 3) }, disconnections},
	{"killed clients", 5, (*world).killClient, nil},
	{"killed proxies", 2, func(w *world) { w.replaceProxy(w.random.IntN(2)) }, disconnections},
	{"resizes", 10, func(w *world) { w.setLimit(2 + w.random.IntN(w.random.IntN(24)+1)) }, nil},
	{"pauses", 1, (*world).pause, append([]string{cancelled}, disconnections...)},
	{"governors started or killed", 2, (*world).switchGovernor, nil},
	{"migrations", 2, (*world).migrate, nil},
	{"crashes", 1, (*world).crash, disconnections},
	{"promotions", 1, (*world).promote, disconnections},
	{"clones", 1, (*world).cutOverToClone, append([]string{loginRefused}, disconnections...)},
}

func (w *world) inject(f fault) {
	w.awaitProgress()
	struck := time.Now()
	f.strike(w)
	w.awaitProgress()
	w.history.update(func() {
		w.history.faults[f.name]++
		w.history.excuses = append(w.history.excuses, excuse{span{struck, time.Now()}, f.causes})
	})
}

func (w *world) signal(function string, times int) {
	for range times {
		w.admin.Exec("SELECT "+function+"(pids[1 + $1 % cardinality(pids)]) FROM "+
			"(SELECT array_agg(pid ORDER BY application_name, pid) AS pids FROM pg_stat_activity WHERE usename <> 'postgres') a", w.random.IntN(1000))
	}
}

func (w *world) killClient() {
	i := w.random.IntN(len(w.clients))
	w.clients[i].kill()
	w.clients[i] = w.start(w.clients[i].spec)
}

// pause makes every waiter under the parent wait long, and strikes while they do.
func (w *world) pause() {
	w.admin.Exec("SELECT pgslots.pause_queue('total')")
	w.cut(0, func() {
		h.AwaitValue(w.admin, true, "SELECT count(DISTINCT pid) >= 10 FROM pg_locks WHERE locktype = 'advisory' AND classid::bigint >> 12 = x'7073e'::bigint")
		w.signal("pg_cancel_backend", 3)
		w.signal("pg_terminate_backend", 1)
		w.killClient()
	})
	w.admin.Exec("SELECT pgslots.resume_queue('total')")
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

// crash kills a backend, at which the server drops everyone and recovers from its log.
func (w *world) crash() {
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
	standby := h.Standby(w.t, w.server)
	w.admin.Exec("ALTER SYSTEM SET synchronous_standby_names = '*'").Exec("SELECT pg_reload_conf()")
	h.AwaitValue(w.admin, 1, "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'")
	w.awaitProgress()
	h.Check(w.t, w.server.Tool(w.t.Context(), "pg_ctl", "stop", "--pgdata", w.server.Data, "--mode", "immediate"))
	h.Check(w.t, os.RemoveAll(w.server.Data))
	h.Check(w.t, standby.Tool(w.t.Context(), "pg_ctl", "promote", "--pgdata", standby.Data))
	w.moveTo(standby)
}
