package pgslots

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// Line makes goroutines wait in the process, in order, before they take a connection. Use one Line for each queue.
//
// Only the goroutines at its front go to the database, and each leaves the Line as soon as it is admitted. The
// process therefore uses at most the queue's limit plus front connections for that queue, whatever the limit is or
// becomes. The database's order begins at the front: a busy process competes with others as front callers, and the
// queue's own timeout and max_waiting do not apply behind them. Bound that part with Options.Timeout or the context.
type Line struct {
	front *semaphore.Weighted
}

// NewLine returns a Line that lets front goroutines go to the database at once; less than 1 counts as 1. With 1 they
// are admitted in exactly their order, at most one per round trip. With more, those at the front together may pass
// each other.
func NewLine(front int) *Line {
	return &Line{front: semaphore.NewWeighted(int64(max(front, 1)))}
}

func (l *Line) enter(ctx context.Context, mayWait bool) error {
	if mayWait {
		return l.front.Acquire(ctx, 1)
	}
	if !l.front.TryAcquire(1) {
		return ErrBusy
	}
	return nil
}

func (l *Line) leave() { l.front.Release(1) }
