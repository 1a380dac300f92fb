-- Housekeeping, which claims run about once a second.

-- Starts the notices and tallies of destinations from schema version 2, and folds the tallies of the others.
CREATE OR REPLACE FUNCTION pgslots._batch_tend_destinations() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    target integer;
BEGIN
    FOR target IN SELECT d.id FROM pgslots._batch_destination d WHERE NOT d.adopted FOR UPDATE SKIP LOCKED LOOP
        UPDATE pgslots._batch_destination d SET adopted = true WHERE d.id = target;
        PERFORM pgslots._batch_changed(target, true);
    END LOOP;
    FOR target IN SELECT t.destination_id FROM pgslots._batch_tally t GROUP BY 1 HAVING count(*) > 10 LOOP
        -- Transactions that were open when the tally began left it a little out. A short backlog is cheap to count.
        IF pgslots._batch_count(target, pgslots._batch_most_counted()) < pgslots._batch_most_counted() THEN
            PERFORM pgslots._batch_recount(free.id) FROM (SELECT d.id FROM pgslots._batch_destination d WHERE d.id = target FOR UPDATE SKIP LOCKED) free;
        END IF;
        PERFORM pgslots._batch_fold_tally(target);
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_unswept_ms() RETURNS double precision LANGUAGE sql VOLATILE
RETURN abs(date_part('epoch', clock_timestamp()) * 1000 - coalesce(pg_sequence_last_value('pgslots._batch_swept_at'), 0));

-- Returns the number of dead consumers removed. A truncate's lock lasts until the commit, so it is only for a caller that
-- is about to commit.
CREATE OR REPLACE FUNCTION pgslots._batch_sweep(may_truncate boolean) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    rotation pgslots._batch_rotation;
    thorough boolean;
    removed  integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, 0)) THEN
        RETURN 0;
    END IF;
    PERFORM setval('pgslots._batch_swept_at', (date_part('epoch', clock_timestamp()) * 1000)::bigint);
    PERFORM pgslots._batch_note_last_id();
    SELECT * INTO rotation FROM pgslots._batch_rotation;
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_rotation (rotated_at, moved_bytes) VALUES (now(), 0) RETURNING * INTO rotation;
    END IF;
    thorough := rotation.audited_at < now() - interval '10 s';
    -- Early, while this transaction holds nothing that another claim could be waiting for.
    IF pgslots._batch_adopt() THEN
        PERFORM pgslots._batch_empty_drained(rotation, may_truncate);
        PERFORM pgslots._batch_reclaim(rotation, thorough);
    END IF;
    PERFORM pgslots._batch_tend_destinations();
    PERFORM pgslots._batch_fold_notices();
    PERFORM pgslots._batch_replace_lost_notices();
    IF thorough THEN
        UPDATE pgslots._batch_rotation SET audited_at = now();
        PERFORM pgslots._batch_forget_keys();
        PERFORM pgslots._batch_follow_roles();
    END IF;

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

CREATE OR REPLACE FUNCTION pgslots.batch_sweep() RETURNS integer {{ template "batch_entry" }} AS $$
BEGIN
    RETURN pgslots._batch_sweep(true);
END
$$;

-- For a claim that found nothing. It truncates only if this session has ended a transaction since its last such claim,
-- because a consumer that polls within one transaction would keep the lock through its next batch.
CREATE OR REPLACE FUNCTION pgslots._batch_use_idle_claim(swept boolean, lease interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    began text := extract(epoch FROM now());
BEGIN
    -- Under load nearly every sweep falls to a claim that finds a batch, so this one does not wait for its turn.
    IF (swept OR pgslots._batch_unswept_ms() > 500) AND current_setting('pgslots.batch_polled_in', true) NOT IN ('', began) THEN
        IF EXISTS (SELECT FROM pgslots._batch_rotation r WHERE r.drained_at < now()) THEN
            PERFORM pgslots._batch_sweep(true), pgslots._batch_bound_silence(lease);
        END IF;
    END IF;
    PERFORM set_config('pgslots.batch_polled_in', began, false);
END
$$;
