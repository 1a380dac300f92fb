-- Drops the private functions that define.sql found to be gone, and the types that only they used. After an upgrade this is a
-- transaction of its own, which first lets the calls end that are still running the old code.
DO $$
DECLARE
    deadline timestamptz := pg_catalog.clock_timestamp() + interval '3 s';
    chatter  text := pg_catalog.current_setting('client_min_messages');
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true), pg_catalog.set_config('client_min_messages', 'warning', true);
    PERFORM pg_advisory_xact_lock(x'7073f00000000000'::bigint);
    -- The state is NULL where it is hidden from this role.
    WHILE pg_current_xact_id_if_assigned() IS NULL AND clock_timestamp() < deadline AND EXISTS (
        SELECT FROM pg_stat_activity a WHERE a.datname = current_database() AND a.usesysid IS NOT NULL AND a.pid <> pg_backend_pid()
           AND (a.state IS NULL OR a.state = 'active' AND a.query_start < now())) LOOP
        PERFORM pg_sleep(0.02), pg_stat_clear_snapshot();
    END LOOP;
    IF current_setting('pgslots.retired') <> '' THEN
        EXECUTE 'DROP ROUTINE IF EXISTS ' || current_setting('pgslots.retired');
    END IF;
    DROP TYPE IF EXISTS pgslots._outcome, pgslots._waiter, pgslots._admission, pgslots._express_plan;
    PERFORM set_config('pgslots.retired', '', false), set_config('client_min_messages', chatter, true);
END
$$;
