package guard

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/waitmetrics"
)

type metrics struct {
	waitmetrics.Group
	up      prometheus.Gauge
	cancels *prometheus.CounterVec
}

func newMetrics(database string) *metrics {
	labels := prometheus.Labels{"database": waitmetrics.Labels(database)[0]}
	m := &metrics{
		up: prometheus.NewGauge(prometheus.GaugeOpts{Name: "pgslots_guard_up", Help: "Whether the guard is watching the server.", ConstLabels: labels}),
		cancels: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "pgslots_guard_cancels_total", Help: "Waiting schema changes that the guard canceled, or was not allowed to.", ConstLabels: labels,
		}, []string{"outcome"}),
	}
	m.cancels.WithLabelValues("canceled")
	m.cancels.WithLabelValues("denied")
	m.Group = waitmetrics.Group{m.up, m.cancels}
	return m
}
