-- For a program that takes slots on behalf of others.

-- Where a call with no arguments would wait. The answer stays true for as long as the rules, the role, pgslots.queue,
-- pgslots.key and the settings that it names stay as they are.
CREATE OR REPLACE FUNCTION pgslots.slot_route(OUT queue text, OUT key text, OUT settings text[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route    pgslots._route := pgslots._route_of(nullif(current_setting('pgslots.queue', true), ''));
    bindings jsonb := pgslots._bindings(to_regrole(quote_ident(current_user)));
BEGIN
    queue := pgslots._queue_name(route.queue_id);
    IF route.key_from IS NOT NULL THEN
        key := (pgslots._with_key(route, NULL)).key;
    END IF;
    IF session_user <> current_user THEN
        bindings := bindings || pgslots._bindings(to_regrole(quote_ident(session_user)));
    END IF;
    settings := ARRAY[lower(route.key_from)];
    FOR i IN 0 .. jsonb_array_length(bindings) - 1 LOOP
        settings := settings || lower(bindings -> i ->> 'setting') || lower((pgslots._queue_route((bindings -> i -> 'queue')::integer)).key_from);
    END LOOP;
    settings := array_remove(settings, NULL);
END
$$;

-- slot_hold() for a transaction that can have no savepoint. A waiter that others are stuck behind goes on with no slot.
CREATE OR REPLACE FUNCTION pgslots.slot_hold_or_pass() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN pgslots.slot_hold() IS NULL THEN 'unlimited' ELSE 'admitted' END;
EXCEPTION WHEN SQLSTATE '25Q01' OR deadlock_detected THEN
    PERFORM pgslots.slot_release();
    RETURN 'passed';
END
$$;
