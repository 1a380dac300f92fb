-- Housekeeping, which claims run at most once a second. Space returns by writing to one segment while the other drains,
-- and truncating that.

CREATE OR REPLACE FUNCTION pgslots._batch_segment_needed(old integer) RETURNS boolean {{ template "batch_inner" }} AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgslots._batch_tracks(0, 2147483647) t, pgslots._batch_unread(t, 1, old))
        OR EXISTS (SELECT FROM pgslots._batch_lease l, pgslots._batch_run_messages(l.destination_id, l.runs) m WHERE m.segment = old);
END
$$;

-- Moves some waiting messages out of the old segment, so that one slow destination cannot pin it. Their keys stay, and so
-- do the cursors. Unless forced it moves them only if they are few. Returns their bytes.
CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer, forced boolean) RETURNS bigint
{{ template "batch_inner" }} AS $$
DECLARE
    runs  record;
    moved bigint := 0;
BEGIN
    FOR runs IN
        WITH waiting AS MATERIALIZED (
            SELECT m.destination_id, m.priority, m.era, m.xid, m.id, octet_length(m.payload) + 100 AS bytes
            FROM pgslots._batch_tracks(0, 2147483647) t, pgslots._batch_unread(t, 1000, old) m LIMIT 1000
        )
        SELECT w.* FROM waiting w WHERE forced OR (SELECT count(*) FROM waiting) < 1000
    LOOP
        UPDATE pgslots._batch_message m SET segment = (1 - old)::smallint
        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id) = (old, runs.destination_id, runs.priority, runs.era, runs.xid, runs.id);
        moved := moved + runs.bytes;
        EXIT WHEN moved > 4194304;
    END LOOP;
    RETURN moved;
END
$$;

-- Gives up at once rather than make anyone wait behind a reader such as pg_dump.
CREATE OR REPLACE FUNCTION pgslots._batch_truncate(old integer) RETURNS void {{ template "batch_inner" }} SET lock_timeout = '10ms' AS $$
BEGIN
    {{- range list 0 1 }}
    IF old = {{ . }} THEN
        LOCK TABLE pgslots._batch_message_{{ . }} IN ACCESS EXCLUSIVE MODE;
        -- Only this look is safe: no claim or late producer is under way now.
        IF NOT pgslots._batch_segment_needed(old) THEN
            TRUNCATE pgslots._batch_message_{{ . }};
        END IF;
    END IF;
    {{- end }}
    DELETE FROM pgslots._batch_cursor c WHERE NOT EXISTS (
        SELECT FROM pgslots._batch_message m WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) OFFSET 0);
    UPDATE pgslots._batch_rotation SET drained_at = NULL, drained_xid = NULL;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_reclaim() RETURNS void {{ template "batch_inner" }} AS $$
DECLARE
    old      integer := 1 - coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::integer;
    sizes    bigint[] := ARRAY[pg_relation_size('pgslots._batch_message_0'), pg_relation_size('pgslots._batch_message_1')];
    written  bigint := pg_table_size(format('pgslots._batch_message_%s', 1 - old)::regclass);
    rotation pgslots._batch_rotation;
    moved    bigint;
BEGIN
    SELECT * INTO rotation FROM pgslots._batch_rotation;
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_rotation (rotated_at, moved_bytes) VALUES (now(), 0) RETURNING * INTO rotation;
    END IF;

    IF sizes[old + 1] = 0 THEN
        -- What was moved in is no reason to move it again.
        IF written > 1048576 + 4 * rotation.moved_bytes OR sizes[2 - old] > 0 AND rotation.rotated_at < now() - interval '5 min' THEN
            PERFORM setval('pgslots._batch_segment', old);
            UPDATE pgslots._batch_rotation SET rotated_at = now(), moved_bytes = 0, drained_at = NULL, drained_xid = NULL;
        END IF;
    ELSIF rotation.drained_at IS NULL THEN
        moved := pgslots._batch_move_stragglers(old, written > 2 * pg_table_size(format('pgslots._batch_message_%s', old)::regclass));
        IF NOT pgslots._batch_segment_needed(old) THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, drained_at = now(), drained_xid = pg_current_xact_id();
        ELSIF moved > 0 THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved;
        END IF;
    -- TRUNCATE ignores snapshots. An older one may be a dump's that has yet to lock the table, so it gets a minute to do so.
    ELSIF rotation.drained_at < now() - interval '1 min' OR NOT EXISTS (
            SELECT FROM pg_stat_activity a
            WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
              AND age(a.backend_xmin) >= age(rotation.drained_xid::xid)) THEN
        PERFORM pgslots._batch_truncate(old);
    END IF;
END
$$;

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
    -- First, while this transaction holds nothing that another claim could be waiting for.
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
