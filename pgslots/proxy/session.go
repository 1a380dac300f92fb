package proxy

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

var (
	errEnded    = errors.New("the session has ended")
	errShutdown = refuse(shuttingDown, "Connect again.", "terminating this connection because the proxy is shutting down")
)

// session joins a client to its server connection, with a goroutine for each direction.
type session struct {
	proxy          *proxy
	hello          *hello
	client, server *wire
	// account is a hash of its database and role.
	account uint64
	tally   *tally
	// changed wakes the client's goroutine when it may be able to go on.
	changed chan struct{}
	ended   chan struct{}
	ending  sync.Once
	// helpers are the goroutines besides the client's.
	helpers sync.WaitGroup
	// roomFor is its backend's process id, once that counts among the server's connections. The proxy's mu guards it.
	roomFor string

	// After the survey, only the client's goroutine uses these.
	schema  schema
	probed  time.Time
	backend backend
	// tagNames are the settings that tags have made in the backend, which never forgets one.
	tagNames  map[string]bool
	turnTimer *time.Timer

	// mu guards the rest, and is never held while reading or writing.
	mu       sync.Mutex
	state    state
	login    login
	spelling spelling
	exchange exchange
	prepared preparedStatements
	tx       transaction
	seen     seenSettings
	routes   routes
	turn     turn
	watch    stopwatch
	call     *call
	// slotNote is the note of a slot that was taken in the client's transaction, whose rollback would undo it.
	slotNote rows
	// condition is the route of the latest wait.
	condition *route
	// wary says that the latest new shape was slow, and terminated that the client has said goodbye.
	wary, terminated bool
	// hasLocked says that it may have an advisory lock between transactions.
	hasLocked bool
	// keptBack says that a message of the client's has yet to be forwarded, and canceled that it should not be.
	keptBack, canceled bool
	// keepalives says that the server's session has them.
	keepalives bool
	lease      lease
}

func newSession(p *proxy, hello *hello, server *wire) *session {
	return &session{
		proxy: p, hello: hello, client: newWire(hello.conn), server: server, tagNames: map[string]bool{},
		changed: make(chan struct{}, 1), ended: make(chan struct{}), exchange: exchange{awaited: query},
		prepared: preparedStatements{byName: map[string]*prepared{}}, watch: stopwatch{live: map[*timing]bool{}, open: map[string]*timing{}},
		account: sqlscan.Mix(sqlscan.Hash(hello.database), sqlscan.Hash(hello.role)), tally: &tally{statements: p.statements, who: hello.account()},
	}
}

func (s *session) run() {
	defer context.AfterFunc(s.proxy.draining, func() {
		s.mu.Lock()
		err := s.checkShutdown()
		s.mu.Unlock()
		if err != nil {
			s.end(err)
		}
	})()
	defer context.AfterFunc(s.proxy.living, func() { s.end(errShutdown) })()

	s.helpers.Go(func() { s.answerAndEnd(relay(s.server, s.fromServer)) })
	s.end(relay(s.client, s.fromClient))
	s.helpers.Wait()
	if s.turnTimer != nil {
		s.turnTimer.Stop()
	}
	s.mu.Lock()
	if s.call != nil {
		s.watch.since = s.clock() // It was still waiting.
	}
	s.endLaps(true)
	s.closeAll()
	if s.watch.alarm != nil {
		s.watch.alarm.Stop()
	}
	s.mu.Unlock()
	s.proxy.unregister(s)
	s.cancelAbandoned()
}

func relay(from *wire, handle func(header) error) error {
	for {
		h, err := from.peekHeader(0)
		if err == nil {
			err = handle(h)
		}
		if err != nil {
			return err
		}
	}
}

// end closes both connections, which stops both goroutines and frees any slot.
func (s *session) end(cause error) {
	s.ending.Do(func() {
		close(s.ended)
		if errors.Is(cause, os.ErrDeadlineExceeded) {
			cause = errLoginTimeout
		}
		var farewell []byte
		if refusal, ok := errors.AsType[*refusal](cause); ok {
			farewell = encode(refusal.report("FATAL"))
			if refusal != errShutdown {
				s.proxy.Logger.Warn("disconnected a client", "client", s.client.conn.RemoteAddr().String(), "reason", refusal.message)
			}
		}
		for _, conn := range []net.Conn{s.client.conn, s.server.conn} {
			_ = conn.SetDeadline(time.Now().Add(farewellTimeout))
		}
		_ = s.client.uncork(farewell)
		_ = s.client.conn.Close()
		_ = s.server.conn.Close()
	})
}

// answerAndEnd is for a failure on the server's side. The client first gets what was kept back for a release, however slowly it reads.
func (s *session) answerAndEnd(cause error) {
	_ = s.client.uncork(nil)
	s.end(cause)
}

func (s *session) hasEnded() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}

// takeCancel keeps a cancel request from the server while it could only hit a statement of the proxy's.
func (s *session) takeCancel() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.state.busy() {
		return false
	}
	s.canceled = s.keptBack
	s.wake()
	return true
}
