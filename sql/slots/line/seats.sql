-- Joining a line: a waiter takes a seat in each line that has a max_waiting. If no queue on its route has one, it takes a
-- shared seat, in line 0.

-- How many others wait for a queue, its children included, or in a key's line. It reads the lock table.
CREATE OR REPLACE FUNCTION pgslots._count_waiters(line_id integer) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT count(*)::integer FROM pgslots._sessions() s
            WHERE NOT s.active AND s.pid <> pg_backend_pid()
              AND (line_id IN (s.queue_id, s.key_line) OR line_id = ((pgslots._queue_route(s.queue_id)).lines[2]).id));
END
$$;

-- Whether more than that many shared seats are taken on the whole server. Locks of different databases do not conflict, so
-- this has to count. Only a session's first wait does, since only new sessions use up connections.
CREATE OR REPLACE FUNCTION pgslots._server_has_more_than(seats integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    sessions integer;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    SELECT count(*) INTO sessions FROM pg_stat_get_backend_idset();
    PERFORM pg_stat_clear_snapshot();
    IF sessions > seats AND seats < (
            SELECT count(DISTINCT l.pid) FROM pg_lock_status() l
            WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.classid::bigint = pgslots._key('seat', 0, 0) >> 32 AND l.objid::bigint < 65536) THEN
        RETURN true;
    END IF;
    -- From now on this setting is empty rather than missing, whatever is rolled back.
    PERFORM set_config('pgslots._counted', '', true);
    RETURN false;
END
$$;

-- How many of so many seats the caller must leave to keys that have no waiter: half, and 16 at most. Callers of a key that come
-- together all find its line empty, so only the one that gets the mark counts as its first. The mark lasts until it is in line.
CREATE OR REPLACE FUNCTION pgslots._seats_to_leave(route pgslots._route, seats integer) RETURNS integer
LANGUAGE sql VOLATILE
RETURN CASE WHEN route.key IS NULL THEN 0
            WHEN pg_try_advisory_xact_lock(pgslots._signal((route.lines[1]).id, 5)) AND pgslots._is_empty(route.lines[1]) THEN 0
            ELSE least(seats / 2, 16) END;

-- NULL if there is none. It counts before too, so that a crowd that is being refused does not fill the last seats for a moment.
CREATE OR REPLACE FUNCTION pgslots._take_seat(line_id integer, seats integer, leaving integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    first bigint := pgslots._key('seat', line_id, 1);
    seat  bigint := CASE WHEN leaving = 0 OR pgslots._are_free(first, seats, leaving + 1) THEN pgslots._take_any(first, seats, seats) END;
BEGIN
    RETURN CASE WHEN leaving = 0 OR seat IS NOT NULL AND pgslots._are_free(first, seats, leaving + 1) THEN seat END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._describe_seats_left(leaving integer) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN leaving > 0 THEN format(', and the last %s are for keys that have no waiter', leaving) END;

CREATE OR REPLACE FUNCTION pgslots._take_shared_seat(route pgslots._route) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seats   integer := least(current_setting('max_connections')::integer / 2, 65535);
    leaving integer := pgslots._seats_to_leave(route, seats);
    seat    bigint := pgslots._take_seat(0, seats, leaving);
BEGIN
    IF seat IS NULL OR current_setting('pgslots._counted', true) IS NULL AND pgslots._server_has_more_than(seats - leaving) THEN
        PERFORM pgslots._refuse(route, 'max_waiting', seats - leaving,
            format('queue "%s" is full: %s waiting in queues with no max_waiting, which share half of max_connections%s',
                   pgslots._queue_name(route.queue_id), seats - leaving, pgslots._describe_seats_left(leaving)),
            'Try again later, or raise the queue''s limit, or give it a max_waiting of its own.');
    END IF;
    RETURN seat;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._take_seats(route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line    pgslots._line;
    seat    bigint;
    seats   bigint[];
    leaving integer;
    waiting integer;
    setting text;
    bounded boolean := false;
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        CONTINUE WHEN line.max_waiting < 0;
        leaving := CASE WHEN line.depth = 0 THEN 0 ELSE pgslots._seats_to_leave(route, line.max_waiting) END;
        seat := pgslots._take_seat(line.id, line.max_waiting, leaving);
        waiting := CASE WHEN seat IS NULL THEN line.max_waiting - leaving
                        WHEN pgslots._may_lack_a_seat(route, pgslots._now()) OR NOT pgslots._nobody_holds(pgslots._key('seat', line.id, 0))
                        THEN pgslots._count_waiters(line.id) END;
        IF waiting >= line.max_waiting - leaving THEN
            setting := CASE WHEN line.depth = 0 THEN 'key_max_waiting' ELSE 'max_waiting' END;
            PERFORM pgslots._refuse(route, setting, waiting,
                format('%s is full: %s waiting, %s is %s%s', pgslots._describe(route, line), waiting, setting, line.max_waiting,
                       pgslots._describe_seats_left(leaving)),
                format('Try again later, or raise the queue''s %s or its limit.', setting));
        END IF;
        seats := array_append(seats, seat);
        bounded := line.depth > 0;
    END LOOP;
    RETURN CASE WHEN bounded THEN seats ELSE array_append(seats, pgslots._take_shared_seat(route)) END;
END
$$;
