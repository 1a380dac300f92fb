package rule

import (
	"math"
	"time"
)

// failure remembers the limit that was last too high, so that it is tried more and more rarely. Otherwise the tail
// latency would be that of the tries.
type failure struct {
	// limit is 0 for none.
	limit float64
	// repeats counts the tries that have failed near it.
	repeats        int
	began, nextTry time.Time
	// usual is the pressure that was seen at usualAt, a limit just below.
	usual   float64
	usualAt float64
}

func (f *failure) isNear(limit float64) bool {
	return f.limit > 0 && (math.Abs(limit-f.limit) <= f.limit/8 || below(f.limit) <= limit && limit <= above(f.limit))
}

// note records a cut from that limit. raised is when it was raised to it, or zero if it was reached by a cut.
func (f *failure) note(now time.Time, limit float64, raised time.Time) {
	if !f.isNear(limit) {
		*f = failure{}
	} else if !raised.IsZero() {
		f.repeats++
	}
	f.limit, f.began = limit, now.Add(-shortestDwell)
	f.ended(now)
}

// ended spaces the tries by what the last one cost, which is long where the work is long.
func (f *failure) ended(now time.Time) {
	f.nextTry = now.Add(now.Sub(f.began) * (4 << min(f.repeats, 3)))
}

// compare forgets the failure once the server has clearly more room than it had then.
func (f *failure) compare(limit, pressure float64, observed time.Duration) {
	switch {
	case f.limit == 0 || observed < closeDwell:
	case limit != f.usualAt || f.usual == 0:
		f.usual, f.usualAt = pressure, limit
	case pressure < 0.7*f.usual:
		*f = failure{}
	}
}

// permit says how far a raise from one limit to another may go.
func (f *failure) permit(now time.Time, from, to float64) float64 {
	switch {
	case from > f.limit && !f.isNear(from):
		*f = failure{}
	case to < f.limit:
	case above(from) < f.limit:
		return below(f.limit)
	case now.Before(f.nextTry):
		return from
	case f.limit > 0:
		return above(from)
	}
	return to
}
