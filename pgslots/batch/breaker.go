package batch

import (
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"
)

const (
	// longestRest is how many times its first length a failing destination's rest may grow.
	longestRest = 32
	// costlyFailure is how long a failure must take to earn a rest whether or not the sink is down.
	costlyFailure = time.Second
)

var errOldNews = errors.New("these messages have failed before")

// breakers are the workers' shared opinion of their sinks. A destination has one from its first failure on.
type breakers struct {
	firstRest time.Duration
	log       *slog.Logger

	mu            sync.Mutex
	byDestination map[string]*breaker
	// room is how many more workers the failing destinations may use.
	room int
	// lastUntil is the time until which they get only what the others leave.
	lastUntil time.Time
	// probesFirst alternates, so that neither kind of failing destination starves the other.
	probesFirst bool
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
		b = &breaker{evidence: newEvidence()}
		all.byDestination[batch.Destination] = b
	}

	var signs []error
	if !hasResults {
		signs = append(signs, b.observe(batch.ID, began, handlerErr, batch.ids()...))
	}
	for _, m := range batch.Messages {
		// The sink never saw one that expired.
		if err, given := byID[m.ID]; given && !errors.Is(err, errExpired) {
			signs = append(signs, b.observe(batch.ID, began, err, m.ID))
		}
	}
	if len(signs) > 0 {
		all.judgeSink(batch.Destination, summary(signs), time.Since(began))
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

func (all *breakers) judgeSink(destination string, sign error, took time.Duration) {
	b, news := all.byDestination[destination], !errors.Is(sign, errOldNews)
	if sign == nil {
		if b.isDown() {
			all.log.Info("the sink works again", "destination", destination)
		}
		b.failures, b.rest, b.restsUntil = 0, 0, time.Time{}
		return
	}
	if news {
		if b.failures++; b.failures == outageAfter {
			all.log.Warn("the sink seems to be down; probing it until it works", "destination", destination)
		}
	}
	if news && b.isDown() || b.failures > 0 && took >= costlyFailure {
		b.rest = min(max(2*b.rest, all.firstRest), longestRest*all.firstRest)
		b.restsUntil = time.Now().Add(b.rest)
	}
}

func (all *breakers) isFailing(destination string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	b := all.byDestination[destination]
	return b != nil && b.failures > 0
}

// source is some destinations to claim from.
type source struct {
	destinations []string
	failing      bool
	// maxCount is 1 for a probe, so that a bad message among many cannot make a sink look down.
	maxCount int
}

// sources divides the destinations that keys stand for by their health, in the order in which to try them.
func (all *breakers) sources(keys []string) []source {
	all.mu.Lock()
	defer all.mu.Unlock()
	var failing []string
	now, doubted, down := time.Now(), source{failing: true}, source{failing: true, maxCount: 1}
	for destination, b := range all.byDestination {
		if b.failures > 0 {
			failing = append(failing, destination)
		}
		switch {
		case b.failures == 0 || now.Before(b.restsUntil):
		case b.isDown():
			down.destinations = append(down.destinations, destination)
		default:
			doubted.destinations = append(doubted.destinations, destination)
		}
	}
	slices.Sort(failing)
	sick, healthy := []source{doubted, down}, source{destinations: without(keys, failing)}
	if all.probesFirst {
		slices.Reverse(sick)
	}
	if now.Before(all.lastUntil) {
		return slices.Insert(sick, 0, healthy)
	}
	return append(sick, healthy)
}

// enter takes one of the workers that failing destinations may use, and returns nil if there is none. Where the healthy
// destinations have work for everyone, leave lets them go first for three times as long as the worker was away.
func (all *breakers) enter(s source) (leave func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.room == 0 {
		return nil
	}
	all.room--
	all.probesFirst = s.maxCount == 0
	entered := time.Now()
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		all.room++
		all.lastUntil = time.Now().Add(min(max(3*time.Since(entered), all.firstRest/10), longestRest*all.firstRest))
	}
}

// breaker watches one destination's sink. An error of unknown cause speaks against the sink only when
// it comes from messages that have not just failed; otherwise one bad message would look like an outage.
type breaker struct {
	evidence
	// failures counts the signs against the sink since it last worked. With any, the destination is failing.
	failures   int
	rest       time.Duration
	restsUntil time.Time
}

func (b *breaker) isDown() bool { return b.failures >= outageAfter }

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
