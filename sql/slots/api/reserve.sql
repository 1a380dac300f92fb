-- Carrying an admission into the next transaction, whose snapshot then dates from after the wait.

-- Under slot_hold() there is nothing to carry, and its locks are not ours to release.
CREATE OR REPLACE FUNCTION pgslots._session_holds() RETURNS boolean
LANGUAGE sql STABLE
RETURN (nullif(current_setting('pgslots.admission', true), '')::text[])[5] IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots.slot_reserve(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waited    double precision := pgslots._admit(queue, timeout, weight, true);
    admission text[] := set_config('pgslots.reserved', current_setting('pgslots.admission'), false)::text[];
    key       bigint;
BEGIN
    -- Session locks count, and slot_adopt() releases each once.
    IF admission[5] IS NULL AND current_setting('pgslots.reserving', true) IS DISTINCT FROM 'on' THEN
        FOREACH key IN ARRAY admission[4]::bigint[] LOOP
            CONTINUE WHEN pg_advisory_lock_shared(key) IS NOT NULL; -- Far cheaper than a PERFORM.
        END LOOP;
        RETURN CASE WHEN set_config('pgslots.reserving', 'on', true) <> '' THEN waited END;
    END IF;
    RETURN waited;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.reserved', true), '')::text[];
    key       bigint;
    adopted   boolean := admission IS NOT NULL;
BEGIN
    IF pgslots._session_holds() THEN
        RETURN set_config('pgslots.reserved', '', false) = '';
    END IF;
    -- A rollback can bring an old value of the setting back, so the locks have the last word.
    FOREACH key IN ARRAY coalesce(admission[4]::bigint[], '{}') LOOP
        adopted := CASE WHEN adopted AND pg_try_advisory_xact_lock_shared(key) THEN pg_advisory_unlock_shared(key) ELSE false END;
    END LOOP;
    IF NOT adopted THEN
        RAISE EXCEPTION 'this session has no reserved slot' USING ERRCODE = '55000',
            HINT = 'Call pgslots.slot_reserve(), COMMIT AND CHAIN and pgslots.slot_adopt() on one connection.';
    END IF;
    RETURN concat(set_config('pgslots.admission', admission::text, true), set_config('pgslots.reserved', '', false),
                  set_config('pgslots.reserving', '', true), pgslots._apply_idle_timeout(admission[3]::integer)) <> '';
END
$$;

-- Reads the lock table, because the error that calls for this has rolled back any note of what was reserved.
CREATE OR REPLACE FUNCTION pgslots.slot_unreserve() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    released boolean := false;
BEGIN
    IF pgslots._session_holds() THEN
        RETURN false;
    END IF;
    -- A lock taken twice must be released twice.
    WHILE (SELECT bool_or(pg_advisory_unlock_shared((l.classid::bigint << 32) + l.objid::bigint))
           FROM pg_lock_status() l
           WHERE l.pid = pg_backend_pid() AND l.locktype = 'advisory' AND l.objsubid = 1 AND l.mode = 'ShareLock'
             AND l.classid::bigint >> 16 = x'7073'::integer
             AND l.classid::bigint >> 12 <> pgslots._key('consumer', 0, 0) >> 44) LOOP
        released := true;
    END LOOP;
    PERFORM set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true);
    RETURN released;
END
$$;
