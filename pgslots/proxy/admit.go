package proxy

import (
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/pgslots"
)

// recheckInterval is how long a role with no queue passes before the proxy asks again.
const recheckInterval = 500 * time.Millisecond

const privilegesCure = "After a restore without privileges, run pgslots migrate as the owner of schema pgslots. " +
	"If they were revoked on purpose, grant the role USAGE on that schema and EXECUTE on its slot functions."

var canceledByClient = &pgproto3.ErrorResponse{
	Severity: "ERROR", SeverityUnlocalized: "ERROR", Code: queryCanceled, Message: "canceling statement due to user request",
}

// admit runs with the client's first message unread, and the server quiet.
func (s *session) admit(h header) (forward bool, err error) {
	does, err := s.statements.lookAhead(s.client)
	if err != nil {
		return false, err
	}
	s.mu.Lock()
	refused := s.refused
	s.mu.Unlock()

	var failure *pgproto3.ErrorResponse
	switch {
	case refused && does == endsAndGoesOn:
		failure, err = s.takeSlotUnderFailedTransaction()
	case !refused && does != exempt && does != ends:
		failure, err = s.takeSlot()
	}
	if err != nil {
		return false, err
	}

	s.mu.Lock()
	select {
	case <-s.canceled:
		// The request may have come just after the grant.
		if failure == nil {
			failure = canceledByClient
		}
	default:
	}
	if failure == nil {
		s.canceled = nil
		s.exchange.sent(h.kind)
	}
	s.mu.Unlock()
	if failure != nil {
		return false, s.refuseStatement(h, failure, does == begins || refused)
	}
	return true, nil
}

// takeSlot gives the error for the client, if there is one.
func (s *session) takeSlot() (*pgproto3.ErrorResponse, error) {
	started := time.Now()
	c := new(call)
	var err error
	if s.schema != admit.SchemaCurrent && started.Sub(s.probed) >= recheckInterval {
		if c, err = s.runScript(probeScript); err != nil || c.failure != nil {
			return c.failed(), err
		}
		s.schema, s.probed = c.value, started
	}
	seated := false
	if s.schema != admit.SchemaNone {
		if c, seated, err = s.hold(); err != nil {
			return nil, err
		}
	}
	if c.failure != nil && c.failure.Code == noSchema {
		s.schema = admit.SchemaNone
		if c, err = s.runScript(tidyScript); err != nil {
			return nil, err
		}
	}
	if c.failure != nil && c.failure.Code == notPermitted && c.failure.Hint == "" {
		c.failure.Hint = privilegesCure
		s.proxy.logOnce("clients fail because they may not use pgslots in this database. "+privilegesCure, s.hello.database)
	}
	if c.failure == nil && c.value != admit.SliceAdmitted {
		return s.believeFree(started)
	}

	s.mu.Lock()
	// These classes are raised before any lock is taken. A cancel, say, can land after.
	s.holding = c.failure == nil || seated || !slices.Contains([]string{"22", "25", "42", "55"}, c.failure.Code[:min(2, len(c.failure.Code))])
	s.mu.Unlock()
	s.report(time.Since(started), c.failure)
	return c.failure, nil
}

// believeFree lets the session pass unasked for a while, unless a setting could give it a queue: any function can change one.
func (s *session) believeFree(since time.Time) (*pgproto3.ErrorResponse, error) {
	switch s.schema {
	case admit.SchemaNone:
		s.proxy.logOnce("pgslots is not installed in this database, so its clients pass unqueued", s.hello.database)
	case admit.SchemaCurrent:
		if c, err := s.runScript(decidingScript); err != nil || c.failure != nil || c.value != "" {
			return c.failed(), err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.freeUntil = since.Add(recheckInterval)
	return nil, nil
}

// takeSlotUnderFailedTransaction is for a client that rolls a refused BEGIN back and starts anew in one go.
func (s *session) takeSlotUnderFailedTransaction() (*pgproto3.ErrorResponse, error) {
	if _, err := s.runDespiteCancels(rollbackScript); err != nil {
		return nil, err
	}
	failure, err := s.takeSlot()
	if err != nil || failure != nil {
		return failure, err
	}
	_, err = s.runDespiteCancels(failedBeginScript)
	return nil, err
}

// refuseStatement answers as if the client's first statement had failed. A failed BEGIN would leave the client
// carrying on in autocommit, so it is left in a failed transaction.
func (s *session) refuseStatement(h header, failure *pgproto3.ErrorResponse, inTransaction bool) error {
	if err := s.prepareRefusal(inTransaction); err != nil {
		return err
	}
	if err := s.client.send(encode(failure)); err != nil {
		return err
	}
	simple := h.kind == query || h.kind == functionCall
	for {
		err := s.client.skip(h)
		if simple || h.kind == syncPoint || err != nil {
			break
		}
		if h, err = s.client.peekHeader(0); err != nil {
			return err
		}
	}
	s.mu.Lock()
	status := s.exchange.status
	s.mu.Unlock()
	if err := s.client.send(encode(&pgproto3.ReadyForQuery{TxStatus: status})); err != nil {
		return err
	}
	s.mu.Lock()
	s.canceled, s.refused = nil, status == statusFailed
	s.mu.Unlock()
	return s.settle()
}

// prepareRefusal leaves the server connection holding nothing, in the state that the client will be told.
func (s *session) prepareRefusal(inTransaction bool) error {
	s.mu.Lock()
	holding, failed := s.holding, s.exchange.status == statusFailed
	s.holding = false
	s.mu.Unlock()
	var scripts [][]byte
	if failed {
		scripts = append(scripts, rollbackScript)
	}
	if holding {
		scripts = append(scripts, releaseAgainScript)
	}
	for _, script := range scripts {
		c, err := s.runDespiteCancels(script)
		if err != nil {
			return err
		}
		if c.failure != nil {
			return refuse(connectionFailure, "Connect again.", "cannot release the slot: %s", c.failure.Message)
		}
	}
	var err error
	if inTransaction {
		_, err = s.runDespiteCancels(failedBeginScript)
	}
	if err == nil {
		_, err = s.runScript(tidyScript)
	}
	return err
}

func (s *session) report(took time.Duration, failure *pgproto3.ErrorResponse) {
	if s.proxy.OnWait == nil {
		return
	}
	wait := pgslots.Wait{Weight: 1, Duration: took, Outcome: pgslots.OutcomeAdmitted}
	if failure != nil {
		wait.Err = pgconn.ErrorResponseToPgError(failure)
		switch failure.Code {
		case queueTimeout:
			wait.Outcome, wait.Err = pgslots.OutcomeTimeout, errors.Join(pgslots.ErrTimeout, wait.Err)
		case queueFull:
			wait.Outcome, wait.Err = pgslots.OutcomeFull, errors.Join(pgslots.ErrQueueFull, wait.Err)
		case queryCanceled:
			wait.Outcome = pgslots.OutcomeCanceled
		default:
			wait.Outcome = pgslots.OutcomeError
		}
	}
	s.proxy.OnWait(s.hello.database, s.hello.role, wait)
}
