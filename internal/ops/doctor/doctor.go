// Package doctor looks for what makes pgslots unsafe or ineffective in a database.
package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// Level is how bad a finding is.
type Level int

// A fault is doing harm, or lets a workload do it. A warning may be intended.
const (
	OK Level = iota
	Warning
	Fault
)

// MarshalText gives its name.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

func (l Level) String() string { return [...]string{"ok", "warning", "fault"}[l] }

// Finding is one thing that is wrong.
type Finding struct {
	Level   Level  `json:"level"`
	Problem string `json:"problem"`
	Cure    string `json:"cure"`
}

// Result is what one check found, in the format of "doctor --json": fields may be added, and never renamed or removed.
type Result struct {
	Check string `json:"check"`
	// Level is that of the worst finding.
	Level    Level     `json:"level"`
	Findings []Finding `json:"findings"`
}

// exam is one run of the checks.
type exam struct {
	conn *pgx.Conn
	// tooLong is when a waiter is old, and a holder idle.
	tooLong time.Duration
	status  pgslots.Status
	server  server
	queues  map[string]pgslots.Queue
	logins  []login
	// visits are by database.
	visits map[string]visit
	result Result
}

func (e *exam) report(level Level, cure, format string, args ...any) {
	e.result.Level = max(e.result.Level, level)
	e.result.Findings = append(e.result.Findings, Finding{Level: level, Problem: fmt.Sprintf(format, args...), Cure: cure})
}

// reportRows makes a finding of each row, whose columns are the format's arguments.
func (e *exam) reportRows(ctx context.Context, query string, level Level, cure, format string) error {
	rows, err := pgcall.Collect(ctx, e.conn, pgx.CollectableRow.Values, query)
	for _, row := range rows {
		e.report(level, cure, format, row...)
	}
	return err
}

func (e *exam) run(ctx context.Context, name string, check func(context.Context) error) (Result, error) {
	e.result = Result{Check: name, Findings: []Finding{}}
	err := check(ctx)
	return e.result, err
}

func faultIf(harmful bool) Level {
	if harmful {
		return Fault
	}
	return Warning
}

// Examine runs every check, or only one if the schema has lost its privileges or is not this release's.
func Examine(ctx context.Context, conn *pgx.Conn, tooLong time.Duration) ([]Result, error) {
	e := &exam{conn: conn, tooLong: tooLong, queues: map[string]pgslots.Queue{}, visits: map[string]visit{}}
	first, err := e.run(ctx, "privileges", e.lostPrivileges)
	if err == nil && first.Level == OK {
		first, err = e.run(ctx, "schema_version", e.schemaVersion)
	}
	results := []Result{first}
	if err != nil || first.Level != OK {
		return results, err
	}
	if e.status, err = pgslots.ReadStatus(ctx, conn); err != nil {
		return nil, err
	}
	for _, q := range e.status.Queues {
		e.queues[q.Name] = q
	}
	if err = e.readFacts(ctx); err != nil {
		return nil, err
	}
	for _, check := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"in_force", e.inForce}, {"lock_table", e.lockTable}, {"deadlock_timeout", e.deadlockTimeout}, {"connections", e.connections},
		{"foreign_locks", e.foreignLocks}, {"dropped_roles", e.droppedRoles}, {"missing_roles", e.missingRoles}, {"other_databases", e.otherDatabases},
		{"statement_timeout", e.statementTimeout}, {"visibility", e.visibility}, {"old_waiters", e.oldWaiters},
		{"bypassers", e.bypassers}, {"idle_holders", e.idleHolders}, {"consumers", e.consumers},
		{"privileges", e.closedToPublic}, {"publications", e.publications},
		{"keys", e.keys}, {"server_wide", e.serverWide}, {"absent_waiters", e.absentWaiters},
		{"stranded_messages", e.strandedMessages}, {"batch_space", e.batchSpace}, {"batch_grants", e.lostBatchGrants},
		{"old_holders", e.oldHolders}, {"blocked_holders", e.blockedHolders},
		{"quick_waiters", e.quickWaiters}, {"conditions", e.conditions},
	} {
		result, err := e.run(ctx, check.name, check.run)
		if err != nil {
			return nil, fmt.Errorf("check %s: %w", check.name, err)
		}
		results = append(results, result)
	}
	return results, nil
}

func (e *exam) schemaVersion(ctx context.Context) error {
	version, err := schema.Version(ctx, e.conn.Config())
	switch {
	case err != nil:
	case version == 0:
		e.report(Fault, `Run "pgslots migrate".`, "pgslots is not installed in this database")
	case version < schema.Latest:
		e.report(Fault, `Run "pgslots migrate".`, "the schema has version %d, and this program %d", version, schema.Latest)
	case version > schema.Latest:
		e.report(Fault, "Use the release that upgraded it, or a later one.", "the schema has version %d, and this program only %d", version, schema.Latest)
	}
	return err
}

// some lists the first few names.
func some[T any](names []T) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%v and %d more", names[:most], len(names)-most)
	}
	return fmt.Sprint(names)
}

// limiting are the queues that can make anyone wait.
func (e *exam) limiting() []pgslots.Queue {
	return slices.DeleteFunc(slices.Clone(e.status.Queues), func(q pgslots.Queue) bool {
		parent := e.queues[q.Parent]
		return !q.Paused && !parent.Paused && max(enforced(q, q.ActiveLimit), enforced(q, q.KeyLimit), enforced(parent, parent.ActiveLimit)) < 0
	})
}

// enforced is one of a queue's limits, or Unlimited if the queue is only observed or does not exist.
func enforced(q pgslots.Queue, limit int) int {
	if q.Observe || q.Name == "" {
		return pgslots.Unlimited
	}
	return limit
}
