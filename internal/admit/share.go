package admit

// ProxyShareExpr is how many connections the server can have with a tenth still free for ordinary roles. A proxy refuses logins
// beyond that.
const ProxyShareExpr = "pg_catalog.floor(pg_catalog.current_setting('max_connections')::numeric OPERATOR(pg_catalog.*) 0.9)" +
	" OPERATOR(pg_catalog.-) pg_catalog.current_setting('superuser_reserved_connections')::numeric" +
	" OPERATOR(pg_catalog.-) coalesce(pg_catalog.current_setting('reserved_connections', true)::numeric, 0)"
