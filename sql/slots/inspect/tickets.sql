-- Who holds and who waits, decoded from the lock table. It all runs with the reader's own rights.

-- A row for each holder and waiter, and one for each lane, which has only its leader. A waiter's rank in its first line, and
-- in its queue's if that comes second, is lowest for the next to be admitted.
CREATE OR REPLACE FUNCTION pgslots._sessions()
RETURNS TABLE (pid integer, active boolean, queue_id integer, parent_id integer, key_line integer, spelling bigint[], weight integer,
               observed integer[], since bigint, key_rank bigint[], queue_rank bigint[], leader integer, prepared_xids xid[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.*, pgslots._kind_of(l.key) AS kind, pgslots._line_of(l.key) AS line, pgslots._number_of(l.key) AS number
        FROM (SELECT * FROM pgslots._locks() OFFSET 0) l
        WHERE pgslots._kind_of(l.key) IS NOT NULL OR l.locktype = 'transactionid' AND l.pid IS NULL
    ), ranked AS (
        -- The bench by its places, then the head, then those at the gate as they came.
        SELECT l.*, l.kind IN ('gate', 'bench', 'limit', 'slot') AND pgslots._is_line_of_key(l.line) AS of_key,
               max(l.line) FILTER (WHERE l.kind = 'weight') OVER own AS marked,
               CASE WHEN l.kind = 'place' AND l.mode = 'ShareLock'
                    THEN ARRAY[0, -pgslots._seniority(l.key, (SELECT pgslots._new_place(0)))]
                    WHEN l.kind = 'gate' AND l.mode = 'ExclusiveLock'
                    THEN ARRAY[2 - l.granted::integer, (date_part('epoch', l.waitstart) * 1000000)::bigint] END AS rank
        FROM locks l WINDOW own AS (PARTITION BY l.pid, l.virtualtransaction)
    ), sessions AS (
        SELECT l.pid,
               -- A holder in one line alone has no mark, and neither has a waiter from version 2.
               coalesce(l.marked, max(l.line) FILTER (WHERE l.kind IN ('gate', 'limit', 'observed'))) AS queue_id,
               max(l.line) FILTER (WHERE l.kind IN ('limit', 'observed') AND NOT l.of_key AND l.line <> l.marked) AS parent_id,
               max(l.line) FILTER (WHERE l.of_key) AS key_line,
               array_agg(l.key) FILTER (WHERE l.kind = 'spelling') AS spelling,
               max(l.number) FILTER (WHERE l.kind IN ('weight', 'observed')) AS asked,
               count(DISTINCT l.key) FILTER (WHERE l.kind = 'slot' AND l.granted)::integer AS slots,
               array_agg(l.line) FILTER (WHERE l.kind = 'observed') AS observed,
               max(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'arrived') AS arrived,
               min(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'admitted') AS admitted,
               min(l.rank) FILTER (WHERE l.of_key OR l.kind = 'place' AND pgslots._depth_of(l.key) = 0) AS key_rank,
               min(l.rank) FILTER (WHERE l.kind = 'gate' AND l.line = coalesce(l.marked, l.line)
                                      OR l.kind = 'place' AND pgslots._depth_of(l.key) = 1) AS queue_rank,
               bool_or(l.rank IS NOT NULL OR l.kind = 'bench' AND l.mode = 'ShareLock') AS in_line,
               max(pgslots._long_number_of(l.key) & x'7fffffff'::bigint) FILTER (WHERE l.kind = 'lane')::integer AS leader,
               array_agg(l.transactionid) FILTER (WHERE l.locktype = 'transactionid') AS prepared_xids
        FROM ranked l GROUP BY l.pid, l.virtualtransaction, l.marked
    )
    -- Slots without the admission's stamp are an attempt that may yet be undone.
    SELECT s.pid, CASE WHEN s.leader IS NULL THEN s.admitted IS NOT NULL END, s.queue_id, s.parent_id, s.key_line, s.spelling,
           coalesce(s.asked, CASE WHEN s.admitted IS NOT NULL THEN s.slots END, 1), s.observed, coalesce(s.admitted, s.arrived),
           s.key_rank, s.queue_rank, s.leader, s.prepared_xids
    FROM sessions s
    WHERE s.leader IS NOT NULL
       OR s.queue_id IS NOT NULL AND CASE WHEN s.admitted IS NOT NULL THEN s.slots > 0 OR s.asked > 0 ELSE s.in_line AND s.arrived IS NOT NULL END;
END
$$;

-- A function, because a view that named the system views' columns could stop pg_upgrade.
CREATE OR REPLACE FUNCTION pgslots._tickets()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean, key text, parent_id integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
#variable_conflict use_column
BEGIN
    -- pg_stat_activity is otherwise frozen for the reader's transaction, while locks are always current.
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT s.*, a.usesysid, a.usename, a.backend_start, a.state, a.state_change, a.application_name, a.query
        FROM pgslots._sessions() s LEFT JOIN pg_stat_activity a ON a.pid = s.pid
    ), lanes AS (
        SELECT l.leader, array_agg(l.pid ORDER BY l.pid) AS pids, bool_or(l.state = 'active') AS working, max(l.state_change) AS changed
        FROM sessions l JOIN sessions s ON s.pid = l.leader WHERE pgslots._may_share(l.usesysid, s.usesysid) GROUP BY l.leader
    ), tickets AS (
        SELECT s.*, l.pids, greatest(s.state_change, l.changed) AS changed,
               s.active AND s.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE AS idle,
               pgslots._read_spelling(s.spelling) AS key,
               -- Keys take turns: first each key's first waiter, then each key's second.
               CASE WHEN s.key_line IS NULL THEN 1 ELSE row_number() OVER (PARTITION BY s.key_line, s.active ORDER BY s.key_rank, s.since) END AS turn,
               first_value(s.queue_rank) OVER (PARTITION BY coalesce(s.key_line, -s.pid), s.active ORDER BY s.key_rank, s.since) AS turn_rank
        FROM sessions s LEFT JOIN lanes l ON l.leader = s.pid WHERE s.leader IS NULL
    )
    SELECT t.queue_id, t.pid,
           coalesce(t.usename, (SELECT p.owner FROM pg_prepared_xacts p WHERE p.transaction = ANY (t.prepared_xids)))::text,
           CASE WHEN t.active THEN 'active' ELSE 'waiting' END,
           CASE WHEN NOT t.active THEN row_number() OVER (PARTITION BY t.queue_id, t.active ORDER BY t.turn, t.turn_rank, t.since, t.pid)::integer END,
           t.weight,
           -- backend_start is NULL exactly where pg_stat_activity hides a session's details from the reader.
           CASE WHEN t.backend_start IS NOT NULL OR pg_has_role('pg_read_all_stats', 'USAGE') THEN to_timestamp(t.since / 1000.0) END,
           CASE WHEN t.state IS NOT NULL THEN t.idle END,
           CASE WHEN t.idle THEN t.changed END,
           t.application_name,
           CASE WHEN t.backend_start IS NOT NULL THEN t.query END,
           coalesce(t.pids, '{}'),
           coalesce(t.queue_id = ANY (t.observed) AND (
                        sum(t.weight) FILTER (WHERE t.active) OVER (PARTITION BY t.queue_id ORDER BY t.since, t.pid) > nullif(q.active_limit, -1)
                        OR sum(t.weight) FILTER (WHERE t.active) OVER (PARTITION BY t.queue_id, t.key ORDER BY t.since, t.pid) > nullif(q.key_limit, -1))
                    OR p.id = ANY (t.observed)
                       AND sum(t.weight) FILTER (WHERE t.active) OVER (PARTITION BY p.id ORDER BY t.since, t.pid) > nullif(p.active_limit, -1), false),
           coalesce(t.key, CASE WHEN t.key_line IS NOT NULL OR pgslots._key_from(q) IS NOT NULL THEN '' END),
           CASE WHEN t.active THEN t.parent_id ELSE q.parent_id END
    FROM tickets t LEFT JOIN pgslots._queue q ON q.id = t.queue_id LEFT JOIN pgslots._queue p ON p.id = coalesce(q.parent_id, q.id);
END
$$;

CREATE OR REPLACE VIEW pgslots.tickets AS
SELECT n.queue, t.pid, t.role, t.state, t."position", t.weight, t.since,
       t.idle, t.idle_since, t.application_name, t.query, t.lanes, t.would_wait, t.key
FROM pgslots._tickets() t, LATERAL (SELECT pgslots._queue_name(t.queue_id) AS queue OFFSET 0) n
WHERE n.queue IS NOT NULL
ORDER BY 1, t.state, t."position", t.since, t.pid;
