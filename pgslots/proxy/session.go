package proxy

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"regexp"
	"sync"
	"time"
)

var (
	errEnded    = errors.New("the session has ended")
	errShutdown = refuse(shuttingDown, "Connect again.", "shutting down")
	setConfig   = regexp.MustCompile(`set_config|SET_CONFIG`)
)

// session joins a client to its server connection, with a goroutine for each direction.
type session struct {
	proxy          *proxy
	hello          *hello
	client, server *wire
	// changed wakes the client's goroutine when its turn may have come.
	changed chan struct{}
	ended   chan struct{}
	ending  sync.Once

	// Only the client's goroutine uses these.
	statements statements
	schema     string
	probed     time.Time

	// mu guards the rest, and is never held while reading or writing.
	mu       sync.Mutex
	login    login
	exchange exchange
	call     *call
	holding  bool
	// refused says that the open transaction is a failed one, which stands for a BEGIN that got no slot.
	refused bool
	// freeUntil is how long to believe that the role has no queue.
	freeUntil time.Time
	// canceled is open while the client's statement is kept back, and closed by its cancel request.
	canceled chan struct{}
}

func newSession(p *proxy, hello *hello, server *wire) *session {
	return &session{
		proxy: p, hello: hello, client: newWire(hello.conn), server: server, statements: statements{},
		changed: make(chan struct{}, 1), ended: make(chan struct{}), exchange: exchange{awaited: query},
	}
}

func (s *session) run() {
	defer context.AfterFunc(s.proxy.draining, func() {
		if err := s.settle(); err != nil {
			s.end(err)
		}
	})()
	defer context.AfterFunc(s.proxy.living, func() { s.end(errShutdown) })()

	var directions sync.WaitGroup
	directions.Go(func() { s.end(relay(s.server, s.fromServer)) })
	s.end(relay(s.client, s.fromClient))
	directions.Wait()
	s.proxy.unregister(s.login.cancelKey)
	if s.proxy.living.Err() != nil && s.login.cancelKey != "" {
		// A backend at work does not notice that its socket has closed.
		s.proxy.upstream.cancel(s.login.cancelKey)
	}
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
			farewell = refusal.encode("FATAL")
			if refusal != errShutdown {
				s.proxy.Logger.Warn("disconnected a client", "client", s.client.conn.RemoteAddr().String(), "reason", refusal.message)
			}
		}
		for _, conn := range []net.Conn{s.client.conn, s.server.conn} {
			_ = conn.SetDeadline(time.Now().Add(farewellTimeout))
		}
		_ = s.client.send(farewell)
		_ = s.client.conn.Close()
		_ = s.server.conn.Close()
	})
}

func (s *session) fromClient(h header) error {
	switch {
	case h.kind == password:
		if err := s.checkPassword(h); err != nil {
			return err
		}
	case s.hello.replication:
	case !rides(h.kind):
		if forward, err := s.takeTurn(h); err != nil || !forward {
			return err
		}
	default:
		s.mu.Lock()
		s.exchange.sent(h.kind)
		s.mu.Unlock()
	}
	if h.kind == parse || h.kind == query {
		if body, _, _ := s.client.peekBody(0, h); setConfig.Match(body) {
			s.mu.Lock()
			s.freeUntil = time.Time{}
			s.mu.Unlock()
		}
	}
	if h.kind == parse || h.kind == closeObject {
		body, _, err := s.client.peekBody(0, h)
		if err != nil {
			return err
		}
		s.statements.note(h.kind, body)
	}
	return s.client.forward(h, s.server)
}

// takeTurn returns when the message may be forwarded, or has been refused.
func (s *session) takeTurn(h header) (forward bool, err error) {
	s.mu.Lock()
	for s.call != nil || !s.exchange.mayForward() {
		s.mu.Unlock()
		if err := s.server.send(nil); err != nil {
			return false, err
		}
		select {
		case <-s.changed:
		case <-s.ended:
			return false, errEnded
		}
		s.mu.Lock()
	}
	switch idle := s.exchange.idle(); {
	case idle && s.proxy.draining.Err() != nil:
		s.mu.Unlock()
		return false, errShutdown
	case h.kind == closeObject:
	case idle && !s.holding && time.Now().After(s.freeUntil), s.refused && s.exchange.quiet():
		s.canceled = make(chan struct{})
		s.mu.Unlock()
		return s.admit(h)
	}
	s.exchange.sent(h.kind)
	s.mu.Unlock()
	return true, nil
}

func (s *session) fromServer(h header) error {
	s.mu.Lock()
	c, loggedIn := s.call, s.login.done
	if s.exchange.owed > 0 && answers(h.kind) {
		// It is the client's, even if a call has been sent since.
		s.exchange.answered()
		c = nil
	}
	s.mu.Unlock()
	if c != nil {
		if taken, err := s.takeReply(c, h); taken || err != nil {
			return err
		}
	}
	if !loggedIn {
		if taken, err := s.watchLogin(h); taken || err != nil {
			return err
		}
	}
	switch h.kind {
	case commandComplete, copyInResponse, errorResponse, readyForQuery:
		return s.follow(h)
	}
	return s.server.forward(h, s.client)
}

// follow forwards a message that moves the exchange on.
func (s *session) follow(h header) error {
	body, _, err := s.server.peekBody(0, h)
	if err != nil {
		return err
	}
	if h.kind == readyForQuery && len(body) == 1 {
		return s.ready(h, body[0])
	}
	s.mu.Lock()
	switch {
	case h.kind == copyInResponse:
		s.exchange.copyStarted()
		s.wake()
	case h.kind == errorResponse:
		s.exchange.failed()
		s.wake()
	case bytes.HasPrefix(body, []byte("SET")), bytes.HasPrefix(body, []byte("RESET")), bytes.HasPrefix(body, []byte("DISCARD")):
		s.freeUntil = time.Time{} // The role may be another now.
	}
	s.mu.Unlock()
	return s.server.forward(h, s.client)
}

// ready tells the client first, so that nothing of the proxy's own can overtake the message.
func (s *session) ready(h header, status byte) error {
	if err := s.server.forward(h, s.client); err != nil {
		return err
	}
	s.mu.Lock()
	s.exchange.ready(status)
	s.refused = s.refused && status == statusFailed
	release := s.holding && s.exchange.idle() && s.call == nil && s.canceled == nil
	if release {
		s.holding, s.call = false, &call{releases: 1, done: make(chan struct{})}
	}
	s.mu.Unlock()
	if release {
		return s.server.send(releaseScript)
	}
	return s.settle()
}

// settle lets the client's goroutine go on, or ends a session that is idle during a shutdown.
func (s *session) settle() error {
	s.wake()
	if s.proxy.draining.Err() == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.login.done || !s.hello.replication && s.exchange.idle() && s.call == nil && s.canceled == nil {
		return errShutdown
	}
	return nil
}

func (s *session) wake() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}
