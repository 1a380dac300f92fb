package batch

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/interrupt"
)

// link is the one connection that a Work keeps, whose end tells the database that its workers are dead. They take turns
// on it, and the one that is idle listens on it until another wants it.
type link struct {
	pool                    *pgxpool.Pool
	consumers, destinations []string

	// free holds the connection, or nil for none, while nobody uses it.
	free chan *pgx.Conn
	// wanted is received from by whoever is listening.
	wanted chan struct{}
	// idle is held by the one idle worker that polls, and more ends its wait.
	idle, more chan struct{}
	// lost is closed when the present registration has ended. It is nil without one.
	lost      atomic.Pointer[chan struct{}]
	connected atomic.Bool
	// started is set once a claim has worked.
	started atomic.Bool

	// nextChannel is the last of those listened on, as of tuned. Both belong to whoever has the connection.
	nextChannel string
	tuned       time.Time
}

func newLink(pool *pgxpool.Pool, consumers, destinations []string) *link {
	l := &link{
		pool: pool, consumers: consumers, destinations: destinations,
		free: make(chan *pgx.Conn, 1), wanted: make(chan struct{}), idle: make(chan struct{}, 1), more: make(chan struct{}, 1),
	}
	l.free <- nil
	return l
}

// connect makes sure that there is a connection, on which the workers are registered.
func (l *link) connect(ctx context.Context) error {
	if l.connected.Load() {
		return nil
	}
	conn, err := l.take(ctx)
	if err == nil {
		l.put(conn)
	}
	return err
}

func (l *link) take(ctx context.Context) (conn *pgx.Conn, err error) {
	for {
		select {
		case conn = <-l.free:
			if conn == nil {
				if conn, err = l.register(ctx); err != nil {
					l.free <- nil
				}
			}
			return conn, err
		case l.wanted <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *link) put(conn *pgx.Conn) {
	if conn.IsClosed() {
		l.connected.Store(false)
		if lost := l.lost.Swap(nil); lost != nil {
			close(*lost)
		}
		l.free <- nil
		return
	}
	over, cancel := context.WithCancel(context.Background())
	cancel()
	for l.isNotified(over, conn) {
		l.wake()
	}
	l.free <- conn
}

func (l *link) register(ctx context.Context) (*pgx.Conn, error) {
	pooled, err := l.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	conn := pooled.Hijack()
	direct, err := admit.OwnsSession(ctx, conn)
	if direct {
		err = atReadCommitted(ctx, conn, newStatement("SELECT pgslots.batch_register(name, $2) FROM unnest($1::text[]) name", l.consumers, l.destinations))
		if err == nil {
			err = l.tune(ctx, conn)
		}
	}
	if err != nil {
		_ = conn.Close(ctx)
		return nil, err
	}
	if direct {
		l.lost.Store(new(make(chan struct{})))
	}
	l.connected.Store(true)
	return conn, nil
}

// whenLost is closed once the database takes the batches that are held now for abandoned.
func (l *link) whenLost() <-chan struct{} {
	if lost := l.lost.Load(); lost != nil {
		return *lost
	}
	return nil
}

// call runs statements on the connection or, rather than wait for another worker's commit, on a spare one of the pool.
// Only a busy worker makes the pool grow.
func (l *link) call(ctx context.Context, busy bool, s statement) error {
	if len(l.free) == 0 && l.connected.Load() {
		select {
		case l.wanted <- struct{}{}:
		default:
			if spare := l.spare(ctx, busy); spare != nil {
				defer spare.Release()
				return atReadCommitted(ctx, spare.Conn(), s)
			}
		}
	}
	conn, err := l.take(ctx)
	if err != nil {
		return err
	}
	defer l.put(conn)
	return atReadCommitted(ctx, conn, s)
}

func (l *link) spare(ctx context.Context, mayGrow bool) *pgxpool.Conn {
	if stat := l.pool.Stat(); stat.IdleConns() == 0 && (!mayGrow || stat.TotalConns() >= stat.MaxConns()) {
		return nil
	}
	// A handler may get there first, and keep it for long.
	ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	spare, _ := l.pool.Acquire(ctx)
	return spare
}

type statement struct {
	sql  string
	args []any
	// read is nil where the result does not matter.
	read func(pgx.Rows) error
	// commits says that it is a procedure, which makes its own transactions.
	commits bool
}

func newStatement(sql string, args ...any) statement { return statement{sql: sql, args: args} }

// atReadCommitted runs one transaction at that level, whatever the role's default, in one round trip.
func atReadCommitted(ctx context.Context, conn *pgx.Conn, s statement) error {
	var batch pgx.Batch
	if !s.commits {
		batch.Queue(admit.BeginPlain)
	}
	if query := batch.Queue(s.sql, s.args...); s.read != nil {
		query.Query(s.read)
	}
	if !s.commits {
		batch.Queue("COMMIT")
	}
	err := conn.SendBatch(ctx, &batch).Close()
	if err != nil && conn.PgConn().TxStatus() == 'E' {
		_, _ = conn.Exec(ctx, "ROLLBACK") // If this fails, so does the next call, and the link reconnects.
	}
	return errorsBySQLState.Classify(err)
}

// wake has an idle worker claim at once.
func (l *link) wake() {
	select {
	case l.more <- struct{}{}:
	default:
	}
}

// awaitWork returns when it is this worker's turn to poll, or there is a sign of work.
func (l *link) awaitWork(ctx context.Context, interval time.Duration) {
	select {
	case l.idle <- struct{}{}:
		defer func() { <-l.idle }()
	case <-ctx.Done():
		return
	}
	ctx, cancel := context.WithTimeout(ctx, interval)
	defer cancel()
	for ctx.Err() == nil {
		select {
		case conn := <-l.free:
			if conn == nil {
				l.free <- nil
				return
			}
			woken := l.listen(ctx, conn)
			if l.put(conn); woken {
				return
			}
		case <-l.more:
			return
		case <-ctx.Done():
		}
	}
}

// listen reports whether it ended for a sign of work, and not for lack of time or because the connection is wanted.
func (l *link) listen(ctx context.Context, conn *pgx.Conn) bool {
	// Enqueues that roll back move the channel on without a notification.
	if before := l.nextChannel; l.lost.Load() != nil && time.Since(l.tuned) > time.Second {
		if l.tune(ctx, conn) != nil || l.nextChannel != before {
			return true
		}
	}
	ctx, stop := context.WithCancel(ctx)
	woken := make(chan bool, 1)
	go func() {
		defer stop()
		select {
		case <-l.more:
			woken <- true
			return
		case <-l.wanted:
		case <-ctx.Done():
		}
		woken <- false
	}()
	notified := l.isNotified(ctx, conn)
	stop()
	return <-woken || notified
}

// tune follows the channel of urgent messages, which keeps moving so that a stopped worker's socket never fills.
func (l *link) tune(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	l.tuned = time.Now()
	return errorsBySQLState.Classify(conn.QueryRow(ctx, "SELECT pgslots._batch_listen()").Scan(&l.nextChannel))
}

func (l *link) isNotified(ctx context.Context, conn *pgx.Conn) bool {
	notification, _ := conn.WaitForNotification(ctx) // A broken connection is closed, and put notices that.
	if notification != nil && notification.Channel == l.nextChannel {
		l.tuned = time.Time{}
	}
	return notification != nil
}

// leave deregisters if it still can. Otherwise the closed connection, or the leases, say the same.
func (l *link) leave(ctx context.Context) {
	conn := <-l.free
	if conn == nil {
		return
	}
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	_ = atReadCommitted(ctx, conn, newStatement("SELECT pgslots.batch_deregister(name) FROM unnest($1::text[]) name", l.consumers))
	_ = conn.Close(ctx)
}
