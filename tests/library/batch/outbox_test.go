package batch_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// journal notes the payloads that a sink has taken.
type journal struct {
	mu       sync.Mutex
	payloads []string
}

func (j *journal) add(payload string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.payloads = append(j.payloads, payload)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return strings.Join(j.payloads, " ")
}

// flaky fails the fifth message: once if nothing can pass it, and otherwise until the eighth has.
func flaky(j *journal) batch.Handler {
	return batch.PerMessage(func(_ context.Context, b batch.Batch, m batch.Message) error {
		if m.Payload == "5" && (m.Attempt == 1 || !b.Ordered && !strings.Contains(j.String(), "8")) {
			return errors.New("500")
		}
		j.add(m.Payload)
		return nil
	})
}

func (f fixture) serve(handlers map[string]batch.Handler, config batch.Config) {
	config.Handlers, config.Logger = handlers, slog.New(slog.DiscardHandler)
	config.PollInterval, config.ProbeInterval = 5*time.Millisecond, time.Millisecond
	ctx, cancel := context.WithCancel(context.Background())
	result := h.Go(func() error { return batch.Work(ctx, f.pool, config) })
	f.t.Cleanup(func() { cancel(); h.Check(f.t, h.Receive(f.t, "the stop", result)) })
}

func TestAFlakySinkGetsEachMessageOnce(t *testing.T) {
	t.Parallel()
	for ordered, want := range map[bool]string{false: "1 2 3 4 6 7 8 5", true: "1 2 3 4 5 6 7 8"} {
		t.Run(fmt.Sprint("ordered ", ordered), func(t *testing.T) {
			f := setUp(t, 100)
			h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{Ordered: &ordered, MaxAttempts: new(100)}))
			f.enqueue(8)
			var taken journal
			f.work(flaky(&taken), batch.Config{Workers: 3})
			f.awaitCounts(0, 0, 0)
			h.Equal(t, "taken", taken.String(), want)
		})
	}
}

func TestResultsCommitWithAnExactlyOnceHandlersWrites(t *testing.T) {
	f := setUp(t, 100)
	f.enqueue(4)
	f.work(batch.ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b batch.Batch) error {
		if b.Messages[0].ID == 4 {
			return batch.Dead(errors.New("the whole batch"))
		}
		_, err := tx.Exec(ctx, "INSERT INTO sink VALUES (1)")
		return batch.Results(map[int64]error{1: err, 2: batch.Dead(errors.New("gone")), 3: batch.Postpone(errors.New("429"), time.Hour)})
	}), batch.Config{})
	f.awaitCounts(1, 0, 2)
	h.Expect(f.Admin, [2]int{1, 1}, rowsWritten)
	waiting, err := batch.Peek(t.Context(), f.pool, "d", 10)
	h.Check(t, err)
	h.Equal(t, "waiting", fmt.Sprint(waiting[0].Payload, waiting[0].State, waiting[0].Error, waiting[0].Attempt, time.Until(waiting[0].DueAt) > 59*time.Minute), "3retrying4292 true")
}

func TestAnOutageShowsInTheStatusAndKeepsTheOrder(t *testing.T) {
	f := setUp(t, 1)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{Ordered: new(true)}))
	f.enqueue(3)
	var up atomic.Bool
	var calls atomic.Int64
	var taken journal
	f.work(batch.AtLeastOnce(func(_ context.Context, b batch.Batch) error {
		if calls.Add(1); !up.Load() {
			return batch.Unavailable(errors.New("connection refused"))
		}
		taken.add(b.Messages[0].Payload)
		return nil
	}), batch.Config{Workers: 2})
	h.Await(t, "the status", "connection refused true", func() string {
		statuses, err := batch.ReadStatus(t.Context(), f.pool)
		h.Check(t, err)
		return fmt.Sprint(statuses[0].LastError, " ", !statuses[0].NextAttemptAt.IsZero() && calls.Load() > 6)
	})
	up.Store(true)
	f.awaitCounts(0, 0, 0)
	h.Equal(t, "taken", taken.String(), "1 2 3")
}

func TestBadMessagesInARowDoNotStopAnOrderedDestination(t *testing.T) {
	f := setUp(t, 1)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{Ordered: new(true), RetryFor: new(30 * time.Millisecond)}))
	f.enqueue(5)
	f.work(inserting(func(b batch.Batch) error {
		if has(b, "5") {
			return nil
		}
		return errors.New("no reason given")
	}), batch.Config{})
	f.awaitCounts(0, 0, 4)
}

func TestOneCustomersTroubleStaysItsOwn(t *testing.T) {
	f, ctx := setUp(t, 1), t.Context()
	h.Check(t, batch.SetDestination(ctx, f.pool, "hook.slow", batch.Rules{MaxInFlight: new(1)}))
	slow, slowHandler := newGate()
	var taken journal
	f.serve(map[string]batch.Handler{
		"hook.slow":  slowHandler,
		"hook.down*": batch.AtLeastOnce(func(context.Context, batch.Batch) error { return batch.Unavailable(errors.New("down")) }),
		"hook.*":     batch.PerMessage(func(_ context.Context, b batch.Batch, _ batch.Message) error { taken.add(b.Destination); return nil }),
	}, batch.Config{Workers: 4})
	defer close(slow.finish)
	send := func(name string, count int) {
		h.Check(t, batch.SetDestination(ctx, f.pool, name, batch.Rules{MaxCount: new(1)}))
		h.Check(t, batch.EnqueueMany(ctx, f.pool, name, strings.Fields(strings.Repeat("x ", count)), 0))
	}
	send("hook.slow", 8)
	h.Receive(t, "the slow customer's batch", slow.entered)
	send("hook.down1", 8)
	h.AwaitValue(f.Admin, true, "SELECT recent_batches > 5 FROM pgslots.batch_status WHERE destination = 'hook.down1'")
	send("hook.new", 2)
	f.enqueue(1)
	h.Await(t, "taken", "hook.new hook.new", taken.String)
	h.Equal(t, "more batches of the slow customer", len(slow.entered), 0)
	f.awaitCounts(1, 0, 0)
}

func TestAWorkKeepsOneConnection(t *testing.T) {
	f := setUp(t, 1)
	f.pool = h.Pool(t, f.DSN+"&application_name=worker", 20)
	g, handler := newGate()
	f.Admin.Exec("SELECT pgslots.batch_enqueue_many('d', '{1,2,3,4}')")
	f.work(handler, batch.Config{Workers: 8})
	for range 4 {
		h.Receive(t, "a batch", g.entered)
	}
	h.Expect(f.Admin, 8, "SELECT count(*) FROM pgslots.batch_consumers WHERE alive AND tied_to_connection")
	h.Expect(f.Admin, 1, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'worker'")
	close(g.finish)
	f.awaitCounts(0, 0, 0)
}

func TestAStopHandsBackWhatAHandlerHasNotReached(t *testing.T) {
	f := setUp(t, 100)
	f.enqueue(5)
	reached := make(chan struct{})
	stop := f.work(batch.PerMessage(func(ctx context.Context, b batch.Batch, m batch.Message) error {
		if m.Payload == "2" {
			close(reached)
			<-b.Stopping
		}
		return ctx.Err()
	}), batch.Config{})
	h.Receive(t, "the second message", reached)
	stop()
	h.Expect(f.Admin, "3/0 4/0 5/0", "SELECT string_agg(payload || '/' || attempts, ' ') FROM pgslots.batch_peek('d')")
}

func TestSendOnPgxAndDatabaseSQL(t *testing.T) {
	f, ctx := setUp(t, 100), t.Context()
	db := stdlib.OpenDBFromPool(f.pool)
	defer func() { h.Check(t, db.Close()) }()
	opts := batch.SendOptions{Priority: 3, NotBefore: time.Now().Add(time.Hour), DedupKey: "k"}
	tx, err := db.BeginTx(ctx, &sql.TxOptions{})
	h.Check(t, err)
	for _, want := range []batch.Sent{{ID: 1}, {Duplicate: true}} {
		sent, err := batch.SendSQL(ctx, tx, "d", "x", opts)
		h.Check(t, err)
		h.Equal(t, "sent", sent, want)
	}
	h.Check(t, tx.Rollback())
	for _, want := range []batch.Sent{{ID: 2}, {Duplicate: true}} {
		sent, err := batch.Send(ctx, f.pool, "d", "x", opts)
		h.Check(t, err)
		h.Equal(t, "sent", sent, want)
	}
	h.Expect(f.Admin, "delayed 3", "SELECT string_agg(state || ' ' || priority, ', ') FROM pgslots.batch_peek('d')")
	_, err = batch.Send(ctx, f.pool, "missing", "x", batch.SendOptions{})
	h.ErrorIs(t, err, pgslots.ErrNotFound)
	_, err = batch.SendSQL(ctx, db, "missing", "x", batch.SendOptions{})
	h.ErrorIs(t, err, pgslots.ErrNotFound)
}

func TestCallShowsWhatEachErrorMeans(t *testing.T) {
	t.Parallel()
	cause := errors.New("cause")
	for _, c := range []struct {
		err  error
		want string
	}{
		{nil, "done done"}, {cause, "retry retry"}, {batch.Reject(cause, 2), "release retry"}, {batch.Unavailable(cause), "release release"},
		{batch.Dead(nil), "dead dead"}, {fmt.Errorf("wrapped: %w", batch.Results(map[int64]error{2: nil})), "release done"},
		{batch.Results(nil), "retry retry"}, {batch.Results(map[int64]error{1: nil, 7: nil}), "retry retry"},
	} {
		handler := batch.AtLeastOnce(func(context.Context, batch.Batch) error { return c.err })
		results := handler.Call(t.Context(), nil, batch.Batch{Messages: []batch.Message{{ID: 1}, {ID: 2}}})
		h.Equal(t, fmt.Sprint(c.err), fmt.Sprint(results[0].Outcome, " ", results[1].Outcome), c.want)
	}
}

func ExampleHandler_Call() {
	handler := batch.PerMessage(func(_ context.Context, _ batch.Batch, m batch.Message) error {
		switch m.Payload {
		case "gone":
			return batch.Dead(errors.New("410 Gone"))
		case "busy":
			return batch.RetryAfter(errors.New("429 Too Many Requests"), time.Minute)
		}
		return nil
	})
	b := batch.Batch{Messages: []batch.Message{{ID: 1, Payload: "fine"}, {ID: 2, Payload: "gone"}, {ID: 3, Payload: "busy"}}}
	for _, result := range handler.Call(context.Background(), nil, b) {
		fmt.Println(result.MessageID, result.Outcome, result.Delay)
	}
	// Output:
	// 1 done 0s
	// 2 dead 0s
	// 3 retry 1m0s
}

func TestAWorkerGoesOnAfterFinishingABatchThatWasTakenFromIt(t *testing.T) {
	f := setUp(t, 1)
	f.enqueue(2)
	g, handler := newGate()
	f.work(handler, batch.Config{})
	f.Admin.Exec("SELECT pgslots.batch_release($1)", h.Receive(t, "a batch", g.entered).ID)
	close(g.finish)
	f.awaitCounts(0, 0, 0)
	h.Equal(t, "further batches", len(g.entered), 2)
}
