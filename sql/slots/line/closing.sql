-- "pgslots run --weight all" takes every slot of a queue with one lock, which closes its line: a closed line has no room,
-- whatever its limit, its keys or its governor. Its waiters wait as for any full queue. The closer's command has a pass.

-- Its closer holds it exclusively. Every closer also shares that of line 0.
CREATE OR REPLACE FUNCTION pgslots._closing_key(line_id integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(line_id, 7);

CREATE OR REPLACE FUNCTION pgslots._is_open(line_id integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_excludes(pgslots._closing_key(line_id));

CREATE OR REPLACE FUNCTION pgslots._each_is_open(route pgslots._route) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN route.lines IS NULL OR pgslots._is_open(route.queue_id)
       AND ((route.lines[cardinality(route.lines)]).depth < 2 OR pgslots._is_open((route.lines[cardinality(route.lines)]).id));
END
$$;

-- An admission asks this last, so a closer that it misses sees its locks. Nearly always there is none, which one probe shows.
CREATE OR REPLACE FUNCTION pgslots._all_are_open(route pgslots._route) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_holds(pgslots._closing_key(0)) OR pgslots._each_is_open(route);

CREATE OR REPLACE FUNCTION pgslots._pass_key(line_id integer, closer_pid integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(pgslots._closing_key(line_id), closer_pid);

-- A pass names a closer, and is good for as long as that one keeps a line of the route closed. A pooler passes on only the
-- application's name, and some programs set that themselves, so it can be in either setting.
CREATE OR REPLACE FUNCTION pgslots._has_pass(route pgslots._route) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._all_are_open(route) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (
        SELECT FROM unnest(route.lines) line,
                    regexp_matches(concat(current_setting('pgslots.pass', true), ' ', current_setting('application_name')) COLLATE "C",
                                   'pgslots-run-([0-9]{1,9})', 'g') pass
        WHERE NOT pgslots._nobody_excludes(pgslots._pass_key(line.id, pass[1]::integer)));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._try_exclusively(key bigint, for_session boolean) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN for_session THEN pg_try_advisory_lock(key) ELSE pg_try_advisory_xact_lock(key) END;

-- False if another has closed it. The views show the closer as a holder of every slot, and its mark of weight 1 turns callers
-- away from the express path.
CREATE OR REPLACE FUNCTION pgslots._close(route pgslots._route, for_session boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    slots integer := (SELECT min(l.capacity) FROM unnest(route.lines) l WHERE l.capacity > 0);
BEGIN
    IF NOT pgslots._try_exclusively(pgslots._closing_key(route.queue_id), for_session) THEN
        RETURN false;
    END IF;
    PERFORM CASE WHEN for_session THEN pg_advisory_lock_shared(key) ELSE pg_advisory_xact_lock_shared(key) END
    FROM unnest(ARRAY[pgslots._stamp('admitted'), pgslots._closing_key(0), pgslots._key('weight', route.queue_id, 1),
                      pgslots._key('weight', route.queue_id, coalesce(slots, 1))]) key;
    RETURN pgslots._try_exclusively(pgslots._pass_key(route.queue_id, pg_backend_pid()), for_session);
END
$$;

-- One step towards having a queue alone, to be repeated while it gives 'waiting'. It then gives 'admitted', 'unlimited' if
-- the queue makes nobody wait, or 'passed' if the caller has a pass already. Only the end of the session, or else of the
-- transaction, gives the queue up, also after an error.
CREATE OR REPLACE FUNCTION pgslots._hold_all(queue text, timeout interval, for_session boolean) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    closed  integer := nullif(current_setting('pgslots._closed', true), '')::integer;
    arrived bigint := coalesce(nullif(current_setting('pgslots._closing_since', true), '')::bigint, pgslots._now());
    route   pgslots._route;
    line    pgslots._line;
    others  integer;
BEGIN
    PERFORM pgslots._refresh(), set_config('pgslots._closing_since', arrived::text, NOT for_session);
    route := CASE WHEN closed IS NULL THEN pgslots._route_of(coalesce(queue, nullif(current_setting('pgslots.queue', true), '')))
                  ELSE pgslots._queue_route(closed) END;
    IF route.lines IS NULL THEN
        RETURN 'unlimited';
    ELSIF closed IS NULL AND pgslots._has_pass(route) THEN
        RETURN 'passed';
    ELSIF closed IS NULL AND pgslots._close(route, for_session) THEN
        closed := set_config('pgslots._closed', route.queue_id::text, NOT for_session)::integer;
    END IF;

    line := route.lines[1];
    SELECT count(*) INTO others FROM pgslots._sessions() s
    WHERE s.active AND route.queue_id IN (s.queue_id, s.parent_id) AND s.pid IS DISTINCT FROM pg_backend_pid();
    -- A caller that was on the express path before the mark went up has the limit's key by now, or cannot get it.
    IF closed IS NOT NULL AND others = 0 AND (line.capacity <= 0 OR pgslots._try_exclusively(line.limit_key, for_session)) THEN
        RETURN 'admitted';
    ELSIF pgslots._now() >= arrived + least(pgslots._milliseconds('timeout', timeout), pgslots._setting_ms('pgslots.queue_timeout'), route.queue_timeout_ms) THEN
        PERFORM pgslots._refuse(route, 'timeout', others,
            format('timed out after %s ms waiting for every slot of %s, with %s still holding', pgslots._now() - arrived, pgslots._describe_limits(route), others),
            'Try again later, or raise the timeout. pgslots.tickets shows who holds the slots.');
    END IF;
    RETURN 'waiting';
END
$$;
