-- Taking slots without waiting.

-- Whether the slots held, ours included, fit the limit. Only holders from before a lowering can make this false.
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(queue_id integer, weight integer, rules jsonb)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former integer;
    held   integer := weight;
BEGIN
    FOREACH former IN ARRAY (rules ->> 'higher_limits')::integer[] LOOP
        CONTINUE WHEN pgslots._nobody_holds(pgslots._key('limit', queue_id, former));
        -- The list descends, so no slot above this one is held. Our own slots probe as free.
        FOR slot IN REVERSE former .. 1 LOOP
            CONTINUE WHEN pgslots._nobody_holds(pgslots._key('slot', queue_id, slot));
            held := held + 1;
            IF held > (rules -> 'limit')::integer THEN
                RETURN false;
            END IF;
        END LOOP;
        EXIT;
    END LOOP;
    RETURN true;
END
$$;

-- Takes the whole weight or nothing. Returns the keys now held, no keys when no limit is in force, or NULL when
-- there is no room. A holder that wants more passes the keys that it has.
CREATE OR REPLACE FUNCTION pgslots._take(queue_id integer, weight integer, own bigint[] DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    rules        jsonb;
    active_limit integer;
    start        integer;
    key          bigint;
    keys         bigint[];
BEGIN
    LOOP
        rules := pgslots._config() -> 'rules' -> queue_id::text;
        IF rules IS NULL THEN
            RETURN '{}'::bigint[];
        END IF;
        active_limit := (rules -> 'limit')::integer;
        -- Scattered, so that a half-full queue takes about two tries; random() would disturb the caller's seed.
        start := abs(hashint4(pg_backend_pid() + date_part('microseconds', clock_timestamp())::integer) / 2);
        BEGIN
            FOR slot IN start .. start + active_limit - 1 LOOP
                key := pgslots._key('slot', queue_id, slot % active_limit + 1);
                IF (CASE WHEN key = ANY (own) THEN false ELSE pg_try_advisory_xact_lock(key) END) THEN
                    keys := array_append(keys, key);
                    EXIT WHEN cardinality(keys) = weight;
                END IF;
            END LOOP;
            IF keys IS NULL THEN
                RETURN NULL;
            END IF;

            -- The locks come before the second look at the rules: whoever sees newer rules then sees these locks.
            keys := keys || ARRAY[pgslots._key('limit', queue_id, active_limit), pgslots._stamp('admitted')];
            IF cardinality(keys) = weight + 2 AND pg_try_advisory_xact_lock_shared(keys[weight + 1])
                    AND pgslots._refresh() THEN
                IF rules = pgslots._config() -> 'rules' -> queue_id::text
                        -- A holder from under another limit could not count its own slots: they probe as free.
                        AND (own IS NULL OR keys[weight + 1] = ANY (own))
                        AND (NOT rules ? 'higher_limits' OR pgslots._fits_beside_earlier_holders(
                                 queue_id, weight + coalesce(cardinality(own) - 2, 0), rules))
                        AND pg_try_advisory_xact_lock_shared(keys[weight + 2]) THEN
                    RETURN keys;
                END IF;
            END IF;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            keys := NULL;
        END;
        PERFORM pgslots._refresh();
        EXIT WHEN rules = pgslots._config() -> 'rules' -> queue_id::text;
    END LOOP;
    RETURN NULL;
END
$$;

-- Shows the caller in the views of a queue that is only observed. It takes no slot.
CREATE OR REPLACE FUNCTION pgslots._observe(queue_id integer, weight integer) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    keys bigint[] := ARRAY[pgslots._key('observed', queue_id, weight), pgslots._stamp('admitted')];
BEGIN
    RETURN CASE WHEN NOT pgslots._config() -> 'observed' ? queue_id::text THEN '{}'
                WHEN pg_try_advisory_xact_lock_shared(keys[1]) AND pg_try_advisory_xact_lock_shared(keys[2]) THEN keys
                ELSE '{}' END;
END
$$;
