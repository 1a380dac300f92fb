-- How a batch ends. Whoever deletes its lease decides, so an acknowledgement and a takeover cannot both succeed.

CREATE OR REPLACE FUNCTION pgslots._batch_raise_lost(batch bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._check_given('batch_id', batch);
    IF EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.id = batch AND l.role <> pgslots._batch_caller()) THEN
        RAISE EXCEPTION 'batch % was claimed by another role', batch
            USING ERRCODE = '42501', HINT = 'Settle a batch as the role that claimed it.';
    END IF;
    RAISE EXCEPTION 'batch % is no longer held: it was settled, or taken from its consumer', batch
        USING ERRCODE = '55Q10', HINT = 'Roll its work back. Call batch_heartbeat() before the lease runs out.';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_end_lease(batch bigint) RETURNS pgslots._batch_lease LANGUAGE plpgsql AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch AND l.role = pgslots._batch_caller() RETURNING l.* INTO ended;
    IF NOT FOUND THEN
        PERFORM pgslots._batch_raise_lost(batch);
    END IF;
    RETURN ended;
END
$$;

-- A lease's messages that are still only in the segments.
CREATE OR REPLACE FUNCTION pgslots._batch_leased(held pgslots._batch_lease) RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM pgslots._batch_receipt r, pgslots._batch_receipt_keys(r.xids, r.ids) taken,
        pgslots._batch_message_at(r.destination_id, r.priority, r.era, taken.xid, taken.id) m
    WHERE held.by_receipt AND r.batch_id = held.id
    UNION ALL
    SELECT m.* FROM unnest(held.runs) run, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (held.destination_id, run.priority, run.era, run.xid)
          AND m.id BETWEEN run.first_id AND run.last_id OFFSET 0) m;
END;

-- Gives a lease's messages rows of their own, which still name the batch, apart from those that are done. Returns the ids
-- of them all.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_out(held pgslots._batch_lease, done bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
BEGIN
    LOCK TABLE pgslots._batch_message, pgslots._batch_receipt IN ACCESS SHARE MODE;
    WITH leased AS MATERIALIZED (
        SELECT * FROM pgslots._batch_leased(held)
    ), copied AS (
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, batch_id, payload)
        SELECT m.id, m.destination_id, m.priority, m.enqueued_at, now(), held.id, m.payload FROM leased m WHERE m.id NOT IN (SELECT unnest(done))
    )
    SELECT ARRAY(SELECT m.id FROM leased m UNION ALL SELECT r.id FROM pgslots._batch_retry r WHERE r.batch_id = held.id) INTO ids;
    IF cardinality(ids) <> held.messages THEN
        RAISE EXCEPTION 'only % of the % messages of batch % are visible to this transaction', cardinality(ids), held.messages, held.id
            USING ERRCODE = '40001', HINT = 'Try again in a new transaction.';
    END IF;
    RETURN ids;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_check_named(batch bigint, ids bigint[], named bigint[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    strangers bigint[] := ARRAY(SELECT unnest(named) EXCEPT SELECT unnest(ids));
BEGIN
    PERFORM pgslots._batch_require(strangers = '{}', 'message_ids', format('messages of batch %s, which %s is not', batch, strangers[1]));
END
$$;

-- Makes a lease, which the caller has locked, independent of the segments.
CREATE OR REPLACE FUNCTION pgslots._batch_unpin(held pgslots._batch_lease) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_copy_out(held, NULL);
    UPDATE pgslots._batch_lease l SET runs = '{}', by_receipt = false WHERE l.id = held.id;
END
$$;

-- Ends every settlement that leaves messages. Whatever still names the batch is returned, spending no attempt.
CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(ended pgslots._batch_lease, due timestamptz, gone integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = least(due, r.expires_at) WHERE r.batch_id = ended.id;
    PERFORM pgslots._batch_came_back(ended.destination_id, ended.messages - gone, due);
END
$$;

-- Splits are the failures that a message shared with others.
CREATE OR REPLACE FUNCTION pgslots._batch_backoff(rules pgslots._batch_destination, strikes integer, splits integer) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN least(interval '1 hour', rules.retry_delay * (splits / 4.0 + 2 ^ least(strikes - 1, 22)));

-- Every message of a failed batch has a copy, so only a dead letter's is long.
CREATE OR REPLACE FUNCTION pgslots._batch_error_kept(error text, dies boolean) RETURNS text
LANGUAGE sql IMMUTABLE RETURN left(error, CASE WHEN dies THEN 4000 ELSE 500 END);

-- Makes dead letters of the batch's messages that are named, and returns how many.
CREATE OR REPLACE FUNCTION pgslots._batch_bury(batch bigint, ids bigint[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    buried integer;
BEGIN
    WITH died AS (
        DELETE FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.id IN (SELECT unnest(ids)) IS TRUE RETURNING r.*
    )
    INSERT INTO pgslots._batch_dead
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, m.failed_at, m.attempts, m.error, m.payload, m.expires_at FROM died m;
    GET DIAGNOSTICS buried = ROW_COUNT;
    RETURN buried;
END
$$;

-- Counts a failure against the named messages, or against them all. Those that failed alone or by name get a strike, and
-- die at max_attempts of them; the others are split in two. Without a time that is given, they wait longer each time.
-- Returns the number that died.
CREATE OR REPLACE FUNCTION pgslots._batch_blame(ended pgslots._batch_lease, named bigint[], cause text, due timestamptz)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    rules  pgslots._batch_destination := pgslots._batch_rules(ended.destination_id);
    strike integer := (named IS NOT NULL OR ended.messages = 1)::integer;
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
    spent  bigint[];
    blamed record;
BEGIN
    -- Row by row, since statistics that are out of date would turn a join into a scan of the table.
    FOR blamed IN
        -- A cohort is numbered by its first message.
        SELECT b.id, min(b.id) OVER part AS cohort, max(b.strikes + strike) OVER part AS strikes,
               max(b.attempts - b.strikes + 1 - strike) OVER part AS splits, strike = 1 AND b.strikes + 1 >= rules.max_attempts AS dies
        FROM (SELECT r.id, r.attempts, r.strikes,
                     CASE WHEN strike = 1 THEN r.id
                          -- An urgent message does not wait for every halving of the others.
                          WHEN NOT rules.ordered AND max(r.priority) OVER () >= rules.urgent_priority AND min(r.priority) OVER () < rules.urgent_priority
                          THEN (r.priority >= rules.urgent_priority)::integer
                          ELSE ntile(2) OVER (ORDER BY r.id) END AS half
              FROM (SELECT * FROM pgslots._batch_retry r WHERE r.batch_id = ended.id OFFSET 0) r
              WHERE named IS NULL OR r.id IN (SELECT unnest(named))) b
        WINDOW part AS (PARTITION BY b.half)
    LOOP
        UPDATE pgslots._batch_retry r SET
            batch_id = CASE WHEN blamed.dies THEN r.batch_id END, attempts = r.attempts + 1, strikes = r.strikes + strike, cohort = blamed.cohort,
            due_at = coalesce(due, least(failed + jitter * pgslots._batch_backoff(rules, blamed.strikes, blamed.splits), r.expires_at)),
            failed_at = failed, error = pgslots._batch_error_kept(cause, blamed.dies)
        WHERE r.id = blamed.id;
        IF blamed.dies THEN
            spent := array_append(spent, blamed.id);
        END IF;
    END LOOP;
    IF spent IS NULL THEN
        RETURN 0;
    END IF;
    RETURN pgslots._batch_bury(ended.id, spent);
END
$$;

-- Takes a batch from a consumer that has died or moved on. Once, that may be bad luck, and the messages stay together.
-- Twice, one of them may be what kills it.
CREATE OR REPLACE FUNCTION pgslots._batch_recover(batch bigint, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended pgslots._batch_lease;
    cause text;
    died  integer := 0;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch RETURNING l.* INTO ended;
    cause := format('consumer "%s" did not finish its batch', ended.consumer);
    PERFORM pgslots._batch_copy_out(ended, NULL);
    IF EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.attempts > 0) THEN
        died := pgslots._batch_blame(ended, NULL, cause, due);
    ELSE
        UPDATE pgslots._batch_retry r SET attempts = 1, strikes = (ended.messages = 1)::integer, failed_at = clock_timestamp(), error = cause
        WHERE r.batch_id = batch;
    END IF;
    PERFORM pgslots._batch_hand_back(ended, due, died);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_ack(batch_id bigint) RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    ended := pgslots._batch_end_lease(batch_id);
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    IF ended.in_the_way THEN
        PERFORM pgslots._batch_came_back(ended.destination_id, 0, NULL);
    END IF;
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_fail(batch_id bigint, error text DEFAULT NULL, message_ids bigint[] DEFAULT NULL)
RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    ended  pgslots._batch_lease;
    leased bigint[];
    died   integer;
BEGIN
    ended := pgslots._batch_end_lease(batch_id);
    leased := pgslots._batch_copy_out(ended, NULL);
    PERFORM pgslots._batch_check_named(ended.id, leased, message_ids);
    died := pgslots._batch_blame(ended, nullif(message_ids, '{}'), error, NULL);
    PERFORM pgslots._batch_hand_back(ended, clock_timestamp(), died);
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_release(batch_id bigint, delay interval DEFAULT NULL) RETURNS integer
{{ template "batch_entry" }} AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    ended := pgslots._batch_end_lease(batch_id);
    PERFORM pgslots._batch_require(delay BETWEEN '0' AND '100 years', 'delay', 'between 0 and 100 years');
    PERFORM pgslots._batch_copy_out(ended, NULL);
    PERFORM pgslots._batch_hand_back(ended, clock_timestamp() + coalesce(delay, '0'), 0);
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_heartbeat(batch_id bigint) RETURNS timestamptz {{ template "batch_entry" }} AS $$
DECLARE
    holder  text;
    expires timestamptz;
BEGIN
    UPDATE pgslots._batch_lease l SET expires_at = clock_timestamp() + l.lease
    WHERE l.id = batch_id AND l.role = pgslots._batch_caller() RETURNING l.consumer, l.expires_at INTO holder, expires;
    IF NOT FOUND THEN
        PERFORM pgslots._batch_raise_lost(batch_id);
    END IF;
    UPDATE pgslots._batch_consumer c SET alive_until = expires WHERE c.role = pgslots._batch_caller() AND c.name = holder;
    RETURN expires;
END
$$;
