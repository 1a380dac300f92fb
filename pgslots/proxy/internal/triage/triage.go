// Package triage tells slow statements from quick ones, by the times of earlier ones of the same shape. It does no input or
// output, and has no clock.
package triage

import (
	"slices"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/pgslots/pgslots/internal/sqlscan"
)

// maxRecords bounds the memory. Records that are used again outlast a flood of those that are not.
const maxRecords = 50_000

// Verdict is what a statement should do.
type Verdict uint8

// The verdicts.
const (
	// Quick and Trial pass with no slot.
	Quick Verdict = iota + 1
	Trial
	// Follow waits a moment, for a trial to end or overrun.
	Follow
	// Check asks the server whether the runs that are overdue only wait for locks.
	Check
	// Slow takes a slot. So does Untried, which has found no room for a trial.
	Slow
	Untried
)

// Queue is where a statement would wait.
type Queue struct {
	// Name is the same for all that share one limit.
	Name string
	// Slots is negative if nobody waits there.
	Slots      int
	SlowerThan time.Duration
}

// Statement is one that is to run.
type Statement struct {
	sqlscan.Shape
	// Account is a hash of who runs it, and Key of whose work it is.
	Account, Key uint64
	// Wary says that the last new shape on its connection was slow.
	Wary bool
	// Backend is the process id of its connection.
	Backend string
}

// subject is a statement with its records: that of its shape, and its own for its shape and key.
type subject struct {
	Statement
	queue      *Queue
	shape, own *record
}

// lane has a queue's trials of unknown shapes, and those who wait to be one.
type lane struct {
	name    string
	trials  []*Run
	waiters []*Waiter
}

// Triage is what one proxy has learnt.
type Triage struct {
	mu      sync.Mutex
	records *lru.TwoQueueCache[uint64, *record]
	lanes   map[string]*lane
	now     moment
}

// New knows nothing.
func New() *Triage {
	records, _ := lru.New2Q[uint64, *record](maxRecords) // Only a size below 1 is an error.
	return &Triage{records: records, lanes: map[string]*lane{}}
}

// TryPass gives a run if the verdict is Quick or Trial.
func (t *Triage) TryPass(s Statement, q *Queue) (Verdict, *Run) {
	t.mu.Lock()
	defer t.mu.Unlock()
	subject := t.subjectOf(s, q)
	verdict, counts := t.judge(subject, nil)
	if verdict != Quick && verdict != Trial {
		return verdict, nil
	}
	return verdict, t.pass(subject, counts)
}

// Start times a statement that runs whatever its verdict would be.
func (t *Triage) Start(s Statement, q *Queue) *Run {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.start(t.subjectOf(s, q))
}

// IsSlow goes by the shape's times alone.
func (t *Triage) IsSlow(s Statement, limit time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.shapeOf(s).isSlow(limit)
}

// MayBeQuick says that its shape is quick, or else that nothing like it has been slow or is being tried.
func (t *Triage) MayBeQuick(s Statement, limit time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if shape := t.shapeOf(s); shape.count > 0 {
		return shape.isQuick(limit)
	}
	return t.kinOf(s).trial == nil && !t.hasSlowKin(s, limit)
}

// judge is the rule. counts says that a trial of this statement would count among its queue's. w is nil for a newcomer.
func (t *Triage) judge(s subject, w *Waiter) (verdict Verdict, counts bool) {
	limit := s.queue.SlowerThan
	own, shape := s.own.verdict(limit, len(s.own.overdue)), s.shape.verdict(limit, s.shape.overdueKeys())
	switch {
	case own == Slow || own == Check || own == Follow || shape == Quick:
		verdict = own
	case s.own.lastQuick > s.shape.lastSlow && shape != Check:
		// This key has been quick since.
		verdict = own
	case shape == Slow && s.own.count == 0 && s.shape.count == 1:
		// One tenant is no guide to the next.
		verdict, counts = own, own == Trial
	default:
		verdict, counts = shape, shape == Trial && s.shape.count == 0
	}
	isUnchecked := func(run *Run) bool { return !run.checked }
	switch {
	case verdict == Check && (!s.shape.isQuick(limit) || !slices.ContainsFunc(slices.Concat(s.own.overdue, s.shape.overdue), isUnchecked)):
		return Slow, false
	case s.queue.Slots < 0 && (counts || verdict == Follow):
		return Trial, false
	case counts:
		return t.findRoom(s, w), true
	}
	return verdict, false
}

// findRoom lets as many unknown shapes be tried at once as the queue has slots. In a flood of them, the last trial is kept from
// those that are likely to be slow, or a new quick shape would never get one.
func (t *Triage) findRoom(s subject, w *Waiter) Verdict {
	l := t.lanes[s.queue.Name]
	if l == nil {
		return Trial
	}
	room, repeated := max(s.queue.Slots, 1)-len(l.trials), s.shape.asked > 1
	slowKin := t.hasSlowKin(s.Statement, s.queue.SlowerThan)
	crowded := slices.ContainsFunc(l.waiters, func(other *Waiter) bool { return other != w })
	switch suspect := (slowKin || s.Wary && t.kinOf(s.Statement).count == 0) && !repeated; {
	case suspect && room <= 1 && crowded:
		return Untried
	case room > 0:
		return Trial
	case slices.ContainsFunc(l.trials, func(run *Run) bool { return !run.overdue }):
		return Follow
	case repeated && !slowKin && room == 0:
		return Trial
	}
	return Untried
}

func (t *Triage) hasSlowKin(s Statement, limit time.Duration) bool {
	kin := t.kinOf(s)
	return len(kin.overdue) > 0 || kin.doubted || kin.isSlow(limit)
}

func (t *Triage) pass(s subject, counts bool) *Run {
	run := t.start(s)
	if counts {
		run.lane = t.laneOf(s.queue)
		run.lane.trials = append(run.lane.trials, run)
	}
	return run
}

func (t *Triage) subjectOf(s Statement, q *Queue) subject {
	return subject{s, q, t.shapeOf(s), t.recordOf(sqlscan.Mix(sqlscan.Mix(s.Account, s.Hash), s.Key+1))}
}

func (t *Triage) shapeOf(s Statement) *record { return t.recordOf(sqlscan.Mix(s.Account, s.Hash)) }

func (t *Triage) kinOf(s Statement) *record { return t.recordOf(sqlscan.Mix(^s.Account, s.Kin)) }

func (t *Triage) recordOf(id uint64) *record {
	r, found := t.records.Get(id)
	if !found {
		r = new(record)
		t.records.Add(id, r)
	}
	return r
}

func (t *Triage) laneOf(q *Queue) *lane {
	if t.lanes[q.Name] == nil {
		t.lanes[q.Name] = &lane{name: q.Name}
	}
	return t.lanes[q.Name]
}

func (t *Triage) tidy(l *lane) {
	if l != nil && len(l.trials)+len(l.waiters) == 0 {
		delete(t.lanes, l.name)
	}
}

func (t *Triage) tick() moment {
	t.now++
	return t.now
}
