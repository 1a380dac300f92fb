package guard

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/pgcall"
)

// statement tells one of a session's statements from the next. started is in microseconds, or 0 without track_activities.
type statement struct {
	pid     int
	started int64
}

// pileUp is a change that waits for a table, with the reads and writes that wait for it.
type pileUp struct {
	statement
	table, mode string
	behind      []int
	// The times are by the server's clock. oldestWait is when the longest of these waits began, the change's included.
	since, oldestWait, seen time.Time
	// denied says that the server has refused to cancel it.
	denied bool
}

// suspicionSQL spares an idle guard the lock table, whose cost grows with the server's locks. A pile-up is two waits for a
// table, of which the second may be hidden from this role.
const suspicionSQL = `
SELECT count(*) >= CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') THEN 2 ELSE 1 END
FROM pg_stat_get_activity(NULL) WHERE wait_event = 'relation'`

// pileUpsSQL is the rule. A change is a session that waits for a table, and holds or wants a lock that stops ordinary
// reads or writes. It need not be the same table: a foreign key locks one and waits for another. Nobody has stood behind
// a waiting change for longer than that change has waited. One that itself stands behind another is freed with the rest.
const pileUpsSQL = `
WITH locks AS MATERIALIZED (
    SELECT pid, relation, mode, granted, coalesce(waitstart, clock_timestamp()) AS since,
           mode IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock') AS ordinary
    FROM pg_locks
    WHERE locktype = 'relation' AND (NOT granted OR mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
), changes AS MATERIALIZED (
    SELECT * FROM locks
    WHERE NOT granted AND pid IN (SELECT pid FROM locks WHERE NOT ordinary AND mode <> 'ShareUpdateExclusiveLock')
), stuck AS MATERIALIZED (
    SELECT w.pid, w.since, blocker FROM locks w, unnest(pg_blocking_pids(w.pid)) blocker
    WHERE EXISTS (SELECT FROM changes) AND w.ordinary AND blocker IN (SELECT pid FROM changes)
)
SELECT c.pid, coalesce((extract(epoch FROM a.query_start) * 1e6)::bigint, 0), c.relation::regclass::text, c.mode, array_agg(DISTINCT s.pid),
       (extract(epoch FROM greatest(min(s.since), c.since)) * 1e6)::bigint, (extract(epoch FROM least(min(s.since), c.since)) * 1e6)::bigint,
       (extract(epoch FROM clock_timestamp()) * 1e6)::bigint
FROM changes c JOIN stuck s ON s.blocker = c.pid JOIN pg_stat_get_activity(NULL) a ON a.pid = c.pid AND a.wait_event = 'relation'
WHERE c.pid NOT IN (SELECT pid FROM stuck)
GROUP BY c.pid, a.query_start, c.relation, c.mode, c.since
ORDER BY c.since DESC`

func readPileUps(ctx context.Context, conn *pgx.Conn) (found []pileUp, err error) {
	err = transact(ctx, conn, func(ctx context.Context, tx pgx.Tx) error {
		var suspicious bool
		if err := tx.QueryRow(ctx, suspicionSQL).Scan(&suspicious); err != nil || !suspicious {
			return err
		}
		found, err = pgcall.Collect(ctx, tx, func(row pgx.CollectableRow) (p pileUp, err error) {
			var since, oldestWait, seen int64
			err = row.Scan(&p.pid, &p.started, &p.table, &p.mode, &p.behind, &since, &oldestWait, &seen)
			p.since, p.oldestWait, p.seen = time.UnixMicro(since), time.UnixMicro(oldestWait), time.UnixMicro(seen)
			return p, err
		}, pileUpsSQL)
		return err
	})
	return found, err
}

// look ends the pile-ups that are due, and says when to look again. Each is seen before it is due, and then at that moment.
func (g *guard) look(ctx context.Context, conn *pgx.Conn) (next time.Time, err error) {
	found, err := readPileUps(ctx, conn)
	read, pause := time.Now(), min(max(g.After/2, 100*time.Millisecond), 500*time.Millisecond)
	earlier := g.known
	g.known = map[statement]pileUp{}
	for _, p := range found {
		// Requests that give up sooner than After are replaced by others, and that is the same pile-up. It is a new one if
		// the change has stepped aside too, as a loop with a lock_timeout does.
		if was, seen := earlier[p.statement]; seen && p.oldestWait.Before(was.seen) {
			p.since, p.denied = was.since, was.denied
		}
		if left := g.After - p.seen.Sub(p.since); left > 0 {
			pause = min(pause, left)
		} else if !p.denied && err == nil {
			p.denied, err = g.end(ctx, conn, p)
		}
		g.known[p.statement] = p
	}
	return read.Add(pause), err
}
