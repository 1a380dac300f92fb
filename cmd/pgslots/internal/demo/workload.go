package demo

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgslots/pgslots/pgslots"
)

const thinkTime = 5 * time.Millisecond

type workload struct {
	Config
	web, reports *pgxpool.Pool
	// settling is how long the clients run before they are measured.
	settling time.Duration
	// unchanged reports ask for no slot.
	unchanged bool
}

func (w workload) close() {
	w.reports.Close()
	w.web.Close()
}

type measurement struct {
	webLatencies    []time.Duration
	reportsFinished int
	active          int
	mostActive      int
}

// recorder is the measurement that a run's clients share.
type recorder struct {
	mu sync.Mutex
	m  measurement
}

func (r *recorder) update(change func(*measurement)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.m)
}

// measure runs both kinds of client for the duration. Reports under way then run out, uncounted, so that the next
// run starts on a quiet server.
func (w workload) measure(ctx context.Context, progress *progress) (measurement, error) {
	defer progress.end()
	group, ctx := errgroup.WithContext(ctx)
	running, stop := context.WithCancel(ctx)
	defer stop()
	started := time.Now()
	defer time.AfterFunc(w.settling+w.Duration, stop).Stop()

	var r recorder
	defer time.AfterFunc(w.settling, func() {
		r.update(func(m *measurement) { *m = measurement{active: m.active, mostActive: m.active} })
	}).Stop()
	repeat := func(clients int, step func() error) {
		for range clients {
			group.Go(func() error {
				// However late a client starts, it is measured once.
				for first := true; first || running.Err() == nil; first = false {
					if err := step(); err != nil && running.Err() == nil {
						return err
					}
				}
				return ctx.Err()
			})
		}
	}
	repeat(w.Reporters, func() error { return w.report(ctx, running, &r) })
	repeat(webClients, func() error { return w.pageView(ctx, &r) })
	repeat(1, func() error {
		time.Sleep(200 * time.Millisecond)
		var now measurement
		r.update(func(m *measurement) { now = *m })
		progress.show(time.Since(started), now.active, now.reportsFinished)
		return nil
	})
	err := group.Wait()
	return r.m, err
}

func (w workload) report(ctx, running context.Context, r *recorder) error {
	if w.unchanged {
		_, err := w.reports.Exec(running, revenueReport)
		if err == nil {
			r.update(func(m *measurement) { m.reportsFinished++ })
		}
		return err
	}
	tx, err := pgslots.Begin(running, w.reports, pgslots.Options{})
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(ctx) }()
	r.update(func(m *measurement) {
		m.active++
		m.mostActive = max(m.mostActive, m.active)
	})
	_, err = tx.Exec(ctx, revenueReport)
	r.update(func(m *measurement) {
		m.active--
		if err == nil && running.Err() == nil {
			m.reportsFinished++
		}
	})
	return err
}

// pageView takes no slot: only the reports are limited.
func (w workload) pageView(ctx context.Context, r *recorder) error {
	time.Sleep(thinkTime)
	customer := 1 + rand.IntN(customers) //nolint:gosec // no secret
	started := time.Now()
	err := pgx.BeginFunc(ctx, w.web, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, countVisit, customer); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, latestOrders, customer)
		return err
	})
	latency := time.Since(started)
	r.update(func(m *measurement) { m.webLatencies = append(m.webLatencies, latency) })
	return err
}
