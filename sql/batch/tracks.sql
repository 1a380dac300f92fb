-- Reading new messages. These SQL functions are inlined into their callers' plans.

CREATE OR REPLACE FUNCTION pgslots._batch_cursor_of(destination integer, of_priority integer, of_era integer)
RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT destination, of_priority, of_era, c.version, coalesce(c.after_xid, 0), coalesce(c.after_id, 0),
           coalesce(c.gap_xids, '{}'), coalesce(c.gap_after_ids, '{}'), coalesce(c.has_receipts, true)
    FROM (SELECT) always LEFT JOIN (
        SELECT * FROM pgslots._batch_cursor c WHERE (c.destination_id, c.priority, c.era) = (destination, of_priority, of_era)
        ORDER BY c.version DESC LIMIT 1) c ON true;
END;

-- The cursors of a destination's tracks, from the highest priority down. It looks for messages only between the tracks
-- that have cursors, and so never steps over the deleted rows that those may start with.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks(destination integer) RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track (priority, era) AS (
        SELECT 2147483648, 0
        UNION ALL
        SELECT next.priority::bigint, next.era FROM track t LEFT JOIN LATERAL (
            SELECT c.priority, c.era FROM pgslots._batch_cursor c
            WHERE c.destination_id = destination AND (c.priority, c.era) < (t.priority, t.era)
            ORDER BY 1 DESC, 2 DESC LIMIT 1) known ON true,
        LATERAL (
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority = t.priority AND m.era < t.era
               AND m.era > CASE WHEN known.priority = t.priority THEN known.era ELSE -2147483649 END ORDER BY 2 DESC LIMIT 1)
            UNION ALL
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority < t.priority AND m.priority > coalesce(known.priority, -2147483649)
             ORDER BY 1 DESC, 2 DESC LIMIT 1)
            UNION ALL
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority = known.priority AND m.era > known.era AND known.priority < t.priority
             ORDER BY 2 DESC LIMIT 1)
            UNION ALL
            SELECT known.priority, known.era WHERE known.priority IS NOT NULL
            LIMIT 1) next
    )
    SELECT c.* FROM track t, pgslots._batch_cursor_of(destination, t.priority::integer, t.era) c WHERE t.priority < 2147483648;
END;

-- The cursors of the tracks that have rows in one segment, of all destinations.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks_in(only_segment integer) RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track AS (
        (SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m WHERE m.segment = only_segment ORDER BY 1, 2, 3 LIMIT 1)
        UNION ALL
        SELECT next.* FROM track t, LATERAL (
            SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
            WHERE m.segment = only_segment AND (m.destination_id, m.priority, m.era) > (t.destination_id, t.priority, t.era)
            ORDER BY 1, 2, 3 LIMIT 1) next
    )
    SELECT c.* FROM track t, pgslots._batch_cursor_of(t.destination_id, t.priority, t.era) c;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_beyond(track pgslots._batch_cursor, most integer, only_segment integer)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_message m
    WHERE (m.destination_id, m.priority, m.era) = (track.destination_id, track.priority, track.era)
      AND (m.xid, m.id) > (track.after_xid, track.after_id) AND (only_segment IS NULL OR m.segment = only_segment)
    ORDER BY m.xid, m.id LIMIT most;
END;

-- What a cursor has not read, in order: up to "most" rows from each gap, and as many from beyond it. NULL means all of them, and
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
    SELECT * FROM pgslots._batch_beyond(track, most, only_segment);
END;

CREATE OR REPLACE FUNCTION pgslots._batch_message_at(destination integer, at_priority integer, at_era integer, at_xid bigint, at_id bigint)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_message m
    WHERE (m.destination_id, m.priority, m.era, m.xid, m.id) = (destination, at_priority, at_era, at_xid, at_id) LIMIT 1;
END;

-- A receipt for messages of one transaction names it once.
CREATE OR REPLACE FUNCTION pgslots._batch_receipt_keys(xids bigint[], ids bigint[]) RETURNS TABLE (xid bigint, id bigint) LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT coalesce(k.xid, k.first_xid), k.id FROM (SELECT unnest(xids) AS xid, unnest(ids) AS id, xids[1] AS first_xid) k;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_read_front(track pgslots._batch_cursor, most integer) RETURNS pgslots._batch_front
STABLE LANGUAGE plpgsql AS $$
DECLARE
    front pgslots._batch_front;
BEGIN
    IF track.gap_xids = '{}' THEN
        SELECT track, pg_current_snapshot(), count(*), coalesce(sum(octet_length(m.payload)), 0), min(m.enqueued_at), sum(hashint8(m.id)),
               array_agg(m.xid), array_agg(m.id), array_agg(m.segment), false
        INTO front FROM pgslots._batch_beyond(track, most, NULL) m;
    ELSE
        SELECT track, pg_current_snapshot(), count(*), coalesce(sum(octet_length(m.payload)), 0), min(m.enqueued_at), sum(hashint8(m.id)),
               array_agg(m.xid), array_agg(m.id), array_agg(m.segment), false
        INTO front FROM (SELECT * FROM pgslots._batch_unread(track, NULL, NULL) LIMIT most) m;
    END IF;
    RETURN front;
END
$$;

-- Whether a transaction that was open may yet add messages among those of the front.
CREATE OR REPLACE FUNCTION pgslots._batch_has_gaps(front pgslots._batch_front) RETURNS boolean
LANGUAGE sql STABLE
RETURN (front.track).gap_xids <> '{}' OR pg_snapshot_xmin(front.seen)::text::bigint <= front.xids[front.messages];

-- The messages of a front, in order.
CREATE OR REPLACE FUNCTION pgslots._batch_front_messages(track pgslots._batch_cursor, ids bigint[])
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_unread(track, NULL, NULL) m WHERE (m.id IN (SELECT unnest(ids))) IS TRUE LIMIT cardinality(ids);
END;

-- Moves a cursor past its front, and writes the receipts. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_pass(front pgslots._batch_front, batch bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    track    pgslots._batch_cursor := front.track;
    last_xid bigint := front.xids[front.messages];
    last_id  bigint := front.ids[front.messages];
    open     bigint[];
    moved    pgslots._batch_cursor := track;
BEGIN
    IF front.segments[1] = ALL (front.segments) THEN
        INSERT INTO pgslots._batch_receipt
        VALUES (batch, front.checksum, track.destination_id, track.priority, track.era, front.messages, front.segments[1],
                CASE WHEN front.xids[1] = last_xid THEN ARRAY[last_xid] ELSE front.xids END, front.ids);
    ELSE
        INSERT INTO pgslots._batch_receipt
        SELECT batch, sum(hashint8(m.id)), track.destination_id, track.priority, track.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
        FROM unnest(front.xids, front.ids, front.segments) m (xid, id, segment) GROUP BY m.segment;
    END IF;

    IF (last_xid, last_id) > (track.after_xid, track.after_id) THEN
        moved.after_xid := last_xid;
        moved.after_id := last_id;
    END IF;
    IF pgslots._batch_has_gaps(front) THEN
        -- Our own transaction may enqueue more, so it counts as open, and it can be ahead of others that the snapshot does
        -- not list yet. A prepared transaction stays open from one era to the next.
        open := ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(front.seen) x
                      UNION SELECT generate_series(pg_snapshot_xmax(front.seen)::text::bigint, last_xid)
                            WHERE last_xid = pg_current_xact_id()::text::bigint
                      UNION SELECT pg_current_xact_id()::text::bigint);
        -- A gap stays while its transaction is open, or has rows that we did not reach.
        SELECT coalesce(array_agg(gap.xid ORDER BY gap.xid), '{}'),
               coalesce(array_agg(coalesce(front.ids[(SELECT max(place) FROM unnest(array_positions(front.xids, gap.xid)) place)], gap.after_id)
                                  ORDER BY gap.xid), '{}')
        INTO moved.gap_xids, moved.gap_after_ids
        FROM (SELECT * FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id)
              WHERE gap.xid >= last_xid OR gap.xid = ANY (open)
              UNION ALL
              SELECT x, CASE WHEN x = track.after_xid THEN track.after_id ELSE 0 END FROM unnest(open) x
              WHERE x >= track.after_xid AND x < last_xid) gap;
    END IF;

    moved.version := greatest(batch, track.version + 1);
    UPDATE pgslots._batch_cursor c
    SET version = moved.version, after_xid = moved.after_xid, after_id = moved.after_id,
        gap_xids = moved.gap_xids, gap_after_ids = moved.gap_after_ids
    WHERE (c.destination_id, c.priority, c.era, c.version) = (track.destination_id, track.priority, track.era, track.version);
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_cursor SELECT moved.*;
    END IF;
    PERFORM set_config('pgslots.batch_passed', 'on', true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_most_withdrawn() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 20000;

-- Takes some of a destination's new messages without sending them, and returns how many. Those that are kept go
-- to its ordered line. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_withdraw(destination integer, keep boolean) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    track pgslots._batch_cursor;
    front pgslots._batch_front;
    total integer := 0;
BEGIN
    FOR track IN SELECT * FROM pgslots._batch_tracks(destination) LOOP
        front := pgslots._batch_read_front(track, pgslots._batch_most_withdrawn() - total);
        CONTINUE WHEN front.messages = 0;
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, fresh, payload)
        SELECT m.id, m.destination_id, m.priority, m.enqueued_at, m.enqueued_at, true, m.payload
        FROM pgslots._batch_front_messages(track, front.ids) m WHERE keep;
        PERFORM pgslots._batch_pass(front, nextval('pgslots._batch_id'));
        total := total + front.messages;
    END LOOP;
    RETURN total;
END
$$;
