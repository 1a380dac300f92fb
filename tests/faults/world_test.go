package faults_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
)

// world is a server, two proxies and their clients.
type world struct {
	t       *testing.T
	random  *rand.Rand
	history *history
	folder  string
	server  *localpg.Cluster
	admin   *h.Session
	proxies [2]h.Proxy
	clients []*process
	// onlyWork says which of the proxies has that flag. Each changes when it is replaced.
	onlyWork [2]bool
	// blows are those of the fault under way.
	blows []blow
	// pace is that of the outbox, which runs in this process.
	pace pace
	// volumes are by kind of client.
	volumes map[string]int
	// governor comes and goes.
	governor *process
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

// newWorld starts a server that has no pgslots yet. Each number gives other faults and requests.
func newWorld(t *testing.T, number uint64) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(*seed, number)), history: newHistory(), folder: t.TempDir(), onlyWork: [2]bool{true, false}}
	w.moveTo(h.Cluster(t))
	password, err := localpg.StoredPassword("app")
	h.Check(t, err)
	for _, role := range roles {
		w.admin.Exec("CREATE ROLE " + role + " LOGIN PASSWORD '" + password + "'")
	}
	w.admin.Exec(setUpTables)
	var watcher sync.WaitGroup
	watcher.Go(func() { w.watchLine(t.Context()) })
	t.Cleanup(watcher.Wait)
	return w
}

// moveTo points everyone at a server.
func (w *world) moveTo(server *localpg.Cluster) {
	w.server, w.admin = server, h.Connect(w.t, server.DSN())
	if former := w.serverDSN.Swap(new(server.DSN())); former == nil || *former != server.DSN() {
		w.route("server", server.Port)
		w.replaceProxy(0)
		w.replaceProxy(1)
	}
}

func (w *world) route(name string, port int) {
	file := filepath.Join(w.folder, name)
	h.Check(w.t, os.WriteFile(file+".new", []byte(strconv.Itoa(port)), 0o600))
	h.Check(w.t, os.Rename(file+".new", file))
}

func (w *world) replaceProxy(i int) {
	former := w.proxies[i]
	w.onlyWork[i] = !w.onlyWork[i]
	w.proxies[i] = h.StartProxy(w.t, w.server.DSN(), "--turn", []time.Duration{0, turnLength}[i].String(), fmt.Sprint("--only-work=", w.onlyWork[i]))
	w.route(fmt.Sprint("proxy", i), portOf(w.proxies[i]))
	if former.Daemon != nil {
		w.blows = append(w.blows, blow{port: portOf(former), causes: disconnections})
		h.Check(w.t, former.Kill())
		former.ExitCode()
	}
}

func portOf(proxy h.Proxy) int { return int(netip.MustParseAddrPort(proxy.Address).Port()) }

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

// spec describes a client whose route is "server", "proxy0", or "proxy1", which gives turns.
func (w *world) spec(kind, route, key string) clientSpec {
	dsn := "host=127.0.0.1 dbname=postgres password=app user=" + kinds[kind].role
	return clientSpec{Kind: kind, Key: key, DSN: dsn, PortFile: filepath.Join(w.folder, route)}
}

func (w *world) start(spec clientSpec) *process {
	spec.Seed, spec.Volume = w.random.Uint64(), max(w.volumes[spec.Kind], 1)
	spec.AtEase = w.lacksOnlyAdmissions() && spec.Kind != "rush"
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
			case e.Visits != nil:
				for _, v := range e.Visits {
					v.kind, v.Key = p.spec.Kind, p.spec.Key
					y.visits = append(y.visits, v)
				}
				p.visits.Add(int64(len(e.Visits)))
			case e.Sent != nil:
				y.sent[p.spec.Kind] = append(y.sent[p.spec.Kind], e.Sent...)
			case e.Resting:
				p.resting.Store(true)
			default:
				e.Failure.Text = p.spec.Kind + ": " + e.Failure.Text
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

// awaitProgress is the check that nobody is stuck: every client is admitted again, several times.
func (w *world) awaitProgress() { w.awaitProgressOf(w.clients) }

func (w *world) awaitProgressOf(clients []*process) {
	var earlier []int64
	for _, p := range clients {
		earlier = append(earlier, p.visits.Load())
	}
	for i, p := range clients {
		h.Await(w.t, "admissions of a client of kind "+p.spec.Kind, true, func() bool { return p.visits.Load() >= earlier[i]+3 })
	}
}

func (w *world) rest(p *process) {
	w.order(p, orderRest)
	h.Await(w.t, "the last call of a client of kind "+p.spec.Kind, true, p.resting.Load)
}

// windDown checks, with every connection still open, that no call hangs, no lock is left and no message is lost.
func (w *world) windDown() {
	if w.governor != nil {
		w.rest(w.governor)
	}
	worker := slices.IndexFunc(w.clients, func(p *process) bool { return p.spec.Kind == "worker" })
	for i, p := range w.clients {
		if i != worker {
			w.rest(p)
		}
	}
	h.Await(w.t, "messages left", 0, func() int {
		h.Check(w.t, consumeBulk(w.t.Context(), w.admin.Conn))
		return h.Value[int](w.admin, "SELECT sum(backlog + leased + dead_letters) FROM pgslots.batch_status WHERE destination IN ('events', 'bulk')")
	})
	w.rest(w.clients[worker])
	// A connection through the proxy is marked as such for as long as it lives.
	h.AwaitValue(w.admin, 0, `SELECT count(*) AS locks_left FROM pg_locks
		WHERE locktype = 'advisory' AND (classid::bigint << 32) + objid::bigint <> pgslots._proxied_mark()`)
	var sent []string
	w.history.update(func() { sent = slices.Concat(slices.Collect(maps.Values(w.history.sent))...) })
	h.Expect(w.admin, 0, "SELECT count(*) FROM (SELECT unnest($1::text[]) EXCEPT TABLE received) lost", sent)
	h.Expect(w.admin, 0, "SELECT count(*) - count(DISTINCT message) AS doubled FROM received")
}
