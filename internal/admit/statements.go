// Package admit is how every Go caller and the proxy ask for a slot. It uses only SQL that the manual documents.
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

// Call is what a caller asks of a queue.
type Call struct {
	// Queue is empty for the role's own, and Key for whatever the session has set.
	Queue, Key string
	Weight     int
	// Timeout is the server's, or zero for none.
	Timeout time.Duration
	// Keepalives adds KeepalivesExpr, for a caller that cannot tell a new connection from an old one.
	Keepalives bool
	// GivesWay has the wait refused as soon as anyone waits for one of the caller's locks.
	GivesWay bool
	lease    time.Duration
}

// KeepalivesExpr has the server notice within 40 seconds that the session's host has vanished. It lasts for the session,
// and leaves alone what someone has set to be quick.
const KeepalivesExpr = "CASE WHEN pg_catalog.current_setting('tcp_keepalives_idle')::integer OPERATOR(pg_catalog.>) 60 THEN pg_catalog.concat(" +
	"pg_catalog.set_config('tcp_keepalives_idle', '15', false), pg_catalog.set_config('tcp_keepalives_interval', '5', false), " +
	"pg_catalog.set_config('tcp_keepalives_count', '4', false), " +
	// Not every system has this one.
	"CASE WHEN pg_catalog.version() OPERATOR(pg_catalog.~~) '%linux%' AND pg_catalog.current_setting('client_connection_check_interval') " +
	"OPERATOR(pg_catalog.=) '0' THEN pg_catalog.set_config('client_connection_check_interval', '5s', false) END) END"

// unansweredExpr covers a host that vanishes while data is on its way to it, when no keepalive is sent. It also ends a client
// that reads nothing of a large result for that long, so it lasts only as long as the slot. A lease does the same for a session's.
const unansweredExpr = "CASE WHEN pg_catalog.current_setting('tcp_user_timeout') OPERATOR(pg_catalog.=) '0' " +
	"THEN pg_catalog.set_config('tcp_user_timeout', '25s', true) END"

// ReleaseSQL gives up the session's slot or place.
const ReleaseSQL = "SELECT pgslots.slot_release()"

// TryExpr is an expression that takes the slots if there is no need to wait, and says whether it did.
func (c Call) TryExpr() string {
	return fmt.Sprintf("CASE WHEN ARRAY[%s] IS NOT NULL THEN pgslots.slot_try_acquire(%s, (%d)::integer) END", c.settings(), sqltext.Literal(c.Queue), c.Weight)
}

// WidenExpr is an expression that adds free slots to an admission, and gives its weight, or NULL under no limit.
func WidenExpr(upTo int) string { return fmt.Sprintf("pgslots.slot_widen(%d)", upTo) }

// ShareExpr is an expression that makes the transaction a lane of the session that this call admitted.
func (c Call) ShareExpr(leaderPID int) string {
	return fmt.Sprintf("pgslots.slot_share(%d, %s)", leaderPID, sqltext.Literal(c.Queue))
}

func (c Call) prepare() string { return "SELECT " + c.settings() + ", pgslots.prepare_wait()" }

// settings lists the expressions that each transaction of the call needs.
func (c Call) settings() string {
	settings := unansweredExpr
	if c.lease != 0 {
		settings = fmt.Sprintf("pg_catalog.set_config('pgslots.hold_timeout', '%d', true)", c.lease.Milliseconds())
	}
	if c.Keepalives {
		settings += ", " + KeepalivesExpr
	}
	if c.GivesWay {
		settings += ", pg_catalog.set_config('pgslots.give_way', 'on', true)"
	}
	if c.Key != "" {
		settings += ", pg_catalog.set_config('pgslots.key', " + sqltext.Literal(c.storableKey()) + ", true)"
	}
	return settings
}

// storableKey spells out bytes that PostgreSQL's text cannot hold, since a key often comes straight from a request.
func (c Call) storableKey() string {
	if !utf8.ValidString(c.Key) || strings.ContainsRune(c.Key, 0) {
		return strconv.Quote(c.Key)
	}
	return c.Key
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
