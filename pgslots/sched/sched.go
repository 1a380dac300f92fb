// Package sched runs whole operations in order, under three bounds: running, queued, and bytes retained.
//
//	task, err := sched.Submit(ctx, s, 1<<20, fetch)
//	if err != nil { ... }
//	defer task.Release()
//	page, err := task.Wait(ctx)
//
// To run a function over many inputs, use [Map]. Submitting them all and then waiting stalls once results fill the budget.
package sched

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"time"

	"github.com/pgslots/pgslots/pgslots/budget"
)

var (
	// ErrFull means that TrySubmit found the queue at its bound.
	ErrFull = errors.New("sched: the queue is full")
	// ErrClosed means that the scheduler was closed before the operation started.
	ErrClosed = errors.New("sched: closed")
)

// Config holds the bounds. The zero value works.
type Config struct {
	// Running is how many operations run at once. Zero means GOMAXPROCS.
	Running int
	// Queued is how many accepted operations may wait to start. With zero, one is accepted only as it starts.
	Queued int
	// Budget, which may be shared, bounds the bytes of running operations and unreleased results. Nil sets no bound.
	Budget *budget.Budget
	// OnDone, if set, observes the end of every accepted operation, whether or not anyone waits for it. It may be
	// called from several goroutines at once, and must not call Close or Shutdown.
	OnDone func(Completion)
}

// Completion is how an operation ended. Running is zero for one that never started.
type Completion struct {
	Queued, Running time.Duration
	Err             error
}

// Stats is a scheduler's state and history. Bytes and PeakBytes are the Budget's.
type Stats struct {
	Running, PeakRunning int
	Queued, PeakQueued   int
	Bytes, PeakBytes     int64
	// Completed counts the operations that have ended, and the two times add theirs up.
	Completed               int64
	TimeQueued, TimeRunning time.Duration
}

// Scheduler starts operations in the order of submission.
type Scheduler struct {
	config Config
	// unfinished counts operations from submission until OnDone has seen them, and the goroutine that waits for bytes.
	unfinished sync.WaitGroup

	mu sync.Mutex // taken before the Budget's
	// queued are accepted, and blocked are behind them with their submitters waiting. Both hold *operation.
	queued, blocked list.List
	reserving       bool
	closed          bool
	stats           Stats
}

// New returns a scheduler, or an error that names the field that is out of range.
func New(config Config) (*Scheduler, error) {
	if config.Running < 0 || config.Queued < 0 {
		return nil, fmt.Errorf("sched: Config.Running (%d) and Config.Queued (%d) must be 0 or more", config.Running, config.Queued)
	}
	if config.Running == 0 {
		config.Running = runtime.GOMAXPROCS(0)
	}
	if config.Budget == nil {
		config.Budget = budget.New(math.MaxInt64)
	}
	return &Scheduler{config: config}, nil
}

// Close refuses new operations, ends those that have not started with ErrClosed, and waits for those that have.
// Their results keep their bytes until they are released.
func (s *Scheduler) Close() {
	s.refuse(&s.blocked, &s.queued)
	s.unfinished.Wait()
}

// Shutdown refuses new operations, and waits until every accepted one has run. If ctx ends first, it goes on as Close does,
// and returns the context's error. Results keep their bytes meanwhile: release them, or queued operations may never fit.
func (s *Scheduler) Shutdown(ctx context.Context) error {
	s.refuse(&s.blocked)
	stop := context.AfterFunc(ctx, func() { s.refuse(&s.queued) })
	s.unfinished.Wait()
	if stop() {
		return nil
	}
	return ctx.Err()
}

// refuse closes the scheduler to newcomers, and ends the operations in the lists.
func (s *Scheduler) refuse(lists ...*list.List) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, waiting := range lists {
		for waiting.Len() > 0 {
			s.withdraw(waiting.Front().Value.(*operation), ErrClosed)
		}
	}
}

// Stats returns the current figures.
func (s *Scheduler) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats, bytes := s.stats, s.config.Budget.Stats()
	stats.Queued, stats.Bytes, stats.PeakBytes = s.queued.Len(), bytes.Used, bytes.Peak
	return stats
}

// submit returns once op is accepted, or with the reason why it never will be.
func (s *Scheduler) submit(op *operation, mayWait bool) error {
	if capacity := s.config.Budget.Stats().Capacity; op.bytes > capacity {
		return fmt.Errorf("%w: %d bytes of %d", budget.ErrTooLarge, op.bytes, capacity)
	} else if op.bytes < 0 {
		return fmt.Errorf("sched: an operation cannot take %d bytes; ask for 0 or more", op.bytes)
	}
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return ErrClosed
	}
	s.unfinished.Add(1)
	op.in, op.place = &s.blocked, s.blocked.PushBack(op)
	s.advance()
	if !mayWait && op.in == &s.blocked {
		s.withdraw(op, ErrFull)
	}
	s.mu.Unlock()

	context.AfterFunc(op.ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.withdraw(op, op.ctx.Err())
		s.advance()
	})
	return <-op.accepted
}

// advance starts what can start, and accepts what then fits the queue. It needs s.mu.
func (s *Scheduler) advance() {
	for !s.reserving && s.stats.Running < s.config.Running {
		head := s.queued.Front()
		if head == nil {
			if head = s.blocked.Front(); head == nil {
				break
			}
		}
		op := head.Value.(*operation)
		if permit, err := s.config.Budget.TryReserve(op.bytes); err == nil {
			s.start(op, permit)
		} else {
			s.reserving = true
			s.unfinished.Go(func() { s.startWhenBytesAreFree(op) })
		}
	}
	for s.blocked.Len() > 0 && s.queued.Len() < s.config.Queued {
		op := s.blocked.Remove(s.blocked.Front()).(*operation)
		op.accept()
		op.in, op.place = &s.queued, s.queued.PushBack(op)
	}
	s.stats.PeakQueued = max(s.stats.PeakQueued, s.queued.Len())
}

func (s *Scheduler) startWhenBytesAreFree(op *operation) {
	permit, _ := s.config.Budget.Reserve(op.ctx, op.bytes) // It fails only for an ended context, which start sees.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserving = false
	s.start(op, permit)
	s.advance()
}

// start needs s.mu.
func (s *Scheduler) start(op *operation, permit *budget.Permit) {
	if err := op.ctx.Err(); err != nil {
		permit.Release()
		s.withdraw(op, err)
		return
	}
	if op.in == &s.blocked {
		op.accept()
	}
	op.in.Remove(op.place)
	op.in, op.permit = nil, permit
	s.stats.Running++
	s.stats.PeakRunning = max(s.stats.PeakRunning, s.stats.Running)

	started := time.Now()
	go op.run(func(err error) {
		s.finish(op, Completion{Queued: started.Sub(op.acceptedAt), Running: time.Since(started), Err: err})
	})
}

// withdraw ends an operation that has not started, and leaves any other alone. It needs s.mu.
func (s *Scheduler) withdraw(op *operation, err error) {
	from := op.in
	if from == nil {
		return
	}
	from.Remove(op.place)
	op.in = nil
	op.cancel()
	if from == &s.blocked {
		op.accepted <- err
		s.unfinished.Done()
		return
	}
	go s.finish(op, Completion{Queued: time.Since(op.acceptedAt), Err: err})
}

func (s *Scheduler) finish(op *operation, completion Completion) {
	defer s.unfinished.Done()
	s.mu.Lock()
	op.err, op.finished = completion.Err, true
	if op.err != nil || op.unwanted {
		op.permit.Release()
	}
	if op.permit != nil {
		s.stats.Running--
	}
	s.stats.Completed++
	s.stats.TimeQueued += completion.Queued
	s.stats.TimeRunning += completion.Running
	s.advance()
	s.mu.Unlock()

	op.cancel()
	if s.config.OnDone != nil {
		s.config.OnDone(completion)
	}
	close(op.done)
}
