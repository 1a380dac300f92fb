-- Taking a slot for a transaction. install/shortcuts.sql makes the first two in schema public as well.

{{ define "slot_acquire" -}}
slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
BEGIN
    IF pgslots._has_no_arguments(queue, timeout, weight) AND pgslots._express() THEN
        RETURN 0::double precision;
    END IF;
    RETURN pgslots._admit(queue, timeout, weight, 'wait', false);
END
$body$
{{- end }}
{{- define "slot_try_acquire" -}}
slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
BEGIN
    IF pgslots._has_no_arguments(queue, NULL, weight) AND pgslots._express() THEN
        RETURN true;
    END IF;
    RETURN pgslots._admit(queue, NULL, weight, 'try', false) IS NOT NULL;
END
$body$
{{- end -}}

CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_acquire" }};
CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_try_acquire" }};

CREATE OR REPLACE FUNCTION pgslots.prepare_wait() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (current_setting('pgslots.suspended', true) <> '') IS TRUE OR pgslots._suspend_timeouts();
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

-- Lets a waiter's place outlive its transaction, until the next slot_wait(). It says whether there is a place.
CREATE OR REPLACE FUNCTION pgslots.keep_place() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
BEGIN
    RETURN waiter.kept IS NOT NULL AND (waiter.carried OR pgslots._carry(waiter));
END
$$;

-- The queue that has admitted this transaction or session, or in which it is between two calls of slot_wait().
CREATE OR REPLACE FUNCTION pgslots.current_queue() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._queue_name(coalesce((pgslots._read_record('pgslots.admission')).queue_id, (pgslots._read_waiter()).queue_id));
END
$$;
