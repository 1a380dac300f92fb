-- Administration of destinations and dead letters.

CREATE OR REPLACE FUNCTION pgslots.batch_set_destination(
    name text, max_count integer DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_age interval DEFAULT NULL,
    urgent_priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL, max_backlog integer DEFAULT NULL,
    retry_delay interval DEFAULT NULL)
RETURNS text {{ template "batch_entry" }} AS $$
#variable_conflict use_variable
BEGIN
    PERFORM pgslots._check_given('name', name),
            pgslots._batch_require(octet_length(name) BETWEEN 1 AND 63, 'name', '1 to 63 bytes long'),
            pgslots._batch_require(max_count > 0, 'max_count', 'at least 1'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'),
            pgslots._batch_require(max_age BETWEEN '0' AND '100 years', 'max_age', 'between 0 and 100 years'),
            pgslots._batch_require(urgent_priority > 0, 'urgent_priority', 'at least 1, since 0 is never urgent'),
            pgslots._batch_require(max_attempts > 0, 'max_attempts', 'at least 1'),
            pgslots._batch_require(max_backlog BETWEEN -1 AND 1000000, 'max_backlog', 'at most 1000000, or -1 for no bound'),
            pgslots._batch_require(retry_delay BETWEEN '1 ms' AND '1 hour', 'retry_delay', 'between 1 ms and 1 hour');
    -- In a logical copy the next ids may be taken.
    WHILE NOT EXISTS (SELECT FROM pgslots._batch_destination d WHERE d.name = name COLLATE "C") LOOP
        INSERT INTO pgslots._batch_destination (name) VALUES (name) ON CONFLICT DO NOTHING;
    END LOOP;
    UPDATE pgslots._batch_destination d SET
        max_count = coalesce(max_count, d.max_count), max_bytes = coalesce(max_bytes, d.max_bytes),
        max_age = coalesce(max_age, d.max_age), urgent_priority = coalesce(urgent_priority, d.urgent_priority),
        max_attempts = coalesce(max_attempts, d.max_attempts), max_backlog = coalesce(max_backlog, d.max_backlog),
        retry_delay = coalesce(retry_delay, d.retry_delay), dropped = false
    WHERE d.name = name COLLATE "C";
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_drop_destination(name text) RETURNS text {{ template "batch_entry" }} AS $$
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    IF EXISTS (SELECT FROM pgslots._batch_backlog(target))
            OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.destination_id = target)
            OR EXISTS (SELECT FROM pgslots._batch_dead m WHERE m.destination_id = target) THEN
        RAISE EXCEPTION 'destination "%" still has messages', name
            USING ERRCODE = '55006', HINT = 'Work its backlog, and replay or discard its dead letters.';
    END IF;
    UPDATE pgslots._batch_destination d SET dropped = true WHERE d.id = target;
    RETURN name;
END
$$;

-- Both take all of a destination's dead letters unless ids are given, and return how many there were.

CREATE OR REPLACE FUNCTION pgslots.batch_replay(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    target   integer := (pgslots._batch_find(destination)).id;
    replayed bigint;
BEGIN
    WITH revived AS (
        DELETE FROM pgslots._batch_dead m
        WHERE m.destination_id = target AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids))) RETURNING m.*
    )
    -- A cohort of their own, in case they fail again.
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, cohort, payload)
    SELECT m.id, target, m.priority, m.enqueued_at, now(), min(m.id) OVER (), m.payload FROM revived m;
    GET DIAGNOSTICS replayed = ROW_COUNT;
    RETURN replayed;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_discard(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    target    integer := (pgslots._batch_find(destination)).id;
    discarded bigint;
BEGIN
    DELETE FROM pgslots._batch_dead m
    WHERE m.destination_id = target AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids)));
    GET DIAGNOSTICS discarded = ROW_COUNT;
    RETURN discarded;
END
$$;

-- array_agg() of no rows is NULL, which here means none. They need the grant of the function that they call.

CREATE OR REPLACE FUNCTION pgslots.batch_replay_ids(destination text, message_ids bigint[]) RETURNS bigint
LANGUAGE sql RETURN pgslots.batch_replay(destination, coalesce(message_ids, '{}'));

CREATE OR REPLACE FUNCTION pgslots.batch_discard_ids(destination text, message_ids bigint[]) RETURNS bigint
LANGUAGE sql RETURN pgslots.batch_discard(destination, coalesce(message_ids, '{}'));
