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
		queues(s, status)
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
		gauge(s.with("check", result.Check), "doctor_level", "A check of pgslots doctor, up to a minute old: 0 ok, 1 warning, 2 fault.", int(result.Level()))
	}
	return nil
}

// activity is what a queue's tickets and bypassers add up to. Ages are in seconds.
type activity struct {
	holders, idle, bypassers               int
	oldestHolder, oldestWaiter, oldestIdle float64
}

func sumUp(status pgslots.Status) map[string]activity {
	age := func(moment time.Time) float64 {
		if moment.IsZero() {
			return 0
		}
		return status.Time.Sub(moment).Seconds()
	}
	sums := map[string]activity{}
	for _, t := range status.Tickets {
		a := sums[t.Queue]
		if t.State == pgslots.TicketWaiting {
			a.oldestWaiter = max(a.oldestWaiter, age(t.Since))
		} else {
			a.holders, a.oldestHolder = a.holders+1, max(a.oldestHolder, age(t.Since))
		}
		if !t.IdleSince.IsZero() {
			a.idle, a.oldestIdle = a.idle+1, max(a.oldestIdle, age(t.IdleSince))
		}
		sums[t.Queue] = a
	}
	for _, b := range status.Bypassers {
		a := sums[b.Queue]
		a.bypassers++
		sums[b.Queue] = a
	}
	return sums
}

func queues(database scrape, status pgslots.Status) {
	flag(database, "enabled", "Whether queuing is on.", status.Enabled)
	sums := sumUp(status)
	for _, q := range status.Queues {
		s, a := database.with("queue", q.Name), sums[q.Name]
		gauge(s, "queue_active_limit", "The limit, or -1 for none.", q.ActiveLimit)
		gauge(s, "queue_active", "The weight held.", q.Active)
		gauge(s, "queue_holders", "Transactions that hold a slot.", a.holders)
		gauge(s, "queue_waiting", "Transactions that wait for a slot.", q.Waiting)
		gauge(s, "queue_max_waiting", "The bound on waiters, or -1 for none.", q.MaxWaiting)
		gauge(s, "queue_timeout_seconds", "The queue timeout, or 0 for none.", q.QueueTimeout.Seconds())
		flag(s, "queue_paused", "Whether the queue is paused.", q.Paused)
		flag(s, "queue_observe", "Whether the queue is only observed.", q.Observe)
		gauge(s, "queue_would_wait", "Transactions beyond the limit of an observed queue.", q.WouldWait)
		gauge(s, "queue_idle_holders", "Holders idle in their transaction.", a.idle)
		gauge(s, "queue_bypassers", "Transactions of the queue's roles that hold no slot.", a.bypassers)
		gauge(s, "queue_oldest_holder_seconds", "How long the oldest holder has held.", a.oldestHolder)
		gauge(s, "queue_oldest_waiter_seconds", "How long the oldest waiter has waited.", a.oldestWaiter)
		gauge(s, "queue_oldest_idle_seconds", "How long the longest idle holder has been idle.", a.oldestIdle)
	}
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
		gauge(s, "batch_dead_letters", "Messages that have used up their attempts.", d.DeadLetters)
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
	}
}
