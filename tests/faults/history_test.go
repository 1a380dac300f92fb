package faults_test

import (
	"fmt"
	"slices"
	"sync"
	"time"
)

// span is a stretch of time. The server and all its clients share one clock.
type span struct{ From, To time.Time }

// visit is an admission. It came after Asked, and was held at least throughout the span.
type visit struct {
	span
	Asked  time.Time
	Weight int
	// Key is the client's, and a client is of one kind.
	Key  string
	kind string
}

// walks reports whether the visit had to go through that line.
func (v visit) walks(line string) bool {
	queue := kinds[v.kind].queue
	return line == queue || line == "total" && (queue == "app" || queue == "jobs") || line == "key "+v.Key && queue == "app" ||
		line == "server" && kinds[v.kind].role == "wide"
}

// reign is when a limit may have been in force. The last has no end.
type reign struct {
	span
	limit int
}

// history is what the clients reported and the lock table showed. Its checks claim only what those times prove.
type history struct {
	mu     sync.Mutex
	visits []visit
	reigns []reign
	// cuts are when a pause or a governor surely held the parent to less than its limit.
	cuts []reign
	// disabled is when the limits may have been off.
	disabled span
	waits    map[wait]*standing
	// longestLine is the most waiters that were seen in one line at once.
	longestLine int
	// sent has the acknowledged messages, by the kind of their sender.
	sent     map[string][]string
	faults   map[string]int
	failures []failure
	excuses  []excuse
}

func newHistory() *history {
	return &history{waits: map[wait]*standing{}, sent: map[string][]string{}, faults: map[string]int{}}
}

func (y *history) update(change func()) {
	y.mu.Lock()
	defer y.mu.Unlock()
	change()
}

// limited gives the visits that the limits applied to.
func (y *history) limited() []visit {
	return slices.DeleteFunc(slices.Clone(y.visits), func(v visit) bool { return v.Asked.Before(y.disabled.To) && v.From.After(y.disabled.From) })
}

// overLimit checks the parent, whose limit changes, and each queue and key, whose limits do not.
func (y *history) overLimit() []string {
	y.mu.Lock()
	defer y.mu.Unlock()
	slices.SortFunc(y.visits, func(a, b visit) int { return a.From.Compare(b.From) })
	walking := func(line string) []visit {
		return slices.DeleteFunc(y.limited(), func(v visit) bool { return !v.walks(line) })
	}
	total := walking("total")
	violations := overLimit("total", total, y.reigns)
	for _, cut := range y.cuts {
		within := slices.DeleteFunc(slices.Clone(total), func(v visit) bool { return v.Asked.Before(cut.From) || v.From.After(cut.To) })
		violations = append(violations, overLimit("total, while cut", within, []reign{{limit: cut.limit}})...)
	}
	for _, line := range []string{"jobs", "early", "rush", "mixed", "server", "key a", "key b", "key "} {
		violations = append(violations, overLimit(line, walking(line), []reign{{limit: fixedLimit}})...)
	}
	return violations
}

// overLimit looks at the start of each visit. The last of those then present came in after all had asked, and must
// have fitted a limit of that time.
func overLimit(line string, visits []visit, reigns []reign) (violations []string) {
	var present []visit
	for _, v := range visits {
		present = append(slices.DeleteFunc(present, func(p visit) bool { return !p.To.After(v.From) }), v)
		weight, limit := 0, 0
		for _, p := range present {
			weight += p.Weight
		}
		lastAsked := slices.MaxFunc(present, func(a, b visit) int { return a.Asked.Compare(b.Asked) }).Asked
		for _, r := range reigns {
			if r.From.Before(v.From) && (r.To.IsZero() || r.To.After(lastAsked)) {
				limit = max(limit, r.limit)
			}
		}
		if weight > limit {
			violations = append(violations, fmt.Sprintf("%s: weight %d under a limit of %d: %+v", line, weight, limit, present))
		}
	}
	return violations
}

// outOfOrder finds visits that were asked for and admitted while someone else stood in one of their lines throughout.
// That is arrival order within a key, and turns between keys and between queues.
func (y *history) outOfOrder() (violations []string) {
	y.mu.Lock()
	defer y.mu.Unlock()
	visits := y.limited()
	slices.SortFunc(visits, func(a, b visit) int { return a.Asked.Compare(b.Asked) })
	for waiter, stood := range y.waits {
		for _, waited := range stood.stretches {
			first, _ := slices.BinarySearchFunc(visits, waited.From, func(v visit, t time.Time) int { return v.Asked.Compare(t) })
			for i := first; i < len(visits) && visits[i].Asked.Before(waited.To); i++ {
				if visits[i].From.Before(waited.To) && visits[i].walks(waiter.Line) {
					violations = append(violations, fmt.Sprintf("%+v passed %+v, in line %+v", visits[i], waiter, waited))
				}
			}
		}
	}
	return violations
}
