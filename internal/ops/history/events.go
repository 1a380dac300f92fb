package history

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
	"github.com/pgslots/pgslots/internal/ops/census"
)

// mostUnsent bounds the events that are kept in memory while the database takes no writes.
const mostUnsent = 1000

// Kind says who or what caused an event.
type Kind string

// The kinds of event.
const (
	Governor Kind = "governor"
	Guard    Kind = "guard"
	Runaway  Kind = "runaway"
	Slow     Kind = "slow"
	Pause    Kind = "pause"
	Setting  Kind = "setting"
)

// Event is something that pgslots did, or that was done to a queue. It is the format of "history --events --json".
type Event struct {
	At time.Time `json:"at"`
	// Queue is empty for an event of the whole database.
	Queue string `json:"queue,omitzero"`
	Kind  Kind   `json:"kind"`
	// Message is for everyone to read. Query shows only to Role, and with InTheWay to those who may see all statements.
	Message  string `json:"message"`
	Role     string `json:"role,omitzero"`
	Query    string `json:"query,omitzero"`
	InTheWay string `json:"in_the_way,omitzero"`

	id int64
}

type eventRow struct {
	Event
	ID    int64 `json:"id"`
	AgeMs int64 `json:"age_ms"`
}

// Event notes what has just happened.
func (r *Recorder) Event(e Event) {
	e.At, e.id = time.Now(), newID()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.events) < mostUnsent {
		r.events = append(r.events, e)
	}
}

// takeEvents gives all that have not been written.
func (r *Recorder) takeEvents() []eventRow {
	r.mu.Lock()
	r.unsent, r.events = append(r.unsent, r.events...), nil
	r.mu.Unlock()
	r.unsent = slices.Delete(r.unsent, 0, max(len(r.unsent)-mostUnsent, 0))
	rows := []eventRow{}
	for _, e := range r.unsent {
		rows = append(rows, eventRow{e, e.id, time.Since(e.At).Milliseconds()})
	}
	return rows
}

// DropEvents forgets those that the last Write could not send.
func (r *Recorder) DropEvents() { r.unsent = nil }

// noteChanges finds what has been done to the queues since the last census.
func (r *Recorder) noteChanges(c census.Census) {
	note := func(changed bool, queue string, kind Kind, is bool, yes, no string) {
		if changed {
			r.Event(Event{Queue: queue, Kind: kind, Message: map[bool]string{true: yes, false: no}[is]})
		}
	}
	isFirst, before := r.last.Time.IsZero(), map[int]*census.Queue{}
	for _, q := range r.last.Queues {
		before[q.ID] = q
	}
	note(!isFirst && c.Enabled != r.last.Enabled, "", Setting, c.Enabled, "queuing was turned on", "queuing was turned off")
	for _, q := range c.Queues {
		former := before[q.ID]
		if former == nil {
			note(q.Paused, q.Name, Pause, isFirst, "paused already when the monitor started", "paused")
			continue
		}
		note(q.Paused != former.Paused, q.Name, Pause, q.Paused, "paused", "resumed")
		if q.Limit != former.Limit || q.Observe != former.Observe {
			r.Event(Event{Queue: q.Name, Kind: Setting, Message: fmt.Sprintf("the limit was set from %s to %s", describeLimit(former), describeLimit(q))})
		}
	}
}

func describeLimit(q *census.Queue) string {
	if q.Observe {
		return display.Count(q.Limit) + " (observed)"
	}
	return display.Count(q.Limit)
}

const selectedEvents = `pgslots.history_events t
    WHERE t.at >= to_timestamp($1::bigint / 1000.0) AND t.at < to_timestamp(($2::bigint + 1) / 1000.0) AND (t.queue IS NULL OR ` + inQueue + `)`

// Events passes them on in order, and returns how many there are in all. With Most, it keeps that many of each kind, the latest.
func Events(ctx context.Context, conn *pgx.Conn, s Selection, each func(Event) error) (int, error) {
	return read(ctx, conn, `SELECT e.total, to_json(e)::text FROM (
		SELECT t.*, count(*) OVER () AS total, row_number() OVER (PARTITION BY t.kind ORDER BY t.at DESC) AS place FROM `+selectedEvents+`) e
		WHERE $4 = 0 OR e.place <= $4 ORDER BY e.at`, s, func(e Event) error {
		e.At = e.At.UTC()
		return each(e)
	})
}

// Mark stands for a queue's events during one step. Message is the last one's.
type Mark struct {
	Queue, Message string
	Start          time.Time
	Count          int
}

// Marks gives those of the queues named, and those of the whole database.
func Marks(ctx context.Context, conn *pgx.Conn, period Period, step time.Duration, queues []string) (marks []Mark, err error) {
	_, err = read(ctx, conn, `SELECT $4::integer, to_json(m)::text FROM (
		SELECT t.queue, date_bin($5::integer * interval '1s', t.at, 'epoch') AS start, count(*), (array_agg(t.message ORDER BY t.at DESC))[1] AS message
		FROM `+selectedEvents+` AND (t.queue IS NULL OR t.queue = ANY ($6::text[])) GROUP BY 1, 2) m`, Selection{Period: period}, Into(&marks), int(step.Seconds()), queues)
	return marks, err
}
