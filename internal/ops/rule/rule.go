// Package rule decides a governed queue's limit. It reads no clock and no server, so simulated servers can test it.
//
// It adds a slot while every signal is healthy and someone wants one, and cuts by a fraction when a signal is not.
// Below one slot, it gives the slot out for a share of the time. It judges only the readings taken since its last change had
// its effect.
package rule

import (
	"cmp"
	"fmt"
	"math"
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
	// Cycle is the Pacer's.
	Cycle time.Duration
}

// Decision is the limit to allow, and for what share of the time. Reason explains the last change to it.
type Decision struct {
	Limit  int
	Share  float64
	Reason string
}

// Level is how many slots that makes on average.
func (d Decision) Level() float64 { return float64(d.Limit) * d.Share }

// Rule starts at the ceiling.
type Rule struct {
	// Floor is a whole number, or LeastShare.
	Floor   float64
	Signals []*Signal

	Decision
	ceiling float64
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
	ceiling := float64(load.Ceiling)
	floor := min(r.Floor, ceiling)
	if first := r.since.IsZero(); first || ceiling != r.ceiling {
		level := max(min(r.Level(), ceiling), floor)
		if first || r.Level() == r.ceiling && r.cuts == 0 {
			level = ceiling
		}
		r.ceiling = ceiling
		r.change(now, level, fmt.Sprintf("the configured limit is %d", load.Ceiling))
	}
	if r.draining && load.Active <= r.Limit {
		r.draining = false
		r.failure.ended(now)
		r.restart(now)
	}
	r.peak = max(r.peak, load.Active)
	// Slots change hands between two looks, so a queue with a line counts as full a little early.
	r.wanted = max(r.wanted, load.Active+max(load.HeadWeight, 1)+min(load.HeadWeight, 1)*r.Limit/4)

	if observed := now.Sub(r.since); len(r.Signals) > 0 && observed >= shortestDwell {
		switch worst, turning := r.judge(); {
		case observed < min(load.Cycle, memory) && (worst.Health != Unhealthy || worst.signal.Percentile):
			// The work alone looks worse than the whole, and the rest alone better.
		case worst.Health == Unhealthy && r.Level() == floor && !r.draining:
			r.failure = failure{} // The queue is not the cause.
		case worst.Health == Unhealthy && load.Active <= r.Limit && !turning:
			r.cut(now, floor, worst)
		case worst.Health == Healthy || worst.Health == Unsure && worst.pressure < 1:
			r.cuts = 0
			r.failure.compare(r.Level(), worst.pressure, observed)
			if worst.Health == Healthy && float64(r.wanted) > r.Level() && r.Level() < ceiling && !turning {
				r.raise(now, load, worst)
			}
		}
	}

	if r.Limit > 0 && load.Active == 0 && load.HeadWeight > r.Limit && load.HeadWeight <= load.Ceiling {
		return Decision{load.HeadWeight, r.Share, fmt.Sprintf("the first in line has a weight of %d, and may run alone", load.HeadWeight)}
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

// cut goes as far as the signal is over its goal, and further each time that a cut was not enough.
func (r *Rule) cut(now time.Time, floor float64, cause Verdict) {
	from := min(r.Level(), float64(max(r.peak, 1)))
	kept := max(min(1/cause.pressure, [...]float64{0.95, 0.8, 0.5}[min(r.cuts, 2)]), 1/stride(from))
	r.failure.note(now, from, r.raised)
	r.cuts, r.raised, r.draining = r.cuts+1, time.Time{}, true
	r.change(now, max(min(nearest(from*kept), below(from)), floor), cause.String())
	if r.Limit == 0 {
		r.failure = failure{} // What even the least share is too much for must pass by itself.
	}
}

// stride is the most by which one change divides a level, or multiplies a share.
func stride(level float64) float64 {
	if level > 1 {
		return 2
	}
	return 4
}

func (r *Rule) raise(now time.Time, load Load, worst Verdict) {
	// Long work can take a while to show what it costs, and a mistake then lasts as long as the work.
	dwell := min(load.HolderAge/10, longestDwell)
	from, to := r.Level(), above(r.Level())
	if worst.pressure*to > cmp.Or(from, to) {
		dwell = max(dwell, closeDwell)
	}
	if now.Sub(r.since) < dwell {
		return
	}
	// One at a time would take minutes to cross a large limit.
	if from < 1 {
		to = max(to, nearest(min(max(from, LeastShare)*0.5/max(worst.pressure, 0.5/stride(from)), 1)))
	} else if worst.pressure < 0.8 {
		to = max(to, from+math.Floor(from/8))
	}
	if to = r.failure.permit(now, from, min(to, r.ceiling)); to > from {
		r.raised = now
		r.change(now, to, "the queue is full, and "+worst.String())
	}
}

func (r *Rule) change(now time.Time, level float64, reason string) {
	r.Decision = Decision{int(math.Ceil(level)), min(level, 1), reason}
	r.restart(now)
}

func (r *Rule) restart(now time.Time) { r.since, r.peak, r.wanted = now, 0, 0 }
