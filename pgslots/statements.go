package pgslots

import (
	"math"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
)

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
	return "SELECT CASE WHEN " + r.call().TryExpr() + " THEN '' ELSE pg_catalog.current_setting('transaction_isolation') END"
}

func (r *request) acquireSQL() string { return r.waitingCall().AcquireSQL() }

func (r *request) reserveSQL(isolation string) string {
	r.reserving = true
	return r.waitingCall().ReserveSQL(isolation)
}

func (r *request) call() admit.Call { return admit.Call{Queue: r.Queue, Weight: r.Weight} }

// waitingCall turns the deadline into the server's timeout, so it must be sent at once.
func (r *request) waitingCall() admit.Call {
	call := r.call()
	if left := time.Until(r.deadline); !r.deadline.IsZero() && left.Milliseconds() <= math.MaxInt32 {
		// A little early, so that the refusal is back by the deadline.
		call.Timeout = max(left-min(left/20, 20*time.Millisecond), time.Millisecond).Truncate(time.Millisecond)
		r.serverDeadline = time.Now().Add(call.Timeout)
	}
	return call
}
