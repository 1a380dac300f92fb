-- Which of the chosen destination's messages a claim takes.

-- The returned message to build a batch around: the one that has been due longest. But when retries have fallen behind,
-- about every other turn goes to an urgent or a recent one, so that an old heap of bad messages does not hold them up.
CREATE OR REPLACE FUNCTION pgslots._batch_next_cohort(look pgslots._batch_look, moment timestamptz) RETURNS bigint
STABLE LANGUAGE plpgsql AS $$
DECLARE
    destination integer := (look.rules).id;
    favoured    bigint;
BEGIN
    IF look.retry_at BETWEEN timestamptz 'epoch' + interval '1 s' AND moment - interval '250 ms' AND hashint8((look.previous).batch_id) % 2 = 0 THEN
        SELECT r.cohort INTO favoured FROM (
            (SELECT r.cohort, r.due_at FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.priority > 0
             ORDER BY r.priority DESC, r.id DESC LIMIT 500)
            UNION ALL
            (SELECT r.cohort, r.due_at FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL
             ORDER BY r.fresh DESC, r.id DESC LIMIT 500)) r
        WHERE r.due_at <= moment AND r.cohort IS NOT NULL AND look.retry_failed LIMIT 1;
    END IF;
    RETURN coalesce(favoured, (SELECT r.cohort FROM pgslots._batch_retry r
                               WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.due_at, r.id LIMIT 1));
END
$$;

-- The ids of returned messages that may go together, in order: one cohort of failed ones, or else any that have not failed.
-- In an ordered line they end at the first that may not. "closed" says that no new message may join them.
CREATE OR REPLACE FUNCTION pgslots._batch_due_together(look pgslots._batch_look, most integer, OUT ids bigint[], OUT closed boolean)
STABLE LANGUAGE plpgsql AS $$
DECLARE
    destination integer := (look.rules).id;
    moment      timestamptz := clock_timestamp();
    failed      bigint;
    outside     bigint;
    preferred   bigint[];
BEGIN
    IF (look.rules).ordered THEN
        -- A producer whose snapshot is older than the rule writes to a segment, and may have committed since the survey.
        SELECT min(m.id) INTO outside FROM pgslots._batch_tracks(destination) t, pgslots._batch_unread(t, NULL, NULL) m;
        ids := ARRAY(SELECT r.id FROM (
            SELECT r.id, r.fresh, bool_and(r.due_at <= moment OR r.fresh) OVER earlier
                         AND count(*) FILTER (WHERE (r.fresh, r.cohort) IS DISTINCT FROM (head.fresh, head.cohort)) OVER earlier = 0 AS joins
            FROM (SELECT * FROM pgslots._batch_line(destination) LIMIT 1) head, (SELECT * FROM pgslots._batch_line(destination) LIMIT most) r
            WINDOW earlier AS (ORDER BY r.fresh, r.id)) r
            WHERE r.joins AND (r.fresh AND r.id > outside) IS NOT TRUE);
        closed := true;
        RETURN;
    END IF;
    -- New messages that expire go by priority, except in about every fifth batch.
    preferred := ARRAY(SELECT r.id FROM (
        SELECT r.id, r.fresh, r.expires_at FROM pgslots._batch_retry r
        WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.priority > 0 AND r.priority = (
            SELECT max(o.priority) FROM pgslots._batch_retry o WHERE o.destination_id = destination AND o.batch_id IS NULL AND o.priority > 0)
        ORDER BY r.id LIMIT most + 1000::bigint) r
        WHERE r.fresh AND r.expires_at IS NOT NULL AND look.retry_at > 'epoch' AND hashint8((look.previous).batch_id) % 5 IS DISTINCT FROM 0 LIMIT most);
    failed := CASE WHEN preferred = '{}' THEN pgslots._batch_next_cohort(look, moment) END;
    closed := failed IS NOT NULL;
    IF closed THEN
        ids := ARRAY(SELECT r.id FROM (SELECT r.id, r.due_at FROM pgslots._batch_retry r WHERE r.cohort = failed AND r.batch_id IS NULL ORDER BY r.id) r
                     WHERE r.due_at <= moment LIMIT most);
    ELSE
        -- It does not look far, since a heap of failed ones may come next.
        ids := preferred || ARRAY(SELECT r.id FROM (SELECT r.id, r.cohort FROM pgslots._batch_retry r
                                                    WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment
                                                    ORDER BY r.due_at, r.id LIMIT most + 1000::bigint) r
                                  WHERE r.cohort IS NULL AND r.id <> ALL (preferred) LIMIT most - cardinality(preferred));
    END IF;
END
$$;

-- Puts as many of those into the batch as fit. The first fits whatever its size. "expiring" says that it is a new message
-- that expires, since those wait among the returned ones.
CREATE OR REPLACE FUNCTION pgslots._batch_take_returned(
    look pgslots._batch_look, batch bigint, room_count integer, room_bytes bigint,
    OUT taken integer, OUT taken_bytes bigint, OUT closed boolean, OUT expiring boolean)
LANGUAGE plpgsql AS $$
DECLARE
    due record := pgslots._batch_due_together(look, room_count);
BEGIN
    expiring := (SELECT r.fresh AND r.expires_at IS NOT NULL FROM pgslots._batch_retry r WHERE r.id = due.ids[1]);
    WITH sized AS (
        SELECT d.id, d.bytes, sum(d.bytes) OVER (ORDER BY d.place) <= room_bytes OR d.place = 1 AS fits
        FROM (SELECT d.*, (SELECT octet_length(r.payload) FROM pgslots._batch_retry r WHERE r.id = d.id) AS bytes
              FROM unnest(due.ids) WITH ORDINALITY d (id, place) OFFSET 0) d
    ), marked AS (
        UPDATE pgslots._batch_retry r SET batch_id = batch, fresh = false WHERE r.id = ANY (ARRAY(SELECT s.id FROM sized s WHERE s.fits))
    )
    SELECT count(*) FILTER (WHERE s.fits), coalesce(sum(s.bytes) FILTER (WHERE s.fits), 0), due.closed OR bool_or(NOT s.fits) IS TRUE
    INTO taken, taken_bytes, closed FROM sized s;
END
$$;

-- A track's front, cut to fit. With must_take, the first message fits whatever its size. "known" spares a second reading,
-- if it is of that track and fits.
CREATE OR REPLACE FUNCTION pgslots._batch_fitting_front(
    track pgslots._batch_cursor, known pgslots._batch_front, room_count integer, room_bytes bigint, must_take boolean)
RETURNS pgslots._batch_front LANGUAGE plpgsql AS $$
DECLARE
    front pgslots._batch_front;
BEGIN
    -- A purge may have moved the cursor since the survey.
    SELECT * INTO track FROM pgslots._batch_cursor_of(track.destination_id, track.priority, track.era);
    front := CASE WHEN known.track = track AND known.messages <= room_count THEN known ELSE pgslots._batch_read_front(track, room_count) END;
    WHILE front.bytes > room_bytes AND front.messages > must_take::integer LOOP
        SELECT greatest(count(*), must_take::integer) INTO room_count FROM (
            SELECT sum(octet_length(m.payload)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
            FROM pgslots._batch_unread(track, NULL, NULL) m LIMIT front.messages) m
        WHERE m.bytes <= room_bytes;
        front := pgslots._batch_read_front(track, room_count);
        front.cut := true;
    END LOOP;
    RETURN front;
END
$$;

-- The tracks by priority. Every fifth batch starts with a lower one whose first message is far past max_age, if any is.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks_in_turn(look pgslots._batch_look, turn bigint) RETURNS pgslots._batch_cursor[]
STABLE LANGUAGE plpgsql AS $$
DECLARE
    starved integer;
BEGIN
    IF turn % 5 = 0 AND cardinality(look.tracks) > 1 THEN
        SELECT place INTO starved
        FROM generate_subscripts(look.tracks, 1) place, LATERAL (SELECT u.enqueued_at FROM pgslots._batch_unread(look.tracks[place], 1, NULL) u LIMIT 1) head
        WHERE look.tracks[place].priority < look.tracks[1].priority
          AND head.enqueued_at < clock_timestamp() - greatest(3 * (look.rules).max_age, '1 s')
        ORDER BY head.enqueued_at LIMIT 1;
    END IF;
    RETURN CASE WHEN starved IS NULL THEN look.tracks ELSE look.tracks[starved] || look.tracks[:starved - 1] || look.tracks[starved + 1:] END;
END
$$;
