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
// waiting for an answer. A waiter that IsInTheWay gets no error. The last statement gives "admitted" if there is a slot.
func (c Call) HoldBlindly() []string {
	c.lease = turnGrace
	return []string{c.prepare(), "SELECT pgslots.slot_hold_or_pass()"}
}
