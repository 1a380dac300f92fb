-- Dead letters.

-- Both take all of a destination's dead letters unless ids are given, and return how many there were.

CREATE OR REPLACE FUNCTION pgslots.batch_replay(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    rules    pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
    replayed bigint;
BEGIN
    WITH revived AS (
        DELETE FROM pgslots._batch_dead m
        WHERE m.destination_id = rules.id AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids))) RETURNING m.*
    )
    -- A cohort of their own, in case they fail again.
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, cohort, fresh, payload)
    SELECT m.id, rules.id, m.priority, m.enqueued_at, now(), min(m.id) OVER (), rules.ordered, m.payload FROM revived m;
    GET DIAGNOSTICS replayed = ROW_COUNT;
    PERFORM pgslots._batch_came_back(rules.id, replayed, NULL);
    RETURN replayed;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_discard(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    target    integer := (pgslots._batch_open(destination, 'manage')).id;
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

-- A page of the view batch_dead_letters, for those who may read it. Through the view, the plan depends on statistics.
CREATE OR REPLACE FUNCTION pgslots._batch_dead_page(destination text, after_id bigint, most bigint) RETURNS SETOF pgslots._batch_dead
STABLE {{ template "batch_entry" }} AS $$
DECLARE
    target integer := (pgslots._batch_find(destination)).id;
BEGIN
    IF NOT pgslots._batch_reads_dead_letters() THEN
        RAISE EXCEPTION 'permission denied for view batch_dead_letters' USING ERRCODE = '42501', HINT = 'Ask for SELECT on pgslots.batch_dead_letters.';
    END IF;
    RETURN QUERY SELECT * FROM pgslots._batch_dead m
    WHERE (m.destination_id, m.id) > (target, after_id) AND m.destination_id <= target ORDER BY m.destination_id, m.id LIMIT most;
END
$$;
