package load

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// leaderState is what the leader learns as it begins.
type leaderState struct {
	// weight is how many lanes may run, or 0 if the load has to wait.
	weight int
	// ticket says that the weight is slots held, rather than the absence of a limit.
	ticket   bool
	pid      int
	snapshot string
	// server tells servers apart, on which one snapshot id can mean different things.
	server      string
	idleTimeout time.Duration
}

// serverSQL is a numeric, since a float may be rounded as it is printed.
const serverSQL = "extract(epoch FROM pg_catalog.pg_postmaster_start_time())"

// uninstalledKey marks a connection whose database had no pgslots, which saves an error in the server's log at each load.
const uninstalledKey = "pgslots/load: not installed"

func openGroup(ctx context.Context, g *Group) (*Group, error) {
	leader, err := g.acquireLeader(ctx)
	if err == nil {
		err = g.begin(ctx, leader)
	}
	if err != nil {
		return nil, err
	}
	return g, nil
}

func (g *Group) acquireLeader(ctx context.Context) (leader *lane, err error) {
	err = g.opts.await(ctx, "a connection", func(ctx context.Context) (err error) {
		leader, err = acquireLane(ctx, g.pool)
		return err
	})
	return leader, err
}

// begin admits the leader and joins the lanes. It takes over leader, also when it fails.
func (g *Group) begin(ctx context.Context, leader *lane) (err error) {
	g.lanes = []*lane{leader}
	begun := false
	defer func() {
		if !begun { // Also when Setup panics.
			_ = g.Close(ctx)
		}
	}()
	started := time.Now()
	g.addSpareLanes(ctx)
	switch err = g.tryToLead(ctx); {
	case err == nil && g.leader.weight > 0:
		if g.opts.OnWait != nil {
			g.opts.OnWait(ctx, pgslots.Wait{Queue: g.opts.Queue, Key: g.opts.Key, Weight: 1, Duration: time.Since(started), Outcome: pgslots.OutcomeAdmitted})
		}
	case err != nil && !fromServer(err):
		return err
	default:
		// The library waits, or meets the same refusal again and explains it.
		g.keepFirstLanes(1)
		if err = g.waitToLead(ctx); err != nil {
			return err
		}
	}
	g.keepFirstLanes(g.leader.weight)
	g.joinLanes(ctx)
	if err := g.setUpLanes(ctx, g.opts); err != nil {
		return err
	}
	err = ctx.Err()
	begun = err == nil
	return err
}

func fromServer(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.SeverityUnlocalized == "ERROR"
}

func (g *Group) addSpareLanes(ctx context.Context) {
	g.lanes = append(g.lanes, spareLanes(ctx, g.pool, min(g.opts.Lanes, g.demand.width)-1)...)
}

func (g *Group) keepFirstLanes(count int) {
	for _, surplus := range g.lanes[count:] {
		surplus.release()
	}
	g.lanes = g.lanes[:count]
}

// tryToLead begins, takes the slots and exports the snapshot in one round trip, if there is no need to wait.
func (g *Group) tryToLead(ctx context.Context) error {
	if g.opts.Queue != "" || g.opts.Key != "" || g.opts.Timeout != 0 {
		// The proxy would take this message for work, and wait for it with the role's defaults.
		if direct, err := admit.IsDirect(ctx, g.lanes[0].conn); err != nil || !direct {
			return err
		}
	}
	weightSQL := fmt.Sprintf("CASE WHEN %s THEN %s ELSE 0 END", g.call().TryExpr(), g.widenSQL())
	if g.lanes[0].conn.PgConn().CustomData()[uninstalledKey] != nil && g.opts.Queue == "" {
		weightSQL = "CASE WHEN pg_catalog.to_regnamespace('pgslots') IS NOT NULL THEN 0 END"
	}
	return g.lead(ctx, append(admit.Greeting(g.lanes[0].conn), g.beginSQL(g.imported)...), weightSQL)
}

func (g *Group) waitToLead(ctx context.Context) error {
	if err := g.lanes[0].rollback(ctx); err != nil {
		return err
	}
	err := g.waitForSlot(ctx)
	uninstalled := errors.Is(err, pgslots.ErrNotInstalled) && g.opts.Queue == ""
	if err != nil && !uninstalled {
		return err
	}
	if len(g.lanes) == 0 {
		leader, err := g.acquireLeader(ctx)
		if err != nil {
			return err
		}
		g.lanes = []*lane{leader}
	}
	g.addSpareLanes(ctx)
	leader := g.lanes[0]
	if !uninstalled {
		delete(leader.conn.PgConn().CustomData(), uninstalledKey)
		return g.lead(ctx, nil, g.widenSQL())
	}
	leader.conn.PgConn().CustomData()[uninstalledKey] = true
	if err := leader.rollback(ctx); err != nil {
		return err
	}
	return g.lead(ctx, g.beginSQL(g.imported), "NULL")
}

// waitForSlot leaves the leader in an admitted transaction, which the group ends by itself. After an error there may be no leader.
func (g *Group) waitForSlot(ctx context.Context) error {
	opts := pgslots.Options{Queue: g.opts.Queue, Key: g.opts.Key, Timeout: g.opts.Timeout}
	if hook := g.opts.OnWait; hook != nil {
		opts.OnWait = func(ctx context.Context, wait pgslots.Wait) {
			if !errors.Is(wait.Err, pgslots.ErrNotInstalled) {
				hook(ctx, wait)
			}
		}
	}
	conn := g.lanes[0].conn
	if g.imported == "" {
		opts.TxOptions = pgx.TxOptions{IsoLevel: g.isolation, AccessMode: pgx.ReadOnly}
		if g.pool == nil {
			_, err := pgslots.Begin(ctx, conn, opts)
			return err
		}
		// On the pool, so that waiting loads leave half of it to others.
		g.keepFirstLanes(0)
		tx, err := pgslots.Begin(ctx, g.pool, opts)
		if err == nil {
			g.lanes = []*lane{{conn: tx.Conn(), lastUsed: time.Now(), release: func() { _ = tx.Rollback(context.WithoutCancel(ctx)) }}}
		}
		return err
	}
	// An import must come before any query, and keeps the snapshot even if its exporter ends during the wait.
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: strings.Join(g.beginSQL(g.imported), "; ")})
	if err != nil {
		return fmt.Errorf("load: cannot join snapshot %q; its transaction must still be open, on this server: %w", g.imported, err)
	}
	return pgslots.Acquire(ctx, tx, opts)
}

func (g *Group) call() admit.Call { return admit.Call{Queue: g.opts.Queue, Key: g.opts.Key, Weight: 1} }

func (g *Group) widenSQL() string {
	if len(g.lanes) == 1 {
		return "1"
	}
	return admit.WidenExpr(len(g.lanes))
}

func (g *Group) beginSQL(snapshot string) []string {
	begin := []string{"BEGIN ISOLATION LEVEL " + string(g.isolation) + " READ ONLY"}
	if snapshot != "" {
		begin = append(begin, "SET TRANSACTION SNAPSHOT "+sqltext.Literal(snapshot))
	}
	return begin
}

// lockTimeoutSQL keeps a shorter timeout of the session's.
func (g *Group) lockTimeoutSQL() string {
	return fmt.Sprintf("CASE WHEN pg_catalog.current_setting('lock_timeout')::interval NOT BETWEEN '1 ms' AND '%d ms' "+
		"THEN pg_catalog.set_config('lock_timeout', '%[1]d', true) END", g.opts.LockTimeout.Milliseconds())
}

func (g *Group) settingsSQL() (settings []string) {
	if readsText(g.lanes[0].conn) {
		settings = sqltext.DefaultFormats()
	}
	if g.demand.measured {
		// The wrapping that measures rows inflates the planner's estimates, and compiling would cost more than it saves.
		settings = append(settings, "SET LOCAL cursor_tuple_fraction = 1", "SET LOCAL jit = off")
	}
	return settings
}

// lead runs the leader's last message, in which weightSQL gives the lanes allowed: 0 for none yet, NULL for no limit.
func (g *Group) lead(ctx context.Context, begin []string, weightSQL string) error {
	columns := []string{weightSQL}
	if len(g.lanes) > 1 || g.exported {
		snapshotSQL := "NULL"
		if g.isolation == pgx.RepeatableRead {
			snapshotSQL = "pg_catalog.pg_export_snapshot()"
		}
		columns = append(columns, "pg_catalog.pg_backend_pid()", snapshotSQL, serverSQL,
			"extract(epoch FROM pg_catalog.current_setting('idle_in_transaction_session_timeout')::interval)", g.lockTimeoutSQL())
	}
	row, err := g.lanes[0].ask(ctx, append(begin, g.settingsSQL()...), "SELECT ("+strings.Join(columns, ")::text, (")+")::text")
	if err != nil {
		return err
	}
	g.leader = leaderState{weight: len(g.lanes), ticket: row[0] != ""}
	if g.leader.ticket {
		if g.leader.weight, err = strconv.Atoi(row[0]); err != nil {
			return err
		}
	}
	if len(row) > 1 {
		if g.leader.pid, err = strconv.Atoi(row[1]); err != nil {
			return err
		}
		g.leader.snapshot, g.leader.server = row[2], row[3]
		var seconds float64
		seconds, err = strconv.ParseFloat(row[4], 64)
		g.leader.idleTimeout = time.Duration(seconds * float64(time.Second))
	}
	return err
}

// joinLanes returns when every lane has joined or been dropped. Fewer lanes give the same result, so no failure here is
// an error.
func (g *Group) joinLanes(ctx context.Context) {
	if len(g.lanes) == 1 {
		return
	}
	join := strings.Join(append(g.beginSQL(g.leader.snapshot), g.settingsSQL()...), "; ") +
		"; SELECT " + serverSQL + ", " + g.lockTimeoutSQL()
	if g.leader.ticket {
		join += ", " + g.call().ShareExpr(g.leader.pid)
	}
	patience := laneTimeout
	if g.leader.idleTimeout > 0 {
		patience = min(patience, g.leader.idleTimeout/2)
	}
	joining, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	g.lanes = append(g.lanes[:1:1], keepLanes(joining, g.lanes[1:], func(joining context.Context, l *lane) *lane {
		// Not gently: a pooler that has no server connection for us would not answer a cancel either.
		results, err := l.conn.PgConn().Exec(joining, join).ReadAll()
		if err != nil || string(results[len(results)-1].Rows[0][0]) != g.leader.server {
			if l.conn.IsClosed() {
				l.release()
			} else {
				_ = l.end(ctx)
			}
			return nil
		}
		l.lastUsed = time.Now()
		return l
	})...)
}
