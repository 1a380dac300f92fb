-- Waiting: one spell after another, until the caller is admitted or refused.

-- Turns away whoever may not wait, and describes the rest.
CREATE OR REPLACE FUNCTION pgslots._arrive(route pgslots._route, weight integer, timeout double precision, asked text)
RETURNS pgslots._ticket LANGUAGE plpgsql AS $$
BEGIN
    IF route.rejecting IS NOT NULL THEN
        PERFORM pgslots._refuse(route, 'paused', NULL, format('queue "%s" is paused, and lets nobody wait', pgslots._queue_name(route.rejecting)),
                                'Try again after an administrator has resumed it.');
    ELSIF nullif(current_setting('pgslots.notify_position', true), '')::boolean THEN
        RAISE NOTICE 'waiting for queue "%" at position %', pgslots._queue_name(route.queue_id), pgslots._count_waiters((route.lines[1]).id) + 1;
    END IF;
    RETURN ROW(current_user, asked, route.queue_id, route.key, NULL, false, NULL, NULL,
               weight, pgslots._now(), timeout, NULL, '{0,0,0}', NULL, NULL, 0, false, route.idle_timeout_ms, NULL)::pgslots._ticket;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._raise_timeout(waiter pgslots._ticket, route pgslots._route) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ahead integer;
BEGIN
    -- Nobody behind should wait while we count.
    PERFORM pgslots._unlock(waiter);
    SELECT count(*) INTO ahead FROM pgslots._sessions() s
    WHERE NOT s.active AND s.queue_id = route.queue_id AND s.since <= waiter.arrived AND s.pid <> pg_backend_pid();
    PERFORM pgslots._refuse(route, 'timeout', ahead,
        format('timed out after %s ms waiting for %s, with %s still ahead', pgslots._now() - waiter.arrived, pgslots._describe_limits(route), ahead),
        'Try again later, or raise the limit or the timeout. pgslots.tickets shows who holds the slots.');
END
$$;

-- When a call of slot_wait() that began then should return. Each call costs the server something, so in a crowd they are long.
-- They end on a beat that differs for each session, so that those who came together do not return together.
CREATE OR REPLACE FUNCTION pgslots._slice_end(began bigint, places bigint[]) RETURNS bigint
LANGUAGE plpgsql STRICT AS $$
DECLARE
    long  integer := 19 * pgslots._patience();
    place bigint;
BEGIN
    FOREACH place IN ARRAY array_remove(places, 0::bigint) LOOP
        CONTINUE WHEN NOT pgslots._is_in_a_crowd(place);
        -- So does each look for a dead client.
        PERFORM set_config('client_connection_check_interval', '4s', true)
        WHERE current_setting('client_connection_check_interval') = '1s' AND current_setting('pgslots.suspended', true) <> '';
        RETURN began + long - (began + pg_backend_pid() * 7919::bigint) % long;
    END LOOP;
    RETURN began + 4 * pgslots._patience();
END
$$;

-- Leaves a waiter's ticket for its next call. One that stays away would keep its seat and perhaps its snapshot, so the server ends it.
CREATE OR REPLACE FUNCTION pgslots._leave_ticket(waiter pgslots._ticket, for_session boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    longest_absence CONSTANT integer := 15000;
BEGIN
    IF for_session THEN
        PERFORM pgslots._give_to_session(waiter, 'pgslots.admission', longest_absence,
                                         CASE WHEN current_setting('pgslots.hold_timeout', true) <> '' THEN longest_absence END);
    ELSE
        PERFORM pgslots._note(waiter, 'pgslots.admission', longest_absence, NULL);
    END IF;
END
$$;

-- Returns the waiter, admitted, or in slices also when a slice is over. The rules are as they were at that version.
CREATE OR REPLACE FUNCTION pgslots._wait(waiter pgslots._ticket, route pgslots._route, version text, in_slices boolean)
RETURNS pgslots._ticket LANGUAGE plpgsql AS $$
DECLARE
    began      bigint := CASE WHEN in_slices THEN pgslots._now() END;
    slice_ends bigint := pgslots._slice_end(began, waiter.places);
    -- An accused waiter first returns, since what the holder waits for may end with its transaction. If not, it is refused.
    may_return boolean := in_slices AND NOT waiter.accused;
BEGIN
    LOOP
        waiter := pgslots._spell_of_waiting(waiter, route, version, CASE WHEN waiter.accused THEN 0 ELSE
                                            least(waiter.arrived + least(waiter.timeout, route.queue_timeout_ms), slice_ends) END);
        EXIT WHEN waiter.places IS NULL;

        IF NOT pgslots._is_current(version) THEN
            version := pgslots._version(pgslots._published(), pgslots._enabled());
            route := pgslots._route_now(waiter.queue_id, waiter.key);
            waiter.key := route.key;
            waiter.idle_timeout_ms := route.idle_timeout_ms;
            CONTINUE WHEN route.lines IS NULL;
        END IF;
        IF pgslots._now() >= waiter.arrived + least(waiter.timeout, route.queue_timeout_ms) THEN
            PERFORM pgslots._raise_timeout(waiter, route);
        ELSIF waiter.weight > 1 THEN
            PERFORM pgslots._check_weight_fits(route, waiter.weight);
        END IF;
        IF waiter.accused AND NOT may_return THEN
            PERFORM pgslots._refuse_if_blocking(route);
            waiter.accused := false;
            may_return := in_slices;
        END IF;
        EXIT WHEN waiter.keys IS NOT NULL AND (waiter.accused OR pgslots._now() >= slice_ends);
        slice_ends := greatest(slice_ends, pgslots._slice_end(began, waiter.places));
    END LOOP;
    RETURN waiter;
END
$$;
