package proxy

import (
	"errors"
	"slices"
	"time"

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
	survey
	askForSlot
	// askForMore is for a session that has the slot of a turn.
	askForMore
	endTurn
	clearRefusal
)

var (
	flushMessage = encode(&pgproto3.Flush{})
	errStrayed   = refuse(connectionFailure, "Connect again. After a BEGIN has failed, send ROLLBACK or another BEGIN.",
		"current transaction is aborted: its BEGIN was refused a slot, and the client has not rolled it back")
)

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
		if next, err = s.decide(&r); errors.Is(err, errStrayed) {
			// node-postgres blames the first error on its query. Only a second takes the connection out of its pool at once.
			s.client.hold(encode(errStrayed.report("ERROR")))
		}
		if err != nil {
			break
		}
		switch next {
		case forward:
			return s.client.forward(h, s.server)
		case standBy:
			err = s.pause(nil)
		case catchUp:
			err = s.pause(flushMessage)
		case survey:
			err = s.survey()
		case askForSlot, askForMore:
			return s.admit(&r, next == askForMore)
		case endTurn:
			err = s.giveUpSlot()
		case clearRefusal:
			err = s.clearRefusal()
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
	next, in, err := s.choose(r)
	switch {
	case err != nil:
		return standBy, err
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

func (s *session) choose(r *request) (move, state, error) {
	switch {
	case s.state.admitted(), s.exchange.skipping:
		return forward, s.state, nil
	case s.state == unknown:
		return survey, surveying, nil
	case s.state == refused:
		return s.chooseWhenRefused(r)
	case !s.needsSlot(r):
		if s.state == resting && !keepsTurn(r) {
			return endTurn, tidying, nil
		}
		return forward, s.state, nil
	case s.tx.failed && s.exchange.owed == 0 && !slices.Contains([]sqlscan.Effect{sqlscan.Ends, sqlscan.Chains, sqlscan.Returns}, r.first()):
		// The server will turn it down.
		return forward, s.state, nil
	}
	switch covered := s.grant.covers(r, time.Now()) && !s.grant.hidden; {
	case s.state == resting && covered:
		return forward, holding, nil
	case s.state == resting:
		return askForMore, waiting, nil
	case covered:
		return forward, passing, nil
	}
	return askForSlot, waiting, nil
}

// chooseWhenRefused lets nothing run until the client shows that it knows where it stands. To let a statement through could
// commit what the client means to roll back, and to fail it would leave a pool with a connection that fails for ever.
func (s *session) chooseWhenRefused(r *request) (move, state, error) {
	switch first := r.first(); {
	case r.isEmpty(), r.kind == execute:
		return forward, refused, nil
	case first == sqlscan.Begins && s.tx.failed:
		return clearRefusal, tidying, nil
	case first != sqlscan.Begins && first != sqlscan.Ends && first != sqlscan.Chains:
		return standBy, refused, errStrayed
	case !r.runs():
		return forward, refused, nil
	}
	s.become(unadmitted)
	return s.choose(r)
}

func (s *session) needsSlot(r *request) bool {
	// A transaction that must wait where it is does so before a Parse has locked any table, which a holder might need.
	if r.text == nil || !r.runs() && (!s.tx.mayBeStuck() || s.tx.failed) {
		return false
	}
	return r.text.Works || slices.ContainsFunc(r.text.Lead, s.countsAsWork)
}

func (s *session) countsAsWork(statement sqlscan.Statement) bool {
	if !s.proxy.OnlyWork {
		return statement.Effect == sqlscan.Begins || statement.Effect == sqlscan.Chains || statement.Query && !statement.LetsGo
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
			if s.locks = s.locks || r.text.Locks; r.text.Unsettles {
				s.grant = grant{}
			}
		}
		if !s.state.admitted() {
			s.tx.sent(r)
		}
	}
	s.exchange.sent(r.kind)
}
