-- Transactions of a limited role that hold no slot. It runs with the reader's own rights.

CREATE OR REPLACE FUNCTION pgslots._bypassers()
RETURNS TABLE (queue text, pid integer, role text, since timestamptz, idle boolean, application_name text, query text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
DECLARE
    earlier  jsonb;
    ticketed integer[];
BEGIN
    -- Locks and activity cannot be read at one instant. A statement that ran both before and after the locks were
    -- read, and had none, is no transaction caught as it began or ended.
    PERFORM pg_stat_clear_snapshot();
    SELECT jsonb_object_agg(a.pid, extract(epoch FROM a.query_start)) INTO earlier
    FROM pg_stat_activity a WHERE a.datname = current_database() AND a.xact_start IS NOT NULL;
    ticketed := ARRAY(SELECT p FROM pgslots._tickets() t, unnest(t.pid || t.lanes) p WHERE p IS NOT NULL);
    PERFORM pg_stat_clear_snapshot();

    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT a.* FROM pg_stat_activity a
        WHERE a.datname = current_database() AND a.backend_type = 'client backend' AND a.xact_start IS NOT NULL
          AND earlier -> a.pid::text = to_jsonb(extract(epoch FROM a.query_start))
          AND a.pid <> pg_backend_pid() AND a.pid <> ALL (ticketed)
          -- About to acquire, or letting go.
          AND a.query !~* '^\s*((begin|start\s+transaction|set|commit|end|rollback)\M[^;]*(;\s*|$))*$'
          AND NOT (a.query ~* '\mprepare_wait\M' OR a.state = 'active' AND a.query ~* '\mslot_[a-z_]+\s*\(')
    ), roles AS MATERIALIZED (
        SELECT s.usesysid, coalesce((pgslots._config() -> 'roles' -> s.usesysid::text)::integer,
                                    pgslots._group_queue(s.usesysid)) AS queue_id
        FROM sessions s GROUP BY s.usesysid
    )
    SELECT pgslots._queue_name(r.queue_id), s.pid, s.usename::text, s.xact_start, s.state LIKE 'idle%', s.application_name, s.query
    FROM sessions s JOIN roles r USING (usesysid)
    WHERE pgslots._config() -> 'rules' ? r.queue_id::text OR pgslots._config() -> 'observed' ? r.queue_id::text;
END
$$;

CREATE OR REPLACE VIEW pgslots.bypassers AS
SELECT b.queue, b.pid, b.role, b.since, b.idle, b.application_name, b.query FROM pgslots._bypassers() b
ORDER BY b.queue, b.since, b.pid;
