-- The tables are the truth. _config() is a copy of them in the catalog, which a waiter can read whatever its
-- snapshot and without a table lock.

CREATE OR REPLACE FUNCTION pgslots._read_config() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    config jsonb;
BEGIN
    -- A restore creates triggers after it has loaded the rows. An earlier caller would cache half of them.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pgslots._queue_role'::regclass AND tgname = 'publish') THEN
        RAISE EXCEPTION 'pgslots is not completely restored'
            USING ERRCODE = '55000', HINT = 'Wait for the restore to end, or run "pgslots migrate".';
    END IF;

    WITH settings AS (
        SELECT coalesce((SELECT s.enabled FROM pgslots._settings s), true) AS enabled
    ), members AS (
        SELECT m.queue_id,
               min(m.role::oid::bigint) FILTER (WHERE m.relation = 'owns') AS owner,
               array_agg(m.role::oid::bigint) FILTER (WHERE m.relation <> 'granted') AS bound,
               array_agg(m.role::oid::bigint) FILTER (WHERE m.relation = 'granted') AS granted
        FROM pgslots._queue_role m WHERE m.valid GROUP BY m.queue_id
    ), queues AS (
        SELECT q.id, q.name,
               s.enabled AND (q.paused IS NOT NULL OR q.active_limit >= 0 AND NOT q.observe) AS enforced,
               s.enabled AND q.paused IS NULL AND q.observe AS observed,
               to_jsonb(q) - '{id,made_for_role,former_limits}'::text[] || jsonb_build_object('owner', m.owner,
                   'bound', coalesce(m.bound, '{}')::text, 'granted', coalesce(m.granted, '{}')::text) AS settings,
               jsonb_strip_nulls(jsonb_build_object('paused', q.paused,
                   'limit', CASE WHEN q.paused IS NULL THEN q.active_limit ELSE 0 END, 'max_waiting', q.max_waiting,
                   'queue_timeout_ms', q.queue_timeout_ms, 'idle_timeout_ms', nullif(q.idle_timeout_ms, 0),
                   'higher_limits', (SELECT array_agg(l ORDER BY l DESC)::text FROM unnest(q.former_limits) l
                                     WHERE l > q.active_limit))) AS rules
        FROM settings s, pgslots._queue q LEFT JOIN members m ON m.queue_id = q.id
    )
    SELECT jsonb_build_object(
        'enabled', s.enabled,
        'queues', (SELECT coalesce(jsonb_object_agg(q.id, q.settings), '{}') FROM queues q),
        'names', (SELECT coalesce(jsonb_object_agg(q.name, q.id), '{}') FROM queues q),
        -- What is in force. A caller whose queue is in neither goes straight through.
        'rules', (SELECT coalesce(jsonb_object_agg(q.id, q.rules), '{}') FROM queues q WHERE q.enforced),
        'observed', (SELECT coalesce(jsonb_object_agg(q.id, true), '{}') FROM queues q WHERE q.observed),
        'roles', (SELECT coalesce(jsonb_object_agg(b, m.queue_id), '{}') FROM members m, unnest(m.bound) b),
        'bound', (SELECT coalesce(array_agg(b), '{}')::text FROM members m, unnest(m.bound) b))
    INTO config FROM settings s;

    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the table locks that the caller would otherwise keep.
    RETURN config;
END
$$;

-- Differs after a restore or pg_upgrade, when the copy's role numbers, or its rows, may no longer be the tables'.
CREATE OR REPLACE FUNCTION pgslots._origin() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format('%s/%s', (pg_control_system()).system_identifier, 'pgslots._queue'::regclass::oid);
END
$$;

-- _config() is immutable so that the planner folds it into each expression that calls it; replacing it discards
-- those plans. Call it directly: a plan does not depend on what an inlined function calls.
CREATE OR REPLACE FUNCTION pgslots._publish() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- "pgslots apply" publishes with its last change only, since each costs as much as there are queues.
    IF current_setting('pgslots.more_changes', true) = 'on' THEN
        RETURN;
    END IF;
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION pgslots._config() RETURNS jsonb LANGUAGE plpgsql IMMUTABLE '
        'SET search_path = pg_catalog, pg_temp AS %L',
        -- Until the first change there is no constant, so that rows restored with triggers off are seen too.
        CASE WHEN NOT EXISTS (SELECT FROM pgslots._settings) THEN 'BEGIN RETURN pgslots._read_config(); END' ELSE
        format('BEGIN IF pgslots._origin() = %L THEN RETURN %L::jsonb; END IF; RETURN pgslots._read_config(); END',
               pgslots._origin(), pgslots._read_config()) END);
    PERFORM set_config('pgslots.changing', '', true);
END
$$;

-- Covers rows that arrive around the functions, as in a data-only restore.
CREATE OR REPLACE FUNCTION pgslots._publish_after_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('pgslots.changing', true) IS DISTINCT FROM 'on' THEN
        LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
        PERFORM pgslots._publish();
    END IF;
    RETURN NULL;
END
$$;

{{ range list "_settings" "_queue" "_queue_role" -}}
CREATE OR REPLACE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON pgslots.{{ . }}
    FOR EACH STATEMENT EXECUTE FUNCTION pgslots._publish_after_write();
{{ end }}
DO $$
BEGIN
    -- The views below need it to exist. install.sql publishes again once it holds the writers' lock.
    IF to_regprocedure('pgslots._config()') IS NULL THEN
        PERFORM pgslots._publish();
    END IF;
END
$$;

-- A backend takes in others' catalog changes only when it starts a transaction or newly locks a relation. This
-- locks one and lets it go again, with no subtransaction. It always returns true.
CREATE OR REPLACE FUNCTION pgslots._refresh() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_indexes_size('pgslots._refresh_target'::regclass) = 0;
