// Package admit has the admission statements and the watched hold, for every Go caller.
package admit

import (
	"fmt"
	"time"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqltext"
)

// UnreserveSQL stays inside a transaction throughout, so that a pooler cannot hand the lock to someone else.
const UnreserveSQL = "ROLLBACK AND CHAIN; SELECT pgslots.slot_unreserve()"

const prepareSQL = "SELECT pgslots.prepare_wait(); "

// Call is what a caller asks of a queue.
type Call struct {
	// Queue is empty for the role's own.
	Queue  string
	Weight int
	// Timeout is the server's, or zero for none.
	Timeout time.Duration
}

// TryExpr is an expression that takes the slots if there is no need to wait, and says whether it did.
func (c Call) TryExpr() string {
	return fmt.Sprintf("pgslots.slot_try_acquire(%s, (%d)::integer)", sqltext.Literal(c.Queue), c.Weight)
}

// WidenExpr is an expression that adds free slots to an admission, and gives its weight, or NULL under no limit.
func WidenExpr(upTo int) string { return fmt.Sprintf("pgslots.slot_widen(%d)", upTo) }

// ShareExpr is an expression that makes the transaction a lane of the session that this call admitted.
func (c Call) ShareExpr(leaderPID int) string {
	return fmt.Sprintf("pgslots.slot_share(%d, %s)", leaderPID, sqltext.Literal(c.Queue))
}

// AcquireSQL waits in the open transaction.
func (c Call) AcquireSQL() string { return c.waitSQL("slot_acquire") }

// ReserveSQL waits in one transaction and hands the slot to the next, whose snapshot is therefore fresh.
func (c Call) ReserveSQL(isolation string) string {
	return "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; " + c.waitSQL("slot_reserve") + "; COMMIT AND CHAIN; " +
		"SET TRANSACTION ISOLATION LEVEL " + isolation + "; SELECT pgslots.slot_adopt()"
}

func (c Call) waitSQL(function string) string {
	timeout := "NULL"
	if c.Timeout != 0 {
		timeout = "'" + *pgcall.Interval(&c.Timeout) + "'"
	}
	return fmt.Sprintf(prepareSQL+"SELECT pgslots.%s(%s, %s, (%d)::integer)", function, sqltext.Literal(c.Queue), timeout, c.Weight)
}
