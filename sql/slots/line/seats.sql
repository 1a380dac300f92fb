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

CREATE OR REPLACE FUNCTION pgslots._take_seat(line_id integer, seats integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seat bigint;
BEGIN
    FOR turn IN 1 .. seats LOOP
        seat := pgslots._nth_try(pgslots._key('seat', line_id, 1), seats, turn);
        IF pg_try_advisory_xact_lock(seat) THEN
            RETURN seat;
        END IF;
    END LOOP;
    RETURN NULL;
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

CREATE OR REPLACE FUNCTION pgslots._take_shared_seat(route pgslots._route) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seats integer := least(current_setting('max_connections')::integer / 2, 65535);
    seat  bigint := pgslots._take_seat(0, seats);
BEGIN
    IF seat IS NULL OR current_setting('pgslots._counted', true) IS NULL AND pgslots._server_has_more_than(seats) THEN
        PERFORM pgslots._refuse(route, 'max_waiting', seats,
            format('queue "%s" is full: %s waiting in queues with no max_waiting, which share half of max_connections',
                   pgslots._queue_name(route.queue_id), seats),
            'Try again later, or raise the queue''s limit, or give it a max_waiting of its own.');
    END IF;
    RETURN seat;
END
$$;

-- Those who came before max_waiting was set or lowered may have no seat below it. They hold seat 0 once they have learnt of the
-- change, which on a standby is a little late. While there can be any, this counts the waiters. Otherwise it returns NULL.
CREATE OR REPLACE FUNCTION pgslots._count_if_some_lack_seats(route pgslots._route, line pgslots._line) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._now() > route.bounded_at + 3000 AND pgslots._nobody_holds(pgslots._key('seat', line.id, 0)) THEN
        RETURN NULL;
    END IF;
    RETURN pgslots._count_waiters(line.id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._take_seats(route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line    pgslots._line;
    seat    bigint;
    seats   bigint[];
    waiting integer;
    setting text;
    bounded boolean := false;
BEGIN
    FOREACH line IN ARRAY route.lines LOOP
        CONTINUE WHEN line.max_waiting < 0;
        seat := pgslots._take_seat(line.id, line.max_waiting);
        waiting := CASE WHEN seat IS NULL THEN line.max_waiting
                        WHEN route.bounded_at > 0 THEN pgslots._count_if_some_lack_seats(route, line) END;
        IF waiting >= line.max_waiting THEN
            setting := CASE WHEN line.depth = 0 THEN 'key_max_waiting' ELSE 'max_waiting' END;
            PERFORM pgslots._refuse(route, setting, waiting,
                format('%s is full: %s waiting, %s is %s', pgslots._describe(route, line), waiting, setting, line.max_waiting),
                format('Try again later, or raise the queue''s %s or its limit.', setting));
        END IF;
        seats := array_append(seats, seat);
        bounded := line.depth > 0;
    END LOOP;
    RETURN CASE WHEN bounded THEN seats ELSE array_append(seats, pgslots._take_shared_seat(route)) END;
END
$$;
