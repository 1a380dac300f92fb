-- Reading new messages. These SQL functions are inlined into their callers' plans.

-- The cursor of each track that has rows, read or not, for a range of destinations. It hops through the index.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks(first_destination integer, last_destination integer)
RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track AS (
        (SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
         WHERE m.destination_id >= first_destination ORDER BY 1, 2, 3 LIMIT 1)
        UNION ALL
        SELECT next.* FROM track t, LATERAL (
            SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
            WHERE (m.destination_id, m.priority, m.era) > (t.destination_id, t.priority, t.era) ORDER BY 1, 2, 3 LIMIT 1) next
        WHERE t.destination_id <= last_destination
    )
    SELECT t.destination_id, t.priority, t.era, c.version, coalesce(c.after_xid, 0), coalesce(c.after_id, 0),
           coalesce(c.gap_xids, '{}'), coalesce(c.gap_after_ids, '{}'), coalesce(c.has_receipts, true)
    FROM track t LEFT JOIN LATERAL (
        SELECT * FROM pgslots._batch_cursor c WHERE (c.destination_id, c.priority, c.era) = (t.destination_id, t.priority, t.era)
        ORDER BY c.version DESC LIMIT 1) c ON true
    WHERE t.destination_id <= last_destination;
END;

-- What a cursor has not read: up to "most" rows from each gap, and as many from beyond it. NULL means all of them, and
-- both segments.
CREATE OR REPLACE FUNCTION pgslots._batch_unread(track pgslots._batch_cursor, most integer, only_segment integer)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id), LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (track.destination_id, track.priority, track.era, gap.xid)
          AND m.id > gap.after_id AND (only_segment IS NULL OR m.segment = only_segment)
        ORDER BY m.id LIMIT most) m
    UNION ALL
    (SELECT * FROM pgslots._batch_message m
     WHERE (m.destination_id, m.priority, m.era) = (track.destination_id, track.priority, track.era)
       AND (m.xid, m.id) > (track.after_xid, track.after_id) AND (only_segment IS NULL OR m.segment = only_segment)
     ORDER BY m.xid, m.id LIMIT most);
END;

CREATE OR REPLACE FUNCTION pgslots._batch_message_at(destination integer, at_priority integer, at_era integer, at_xid bigint, at_id bigint)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_message m
    WHERE (m.destination_id, m.priority, m.era, m.xid, m.id) = (destination, at_priority, at_era, at_xid, at_id) LIMIT 1;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_run_messages(destination integer, runs pgslots._batch_run[])
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM unnest(runs) run, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (destination, run.priority, run.era, run.xid)
          AND m.id BETWEEN run.first_id AND run.last_id
        ORDER BY m.id) m;
END;

-- Everything that waits for a destination, new or returned.
CREATE OR REPLACE FUNCTION pgslots._batch_backlog(destination integer)
RETURNS TABLE (priority integer, enqueued_at timestamptz, bytes integer, returned boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.priority, m.enqueued_at, octet_length(m.payload), false
    FROM pgslots._batch_tracks(destination, destination) t, pgslots._batch_unread(t, NULL, NULL) m
    UNION ALL
    SELECT r.priority, r.enqueued_at, octet_length(r.payload), true
    FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL;
END;

-- Takes a track's next messages, as many as fit, and moves its cursor. With must_take, the first fits whatever its size.
-- "blocked" says that one was left behind for lack of bytes. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_advance(
    track pgslots._batch_cursor, batch bigint, room_count integer, room_bytes bigint, must_take boolean,
    OUT runs pgslots._batch_run[], OUT taken integer, OUT taken_bytes bigint, OUT blocked boolean)
{{ template "batch_inner" }} AS $$
DECLARE
    seen    pg_snapshot;
    open    bigint[];
    last    pgslots._batch_run;
    moved   pgslots._batch_cursor := track;
BEGIN
    -- One statement, so that the snapshot noted is the one that the rows were read with.
    SELECT pg_current_snapshot(),
           array_agg((g.xid, g.first_id, g.last_id, track.priority, track.era)::pgslots._batch_run ORDER BY g.xid) FILTER (WHERE g.fits),
           coalesce(sum(g.messages) FILTER (WHERE g.fits), 0), coalesce(sum(g.bytes) FILTER (WHERE g.fits), 0), bool_or(NOT g.fits)
    INTO seen, runs, taken, taken_bytes, blocked
    FROM (
        SELECT m.xid, m.fits, min(m.id) AS first_id, max(m.id) AS last_id, count(*) AS messages, sum(m.bytes) AS bytes
        FROM (
            SELECT m.*, sum(m.bytes) OVER earlier <= room_bytes OR must_take AND row_number() OVER earlier = 1 AS fits
            FROM (SELECT u.xid, u.id, octet_length(u.payload) AS bytes FROM pgslots._batch_unread(track, room_count, NULL) u
                  ORDER BY 1, 2 LIMIT room_count) m
            WINDOW earlier AS (ORDER BY m.xid, m.id ROWS UNBOUNDED PRECEDING)
        ) m GROUP BY m.xid, m.fits
    ) g;
    IF runs IS NULL THEN
        RETURN;
    END IF;

    INSERT INTO pgslots._batch_receipt
    SELECT batch, sum(hashint8(m.id)), track.destination_id, track.priority, track.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
    FROM pgslots._batch_run_messages(track.destination_id, runs) m GROUP BY m.segment;

    last := runs[cardinality(runs)];
    IF (last.xid, last.last_id) > (track.after_xid, track.after_id) THEN
        moved.after_xid := last.xid;
        moved.after_id := last.last_id;
    END IF;
    -- Our own transaction may enqueue more, so it counts as open, and it can be ahead of others that the snapshot does not
    -- list yet. A prepared transaction stays open from one era to the next.
    open := ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(seen) x
                  UNION SELECT generate_series(pg_snapshot_xmax(seen)::text::bigint, last.xid) WHERE last.xid = pg_current_xact_id()::text::bigint
                  UNION SELECT pg_current_xact_id()::text::bigint);
    -- A gap stays while its transaction is open, or has rows that we did not reach.
    SELECT coalesce(array_agg(gap.xid ORDER BY gap.xid), '{}'),
           coalesce(array_agg(coalesce((SELECT r.last_id FROM unnest(runs) r WHERE r.xid = gap.xid), gap.after_id) ORDER BY gap.xid), '{}')
    INTO moved.gap_xids, moved.gap_after_ids
    FROM (SELECT * FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id)
          WHERE gap.xid >= last.xid OR gap.xid = ANY (open)
          UNION ALL
          SELECT x, CASE WHEN x = track.after_xid THEN track.after_id ELSE 0 END FROM unnest(open) x
          WHERE x >= track.after_xid AND x < last.xid) gap;

    moved.version := batch;
    IF track.version IS NULL THEN
        INSERT INTO pgslots._batch_cursor SELECT moved.*;
    ELSE
        UPDATE pgslots._batch_cursor c
        SET version = greatest(batch, track.version + 1), after_xid = moved.after_xid, after_id = moved.after_id,
            gap_xids = moved.gap_xids, gap_after_ids = moved.gap_after_ids
        WHERE (c.destination_id, c.priority, c.era, c.version) = (track.destination_id, track.priority, track.era, track.version);
    END IF;
END
$$;
