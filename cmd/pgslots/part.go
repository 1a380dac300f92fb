package main

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/pgslots/govern"
)

// part is a governor or the guard, with its settings. It runs until the context ends, alone or under serve.
type part func(context.Context, *host) error

// host is what the parts of a process share.
type host struct {
	connection *pgx.ConnConfig
	logger     *slog.Logger
	metrics    *prometheus.Registry
	latencies  latencies
	history    *history.Recorder
}

func newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(os.Stderr, nil)) }

func newHost() *host {
	return &host{logger: newLogger(), metrics: prometheus.NewRegistry(), history: history.NewRecorder()}
}

// alone makes an action of a part.
func alone(fromFlags func(*cli.Command) (part, error)) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		run, err := fromFlags(cmd)
		if err != nil {
			return err
		}
		h := newHost()
		if h.connection, err = plainConfig(cmd); err != nil {
			return err
		}
		// The part would wait for ever for a server whose address is mistyped.
		conn, err := pgx.ConnectConfig(ctx, h.connection)
		if err != nil {
			return err
		}
		_ = conn.Close(ctx)
		if cmd.IsSet("metrics-listen") {
			listener, err := listen(ctx, cmd, "metrics-listen")
			if err != nil {
				return err
			}
			go func() {
				if err := serveRegistry(ctx, listener, h.logger, h.metrics); err != nil {
					h.logger.Error("cannot serve metrics", "error", err)
				}
			}()
		}
		stop, err := h.relayEvents(ctx, cmd)
		if err != nil {
			return err
		}
		defer stop()
		return run(ctx, h)
	}
}

// latencies carries the times of one database's quick statements from the proxy to governors.
type latencies struct {
	database  string
	mu        sync.RWMutex
	governors []*govern.Latencies
	wanted    atomic.Bool
}

func (l *latencies) Wanted() bool { return l.wanted.Load() }

func (l *latencies) Observe(database string, took time.Duration) {
	if !l.Wanted() || database != l.database {
		return
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	for _, g := range l.governors {
		g.Observe(took)
	}
}

func (l *latencies) feed(governor *govern.Latencies) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.governors = append(l.governors, governor)
	l.wanted.Store(true)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.governors = slices.DeleteFunc(l.governors, func(g *govern.Latencies) bool { return g == governor })
		l.wanted.Store(len(l.governors) > 0)
	}
}
