package pgslots

import (
	"math"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
)

// modesSQL is what follows BEGIN or SET TRANSACTION.
func modesSQL(tx pgx.TxOptions) string {
	modes := string(tx.AccessMode) + " " + string(tx.DeferrableMode)
	if tx.IsoLevel != "" {
		modes = "ISOLATION LEVEL " + string(tx.IsoLevel) + " " + modes
	}
	return strings.TrimSpace(modes)
}

// call gives the server the time that is left, if the call is to wait.
func (r *request) call(forWait bool) admit.Call {
	call := admit.Call{Queue: r.Queue, Key: r.Key, Weight: r.Weight}
	if left := time.Until(r.deadline); forWait && !r.deadline.IsZero() && left.Milliseconds() <= math.MaxInt32 {
		// A little early, so that the refusal is back by the deadline.
		call.Timeout = max(left-min(left/20, 20*time.Millisecond), time.Millisecond).Truncate(time.Millisecond)
		r.serverDeadline = time.Now().Add(call.Timeout)
	}
	return call
}
