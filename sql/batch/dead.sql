-- Dead letters.

-- Makes dead letters of some waiting messages whose time has run out, and returns how many. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_expire(rules pgslots._batch_destination) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    moment  timestamptz := clock_timestamp();
    expired bigint;
BEGIN
    WITH died AS (
        DELETE FROM pgslots._batch_retry r WHERE r.id = ANY (ARRAY(
            SELECT r.id FROM pgslots._batch_retry r WHERE r.destination_id = rules.id AND r.batch_id IS NULL AND r.expires_at <= moment
            ORDER BY r.expires_at LIMIT pgslots._batch_most_withdrawn()))
        RETURNING r.*
    )
    INSERT INTO pgslots._batch_dead
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, moment, m.attempts, concat_ws(', after: ', 'expired', m.error), m.payload, m.expires_at
    FROM died m;
    GET DIAGNOSTICS expired = ROW_COUNT;
    PERFORM pgslots._batch_add_to_tally(rules, -expired);
    RETURN expired;
END
$$;

-- Each of these returns how many it took. NULL names none, since that is what array_agg() makes of no rows.

CREATE OR REPLACE FUNCTION pgslots._batch_replay(destination text, everything boolean, ids bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    rules    pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
    replayed bigint;
BEGIN
    WITH revived AS (
        DELETE FROM pgslots._batch_dead m WHERE m.destination_id = rules.id AND (everything OR m.id IN (SELECT unnest(ids))) RETURNING m.*
    )
    -- A cohort of their own, in case they fail again.
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, cohort, fresh, payload, expires_at)
    SELECT m.id, rules.id, m.priority, m.enqueued_at, now(), min(m.id) OVER (), rules.ordered, m.payload, m.expires_at FROM revived m;
    GET DIAGNOSTICS replayed = ROW_COUNT;
    PERFORM pgslots._batch_came_back(rules.id, replayed, NULL);
    RETURN replayed;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_discard(destination text, everything boolean, ids bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    target    integer := (pgslots._batch_open(destination, 'manage')).id;
    discarded bigint;
BEGIN
    DELETE FROM pgslots._batch_dead m WHERE m.destination_id = target AND (everything OR m.id IN (SELECT unnest(ids)));
    GET DIAGNOSTICS discarded = ROW_COUNT;
    RETURN discarded;
END
$$;
{{ range list "replay" "discard" }}
CREATE OR REPLACE FUNCTION pgslots.batch_{{ . }}(destination text) RETURNS bigint {{ template "batch_entry" }} AS $$
BEGIN
    RETURN pgslots._batch_{{ . }}(destination, true, NULL);
END
$$;

-- Everyone may call this, since it asks for the grant of the function above.
CREATE OR REPLACE FUNCTION pgslots._batch_{{ . }}_ids(destination text, ids bigint[]) RETURNS bigint {{ template "batch_entry" }} AS $$
BEGIN
    PERFORM pgslots._batch_require_grant('batch_{{ . }}_ids', 'pgslots.batch_{{ . }}');
    RETURN pgslots._batch_{{ . }}(destination, false, ids);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_{{ . }}_ids(destination text, message_ids bigint[]) RETURNS bigint
LANGUAGE sql RETURN pgslots._batch_{{ . }}_ids(destination, message_ids);
{{ end }}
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
