package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/pgslots"
)

// usage is a role's connections to the server.
type usage struct {
	Role string
	// Here are those to this database. Proxied are known to come through a proxy, which marks them only for slower_than.
	All, Here, Proxied int
	// Limit is the role's CONNECTION LIMIT.
	Limit int
}

func (u usage) String() string { return fmt.Sprintf("%q:%d", u.Role, u.All) }

// readUsage has the largest first. It needs no rights, but without pg_read_all_stats it counts parallel workers too.
func (e *exam) readUsage(ctx context.Context) ([]usage, error) {
	rows, _ := e.conn.Query(ctx, `
		SELECT r.rolname, count(*), count(*) FILTER (WHERE a.datname = current_database()),
		       count(*) FILTER (WHERE a.pid = ANY ((SELECT pgslots._proxied_pids())::integer[])), CASE WHEN r.rolsuper THEN -1 ELSE r.rolconnlimit END
		FROM pg_stat_activity a JOIN pg_roles r ON r.oid = a.usesysid
		WHERE a.datid IS NOT NULL AND coalesce(a.backend_type, 'client backend') = 'client backend'
		GROUP BY r.rolname, r.rolsuper, r.rolconnlimit ORDER BY 2 DESC, 1`)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[usage])
}

func (e *exam) connections(ctx context.Context) error {
	var proxyShare, databaseLimit int
	if err := e.conn.QueryRow(ctx, "SELECT ("+admit.ProxyShareExpr+")::integer, datconnlimit FROM pg_database WHERE datname = current_database()").
		Scan(&proxyShare, &databaseLimit); err != nil {
		return err
	}
	roles, err := e.readUsage(ctx)
	if err != nil {
		return err
	}
	var total usage
	queued, limiting := 0, e.limiting()
	for _, u := range roles {
		total.All, total.Here, total.Proxied = total.All+u.All, total.Here+u.Here, total.Proxied+u.Proxied
		if slices.ContainsFunc(e.logins, func(l login) bool {
			return (l.role == u.Role || l.role == "") && slices.ContainsFunc(limiting, func(q pgslots.Queue) bool { return q.Name == l.queue })
		}) {
			queued += u.Here
		}
		if u.All >= u.Limit && u.Limit > 0 {
			e.report(Warning, "If its logins are refused, make its pool smaller, or raise its CONNECTION LIMIT.", "role %q uses all %d of its connections", u.Role, u.Limit)
		}
	}
	if total.Here >= databaseLimit && databaseLimit > 0 {
		e.report(Fault, "Make the pools smaller, or raise the database's CONNECTION LIMIT.", "the database has all %d of its connections in use", databaseLimit)
	}

	usable := e.server.maxConnections - e.server.reservedConnections
	if total.All >= proxyShare*9/10 {
		proxied := ""
		if total.Proxied > 0 {
			proxied = fmt.Sprintf(", at least %d of them through a proxy", total.Proxied)
		}
		e.report(faultIf(total.All >= proxyShare), "Make the largest pools smaller, lower --max-waiting, or raise max_connections and restart.",
			"%d of %d connections are in use%s, and a proxy refuses logins at %d; the roles have %s", total.All, usable, proxied, proxyShare, some(roles))
	}
	// The queues' own connections are the ones that would hold and wait.
	holders, waiters := e.worstCase()
	if need := holders + waiters + total.All - queued; need >= proxyShare && waiters > 0 {
		e.report(faultIf(need >= usable), "Set or lower --max-waiting on the queues, or a CONNECTION LIMIT on each role that logs in to use them.",
			"%d holders and %d waiters are allowed, beside %d other connections; the server has %d, and a proxy refuses logins at %d",
			holders, waiters, total.All-queued, usable, proxyShare)
	}
	return nil
}
