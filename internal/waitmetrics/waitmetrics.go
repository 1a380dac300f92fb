// Package waitmetrics counts waits for slots, for the library and for the proxy.
package waitmetrics

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/pgslots"
)

// Waits is a histogram of waits and a counter of their outcomes.
type Waits struct {
	Group
	seconds  *prometheus.HistogramVec
	outcomes *prometheus.CounterVec
}

// New names the metrics after the prefix, and gives them the labels and then "outcome".
func New(prefix string, labels ...string) *Waits {
	labels = append(slices.Clone(labels), "outcome")
	w := &Waits{
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "_wait_seconds", Help: "How long attempts to take a slot took.",
			Buckets: []float64{.001, .005, .025, .1, .25, 1, 2.5, 10, 30, 60, 300, 1800},
		}, labels),
		outcomes: prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + "_waits_total", Help: "Attempts to take a slot."}, labels),
	}
	w.Group = Group{w.seconds, w.outcomes}
	return w
}

// Record counts a wait under a value for each label.
func (w *Waits) Record(wait pgslots.Wait, values ...string) {
	values = Labels(append(slices.Clone(values), string(wait.Outcome))...)
	w.seconds.WithLabelValues(values...).Observe(wait.Duration.Seconds())
	w.outcomes.WithLabelValues(values...).Inc()
}

// control is what a terminal would act on, apart from the line break, which the text format escapes by itself.
var control = regexp.MustCompile(`[\x00-\x09\x0b-\x1f\x7f-\x9f\x{2028}-\x{202e}\x{2066}-\x{2069}]`)

// Labels makes names fit to be label values: UTF-8, with control characters spelled out.
func Labels(values ...string) []string {
	for i, value := range values {
		values[i] = control.ReplaceAllStringFunc(strings.ToValidUTF8(value, "\uFFFD"), func(c string) string {
			return strings.Trim(strconv.QuoteToASCII(c), `"`)
		})
	}
	return values
}

// Group is several collectors that are registered as one.
type Group []prometheus.Collector

// Describe is part of prometheus.Collector.
func (g Group) Describe(descriptions chan<- *prometheus.Desc) {
	for _, c := range g {
		c.Describe(descriptions)
	}
}

// Collect is part of prometheus.Collector.
func (g Group) Collect(metrics chan<- prometheus.Metric) {
	for _, c := range g {
		c.Collect(metrics)
	}
}
