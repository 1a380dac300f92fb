package proxy

import (
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

const privilegesCure = "After a restore without privileges, run pgslots migrate as the owner of schema pgslots. " +
	"If they were revoked on purpose, grant the role USAGE on that schema and EXECUTE on its slot functions."

var canceledByClient = &pgproto3.ErrorResponse{
	Severity: "ERROR", SeverityUnlocalized: "ERROR", Code: queryCanceled, Message: "canceling statement due to user request",
}

// admission is one attempt to get a slot for a message. It ends with a failure, or with the state in which to forward that.
type admission struct {
	*detour
	request *request
	started time.Time

	failure *pgproto3.ErrorResponse
	next    state
	// owes says that the session may have a slot or a place in line, which only a release gives up.
	owes bool
	// settings are given to the acquire, as pairs of a name and a value, which is in hex.
	settings rows
	gathered bool
	route    *route
	whose    origin
	// candidate is set for a statement that may yet prove quick.
	candidate *triage.Waiter
	// asked says that there was a call for a slot, and destination has its queue and key, if those are to be logged.
	asked, wentAhead bool
	destination      rows
	// escort goes to the server in one write with the message.
	escort *call
}

// admit runs in the state waiting, with the message unread, and forwards it or refuses it.
func (s *session) admit(message request, hasSlot bool) error {
	r := &message
	a := &admission{detour: s.newDetour(), request: r, started: time.Now(), next: waiting, owes: hasSlot}
	err := a.obtain()
	if a.candidate != nil {
		a.candidate.Leave()
	}
	if err == nil && a.failure == nil {
		err = a.resume()
	}

	s.mu.Lock()
	if a.failure == nil && (s.canceled || err != nil) {
		a.failure = canceledByClient // The request may have come just after the grant.
	}
	if a.failure == nil {
		s.become(a.next)
		s.exchange.open = s.exchange.open || a.escort != nil
		s.sent(r)
	} else {
		s.turn = turn{}
		s.become(refusing)
	}
	s.mu.Unlock()
	if r.run != nil {
		r.run.Withdraw()
	}

	if a.failure == nil && a.escort != nil {
		return a.forwardEscorted()
	}
	a.report()
	switch {
	case err != nil:
		return err
	case a.failure != nil:
		a.present = a.present && (a.escort == nil || a.inPlace)
		return a.refuse()
	}
	return s.forward(r)
}

// obtain takes each step in turn, until one of them decides.
func (a *admission) obtain() error {
	for _, step := range []func() error{a.getPastFailure, a.chooseWhereToWait, a.checkSchema, a.findRoute, a.continueTurn, a.sort, a.checkPooler, a.wait} {
		if err := step(); err != nil || a.failure != nil || a.next != waiting {
			return a.excuse(err)
		}
	}
	return a.excuse(nil)
}

// excuse lets the client through if the failure only means that pgslots has been uninstalled.
func (a *admission) excuse(err error) error {
	switch {
	case a.failure == nil:
	case a.failure.Code == noSchema && !a.lost:
		a.schema, a.failure, a.owes, a.asked, a.next = schemaMissing, nil, false, false, passing
	case a.failure.Code == noFunction:
		a.schema, a.probed = "", time.Time{}
	case a.failure.Code == notPermitted && a.failure.Hint == "":
		a.failure.Hint = privilegesCure
		a.proxy.logOnce("clients fail because they may not use pgslots in this database. "+privilegesCure, a.hello.database)
	}
	return err
}

// ask runs statements whose failure is the admission's.
func (a *admission) ask(statements ...statement) (err error) {
	a.failure, err = a.run(statements...)
	return err
}

// noTimeout keeps the client's statement_timeout from the statements that follow, where that can be undone.
func (a *admission) noTimeout() []statement {
	if a.inPlace && !a.tx.explicit {
		return nil
	}
	return commands(noTimeoutSQL)
}

// getPastFailure is for a message that rolls a failed transaction back, and goes on to work. To roll back twice does no harm.
func (a *admission) getPastFailure() (err error) {
	if !a.tx.failed {
		return nil
	}
	back := chain // It keeps the modes that the client's own statement would find.
	if a.request.first() == sqlscan.Returns {
		back = a.request.steps()[0]
	}
	if a.failure, err = a.runSynced(replay([]step{back})...); a.failure == nil {
		a.tx.apply(back)
	}
	// The client's COMMIT must still find a failure.
	a.inPlace, a.tx.failed = a.failure != nil, a.tx.failed || back.Effect == sqlscan.Chains
	if back.Effect == sqlscan.Chains {
		a.tx.portals = nil
	}
	return err
}

func (a *admission) chooseWhereToWait() (err error) {
	a.tx.pinned = a.tx.pinned || a.tx.hasOpenPortal(a.request.kind == bind && a.request.portal != "")
	if a.tx.chained && !a.tx.pinned {
		a.failure, err = a.learnModes()
	}
	a.inPlace = a.tx.pinned || a.failure != nil
	return err
}

func (a *admission) checkSchema() error {
	if a.schema != schemaCurrent && a.started.Sub(a.probed) >= recheckInterval {
		var found rows
		if err := a.ask(statement{sql: schemaSQL, into: &found}); err != nil || a.failure != nil {
			return err
		}
		a.schema, a.probed = schema(found.at(0)), a.started
	}
	if warning, passes := unqueued[a.schema]; passes {
		a.proxy.logOnce(warning, a.hello.database)
		probed := a.probed.Sub(processStart)
		a.mu.Lock()
		a.next, a.routes = passing, routes{all: []route{{applies: true}}, read: probed, confirmed: a.proxy.confirm(a.account, probed)}
		a.mu.Unlock()
	}
	return nil
}

var unqueued = map[schema]string{
	schemaMissing: "pgslots is not installed in this database, so its clients pass unqueued",
	schemaOld:     "this database has an older schema of pgslots, so its clients pass unqueued until you run pgslots migrate",
}

// gatherSettings finds what the acquire should see. The client's own settings of this transaction are not in force in the
// proxy's, and nor are those that start its message. So it tries them out behind a savepoint, and notes the values that matter.
func (a *admission) gatherSettings() error {
	if a.gathered {
		return nil
	}
	a.gathered = true
	steps, open := a.stepsToTry(), commands(savepointSQL)
	if a.inPlace {
		open = nil // The detour has one.
	}
	if setsAnything(steps) && (!a.inPlace || a.tx.explicit) {
		var reached rows
		err := a.ask(slices.Concat(open, replay(steps),
			[]statement{{sql: "SELECT 1", into: &reached}, {sql: settingsSQL, into: &a.settings}}, commands(backSQL))...)
		if a.failure != nil && a.failure.Code != queryCanceled && reached == nil && !a.lost {
			a.failure = nil // The client will get that error from its own SET, in its place.
		}
		return err
	}
	return nil
}

func (a *admission) stepsToTry() (steps []step) {
	if !a.inPlace {
		steps = slices.Clone(a.tx.steps)
	}
	if a.request.kind == query {
		for _, lead := range a.request.steps() {
			if lead.Effect == sqlscan.Ends || lead.Effect == sqlscan.Chains {
				steps = slices.DeleteFunc(steps, func(s step) bool { return !s.Lasting })
			} else if lead.Query && lead.SQL != "" {
				lead.Effect = sqlscan.Sets
			}
			steps = append(steps, lead)
		}
	}
	// In place, a savepoint that the client names would be its real one.
	return slices.DeleteFunc(steps, func(s step) bool { return s.Effect < sqlscan.Sets || a.inPlace && s.Effect != sqlscan.Sets })
}

func setsAnything(steps []step) bool {
	return slices.ContainsFunc(steps, func(s step) bool { return s.Effect == sqlscan.Sets })
}

// resume ends the detour for a message that may go on.
func (a *admission) resume() error {
	if a.escort == nil && a.mayEscort() && !a.inPlace && !a.present && len(a.tx.steps) > 0 {
		a.escort, a.present = &call{statements: replay(a.tx.steps)}, true
	}
	if !a.guarded || a.next != holding {
		return a.finish()
	}
	// Going back to the savepoint leaves only the session's locks, with which a transaction can still be prepared. It also
	// undoes the note of them.
	var held rows
	if err := a.ask(statement{sql: heldSQL, into: &held}); err != nil || a.failure != nil {
		return err
	}
	a.mu.Lock()
	a.slotNote = held[:1]
	a.mu.Unlock()
	return a.finish(set(held, false)...)
}
