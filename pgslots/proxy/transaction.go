package proxy

import (
	"slices"
	"time"

	"github.com/pgslots/pgslots/pgslots/proxy/internal/sqlscan"
)

// maxReplay bounds the bytes that are kept to begin a transaction anew. One that has set more waits where it is.
const maxReplay = 64 << 10

// step is a statement that ran with no slot.
type step struct {
	sqlscan.Statement
	arguments arguments
	sent      time.Time
	portal    *portal
}

type portal struct {
	// steps has one statement, or none for an empty query.
	steps    []step
	finished bool
}

// transaction is what a client has done so far with no slot. It changes as the server confirms each statement.
type transaction struct {
	// explicit is false for one that the next Sync would commit.
	explicit, failed bool
	// steps would bring a new transaction to the same state, unless this one is pinned, or has read under one snapshot.
	steps        []step
	size         int
	read, pinned bool

	pending []step
	portals map[string]*portal
}

var plainBegin = step{Statement: sqlscan.Statement{Effect: sqlscan.Begins, SQL: "BEGIN"}}

func (t *transaction) sent(r *request) {
	var steps []step
	if r.text != nil && r.kind != parse {
		for _, statement := range r.text.Lead {
			steps = append(steps, step{Statement: statement, arguments: r.arguments})
		}
	}
	switch {
	case r.kind == bind:
		if t.portals == nil {
			t.portals = map[string]*portal{}
		}
		t.portals[r.portal] = &portal{steps: steps, finished: steps == nil}
		return
	case r.kind == closeObject && r.closesPortal:
		delete(t.portals, r.portal)
	case r.kind == execute && t.portals[r.portal] != nil:
		steps = t.portals[r.portal].steps
	}
	for _, next := range steps {
		if next.sent = time.Now(); r.kind == execute {
			next.portal = t.portals[r.portal]
		}
		t.pending = append(t.pending, next)
	}
}

// completed takes the server's word that the oldest pending statement has run, or has given the rows that were asked for.
func (t *transaction) completed(whole bool) {
	done := t.pending[0]
	if t.pending = t.pending[1:]; done.portal != nil {
		done.portal.finished = whole
	}
	t.apply(done)
}

func (t *transaction) apply(done step) {
	switch done.Effect {
	case sqlscan.Reads:
		t.read = true
	case sqlscan.Pins:
		t.pinned = true
	case sqlscan.Ends:
		*t = transaction{pending: t.pending, portals: t.portals}
	case sqlscan.Chains:
		*t = transaction{pending: t.pending, portals: t.portals, explicit: true, steps: t.beginning()}
	case sqlscan.Begins:
		t.explicit = true
	case sqlscan.Returns:
		t.failed = false
	default:
	}
	if done.Effect.Replayed() {
		t.size += len(done.SQL) + done.arguments.size()
		if t.pinned = t.pinned || t.size > maxReplay || done.arguments.lost; !t.pinned {
			t.steps = append(t.steps, done)
		}
	}
}

// beginning gives the steps that make an empty transaction like this one.
func (t *transaction) beginning() []step {
	steps := slices.DeleteFunc(slices.Clone(t.steps), func(s step) bool { return s.Effect != sqlscan.Begins && s.Effect != sqlscan.Characterizes })
	if !slices.ContainsFunc(steps, func(s step) bool { return s.Effect == sqlscan.Begins }) {
		return []step{plainBegin}
	}
	return steps
}

// hasOpenPortal says that the client could still ask for rows. The unnamed portal counts only if it is to stay.
func (t *transaction) hasOpenPortal(unnamedStays bool) bool {
	for name, p := range t.portals {
		if !p.finished && (name != "" || unnamedStays) {
			return true
		}
	}
	return false
}

// mayBeStuck says that it may have to wait where it is.
func (t *transaction) mayBeStuck() bool {
	return t.read || t.pinned || slices.ContainsFunc(t.pending, func(s step) bool { return s.Effect == sqlscan.Reads || s.Effect == sqlscan.Pins })
}
