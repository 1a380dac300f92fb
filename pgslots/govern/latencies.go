package govern

import (
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// sampleSize is how many times are kept from one pause of the sensor, so that heavy traffic costs no more than light.
	sampleSize = 4
	// longestSilence is how long the probe waits for real work before it stands in.
	longestSilence = 2 * time.Second
)

// Latencies carries the times of the work that a governor protects. The zero value is ready, and serves one governor.
type Latencies struct {
	mu     sync.Mutex
	sample []time.Duration
	// seen counts the times of which sample is a fair pick.
	seen int
}

// Observe notes how long one request took. Any goroutine may call it, at any rate, also while no governor runs.
func (l *Latencies) Observe(took time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.seen++; len(l.sample) < sampleSize {
		l.sample = append(l.sample, took)
	} else if i := rand.N(l.seen); i < sampleSize { //nolint:gosec // no secret
		l.sample[i] = took
	}
}

// take gives a sample of the times since it was last called.
func (l *Latencies) take() (sample []time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	sample, l.sample, l.seen = l.sample, nil, 0
	return sample
}
