package proxy

import (
	"sync"
	"time"
)

const (
	// slowAfter is how long a statement may run with no slot before its like counts as work.
	slowAfter = time.Second
	maxShapes = 4096
)

// account is who a client is to the server.
type account struct{ database, role string }

type shape struct {
	account
	hash uint64
}

// slowShapes remembers the latest statements that looked harmless, and were not.
type slowShapes struct {
	mu      sync.RWMutex
	members map[shape]bool
	order   []shape
}

func (s *slowShapes) has(candidate shape) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.members[candidate]
}

func (s *slowShapes) add(slow shape) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members[slow] {
		return
	}
	if len(s.order) == maxShapes {
		delete(s.members, s.order[0])
		s.order = s.order[1:]
	}
	s.members[slow], s.order = true, append(s.order, slow)
}

// learnFrom takes statements that have ended, in whatever way. The caller holds mu.
func (s *session) learnFrom(steps ...step) {
	for _, done := range steps {
		if done.Shape != 0 && !s.state.admitted() && time.Since(done.sent) > slowAfter {
			s.proxy.slow.add(shape{s.hello.account(), done.Shape})
		}
	}
}
