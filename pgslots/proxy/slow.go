package proxy

import (
	"slices"
	"strings"
	"time"

	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

// followTimeout bounds a wait for a trial in the proxy, where nobody can see it. The statement then waits in line.
const followTimeout = 100 * time.Millisecond

var (
	// harmless times the statements that look like no work. One that turns out slower counts as work.
	harmless = &triage.Queue{SlowerThan: time.Second}
	// unsorted times the work of a queue with no slower_than, so that the doctor can tell whether it needs one.
	unsorted = &triage.Queue{SlowerThan: 50 * time.Millisecond}
)

// account is who a client is to the server.
type account struct{ database, role string }

// findShape gives a message the shape of what it runs, which for a prepared statement is that of its text. The caller holds mu.
func (s *session) findShape(r *request) {
	if r.text.Acquires {
		return // Its time would include a wait, and it needs the slot whatever its time.
	}
	for _, part := range r.text.Parts {
		switch part.Verb {
		case sqlscan.Executes:
			if known := s.prepared.byName[clipName(part.Name)]; known != nil && len(known.text.Parts) == 1 {
				part.Shape = known.text.Parts[0].Shape
			}
		case sqlscan.Fetches:
			if len(r.text.Parts) == 1 {
				// A cursor that the proxy does not know was most likely opened by the statement before.
				r.fetches, r.shape = clipName(part.Name), s.watch.latest.Then(part.Shape)
			}
			continue
		case sqlscan.Declares:
			r.declares, r.holds = clipName(part.Name), part.Holds
		case sqlscan.Prepares, sqlscan.Closes:
			continue
		case sqlscan.Runs:
		}
		r.shape = r.shape.Then(part.Shape)
	}
	if r.shape.Hash == 0 && len(r.text.Parts) > 0 && r.text.Works {
		r.shape = r.text.Parts[0].Shape
	}
}

// describe needs mu.
func (s *session) describe(r *request, in *route) triage.Statement {
	return triage.Statement{Shape: r.shape, Account: s.account, Key: s.keyOf(r.text, in), Wary: s.wary, Backend: s.backend.pid}
}

// keyless is describe for what goes by the shape alone.
func (s *session) keyless(r *request) triage.Statement {
	return triage.Statement{Shape: r.shape, Account: s.account}
}

func (r *request) mayBeSlow() bool {
	return r.shape.Hash != 0 && slices.ContainsFunc(r.text.Lead, func(s sqlscan.Statement) bool { return s.MayBeSlow })
}

// hasProvedSlow is for a message that looks like no work. The caller holds mu.
func (s *session) hasProvedSlow(r *request) bool {
	return r.mayBeSlow() && s.proxy.triage.IsSlow(s.keyless(r), harmless.SlowerThan)
}

// passes says that a message that counts as work needs no slot on that route, and no wait. The caller holds mu.
func (s *session) passes(r *request, in *route) bool {
	switch {
	case !in.sorts():
		return !in.limits
	case r.shape.Hash == 0:
		return !r.text.Works && !r.text.Acquires
	}
	verdict, run := s.proxy.triage.TryPass(s.describe(r, in), &in.Queue)
	return s.letPass(r, verdict, run)
}

func (s *session) letPass(r *request, verdict triage.Verdict, run *triage.Run) bool {
	if r.run = run; run != nil {
		s.tally.count(verdict)
	}
	return run != nil
}

// startRun is nil for a message that is not timed. The caller holds mu.
func (s *session) startRun(r *request) (*triage.Run, *triage.Queue) {
	if r.shape.Hash == 0 {
		return nil, nil
	}
	in, run := s.lastRoute(r.text), r.run
	switch r.run = nil; {
	case run != nil:
		return run, &in.Queue
	case !r.text.Works && r.mayBeSlow():
		return s.proxy.triage.Start(s.keyless(r), harmless), harmless
	case !r.text.Works && !r.isWork || !in.limits && (s.proxy.Latencies == nil || !s.proxy.Latencies.Wanted()):
		return nil, nil
	case in.sorts():
		return s.proxy.triage.Start(s.describe(r, in), &in.Queue), &in.Queue
	}
	return s.proxy.triage.Start(s.describe(r, in), unsorted), unsorted
}

// learn takes the time of a run that has ended. The caller holds mu.
func (s *session) learn(t *timing) {
	took := t.spent / time.Duration(max(t.executions, 1))
	slow, changed := t.run.End(took)
	if t.run.First {
		s.wary = took > t.queue.SlowerThan
	}
	if s.proxy.Latencies != nil && !slow && !t.run.First && t.queue != harmless {
		s.proxy.Latencies.Observe(s.hello.database, took)
	}
	if changed && t.queue != unsorted {
		go s.reportShape(t.text, s.originOf(t.text, s.lastRoute(t.text)), slow, took)
	}
}

// sort lets a statement pass that needs no slot, if need be after a short wait to find that out.
func (a *admission) sort() error {
	a.mu.Lock()
	passes, statement := a.passes(a.request, a.route), a.describe(a.request, a.route)
	a.mu.Unlock()
	if passes {
		a.next = unadmitted
	}
	if passes || !a.route.sorts() || statement.Hash == 0 {
		return nil
	}
	a.candidate = a.proxy.triage.Join(statement, &a.route.Queue, a.changed)
	patience := time.NewTimer(followTimeout)
	defer patience.Stop()
	for {
		switch verdict, run := a.candidate.Judge(); {
		case a.letPass(a.request, verdict, run):
			a.next = unadmitted
			return nil
		case verdict == triage.Check:
			if err := a.checkSuspects(); err != nil || a.failure != nil {
				return err
			}
			continue
		case verdict != triage.Follow:
			return nil
		}
		select {
		case <-a.changed:
		case <-patience.C:
			return nil
		case <-a.ended:
			return errEnded
		}
	}
}

// checkSuspects tells a shape that has turned slow from one whose statements wait for a lock.
func (a *admission) checkSuspects() error {
	var blocked rows
	pids := "{" + strings.Join(a.candidate.Suspects(), ",") + "}"
	err := a.ask(append(a.noTimeout(), statement{sql: blockedSQL, arguments: []string{pids}, into: &blocked})...)
	a.candidate.Checked(slices.Concat(blocked...))
	return err
}

// provesQuick is for a statement that is in line. It says that it may leave, and run.
func (a *admission) provesQuick() bool {
	// Leaving takes a cancel, which only a savepoint keeps from a transaction that must stay in place.
	if a.candidate == nil || a.inPlace && !a.guarded {
		return false
	}
	verdict, run := a.candidate.Judge()
	return a.letPass(a.request, verdict, run)
}

// provesQuickSoon is for a statement that has found the line full. Only a slow one should be refused, so it waits a moment for
// a run of its shape to end.
func (a *admission) provesQuickSoon() bool {
	if a.candidate == nil {
		return false
	}
	patience := time.NewTimer(max(a.route.SlowerThan, time.Second))
	defer patience.Stop()
	for !a.provesQuick() {
		if !a.candidate.IsInDoubt() {
			return false
		}
		select {
		case <-a.changed:
		case <-patience.C:
			return false
		case <-a.ended:
			return false
		}
	}
	return true
}

// note is what a wait says to the doctor.
func (a *admission) note() string {
	if a.route.sorts() || a.request.shape.Hash == 0 || !a.proxy.triage.MayBeQuick(a.keyless(a.request), unsorted.SlowerThan) {
		return ""
	}
	return sqlscan.QuickNote + "\n"
}
