package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/sched"
)

// Stream is All for results of any size: it yields the roots one by one, loading them in pages that together stay within
// Options.MaxBytes. The plan's queries must be able to stand as subqueries.
//
// The budget counts rows, from before they are read until the loop has moved past their page. A row is the length of its
// values as text, plus 64. What the consumer keeps, and the growth of values as they are decoded, is not counted. A root
// whose tree takes up to three quarters of the budget always fits.
//
// An error is the last thing yielded, and may follow roots that were each complete. However the loop ends, every
// connection, slot and byte is back by then.
func Stream[T any](ctx context.Context, source Source, plan Plan[T], opts Options) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		wanted := true
		err := stream(ctx, source, plan, opts, func(root T) bool {
			wanted = yield(root, nil)
			return wanted
		})
		if err != nil && wanted {
			var none T
			yield(none, err)
		}
	}
}

func stream[T any](callers context.Context, source Source, plan Plan[T], opts Options, yield func(T) bool) (err error) {
	flexible := opts.MaxBytes == 0
	if opts, err = source.check(opts); err != nil {
		return err
	}
	if opts.MaxStall > 0 && !source.pooled {
		return fmt.Errorf("%w: MaxStall needs a pool, whose connections the load may take away", pgslots.ErrInvalid)
	}
	pages, err := sched.New(sched.Config{Running: 1, Queued: 1, Budget: budget.New(opts.MaxBytes)})
	if err != nil {
		return err
	}
	// All at once and first: a load that held a slot while waiting for bytes could wait for one that wants its slot.
	share, err := reserveShare(callers, &opts, flexible)
	if err != nil {
		return err
	}
	defer share.release()
	ctx, cancel := context.WithCancelCause(callers)
	defer cancel(nil)
	r, err := source.open(ctx, opts, demand{width: plan.shape.lanes(), held: true, measured: true, shape: plan.shape})
	if err != nil {
		return err
	}
	p := newPager(plan, r, share.bytes)
	declared := false
	shutDown := sync.OnceValue(func() error {
		cancel(nil)
		pages.Close()
		if declared && !source.pooled {
			ctx, cancel := interrupt.CleanupContext(ctx)
			defer cancel()
			_ = p.closeCursor(ctx) // It fails only in a transaction that has failed, which takes the cursor with it.
		}
		return r.Close(ctx)
	})
	defer func() {
		if closeErr := shutDown(); err == nil {
			err = closeErr
		} else if cause := context.Cause(ctx); errors.Is(cause, ErrStalled) || callers.Err() != nil {
			err = cmp.Or(callers.Err(), cause) // Whatever else went wrong followed from this.
		}
	}()
	if err := p.declare(ctx); err != nil {
		return err
	}
	declared = true
	if source.pooled {
		// Also while the consumer is stuck.
		defer context.AfterFunc(ctx, func() { _ = shutDown() })()
	}
	if source.pooled && opts.MaxStall != pgslots.Unlimited {
		yield = watchForStalls(ctx, cmp.Or(opts.MaxStall, defaultMaxStall), cancel, yield)
	}
	if opts.Budget != nil {
		yield = watchLoop(share, yield)
	}
	return deliver(ctx, pages, p, share, source.pooled, yield)
}

// deliver yields page after page. With readAhead it loads one while the consumer works through the one before.
func deliver[T any](ctx context.Context, pages *sched.Scheduler, p *pager[T], share *share, readAhead bool, yield func(T) bool) error {
	var task *sched.Task[page[T]]
	var allowance int64
	var err error
	submit := func(bytes int64) {
		allowance = bytes
		task, err = sched.Submit(ctx, pages, bytes, p.next)
	}
	for submit(share.bytes / 2); err == nil; {
		current := task
		// Not ctx: the connection is the page's until it has returned.
		loaded, pageErr := current.Wait(context.WithoutCancel(ctx))
		if pageErr != nil {
			return pageErr
		}
		if loaded.tooLarge != "" {
			current.Release()
			more := share.above(allowance)
			if more == allowance {
				return &Error{Path: loaded.tooLarge, Err: fmt.Errorf(
					"%w: one root with its descendants does not fit the budget of %d bytes; raise it, or select less", ErrTooLarge, allowance)}
			}
			submit(more)
			continue
		}
		share.shrinkTo(loaded.bytes)
		ahead := readAhead && allowance <= share.bytes/2
		if ahead && !loaded.last {
			submit(share.bytes / 2)
		}
		for _, root := range loaded.roots {
			if ctx.Err() != nil || !yield(root) {
				return ctx.Err()
			}
		}
		clear(loaded.roots)
		current.Release()
		share.shrinkTo(0)
		if loaded.last {
			return nil
		}
		if !ahead {
			submit(share.bytes / 2)
		}
	}
	return err
}

// watchForStalls looks now and then, since a timer for each root would slow a stream of small ones.
func watchForStalls[T any](ctx context.Context, maxStall time.Duration, cancel context.CancelCauseFunc, yield func(T) bool) func(T) bool {
	var steps atomic.Int64 // Odd while the consumer has a root.
	go func() {
		seen, since := int64(0), time.Now()
		for interrupt.Sleep(ctx, min(maxStall/8, time.Second)+time.Millisecond) {
			if step := steps.Load(); step != seen {
				seen, since = step, time.Now()
			} else if step%2 == 1 && time.Since(since) >= maxStall {
				cancel(fmt.Errorf("%w for more than %v; raise MaxStall if one root needs longer", ErrStalled, maxStall))
			}
		}
	}()
	return func(root T) bool {
		steps.Add(1)
		defer steps.Add(1)
		return yield(root)
	}
}
