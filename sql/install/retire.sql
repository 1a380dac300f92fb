-- Drops the private functions that define.sql found to be gone, and the types that only they used. A transaction that was open
-- during the upgrade can go on running the old code, so while one is left they all stay, until a later run.
DO $$
DECLARE
    deadline timestamptz := pg_catalog.clock_timestamp() + interval '3 s';
    chatter  text := pg_catalog.current_setting('client_min_messages');
    older    text[];
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true), pg_catalog.set_config('client_min_messages', 'warning', true);
    PERFORM pg_advisory_xact_lock(x'7073f00000000000'::bigint);
    WHILE current_setting('pgslots.retired') <> '' LOOP
        older := ARRAY(SELECT l.virtualxid FROM pg_lock_status() l JOIN pg_stat_get_activity(NULL) a USING (pid)
                       WHERE l.locktype = 'virtualxid' AND l.granted AND l.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
                         AND a.datid = pgslots._database_oid() AND (older IS NULL OR l.virtualxid = ANY (older)));
        -- Within the upgrade's own transaction, those that it blocks could never end.
        EXIT WHEN older = '{}' OR pg_current_xact_id_if_assigned() IS NOT NULL OR clock_timestamp() > deadline;
        PERFORM pg_sleep(0.05);
    END LOOP;
    IF older <> '{}' THEN
        RAISE WARNING 'the earlier release''s private functions stay, for transactions that are still open'
            USING HINT = 'They do no harm. Migrate again later to remove them.';
    ELSE
        IF older IS NOT NULL THEN
            EXECUTE 'DROP ROUTINE IF EXISTS ' || current_setting('pgslots.retired');
        END IF;
        DROP TYPE IF EXISTS pgslots._outcome, pgslots._waiter, pgslots._admission, pgslots._express_plan;
    END IF;
    PERFORM set_config('pgslots.retired', '', false), set_config('client_min_messages', chatter, true);
END
$$;
