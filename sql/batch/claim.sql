-- The claim: the only way to read messages, and the only place where the rules are judged.

-- How many urgent batches in a row this session has claimed. The history cannot say, since others' batches come between.
CREATE OR REPLACE FUNCTION pgslots._batch_urgent_run() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.batch_urgent_run', true), ''), '0')::integer;

-- Up to two of the accepted destinations that have a batch, in the order in which to serve them. All of them is NULL.
CREATE OR REPLACE FUNCTION pgslots._batch_ready(first_destination integer, last_destination integer, accepted text[], skipped integer[])
RETURNS TABLE (destination_id integer, reason text, urgent boolean, last_batch bigint) {{ template "batch_inner" }} AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    own_urgent_run integer := pgslots._batch_urgent_run();
BEGIN
    RETURN QUERY
    WITH RECURSIVE returned AS (
        (SELECT r.destination_id, r.due_at FROM pgslots._batch_retry r
         WHERE r.batch_id IS NULL AND r.destination_id >= first_destination ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        SELECT next.* FROM returned previous, LATERAL (
            SELECT r.destination_id, r.due_at FROM pgslots._batch_retry r
            WHERE r.batch_id IS NULL AND r.destination_id > previous.destination_id ORDER BY 1, 2 LIMIT 1) next
        WHERE previous.destination_id < last_destination
    ), active AS (
        SELECT a.destination_id, array_agg(a.track) FILTER (WHERE a.due_at IS NULL) AS tracks,
               max((a.track).priority) AS top_priority, min(a.due_at) AS due_at
        FROM (SELECT t.destination_id, t AS track, NULL::timestamptz AS due_at
              FROM pgslots._batch_tracks(first_destination, last_destination) t, LATERAL (SELECT FROM pgslots._batch_unread(t, 1, NULL) LIMIT 1) u
              UNION ALL
              SELECT r.destination_id, NULL, r.due_at FROM returned r WHERE r.due_at <= moment AND r.destination_id <= last_destination) a
        WHERE a.destination_id <> ALL (skipped)
        GROUP BY a.destination_id
    ), in_turn AS MATERIALIZED (
        SELECT * FROM (
            SELECT a.*, d.max_count, d.max_bytes, d.max_age, coalesce(a.top_priority >= d.urgent_priority, false) AS urgent,
                   (SELECT h.batch_id FROM pgslots._batch_history h WHERE h.destination_id = a.destination_id
                    ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) AS last_batch
            FROM active a, LATERAL (SELECT * FROM pgslots._batch_destination d WHERE d.id = a.destination_id OFFSET 0) d
            WHERE accepted IS NULL OR d.name = ANY (accepted)) a
        -- Abandoned batches, then urgent messages, then whoever was served longest ago. After four urgent batches in a
        -- row, in this session or in all, one turn goes by age alone.
        ORDER BY CASE WHEN a.due_at <= 'epoch' THEN a.due_at END,
                 a.urgent AND own_urgent_run < 4 AND (
                     SELECT count(*) FILTER (WHERE h.urgent) < 4
                     FROM (SELECT * FROM pgslots._batch_history h ORDER BY h.batch_id DESC LIMIT 4) h) DESC,
                 a.last_batch NULLS FIRST, a.destination_id
    )
    SELECT a.destination_id, rule.reason, a.urgent, a.last_batch
    FROM in_turn a, LATERAL (
        SELECT CASE WHEN a.due_at IS NOT NULL THEN 'retry'
                    WHEN count(*) >= a.max_count THEN 'count'
                    WHEN sum(octet_length(m.payload)) >= a.max_bytes THEN 'bytes'
                    WHEN a.urgent THEN 'priority'
                    WHEN min(m.enqueued_at) <= moment - a.max_age THEN 'age' END AS reason
        FROM (SELECT m.payload, m.enqueued_at FROM unnest(a.tracks) t, pgslots._batch_unread(t, a.max_count, NULL) m
              WHERE a.due_at IS NULL LIMIT a.max_count) m) rule
    WHERE rule.reason IS NOT NULL
    LIMIT 2;
END
$$;

-- Picks a destination and locks it, or gives NULLs. A claim that is under way is waited for, but only briefly.
CREATE OR REPLACE FUNCTION pgslots._batch_choose(accepted text[], OUT chosen integer, OUT why text, OUT is_urgent boolean)
{{ template "batch_inner" }} AS $$
DECLARE
    -- {destination, until}: where a survey was slow and found just one destination ready, the next few claims skip it.
    hint    double precision[] := nullif(current_setting('pgslots.batch_hint', true), '')::double precision[];
    started double precision := date_part('epoch', clock_timestamp());
    hinted  integer := CASE WHEN hint[2] > started THEN hint[1]::integer END;
    skipped integer[] := '{}'::integer[];
    best    record;
    spent   double precision;
BEGIN
    WHILE chosen IS NULL LOOP
        SELECT r.*, count(*) OVER () AS ready INTO best
        FROM pgslots._batch_ready(coalesce(hinted, 0), coalesce(hinted, 2147483647), accepted, skipped) r LIMIT 1;
        spent := date_part('epoch', clock_timestamp()) - started;
        IF best.destination_id IS NULL THEN
            EXIT WHEN hinted IS NULL AND (skipped = '{}' OR spent > 0.05);
            PERFORM pg_sleep(0.001) WHERE hinted IS NULL;
            hinted := NULL;
            skipped := '{}'::integer[];
        ELSIF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, best.destination_id)) THEN
            skipped := skipped || best.destination_id;
        -- Otherwise a claim has got in between the survey and the lock.
        ELSIF best.last_batch IS NOT DISTINCT FROM (SELECT h.batch_id FROM pgslots._batch_history h
                WHERE h.destination_id = best.destination_id ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) THEN
            chosen := best.destination_id;
            why := best.reason;
            is_urgent := best.urgent;
        END IF;
    END LOOP;
    IF best.ready = 1 AND hinted IS NULL AND spent > 0.005 AND skipped = '{}' AND (
            SELECT count(*) > 50 FROM (SELECT FROM pgslots._batch_tracks(0, 2147483647) LIMIT 51) t) THEN
        PERFORM set_config('pgslots.batch_hint', ARRAY[chosen, started + least(10 * spent, 0.5)]::text, false);
    END IF;
END
$$;

-- Puts returned messages that are due into the batch: one cohort of failed ones, or else any that have not failed.
CREATE OR REPLACE FUNCTION pgslots._batch_take_returned(
    destination integer, batch bigint, room_count integer, room_bytes bigint,
    OUT taken integer, OUT taken_bytes bigint, OUT blocked boolean)
{{ template "batch_inner" }} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    failed bigint;
BEGIN
    SELECT r.cohort INTO failed FROM pgslots._batch_retry r
    WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.due_at, r.id LIMIT 1;
    WITH due AS (
        (SELECT r.id, r.due_at, octet_length(r.payload) AS bytes FROM pgslots._batch_retry r
         WHERE r.cohort = failed AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.id LIMIT room_count)
        UNION ALL
        (SELECT r.id, r.due_at, octet_length(r.payload) FROM pgslots._batch_retry r
         WHERE failed IS NULL AND r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment AND r.cohort IS NULL
         ORDER BY r.due_at, r.id LIMIT room_count)
    ), sized AS (
        SELECT d.id, d.bytes, sum(d.bytes) OVER earlier <= room_bytes OR row_number() OVER earlier = 1 AS fits
        FROM due d WINDOW earlier AS (ORDER BY d.due_at, d.id)
    ), marked AS (
        UPDATE pgslots._batch_retry r SET batch_id = batch WHERE r.id = ANY (ARRAY(SELECT s.id FROM sized s WHERE s.fits))
    )
    SELECT count(*) FILTER (WHERE s.fits), coalesce(sum(s.bytes) FILTER (WHERE s.fits), 0), bool_or(NOT s.fits) OR failed IS NOT NULL
    INTO taken, taken_bytes, blocked FROM sized s;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_claim(
    consumer text, lease interval DEFAULT NULL, destinations text[] DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_count integer DEFAULT NULL)
RETURNS SETOF pgslots.batch_message {{ template "batch_entry" }} AS $$
DECLARE
    claimant pgslots._batch_consumer;
    choice   record;
    rules    pgslots._batch_destination;
    held     pgslots._batch_lease;
    track    pgslots._batch_cursor;
    part     record;
    bytes    bigint := 0;
    blocked  boolean;
BEGIN
    lease := coalesce(lease, '30 s');
    PERFORM pgslots._batch_check_isolation(), pgslots._batch_require(lease BETWEEN '1 ms' AND '24 days', 'lease', 'between 1 ms and 24 days'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'), pgslots._batch_require(max_count > 0, 'max_count', 'at least 1');
    IF abs(date_part('epoch', clock_timestamp()) * 1000 - coalesce(pg_sequence_last_value('pgslots._batch_swept_at'), 0)) > 1000 THEN
        PERFORM pgslots.batch_sweep();
    END IF;
    -- Before any snapshot that reads messages: a truncate in between would hide those that were moved.
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    PERFORM pgslots._batch_skip_used_ids() WHERE pgslots._batch_ids_unchecked();
    claimant := pgslots._batch_note_consumer(consumer, destinations, lease);
    PERFORM pgslots._batch_recover_abandoned(consumer);
    choice := pgslots._batch_choose(coalesce(destinations, claimant.destinations));
    IF choice.chosen IS NULL THEN
        RETURN;
    END IF;

    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.id = choice.chosen;
    max_count := least(max_count, rules.max_count);
    max_bytes := least(max_bytes, rules.max_bytes);
    held := ROW(nextval('pgslots._batch_id'), rules.id, consumer, claimant.role, claimant.registration, 0, lease,
                clock_timestamp() + lease, '{}'::pgslots._batch_run[]);
    IF choice.why = 'retry' THEN
        SELECT * INTO held.messages, bytes, blocked FROM pgslots._batch_take_returned(rules.id, held.id, max_count, max_bytes);
    END IF;
    FOR track IN SELECT t.* FROM pgslots._batch_tracks(rules.id, rules.id) t, LATERAL (SELECT u.id FROM pgslots._batch_unread(t, 1, NULL) u LIMIT 1) head
                 ORDER BY t.priority DESC, head.id LOOP
        EXIT WHEN blocked OR held.messages = max_count;
        part := pgslots._batch_advance(track, held.id, max_count - held.messages, max_bytes - bytes, held.messages = 0);
        held.runs := held.runs || part.runs;
        held.messages := held.messages + part.taken;
        bytes := bytes + part.taken_bytes;
        blocked := part.blocked;
    END LOOP;
    IF held.messages = 0 THEN
        RETURN;
    END IF;

    IF choice.is_urgent OR pgslots._batch_urgent_run() > 0 THEN
        PERFORM set_config('pgslots.batch_urgent_run',
                           CASE WHEN choice.is_urgent THEN least(pgslots._batch_urgent_run() + 1, 4) ELSE 0 END::text, false);
    END IF;
    INSERT INTO pgslots._batch_lease SELECT held.*;
    INSERT INTO pgslots._batch_history VALUES (held.id, rules.id, clock_timestamp(), choice.why, choice.is_urgent, held.messages, bytes);
    DELETE FROM pgslots._batch_history h WHERE h.batch_id = (
        SELECT old.batch_id FROM pgslots._batch_history old WHERE old.destination_id = rules.id
        ORDER BY old.destination_id DESC, old.batch_id DESC OFFSET 100 LIMIT 1);
    IF choice.why = 'retry' THEN
        RETURN QUERY SELECT held.id, rules.name COLLATE "default", choice.why, r.id, r.payload, r.attempts + 1, r.priority, r.enqueued_at
        FROM pgslots._batch_retry r WHERE r.batch_id = held.id ORDER BY r.due_at, r.id;
    END IF;
    RETURN QUERY SELECT held.id, rules.name COLLATE "default", choice.why, m.id, m.payload, 1, m.priority, m.enqueued_at
    FROM pgslots._batch_run_messages(rules.id, held.runs) m;
END
$$;
