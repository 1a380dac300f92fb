package load

import (
	"sync"
	"time"
)

const (
	// quickLoad is the time below which more lanes cost more to open than they can save.
	quickLoad = 2 * time.Millisecond
	// trustedCredit is the credit from which a plan runs on one lane.
	trustedCredit = 16
)

// pace learns whether a plan's loads are too quick to gain from lanes. A quick one earns 1, and any other costs its
// milliseconds, so that a plan that is sometimes slow keeps its lanes.
type pace struct {
	mu     sync.Mutex
	credit int64
}

func (p *pace) record(took time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if took < quickLoad {
		p.credit = min(p.credit+1, 2*trustedCredit)
	} else {
		p.credit = max(p.credit-took.Milliseconds(), -1000)
	}
}

func (p *pace) isQuick() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.credit >= trustedCredit
}
