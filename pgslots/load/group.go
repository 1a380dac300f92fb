package load

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
)

// Group is read-only transactions on several connections, its lanes, that share one snapshot and one ticket. Use it
// from one goroutine at a time.
type Group struct {
	pool      *pgxpool.Pool
	opts      Options
	isolation pgx.TxIsoLevel
	demand    demand
	// imported is someone else's snapshot to begin on; exported asks for an id even on one lane.
	imported string
	exported bool

	// lanes starts with the leader, which holds the ticket.
	lanes  []*lane
	leader leaderState
	// reached is how many lanes every Run so far has had, or 0 before the first. Its functions may have changed the settings
	// that are named here. opening has each lane's resultSettings from before that.
	reached  int
	settings []string
	opening  [][]string
}

// OpenGroup waits for one connection and one slot, and adds lanes as far as both are free. The snapshot dates from
// after the wait. The context governs the opening only; after an error nothing is held.
func OpenGroup(ctx context.Context, pool *pgxpool.Pool, opts Options) (*Group, error) {
	return exportedGroup(ctx, pool, "", opts)
}

// JoinGroup is OpenGroup on a snapshot that another transaction on the same server has exported and still has open. The
// new group needs a slot of its own, so under a limit that the exporter uses up, set Options.Timeout.
func JoinGroup(ctx context.Context, pool *pgxpool.Pool, id string, opts Options) (*Group, error) {
	if id == "" {
		return nil, fmt.Errorf("%w: the snapshot id is empty; give what pg_export_snapshot() returned", pgslots.ErrInvalid)
	}
	return exportedGroup(ctx, pool, id, opts)
}

func exportedGroup(ctx context.Context, pool *pgxpool.Pool, imported string, opts Options) (*Group, error) {
	opts, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	return openGroup(ctx, &Group{
		pool: pool, opts: opts, isolation: pgx.RepeatableRead, demand: demand{width: opts.Lanes}, imported: imported, exported: true,
	})
}

// ID identifies the snapshot for JoinGroup, SET TRANSACTION SNAPSHOT or pg_dump --snapshot, until the group is closed.
func (g *Group) ID() string { return g.leader.snapshot }

// Lanes returns the number of connections, at least one until the group is closed.
func (g *Group) Lanes() int { return len(g.lanes) }

// Source runs loads on the group's snapshot, and leaves the group open. Once Run has been called they use the first lane
// only, so that all their queries see the same settings.
func (g *Group) Source() Source {
	return Source{open: func(ctx context.Context, opts Options, d demand) (runner, error) {
		if err := g.setUpLanes(ctx, opts); err != nil {
			return nil, err
		}
		width, err := g.lanesForLoad(ctx, d)
		return keptOpen{g, width}, err
	}}
}

type keptOpen struct {
	*Group
	width int
}

func (k keptOpen) run(ctx context.Context, level []*query) error {
	return k.runOn(ctx, k.width, level)
}

func (keptOpen) Close(context.Context) error { return nil }

// Run runs the functions, as many at once as there are lanes. They must leave the connection's transaction open, and must
// not wait for each other. The first error cancels the rest; after one, close the group. Once they have all
// returned it can still give ErrTableChanged, and what they read must then not be used.
//
// Make settings in Options.Setup. One that a function makes stays on its lane, and if that leaves the lanes with different
// settings, later calls run their functions one by one on the first lane, or give pgslots.ErrInvalid if that lane lacks the
// setting. Nor does a call use more lanes than an earlier one.
func (g *Group) Run(ctx context.Context, functions ...func(context.Context, *pgx.Conn) error) error {
	if len(functions) == 0 {
		return ctx.Err()
	}
	width := len(functions)
	if g.reached > 1 {
		if differ, err := g.compareLanes(ctx, nil); err != nil {
			return err
		} else if differ {
			width = 1
		}
	}
	if err := g.lend(ctx, width); err != nil {
		return err
	}
	err := g.eachOn(ctx, g.reached, len(functions), func(ctx context.Context, conn *pgx.Conn, i int) error {
		if err := functions[i](ctx, conn); err != nil {
			return err
		}
		if conn.PgConn().TxStatus() != 'T' {
			return fmt.Errorf("load: function %d ended its lane's transaction, or hid an error", i)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return g.checkTables(ctx)
}

func (g *Group) checkTables(ctx context.Context) error {
	if g.isolation == pgx.ReadCommitted {
		return nil
	}
	return g.each(ctx, len(g.lanes), func(ctx context.Context, conn *pgx.Conn, _ int) error {
		return checkTables(ctx, conn)
	})
}

func (g *Group) run(ctx context.Context, level []*query) error {
	return g.runOn(ctx, len(g.lanes), level)
}

// runOn gives each lane a query at a time, or pipelines them all if there is to be one lane.
func (g *Group) runOn(ctx context.Context, width int, level []*query) error {
	share := 1
	if min(width, len(g.lanes)) == 1 {
		share = len(level)
	}
	return g.each(ctx, len(level)/share, func(ctx context.Context, conn *pgx.Conn, i int) error {
		return pipeline(ctx, conn, level[i:i+share])
	})
}

// each is eachOn for the load's own jobs, which use every lane and keep its connection when they are cancelled.
func (g *Group) each(ctx context.Context, jobs int, job func(context.Context, *pgx.Conn, int) error) error {
	return g.eachOn(ctx, len(g.lanes), jobs, func(ctx context.Context, conn *pgx.Conn, i int) error {
		return interrupt.Gently(ctx, conn.PgConn(), func(ctx context.Context) error { return job(ctx, conn, i) })
	})
}

// eachOn starts job i on lane i, and hands the rest out as the first width lanes come free.
func (g *Group) eachOn(ctx context.Context, width, jobs int, job func(context.Context, *pgx.Conn, int) error) error {
	if err := ctx.Err(); err != nil || jobs == 0 {
		return err
	}
	if len(g.lanes) == 0 {
		return errors.New("load: the group is closed")
	}
	lanes := g.lanes
	if g.leader.idleTimeout == 0 {
		lanes = lanes[:min(jobs, width)]
	}
	if jobs == 1 && len(lanes) == 1 {
		return job(ctx, lanes[0].conn, 0)
	}

	var next, finished atomic.Int64
	next.Store(int64(width))
	allDone := make(chan struct{})
	workers, ctx := errgroup.WithContext(ctx)
	for first, l := range lanes {
		workers.Go(func() error {
			for i := first; first < width && i < jobs && ctx.Err() == nil; i = int(next.Add(1) - 1) {
				if err := job(ctx, l.conn, i); err != nil {
					return err
				}
				l.lastUsed = time.Now()
				if finished.Add(1) == int64(jobs) {
					close(allDone)
				}
			}
			return l.stayAlive(ctx, g.leader.idleTimeout, allDone)
		})
	}
	return workers.Wait()
}

// Close rolls every lane back and returns it, even when the context has ended. It reports a lane that was lost.
func (g *Group) Close(ctx context.Context) error {
	if len(g.lanes) == 0 {
		return nil
	}
	errs := make([]error, len(g.lanes))
	var others sync.WaitGroup
	for i := 1; i < len(g.lanes); i++ {
		others.Go(func() { errs[i] = g.lanes[i].end(ctx) })
	}
	errs[0] = g.lanes[0].end(ctx)
	others.Wait()
	g.lanes = nil
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("load: a lane was lost: %w", err)
	}
	return nil
}
