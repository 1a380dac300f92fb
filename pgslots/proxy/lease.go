package proxy

import (
	"net"
	"time"
)

// The server ends a session that is idle with a slot for a few seconds, and takes the proxy for stopped. It must not do so when
// only the client is slow, to read the end of a result or to send a long message. Any message stops the server's idle
// timer until the next ReadyForQuery, so the proxy then sends a Flush. A client that has vanished is for the proxy to notice.

const (
	tendInterval = time.Second
	// silenceTimeout ends a holder's client that takes none of the data that is sent to it.
	silenceTimeout = 25 * time.Second
)

var clientKeepalives = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 4}

type lease struct {
	// tended says that tend is due, and suspended that it has stopped the server's timer.
	tended, suspended bool
}

// startTending needs mu.
func (s *session) startTending() {
	if !s.lease.tended {
		s.lease.tended = true
		time.AfterFunc(tendInterval, s.tend)
	}
}

func (s *session) tend() {
	s.mu.Lock()
	holds := s.state == holding && !s.hasEnded()
	suspend := holds && s.client.isBeingWritten()
	s.lease = lease{suspended: s.lease.suspended || suspend}
	if holds {
		setUserTimeout(s.hello.socket, silenceTimeout)
		s.startTending()
	} else {
		setUserTimeout(s.hello.socket, 0)
	}
	s.mu.Unlock()
	if suspend {
		_ = s.server.send(flushMessage) // The server's goroutine meets the same failure.
	}
}

// restartsIdleTimer says that the ReadyForQuery that has come must be replaced by another, which starts the timer again.
func (s *session) restartsIdleTimer() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	restarts := s.lease.suspended && s.exchange.awaited != 0 && !s.exchange.copying() && !s.exchange.doubtful
	s.lease.suspended = false
	return restarts
}
