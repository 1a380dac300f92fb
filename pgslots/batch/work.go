package batch

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
)

// Config describes a set of workers. Only Handlers is required.
type Config struct {
	// Handlers has the sink for each destination. In a key such as "hook.*", a star stands for any text, so that it also
	// serves destinations that are made later. A name wins over a pattern, and a longer pattern over a shorter. Other
	// destinations are left to other workers.
	Handlers map[string]Handler
	// Workers is how many batches are handled at once. Zero means one. Destinations whose last batch failed together use
	// at most a quarter of them, or one.
	Workers int
	// Name starts each worker's consumer name, which is made unique. Empty means the host's name.
	Name string
	// Lease is how long a batch stays with a worker whose heartbeats have stopped, and how long an ExactlyOnce
	// handler may leave its transaction idle. Zero means 30 seconds.
	Lease time.Duration
	// HandlerTimeout bounds the handling of one batch, and so a graceful stop. Zero means 5 minutes.
	HandlerTimeout time.Duration
	// PollInterval is how often an idle worker looks for a batch. An urgent message wakes it at once, except behind a
	// transaction pooler. Zero means 100 ms.
	PollInterval time.Duration
	// ProbeInterval is how long the workers leave a destination alone between probes, once three batches in a row have failed there
	// with no sign that the messages are at fault. It doubles with each probe that fails, up to 32 times.
	// Zero means one second.
	ProbeInterval time.Duration
	// Budget, if set, is where a worker reserves the largest batch that it could get, before it claims. A smaller budget
	// makes smaller batches, though a single message always goes.
	Budget *budget.Budget
	// Slots, if set, has each batch wait for a slot, and hold it while its handler runs.
	Slots *pgslots.Options
	// UntilEmpty makes Work return once nothing waits or is leased for its destinations.
	UntilEmpty bool
	// Logger reports failures and lost connections. Nil means slog.Default().
	Logger *slog.Logger
}

// Work runs workers until ctx ends. They then finish the batches that they hold and deregister, and it returns nil. It
// returns an error only if they cannot start; after that they reconnect for as long as it takes.
//
// It takes one connection out of the pool for good, which the pool replaces. A worker that finds that connection in use
// borrows another. The transactions of handlers use all but one of the pool's connections at most.
func Work(ctx context.Context, pool *pgxpool.Pool, config Config) error {
	config, err := config.withDefaults()
	if err != nil {
		return err
	}
	names := make([]string, config.Workers)
	for i := range names {
		names[i] = config.Name + "-" + strings.ToLower(rand.Text()[:8])
	}
	link := newLink(pool, names, slices.Sorted(maps.Keys(config.Handlers)))
	defer link.leave(ctx)
	if err := checkStart(ctx, link); err != nil && ctx.Err() == nil {
		return err
	}
	routes := newRoutes(config.Handlers)
	breakers := &breakers{firstRest: config.ProbeInterval, room: max(config.Workers/4, 1), log: config.Logger, byDestination: map[string]*breaker{}}
	transactions := semaphore.NewWeighted(max(int64(pool.Stat().MaxConns())-1, 1))
	workers, running := errgroup.WithContext(ctx)
	for _, name := range names {
		w := &worker{Config: config, routes: routes, breakers: breakers, transactions: transactions}
		w.consumer, w.Logger = &consumer{link: link, name: name, lease: config.Lease}, w.Logger.With("consumer", name)
		workers.Go(func() error { return w.run(running) })
	}
	return workers.Wait()
}

func checkStart(ctx context.Context, l *link) error {
	conn, err := l.take(ctx)
	if err != nil {
		return err
	}
	defer l.put(conn)
	// A schema with no retry_for lacks much else that workers call.
	if _, err := conn.Exec(ctx, "SELECT retry_for FROM pgslots.batch_destinations LIMIT 0", pgx.QueryExecModeExec); err != nil {
		return errorsBySQLState.Classify(err)
	}
	return checkExist(ctx, conn, slices.DeleteFunc(slices.Clone(l.destinations), isPattern))
}

func (c Config) withDefaults() (Config, error) {
	if len(c.Handlers) == 0 {
		return c, fmt.Errorf("%w: Config.Handlers is empty", pgslots.ErrInvalid)
	}
	for destination, handler := range c.Handlers {
		if handler.inside == nil && handler.outside == nil {
			return c, fmt.Errorf("%w: the handler of %q is empty; make one with ExactlyOnce, AtLeastOnce, PerMessage or Table", pgslots.ErrInvalid, destination)
		}
	}
	host, _ := os.Hostname()
	c.Name, c.Workers, c.Logger = cmp.Or(c.Name, host, "worker"), cmp.Or(c.Workers, 1), cmp.Or(c.Logger, slog.Default())
	c.Lease, c.HandlerTimeout = cmp.Or(c.Lease, 30*time.Second), cmp.Or(c.HandlerTimeout, 5*time.Minute)
	c.PollInterval, c.ProbeInterval = cmp.Or(c.PollInterval, 100*time.Millisecond), cmp.Or(c.ProbeInterval, time.Second)
	switch {
	case c.Workers < 0 || min(c.HandlerTimeout, c.PollInterval, c.ProbeInterval) < 0:
		return c, fmt.Errorf("%w: Config.Workers, HandlerTimeout, PollInterval and ProbeInterval must not be negative", pgslots.ErrInvalid)
	case c.Lease < 100*time.Millisecond || c.Lease > 24*time.Hour:
		return c, fmt.Errorf("%w: Config.Lease must be 100 ms to 24 hours, not %v", pgslots.ErrInvalid, c.Lease)
	case c.Budget != nil && c.Budget.Stats().Capacity == 0:
		return c, fmt.Errorf("%w: Config.Budget has no bytes", pgslots.ErrInvalid)
	}
	return c, nil
}
