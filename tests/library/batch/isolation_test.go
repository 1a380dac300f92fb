package batch_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestFailingDestinationsShareAQuarterOfTheWorkers(t *testing.T) {
	f := setUp(t, 1)
	f.Admin.Exec(`SELECT pgslots.batch_enqueue(pgslots.batch_set_destination('sick' || n, 1, retry_delay => '1 ms'), 'x') FROM generate_series(1, 12) n`)
	var hanging atomic.Int64
	recovered := make(chan struct{})
	defer close(recovered)
	f.serve(map[string]batch.Handler{
		"d": batch.AtLeastOnce(func(context.Context, batch.Batch) error { return nil }),
		"sick*": batch.PerMessage(func(_ context.Context, _ batch.Batch, m batch.Message) error {
			if m.Attempt > 1 {
				hanging.Add(1)
				<-recovered
			}
			return context.DeadlineExceeded
		}),
	}, batch.Config{Workers: 8})
	h.AwaitValue(f.Admin, 12, "SELECT count(*) FROM pgslots._batch_retry WHERE attempts = 1")
	h.Await(t, "workers that hang", true, func() bool { return hanging.Load() >= 2 })
	f.enqueue(40)
	f.awaitCounts(0, 0, 0)
	h.Equal(t, "workers that hang", hanging.Load(), 2)
}

func TestProbesSlowDown(t *testing.T) {
	f := setUp(t, 1)
	f.enqueue(20)
	f.work(batch.AtLeastOnce(func(context.Context, batch.Batch) error { return batch.Unavailable(nil) }), batch.Config{ProbeInterval: 20 * time.Millisecond})
	h.AwaitValue(f.Admin, true, "SELECT count(*) >= 8 FROM pgslots.batch_history")
	h.Expect(f.Admin, true, `SELECT bool_and(pause >= 2 ^ (place - 4) * interval '20 ms') FROM (
		SELECT claimed_at - lag(claimed_at) OVER w AS pause, row_number() OVER w AS place FROM pgslots.batch_history WINDOW w AS (ORDER BY batch_id)) h
		WHERE place BETWEEN 4 AND 8`)
}

func TestRetryAfterPausesTheDestination(t *testing.T) {
	f := setUp(t, 3)
	f.enqueue(6)
	var taken journal
	f.work(batch.PerMessage(func(_ context.Context, _ batch.Batch, m batch.Message) error {
		if m.Payload == "2" {
			return batch.RetryAfter(nil, time.Hour)
		}
		taken.add(m.Payload)
		return nil
	}), batch.Config{})
	h.AwaitValue(f.Admin, true, "SELECT coalesce(next_attempt_at > now() + '50 min', false) FROM pgslots.batch_status")
	h.Expect(f.Admin, 0, "SELECT count(*) FROM pgslots.batch_claim('elsewhere')")
	h.Equal(t, "taken", taken.String(), "1")
	f.Admin.Exec("SELECT pgslots.batch_resume('d')")
	h.Await(t, "taken", "1 3 4 5 6", taken.String)
}

func TestPerMessageRecordsResultsWhileItsBatchIsOut(t *testing.T) {
	f := setUp(t, 100)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{MaxBacklog: new(5000)}))
	f.enqueue(6)
	var taken journal
	proceed := make(chan struct{})
	f.work(batch.PerMessage(func(_ context.Context, _ batch.Batch, m batch.Message) error {
		switch taken.add(m.Payload); m.Payload {
		case "2":
			return batch.Dead(nil)
		case "3":
			return batch.Postpone(nil, time.Hour)
		case "4", "6":
			<-proceed
		}
		return nil
	}), batch.Config{})
	defer close(proceed)
	f.awaitCounts(1, 3, 1)
	proceed <- struct{}{}
	f.awaitCounts(1, 1, 1)
	// As after a crash, only the message in hand goes out again.
	f.Admin.Exec("SELECT pgslots.batch_release(id) FROM pgslots._batch_lease")
	proceed <- struct{}{}
	proceed <- struct{}{}
	f.awaitCounts(1, 0, 1)
	h.Equal(t, "calls", taken.String(), "1 2 3 4 5 6 6")
	h.Expect(f.Admin, 1, "SELECT sum(messages) FROM pgslots._batch_tally")
}

func TestAMessageThatExpiresInItsBatchIsNotSent(t *testing.T) {
	f := setUp(t, 100)
	for _, payload := range []string{"first", "stale"} {
		_, err := batch.Send(t.Context(), f.pool, "d", payload, batch.SendOptions{ExpiresAt: time.Now().Add(time.Hour)})
		h.Check(t, err)
	}
	var taken journal
	f.work(batch.PerMessage(func(_ context.Context, b batch.Batch, m batch.Message) error {
		taken.add(fmt.Sprint(m.Payload, " ", b.Reason, " ", time.Until(m.ExpiresAt).Round(10*time.Minute)))
		b.Messages[1].ExpiresAt = time.Now()
		return nil
	}), batch.Config{})
	f.awaitCounts(0, 0, 1)
	h.Equal(t, "taken", taken.String(), "first expiry 1h0m0s")
	h.Expect(f.Admin, "stale expired", "SELECT payload || ' ' || error FROM pgslots.batch_dead_letters")
}

func TestAnIdleWorkerHearsEveryUrgentMessageAsItsChannelMoves(t *testing.T) {
	f := setUp(t, 100)
	f.pool = h.Pool(t, f.DSN, 1)
	g, handler := newGate()
	close(g.finish)
	f.work(handler, batch.Config{PollInterval: time.Hour})
	for range 12 {
		f.Admin.Exec("SELECT count(pgslots.batch_enqueue('d', n::text, 1)) FROM generate_series(1, 30) n")
		h.Equal(t, "messages", len(h.Receive(t, "a batch", g.entered).Messages), 30)
	}
}

func TestAnExpiredMessageIsNoSignThatTheSinkWorks(t *testing.T) {
	f := setUp(t, 2)
	f.Admin.Exec("SELECT pgslots.batch_send('d', 'code', expires_at => now() + '1 h') FROM generate_series(1, 20)")
	f.work(batch.PerMessage(func(_ context.Context, b batch.Batch, _ batch.Message) error {
		b.Messages[len(b.Messages)-1].ExpiresAt = time.Now()
		return errPlain
	}), batch.Config{})
	h.AwaitValue(f.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.batch_history WHERE reason = 'expiry' AND messages = 1)")
}
