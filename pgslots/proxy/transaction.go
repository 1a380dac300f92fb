package proxy

import (
	"slices"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// maxReplay bounds the bytes that are kept to begin a transaction anew. A statement that would need more counts as work.
const maxReplay = 64 << 10

// step is a statement that ran with no slot.
type step struct {
	sqlscan.Statement
	// spelling is that under which the server has read it.
	spelling spelling
	portal   *portal
	// isWork says that it passed only because it is quick or has no queue. It is never repeated.
	isWork bool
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
	// steps bring a new transaction to exactly the same state, unless this one is pinned. They are commands whose meaning the
	// grammar fixes, and so never a query.
	steps  []step
	pinned bool
	// chained says that it has its modes from the transaction before, and that the steps have yet to say so.
	chained bool
	// worked says that work has passed.
	worked bool

	pending []step
	portals map[string]*portal
}

var (
	plainBegin = step{Statement: sqlscan.Statement{Effect: sqlscan.Begins, SQL: "BEGIN"}}
	chain      = step{Statement: sqlscan.Statement{Effect: sqlscan.Chains, SQL: "ROLLBACK AND CHAIN"}}
)

func (t *transaction) sent(r *request) {
	t.worked = t.worked || r.runs() && r.text.Works
	if r.kind == query && r.first() == sqlscan.Works && len(t.pending) == 0 {
		t.pinned = true
		return
	}
	var steps []step
	if r.kind != parse {
		steps = r.steps()
	}
	if r.kind != parse && r.text != nil && r.text.Works {
		steps = append(steps, step{isWork: true})
	}
	switch {
	case r.kind == bind:
		if t.portals == nil {
			t.portals = map[string]*portal{}
		}
		// The server plans a query as it binds it, which can call functions.
		t.portals[r.portal], t.pinned = &portal{steps: steps, finished: steps == nil}, t.pinned || pins(steps)
		return
	case r.kind == closeObject && r.closesPortal:
		delete(t.portals, r.portal)
	case r.kind == execute && t.portals[r.portal] != nil:
		steps = t.portals[r.portal].steps
	}
	for _, next := range steps {
		if r.kind == execute {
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

// abandon takes the failure of the oldest pending statement, which may have got as far as a snapshot. The rest never run.
func (t *transaction) abandon() {
	t.pending, t.pinned = nil, t.pinned || pins(t.pending[:min(len(t.pending), 1)])
}

func pins(steps []step) bool {
	return slices.ContainsFunc(steps, func(s step) bool { return s.Effect == sqlscan.Pins || s.isWork })
}

func (t *transaction) apply(done step) {
	t.pinned = t.pinned || done.isWork
	switch done.Effect {
	case sqlscan.Pins:
		t.pinned = true
	case sqlscan.Ends, sqlscan.Chains:
		chains := done.Effect == sqlscan.Chains
		*t = transaction{pending: t.pending, portals: t.portals, explicit: chains, chained: chains, worked: t.worked && len(t.pending) > 0}
	case sqlscan.Begins:
		t.explicit = true
	case sqlscan.Returns:
		t.failed = false
	default:
	}
	if done.Effect.Replayed() && !t.pinned {
		t.steps = append(t.steps, done)
	}
}

// couldRepeat says that the steps would still be exact after these statements, or else not be needed. If not, the statements
// count as work: a wait in place would take the transaction's snapshot too early.
func (t *transaction) couldRepeat(next []step, current spelling) bool {
	pinned, chained, respelled, size := t.pinned, t.chained, false, 0
	earlier := len(t.steps) + len(t.pending)
	for i, s := range slices.Concat(t.steps, t.pending, next) {
		switch {
		case s.Effect == sqlscan.Ends || s.Effect == sqlscan.Chains:
			pinned, chained, size = pinned && i < len(t.steps), s.Effect == sqlscan.Chains, 0
			respelled = respelled || t.pinned // Nobody knows what this takes back.
		case s.Effect == sqlscan.Pins || s.isWork:
			pinned, respelled = true, true
		case s.Effect.Replayed():
			size += len(s.SQL)
			// Once these have changed a chained transaction's modes, the server cannot show those to which a failure returns.
			hidesModes := chained && (s.Effect == sqlscan.Begins || s.Effect == sqlscan.Characterizes)
			readsOtherwise := (respelled || s.spelling != current || s.spelling.unsure) && !s.IsPlain()
			if i >= earlier && !pinned && (size > maxReplay || hidesModes || readsOtherwise) {
				return false
			}
			respelled = respelled || s.Respells
		}
	}
	return true
}

// hasOpenPortal says that the client could still use one. The unnamed portal counts only if it is to stay, and has rows left.
func (t *transaction) hasOpenPortal(unnamedStays bool) bool {
	for name, p := range t.portals {
		if name != "" || unnamedStays && !p.finished {
			return true
		}
	}
	return false
}
