-- What waits for a destination, and the bound on it.

CREATE OR REPLACE FUNCTION pgslots._batch_backlog(destination integer)
RETURNS TABLE (state text, priority integer, enqueued_at timestamptz, due_at timestamptz, bytes integer) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT 'new', m.priority, m.enqueued_at, NULL::timestamptz, octet_length(m.payload)
    FROM pgslots._batch_tracks(destination) t, pgslots._batch_unread(t, NULL, NULL) m
    UNION ALL
    SELECT CASE WHEN r.fresh THEN 'new' ELSE 'retrying' END, r.priority, r.enqueued_at, r.due_at, octet_length(r.payload)
    FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL
    UNION ALL
    SELECT 'delayed', m.priority, m.not_before, m.not_before, octet_length(m.payload)
    FROM pgslots._batch_delayed m WHERE m.destination_id = destination;
END;

-- An ordered destination's messages, in order. Those that have been out come first, whatever commits late.
CREATE OR REPLACE FUNCTION pgslots._batch_line(destination integer) RETURNS SETOF pgslots._batch_retry LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL ORDER BY r.fresh, r.id;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_count(destination integer, most integer) RETURNS bigint STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM (SELECT FROM pgslots._batch_backlog(destination) LIMIT most) waiting);
END
$$;

-- A small bound is checked by counting, and a large one by a tally.
CREATE OR REPLACE FUNCTION pgslots._batch_most_counted() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 1000;

CREATE OR REPLACE FUNCTION pgslots._batch_is_tallied(rules pgslots._batch_destination) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN rules.max_backlog > pgslots._batch_most_counted();

CREATE OR REPLACE FUNCTION pgslots._batch_add_to_tally(rules pgslots._batch_destination, change bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_is_tallied(rules) AND change <> 0 THEN
        INSERT INTO pgslots._batch_tally (destination_id, messages) VALUES (rules.id, change);
    END IF;
END
$$;

-- Makes a tally right. The caller has locked the destination's row.
CREATE OR REPLACE FUNCTION pgslots._batch_recount(destination integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._batch_tally (destination_id, messages)
    SELECT destination, pgslots._batch_count(destination, NULL) - coalesce(sum(t.messages), 0)
    FROM pgslots._batch_tally t WHERE t.destination_id = destination;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_fold_tally(destination integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH folded AS (
        DELETE FROM pgslots._batch_tally t WHERE t.ctid = ANY (ARRAY(
            SELECT old.ctid FROM pgslots._batch_tally old WHERE old.destination_id = destination FOR UPDATE SKIP LOCKED))
        RETURNING t.messages
    )
    INSERT INTO pgslots._batch_tally (destination_id, messages) SELECT destination, sum(f.messages) FROM folded f HAVING count(*) > 0;
END
$$;

-- A session remembers its last look. The ids handed out since then bound the backlog's growth.
CREATE OR REPLACE FUNCTION pgslots._batch_check_backlog(rules pgslots._batch_destination, adding integer) RETURNS void
LANGUAGE plpgsql {{ template "batch_plans" }} AS $$
DECLARE
    setting text := 'pgslots.backlog_' || rules.id;
    last_id bigint := coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0);
    -- {backlog, last id, time in seconds}. Messages also come back from consumers, so it is not trusted for long.
    counted bigint[] := nullif(current_setting(setting, true), '')::bigint[];
    second  bigint := date_part('epoch', clock_timestamp())::bigint;
    tallied boolean := rules.adopted AND pgslots._batch_is_tallied(rules);
    backlog bigint;
    changes bigint;
BEGIN
    IF counted[1] + last_id - counted[2] + adding <= rules.max_backlog AND second - counted[3] < 2 THEN
        RETURN;
    END IF;
    backlog := pgslots._batch_count(rules.id, CASE WHEN tallied THEN pgslots._batch_most_counted() ELSE rules.max_backlog END);
    IF tallied AND backlog = pgslots._batch_most_counted() THEN
        SELECT greatest(sum(t.messages), backlog), count(*) INTO backlog, changes FROM pgslots._batch_tally t WHERE t.destination_id = rules.id;
        -- Under an older snapshot this could fail the producer's transaction.
        IF changes > 100 AND current_setting('transaction_isolation') = 'read committed' THEN
            PERFORM pgslots._batch_fold_tally(rules.id);
        END IF;
    END IF;
    IF backlog + adding > rules.max_backlog THEN
        RAISE EXCEPTION 'destination "%" is full: % more on a backlog of % would pass its max_backlog of %',
                rules.name, adding, backlog, rules.max_backlog
            USING ERRCODE = '55Q11', HINT = 'Try again later, add consumers, or raise max_backlog.';
    END IF;
    PERFORM set_config(setting, ARRAY[backlog, last_id, second]::text, false);
END
$$;
