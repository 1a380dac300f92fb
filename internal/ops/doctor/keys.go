package doctor

import (
	"context"

	"github.com/pgslots/pgslots/pgslots"
)

// keys finds the set-ups in which keys do not keep tenants apart.
func (e *exam) keys(context.Context) error {
	waiting, named := map[string]int{}, map[string]bool{}
	for _, t := range e.status.Tickets {
		if t.State == pgslots.TicketWaiting {
			waiting[t.Queue]++
		}
		named[t.Queue] = named[t.Queue] || t.Key != ""
	}
	for _, q := range e.limiting() {
		if q.KeyFrom == "" {
			continue
		}
		if q.MaxWaiting > 0 && within(q.MaxWaiting, q.KeyMaxWaiting) == q.MaxWaiting {
			e.report(Warning, "Set --key-max-waiting well below --max-waiting.",
				"one key can fill all %d waiting places of queue %q, and the other keys are then refused", q.MaxWaiting, q.Name)
		}
		if waiting[q.Name] > 1 && !named[q.Name] {
			e.report(Warning, "Set it before the acquire, or correct --key-from.",
				"none of the callers of queue %q has set %s, so they all share one key", q.Name, q.KeyFrom)
		}
	}
	return nil
}
