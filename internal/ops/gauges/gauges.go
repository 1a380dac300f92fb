// Package gauges reads a database's queues, destinations and checks at each scrape.
package gauges

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgslots/pgslots/internal/ops/doctor"
	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

const (
	// scrapeTimeout is within Prometheus' default, so that a silent server shows as pgslots_up 0.
	scrapeTimeout = 8 * time.Second
	// examInterval spaces the doctor's runs, which log in to other databases.
	examInterval = time.Minute
)

// Collector is a prometheus.Collector.
type Collector struct {
	Pool     *pgxpool.Pool
	Database string
	// TooLong is the doctor's.
	TooLong time.Duration
	Logger  *slog.Logger

	mu       sync.Mutex
	checks   []doctor.Result
	examined time.Time
}

// Describe sends nothing, which lets the metrics come and go with the database.
func (*Collector) Describe(chan<- *prometheus.Desc) {}

// scrape sends gauges that share their first labels.
type scrape struct {
	metrics       chan<- prometheus.Metric
	labels, names []string
}

func (s scrape) with(label, name string) scrape {
	n := len(s.labels)
	return scrape{s.metrics, append(s.labels[:n:n], label), waitmetrics.Labels(append(s.names[:n:n], name)...)}
}

func gauge[N int | int64 | float64](s scrape, name, help string, value N) {
	s.metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("pgslots_"+name, help, s.labels, nil), prometheus.GaugeValue, float64(value), s.names...)
}

func flag(s scrape, name, help string, on bool) {
	if on {
		gauge(s, name, help, 1)
	} else {
		gauge(s, name, help, 0)
	}
}

// Collect reports a failure as pgslots_up 0, with none of the gauges that it could not read.
func (c *Collector) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	s := scrape{metrics: metrics}.with("database", c.Database)
	err := c.Pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		status, err := pgslots.ReadStatus(ctx, conn)
		if err != nil {
			return err
		}
		var seesAll bool
		if err := conn.QueryRow(ctx, "SELECT pg_catalog.pg_has_role('pg_read_all_stats', 'USAGE')").Scan(&seesAll); err != nil {
			return err
		}
		queues(s, status, seesAll)
		statuses, err := batch.ReadStatus(ctx, conn)
		if err != nil {
			return err
		}
		destinations(s, statuses)
		rules, err := batch.Destinations(ctx, conn)
		if err != nil {
			return err
		}
		deliveryRules(s, rules)
		return c.examine(ctx, s, conn)
	})
	if err != nil {
		c.Logger.Warn("cannot read the database", "error", err)
	}
	flag(s, "up", "Whether this scrape could read the database.", err == nil)
}

func (c *Collector) examine(ctx context.Context, s scrape, conn *pgxpool.Conn) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.examined) > examInterval {
		checks, err := doctor.Examine(ctx, conn.Conn(), c.TooLong)
		if err != nil {
			return err
		}
		c.checks, c.examined = checks, time.Now()
	}
	for _, result := range c.checks {
		gauge(s.with("check", result.Check), "doctor_level", "A check of pgslots doctor, up to a minute old: 0 ok, 1 warning, 2 fault.", int(result.Level))
	}
	return nil
}

func destinations(database scrape, statuses []batch.Status) {
	for _, d := range statuses {
		s := database.with("destination", d.Destination)
		gauge(s, "batch_backlog", "Messages that wait.", d.Backlog)
		gauge(s, "batch_backlog_bytes", "The size of the payloads that wait.", d.BacklogBytes)
		gauge(s, "batch_oldest_age_seconds", "The age of the oldest message that waits.", d.OldestAge.Seconds())
		gauge(s, "batch_highest_priority", "The highest priority among the messages that wait.", d.HighestPriority)
		gauge(s, "batch_retrying", "Messages that wait for another attempt.", d.Retrying)
		gauge(s, "batch_delayed", "Messages of the backlog whose time has yet to come.", d.Delayed)
		gauge(s, "batch_in_flight", "Batches with a consumer.", d.InFlight)
		flag(s, "batch_paused", "Whether the destination is paused.", d.Paused)
		gauge(s, "batch_leased", "Messages with a consumer.", d.Leased)
		gauge(s, "batch_dead_letters", "Messages that have failed for good.", d.DeadLetters)
		gauge(s, "batch_consumers_registered", "Registered consumers.", d.ConsumersRegistered)
		gauge(s, "batch_consumers_alive", "Registered consumers that are alive.", d.ConsumersAlive)
		gauge(s, "batch_recent_mean_messages", "The mean number of messages in recent batches.", d.RecentMeanCount)
		gauge(s, "batch_max_messages", "The most messages that a batch may have: the rule max_count.", d.MaxCount)
		gauge(s, "batch_recent_mean_bytes", "The mean size of recent batches.", d.RecentMeanBytes)
		gauge(s, "batch_max_bytes", "The most bytes that a batch may have: the rule max_bytes.", d.MaxBytes)
		for reason, batches := range d.RecentReasons {
			gauge(s.with("reason", string(reason)), "batch_recent_batches", "Recent batches, by the rule that released them.", batches)
		}
	}
}

func deliveryRules(database scrape, destinations []batch.Destination) {
	for _, d := range destinations {
		s := database.with("destination", d.Name)
		flag(s, "batch_ordered", "Whether the destination is ordered.", d.Ordered)
		gauge(s, "batch_max_in_flight", "The most batches that may be out at once, or -1 for no bound.", d.MaxInFlight)
		gauge(s, "batch_max_messages_per_second", "The rule rate, or -1 for no bound.", d.Rate)
		gauge(s, "batch_dedup_window_seconds", "How long a de-duplication key stays used.", d.DedupWindow.Seconds())
		gauge(s, "batch_retry_for_seconds", "How long failures that spend no attempt are retried.", d.RetryFor.Seconds())
	}
}
