package doctor

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots"
)

// safeWaiters is how many waiters' deadlock checks a server takes without a stall.
const safeWaiters = 256

// claimLocks is what the first waiter of a key piles up in a long wait for its share.
const claimLocks = 12

// sessions is how many connections can use each queue.
func (e *exam) sessions() map[string]int {
	sessions := map[string]int{}
	for _, l := range e.logins {
		sessions[l.queue] = min(sessions[l.queue]+within(e.server.maxConnections, l.connections), e.server.maxConnections)
	}
	return sessions
}

// worstCase is how many connections the queues can occupy.
func (e *exam) worstCase() (holders, waiters int) {
	connections := e.sessions()
	// A parent's bounds hold for its children together. Waiters under no max_waiting share one bound.
	type load struct{ holding, waiting, sharing int }
	families := map[string]load{}
	limiting := e.limiting()
	for _, q := range limiting {
		sessions := connections[q.Name]
		holding, rest := within(sessions, q.ActiveLimit), sessions-min(max(q.ActiveLimit, 0), sessions)
		total := families[cmp.Or(q.Parent, q.Name)]
		if total.holding += holding; q.MaxWaiting == pgslots.Unlimited {
			total.sharing += rest
		} else {
			total.waiting += min(rest, q.MaxWaiting)
		}
		families[cmp.Or(q.Parent, q.Name)] = total
	}
	for _, q := range limiting {
		if total, isHead := families[q.Name]; isHead {
			if total.holding = within(total.holding, q.ActiveLimit); q.MaxWaiting != pgslots.Unlimited {
				total.waiting, total.sharing = min(total.waiting+total.sharing, q.MaxWaiting), 0
			}
			families[q.Name] = total
		}
	}
	sharing := 0
	for _, total := range families {
		holders, waiters, sharing = holders+total.holding, waiters+total.waiting, sharing+total.sharing
	}
	waiters += min(sharing, e.server.maxConnections/2)
	return min(holders, e.server.maxConnections), min(waiters, e.server.maxConnections)
}

func within(count, bound int) int {
	if bound == pgslots.Unlimited {
		return count
	}
	return min(count, bound)
}

// lockEntries is the most that the queues' callers can take of the lock table.
func (e *exam) lockEntries() (entries int) {
	sessions := e.sessions()
	var callers, lines, spelling, keySlots, highestKeyLimit, claims int
	for _, q := range e.limiting() {
		parent, keyLimit := e.queues[q.Parent], max(enforced(q, q.KeyLimit), 0)
		limit, parentLimit := enforced(q, q.ActiveLimit), enforced(parent, parent.ActiveLimit)
		if q.KeyFrom != "" && q.KeyLimit == pgslots.Unlimited {
			keyLimit = max(within(max(limit, parentLimit), limit), 0)
		}
		// A holder has its weight in each line with a limit and in its key's, and each can have a key of its own.
		entries += within(max(limit, 0), parentLimit)
		keySlots += within(within(sessions[q.Name]*keyLimit, limit), parentLimit)
		callers, highestKeyLimit = callers+sessions[q.Name], max(highestKeyLimit, keyLimit)
		// A key is spelled out, or marked as unused.
		route := 1
		if spelling = max(spelling, 1); q.KeyFrom != "" {
			route, spelling = route+1, 5
		}
		if q.KeyFrom != "" && max(limit, parentLimit) > 0 {
			claims = claimLocks
		}
		if q.Parent != "" {
			route++
		}
		lines = max(lines, route)
	}
	holders, waiters := e.worstCase()
	callers = min(callers, holders+waiters, e.server.maxConnections)
	// Behind heavy holders nearly all of them wait, which takes more than a holder's marks: a stamp, two marks of weight, and in
	// each line a seat and the five locks of a place. Only a key that holds something has a waiter with claims.
	return entries + min(keySlots, holders*highestKeyLimit) + callers*(3+6*lines+spelling) + min(holders, waiters, callers/2)*claims
}

func (e *exam) lockTable(context.Context) error {
	entries := e.lockEntries()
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
	_, waiters := e.worstCase()
	if waiters > safeWaiters {
		e.report(Fault, fmt.Sprintf("%s Or allow at most %d waiters.", cure, safeWaiters),
			"role %q may not raise deadlock_timeout, so the deadlock checks of up to %d waiters can stall the server", e.server.owner, waiters)
	} else {
		e.report(Warning, cure, "role %q may not raise deadlock_timeout, which is harmless up to %d waiters; %d are allowed", e.server.owner, safeWaiters, waiters)
	}
	return nil
}
