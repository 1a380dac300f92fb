package history

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/pgcall"
)

// Period includes both of its ends.
type Period struct{ From, To time.Time }

// Session is what a wait and a hold have in common. With Wait and Holder it is the format of "history --json", in which
// fields may be added, and never renamed or removed.
type Session struct {
	Queue string  `json:"queue"`
	Key   *string `json:"key"`
	Role  string  `json:"role"`
	// PID is nil for a prepared transaction.
	PID         *int   `json:"pid"`
	Application string `json:"application_name"`
	Weight      int    `json:"weight"`
	// Query is nil where the reader, or the monitor, could not see it.
	Query *string   `json:"query"`
	Since time.Time `json:"since"`
}

// Wait is one stay in a line.
type Wait struct {
	Session
	WaitedMs int64 `json:"waited_ms"`
	// Outcome is "admitted", or one that Explanations knows.
	Outcome string `json:"outcome"`
	// Holders begin with the one that it was behind for longest.
	Holders []Holder `json:"holders"`
}

// Holder is a hold that someone waited behind.
type Holder struct {
	Session
	HeldMs int64 `json:"held_ms"`
}

// Selection picks what was under way during a period.
type Selection struct {
	Period
	// Queue covers its children too. It is empty for all.
	Queue string
	// Most bounds how many are kept. With 0, all are.
	Most int
}

// inQueue is the condition that row t is of the queue $3, or of a child of it.
const inQueue = `($3 = '' OR t.queue = $3 OR t.queue IN (
	SELECT pgslots._queue_name(c.id) FROM pgslots._queue c WHERE c.parent_id IS NOT NULL AND pgslots._queue_name(c.parent_id) = $3))`

// Times travel as numbers or in JSON, which no DateStyle can change. A wait has a row from each monitor that saw it, as after a
// restart, hence the DISTINCT, and the holders of all those rows count.
// A wait may have gone on after it was last seen: for a sample, or for as long as its row goes without an update.
const waitsSQL = `
WITH found AS (
    SELECT DISTINCT ON (t.since, t.pid) t.id, t.since, t.until - t.since AS length FROM pgslots.history_tickets t
    WHERE t.state <> 'active' AND t.since <= to_timestamp($2::bigint / 1000.0) AND t.until >= to_timestamp($1::bigint / 1000.0) - $5::interval - interval '1s'
      AND t.until >= to_timestamp($1::bigint / 1000.0) - CASE t.state WHEN 'admitted' THEN '0' WHEN 'ended' THEN '1s' ELSE (t.until - t.since) / 9 + '1s' END
      AND ` + inQueue + `
    ORDER BY t.since, t.pid, t.state <> 'admitted', t.until DESC
), picked AS (
    SELECT f.*, count(*) OVER () AS total FROM found f ORDER BY CASE WHEN $4 > 0 THEN f.length END DESC, f.since, f.id LIMIT nullif($4::integer, 0)
)
SELECT p.total, (
    SELECT to_json(w) FROM (
        SELECT t.queue, t.key, t.role, t.pid, t.application_name, t.weight, t.query, t.since, t.state AS outcome,
               (date_part('epoch', p.length) * 1000)::bigint AS waited_ms, ARRAY(
                   SELECT to_json(h) FROM (
                       SELECT DISTINCT ON (h.since, h.pid) h.queue, h.key, h.role, h.pid, h.application_name, h.weight, h.query, h.since, u.place,
                              (date_part('epoch', h.until - h.since) * 1000)::bigint AS held_ms, least(h.until, t.until) - greatest(h.since, t.since) AS overlap
                       FROM pgslots.history_tickets same, unnest(same.holders) WITH ORDINALITY u (id, place),
                            LATERAL (SELECT * FROM pgslots.history_tickets h WHERE h.id = u.id OFFSET 0) h
                       WHERE same.since = t.since AND same.pid = t.pid ORDER BY h.since, h.pid, h.until DESC) h
                   ORDER BY h.overlap DESC, h.place LIMIT 20) AS holders
        FROM pgslots.history_tickets t WHERE t.id = p.id) w)::text
FROM picked p ORDER BY CASE WHEN $4 > 0 THEN p.length END DESC, p.since, p.id`

// Waits passes on each wait as it arrives, and returns how many there are in all. With Most, the longest come first, and without
// it the earliest.
func Waits(ctx context.Context, conn *pgx.Conn, s Selection, each func(Wait) error) (total int, err error) {
	return read(ctx, conn, waitsSQL, s, func(w Wait) error {
		w.Since = w.Since.UTC()
		for i := range w.Holders {
			w.Holders[i].Since = w.Holders[i].Since.UTC()
		}
		return each(w)
	}, pgcall.Interval(new(mostStale)))
}

// read runs a query whose parameters start with the selection. Each of its rows has the number of all that were found, and JSON.
func read[Row any](ctx context.Context, conn *pgx.Conn, sql string, s Selection, each func(Row) error, more ...any) (total int, err error) {
	const begin = admit.BeginPlain + "; SET LOCAL jit = off; SET LOCAL TimeZone = 'UTC'; SET LOCAL search_path = pg_catalog; " +
		"SET LOCAL work_mem = '32MB'; SET LOCAL max_parallel_workers_per_gather = 0"
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, sql, append([]any{pgx.QueryExecModeExec, s.From.UnixMilli(), s.To.UnixMilli(), s.Queue, s.Most}, more...)...)
		var text []byte
		_, err := pgx.ForEachRow(rows, []any{&total, &text}, func() error {
			var row Row
			if err := json.Unmarshal(text, &row); err != nil {
				return err
			}
			return each(row)
		})
		return err
	})
	return total, err
}

// Into gives the function that collects the rows of Waits, Totals or Events.
func Into[Row any](list *[]Row) func(Row) error {
	return func(row Row) error {
		*list = append(*list, row)
		return nil
	}
}

// Coverage says when the history's first and last samples were taken, to within a CoarseStep. It is zero if there are none.
func Coverage(ctx context.Context, db pgcall.Querier) (Period, error) {
	periods, err := pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (Period, error) {
		var first, last int64
		err := row.Scan(&first, &last)
		return Period{time.Unix(first, 0), time.Unix(last, 0).Add(CoarseStep)}, err
	}, `SELECT extract(epoch FROM min(since))::bigint, extract(epoch FROM max(since))::bigint FROM pgslots.history_levels
		WHERE seconds = $1 HAVING min(since) IS NOT NULL`, int(CoarseStep.Seconds()))
	if len(periods) == 0 {
		return Period{}, err
	}
	return periods[0], nil
}

// Peak is the most that a queue saw during one step.
type Peak struct {
	Queue           string
	Start           time.Time
	Active, Waiting int
	// Limit is the lowest effective limit, or -1 for none.
	Limit       int
	LongestWait time.Duration
}

// storedSeconds is the length of the steps from which those of that length are made.
func storedSeconds(step time.Duration) int {
	if step >= CoarseStep {
		return int(CoarseStep.Seconds())
	}
	return int(FineStep.Seconds())
}

// Busy names the queues that Peaks has anything for.
func Busy(ctx context.Context, db pgcall.Querier, from time.Time, step time.Duration) ([]string, error) {
	return pgcall.Collect(ctx, db, pgx.RowTo[string], `SELECT queue FROM pgslots.history_levels WHERE seconds = $1 AND since >= pg_catalog.to_timestamp($2::bigint)
		GROUP BY queue ORDER BY max(longest_wait_ms) DESC, max(active) DESC, queue`, storedSeconds(step), from.Unix())
}

// Peaks gives the steps from that time on in which anything was held, by queue and then in order. It covers the one queue,
// or with none named those few that had the longest waits. The step is a multiple of FineStep or CoarseStep.
func Peaks(ctx context.Context, db pgcall.Querier, from time.Time, step time.Duration, queue string, few int) ([]Peak, error) {
	peaks, err := pgcall.Collect(ctx, db, func(row pgx.CollectableRow) (p Peak, err error) {
		var start int64
		err = row.Scan(&p.Queue, &start, &p.Active, &p.Waiting, &p.Limit, (*int64)(&p.LongestWait))
		p.Start = time.Unix(start, 0)
		return p, err
	}, `WITH levels AS NOT MATERIALIZED (
			SELECT * FROM pgslots.history_levels WHERE seconds = $1 AND since >= pg_catalog.to_timestamp($2::bigint) AND $3 IN ('', queue)
		), worst AS (
			SELECT queue, max(longest_wait_ms) AS longest FROM levels GROUP BY queue ORDER BY 2 DESC, max(active) DESC, queue LIMIT $4
		)
		SELECT queue, pg_catalog.date_part('epoch', since)::bigint / $5::bigint * $5, max(active), max(waiting), coalesce(min(nullif(effective_limit, -1)), -1),
		       max(longest_wait_ms) * 1000000
		FROM levels JOIN worst USING (queue) GROUP BY longest, queue, 2 ORDER BY longest DESC, queue, 2`,
		storedSeconds(step), from.Unix(), queue, few, int64(step.Seconds()))
	return peaks, err
}
