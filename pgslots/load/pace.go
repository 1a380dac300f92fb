package load

import (
	"sync"
	"time"
)

const (
	// quickLoad is the time, spent in levels of several queries, below which more lanes cost more to open than they can save.
	quickLoad = 2 * time.Millisecond
	// repeatableLoad is the whole time below which a load is cheap to run again.
	repeatableLoad = 20 * time.Millisecond
	// trustedCredit is the credit from which a plan runs on one lane.
	trustedCredit = 16
	// mostPaces bounds what is remembered of plans, some of which are never seen again.
	mostPaces = 4096
	// waryLoads is how many loads keep their transaction for a closer look, after one needed it.
	waryLoads = 10_000
)

// pace learns whether a plan's loads are too quick to gain from lanes. A quick one earns 1, and any other costs its
// milliseconds, so that a plan that is sometimes slow keeps its lanes.
type pace struct {
	mu     sync.Mutex
	credit int64
	wary   int
	// repeatable is said of the last load.
	repeatable bool
}

// paces goes by a plan's queries, so that a plan that is built anew for each load learns too.
var paces struct {
	sync.Mutex
	byShape map[uint64]*pace
}

func paceOf(s shape) *pace {
	paces.Lock()
	defer paces.Unlock()
	p := paces.byShape[s.hash]
	if p == nil {
		if paces.byShape == nil || len(paces.byShape) >= mostPaces {
			paces.byShape = map[uint64]*pace{}
		}
		p = new(pace)
		paces.byShape[s.hash] = p
	}
	return p
}

func (p *pace) record(whole, wide time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.repeatable = whole < repeatableLoad
	if wide < quickLoad {
		p.credit = min(p.credit+1, 2*trustedCredit)
	} else {
		p.credit = max(p.credit-wide.Milliseconds(), -1000)
	}
}

func (p *pace) isQuick() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.credit >= trustedCredit
}

// mayEndEarly reports whether a load may end its transaction before it knows that no table has changed. If one may have,
// it has to run again.
func (p *pace) mayEndEarly() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wary = max(p.wary-1, 0)
	return p.wary == 0 && p.repeatable && p.credit >= trustedCredit
}

func (p *pace) becomeWary() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wary = waryLoads
}
