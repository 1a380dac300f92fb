package triage

import "slices"

// Waiter is a statement that could not pass at once. Leave must follow.
type Waiter struct {
	triage *Triage
	subject
	// lane is set while it waits for a trial of a shape that is unknown.
	lane *lane
	// wake gets a value when Judge may have something new to say.
	wake    chan<- struct{}
	verdict Verdict
	// suspects are the runs that the latest Check was about.
	suspects []*Run
}

// Join registers a waiter.
func (t *Triage) Join(s Statement, q *Queue, wake chan<- struct{}) *Waiter {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := &Waiter{triage: t, subject: t.subjectOf(s, q), wake: wake}
	w.shape.asked++
	w.shape.waiters = append(w.shape.waiters, w)
	return w
}

// Judge gives a run if the verdict is Quick or Trial.
func (w *Waiter) Judge() (Verdict, *Run) {
	t := w.triage
	t.mu.Lock()
	defer t.mu.Unlock()
	var run *Run
	var counts bool
	w.verdict, counts = t.judge(w.subject, w)
	wasInLane := w.lane != nil
	if w.leaveLane(); w.verdict == Quick || w.verdict == Trial {
		run = t.pass(w.subject, counts)
	} else if counts {
		w.lane = t.laneOf(w.queue)
		w.lane.waiters = append(w.lane.waiters, w)
	}
	if wasInLane && w.lane == nil {
		t.review(w.subject, true)
	}
	return w.verdict, run
}

// IsInDoubt says that it is kept back by runs that have yet to end, and not by the times of any that have.
func (w *Waiter) IsInDoubt() bool {
	w.triage.mu.Lock()
	defer w.triage.mu.Unlock()
	return w.verdict == Follow || w.verdict != Untried && !w.shape.isSlow(w.queue.SlowerThan) && !w.own.isSlow(w.queue.SlowerThan)
}

// Suspects follows the verdict Check. It gives the backends whose statements make the shape look slow.
func (w *Waiter) Suspects() (backends []string) {
	w.triage.mu.Lock()
	defer w.triage.mu.Unlock()
	w.suspects = slices.Concat(w.own.overdue, w.shape.overdue)
	for _, run := range w.suspects {
		backends = append(backends, run.Backend)
	}
	return backends
}

// Checked takes those of the suspects that wait for a lock.
func (w *Waiter) Checked(blocked []string) {
	w.triage.mu.Lock()
	defer w.triage.mu.Unlock()
	for _, run := range w.suspects {
		if run.checked = true; slices.Contains(blocked, run.Backend) {
			run.excuse()
		}
	}
}

// Leave ends the wait.
func (w *Waiter) Leave() {
	w.triage.mu.Lock()
	defer w.triage.mu.Unlock()
	w.shape.waiters = slices.DeleteFunc(w.shape.waiters, w.is)
	w.leaveLane()
	w.triage.review(w.subject, true)
}

func (w *Waiter) is(other *Waiter) bool { return other == w }

func (w *Waiter) leaveLane() {
	if w.lane != nil {
		w.lane.waiters = slices.DeleteFunc(w.lane.waiters, w.is)
		w.triage.tidy(w.lane)
		w.lane = nil
	}
}

// review wakes the shape's waiters whose verdict has changed, and withLane those for a trial in that queue. It needs mu.
func (t *Triage) review(s subject, withLane bool) {
	waiters := s.shape.waiters
	if withLane && t.lanes[s.queue.Name] != nil {
		waiters = slices.Concat(waiters, t.lanes[s.queue.Name].waiters)
	}
	for _, w := range waiters {
		if verdict, counts := t.judge(w.subject, w); verdict != w.verdict || counts != (w.lane != nil) {
			select {
			case w.wake <- struct{}{}:
			default:
			}
		}
	}
}
