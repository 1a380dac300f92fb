package admit

import (
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
)

// OwnSessionExpr is an expression that is false behind a pooler, which makes up the process id that it reports. Session state
// would land there on a connection that is not the caller's. Unlike IsDirect, it is true behind NAT and behind the proxy.
func OwnSessionExpr(conn *pgconn.PgConn) string {
	return fmt.Sprintf("(pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.=) %d)", conn.PID())
}
