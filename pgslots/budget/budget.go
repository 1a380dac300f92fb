// Package budget bounds the bytes that payloads retain.
//
// A bounded channel does not do that, since each blocked producer holds a payload too. Reserve a permit before
// reading, send it along with the payload, and release it when the consumer has finished. To avoid deadlock, take
// bytes before a slot or a connection, and do not wait for bytes while holding some.
//
// A budget counts what its callers declare. It is no cap on the process.
package budget

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
)

var (
	// ErrTooLarge means that a request is above the whole budget, and so could never be granted.
	ErrTooLarge = errors.New("budget: request is larger than the whole budget")
	// ErrExhausted means that TryReserve would have had to wait.
	ErrExhausted = errors.New("budget: not enough bytes are free")
)

// Budget hands out permits for a fixed number of bytes, first come first served.
type Budget struct {
	capacity int64

	mu         sync.Mutex // also guards the size of every Permit
	used, peak int64
	waiters    list.List // of *waiter
}

type waiter struct {
	bytes   int64
	granted chan *Permit
}

// Stats is a Budget's state at one moment.
type Stats struct {
	Capacity, Used, Peak int64
	Waiting              int
}

// New returns a budget of that many bytes; less than 0 counts as 0.
func New(capacity int64) *Budget {
	return &Budget{capacity: max(capacity, 0)}
}

// Reserve waits until the bytes are free and everyone who asked earlier has been served. The context governs the wait
// only. After an error nothing is held; when a cancel meets a grant, the cancel wins.
func (b *Budget) Reserve(ctx context.Context, bytes int64) (*Permit, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	b.mu.Lock()
	permit, err := b.take(bytes)
	if !errors.Is(err, ErrExhausted) {
		b.mu.Unlock()
		return permit, err
	}
	w := &waiter{bytes: bytes, granted: make(chan *Permit, 1)}
	place := b.waiters.PushBack(w)
	b.mu.Unlock()

	select {
	case permit = <-w.granted:
		if ctx.Err() == nil {
			return permit, nil
		}
	case <-ctx.Done():
		b.mu.Lock()
		b.waiters.Remove(place)
		b.serve() // Those behind may fit where this one did not.
		b.mu.Unlock()
		if len(w.granted) > 0 {
			permit = <-w.granted
		}
	}
	permit.Release()
	return nil, ctx.Err()
}

// TryReserve is Reserve that returns ErrExhausted rather than wait or pass a waiter.
func (b *Budget) TryReserve(bytes int64) (*Permit, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.take(bytes)
}

// Borrow takes as many of the bytes as are free, at once and ahead of any waiter. It is for work that holds bytes already,
// and gives them back only once it has finished.
func (b *Budget) Borrow(bytes int64) *Permit {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.grant(min(max(bytes, 0), b.capacity-b.used))
}

// Stats returns the current state.
func (b *Budget) Stats() Stats {
	b.mu.Lock()
	defer b.mu.Unlock()
	return Stats{Capacity: b.capacity, Used: b.used, Peak: b.peak, Waiting: b.waiters.Len()}
}

func (b *Budget) take(bytes int64) (*Permit, error) {
	switch {
	case bytes < 0:
		return nil, fmt.Errorf("budget: cannot reserve %d bytes; ask for 0 or more", bytes)
	case bytes > b.capacity:
		return nil, fmt.Errorf("%w: %d bytes of %d", ErrTooLarge, bytes, b.capacity)
	case b.waiters.Len() > 0 || bytes > b.capacity-b.used:
		return nil, ErrExhausted
	}
	return b.grant(bytes), nil
}

func (b *Budget) grant(bytes int64) *Permit {
	b.used += bytes
	b.peak = max(b.peak, b.used)
	return &Permit{budget: b, bytes: bytes}
}

func (b *Budget) serve() {
	for b.waiters.Len() > 0 {
		w := b.waiters.Front().Value.(*waiter)
		if w.bytes > b.capacity-b.used {
			return
		}
		b.waiters.Remove(b.waiters.Front())
		w.granted <- b.grant(w.bytes)
	}
}

// Permit is a share of a Budget. Any goroutine may use it, and a nil Permit holds nothing.
type Permit struct {
	budget *Budget
	bytes  int64
}

// Bytes returns what the permit still holds.
func (p *Permit) Bytes() int64 {
	if p == nil {
		return 0
	}
	p.budget.mu.Lock()
	defer p.budget.mu.Unlock()
	return p.bytes
}

// Shrink gives back all but that many bytes, once the real size is known. A permit never grows.
func (p *Permit) Shrink(bytes int64) {
	if p == nil {
		return
	}
	b := p.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	surplus := p.bytes - min(max(bytes, 0), p.bytes)
	p.bytes -= surplus
	b.used -= surplus
	b.serve()
}

// Release gives back everything. A second call does nothing.
func (p *Permit) Release() { p.Shrink(0) }
