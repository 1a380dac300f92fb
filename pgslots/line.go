package pgslots

import (
	"container/list"
	"context"
	"sync"
)

// keysAtFront is how many keys may be at a Line's front together. With one, a key at its limit would hold up all the others.
const keysAtFront = 8

// Line makes goroutines wait in the process, in order, before they take a connection. Use one Line for each queue.
//
// Only the goroutines at its front go to the database, and each leaves the Line as soon as it is admitted. The
// process therefore uses at most the queue's limit plus front connections for that queue, whatever the limit is or
// becomes. The database's order begins at the front: a busy process competes with others as front callers, and the
// queue's own timeout and max_waiting do not apply behind them. Bound that part with Options.Timeout or the context.
//
// Goroutines with different values of Options.Key take turns. Each key has a front of its own, for up to eight keys at a time.
type Line struct {
	front int

	mu   sync.Mutex
	keys map[string]*keyInLine
	// turns has the keys whose goroutines wait, the next to go first.
	turns list.List
	// atFront counts the keys that have a goroutine in the database.
	atFront int
}

type keyInLine struct {
	atFront int
	// waiting has a channel for each goroutine, which is closed when it may go.
	waiting list.List
	turn    *list.Element
}

// NewLine returns a Line that lets front goroutines go to the database at once; less than 1 counts as 1. With 1 they
// are admitted in exactly their order, at most one per round trip. With more, those at the front together may pass
// each other.
func NewLine(front int) *Line {
	return &Line{front: max(front, 1), keys: map[string]*keyInLine{}}
}

func (l *Line) enter(ctx context.Context, key string, mayWait bool) error {
	ready := make(chan struct{})
	l.mu.Lock()
	k := l.keys[key]
	if k == nil {
		k = new(keyInLine)
		l.keys[key] = k
	}
	place := k.waiting.PushBack(ready)
	if k.turn == nil {
		k.turn = l.turns.PushBack(k)
	}
	l.advance()
	if mayWait {
		l.mu.Unlock()
		select {
		case <-ready:
			return nil
		case <-ctx.Done():
		}
		l.mu.Lock()
	}
	defer l.mu.Unlock()
	select {
	case <-ready:
		if !mayWait {
			return nil
		}
		l.stepBack(k) // The context's end wins, as it does in the database.
	default:
		k.waiting.Remove(place)
	}
	l.tidy(key, k)
	if mayWait {
		return ctx.Err()
	}
	return ErrBusy
}

func (l *Line) leave(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stepBack(l.keys[key])
	l.tidy(key, l.keys[key])
}

func (l *Line) stepBack(k *keyInLine) {
	if k.atFront--; k.atFront == 0 {
		l.atFront--
		// It has had its turn.
		if k.turn != nil {
			l.turns.MoveToBack(k.turn)
		}
	}
}

// tidy forgets a key that has nobody left, and fills the front.
func (l *Line) tidy(key string, k *keyInLine) {
	if k.waiting.Len() == 0 && k.turn != nil {
		l.turns.Remove(k.turn)
		k.turn = nil
	}
	if k.waiting.Len() == 0 && k.atFront == 0 {
		delete(l.keys, key)
	}
	l.advance()
}

// advance lets goroutines go to the front. It stops at a key that finds no room, so that those at the front make way.
func (l *Line) advance() {
	for turn := l.turns.Front(); turn != nil; {
		k := turn.Value.(*keyInLine)
		if k.atFront == l.front {
			turn = turn.Next()
			continue
		}
		if k.atFront == 0 {
			if l.atFront == keysAtFront {
				return
			}
			l.atFront++
		}
		k.atFront++
		close(k.waiting.Remove(k.waiting.Front()).(chan struct{}))
		if l.turns.MoveToBack(turn); k.waiting.Len() == 0 {
			l.turns.Remove(turn)
			k.turn = nil
		}
		turn = l.turns.Front()
	}
}
