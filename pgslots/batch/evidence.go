package batch

import (
	"cmp"
	"time"
)

const (
	// outageAfter is how many failures in a row, which one bad message cannot explain, look like an outage.
	outageAfter = 3
	// mostRemembered bounds the ids that are kept. Forgetting one only spares it attempts.
	mostRemembered = 100_000
)

// evidence finds the messages that are at fault for errors of unknown cause: those around which others succeed.
type evidence struct {
	// failing are the messages that have failed since the sink last worked.
	failing map[int64]failure
	// passed failed, and then the sink worked for others. If one fails again by itself, that failure is its own.
	passed map[int64]bool
	// suspects were passed after failing by themselves. All their failures are their own, except during an outage.
	suspects map[int64]bool
	// inARow counts the failures since the sink last worked that were news.
	inARow int
	// latest is the last batch that failed.
	latest int64
}

type failure struct {
	batch int64
	// since is the message's first failure in a row, and at its latest.
	since, at time.Time
	alone     bool
}

func newEvidence() evidence {
	return evidence{failing: map[int64]failure{}, passed: map[int64]bool{}, suspects: map[int64]bool{}}
}

// succeeded notes messages that the sink took. That says nothing of a failure which came after their batch began.
func (e *evidence) succeeded(batch int64, began time.Time, ids ...int64) {
	for id, f := range e.failing {
		if f.batch == batch || f.at.Before(began) {
			delete(e.failing, id)
			if e.passed[id] = true; f.alone && e.inARow < outageAfter {
				e.suspects[id] = true
			}
		} else if f.since.Before(began) {
			// The bad half of a batch often fails again before the good half has ended.
			e.passed[id] = true
		}
	}
	if len(e.failing) == 0 {
		e.inARow = 0
	}
	for _, id := range ids {
		delete(e.passed, id)
		delete(e.suspects, id)
	}
}

// failed notes messages that failed together, and reports whether that is news: more than the failures before it showed.
// The two halves of a batch that has just failed are news when both fail, which one bad message cannot explain.
func (e *evidence) failed(batch int64, ids ...int64) (news bool) {
	if len(e.failing)+len(e.passed)+len(e.suspects) > mostRemembered {
		*e = newEvidence()
	}
	for _, id := range ids {
		// Of groups, only the latest counts as known, so that its sibling is news.
		f, failing := e.failing[id]
		known := failing && (f.alone || f.batch == e.latest)
		news = news || !known && !e.suspects[id]
	}
	if news {
		e.inARow++
	}
	e.latest = batch
	now := time.Now()
	for _, id := range ids {
		e.failing[id] = failure{batch, cmp.Or(e.failing[id].since, now), now, len(ids) == 1}
	}
	return news
}

// blames reports whether a message that has just failed by itself is at fault.
func (e *evidence) blames(id int64) bool {
	wasPassed := e.passed[id]
	delete(e.passed, id)
	if wasPassed && e.inARow < outageAfter {
		e.suspects[id] = true
	}
	return wasPassed || e.suspects[id] && e.inARow < outageAfter
}
