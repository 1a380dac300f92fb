package faults_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// The spare destinations make claims depend on notices for the others.
const setUpOutbox = `
	CREATE TABLE hooked (destination text, n integer, not_before timestamptz, taken_at timestamptz DEFAULT clock_timestamp());
	SELECT pgslots.batch_set_destination('spare' || n) FROM generate_series(1, 8) n;
	SELECT pgslots.batch_set_delivery(pgslots.batch_set_destination(name, 5, max_age => '10 ms', max_attempts => 1000, retry_delay => '1 ms'),
		ordered => name = 'hook.ordered') FROM unnest('{hook.ordered,hook.plain}'::text[]) name;
	GRANT EXECUTE ON FUNCTION pgslots.batch_send TO app;
	GRANT INSERT ON hooked TO app`

// hook is a payload. Its number decides its fate: every seventh is dead, and every fifth is retried.
type hook struct {
	N         int
	NotBefore time.Time
}

// outbox sends numbered messages to two destinations, and works them with a result for each.
type outbox struct {
	w                  *world
	pool               *pgxpool.Pool
	sent               atomic.Int64
	stopSending        atomic.Bool
	stopWorking        context.CancelFunc
	sending, consuming sync.WaitGroup
}

func (w *world) startOutbox() *outbox {
	w.admin.Exec(setUpOutbox)
	o := &outbox{w: w, pool: h.Pool(w.t, "host=127.0.0.1 dbname=postgres user=app password=app sslmode=disable", 4, traceConnections, func(c *pgxpool.Config) {
		c.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
			current, err := pgx.ParseConfig(*w.serverDSN.Load())
			if err == nil {
				conn.Port = current.Port
			}
			return err
		}
	})}
	var ctx context.Context
	ctx, o.stopWorking = context.WithCancel(w.t.Context())
	o.sending.Go(func() { o.send(ctx) })
	o.consuming.Go(func() {
		for ctx.Err() == nil { // A fault may strike before it has started.
			_ = batch.Work(ctx, o.pool, batch.Config{
				Handlers: map[string]batch.Handler{"hook.*": batch.ExactlyOnce(takeHooks)}, Workers: 2,
				PollInterval: 20 * time.Millisecond, ProbeInterval: 20 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
			})
		}
	})
	w.t.Cleanup(func() { o.sending.Wait(); o.consuming.Wait() })
	return o
}

// send repeats each number until it is told that it is a duplicate, so only the key keeps it from arriving twice.
func (o *outbox) send(ctx context.Context) {
	for n := 1; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		o.w.pace.betweenCalls()
		duplicates := 0
		sendBoth := func(ctx context.Context, tx pgx.Tx) error {
			for _, destination := range []string{"hook.ordered", "hook.plain"} {
				opts := batch.SendOptions{DedupKey: strconv.Itoa(n)}
				if destination == "hook.plain" && n%3 == 0 {
					opts.NotBefore = time.Now().Add(100 * time.Millisecond)
				}
				payload, _ := json.Marshal(hook{n, opts.NotBefore})
				sent, err := batch.Send(ctx, tx, destination, string(payload), opts)
				if err != nil {
					return err
				} else if sent.Duplicate {
					duplicates++
				}
			}
			return nil
		}
		failed := attempt(ctx, func(ctx context.Context) error {
			return pgx.BeginFunc(ctx, o.pool, func(tx pgx.Tx) error { return sendBoth(ctx, tx) })
		})
		if y := o.w.history; failed != nil {
			y.update(func() { y.failures = append(y.failures, *failed) })
		} else if duplicates == 2 {
			if o.sent.Store(int64(n)); o.stopSending.Load() {
				return
			}
			n++
		}
	}
}

func takeHooks(ctx context.Context, tx pgx.Tx, b batch.Batch) error {
	results := map[int64]error{}
	for _, m := range b.Messages {
		var k hook
		if err := json.Unmarshal([]byte(m.Payload), &k); err != nil {
			return err
		}
		switch {
		case k.N%7 == 0:
			results[m.ID] = batch.Dead(errors.New("gone"))
		case k.N%5 == 0 && m.Attempt == 1:
			if results[m.ID] = batch.RetryAfter(errors.New("busy"), 30*time.Millisecond); b.Ordered {
				return batch.Results(results)
			}
		default:
			// Not Go's zero time, which PostgreSQL 14 cannot replicate under every DateStyle.
			notBefore := pgtype.Timestamptz{Time: k.NotBefore.Truncate(time.Microsecond), Valid: !k.NotBefore.IsZero()}
			if _, err := tx.Exec(ctx, "INSERT INTO hooked VALUES ($1, $2, $3)", b.Destination, k.N, notBefore); err != nil {
				return err
			}
			results[m.ID] = nil
		}
	}
	return batch.Results(results)
}

// finish checks that each message had its one fate, none came early, and the ordered ones came in order. It returns their number.
func (o *outbox) finish() int {
	o.stopSending.Store(true)
	h.Receive(o.w.t, "the last send", h.Go(func() bool { o.sending.Wait(); return true }))
	s, sent := o.w.admin, int(o.sent.Load())
	h.AwaitValue(s, 0, "SELECT sum(backlog + leased) FROM pgslots.batch_status WHERE destination LIKE 'hook.%'")
	o.stopWorking()
	o.consuming.Wait()
	h.Expect(s, [4]int{2 * (sent - sent/7), 2 * (sent - sent/7), 2 * (sent / 7), 0}, `SELECT ARRAY[count(*), count(DISTINCT (destination, n)),
		(SELECT count(*) FROM pgslots.batch_dead_letters), count(*) FILTER (WHERE n % 7 = 0)] AS taken_distinct_dead_wrong FROM hooked`)
	h.Expect(s, 0, "SELECT count(*) AS early FROM hooked WHERE taken_at < not_before")
	h.Expect(s, 0, `SELECT count(*) AS out_of_order FROM (
		SELECT n < lag(n) OVER (ORDER BY taken_at) AS passed FROM hooked WHERE destination = 'hook.ordered') o WHERE passed`)
	return 2 * sent
}
