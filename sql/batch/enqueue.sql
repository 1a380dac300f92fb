-- Producers. An enqueue inserts rows and updates none, so producers wait for each other only over a de-duplication key.

CREATE OR REPLACE FUNCTION pgslots._batch_check_payloads(rules pgslots._batch_destination, payloads text[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    payload text;
    place   integer := 0;
BEGIN
    FOREACH payload IN ARRAY payloads LOOP
        place := place + 1;
        CONTINUE WHEN octet_length(payload) <= rules.max_bytes;
        PERFORM pgslots._check_given(format('payload %s', place), payload);
        RAISE EXCEPTION 'payload % is % bytes, above the max_bytes of % of destination "%"', place, octet_length(payload), rules.max_bytes, rules.name
            USING ERRCODE = '54Q01', HINT = 'Split the payload, or raise max_bytes.';
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_writable_segment() RETURNS smallint
LANGUAGE sql VOLATILE RETURN coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::smallint;

-- Returns the id of the last message.
CREATE OR REPLACE FUNCTION pgslots._batch_insert(
    rules pgslots._batch_destination, payloads text[], new_priority integer, not_before timestamptz, expiry timestamptz)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    urgent   boolean := new_priority >= rules.urgent_priority;
    own_xid  bigint;
    writable smallint := pgslots._batch_writable_segment();
BEGIN
    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    IF rules.max_backlog >= 0 THEN
        PERFORM pgslots._batch_check_backlog(rules, cardinality(payloads));
        PERFORM pgslots._batch_add_to_tally(rules, cardinality(payloads));
    END IF;

    IF not_before > clock_timestamp() THEN
        INSERT INTO pgslots._batch_delayed (id, not_before, destination_id, priority, payload, expires_at)
        SELECT nextval('pgslots._batch_message_id'), _batch_insert.not_before, rules.id, new_priority, p.payload, expiry FROM unnest(payloads) p (payload);
        RETURN currval('pgslots._batch_message_id');
    ELSIF rules.ordered OR expiry IS NOT NULL THEN
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, fresh, payload, expires_at)
        SELECT nextval('pgslots._batch_message_id'), rules.id, new_priority, clock_timestamp(), now(), true, p.payload, expiry FROM unnest(payloads) p (payload);
    ELSE
        own_xid := pg_current_xact_id()::text::bigint;
        INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
        SELECT own_xid, nextval('pgslots._batch_message_id'), clock_timestamp(), rules.id, new_priority, pgslots._batch_era(), writable, p.payload
        FROM unnest(payloads) p (payload);
    END IF;

    -- Once is enough for a run of enqueues in one transaction.
    IF pgslots._batch_needs_notice(rules) AND current_setting('pgslots.batch_announced', true) IS DISTINCT FROM (rules.id, urgent)::text THEN
        PERFORM pgslots._batch_announce(rules, clock_timestamp(), urgent);
        PERFORM set_config('pgslots.batch_announced', (rules.id, urgent)::text, true);
    END IF;
    -- Only then, because transactions that notify commit one at a time.
    IF urgent THEN
        NOTIFY pgslots_batch;
        PERFORM pg_notify(pgslots._batch_channel(nextval('pgslots._batch_rings'), 0), '');
    END IF;
    RETURN currval('pgslots._batch_message_id');
END
$$;

-- Not a default, which would be ambiguous to an enqueue that an upgrade overtakes.
CREATE OR REPLACE FUNCTION pgslots._batch_insert(rules pgslots._batch_destination, payloads text[], new_priority integer, not_before timestamptz)
RETURNS bigint LANGUAGE sql RETURN pgslots._batch_insert(rules, payloads, new_priority, not_before, NULL);

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue(destination text, payload text, priority integer DEFAULT 0) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    IF (octet_length(payload) <= rules.max_bytes) IS NOT TRUE THEN
        PERFORM pgslots._batch_check_payloads(rules, ARRAY[payload]);
    END IF;
    RETURN pgslots._batch_insert(rules, ARRAY[payload], coalesce(priority, 0), NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue_many(destination text, payloads text[], priority integer DEFAULT 0) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    PERFORM pgslots._check_given('payloads', payloads), pgslots._batch_check_payloads(rules, payloads);
    IF cardinality(payloads) > 0 THEN
        PERFORM pgslots._batch_insert(rules, payloads, coalesce(priority, 0), NULL);
    END IF;
    RETURN cardinality(payloads);
END
$$;

-- Returns whether the key was free. If an open transaction has used it, this waits to see whether that commits.
CREATE OR REPLACE FUNCTION pgslots._batch_use_key(rules pgslots._batch_destination, dedup_key text) RETURNS boolean
LANGUAGE plpgsql {{ template "batch_plans" }} AS $$
DECLARE
    hashed bytea := sha256(convert_to(dedup_key, 'UTF8'));
BEGIN
    -- Looking first spares a duplicate the lock on the row.
    IF (SELECT k.sent_at FROM pgslots._batch_key k WHERE (k.destination_id, k.digest) = (rules.id, hashed)) > clock_timestamp() - rules.dedup_window THEN
        RETURN false;
    END IF;
    INSERT INTO pgslots._batch_key AS k (destination_id, digest, sent_at) VALUES (rules.id, hashed, clock_timestamp())
    ON CONFLICT (destination_id, digest) DO UPDATE SET sent_at = excluded.sent_at WHERE k.sent_at <= excluded.sent_at - rules.dedup_window;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_forget_keys() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgslots._batch_key k WHERE k.ctid = ANY (ARRAY(
        SELECT old.ctid FROM pgslots._batch_destination d, LATERAL (
            SELECT k.ctid FROM pgslots._batch_key k WHERE k.destination_id = d.id AND k.sent_at < now() - d.dedup_window
            ORDER BY k.sent_at FOR UPDATE SKIP LOCKED) old
        WHERE EXISTS (SELECT FROM pgslots._batch_key) LIMIT 100000));
END
$$;

-- Returns the message's id, or NULL for a duplicate.
CREATE OR REPLACE FUNCTION pgslots.batch_send(
    destination text, payload text, priority integer DEFAULT 0, not_before timestamptz DEFAULT NULL, dedup_key text DEFAULT NULL,
    expires_at timestamptz DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    PERFORM pgslots._batch_check_payloads(rules, ARRAY[payload]),
            pgslots._batch_require(not_before < now() + interval '100 years', 'not_before', 'within 100 years'),
            pgslots._batch_require(expires_at BETWEEN 'epoch' AND now() + interval '100 years', 'expires_at', 'within 100 years, or NULL for never'),
            pgslots._batch_require(expires_at > not_before, 'expires_at', 'later than not_before'),
            pgslots._batch_require(dedup_key <> '', 'dedup_key', 'NULL for none, or at least one character');
    IF dedup_key IS NOT NULL THEN
        IF NOT pgslots._batch_use_key(rules, dedup_key) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN pgslots._batch_insert(rules, ARRAY[payload], coalesce(priority, 0), not_before, expires_at);
END
$$;

-- Enqueues the delayed messages whose time has come, a bounded number at a time.
CREATE OR REPLACE FUNCTION pgslots._batch_admit_delayed() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment   timestamptz := clock_timestamp();
    writable smallint;
BEGIN
    -- They keep their ids, which could put them behind a cursor that this transaction has moved.
    IF current_setting('pgslots.batch_passed', true) = 'on' OR NOT EXISTS (SELECT FROM pgslots._batch_delayed m WHERE m.not_before <= moment) THEN
        RETURN;
    END IF;
    writable := pgslots._batch_writable_segment();
    WITH due AS (
        DELETE FROM pgslots._batch_delayed m WHERE m.id = ANY (ARRAY(
            SELECT m.id FROM pgslots._batch_delayed m WHERE m.not_before <= moment ORDER BY m.not_before, m.id LIMIT 2000 FOR UPDATE SKIP LOCKED))
        RETURNING m.*
    ), enqueued AS (
        INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
        SELECT pg_current_xact_id()::text::bigint, m.id, m.not_before, m.destination_id, m.priority, pgslots._batch_era(), writable, m.payload FROM due m
        WHERE m.expires_at IS NULL
    ), expiring AS (
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, fresh, payload, expires_at)
        SELECT m.id, m.destination_id, m.priority, m.not_before, m.not_before, true, m.payload, m.expires_at FROM due m WHERE m.expires_at IS NOT NULL
    )
    INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
    SELECT d.id, d.name, moment, top.priority >= d.urgent_priority
    FROM (SELECT m.destination_id, max(m.priority) AS priority FROM due m GROUP BY 1) top, pgslots._batch_rules(top.destination_id) d
    WHERE pgslots._batch_needs_notice(d);
END
$$;
