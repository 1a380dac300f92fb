package govern

import (
	"context"
	"time"

	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/evict"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// cancelGrace is how long a cancelled holder gets to go by itself.
const cancelGrace = 2 * time.Second

// endRunaways ends the holders that are older than MaxHold while anyone waits. In a pause that would help nobody.
func (g *governor) endRunaways(ctx context.Context, o *office, q *census.Queue, now time.Time) {
	cancelled, refused := map[census.Identity]time.Time{}, map[census.Identity]bool{}
	defer func() { o.cancelled, o.refused = cancelled, refused }()
	if len(q.Waiters) == 0 || q.Paused {
		return
	}
	for _, t := range q.Holders {
		id, age := t.Identity(), now.Sub(t.Since).Round(time.Millisecond)
		if age < g.MaxHold || t.PID == 0 {
			continue
		}
		manner, message := evict.Cancel, "cancelled a holder that is too old"
		first, again := o.cancelled[id]
		if again {
			cancelled[id], manner, message = first, evict.Disconnect, "disconnected a holder that stayed after a cancel"
		}
		if refused[id] = o.refused[id]; refused[id] || again && now.Sub(first) < cancelGrace {
			continue
		}
		found, err := evict.End(ctx, o.conn, t, manner)
		if err != nil {
			refused[id] = pgcall.SQLState(err) == "42501"
			g.log.Warn("cannot end a holder that is too old", "pid", t.PID, "role", t.Role, "error", err)
		} else if found {
			cancelled[id] = now
			// Not its statement, which the log's readers may have no right to see.
			g.log.Warn(message, "pid", t.PID, "role", t.Role, "application", t.Application, "held", age, "waiting", len(q.Waiters))
			g.metrics.noteEviction(manner)
		}
	}
}
