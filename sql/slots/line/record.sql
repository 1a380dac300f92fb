-- The admission record. The transaction-local setting pgslots.admission holds it, and so is undone by the same rollback
-- that frees the locks. Under slot_hold() it is a setting of the session. It is an array of text, because sessions that
-- were admitted before an upgrade keep theirs. Only this file knows the positions.

CREATE OR REPLACE FUNCTION pgslots._record(asked text, queue_id integer, keys bigint[], key text) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN set_config('pgslots.admission',
                  ARRAY[current_user::text, asked, queue_id::text, keys::text, NULL, NULL, NULL, key]::text, true) IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots._record_text(admission pgslots._admission) RETURNS text
LANGUAGE sql STABLE
RETURN ARRAY[admission.role, admission.asked, admission.queue_id::text, admission.keys::text,
             admission.usual_idle_timeout, admission.held_idle_timeout, NULL, admission.key]::text;

-- Reads pgslots.admission, or a copy of it. With none, every field is NULL. Version 2 kept one more lock in seventh place.
CREATE OR REPLACE FUNCTION pgslots._read_record(setting text) RETURNS pgslots._admission
LANGUAGE plpgsql STABLE SET array_nulls = on AS $$
DECLARE
    fields text[] := nullif(current_setting(setting, true), '')::text[];
BEGIN
    RETURN ROW(fields[1], fields[2], fields[3]::integer,
               CASE WHEN fields[7] IS NULL THEN fields[4]::bigint[] ELSE fields[4]::bigint[] || fields[7]::bigint END,
               fields[8], fields[5], fields[6])::pgslots._admission;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_held(admission pgslots._admission) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN admission.usual_idle_timeout IS NOT NULL;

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
CREATE OR REPLACE FUNCTION pgslots._already_admitted(queue text, weight integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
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

-- False for an admission under no limit.
CREATE OR REPLACE FUNCTION pgslots._holds_locks() RETURNS boolean
LANGUAGE sql STABLE
RETURN (current_setting('pgslots.admission')::text[])[4] <> '{}';
