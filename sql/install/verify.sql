-- Checks on the server itself.

-- The line relies on lock ownership that the PostgreSQL manual does not promise: see slots/line/keeper.sql.
DO $$
DECLARE
    keeper refcursor := pgslots._new_keeper();
    gate   bigint := pgslots._key('gate', 0, 0);
    slot   bigint := pgslots._key('slot', 0, 1);
    kept   bigint[];
BEGIN
    BEGIN
        PERFORM pg_advisory_xact_lock(gate), pg_advisory_xact_lock(slot), pgslots._set_keys(ARRAY[slot]);
        MOVE keeper;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        kept := ARRAY(SELECT l.key FROM pgslots._locks() l WHERE l.pid = pg_backend_pid() AND l.key IN (gate, slot));
    END;
    PERFORM pgslots._dismiss(keeper);
    IF kept <> ARRAY[slot] OR EXISTS (SELECT FROM pgslots._locks() l WHERE l.pid = pg_backend_pid() AND l.key = slot) THEN
        RAISE EXCEPTION 'this server does not let a cursor own its locks, as pgslots needs'
            USING ERRCODE = '0A000', HINT = 'pgslots runs on stock PostgreSQL 14 to 18.';
    END IF;
END
$$;

DO $$
BEGIN
    IF pgslots._await(NULL, false, NULL) THEN
        RETURN;
    END IF;
    RAISE WARNING 'role "%" may not set deadlock_timeout, so hundreds of waiters can stall the server in deadlock checks', current_user
        USING HINT = 'Keep each queue''s max_waiting at 256 or less.' || CASE
            WHEN current_setting('server_version_num')::integer >= 150000
            THEN format(' Or have a superuser run: GRANT SET ON PARAMETER deadlock_timeout TO %I.', current_user)
            ELSE ' Or install pgslots as a superuser.' END;
END
$$;
