-- The bench: numbered places, which keep the order of those who wait long. A sitter holds its place shared for as long as it
-- waits, and exclusively as well while it is present. It also holds a key for its row of 32 places, one for its section of
-- 1,024, and one for the whole bench, so that probes can skip what is empty. Nobody reads the lock table.

CREATE OR REPLACE FUNCTION pgslots._row_key(line_id integer, number integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('bench', line_id, 128 + number / 32);

CREATE OR REPLACE FUNCTION pgslots._section_key(line_id integer, number integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('bench', line_id, 1 + number / 1024);

-- A sitter that steps away holds a lease for the second in which it left.
CREATE OR REPLACE FUNCTION pgslots._lease(place bigint, seconds_ago integer) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._signal(place, pgslots._now() / 1000 - seconds_ago);

CREATE OR REPLACE FUNCTION pgslots._is_present(place bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN NOT pgslots._nobody_excludes(place);

-- Call it for one that is not present. One that has been away for three to four seconds holds nobody up. It keeps its place, should it come back.
CREATE OR REPLACE FUNCTION pgslots._is_absent(place bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    second bigint := pgslots._now() / 1000;
    lease  bigint;
BEGIN
    -- The oldest first, since a sitter takes a newer lease before it drops one. A new second would make this skip one.
    FOR seconds_ago IN REVERSE 3 .. 0 LOOP
        lease := pgslots._lease(place, seconds_ago);
        IF NOT pgslots._nobody_holds(lease) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN pgslots._now() / 1000 = second;
END
$$;

-- The same of a waiter that _sessions() has ranked in that line.
CREATE OR REPLACE FUNCTION pgslots._stays_away(line_id integer, rank bigint[]) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN rank[1] = 0 AND NOT pgslots._is_present(pgslots._key('place', line_id, rank[2]))
            THEN pgslots._is_absent(pgslots._key('place', line_id, rank[2])) ELSE false END;

-- The nearest taken place below that number, or 0.
CREATE OR REPLACE FUNCTION pgslots._number_before(line_id integer, below integer, counting_absent boolean) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    number integer := below - 1;
    place  bigint;
BEGIN
    WHILE number > 0 LOOP
        IF number % 1024 = 1023 AND pgslots._nobody_holds(pgslots._section_key(line_id, number)) THEN
            number := number - 1024;
        ELSIF number % 32 = 31 AND pgslots._nobody_holds(pgslots._row_key(line_id, number)) THEN
            number := number - 32;
        ELSE
            place := pgslots._key('place', line_id, number);
            IF NOT pgslots._nobody_holds(place) AND (counting_absent OR pgslots._is_present(place) OR NOT pgslots._is_absent(place)) THEN
                RETURN number;
            END IF;
            number := number - 1;
        END IF;
    END LOOP;
    RETURN 0;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._nobody_sits(line_id integer, bench bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_holds(bench) OR pgslots._number_before(line_id, 65536, false) = 0;

-- The gate first, since a waiter takes its place before it drops the gate.
CREATE OR REPLACE FUNCTION pgslots._is_empty(line pgslots._line) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_excludes(line.gate) AND pgslots._nobody_sits(line.id, line.bench);

-- Takes the place behind all that are below that number, or returns NULL if the bench ends there.
CREATE OR REPLACE FUNCTION pgslots._take_place(line_id integer, below integer) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    -- A try can fail because of another's probe.
    FOR number IN pgslots._number_before(line_id, below, true) + 1 .. least(below, 65535) LOOP
        IF pg_try_advisory_xact_lock(pgslots._key('place', line_id, number)) THEN
            RETURN pgslots._key('place', line_id, number);
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- Numbers rise for as long as the bench is never empty, so those in its upper half close up on those ahead.
CREATE OR REPLACE FUNCTION pgslots._should_close_up(place bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._number_of(place) > 32768
   AND pgslots._number_of(place) > pgslots._number_before(pgslots._line_of(place), pgslots._number_of(place), true) + 64;

-- Whether anyone sits five rows, which is well over a hundred places, from this one.
CREATE OR REPLACE FUNCTION pgslots._is_in_a_crowd(place bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    own_row bigint := pgslots._row_key(pgslots._line_of(place), pgslots._number_of(place));
BEGIN
    RETURN pgslots._number_of(place) >= 160 AND NOT pgslots._nobody_holds(own_row - 5) OR NOT pgslots._nobody_holds(own_row + 5);
END
$$;

-- A waiter that gives way is refused as soon as anyone waits for one of its locks. It holds this mark.
CREATE OR REPLACE FUNCTION pgslots._gives_way() RETURNS boolean
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.give_way', true), '')::boolean, false);

CREATE OR REPLACE FUNCTION pgslots._giving_way_mark() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(0, 2);

-- Says that a waiter was given a key, in a queue that has no use for one.
CREATE OR REPLACE FUNCTION pgslots._unused_key_mark(queue_id integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(queue_id, 4);

-- What every waiter holds, for the views. The mark of weight 1 is all that the express path probes. A paused database's
-- waiters do not hold up those of the others.
CREATE OR REPLACE FUNCTION pgslots._waiting_marks(config jsonb, route pgslots._route, weight integer, arrived bigint) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN CASE WHEN route.key <> '' THEN pgslots._spell(route.key)
            WHEN route.key IS NULL AND current_setting('pgslots.key', true) <> '' THEN ARRAY[pgslots._unused_key_mark(route.queue_id)] END
    || CASE WHEN pgslots._is_server_wide(config, route.queue_id) AND (route.lines[cardinality(route.lines)]).capacity > 0
            THEN ARRAY[pgslots._server_mark(route.queue_id, 0)] END
    || CASE WHEN pgslots._gives_way() THEN ARRAY[pgslots._giving_way_mark()] END
    || ARRAY[pgslots._key('weight', route.queue_id, 1), pgslots._key('weight', route.queue_id, weight), pgslots._key('arrived', 0, arrived)];

-- Whoever came before max_waiting was set or lowered may have no seat below it, and holds seat 0 to make newcomers count. A
-- standby learns of the change a little late.
CREATE OR REPLACE FUNCTION pgslots._may_lack_a_seat(route pgslots._route, arrived bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN arrived < route.bounded_at + 3000;

-- All that a sitter holds, apart from its presence.
CREATE OR REPLACE FUNCTION pgslots._sitting_keys(waiter pgslots._ticket, route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    keys  bigint[] := waiter.seats || pgslots._claim_keys(route.queue_id, waiter.rank);
    line  pgslots._line;
    place bigint;
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        place := waiter.places[line.depth + 1];
        IF place <> 0 THEN
            keys := keys || ARRAY[place, pgslots._row_key(line.id, pgslots._number_of(place)),
                                  pgslots._section_key(line.id, pgslots._number_of(place)), line.bench, pgslots._lease(place, 0)];
        END IF;
        IF pgslots._may_lack_a_seat(route, waiter.arrived) THEN
            keys := keys || pgslots._key('seat', line.id, 0);
        END IF;
    END LOOP;
    RETURN keys || pgslots._waiting_marks(pgslots._published(), route, waiter.weight, waiter.arrived);
END
$$;
