package govern

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/rule"
)

// tick is the time between two looks at the queue, unless a look is costly.
const tick = 250 * time.Millisecond

type governor struct {
	Config
	connection *pgx.ConnConfig
	log        *slog.Logger
	metrics    *metrics
	sensors    []*sensor
	// readings guards the signals, which the sensors write and the rule reads.
	readings sync.Mutex
	// The rule outlasts a connection, so that a governor that comes back does not start from the top.
	rule rule.Rule
	// state is the last message about what the governor is doing.
	state string
}

// report logs a state when it is entered, and not again while it lasts.
func (g *governor) report(level slog.Level, state string, args ...any) {
	if state != g.state {
		g.state = state
		g.log.Log(context.Background(), level, state, args...)
	}
}

// serve stands by and governs on one connection, until that fails.
func (g *governor) serve(ctx context.Context) error {
	// The server ends a session that falls silent, so a governor that hangs or is cut off withholds nothing for long.
	conn, err := g.connect(ctx, fmt.Sprintf("SET idle_session_timeout = %d; SET statement_timeout = %[1]d; SET lock_timeout = 0; "+pinSearchPath,
		answerTimeout.Milliseconds()))
	if err != nil {
		return err
	}
	defer interrupt.Close(ctx, conn.PgConn())
	for pause := time.Duration(0); interrupt.Sleep(ctx, pause); pause = 2 * tick {
		o, err := g.takeOffice(ctx, conn)
		if err == nil && o != nil {
			err = g.govern(ctx, o)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// governable returns the queue, or logs why it cannot be governed now.
func (g *governor) governable(now census.Census) *census.Queue {
	q, err := now.Queue(g.Queue)
	switch {
	case err != nil:
		g.report(slog.LevelWarn, "standing by, because the queue does not exist")
	case !now.Enabled:
		g.report(slog.LevelWarn, "standing by, because queuing is off")
	case q.Observe:
		g.report(slog.LevelWarn, "standing by, because the queue is only observed")
	case q.Limit < 0 || q.Limit > largestLimit:
		g.report(slog.LevelWarn, fmt.Sprintf("standing by, because the queue has no limit of at most %d", largestLimit))
	default:
		return q
	}
	return nil
}

// takeOffice returns nil if the governor must stand by.
func (g *governor) takeOffice(ctx context.Context, conn *pgx.Conn) (*office, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	now, err := census.ReadQueues(ctx, conn)
	if err != nil {
		return nil, err
	}
	q := g.governable(now)
	if q == nil {
		return nil, nil
	}
	var won bool
	if err := conn.QueryRow(ctx, "SELECT pgslots._take_office($1)", q.ID).Scan(&won); err != nil {
		return nil, err
	}
	if !won {
		g.report(slog.LevelInfo, "standing by, because another governor has the queue")
		return nil, nil
	}
	g.report(slog.LevelInfo, "governing", "floor", g.rule.Floor, "configured_limit", q.Limit)
	return &office{conn: conn, queueID: q.ID, runaways: map[census.Identity]runaway{}}, nil
}

// govern returns nil when it has left office, because the queue can no longer be governed.
func (g *governor) govern(ctx context.Context, o *office) error {
	defer g.metrics.standBy()
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for _, s := range g.sensors {
		watching.Go(func() { g.watch(ctx, s) })
	}
	for {
		if inOffice, err := g.turn(ctx, o); !inOffice || err != nil {
			return err
		}
	}
}

// turn looks at the queue, decides, and withholds until the next look is due.
func (g *governor) turn(ctx context.Context, o *office) (inOffice bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	started := time.Now()
	now, err := census.Read(ctx, o.conn)
	if err != nil {
		return false, err
	}
	next := started.Add(min(max(tick, 20*time.Since(started)), 4*tick))
	q := g.governable(now)
	if q == nil || q.ID != o.queueID {
		return false, o.leave(ctx)
	}

	decision, former := g.decide(now, q, o.pacer.Cycle()), o.allowed
	if err := o.allow(ctx, q.Limit, decision); err != nil {
		return false, err
	}
	change := Change{Queue: g.Queue, From: float64(q.Limit), To: decision.Level(), Reason: decision.Reason}
	if former != nil {
		change.From = former.Level()
	}
	g.publish(change)
	if g.MaxHold > 0 {
		q.EffectiveLimit = decision.Limit
		g.endRunaways(ctx, o, q, now.Prospects(), now.Time)
	}
	return true, o.withholdUntil(ctx, next)
}

func (g *governor) publish(change Change) {
	g.metrics.noteLimit(change.From, change.To)
	if change.From == change.To {
		return
	}
	g.log.Info("changed the limit", "from", change.From, "to", change.To, "reason", change.Reason)
	if g.OnChange != nil {
		g.OnChange(change)
	}
}

func (g *governor) decide(now census.Census, q *census.Queue, cycle time.Duration) rule.Decision {
	// Not the announced limit, which may have been lifted for the very waiter who is to be judged.
	q.EffectiveLimit = min(g.rule.Limit, q.Limit)
	load := rule.Load{Ceiling: q.Limit, Active: q.Active, HeadWeight: headWeight(q, now.Prospects()), Cycle: cycle}
	if len(q.Holders) > 0 {
		load.HolderAge = now.Time.Sub(q.Holders[len(q.Holders)/2].Since)
	}
	g.readings.Lock()
	defer g.readings.Unlock()
	for _, s := range g.rule.Signals {
		g.metrics.noteSignal(s)
	}
	return g.rule.Step(time.Now(), load)
}

// headWeight is the most that a first in line asks for; a parent has one in each child. A waiter counts only if this queue's
// limit is what it waits for.
func headWeight(q *census.Queue, prospects map[*census.Ticket]census.Prospect) (weight int) {
	counted := map[string]bool{}
	for _, w := range q.Waiters {
		if p := prospects[w]; !p.Stopped && (p.Line == nil || p.Line.Queue == q) && !counted[w.Queue] {
			weight, counted[w.Queue] = max(weight, w.Weight), true
		}
	}
	return weight
}
