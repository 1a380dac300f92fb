package batch_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

var errPlain = errors.New("no reason given")

// eachWay has the ways in which a handler can report what fails says of a message.
func eachWay(fails func(batch.Message) error) map[string]batch.Handler {
	return map[string]batch.Handler{
		"per message": batch.PerMessage(func(_ context.Context, _ batch.Batch, m batch.Message) error { return fails(m) }),
		"whole batch": batch.AtLeastOnce(func(_ context.Context, b batch.Batch) error {
			for _, m := range b.Messages {
				if err := fails(m); err != nil {
					return err
				}
			}
			return nil
		}),
	}
}

func TestAFailureWithNoCauseIsStillAFailure(t *testing.T) {
	t.Parallel()
	b := batch.Batch{Messages: []batch.Message{{ID: 1}}}
	for _, none := range []error{nil, (*fs.PathError)(nil), (*pgconn.PgError)(nil)} {
		failures := []error{batch.Unavailable(none), batch.Reject(none), batch.Reject(none, 1), batch.Dead(none), batch.RetryAfter(none, 0)}
		if none != nil {
			failures = append(failures, none)
		}
		for i, failure := range failures {
			handlers := eachWay(func(batch.Message) error { return failure })
			handlers["results"] = batch.AtLeastOnce(func(context.Context, batch.Batch) error { return batch.Results(map[int64]error{1: failure}) })
			for way, handler := range handlers {
				r := handler.Call(t.Context(), nil, b)[0]
				h.Equal(t, fmt.Sprintf("failure %d of %T, %s, has a text", i, none, way), r.Outcome != batch.OutcomeDone && r.Err.Error() != "", true)
			}
		}
	}
}

func TestARejectionWithNoCauseKeepsItsMessages(t *testing.T) {
	f := setUp(t, 10)
	f.enqueue(10)
	f.work(inserting(func(batch.Batch) error { return batch.Reject(nil) }), batch.Config{})
	f.awaitCounts(0, 0, 10)
	h.Expect(f.Admin, [2]int{}, rowsWritten)
}

func TestAnOutageSpendsNoAttempts(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		way             string
		messages, first int64
		ordered         bool
		err             error
	}{
		"a lone message":           {"whole batch", 1, 0, false, errPlain},
		"500 messages":             {"per message", 500, 0, false, errPlain},
		"from the middle":          {"per message", 20, 10, false, errPlain},
		"for the last message":     {"per message", 20, 19, false, errPlain},
		"in order":                 {"per message", 3, 1, true, errPlain},
		"with a time to come back": {"per message", 2, 0, false, batch.RetryAfter(errPlain, time.Millisecond)},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 500)
			h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{MaxAttempts: new(2), Ordered: &c.ordered}))
			f.enqueue(int(c.messages))
			var up atomic.Bool
			var taken atomic.Int64
			f.work(eachWay(func(m batch.Message) error {
				if m.Attempt > 6 {
					up.Store(true)
				}
				if !up.Load() && m.ID > c.first {
					return c.err
				}
				taken.Add(1)
				return nil
			})[c.way], batch.Config{Workers: 2})
			h.AwaitValue(f.Admin, 0, "SELECT backlog + leased FROM pgslots.batch_status")
			h.Equal(t, "taken", taken.Load(), c.messages)
		})
	}
}

func TestASinkThatComesBackForAMomentMakesNoDeadLetters(t *testing.T) {
	f := setUp(t, 500)
	f.enqueue(20)
	f.work(eachWay(func(m batch.Message) error {
		if m.Attempt > 8 || m.Attempt == 3 && m.ID == 1 {
			return nil
		}
		return errPlain
	})["per message"], batch.Config{})
	h.AwaitValue(f.Admin, 0, "SELECT backlog + leased FROM pgslots.batch_status")
	f.awaitCounts(0, 0, 0)
}

func TestMessagesThatFailWhileOthersSucceedSpendAttempts(t *testing.T) {
	t.Parallel()
	for way, handler := range eachWay(func(m batch.Message) error {
		if slices.Contains([]int64{1, 7, 8, 20, 31}, m.ID) {
			return errPlain
		}
		return nil
	}) {
		t.Run(way, func(t *testing.T) {
			f := setUp(t, 500)
			f.enqueue(32)
			f.work(handler, batch.Config{})
			if way == "per message" {
				f.awaitCounts(0, 0, 5)
			}
			// Several that fail in a row could be an outage, until more succeed.
			h.Await(t, "dead letters", "1 7 8 20 31", func() string {
				f.enqueue(1)
				return h.Value[string](f.Admin, "SELECT coalesce(string_agg(payload, ' ' ORDER BY message_id), '') FROM pgslots.batch_dead_letters")
			})
		})
	}
}

func TestRetryAfterSpendsNoAttemptWhileOthersSucceed(t *testing.T) {
	f := setUp(t, 500)
	f.enqueue(3)
	f.work(eachWay(func(m batch.Message) error {
		if m.ID == 2 && m.Attempt < 7 {
			return batch.RetryAfter(errPlain, time.Millisecond)
		}
		return nil
	})["per message"], batch.Config{})
	h.AwaitValue(f.Admin, 0, "SELECT backlog + leased FROM pgslots.batch_status")
	f.awaitCounts(0, 0, 0)
}

func TestEveryFailureThatSpendsNoAttemptEndsAtRetryFor(t *testing.T) {
	t.Parallel()
	for _, failure := range []error{errPlain, batch.Unavailable(nil), batch.RetryAfter(nil, 10*time.Millisecond)} {
		for way, handler := range eachWay(func(batch.Message) error { return failure }) {
			t.Run(fmt.Sprint(failure, ", ", way), func(t *testing.T) {
				f := setUp(t, 500)
				h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{MaxAttempts: new(1), RetryFor: new(100 * time.Millisecond)}))
				f.enqueue(3)
				f.work(handler, batch.Config{})
				f.awaitCounts(0, 0, 3)
				h.Expect(f.Admin, 3, "SELECT count(*) FROM pgslots.batch_dead_letters WHERE died_at - enqueued_at >= '100 ms' AND error = $1", failure.Error())
			})
		}
	}
}

func TestABadMessageIsFoundThoughItsHalfAlwaysEndsFirst(t *testing.T) {
	f := setUp(t, 2)
	f.enqueue(2)
	goodBegan, badFailed := make(chan struct{}), make(chan struct{})
	f.work(batch.AtLeastOnce(func(_ context.Context, b batch.Batch) error {
		if !has(b, "1") {
			close(goodBegan)
			<-badFailed
			return nil
		} else if len(b.Messages) == 1 {
			<-goodBegan
		}
		return errPlain
	}), batch.Config{Workers: 8})
	h.AwaitValue(f.Admin, true, "SELECT EXISTS (SELECT FROM pgslots._batch_retry WHERE id = 1 AND attempts > 1)")
	// It is not tried again until the good one is done.
	h.AwaitValue(f.Admin.Exec("SELECT pgslots.batch_pause('d')"), 1, "SELECT leased FROM pgslots.batch_status")
	close(badFailed)
	f.awaitCounts(1, 0, 0)
	f.Admin.Exec("SELECT pgslots.batch_resume('d')")
	f.awaitCounts(0, 0, 1)
}
