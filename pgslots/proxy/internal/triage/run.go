package triage

import (
	"slices"
	"time"
)

// Run is a statement that is under way. End or Withdraw must follow.
type Run struct {
	triage *Triage
	subject
	// records are those that learn from it.
	records []*record
	room    [3]*record
	began   moment
	// lane is set while it counts among its queue's trials.
	lane *lane
	// First says that nothing was known of its shape.
	First bool
	// checked says that the server was asked whether it waits for a lock.
	overdue, checked bool
}

// start needs mu.
func (t *Triage) start(s subject) *Run {
	run := &Run{triage: t, subject: s, began: t.tick(), First: s.shape.count == 0}
	run.records = append(run.room[:0], s.own)
	// A key that has been slow says nothing new about the others.
	if !s.own.isSlow(s.queue.SlowerThan) {
		run.records = append(run.records, s.shape)
	}
	if run.First {
		run.records = append(run.records, t.kinOf(s.Statement))
	}
	for _, r := range run.records {
		r.began(run)
	}
	return run
}

// Overrun says that it has run for longer than its queue's SlowerThan, and goes on.
func (run *Run) Overrun() {
	run.triage.mu.Lock()
	defer run.triage.mu.Unlock()
	run.overdue = true
	for _, r := range run.records {
		r.overran(run)
	}
	run.triage.review(run.shape, run.lane)
}

// Withdraw says that nobody should wait to see how it ends. Overrun and End may still follow.
func (run *Run) Withdraw() {
	run.triage.mu.Lock()
	defer run.triage.mu.Unlock()
	run.leave()
}

// End notes its time. changed says that its shape has become slow, or is quick again.
func (run *Run) End(took time.Duration) (slow, changed bool) {
	t, limit := run.triage, run.queue.SlowerThan
	t.mu.Lock()
	defer t.mu.Unlock()
	wasSlow := run.own.isSlow(limit) || run.own.count == 0 && run.shape.isSlow(limit)
	now := t.tick()
	for _, r := range run.records {
		r.ended(run, took, now)
	}
	run.leave()
	slow = run.own.isSlow(limit)
	return slow, slow != wasSlow && run.records != nil
}

// leave needs mu.
func (run *Run) leave() {
	for _, r := range run.records {
		r.forget(run)
	}
	lane := run.lane
	if run.lane = nil; lane != nil {
		lane.trials = slices.DeleteFunc(lane.trials, func(other *Run) bool { return other == run })
	}
	run.triage.review(run.shape, lane)
	run.triage.tidy(lane)
}

// excuse makes it teach nothing, since it has waited for a lock. It needs mu.
func (run *Run) excuse() {
	for _, r := range run.records {
		r.doubted = r.doubted && r.isSlow(run.queue.SlowerThan)
	}
	run.leave()
	run.records = nil
}
