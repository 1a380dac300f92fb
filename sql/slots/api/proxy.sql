-- What the proxy asks, beyond the public calls.

-- The settings that pick the caller's queue or key, besides its role and pgslots.queue, each after a space. An
-- answer of slot_wait() stays true for as long as these keep their values.
CREATE OR REPLACE FUNCTION pgslots._deciding_settings() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bindings jsonb := pgslots._bindings(to_regrole(quote_ident(current_user)));
    names    text[];
BEGIN
    IF session_user <> current_user THEN
        bindings := bindings || pgslots._bindings(to_regrole(quote_ident(session_user)));
    END IF;
    FOR i IN 0 .. jsonb_array_length(bindings) - 1 LOOP
        names := names || (bindings -> i ->> 'setting') || (pgslots._queue_route((bindings -> i -> 'queue')::integer)).key_from;
    END LOOP;
    IF current_setting('pgslots.queue', true) <> '' THEN
        names := names || (pgslots._own_route()).key_from;
    END IF;
    RETURN rtrim(' ' || lower(coalesce(array_to_string(names, ' '), '')));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._own_route() RETURNS pgslots._route
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._route_of(nullif(current_setting('pgslots.queue', true), ''));
BEGIN
    RETURN CASE WHEN route.key_from IS NULL THEN route ELSE pgslots._with_key(route, NULL) END;
END
$$;

-- Where a call with no arguments would wait.
CREATE OR REPLACE FUNCTION pgslots._destination(OUT queue text, OUT key text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._own_route();
BEGIN
    queue := pgslots._queue_name(route.queue_id);
    key := left(route.key, 100);
END
$$;
