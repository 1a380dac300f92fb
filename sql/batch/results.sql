-- Settling a batch with a result for each message.

CREATE OR REPLACE FUNCTION pgslots._batch_check_results(ids bigint[], outcomes text[], errors text[], delays interval[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._check_given('message_ids', ids), pgslots._check_given('outcomes', outcomes);
    PERFORM pgslots._batch_require(cardinality(ids) = ALL (ARRAY[cardinality(outcomes), cardinality(errors), cardinality(delays)]),
                                   'outcomes, errors and delays', 'as long as message_ids'),
            pgslots._batch_require(count(DISTINCT given.id) = count(*), 'message_ids', 'all different, and not NULL'),
            pgslots._batch_require(bool_and(coalesce(given.outcome IN ('done', 'dead', 'retry', 'throttled', 'unknown', 'unavailable', 'release'), false)),
                                   'outcomes', 'done, dead, retry, throttled, unknown, unavailable or release'),
            pgslots._batch_require(bool_and(given.delay BETWEEN '0' AND '100 years'), 'delays', 'between 0 and 100 years')
    FROM unnest(ids, outcomes, delays) given (id, outcome, delay);
END
$$;

-- The least wait after a failure that spends no attempt. It grows with the trouble, but slowly, so that its end is soon noticed.
CREATE OR REPLACE FUNCTION pgslots._batch_least_pause(failing_for interval) RETURNS interval
LANGUAGE sql IMMUTABLE RETURN least(failing_for / 4, interval '5 min');

-- Everyone may call this, since it reaches only a batch that the caller's own role has claimed and may acknowledge. With
-- "partly", the messages that are not named stay leased.
CREATE OR REPLACE FUNCTION pgslots._batch_settle(
    batch bigint, ids bigint[], outcomes text[], errors text[], delays interval[], partly boolean)
RETURNS integer {{ template "batch_entry" }} AS $$
DECLARE
    ended  pgslots._batch_lease;
    rules  pgslots._batch_destination;
    done   bigint[] := ARRAY(SELECT given.id FROM unnest(ids, outcomes) given (id, outcome) WHERE given.outcome = 'done');
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
    leased bigint[];
    spent  bigint[];
    died   integer;
    result record;
    struck integer;
    since  timestamptz;
    dies   boolean;
    pause  interval;
BEGIN
    PERFORM pgslots._batch_require_grant('batch_settle', 'pgslots.batch_ack'), pgslots._batch_check_results(ids, outcomes, errors, delays);
    ended := pgslots._batch_end_lease(batch);
    rules := pgslots._batch_rules(ended.destination_id);
    leased := pgslots._batch_copy_out(ended, done);
    PERFORM pgslots._batch_check_named(batch, leased, ids);
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.id IN (SELECT unnest(done)) IS TRUE;

    FOR result IN
        -- Those to retry stay together, since their consumer can tell them apart.
        SELECT given.*, min(given.id) FILTER (WHERE given.outcome IN ('retry', 'throttled', 'unknown')) OVER () AS cohort,
               given.outcome = 'dead' OR given.outcome = 'retry' AND given.delay IS NULL AS at_fault
        FROM unnest(ids, outcomes, errors, delays) given (id, outcome, error, delay) WHERE given.outcome <> 'done'
    LOOP
        IF result.outcome = 'release' THEN
            UPDATE pgslots._batch_retry r SET
                batch_id = NULL, due_at = least(failed + coalesce(result.delay, '0'), r.expires_at),
                failed_at = CASE WHEN result.error IS NULL THEN r.failed_at ELSE failed END,
                error = coalesce(pgslots._batch_error_kept(result.error, false), r.error)
            WHERE r.id = result.id;
            CONTINUE;
        END IF;
        SELECT r.strikes, r.failing_since INTO struck, since FROM pgslots._batch_retry r WHERE r.id = result.id;
        IF result.at_fault THEN
            struck := struck + 1;
            dies := result.outcome = 'dead' OR struck >= rules.max_attempts;
            pause := jitter * pgslots._batch_backoff(rules, struck, 0);
        ELSE
            since := coalesce(since, failed);
            dies := failed - since >= rules.retry_for;
            pause := pgslots._batch_least_pause(failed - since);
            pause := greatest(pause, coalesce(result.delay, jitter * (rules.retry_delay + pause)));
        END IF;
        UPDATE pgslots._batch_retry r SET
            batch_id = CASE WHEN dies THEN r.batch_id END, strikes = struck, failing_since = since,
            attempts = r.attempts + (result.outcome <> 'unavailable' OR dies)::integer,
            cohort = CASE WHEN result.outcome = 'unavailable' THEN r.cohort ELSE result.cohort END,
            due_at = least(failed + pause, r.expires_at), failed_at = failed, error = pgslots._batch_error_kept(result.error, dies)
        WHERE r.id = result.id;
        IF dies THEN
            spent := array_append(spent, result.id);
        END IF;
    END LOOP;
    died := pgslots._batch_bury(batch, spent);
    IF 'throttled' = ANY (outcomes) THEN
        UPDATE pgslots._batch_destination d SET throttled_until = greatest(d.throttled_until, failed + (
            SELECT max(coalesce(given.delay, rules.retry_delay)) FROM unnest(outcomes, delays) given (outcome, delay) WHERE given.outcome = 'throttled'))
        WHERE d.id = rules.id;
    END IF;
    IF partly THEN
        INSERT INTO pgslots._batch_lease
        VALUES (batch, rules.id, ended.consumer, ended.role, ended.registration, ended.messages - cardinality(ids), ended.lease,
                clock_timestamp() + ended.lease, '{}', false, ended.in_the_way);
        PERFORM pgslots._batch_came_back(rules.id, cardinality(ids) - cardinality(done) - died, failed);
    ELSE
        PERFORM pgslots._batch_hand_back(ended, failed, cardinality(done) + died);
    END IF;
    RETURN ended.messages;
END
$$;

-- It has no grant of its own, so that roles which could consume before it existed can use it.
CREATE OR REPLACE FUNCTION pgslots.batch_settle(
    batch_id bigint, message_ids bigint[], outcomes text[], errors text[] DEFAULT NULL, delays interval[] DEFAULT NULL) RETURNS integer
LANGUAGE sql RETURN pgslots._batch_settle(batch_id, message_ids, outcomes, errors, delays, false);
