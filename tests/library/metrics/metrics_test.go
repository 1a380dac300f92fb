package metrics_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/metrics"
)

func TestMain(m *testing.M) { h.Main(m) }

func ExampleNewLineGauge() {
	line := pgslots.NewLineWith(pgslots.LineConfig{MaxWaiting: 100})
	text, _ := testutil.CollectAndFormat(metrics.NewLineGauge("exports", line), expfmt.TypeTextPlain, "pgslots_line_length")
	fmt.Print(string(text))
	// Output:
	// # HELP pgslots_line_length Goroutines that wait in this process's Line, or at its front.
	// # TYPE pgslots_line_length gauge
	// pgslots_line_length{queue="exports"} 0
}

func TestEveryAttemptIsCounted(t *testing.T) {
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	pool, waits := h.Pool(t, role.DSN, 1), metrics.NewCollector()
	opts := pgslots.Options{OnWait: waits.OnWait}
	for range 2 {
		h.Check(t, pgslots.BeginFunc(t.Context(), pool, opts, func(pgx.Tx) error { return nil }))
	}
	db.Hold(role)
	_, err := pgslots.TryBegin(t.Context(), pool, opts)
	h.ErrorIs(t, err, pgslots.ErrBusy)
	line := pgslots.NewLineWith(pgslots.LineConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	waiter := h.Go(func() error { _, err := pgslots.Begin(ctx, pool, pgslots.Options{Line: line}); return err })
	h.Await(t, "the Line's gauge", 1.0, func() float64 { return testutil.ToFloat64(metrics.NewLineGauge("", line)) })
	cancel()
	h.ErrorIs(t, <-waiter, context.Canceled)
	opts.Queue = "\xff"
	_, err = pgslots.Begin(t.Context(), pool, opts)
	h.ErrorIs(t, err, pgslots.ErrInvalid)

	h.Check(t, testutil.CollectAndCompare(waits, strings.NewReader(`
		# HELP pgslots_waits_total Attempts to take a slot.
		# TYPE pgslots_waits_total counter
		pgslots_waits_total{outcome="admitted",queue=""} 2
		pgslots_waits_total{outcome="busy",queue=""} 1
		pgslots_waits_total{outcome="error",queue="`+"\uFFFD"+`"} 1
	`), "pgslots_waits_total"))
	h.Equal(t, "histograms", testutil.CollectAndCount(waits, "pgslots_wait_seconds"), 3)
}
