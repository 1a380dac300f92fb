-- Receipts are the evidence that a message went to a consumer. A cursor only says where to look for the next one.

{{- /* These read whole tables, so they undo what batch_entry pins. */}}
{{ define "batch_bulk" -}}
LANGUAGE plpgsql SET enable_seqscan = on SET enable_sort = on SET jit = off
{{- end }}

CREATE OR REPLACE FUNCTION pgslots._batch_all_have_receipts(old integer) RETURNS boolean STABLE {{ template "batch_bulk" }} AS $$
BEGIN
    RETURN (SELECT ARRAY[count(*), coalesce(sum(hashint8(m.id)), 0)] FROM pgslots._batch_message m WHERE m.segment = old)
         = (SELECT ARRAY[coalesce(sum(r.messages), 0), coalesce(sum(r.checksum), 0)::bigint] FROM pgslots._batch_receipt r WHERE r.segment = old);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_passed() RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM pgslots._batch_cursor c, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) AND (m.xid, m.id) <= (c.after_xid, c.after_id)
          AND (m.id > c.gap_after_ids[array_position(c.gap_xids, m.xid)]) IS NOT TRUE
        OFFSET 0) m;
END;

-- Messages that a cursor has passed and no claim has taken. There are none unless rows came from elsewhere, as when a
-- logical subscriber is consumed from while the publisher still takes messages.
CREATE OR REPLACE FUNCTION pgslots._batch_stranded() RETURNS SETOF pgslots._batch_message STABLE {{ template "batch_bulk" }} AS $$
BEGIN
    -- The sums are much the cheaper, and almost always agree.
    IF (SELECT coalesce(sum(hashint8(m.id)), 0) FROM pgslots._batch_passed() m) = (SELECT coalesce(sum(r.checksum), 0) FROM pgslots._batch_receipt r) THEN
        RETURN;
    END IF;
    -- No join, which stale statistics could turn into a nested loop.
    RETURN QUERY SELECT m.* FROM (
        SELECT p.destination_id, p.priority, p.era, p.xid, p.id FROM pgslots._batch_passed() p
        EXCEPT SELECT r.destination_id, r.priority, r.era, taken.xid, taken.id FROM pgslots._batch_receipt r, pgslots._batch_receipt_keys(r.xids, r.ids) taken
    ) k, LATERAL pgslots._batch_message_at(k.destination_id, k.priority, k.era, k.xid, k.id) m;
END
$$;

-- Sends stranded messages as it would returned ones.
CREATE OR REPLACE FUNCTION pgslots._batch_rescue() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rescued pgslots._batch_receipt;
BEGIN
    FOR rescued IN
        WITH stranded AS MATERIALIZED (
            SELECT * FROM pgslots._batch_stranded()
        ), queued AS (
            -- One whose id is in use stays stranded until that other message has gone.
            INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, payload)
            SELECT DISTINCT ON (m.id) m.id, m.destination_id, m.priority, m.enqueued_at, now(), m.payload FROM stranded m
            ON CONFLICT DO NOTHING RETURNING id, enqueued_at
        )
        INSERT INTO pgslots._batch_receipt
        SELECT nextval('pgslots._batch_id'), sum(hashint8(m.id)), m.destination_id, m.priority, m.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
        FROM stranded m WHERE ((m.id, m.enqueued_at) IN (SELECT * FROM queued)) IS TRUE
        GROUP BY m.destination_id, m.priority, m.era, m.segment, m.id / 1000
        RETURNING *
    LOOP
        -- The tally has had them all along.
        PERFORM pgslots._batch_came_back(rescued.destination_id, 0, NULL);
    END LOOP;
END
$$;

-- Writes the receipts that schema version 2 did not, trusting its cursors. Returns whether none is missing any more.
CREATE OR REPLACE FUNCTION pgslots._batch_adopt() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE NOT c.has_receipts) THEN
        RETURN true;
    END IF;
    -- These receipts will name no batch, and so keep no leased message.
    PERFORM pgslots._batch_unpin(held.l) FROM (SELECT l FROM pgslots._batch_lease l WHERE l.runs <> '{}' FOR UPDATE SKIP LOCKED) held;
    IF EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.runs <> '{}') THEN
        RETURN false;
    END IF;
    WITH adopted AS (
        UPDATE pgslots._batch_cursor c SET has_receipts = true
        WHERE c.ctid = ANY (ARRAY(SELECT old.ctid FROM pgslots._batch_cursor old WHERE NOT old.has_receipts FOR UPDATE SKIP LOCKED))
        RETURNING c.destination_id, c.priority, c.era
    )
    INSERT INTO pgslots._batch_receipt
    SELECT nextval('pgslots._batch_id'), sum(hashint8(m.id)), m.destination_id, m.priority, m.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
    FROM pgslots._batch_stranded() m WHERE ((m.destination_id, m.priority, m.era) IN (SELECT * FROM adopted)) IS TRUE
    GROUP BY m.destination_id, m.priority, m.era, m.segment, m.id / 1000;
    RETURN NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE NOT c.has_receipts);
END
$$;

-- For "pgslots doctor".
CREATE OR REPLACE FUNCTION pgslots._batch_count_stranded() RETURNS TABLE (destination text, messages bigint)
STABLE {{ template "batch_entry" }} AS $$
BEGIN
    RETURN QUERY SELECT d.name COLLATE "default", count(*)
    FROM pgslots._batch_stranded() m JOIN pgslots._batch_destination d ON d.id = m.destination_id
    WHERE NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE c.destination_id = d.id AND NOT c.has_receipts)
    GROUP BY d.name ORDER BY d.name;
END
$$;
