-- Destinations and their rules.

-- Has claims and the tally take in a change to a destination's row, which the caller has locked.
CREATE OR REPLACE FUNCTION pgslots._batch_changed(destination integer, recount boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_rules(destination);
BEGIN
    IF recount AND pgslots._batch_is_tallied(rules) THEN
        PERFORM pgslots._batch_recount(rules.id);
    END IF;
    PERFORM pgslots._batch_announce(rules, clock_timestamp(), false);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_set_destination(
    name text, max_count integer DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_age interval DEFAULT NULL,
    urgent_priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL, max_backlog integer DEFAULT NULL,
    retry_delay interval DEFAULT NULL, retry_for interval DEFAULT NULL)
RETURNS text {{ template "batch_entry" }} AS $$
#variable_conflict use_variable
DECLARE
    former pgslots._batch_destination;
BEGIN
    PERFORM pgslots._check_given('name', name),
            pgslots._batch_require(octet_length(name) BETWEEN 1 AND 63, 'name', '1 to 63 bytes long'),
            pgslots._batch_require(max_count > 0, 'max_count', 'at least 1'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'),
            pgslots._batch_require(max_age BETWEEN '0' AND '100 years', 'max_age', 'between 0 and 100 years'),
            pgslots._batch_require(urgent_priority > 0, 'urgent_priority', 'at least 1, since 0 is never urgent'),
            pgslots._batch_require(max_attempts > 0, 'max_attempts', 'at least 1'),
            pgslots._batch_require(max_backlog BETWEEN -1 AND 1000000, 'max_backlog', 'at most 1000000, or -1 for no bound'),
            pgslots._batch_require(retry_delay BETWEEN '1 ms' AND '1 hour', 'retry_delay', 'between 1 ms and 1 hour'),
            pgslots._batch_require(retry_for BETWEEN '1 ms' AND '100 years', 'retry_for', 'between 1 ms and 100 years');
    -- In a logical copy the next ids may be taken.
    WHILE NOT EXISTS (SELECT FROM pgslots._batch_destination d WHERE d.name = name COLLATE "C") LOOP
        INSERT INTO pgslots._batch_destination (name) VALUES (name) ON CONFLICT DO NOTHING;
    END LOOP;
    SELECT * INTO former FROM pgslots._batch_destination d WHERE d.name = name COLLATE "C" FOR UPDATE;
    -- A dropped destination keeps its row, but the next one of that name must not inherit its rules.
    IF former.dropped THEN
        UPDATE pgslots._batch_destination d SET ordered = DEFAULT, max_in_flight = DEFAULT, rate = DEFAULT, dedup_window = DEFAULT,
            max_count = DEFAULT, max_bytes = DEFAULT, max_age = DEFAULT, urgent_priority = DEFAULT, max_attempts = DEFAULT,
            max_backlog = DEFAULT, retry_delay = DEFAULT, retry_for = DEFAULT
        WHERE d.id = former.id;
    END IF;
    UPDATE pgslots._batch_destination d SET
        max_count = coalesce(max_count, d.max_count), max_bytes = coalesce(max_bytes, d.max_bytes),
        max_age = coalesce(max_age, d.max_age), urgent_priority = coalesce(urgent_priority, d.urgent_priority),
        max_attempts = coalesce(max_attempts, d.max_attempts), max_backlog = coalesce(max_backlog, d.max_backlog),
        retry_delay = coalesce(retry_delay, d.retry_delay), retry_for = coalesce(retry_for, d.retry_for), dropped = false, adopted = true
    WHERE d.id = former.id;
    PERFORM pgslots._batch_changed(former.id, NOT (former.adopted AND pgslots._batch_is_tallied(former)));
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_set_delivery(
    name text, ordered boolean DEFAULT NULL, max_in_flight integer DEFAULT NULL, rate double precision DEFAULT NULL,
    dedup_window interval DEFAULT NULL)
RETURNS text {{ template "batch_entry" }} AS $$
#variable_conflict use_variable
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    PERFORM pgslots._batch_require(max_in_flight > 0 OR max_in_flight = -1, 'max_in_flight', 'at least 1, or -1 for no bound'),
            pgslots._batch_require(rate BETWEEN 1e-5 AND 1e9 OR rate = -1, 'rate', 'between 0.00001 and a billion messages a second, or -1 for no bound'),
            pgslots._batch_require(dedup_window BETWEEN '1 ms' AND '100 years', 'dedup_window', 'between 1 ms and 100 years');
    UPDATE pgslots._batch_destination d SET
        ordered = coalesce(ordered, d.ordered), max_in_flight = coalesce(max_in_flight, d.max_in_flight),
        rate = coalesce(rate, d.rate), dedup_window = coalesce(dedup_window, d.dedup_window)
    WHERE d.id = target;
    PERFORM pgslots._batch_changed(target, false);
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_drop_destination(name text) RETURNS text {{ template "batch_entry" }} AS $$
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    IF pgslots._batch_count(target, 1) > 0
            OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.destination_id = target)
            OR EXISTS (SELECT FROM pgslots._batch_dead m WHERE m.destination_id = target) THEN
        RAISE EXCEPTION 'destination "%" still has messages', name
            USING ERRCODE = '55006', HINT = 'Work or purge its backlog, and replay or discard its dead letters.';
    END IF;
    UPDATE pgslots._batch_destination d SET dropped = true, paused = false, throttled_until = NULL WHERE d.id = target;
    RETURN name;
END
$$;
