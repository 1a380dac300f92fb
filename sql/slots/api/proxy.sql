-- What the proxy asks, beyond the public calls.

-- The settings that pick the caller's queue or key, besides its role and pgslots.queue, with spaces between them. An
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
        names := names || (pgslots._route_of(current_setting('pgslots.queue'))).key_from;
    END IF;
    RETURN lower(coalesce(array_to_string(names, ' '), ''));
END
$$;
