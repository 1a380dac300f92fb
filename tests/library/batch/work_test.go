package batch_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/batch"
	"github.com/pgslots/pgslots/pgslots/budget"
)

func TestMain(m *testing.M) { h.Main(m, h.NoGoroutineLeft) }

// fixture has the destination "d", which releases at once, and the table "sink".
type fixture struct {
	*h.DB
	t    *testing.T
	pool *pgxpool.Pool
}

func setUp(t *testing.T, maxCount int) fixture {
	t.Parallel()
	f := fixture{DB: h.NewDB(t), t: t}
	f.Admin.Exec("CREATE TABLE sink (n integer); ALTER DATABASE " + f.Name + " SET default_transaction_isolation = serializable")
	f.pool = h.Pool(t, h.Route(t, f.DSN), 4)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{
		MaxCount: &maxCount, MaxAge: new(time.Duration(0)), MaxAttempts: new(3), RetryDelay: new(5 * time.Millisecond),
	}))
	return f
}

func (f fixture) enqueue(count int) {
	payloads := make([]string, count)
	for i := range payloads {
		payloads[i] = strconv.Itoa(i + 1)
	}
	h.Check(f.t, batch.EnqueueMany(f.t.Context(), f.pool, "d", payloads, 0))
}

// work returns the function that stops the workers and waits for them.
func (f fixture) work(handler batch.Handler, config batch.Config) (stop func()) {
	config.Handlers, config.Logger = map[string]batch.Handler{"d": handler}, slog.New(slog.DiscardHandler)
	config.ProbeInterval = cmp.Or(config.ProbeInterval, time.Millisecond)
	if config.PollInterval == 0 {
		config.PollInterval = 5 * time.Millisecond
	}
	ctx, cancel := context.WithCancel(context.Background())
	result := h.Go(func() error { return batch.Work(ctx, f.pool, config) })
	stop = func() {
		if ctx.Err() == nil {
			cancel()
			h.Check(f.t, h.Receive(f.t, "the stop", result))
		}
	}
	f.t.Cleanup(stop)
	return stop
}

func (f fixture) awaitCounts(backlog, leased, dead int) {
	f.t.Helper()
	h.AwaitValue(f.Admin, [3]int{backlog, leased, dead}, "SELECT ARRAY[backlog, leased, dead_letters] FROM pgslots.batch_status WHERE destination = 'd'")
}

func has(b batch.Batch, payload string) bool {
	return slices.ContainsFunc(b.Messages, func(m batch.Message) bool { return m.Payload == payload })
}

// inserting writes a batch to the table and then asks verdict.
func inserting(verdict func(batch.Batch) error) batch.Handler {
	return batch.ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b batch.Batch) error {
		var payloads []string
		for _, m := range b.Messages {
			payloads = append(payloads, m.Payload)
		}
		if _, err := tx.Exec(ctx, "INSERT INTO sink SELECT unnest($1::text[])::integer", payloads); err != nil {
			return err
		}
		return verdict(b)
	})
}

const rowsWritten = "SELECT ARRAY[count(*), count(DISTINCT n)] FROM sink"

func TestABadMessageEndsAsTheOneDeadLetter(t *testing.T) {
	t.Parallel()
	cause := errors.New("cannot digest \xff\x00")
	for name, fail := range map[string]func(id int64) error{
		"a plain error":   func(int64) error { return cause },
		"a panic":         func(int64) error { panic(cause) },
		"by name":         func(id int64) error { return fmt.Errorf("wrapped: %w", batch.Reject(cause, id)) },
		"by a wrong name": func(id int64) error { return batch.Reject(cause, -id) },
		"a slow error":    func(int64) error { time.Sleep(40 * time.Millisecond); return cause },
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 500)
			f.enqueue(500)
			f.work(inserting(func(b batch.Batch) error {
				if i := slices.IndexFunc(b.Messages, func(m batch.Message) bool { return m.Payload == "333" }); i >= 0 {
					return fail(b.Messages[i].ID)
				}
				return nil
			}), batch.Config{Workers: 2})
			f.awaitCounts(0, 0, 1)
			h.Expect(f.Admin, [2]int{499, 499}, rowsWritten)
			letters, err := batch.DeadLetters(t.Context(), f.pool, "d", 0, 10)
			h.Check(t, err)
			h.Contains(t, letters[0].Payload+letters[0].Error, "333", "cannot digest")
		})
	}
}

func TestManyBadMessagesDoNotHoldUpTheGoodOnes(t *testing.T) {
	f := setUp(t, 100)
	f.enqueue(100)
	f.work(inserting(func(b batch.Batch) error {
		if slices.ContainsFunc(b.Messages, func(m batch.Message) bool { return m.ID%5 == 0 }) {
			return errors.New("no reason given")
		}
		return nil
	}), batch.Config{})
	h.AwaitValue(f.Admin, [2]int{80, 80}, rowsWritten)
}

func TestASinkThatIsDownMakesNoDeadLetters(t *testing.T) {
	t.Parallel()
	outage := errors.New("down")
	for name, c := range map[string]struct {
		err                error
		messages, maxCount int
	}{
		"one batch, a plain error":     {outage, 40, 40},
		"tiny batches, a plain error":  {outage, 40, 1},
		"one message, said to be down": {batch.Unavailable(outage), 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, c.maxCount)
			f.enqueue(c.messages)
			var calls atomic.Int64
			f.work(inserting(func(batch.Batch) error {
				if calls.Add(1) < min(100, 15*int64(c.messages)) {
					return c.err
				}
				return nil
			}), batch.Config{Workers: 2})
			f.awaitCounts(0, 0, 0)
			h.Expect(f.Admin, [2]int{c.messages, c.messages}, rowsWritten)
		})
	}
}

func TestASinkThatFailsSlowerThanTheRetryDelayMakesNoDeadLetters(t *testing.T) {
	f := setUp(t, 1)
	f.enqueue(10)
	var calls atomic.Int64
	f.work(inserting(func(batch.Batch) error {
		if calls.Add(1) > 10 {
			return nil
		}
		time.Sleep(100 * time.Millisecond)
		return errors.New("no answer")
	}), batch.Config{})
	h.AwaitValue(f.Admin, 0, "SELECT backlog + leased FROM pgslots.batch_status")
	h.Expect(f.Admin, [2]int{10, 10}, rowsWritten)
}

// gate is a handler that reports each batch, and waits to be told to finish it.
type gate struct {
	entered chan batch.Batch
	finish  chan struct{}
}

func newGate() (gate, batch.Handler) {
	g := gate{make(chan batch.Batch, 100), make(chan struct{})}
	return g, batch.AtLeastOnce(g.pass)
}

func (g gate) pass(ctx context.Context, b batch.Batch) error {
	g.entered <- b
	select {
	case <-g.finish:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestHeartbeatsKeepABatchAndAStopFinishesIt(t *testing.T) {
	f := setUp(t, 2)
	f.enqueue(4)
	g, handler := newGate()
	stop := f.work(handler, batch.Config{Lease: 900 * time.Millisecond})
	b := h.Receive(t, "a batch", g.entered)
	h.Equal(t, "batch", fmt.Sprint(b.Destination, b.Reason, b.Messages[1].Payload, b.Messages[1].Attempt, time.Since(b.Messages[1].EnqueuedAt) < time.Hour), "dcount21 true")
	stopped := h.Go(func() bool { stop(); return true })
	h.Receive(t, "the request to stop", b.Stopping)
	h.AwaitValue(f.Admin, true, "SELECT alive AND now() > (SELECT claimed_at FROM pgslots.batch_history) + interval '1.5 s' FROM pgslots.batch_consumers")
	close(g.finish)
	h.Receive(t, "the stop", stopped)
	f.awaitCounts(2, 0, 0)
	h.Expect(f.Admin, 0, "SELECT count(*) FROM pgslots.batch_consumers")
}

func TestAWorkerReconnectsAndALostBatchIsCancelled(t *testing.T) {
	f := setUp(t, 2)
	f.enqueue(2)
	g, handler := newGate()
	f.work(handler, batch.Config{Lease: 300 * time.Millisecond})
	h.Receive(t, "a batch", g.entered)
	f.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()")
	// Behind a pooler the worker never notices, and its lease stays good.
	f.Admin.Exec("SELECT pgslots.batch_release(batch_id) FROM pgslots.batch_consumers WHERE NOT tied_to_connection")
	h.Equal(t, "the same messages", has(h.Receive(t, "the batch again", g.entered), "1"), true)
	close(g.finish)
	f.awaitCounts(0, 0, 0)
}

func TestAHandlerThatHangsTimesOut(t *testing.T) {
	f := setUp(t, 1)
	f.enqueue(1)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{RetryFor: new(50 * time.Millisecond)}))
	_, handler := newGate()
	f.work(handler, batch.Config{HandlerTimeout: 10 * time.Millisecond})
	f.awaitCounts(0, 0, 1)
}

func TestAnUrgentMessageWakesAnIdleWorker(t *testing.T) {
	f := setUp(t, 100)
	f.pool = h.Pool(t, f.DSN, 1)
	g, handler := newGate()
	close(g.finish)
	f.work(handler, batch.Config{PollInterval: time.Hour})
	h.AwaitValue(f.Admin, 1, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'CALL%' AND state = 'idle'")
	id, err := batch.Enqueue(t.Context(), f.pool, "d", "now", 1)
	h.Check(t, err)
	b := h.Receive(t, "the batch", g.entered)
	h.Equal(t, "batch", fmt.Sprint(b.Reason, b.Messages[0].ID), fmt.Sprint(batch.ReasonPriority, id))
}

func TestAWorkerRegistersAtReadCommitted(t *testing.T) {
	f := setUp(t, 1)
	f.Admin.Exec(`ALTER TABLE pgslots._batch_consumer ADD CHECK (current_setting('transaction_isolation') = 'read committed')`)
	h.Check(t, batch.Work(t.Context(), f.pool, batch.Config{Handlers: map[string]batch.Handler{"d": batch.Table("sink")}, UntilEmpty: true}))
}

func TestAWorkerTakesBytesThenABatchThenASlot(t *testing.T) {
	f := setUp(t, 9)
	f.enqueue(9)
	f.Admin.Exec("SELECT pgslots.create_queue('writes', 0)")
	bytes := budget.New(4)
	held, err := bytes.TryReserve(1)
	h.Check(t, err)
	g, handler := newGate()
	stop := f.work(handler, batch.Config{Budget: bytes, Slots: &pgslots.Options{Queue: "writes"}})
	h.Await(t, "waiting for bytes", 1, func() int { return bytes.Stats().Waiting })
	f.awaitCounts(9, 0, 0)

	held.Release()
	f.AwaitCounts(0, 1)
	f.awaitCounts(5, 4, 0)
	f.Admin.Exec("SELECT pgslots.alter_queue('writes', 1)")
	h.Receive(t, "a batch", g.entered)
	f.AwaitCounts(1, 0)
	f.Admin.Exec("SELECT pgslots.alter_queue('writes', 0)")
	close(g.finish)
	f.awaitCounts(1, 4, 0)
	stop()
	f.awaitCounts(5, 0, 0)
	h.Equal(t, "bytes held", bytes.Stats().Used, 0)
}

func TestADroppedDestinationDoesNotStopAWorkersOthers(t *testing.T) {
	f := setUp(t, 1)
	f.Admin.Exec("SELECT pgslots.batch_set_destination('retired')")
	g, handler := newGate()
	close(g.finish)
	config := batch.Config{
		Handlers: map[string]batch.Handler{"d": handler, "retired": handler}, Budget: budget.New(100), Logger: slog.New(slog.DiscardHandler),
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	result := h.Go(func() error { return batch.Work(ctx, f.pool, config) })
	f.enqueue(1)
	f.awaitCounts(0, 0, 0)

	f.Admin.Exec("SELECT pgslots.batch_drop_destination('retired')")
	f.Admin.Exec("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()")
	f.Admin.Exec("SELECT pgslots.batch_enqueue('d', 'later')")
	f.awaitCounts(0, 0, 0)
	stop()
	h.Check(t, h.Receive(t, "the stop", result))
	h.ErrorIs(t, batch.Work(t.Context(), h.Pool(t, f.DSN, 1), config), pgslots.ErrNotFound)
}

func TestMistakesAreReported(t *testing.T) {
	f, ctx := setUp(t, 1), t.Context()
	handler := batch.Table("sink")
	h.ErrorIs(t, batch.Work(ctx, f.pool, batch.Config{}), pgslots.ErrInvalid)
	h.ErrorIs(t, batch.Work(ctx, f.pool, batch.Config{Handlers: map[string]batch.Handler{"d": {}}}), pgslots.ErrInvalid)
	h.ErrorIs(t, batch.Work(ctx, f.pool, batch.Config{Handlers: map[string]batch.Handler{"missing": handler}}), pgslots.ErrNotFound)
	h.ErrorIs(t, batch.Work(ctx, h.Pool(t, f.Role("stranger").DSN, 1), batch.Config{Handlers: map[string]batch.Handler{"d": handler}}), pgslots.ErrPermission)

	h.Check(t, batch.SetDestination(ctx, f.pool, "d", batch.Rules{MaxBytes: new(int64(2)), MaxBacklog: new(1)}))
	h.Check(t, batch.EnqueueMany(ctx, f.pool, "d", nil, 0))
	h.ErrorIs(t, batch.EnqueueMany(ctx, f.pool, "d", []string{"long"}, 0), batch.ErrTooLarge)
	h.ErrorIs(t, batch.EnqueueMany(ctx, f.pool, "d", []string{"a", "b"}, 0), batch.ErrBacklogFull)
	f.enqueue(1)
	h.ErrorIs(t, batch.DropDestination(ctx, f.pool, "d"), batch.ErrNotEmpty)
}

func TestTheTableSinkWritesABatchInOneStatement(t *testing.T) {
	f := setUp(t, 100)
	f.Admin.Exec(`CREATE TABLE "Odd ""Name" (id integer GENERATED ALWAYS AS IDENTITY, big numeric, "Text" varchar(3) DEFAULT 'def', doc jsonb, tags integer[],
		statement timestamptz DEFAULT statement_timestamp())`)
	drain := func(payloads ...string) {
		h.Check(t, batch.EnqueueMany(t.Context(), f.pool, "d", payloads, 0))
		h.Check(t, batch.Work(t.Context(), f.pool, batch.Config{
			Handlers: map[string]batch.Handler{"d": batch.Table(`"Odd ""Name"`)}, UntilEmpty: true, PollInterval: time.Millisecond, Logger: slog.New(slog.DiscardHandler),
		}))
	}
	drain(`{"big": 9007199254740993.10, "doc": {"a": [1]}, "tags": [1, 2]}`, `{"text": "x"}`, `{"Text": null, "BIG": 1}`, `{}`)
	h.Expect(f.Admin, `(,def,,) (,x,,) (1,,,) (9007199254740993.10,def,"{""a"": [1]}","{1,2}") 1`, `
		SELECT string_agg(r, ' ' ORDER BY r COLLATE "C") || ' ' || count(DISTINCT statement) FROM "Odd ""Name", LATERAL (SELECT (big, "Text", doc, tags)::text AS r) r`)

	drain(`{"big": 2}`, `{"big": 3}, {"big": 4}`, `[]`, `null`, `{"extra": 1}`, `{"id": 1}`, `{"big": "many"}`, `{"text": "long"}`, `{"big": 1, "BIG": 2}`)
	h.Expect(f.Admin, 5, `SELECT count(*) FROM "Odd ""Name"`)
	h.Contains(t, h.Value[string](f.Admin, "SELECT string_agg(payload || ' ' || error, E'\n') FROM pgslots.batch_dead_letters"),
		"[] the payload is not a JSON object", `{"extra": 1} key "extra"`, `{"id": 1} key "id"`, `{"big": "many"} ERROR: invalid input`, "too long", "two keys",
		"invalid character ',' after top-level value")
	h.Contains(t, fmt.Sprint(batch.CheckTable(t.Context(), f.pool, "Odd Name")), `"Odd Name" is not`, "double quotes")
	f.awaitCounts(0, 0, 8)
}

func TestARowThatAPolicyRefusesIsADeadLetter(t *testing.T) {
	f := setUp(t, 100)
	writer := f.Role("writer")
	f.Admin.Exec(fmt.Sprintf(`ALTER TABLE sink ENABLE ROW LEVEL SECURITY; CREATE POLICY positive ON sink WITH CHECK (n > 0);
		GRANT INSERT ON sink TO %[1]s; GRANT EXECUTE ON FUNCTION pgslots.batch_register, pgslots.batch_claim, pgslots.batch_heartbeat,
			pgslots.batch_ack, pgslots.batch_fail, pgslots.batch_release, pgslots.batch_deregister TO %[1]s`, writer.Name))
	h.Check(t, batch.EnqueueMany(t.Context(), f.pool, "d", []string{`{"n": 1}`, `{"n": -2}`, `{"n": 3}`}, 0))
	f.pool = h.Pool(t, writer.DSN, 2)
	f.work(batch.Table("sink"), batch.Config{})
	f.awaitCounts(0, 0, 1)
	h.Expect(f.Admin, "1 3", "SELECT string_agg(n::text, ' ' ORDER BY n) FROM sink")
}

func Example() {
	ctx := context.Background()
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	db, err := h.Server.CreateDatabase(ctx)
	must(err)
	defer func() { must(db.Drop(ctx)) }()
	pool, err := pgxpool.New(ctx, db.DSN)
	must(err)
	defer pool.Close()

	must(batch.SetDestination(ctx, pool, "greetings", batch.Rules{MaxCount: new(2), MaxAge: new(50 * time.Millisecond)}))
	must(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return batch.EnqueueMany(ctx, tx, "greetings", []string{"hello", "hallo", "hola"}, 0)
	}))
	must(batch.Work(ctx, pool, batch.Config{UntilEmpty: true, Handlers: map[string]batch.Handler{
		"greetings": batch.AtLeastOnce(func(_ context.Context, b batch.Batch) error {
			fmt.Println(len(b.Messages), "by", b.Reason)
			return nil
		}),
	}}))
	// Output:
	// 2 by count
	// 1 by age
}
