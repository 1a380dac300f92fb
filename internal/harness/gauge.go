package harness

import "fmt"

// Gauge counts, in the server and apart from pgslots, how many calls of the SQL function work() overlap.
type Gauge struct{ db *DB }

// Gauge creates work(), which takes 20 ms and returns 1, for a test that expects at most limit calls at once.
func (db *DB) Gauge(limit int) Gauge {
	db.T.Helper()
	db.Admin.Exec(fmt.Sprintf(`
		CREATE SEQUENCE gauge_calls; CREATE SEQUENCE gauge_excess;
		CREATE FUNCTION work() RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
		BEGIN
			PERFORM pg_advisory_lock_shared(1, 1), pg_sleep(0.02), nextval('public.gauge_calls');
			PERFORM nextval('public.gauge_excess') FROM pg_locks l JOIN pg_database d ON d.oid = l.database
			WHERE l.locktype = 'advisory' AND l.objsubid = 2 AND d.datname = current_database() HAVING count(*) > %d;
			PERFORM pg_advisory_unlock_shared(1, 1);
			RETURN 1;
		END $$`, limit))
	return Gauge{db}
}

func (g Gauge) count(sequence string) int {
	g.db.T.Helper()
	return Value[int](g.db.Admin, "SELECT coalesce(pg_sequence_last_value($1::text::regclass), 0)", sequence)
}

// Excess is the number of calls that saw more than the limit running.
func (g Gauge) Excess() int { return g.count("gauge_excess") }

// LimitHeld fails the test unless there were that many calls, and none saw more than the limit running.
func (g Gauge) LimitHeld(calls int) {
	g.db.T.Helper()
	Equal(g.db.T, "calls of work()", g.count("gauge_calls"), calls)
	Equal(g.db.T, "calls beyond the limit", g.Excess(), 0)
}
