-- Taking a slot for a transaction. install/shortcuts.sql makes the first two in schema public as well.

{{ define "slot_acquire" -}}
slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
{{ template "express" (dict "timeout" "timeout" "admitted" "0::double precision") }}
    RETURN pgslots._admit(queue, timeout, weight, 'wait', false);
END
$body$
{{- end }}
{{- define "slot_try_acquire" -}}
slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
{{ template "express" (dict "timeout" "NULL" "admitted" "true") }}
    RETURN pgslots._admit(queue, NULL, weight, 'try', false) IS NOT NULL;
END
$body$
{{- end -}}

CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_acquire" }};
CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_try_acquire" }};

-- The server arms its timeouts before a statement starts, so only an earlier statement can lift them for a wait.
CREATE OR REPLACE FUNCTION pgslots.prepare_wait() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    saved text[] := ARRAY[current_setting('statement_timeout'), coalesce(current_setting('transaction_timeout', true), '0'),
                          current_setting('client_connection_check_interval')];
BEGIN
    IF (current_setting('pgslots.suspended', true) <> '') IS NOT TRUE THEN
        PERFORM set_config('pgslots.suspended', saved::text, true), set_config('statement_timeout', '0', true),
                CASE WHEN saved[2] <> '0' THEN set_config('transaction_timeout', '0', true) END;
        BEGIN
            PERFORM set_config('client_connection_check_interval', '1s', true) WHERE saved[3] = '0';
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL; -- This operating system cannot report a closed socket.
        END;
    END IF;
    RETURN true;
END
$$;

-- Like slot_acquire(), or with hold like slot_hold(), but it returns during a long wait, to be called again.
CREATE OR REPLACE FUNCTION pgslots.slot_wait(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1,
                                             hold boolean DEFAULT false)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN pgslots._admit(queue, timeout, weight, 'slice', hold IS TRUE) IS NULL THEN 'waiting'
                WHEN pgslots._holds_locks() THEN 'admitted' ELSE 'unlimited' END;
END
$$;

-- The queue that has admitted this transaction or session, or in which it is between two calls of slot_wait().
CREATE OR REPLACE FUNCTION pgslots.current_queue() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._queue_name((pgslots._read_ticket('pgslots.admission')).queue_id);
END
$$;

-- The bounds that a wait would meet, for a program that keeps waiters of its own. NULL is none.
CREATE OR REPLACE FUNCTION pgslots.slot_bounds(queue text DEFAULT NULL) RETURNS json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    route pgslots._route;
BEGIN
    PERFORM pgslots._refresh();
    route := pgslots._route_of(coalesce(queue, nullif(current_setting('pgslots.queue', true), '')));
    RETURN json_build_object(
        'queue', pgslots._queue_name(route.queue_id),
        'key', current_setting(route.key_from, true),
        'timeout_ms', least(route.queue_timeout_ms, pgslots._setting_ms('pgslots.queue_timeout'))::numeric,
        'max_waiting', (SELECT min(l.max_waiting) FROM unnest(route.lines) l WHERE l.max_waiting >= 0),
        'key_max_waiting', CASE WHEN route.key_from IS NOT NULL THEN nullif((route.key_line).max_waiting, -1) END);
END
$$;
