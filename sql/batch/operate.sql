-- Seeing and clearing what is stuck.

CREATE OR REPLACE FUNCTION pgslots._batch_set_paused(destination text, pause boolean) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target integer := (pgslots._batch_open(destination, 'manage')).id;
BEGIN
    UPDATE pgslots._batch_destination d SET paused = pause, throttled_until = NULL WHERE d.id = target;
    PERFORM pgslots._batch_changed(target, false);
    RETURN destination;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_pause(destination text) RETURNS text {{ template "batch_entry" }} AS $$
BEGIN
    RETURN pgslots._batch_set_paused(destination, true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_resume(destination text) RETURNS text {{ template "batch_entry" }} AS $$
BEGIN
    RETURN pgslots._batch_set_paused(destination, false);
END
$$;

-- Deletes the backlog, and returns its size. Leased messages and dead letters stay.
CREATE OR REPLACE FUNCTION pgslots.batch_purge(destination text) RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    rules  pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
    purged bigint;
    part   integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    PERFORM pg_advisory_xact_lock(pgslots._key('destination', 0, rules.id));
    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    WITH delayed AS (
        DELETE FROM pgslots._batch_delayed m WHERE m.destination_id = rules.id RETURNING 1
    ), returned AS (
        DELETE FROM pgslots._batch_retry r WHERE r.destination_id = rules.id AND r.batch_id IS NULL RETURNING 1
    )
    SELECT (SELECT count(*) FROM delayed) + (SELECT count(*) FROM returned) INTO purged;
    LOOP
        part := pgslots._batch_withdraw(rules.id, false);
        purged := purged + part;
        EXIT WHEN part < pgslots._batch_most_withdrawn();
    END LOOP;
    PERFORM pgslots._batch_add_to_tally(rules, -purged);
    RETURN purged;
END
$$;

-- The front of the backlog: messages that came back, new ones, then delayed ones.
CREATE OR REPLACE FUNCTION pgslots.batch_peek(destination text, max_count integer DEFAULT 10)
RETURNS TABLE (message_id bigint, state text, priority integer, enqueued_at timestamptz, due_at timestamptz, attempts integer, error text, payload text)
STABLE {{ template "batch_entry" }} AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
BEGIN
    PERFORM pgslots._batch_require(coalesce(max_count BETWEEN 1 AND 10000, false), 'max_count', 'between 1 and 10000');
    RETURN QUERY
    SELECT r.id, CASE WHEN r.fresh THEN 'new' ELSE 'retrying' END, r.priority, r.enqueued_at,
           CASE WHEN NOT r.fresh THEN greatest(r.due_at, r.failed_at, r.enqueued_at) END, r.attempts, r.error, r.payload
    FROM (SELECT * FROM pgslots._batch_line(rules.id) WHERE rules.ordered
          UNION ALL
          (SELECT * FROM pgslots._batch_retry r WHERE NOT rules.ordered AND r.destination_id = rules.id AND r.batch_id IS NULL ORDER BY r.due_at, r.id)) r
    UNION ALL
    SELECT m.id, 'new', m.priority, m.enqueued_at, NULL, 0, NULL, m.payload
    FROM pgslots._batch_tracks(rules.id) t, pgslots._batch_unread(t, max_count, NULL) m
    UNION ALL
    (SELECT m.id, 'delayed', m.priority, m.not_before, m.not_before, 0, NULL, m.payload
     FROM pgslots._batch_delayed m WHERE m.destination_id = rules.id ORDER BY m.not_before, m.id)
    LIMIT max_count;
END
$$;
