package proxy

import (
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/pgslots/proxy/internal/sqlscan"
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
	// A backend whose client leaves in the middle of a release logs that as a lost connection.
	for h.kind == terminate && s.isTidying() {
		if err := s.pause(nil); err != nil {
			return err
		}
	}
	if rides(h.kind) || s.hello.replication {
		s.mu.Lock()
		s.exchange.sent(h.kind)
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
			return s.forward(h)
		case standBy:
			err = s.pause(nil)
		case catchUp:
			err = s.pause(flushMessage)
		case askForSlot, askForMore:
			return s.admit(&r, next == askForMore)
		case endTurn:
			err = s.giveUpSlot()
		}
	}
	return err
}

func (s *session) isTidying() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state == tidying
}

func (s *session) isClientsGo() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keptBack = true
	return !s.state.busy() && s.exchange.mayForward()
}

// pause sends the server what has been forwarded, and any more messages, and waits for something to change.
func (s *session) pause(messages []byte) error {
	if err := s.server.send(messages); err != nil {
		return err
	}
	select {
	case <-s.changed:
		return nil
	case <-s.ended:
		return errEnded
	}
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
	case s.state.admitted(), s.exchange.skipping:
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
	switch covered := s.grant.covers(r) && !s.grant.hidden; {
	case s.state == resting && covered:
		return forward, holding
	case s.state == resting:
		return askForMore, waiting
	case covered:
		return forward, passing
	}
	return askForSlot, waiting
}

func (s *session) needsSlot(r *request) bool {
	return r.runs() && (r.text.Works || !r.text.Asks && (slices.ContainsFunc(r.text.Lead, s.countsAsWork) || !s.tx.couldRepeat(r.steps(), s.spelling)))
}

func (s *session) countsAsWork(statement sqlscan.Statement) bool {
	if s.proxy.QueueAllQueries {
		return statement.Query && !statement.LetsGo
	}
	return statement.Shape != 0 && s.proxy.slow.has(shape{s.hello.account(), statement.Shape})
}

// sent notes a message that is about to be forwarded. The caller holds mu.
func (s *session) sent(r *request) {
	s.keptBack, s.canceled = false, false
	if !s.exchange.skipping {
		if r.kind == parse || r.kind == closeObject {
			s.prepared.sent(r)
		} else if r.text != nil {
			s.prepared.forget(r.text.Forgets)
			s.spelling.unsure = s.spelling.unsure || r.mayRespell()
			if r.text.Unsettles {
				s.grant, s.keepalives = grant{}, false
			}
		}
		if !s.state.admitted() {
			s.tx.sent(r)
		}
	}
	s.exchange.sent(r.kind)
}
