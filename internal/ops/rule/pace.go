package rule

import "time"

const (
	// window is how long a paced slot is on offer. The first in line looks for one at least every tenth of a second.
	window      = 200 * time.Millisecond
	longestRest = 10 * time.Second
)

// Pacer gives a slot out for a share of the time. It offers the slot, waits for whoever took it to finish, and then rests in
// proportion to all that, so that long transactions get their share and no more.
type Pacer struct {
	// Share is 1 or 0 while there is nothing to pace.
	Share float64
	// Timeout is how long a caller will wait, or 0 for ever. No rest takes more than half of that.
	Timeout time.Duration

	opened time.Time
	// resting says that the queue has emptied since the window closed. busy is how long after opened it last did.
	resting bool
	busy    time.Duration
}

// Step says whether the slot is on offer, and for how long at most that stays so. isEmpty says that nobody holds a slot or can
// get one.
func (p *Pacer) Step(now time.Time, isEmpty bool) (open bool, lasts time.Duration) {
	if !p.isPacing() {
		p.opened, p.resting, p.busy = time.Time{}, false, 0
		return true, longestRest
	}
	if p.opened.IsZero() || p.resting && now.Sub(p.opened) >= p.Cycle() {
		p.opened, p.resting = now, false
	}
	elapsed := now.Sub(p.opened)
	switch {
	case elapsed < window:
		return true, window - elapsed
	case p.resting:
	case isEmpty:
		p.resting, p.busy = true, elapsed
	default:
		return false, longestRest
	}
	return false, p.Cycle() - elapsed
}

// Cycle is the time from one offer to the next, or 0 while there is nothing to pace.
func (p *Pacer) Cycle() time.Duration {
	if !p.isPacing() {
		return 0
	}
	busy := max(p.busy, window)
	rest := min(time.Duration(float64(busy)*(1/p.Share-1)), longestRest)
	if p.Timeout > 0 {
		rest = min(rest, p.Timeout/2)
	}
	return busy + rest
}

func (p *Pacer) isPacing() bool { return p.Share > 0 && p.Share < 1 }
