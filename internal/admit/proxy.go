package admit

import (
	"fmt"
	"strings"
)

// The proxy's statements. It runs them on its client's own server connection, under that client's search_path and encoding. So
// they qualify every name and operator, and carry the values of settings in hex.
const (
	// BeginPlainSQL keeps a role's SERIALIZABLE DEFERRABLE default from making a call wait for a safe snapshot.
	BeginPlainSQL = "BEGIN ISOLATION LEVEL READ COMMITTED"
	// SchemaSQL gives a Schema.
	SchemaSQL = "SELECT CASE WHEN pg_catalog.to_regnamespace('pgslots') IS NULL THEN 'none' WHEN EXISTS (SELECT FROM pg_catalog.pg_proc " +
		"WHERE proname" + equals + "'_deciding_settings' AND pronamespace" + equals + "pg_catalog.to_regnamespace('pgslots')) THEN 'current' ELSE 'released' END"
	// BackendSQL gives the process id, the mark that a proxy has left on the session, and its admission. If the process id
	// is not $1, something stands in between, and it leaves the mark $2.
	BackendSQL = "SELECT pg_catalog.pg_backend_pid(), " + markSQL + ", CASE WHEN pg_catalog.current_setting('pgslots.admission', true)" + differs +
		"'' THEN 'admitted' END, CASE WHEN " + otherBackendSQL + " THEN " + leaveMarkSQL + " END"
	// ConnectionsSQL gives the connections that the server can have with a tenth still free for ordinary roles, and the process
	// ids of those that it has. Every role may see these.
	ConnectionsSQL = "SELECT pg_catalog.floor(pg_catalog.current_setting('max_connections')::numeric OPERATOR(pg_catalog.*) 0.9)" +
		" OPERATOR(pg_catalog.-) pg_catalog.current_setting('superuser_reserved_connections')::numeric" +
		" OPERATOR(pg_catalog.-) coalesce(pg_catalog.current_setting('reserved_connections', true)::numeric, 0)," +
		" pg_catalog.string_agg(pg_catalog.pg_stat_get_backend_pid(b)::pg_catalog.text, ' ') FROM pg_catalog.pg_stat_get_backend_idset() b" +
		" WHERE pg_catalog.pg_stat_get_backend_dbid(b)" + differs + "'0' AND pg_catalog.pg_stat_get_backend_userid(b)" + differs + "'0'"
	// LimitedSQL says whether the session has a limit, and leaves nothing behind.
	LimitedSQL = "SELECT CASE WHEN pgslots.slot_try_acquire() THEN pgslots.slot_widen(1) IS NOT NULL ELSE true END"
	// ReleaseSQL gives up a slot or a place in line.
	ReleaseSQL = "SELECT pgslots.slot_release()"
	// NoTimeoutSQL lifts statement_timeout for the rest of the transaction.
	NoTimeoutSQL = "SET LOCAL statement_timeout = 0"
	// NotifySQL asks for a notice if the caller has to wait.
	NotifySQL = "SET LOCAL pgslots.notify_position = on"
	// WaitWithLocksSQL lets a transaction wait whatever it has locked. Its later slices must have CheckBlocking.
	WaitWithLocksSQL = "SET LOCAL pgslots._watches_its_locks = on"
	// PrepareWaitSQL comes before each wait, in the same transaction.
	PrepareWaitSQL = "SELECT pgslots.prepare_wait()"

	equals          = " OPERATOR(pg_catalog.=) "
	differs         = " OPERATOR(pg_catalog.<>) "
	otherBackendSQL = "pg_catalog.pg_backend_pid()::pg_catalog.text" + differs + "$1"
	markSQL         = "coalesce(pg_catalog.current_setting('pgslots._proxy', true), '')"
	leaveMarkSQL    = "pg_catalog.set_config('pgslots._proxy', $2, false)"
)

var (
	// DestinationSQL gives the queue and the key in which the session would wait.
	DestinationSQL = "SELECT " + inHex("queue") + ", " + inHex("key") + " FROM pgslots._destination()"
	// HeldSQL gives the names and values of the settings that belong to a held slot.
	HeldSQL = settingsSQL("'pgslots.admission idle_in_transaction_session_timeout'")
)

// TagPrefix starts the name of a tag's setting.
const TagPrefix = "pgslots.tag."

func inHex(text string) string {
	return "pg_catalog.encode(pg_catalog.convert_to(" + text + ", pg_catalog.getdatabaseencoding()), 'hex')"
}

func settingsSQL(names string) string {
	return "SELECT n, " + inHex("pg_catalog.current_setting(n, true)") + " FROM pg_catalog.string_to_table(" + names + ", ' ') n"
}

// Schema is what a database has of pgslots.
type Schema string

// At the released schema, version 2, a wait is one statement, and there are no keys.
const (
	SchemaNone     Schema = "none"
	SchemaReleased Schema = "released"
	SchemaCurrent  Schema = "current"
)

// CallerSettings are those that every acquire reads, in the order in which they can be set.
var CallerSettings = []string{"session_authorization", "role", "pgslots.queue", "pgslots.queue_timeout", "pgslots.key"}

// SettingsSQL gives the names and values of CallerSettings, and then of those that pick the session's queue or key.
func (s Schema) SettingsSQL() string {
	names := "'" + strings.Join(CallerSettings, " ") + "'"
	if s == SchemaCurrent {
		names += " OPERATOR(pg_catalog.||) pgslots._deciding_settings()"
	}
	return settingsSQL(names)
}

// SetSQL takes that many pairs of a name and a value. It leaves a setting alone that has its value already, since not every
// one may be set.
func SetSQL(pairs int, local bool) string {
	calls := make([]string, pairs)
	for i := range calls {
		name := fmt.Sprint("$", 2*i+1)
		value := fmt.Sprintf("pg_catalog.convert_from(pg_catalog.decode($%d, 'hex'), pg_catalog.getdatabaseencoding())", 2*i+2)
		calls[i] = fmt.Sprintf("CASE WHEN coalesce(pg_catalog.current_setting(%s, true), '')%s%s THEN pg_catalog.set_config(%[1]s, %[3]s, %t) IS NULL END",
			name, differs, value, local)
	}
	return "SELECT " + strings.Join(calls, ", ")
}

// Answer is how one slice of a wait ends.
type Answer string

// The first three are those of slot_wait().
const (
	Admitted  Answer = "admitted"
	Unlimited Answer = "unlimited"
	Waiting   Answer = "waiting"
	// Shared says that the statement reached another backend than before, or one that another client has used since.
	Shared Answer = "shared"
	// Blocking says that a holder of the same queue is stalled on a lock of this session's.
	Blocking Answer = "blocking"
)

// Slice is one statement of a wait for the session.
type Slice struct {
	Schema Schema
	// For is one line of the statement that waits. It is there for whoever reads pg_stat_activity.
	For string
	// CheckShared takes the process id and the mark of BackendSQL as $1 and $2.
	CheckShared, CheckBlocking bool
	// Continues says that an earlier slice has left the session a place.
	Continues bool
}

// SQL gives an Answer.
func (s Slice) SQL() string {
	wait, checks := "pgslots.slot_wait(hold => true)", ""
	if s.Schema == SchemaReleased {
		wait = "CASE WHEN pgslots.slot_hold() IS NULL THEN 'unlimited' ELSE 'admitted' END"
	}
	if s.CheckShared {
		checks = " WHEN " + otherBackendSQL + " OR " + markSQL + differs + "ALL (ARRAY['', $2]) OR " + leaveMarkSQL + " IS NULL THEN 'shared'"
	}
	if checks != "" {
		wait = "CASE" + checks + " ELSE " + wait + " END"
	}
	return "-- " + s.For + "\nSELECT " + wait
}
