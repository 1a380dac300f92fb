package faults_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// fixedLimit is that of each key, and of the queue jobs.
const fixedLimit = 2

// Waiters sit down so soon that many cancels and kills land on a bench.
const setUp = `
	CREATE ROLE app LOGIN PASSWORD 'app';
	ALTER ROLE app SET pgslots._patience = 15;
	SELECT pgslots.create_queue('total', 3), pgslots.create_queue('jobs', 2), pgslots.set_role_limit('app', 20, max_waiting => 100);
	SELECT pgslots.configure_queue('app', '{"parent": "total", "key_limit": 2}'), pgslots.configure_queue('jobs', '{"parent": "total"}');
	SELECT pgslots.bind_role_when('jobs', 'app', 'application_name', kind) FROM unnest('{load,worker}'::text[]) kind;
	CREATE TABLE received (message text);
	CREATE FUNCTION stay(ms integer, OUT "from" timestamptz, OUT "to" timestamptz) LANGUAGE plpgsql AS $$
	BEGIN
		"from" := clock_timestamp();
		PERFORM pg_sleep(ms / 1000.0);
		"to" := clock_timestamp();
	END $$;
	SELECT pgslots.batch_set_destination('events', max_count => 20, max_age => '20 ms', retry_delay => '10 ms');
	GRANT EXECUTE ON FUNCTION pgslots.batch_enqueue, pgslots.batch_register, pgslots.batch_claim, pgslots.batch_heartbeat,
		pgslots.batch_ack, pgslots.batch_fail, pgslots.batch_release, pgslots.batch_deregister TO app;
	GRANT INSERT ON received TO app`

// world is a server, two proxies and the clients of one role, which use keys and two queues under one parent.
type world struct {
	t       *testing.T
	random  *rand.Rand
	history *history
	folder  string
	server  *localpg.Cluster
	admin   *h.Session
	proxies [2]h.Proxy
	clients []*process
	// serverDSN follows a promotion.
	serverDSN atomic.Pointer[string]
}

// process is a running client.
type process struct {
	spec    clientSpec
	cmd     *exec.Cmd
	input   io.Writer
	visits  atomic.Int64
	resting atomic.Bool
	reading sync.WaitGroup
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(*seed, 0)), history: newHistory(), folder: t.TempDir()}
	w.moveTo(h.Cluster(t))
	_, err := schema.Migrate(t.Context(), h.Config(t, w.server.DSN()))
	h.Check(t, err)
	w.admin.Exec(setUp)
	w.setLimit(3)
	for _, c := range []struct{ kind, route, key string }{
		{"sql", "server", "a"}, {"sql", "server", "b"}, {"wrapper", "server", "a"}, {"load", "server", ""},
		{"worker", "server", ""}, {"proxy", "proxy0", "b"}, {"proxy", "proxy1", ""},
	} {
		w.clients = append(w.clients, w.start(clientSpec{
			Kind: c.kind, Key: c.key, DSN: "host=127.0.0.1 dbname=postgres user=app password=app", PortFile: filepath.Join(w.folder, c.route),
		}))
	}
	var watcher sync.WaitGroup
	watcher.Go(func() { w.watchLine(t.Context()) })
	t.Cleanup(watcher.Wait)
	return w
}

// moveTo points everyone at a server.
func (w *world) moveTo(server *localpg.Cluster) {
	w.server, w.admin = server, h.Connect(w.t, server.DSN())
	if former := w.serverDSN.Swap(new(server.DSN())); former == nil || *former != server.DSN() {
		w.route("server", strconv.Itoa(server.Port))
		w.replaceProxy(0)
		w.replaceProxy(1)
	}
}

func (w *world) route(name, port string) {
	file := filepath.Join(w.folder, name)
	h.Check(w.t, os.WriteFile(file+".new", []byte(port), 0o600))
	h.Check(w.t, os.Rename(file+".new", file))
}

func (w *world) replaceProxy(i int) {
	former := w.proxies[i]
	w.proxies[i] = h.StartProxy(w.t, w.server.DSN())
	_, port, err := net.SplitHostPort(w.proxies[i].Address)
	h.Check(w.t, err)
	w.route(fmt.Sprint("proxy", i), port)
	if former.Daemon != nil {
		h.Check(w.t, former.Kill())
		former.ExitCode()
	}
}

func (w *world) setLimit(limit int) {
	y := w.history
	y.update(func() { y.reigns = append(y.reigns, reign{span{From: time.Now()}, limit}) })
	w.admin.Exec("SELECT pgslots.alter_queue('total', $1)", limit)
	y.update(func() {
		if n := len(y.reigns); n > 1 {
			y.reigns[n-2].To = time.Now()
		}
	})
}

func (w *world) start(spec clientSpec) *process {
	spec.Seed = w.random.Uint64()
	encoded, err := json.Marshal(spec)
	h.Check(w.t, err)
	self, err := os.Executable()
	h.Check(w.t, err)
	p := &process{spec: spec, cmd: exec.CommandContext(context.Background(), self)}
	p.cmd.Env, p.cmd.Stderr = []string{clientVariable + "=" + string(encoded), "GORACE=halt_on_error=1"}, os.Stderr
	p.input, err = p.cmd.StdinPipe()
	h.Check(w.t, err)
	output, err := p.cmd.StdoutPipe()
	h.Check(w.t, err)
	h.Check(w.t, p.cmd.Start())
	p.reading.Go(func() { p.record(json.NewDecoder(output), w.history) })
	w.t.Cleanup(p.kill)
	return p
}

func (p *process) record(events *json.Decoder, y *history) {
	for e := (event{}); events.Decode(&e) == nil; e = (event{}) {
		y.update(func() {
			switch {
			case e.Visit != nil:
				e.Visit.kind, e.Visit.Key = p.spec.Kind, p.spec.Key
				y.visits = append(y.visits, *e.Visit)
				p.visits.Add(1)
			case e.Sent != "":
				y.sent = append(y.sent, e.Sent)
			case e.Resting:
				p.resting.Store(true)
			default:
				y.failures = append(y.failures, *e.Failure)
			}
		})
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	p.reading.Wait()
	_ = p.cmd.Wait()
}

// inLine decodes the lock table by itself: a gate that is held or wanted, or a bench key, beside an arrival's stamp.
const inLine = `
	WITH locks AS MATERIALIZED (
		SELECT pid, mode, (classid::bigint << 32) + objid::bigint - x'7073000000000000'::bigint AS key FROM pg_locks WHERE locktype = 'advisory'
	), lines (id, name) AS (
		SELECT id, name FROM pgslots._queue
		UNION ALL SELECT pgslots._line_of_key(id, k), 'key ' || k FROM pgslots._queue, unnest('{a,b,""}'::text[]) k WHERE name = 'app'
	)
	SELECT l.pid, arrived.key, lines.name FROM locks l JOIN locks arrived ON arrived.pid = l.pid AND arrived.key >> 44 = 6
	JOIN lines ON (l.key, l.mode) IN (((1::bigint << 44) + (id::bigint << 16), 'ExclusiveLock'), ((13::bigint << 44) + (id::bigint << 16), 'ShareLock'))`

// watchLine notes who stands in which line.
func (w *world) watchLine(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		conn, err := pgx.Connect(ctx, *w.serverDSN.Load())
		if err != nil {
			continue
		}
		for ; err == nil; time.Sleep(3 * time.Millisecond) {
			var waiters []wait
			before := time.Now()
			rows, _ := conn.Query(ctx, inLine)
			waiters, err = pgx.CollectRows(rows, pgx.RowToStructByPos[wait])
			after := time.Now()
			w.history.update(func() {
				for _, waiter := range waiters {
					waited, seen := w.history.waits[waiter]
					if !seen {
						waited.From = after
					}
					w.history.waits[waiter] = span{waited.From, before}
				}
			})
		}
		_ = conn.Close(ctx)
	}
}

// awaitProgress is the check that nobody is stuck: every client is admitted again, several times.
func (w *world) awaitProgress() {
	var earlier []int64
	for _, p := range w.clients {
		earlier = append(earlier, p.visits.Load())
	}
	for i, p := range w.clients {
		h.Await(w.t, "admissions of a client of kind "+p.spec.Kind, true, func() bool { return p.visits.Load() >= earlier[i]+3 })
	}
}

// windDown checks, with every connection still open, that no call hangs, no lock is left and no message is lost.
func (w *world) windDown() {
	rest := func(workers bool) {
		for _, p := range w.clients {
			if (p.spec.Kind == "worker") == workers {
				_, err := fmt.Fprintln(p.input)
				h.Check(w.t, err)
				h.Await(w.t, "the last call of a client of kind "+p.spec.Kind, true, p.resting.Load)
			}
		}
	}
	rest(false)
	h.AwaitValue(w.admin, 0, "SELECT backlog + leased + dead_letters FROM pgslots.batch_status")
	rest(true)
	(&h.DB{T: w.t, Admin: w.admin}).AwaitNoLocks()
	var sent []string
	w.history.update(func() { sent = w.history.sent })
	h.Expect(w.admin, 0, "SELECT count(*) FROM (SELECT unnest($1::text[]) EXCEPT TABLE received) lost", sent)
	h.Expect(w.admin, 0, "SELECT count(*) - count(DISTINCT message) AS doubled FROM received")
}
