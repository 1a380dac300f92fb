package bench_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// takeOne claims a batch, reads it and acknowledges it, in plain SQL that every release takes. It returns its size.
func takeOne(b *testing.B, s *h.Session) int {
	rows, _ := s.Conn.Query(context.Background(), "SELECT batch_id, message_id, payload, attempt, priority, enqueued_at FROM pgslots.batch_claim('c')")
	var id int64
	var m batch.Message
	tag, err := pgx.ForEachRow(rows, []any{&id, &m.ID, &m.Payload, &m.Attempt, &m.Priority, &m.EnqueuedAt}, func() error { return nil })
	h.Check(b, err)
	if id != 0 {
		s.Exec("SELECT pgslots.batch_ack($1)", id)
	}
	return int(tag.RowsAffected())
}

func fill(s *h.Session, messages, perTransaction int) {
	s.Exec(fmt.Sprintf(`DO $$ BEGIN FOR i IN 1 .. %d LOOP
		PERFORM pgslots.batch_enqueue_many('d', array_fill('%s'::text, '{%d}')); COMMIT; END LOOP; END $$`,
		messages/perTransaction, payload, perTransaction))
}

func BenchmarkBatchDrain(b *testing.B) {
	for _, c := range []struct{ messages, perTransaction, perBatch int }{{100_000, 500, 500}, {20_000, 1, 500}, {10_000, 500, 50}, {500, 500, 1}} {
		drain := func(db *h.DB) func() float64 {
			s := db.Admin.Exec("SELECT pgslots.batch_set_destination('d', $1, max_age => '1 h')", c.perBatch)
			return func() float64 {
				fill(s, c.messages, c.perTransaction)
				started := time.Now()
				for left := c.messages; left > 0; left -= c.perBatch {
					h.Equal(b, "messages", takeOne(b, s), c.perBatch)
				}
				return float64(c.messages) / time.Since(started).Seconds()
			}
		}
		compare(fmt.Sprintf("a drain in batches of %d, enqueued %d at a time, against the release", c.perBatch, c.perTransaction), "messages/s", 11,
			drain(h.NewDB(b)), drain(h.NewReleasedDB(b, 2)))
	}
}

func BenchmarkBatchEnqueue(b *testing.B) {
	for _, others := range []int{0, 20} {
		enqueue := func(db *h.DB) func() float64 {
			db.Admin.Exec("SELECT pgslots.batch_set_destination(n::text) FROM generate_series(1, $1::integer) n", others).Exec("SELECT pgslots.batch_set_destination('d')")
			return milliseconds(3000, func() { db.Admin.Exec("SELECT pgslots.batch_enqueue('d', $1)", payload) })
		}
		compare(fmt.Sprintf("one enqueue to destination number %d, against the release", others+1), "ms", 5, enqueue(h.NewDB(b)), enqueue(h.NewReleasedDB(b, 2)))
	}
}

func BenchmarkBatchDestinations(b *testing.B) {
	for _, c := range []struct {
		name, maxAge string
		taken        int
	}{{"that is due", "0", 1}, {"that is not due", "1 h", 0}} {
		claims := func(destinations int) func() float64 {
			s := h.NewDB(b).Admin.Exec("SELECT pgslots.batch_set_destination('d' || n, max_age => $2::text::interval) FROM generate_series(1, $1::integer) n", destinations, c.maxAge)
			refill := func() {
				s.Exec("SELECT pgslots.batch_enqueue(destination, 'x') FROM pgslots.batch_status WHERE backlog = 0")
			}
			refill()
			started := time.Now()
			takeOne(b, s)
			fmt.Printf("| the first claim after enqueues to %d destinations, each a message %s | %.0f ms | |\n", destinations, c.name, time.Since(started).Seconds()*1000)
			measure := milliseconds(100, func() { h.Equal(b, "messages", takeOne(b, s), c.taken) })
			return func() float64 { refill(); return measure() }
		}
		compare("a claim among 2,000 destinations against 200, each with a message "+c.name, "ms", 5, claims(2000), claims(200))
	}
}

func BenchmarkBatchBoundedEnqueue(b *testing.B) {
	first := func(backlog int) func() float64 {
		db := h.NewDB(b)
		fill(db.Admin.Exec("SELECT pgslots.batch_set_destination('d', max_backlog => 1000000)"), backlog, 1000)
		return func() float64 {
			s := h.Connect(b, db.DSN)
			started := time.Now()
			s.Exec("SELECT pgslots.batch_enqueue('d', 'x')")
			return time.Since(started).Seconds() * 1000
		}
	}
	compare("a session's first enqueue under max_backlog, with 999,000 waiting against 10,000", "ms", 9, first(999_000), first(10_000))
}

func BenchmarkBatchDeadList(b *testing.B) {
	list := func(letters int) func() float64 {
		db := h.NewDB(b)
		db.Admin.Exec("ALTER TABLE pgslots._batch_dead SET (autovacuum_enabled = off); SELECT pgslots.batch_set_destination('d', 1000, max_attempts => 1)")
		fill(db.Admin, letters, 1000)
		for range letters / 1000 {
			db.Admin.Exec("SELECT pgslots.batch_fail(batch_id, 'bad', array_agg(message_id)) FROM pgslots.batch_claim('c') GROUP BY batch_id")
		}
		return milliseconds(1, func() { h.Succeed(b, h.CLI(b, nil, "batch", "dead", "list", "d", "--json", "--dsn", db.DSN)) })
	}
	compare("dead list before ANALYZE, of 100,000 against 10,000", "ms", 3, list(100_000), list(10_000))
}

func BenchmarkBatchSpace(b *testing.B) {
	s := h.NewDB(b).Admin.Exec("SELECT pgslots.batch_set_destination('d'), pgslots.batch_set_destination('slow', 5000, max_age => '1 day')")
	s.Exec("SELECT pgslots.batch_enqueue_many('slow', array_fill('x'::text, '{1000}'))")
	stored := func() float64 {
		return h.Value[float64](s, "SELECT sum(pg_total_relation_size(oid))::float8 / 1e6 FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace AND relkind = 'r'")
	}
	var peak float64
	for range 200 {
		fill(s, 10_000, 500)
		for more := true; more; {
			more = takeOne(b, s) > 0
		}
		peak = max(peak, stored())
	}
	for range 80 {
		time.Sleep(100 * time.Millisecond)
		takeOne(b, s)
	}
	fmt.Printf("| space while 1,000 messages stay and 2,000,000 pass | at most %.0f MB | %.1f MB 8 s later |\n", peak, stored())
}

func BenchmarkBatchBehindBadMessages(b *testing.B) {
	db, pool := batchDB(b)
	db.Admin.Exec(`CREATE TABLE sink (n integer PRIMARY KEY); INSERT INTO sink SELECT generate_series(1, 5000);
		SELECT pgslots.batch_set_destination('d', max_age => '1 s');
		SELECT pgslots.batch_enqueue_many('d', ARRAY(SELECT json_build_object('n', n)::text FROM sink))`)
	ctx, stop := context.WithCancel(context.Background())
	result := h.Go(func() error {
		return batch.Work(ctx, pool, batch.Config{Logger: quiet, Handlers: map[string]batch.Handler{"d": batch.Table("sink")}})
	})
	for round, head := range []time.Duration{0, 10 * time.Second} {
		time.Sleep(head)
		started := time.Now()
		db.Admin.Exec(`SELECT pgslots.batch_enqueue('d', json_build_object('n', -2 * $1::integer - priority)::text, priority) FROM generate_series(0, 1) priority`, round)
		var waits [2]float64
		for _, priority := range []int{1, 0} {
			h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM sink WHERE n = $1)", -2*round-priority)
			waits[priority] = time.Since(started).Seconds()
		}
		fmt.Printf("| a good and an urgent message, %v after 5,000 bad ones | %.2f s | %.2f s |\n", head, waits[0], waits[1])
	}
	stop()
	h.Check(b, <-result)
}

func BenchmarkBatchTableMemory(b *testing.B) {
	for _, target := range []string{"wide", "narrow"} {
		peak := func(perBatch int) func() float64 {
			return func() float64 {
				db, pool := batchDB(b)
				db.Admin.Exec(`DO $$ BEGIN
					EXECUTE (SELECT format('CREATE TABLE wide (%s)', string_agg(format('k%s integer DEFAULT 1', i), ', ')) FROM generate_series(0, 19) i);
					END $$; CREATE VIEW narrow AS TABLE wide;
					SELECT pgslots.batch_enqueue_many('d', ARRAY(
						SELECT (SELECT json_object_agg('k' || i, i) FROM generate_series(0, 19) i WHERE n * 199 >> i & 1 = 1)::text FROM generate_series(1, 5000) n))`).
					Exec("SELECT pgslots.batch_set_destination('d', $1)", perBatch)
				h.Check(b, batch.Work(context.Background(), pool, batch.Config{UntilEmpty: true, Handlers: map[string]batch.Handler{"d": batch.Table(target)}}))
				return peakResident(b, h.Value[int](db.Admin, "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query = 'commit'"))
			}
		}
		kind := map[string]string{"wide": "table", "narrow": "view"}[target]
		compare("the backend's peak RSS, writing 20 optional keys to a "+kind+", 5,000 to a batch against 500", "MB", 1, peak(5000), peak(500))
	}
}

// p99Beside times a healthy destination's messages, with four workers, once that many others have timed out.
func p99Beside(b *testing.B, sick, priority int) float64 {
	db, pool := batchDB(b)
	db.Admin.Exec(`SELECT pgslots.batch_enqueue_many(pgslots.batch_set_destination('hook.' || n, 1), '{a,b,c}') FROM generate_series(1, $1::integer) n`, sick)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('hook.healthy', max_age => '0')")
	ctx, stop := context.WithCancel(context.Background())
	var failed sync.Map
	arrived := make(chan time.Time)
	result := h.Go(func() error {
		return batch.Work(ctx, pool, batch.Config{Workers: 4, Logger: quiet, Handlers: map[string]batch.Handler{
			"hook.*": batch.PerMessage(func(_ context.Context, of batch.Batch, _ batch.Message) error {
				if of.Destination == "hook.healthy" {
					arrived <- time.Now()
					return nil
				}
				// The first failure is quick, to spare the benchmark a minute.
				if _, again := failed.LoadOrStore(of.Destination, true); again {
					interrupt.Sleep(ctx, 2*time.Second)
				}
				return context.DeadlineExceeded
			}),
		}})
	})
	h.AwaitValue(db.Admin, sick, "SELECT count(*) FROM pgslots.batch_status WHERE last_error_at IS NOT NULL")
	var latencies sample
	for i := range map[int]int{0: 40, 1: 300}[priority] + 20 {
		time.Sleep(7 * time.Millisecond)
		started := time.Now()
		_, err := batch.Enqueue(ctx, pool, "hook.healthy", payload, priority)
		h.Check(b, err)
		if latency := (<-arrived).Sub(started); i >= 20 {
			latencies = append(latencies, latency.Seconds()*1000)
		}
	}
	stop()
	h.Check(b, <-result)
	slices.Sort(latencies)
	return latencies[len(latencies)*99/100]
}

func BenchmarkBatchBesideSickDestinations(b *testing.B) {
	for _, c := range []struct{ sick, priority, rounds int }{{100, 0, 1}, {100, 1, 3}, {1000, 0, 1}} {
		compare(fmt.Sprintf("p99 at priority %d beside %d destinations that time out, against alone", c.priority, c.sick), "ms", c.rounds,
			func() float64 { return p99Beside(b, c.sick, c.priority) }, func() float64 { return p99Beside(b, 0, c.priority) })
	}
}
