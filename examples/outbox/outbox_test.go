package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestMain(m *testing.M) { h.Main(m) }

// flakyServer fails every third call, each time in another way, and refuses the state "invalid" for good.
type flakyServer struct {
	mu    sync.Mutex
	calls int
	taken []string
}

func (s *flakyServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var e event
	s.calls++
	switch err := json.NewDecoder(r.Body).Decode(&e); {
	case s.calls%9 == 3:
		w.WriteHeader(http.StatusInternalServerError)
	case s.calls%9 == 6:
		w.Header().Set("Retry-After", "0")
		w.WriteHeader(http.StatusTooManyRequests)
	case s.calls%9 == 0:
		panic(http.ErrAbortHandler)
	case err != nil || e.State == "invalid":
		w.WriteHeader(http.StatusUnprocessableEntity)
	default:
		s.taken = append(s.taken, fmt.Sprint(e.Order, e.State))
	}
}

func TestAFlakyWebhookGetsEachEventOnceAndInOrderBesideOneThatHangs(t *testing.T) {
	db, flaky, hung := h.NewDB(t), new(flakyServer), make(chan struct{})
	flakyHook := httptest.NewServer(flaky)
	defer flakyHook.Close()
	hungHook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body); <-hung }))
	defer hungHook.Close()
	command := func(args ...string) error { return run(t.Context(), db.DSN, args...) }

	ctx, stop := context.WithCancel(t.Context())
	stopped := h.Go(func() error { return run(ctx, db.DSN, "deliver") })
	defer func() { stop(); close(hung); h.Check(t, h.Receive(t, "the stop", stopped)) }()
	h.Check(t, command("subscribe", "slow", hungHook.URL))
	h.Check(t, command("subscribe", "acme", flakyHook.URL))
	var want []string
	for order := 1; order <= 3; order++ {
		h.Check(t, command("order", "slow", fmt.Sprint(-order), "created"))
		for _, state := range []string{"created", "invalid", "paid", "refunded", "paid"} {
			if h.Check(t, command("order", "acme", fmt.Sprint(order), state)); state != "invalid" {
				want = append(want, fmt.Sprint(order, state))
			}
		}
	}
	h.ErrorIs(t, command("order", "acme", "1", "paid"), errRepeated)

	h.AwaitValue(db.Admin, "0 3", "SELECT backlog + leased || ' ' || dead_letters FROM pgslots.batch_status WHERE destination = 'hook.acme'")
	flaky.mu.Lock()
	defer flaky.mu.Unlock()
	h.Equal(t, "events", strings.Join(flaky.taken, " "), strings.Join(want, " "))
	h.Expect(db.Admin, "paid", "SELECT state FROM outbox_orders WHERE id = 1")
}

func TestTheHandlerNeedsNoDatabase(t *testing.T) {
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "120")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer hook.Close()
	handler := poster(func(context.Context, string) (string, error) { return hook.URL, nil })
	results := handler.Call(t.Context(), nil, batch.Batch{Ordered: true, Messages: []batch.Message{{ID: 1}, {ID: 2}}})
	h.Equal(t, "results", fmt.Sprint(results[0].Outcome, results[0].Delay, results[1].Outcome), fmt.Sprint(batch.OutcomeRetry, 2*time.Minute, batch.OutcomeRelease))
}
