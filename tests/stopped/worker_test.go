package stopped_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

// work runs a worker until the test ends or, with UntilEmpty, it has nothing to do. unblock lets it stop.
func work(t *testing.T, pool *pgxpool.Pool, config batch.Config, unblock func()) <-chan error {
	config.Logger = slog.New(slog.DiscardHandler)
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan struct{})
	t.Cleanup(func() { stop(); unblock(); h.Receive(t, "the worker's end", done) })
	return h.Go(func() error { defer close(done); return batch.Work(ctx, pool, config) })
}

func TestAWorkerThatStopsAtAnyStepLosesItsBatch(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	// The key makes the second worker wait for the first one's transaction.
	db.Admin.Exec("CREATE TABLE sink (destination text PRIMARY KEY)")
	handler := batch.ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b batch.Batch) error {
		_, err := tx.Exec(ctx, "INSERT INTO sink VALUES ($1)", b.Destination)
		return err
	})
	stopAfter := func(t *testing.T, steps int) int {
		name, s := fmt.Sprint(steps), h.Connect(t, db.DSN)
		s.Exec("SELECT pgslots.batch_enqueue(pgslots.batch_set_destination($1, 1, max_attempts => 100), 'x')", name)
		config := batch.Config{Handlers: map[string]batch.Handler{name: handler}, Lease: time.Second, UntilEmpty: true}
		r := newRelay(t, h.Address(t, db.DSN), steps)
		result := work(t, h.Pool(t, h.Via(t, r.address, db.DSN)+" sslmode=disable default_query_exec_mode=exec", 2), config, r.close)
		h.Await(t, "the stop", true, func() bool { return r.hasStopped() || len(result) > 0 })
		config.Lease = 0
		h.Check(t, h.Receive(t, "the takeover", work(t, h.Pool(t, db.DSN, 1), config, func() {})))
		h.Expect(s, 1, "SELECT count(*) FROM sink WHERE destination = $1", name)
		return int(r.steps.Load())
	}
	for step := range min(stopAfter(t, never), 20) {
		t.Run(fmt.Sprint("after step ", step+1), func(t *testing.T) { t.Parallel(); stopAfter(t, step+1) })
	}
}

// deafConn stops its reader, and keeps what arrives from it, once it has read a number of bytes.
type deafConn struct {
	net.Conn
	left *atomic.Int64
	// whenDeaf has the socket to itself, and the connection ends when it returns.
	whenDeaf func(net.Conn)
}

func (c deafConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if n > 0 && c.left.Add(-int64(n)) < 0 {
		c.whenDeaf(c.Conn)
		return 0, io.EOF
	}
	return n, err
}

func deafPool(t *testing.T, db *h.DB, left *atomic.Int64, whenDeaf func(net.Conn)) *pgxpool.Pool {
	config := h.Pool(t, db.DSN+"&sslmode=disable&application_name=deaf", 1).Config()
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return deafConn{conn, left, whenDeaf}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	h.Check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

var doNothing = map[string]batch.Handler{"d": batch.AtLeastOnce(func(context.Context, batch.Batch) error { return nil })}

func TestAWorkerThatStopsWhileALargeClaimArrivesHasCommittedIt(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`SELECT pgslots.batch_set_destination('d', 16, 1e8::bigint, '1 h');
		SELECT pgslots.batch_enqueue_many('d', array_fill(repeat('x', 1000000), '{17}'))`)
	var left atomic.Int64
	left.Store(50_000)
	stopped, resume := make(chan struct{}), make(chan struct{})
	stop := sync.OnceFunc(func() { close(stopped) })
	work(t, deafPool(t, db, &left, func(net.Conn) { stop(); <-resume }), batch.Config{Handlers: doNothing, Lease: time.Hour}, func() { close(resume) })
	h.Receive(t, "the stop", stopped)
	h.Expect(db.Admin, 16, "SELECT leased FROM pgslots.batch_status")
	h.Expect(db.Admin, 1, "SELECT pgslots.batch_purge('d')")
	h.Expect(db.Admin, 0, `SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE datname = current_database() AND application_name = 'deaf' AND relation::regclass::text LIKE '%batch%'`)
}

func TestAWorkerThatStopsWhileItListensIsSentTooLittleToFillItsSocket(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('d'), pgslots.batch_set_destination('other')")
	var left atomic.Int64
	left.Store(never)
	unread := make(chan []byte, 99)
	pool := deafPool(t, db, &left, func(conn net.Conn) { data, _ := io.ReadAll(conn); unread <- data })
	const backends = " FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'deaf'"
	work(t, pool, batch.Config{Handlers: doNothing, PollInterval: time.Hour}, func() {})
	h.AwaitValue(db.Admin, true, "SELECT count(*) > 0"+backends+" AND state = 'idle' AND (query LIKE 'CALL%' OR query LIKE '%listen%')")
	left.Store(0)
	db.Admin.Exec("DO $$ BEGIN FOR i IN 1 .. 500 LOOP PERFORM pgslots.batch_enqueue('other', 'x', 1); COMMIT; END LOOP; END $$")
	h.Await(t, "the stop", true, func() bool { return left.Load() < 0 })
	left.Store(never)
	db.Admin.Exec("SELECT pg_terminate_backend(pid)" + backends)
	notifications := bytes.Count(h.Receive(t, "what it was sent", unread), []byte("pgslots_batch"))
	h.Equal(t, fmt.Sprint(notifications, " notifications fit"), notifications <= 100, true)
}
