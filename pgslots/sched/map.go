package sched

import (
	"context"
	"errors"
	"iter"

	"github.com/pgslots/pgslots/pgslots/budget"
)

// Map runs fn for each input, and yields the results in the inputs' order. Each call retains at most bytes(input), which
// return when the loop moves past its result. Map takes an input only as room comes free, at most Running plus Queued ahead
// of the loop, so its own results can never fill the budget and stall it.
//
// The first error, in the inputs' order, is the last thing yielded. However the loop ends, the calls that are left are
// cancelled, and have returned by then.
func Map[In, Out any](
	ctx context.Context, s *Scheduler, inputs iter.Seq[In], bytes func(In) int64, fn func(context.Context, In, *budget.Permit) (Out, error),
) iter.Seq2[Out, error] {
	return func(yield func(Out, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		var pending []*Task[Out]
		defer func() {
			cancel()
			for _, task := range pending {
				task.Release()
				<-task.op.done
			}
		}()
		yieldOldest := func() bool {
			result, err := pending[0].Wait(context.WithoutCancel(ctx))
			more := yield(result, err) && err == nil
			pending[0].Release()
			pending[0], pending = nil, pending[1:]
			return more
		}

		var refusal error
		for input := range inputs {
			size, call := bytes(input), func(ctx context.Context, permit *budget.Permit) (Out, error) { return fn(ctx, input, permit) }
			// It waits for room only with no result in hand, since that result may be what fills the budget.
			task, err := submit(ctx, s, size, call, len(pending) == 0)
			for errors.Is(err, ErrFull) {
				if !yieldOldest() {
					return
				}
				task, err = submit(ctx, s, size, call, len(pending) == 0)
			}
			if refusal = err; err != nil {
				break
			}
			pending = append(pending, task)
			if len(pending)-s.config.Running >= s.config.Queued && !yieldOldest() {
				return
			}
		}
		for len(pending) > 0 {
			if !yieldOldest() {
				return
			}
		}
		if refusal != nil {
			var none Out
			yield(none, refusal)
		}
	}
}
