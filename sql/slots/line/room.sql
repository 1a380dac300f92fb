-- Whether a line has room.

-- Whether the slots held, ours included, fit the line's capacity. Only holders from before a lowering can make this false.
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(line pgslots._line, weight integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    memo    text := 'pgslots._settled_' || line.depth::text;
    settled text := concat(line.id, '/', line.revision);
    former  integer;
    held    integer := weight;
BEGIN
    IF current_setting(memo, true) = settled THEN
        RETURN true;
    END IF;
    FOREACH former IN ARRAY line.higher_limits::integer[] LOOP
        CONTINUE WHEN pgslots._nobody_holds(pgslots._key('limit', line.id, former));
        -- The list descends, so no slot above this one is held. Our own slots probe as free.
        FOR slot IN REVERSE former .. 1 LOOP
            CONTINUE WHEN pgslots._nobody_holds(pgslots._key('slot', line.id, slot));
            held := held + 1;
            EXIT WHEN held > line.capacity;
        END LOOP;
        RETURN held <= line.capacity;
    END LOOP;
    -- The earlier holders have gone, and there can be no more. Where the list is long, the session remembers that.
    IF length(line.higher_limits) > 30 THEN
        PERFORM set_config(memo, settled, false);
    END IF;
    RETURN true;
END
$$;

-- Whether the line has that many free slots. It takes none, so that a waiter needs few entries in the lock table whatever it weighs.
CREATE OR REPLACE FUNCTION pgslots._has_room(line pgslots._line, weight integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN (line.capacity < 0 OR pgslots._are_free(line.first_slot, line.capacity, weight)
                             AND (line.higher_limits IS NULL OR pgslots._fits_beside_earlier_holders(line, weight)))
   AND pgslots._is_open(line.id);
