-- The events.

-- A governor that never rests must not push out the rest, so each queue keeps some of every kind and hour first.
-- Returns the size that is left.
CREATE OR REPLACE FUNCTION pgslots._history_thin_events(max_bytes bigint DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    allowed bigint := least(max_bytes, 4000000);
    bytes   bigint := (SELECT coalesce(sum(pg_column_size(e.*)), 0) FROM pgslots._history_event e);
BEGIN
    IF bytes > allowed THEN
        DELETE FROM pgslots._history_event e USING (
            SELECT r.id, sum(r.bytes) OVER (ORDER BY r.rank, r.at DESC, r.id) AS bytes
            FROM (SELECT e.id, e.at, pg_column_size(e.*) AS bytes,
                         row_number() OVER (PARTITION BY date_bin('1 hour', e.at, 'epoch'), e.queue, e.kind ORDER BY e.id) AS rank
                  FROM pgslots._history_event e) r) kept
        WHERE kept.id = e.id AND kept.bytes > allowed * 0.9;
    END IF;
    RETURN least(bytes, allowed);
END
$$;

-- Each event comes with its age, since its writer's clock need not be the server's.
CREATE OR REPLACE FUNCTION pgslots._history_note(events jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._history_event
    SELECT n.id, statement_timestamp() - n.age_ms * interval '1ms', n.kind, n.queue, n.message, n.role, n.query, n.in_the_way
    FROM jsonb_to_recordset(events) n (id bigint, age_ms bigint, kind text, queue text, message text, role text, query text, in_the_way text)
    -- Every monitor sees a pause or a new setting.
    WHERE n.kind NOT IN ('pause', 'setting') OR n.message IS DISTINCT FROM (
        SELECT e.message FROM pgslots._history_event e
        WHERE e.at > statement_timestamp() - interval '1 min' AND e.kind = n.kind AND e.queue IS NOT DISTINCT FROM n.queue ORDER BY e.at DESC LIMIT 1)
    ON CONFLICT (id) DO NOTHING;
    -- There may be no monitor to prune them.
    IF random() * 500 < jsonb_array_length(events) THEN
        PERFORM pgslots._history_thin_events();
    END IF;
END
$$;
