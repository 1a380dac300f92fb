-- Readers, producers and claims lock these in different orders. Letting go well within deadlock_timeout spares them all.
DO $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + interval '5 s';
    view     record;
BEGIN
    PERFORM set_config('lock_timeout', '50ms', true);
    LOOP
        BEGIN
            -- This changes nothing. LOCK would also lock the catalogs that a view reads.
            FOR view IN SELECT viewname, viewowner FROM pg_views WHERE schemaname = 'pgslots' AND pg_has_role(viewowner, 'USAGE') LOOP
                EXECUTE format('ALTER VIEW pgslots.%I OWNER TO %I', view.viewname, view.viewowner);
            END LOOP;
            LOCK TABLE pgslots._settings, pgslots._queue, pgslots._queue_role,
                pgslots._batch_destination, pgslots._batch_message, pgslots._batch_lease, pgslots._batch_retry, pgslots._batch_cursor,
                pgslots._batch_history, pgslots._batch_rotation, pgslots._batch_consumer, pgslots._batch_dead IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() > deadline THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;
