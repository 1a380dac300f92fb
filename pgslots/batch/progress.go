package batch

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const recordEvery = 500 * time.Millisecond

// progress carries a PerMessage handler's results to its worker while the batch is still out. It is nil with no worker.
type progress struct {
	mu      sync.Mutex
	pending resultsByID
	// recorded belongs to the worker.
	recorded resultsByID
	// cut asks the handler to hand the rest back.
	cut atomic.Bool
}

func (p *progress) add(id int64, result error) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending[id] = result
}

func (p *progress) isCut() bool { return p != nil && p.cut.Load() }

// unrecorded leaves out of a batch and its results the messages that have been settled already.
func (p *progress) unrecorded(b Batch, handlerErr error) (Batch, error) {
	if byID, ok := errors.AsType[resultsByID](handlerErr); ok && len(p.recorded) > 0 {
		maps.DeleteFunc(byID, func(id int64, _ error) bool { return p.recorded.has(id) })
		b.Messages = slices.DeleteFunc(slices.Clone(b.Messages), func(m Message) bool { return p.recorded.has(m.ID) })
	}
	return b, handlerErr
}

// recordProgress settles the messages that have results by now, and keeps the others leased.
func (w *worker) recordProgress(ctx context.Context, b Batch) error {
	p := b.progress
	p.mu.Lock()
	results := p.pending
	p.pending = resultsByID{}
	p.mu.Unlock()
	if len(results) == 0 {
		return nil
	}
	b.Messages = slices.DeleteFunc(slices.Clone(b.Messages), func(m Message) bool { return !results.has(m.ID) })
	blamed := w.note(b, results)
	// The rest must wait for its turn among the failing destinations.
	p.cut.Store(w.breakers.isFailing(b.Destination))
	if err := w.consumer.call(ctx, settlementOf(b, resultsOf(b, results), blamed, true)); err != nil {
		return err
	}
	maps.Copy(p.recorded, results)
	return nil
}
