package load

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/pgslots/pgslots/pgslots/budget"
)

// claim is the bytes that a load of unknown size holds in a Budget. It grows as rows arrive, but never waits: two loads
// that each held a part would wait for each other.
type claim struct {
	from *budget.Budget

	mu      sync.Mutex
	permits []*budget.Permit
	held    int64
	// needed is the most that it was asked to cover.
	needed int64
}

var errClaimShort = errors.New("the budget had no room")

// cover reports whether the claim has grown to that many bytes. A nil claim covers any.
func (c *claim) cover(bytes int64) bool {
	if c == nil {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	wasShort := c.needed > c.held
	if c.needed = max(c.needed, bytes); !wasShort && c.needed > c.held {
		c.add(c.from.Borrow(c.needed - c.held + c.held/8))
	}
	return c.needed <= c.held
}

func (c *claim) add(permit *budget.Permit) {
	c.permits, c.held = append(c.permits, permit), c.held+permit.Bytes()
}

func (c *claim) release() {
	for _, permit := range c.permits {
		permit.Release()
	}
}

// withinBudget runs All or Graph under opts.Budget. A load whose claim falls short has given back its slots and bytes
// before it waits for more, and then starts again.
func withinBudget(ctx context.Context, source Source, opts *Options, load func(*claim) error) error {
	if opts.Budget == nil {
		return load(nil)
	}
	if opts.MaxTotalBytes > 0 {
		permit, err := opts.reserve(ctx, opts.MaxTotalBytes)
		if err != nil {
			return err
		}
		defer permit.Release()
		return load(nil)
	}
	attempt := func(bytes int64) (needed int64, err error) {
		c := &claim{from: opts.Budget}
		defer c.release()
		if bytes > 0 {
			permit, err := awaitBytes(ctx, source, opts, bytes)
			if err != nil {
				return 0, err
			}
			c.add(permit)
		}
		err = load(c)
		return c.needed, err
	}
	bytes := min(leastBytes, opts.Budget.Stats().Capacity)
	if callerMayHold(source, opts.Budget, 0) {
		bytes = 0
	}
	for {
		needed, err := attempt(bytes)
		if !errors.Is(err, errClaimShort) {
			return err
		}
		bytes = min(max(needed, 2*bytes), opts.Budget.Stats().Capacity)
	}
}

// callerMayHold says that a load's own caller may be what keeps bytes from coming free: it has a connection, for which
// their holder may be waiting, or it may be in a stream's loop.
func callerMayHold(source Source, b *budget.Budget, atLeast time.Duration) bool {
	return !source.pooled || hasLoopStuck(b, atLeast)
}

// awaitBytes is Reserve, but gives up a wait that may be a deadlock.
func awaitBytes(ctx context.Context, source Source, opts *Options, bytes int64) (*budget.Permit, error) {
	waiting, giveUp := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for ticks := time.Tick(opts.LockTimeout); ; {
			select {
			case <-waiting.Done():
				return
			case <-ticks:
				if callerMayHold(source, opts.Budget, opts.LockTimeout) {
					giveUp()
				}
			}
		}
	})
	permit, err := opts.reserve(waiting, bytes)
	giveUp()
	watcher.Wait()
	if !errors.Is(err, context.Canceled) || ctx.Err() != nil {
		return permit, err
	}
	if permit = opts.Budget.Borrow(bytes); permit.Bytes() == bytes {
		return permit, nil
	}
	permit.Release()
	return nil, fmt.Errorf("load: %w: %d did not come free in %v, perhaps because the caller's own stream or transaction holds them up; "+
		"raise the Budget, or select less", budget.ErrExhausted, bytes, opts.LockTimeout)
}
