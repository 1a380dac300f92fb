package policy

import (
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/pgslots"
)

// Options change what Apply does.
type Options struct {
	// DryRun makes every change, so that the server judges it, and then rolls back.
	DryRun bool
	// Quiet keeps the server's warnings back.
	Quiet bool
	// Prune removes the queues, bindings, grants and destinations that the file lacks, and returns the settings that it
	// leaves out to their defaults.
	Prune bool
	// Check, if set, sees the queues as the file leaves them. Its error undoes every change.
	Check func([]pgslots.Queue) error
}

// Apply makes the database match the policy in one transaction, and returns the difference, a change to a line.
func Apply(ctx context.Context, conn *pgx.Conn, want *Policy, opts Options) (changes []string, err error) {
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	if err != nil {
		return nil, err
	}
	defer func() { _ = tx.Rollback(ctx) }()
	// Two at once would each plan from what the other is about to change. The key is the installers'.
	if _, err := tx.Exec(ctx, "SELECT pg_catalog.pg_advisory_xact_lock(pgslots._key('install', 0, 0))"); err != nil {
		return nil, err
	}
	p := &planner{conn: conn, prune: opts.Prune, wholeQueues: opts.Prune || want.serve != nil, kept: map[string]bool{}}
	if p.have, err = readState(ctx, conn); err != nil {
		return nil, err
	}
	if p.units, err = readUnits(ctx, conn); err != nil {
		return nil, err
	}
	p.roles, p.queues = byName(p.have.roles), byName(p.have.queues)
	if err := p.plan(ctx, want); err != nil {
		return nil, err
	}

	lastOfQueues := -1
	for i, s := range p.steps {
		if strings.HasPrefix(s.sql, "SELECT pgslots.") && !strings.HasPrefix(s.sql, "SELECT pgslots.batch_") {
			lastOfQueues = i
		}
	}
	// A plan that was kept while the tables were small would read all of them at each step. With quote_all_identifiers on, the
	// server would store a role's search_path in another form.
	settings := "SET LOCAL pgslots.more_changes = on; SET LOCAL enable_seqscan = off; SET LOCAL jit = off; SET LOCAL quote_all_identifiers = off"
	if opts.Quiet {
		settings += "; SET LOCAL client_min_messages = error"
	}
	if _, err := tx.Exec(ctx, settings); err != nil {
		return nil, err
	}
	for i, s := range p.steps {
		if i == lastOfQueues {
			if _, err := tx.Exec(ctx, "SET LOCAL pgslots.more_changes = off"); err != nil {
				return nil, err
			}
		}
		if err := p.run(ctx, s); err != nil {
			return nil, err
		}
		if !s.silent {
			changes = append(changes, s.changes...)
		}
	}
	if opts.Check != nil {
		status, err := pgslots.ReadStatus(ctx, conn)
		if err == nil {
			err = opts.Check(status.Queues)
		}
		if err != nil {
			return nil, err
		}
	}
	if opts.DryRun {
		return changes, nil
	}
	return changes, tx.Commit(ctx)
}

// execute takes several statements if there are no arguments.
func execute(ctx context.Context, conn *pgx.Conn, sql string, args []string) error {
	if args == nil {
		return conn.PgConn().Exec(ctx, sql).Close()
	}
	var values [][]byte
	for _, arg := range args {
		values = append(values, []byte(arg))
	}
	_, err := conn.PgConn().ExecParams(ctx, sql, values, nil, nil, nil).Close()
	return err
}

func (p *planner) run(ctx context.Context, s step) error {
	err := execute(ctx, p.conn, s.sql, s.args)
	if err == nil {
		return nil
	}
	if s.setting != "" {
		err = p.units.explain(s.setting, err)
	}
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		if key, _, _ := strings.Cut(pgErr.Message, " "); s.lines[key] > 0 {
			s.line = s.lines[key]
		}
		if pgErr.Code == "42501" && pgErr.Hint == "" {
			pgErr.Hint = "Queues and destinations take the owner of pgslots. Roles take CREATEROLE, and some settings a superuser."
		}
	}
	return atLine(s.line, "%s: %w", strings.TrimLeft(s.changes[0], "+~- "), err)
}
