package stopped_test

import (
	"bytes"
	"context"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const never = math.MaxInt32

// relay passes on a number of steps, and then nothing more, which is all that a server sees of a stopped client. A step is
// what a client writes at once after its login.
type relay struct {
	address string
	allowed atomic.Int32
	// steps counts those that have arrived, and waits those among them that prepare a wait.
	steps, waits atomic.Int32

	mu       sync.Mutex
	listener net.Listener
	// clients and servers are its sockets on either side.
	clients, servers []net.Conn
}

func newRelay(t *testing.T, upstream string, allowed int) *relay {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	h.Check(t, err)
	r := &relay{address: listener.Addr().String(), listener: listener}
	r.allowed.Store(int32(allowed))
	t.Cleanup(r.close)
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			// A keepalive of its own would tell the server that the host is still there.
			if server, err := (&net.Dialer{KeepAlive: -1}).DialContext(context.Background(), "tcp", upstream); err == nil {
				r.join(client, server)
			}
		}
	}()
	return r
}

func (r *relay) join(client, server net.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clients, r.servers = append(r.clients, client), append(r.servers, server)
	var loggedIn atomic.Bool
	go r.pass(server, client, func(data []byte) {
		if bytes.HasSuffix(data, []byte("Z\x00\x00\x00\x05I")) {
			loggedIn.Store(true)
		}
	})
	go r.pass(client, server, func(data []byte) {
		if loggedIn.Load() && r.steps.Add(1) <= r.allowed.Load() && bytes.Contains(data, []byte("prepare_wait(")) {
			r.waits.Add(1)
		}
	})
}

func (r *relay) pass(from, to net.Conn, see func([]byte)) {
	buffer := make([]byte, 1<<16)
	for {
		n, err := from.Read(buffer)
		if err == nil {
			see(buffer[:n])
		}
		if r.hasStopped() {
			return
		}
		if _, failed := to.Write(buffer[:n]); err != nil || failed != nil {
			_ = to.Close()
			return
		}
	}
}

func (r *relay) hasStopped() bool { return r.steps.Load() > r.allowed.Load() }

func (r *relay) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.listener.Close()
	for _, conn := range append(r.clients, r.servers...) {
		_ = conn.Close()
	}
}
