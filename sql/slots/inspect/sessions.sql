-- The lock table, decoded. It runs with the reader's own rights.

-- A row for each holder and waiter. A waiter's rank in its first line, and in its queue's if that comes second, is lowest for
-- the next to be admitted. In the other rows active is NULL: a lane has its leader, a governor the limit that it allows, and
-- with_others adds every other transaction on the server. A holder that waits as well is in_line.
CREATE OR REPLACE FUNCTION pgslots._sessions(with_others boolean DEFAULT false)
RETURNS TABLE (pid integer, active boolean, queue_id integer, parent_id integer, key_line integer, spelling bigint[], weight integer,
               observed integer[], since bigint, key_rank bigint[], queue_rank bigint[], leader integer, prepared_xids xid[],
               allowed integer, in_line boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.*, pgslots._kind_of(l.key) AS kind, pgslots._line_of(l.key) AS line, pgslots._number_of(l.key) AS number
        FROM (SELECT * FROM pgslots._locks() OFFSET 0) l
        WHERE pgslots._kind_of(l.key) IS NOT NULL OR l.locktype = 'transactionid' AND l.pid IS NULL
           OR with_others AND l.locktype = 'virtualxid'
    ), ranked AS (
        SELECT l.*, l.kind IN ('gate', 'place', 'limit', 'slot') AND pgslots._is_line_of_key(l.line) AS of_key,
               max(l.line) FILTER (WHERE l.kind = 'weight') OVER own AS marked,
               -- The bench by its places, then the head, then those at the gate as they came. The greatest is a session's
               -- own, as it also locks the place ahead for an instant.
               CASE WHEN l.kind = 'place' AND l.mode = 'ShareLock' AND l.granted THEN ARRAY[0, l.number]
                    WHEN l.kind = 'gate' AND l.number = 0 AND l.mode = 'ExclusiveLock'
                    THEN ARRAY[2 - l.granted::integer, (date_part('epoch', l.waitstart) * 1000000)::bigint] END AS rank
        FROM locks l WINDOW own AS (PARTITION BY l.pid, l.prepared)
    ), sessions AS (
        SELECT l.pid,
               -- A holder in one line alone has no mark.
               coalesce(l.marked, max(l.line) FILTER (WHERE l.kind IN ('gate', 'limit', 'observed'))) AS queue_id,
               max(l.line) FILTER (WHERE l.kind IN ('limit', 'observed') AND NOT l.of_key AND l.line <> l.marked) AS parent_id,
               max(l.line) FILTER (WHERE l.of_key) AS key_line,
               array_agg(l.key) FILTER (WHERE l.kind = 'spelling') AS spelling,
               max(l.number) FILTER (WHERE l.kind IN ('weight', 'observed')) AS asked,
               count(DISTINCT l.key) FILTER (WHERE l.kind = 'slot' AND l.granted)::integer AS slots,
               array_agg(l.line) FILTER (WHERE l.kind = 'observed') AS observed,
               max(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'arrived') AS arrived,
               min(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'admitted') AS admitted,
               max(l.rank) FILTER (WHERE l.of_key) AS key_rank,
               max(l.rank) FILTER (WHERE l.line = l.marked) AS queue_rank,
               bool_or(l.rank IS NOT NULL) AS ranked,
               max(pgslots._long_number_of(l.key) & x'7fffffff'::bigint) FILTER (WHERE l.kind = 'lane')::integer AS leader,
               array_agg(l.transactionid) FILTER (WHERE l.locktype = 'transactionid') AS prepared_xids,
               min(pgslots._allowed_by(l.key)) FILTER (WHERE l.kind = 'gate') AS allowed,
               bool_or(l.locktype = 'virtualxid') AS in_transaction
        FROM ranked l GROUP BY l.pid, l.prepared, l.marked
    )
    SELECT s.pid, t.active, s.queue_id, s.parent_id, s.key_line, s.spelling,
           coalesce(s.asked, CASE WHEN s.admitted IS NOT NULL THEN s.slots END, 1), s.observed, coalesce(s.admitted, s.arrived),
           s.key_rank, s.queue_rank, s.leader, s.prepared_xids, s.allowed, s.ranked AND s.arrived IS NOT NULL
    FROM sessions s, LATERAL (
        -- Slots without the admission's stamp are an attempt that may yet be undone.
        SELECT CASE WHEN s.leader IS NOT NULL OR s.queue_id IS NULL THEN NULL
                    WHEN s.admitted IS NOT NULL THEN CASE WHEN s.slots > 0 OR s.asked > 0 THEN true END
                    WHEN s.ranked AND s.arrived IS NOT NULL THEN false END AS active) t
    WHERE t.active IS NOT NULL OR s.leader IS NOT NULL OR s.allowed IS NOT NULL OR s.in_transaction;
END
$$;
