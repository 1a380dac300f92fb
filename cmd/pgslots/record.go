package main

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/internal/ops/guard"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/internal/ops/monitor"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/govern"
)

// relayEvents is for a process with no monitor to write them. stop writes the last ones.
func (h *host) relayEvents(ctx context.Context, cmd *cli.Command) (stop func(), err error) {
	pool, err := openPool(ctx, cmd, 1, monitorConfig)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var relaying sync.WaitGroup
	relaying.Go(func() { monitor.Relay(ctx, h.history, pool, h.logger) })
	return func() { cancel(); relaying.Wait(); pool.Close() }, nil
}

func (h *host) recordChange(c govern.Change) {
	h.history.Event(history.Event{Kind: history.Governor, Queue: c.Queue, Message: fmt.Sprintf("changed the limit from %.4g to %.4g: %s", c.From, c.To, c.Reason)})
}

func (h *host) recordRunaway(r govern.Runaway) {
	action := "cancelled"
	if r.Disconnected {
		action = "disconnected"
	}
	h.history.Event(history.Event{Kind: history.Runaway, Queue: r.Queue, Role: r.Role, Query: r.Query,
		Message: fmt.Sprintf("%s pid %d of %s, which had held a slot for %s", action, r.PID, roleAndKey(r.Role, r.Key), display.Milliseconds(r.Held.Milliseconds()))})
}

func (h *host) recordCancel(_ context.Context, c guard.Cancel) {
	const few = 3
	var sessions, statements []string
	for _, s := range c.InTheWay[:min(len(c.InTheWay), few)] {
		sessions, statements = append(sessions, s.Describe(c.Time)), append(statements, s.Name()+": "+s.Activity())
	}
	if len(c.InTheWay) > few {
		sessions = append(sessions, fmt.Sprint(len(c.InTheWay)-few, " more"))
	}
	message := fmt.Sprintf("cancelled a statement of pid %d of role %s, which waited for %s while %d stood behind it", c.Change.PID, c.Change.Role, c.Table, c.Behind)
	if sessions != nil {
		message += "; in its way: " + strings.Join(sessions, "; ")
	}
	h.history.Event(history.Event{Kind: history.Guard, Message: message, Role: c.Change.Role, Query: c.Change.Query, InTheWay: strings.Join(statements, "\n")})
}

// recordSlow and recordDelay leave out the proxy's other databases, which have histories of their own.
func (h *host) recordSlow(s hosted.Statement, took time.Duration) {
	if s.Database == h.latencies.database {
		h.history.Event(history.Event{Kind: history.Slow, Queue: s.Queue, Role: s.Role, Query: s.Outline,
			Message: fmt.Sprintf("a shape of %s became slow: it took %s", roleAndKey(s.Role, s.Key), display.Milliseconds(took.Milliseconds()))})
	}
}

func (h *host) recordDelay(s hosted.Statement, wait pgslots.Wait) {
	if s.Database == h.latencies.database {
		h.history.Count(history.Delay{Queue: s.Queue, Key: s.Key, Role: s.Role, Outline: s.Outline, Shape: s.Shape, PID: s.PID, Waited: wait.Duration, Outcome: wait.Outcome})
	}
}

func roleAndKey(role, key string) string {
	if key == "" {
		return "role " + role
	}
	return fmt.Sprintf("role %s and key %.100s", role, key)
}
