-- Waiting: walks and spells on the bench, until the caller is admitted or refused.

-- Turns away whoever may not wait, and describes the rest.
CREATE OR REPLACE FUNCTION pgslots._arrive(route pgslots._route, asked text, weight integer, timeout double precision, for_session boolean)
RETURNS pgslots._waiter LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._needs_checking() OR route.rejecting IS NOT NULL OR current_setting('pgslots.notify_position', true) <> '' THEN
        IF pgslots._needs_checking() THEN
            PERFORM pgslots._check_may_wait(route, for_session);
        END IF;
        IF route.rejecting IS NOT NULL THEN
            PERFORM pgslots._refuse(route, 'paused', NULL, format('queue "%s" is paused, and lets nobody wait', pgslots._queue_name(route.rejecting)),
                                    'Try again after an administrator has resumed it.');
        END IF;
        IF nullif(current_setting('pgslots.notify_position', true), '')::boolean THEN
            RAISE NOTICE 'waiting for queue "%" at position %', pgslots._queue_name(route.queue_id),
                cardinality(pgslots._arrivals((route.lines[1]).id)) + 1;
        END IF;
    END IF;
    RETURN ROW(asked, route.queue_id, route.key, weight, pgslots._now(), timeout,
               NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL)::pgslots._waiter;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._time_out(waiter pgslots._waiter, route pgslots._route) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ahead integer;
BEGIN
    -- Nobody behind should wait while we count.
    PERFORM pgslots._dismiss(waiter.keeper::refcursor);
    SELECT count(*) INTO ahead FROM pgslots._sessions() s
    WHERE NOT s.active AND s.queue_id = route.queue_id AND s.since <= waiter.arrived AND s.pid <> pg_backend_pid();
    PERFORM pgslots._refuse(route, 'timeout', ahead,
        format('timed out after %s ms waiting for %s, with %s still ahead', pgslots._now() - waiter.arrived, pgslots._describe_limits(route), ahead),
        'Try again later, or raise the limit or the timeout. pgslots.tickets shows who holds the slots.');
END
$$;

-- A waiter keeps the places that lie on its route from the start, so that all hold their lines in one order.
CREATE OR REPLACE FUNCTION pgslots._follow_route(waiter pgslots._waiter, route pgslots._route) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    former refcursor := waiter.keeper::refcursor;
    count  integer := 0;
BEGIN
    WHILE waiter.benches[count + 1] = (route.lines[count + 1]).id LOOP
        count := count + 1;
    END LOOP;
    waiter.key := route.key;
    IF count < cardinality(waiter.benches) THEN
        waiter.seats := ARRAY(SELECT s FROM unnest(waiter.seats) s WHERE pgslots._line_of(s) IN (SELECT 0 UNION ALL SELECT l.id FROM unnest(route.lines) l));
        waiter := pgslots._sit(waiter, route, count);
        waiter.keeper := pgslots._new_keeper()::text;
        PERFORM pgslots._keep(waiter.keeper::refcursor, waiter.kept), pgslots._dismiss(former);
    END IF;
    RETURN waiter;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._sits_in_former_parent(waiter pgslots._waiter, route pgslots._route) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN pgslots._depth_of(waiter.places[cardinality(waiter.places)]) = 2
   AND waiter.benches[cardinality(waiter.benches)] <> (route.lines[cardinality(route.lines)]).id;

-- Takes over from a walk that ended without an admission.
CREATE OR REPLACE FUNCTION pgslots._settle(waiter pgslots._waiter, seated pgslots._waiter, route pgslots._route) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
BEGIN
    IF seated.kept IS NULL THEN
        PERFORM pgslots._time_out(waiter, route);
    END IF;
    PERFORM pgslots._dismiss(waiter.keeper::refcursor),
            set_config('pgslots._ahead', CASE WHEN seated.places <@ waiter.places THEN '' ELSE 'unknown' END, true);
    seated.first_since := CASE WHEN seated.places = waiter.places THEN waiter.first_since END;
    RETURN seated;
END
$$;

-- When the slice that ends in the waiter's next break began, or NULL. It takes no break unless it has something to look after,
-- because a lock timeout swallows a cancel or a statement timeout that comes in the same instant. It has where those ahead
-- would not time out first: past its first line, and in a parent behind the children's waiters.
CREATE OR REPLACE FUNCTION pgslots._break_from(waiter pgslots._waiter) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(waiter.benches) > 1 OR pgslots._delays_safe_snapshots()
            OR EXISTS (SELECT FROM string_to_table(current_setting('pgslots._ahead'), ',') p WHERE pgslots._depth_of(p::bigint) = 2) THEN
        RETURN pgslots._now();
    END IF;
    RETURN NULL;
END
$$;

-- What a statement that has waited since then checks at each break.
CREATE OR REPLACE FUNCTION pgslots._look_after(route pgslots._route, since bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    allowed double precision := date_part('epoch', current_setting('statement_timeout')::interval) * 1000;
BEGIN
    IF allowed > 0 AND pgslots._now() > since + allowed + 100 THEN
        RAISE EXCEPTION 'canceling statement due to statement timeout' USING ERRCODE = '57014';
    END IF;
    IF pgslots._delays_safe_snapshots() THEN
        PERFORM pgslots._check_safe_snapshots(route);
    END IF;
END
$$;

-- Returns the keys of the admission, with the route that they belong to. In slices, it steps away every few seconds, and
-- returns NULL. A waiter that has come back passes no route.
CREATE OR REPLACE FUNCTION pgslots._wait(waiter pgslots._waiter, route pgslots._route, version text, in_slices boolean, for_session boolean)
RETURNS pgslots._outcome LANGUAGE plpgsql AS $$
DECLARE
    since    bigint := pgslots._now();
    deadline double precision;
    outcome  pgslots._outcome;
BEGIN
    LOOP
        IF waiter.kept IS NOT NULL AND pgslots._refresh() THEN
            version := pgslots._version(pgslots._published(), pgslots._enabled());
            route := pgslots._route_now(waiter.queue_id, waiter.key);
            IF route.lines IS NULL THEN
                outcome := ROW(pgslots._pass_freely(route, version, waiter.weight), route, NULL)::pgslots._outcome;
                EXIT WHEN outcome.keys IS NOT NULL;
                CONTINUE;
            END IF;
        END IF;
        deadline := waiter.arrived + least(waiter.timeout, route.queue_timeout_ms);

        IF waiter.kept IS NOT NULL THEN
            IF pgslots._now() >= deadline THEN
                PERFORM pgslots._time_out(waiter, route);
            ELSIF pgslots._sits_in_former_parent(waiter, route) THEN
                waiter.horizon := pgslots._note_those_ahead('{}');
            ELSIF current_setting('pgslots._ahead') = 'unknown' THEN
                waiter.horizon := pgslots._note_those_ahead(pgslots._survey(waiter, route, for_session));
            END IF;
            IF NOT in_slices OR pgslots._delays_safe_snapshots() THEN
                PERFORM pgslots._look_after(route, since);
            END IF;
            IF current_setting('pgslots._ahead') <> '' THEN
                CONTINUE WHEN pgslots._await_turn(waiter, deadline, CASE WHEN in_slices THEN since ELSE pgslots._break_from(waiter) END)
                           OR NOT in_slices OR pgslots._now() >= deadline;
                waiter.deadline := deadline;
                waiter.version := version;
                RETURN pgslots._step_away(waiter, for_session);
            END IF;
            -- Those ahead may have gone because the limit rose during the survey.
            IF waiter.weight > 1 AND pgslots._still_stands(route, version) THEN
                PERFORM pgslots._check_weight_fits(route, waiter.weight);
            END IF;
            waiter := pgslots._follow_route(waiter, route);
            waiter.first_since := coalesce(waiter.first_since, pgslots._now());
        END IF;

        outcome := pgslots._walk(waiter, route, version,
                                 least(deadline, CASE WHEN in_slices THEN since ELSE pgslots._now() END + pgslots._patience()));
        EXIT WHEN outcome.keys IS NOT NULL;
        waiter := pgslots._settle(waiter, outcome.seated, route);
        IF in_slices AND pgslots._now() >= since + pgslots._patience() AND (pgslots._now() >= deadline) IS NOT TRUE THEN
            RETURN pgslots._step_away(waiter, for_session);
        END IF;
    END LOOP;
    IF waiter.keeper IS NOT NULL THEN
        PERFORM pgslots._dismiss(waiter.keeper::refcursor);
    END IF;
    RETURN outcome;
END
$$;
