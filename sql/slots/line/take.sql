-- Taking slots. A newcomer and a waiter take them in one way: _gather() in each line, then _confirm().
-- This is the path of a free slot, so it assigns or tests calls that it would otherwise PERFORM. Each PERFORM starts the executor.

-- Tries each slot of the line, and returns the keys that make up the weight. After NULL, the caller may hold part of
-- them. A holder that wants more passes the slots that it has.
CREATE OR REPLACE FUNCTION pgslots._gather(line pgslots._line, weight integer, own bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    slot bigint;
    keys bigint[] := own;
BEGIN
    FOR turn IN 1 .. line.capacity LOOP
        slot := pgslots._nth_try(line.first_slot, line.capacity, turn);
        CONTINUE WHEN CASE WHEN slot = ANY (own) THEN true ELSE NOT pg_try_advisory_xact_lock(slot) END;
        keys := array_append(keys, slot);
        CONTINUE WHEN cardinality(keys) < weight;
        RETURN CASE WHEN pg_try_advisory_xact_lock_shared(line.limit_key)
                         AND (line.higher_limits IS NULL OR pgslots._fits_beside_earlier_holders(line, weight))
                    THEN array_append(keys, line.limit_key) END;
    END LOOP;
    RETURN CASE WHEN line.capacity < 0 THEN own END;
END
$$;

-- The keys that tell the views whose ticket this is, where its slots alone would not.
CREATE OR REPLACE FUNCTION pgslots._marks(route pgslots._route, weight integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys     bigint[] := ARRAY[pgslots._key('weight', route.queue_id, weight)];
    observed integer;
BEGIN
    IF route.observed IS NOT NULL THEN
        FOREACH observed IN ARRAY route.observed LOOP
            keys := array_append(keys, pgslots._key('observed', observed, weight));
        END LOOP;
    END IF;
    RETURN CASE WHEN route.key <> '' THEN array_cat(keys, pgslots._spell(route.key)) ELSE keys END;
END
$$;

-- Takes in others' changes, and says whether the rules still have that version.
CREATE OR REPLACE FUNCTION pgslots._is_current(version text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- Two statements, so that the second is planned anew if the first finds a change.
    IF pgslots._refresh() THEN
        RETURN version = pgslots._version(pgslots._published(), pgslots._enabled());
    END IF;
    RETURN false;
END
$$;

-- Makes the gathered keys an admission, or returns NULL. The locks come before this second look at the rules: whoever
-- sees newer rules then sees these locks.
CREATE OR REPLACE FUNCTION pgslots._confirm(route pgslots._route, version text, weight integer, keys bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    stamp bigint := pgslots._stamp('admitted');
    marks bigint[];
    -- Before the next statement, so that it is planned anew if this one finds a change.
    done  boolean := pgslots._refresh();
BEGIN
    IF version <> pgslots._version(pgslots._published(), pgslots._enabled()) THEN
        RETURN NULL;
    ELSIF cardinality(route.lines) > 1 OR route.observed IS NOT NULL THEN
        marks := pgslots._marks(route, weight);
        done := pgslots._lock_shared(marks);
        keys := array_cat(keys, marks);
    END IF;
    RETURN CASE WHEN done AND pg_try_advisory_xact_lock_shared(stamp) AND pgslots._all_are_open(route) THEN array_append(keys, stamp) END;
END
$$;

-- The keys of an admission on the whole route. After NULL, the caller must roll back what it may hold.
CREATE OR REPLACE FUNCTION pgslots._gather_all(route pgslots._route, version text, weight integer, own bigint[], waited bigint)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    line  pgslots._line;
    slots bigint[];
    keys  bigint[];
BEGIN
    IF route.lines IS NULL THEN
        RETURN CASE WHEN route.observed IS NULL THEN '{}' ELSE pgslots._confirm(route, version, weight, NULL) END;
    END IF;
    FOREACH line IN ARRAY route.lines LOOP
        slots := pgslots._gather(line, weight, CASE WHEN own IS NULL THEN '{}' ELSE pgslots._slots_among(own, line.id) END);
        IF slots IS NULL THEN
            RETURN NULL;
        END IF;
        keys := array_cat(keys, slots);
    END LOOP;
    IF pgslots._is_server_wide(pgslots._published(), route.queue_id) THEN
        keys := array_append(keys, pgslots._server_mark(route.queue_id, weight));
        PERFORM pg_advisory_xact_lock_shared(keys[cardinality(keys)]);
        IF pgslots._distance_on_the_server(line, weight) > 0 THEN
            RETURN NULL;
        END IF;
    ELSIF route.key IS NOT NULL THEN
        line := route.lines[2];
        IF NOT pgslots._is_within_share(route, line, weight, own, waited) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN pgslots._confirm(route, version, weight, keys);
END
$$;

-- Takes the whole weight in every line, if nobody waits in any. Otherwise it takes nothing, and returns NULL.
CREATE OR REPLACE FUNCTION pgslots._take(route pgslots._route, version text, weight integer, own bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line pgslots._line;
    keys bigint[];
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        IF NOT pgslots._is_empty(line) THEN
            RETURN NULL;
        END IF;
    END LOOP;
    BEGIN
        keys := pgslots._gather_all(route, version, weight, own, -1);
        IF keys IS NOT NULL THEN
            RETURN keys;
        END IF;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        RETURN NULL;
    END;
END
$$;

-- Whether a holder's keys are those of today's limits. One from under other limits could not count its own slots, which
-- probe as free, and so may not take more.
CREATE OR REPLACE FUNCTION pgslots._was_admitted_under(route pgslots._route, keys bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line pgslots._line;
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        IF line.capacity >= 0 AND line.limit_key <> ALL (keys) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN route.lines IS NOT NULL;
END
$$;
