-- For a program that takes slots on behalf of others.

-- Where a call with no arguments could wait. The first row that applies decides, and the last always does. The rows stay true
-- for as long as the rules, the role, pgslots.queue, pgslots.key and the settings that they name stay as they are.
CREATE OR REPLACE FUNCTION pgslots.slot_routes()
RETURNS TABLE (setting text, pattern text, applies boolean, queue text, key_from text, key text, slots integer, slower_than interval,
               server_wide boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    named    text := nullif(current_setting('pgslots.queue', true), '');
    bindings jsonb;
    route    pgslots._route;
BEGIN
    PERFORM pgslots._refresh();
    bindings := CASE WHEN named IS NOT NULL THEN jsonb_build_array(jsonb_build_object('queue', pgslots._named_queue(named)))
                     ELSE pgslots._bindings(to_regrole(quote_ident(current_user))) END;
    IF session_user <> current_user THEN
        bindings := bindings || pgslots._bindings(to_regrole(quote_ident(session_user)));
    END IF;
    FOR i IN 0 .. jsonb_array_length(bindings) LOOP
        route := pgslots._route_now((bindings -> i -> 'queue')::integer, NULL);
        setting := bindings -> i ->> 'setting';
        pattern := bindings -> i ->> 'pattern';
        applies := setting IS NULL OR pgslots._matches(bindings -> i, current_setting(setting, true));
        queue := pgslots._queue_name(route.queue_id);
        key_from := route.key_from;
        key := route.key;
        slots := CASE WHEN route.lines IS NOT NULL OR route.observed IS NOT NULL
                      THEN coalesce((SELECT l.capacity FROM unnest(route.lines) l WHERE l.capacity >= 0 ORDER BY l.depth = 0, l.capacity LIMIT 1), -1) END;
        slower_than := pgslots._slower_than(route.queue_id);
        server_wide := pgslots._is_server_wide(pgslots._published(), route.queue_id) IS TRUE;
        RETURN NEXT;
        EXIT WHEN setting IS NULL;
    END LOOP;
END
$$;

-- Says, until the session ends, that its slow statements take slots, so that the views take its quick ones for no bypassers.
CREATE OR REPLACE FUNCTION pgslots.mark_proxied() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_advisory_lock_shared(pgslots._proxied_mark()) IS NOT NULL;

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
