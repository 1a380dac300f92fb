-- For the Go library's workers. Any of them may stop at any moment, and must then hold nothing that others need.

-- A listener that does not read blocks its backend, which then pins the server's notification queue. So the workers' channel
-- changes every fifty rings, and one that stops following gets fewer notifications than its socket holds.
CREATE OR REPLACE FUNCTION pgslots._batch_channel(ring bigint, ahead integer) RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'pgslots_batch_' || (ring / 50 + 1 + ahead)::text;

-- Listens on the present channel and its neighbours. Returns the next, on which a notification means to call this again.
CREATE OR REPLACE FUNCTION pgslots._batch_listen() RETURNS text {{ template "batch_entry" }} AS $$
DECLARE
    ring bigint := coalesce(pg_sequence_last_value('pgslots._batch_rings'), 0);
BEGIN
    UNLISTEN *;
    FOR ahead IN -1 .. 1 LOOP
        EXECUTE format('LISTEN %I', pgslots._batch_channel(ring, ahead));
    END LOOP;
    RETURN pgslots._batch_channel(ring, 1);
END
$$;

-- Has the server end this transaction if its client neither sends nor reads for the lease.
CREATE OR REPLACE FUNCTION pgslots._batch_bound_silence(lease interval) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lease_ms integer := least(date_part('epoch', lease) * 1000, 2e9);
BEGIN
    PERFORM pgslots._shorten('idle_in_transaction_session_timeout', greatest(lease_ms, 1000), true),
            CASE WHEN current_setting('tcp_user_timeout') = '0' THEN set_config('tcp_user_timeout', greatest(lease_ms, 5000)::text, true) END;
END
$$;

-- A little early, so that it is not left to a claim, which could not truncate. Returns whether it swept.
CREATE OR REPLACE FUNCTION pgslots._batch_sweep_ahead() RETURNS boolean {{ template "batch_entry" }} AS $$
BEGIN
    IF pgslots._batch_unswept_ms() <= 900 THEN
        RETURN false;
    END IF;
    PERFORM pgslots._batch_require_grant('batch_claim', 'pgslots.batch_claim');
    PERFORM pgslots._batch_sweep(true);
    RETURN true;
END
$$;

-- What a claim's rows do not say of a batch that the caller holds. "lifetimes" has microseconds by message id.
CREATE OR REPLACE FUNCTION pgslots._batch_describe(batch bigint, OUT ordered boolean, OUT lifetimes jsonb) {{ template "batch_entry" }} AS $$
BEGIN
    SELECT d.ordered, (SELECT jsonb_object_agg(r.id, (extract(epoch FROM r.expires_at - clock_timestamp()) * 1e6)::bigint)
                       FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.expires_at IS NOT NULL)
    INTO ordered, lifetimes FROM pgslots._batch_lease l, LATERAL (SELECT * FROM pgslots._batch_destination d WHERE d.id = l.destination_id OFFSET 0) d
    WHERE l.id = batch AND l.role = pgslots._batch_caller();
END
$$;

-- Acknowledges the finished batch and claims the next. A procedure, so that it has committed before any payload travels.
CREATE OR REPLACE PROCEDURE pgslots._batch_next(
    finished bigint, consumer text, lease interval, destinations text[], max_bytes bigint, max_count integer,
    OUT batch bigint, OUT destination text, OUT reason text, OUT ordered boolean, OUT lifetimes jsonb,
    OUT ids bigint[], OUT payloads text[], OUT attempts integer[], OUT priorities integer[], OUT enqueued bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    swept boolean := false;
BEGIN
    LOOP
        IF pg_catalog.current_setting('transaction_isolation') <> 'read committed' THEN
            COMMIT;
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        END IF;
        -- The claim that follows must not keep a truncate's lock.
        EXIT WHEN swept OR NOT pgslots._batch_sweep_ahead();
        swept := true;
        COMMIT;
    END LOOP;
    IF finished <> 0 THEN
        PERFORM pgslots.batch_ack(finished);
    END IF;
    SELECT pg_catalog.min(c.batch_id), pg_catalog.min(c.destination) FILTER (WHERE c.ordinality = 1), pg_catalog.min(c.reason) FILTER (WHERE c.ordinality = 1),
           pg_catalog.array_agg(c.message_id), pg_catalog.array_agg(c.payload), pg_catalog.array_agg(c.attempt), pg_catalog.array_agg(c.priority),
           pg_catalog.array_agg((pg_catalog.date_part('epoch', c.enqueued_at) * 1e6)::bigint)
    INTO batch, destination, reason, ids, payloads, attempts, priorities, enqueued
    FROM pgslots.batch_claim(consumer, lease, destinations, max_bytes, max_count) WITH ORDINALITY c;
    IF batch IS NOT NULL THEN
        SELECT * INTO ordered, lifetimes FROM pgslots._batch_describe(batch);
        COMMIT;
        PERFORM pgslots._batch_bound_silence(lease);
    END IF;
END
$$;
