package admit

import (
	"context"
	"time"
)

// turnGrace is how long after its turn a session may stay idle with the slot, before the server takes its client for stopped.
const turnGrace = 5 * time.Second

// Turn is a slot that a session holds for one transaction after another. The zero Turn is over.
type Turn struct{ until time.Time }

// Turn takes a slot for the session, as Hold does, and starts a turn of that length. With 0 it is for one transaction.
func (a *Attempt) Turn(ctx context.Context, length time.Duration) (turn Turn, held bool, err error) {
	held, err = a.Hold(ctx, length+turnGrace)
	return Turn{time.Now().Add(length)}, held, err
}

// Left is how long more transactions may start without asking. It is negative once the turn is over.
func (t Turn) Left() time.Duration { return time.Until(t.until) }

// HoldBlindly gives statements that take a slot for one transaction, for a caller that sends its work behind them without
// waiting for an answer. A waiter that IsInTheWay gets no error. The last statement says whether there is a slot to release.
func (c Call) HoldBlindly() []string {
	c.lease = turnGrace
	state := holding("pg_catalog.concat(CASE WHEN " + c.expr("slot_hold") + " IS NOT NULL THEN 'admitted' END)")
	return []string{
		c.prepare(),
		"DO $pgslots$ BEGIN PERFORM pg_catalog.set_config('pgslots.held', " + state + ", true); " +
			"EXCEPTION WHEN SQLSTATE '25Q01' OR SQLSTATE '40P01' THEN PERFORM pgslots.slot_release(), pg_catalog.set_config('pgslots.held', '', true); END $pgslots$",
		"SELECT pg_catalog.current_setting('pgslots.held') OPERATOR(pg_catalog.=) 'admitted'",
	}
}
