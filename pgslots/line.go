package pgslots

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Line makes goroutines wait in the process, in order, before they take a connection. Use one Line for each queue. The zero
// value is ready to use.
//
// Only the goroutines at its front go to the database, and each leaves the Line as soon as it is admitted. The
// process therefore uses at most the queue's limit plus front connections for that queue, whatever the limit is or
// becomes. The database's order begins at the front: a busy process competes with others as front callers. A front that has to
// wait brings back the queue's timeout, max_waiting and key_max_waiting, and the Line holds all its goroutines to them.
//
// Each value of Options.Key has a front of its own, so that the database can share the slots among the keys. Beyond
// LineConfig.FrontKeys keys, they take turns at having one.
type Line struct {
	config LineConfig
	// lastPool spares most calls a copy of their pool's settings.
	lastPool atomic.Pointer[poolHooks]

	mu     sync.Mutex
	length int
	queues map[string]*queueInLine
	// order has the keys whose goroutines wait, the next to go first.
	order list.List
	// atFront counts the keys that have a goroutine in the database, apart from the guest.
	atFront int
	// guest has the front that is kept for a key that has just come, and so probably holds nothing.
	guest *keyInLine
	// seats, in the Line of a pool, choose the front instead.
	seats *seats
}

// LineConfig describes a Line. The zero value has a front of one, and the queue's bounds.
type LineConfig struct {
	// Front is how many goroutines go to the database at once; less than 1 counts as 1. With 1 they are admitted in exactly
	// their order, at most one per round trip. With more, those at the front together may pass each other.
	Front int
	// FrontKeys is how many keys may be at the front together; less than 1 counts as 8. One more may join them that has
	// just come. The others wait for an admission, so set it to the number of busy keys, or to the queue's limit if that is less.
	FrontKeys int
	// MaxWaiting is how many goroutines may be in the Line, those at its front included, before newcomers get ErrQueueFull.
	// A key that has nobody there is still let in, and the last of the longest key gets that error instead.
	// KeyMaxWaiting is the same bound for each key. They can lower the queue's bounds but not raise them. Zero leaves those.
	MaxWaiting, KeyMaxWaiting int
	// Turn, if set, saves short transactions the cost of a slot each. For that long after an admission, a transaction that
	// ends hands its connection and its slot to the next goroutine with the same key. The limit holds exactly, but a waiter
	// can be passed for one turn by each holder. It applies to Begin and BeginFunc on a pool that connects straight to the
	// server, and has no hooks for acquiring or releasing a connection. Other calls take a slot each.
	Turn time.Duration
}

type keyInLine struct {
	name      string
	queue     *queueInLine
	atFront   int
	hasHadAGo bool
	// waiting has a *waiter for each that is behind the front.
	waiting list.List
	inOrder *list.Element
}

func (k *keyInLine) length() int { return k.atFront + k.waiting.Len() }

func (k *keyInLine) first() *waiter { return k.waiting.Front().Value.(*waiter) }

// waiter is a request in a Line. While it is behind the front, the Line's lock guards it.
type waiter struct {
	*request
	line *Line
	// inQueue and inKey say where it waits in the Line.
	inQueue, inKey string
	// key is set while it is in the Line, and behind while it is not at the front.
	key    *keyInLine
	behind *list.Element
	// ready gives it a turn, or nil to go to the front, unless it is refused.
	ready   chan *turn
	refusal error
	expiry  *time.Timer
	// wasBehind says that the database has not seen the whole wait, and foundBusy that it had no slot free.
	wasBehind, foundBusy bool
	seat
}

// NewLine returns a Line with that LineConfig.Front.
func NewLine(front int) *Line { return NewLineWith(LineConfig{Front: front}) }

// NewLineWith returns a Line that is empty.
func NewLineWith(config LineConfig) *Line { return &Line{config: config} }

// Len returns how many goroutines are in the Line, those at its front included.
func (l *Line) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.length
}

// takeAtFront runs take at the front or with a turn.
func (l *Line) takeAtFront(ctx context.Context, w *waiter, take taker) (err error) {
	defer l.leave(w)
	if w.inherited, err = l.enter(ctx, w); err != nil {
		return err
	}
	return take(ctx, w.request)
}

// enter returns a turn, or else nil at the front.
func (l *Line) enter(ctx context.Context, w *waiter) (*turn, error) {
	l.mu.Lock()
	k := l.keyOf(w)
	k.queue.busy = k.queue.busy || w.foundBusy
	if w.mayWait && !w.returning {
		if err := l.checkRoom(w, k); err != nil {
			l.forgetIfEmpty(k)
			l.mu.Unlock()
			return nil, err
		}
	}
	l.join(w, k)
	if w.behind = k.waiting.PushBack(w); w.returning {
		k.waiting.MoveToFront(w.behind)
	}
	if k.inOrder == nil {
		k.inOrder = l.order.PushBack(k)
	}
	l.advance()
	if w.behind != nil && w.mayWait {
		w.wasBehind = true
		l.setExpiry(w)
		l.mu.Unlock()
		select {
		case inherited := <-w.ready:
			return inherited, w.refusal
		case <-ctx.Done():
		}
		l.mu.Lock()
	}
	defer l.mu.Unlock()
	if w.behind == nil {
		return <-w.ready, w.refusal // If the context has ended, the next step finds that out and gives this back.
	}
	w.aheadInLine = w.ahead()
	l.stepOut(w)
	l.depart(w)
	if w.mayWait {
		return nil, ctx.Err()
	}
	return nil, ErrBusy
}

func (w *waiter) ahead() int {
	ahead := w.key.atFront
	for other := w.behind.Prev(); other != nil; other = other.Prev() {
		ahead++
	}
	return ahead
}

func (l *Line) keyOf(w *waiter) *keyInLine {
	q := l.queueNamed(w.inQueue)
	if q.keys[w.inKey] == nil {
		q.keys[w.inKey] = &keyInLine{name: w.inKey, queue: q}
	}
	return q.keys[w.inKey]
}

func (l *Line) join(w *waiter, k *keyInLine) {
	w.key = k
	l.length++
	k.queue.length++
}

// stepOut takes a waiter from those behind the front.
func (l *Line) stepOut(w *waiter) {
	k := w.key
	k.waiting.Remove(w.behind)
	if w.behind = nil; w.expiry != nil {
		w.expiry.Stop()
	}
	if k.waiting.Len() == 0 {
		l.order.Remove(k.inOrder)
		k.inOrder = nil
	}
}

// dismiss sends a waiter away from behind the front, with a turn or a refusal.
func (l *Line) dismiss(w *waiter, t *turn, refusal error) {
	l.stepOut(w)
	l.depart(w)
	w.refusal = refusal
	w.ready <- t
}

// leave does nothing unless the waiter is at the front.
func (l *Line) leave(w *waiter) {
	if w.key == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	k := w.key
	k.queue.busy = k.queue.busy && w.foundBusy
	k.atFront--
	switch {
	case l.seats != nil:
		l.seats.free(w)
	case k.atFront > 0:
	case l.guest == k:
		l.guest = nil
	default:
		l.atFront--
	}
	if k.atFront == 0 && k.inOrder != nil {
		l.order.MoveToBack(k.inOrder)
	}
	l.depart(w)
}

// heir is the next goroutine of the waiter's key, if that can use the turn.
func (l *Line) heir(w *waiter, t *turn) *waiter {
	if k := l.keyWithWaiters(w); k != nil && k.first().accepts == t.kind {
		return k.first()
	}
	return nil
}

func (l *Line) hasHeir(w *waiter, t *turn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.heir(w, t) != nil
}

func (l *Line) handOn(w *waiter, t *turn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	heir := l.heir(w, t)
	if heir != nil {
		l.dismiss(heir, t, nil)
	}
	return heir != nil
}

// keyWithWaiters returns nil unless the waiter's key has someone behind the front.
func (l *Line) keyWithWaiters(w *waiter) *keyInLine {
	if q := l.queues[w.inQueue]; q != nil {
		if k := q.keys[w.inKey]; k != nil && k.waiting.Len() > 0 {
			return k
		}
	}
	return nil
}

// depart counts a waiter out, and fills the front.
func (l *Line) depart(w *waiter) {
	l.length--
	w.key.queue.length--
	l.forgetIfEmpty(w.key)
	w.key = nil
	l.advance()
}

func (l *Line) forgetIfEmpty(k *keyInLine) {
	if k.length() == 0 {
		delete(k.queue.keys, k.name)
		l.forgetIfIdle(k.queue)
	}
}

// advance lets goroutines go to the front. It stops at a key that finds no room, so that those at the front make way.
func (l *Line) advance() {
	if l.seats != nil {
		l.fillSeats()
		return
	}
	for next := l.order.Front(); next != nil; {
		k := next.Value.(*keyInLine)
		if k.atFront >= max(l.config.Front, 1) {
			next = next.Next()
			continue
		}
		if k.atFront == 0 {
			if l.atFront == cmp.Or(max(l.config.FrontKeys, 0), 8) {
				l.inviteGuest()
				return
			}
			l.atFront++
		}
		l.moveUp(k)
		next = l.order.Front()
	}
}

func (l *Line) inviteGuest() {
	for next := l.order.Front(); next != nil && l.guest == nil; next = next.Next() {
		if k := next.Value.(*keyInLine); !k.hasHadAGo {
			l.guest = k
			l.moveUp(k)
		}
	}
}

// moveUp sends the key's next goroutine to the front.
func (l *Line) moveUp(k *keyInLine) {
	k.atFront, k.hasHadAGo = k.atFront+1, true
	l.order.MoveToBack(k.inOrder)
	w := k.first()
	l.stepOut(w)
	w.ready <- nil
}
