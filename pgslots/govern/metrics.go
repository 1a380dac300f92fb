package govern

import (
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/ops/evict"
	"github.com/pgslots/pgslots/internal/ops/rule"
	"github.com/pgslots/pgslots/internal/waitmetrics"
)

// metrics has the limit and the signals only while the governor acts.
type metrics struct {
	waitmetrics.Group
	acting                      prometheus.Gauge
	limit, value, goal, healthy *prometheus.GaugeVec
	changes, evictions          *prometheus.CounterVec
}

func newMetrics(database, queue string) *metrics {
	names := waitmetrics.Labels(database, queue)
	options := func(name, help string) prometheus.Opts {
		return prometheus.Opts{Name: "pgslots_governor_" + name, Help: help, ConstLabels: prometheus.Labels{"database": names[0], "queue": names[1]}}
	}
	gauges := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return prometheus.NewGaugeVec(prometheus.GaugeOpts(options(name, help)), labels)
	}
	counters := func(name, help, label string, values ...string) *prometheus.CounterVec {
		vector := prometheus.NewCounterVec(prometheus.CounterOpts(options(name, help)), []string{label})
		for _, value := range values {
			vector.WithLabelValues(value)
		}
		return vector
	}
	m := &metrics{
		acting:    prometheus.NewGauge(prometheus.GaugeOpts(options("acting", "Whether this governor has the queue, and does not stand by."))),
		limit:     gauges("effective_limit", "The limit that the governor allows. Below 1, it is one slot for that share of the time."),
		value:     gauges("signal", "A signal's value: seconds for latency and replica_lag, and +Inf while it fails.", "signal"),
		goal:      gauges("signal_goal", "What the signal must stay below.", "signal"),
		healthy:   gauges("signal_healthy", "Whether the signal is below its goal.", "signal"),
		changes:   counters("changes_total", "Changes of the limit.", "direction", "up", "down"),
		evictions: counters("evictions_total", "Holders that were too old.", "action", "cancel", "disconnect"),
	}
	m.Group = waitmetrics.Group{m.acting, m.limit, m.value, m.goal, m.healthy, m.changes, m.evictions}
	return m
}

func (m *metrics) standBy() {
	m.acting.Set(0)
	for _, gauges := range []*prometheus.GaugeVec{m.limit, m.value, m.goal, m.healthy} {
		gauges.Reset()
	}
}

func (m *metrics) noteLimit(former, limit float64) {
	m.acting.Set(1)
	m.limit.WithLabelValues().Set(limit)
	if limit != former {
		m.changes.WithLabelValues(map[bool]string{true: "up", false: "down"}[limit > former]).Inc()
	}
}

func (m *metrics) noteSignal(s *rule.Signal) {
	value := s.Judge(time.Time{}).Value
	if math.IsNaN(value) {
		return
	}
	m.value.WithLabelValues(s.Name).Set(value)
	m.goal.WithLabelValues(s.Name).Set(s.Goal)
	m.healthy.WithLabelValues(s.Name).Set(map[bool]float64{true: 1}[value < s.Goal])
}

func (m *metrics) noteEviction(manner evict.Manner) {
	m.evictions.WithLabelValues(map[evict.Manner]string{evict.Cancel: "cancel", evict.Disconnect: "disconnect"}[manner]).Inc()
}
