package proxy

import (
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// move is what must happen next to a message of the client's.
type move uint8

const (
	forward move = iota
	// standBy waits for the server, or for the goroutine that is using it.
	standBy
	// catchUp has the server answer what it was sent before, since that decides what the message needs.
	catchUp
	askForSlot
	// askForMore is for a session that has the slot of a turn.
	askForMore
	endTurn
)

var flushMessage = encode(&pgproto3.Flush{})

func (s *session) fromClient(h header) error {
	if h.kind == password {
		if err := s.checkPassword(h); err != nil {
			return err
		}
	}
	if h.kind == terminate {
		return s.terminate(h)
	}
	if rides(h.kind) || s.hello.replication {
		s.mu.Lock()
		s.exchange.sent(h.kind)
		s.setFeeding(s.exchange.copying())
		s.mu.Unlock()
		return s.client.forward(h, s.server)
	}

	// Earlier statements can change how this one reads.
	for !s.isClientsGo() {
		if err := s.pause(nil); err != nil {
			return err
		}
	}
	r, err := s.read(h)
	if r.borrowed > 0 {
		defer s.proxy.longStatements.Release(r.borrowed)
	}
	for err == nil {
		var next move
		if next, err = s.decide(&r); err != nil {
			break
		}
		switch next {
		case forward:
			return s.forward(&r)
		case standBy:
			err = s.pause(nil)
		case catchUp:
			err = s.pause(flushMessage)
		case askForSlot, askForMore:
			return s.admit(r, next == askForMore)
		case endTurn:
			err = s.giveUpSlot()
		}
	}
	return err
}

func (s *session) isClientsGo() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keptBack = true
	return !s.state.busy() && s.exchange.mayForward()
}

// decide enters the state in which the move is made.
func (s *session) decide(r *request) (move, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.busy() || !s.exchange.mayForward() {
		return standBy, nil
	}
	if err := s.checkShutdown(); err != nil {
		return standBy, err
	}
	next, in := s.choose(r)
	switch {
	case in.busy() && s.exchange.owed > 0:
		return catchUp, nil
	case in != s.state:
		s.become(in)
	}
	if next == forward {
		s.sent(r)
	}
	return next, nil
}

func (s *session) choose(r *request) (move, state) {
	switch {
	case s.state.admitted(), s.exchange.skipping, s.watch.continued(r) != nil:
		return forward, s.state
	case !s.needsSlot(r):
		if s.state == resting && !keepsTurn(r) {
			return endTurn, tidying
		}
		return forward, s.state
	case s.tx.failed && s.exchange.owed == 0 && !slices.Contains([]sqlscan.Effect{sqlscan.Ends, sqlscan.Chains, sqlscan.Returns}, r.first()):
		// The server will turn it down.
		return forward, s.state
	}
	r.isWork = true
	switch in := s.currentRoute(r.text); {
	case s.state == resting && s.turn.covers(r, in):
		return forward, holding
	case s.state == resting:
		return askForMore, waiting
	case r.text.LocksFirst && s.tx.worked:
		// To ask the server anything would take the transaction's snapshot before the lock.
		return forward, unadmitted
	case in != nil && s.passes(r, in):
		return forward, unadmitted
	}
	return askForSlot, waiting
}

func (s *session) needsSlot(r *request) bool {
	return r.runs() && (r.text.Works || !r.text.Asks && (s.countsAsWork(r) || !s.tx.couldRepeat(r.steps(), s.spelling)))
}

func (s *session) countsAsWork(r *request) bool {
	if s.proxy.QueueAllQueries {
		return slices.ContainsFunc(r.text.Lead, func(statement sqlscan.Statement) bool { return statement.Query && !statement.LetsGo })
	}
	return s.hasProvedSlow(r)
}

// sent notes a message that is about to be forwarded. The caller holds mu.
func (s *session) sent(r *request) {
	s.keptBack, s.canceled = false, false
	skipped := s.exchange.skipping
	if s.exchange.sent(r.kind); skipped {
		return
	}
	if r.kind == parse || r.kind == closeObject {
		s.prepared.sent(r)
	} else if r.text != nil {
		s.prepared.follow(r.text)
		s.spelling.unsure = s.spelling.unsure || r.mayRespell()
		s.hasLocked = s.hasLocked || r.text.Locks
		s.doubtRoutes(r)
		if r.text.Unsettles {
			s.turn, s.keepalives = turn{}, false
		}
	}
	if !s.state.admitted() {
		s.tx.sent(r)
	}
	s.time(r)
}

// forward passes on a message of the client's.
func (s *session) forward(r *request) error {
	isLong := r.size > bufferSize
	// Any message stops the server's idle timer, which a long one might outlast.
	if r.flushesFirst || isLong && s.serverStatus() == statusIdle {
		if err := s.server.queue(flushMessage); err != nil {
			return err
		}
	}
	if isLong {
		s.feed(true)
		defer s.feed(false)
	}
	return s.client.forward(r.header, s.server)
}

func (s *session) feed(feeding bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setFeeding(feeding || s.exchange.copying())
}
