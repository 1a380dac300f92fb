-- In a line that moves every few milliseconds, a head that sleeps between looks wastes much of each slot. It then
-- blocks on the slot that should come free next. That is a guess about speed, on which no promise depends.

-- A lock timeout swallows a cancel or a statement timeout that comes with it. So the head blocks only where four or more
-- before it have left the line at under 10 ms each, and its statement_timeout is not near.
CREATE OR REPLACE FUNCTION pgslots._is_brisk(ahead integer, arrived timestamptz) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN ahead >= 4 AND clock_timestamp() < arrived + ahead * interval '10 ms'
   AND (current_setting('statement_timeout') = '0'
        OR clock_timestamp() + interval '1 s' < statement_timestamp() + current_setting('statement_timeout')::interval);

-- A head that is admitted holds this key, for its slot and the time in ticks of a quarter millisecond.
CREATE OR REPLACE FUNCTION pgslots._trace(slot_key bigint, tick bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('trace', 0, 0) + (slot_key & x'fffffff003f'::bigint) + ((tick & 1023) << 6);

CREATE OR REPLACE FUNCTION pgslots._tick() RETURNS bigint
LANGUAGE sql VOLATILE
RETURN (date_part('epoch', clock_timestamp()) * 4000)::bigint;

-- Heads take slots in rotation, so the one after the newest has been held longest. NULL if nobody was just admitted.
CREATE OR REPLACE FUNCTION pgslots._next_slot(queue_id integer, active_limit integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    base   bigint := pgslots._key('slot', queue_id, 0);
    now    bigint := pgslots._tick();
    newest integer;
BEGIN
    IF active_limit > 63 THEN
        RETURN NULL; -- The key has six bits for the slot.
    END IF;
    FOR tick IN REVERSE 0 .. -3 LOOP
        FOR slot IN 1 .. active_limit LOOP
            IF NOT pgslots._nobody_holds(pgslots._trace(base + slot, now + tick)) THEN
                newest := slot;
            ELSIF newest IS NOT NULL THEN
                RETURN slot;
            END IF;
        END LOOP;
        IF newest IS NOT NULL THEN
            RETURN 1;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._await_slot(queue_id integer, slot integer) RETURNS boolean
LANGUAGE plpgsql STRICT SET lock_timeout = 1 AS $$
BEGIN
    -- A timeout that comes with the grant is raised at the next statement, which must be in this block too.
    IF pg_advisory_xact_lock(pgslots._key('slot', queue_id, slot)) IS NOT NULL THEN
        RETURN true;
    END IF;
    RETURN false;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END
$$;
