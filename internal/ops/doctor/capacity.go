package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// safeWaiters is how many waiters' deadlock checks a server takes without a stall.
const safeWaiters = 256

// worstCase is how many connections the queues can occupy, and which of them have no bound of their own.
func (e *exam) worstCase() (holders, waiters int, unbounded []string) {
	connections := map[string]int{}
	for _, l := range e.logins {
		if connections[l.queue] += l.connections; l.connections < 0 {
			connections[l.queue] += e.server.maxConnections + 1
		}
	}
	// A parent's bounds hold for its children together.
	type load struct{ holding, waiting int }
	families, open := map[string]load{}, map[string][]string{}
	limiting := e.limiting()
	for _, q := range limiting {
		sessions := min(connections[q.Name], e.server.maxConnections)
		own := load{holding: within(sessions, q.ActiveLimit), waiting: within(sessions-min(max(q.ActiveLimit, 0), sessions), q.MaxWaiting)}
		family := cmp.Or(q.Parent, q.Name)
		if q.MaxWaiting == pgslots.Unlimited && sessions == e.server.maxConnections {
			open[family] = append(open[family], q.Name)
		}
		families[family] = load{families[family].holding + own.holding, families[family].waiting + own.waiting}
	}
	for _, q := range limiting {
		if total, isParent := families[q.Name]; isParent {
			families[q.Name] = load{within(total.holding, q.ActiveLimit), within(total.waiting, q.MaxWaiting)}
			if q.MaxWaiting != pgslots.Unlimited {
				delete(open, q.Name)
			}
		}
	}
	for family, total := range families {
		holders, waiters, unbounded = holders+total.holding, waiters+total.waiting, append(unbounded, open[family]...)
	}
	slices.Sort(unbounded)
	return min(holders, e.server.maxConnections), min(waiters, e.server.maxConnections), unbounded
}

func within(count, bound int) int {
	if bound == pgslots.Unlimited {
		return count
	}
	return min(count, bound)
}

func (e *exam) connections(context.Context) error {
	holders, waiters, unbounded := e.worstCase()
	const cure = "Set or lower --max-waiting on the queues, or a CONNECTION LIMIT on each role that logs in to use them."
	switch usable := e.server.maxConnections - e.server.reservedConnections; {
	case unbounded != nil:
		e.report(Fault, cure, "nothing bounds the waiters of %s, so they can use all %d connections", some(unbounded), usable)
	case holders+waiters >= usable && waiters > 0:
		e.report(Fault, cure, "%d holders and %d waiters are allowed, and would use all %d connections", holders, waiters, usable)
	}
	return nil
}

func (e *exam) lockTable(context.Context) error {
	holders, waiters, _ := e.worstCase()
	entries := 3*holders + 4*waiters
	if slices.ContainsFunc(e.limiting(), func(q pgslots.Queue) bool { return q.KeyFrom != "" || q.Parent != "" }) {
		entries += 8 * (holders + waiters) // The other lines, and the key's spelling.
	}
	for _, q := range e.limiting() {
		entries += max(q.ActiveLimit, 0) // By weight, one holder can take them all.
	}
	// Tables and indexes need their share.
	if s := e.server; entries > s.lockTable/2 {
		e.report(faultIf(entries > s.lockTable),
			fmt.Sprintf("Lower the limits, or raise max_locks_per_transaction to %d and restart.", 2*entries*s.locksPerTransaction/s.lockTable+1),
			"full queues would take %d entries of a lock table made for %d", entries, s.lockTable)
	}
	return nil
}

func (e *exam) deadlockTimeout(context.Context) error {
	if e.server.ownerSetsDeadlockTimeout {
		return nil
	}
	cure := "Have a superuser own pgslots."
	if e.server.version >= 15 {
		cure = "As a superuser: GRANT SET ON PARAMETER deadlock_timeout TO " + pgx.Identifier{e.server.owner}.Sanitize() + "."
	}
	_, waiters, _ := e.worstCase()
	if waiters > safeWaiters {
		e.report(Fault, fmt.Sprintf("%s Or allow at most %d waiters.", cure, safeWaiters),
			"role %q may not raise deadlock_timeout, so the deadlock checks of up to %d waiters can stall the server", e.server.owner, waiters)
	} else {
		e.report(Warning, cure, "role %q may not raise deadlock_timeout, which is harmless up to %d waiters; %d are allowed", e.server.owner, safeWaiters, waiters)
	}
	return nil
}
