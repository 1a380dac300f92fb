-- How a batch ends. Whoever deletes its lease decides, so an acknowledgement and a takeover cannot both succeed.

CREATE OR REPLACE FUNCTION pgslots._batch_raise_lost(batch bigint) RETURNS void {{ template "batch_inner" }} AS $$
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

CREATE OR REPLACE FUNCTION pgslots._batch_end_lease(batch bigint) RETURNS pgslots._batch_lease {{ template "batch_inner" }} AS $$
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

-- Gives an ended lease's new messages rows of their own, which still name the batch.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_runs(ended pgslots._batch_lease) RETURNS void {{ template "batch_inner" }} AS $$
DECLARE
    copied integer;
BEGIN
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, batch_id, payload)
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, now(), ended.id, m.payload
    FROM pgslots._batch_run_messages(ended.destination_id, ended.runs) m;
    SELECT count(*) INTO copied FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    IF copied <> ended.messages THEN
        RAISE EXCEPTION 'only % of the % messages of batch % are visible to this transaction', copied, ended.messages, ended.id
            USING ERRCODE = '40001', HINT = 'Try again in a new transaction.';
    END IF;
END
$$;

-- Makes a lease, which the caller has locked, independent of the segments.
CREATE OR REPLACE FUNCTION pgslots._batch_unpin(held pgslots._batch_lease) RETURNS void {{ template "batch_inner" }} AS $$
BEGIN
    PERFORM pgslots._batch_copy_runs(held);
    UPDATE pgslots._batch_lease l SET runs = '{}' WHERE l.id = held.id;
END
$$;

-- Returns whatever still names the batch, spending no attempt.
CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(batch bigint, due timestamptz) RETURNS void {{ template "batch_inner" }} AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due WHERE r.batch_id = batch;
END
$$;

-- Counts a failure against the named messages, or against them all. Those that failed alone or by name get a strike, and
-- die at max_attempts of them; the others are split in two. Without a time that is given, they wait longer each time.
CREATE OR REPLACE FUNCTION pgslots._batch_blame(ended pgslots._batch_lease, named bigint[], cause text, due timestamptz)
RETURNS void {{ template "batch_inner" }} AS $$
DECLARE
    rules  pgslots._batch_destination;
    strike integer := (named IS NOT NULL OR ended.messages = 1)::integer;
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
BEGIN
    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.id = ended.destination_id;
    WITH died AS (
        DELETE FROM pgslots._batch_retry r
        WHERE r.batch_id = ended.id AND strike = 1 AND r.strikes + 1 >= rules.max_attempts
          AND (named IS NULL OR r.id IN (SELECT unnest(named)))
        RETURNING r.*
    )
    INSERT INTO pgslots._batch_dead
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, failed, m.attempts + 1, left(cause, 4000), m.payload FROM died m;

    -- A cohort is numbered by its first message.
    UPDATE pgslots._batch_retry r SET
        batch_id = NULL, attempts = r.attempts + 1, strikes = r.strikes + strike, cohort = s.cohort,
        due_at = coalesce(due, failed + jitter * least(interval '1 hour', rules.retry_delay * (s.splits / 4.0 + 2 ^ least(s.strikes - 1, 22))))
    FROM (SELECT h.id, min(h.id) OVER part AS cohort, max(h.strikes + strike) OVER part AS strikes,
                 max(h.attempts - h.strikes + 1 - strike) OVER part AS splits
          FROM (SELECT b.id, b.attempts, b.strikes, CASE WHEN strike = 1 THEN b.id ELSE ntile(2) OVER (ORDER BY b.id) END AS half
                FROM pgslots._batch_retry b WHERE b.batch_id = ended.id AND (named IS NULL OR b.id IN (SELECT unnest(named)))) h
          WINDOW part AS (PARTITION BY h.half)) s
    WHERE r.id = s.id AND r.batch_id = ended.id;
END
$$;

-- Takes a batch from a consumer that has died or moved on. Once, that may be bad luck, and the messages stay together.
-- Twice, one of them may be what kills it.
CREATE OR REPLACE FUNCTION pgslots._batch_recover(batch bigint, due timestamptz) RETURNS void {{ template "batch_inner" }} AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch RETURNING l.* INTO ended;
    PERFORM pgslots._batch_copy_runs(ended);
    IF EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.attempts > 0) THEN
        PERFORM pgslots._batch_blame(ended, NULL, format('consumer "%s" did not finish its batch', ended.consumer), due);
    ELSE
        UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due, attempts = 1, strikes = (ended.messages = 1)::integer
        WHERE r.batch_id = batch;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_ack(batch_id bigint) RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_fail(batch_id bigint, error text DEFAULT NULL, message_ids bigint[] DEFAULT NULL)
RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    ended    pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
    stranger bigint[];
BEGIN
    PERFORM pgslots._batch_copy_runs(ended);
    stranger := ARRAY(SELECT unnest(message_ids) EXCEPT SELECT r.id FROM pgslots._batch_retry r WHERE r.batch_id = ended.id);
    PERFORM pgslots._batch_require(stranger = '{}', 'message_ids', format('messages of batch %s, which %s is not', ended.id, stranger[1]));
    PERFORM pgslots._batch_blame(ended, nullif(message_ids, '{}'), error, NULL);
    PERFORM pgslots._batch_hand_back(ended.id, clock_timestamp());
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_release(batch_id bigint, delay interval DEFAULT NULL) RETURNS integer
{{ template "batch_entry" }} AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    PERFORM pgslots._batch_require(delay BETWEEN '0' AND '100 years', 'delay', 'between 0 and 100 years');
    PERFORM pgslots._batch_copy_runs(ended);
    PERFORM pgslots._batch_hand_back(ended.id, clock_timestamp() + coalesce(delay, '0'));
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
