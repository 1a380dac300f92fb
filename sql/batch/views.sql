-- The views that everyone may read have figures only, and no payloads.

-- Stable, so that it shares the view's snapshot and a message is always counted somewhere.
CREATE OR REPLACE FUNCTION pgslots._batch_measure_backlogs()
RETURNS TABLE (destination_id integer, backlog bigint, backlog_bytes bigint, retrying bigint, oldest_age interval, highest_priority integer)
STABLE {{ template "batch_entry" }} AS $$
BEGIN
    RETURN QUERY
    SELECT d.id, b.* FROM pgslots._batch_destination d, LATERAL (
        SELECT count(*), coalesce(sum(m.bytes), 0), count(*) FILTER (WHERE m.returned), clock_timestamp() - min(m.enqueued_at), max(m.priority)
        FROM pgslots._batch_backlog(d.id) m) b;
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
SELECT d.name AS destination, d.max_count, d.max_bytes, d.max_age, d.urgent_priority, d.max_attempts, d.max_backlog, d.retry_delay
FROM pgslots._batch_destination d
WHERE NOT d.dropped
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_status AS
WITH consumers AS MATERIALIZED (SELECT c.destinations, c.alive FROM pgslots.batch_consumers c)
SELECT d.name AS destination, b.backlog, b.backlog_bytes, b.oldest_age, b.highest_priority, b.retrying,
       (SELECT coalesce(sum(l.messages), 0) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS leased,
       (SELECT count(*) FROM pgslots._batch_dead m WHERE m.destination_id = d.id) AS dead_letters,
       c.consumers_registered, c.consumers_alive,
       h.recent_batches, h.recent_mean_count, d.max_count, h.recent_mean_bytes, d.max_bytes,
       (SELECT coalesce(jsonb_object_agg(r.reason, r.batches), '{}')
        FROM (SELECT h.reason, count(*) AS batches FROM pgslots._batch_history h WHERE h.destination_id = d.id GROUP BY 1) r) AS recent_reasons
FROM pgslots._batch_destination d
JOIN pgslots._batch_measure_backlogs() b ON b.destination_id = d.id,
LATERAL (SELECT count(*) AS consumers_registered, count(*) FILTER (WHERE c.alive) AS consumers_alive
         FROM consumers c WHERE c.destinations IS NULL OR d.name = ANY (c.destinations)) c,
LATERAL (SELECT count(*) AS recent_batches, avg(h.messages)::double precision AS recent_mean_count,
                avg(h.bytes)::double precision AS recent_mean_bytes
         FROM pgslots._batch_history h WHERE h.destination_id = d.id) h
WHERE NOT d.dropped OR b.backlog > 0
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_dead_letters AS
SELECT d.name AS destination, m.id AS message_id, m.priority, m.enqueued_at, m.died_at, m.attempts, m.error, m.payload
FROM pgslots._batch_dead m JOIN pgslots._batch_destination d ON d.id = m.destination_id;
