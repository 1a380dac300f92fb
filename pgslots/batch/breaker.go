package batch

import (
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/sony/gobreaker/v2"
)

var errOldNews = errors.New("these messages have failed before")

// breakers are the workers' shared opinion of their sinks. A destination has one from its first failure on.
type breakers struct {
	pause time.Duration
	log   *slog.Logger

	mu            sync.Mutex
	byDestination map[string]*breaker
}

// record learns from what a handler returned, and gives the messages that this shows to be at fault.
func (all *breakers) record(batch Batch, began time.Time, handlerErr error) (blamed map[int64]bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	byID, hasResults := errors.AsType[resultsByID](handlerErr)
	b := all.byDestination[batch.Destination]
	if b == nil && (handlerErr == nil || hasResults && len(byID.failed()) == 0) {
		return nil
	} else if b == nil {
		b = newBreaker(all.pause, all.log.With("destination", batch.Destination))
		all.byDestination[batch.Destination] = b
	}

	var signs []error
	if !hasResults {
		signs = append(signs, b.observe(batch.ID, began, handlerErr, batch.ids()...))
	}
	for _, m := range batch.Messages {
		if err, given := byID[m.ID]; given {
			signs = append(signs, b.observe(batch.ID, began, err, m.ID))
		}
	}
	if done, err := b.Allow(); err == nil {
		done(summary(signs))
	}
	// Nothing passes a failing message in an ordered destination, so nothing there can show whose fault it is.
	if batch.Ordered || !hasResults && len(batch.Messages) > 1 {
		return nil
	}
	blamed = map[int64]bool{}
	for _, r := range resultsOf(batch, handlerErr) {
		blamed[r.MessageID] = r.Err != nil && judge(r.Err).fault == unknownFault && b.blames(r.MessageID)
	}
	return blamed
}

// summary makes one sign of a batch's. A sink that answered for any message is working.
func summary(signs []error) error {
	if slices.Contains(signs, nil) {
		return nil
	} else if i := slices.IndexFunc(signs, func(sign error) bool { return !errors.Is(sign, errOldNews) }); i >= 0 {
		return signs[i]
	}
	return errOldNews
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
	evidence
}

func newBreaker(pause time.Duration, log *slog.Logger) *breaker {
	return &breaker{
		evidence: newEvidence(),
		TwoStepCircuitBreaker: gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
			Timeout:     pause,
			ReadyToTrip: func(counts gobreaker.Counts) bool { return counts.ConsecutiveFailures >= outageAfter },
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

// observe notes what became of some messages, and returns what it says against the sink.
func (b *breaker) observe(batch int64, began time.Time, err error, ids ...int64) error {
	if err == nil {
		b.succeeded(batch, began, ids...)
		return nil
	}
	switch fault := judge(err).fault; {
	case fault == sinkFault:
		b.inARow = outageAfter
	case fault != unknownFault:
		return nil
	case !b.failed(batch, ids...):
		return errOldNews
	}
	return err
}
