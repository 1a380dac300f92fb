-- Taking slots without waiting.

-- Locks the key of a limit, takes in catalog changes, and gives the stamp for an admission.
CREATE OR REPLACE FUNCTION pgslots._announce(limit_key bigint) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_xact_lock_shared(limit_key) AND pgslots._refresh() THEN pgslots._stamp('admitted') END;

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

-- Tries the slots in turn from first_slot, and returns the keys of an admission, of which the stamp is yet to be
-- locked. After NULL, the caller may hold part of them. A holder that wants more passes the keys that it has.
CREATE OR REPLACE FUNCTION pgslots._gather(queue_id integer, weight integer, rules jsonb, first_slot integer, own bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    active_limit integer := (rules -> 'limit')::integer;
    key          bigint;
    keys         bigint[];
BEGIN
    FOR turn IN first_slot - 1 .. first_slot + active_limit - 2 LOOP
        key := pgslots._key('slot', queue_id, turn % active_limit + 1);
        CONTINUE WHEN CASE WHEN key = ANY (own) THEN true ELSE NOT pg_try_advisory_xact_lock(key) END;
        keys := keys || key;
        CONTINUE WHEN cardinality(keys) < weight;

        -- The locks come before the second look at the rules: whoever sees newer rules then sees these locks.
        key := pgslots._key('limit', queue_id, active_limit);
        keys := keys || ARRAY[key, pgslots._announce(key)];
        RETURN CASE WHEN keys[weight + 2] IS NOT NULL AND rules = pgslots._config() -> 'rules' -> queue_id::text
                         -- A holder from under another limit could not count its own slots: they probe as free.
                         AND (own IS NULL OR key = ANY (own))
                         AND (NOT rules ? 'higher_limits' OR pgslots._fits_beside_earlier_holders(
                                  queue_id, weight + coalesce(cardinality(own) - 2, 0), rules))
                    THEN keys END;
    END LOOP;
    RETURN NULL;
END
$$;

-- Takes the whole weight or nothing. Returns the keys now held, no keys when no limit is in force, or NULL when
-- there is no room.
CREATE OR REPLACE FUNCTION pgslots._take(queue_id integer, weight integer, own bigint[] DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    rules jsonb;
    keys  bigint[];
BEGIN
    LOOP
        rules := pgslots._config() -> 'rules' -> queue_id::text;
        IF rules IS NULL THEN
            RETURN '{}'::bigint[];
        END IF;
        BEGIN
            -- Scattered, so that a half-full queue takes about two tries; random() would disturb the caller's seed.
            keys := pgslots._gather(queue_id, weight, rules,
                1 + abs(hashint4(pg_backend_pid() + date_part('microseconds', clock_timestamp())::integer) / 2), own);
            IF pg_try_advisory_xact_lock_shared(keys[weight + 2]) THEN
                RETURN keys;
            END IF;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            PERFORM pgslots._refresh();
        END;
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
