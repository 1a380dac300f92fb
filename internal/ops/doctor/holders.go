package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/blocking"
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

// blockedHolders does not wait for them to be old, since a pile-up stops a queue at once. It passes over statements that
// have only just begun, because brief waits for rows are normal.
func (e *exam) blockedHolders(ctx context.Context) error {
	sessions, err := blocking.OfHolders(ctx, e.conn, e.status.Tickets)
	blocked := map[string][]blocking.Session{}
	for _, s := range sessions {
		if len(s.BlockedBy) > 0 && e.status.Time.Sub(s.QuerySince) >= min(e.tooLong, time.Second) {
			blocked[s.Queue] = append(blocked[s.Queue], s)
		}
	}
	for _, q := range e.status.Queues {
		var pids []int
		for _, s := range blocked[q.Name] {
			pids = append(pids, s.PID)
		}
		if pids != nil {
			e.report(faultIf(q.Waiting > 0), `End one of those with pg_cancel_backend() or pg_terminate_backend(). "pgslots guard" cancels a waiting schema change by itself.`,
				"holders %s of queue %q wait for a lock, while %d wait for a slot; the oldest is %s", some(pids), q.Name, q.Waiting, e.chain(blocked[q.Name][0], sessions))
		}
	}
	return err
}

// chain follows the oldest blocker of each session, for a few steps. A deadlock has no end.
func (e *exam) chain(s blocking.Session, sessions []blocking.Session) (text string) {
	const few = 4
	for step := range few {
		next := slices.IndexFunc(sessions, func(other blocking.Session) bool { return slices.Contains(s.BlockedBy, other.PID) })
		if next < 0 {
			break
		}
		if s = sessions[next]; step > 0 {
			text += ", which is "
		}
		if text += "blocked by " + s.Describe(e.status.Time); s.Query != "" {
			text += " (" + display.Excerpt(s.Query, 60) + ")"
		}
	}
	return cmp.Or(text, "free again")
}
