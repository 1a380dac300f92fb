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

CREATE OR REPLACE FUNCTION pgslots._take_shared_seat(route pgslots._route) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seats integer := least(current_setting('max_connections')::integer / 2, 65535);
    seat  bigint := pgslots._take_any(pgslots._key('seat', 0, 1), seats, seats);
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
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        CONTINUE WHEN line.max_waiting < 0;
        seat := pgslots._take_any(pgslots._key('seat', line.id, 1), line.max_waiting, line.max_waiting);
        waiting := CASE WHEN seat IS NULL THEN line.max_waiting
                        WHEN pgslots._may_lack_a_seat(route, pgslots._now()) OR NOT pgslots._nobody_holds(pgslots._key('seat', line.id, 0))
                        THEN pgslots._count_waiters(line.id) END;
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
