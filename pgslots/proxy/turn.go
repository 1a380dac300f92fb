package proxy

import (
	"slices"
	"time"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

// turn lets later transactions use the session's slot without asking. A statement that may change a setting ends it.
type turn struct {
	admit.Turn
	destination
}

type destination struct{ queue, key string }

func (r *route) destinationOf(text *sqlscan.Text) destination {
	if key, tagged := text.Tag(r.keyFrom); tagged {
		return destination{r.Name, key}
	}
	return destination{r.Name, r.key}
}

func (t *turn) covers(r *request, in *route) bool {
	return t.Left() > 0 && in != nil && in.limits && !in.sorts() && t.destination == in.destinationOf(r.text) && (!r.text.Unsettles || len(r.text.Lead) == 0)
}

// turnLength is 0 in a transaction with settings of its own, since the next one may not have them.
func (a *admission) turnLength() time.Duration {
	if a.inPlace || a.request.text.Unsettles || setsAnything(a.tx.steps) || a.route.sorts() {
		return 0
	}
	return a.proxy.Turn
}

func (a *admission) startTurn(t admit.Turn) {
	a.mu.Lock()
	a.turn = turn{t, a.route.destinationOf(a.request.text)}
	a.mu.Unlock()
	if a.turnTimer != nil {
		a.turnTimer.Stop()
	}
	a.turnTimer = time.AfterFunc(t.Left(), a.endIdleTurn)
}

// continueTurn keeps the slot that a resting session has, if the message would get the same one. Otherwise it releases it.
func (a *admission) continueTurn() error {
	if !a.owes {
		return nil
	}
	a.mu.Lock()
	if a.turn.covers(a.request, a.route) {
		a.next = holding
	} else {
		a.owes, a.turn = false, turn{}
	}
	a.mu.Unlock()
	if a.owes {
		return nil
	}
	return a.release()
}

// keepsTurn says that the message leaves the transaction such that the slot can be released at any time.
func keepsTurn(r *request) bool {
	return !r.runs() || r.portal == "" && !slices.ContainsFunc(r.text.Lead, func(s sqlscan.Statement) bool {
		return s.Effect != sqlscan.Begins && s.Effect != sqlscan.Ends
	})
}

// endIdleTurn runs when a turn is over. A transaction that is at work releases the slot as it ends.
func (s *session) endIdleTurn() {
	s.mu.Lock()
	over := s.state == resting && s.turn.Left() <= 0 && !s.hasEnded()
	free := s.exchange.answeredAll() && !s.tx.hasOpenPortal(true)
	if over && free {
		s.become(tidying)
	}
	s.mu.Unlock()
	if over && free {
		s.releaseOrEnd()
	} else if over {
		time.AfterFunc(min(s.proxy.Turn, recheckInterval)+time.Millisecond, s.endIdleTurn)
	}
}

// giveUpSlot runs in the state tidying.
func (s *session) giveUpSlot() error {
	d := s.newDetour()
	if err := d.release(); err != nil {
		return err
	}
	if err := d.finish(); err != nil {
		return err
	}
	s.mu.Lock()
	s.turn = turn{}
	s.mu.Unlock()
	if err := s.client.uncork(nil); err != nil {
		return err
	}
	return s.enter(unadmitted)
}

func (s *session) releaseOrEnd() {
	if err := s.giveUpSlot(); err != nil {
		s.answerAndEnd(err)
	}
}
