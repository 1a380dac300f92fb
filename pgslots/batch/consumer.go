package batch

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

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
func (c *consumer) call(ctx context.Context, statements ...statement) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(c.lease, 30*time.Second))
	defer cancel()
	return c.link.call(ctx, c.busy, statements...)
}

const (
	ackSQL   = "SELECT pgslots.batch_ack($1)"
	claimSQL = `
		SELECT batch_id, destination, reason,
		       CASE WHEN ordinality = 1 THEN (SELECT d.ordered FROM pgslots.batch_destinations d WHERE d.destination = c.destination) END,
		       message_id, payload, attempt, priority, (date_part('epoch', enqueued_at) * 1e6)::bigint
		FROM pgslots.batch_claim($1, $2::text::interval, $3, nullif($4::bigint, 0), nullif($5::integer, 0)) WITH ORDINALITY c`
)

// claim returns a batch with no messages if there is none. A zero maxBytes or maxCount leaves that to the rules.
func (c *consumer) claim(ctx context.Context, destinations []string, maxBytes int64, maxCount int) (b Batch, err error) {
	claim := newStatement(claimSQL, c.name, pgcall.Interval(&c.lease), destinations, maxBytes, maxCount)
	claim.read = b.read
	if c.finished == 0 {
		err = c.call(ctx, claim)
	} else if err = c.call(ctx, newStatement(ackSQL, c.finished), claim); err == nil {
		c.finished = 0
	}
	return b, err
}

func (b *Batch) read(rows pgx.Rows) error {
	var m Message
	var enqueued int64
	var ordered *bool
	targets := []any{&b.ID, &b.Destination, &b.Reason, &ordered, &m.ID, &m.Payload, &m.Attempt, &m.Priority, &enqueued}
	_, err := pgx.ForEachRow(rows, targets, func() error {
		clear(targets[:4]) // They describe the batch, and need reading once.
		m.EnqueuedAt = time.UnixMicro(enqueued)
		b.Messages = append(b.Messages, m)
		return nil
	})
	b.Ordered = ordered != nil && *ordered
	return err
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
		switch fault := judge(r.Err).fault; {
		case fault == sinkFault:
			outcomes[i] = "unavailable"
		case fault == unknownFault && !blamed[r.MessageID]:
			outcomes[i] = "unknown"
		}
	}
	// An array's text has no way to say NULL under array_nulls = off.
	return newStatement("SELECT pgslots.batch_settle($1, $2, $3, array_replace($4::text[], '', NULL), array_replace($5::text[], '', NULL)::interval[])",
		b.ID, ids, outcomes, causes, delays)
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
	err = c.call(ctx, statement{sql, []any{c.destinations}, func(rows pgx.Rows) (err error) {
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
