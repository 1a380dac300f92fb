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
	// Outcome is "admitted", "waiting" if it still waited when last seen, or "ended" if it went between two samples.
	Outcome string `json:"outcome"`
	// Holders begin with the one that it was behind for longest.
	Holders []Holder `json:"holders"`
}

// Holder is a hold that someone waited behind.
type Holder struct {
	Session
	HeldMs int64 `json:"held_ms"`
}

// Selection picks the waits that were under way during a period.
type Selection struct {
	Period
	// Queue covers its children too. It is empty for all.
	Queue string
	// Longest keeps only that many, and puts the longest first. With 0, all come in the order in which they began.
	Longest int
}

// Times travel as numbers or in JSON, which no DateStyle can change. Two monitors record a wait twice, hence the DISTINCT.
// A wait may have gone on after it was last seen: for a sample, or for as long as its row goes without an update.
const waitsSQL = `
WITH found AS (
    SELECT DISTINCT ON (t.since, t.pid) t.id, t.since, t.until - t.since AS length FROM pgslots.history_tickets t
    WHERE t.state <> 'active' AND t.since <= to_timestamp($2::bigint / 1000.0) AND t.until >= to_timestamp($1::bigint / 1000.0) - $5::interval - interval '1s'
      AND t.until >= to_timestamp($1::bigint / 1000.0) - CASE t.state WHEN 'admitted' THEN '0' WHEN 'ended' THEN '1s' ELSE (t.until - t.since) / 9 + '1s' END
      AND ($3 = '' OR t.queue = $3 OR t.queue IN (
          SELECT pgslots._queue_name(c.id) FROM pgslots._queue c WHERE c.parent_id IS NOT NULL AND pgslots._queue_name(c.parent_id) = $3))
    ORDER BY t.since, t.pid, t.state <> 'admitted', t.until DESC
), picked AS (
    SELECT f.*, count(*) OVER () AS total FROM found f ORDER BY CASE WHEN $4 > 0 THEN f.length END DESC, f.since, f.id LIMIT nullif($4::integer, 0)
)
SELECT p.total, (
    SELECT to_json(w) FROM (
        SELECT t.queue, t.key, t.role, t.pid, t.application_name, t.weight, t.query, t.since, t.state AS outcome,
               (date_part('epoch', p.length) * 1000)::bigint AS waited_ms, ARRAY(
                   SELECT to_json(h) FROM unnest(t.holders) WITH ORDINALITY u (id, place), LATERAL (
                       SELECT h.queue, h.key, h.role, h.pid, h.application_name, h.weight, h.query, h.since,
                              (date_part('epoch', h.until - h.since) * 1000)::bigint AS held_ms
                       FROM pgslots.history_tickets h WHERE h.id = u.id OFFSET 0) h ORDER BY u.place) AS holders
        FROM pgslots.history_tickets t WHERE t.id = p.id) w)::text
FROM picked p ORDER BY CASE WHEN $4 > 0 THEN p.length END DESC, p.since, p.id`

// Waits passes on each wait as it arrives, and returns how many there were before Longest was applied.
func Waits(ctx context.Context, conn *pgx.Conn, s Selection, each func(Wait) error) (total int, err error) {
	const begin = admit.BeginPlain + "; SET LOCAL jit = off; SET LOCAL TimeZone = 'UTC'; SET LOCAL search_path = pg_catalog"
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, waitsSQL, pgx.QueryExecModeExec, s.From.UnixMilli(), s.To.UnixMilli(), s.Queue, s.Longest, pgcall.Interval(new(mostStale)))
		var text []byte
		_, err := pgx.ForEachRow(rows, []any{&total, &text}, func() error {
			var w Wait
			if err := json.Unmarshal(text, &w); err != nil {
				return err
			}
			w.Since = w.Since.UTC()
			for i := range w.Holders {
				w.Holders[i].Since = w.Holders[i].Since.UTC()
			}
			return each(w)
		})
		return err
	})
	return total, err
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

// Peaks gives the steps from that time on in which anything was held, by queue and then in order. It covers the one queue,
// or with none named those few that had the longest waits. The step is a multiple of FineStep or CoarseStep.
func Peaks(ctx context.Context, db pgcall.Querier, from time.Time, step time.Duration, queue string, few int) ([]Peak, error) {
	stored := FineStep
	if step >= CoarseStep {
		stored = CoarseStep
	}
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
		int(stored.Seconds()), from.Unix(), queue, few, int64(step.Seconds()))
	return peaks, err
}
