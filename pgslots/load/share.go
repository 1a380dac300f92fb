package load

import (
	"context"

	"github.com/pgslots/pgslots/pgslots/budget"
)

// share is the bytes that a stream may hold.
type share struct {
	// bytes is held throughout. For a large root the share can grow to most.
	bytes, most int64
	from        *budget.Budget
	base, extra *budget.Permit
}

// reserveShare takes MaxBytes. A flexible share takes less, and leaves room for whatever the stream's loop reserves.
func reserveShare(ctx context.Context, opts Options, flexible bool) (s *share, err error) {
	s = &share{bytes: opts.MaxBytes, most: opts.MaxBytes, from: opts.Budget}
	if s.from == nil {
		return s, nil
	}
	if flexible {
		s.bytes = min(max(s.free()/2, s.most/16, leastBytes/2), s.most)
	}
	s.base, err = s.from.Reserve(ctx, s.bytes)
	return s, err
}

func (s *share) free() int64 {
	stats := s.from.Stats()
	return stats.Capacity - stats.Used
}

// above returns the next allowance to try, or the same one if there is no larger. It never waits, since the stream holds a slot.
func (s *share) above(allowance int64) int64 {
	if allowance == s.bytes && s.bytes < s.most {
		s.extra, _ = s.from.TryReserve(min(s.free(), s.most-s.bytes))
	}
	return s.bytes + s.extra.Bytes()
}

// shrinkTo gives back what was taken for a large root, as far as bytes allows.
func (s *share) shrinkTo(bytes int64) { s.extra.Shrink(bytes - s.bytes) }

func (s *share) release() {
	s.extra.Release()
	s.base.Release()
}
