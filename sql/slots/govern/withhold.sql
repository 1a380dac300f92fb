-- A governor lowers a queue's limit by holding some of its slots for its session. That writes nothing, and ends with the
-- session. Beside the slots it holds two numbers of the queue's gate: 1, which makes it the only governor, and 2 + the limit
-- that it allows, for the views. Only the governor's own connection calls these functions, and it disconnects after any error.

CREATE OR REPLACE FUNCTION pgslots._office_key(queue_id integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('gate', queue_id, 1);

CREATE OR REPLACE FUNCTION pgslots._allowance_key(queue_id integer, allowed integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('gate', queue_id, 2 + allowed);

CREATE OR REPLACE FUNCTION pgslots._allowed_by(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN pgslots._kind_of(key) = 'gate' AND pgslots._number_of(key) >= 2 THEN pgslots._number_of(key) - 2 END;

-- Says whether the session is now the queue's governor.
CREATE OR REPLACE FUNCTION pgslots._take_office(queue_id integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_try_advisory_lock(pgslots._office_key(queue_id));

-- Replaces the former mark, if there was one.
CREATE OR REPLACE FUNCTION pgslots._announce(queue_id integer, allowed integer, former integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_lock_shared(pgslots._allowance_key(queue_id, allowed));
    PERFORM pg_advisory_unlock_shared(pgslots._allowance_key(queue_id, former));
END
$$;

-- Stands in the lock manager's line for a slot, which makes others' tries fail. It says whether the session got it.
CREATE OR REPLACE FUNCTION pgslots._await_slot(slot bigint, milliseconds integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', milliseconds::text, true);
    PERFORM pg_advisory_lock_shared(slot);
    PERFORM set_config('lock_timeout', '0', true);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    -- The timeout may have come with the grant.
    RETURN pgslots._unlock_for_session(ARRAY[slot]) AND pg_try_advisory_lock_shared(slot);
END
$$;

-- Works for up to that many milliseconds towards holding all but `allowed` of the slots alone. held has a flag for each slot
-- that the session holds. While more than `allowed` are in use it holds every slot that it can, so that nobody is admitted,
-- as after a lowering of the limit. It holds them shared, which it can do beside a holder that came through the line.
CREATE OR REPLACE FUNCTION pgslots._withhold(queue_id integer, capacity integer, allowed integer, milliseconds integer,
                                             INOUT held boolean[], OUT settled boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    until     bigint := pgslots._now() + milliseconds;
    slot_0    bigint := pgslots._key('slot', queue_id, 0);
    slot      integer;
    missing   integer;
    alone     boolean[];
    contested integer[];
BEGIN
    FOR turn IN 0 .. milliseconds LOOP
        missing := capacity - allowed;
        alone := array_fill(false, ARRAY[capacity]);
        contested := '{}';
        FOREACH slot IN ARRAY ARRAY(SELECT s FROM generate_series(1, capacity) s ORDER BY held[s] IS NOT TRUE, s DESC) LOOP
            EXIT WHEN missing <= 0;
            IF held[slot] IS NOT TRUE THEN
                held[slot] := pg_try_advisory_lock_shared(slot_0 + slot);
            END IF;
            IF NOT held[slot] THEN
                contested := contested || slot;
            ELSIF pgslots._nobody_holds(slot_0 + slot) THEN
                alone[slot] := true;
                missing := missing - 1;
            END IF;
        END LOOP;
        settled := missing <= 0;
        EXIT WHEN settled OR pgslots._now() >= until;
        IF contested = '{}' THEN
            PERFORM pg_sleep((5 + capacity / 20) / 1000.0);
        ELSE
            slot := contested[1 + turn % cardinality(contested)];
            held[slot] := pgslots._await_slot(slot_0 + slot, CASE WHEN cardinality(contested) = 1 THEN 25 ELSE 1 END + capacity / 20);
        END IF;
    END LOOP;

    FOR s IN 1 .. cardinality(held) LOOP
        IF held[s] AND (s > capacity OR settled AND NOT alone[s]) THEN
            PERFORM pg_advisory_unlock_shared(slot_0 + s);
            held[s] := false;
        END IF;
    END LOOP;
END
$$;
