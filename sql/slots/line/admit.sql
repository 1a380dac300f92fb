-- The one path: resolve the lines, take or wait, note the ticket.

CREATE OR REPLACE FUNCTION pgslots._is_plain_call(timeout interval, weight integer) RETURNS boolean
LANGUAGE sql STABLE
RETURN timeout IS NULL AND weight IS NOT DISTINCT FROM 1
   AND concat(current_setting('pgslots.admission', true), current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = '';

-- Makes an admission the session's.
CREATE OR REPLACE FUNCTION pgslots._hold_for_session(ticket pgslots._ticket, idle_ms integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('pgslots._holds_are_noted', 'on', false),
            pgslots._give_to_session(ticket, 'pgslots.admission', idle_ms, pgslots._setting_ms('pgslots.hold_timeout'));
END
$$;

-- manner is 'try', 'wait', or 'slice' to return during a long wait. It gives the milliseconds waited, or NULL if the caller
-- is not admitted. It pins search_path for all that it calls, and spares them planning each statement five times.
CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, manner text, for_session boolean)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    caller_timeout double precision;
    ticket         pgslots._ticket;
    version        text;
    route          pgslots._route;
    keys           bigint[];
    waited         double precision := 0::double precision;
    done           boolean;
BEGIN
    -- plpgsql prepares each expression anew in every transaction, so the common call passes one test, not five.
    IF pgslots._refresh() AND (for_session OR NOT pgslots._is_plain_call(timeout, weight)) THEN
        queue := coalesce(queue, nullif(current_setting('pgslots.queue', true), ''));
        IF weight IS DISTINCT FROM 1 THEN
            PERFORM pgslots._check_range('weight', weight, 1, 'Leave the weight out to take one slot.');
        END IF;
        IF timeout IS NOT NULL OR current_setting('pgslots.queue_timeout', true) <> '' THEN
            caller_timeout := least(nullif(pgslots._milliseconds('timeout', timeout), 0), pgslots._setting_ms('pgslots.queue_timeout'));
        END IF;
        IF current_setting('pgslots.admission', true) <> '' THEN
            ticket := pgslots._own_ticket();
        -- That setting is missing in a session that has never held, and empty after a RESET or a rollback.
        ELSIF for_session AND current_setting('pgslots._holds_are_noted', true) = '' THEN
            PERFORM pgslots._unlock_leftovers(), set_config('pgslots._holds_are_noted', 'on', false);
        END IF;
        IF ticket.places IS NULL AND ticket.keys IS NOT NULL AND pgslots._already_admitted(ticket, queue, weight) THEN
            PERFORM CASE WHEN for_session AND ticket.keys <> '{}' AND NOT ticket.of_session THEN pgslots._hold_for_session(ticket, NULL) END,
                    pgslots._restore_timeouts();
            RETURN waited;
        END IF;
    END IF;

    LOOP
        version := pgslots._version(pgslots._published(), pgslots._enabled());
        route := coalesce(CASE WHEN ticket.places IS NOT NULL THEN pgslots._route_now(ticket.queue_id, ticket.key)
                               WHEN queue IS NULL AND pg_get_userbyid(pgslots._planned_role()) = current_user
                               THEN pgslots._planned_route(pgslots._published(), pgslots._enabled(), pgslots._planned_role()) END,
                          pgslots._route_of(queue));
        EXIT WHEN ticket.places IS NOT NULL;
        IF route.key_from IS NOT NULL THEN
            route := pgslots._with_key(route, NULL);
        END IF;
        keys := pgslots._take(route, version, weight, NULL);
        -- A waiter looks at the rules again anyway.
        EXIT WHEN keys IS NOT NULL OR manner <> 'try' AND route.lines IS NOT NULL OR pgslots._is_current(version);
    END LOOP;
    done := route.lines IS NULL OR for_session OR pgslots._check_autocommit();

    IF keys IS NULL AND ticket.places IS NULL AND pgslots._has_pass(route) THEN
        keys := '{}';
        route.idle_timeout_ms := NULL;
    ELSIF keys IS NULL THEN
        IF ticket.places IS NULL AND weight > 1 THEN
            PERFORM pgslots._check_weight_fits(route, weight);
        END IF;
        IF manner = 'try' THEN
            PERFORM pgslots._restore_timeouts() WHERE current_setting('pgslots.suspended', true) <> '';
            RETURN NULL;
        ELSIF ticket.places IS NULL THEN
            ticket := pgslots._arrive(route, weight, caller_timeout, queue);
        ELSE
            PERFORM pgslots._erase_note(ticket);
            ticket.key := route.key;
            ticket.idle_timeout_ms := route.idle_timeout_ms;
            queue := ticket.asked;
        END IF;
        ticket := pgslots._wait(ticket, route, version, manner = 'slice');
        IF ticket.places IS NOT NULL THEN
            PERFORM pgslots._leave_ticket(ticket, for_session);
            RETURN NULL;
        END IF;
        keys := ticket.keys;
        route.key := ticket.key;
        route.idle_timeout_ms := ticket.idle_timeout_ms;
        waited := greatest(pgslots._now() - ticket.arrived, 1)::double precision;
    END IF;

    IF for_session AND keys <> '{}' THEN
        PERFORM pgslots._hold_for_session(pgslots._new_ticket(current_user, queue, route.queue_id, route.key, keys, false), route.idle_timeout_ms);
    ELSE
        done := pgslots._record(queue, route.queue_id, keys, route.key)
            AND (route.idle_timeout_ms IS NULL OR pgslots._shorten('idle_in_transaction_session_timeout', route.idle_timeout_ms, true) <> '');
    END IF;
    IF current_setting('pgslots.suspended', true) <> '' THEN
        PERFORM pgslots._restore_timeouts();
    END IF;
    RETURN CASE WHEN done THEN waited END;
END
$$;
