-- Transactions of a limited role that hold no slot. It runs with the reader's own rights.

-- Of another session's settings only these two can be seen.
CREATE OR REPLACE FUNCTION pgslots._visible_setting(setting text, role oid, application_name text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE setting WHEN 'application_name' THEN application_name WHEN 'session_authorization' THEN pg_get_userbyid(role)::text END;

-- The reader, a governor, a monitor, a guard and a command with a pass are no part of the workload, even if they log in as
-- one of its roles.
CREATE OR REPLACE FUNCTION pgslots._only_watches(pid integer, application_name text) RETURNS boolean
LANGUAGE sql STABLE
RETURN pid = pg_backend_pid() OR application_name IN ('pgslots govern', 'pgslots monitor', 'pgslots guard')
    OR starts_with(application_name, 'pgslots-run-');

-- The sessions whose quick statements a proxy lets pass.
CREATE OR REPLACE FUNCTION pgslots._proxied_pids() RETURNS integer[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pgslots._nobody_holds(pgslots._proxied_mark()) THEN
        RETURN '{}'::integer[];
    END IF;
    RETURN ARRAY(SELECT l.pid FROM pgslots._locks() l WHERE l.key = pgslots._proxied_mark() AND l.pid IS NOT NULL);
END
$$;

-- The queue that another session's unnamed call would get. A condition on a setting that cannot be seen counts as unmet.
-- But if that one could have sent it to a queue that gives no ticket, there is no telling.
CREATE OR REPLACE FUNCTION pgslots._presumed_queue(role oid, application_name text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    binding jsonb;
    value   text;
BEGIN
    FOR binding IN SELECT jsonb_array_elements(pgslots._bindings(role)) LOOP
        value := pgslots._visible_setting(binding ->> 'setting', role, application_name);
        IF pgslots._matches(binding, value) THEN
            RETURN (binding -> 'queue')::integer;
        END IF;
        EXIT WHEN value IS NULL AND NOT pgslots._gives_tickets((binding -> 'queue')::integer);
    END LOOP;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._gives_tickets(queue_id integer) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._queue_route(queue_id);
BEGIN
    RETURN route.lines IS NOT NULL OR route.observed IS NOT NULL;
END
$$;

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
    ticketed := ARRAY(SELECT p FROM pgslots._occupants() t, unnest(t.pid || t.lanes) p WHERE t.state IN ('active', 'waiting') AND p IS NOT NULL)
                || pgslots._proxied_pids();
    PERFORM pg_stat_clear_snapshot();

    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT a.* FROM pg_stat_activity a
        WHERE a.datname = current_database() AND a.backend_type = 'client backend' AND a.xact_start IS NOT NULL
          AND earlier -> a.pid::text = to_jsonb(extract(epoch FROM a.query_start))
          AND NOT pgslots._only_watches(a.pid, a.application_name) AND a.pid <> ALL (ticketed)
          -- About to acquire, or letting go.
          AND a.query !~* E'^\\s*((begin|start\\s+transaction|set|commit|end|rollback)\\M[^;]*(;\\s*|$))*$'
          AND NOT (a.query ~* E'\\mprepare_wait\\M' OR a.state = 'active' AND a.query ~* E'\\mslot_[a-z_]+\\s*[(]')
    ), kinds AS MATERIALIZED (
        SELECT s.usesysid, s.application_name, pgslots._presumed_queue(s.usesysid, s.application_name) AS queue_id
        FROM sessions s GROUP BY s.usesysid, s.application_name
    )
    SELECT pgslots._queue_name(k.queue_id), s.pid, s.usename::text, s.xact_start, s.state LIKE 'idle%', s.application_name, s.query
    FROM sessions s JOIN kinds k USING (usesysid, application_name)
    WHERE pgslots._gives_tickets(k.queue_id);
END
$$;

CREATE OR REPLACE VIEW pgslots.bypassers AS
SELECT b.queue, b.pid, b.role, b.since, b.idle, b.application_name, b.query FROM pgslots._bypassers() b
ORDER BY b.queue, b.since, b.pid;
