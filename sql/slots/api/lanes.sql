-- One admission for work that spreads over several connections.

-- Raises the transaction's weight towards up_to with the slots that are free, never waiting or passing a waiter.
-- Returns the weight now held, or NULL if it was admitted under no limit.
CREATE OR REPLACE FUNCTION pgslots.slot_widen(up_to integer) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.admission', true), '')::text[];
    keys      bigint[] := admission[4]::bigint[];
    taken     bigint[];
BEGIN
    IF keys = '{}' THEN
        RETURN NULL;
    ELSIF keys IS NULL THEN
        RAISE EXCEPTION 'this transaction has not been admitted' USING ERRCODE = '55000', HINT = 'Call slot_acquire() first.';
    END IF;
    IF (up_to BETWEEN 1 AND 10000) IS NOT TRUE THEN
        PERFORM pgslots._check_range('up_to', up_to, 1, 'Give the most weight that the work can use.');
    END IF;
    IF admission[5] IS NOT NULL THEN
        -- Behind the proxy, each further connection would queue for a slot of its own.
        RETURN greatest(cardinality(keys) - 2, 1);
    ELSIF cardinality(keys) = 2 THEN
        PERFORM pgslots._observe(admission[3]::integer, up_to);
        RETURN up_to;
    END IF;
    WHILE cardinality(keys) - 2 < up_to AND pgslots._nobody_waits(pgslots._key('gate', admission[3]::integer, 0)) LOOP
        taken := pgslots._take(admission[3]::integer, 1, keys);
        EXIT WHEN taken[1] IS NULL;
        keys := taken[1] || keys;
    END LOOP;
    admission[4] := keys::text;
    RETURN CASE WHEN set_config('pgslots.admission', admission::text, true) <> '' THEN cardinality(keys) - 2 END;
END
$$;

-- Shows this transaction among the lanes of another session's ticket, and lets its own calls for that queue through.
CREATE OR REPLACE FUNCTION pgslots.slot_share(leader_pid integer, queue text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (leader_pid > 0) IS NOT TRUE THEN
        RAISE EXCEPTION 'leader_pid must be a process id, not %', coalesce(leader_pid::text, 'NULL')
            USING ERRCODE = '22023', HINT = 'Give the pg_backend_pid() of the session that holds the slots.';
    ELSIF current_setting('pgslots.admission', true) <> '' THEN
        RAISE EXCEPTION 'this transaction has an admission of its own'
            USING ERRCODE = '25Q02', HINT = 'Call pgslots.slot_share() instead of slot_acquire(), not after it.';
    END IF;
    RETURN set_config('pgslots.admission', ARRAY[current_user::text, queue, NULL, '{}']::text, true) IS NOT NULL
       AND pg_try_advisory_xact_lock_shared(pgslots._key('lane', 0, leader_pid));
END
$$;
