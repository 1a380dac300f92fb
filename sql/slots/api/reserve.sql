-- Carrying an admission into the next transaction, whose snapshot then dates from after the wait. Under slot_hold() there
-- is nothing to carry, and its locks are not ours to release.

CREATE OR REPLACE FUNCTION pgslots.slot_reserve(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waited    double precision := pgslots._admit(queue, timeout, weight, 'wait', false);
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
    done      boolean := set_config('pgslots.reserved', current_setting('pgslots.admission'), false) <> '';
BEGIN
    -- slot_adopt() releases each lock once.
    IF NOT pgslots._is_held(admission) AND current_setting('pgslots.reserving', true) IS DISTINCT FROM 'on' THEN
        done := set_config('pgslots.reserving', 'on', true) <> '' AND pgslots._lock_for_session(admission.keys);
    END IF;
    RETURN CASE WHEN done THEN waited END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.reserved');
    adopted   boolean := admission.keys IS NOT NULL;
    key       bigint;
BEGIN
    IF pgslots._is_held(pgslots._read_record('pgslots.admission')) THEN
        RETURN set_config('pgslots.reserved', '', false) = '';
    END IF;
    -- A rollback can bring an old value of the setting back, so the locks have the last word.
    FOREACH key IN ARRAY coalesce(admission.keys, '{}') LOOP
        adopted := adopted AND pg_try_advisory_xact_lock_shared(key);
    END LOOP;
    IF NOT (adopted AND pgslots._unlock_for_session(admission.keys)) THEN
        RAISE EXCEPTION 'this session has no reserved slot' USING ERRCODE = '55000',
            HINT = 'Call pgslots.slot_reserve(), COMMIT AND CHAIN and pgslots.slot_adopt() on one connection.';
    END IF;
    RETURN concat(set_config('pgslots.admission', current_setting('pgslots.reserved'), true),
                  set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true),
                  pgslots._shorten('idle_in_transaction_session_timeout', (pgslots._queue_route(admission.queue_id)).idle_timeout_ms, true)) <> '';
END
$$;

-- Gives up a reserved slot, or a place in line.
CREATE OR REPLACE FUNCTION pgslots.slot_unreserve() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    had_place boolean;
BEGIN
    IF pgslots._is_held(pgslots._read_record('pgslots.admission')) THEN
        RETURN false;
    ELSIF current_setting('pgslots._waiter', true) <> '' THEN
        had_place := pgslots._dismiss((pgslots._come_back()).keeper::refcursor);
    END IF;
    IF current_setting('pgslots.suspended', true) <> '' THEN
        PERFORM pgslots._restore_timeouts();
    END IF;
    PERFORM set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true);
    RETURN pgslots._unlock_leftovers() OR had_place IS TRUE;
END
$$;
