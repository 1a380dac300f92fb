package pgslots

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// Line makes goroutines wait in the process, in order, before they take a connection. Use one Line for each queue.
//
// Only the goroutines at its front go to the database, and each leaves the Line as soon as it is admitted. The
// process therefore uses at most the queue's limit plus front connections for that queue, whatever the limit is or
// becomes. The database's order begins at the front: a busy process competes with others as front callers, and the
// queue's own timeout and max_waiting do not apply behind them. Bound that part with LineConfig.MaxWaiting, and with
// Options.Timeout or the context.
//
// Each value of Options.Key has a front of its own, so that the database can share the slots among the keys. Beyond
// LineConfig.FrontKeys keys, they take turns at having one.
type Line struct {
	config LineConfig
	// plainPools notes, for each pool that was asked for a turn, whether it can give one.
	plainPools sync.Map

	mu     sync.Mutex
	length int
	keys   map[string]*keyInLine
	// order has the keys whose goroutines wait, the next to go first.
	order list.List
	// atFront counts the keys that have a goroutine in the database, apart from the guest.
	atFront int
	// guest has the front that is kept for a key that has just come, and so probably holds nothing.
	guest *keyInLine
}

// LineConfig describes a Line. The zero value has a front of one and no bounds.
type LineConfig struct {
	// Front is how many goroutines go to the database at once; less than 1 counts as 1. With 1 they are admitted in exactly
	// their order, at most one per round trip. With more, those at the front together may pass each other.
	Front int
	// FrontKeys is how many keys may be at the front together; less than 1 counts as 8. One more may join them that has
	// just come. The others wait for an admission, so set it to the number of busy keys, or to the queue's limit if that is less.
	FrontKeys int
	// MaxWaiting is how many goroutines may be in the Line, those at its front included, before newcomers get ErrQueueFull.
	// A key that has nobody there is still let in, and the last of the longest key gets that error instead.
	// KeyMaxWaiting is the same bound for each key. Zero sets no bound.
	MaxWaiting, KeyMaxWaiting int
	// Turn, if set, saves short transactions the cost of a slot each. For that long after an admission, a transaction that
	// ends hands its connection and its slot to the next goroutine with the same key. The limit holds exactly, but a waiter
	// can be passed for one turn by each holder. It applies to Begin and BeginFunc on a pool that connects straight to the
	// server, and has no hooks for acquiring or releasing a connection. Other calls take a slot each.
	Turn time.Duration
}

type keyInLine struct {
	atFront   int
	hasHadAGo bool
	// waiting has a *goroutine for each that is behind the front.
	waiting list.List
	inOrder *list.Element
}

type goroutine struct {
	*request
	// ready gives it a turn, or nil to go to the front, unless it is refused.
	ready   chan *turn
	refusal error
}

func (k *keyInLine) length() int { return k.atFront + k.waiting.Len() }

// NewLine returns a Line with that LineConfig.Front.
func NewLine(front int) *Line { return NewLineWith(LineConfig{Front: front}) }

// NewLineWith returns a Line that is empty.
func NewLineWith(config LineConfig) *Line {
	config.Front = max(config.Front, 1)
	if config.FrontKeys < 1 {
		config.FrontKeys = 8
	}
	return &Line{config: config, keys: map[string]*keyInLine{}}
}

// Len returns how many goroutines are in the Line, those at its front included.
func (l *Line) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.length
}

// enter returns a turn, or else nil at the front, which the caller must then leave.
func (l *Line) enter(ctx context.Context, r *request) (*turn, error) {
	me := &goroutine{request: r, ready: make(chan *turn, 1)}
	l.mu.Lock()
	if err := l.checkRoom(r); err != nil {
		l.mu.Unlock()
		return nil, err
	}
	k := l.keys[r.Key]
	if k == nil {
		k = new(keyInLine)
		l.keys[r.Key] = k
	}
	l.length++
	place := k.waiting.PushBack(me)
	if k.inOrder == nil {
		k.inOrder = l.order.PushBack(k)
	}
	l.advance()
	if r.mayWait {
		l.mu.Unlock()
		select {
		case inherited := <-me.ready:
			return inherited, me.refusal
		case <-ctx.Done():
		}
		l.mu.Lock()
	}
	defer l.mu.Unlock()
	select {
	case inherited := <-me.ready:
		return inherited, me.refusal // If the context has ended, the next step finds that out and gives this back.
	default:
	}
	r.aheadInLine = k.atFront
	for other := place.Prev(); other != nil; other = other.Prev() {
		r.aheadInLine++
	}
	k.waiting.Remove(place)
	l.depart(r.Key, k)
	if r.mayWait {
		return nil, ctx.Err()
	}
	return nil, ErrBusy
}

func (l *Line) checkRoom(r *request) error {
	ofKey := 0
	if k := l.keys[r.Key]; k != nil {
		ofKey = k.length()
	}
	switch {
	case !r.mayWait:
	case l.config.KeyMaxWaiting > 0 && ofKey >= l.config.KeyMaxWaiting:
		return lineFull(r, CauseKeyMaxWaiting, ofKey)
	case l.config.MaxWaiting > 0 && l.length >= l.config.MaxWaiting && (ofKey > 0 || !l.shortenLongest()):
		return lineFull(r, CauseMaxWaiting, l.length)
	}
	return nil
}

// shortenLongest refuses the last goroutine of the longest key that has more than one, and reports whether there was one.
func (l *Line) shortenLongest() bool {
	var longest *keyInLine
	for next := l.order.Front(); next != nil; next = next.Next() {
		if k := next.Value.(*keyInLine); k.length() > 1 && (longest == nil || k.length() > longest.length()) {
			longest = k
		}
	}
	if longest == nil {
		return false
	}
	last := longest.waiting.Remove(longest.waiting.Back()).(*goroutine)
	last.refusal = lineFull(last.request, CauseMaxWaiting, l.length)
	l.depart(last.Key, longest)
	last.ready <- nil
	return true
}

func (l *Line) leave(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	k := l.keys[key]
	if k.atFront--; k.atFront == 0 {
		if l.guest == k {
			l.guest = nil
		} else {
			l.atFront--
		}
		if k.inOrder != nil {
			l.order.MoveToBack(k.inOrder)
		}
	}
	l.depart(key, k)
}

// handOn gives the turn to the key's next goroutine, if that can use it.
func (l *Line) handOn(key string, t *turn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	k := l.keys[key]
	if k == nil || k.waiting.Len() == 0 || k.waiting.Front().Value.(*goroutine).accepts != t.kind {
		return false
	}
	k.waiting.Remove(k.waiting.Front()).(*goroutine).ready <- t
	l.depart(key, k)
	return true
}

// depart counts a goroutine out, forgets a key that has nobody left, and fills the front.
func (l *Line) depart(key string, k *keyInLine) {
	l.length--
	if k.waiting.Len() == 0 && k.inOrder != nil {
		l.order.Remove(k.inOrder)
		k.inOrder = nil
	}
	if k.waiting.Len() == 0 && k.atFront == 0 {
		delete(l.keys, key)
	}
	l.advance()
}

// advance lets goroutines go to the front. It stops at a key that finds no room, so that those at the front make way.
func (l *Line) advance() {
	for next := l.order.Front(); next != nil; {
		k := next.Value.(*keyInLine)
		if k.atFront == l.config.Front {
			next = next.Next()
			continue
		}
		if k.atFront == 0 {
			if l.atFront == l.config.FrontKeys {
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
	k.waiting.Remove(k.waiting.Front()).(*goroutine).ready <- nil
	if l.order.MoveToBack(k.inOrder); k.waiting.Len() == 0 {
		l.order.Remove(k.inOrder)
		k.inOrder = nil
	}
}
