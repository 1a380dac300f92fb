package load

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgslots/pgslots/pgslots/budget"
)

// share is the bytes that a stream may hold.
type share struct {
	// bytes is held throughout. For a large root the share can grow to most.
	bytes, most int64
	from        *budget.Budget
	base, extra *budget.Permit
	// yielded is when the stream's loop got the root that it is working on, or nil between roots.
	yielded atomic.Pointer[time.Time]
}

// openShares has each *share that holds bytes of a Budget as a key.
var openShares sync.Map

// hasLoopStuck reports whether the loop of a stream on the budget has been at one root for at least that long.
func hasLoopStuck(b *budget.Budget, atLeast time.Duration) bool {
	for key := range openShares.Range {
		s := key.(*share)
		if since := s.yielded.Load(); s.from == b && since != nil && time.Since(*since) >= atLeast {
			return true
		}
	}
	return false
}

func watchLoop[T any](s *share, yield func(T) bool) func(T) bool {
	return func(root T) bool {
		s.yielded.Store(new(time.Now()))
		defer s.yielded.Store(nil)
		return yield(root)
	}
}

// reserveShare takes MaxBytes. A flexible share takes less, and leaves room for whatever the stream's loop reserves.
func reserveShare(ctx context.Context, opts *Options, flexible bool) (s *share, err error) {
	s = &share{bytes: opts.MaxBytes, most: opts.MaxBytes, from: opts.Budget}
	if s.from == nil {
		return s, nil
	}
	if flexible {
		stats := s.from.Stats()
		s.bytes = min(max((stats.Capacity-stats.Used)/2, s.most/16, leastBytes/2), s.most)
	}
	if s.base, err = opts.reserve(ctx, s.bytes); err == nil {
		openShares.Store(s, nil)
	}
	return s, err
}

// above returns the next allowance to try, or the same one if there is no larger. It never waits, since the stream holds a slot.
func (s *share) above(allowance int64) int64 {
	if allowance == s.bytes && s.bytes < s.most {
		s.extra = s.from.Borrow(s.most - s.bytes)
	}
	return s.bytes + s.extra.Bytes()
}

// shrinkTo gives back what was taken for a large root, as far as bytes allows.
func (s *share) shrinkTo(bytes int64) { s.extra.Shrink(bytes - s.bytes) }

func (s *share) release() {
	openShares.Delete(s)
	s.extra.Release()
	s.base.Release()
}
