package page

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/monitor"
	"github.com/pgslots/pgslots/pgslots"
)

// How much is listed. The rest is counted.
const (
	listedQueues   = 12
	detailedQueues = 4
	listedHolders  = 20
	listedWaiters  = 10
	listedKeys     = 10
)

// live is who holds and waits now.
type live struct {
	Sampled time.Time
	// Stale says that the sample is not current, and why.
	Stale    string
	Notices  []string
	Queues   []liveQueue
	Unlisted int
	// Names has every queue, for choosing one.
	Names   []string
	Details []liveQueue
	// Undetailed are the other queues that are in use.
	Undetailed []string
}

type liveQueue struct {
	*census.Queue
	now time.Time
}

type keyTotal struct {
	Key             string
	Active, Waiting int
	LongestWaitMs   int64
}

func newLive(req request, state monitor.State) live {
	c := state.Census
	l := live{Sampled: c.Time}
	switch age := display.Age(c.Time, req.now); {
	case errors.Is(state.ReadErr, pgslots.ErrNotInstalled):
		l.Stale = `pgslots is not installed in this database, or is too old. Run "pgslots migrate", and this page fills in by itself.`
	case state.ReadErr != nil && state.Taken.IsZero():
		l.Stale = fmt.Sprintf("The database cannot be read, and the monitor keeps trying: %v", state.ReadErr)
	case state.ReadErr != nil:
		l.Stale = fmt.Sprintf("The database is away, so this is stale: it is %s old. The monitor keeps trying: %v", age, state.ReadErr)
	case time.Since(state.Taken) > 2*state.Interval+2*time.Second:
		l.Stale = fmt.Sprintf("The database is slow to answer, so this is stale: it is %s old.", age)
	}
	if state.Taken.IsZero() {
		return l
	}
	if !c.Enabled {
		l.Notices = append(l.Notices, `Queuing is off, so nobody waits. "pgslots enable" turns it on.`)
	}
	if state.RecordErr != nil && state.ReadErr == nil {
		l.Notices = append(l.Notices, fmt.Sprintf("The history is not being recorded: %v.", state.RecordErr))
	}
	if !c.SeesAll {
		l.Notices = append(l.Notices, "Other roles' statements are hidden. Grant pg_read_all_stats to the monitor's role to see them.")
	}

	var all []liveQueue
	for _, q := range c.Queues {
		l.Names = append(l.Names, q.Name)
		if req.Queue == "" || req.Queue == q.Name || req.Queue == q.Parent {
			all = append(all, liveQueue{q, c.Time})
		}
	}
	// The busiest are picked, but shown by name, so that rows stay where they are.
	busiest := slices.SortedStableFunc(slices.Values(all), func(a, b liveQueue) int {
		return cmp.Or(cmp.Compare(len(b.Waiters), len(a.Waiters)), cmp.Compare(b.Active, a.Active))
	})
	byName := func(a, b liveQueue) int { return cmp.Compare(a.Name, b.Name) }
	l.Queues = slices.SortedFunc(slices.Values(first(busiest, listedQueues)), byName)
	l.Unlisted = len(all) - len(l.Queues)
	busiest = slices.DeleteFunc(busiest, func(q liveQueue) bool {
		// A parent's tickets are listed under its children.
		return !slices.ContainsFunc(slices.Concat(q.Holders, q.Waiters), func(t *census.Ticket) bool { return t.Queue == q.Name })
	})
	l.Details = slices.SortedFunc(slices.Values(first(busiest, detailedQueues)), byName)
	for _, q := range busiest[len(l.Details):] {
		l.Undetailed = append(l.Undetailed, q.Name)
	}
	return l
}

func first[T any](all []T, count int) []T { return all[:min(len(all), count)] }

// Tags say what is special about the queue.
func (q liveQueue) Tags() (tags []string) {
	if q.Paused {
		tags = append(tags, "paused")
	}
	if q.Observe {
		tags = append(tags, "observed")
	}
	if q.GovernorPID != 0 {
		tags = append(tags, fmt.Sprintf("governed, up to %d", q.Limit))
	}
	if q.Parent != "" {
		tags = append(tags, "in "+display.Text(q.Parent))
	}
	return tags
}

// Percent is how full the queue is.
func (q liveQueue) Percent() int {
	if q.EffectiveLimit < 0 {
		return 0
	}
	return min(100*q.Active/max(q.EffectiveLimit, 1), 100)
}

func (q liveQueue) Age(since time.Time) string {
	return display.Milliseconds(q.now.Sub(since).Milliseconds())
}

func (q liveQueue) LongestWaitMs() int64 { return q.LongestWait(q.now).Milliseconds() }

func (q liveQueue) FirstHolders() []*census.Ticket { return first(q.Holders, listedHolders) }

func (q liveQueue) FirstWaiters() []*census.Ticket { return first(q.Waiters, listedWaiters) }

// Keys sums the tickets by key, the most waiters first. It is empty if no ticket has a key.
func (q liveQueue) Keys() []keyTotal {
	totals := map[string]keyTotal{}
	for _, t := range slices.Concat(q.Holders, q.Waiters) {
		k := totals[t.Key]
		if k.Key = t.Key; t.Waiting {
			k.Waiting, k.LongestWaitMs = k.Waiting+1, max(k.LongestWaitMs, q.now.Sub(t.Since).Milliseconds())
		} else {
			k.Active += t.Weight
		}
		totals[t.Key] = k
	}
	if _, keyless := totals[""]; keyless && len(totals) == 1 {
		return nil
	}
	return slices.SortedFunc(maps.Values(totals), func(a, b keyTotal) int {
		return cmp.Or(cmp.Compare(b.Waiting, a.Waiting), cmp.Compare(b.Active, a.Active), cmp.Compare(a.Key, b.Key))
	})
}

func (liveQueue) FirstKeys(all []keyTotal) []keyTotal { return first(all, listedKeys) }
