package batch

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sony/gobreaker/v2"
)

const (
	failuresToOpen = 3
	// mostRemembered bounds the ids that a breaker keeps.
	mostRemembered = 100_000
)

var errOldNews = errors.New("these messages have failed before")

// breakers are the workers' shared opinion of their sinks. A destination has one from its first failure on.
type breakers struct {
	pause time.Duration
	log   *slog.Logger

	mu            sync.Mutex
	byDestination map[string]*breaker
}

func (all *breakers) record(batch Batch, v verdict) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byDestination[batch.Destination] == nil && v.error != nil {
		all.byDestination[batch.Destination] = newBreaker(all.pause, all.log.With("destination", batch.Destination))
	}
	if b := all.byDestination[batch.Destination]; b != nil {
		b.record(batch, v)
	}
}

func (all *breakers) setsAside(batch Batch) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.byDestination[batch.Destination].setsAside(batch)
}

// tripped lists the destinations whose sinks seem to be down, and those of them that are due for a probe.
func (all *breakers) tripped() (down, toProbe []string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for destination, b := range all.byDestination {
		state := b.State()
		if state != gobreaker.StateClosed {
			down = append(down, destination)
		}
		if state == gobreaker.StateHalfOpen {
			toProbe = append(toProbe, destination)
		}
	}
	slices.Sort(down)
	slices.Sort(toProbe)
	return down, toProbe
}

// breaker watches one destination's sink. An error of unknown cause speaks against the sink only when
// it comes from messages that have not just failed; otherwise one bad message would look like an outage.
type breaker struct {
	*gobreaker.TwoStepCircuitBreaker[struct{}]
	// failing are the messages that have failed since the sink last worked, and whether alone.
	failing map[int64]bool
	// suspects failed alone, and then the sink worked for others.
	suspects map[int64]bool
	// asideOnce were handed back at their last failure.
	asideOnce map[int64]bool
}

func newBreaker(pause time.Duration, log *slog.Logger) *breaker {
	return &breaker{
		failing: map[int64]bool{}, suspects: map[int64]bool{}, asideOnce: map[int64]bool{},
		TwoStepCircuitBreaker: gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
			Timeout:     pause,
			ReadyToTrip: func(counts gobreaker.Counts) bool { return counts.ConsecutiveFailures >= failuresToOpen },
			IsExcluded:  func(err error) bool { return errors.Is(err, errOldNews) },
			OnStateChange: func(_ string, from, to gobreaker.State) {
				if from == gobreaker.StateClosed {
					log.Warn("the sink seems to be down; probing it until it works")
				} else if to == gobreaker.StateClosed {
					log.Info("the sink works again")
				}
			},
		}),
	}
}

func (b *breaker) record(batch Batch, v verdict) {
	done, err := b.Allow()
	if err != nil {
		return
	}
	switch {
	case v.error == nil || v.fault == messagesFault:
		if len(b.suspects) > mostRemembered {
			clear(b.suspects)
		}
		maps.DeleteFunc(b.failing, func(_ int64, alone bool) bool { return !alone })
		maps.Copy(b.suspects, b.failing)
		clear(b.failing)
		clear(b.asideOnce)
		done(nil)
	case v.fault == unknownFault && !b.isNews(batch):
		done(errOldNews)
	default:
		done(v.error)
	}
}

// isNews reports whether a failed batch shows more than the failures before it did. The two halves of a batch that has
// just failed are news when both fail, which one bad message cannot explain.
func (b *breaker) isNews(batch Batch) bool {
	news := false
	alone := len(batch.Messages) == 1
	for _, m := range batch.Messages {
		_, failed := b.failing[m.ID]
		news = news || !failed && !b.suspects[m.ID]
	}
	// Only the latest group counts as having failed, so that its sibling is news.
	maps.DeleteFunc(b.failing, func(_ int64, alone bool) bool { return !alone })
	for _, m := range batch.Messages {
		b.failing[m.ID] = alone
	}
	return news
}

// setsAside reports whether a lone message that has failed again should make way, instead of spending an attempt. Retries go
// first, so a sink that fails slowly would be tried on the same message until that died, and never on enough to open.
func (b *breaker) setsAside(batch Batch) bool {
	m := batch.Messages[0]
	if len(batch.Messages) > 1 || m.Attempt == 1 || b.suspects[m.ID] {
		return false
	}
	b.asideOnce[m.ID] = !b.asideOnce[m.ID]
	return b.asideOnce[m.ID]
}
