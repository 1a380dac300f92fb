package sched_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/sched"
)

func endless(yield func(int) bool) {
	for i := 0; yield(i); {
		i++
	}
}

func scheduler(t *testing.T, config sched.Config) *sched.Scheduler {
	s, err := sched.New(config)
	h.Check(t, err)
	t.Cleanup(s.Close)
	return s
}

func TestMapKeepsItsOrderAndItsBounds(t *testing.T) {
	for _, queued := range []int{0, 1, 50} {
		for _, size := range []int64{0, 7, 30} {
			synctest.Test(t, func(t *testing.T) {
				s := scheduler(t, sched.Config{Running: 3, Queued: queued, Budget: budget.New(30)})
				var started atomic.Int64
				next := 0
				for got, err := range sched.Map(t.Context(), s, endless, func(int) int64 { return size },
					func(_ context.Context, n int, _ *budget.Permit) (int, error) {
						started.Add(1)
						time.Sleep(time.Duration(10-n%10) * time.Second)
						return n, nil
					}) {
					h.Check(t, err)
					h.Equal(t, "result", got, next)
					time.Sleep(time.Minute)
					h.Equal(t, "not too far ahead", int(started.Load())-next <= 3+queued, true)
					h.Equal(t, "the result keeps its bytes", s.Stats().Bytes >= size, true)
					if next++; next == 100 {
						break
					}
				}
				synctest.Wait() // Bytes granted to a call just as it was cancelled go back on another goroutine.
				stats := s.Stats()
				h.Equal(t, "left over", [3]int{stats.Running, stats.Queued, int(stats.Bytes)}, [3]int{})
				h.Equal(t, "most at once", stats.PeakRunning, map[int64]int{0: 3, 7: 3, 30: 1}[size])
			})
		}
	}
}

func TestMapEndsAtItsFirstError(t *testing.T) {
	failure := errors.New("failure")
	for third, want := range map[int64]error{1: failure, 2: sched.ErrPanicked, 3: context.Canceled, 99: budget.ErrTooLarge} {
		synctest.Test(t, func(t *testing.T) {
			s := scheduler(t, sched.Config{Running: 4, Queued: 4, Budget: budget.New(50)})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var errs []error
			for _, err := range sched.Map(ctx, s, slices.Values([]int64{0, 0, third, 4, 4, 4}), func(n int64) int64 { return n },
				func(ctx context.Context, n int64, _ *budget.Permit) (int64, error) {
					time.Sleep(time.Duration(n) * time.Second)
					switch n {
					case 1:
						return 0, failure
					case 2:
						panic("boom")
					case 3:
						cancel()
					case 4:
						<-ctx.Done()
					}
					return n, nil
				}) {
				errs = append(errs, err)
			}
			h.Equal(t, "results", len(errs), 3)
			h.Check(t, errors.Join(errs[:2]...))
			h.ErrorIs(t, errs[2], want)
			h.Equal(t, "left over", int64(s.Stats().Running)+s.Stats().Bytes, 0)
		})
	}
}

func TestShutdownFinishesWhatWasAccepted(t *testing.T) {
	for patience, want := range map[time.Duration]struct {
		ran int64
		err error
	}{time.Hour: {20, nil}, 2500 * time.Millisecond: {6, context.DeadlineExceeded}} {
		synctest.Test(t, func(t *testing.T) {
			s := scheduler(t, sched.Config{Running: 2, Queued: 18})
			var ran atomic.Int64
			submit := func() error {
				_, err := sched.Submit(t.Context(), s, 0, func(context.Context, *budget.Permit) (int64, error) {
					time.Sleep(time.Second)
					return ran.Add(1), nil
				})
				return err
			}
			for range 20 {
				h.Check(t, submit())
			}
			blocked := h.Go(submit)
			synctest.Wait()
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			h.ErrorIs(t, s.Shutdown(ctx), want.err)
			h.Equal(t, "operations that ran", ran.Load(), want.ran)
			h.ErrorIs(t, <-blocked, sched.ErrClosed)
			h.ErrorIs(t, submit(), sched.ErrClosed)
		})
	}
}
