-- A second call by a caller that is admitted.

CREATE OR REPLACE FUNCTION pgslots._slots_among(keys bigint[], line_id integer) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    key   bigint;
    slots bigint[] := '{}'::bigint[];
BEGIN
    FOREACH key IN ARRAY keys LOOP
        IF pgslots._kind_of(key) = 'slot' AND pgslots._line_of(key) = line_id THEN
            slots := slots || key;
        END IF;
    END LOOP;
    RETURN slots;
END
$$;

-- The weight for which an admission holds slots, which is the same in each line that has any.
CREATE OR REPLACE FUNCTION pgslots._weight_of(keys bigint[]) RETURNS integer
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    key bigint;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        IF pgslots._kind_of(key) = 'slot' THEN
            RETURN cardinality(pgslots._slots_among(keys, pgslots._line_of(key)));
        END IF;
    END LOOP;
    RETURN 0;
END
$$;

-- Whether the admission that the transaction already has answers this call too.
CREATE OR REPLACE FUNCTION pgslots._already_admitted(admission pgslots._ticket, queue text, weight integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    repeated  boolean := admission.role = current_user AND admission.asked IS NOT DISTINCT FROM queue;
    held      integer := pgslots._weight_of(admission.keys);
    asked_id  integer;
BEGIN
    IF held = 0 THEN
        RETURN repeated;
    END IF;
    asked_id := CASE WHEN repeated THEN admission.queue_id
                     WHEN queue IS NULL THEN pgslots._inherited_queue()
                     ELSE pgslots._named_queue(queue) END;
    IF asked_id <> admission.queue_id THEN
        RAISE EXCEPTION 'cannot enter queue "%": this transaction holds weight % of queue "%"',
                pgslots._queue_name(asked_id), held, pgslots._queue_name(admission.queue_id)
            USING ERRCODE = '25Q02', HINT = 'A transaction holds one admission. Use a transaction for each queue.';
    ELSIF asked_id = admission.queue_id AND weight > held THEN
        RAISE EXCEPTION 'cannot take weight % of queue "%": this transaction was admitted with weight %',
                weight, pgslots._queue_name(admission.queue_id), held
            USING ERRCODE = '25Q02', HINT = 'Ask for the whole weight in the first call.';
    END IF;
    RETURN true;
END
$$;
