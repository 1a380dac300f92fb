// Package admit has the admission statements and the watched hold, for every Go caller.
package admit

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqltext"
)

// UnreserveSQL stays inside a transaction throughout, so that a pooler cannot hand the lock to someone else. Commit after
// it, or the session goes on believing that it has a place in line.
const UnreserveSQL = "ROLLBACK AND CHAIN; SELECT pgslots.slot_unreserve()"

// Call is what a caller asks of a queue.
type Call struct {
	// Queue is empty for the role's own, and Key for whatever the session has set.
	Queue, Key string
	Weight     int
	// Timeout is the server's, or zero for none.
	Timeout time.Duration
}

// TryExpr is an expression that takes the slots if there is no need to wait, and says whether it did.
func (c Call) TryExpr() string {
	try := fmt.Sprintf("pgslots.slot_try_acquire(%s, (%d)::integer)", sqltext.Literal(c.Queue), c.Weight)
	if c.Key == "" {
		return try
	}
	return fmt.Sprintf("CASE WHEN %s IS NOT NULL THEN %s END", c.keyExpr(), try)
}

// WidenExpr is an expression that adds free slots to an admission, and gives its weight, or NULL under no limit.
func WidenExpr(upTo int) string { return fmt.Sprintf("pgslots.slot_widen(%d)", upTo) }

// ShareExpr is an expression that makes the transaction a lane of the session that this call admitted.
func (c Call) ShareExpr(leaderPID int) string {
	return fmt.Sprintf("pgslots.slot_share(%d, %s)", leaderPID, sqltext.Literal(c.Queue))
}

// storableKey spells out bytes that PostgreSQL's text cannot hold, since a key often comes straight from a request.
func (c Call) storableKey() string {
	if !utf8.ValidString(c.Key) || strings.ContainsRune(c.Key, 0) {
		return strconv.Quote(c.Key)
	}
	return c.Key
}

func (c Call) keyExpr() string {
	return "pg_catalog.set_config('pgslots.key', " + sqltext.Literal(c.storableKey()) + ", true)"
}

// prepareSQL goes before a wait, in each of its transactions.
func (c Call) prepareSQL() string {
	if c.Key == "" {
		return "SELECT pgslots.prepare_wait(); "
	}
	return "SELECT pgslots.prepare_wait(), " + c.keyExpr() + "; "
}

// expr calls slot_acquire or one of its kin.
func (c Call) expr(function string, more ...string) string {
	timeout := "NULL"
	if c.Timeout != 0 {
		timeout = "'" + *pgcall.Interval(&c.Timeout) + "'"
	}
	arguments := append([]string{sqltext.Literal(c.Queue), timeout, fmt.Sprintf("(%d)::integer", c.Weight)}, more...)
	return "pgslots." + function + "(" + strings.Join(arguments, ", ") + ")"
}

// orDoze makes a call of slot_wait() cheap for a waiter far back, whose place the session holds.
func orDoze(wait string) string {
	return "CASE WHEN pgslots._doze() THEN '" + stillWaiting + "' ELSE " + wait + " END"
}

func isolationSQL(level string) string { return "SET TRANSACTION ISOLATION LEVEL " + level + "; " }

// forProxySQL tells the proxy what the call is for, since it acquires before the call can run.
func (c Call) forProxySQL() (statements string) {
	timeout := ""
	if c.Timeout != 0 {
		timeout = *pgcall.Interval(&c.Timeout)
	}
	for _, setting := range [][2]string{{"queue", c.Queue}, {"key", c.storableKey()}, {"queue_timeout", timeout}} {
		if setting[1] != "" {
			statements += "SET LOCAL pgslots." + setting[0] + " = " + sqltext.Literal(setting[1]) + "; "
		}
	}
	return statements
}
