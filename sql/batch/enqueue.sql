-- Producers. An enqueue inserts rows and updates none, so producers never wait for each other.

-- Counting takes time, so a session remembers its last count. The ids handed out since then bound the backlog's growth.
CREATE OR REPLACE FUNCTION pgslots._batch_check_backlog(rules pgslots._batch_destination, adding integer) RETURNS void
{{ template "batch_inner" }} SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    setting text := 'pgslots.backlog_' || rules.id;
    last_id bigint := coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0);
    -- {backlog, last id, time in seconds}. Messages also come back from consumers, so it is not trusted for long.
    counted bigint[] := nullif(current_setting(setting, true), '')::bigint[];
    second  bigint := date_part('epoch', clock_timestamp())::bigint;
    backlog bigint;
BEGIN
    IF counted[1] + last_id - counted[2] + adding <= rules.max_backlog AND second - counted[3] < 5 THEN
        RETURN;
    END IF;
    SELECT count(*) INTO backlog FROM (SELECT FROM pgslots._batch_backlog(rules.id) LIMIT rules.max_backlog) waiting;
    IF backlog + adding > rules.max_backlog THEN
        RAISE EXCEPTION 'destination "%" is full: % more on a backlog of % would pass its max_backlog of %',
                rules.name, adding, backlog, rules.max_backlog
            USING ERRCODE = '55Q11', HINT = 'Try again later, add consumers, or raise max_backlog.';
    END IF;
    PERFORM set_config(setting, ARRAY[backlog, last_id, second]::text, false);
END
$$;

-- Returns the id of the last message.
CREATE OR REPLACE FUNCTION pgslots._batch_insert(destination text, payloads text[], new_priority integer) RETURNS bigint
{{ template "batch_inner" }} AS $$
DECLARE
    rules    pgslots._batch_destination := pgslots._batch_find(destination);
    own_xid  bigint;
    writable smallint := coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::smallint;
    refused  record;
BEGIN
    SELECT p.place, octet_length(p.payload) AS bytes INTO refused FROM unnest(payloads) WITH ORDINALITY p (payload, place)
    WHERE (octet_length(p.payload) <= rules.max_bytes) IS NOT TRUE LIMIT 1;
    IF FOUND THEN
        PERFORM pgslots._check_given(format('payload %s', refused.place), refused.bytes);
        RAISE EXCEPTION 'payload % is % bytes, above the max_bytes of % of destination "%"',
                refused.place, refused.bytes, rules.max_bytes, rules.name
            USING ERRCODE = '54Q01', HINT = 'Split the payload, or raise max_bytes.';
    ELSIF cardinality(payloads) = 0 THEN
        RETURN NULL;
    ELSIF rules.max_backlog >= 0 THEN
        PERFORM pgslots._batch_check_backlog(rules, cardinality(payloads));
    END IF;

    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    own_xid := pg_current_xact_id()::text::bigint;
    INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
    SELECT own_xid, nextval('pgslots._batch_message_id'), clock_timestamp(), rules.id, coalesce(new_priority, 0),
           pgslots._batch_era(), writable, p.payload
    FROM unnest(payloads) p (payload);
    -- Only then, because transactions that notify commit one at a time.
    IF new_priority >= rules.urgent_priority THEN
        NOTIFY pgslots_batch;
    END IF;
    RETURN currval('pgslots._batch_message_id');
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue(destination text, payload text, priority integer DEFAULT 0) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._batch_insert(destination, ARRAY[payload], priority);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue_many(destination text, payloads text[], priority integer DEFAULT 0) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('payloads', payloads), pgslots._batch_insert(destination, payloads, priority);
    RETURN cardinality(payloads);
END
$$;
