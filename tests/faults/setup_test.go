package faults_test

import h "github.com/pgslots/pgslots/internal/harness"

// fixedLimit is that of each key, and of each queue but app and its parent.
const fixedLimit = 2

var roles = []string{"app", "early", "rush", "mixed", "wide"}

const setUpWork = `
	CREATE TABLE orders AS SELECT n AS id, n % 97 AS amount FROM generate_series(1, 500) n;
	GRANT SELECT ON orders TO PUBLIC;
	CREATE FUNCTION stay(ms integer, OUT "from" timestamptz, OUT "to" timestamptz) LANGUAGE plpgsql AS $$
	BEGIN
		"from" := clock_timestamp();
		PERFORM sum(amount) FROM orders;
		PERFORM pg_sleep(ms / 1000.0);
		"to" := clock_timestamp();
	END $$;`

// Waiters sit down so soon that many cancels and kills land on a bench.
const setUpTables = setUpWork + `
	ALTER ROLE app SET pgslots._patience = 15;
	CREATE TABLE received (message text);
	CREATE TABLE health (strain integer PRIMARY KEY);
	INSERT INTO health VALUES (0);
	GRANT INSERT ON received TO PUBLIC;
	GRANT SELECT ON health TO app;
	CREATE VIEW sitters AS SELECT DISTINCT pid, application_name FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE locktype = 'advisory' AND mode = 'ShareLock' AND granted AND classid::bigint >> 12 = x'7073e'::bigint;
	CREATE FUNCTION lines() RETURNS TABLE (id integer, name text) LANGUAGE plpgsql AS $$
	BEGIN
		RETURN QUERY SELECT q.id, q.name::text FROM pgslots._queue q;
		RETURN QUERY SELECT pgslots._line_of_key(q.id, k), 'key ' || k FROM pgslots._queue q, unnest('{a,b,""}'::text[]) k WHERE q.name = 'app';
	END $$;` + setUpRush

const setUpRelease = `
	SELECT pgslots.batch_set_destination('events', max_count => 50, max_age => '20 ms', retry_delay => '10 ms', max_attempts => 1000);
	GRANT EXECUTE ON FUNCTION pgslots.batch_enqueue, pgslots.batch_enqueue_many, pgslots.batch_register, pgslots.batch_claim,
		pgslots.batch_heartbeat, pgslots.batch_ack, pgslots.batch_fail, pgslots.batch_release, pgslots.batch_deregister TO app, early, rush;
	SELECT pgslots.set_role_limit('early', 2), pgslots.set_role_limit('rush', 2);
	SELECT pgslots.batch_set_destination('bulk', max_count => 500, max_age => '0', retry_delay => '1 ms', max_attempts => 1000)`

const setUpToday = `
	SELECT pgslots.create_queue('total', 3), pgslots.create_queue('jobs', 2), pgslots.set_role_limit('app', 20, max_waiting => 100);
	SELECT pgslots.configure_queue('app', '{"parent": "total", "key_limit": 2}'), pgslots.configure_queue('jobs', '{"parent": "total"}');
	SELECT pgslots.bind_role_when('jobs', 'app', 'application_name', kind) FROM unnest('{load,worker,crowd}'::text[]) kind`

// startOnTheRelease installs the released schema, and starts the clients that need no more than that.
func (w *world) startOnTheRelease() {
	// The release itself fails under other values.
	for _, scope := range []string{"", "ALTER ROLE early", "ALTER ROLE rush"} {
		w.admin.Exec(scope + " SET array_nulls = on;" + scope + " SET standard_conforming_strings = on")
	}
	w.admin.Exec(h.ReleasedScripts(w.t)[3])
	w.startFirstClients()
}

func (w *world) startFirstClients() {
	w.admin.Exec(setUpRelease)
	for _, kind := range []string{"released", "bulk", "rush"} {
		w.clients = append(w.clients, w.start(w.spec(kind, "server", "")))
	}
}

// startToday starts the clients of the role app, which use keys and two queues under one parent.
// In half of the worlds, the queue of the role rush gets keys and a parent while it is in use.
func (w *world) startToday() {
	w.admin.Exec("RESET ALL").Exec(setUpToday)
	if w.random.IntN(2) == 0 {
		w.admin.Exec(`SELECT pgslots.create_queue('rushes', 2), pgslots.configure_queue('rush', '{"parent": "rushes", "key_limit": 2}')`)
	}
	w.setLimit(3)
	for _, c := range []struct{ kind, route, key string }{
		{"sql", "server", "a"}, {"sql", "server", "b"}, {"wrapper", "server", "a"}, {"Go turns", "server", ""},
		{"proxy", "proxy0", "b"}, {"proxy turns", "proxy1", ""}, {"load", "server", ""}, {"worker", "server", ""},
	} {
		w.clients = append(w.clients, w.start(w.spec(c.kind, c.route, c.key)))
	}
}
