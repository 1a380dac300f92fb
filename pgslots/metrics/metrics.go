// Package metrics gives Prometheus every wait of a Go program for a slot, as the histogram pgslots_wait_seconds and
// the counter pgslots_waits_total. Their labels are queue, which is empty for the role's own unless
// Options.NameQueue is set, and outcome.
//
//	waits := metrics.NewCollector()
//	prometheus.MustRegister(waits)
//	opts := pgslots.Options{OnWait: waits.OnWait}
package metrics

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots"
)

// Collector is a prometheus.Collector. One serves any number of queues and goroutines.
type Collector struct{ waits *waitmetrics.Waits }

// NewCollector returns a Collector that has counted nothing.
func NewCollector() *Collector { return &Collector{waitmetrics.New("pgslots", "queue")} }

// OnWait counts a wait. It fits the OnWait of pgslots.Options and of load.Options.
func (c *Collector) OnWait(_ context.Context, wait pgslots.Wait) { c.waits.Record(wait, wait.Queue) }

// NewLineGauge returns the gauge pgslots_line_length, for the Line of that queue.
func NewLineGauge(queue string, line *pgslots.Line) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "pgslots_line_length", Help: "Goroutines that wait in this process's Line, or at its front.",
		ConstLabels: prometheus.Labels{"queue": waitmetrics.Labels(queue)[0]},
	}, func() float64 { return float64(line.Len()) })
}

// Describe is part of prometheus.Collector.
func (c *Collector) Describe(descriptions chan<- *prometheus.Desc) { c.waits.Describe(descriptions) }

// Collect is part of prometheus.Collector.
func (c *Collector) Collect(metrics chan<- prometheus.Metric) { c.waits.Collect(metrics) }
