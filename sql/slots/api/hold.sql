-- An admission that lasts across transactions, until it is released. It makes pgslots.admission a setting of the
-- session, with three more elements: idle_in_transaction_session_timeout as it was, the same as the queue has made it,
-- and the key of a trace.

-- Returns the milliseconds waited, or NULL when the queue asks nothing of the caller and there is nothing to release.
CREATE OR REPLACE FUNCTION pgslots.slot_hold(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual     text := current_setting('idle_in_transaction_session_timeout');
    waited    double precision := pgslots._admit(queue, timeout, weight, true, true);
    admission text[] := current_setting('pgslots.admission')::text[];
    trace     bigint;
    key       bigint;
BEGIN
    IF admission[4] = '{}' THEN
        RETURN NULL;
    ELSIF admission[5] IS NULL THEN
        -- The wait's own trace would end with this transaction, before the next head has looked for it.
        trace := CASE WHEN waited > 0 THEN pgslots._trace((admission[4]::bigint[])[1], pgslots._tick()) END;
        FOREACH key IN ARRAY admission[4]::bigint[] || trace LOOP
            -- Far cheaper than a PERFORM. The next head may be probing the trace, which is not worth a wait.
            CONTINUE WHEN CASE WHEN key = trace THEN pg_try_advisory_lock_shared(key) ELSE pg_advisory_lock_shared(key) IS NOT NULL END;
        END LOOP;
        admission := admission || ARRAY[usual, current_setting('idle_in_transaction_session_timeout'), trace::text];
        RETURN CASE WHEN set_config('pgslots.admission', admission::text, false) <> ''
                         AND (admission[6] = usual OR set_config('idle_in_transaction_session_timeout', admission[6], false) <> '')
                    THEN waited END;
    END IF;
    RETURN waited;
END
$$;

-- Safe to repeat, and after any error. It hides the warning for a lock that the session has dropped by itself.
CREATE OR REPLACE FUNCTION pgslots.slot_release() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.admission', true), '')::text[];
    key       bigint;
    released  boolean := false;
BEGIN
    IF admission[5] IS NULL THEN
        -- A rollback or a RESET ALL has taken the note away, and left the locks.
        RETURN pgslots.slot_unreserve();
    END IF;
    FOREACH key IN ARRAY admission[4]::bigint[] || admission[7]::bigint LOOP
        released := pg_advisory_unlock_shared(key) IS TRUE OR released;
    END LOOP;
    IF admission[5] <> admission[6] AND admission[6] = current_setting('idle_in_transaction_session_timeout') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', admission[5], false);
    END IF;
    RETURN set_config('pgslots.admission', '', false) = '' AND released;
END
$$;
