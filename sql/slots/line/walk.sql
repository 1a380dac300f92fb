-- One walk along a route: through each line's gate, and then for its slots. It ends in an admission, or on the bench.

-- What a waiter holds apart from gates and slots. Bench 1 says that someone has waited long, but on an earlier line's bench.
CREATE OR REPLACE FUNCTION pgslots._waiting_keys(waiter pgslots._waiter, route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys bigint[] := ARRAY[pgslots._key('weight', route.queue_id, waiter.weight), pgslots._key('arrived', 0, waiter.arrived)] || waiter.seats;
    line pgslots._line;
BEGIN
    IF route.key <> '' THEN
        keys := keys || pgslots._spell(route.key);
    END IF;
    IF waiter.places IS NOT NULL THEN
        FOREACH line IN ARRAY route.lines LOOP
            keys := keys || pgslots._key('bench', line.id, CASE WHEN line.id = ANY (waiter.benches) THEN 0 ELSE 1 END);
        END LOOP;
        keys := keys || waiter.places;
    END IF;
    RETURN keys;
END
$$;

-- The head's loop. It returns the line's keys, or NULL once it is time to stop or the route has changed. Nothing waits for
-- "any of N locks", so it sleeps between looks. Those who sit on the bench come before it, unless it is their first.
CREATE OR REPLACE FUNCTION pgslots._look(route pgslots._route, version text, line pgslots._line, weight integer, first_since bigint,
                                         until double precision)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    since  bigint := first_since;
    moment bigint;
    keys   bigint[];
    slept  boolean;
BEGIN
    LOOP
        keys := CASE WHEN first_since IS NOT NULL OR pgslots._nobody_sits(line.bench) THEN pgslots._gather(line, weight, '{}') END;
        EXIT WHEN keys IS NOT NULL;
        moment := pgslots._now();
        EXIT WHEN moment >= until;
        -- A twentieth of its time as the head, from 1 ms to 100 ms, because every key and queue can have a head.
        -- Longer where a look at every slot is itself costly. pg_sleep() rounds up to a millisecond.
        since := coalesce(since, moment);
        slept := pg_sleep((least((moment - since) / 20, 99, until - moment) + line.capacity / 100 + 0.5::float8) / 1000) IS NOT NULL;
        EXIT WHEN NOT slept OR NOT pgslots._still_stands(route, version);
    END LOOP;
    RETURN keys;
END
$$;

-- Gives the waiter a place on the bench of each of the route's first lines, and on no other. It holds the gates of those
-- where it had none, so places are in the gates' order.
CREATE OR REPLACE FUNCTION pgslots._sit(waiter pgslots._waiter, route pgslots._route, count integer) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    line  pgslots._line;
    place bigint;
BEGIN
    waiter.benches := coalesce(waiter.benches[1:count], '{}');
    waiter.places := coalesce(waiter.places[1:count], '{}');
    FOREACH line IN ARRAY route.lines[cardinality(waiter.places) + 1:count] LOOP
        LOOP
            place := pgslots._new_place(line.depth);
            EXIT WHEN pg_try_advisory_xact_lock(place);
        END LOOP;
        waiter.benches := waiter.benches || line.id;
        waiter.places := waiter.places || place;
    END LOOP;
    waiter.kept := pgslots._waiting_keys(waiter, route);
    RETURN waiter;
END
$$;

-- Returns the keys of an admission, or else the waiter as it now sits, or neither if it timed out at a gate. All that it
-- locks goes with its subtransaction, apart from what the keeper takes over.
CREATE OR REPLACE FUNCTION pgslots._walk(waiter pgslots._waiter, route pgslots._route, version text, until double precision)
RETURNS pgslots._outcome LANGUAGE plpgsql AS $$
DECLARE
    keeper    refcursor := pgslots._new_keeper();
    line      pgslots._line;
    step      integer := 0;
    has_place boolean;
    slots     bigint[];
    keys      bigint[];
    done      boolean;
BEGIN
    BEGIN
        IF waiter.kept IS NULL THEN
            waiter.seats := pgslots._take_seats(route);
            done := pgslots._lock_shared(pgslots._waiting_keys(waiter, route));
        END IF;
        FOREACH line IN ARRAY route.lines LOOP
            step := step + 1;
            has_place := coalesce(waiter.benches[step] = line.id, false);
            IF NOT has_place THEN
                -- In the first line those ahead came earlier, so the queue's timeout is the head's to watch, and a change
                -- of it reaches everyone.
                done := pgslots._lock_timeout_until(waiter.arrived + least(waiter.timeout, CASE WHEN step > 1 THEN route.queue_timeout_ms END)) <> '';
                done := pgslots._await(line.gate);
            END IF;
            -- One that has lost its room here must not go on blocking a later line.
            slots := pgslots._look(route, version, line, waiter.weight, CASE WHEN has_place THEN waiter.first_since END,
                                   CASE WHEN waiter.places[step + 1] IS NULL THEN until ELSE 0 END);
            EXIT WHEN slots IS NULL;
            keys := array_cat(keys, slots);
        END LOOP;

        keys := CASE WHEN slots IS NOT NULL THEN pgslots._confirm(route, version, waiter.weight, keys) END;
        IF keys IS NULL THEN
            waiter := pgslots._sit(waiter, route, step);
            waiter.keeper := keeper::text;
        END IF;
        done := pgslots._keep(keeper, coalesce(keys, waiter.kept)) AND done IS NOT false;
        RAISE SQLSTATE 'PS000';
    EXCEPTION
        WHEN SQLSTATE 'PS000' THEN
            IF keys IS NULL THEN
                RETURN ROW(NULL, NULL, waiter)::pgslots._outcome;
            END IF;
        WHEN lock_not_available THEN
            keys := NULL;
    END;
    CLOSE keeper;
    RETURN ROW(keys, route, NULL)::pgslots._outcome;
END
$$;
