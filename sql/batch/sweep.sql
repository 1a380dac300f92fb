-- Housekeeping, which claims run at most once a second.

-- Returns the number of dead consumers removed.
CREATE OR REPLACE FUNCTION pgslots.batch_sweep() RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    removed integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, 0)) THEN
        RETURN 0;
    END IF;
    PERFORM setval('pgslots._batch_swept_at', (date_part('epoch', clock_timestamp()) * 1000)::bigint);
    PERFORM pgslots._batch_note_last_id();
    -- Early, while this transaction holds nothing that another claim could be waiting for.
    PERFORM pgslots._batch_reclaim();

    DELETE FROM pgslots._batch_consumer c WHERE (c.role, c.name) IN (
        SELECT dead.role, dead.name FROM pgslots._batch_consumer dead
        WHERE pgslots._batch_disconnected(dead.name, dead.registration)
           -- One that is connected but silent stays on show as not alive, and so keeps its choice of destinations.
           OR dead.registration IS NULL AND dead.alive_until < clock_timestamp()
        FOR UPDATE SKIP LOCKED);
    GET DIAGNOSTICS removed = ROW_COUNT;
    RETURN removed;
END
$$;
