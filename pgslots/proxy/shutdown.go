package proxy

import (
	"context"
	"maps"
	"slices"
	"time"
)

const (
	// quietTime is how long a connection must have been unused before a proxy that has a successor closes it. Pools check one
	// that has been idle for so long before they use it.
	quietTime      = time.Second
	lingerInterval = 10 * time.Millisecond
)

// linger goes on serving the clients of a proxy that has given its port to another, since closing a busy connection can fail a
// request that is on its way. It returns when none is left, or after half of the time for the shutdown.
func (p *proxy) linger() {
	ctx, cancel := context.WithTimeout(p.living, p.ShutdownTimeout/2)
	defer cancel()
	activity := map[*session]uint64{}
	for looked := uptime() - quietTime; p.handling.Load() > 0 && ctx.Err() == nil; time.Sleep(lingerInterval) {
		if uptime()-looked < quietTime {
			continue
		}
		looked = uptime()
		p.mu.Lock()
		sessions := slices.Collect(maps.Values(p.sessions))
		p.mu.Unlock()
		for _, s := range sessions {
			s.mu.Lock()
			before, known := activity[s]
			quiet := known && before == s.exchange.readies && s.state != loggingIn && s.losesNothing()
			activity[s] = s.exchange.readies
			s.mu.Unlock()
			if quiet {
				s.end(errShutdown)
			}
		}
	}
}

// giveWay leaves the ports to any other proxy that has them, and says whether there is one. It looks once a second at most,
// since a look drops the connections that have yet to be accepted.
func (p *proxy) giveWay() bool {
	p.mu.Lock()
	due := time.Since(p.gaveWay) >= time.Second
	if due {
		p.gaveWay = time.Now()
	}
	p.mu.Unlock()
	if !due {
		return false
	}
	p.metricsPort.giveWay()
	return p.port.giveWay()
}

// checkShutdown gives an error if the proxy is draining, and the client would lose nothing but its connection. It needs mu.
func (s *session) checkShutdown() error {
	if s.proxy.draining.Err() != nil && s.losesNothing() {
		return errShutdown
	}
	return nil
}

func (s *session) losesNothing() bool {
	if s.state == replicating || s.state.busy() || s.state.admitted() {
		return false
	}
	return s.state == loggingIn || s.exchange.answeredAll() && !s.tx.explicit && !s.tx.worked && len(s.tx.steps) == 0
}
