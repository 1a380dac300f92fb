package batch

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

const callTimeout = 30 * time.Second

// consumer makes one worker's calls to the queue.
type consumer struct {
	*link
	name  string
	lease time.Duration
	// busy says that the last claim had a batch.
	busy bool
	// finished is the id of a batch whose acknowledgement is to share the next claim's commit, or zero.
	finished int64
}

// call outlasts its context, whose end would close the connection of all workers. Its own bound makes a silent network
// end in a reconnection.
func (c *consumer) call(ctx context.Context, s statement) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(c.lease, callTimeout))
	defer cancel()
	return c.link.call(ctx, c.busy, s)
}

const (
	ackSQL   = "SELECT pgslots.batch_ack($1)"
	claimSQL = `CALL pgslots._batch_next($1::bigint, $2::text, $3::text::interval, $4::text[], $5::bigint, nullif($6::integer, 0),
		NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)`
	// mostBytes keeps a batch well within the gigabyte that a row can have.
	mostBytes = 256 << 20
)

// claim returns a batch with no messages if there is none. A zero maxBytes or maxCount leaves that to the rules.
func (c *consumer) claim(ctx context.Context, destinations []string, maxBytes int64, maxCount int) (b Batch, err error) {
	claim := newStatement(claimSQL, c.finished, c.name, pgcall.Interval(&c.lease), destinations, min(cmp.Or(maxBytes, mostBytes), mostBytes), maxCount)
	asked := time.Now()
	claim.commits, claim.read = true, func(rows pgx.Rows) error { return b.read(rows, asked) }
	if err = c.call(ctx, claim); err == nil {
		c.finished = 0
	}
	return b, err
}

func (b *Batch) read(rows pgx.Rows, asked time.Time) error {
	if !rows.Next() || rows.RawValues()[0] == nil {
		return rows.Err()
	}
	var lifetimes map[int64]int64
	var ids, enqueued []int64
	var payloads []string
	var attempts, priorities []int32
	if err := rows.Scan(&b.ID, &b.Destination, &b.Reason, &b.Ordered, &lifetimes, &ids, &payloads, &attempts, &priorities, &enqueued); err != nil {
		return err
	}
	b.Messages = make([]Message, len(ids))
	for i, id := range ids {
		b.Messages[i] = Message{ID: id, Payload: payloads[i], Attempt: int(attempts[i]), Priority: int(priorities[i]), EnqueuedAt: time.UnixMicro(enqueued[i])}
		if microseconds, expires := lifetimes[id]; expires {
			b.Messages[i].ExpiresAt = asked.Add(time.Duration(microseconds) * time.Microsecond)
		}
	}
	return nil
}

// acknowledge settles the finished batch by itself, when no claim has.
func (c *consumer) acknowledge(ctx context.Context) error {
	id := c.finished
	if c.finished = 0; id == 0 {
		return nil
	}
	return c.call(ctx, newStatement(ackSQL, id))
}

func (c *consumer) heartbeat(ctx context.Context, b Batch) error {
	return c.call(ctx, newStatement("SELECT pgslots.batch_heartbeat($1)", b.ID))
}

// settlement is the statement that records a batch's results. With none, it acknowledges. The blamed are messages whose
// errors do not say whose fault they are, and which other messages have shown to be at fault.
func settlement(b Batch, results []Result, blamed map[int64]bool) statement {
	if !slices.ContainsFunc(results, func(r Result) bool { return r.Outcome != OutcomeDone }) {
		return newStatement(ackSQL, b.ID)
	}
	return settlementOf(b, results, blamed, false)
}

// settlementOf leaves the batch's other messages leased if it is partial.
func settlementOf(b Batch, results []Result, blamed map[int64]bool, partial bool) statement {
	ids := make([]int64, len(results))
	outcomes, causes, delays := make([]string, len(results)), make([]string, len(results)), make([]string, len(results))
	for i, r := range results {
		ids[i], outcomes[i] = r.MessageID, string(r.Outcome)
		if r.Delay > 0 {
			delays[i] = *pgcall.Interval(&r.Delay)
		}
		if r.Err == nil {
			continue
		}
		causes[i] = errorText(r.Err)
		switch v := judge(r.Err); {
		case v.throttled:
			outcomes[i] = "throttled"
		case v.fault == sinkFault:
			outcomes[i] = "unavailable"
		case v.fault == unknownFault && !blamed[r.MessageID]:
			outcomes[i] = "unknown"
		}
	}
	// An array's text has no way to say NULL under array_nulls = off.
	return newStatement("SELECT pgslots._batch_settle($1, $2, $3, array_replace($4::text[], '', NULL), array_replace($5::text[], '', NULL)::interval[], $6)",
		b.ID, ids, outcomes, causes, delays, partial)
}

func (c *consumer) fail(ctx context.Context, b Batch, cause error, messageIDs []int64) error {
	return c.call(ctx, newStatement("SELECT pgslots.batch_fail($1, $2, $3)", b.ID, errorText(cause), messageIDs))
}

// release hands back a batch that no handler has seen, with a cause for the status to show.
func (c *consumer) release(ctx context.Context, b Batch, cause error, delay time.Duration) error {
	var text *string
	if cause != nil {
		text = new(errorText(cause))
	}
	return c.call(ctx, newStatement(`
		SELECT pgslots.batch_settle($1, array_agg(id), array_agg('release'::text), array_agg($3::text), array_agg($4::text::interval))
		FROM unnest($2::bigint[]) id`, b.ID, b.ids(), text, pgcall.Interval(&delay)))
}

// errorText is what the server will take, and no more than it keeps.
func errorText(err error) string {
	text := err.Error()
	return strings.ReplaceAll(strings.ToValidUTF8(text[:min(len(text), 16_000)], "?"), "\x00", "?")
}

func ask[T any](ctx context.Context, c *consumer, sql string) (value T, err error) {
	err = c.call(ctx, statement{sql: sql, args: []any{c.destinations}, read: func(rows pgx.Rows) (err error) {
		value, err = pgx.CollectExactlyOneRow(rows, pgx.RowTo[T])
		return err
	}})
	return value, err
}

func (c *consumer) isEmpty(ctx context.Context) (bool, error) {
	return ask[bool](ctx, c, "SELECT pgslots._batch_is_drained($1)")
}

func (c *consumer) largestBatch(ctx context.Context) (int64, error) {
	return ask[int64](ctx, c, "SELECT pgslots._batch_largest($1)")
}
