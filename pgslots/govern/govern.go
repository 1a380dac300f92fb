// Package govern tunes a queue's limit to keep a server healthy. It is what "pgslots govern" runs.
//
// The governor holds some of the queue's slots on a session of its own. It changes no setting, so the configured limit is
// back as soon as that session ends. Any number of processes may run it for one queue: one acts, and the others stand by.
package govern

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/rule"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Config says what must stay healthy. It needs MaxHold or at least one signal: Latency, ReplicaLag or Signals.
type Config struct {
	// Queue must have a limit of at most 1,000, which is the most that the governor allows.
	Queue string
	// Floor is the least that the governor allows. With nil it is one slot for a twentieth of the time, and 0 lets the
	// governor stop the queue.
	Floor *int

	// Latency is the goal for the 90th percentile of Probe's time.
	Latency time.Duration
	// Probe is run up to 50 times a second, read-only, and must not take a slot. Each statement is a round trip, and they
	// are timed together. The default is SELECT 1.
	Probe []string
	// Latencies, if set, gives the times of real work in place of the probe's. The probe stands in while it is silent.
	Latencies *Latencies
	// ReplicaLag is the goal for the replay lag of the worst standby. It is not met while a standby is missing, or while
	// there is none. It needs pg_read_all_stats.
	ReplicaLag time.Duration
	Signals    []Signal

	// MaxHold cancels a holder that is older than this when a waiter needs its slot, and disconnects it if it stays.
	// It needs pg_signal_backend, unless the holders are of the governor's own role.
	MaxHold time.Duration

	// Logger gets each change with its reason. The default is slog.Default().
	Logger *slog.Logger
	// Metrics, if set, has the governor's metrics while Run lasts. Governors of different queues can share one.
	Metrics prometheus.Registerer
	// OnChange, if set, is called with each change that is logged. The governor waits for it.
	OnChange func(Change)
	// OnRunaway, if set, is called likewise with each step that MaxHold takes.
	OnRunaway func(Runaway)
}

// Runaway is a holder that was cancelled, or Disconnected after that, because a waiter needed its slot.
type Runaway struct {
	Queue, Role, Key, Query string
	PID                     int
	Held                    time.Duration
	Disconnected            bool
}

// Change is a move of a queue's effective limit. A limit between 0 and 1 is one slot for that share of the time.
type Change struct {
	Queue    string
	From, To float64
	Reason   string
}

// Signal is a query that gives one number, which is healthy while it is below a bound.
type Signal struct {
	SQL   string
	Below float64
}

const retryInterval = time.Second

// Run governs the queue until the context ends, and then returns nil. It opens one connection of its own, and one for each
// signal; they must reach the server itself, not a pooler.
//
// It returns an error only at the start: for a wrong Config (pgslots.ErrInvalid), a missing queue (pgslots.ErrNotFound), a
// signal that the role may not read (pgslots.ErrPermission), or a login that the server refuses. It waits for a server that
// cannot be reached. Later it logs what fails, and connects again.
func Run(ctx context.Context, connection *pgx.ConnConfig, config Config) error {
	if err := config.check(); err != nil {
		return err
	}
	g := newGovernor(connection, config)
	if config.Metrics != nil {
		if err := config.Metrics.Register(g.metrics); err != nil {
			return fmt.Errorf("cannot register the governor's metrics: %w", err)
		}
		defer config.Metrics.Unregister(g.metrics)
	}
	if err := g.awaitServer(ctx); err != nil && ctx.Err() == nil {
		return err
	}
	for ctx.Err() == nil {
		if err := g.serve(ctx); ctx.Err() == nil {
			g.report(slog.LevelWarn, "lost the server, so the configured limit is in force; connecting again", "error", err)
			interrupt.Sleep(ctx, retryInterval)
		}
	}
	g.log.Info("stopped, so the configured limit is in force")
	return nil
}

var (
	// callsForSlot finds what a trial run cannot: a call in a transaction that the probe itself ends.
	callsForSlot = regexp.MustCompile(`(?i)\bslot_(acquire|hold|reserve|wait)\s*\(`)
	errTakesSlot = invalid("it takes a slot, and so would wait in a queue itself; leave out the call to slot_acquire()")
)

// invalid and forbidden match one of package pgslots' errors, whose words %.0w leaves out.
func invalid(format string, args ...any) error {
	return fmt.Errorf("%w%.0w", fmt.Errorf(format, args...), pgslots.ErrInvalid)
}

func forbidden(format string, args ...any) error {
	return fmt.Errorf("%w%.0w", fmt.Errorf(format, args...), pgslots.ErrPermission)
}

func (c Config) check() error {
	switch {
	case c.Floor != nil && *c.Floor < 0:
		return invalid("the floor must not be negative")
	case c.Latency < 0 || c.ReplicaLag < 0 || c.MaxHold < 0:
		return invalid("the latency, the replica lag and the longest hold must not be negative")
	case len(c.Probe) > 0 && c.Latency == 0:
		return invalid("a probe needs a goal for its latency")
	case c.Latencies != nil && c.Latency == 0:
		return invalid("the latencies need a goal")
	case slices.ContainsFunc(c.Probe, callsForSlot.MatchString):
		return fmt.Errorf("cannot use the probe: %w", errTakesSlot)
	case c.Latency == 0 && c.ReplicaLag == 0 && len(c.Signals) == 0 && c.MaxHold == 0:
		return invalid("there is nothing to govern by; give a latency, a replica lag, a signal or a longest hold")
	}
	for i, s := range c.Signals {
		if strings.TrimSpace(s.SQL) == "" || math.IsNaN(s.Below) || math.IsInf(s.Below, 0) {
			return invalid("signal %d needs a query, and a finite number to stay below", i+1)
		}
	}
	return nil
}

func (c Config) logger() *slog.Logger { return cmp.Or(c.Logger, slog.Default()).With("queue", c.Queue) }

func newGovernor(connection *pgx.ConnConfig, config Config) *governor {
	g := &governor{
		Config: config, connection: pgcall.Watcher(connection, "pgslots govern"), rule: rule.Rule{Floor: rule.LeastShare},
		log: config.logger(), sensors: config.sensors(),
	}
	if config.Floor != nil {
		g.rule.Floor = float64(*config.Floor)
	}
	for _, s := range g.sensors {
		g.rule.Signals = append(g.rule.Signals, s.signal)
	}
	g.metrics = newMetrics(cmp.Or(connection.Database, connection.User), config.Queue)
	return g
}
