-- Giving space back. Producers write to one segment while the other drains, and is then truncated. Where a TRUNCATE
-- could end a standby's query, rows are deleted instead, and left to vacuum.

CREATE OR REPLACE FUNCTION pgslots._batch_segment_size(segment integer) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pg_table_size(format('pgslots._batch_message_%s', segment)::regclass);

CREATE OR REPLACE FUNCTION pgslots._batch_pins(held pgslots._batch_lease, old integer) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN held.by_receipt AND EXISTS (SELECT FROM pgslots._batch_receipt r WHERE r.segment = old AND r.batch_id = held.id);
END
$$;

-- Copies out the messages of leases that use the old segment, unless they were claimed since the given time.
CREATE OR REPLACE FUNCTION pgslots._batch_unpin_segment(old integer, since timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_unpin(held.l) FROM (
        SELECT l FROM pgslots._batch_lease l
        WHERE pgslots._batch_pins(l, old) AND ((SELECT h.claimed_at FROM pgslots._batch_history h WHERE h.batch_id = l.id) > since) IS NOT TRUE
        FOR UPDATE SKIP LOCKED) held;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_segment_needed(old integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, 1, old))
        OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE pgslots._batch_pins(l, old));
END
$$;

-- Whether what waits in the old segment is at most a quarter of both, so that moving it costs less than it frees. It
-- gives up at "most" messages.
CREATE OR REPLACE FUNCTION pgslots._batch_worth_moving(old integer, most integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) < most AND 4 * coalesce(sum(w.bytes), 0) <= pgslots._batch_segment_size(0) + pgslots._batch_segment_size(1)
            FROM (SELECT pg_column_size(m.payload) + 70 AS bytes
                  FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, NULL, old) m LIMIT most) w);
END
$$;

-- Moves some waiting messages out of the old segment, so that one slow destination cannot pin it. Their keys stay, and so
-- do the cursors. Returns their bytes.
CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    straggler record;
    moved     bigint := 0;
BEGIN
    FOR straggler IN
        SELECT m.destination_id, m.priority, m.era, m.xid, m.id, pg_column_size(m.payload) + 70 AS bytes
        FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, NULL, old) m LIMIT 5000
    LOOP
        UPDATE pgslots._batch_message m SET segment = (1 - old)::smallint
        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id)
            = (old, straggler.destination_id, straggler.priority, straggler.era, straggler.xid, straggler.id);
        moved := moved + straggler.bytes;
        EXIT WHEN moved > 8388608;
    END LOOP;
    RETURN moved;
END
$$;

-- Deletes the cursors of tracks that have no rows. Where rows are deleted, a cursor also leads past the dead ones, so a
-- destination's usual few are kept.
CREATE OR REPLACE FUNCTION pgslots._batch_forget_empty_tracks(keep_usual boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgslots._batch_cursor c WHERE c.ctid = ANY (ARRAY(
        SELECT c.ctid FROM (SELECT c.ctid, c.*, count(*) OVER (PARTITION BY c.destination_id) AS tracks FROM pgslots._batch_cursor c) c
        WHERE CASE WHEN NOT keep_usual OR c.tracks > 8 OR c.era <> pgslots._batch_era() THEN NOT EXISTS (
            SELECT FROM pgslots._batch_message m WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) OFFSET 0) END));
END
$$;

-- Gives up at once rather than make anyone wait behind a reader such as pg_dump.
CREATE OR REPLACE FUNCTION pgslots._batch_truncate(old integer) RETURNS void LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    tables text := format('pgslots._batch_message_%s, pgslots._batch_receipt_%1$s', old);
BEGIN
    EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', tables);
    -- Only this look is safe: no claim or late producer is under way now.
    IF NOT pgslots._batch_segment_needed(old) THEN
        IF NOT pgslots._batch_all_have_receipts(old) THEN
            RAISE SQLSTATE 'PS000';
        END IF;
        EXECUTE 'TRUNCATE ' || tables;
        PERFORM pgslots._batch_forget_empty_tracks(false);
    END IF;
    UPDATE pgslots._batch_rotation SET drained_at = NULL, drained_xid = NULL;
EXCEPTION
    WHEN lock_not_available THEN
        RETURN;
    -- With the locks given up. Either a message is stranded, or a claim took one while it was being moved.
    WHEN SQLSTATE 'PS000' THEN
        PERFORM pgslots._batch_unpin_segment(old, 'infinity');
        IF pgslots._batch_delete_delivered(old) THEN
            PERFORM pgslots._batch_rescue();
        END IF;
END
$$;

-- Deletes the messages of settled batches by one segment's receipts, the newest first, for a bounded time. Returns whether
-- it finished.
CREATE OR REPLACE FUNCTION pgslots._batch_delete_delivered(old integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '200 ms';
    receipt  pgslots._batch_receipt;
    place    integer;
    deleted  integer;
BEGIN
    FOR receipt IN
        SELECT * FROM pgslots._batch_receipt r WHERE r.segment = old AND NOT EXISTS (
            SELECT FROM pgslots._batch_lease l WHERE l.id = r.batch_id AND l.by_receipt OFFSET 0)
        ORDER BY r.batch_id DESC
    LOOP
        -- A message that was moved while it was being claimed is in the other segment.
        FOREACH place IN ARRAY ARRAY[old, 1 - old] LOOP
            DELETE FROM pgslots._batch_message m WHERE m.segment = place AND m.ctid = ANY (ARRAY(
                SELECT (SELECT m.ctid FROM pgslots._batch_message m
                        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id)
                            = (place, receipt.destination_id, receipt.priority, receipt.era, taken.xid, taken.id))
                FROM pgslots._batch_receipt_keys(receipt.xids, receipt.ids) taken));
            GET DIAGNOSTICS deleted = ROW_COUNT;
            EXIT WHEN deleted = receipt.messages;
        END LOOP;
        DELETE FROM pgslots._batch_receipt r
        WHERE (r.segment, r.batch_id, r.priority, r.era) = (receipt.segment, receipt.batch_id, receipt.priority, receipt.era);
        IF clock_timestamp() > deadline THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

-- A standby replays TRUNCATE's lock by ending whoever has read the table. Feedback comes too late to tell whether anyone
-- has, so having it on is enough. A standby that has just started may not have said yet.
CREATE OR REPLACE FUNCTION pgslots._batch_standby_may_read() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_replication_slots s WHERE s.slot_type = 'physical' AND s.xmin IS NOT NULL)
        OR EXISTS (SELECT FROM pg_stat_get_wal_senders() w, pg_stat_get_activity(w.pid) a
                   WHERE a.datid IS NULL AND (a.backend_xmin IS NOT NULL OR a.backend_start > now() - interval '30 s'));
END
$$;

-- A subscriber would keep the messages and lose their cursors.
CREATE OR REPLACE FUNCTION pgslots._batch_published_without_truncate() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_publication p WHERE (p.pubviaroot OR NOT p.pubtruncate) AND EXISTS (
        SELECT FROM pg_publication_tables t WHERE t.pubname = p.pubname AND t.schemaname = 'pgslots' OFFSET 0));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_rotate(rotation pgslots._batch_rotation) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old     integer := 1 - pgslots._batch_writable_segment();
    sizes   bigint[] := ARRAY[pg_relation_size('pgslots._batch_message_0'), pg_relation_size('pgslots._batch_message_1')];
    -- Long enough for consumers to drain the old segment by themselves, and many times what counting it takes.
    patience interval := make_interval(secs => sizes[old + 1] / 50e6);
    overdue boolean := rotation.rotated_at + patience < now();
    moved   bigint := 0;
BEGIN
    IF sizes[old + 1] = 0 THEN
        -- What was moved in is no reason to move it again, unless most of it has gone since.
        IF pgslots._batch_segment_size(1 - old) > 1048576 + 4 * rotation.moved_bytes
                OR pgslots._batch_segment_size(1 - old) > 1048576 AND pgslots._batch_worth_moving(1 - old, 10000)
                OR sizes[2 - old] > 0 AND rotation.rotated_at < now() - interval '5 min' THEN
            PERFORM setval('pgslots._batch_segment', old);
            UPDATE pgslots._batch_rotation SET rotated_at = now(), moved_bytes = 0, drained_at = NULL, drained_xid = NULL;
        END IF;
    ELSIF rotation.drained_at IS NULL THEN
        IF rotation.moved_bytes > 0 OR pgslots._batch_worth_moving(old, CASE WHEN overdue THEN 2147483647 ELSE 5000 END) THEN
            moved := pgslots._batch_move_stragglers(old);
        END IF;
        PERFORM pgslots._batch_unpin_segment(old, now() - interval '5 s');
        IF NOT pgslots._batch_segment_needed(old) THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, drained_at = now(), drained_xid = pg_current_xact_id();
        ELSIF moved > 0 OR overdue AND patience > '1 s' THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, rotated_at = now();
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_empty_drained(rotation pgslots._batch_rotation, may_truncate boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    overdue boolean := rotation.drained_at < now() - interval '1 min';
BEGIN
    IF rotation.drained_at IS NULL OR pgslots._batch_standby_may_read() OR pgslots._batch_published_without_truncate() THEN
        RETURN;
    ELSIF NOT may_truncate THEN
        -- These consumers always find a batch.
        PERFORM pgslots._batch_delete_delivered(segment) FROM generate_series(0, 1) segment WHERE overdue;
    -- TRUNCATE ignores snapshots. An older one may be a dump's that has yet to lock the table, so it gets a minute to do so.
    ELSIF overdue OR NOT EXISTS (
            SELECT FROM pg_stat_activity a
            WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
              AND age(a.backend_xmin) >= age(rotation.drained_xid::xid)) THEN
        PERFORM pgslots._batch_truncate(1 - pgslots._batch_writable_segment());
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_reclaim(rotation pgslots._batch_rotation, thorough boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_standby_may_read() OR pgslots._batch_published_without_truncate() THEN
        PERFORM pgslots._batch_delete_delivered(0);
        PERFORM pgslots._batch_delete_delivered(1);
        IF thorough THEN
            PERFORM pgslots._batch_forget_empty_tracks(true);
        END IF;
    ELSE
        PERFORM pgslots._batch_rotate(rotation);
    END IF;
    -- The search reads every receipt. While there are many, it is left to the truncate that will remove them.
    IF thorough AND (SELECT coalesce(sum(r.messages), 0) < 20000 FROM (SELECT * FROM pgslots._batch_receipt LIMIT 20000) r) THEN
        PERFORM pgslots._batch_rescue();
    END IF;
END
$$;
