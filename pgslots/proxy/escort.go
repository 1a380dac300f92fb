package proxy

import (
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

// The server runs no idle timer before a Sync, and a Sync would commit the client's implicit transaction. A proxy that stopped
// there with a slot would keep it for ever. So in such a transaction the proxy's last statements, and any wait in place, are an
// escort: they go in one write with the client's messages, which bring the Sync. An error in them is the client's own.

// mayEscort leaves out a query that begins a transaction, whose refusal must leave that one failed.
func (a *admission) mayEscort() bool {
	return !a.tx.explicit && (a.request.kind != query || !a.request.text.Opens)
}

func (a *admission) waitInEscort(wanted admit.Call) error {
	var answer rows
	if expr, arguments := a.backend.unlessShared("''"); arguments != nil {
		if err := a.ask(statement{sql: "SELECT " + expr, arguments: arguments, into: &answer}); err != nil || a.failure != nil {
			return err
		} else if answer.at(0) == shared {
			a.foundPooler()
			return nil
		}
	}
	statements := slices.Concat(set(a.settings, true), a.beforeWait())
	for _, sql := range wanted.HoldBlindly() {
		statements = append(statements, a.waiting(sql))
	}
	statements[len(statements)-1].into = &answer
	a.next, a.escort = holding, &call{statements: statements, then: func() {
		if answer.at(0) != "admitted" {
			a.asked, a.wentAhead = answer.at(0) != "unlimited", answer.at(0) == "passed"
			a.become(passing)
		}
	}}
	return nil
}

func (a *admission) forwardEscorted() error {
	a.escort.escorts = true
	if err := a.server.queue(a.script(a.escort)); err != nil {
		return err
	}
	a.proxy.waiting.Add(1)
	a.helpers.Go(func() {
		defer a.proxy.waiting.Add(-1)
		if a.await(a.escort) != nil {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.failure = canceledByClient
		} else {
			a.failure = a.escort.failure
		}
		a.report()
	})
	return a.forward(a.request)
}

// endEscort hands the server's next messages to the client, starting with any failure.
func (s *session) endEscort(c *call, failure *pgproto3.ErrorResponse) error {
	defer close(c.done)
	s.mu.Lock()
	s.call, s.watch.since = nil, s.clock()
	// The server skips a query too, until it gets a Sync.
	skipsQuery := s.exchange.owed == 0 && (s.exchange.awaited == query || s.exchange.awaited == functionCall)
	if failure != nil {
		s.follow(errorResponse)
	} else if c.then != nil {
		c.then()
	}
	s.mu.Unlock()
	if failure == nil {
		return nil
	}
	if err := s.client.send(encode(failure)); err != nil || !skipsQuery {
		return err
	}
	return s.server.send(syncMessage)
}
