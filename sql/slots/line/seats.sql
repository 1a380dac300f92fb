-- Joining a line: a waiter takes a seat in each line that has a max_waiting.

-- When each of the others arrived who wait for a queue, its children included, or in a key's line. It reads the lock table.
CREATE OR REPLACE FUNCTION pgslots._arrivals(line_id integer) RETURNS bigint[]
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT s.since FROM pgslots._sessions() s
                 WHERE NOT s.active AND s.pid <> pg_backend_pid()
                   AND (line_id IN (s.queue_id, s.key_line) OR line_id = ((pgslots._queue_route(s.queue_id)).lines[2]).id));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._take_seat(line pgslots._line) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seat bigint;
BEGIN
    FOR turn IN 1 .. line.max_waiting LOOP
        seat := pgslots._nth_try(pgslots._key('seat', line.id, 1), line.max_waiting, turn);
        IF pg_try_advisory_xact_lock(seat) THEN
            RETURN seat;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- Those who came before max_waiting was set or lowered may have no seat below it. While there can be any, which is just after
-- the change or on a bench, this counts the waiters. Otherwise the seats are exact, and it returns NULL.
CREATE OR REPLACE FUNCTION pgslots._count_if_some_lack_seats(route pgslots._route, line pgslots._line) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    -- A standby learns of the change a little late.
    doubtful_until bigint := route.bounded_at + 3000;
    memo           text := 'pgslots._all_seated_' || line.depth::text;
    settled        text := concat(line.id, '/', route.bounded_at);
    arrivals       bigint[];
BEGIN
    IF pgslots._now() > doubtful_until AND (current_setting(memo, true) = settled
            OR pgslots._nobody_sits(line.bench) AND pgslots._nobody_sits(pgslots._key('bench', line.id, 1))) THEN
        RETURN NULL;
    END IF;
    arrivals := pgslots._arrivals(line.id);
    IF doubtful_until < ALL (arrivals || pgslots._now()) THEN
        PERFORM set_config(memo, settled, false);
    END IF;
    RETURN cardinality(arrivals);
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
BEGIN
    FOREACH line IN ARRAY route.lines LOOP
        CONTINUE WHEN line.max_waiting < 0;
        seat := pgslots._take_seat(line);
        waiting := CASE WHEN seat IS NULL THEN line.max_waiting
                        WHEN route.bounded_at > 0 THEN pgslots._count_if_some_lack_seats(route, line) END;
        IF waiting >= line.max_waiting THEN
            setting := CASE WHEN line.depth = 0 THEN 'key_max_waiting' ELSE 'max_waiting' END;
            PERFORM pgslots._refuse(route, setting, waiting,
                format('%s is full: %s waiting, %s is %s', pgslots._describe(route, line), waiting, setting, line.max_waiting),
                format('Try again later, or raise the queue''s %s or its limit.', setting));
        END IF;
        seats := array_append(seats, seat);
    END LOOP;
    RETURN seats;
END
$$;
