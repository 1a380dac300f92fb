-- The queues with their settings and totals, and the roles' bindings.

-- The ties that are in force, by today's names.
CREATE OR REPLACE FUNCTION pgslots._ties()
RETURNS TABLE (queue_id integer, relation text, role text, setting text, pattern text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT m.queue_id, m.relation, coalesce(r.rolname::text, 'public') COLLATE "default", m.setting, m.pattern
    FROM pgslots._queue_role m LEFT JOIN pg_roles r ON r.oid = m.role_oid WHERE m.role_oid = 0 OR r.oid IS NOT NULL;
END
$$;

-- A parent's figures include its children's.
CREATE OR REPLACE FUNCTION pgslots._queues()
RETURNS TABLE (queue text, active_limit integer, active integer, waiting integer, idle_holders integer, waiting_since timestamptz,
               queue_timeout interval, max_waiting integer, idle_timeout interval, roles text[], granted_to text[], own_role text,
               observe boolean, would_wait integer, paused boolean, rejecting boolean,
               key_from text, key_limit integer, key_max_waiting integer, parent text, effective_limit integer, governor_pid integer,
               slower_than interval, server_wide boolean, active_elsewhere integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH ties AS MATERIALIZED (
        SELECT t.queue_id, array_agg(t.role ORDER BY t.role COLLATE "C") FILTER (WHERE t.relation IN ('owns', 'bound')) AS roles,
               array_agg(t.role ORDER BY t.role COLLATE "C") FILTER (WHERE t.relation = 'granted') AS granted_to,
               min(t.role) FILTER (WHERE t.relation = 'owns') AS own_role
        FROM pgslots._ties() t GROUP BY t.queue_id
    ), totals AS MATERIALIZED (
        SELECT l.id, sum(t.weight) FILTER (WHERE t.state = 'active')::integer AS active,
               count(*) FILTER (WHERE t.state = 'waiting')::integer AS waiting,
               count(*) FILTER (WHERE t.idle)::integer AS idle,
               count(*) FILTER (WHERE t.would_wait)::integer AS would_wait,
               min(t.since) FILTER (WHERE t.state = 'waiting') AS waiting_since,
               bool_or(t.since IS NULL) FILTER (WHERE t.state IN ('active', 'waiting')) AS hidden,
               min(t.weight) FILTER (WHERE t.state = 'governing') AS allowed,
               min(t.pid) FILTER (WHERE t.state = 'governing') AS governor_pid
        FROM pgslots._occupants() t, unnest(ARRAY[t.queue_id, t.parent_id]) l (id) WHERE l.id IS NOT NULL GROUP BY l.id
    )
    SELECT CASE WHEN m.own_role <> q.name THEN coalesce(pgslots._queue_name(q.id), q.name) ELSE q.name END COLLATE "default",
           q.active_limit, coalesce(t.active, 0), coalesce(t.waiting, 0),
           CASE WHEN t.hidden IS NOT TRUE THEN coalesce(t.idle, 0) END, CASE WHEN NOT t.hidden THEN t.waiting_since END,
           q.queue_timeout_ms * interval '1 ms', q.max_waiting, q.idle_timeout_ms * interval '1 ms',
           coalesce(m.roles, '{}'), coalesce(m.granted_to, '{}'), m.own_role,
           q.observe, coalesce(t.would_wait, 0), q.paused IS NOT NULL, q.paused IS NOT DISTINCT FROM 'reject',
           pgslots._key_from(q), q.key_limit, q.key_max_waiting, CASE WHEN q.parent_id IS NOT NULL THEN pgslots._queue_name(q.parent_id) END,
           least(q.active_limit, t.allowed), t.governor_pid, q.slower_than_ms * interval '1 ms', q.server_wide,
           CASE WHEN q.server_wide THEN (SELECT coalesce(sum(s.weight), 0)::integer FROM pgslots._on_the_server(q.id, q.active_limit) s
                                         WHERE s.admitted AND s.database <> pgslots._database_oid()) ELSE 0 END
    FROM pgslots._queue q LEFT JOIN ties m ON m.queue_id = q.id LEFT JOIN totals t ON t.id = q.id;
END
$$;

CREATE OR REPLACE VIEW pgslots.queues AS SELECT * FROM pgslots._queues() ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.bindings AS
SELECT t.role, pgslots._queue_name(t.queue_id) AS queue, t.setting, t.pattern FROM pgslots._ties() t WHERE t.relation <> 'granted'
ORDER BY 1, 3, 4;
