package proxy

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pgslots/pgslots/internal/admit"
)

// The proxy runs its statements on its client's own server connection, under that client's search_path and encoding. So they
// qualify every name and operator, and carry the values of settings in hex.
const (
	// schemaSQL gives a schema.
	schemaSQL = "SELECT CASE WHEN pg_catalog.to_regnamespace('pgslots') IS NULL THEN 'missing' WHEN EXISTS (SELECT FROM pg_catalog.pg_proc " +
		"WHERE proname" + equals + "'slot_routes' AND pronamespace" + equals + "pg_catalog.to_regnamespace('pgslots')) THEN 'current' ELSE 'old' END"
	// connectionsSQL gives the connections that the server can have, and the process ids of those that it has. Every role may see these.
	connectionsSQL = "SELECT " + admit.ProxyShareExpr + "," +
		" pg_catalog.string_agg(pg_catalog.pg_stat_get_backend_pid(b)::pg_catalog.text, ' ') FROM pg_catalog.pg_stat_get_backend_idset() b" +
		" WHERE pg_catalog.pg_stat_get_backend_dbid(b)" + differs + "'0' AND pg_catalog.pg_stat_get_backend_userid(b)" + differs + "'0'"
	// blockedSQL gives those of the process ids $1 that wait for a lock.
	blockedSQL   = "SELECT pid FROM pg_catalog.unnest($1::pg_catalog.int4[]) pid WHERE pg_catalog.cardinality(pg_catalog.pg_blocking_pids(pid))" + differs + "0"
	noTimeoutSQL = "SET LOCAL statement_timeout = 0"

	equals  = " OPERATOR(pg_catalog.=) "
	differs = " OPERATOR(pg_catalog.<>) "
)

// schema is what a database has of pgslots.
type schema string

const (
	schemaMissing schema = "missing"
	schemaOld     schema = "old"
	schemaCurrent schema = "current"
)

// callerSettings are those that every acquire reads, in the order in which they can be set.
var callerSettings = []string{"session_authorization", "role", "pgslots.queue", "pgslots.queue_timeout", "pgslots.key"}

var (
	warmUpSQL = "SELECT " + inHex("queue") + " FROM pgslots.slot_routes()"
	// routesSQL gives a row for each route. Only its first two columns differ between sessions that have the same role and rules.
	routesSQL = "SELECT applies, " + strings.Join([]string{inHex("pg_catalog.left(key, 1000)"), inHex("setting"), inHex("pattern"), inHex("key_from"), inHex("queue"),
		"slots", "EXTRACT(epoch FROM slower_than)", "server_wide",
		inHex("pg_catalog.concat_ws(' ', current_user, session_user, pg_catalog.current_setting('pgslots.queue', true))")}, ", ") +
		", CASE WHEN slower_than IS NOT NULL THEN pgslots.mark_proxied() END FROM pgslots.slot_routes()"
	// destinationSQL gives the queue and the key in which the session would wait.
	destinationSQL = "SELECT " + inHex("queue") + ", " + inHex("pg_catalog.left(key, 100)") + " FROM pgslots.slot_routes() WHERE applies LIMIT 1"
	// settingsSQL gives the names and values of callerSettings, and then of those that pick the session's queue or key.
	settingsSQL = valuesSQL("pg_catalog.array_cat('{" + strings.Join(callerSettings, ",") + "}', " +
		"ARRAY(SELECT s FROM pgslots.slot_routes(), pg_catalog.unnest(ARRAY[setting, key_from]) s WHERE s IS NOT NULL))")
	// heldSQL does so for the settings that belong to a held slot.
	heldSQL = valuesSQL("ARRAY['pgslots.admission', 'idle_in_transaction_session_timeout', 'idle_session_timeout', 'tcp_user_timeout', " +
		"'tcp_keepalives_idle', 'tcp_keepalives_interval', 'tcp_keepalives_count', 'client_connection_check_interval']")
)

func inHex(text string) string {
	return "pg_catalog.encode(pg_catalog.convert_to(" + text + ", pg_catalog.getdatabaseencoding()), 'hex')"
}

func valuesSQL(names string) string {
	return "SELECT n, " + inHex("pg_catalog.current_setting(n, true)") + " FROM pg_catalog.unnest(" + names + ") n"
}

// set leaves a setting alone that has its value already, since not every one may be set.
func set(settings rows, local bool) []statement {
	if len(settings) == 0 {
		return nil
	}
	calls := make([]string, len(settings))
	for i := range calls {
		name := fmt.Sprint("$", 2*i+1)
		value := fmt.Sprintf("pg_catalog.convert_from(pg_catalog.decode($%d, 'hex'), pg_catalog.getdatabaseencoding())", 2*i+2)
		calls[i] = fmt.Sprintf("CASE WHEN coalesce(pg_catalog.current_setting(%s, true), '')%s%s THEN pg_catalog.set_config(%[1]s, %[3]s, %t) IS NULL END",
			name, differs, value, local)
	}
	return []statement{{sql: "SELECT " + strings.Join(calls, ", "), arguments: slices.Concat(settings...)}}
}
