// Package guard ends the pile-up behind a schema change that waits for a table. It is what "pgslots guard" runs.
//
// It needs nothing installed and keeps no session state. Any number of guards may watch one database: each cancel is
// made, logged and reported by one of them.
package guard

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/blocking"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// DefaultAfter is what a zero Options.After means.
const DefaultAfter = time.Second

// Options may all be left out.
type Options struct {
	// After is how long reads and writes may stand behind a change that is still waiting.
	After time.Duration
	// Logger gets each cancel. The default is slog.Default().
	Logger *slog.Logger
	// Metrics has the guard's metrics while Run lasts.
	Metrics prometheus.Registerer
	// OnCancel is called after each cancel, on Run's goroutine. The guard does not look again until it returns.
	OnCancel func(context.Context, Cancel)
}

// Cancel is a statement that the guard has canceled. Queries are excerpts, with no string where they speak of a secret.
type Cancel struct {
	// Time is by the server's clock.
	Time time.Time
	// Change is the session whose statement it was.
	Change blocking.Session
	// Table is what it waited for, with its schema, and Mode the lock that it wanted, as pg_locks names it.
	Table, Mode string
	// Behind is how many reads and writes stood behind it, and Stood for how long some had.
	Behind int
	Stood  time.Duration
	// InTheWay are the sessions that it waited for, oldest transaction first.
	InTheWay []blocking.Session
}

const (
	retryInterval = time.Second
	// answerTimeout is how long the server may be silent.
	answerTimeout = 10 * time.Second
	// begin leaves nothing on a pooler's connection, and keeps the role's settings from changing, slowing or ending a look.
	begin = admit.BeginPlain + "; SET LOCAL search_path = pg_catalog; SET LOCAL jit = off; SET LOCAL statement_timeout = '5s'; " +
		"SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL quote_all_identifiers = off"
)

type guard struct {
	Options
	connection *pgx.ConnConfig
	metrics    *metrics
	// known are the pile-ups of the last look.
	known map[statement]pileUp
	// trouble is the failure that was logged last.
	trouble string
}

// Run guards the connection's database until the context ends, and then returns nil. It opens one connection of its own.
// It returns an error only for wrong Options (pgslots.ErrInvalid) or metrics that cannot be registered. Whatever else
// fails, it logs, and connects again.
func Run(ctx context.Context, config *pgx.ConnConfig, options Options) error {
	if options.After < 0 {
		return fmt.Errorf("%w: the guard's time must not be negative", pgslots.ErrInvalid)
	}
	options.After, options.Logger = cmp.Or(options.After, DefaultAfter), cmp.Or(options.Logger, slog.Default())
	g := &guard{Options: options, connection: pgcall.Watcher(config, "pgslots guard"), metrics: newMetrics(cmp.Or(config.Database, config.User))}
	if g.Metrics != nil {
		if err := g.Metrics.Register(g.metrics); err != nil {
			return fmt.Errorf("cannot register the guard's metrics: %w", err)
		}
		defer g.Metrics.Unregister(g.metrics)
	}
	for ctx.Err() == nil {
		err := g.watch(ctx)
		g.metrics.up.Set(0)
		if ctx.Err() == nil && err.Error() != g.trouble {
			g.trouble = err.Error()
			g.Logger.Warn("the guard cannot watch the server; connecting again", "error", err)
		}
		interrupt.Sleep(ctx, retryInterval)
	}
	return nil
}

// watch lasts as long as one connection, and always returns an error.
func (g *guard) watch(ctx context.Context) error {
	connecting, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	conn, err := pgx.ConnectConfig(connecting, g.connection)
	if err != nil {
		return err
	}
	defer interrupt.Close(ctx, conn.PgConn())
	if err := g.start(connecting, conn); err != nil {
		return err
	}
	for {
		next, err := g.look(ctx, conn)
		if err != nil {
			return err
		}
		if !interrupt.Sleep(ctx, time.Until(next)) {
			return ctx.Err()
		}
	}
}

// start only warns of missing rights, since a role needs none to guard against its own migrations.
func (g *guard) start(ctx context.Context, conn *pgx.Conn) error {
	// This comes first, since the proxy may make any statement wait.
	if admit.IsProxied(conn.PgConn()) {
		g.Logger.Warn("the guard is behind the proxy, where it may wait for a slot just when it is needed; connect it to the server itself")
	}
	var hasRights bool
	err := conn.QueryRow(ctx, "SELECT pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE') AND pg_catalog.pg_has_role('pg_signal_backend', 'USAGE')").Scan(&hasRights)
	if err != nil {
		return err
	}
	if !hasRights {
		g.Logger.Warn("the guard can cancel only its own role's statements; have a superuser grant it pg_read_all_stats and pg_signal_backend")
	}
	g.known, g.trouble = nil, ""
	g.metrics.up.Set(1)
	g.Logger.Info("guarding against pile-ups", "after", g.After)
	return nil
}

// transact leaves the connection idle.
func transact(ctx context.Context, conn *pgx.Conn, work func(context.Context, pgx.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error { return work(ctx, tx) })
}
