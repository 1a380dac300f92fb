package doctor

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/pgslots"
)

// keys finds the set-ups in which keys do not keep tenants apart.
func (e *exam) keys(ctx context.Context) error {
	waiting, named := map[string]int{}, map[string]bool{}
	for _, t := range e.status.Tickets {
		if t.State == pgslots.TicketWaiting {
			waiting[t.Queue]++
		}
		named[t.Queue] = named[t.Queue] || t.Key != ""
	}
	var settings []string
	for _, q := range e.limiting() {
		if q.KeyFrom == "" {
			continue
		}
		settings = append(settings, q.KeyFrom, "pgslots.key")
		if waiting[q.Name] > 1 && !named[q.Name] {
			e.report(Warning, "Set it before the acquire, or correct --key-from.",
				"none of the callers of queue %q has set %s, so they all share one key", q.Name, q.KeyFrom)
		}
	}
	if err := e.reportRows(ctx, "SELECT * FROM pgslots._queues_ignoring_keys() ORDER BY 1", Warning, "Give the queue --key-from pgslots.key.",
		"callers of queue %q give keys, but the queue has none, so they are served as they come"); err != nil {
		return err
	}
	// Poolers keep track of the server's own settings, such as application_name, but not of those with a dot.
	settings = slices.DeleteFunc(settings, func(setting string) bool { return !strings.Contains(setting, ".") })
	return e.keysLeftBehind(ctx, slices.Compact(slices.Sorted(slices.Values(settings))))
}

// keysLeftBehind finds keys that were set for a session, behind a pooler that gives the session to others. It can do so only
// if it comes through that pooler itself.
func (e *exam) keysLeftBehind(ctx context.Context, settings []string) error {
	if direct, err := admit.IsDirect(ctx, e.conn); err != nil || direct {
		return err
	}
	const cure = "Use SET LOCAL, or set_config(..., true), inside each transaction."
	for _, setting := range settings {
		var inherited, seen bool
		name := regexp.QuoteMeta(setting)
		// Setting NULL gives the value that the session began with, until the end of this statement.
		err := e.conn.QueryRow(ctx, `
			SELECT coalesce(current_setting($1, true), '') <> set_config($1, NULL, true),
			       EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~* $2)`, pgx.QueryExecModeExec,
			setting, `(^|;)\s*set\s+(session\s+)?"?`+name+`\M|set_config\s*\(\s*'`+name+`'\s*,[^,]*,\s*false`).Scan(&inherited, &seen)
		switch {
		case err != nil:
			return err
		case inherited:
			e.report(Fault, cure, "the pooler's connection came with another client's %s, so work is counted for the wrong key", setting)
		case seen:
			e.report(Warning, cure, "a client sets %s for its session; a transaction pooler passes that on to other clients", setting)
		}
	}
	return nil
}
