-- Checks on the server itself.

-- The line relies on lock ownership that the PostgreSQL manual does not promise: see _wait().
DO $$
DECLARE
    keeper refcursor;
    held   bigint[];
BEGIN
    OPEN keeper FOR SELECT pg_advisory_xact_lock(pgslots._key('slot', 0, 1));
    BEGIN
        PERFORM pg_advisory_xact_lock(pgslots._key('gate', 0, 0)), pg_advisory_xact_lock(pgslots._key('slot', 0, 1));
        MOVE keeper;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        CLOSE keeper;
    END;
    SELECT array_agg(key) INTO held FROM pg_locks l, LATERAL (SELECT (l.classid::bigint << 32) + l.objid::bigint AS key) k
    WHERE l.pid = pg_backend_pid() AND key IN (pgslots._key('gate', 0, 0), pgslots._key('slot', 0, 1));
    IF held IS DISTINCT FROM ARRAY[pgslots._key('slot', 0, 1)] THEN
        RAISE EXCEPTION 'this server does not let a cursor keep its locks past a subtransaction, as pgslots needs'
            USING ERRCODE = '0A000', HINT = 'pgslots runs on stock PostgreSQL 14 to 18.';
    END IF;
END
$$;

DO $$
BEGIN
    PERFORM set_config('deadlock_timeout', current_setting('deadlock_timeout'), true);
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'role "%" may not set deadlock_timeout, so hundreds of waiters can stall the server in deadlock checks', current_user
        USING HINT = 'Keep each queue''s max_waiting at 256 or less.' || CASE
            WHEN current_setting('server_version_num')::integer >= 150000
            THEN format(' Or have a superuser run: GRANT SET ON PARAMETER deadlock_timeout TO %I.', current_user)
            ELSE ' Or install pgslots as a superuser.' END;
END
$$;
