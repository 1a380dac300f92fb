package bench_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

const batchSize = 500

var (
	payload  = strings.Repeat("x", 200)
	payloads = slices.Repeat([]string{payload}, batchSize)
	quiet    = slog.New(slog.DiscardHandler)
)

func batchDB(b *testing.B) (*h.DB, *pgxpool.Pool) {
	db := h.NewDB(b)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('d', 500, max_age => '1 h')")
	return db, h.Pool(b, db.DSN, 10)
}

// working runs workers until the returned function is called.
func working(b *testing.B, pool *pgxpool.Pool, workers int, handle func(batch.Batch)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	result := h.Go(func() error {
		return batch.Work(ctx, pool, batch.Config{Workers: workers, Logger: quiet, Handlers: map[string]batch.Handler{
			"d": batch.AtLeastOnce(func(_ context.Context, b batch.Batch) error { handle(b); return nil }),
		}})
	})
	return func() { cancel(); h.Check(b, <-result) }
}

// messagesPerSecond times one producer and one worker, from the first enqueue to the last acknowledgement.
func messagesPerSecond(b *testing.B, pool *pgxpool.Pool, messages int, enqueue func()) float64 {
	var handled atomic.Int64
	done := make(chan struct{})
	stop := working(b, pool, 1, func(b batch.Batch) {
		if handled.Add(int64(len(b.Messages))) == int64(messages) {
			close(done)
		}
	})
	started := time.Now()
	for range messages / batchSize {
		enqueue()
	}
	<-done
	stop()
	return float64(messages) / time.Since(started).Seconds()
}

func inBulk(b *testing.B, pool *pgxpool.Pool) func() {
	return func() { h.Check(b, batch.EnqueueMany(context.Background(), pool, "d", payloads, 0)) }
}

type riverJob struct{ Payload string }

func (riverJob) Kind() string { return "job" }

// riverPerSecond uses bulk inserts, and the workers and fetch intervals that River picks for its own benchmark.
func riverPerSecond(b *testing.B, messages int) float64 {
	ctx := context.Background()
	db := h.NewDB(b)
	driver := riverpgxv5.New(h.Pool(b, db.DSN, 10))
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: quiet})
	h.Check(b, err)
	_, err = migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
	h.Check(b, err)
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[riverJob]) error { return nil }))
	client, err := river.NewClient(driver, &river.Config{
		Workers: workers, Logger: quiet, FetchCooldown: 2 * time.Millisecond, FetchPollInterval: 20 * time.Millisecond,
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 2000}},
	})
	h.Check(b, err)
	completions, unsubscribe := client.SubscribeConfig(&river.SubscribeConfig{ChanSize: messages, Kinds: []river.EventKind{river.EventKindJobCompleted}})
	defer unsubscribe()
	h.Check(b, client.Start(ctx))
	defer func() { h.Check(b, client.Stop(ctx)) }()

	jobs := slices.Repeat([]river.InsertManyParams{{Args: riverJob{payload}}}, batchSize)
	started := time.Now()
	for range messages / batchSize {
		_, err := client.InsertManyFast(ctx, jobs)
		h.Check(b, err)
	}
	for range messages {
		<-completions
	}
	return float64(messages) / time.Since(started).Seconds()
}

func BenchmarkBatchThroughput(b *testing.B) {
	ours := func(messages int, oldSnapshot bool) func() float64 {
		return func() float64 {
			db, pool := batchDB(b)
			if oldSnapshot {
				defer db.Admin.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").Exec("COMMIT")
			}
			return messagesPerSecond(b, pool, messages, inBulk(b, pool))
		}
	}
	compare("enqueue to acknowledged, against River", "messages/s", 3, ours(100_000, false), func() float64 { return riverPerSecond(b, 100_000) })
	compare("the same with an old snapshot held open, against without", "messages/s", 5, ours(300_000, true), ours(300_000, false))
}

func BenchmarkBatchWAL(b *testing.B) {
	bytesPerMessage := func(singly bool) func() float64 {
		return func() float64 {
			const messages = 20_000
			db, pool := batchDB(b)
			enqueue := inBulk(b, pool)
			if singly {
				enqueue = func() {
					for range batchSize {
						_, err := batch.Enqueue(context.Background(), pool, "d", payload, 0)
						h.Check(b, err)
					}
				}
			}
			before := h.Value[string](db.Admin.Exec("CHECKPOINT"), "SELECT pg_current_wal_insert_lsn()::text")
			messagesPerSecond(b, pool, messages, enqueue)
			return h.Value[float64](db.Admin, "SELECT (pg_current_wal_insert_lsn() - $1::text::pg_lsn)::float8", before) / messages
		}
	}
	compare("WAL, a transaction for each message against one for 500", "bytes a message", 3, bytesPerMessage(true), bytesPerMessage(false))
}

// claimTime claims and acknowledges with the backlog kept at its size, and times the claims.
func claimTime(b *testing.B, waiting int, setup string) func() float64 {
	db, pool := batchDB(b)
	db.Admin.Exec(setup)
	refill := inBulk(b, pool)
	for range waiting / batchSize {
		refill()
	}
	return func() float64 {
		const claims = 100
		var spent time.Duration
		for range claims {
			started := time.Now()
			rows, _ := db.Admin.Conn.Query(context.Background(), "SELECT batch_id, payload FROM pgslots.batch_claim('c')")
			var id int64
			tag, err := pgx.ForEachRow(rows, []any{&id, nil}, func() error { return nil })
			spent += time.Since(started)
			h.Check(b, err)
			h.Equal(b, "messages", tag.RowsAffected(), batchSize)
			db.Admin.Exec("SELECT pgslots.batch_ack($1)", id)
			refill()
		}
		return spent.Seconds() * 1000 / claims
	}
}

func BenchmarkBatchClaim(b *testing.B) {
	compare("a claim with 1,000,000 waiting against 10,000", "ms", 5, claimTime(b, 1_000_000, ""), claimTime(b, 10_000, ""))
	for _, c := range []struct{ name, then string }{{"empty", ""}, {"with a message that is not due", ", pgslots.batch_enqueue(name, 'x')"}} {
		idle := func(count int) string {
			return fmt.Sprintf("SELECT pgslots.batch_set_destination(name, max_age => '1 h') %s FROM generate_series(1, %d) n, format('idle%%s', n) name", c.then, count)
		}
		compare("a claim with 1,000 idle destinations against 10, each "+c.name, "ms", 5, claimTime(b, 10_000, idle(1000)), claimTime(b, 10_000, idle(10)))
	}
}

func BenchmarkBatchUrgentMessage(b *testing.B) {
	_, pool := batchDB(b)
	arrived := make(chan time.Time)
	defer working(b, pool, 4, func(batch.Batch) { arrived <- time.Now() })()
	var latencies sample
	for i := range 520 {
		time.Sleep(7 * time.Millisecond)
		started := time.Now()
		_, err := batch.Enqueue(context.Background(), pool, "d", payload, 1)
		h.Check(b, err)
		if latency := (<-arrived).Sub(started); i >= 20 {
			latencies = append(latencies, latency.Seconds()*1000)
		}
	}
	slices.Sort(latencies)
	fmt.Printf("| an urgent message to the handler, 4 idle workers | p99 %s ms | median %v |\n", figure(latencies[len(latencies)*99/100]), latencies)
}

func BenchmarkBatchKilledWorker(b *testing.B) {
	db, pool := batchDB(b)
	db.Admin.Exec(`CREATE TABLE stuck (n integer CHECK (pg_sleep(600) IS NULL))`)
	var delays sample
	for range 5 {
		_, err := batch.Enqueue(context.Background(), pool, "d", `{"n": 1}`, 1)
		h.Check(b, err)
		doomed := h.CLI(b, nil, "batch", "work", "d", "--table", "stuck", "--dsn", db.DSN)
		h.Check(b, doomed.Start())
		h.AwaitValue(db.Admin, 1, "SELECT leased FROM pgslots.batch_status")
		arrived := make(chan time.Time)
		stop := working(b, pool, 1, func(batch.Batch) { arrived <- time.Now() })
		h.AwaitValue(db.Admin, 2, "SELECT consumers_alive FROM pgslots.batch_status")
		killed := time.Now()
		h.Check(b, doomed.Process.Signal(os.Kill))
		delays = append(delays, (<-arrived).Sub(killed).Seconds()*1000)
		_ = doomed.Wait()
		stop()
	}
	fmt.Printf("| a killed worker's batch to another worker | %v ms | |\n", delays)
}
