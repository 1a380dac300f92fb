package batch

import (
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/interrupt"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// consumer is a worker's own connection, whose end tells the database that the worker is dead.
type consumer struct {
	conn *pgx.Conn
	name string
}

func register(ctx context.Context, pool *pgxpool.Pool, name string, destinations []string) (*consumer, error) {
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	c := &consumer{conn: pooled.Hijack(), name: name}
	// A pooler makes up the process id that it reports. Session state would land on a connection that is not ours.
	pid, err := one[uint32](ctx, c.conn, "SELECT pg_backend_pid()")
	if err == nil && pid == c.conn.PgConn().PID() {
		if err = c.call(ctx, nil, "SELECT pgslots.batch_register($1, $2)", name, destinations); err == nil {
			_, err = c.conn.Exec(ctx, "LISTEN pgslots_batch")
		}
	}
	if err != nil {
		_ = c.conn.Close(ctx)
		return nil, err
	}
	return c, nil
}

// call runs one statement at READ COMMITTED, whatever the role's default, in one round trip.
func (c *consumer) call(ctx context.Context, read func(pgx.Rows) error, sql string, args ...any) error {
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	if query := batch.Queue(sql, args...); read != nil {
		query.Query(read)
	}
	batch.Queue("COMMIT")
	err := c.conn.SendBatch(ctx, &batch).Close()
	if err != nil && c.conn.PgConn().TxStatus() == 'E' {
		_, _ = c.conn.Exec(ctx, "ROLLBACK") // If this fails, so does the next call, and the worker reconnects.
	}
	return errorsBySQLState.Classify(err)
}

// claim returns a batch with no messages if there is none. A zero maxBytes or maxCount leaves that to the rules.
func (c *consumer) claim(ctx context.Context, lease time.Duration, destinations []string, maxBytes int64, maxCount int) (b Batch, err error) {
	// What has been announced so far, this claim will see.
	for c.awaitNotification(ctx, 0) {
	}
	err = c.call(ctx, func(rows pgx.Rows) error {
		var m Message
		var enqueued int64
		_, err := pgx.ForEachRow(rows, []any{&b.ID, &b.Destination, &b.Reason, &m.ID, &m.Payload, &m.Attempt, &m.Priority, &enqueued}, func() error {
			m.EnqueuedAt = time.UnixMicro(enqueued)
			b.Messages = append(b.Messages, m)
			return nil
		})
		return err
	}, `SELECT batch_id, destination, reason, message_id, payload, attempt, priority, (date_part('epoch', enqueued_at) * 1e6)::bigint
	    FROM pgslots.batch_claim($1, $2::text::interval, $3, nullif($4::bigint, 0), nullif($5::integer, 0))`,
		c.name, pgcall.Interval(&lease), destinations, maxBytes, maxCount)
	return b, err
}

func (c *consumer) awaitNotification(ctx context.Context, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	notification, _ := c.conn.WaitForNotification(ctx) // A broken connection shows at the next claim.
	return notification != nil
}

func (c *consumer) heartbeat(ctx context.Context, b Batch) error {
	return c.call(ctx, nil, "SELECT pgslots.batch_heartbeat($1)", b.ID)
}

const ackSQL = "SELECT pgslots.batch_ack($1)"

func (c *consumer) ack(ctx context.Context, b Batch) error { return c.call(ctx, nil, ackSQL, b.ID) }

func (c *consumer) fail(ctx context.Context, b Batch, cause error, messageIDs []int64) error {
	text := strings.ReplaceAll(strings.ToValidUTF8(cause.Error(), "?"), "\x00", "?")
	return c.call(ctx, nil, "SELECT pgslots.batch_fail($1, $2, $3)", b.ID, text, messageIDs)
}

func (c *consumer) release(ctx context.Context, b Batch, delay time.Duration) error {
	return c.call(ctx, nil, "SELECT pgslots.batch_release($1, $2::text::interval)", b.ID, pgcall.Interval(&delay))
}

func (c *consumer) isEmpty(ctx context.Context, destinations []string) (bool, error) {
	return one[bool](ctx, c.conn, "SELECT NOT EXISTS (SELECT FROM pgslots.batch_status WHERE destination = ANY($1) AND backlog + leased > 0)", destinations)
}

func (c *consumer) largestBatch(ctx context.Context, destinations []string) (int64, error) {
	return one[int64](ctx, c.conn, "SELECT coalesce(max(max_bytes), 1) FROM pgslots.batch_destinations WHERE destination = ANY($1)", destinations)
}

// leave deregisters if it still can. Otherwise the closed connection, or the lease, says the same.
func (c *consumer) leave(ctx context.Context) {
	ctx, cancel := interrupt.CleanupContext(ctx)
	defer cancel()
	_ = c.call(ctx, nil, "SELECT pgslots.batch_deregister($1)", c.name)
	_ = c.conn.Close(ctx)
}
