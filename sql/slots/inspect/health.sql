-- What "pgslots doctor" and "pgslots advise" need to know, so that they decode no lock and follow no grant themselves.

-- Locks in our range that no holder, waiter or governor explains. An acquire holds its first locks for an instant before its stamp.
CREATE OR REPLACE FUNCTION pgslots._stray_locks() RETURNS TABLE (pid integer, key bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT l.pid, l.key FROM (
        SELECT l.pid, l.key, pgslots._kind_of(l.key) AS kind,
               bool_or(pgslots._kind_of(l.key) IN ('arrived', 'admitted') OR pgslots._allowed_by(l.key) IS NOT NULL)
                   OVER (PARTITION BY l.pid, l.prepared) AS stamped
        FROM pgslots._locks() l WHERE pgslots._kind_of(l.key) IS NOT NULL) l
    WHERE CASE WHEN l.kind = 'install' THEN l.key <> pgslots._key('install', 0, 0)
               ELSE NOT l.stamped AND l.kind NOT IN ('lane', 'consumer', 'destination', 'signal') END;
END
$$;

-- Each role that can use a queue, through its groups too. bound says that it need not name the queue. PUBLIC is 0.
CREATE OR REPLACE FUNCTION pgslots._users() RETURNS TABLE (queue text, role oid, bound boolean)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE users AS (
        SELECT m.queue_id, m.role_oid AS id, m.relation <> 'granted' AS by_binding FROM pgslots._queue_role m WHERE m.role_oid IS NOT NULL
        UNION
        SELECT u.queue_id, m.member, u.by_binding FROM pg_auth_members m JOIN users u ON u.id = m.roleid WHERE pgslots._is_membership(to_jsonb(m))
    )
    SELECT pgslots._queue_name(u.queue_id), u.id, bool_or(u.by_binding) FROM users u GROUP BY u.queue_id, u.id;
END
$$;

-- The queue that a role gets from its groups, whatever its settings.
CREATE OR REPLACE FUNCTION pgslots._group_queue(role oid) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT q.id FROM unnest(pgslots._groups(role)) WITH ORDINALITY g (id, nearness), pgslots._plain_queue(g.id) q (id)
            WHERE q.id IS NOT NULL ORDER BY g.nearness LIMIT 1);
END
$$;

-- Ties to a role that this server lacks, or that has another name now than a dump would give it.
CREATE OR REPLACE FUNCTION pgslots._stale_roles() RETURNS TABLE (stored_name text, current_name text, queue text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT m.seen_name, r.rolname::text COLLATE "default", pgslots._queue_name(m.queue_id)
    FROM pgslots._queue_role m LEFT JOIN pg_roles r ON r.oid = m.role_oid WHERE m.role_oid IS NULL OR r.rolname <> m.seen_name;
END
$$;

-- Queues that had roles, and have none left.
CREATE OR REPLACE FUNCTION pgslots._deserted_queues() RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT q.name COLLATE "default" FROM pgslots._queue q LEFT JOIN pgslots._queue_role m ON m.queue_id = q.id LEFT JOIN pg_roles r ON r.oid = m.role_oid
    WHERE NOT EXISTS (SELECT FROM pgslots._queue child WHERE child.parent_id = q.id)
    GROUP BY q.id HAVING (q.made_for_role OR count(m.id) > 0) AND count(m.id) FILTER (WHERE r.oid IS NOT NULL OR m.role_oid = 0 OR m.role_oid IS NULL) = 0;
END
$$;

-- Queues without keys, in which someone waits who was given one.
CREATE OR REPLACE FUNCTION pgslots._queues_ignoring_keys() RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT pgslots._queue_name(q.id) FROM pgslots._queue q
    WHERE pgslots._key_from(q) IS NULL AND pgslots._unused_key_mark(q.id) IN (SELECT l.key FROM pgslots._locks() l);
END
$$;
