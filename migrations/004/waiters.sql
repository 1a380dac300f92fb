-- Those who wait in an earlier version's line could not go on in this one's. Each holds a key of kind 6, its arrival.
DO $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '5 s';
    waiters  bigint;
BEGIN
    LOOP
        SELECT count(DISTINCT l.pid) INTO waiters FROM pg_lock_status() l JOIN pg_database d ON d.oid = l.database
        WHERE d.datname = current_database() AND l.locktype = 'advisory' AND l.objsubid = 1 AND l.classid::bigint >> 12 = x'70736'::integer;
        EXIT WHEN waiters = 0;
        -- With queuing off they are on their way out.
        IF clock_timestamp() > deadline OR NOT EXISTS (SELECT FROM pgslots._settings s WHERE NOT s.enabled) THEN
            RAISE EXCEPTION 'cannot upgrade pgslots while transactions wait for slots (% now). Run "pgslots disable", "pgslots migrate" and "pgslots enable"', waiters
                USING ERRCODE = '55006', HINT = 'Holders keep their slots. Until the last step, nobody new is limited.';
        END IF;
        PERFORM pg_sleep(0.02);
    END LOOP;
END
$$;
