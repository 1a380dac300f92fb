// Package rule decides a governed queue's limit. It reads no clock and no server, so simulated servers can test it.
//
// It adds a slot while every signal is healthy and someone wants one, and cuts by a fraction when a signal is not.
// It judges only the readings taken since its last change had its effect.
package rule

import (
	"fmt"
	"time"
)

const (
	// shortestDwell is the least time between two changes. Close to a goal, a raise waits for closeDwell.
	shortestDwell = time.Second
	closeDwell    = 3 * time.Second
	longestDwell  = 30 * time.Second
)

// Load is what the queue is doing.
type Load struct {
	// Ceiling is the configured limit.
	Ceiling int
	// Active is the weight held.
	Active int
	// HeadWeight is what the first in line asks for, or 0 if nobody waits for this limit.
	HeadWeight int
	// HolderAge is the median age of the holders.
	HolderAge time.Duration
}

// Decision is the limit to allow. Reason explains the last change to it.
type Decision struct {
	Limit  int
	Reason string
}

// Rule starts at the ceiling.
type Rule struct {
	Floor   int
	Signals []*Signal

	Decision
	ceiling int
	// since is when the last change had its effect. peak and wanted are the most weight held, and asked for, since then.
	since        time.Time
	peak, wanted int
	// draining says that holders from before the last cut still keep the queue above its limit.
	draining bool
	// cuts counts the cuts since the last healthy verdict.
	cuts    int
	raised  time.Time
	failure failure
}

// Step takes in the load, and the signals as they now stand.
func (r *Rule) Step(now time.Time, load Load) Decision {
	floor := min(r.Floor, load.Ceiling)
	if first := r.since.IsZero(); first || load.Ceiling != r.ceiling {
		limit := max(min(r.Limit, load.Ceiling), floor)
		if first || r.Limit == r.ceiling && r.cuts == 0 {
			limit = load.Ceiling
		}
		r.ceiling = load.Ceiling
		r.change(now, limit, fmt.Sprintf("the configured limit is %d", load.Ceiling))
	}
	if r.draining && load.Active <= r.Limit {
		r.draining = false
		r.failure.ended(now)
		r.restart(now)
	}
	r.peak = max(r.peak, load.Active)
	// Slots change hands between two looks, so a queue with a line counts as full a little early.
	r.wanted = max(r.wanted, load.Active+max(load.HeadWeight, 1)+min(load.HeadWeight, 1)*r.Limit/4)

	if len(r.Signals) > 0 && now.Sub(r.since) >= shortestDwell {
		switch worst, turning := r.judge(); {
		case worst.Health == Unhealthy && r.Limit == floor && !r.draining:
			r.failure = failure{} // The queue is not the cause.
		case worst.Health == Unhealthy && load.Active <= r.Limit && !turning:
			r.cut(now, floor, worst)
		case worst.Health == Healthy || worst.Health == Unsure && worst.pressure < 1:
			r.cuts = 0
			r.failure.compare(r.Limit, worst.pressure, now.Sub(r.since))
			if worst.Health == Healthy && r.wanted > r.Limit && r.Limit < r.ceiling && !turning {
				r.raise(now, load, worst)
			}
		}
	}

	if r.Limit > 0 && load.Active == 0 && load.HeadWeight > r.Limit && load.HeadWeight <= r.ceiling {
		return Decision{load.HeadWeight, fmt.Sprintf("the first in line has a weight of %d, and may run alone", load.HeadWeight)}
	}
	return r.Decision
}

// judge gives the worst verdict, and whether it is better to wait: all unhealthy signals mend, or a healthy one climbs.
func (r *Rule) judge() (worst Verdict, turning bool) {
	for i, signal := range r.Signals {
		v := signal.Judge(r.since)
		switch {
		case i == 0 || v.Health > worst.Health:
			worst, turning = v, v.turning
			continue
		case v.Health < worst.Health:
			continue
		case v.Health == Unhealthy:
			turning = turning && v.turning
		default:
			turning = turning || v.turning
		}
		if v.pressure > worst.pressure {
			worst = v
		}
	}
	return worst, turning
}

// cut goes as far as the signal is over its goal, up to half, and further each time that a cut was not enough.
func (r *Rule) cut(now time.Time, floor int, cause Verdict) {
	from := min(r.Limit, max(r.peak, 1))
	share := max(min(1/cause.pressure, [...]float64{0.95, 0.8, 0.5}[min(r.cuts, 2)]), 0.5)
	r.failure.note(now, from, r.raised)
	r.cuts, r.raised, r.draining = r.cuts+1, time.Time{}, true
	r.change(now, max(min(int(float64(from)*share+0.5), from-1), floor), cause.String())
}

func (r *Rule) raise(now time.Time, load Load, worst Verdict) {
	// Long work can take a while to show what it costs, and a mistake then lasts as long as the work.
	dwell := min(load.HolderAge/10, longestDwell)
	if worst.pressure*float64(r.Limit+1) > float64(max(r.Limit, 1)) {
		dwell = max(dwell, closeDwell)
	}
	if now.Sub(r.since) < dwell {
		return
	}
	// One at a time would take minutes to cross a large limit.
	step := 1
	if worst.pressure < 0.8 {
		step = max(r.Limit/8, 1)
	}
	if limit := r.failure.permit(now, r.Limit, min(r.Limit+step, r.ceiling)); limit > r.Limit {
		r.raised = now
		r.change(now, limit, "the queue is full, and "+worst.String())
	}
}

func (r *Rule) change(now time.Time, limit int, reason string) {
	r.Decision = Decision{limit, reason}
	r.restart(now)
}

func (r *Rule) restart(now time.Time) { r.since, r.peak, r.wanted = now, 0, 0 }
