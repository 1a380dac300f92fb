-- Who holds and who waits, decoded from the lock table. It all runs with the reader's own rights.

-- A function, because a view that named the system views' columns could stop pg_upgrade.
CREATE OR REPLACE FUNCTION pgslots._tickets()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    -- pg_stat_activity is otherwise frozen for the reader's transaction, while locks are always current.
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.*, (l.classid::bigint << 32) + l.objid::bigint AS key FROM pg_lock_status() l
        WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.classid::bigint >> 16 = x'7073'::integer
              AND l.database = pgslots._database_oid()
           OR l.locktype = 'transactionid' AND l.pid IS NULL
    ), decoded AS (
        SELECT l.*, (pgslots._kinds())[(l.key >> 44) & 15] AS kind, ((l.key >> 16) & 268435455)::integer AS queue_id,
               (l.key & 65535)::integer AS number, to_timestamp((l.key & 17592186044415) / 1000.0) AS stamp
        FROM locks l
    ), sessions AS (
        SELECT d.pid,
               max(d.queue_id) FILTER (WHERE d.kind IN ('gate', 'limit', 'observed')) AS queue_id,
               greatest(count(DISTINCT d.number) FILTER (WHERE d.kind = 'slot' AND d.granted)::integer,
                        max(d.number) FILTER (WHERE d.kind = 'observed')) AS slots,
               bool_or(d.kind = 'observed') AS observed,
               max(d.number) FILTER (WHERE d.kind = 'weight') AS asked,
               max(d.stamp) FILTER (WHERE d.kind = 'arrived') AS arrived,
               min(d.stamp) FILTER (WHERE d.kind = 'admitted') AS admitted,
               bool_or(d.granted) FILTER (WHERE d.kind = 'gate' AND d.mode = 'ExclusiveLock') AS is_head,
               max(d.waitstart) FILTER (WHERE d.kind = 'gate') AS blocked_since,
               array_agg(d.transactionid) FILTER (WHERE d.locktype = 'transactionid') AS prepared_xids
        FROM decoded d GROUP BY d.pid, d.virtualtransaction
    ), tickets AS (
        -- Slots without the admission's stamp are an attempt that may yet be undone.
        SELECT s.*, s.admitted IS NOT NULL AS active FROM sessions s
        WHERE s.queue_id IS NOT NULL
          AND CASE WHEN s.admitted IS NOT NULL THEN s.slots > 0 ELSE s.is_head IS NOT NULL AND s.arrived IS NOT NULL END
    )
    SELECT t.queue_id, t.pid,
           coalesce(a.usename, (SELECT p.owner FROM pg_prepared_xacts p WHERE p.transaction = ANY (t.prepared_xids)))::text,
           CASE WHEN t.active THEN 'active' ELSE 'waiting' END,
           CASE WHEN NOT t.active THEN row_number() OVER (
               PARTITION BY t.queue_id, t.active ORDER BY t.is_head DESC, t.blocked_since, t.arrived, t.pid)::integer END,
           CASE WHEN t.active THEN t.slots ELSE coalesce(t.asked, 1) END,
           -- backend_start is NULL exactly where pg_stat_activity hides a session's details from the reader.
           CASE WHEN a.backend_start IS NOT NULL OR pg_has_role('pg_read_all_stats', 'USAGE')
                THEN coalesce(t.admitted, t.arrived) END,
           CASE WHEN a.state IS NOT NULL THEN t.active AND a.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE END,
           CASE WHEN t.active AND a.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE
                THEN greatest(a.state_change, l.changed) END,
           a.application_name,
           CASE WHEN a.backend_start IS NOT NULL THEN a.query END,
           coalesce(l.pids, '{}'),
           coalesce(t.observed AND sum(t.slots) OVER (PARTITION BY t.queue_id ORDER BY t.admitted, t.pid)
               > nullif((pgslots._config() -> 'queues' -> t.queue_id::text -> 'active_limit')::integer, -1), false)
    FROM tickets t LEFT JOIN pg_stat_activity a ON a.pid = t.pid
    LEFT JOIN (SELECT d.key & 4294967295 AS leader, array_agg(d.pid ORDER BY d.pid) AS pids,
                      bool_or(b.state = 'active') AS working, max(b.state_change) AS changed
               FROM decoded d LEFT JOIN pg_stat_activity b ON b.pid = d.pid WHERE d.kind = 'lane' GROUP BY 1) l ON l.leader = t.pid;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._role_names(roles text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(SELECT coalesce(r.rolname, 'public')::text
                 FROM unnest(roles::oid[]) id LEFT JOIN pg_roles r ON r.oid = id
                 WHERE id = 0 OR r.oid IS NOT NULL ORDER BY 1);
END
$$;

CREATE OR REPLACE VIEW pgslots.tickets AS
SELECT pgslots._queue_name(t.queue_id) AS queue, t.pid, t.role, t.state, t."position", t.weight, t.since,
       t.idle, t.idle_since, t.application_name, t.query, t.lanes, t.would_wait
FROM pgslots._tickets() t
WHERE pgslots._config() -> 'queues' ? t.queue_id::text
ORDER BY 1, t.state, t."position", t.since, t.pid;

CREATE OR REPLACE VIEW pgslots.queues AS
SELECT pgslots._queue_name(q.key::integer) AS queue,
       (q.value -> 'active_limit')::integer AS active_limit,
       coalesce(t.active, 0) AS active,
       coalesce(t.waiting, 0) AS waiting,
       CASE WHEN t.hidden THEN NULL ELSE coalesce(t.idle, 0) END AS idle_holders,
       CASE WHEN NOT t.hidden THEN t.waiting_since END AS waiting_since,
       (q.value -> 'queue_timeout_ms')::integer * interval '1 ms' AS queue_timeout,
       (q.value -> 'max_waiting')::integer AS max_waiting,
       (q.value -> 'idle_timeout_ms')::integer * interval '1 ms' AS idle_timeout,
       pgslots._role_names(q.value ->> 'bound') AS roles,
       pgslots._role_names(q.value ->> 'granted') AS granted_to,
       (pgslots._role_names('{' || (q.value ->> 'owner') || '}'))[1] AS own_role,
       (q.value -> 'observe')::boolean AS observe,
       coalesce(t.would_wait, 0) AS would_wait,
       q.value ->> 'paused' IS NOT NULL AS paused,
       q.value ->> 'paused' IS NOT DISTINCT FROM 'reject' AS rejecting
FROM jsonb_each(pgslots._config() -> 'queues') q
LEFT JOIN (
    SELECT queue_id,
           sum(weight) FILTER (WHERE state = 'active')::integer AS active,
           count(*) FILTER (WHERE state = 'waiting')::integer AS waiting,
           count(*) FILTER (WHERE idle)::integer AS idle,
           count(*) FILTER (WHERE would_wait)::integer AS would_wait,
           min(since) FILTER (WHERE state = 'waiting') AS waiting_since,
           bool_or(since IS NULL) AS hidden
    FROM pgslots._tickets() GROUP BY queue_id
) t ON t.queue_id = q.key::integer
ORDER BY 1;
