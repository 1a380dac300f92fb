package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots"
)

// noticeable is a wait that a quick statement should not have.
const noticeable = 100 * time.Millisecond

// quickWaiters goes by what the proxy says of its waiters.
func (e *exam) quickWaiters(context.Context) error {
	quick, hasSlow := map[string][]int{}, map[string]bool{}
	for _, t := range e.status.Tickets {
		lasts := !t.Since.IsZero() && e.status.Time.Sub(t.Since) >= noticeable
		switch noted := strings.Contains(t.Query, "\n"+sqlscan.QuickNote+"\n"); {
		case t.State == pgslots.TicketActive:
			hasSlow[t.Queue] = hasSlow[t.Queue] || lasts
		case !noted:
			hasSlow[t.Queue] = hasSlow[t.Queue] || strings.HasPrefix(t.Query, "--")
		case lasts:
			quick[t.Queue] = append(quick[t.Queue], t.PID)
		}
	}
	for _, q := range e.status.Queues {
		if pids := quick[q.Name]; pids != nil && hasSlow[q.Name] && q.Active > 0 && q.SlowerThan == 0 {
			e.report(Warning, `Let only slow statements wait: give the queue --slower-than 50ms.`,
				"statements that look quick wait behind slow ones in queue %q: pids %s", q.Name, some(pids))
		}
	}
	return nil
}

// connected is a session of a role that has a binding.
type connected struct{ Queue, Role, Application, Query string }

// shows gives the session's value of a setting, where that can be seen from outside.
func (c connected) shows(setting string) (value string, visible bool) {
	switch setting {
	case "application_name":
		return c.Application, true
	case "session_authorization":
		return c.Role, true
	}
	value, _ = sqlscan.Read([]byte(c.Query), sqlscan.Options{}).Tag(setting)
	return value, strings.HasPrefix(setting, sqlscan.TagPrefix) && c.Query != "<insufficient privilege>"
}

// conditions finds a binding that none of its role's sessions meets, while nobody is in its queue.
func (e *exam) conditions(ctx context.Context) error {
	rows, _ := e.conn.Query(ctx, `SELECT u.queue, a.usename::text, a.application_name, coalesce(a.query, '')
		FROM pgslots._users() u JOIN pg_stat_activity a ON a.usesysid = u.role
		WHERE u.bound AND a.datname = current_database() AND NOT pgslots._only_watches(a.pid, a.application_name)
		  AND u.queue IN (SELECT queue FROM pgslots.bindings WHERE setting IS NOT NULL)`)
	sessions, err := pgx.CollectRows(rows, pgx.RowToStructByPos[connected])
	for _, b := range e.status.Bindings {
		if q := e.queues[b.Queue]; b.Setting == "" || q.Active+q.Waiting > 0 {
			continue
		}
		seen, values, matches := 0, map[string]bool{}, false
		for _, session := range sessions {
			if value, visible := session.shows(b.Setting); visible && session.Queue == b.Queue {
				seen, values[fmt.Sprintf("%.60q", value)] = seen+1, true
				matches = matches || sqlscan.Matches(b.Pattern, value) || strings.HasPrefix(session.Query, sqlscan.ConditionNote(b.Setting, b.Pattern))
			}
		}
		if seen > 0 && !matches {
			e.report(Warning, "Check the name and the pattern, in letter case too. A tag counts only behind the proxy. If that work is rare, this is expected.",
				"the binding of role %q to queue %q --when %s=%s matches none of its %d sessions, whose values are %s",
				b.Role, b.Queue, b.Setting, b.Pattern, seen, some(slices.Sorted(maps.Keys(values))))
		}
	}
	return err
}
