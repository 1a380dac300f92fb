package stopped_test

import (
	"flag"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

var vanish = flag.Bool("vanish", false, "cut the network under every kind of client, which takes a minute")

// cut makes the relay's sockets drop all that reaches them, so that its upstream gets neither an ACK nor a reset.
func (r *relay) cut(t *testing.T) {
	r.allowed.Store(-1)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, server := range r.servers {
		socket, err := server.(*net.TCPConn).SyscallConn()
		h.Check(t, err)
		dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
		_ = socket.Control(func(fd uintptr) { // It may be closed already.
			h.Check(t, unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll))
		})
	}
}

// ours are the kinds that run SQL under a slot that a program of ours has taken.
func ours() []kind {
	return slices.DeleteFunc(slices.Clone(kinds), func(k kind) bool { return k.holds || k.name == "SQL" })
}

func TestAHolderHasTheSettingsThatNoticeAVanishedHost(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	const check = `DO $$ BEGIN ASSERT (SELECT string_agg(current_setting(name), ' ') FROM unnest(ARRAY['tcp_keepalives_idle', 'tcp_keepalives_interval',
		'tcp_keepalives_count', 'tcp_user_timeout', 'client_connection_check_interval']) name) = '15 5 4 25000 5s'; END $$`
	var cases sync.WaitGroup
	defer cases.Wait()
	for i, role := range queues(db, len(ours()), "") {
		k := ours()[i]
		sideBySide(t, &cases, k.name, func(t *testing.T) {
			h.Check(t, h.Receive(t, "the check", start(t, k, newRelay(t, h.Address(t, db.DSN), never), role, job{sql: check})))
		})
	}
}

func TestAVanishedHostsSlotComesBackWithinAMinute(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	jobs := map[string]job{"idle": {sql: "SELECT random()", stays: true}, "busy": {sql: "SELECT pg_sleep(600)"}, "sent to": {sql: "SELECT pg_sleep(5), repeat('x', 100000)"}}
	var cases sync.WaitGroup
	defer cases.Wait()
	try := func(k kind, doing string, upstream string) {
		role := queues(db, 1, "")[0]
		sideBySide(t, &cases, k.name+", "+doing, func(t *testing.T) {
			r, other := newRelay(t, upstream, never), h.Connect(t, role.DSN)
			start(t, k, r, role, jobs[doing])
			h.AwaitValue(other, true, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE queue = $1 AND state = 'active' AND ($2 OR query = $3))",
				role.Name, k.holds, jobs[doing].sql)
			r.cut(t)
			began := time.Now()
			h.Check(t, <-other.Start(acquire("60s")))
			t.Logf("free after %.0f s", time.Since(began).Seconds())
		})
	}
	server := h.Address(t, db.DSN)
	if !*vanish {
		try(kinds[0], "idle", server)
		return
	}
	behindProxy := kind{name: "the proxy's client", prepare: func(t *testing.T, r *relay, role pgtest.Role) client {
		return script(via(t, r.address, role), "BEGIN", nil, "COMMIT")
	}}
	for doing := range jobs {
		try(behindProxy, doing, serveProxy(t, server, 0))
		for _, k := range kinds {
			// With no transaction open, the proxy has no slot while its client is idle.
			if idle := doing == "idle"; k.name != "SQL" && (idle || !k.holds) && (!idle || !k.leased || !strings.Contains(k.name, "proxy")) {
				try(k, doing, server)
			}
		}
	}
}
