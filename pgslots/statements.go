package pgslots

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/sqltext"
)

// unreserveSQL stays inside a transaction throughout, so that a pooler cannot hand the lock to someone else.
const unreserveSQL = "ROLLBACK AND CHAIN; SELECT pgslots.slot_unreserve()"

func keepsSnapshot(isolation string) bool {
	return isolation == string(pgx.RepeatableRead) || isolation == string(pgx.Serializable)
}

// modesSQL is what follows BEGIN or SET TRANSACTION.
func modesSQL(tx pgx.TxOptions) string {
	modes := string(tx.AccessMode) + " " + string(tx.DeferrableMode)
	if tx.IsoLevel != "" {
		modes = "ISOLATION LEVEL " + string(tx.IsoLevel) + " " + modes
	}
	return strings.TrimSpace(modes)
}

// trySQL gives an empty string when admitted, and otherwise the isolation level, which the server's default may have set.
func (r *request) trySQL() string {
	return fmt.Sprintf("SELECT CASE WHEN pgslots.slot_try_acquire(%s, (%d)::integer) THEN '' "+
		"ELSE pg_catalog.current_setting('transaction_isolation') END", sqltext.Literal(r.Queue), r.Weight)
}

func (r *request) acquireSQL() string {
	return "SELECT pgslots.prepare_wait(); SELECT pgslots.slot_acquire(" + r.argumentsSQL() + ")"
}

// reserveSQL waits in one transaction and hands the slot to the next, whose snapshot is therefore fresh.
func (r *request) reserveSQL(isolation string) string {
	r.reserving = true
	return "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pgslots.prepare_wait(); " +
		"SELECT pgslots.slot_reserve(" + r.argumentsSQL() + "); COMMIT AND CHAIN; " +
		"SET TRANSACTION ISOLATION LEVEL " + isolation + "; SELECT pgslots.slot_adopt()"
}

func (r *request) argumentsSQL() string {
	timeout := "NULL"
	if left := time.Until(r.deadline); !r.deadline.IsZero() && left.Milliseconds() <= math.MaxInt32 {
		// A little early, so that the refusal is back by the deadline.
		left = max(left-min(left/20, 20*time.Millisecond), time.Millisecond).Truncate(time.Millisecond)
		r.serverDeadline = time.Now().Add(left)
		timeout = fmt.Sprintf("'%d ms'", left.Milliseconds())
	}
	return fmt.Sprintf("%s, %s, (%d)::integer", sqltext.Literal(r.Queue), timeout, r.Weight)
}
