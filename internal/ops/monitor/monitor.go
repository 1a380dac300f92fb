// Package monitor samples a database's queues, records their history, and keeps the latest sample for the page.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots"
)

const (
	shortestInterval = time.Second
	longestInterval  = 30 * time.Second
	// intervalPerCost keeps the sampling to a twenty-fifth of a backend's time.
	intervalPerCost = 25
	crowd           = 200
	sampleTimeout   = 8 * time.Second

	// The history is pruned after this long, or sooner if it may have grown by a tenth of its size.
	pruneInterval = 5 * time.Minute
	usualRowBytes = 300
)

// Monitor outlasts any failure of its database.
type Monitor struct {
	Sampling, Reading *pgxpool.Pool
	// Keep and MaxBytes bound the history.
	Keep     time.Duration
	MaxBytes int64
	Logger   *slog.Logger
	Recorder *history.Recorder

	latest   atomic.Pointer[State]
	unpruned atomic.Int64
}

// State is what the monitor last saw. With a ReadErr, the census is from before it.
type State struct {
	Census census.Census
	// Taken is this machine's time of the census, or zero if there has been none.
	Taken    time.Time
	Interval time.Duration
	ReadErr  error
	// RecordErr says why the history is not being written.
	RecordErr error

	// cost is the mean time of recent samples.
	cost time.Duration
}

// State returns the outcome of the last Sample.
func (m *Monitor) State() State { return *m.latest.Load() }

// Run goes on from a first Sample until the context ends.
func (m *Monitor) Run(ctx context.Context) {
	var pruning sync.WaitGroup
	defer pruning.Wait()
	pruning.Go(func() { m.prune(ctx) })
	for interrupt.Sleep(ctx, m.State().Interval) {
		m.Sample(ctx)
	}
	// Otherwise those who are still there would stay as they were last written.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	if m.Recorder.NoteEnd(); m.State().ReadErr == nil && m.State().RecordErr == nil {
		_, _ = m.Recorder.Write(ctx, m.Sampling)
	}
}

// Sample takes a census and records it.
func (m *Monitor) Sample(alive context.Context) {
	if m.latest.Load() == nil {
		m.latest.Store(&State{Interval: shortestInterval})
	}
	ctx, cancel := context.WithTimeout(alive, sampleTimeout)
	defer cancel()
	before := m.State()
	state := before
	state.ReadErr = m.Sampling.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		started := time.Now()
		now, err := census.Read(ctx, conn)
		if err != nil {
			return err
		}
		state.Census, state.Taken = now, time.Now()
		state.RecordErr = m.record(ctx, conn, now, before.Taken.IsZero() || before.RecordErr != nil)
		// A mean, so that one slow sample, such as a session's first, leaves no hole in the history. A crowd is slow every time.
		took := time.Since(started)
		if state.cost += (took - state.cost) / 8; len(now.Tickets()) > crowd {
			state.cost = max(state.cost, took)
		}
		return nil
	})
	if alive.Err() != nil {
		return
	}
	state.ReadErr, state.RecordErr = explainMissing(state.ReadErr), explain(state.RecordErr)
	state.Interval = min(max(state.cost*intervalPerCost, shortestInterval), longestInterval)
	m.latest.Store(&state)
	m.logChange(before.ReadErr, state.ReadErr, "cannot read the database; trying again", "reading the database again")
	m.logChange(before.RecordErr, state.RecordErr, "cannot record the history", "recording the history again")
	if before.Taken.IsZero() && state.ReadErr == nil && !state.Census.SeesAll {
		m.Logger.Warn("this role lacks pg_read_all_stats, so other roles' statements are neither shown nor recorded")
	}
}

func (m *Monitor) logChange(before, now error, failed, mended string) {
	if before == nil && now != nil {
		m.Logger.Warn(failed, "error", now)
	} else if before != nil && now == nil {
		m.Logger.Info(mended)
	}
}

// record asks first where there is doubt, so that a role that may not write learns it before anyone has waited, and does
// not fill the server's log with errors.
func (m *Monitor) record(ctx context.Context, conn *pgxpool.Conn, now census.Census, inDoubt bool) error {
	if now.Standby {
		return errors.New("this server is a standby, so the history shown is its primary's")
	}
	m.Recorder.Note(now)
	if inDoubt {
		var allowed bool
		if err := conn.QueryRow(ctx, `SELECT has_function_privilege('pgslots.history_record'::regproc, 'EXECUTE')
			AND has_function_privilege('pgslots.history_prune(interval, bigint)', 'EXECUTE')`).Scan(&allowed); err != nil {
			return err
		}
		if !allowed {
			return errNotAllowed
		}
	}
	rows, err := m.Recorder.Write(ctx, conn)
	m.unpruned.Add(int64(rows))
	return err
}

// explain says what to do about a failure to record.
func explain(err error) error {
	if pgcall.SQLState(err) == "42501" {
		return fmt.Errorf("%w: %w", errNotAllowed, err)
	}
	return explainMissing(err)
}

func explainMissing(err error) error {
	if slices.Contains([]string{"3F000", "42P01", "42703", "42883"}, pgcall.SQLState(err)) {
		return pgslots.ErrNotInstalled
	}
	return err
}

var errNotAllowed = errors.New("this role may not write it; connect as pgslots' owner, or have the owner run " +
	"GRANT EXECUTE ON FUNCTION pgslots.history_record, pgslots.history_prune TO this role; only a monitor needs the second")

func (m *Monitor) prune(ctx context.Context) {
	for due := time.Now(); ctx.Err() == nil; interrupt.Sleep(ctx, shortestInterval) {
		if state := m.State(); state.ReadErr != nil || state.RecordErr != nil || time.Now().Before(due) && m.unpruned.Load()*usualRowBytes < m.MaxBytes/10 {
			continue
		}
		m.unpruned.Store(0)
		due = time.Now().Add(min(pruneInterval, m.Keep))
		limited, cancel := context.WithTimeout(ctx, pruneInterval)
		if err := history.Prune(limited, m.Reading, m.Keep, m.MaxBytes); err != nil && ctx.Err() == nil {
			m.Logger.Warn("cannot prune the history", "error", err)
		}
		cancel()
	}
}

// Collector tells Prometheus whether the history is being recorded.
func (m *Monitor) Collector(database string) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "pgslots_monitor_recording", Help: "Whether the monitor's last sample could be read and recorded.",
		ConstLabels: prometheus.Labels{"database": waitmetrics.Labels(database)[0]},
	}, func() float64 {
		if state := m.State(); state.ReadErr != nil || state.RecordErr != nil {
			return 0
		}
		return 1
	})
}
