package history

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/display"
)

// By is what totals are grouped by.
type By string

// The groupings.
const (
	ByKey   By = "key"
	ByQuery By = "query"
	ByRole  By = "role"
)

// Groupings lists them all.
var Groupings = []By{ByKey, ByQuery, ByRole}

// HowTotalsAreMade goes with every table of them.
const HowTotalsAreMade = `Refusals and timeouts are counted, and so are waits, for clients of the proxy under "pgslots serve". All else is sampled. ` +
	"Other callers' refusals show only as the time for which their line stood full."

// Figures are part of the format of "history --by --json".
type Figures struct {
	// HeldMs counts each slot.
	HeldMs int64 `json:"held_ms"`
	// WaitedMs includes WouldWaitMs, which observed queues have spared.
	WaitedMs    int64 `json:"waited_ms"`
	WouldWaitMs int64 `json:"would_wait_ms"`
	// FullMs is for how long one more would have been refused.
	FullMs   int64 `json:"full_ms"`
	Refused  int64 `json:"refused"`
	TimedOut int64 `json:"timed_out"`
}

// Plus adds each figure.
func (f Figures) Plus(g Figures) Figures {
	return Figures{f.HeldMs + g.HeldMs, f.WaitedMs + g.WaitedMs, f.WouldWaitMs + g.WouldWaitMs, f.FullMs + g.FullMs, f.Refused + g.Refused, f.TimedOut + g.TimedOut}
}

// WaitedText says how much of the time was only observed.
func (f Figures) WaitedText() string {
	switch waited := display.Milliseconds(f.WaitedMs); {
	case f.WouldWaitMs == 0:
		return waited
	case f.WouldWaitMs >= f.WaitedMs:
		return waited + " (observed)"
	default:
		return fmt.Sprintf("%s (%s observed)", waited, display.Milliseconds(f.WouldWaitMs))
	}
}

// Total is what one key, query or role did in a queue.
type Total struct {
	Queue string
	// Name is nil for the sum of the others, which includes the queries that the reader may not see.
	Name *string
	Figures
	// From and To are the ends of the steps that were added up for all totals.
	From, To time.Time
}

// NameText puts words in the place of a missing name.
func (t Total) NameText(by By) string {
	switch {
	case t.Name == nil:
		return "(others)"
	case *t.Name == "":
		return "(no " + string(by) + ")"
	}
	return *t.Name
}

// No step is longer than a day. Those who were turned away may have held nothing, so each figure has its own largest.
const totalsSQL = `
WITH summed AS (
    SELECT t.queue, max(t.name) AS name, sum(t.held_ms) AS held, greatest(sum(t.waited_ms), 0) AS waited, sum(t.would_wait_ms) AS would_wait,
           sum(t.full_ms) AS was_full, sum(t.refused) AS refused, sum(t.timed_out) AS timed_out,
           min(t.since) AS first, max(t.since + t.seconds * interval '1s') AS last
    FROM pgslots.history_totals t
    WHERE t.kind = $5 AND t.since BETWEEN to_timestamp($1::bigint / 1000.0) - interval '1 day' AND to_timestamp($2::bigint / 1000.0)
      AND t.since + t.seconds * interval '1s' > to_timestamp($1::bigint / 1000.0) AND ` + inQueue + `
    GROUP BY t.queue, t.shape, CASE WHEN t.shape IS NULL THEN t.name END
), ranked AS (
    SELECT s.*, CASE WHEN s.name IS NOT NULL AND ($4 = 0 OR $4 >= least(
               row_number() OVER (named ORDER BY s.held DESC, s.waited DESC, s.name, s.queue),
               row_number() OVER (named ORDER BY s.waited DESC, s.held DESC, s.name, s.queue),
               row_number() OVER (named ORDER BY s.refused + s.timed_out DESC, s.was_full DESC, s.held DESC, s.waited DESC, s.name, s.queue)))
           THEN row_number() OVER () END AS place
    FROM summed s WHERE s.held + s.waited + s.was_full + s.refused + s.timed_out > 0 WINDOW named AS (PARTITION BY s.name IS NULL)
)
SELECT count(*) OVER (), to_json(t)::text FROM (
    SELECT CASE WHEN count(DISTINCT r.queue) = 1 THEN min(r.queue) END AS queue, min(r.name) FILTER (WHERE r.place IS NOT NULL) AS name,
           sum(r.held) AS held_ms, sum(r.waited) AS waited_ms, sum(r.would_wait) AS would_wait_ms, sum(r.was_full) FILTER (WHERE r.place IS NOT NULL) AS full_ms,
           sum(r.refused) AS refused, sum(r.timed_out) AS timed_out, min(min(r.first)) OVER () AS "from", max(max(r.last)) OVER () AS "to"
    FROM ranked r GROUP BY r.place, CASE WHEN $4 = 0 THEN r.queue END) t
ORDER BY t.name IS NULL, t.held_ms DESC, t.waited_ms DESC, t.refused DESC, t.queue, t.name`

// Totals passes on the total of each name and queue, the most slot time first, and the others last. With Most, it names that
// many for slot time, for waiting and for refusals, and the others of all queues are one.
func Totals(ctx context.Context, conn *pgx.Conn, s Selection, by By, each func(Total) error) (int, error) {
	return read(ctx, conn, totalsSQL, s, each, string(by))
}

// Overhang names the period that totals cover, if their steps reach well beyond this one.
func (p Period) Overhang(totals []Total) string {
	if len(totals) == 0 {
		return ""
	}
	covered := Period{totals[0].From.In(p.From.Location()), totals[0].To.Add(-time.Millisecond).In(p.From.Location())}
	if slack := max(p.To.Sub(p.From)/20, FineStep); p.From.Sub(covered.From) <= slack && covered.To.Sub(p.To) <= slack {
		return ""
	}
	return fmt.Sprintf("Totals are kept in steps, so these are %s.", covered)
}
