package triage

import (
	"slices"
	"time"
)

// remembered is how many times a record keeps. Most of them decide, so one outlier never does.
const remembered = 5

// record is what is known of a shape, of a shape with one key, or of the first runs of a kin.
type record struct {
	// times has the latest first.
	times [remembered]time.Duration
	count int
	// doubted says that the latest news contradicts the times, so that the next run is a trial.
	doubted bool
	trial   *Run
	// overdue are the runs that have overrun and not ended, unless one that began later has been quick.
	overdue []*Run
	// lastQuick is when the latest quick run began, and lastSlow when the latest slow time was noted.
	lastQuick, lastSlow moment

	// The rest is for a shape's own record.
	asked   int
	waiters []*Waiter
}

// moment orders events.
type moment uint64

func (r *record) isSlow(limit time.Duration) bool {
	slow := 0
	for _, took := range r.times[:r.count] {
		if took > limit {
			slow++
		}
	}
	return 2*slow > r.count
}

func (r *record) isQuick(limit time.Duration) bool { return r.count > 0 && !r.isSlow(limit) }

func (r *record) needsTrial() bool { return r.count == 0 || r.doubted }

// verdict takes how many of the overdue runs count.
func (r *record) verdict(limit time.Duration, overdue int) Verdict {
	switch {
	case !r.doubted && r.isSlow(limit):
		return Slow
	case overdue > 1 || overdue == 1 && r.needsTrial():
		return Check
	case !r.needsTrial():
		return Quick
	case r.trial != nil:
		return Follow
	}
	return Trial
}

// overdueKeys counts up to two, so that one key cannot make a shape slow for all.
func (r *record) overdueKeys() int {
	if slices.ContainsFunc(r.overdue, func(run *Run) bool { return run.own != r.overdue[0].own }) {
		return 2
	}
	return min(len(r.overdue), 1)
}

func (r *record) began(run *Run) {
	if r.trial == nil && r.needsTrial() {
		r.trial = run
	}
}

func (r *record) overran(run *Run) {
	if r.forget(run); run.began > r.lastQuick {
		r.overdue = append(r.overdue, run)
	}
}

func (r *record) forget(run *Run) {
	if r.trial == run {
		r.trial = nil
	}
	r.overdue = slices.DeleteFunc(r.overdue, func(other *Run) bool { return other == run })
}

func (r *record) note(took time.Duration) {
	copy(r.times[1:], r.times[:])
	r.times[0], r.count = took, min(r.count+1, remembered)
}

func (r *record) ended(run *Run, took time.Duration, now moment) {
	limit := run.queue.SlowerThan
	switch r.forget(run); {
	case took <= limit:
		r.note(took)
		r.doubted, r.lastQuick = r.isSlow(limit), max(r.lastQuick, run.began)
		r.overdue = slices.DeleteFunc(r.overdue, func(other *Run) bool { return other.began < run.began })
		return
	case r.isSlow(limit):
		r.note(took)
		r.doubted = false
	case run.began < r.lastSlow:
		// Runs that were slow together may have waited for one thing, so they count as one.
		r.doubted = r.doubted || run.began > r.lastQuick
		return
	case r.doubted:
		for range remembered {
			r.note(took)
		}
		r.doubted = false
	default:
		r.note(took)
		// A first run fills caches, and a key's first may be its shape's outlier.
		r.doubted = r.count == 1 && (took < 2*limit || run.shape.isQuick(limit))
	}
	r.lastSlow = now
}
