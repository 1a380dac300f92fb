-- What makes rows safe to copy between servers, which each count transactions and sequences for themselves.

-- Two servers that grew from one backup or disk snapshot share everything but the time at which they started. Immutable
-- so that it is computed once a plan; a restore makes a new table, and new plans.
CREATE OR REPLACE FUNCTION pgslots._batch_era() RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN hashtext(format('%s/%s/%s', (pg_control_system()).system_identifier, 'pgslots._batch_message'::regclass::oid,
                           extract(epoch FROM pg_postmaster_start_time())));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_ids_unchecked() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_sequence_last_value('pgslots._batch_checked_era') IS DISTINCT FROM pgslots._batch_era();

-- For an install, which ends a cutover. Rows may have been copied in since this era's check, and the next call repeats it.
CREATE OR REPLACE FUNCTION pgslots._batch_distrust_ids() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval('pgslots._batch_checked_era', -2147483648, false);
END
$$;

-- The margin covers ids that were used and left no row.
CREATE OR REPLACE FUNCTION pgslots._batch_skip_past(counter regclass, used bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF used > coalesce(pg_sequence_last_value(counter), 0) THEN
        PERFORM setval(counter, used + 1000000);
    END IF;
END
$$;

-- Moves the sequences past every id in the rows. It reads all messages, once in an era.
CREATE OR REPLACE FUNCTION pgslots._batch_skip_used_ids() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    message      bigint;
    batch        bigint;
    registration bigint;
BEGIN
    SELECT greatest((SELECT l.message_id FROM pgslots._batch_last_id l), (SELECT max(m.id) FROM pgslots._batch_message m),
                    (SELECT max(r.id) FROM pgslots._batch_retry r), (SELECT max(m.id) FROM pgslots._batch_dead m),
                    (SELECT max(m.id) FROM pgslots._batch_delayed m)),
           greatest((SELECT max(h.batch_id) FROM pgslots._batch_history h), (SELECT max(r.batch_id) FROM pgslots._batch_receipt r)),
           greatest((SELECT max(c.registration) FROM pgslots._batch_consumer c), (SELECT max(l.registration) FROM pgslots._batch_lease l))
    INTO message, batch, registration;
    -- One at a time, or the second would set a sequence back. The rollback frees the lock, and leaves the sequences.
    PERFORM pg_advisory_xact_lock(pgslots._key('destination', 0, 2147483648));
    PERFORM pgslots._batch_skip_past('pgslots._batch_message_id', message);
    PERFORM pgslots._batch_skip_past('pgslots._batch_id', batch);
    PERFORM pgslots._batch_skip_past('pgslots._batch_registration', registration);
    -- An older snapshot may have missed rows, but those took their ids from this server's sequences.
    PERFORM setval('pgslots._batch_checked_era', pgslots._batch_era());
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN;
END
$$;

-- Notes the last id, before the sweep removes the rows that show it.
CREATE OR REPLACE FUNCTION pgslots._batch_note_last_id() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    noted bigint := coalesce((SELECT l.message_id FROM pgslots._batch_last_id l), 0);
BEGIN
    IF pgslots._batch_ids_unchecked() OR noted > coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0) THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    IF pg_sequence_last_value('pgslots._batch_message_id') > noted THEN
        INSERT INTO pgslots._batch_last_id (message_id) VALUES (pg_sequence_last_value('pgslots._batch_message_id'))
        ON CONFLICT (only_row) DO UPDATE SET message_id = excluded.message_id;
    END IF;
END
$$;
