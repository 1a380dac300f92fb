-- Sitting on a bench. The setting pgslots._ahead lists the places that were ahead of the waiter's, the youngest first.
-- It is 'unknown' until the waiter has looked.

-- Reads the lock table, once for each new place. It returns the older places on that bench, and refuses a waiter that
-- holds a lock which a holder could need.
CREATE OR REPLACE FUNCTION pgslots._survey(waiter pgslots._waiter, route pgslots._route, for_session boolean) RETURNS bigint[]
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    line_id integer := waiter.benches[cardinality(waiter.benches)];
    own     bigint := waiter.places[cardinality(waiter.places)];
    me      integer := pg_backend_pid();
    bench   bigint := pgslots._key('bench', line_id, 0);
    mark    bigint := pgslots._key('weight', line_id, 0);
    ahead   bigint[];
    hazard  text;
BEGIN
    WITH locks AS (
        -- OFFSET 0 has each key worked out once.
        SELECT l.pid, l.locktype, l.relation, l.mode, l.key FROM pgslots._locks() l
        WHERE l.granted AND (l.pid = me OR l.mode = 'ShareLock') OFFSET 0
    ), sessions AS (
        SELECT l.pid <> me AND bool_or(l.key = bench) AS sits,
               -- A place tells its line only by its depth, which is 1 if the sitter has marked this line as its queue.
               CASE WHEN pgslots._is_line_of_key(line_id) THEN max(l.key) FILTER (WHERE pgslots._is_place(l.key, 0))
                    WHEN bool_or(l.key BETWEEN mark AND mark + 65535) THEN max(l.key) FILTER (WHERE pgslots._is_place(l.key, 1))
                    ELSE max(l.key) FILTER (WHERE pgslots._is_place(l.key, 2)) END AS place,
               max(pgslots._hazard(l.locktype, l.relation, l.mode, l.key, for_session))
                   FILTER (WHERE l.pid = me AND (l.key = ANY (waiter.kept)) IS NOT TRUE) AS hazard
        FROM locks l GROUP BY l.pid
    )
    SELECT array_agg(s.place ORDER BY pgslots._seniority(s.place, own)) FILTER (WHERE s.sits AND pgslots._seniority(s.place, own) > 0),
           max(s.hazard)
    INTO ahead, hazard FROM sessions s;
    PERFORM pgslots._refuse_hazard(route, hazard);
    RETURN coalesce(ahead, '{}');
END
$$;

-- A waiter with this many ahead of it is far back. Tests lower it.
CREATE OR REPLACE FUNCTION pgslots._crowd() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 100;

-- In milliseconds. Breaks cost the server something, so in a crowd they are rare.
CREATE OR REPLACE FUNCTION pgslots._slice(crowded boolean) RETURNS integer
LANGUAGE sql STABLE
RETURN pgslots._patience() * CASE WHEN crowded THEN 11 ELSE 2 END;

-- Returns the waiter's horizon.
CREATE OR REPLACE FUNCTION pgslots._note_those_ahead(places bigint[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('pgslots._ahead', array_to_string(places, ','), true);
    RETURN places[pgslots._crowd()];
END
$$;

-- Blocks until the place is given up, or until that time. It says which. Meanwhile it holds the other key, if there is one.
CREATE OR REPLACE FUNCTION pgslots._await_place(place bigint, until double precision, other bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A timeout that comes with the grant is raised at the next statement, which must be in this block too.
    IF concat(pg_advisory_xact_lock_shared(other), pgslots._lock_timeout_until(until)) <> '' THEN
        RETURN pgslots._await(place) AND pgslots._undo();
    END IF;
    RETURN false;
EXCEPTION
    WHEN SQLSTATE 'PS000' THEN RETURN true;
    WHEN lock_not_available THEN RETURN false;
END
$$;

-- Waits for those ahead to go, or until the deadline, or for one slice of time from sliced_from. It says whether the waiter is
-- now the first on its bench. Those far back hold seat 0, which tells the others that there is a crowd.
CREATE OR REPLACE FUNCTION pgslots._await_turn(waiter pgslots._waiter, deadline double precision, sliced_from bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    crowd    bigint := pgslots._key('seat', waiter.queue_id, 0);
    far_back boolean := waiter.horizon IS NOT NULL AND NOT pgslots._nobody_holds(waiter.horizon);
    until    double precision := least(deadline, sliced_from + pgslots._slice(far_back OR NOT pgslots._nobody_sits(crowd)));
    ahead    text := current_setting('pgslots._ahead');
    place    bigint;
    rest     bigint[];
BEGIN
    WHILE ahead <> '' LOOP
        IF NOT pgslots._await_place(split_part(ahead, ',', 1)::bigint, until, CASE WHEN far_back THEN crowd END) THEN
            RETURN false;
        END IF;
        -- The youngest has gone. Usually it was admitted, and so were all before it.
        rest := '{}';
        FOREACH place IN ARRAY string_to_array(ahead, ',')::bigint[] LOOP
            CONTINUE WHEN cardinality(rest) = 0 AND pgslots._nobody_holds(place);
            rest := array_append(rest, place);
        END LOOP;
        ahead := set_config('pgslots._ahead', array_to_string(rest, ','), true);
    END LOOP;
    RETURN true;
END
$$;
