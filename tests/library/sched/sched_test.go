package sched_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/sched"
)

// rig is a scheduler whose running places are all taken, by operations of 10 bytes that wait to be told.
type rig struct {
	*testing.T
	*sched.Scheduler
	limit     int
	running   []*job
	completed chan sched.Completion
}

type job struct {
	*sched.Task[string]
	cancel           context.CancelFunc
	started, noticed chan struct{}
	// finish runs inside the operation and ends it.
	finish chan func()
}

func newJob(ctx context.Context) (context.Context, *job, sched.Func[string]) {
	j := &job{started: make(chan struct{}), noticed: make(chan struct{}), finish: make(chan func(), 1)}
	ctx, j.cancel = context.WithCancel(ctx)
	return ctx, j, func(ctx context.Context, _ *budget.Permit) (string, error) {
		close(j.started)
		defer context.AfterFunc(ctx, func() { close(j.noticed) })()
		(<-j.finish)()
		return "result", nil
	}
}

func (r *rig) submit(bytes int64) *job {
	ctx, j, fn := newJob(r.Context())
	var err error
	j.Task, err = sched.Submit(ctx, r.Scheduler, bytes, fn)
	h.Check(r, err)
	synctest.Wait()
	return j
}

func (j *job) end() {
	j.finish <- func() {}
	synctest.Wait()
}

func happened(event chan struct{}) bool {
	synctest.Wait()
	select {
	case <-event:
		return true
	default:
		return false
	}
}

func (r *rig) expect(running, queued int, bytes int64) {
	r.Helper()
	synctest.Wait()
	stats := r.Stats()
	h.Equal(r, "running, queued, bytes", fmt.Sprint(stats.Running, stats.Queued, stats.Bytes), fmt.Sprint(running, queued, bytes))
}

func (r *rig) expectError(j *job, want error) {
	r.Helper()
	if _, err := j.Wait(r.Context()); !errors.Is(err, want) {
		r.Fatalf("got %v, want %v", err, want)
	}
}

func atLimitsOneAndFour(t *testing.T, test func(r *rig, full int64)) {
	for _, limit := range []int{1, 4} {
		t.Run(fmt.Sprint("limit ", limit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := &rig{T: t, limit: limit, completed: make(chan sched.Completion, 100)}
				var err error
				r.Scheduler, err = sched.New(sched.Config{
					Running: limit, Queued: 2, Budget: budget.New(100), OnDone: func(c sched.Completion) { r.completed <- c },
				})
				h.Check(t, err)
				for range limit {
					r.running = append(r.running, r.submit(10))
				}
				test(r, int64(10*limit))
				for _, j := range r.running {
					j.Release()
					j.end()
				}
				r.Close()
				r.expect(0, 0, 0)
			})
		})
	}
}

func TestCancelledWhileQueuedNeverRunsAndLeavesAtOnce(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		queued := r.submit(10)
		r.expect(r.limit, 1, full)
		queued.cancel()
		r.expect(r.limit, 0, full)
		r.expectError(queued, context.Canceled)
		r.running[0].end()
		h.Equal(r, "started", happened(queued.started), false)
	})
}

func TestARequesterThatStopsWaitingDoesNotCancel(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		queued := r.submit(5)
		impatient, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		_, err := queued.Wait(impatient)
		h.Equal(r, "error", err, context.DeadlineExceeded)
		queued.Release()
		r.running[0].end()
		h.Equal(r, "started and not cancelled", happened(queued.started) && !happened(queued.noticed), true)
		r.expect(r.limit, 0, full+5)
		queued.end()
		r.expect(r.limit-1, 0, full)
	})
}

func TestCancelledAfterItStartedKeepsItsPlaceUntilItReturns(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		next := r.submit(5)
		r.running[0].Cancel()
		h.Equal(r, "told", happened(r.running[0].noticed), true)
		r.expect(r.limit, 1, full)
		r.running[0].end()
		r.expectError(r.running[0], context.Canceled)
		r.expect(r.limit, 0, full-5)
		r.running[0] = next
	})
}

func TestCancelledWithTheRequesterGoneIsStillObserved(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		r.running[0].cancel()
		r.expect(r.limit, 0, full)
		h.Equal(r, "completions", len(r.completed), 0)
		r.running[0].end()
		h.Equal(r, "observed", (<-r.completed).Err, context.Canceled)
		r.expect(r.limit-1, 0, full-10)
	})
}

func TestAPanicIsTheOperationsError(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		r.running[0].finish <- func() { panic("broken gear") }
		r.expectError(r.running[0], sched.ErrPanicked)
		h.Contains(r, (<-r.completed).Err.Error(), "broken gear")
		r.expect(r.limit-1, 0, full-10)
	})
}

func TestPastTheQueueBoundSubmittingWaitsOrIsRefused(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		first, second := r.submit(0), r.submit(0)
		ctx, third, fn := newJob(r.Context())
		_, err := sched.TrySubmit(ctx, r.Scheduler, 0, fn)
		h.Equal(r, "error", err, sched.ErrFull)
		_, err = sched.Submit(ctx, r.Scheduler, 101, fn)
		h.Equal(r, "too large", errors.Is(err, budget.ErrTooLarge), true)
		impatient, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err = sched.Submit(impatient, r.Scheduler, 0, fn)
		h.Equal(r, "error", err, context.DeadlineExceeded)

		submitted := h.Go(func() (err error) { third.Task, err = sched.Submit(ctx, r.Scheduler, 0, fn); return err })
		r.expect(r.limit, 2, full)
		h.Equal(r, "accepted", len(submitted), 0)
		r.running[0].end()
		h.Check(r, <-submitted)
		for _, j := range []*job{first, second, third} {
			h.Equal(r, "started in turn", happened(j.started), true)
			j.end()
		}
	})
}

func TestAResultKeepsItsBytesUntilReleased(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		large, small := r.submit(101-full), r.submit(1)
		r.running[0].end()
		result, err := r.running[0].Wait(r.Context())
		h.Check(r, err)
		h.Equal(r, "result", result, "result")
		r.expect(r.limit-1, 2, full)

		r.running[0].Release()
		r.running[0].Release()
		r.expect(r.limit, 1, 91)
		small.Cancel()
		r.running[0] = large
	})
}

func TestClosingJoinsStartedWorkAndEndsTheRest(t *testing.T) {
	atLimitsOneAndFour(t, func(r *rig, full int64) {
		queued := r.submit(10)
		time.Sleep(time.Second)
		closed := make(chan struct{})
		go func() { r.Close(); close(closed) }()
		r.expectError(queued, sched.ErrClosed)
		_, _, fn := newJob(r.Context())
		_, err := sched.Submit(r.Context(), r.Scheduler, 0, fn)
		h.Equal(r, "error", err, sched.ErrClosed)

		time.Sleep(2 * time.Second)
		for _, j := range r.running {
			h.Equal(r, "closed early", happened(closed), false)
			j.end()
		}
		h.Equal(r, "closed", happened(closed), true)
		h.Equal(r, "stats", r.Stats(), sched.Stats{
			PeakRunning: r.limit, PeakQueued: 1, Bytes: full, PeakBytes: full,
			Completed: int64(r.limit) + 1, TimeQueued: time.Second, TimeRunning: time.Duration(r.limit) * 3 * time.Second,
		})
	})
}
