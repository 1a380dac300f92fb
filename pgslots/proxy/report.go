package proxy

import (
	"encoding/hex"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/pgslots"
)

// report counts and logs an attempt to take a slot. A client that hung up counts as one that canceled.
func (a *admission) report() {
	if !a.asked {
		return
	}
	wait := pgslots.Wait{Weight: 1, Duration: time.Since(a.started), Outcome: pgslots.OutcomeAdmitted}
	if a.failure != nil {
		wait.Err = pgconn.ErrorResponseToPgError(a.failure)
		switch a.failure.Code {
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
	p, who := a.proxy, a.hello.account()
	if p.waits != nil {
		p.waits.Record(wait, who.database, who.role)
	}
	if p.OnWait != nil {
		p.OnWait(who.database, who.role, wait)
	}
	if p.LogWaits > 0 && wait.Duration > p.LogWaits {
		queue, _ := hex.DecodeString(a.destination.at(0))
		key, _ := hex.DecodeString(a.destination.at(1))
		p.Logger.Info("a client waited", "duration", wait.Duration.Round(time.Millisecond), "outcome", wait.Outcome,
			"queue", string(queue), "key", string(key), "database", who.database, "role", who.role,
			"client", a.client.conn.RemoteAddr().String(), "statement", a.request.text.Excerpt())
	}
}
