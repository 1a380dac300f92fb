-- The views that everyone may read have figures only, and no payloads.

-- An error may quote a payload, so it is for those who could read one.
CREATE OR REPLACE FUNCTION pgslots._batch_may_see_errors(destination text) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgslots._batch_reads_dead_letters() OR EXISTS (
        SELECT FROM (VALUES ('consume', 'pgslots.batch_claim'::regproc), ('manage', 'pgslots.batch_peek'::regproc)) way (action, function)
        WHERE has_function_privilege(pgslots._batch_caller(), way.function::oid, 'EXECUTE')
          AND destination LIKE ANY (coalesce(pgslots._batch_scope(way.action), '{%}')));
END
$$;

-- Stable, so that it shares the view's snapshot and a message is always counted somewhere.
CREATE OR REPLACE FUNCTION pgslots._batch_measure_backlogs() RETURNS TABLE (
    destination_id integer, backlog bigint, backlog_bytes bigint, retrying bigint, delayed bigint, oldest_age interval,
    highest_priority integer, next_attempt_at timestamptz, last_error text, last_error_at timestamptz)
STABLE {{ template "batch_entry" }} AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT d.id, b.messages, b.bytes, b.retrying, b.delayed, CASE WHEN b.messages > 0 THEN moment - least(b.oldest, moment) END, b.top_priority,
           CASE WHEN b.messages > 0 AND d.throttled_until > moment THEN d.throttled_until
                WHEN b.retrying = 0 THEN NULL
                WHEN d.ordered THEN greatest((SELECT r.due_at FROM pgslots._batch_line(d.id) r LIMIT 1), moment)
                ELSE greatest(b.due_at, moment) END,
           CASE WHEN f.error IS NOT NULL AND pgslots._batch_may_see_errors(d.name) THEN f.error END, f.failed_at
    FROM pgslots._batch_destination d
    CROSS JOIN LATERAL (
        SELECT count(*) AS messages, coalesce(sum(m.bytes), 0) AS bytes, count(*) FILTER (WHERE m.state = 'retrying') AS retrying,
               count(*) FILTER (WHERE m.state = 'delayed' AND m.due_at > moment) AS delayed, min(m.enqueued_at) AS oldest,
               max(m.priority) AS top_priority, min(m.due_at) FILTER (WHERE m.state = 'retrying') AS due_at
        FROM pgslots._batch_backlog(d.id) m) b
    LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT r.error, r.failed_at FROM pgslots._batch_retry r WHERE r.destination_id = d.id AND r.batch_id IS NULL AND NOT r.fresh
            UNION ALL
            SELECT r.error, r.failed_at FROM pgslots._batch_lease l, LATERAL (SELECT * FROM pgslots._batch_retry r WHERE r.batch_id = l.id OFFSET 0) r
            WHERE l.destination_id = d.id
            UNION ALL
            SELECT m.error, m.died_at FROM pgslots._batch_dead m WHERE m.destination_id = d.id) f
        WHERE f.failed_at IS NOT NULL ORDER BY f.failed_at DESC LIMIT 1) f ON true;
    -- The rollback gives up the locks on the segments, which would keep them from being truncated until the reader's
    -- transaction ended. The results stay.
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN;
END
$$;

-- Whether a consumer's list takes in a destination.
CREATE OR REPLACE FUNCTION pgslots._batch_serves(entries text[], destination text) RETURNS boolean STABLE {{ template "batch_entry" }} AS $$
DECLARE
    s record := pgslots._batch_selection(entries);
BEGIN
    RETURN pgslots._batch_selects(destination, s.names, s.patterns, s.left_out);
END
$$;

CREATE OR REPLACE VIEW pgslots.batch_consumers AS
SELECT c.name AS consumer, c.role, c.destinations, c.registration IS NOT NULL AS tied_to_connection,
       c.alive_until > clock_timestamp() AND NOT pgslots._batch_disconnected(c.name, c.registration) AS alive,
       c.alive_until,
       (SELECT max(l.id) FROM pgslots._batch_lease l WHERE l.role = c.role AND l.consumer = c.name) AS batch_id
FROM pgslots._batch_consumer c
ORDER BY 1, 2;

CREATE OR REPLACE VIEW pgslots.batch_history AS
SELECT d.name AS destination, h.batch_id, h.claimed_at, h.reason, h.messages, d.max_count, h.bytes, d.max_bytes
FROM pgslots._batch_history h JOIN pgslots._batch_destination d ON d.id = h.destination_id
WHERE NOT d.dropped
ORDER BY 1, 2 DESC;

-- The rules alone, which are quick to read whatever the backlog.
CREATE OR REPLACE VIEW pgslots.batch_destinations AS
SELECT d.name AS destination, d.max_count, d.max_bytes, d.max_age, d.urgent_priority, d.max_attempts, d.max_backlog, d.retry_delay,
       d.ordered, d.max_in_flight, d.rate, d.dedup_window, d.retry_for
FROM pgslots._batch_destination d
WHERE NOT d.dropped
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_status AS
WITH consumers AS MATERIALIZED (
    SELECT c.destinations, count(*) AS registered, count(*) FILTER (WHERE c.alive) AS alive,
           array_to_string(c.destinations, '') ~ '[*!]' AS has_patterns
    FROM pgslots.batch_consumers c GROUP BY 1)
SELECT d.name AS destination, b.backlog, b.backlog_bytes, b.oldest_age, b.highest_priority, b.retrying,
       (SELECT coalesce(sum(l.messages), 0) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS leased,
       (SELECT count(*) FROM pgslots._batch_dead m WHERE m.destination_id = d.id) AS dead_letters,
       c.consumers_registered, c.consumers_alive,
       h.recent_batches, h.recent_mean_count, d.max_count, h.recent_mean_bytes, d.max_bytes,
       (SELECT coalesce(jsonb_object_agg(r.reason, r.batches), '{}')
        FROM (SELECT h.reason, count(*) AS batches FROM pgslots._batch_history h WHERE h.destination_id = d.id GROUP BY 1) r) AS recent_reasons,
       b.delayed, (SELECT count(*) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS in_flight,
       d.paused, b.next_attempt_at, b.last_error, b.last_error_at
FROM pgslots._batch_destination d
JOIN pgslots._batch_measure_backlogs() b ON b.destination_id = d.id,
LATERAL (SELECT coalesce(sum(c.registered), 0)::bigint AS consumers_registered, coalesce(sum(c.alive), 0)::bigint AS consumers_alive
         FROM consumers c WHERE CASE WHEN c.has_patterns THEN pgslots._batch_serves(c.destinations, d.name)
                                     ELSE c.destinations IS NULL OR d.name = ANY (c.destinations) END) c,
LATERAL (SELECT count(*) AS recent_batches, avg(h.messages)::double precision AS recent_mean_count,
                avg(h.bytes)::double precision AS recent_mean_bytes
         FROM pgslots._batch_history h WHERE h.destination_id = d.id) h
WHERE NOT d.dropped OR b.backlog > 0
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_dead_letters AS
SELECT d.name AS destination, m.id AS message_id, m.priority, m.enqueued_at, m.died_at, m.attempts, m.error, m.payload
FROM pgslots._batch_dead m JOIN pgslots._batch_destination d ON d.id = m.destination_id;

CREATE OR REPLACE VIEW pgslots.batch_grants AS
SELECT g.destinations, coalesce(pg_get_userbyid(pgslots._batch_grantee(g))::text, g.role) AS role, g.action
FROM pgslots._batch_grant g
ORDER BY 1, 2, 3;
