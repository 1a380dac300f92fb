package proxy

import (
	"bytes"
	"time"
)

func (s *session) fromServer(h header) error {
	if h.kind == parameterStatus {
		return s.noteParameter(h)
	}
	s.mu.Lock()
	c, state := s.call, s.state
	if c == nil {
		s.follow(h.kind)
	}
	s.mu.Unlock()
	if c != nil {
		if taken, err := s.takeReply(c, h); taken || err != nil {
			return err
		}
	}
	if state == loggingIn {
		if taken, err := s.watchLogin(h); taken || err != nil {
			return err
		}
	}
	if h.kind == readyForQuery && c == nil {
		return s.ready(h)
	}
	return s.server.forward(h, s.client)
}

// follow takes in a message that answers the client. The caller holds mu.
func (s *session) follow(kind byte) {
	switch kind {
	case parseComplete, closeComplete:
		s.prepared.confirmed()
	case commandComplete, portalSuspended:
		if len(s.tx.pending) > 0 {
			s.learnFrom(s.tx.pending[0])
			s.tx.completed(kind == commandComplete)
		}
	case copyInResponse:
		s.exchange.copyStarted()
		s.wake()
	case errorResponse:
		s.learnFrom(s.tx.pending...)
		s.tx.pending = nil
		s.prepared.failed()
		s.exchange.failed()
		s.wake()
	}
	if answers(kind) && s.exchange.owed > 0 {
		if s.exchange.owed--; s.exchange.owed == 0 && s.exchange.mayForward() {
			s.wake()
		}
	}
}

// ready tells the client first, so that nothing of the proxy's own can overtake the message.
func (s *session) ready(h header) error {
	body, _, err := s.server.peekBody(h)
	if err != nil || len(body) != 1 {
		return errEnded
	}
	status := body[0]
	if err := s.server.forward(h, s.client); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.busy() {
		return nil // It answers a Sync that a failed COPY left unread.
	}
	s.exchange.ready(status)
	s.wake()
	if !s.exchange.idle() {
		s.tx.explicit, s.tx.failed = status != statusIdle, status == statusFailed
		return nil
	}
	s.tx = transaction{}
	switch {
	case s.state == loggingIn && s.hello.replication:
		s.become(replicating)
	case s.state == loggingIn:
		s.become(unknown)
	case s.state == passing:
		s.become(unadmitted)
	case s.state == holding && time.Now().Before(s.grant.until):
		s.become(resting)
	case s.state == holding:
		s.become(tidying)
		go s.releaseOrEnd()
	}
	return s.checkShutdown()
}

// dialect is what the server has reported about how it reads the session's text.
type dialect struct {
	backslashes, clientUTF8, serverUTF8 bool
}

func (s *session) noteParameter(h header) error {
	body, _, err := s.server.peekBody(h)
	if err != nil {
		return err
	}
	name, value, _ := bytes.Cut(bytes.TrimSuffix(body, []byte{0}), []byte{0})
	s.mu.Lock()
	switch string(name) {
	case "standard_conforming_strings":
		s.dialect.backslashes = string(value) == "off"
	case "client_encoding":
		s.dialect.clientUTF8 = string(value) == "UTF8"
	case "server_encoding":
		s.dialect.serverUTF8 = string(value) == "UTF8"
	}
	if reported[string(name)] {
		s.grant = grant{}
	}
	s.mu.Unlock()
	return s.server.forward(h, s.client)
}
