-- Consumers. A registered one holds a session lock, and its session notes that in the setting pgslots.consumers.

CREATE OR REPLACE FUNCTION pgslots._batch_own_registrations() RETURNS jsonb
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.consumers', true), ''), '{}')::jsonb;

-- The note matters because a session's own lock probes as free.
CREATE OR REPLACE FUNCTION pgslots._batch_disconnected(consumer text, registration bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN registration IS NULL OR (pgslots._batch_own_registrations() -> consumer)::bigint = registration THEN false
            ELSE pgslots._nobody_excludes(pgslots._key('consumer', 0, registration)) END;

CREATE OR REPLACE FUNCTION pgslots._batch_check_destinations(accepted text[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_require(accepted <> '{}', 'destinations', 'NULL for all of them, or at least one');
    -- A dropped one passes, or its consumers would stop serving their other destinations.
    PERFORM pgslots._batch_open(destination, 'consume') FROM unnest((pgslots._batch_selection(accepted)).names) destination
    WHERE (SELECT d.id FROM pgslots._batch_destination d WHERE d.name = destination COLLATE "C") IS NULL
       OR NOT destination LIKE ANY ((SELECT pgslots._batch_scope('consume'))::text[]);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_narrows(accepted text[], registered text[]) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM (SELECT unnest(accepted) EXCEPT SELECT unnest(registered)
                     EXCEPT SELECT '!' || unnest((pgslots._batch_selection(accepted)).left_out)) extra (entry), pgslots._batch_selection(registered) s
        WHERE NOT pgslots._batch_selects(extra.entry, s.names, s.patterns, s.left_out));
END
$$;

-- Records that the consumer is alive. Most calls write nothing.
CREATE OR REPLACE FUNCTION pgslots._batch_note_consumer(consumer text, accepted text[], lease interval)
RETURNS pgslots._batch_consumer LANGUAGE plpgsql AS $$
DECLARE
    known pgslots._batch_consumer;
    noted pgslots._batch_consumer;
BEGIN
    SELECT * INTO known FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    noted := ROW(pgslots._batch_caller(), consumer,
                 coalesce((pgslots._batch_own_registrations() -> consumer)::bigint,
                          CASE WHEN NOT pgslots._batch_disconnected(consumer, known.registration) THEN known.registration END),
                 accepted, clock_timestamp() + lease);
    -- A claim narrows a registration for that claim only.
    IF known.registration = noted.registration THEN
        noted.destinations := known.destinations;
        IF accepted IS NOT NULL AND accepted IS DISTINCT FROM known.destinations THEN
            PERFORM pgslots._batch_check_destinations(accepted), pgslots._batch_require(pgslots._batch_narrows(accepted, known.destinations),
                'destinations', format('among those that consumer "%s" registered for', consumer));
        END IF;
    END IF;
    IF known.alive_until BETWEEN noted.alive_until - lease / 4 AND noted.alive_until
            AND (known.registration, known.destinations) IS NOT DISTINCT FROM (noted.registration, noted.destinations) THEN
        RETURN known;
    END IF;
    PERFORM pgslots._check_given('consumer', consumer),
            pgslots._batch_require(octet_length(consumer) BETWEEN 1 AND 200, 'consumer', '1 to 200 bytes long'),
            pgslots._batch_check_destinations(accepted);
    INSERT INTO pgslots._batch_consumer SELECT noted.* ON CONFLICT (role, name) DO UPDATE
    SET registration = excluded.registration, destinations = excluded.destinations, alive_until = excluded.alive_until;
    RETURN noted;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_register(consumer text, destinations text[] DEFAULT NULL) RETURNS text
{{ template "batch_entry" }} AS $$
DECLARE
    registration bigint;
BEGIN
    PERFORM pgslots._check_given('consumer', consumer);
    -- A new number, so that it never waits for an earlier life of this consumer that the server has not yet missed.
    IF NOT pgslots._batch_own_registrations() ? consumer THEN
        IF pgslots._batch_ids_unchecked() THEN
            PERFORM pgslots._batch_skip_used_ids();
        END IF;
        registration := nextval('pgslots._batch_registration');
        PERFORM set_config('pgslots.consumers', (pgslots._batch_own_registrations() || jsonb_build_object(consumer, registration))::text, false);
    END IF;
    DELETE FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    PERFORM pgslots._batch_note_consumer(consumer, destinations, '30 s');
    PERFORM pg_advisory_lock(pgslots._key('consumer', 0, registration));
    RETURN consumer;
END
$$;

-- Returns the number of messages handed back.
CREATE OR REPLACE FUNCTION pgslots.batch_deregister(consumer text) RETURNS bigint {{ template "batch_entry" }} AS $$
DECLARE
    held        pgslots._batch_lease;
    handed_back bigint := 0;
BEGIN
    PERFORM pgslots._check_given('consumer', consumer);
    FOR held IN SELECT * FROM pgslots._batch_lease l WHERE l.role = pgslots._batch_caller() AND l.consumer = batch_deregister.consumer FOR UPDATE LOOP
        PERFORM pgslots.batch_release(held.id);
        handed_back := handed_back + held.messages;
    END LOOP;
    DELETE FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    PERFORM pg_advisory_unlock(pgslots._key('consumer', 0, (pgslots._batch_own_registrations() -> consumer)::bigint));
    PERFORM set_config('pgslots.consumers', (pgslots._batch_own_registrations() - consumer)::text, false);
    RETURN handed_back;
END
$$;

-- Takes back the batches of the named consumer and of dead ones, a bounded number at a time. Their due times, which are
-- before any real one, put them first and in that order.
CREATE OR REPLACE FUNCTION pgslots._batch_recover_abandoned(claimant text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    abandoned record;
BEGIN
    FOR abandoned IN
        SELECT l.id, l.consumer = claimant AND l.role = pgslots._batch_caller() AS own FROM pgslots._batch_lease l
        WHERE l.consumer = claimant AND l.role = pgslots._batch_caller()
           OR l.expires_at < clock_timestamp() OR pgslots._batch_disconnected(l.consumer, l.registration)
        ORDER BY 2 DESC, l.id LIMIT 16 FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM pgslots._batch_recover(abandoned.id, CASE WHEN abandoned.own THEN '-infinity' ELSE 'epoch' END::timestamptz);
    END LOOP;
END
$$;

-- The destinations on a consumer's list that the caller may consume from.
CREATE OR REPLACE FUNCTION pgslots._batch_served(entries text[]) RETURNS SETOF pgslots._batch_destination STABLE LANGUAGE plpgsql AS $$
DECLARE
    s     record := pgslots._batch_selection(entries);
    scope text[] := coalesce(pgslots._batch_scope('consume'), '{%}');
BEGIN
    RETURN QUERY SELECT * FROM pgslots._batch_destination d
    WHERE pgslots._batch_selects(d.name, s.names, s.patterns, s.left_out) AND d.name LIKE ANY (scope);
END
$$;

-- These two are for workers, and say no more than the views.

CREATE OR REPLACE FUNCTION pgslots._batch_is_drained(entries text[]) RETURNS boolean STABLE {{ template "batch_entry" }} AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM pgslots._batch_served(entries) d
                       WHERE d.id IN (SELECT l.destination_id FROM pgslots._batch_lease l) OR pgslots._batch_count(d.id, 1) > 0);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_largest(entries text[]) RETURNS bigint STABLE {{ template "batch_entry" }} AS $$
BEGIN
    RETURN (SELECT coalesce(max(d.max_bytes), 1) FROM pgslots._batch_served(entries) d WHERE NOT d.dropped);
END
$$;
