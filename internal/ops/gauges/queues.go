package gauges

import (
	"time"

	"github.com/pgslots/pgslots/pgslots"
)

// activity is what a queue's tickets and bypassers add up to. Ages are in seconds.
type activity struct {
	holders, idle, bypassers               int
	oldestHolder, oldestWaiter, oldestIdle float64
	// hidden says that the reader may not see some ticket's times.
	hidden bool
}

func sumUp(status pgslots.Status) map[string]activity {
	age := func(moment time.Time) float64 {
		if moment.IsZero() {
			return 0
		}
		return status.Time.Sub(moment).Seconds()
	}
	sums := map[string]activity{}
	add := func(queue string, t pgslots.Ticket) {
		a := sums[queue]
		a.hidden = a.hidden || t.Since.IsZero()
		if t.State == pgslots.TicketWaiting {
			a.oldestWaiter = max(a.oldestWaiter, age(t.Since))
		} else {
			a.holders, a.oldestHolder = a.holders+1, max(a.oldestHolder, age(t.Since))
		}
		if !t.IdleSince.IsZero() {
			a.idle, a.oldestIdle = a.idle+1, max(a.oldestIdle, age(t.IdleSince))
		}
		sums[queue] = a
	}
	parents := map[string]string{}
	for _, q := range status.Queues {
		parents[q.Name] = q.Parent
	}
	for _, t := range status.Tickets {
		if add(t.Queue, t); parents[t.Queue] != "" {
			add(parents[t.Queue], t)
		}
	}
	for _, b := range status.Bypassers {
		a := sums[b.Queue]
		a.bypassers++
		sums[b.Queue] = a
	}
	return sums
}

// queues leaves out what the role cannot see. A zero would keep an alert from ever firing.
func queues(database scrape, status pgslots.Status, seesAll bool) {
	flag(database, "sees_all_sessions", "Whether the role has pg_read_all_stats, without which ages, idle holders and bypassers are left out.", seesAll)
	flag(database, "enabled", "Whether queuing is on.", status.Enabled)
	sums := sumUp(status)
	for _, q := range status.Queues {
		s, a := database.with("queue", q.Name), sums[q.Name]
		gauge(s, "queue_active_limit", "The limit, or -1 for none.", q.ActiveLimit)
		gauge(s, "queue_effective_limit", "The limit less what a governor withholds, or -1 for none.", q.EffectiveLimit)
		flag(s, "queue_governed", "Whether a governor has the queue.", q.GovernorPID != 0)
		gauge(s, "queue_active", "The weight held.", q.Active)
		gauge(s, "queue_holders", "Transactions that hold a slot.", a.holders)
		gauge(s, "queue_waiting", "Transactions that wait for a slot.", q.Waiting)
		gauge(s, "queue_max_waiting", "The bound on waiters, or -1 for the shared bound.", q.MaxWaiting)
		gauge(s, "queue_timeout_seconds", "The queue timeout, or 0 for none.", q.QueueTimeout.Seconds())
		flag(s, "queue_paused", "Whether the queue is paused.", q.Paused)
		flag(s, "queue_observe", "Whether the queue is only observed.", q.Observe)
		gauge(s, "queue_would_wait", "Transactions beyond the limit of an observed queue.", q.WouldWait)
		if seesAll {
			gauge(s, "queue_bypassers", "Transactions of the queue's roles that hold no slot.", a.bypassers)
		}
		if a.hidden {
			continue
		}
		gauge(s, "queue_idle_holders", "Holders idle in their transaction.", a.idle)
		gauge(s, "queue_oldest_holder_seconds", "How long the oldest holder has held.", a.oldestHolder)
		gauge(s, "queue_oldest_waiter_seconds", "How long the oldest waiter has waited.", a.oldestWaiter)
		gauge(s, "queue_oldest_idle_seconds", "How long the longest idle holder has been idle.", a.oldestIdle)
	}
}
