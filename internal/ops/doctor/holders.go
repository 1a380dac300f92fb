package doctor

import (
	"context"
	"fmt"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/pgslots"
)

// oldHolders only warns, since long work may be what a queue is for. Those idle for long are idleHolders'.
func (e *exam) oldHolders(context.Context) error {
	old := map[string][]string{}
	oldest := map[string]pgslots.Ticket{}
	for _, t := range e.status.Tickets {
		if t.State != pgslots.TicketActive || t.PID == 0 || !e.isOld(t.Since) || e.isOld(t.IdleSince) {
			continue
		}
		if old[t.Queue] = append(old[t.Queue], fmt.Sprint(t.PID)); len(old[t.Queue]) == 1 {
			oldest[t.Queue] = t
		}
	}
	for _, q := range e.status.Queues {
		if t, found := oldest[q.Name]; found {
			e.report(Warning, fmt.Sprintf(`If they are runaways, run "pgslots evict --older-than %s --queue QUEUE", or let "pgslots govern --max-hold" end them.`, display.Timeout(e.tooLong)),
				"holders %s of queue %q are busy and have held for over %s, while %d wait; the oldest, of role %q, for %s: %s",
				some(old[q.Name]), q.Name, display.Timeout(e.tooLong), q.Waiting, t.Role, display.Age(t.Since, e.status.Time), display.Excerpt(t.Query, 60))
		}
	}
	return nil
}
