package budget_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/budget"
)

func TestMain(m *testing.M) { h.Main(m) }

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := budget.New(10)
		reserve := func(ctx context.Context, bytes int64) <-chan *budget.Permit {
			defer synctest.Wait()
			return h.Go(func() *budget.Permit { permit, _ := b.Reserve(ctx, bytes); return permit })
		}
		held := <-reserve(t.Context(), 8)
		quitter, quit := context.WithCancel(t.Context())
		huge, small, large, last := reserve(quitter, 10), reserve(t.Context(), 1), reserve(t.Context(), 6), reserve(t.Context(), 1)
		_, err := b.TryReserve(1)
		h.Equal(t, "a try past the waiters", err, budget.ErrExhausted)

		quit()
		h.Equal(t, "bytes of the cancelled and the next", [2]int64{(<-huge).Bytes(), (<-small).Bytes()}, [2]int64{0, 1})
		held.Shrink(9)
		h.Equal(t, "stats", b.Stats(), budget.Stats{Capacity: 10, Used: 9, Peak: 9, Waiting: 2})
		held.Shrink(3)
		h.Equal(t, "bytes", (<-large).Bytes(), 6)
		held.Release()
		held.Release()
		<-last
		h.Equal(t, "stats", b.Stats(), budget.Stats{Capacity: 10, Used: 8, Peak: 10})
	})
}

func TestAnImpossibleRequestIsRefusedAtOnce(t *testing.T) {
	b := budget.New(10)
	_, err := b.Reserve(t.Context(), 11)
	h.Equal(t, "too large", errors.Is(err, budget.ErrTooLarge), true)
	_, err = b.Reserve(t.Context(), -1)
	h.Contains(t, err.Error(), "-1")
}

func TestACancelThatMeetsAGrantLeaksNothing(t *testing.T) {
	b := budget.New(1)
	for range 2000 {
		held, err := b.TryReserve(1)
		h.Check(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		var racers sync.WaitGroup
		racers.Go(func() { permit, _ := b.Reserve(ctx, 1); permit.Release() })
		racers.Go(held.Release)
		racers.Go(cancel)
		racers.Wait()
	}
	h.Equal(t, "stats", b.Stats(), budget.Stats{Capacity: 1, Peak: 1})
}

const payloadBytes = 8192

type payload struct {
	data   []byte
	permit *budget.Permit
}

// pipeline is four producers that each read one payload from PostgreSQL into a channel of one.
type pipeline struct {
	payloads  chan payload
	retained  atomic.Int64
	producers sync.WaitGroup
}

func produce(ctx context.Context, t *testing.T, b *budget.Budget) *pipeline {
	p := &pipeline{payloads: make(chan payload, 1)}
	for range 4 {
		s := h.Connect(t, h.Server.DSN)
		p.producers.Go(func() {
			var item payload
			var err error
			if b != nil {
				if item.permit, err = b.Reserve(ctx, payloadBytes); err != nil {
					return
				}
			}
			if err := s.Conn.QueryRow(t.Context(), "SELECT repeat('x', $1)::bytea", payloadBytes).Scan(&item.data); err != nil {
				t.Error(err)
			}
			p.retained.Add(int64(len(item.data)))
			select {
			case p.payloads <- item:
			case <-ctx.Done():
				p.finish(item)
			}
		})
	}
	return p
}

func (p *pipeline) finish(item payload) {
	p.retained.Add(-int64(len(item.data)))
	item.permit.Release()
	item.permit.Release()
}

func TestAChannelOfOneRetainsEveryProducersPayload(t *testing.T) {
	p := produce(t.Context(), t, nil)
	h.Await(t, "bytes retained", 32768, p.retained.Load)
	for range 4 {
		p.finish(<-p.payloads)
	}
	p.producers.Wait()
}

func TestABudgetBoundsWhatProducersRetain(t *testing.T) {
	for name, consumed := range map[string]int{"drained": 4, "consumer gone": 1, "cancelled": 0} {
		t.Run(name, func(t *testing.T) {
			b := budget.New(16384)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			p := produce(ctx, t, b)
			h.Await(t, "producers that have not started to read", 2, func() int { return b.Stats().Waiting })
			h.Await(t, "bytes retained", 16384, p.retained.Load)

			for i := range consumed {
				item := h.Receive(t, "a payload", p.payloads)
				if i == 0 {
					h.Equal(t, "bytes held after receiving", b.Stats().Used, 16384)
				}
				p.finish(item)
			}
			cancel()
			p.producers.Wait()
			for len(p.payloads) > 0 {
				p.finish(<-p.payloads)
			}
			h.Equal(t, "bytes retained", p.retained.Load(), 0)
			h.Equal(t, "stats", b.Stats(), budget.Stats{Capacity: 16384, Peak: 16384})
		})
	}
}
