package proxy

import "errors"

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
			s.tx.completed(kind == commandComplete)
		} else {
			s.tx.pinned = true // The server has run something that the proxy has not read.
		}
	case copyInResponse:
		s.exchange.copyStarted()
		s.setFeeding(s.exchange.copying())
		s.wake()
	case errorResponse:
		s.endLaps(true)
		s.tx.abandon()
		s.prepared.failed()
		s.exchange.failed()
		s.setFeeding(false)
		s.wake()
	}
	if answers(kind) && s.exchange.owed > 0 {
		s.exchange.answered++
		s.answered(kind)
		if s.exchange.owed--; s.exchange.owed == 0 && s.exchange.mayForward() {
			s.wake()
		}
	}
}

// ready writes the message first, so that nothing can overtake it, not even the news that the session has ended. But the client
// gets it only after any release, or its next connection could be refused for the slot that this one still has.
func (s *session) ready(h header) error {
	body, _, err := s.server.peekBody(h)
	if err != nil || len(body) != 1 {
		return errEnded
	}
	status := body[0]
	if s.restartsIdleTimer() {
		return errors.Join(s.server.skip(h), s.server.send(syncMessage))
	}
	s.mu.Lock()
	if status == statusIdle && s.releaseIsDue() {
		s.client.corked.Store(true)
	}
	s.mu.Unlock()
	if err := s.server.forward(h, s.client); err != nil {
		return err
	}
	if releases, err := s.noteReady(status); releases || err != nil {
		return err
	}
	return s.client.uncork(nil)
}

// releaseIsDue says that the slot goes when the transaction ends. It needs mu.
func (s *session) releaseIsDue() bool { return s.state == holding && s.turn.Left() <= 0 }

// noteReady says whether a release is under way.
func (s *session) noteReady(status byte) (releases bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.busy() {
		return s.state == tidying, nil // It answers a Sync that a failed COPY left unread.
	}
	s.exchange.ready(status)
	s.endLaps(false)
	s.spelling.unsure = false
	s.wake()
	if !s.exchange.idle() {
		s.tx.explicit, s.tx.failed = status != statusIdle, status == statusFailed
		return false, nil
	}
	s.endTransaction()
	switch {
	case s.state == loggingIn:
		s.become(replicating) // Any other login ends with a survey.
	case s.state == passing:
		s.become(unadmitted)
	case s.releaseIsDue():
		s.become(tidying)
		go s.releaseOrEnd()
	case s.state == holding:
		s.become(resting)
	}
	return s.state == tidying, s.checkShutdown()
}

// endTransaction needs mu.
func (s *session) endTransaction() {
	clear(s.tx.portals)
	s.tx = transaction{portals: s.tx.portals}
	s.closeAll()
	s.seen.endTransaction()
	s.routes.stale = s.routes.stale || s.routes.local
}
