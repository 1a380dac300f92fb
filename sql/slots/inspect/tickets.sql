-- Who holds and who waits. It all runs with the reader's own rights.

-- Everyone who counts in a queue, from one read of the lock table. state is one of:
--   active, waiting  a ticket
--   governing        the queue's governor; its weight is the limit that it allows
--   uncalled         a transaction that took no ticket, but would be an observed queue's if it did
-- stamp is since in milliseconds, which pg_locks shows to all. key_line tells keys apart that are spelled alike, and observed
-- has the queues that admitted a holder with no slot. An absent waiter has stopped asking, and the line passes it.
-- A function, because a view that named the system views' columns could stop pg_upgrade.
CREATE OR REPLACE FUNCTION pgslots._occupants()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean, key text, parent_id integer, stamp bigint, key_line integer, observed integer[], absent boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    observing boolean := pgslots._enabled() AND EXISTS (SELECT FROM pgslots._queue q WHERE q.observe);
    proxied   integer[] := CASE WHEN observing THEN pgslots._proxied_pids() END;
BEGIN
    -- pg_stat_activity is otherwise frozen for the reader's transaction, while locks are always current.
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT s.*, a.usesysid, a.usename, a.backend_start, a.xact_start, a.query_start, a.state, a.state_change, a.application_name, a.query,
               -- The type is NULL where the session is hidden from the reader.
               s.active IS NULL AND s.leader IS NULL AND s.allowed IS NULL AND a.datid = pgslots._database_oid() AND a.usesysid IS NOT NULL
                   AND coalesce(a.backend_type = 'client backend', true) AND NOT pgslots._only_watches(a.pid, a.application_name) AS uncalled
        FROM pgslots._sessions(observing) s LEFT JOIN pg_stat_activity a ON a.pid = s.pid
    ), lanes AS (
        SELECT l.leader, array_agg(l.pid ORDER BY l.pid) AS pids, bool_or(l.state = 'active') AS working, max(l.state_change) AS changed
        FROM sessions l JOIN sessions s ON s.pid = l.leader WHERE pgslots._may_share(l.usesysid, s.usesysid) GROUP BY l.leader
    ), tickets AS (
        SELECT s.*, l.pids, greatest(s.state_change, l.changed) AS changed,
               s.active AND s.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE AS idle,
               -- What its key would hold by then, if no holder left.
               CASE WHEN s.key_line IS NULL THEN 0
                    ELSE sum(s.weight) OVER (PARTITION BY s.key_line ORDER BY s.active DESC, s.key_rank, s.since, s.pid) - s.weight END AS turn,
               first_value(s.queue_rank) OVER own_line AS turn_rank
        FROM sessions s LEFT JOIN lanes l ON l.leader = s.pid WHERE s.active IS NOT NULL
        WINDOW own_line AS (PARTITION BY coalesce(s.key_line, -s.pid), s.active ORDER BY s.key_rank, s.since)
    ), presumed AS MATERIALIZED (
        SELECT s.usesysid, s.application_name, pgslots._queue_route(pgslots._presumed_queue(s.usesysid, s.application_name)) AS route
        FROM sessions s WHERE s.uncalled GROUP BY s.usesysid, s.application_name
    ), occupants AS (
        SELECT t.queue_id, t.pid,
               coalesce(t.usename, (SELECT p.owner FROM pg_prepared_xacts p WHERE p.transaction = ANY (t.prepared_xids)))::text AS role,
               CASE WHEN t.active THEN 'active' ELSE 'waiting' END AS state,
               CASE WHEN NOT t.active THEN row_number() OVER (PARTITION BY t.queue_id, t.active ORDER BY t.turn, t.turn_rank, t.since, t.pid)::integer END AS place,
               t.weight, t.since AS stamp, t.backend_start, CASE WHEN t.state IS NOT NULL THEN t.idle END AS idle,
               CASE WHEN t.idle THEN t.changed END AS idle_since, t.application_name, t.query, t.pids, t.observed,
               coalesce(pgslots._read_spelling(t.spelling), CASE WHEN t.key_line IS NOT NULL THEN '' END) AS key, t.parent_id, t.key_line,
               CASE WHEN NOT t.active AND t.state IS DISTINCT FROM 'active'
                    THEN pgslots._stays_away(coalesce(t.key_line, t.queue_id), coalesce(t.key_rank, t.queue_rank)) END AS absent
        FROM tickets t
        UNION ALL
        SELECT s.queue_id, s.pid, s.usename::text, 'governing', NULL, s.allowed, NULL, s.backend_start, NULL, NULL,
               s.application_name, s.query, NULL, NULL, NULL, NULL, NULL, NULL
        FROM sessions s WHERE s.allowed IS NOT NULL
        UNION ALL
        SELECT (k.route).queue_id, s.pid, s.usename::text, 'uncalled', NULL, 1, (date_part('epoch', s.xact_start) * 1000)::bigint, s.backend_start,
               NULL, NULL, s.application_name, s.query, NULL, (k.route).observed,
               pgslots._visible_setting((k.route).key_from, s.usesysid, s.application_name), NULL, NULL, NULL
        FROM sessions s JOIN presumed k USING (usesysid, application_name) WHERE s.uncalled AND (k.route).observed IS NOT NULL AND s.pid <> ALL (proxied)
          AND (pgslots._slower_than((k.route).queue_id) IS NULL
               OR s.state = 'active' AND s.query_start < clock_timestamp() - pgslots._slower_than((k.route).queue_id))
    ), keyed AS (
        SELECT o.*, q.parent_id AS parent_now, o.state IN ('active', 'uncalled') AS running, q.active_limit, q.key_limit,
               coalesce(o.key, CASE WHEN o.state IN ('active', 'waiting') AND pgslots._key_from(q) IS NOT NULL THEN '' END) AS known_key
        FROM occupants o LEFT JOIN pgslots._queue q ON q.id = o.queue_id
    )
    SELECT o.queue_id, o.pid, o.role, o.state, o.place, o.weight,
           -- backend_start is NULL exactly where pg_stat_activity hides a session's details from the reader.
           CASE WHEN o.backend_start IS NOT NULL OR pg_has_role('pg_read_all_stats', 'USAGE') THEN to_timestamp(o.stamp / 1000.0) END,
           o.idle, o.idle_since, o.application_name, CASE WHEN o.backend_start IS NOT NULL THEN o.query END, coalesce(o.pids, '{}'),
           coalesce(o.queue_id = ANY (o.observed) AND (
                        sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY o.queue_id ORDER BY o.stamp, o.pid) > nullif(o.active_limit, -1)
                        OR o.known_key IS NOT NULL
                           AND sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY o.queue_id, o.known_key ORDER BY o.stamp, o.pid) > nullif(o.key_limit, -1))
                    OR p.id = ANY (o.observed)
                       AND sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY p.id ORDER BY o.stamp, o.pid) > nullif(p.active_limit, -1), false),
           o.known_key, CASE o.state WHEN 'active' THEN o.parent_id WHEN 'governing' THEN NULL ELSE o.parent_now END, o.stamp, o.key_line, o.observed,
           o.absent IS TRUE
    FROM keyed o LEFT JOIN pgslots._queue p ON p.id = coalesce(o.parent_now, o.queue_id);
END
$$;

CREATE OR REPLACE VIEW pgslots.tickets AS
SELECT n.queue, t.pid, t.role, t.state, t."position", t.weight, t.since,
       t.idle, t.idle_since, t.application_name, t.query, t.lanes, t.would_wait, t.key
FROM pgslots._occupants() t, LATERAL (SELECT pgslots._queue_name(t.queue_id) AS queue OFFSET 0) n
WHERE t.state IN ('active', 'waiting') AND n.queue IS NOT NULL
ORDER BY 1, t.state, t."position", t.since, t.pid;
