package pgslots

import (
	"container/list"
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// Callers with no Line of their own share their pool's. Each asks the database first, so a free slot costs nothing more. To go
// on waiting there it needs a seat, and a pool has half as many as it has connections. The rest wait behind the front.
//
// A free seat goes to the key, of whichever queue, that has fewest. Where none comes free, one is taken away for a key that
// has none, so that a queue that stands still keeps nobody from another. Until then such keys ask again, one at a time.

const (
	// seatPatience is how long a key waits for any seat to come free.
	seatPatience = 100 * time.Millisecond
	// seatTenure is how long a key keeps its last seat. Between waiters that have both lost one it doubles, so that a long wait
	// can end.
	seatTenure = time.Second
)

var (
	errNoSeat   = errors.New("pgslots: waiters have half of the pool")
	errAskAgain = errors.New("pgslots: a slot may have come free")
)

type seats struct {
	count int
	// taken has each *waiter at the front, the latest last.
	taken   list.List
	freedAt time.Time
	watched bool
	// asking is set while one with no seat has gone to ask again.
	asking atomic.Bool
}

// seat is a waiter's part of seats.
type seat struct {
	sitting       *list.Element
	satAt         time.Time
	unseat        context.CancelCauseFunc
	timesUnseated int
	// returning says that it has been in the Line, and keeps its place.
	returning bool
}

func (s *seats) give(w *waiter) { w.sitting, w.satAt = s.taken.PushBack(w), time.Now() }

func (s *seats) free(w *waiter) {
	s.taken.Remove(w.sitting)
	s.freedAt = time.Now()
}

// takeSeated runs take, and again with a seat for as long as it ends for the lack of one.
func (l *Line) takeSeated(ctx context.Context, w *waiter, take taker) error {
	l.mu.Lock()
	k := l.keyWithWaiters(w)
	mustEnter := k != nil && k.atFront > 0 && !l.hasHooks(w.pool)
	l.mu.Unlock()
	for ; ; mustEnter = true {
		seated, unseat := context.WithCancelCause(ctx)
		w.unseat = unseat
		err := func() error {
			defer unseat(nil)
			defer l.leave(w)
			if mustEnter {
				if _, err := l.enter(ctx, w); errors.Is(err, errAskAgain) {
					defer l.seats.asking.Store(false)
					w.returning, w.refusal = true, nil
				} else if err != nil {
					return err
				}
				w.foundBusy = false
			}
			return take(seated, w.request)
		}()
		if err != nil && errors.Is(context.Cause(seated), errNoSeat) {
			w.timesUnseated, w.wasBehind, w.returning = w.timesUnseated+1, true, true
		} else if !errors.Is(err, errNoSeat) {
			return err
		}
	}
}

// findSeat reports whether the waiter is at the front, or could go there.
func (l *Line) findSeat(w *waiter) (found, anyBehind bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.key == nil && l.seats.taken.Len() < l.seats.count {
		l.join(w, l.keyOf(w))
		w.key.atFront++
		l.seats.give(w)
	}
	return w.key != nil, l.order.Len() > 0
}

func (l *Line) fillSeats() {
	s := l.seats
	for s.taken.Len() < s.count && l.order.Len() > 0 {
		k := l.neediest()
		s.give(k.first())
		l.moveUp(k)
	}
	if l.order.Len() > 0 && !s.watched {
		s.watched = true
		time.AfterFunc(seatPatience, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			if time.Since(s.freedAt) >= seatPatience {
				l.takeSeatAway()
			}
			s.watched = false
			l.fillSeats()
		})
	}
}

// neediest is the first of the waiting keys that have fewest seats.
func (l *Line) neediest() (neediest *keyInLine) {
	for next := l.order.Front(); next != nil && (neediest == nil || neediest.atFront > 0); next = next.Next() {
		if k := next.Value.(*keyInLine); neediest == nil || k.atFront < neediest.atFront {
			neediest = k
		}
	}
	return neediest
}

// takeSeatAway unseats the latest waiter of the key with most seats, which has least to lose in the database's line. The seat is
// for the key with none whose first waiter has lost fewest.
func (l *Line) takeSeatAway() {
	var seatless *keyInLine
	for next := l.order.Front(); next != nil; next = next.Next() {
		if k := next.Value.(*keyInLine); k.atFront == 0 && (seatless == nil || k.first().timesUnseated < seatless.first().timesUnseated) {
			seatless = k
		}
	}
	if seatless == nil {
		return
	}
	var latest *waiter
	for next := l.seats.taken.Back(); next != nil; next = next.Prev() {
		if w := next.Value.(*waiter); latest == nil || w.key.atFront > latest.key.atFront {
			latest = w
		}
	}
	if latest.key.atFront > 1 || time.Since(latest.satAt) >= seatTenure<<min(latest.timesUnseated, seatless.first().timesUnseated, 20) {
		l.order.MoveToFront(seatless.inOrder)
		latest.unseat(errNoSeat)
	} else if l.seats.asking.CompareAndSwap(false, true) {
		k := l.neediest()
		l.order.MoveToBack(k.inOrder)
		l.dismiss(k.first(), nil, errAskAgain)
	}
}
