package pgslots

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/pgslots/pgslots/internal/admit"
)

// boundsLife is how long a Line goes by the bounds that it has read, before its next waiter in the database reads them again.
const boundsLife = time.Second

// queueInLine is those in a Line who have one Options.Queue.
type queueInLine struct {
	name   string
	keys   map[string]*keyInLine
	length int
	bounds admit.Bounds
	readAt time.Time
	// busy says that the last to ask found no slot free. Until then nobody counts as waiting for the queue.
	busy bool
}

func (l *Line) queueNamed(name string) *queueInLine {
	if l.queues == nil {
		l.queues = map[string]*queueInLine{}
	}
	if l.queues[name] == nil {
		l.queues[name] = &queueInLine{name: name, keys: map[string]*keyInLine{}, bounds: admit.NoBounds}
	}
	return l.queues[name]
}

// forgetIfIdle keeps only what the database has told, so that wrong names do not pile up.
func (l *Line) forgetIfIdle(q *queueInLine) {
	if len(q.keys) == 0 {
		if q.busy = false; q.name != "" && q.bounds.Queue == "" {
			delete(l.queues, q.name)
		}
	}
}

// readBounds refreshes the bounds of the waiter's queue if they are old, and returns them.
func (l *Line) readBounds(ctx context.Context, w *waiter, ask admit.Asker) (admit.Bounds, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	q := l.queueNamed(w.inQueue)
	if time.Since(q.readAt) < boundsLife {
		return q.bounds, nil
	}
	q.readAt = time.Now() // One reader is enough.
	bounds, err := func() (admit.Bounds, error) {
		l.mu.Unlock()
		defer l.mu.Lock()
		return admit.ReadBounds(ctx, ask, w.Queue)
	}()
	if q = l.queueNamed(w.inQueue); err != nil {
		q.readAt = time.Time{}
		return bounds, err
	}
	changed := bounds.TimeoutMs != q.bounds.TimeoutMs
	if q.bounds, q.readAt = bounds, time.Now(); changed {
		for _, k := range q.keys {
			for next := k.waiting.Front(); next != nil; next = next.Next() {
				l.setExpiry(next.Value.(*waiter))
			}
		}
	}
	return bounds, nil
}

// beforeWait is called when the database has no slot for the waiter, and again during a long wait.
func (l *Line) beforeWait(ctx context.Context, w *waiter, ask admit.Asker) error {
	if w.key == nil && !w.returning && l.hasHooks(w.pool) { // Only the database knows what role or key they have given this caller.
		own, err := admit.ReadBounds(ctx, ask, w.Queue)
		if err != nil {
			return err
		}
		w.inQueue, w.inKey = cmp.Or(w.Queue, own.Queue), cmp.Or(w.Key, own.Key)
	}
	w.foundBusy = true
	mayStay, anyBehind := l.findSeat(w)
	// Where the database sees every waiter, it applies the bounds itself.
	if l.seats == nil || !mayStay || anyBehind || w.wasBehind {
		bounds, err := l.readBounds(ctx, w, ask)
		if err != nil {
			return err
		}
		if w.wasBehind && bounds.TimeoutMs > 0 {
			w.queueDeadline = w.arrived.Add(bounds.Timeout())
		}
		l.refuseSurplus(w.inQueue)
	}
	if !mayStay {
		return errNoSeat
	}
	return nil
}

// refuseSurplus sends away the last of those who came before the queue was known to be busy, or its bounds were.
func (l *Line) refuseSurplus(queue string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	q := l.queueNamed(queue)
	q.busy = true
	if q.length > q.bounds.KeyMaxWaiting {
		for _, k := range q.keys {
			for k.name != "" && k.length() > q.bounds.KeyMaxWaiting && k.waiting.Len() > 0 {
				l.refuseLast(k, CauseKeyMaxWaiting, q.bounds.KeyMaxWaiting)
			}
		}
	}
	for q.length > q.bounds.MaxWaiting && l.shortenLongest(q, 1, q.bounds.MaxWaiting) { //nolint:revive // the condition does the work
	}
}

func (l *Line) checkRoom(w *waiter, k *keyInLine) error {
	q := k.queue
	isFull := func(length, own, queues int) bool { return own > 0 && length >= own || q.busy && length >= queues }
	keyMaxWaiting := q.bounds.KeyMaxWaiting
	if k.name == "" { // The queue may tell these apart by a setting that only the database sees.
		keyMaxWaiting = admit.NoBounds.KeyMaxWaiting
	}
	switch {
	case isFull(k.length(), l.config.KeyMaxWaiting, keyMaxWaiting):
		return q.full(w, CauseKeyMaxWaiting, k.length())
	case isFull(q.length, l.config.MaxWaiting, q.bounds.MaxWaiting) && (k.length() > 0 || !l.shortenLongest(q, 2, q.length)):
		return q.full(w, CauseMaxWaiting, q.length)
	}
	return nil
}

// shortenLongest refuses the last goroutine of the queue's longest key, and reports whether one was at least that long.
func (l *Line) shortenLongest(q *queueInLine, atLeast, waiting int) bool {
	var longest *keyInLine
	for next := l.order.Back(); next != nil; next = next.Prev() {
		if k := next.Value.(*keyInLine); k.queue == q && k.length() >= atLeast {
			longest, atLeast = k, k.length()+1
		}
	}
	if longest != nil {
		l.refuseLast(longest, CauseMaxWaiting, waiting)
	}
	return longest != nil
}

func (l *Line) refuseLast(k *keyInLine, cause Cause, waiting int) {
	last := k.waiting.Back().Value.(*waiter)
	l.dismiss(last, nil, k.queue.full(last, cause, waiting))
}

// setExpiry holds a waiter behind the front to the queue's timeout, counted from its arrival.
func (l *Line) setExpiry(w *waiter) {
	if w.expiry != nil {
		w.expiry.Stop()
	}
	q := w.key.queue
	if timeout := q.bounds.Timeout(); timeout > 0 {
		w.expiry = time.AfterFunc(time.Until(w.arrived.Add(timeout)), func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			if w.behind != nil {
				l.dismiss(w, nil, &Refusal{Cause: CauseTimeout, Queue: q.trueName(), Key: w.inKey, Ahead: w.ahead(),
					err: fmt.Errorf("%w of queue %q, after its queue_timeout of %v", ErrTimeout, q.trueName(), timeout)})
			}
		})
	}
}

func (q *queueInLine) trueName() string { return cmp.Or(q.bounds.Queue, q.name) }

func (q *queueInLine) full(w *waiter, cause Cause, waiting int) *Refusal {
	return &Refusal{Cause: cause, Queue: q.trueName(), Key: w.inKey, Ahead: waiting,
		err: fmt.Errorf("%w for queue %q: %d wait in this process, which is the %s", ErrQueueFull, q.trueName(), waiting, cause)}
}

// trueName gives the database's name for an Options.Queue, if that is known.
func (l *Line) trueName(queue string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if q := l.queues[queue]; q != nil {
		return q.trueName()
	}
	return queue
}
