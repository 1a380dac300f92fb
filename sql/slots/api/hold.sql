-- An admission that lasts across transactions, until it is released.

-- Returns the milliseconds waited, or NULL when the queue asks nothing of the caller and there is nothing to release.
CREATE OR REPLACE FUNCTION pgslots.slot_hold(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    waited double precision := pgslots._admit(queue, timeout, weight, 'wait', true);
BEGIN
    RETURN CASE WHEN pgslots._holds_locks() THEN waited END;
END
$$;

-- Safe to repeat, and after any error.
CREATE OR REPLACE FUNCTION pgslots.slot_release() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
BEGIN
    IF NOT pgslots._is_held(admission) THEN
        -- A rollback or a RESET ALL has taken the record away, and left the locks.
        RETURN pgslots.slot_unreserve();
    END IF;
    IF admission.usual_idle_timeout <> admission.held_idle_timeout
            AND admission.held_idle_timeout = current_setting('idle_in_transaction_session_timeout') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', admission.usual_idle_timeout, false);
    END IF;
    RETURN set_config('pgslots.admission', '', false) = '' AND pgslots._unlock_for_session(admission.keys);
END
$$;
