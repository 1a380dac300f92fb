-- For calls that were under way when version 2 was upgraded. They carry on in their old code, which calls these by name.
-- Nothing else does. Each keeps its old shape, and hands over to today's pieces as soon as it can.

-- The express path now always gives way to _admit(), and there is no blocking on a slot.
CREATE OR REPLACE FUNCTION pgslots._is_plain_call(queue text, timeout interval, weight integer) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._route(config jsonb) RETURNS jsonb LANGUAGE sql RETURN NULL::jsonb;
CREATE OR REPLACE FUNCTION pgslots._is_own_route(route jsonb) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._let_through(route jsonb) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._limit_key_if_no_line(route jsonb) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._try_slots(route jsonb) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._announce(limit_key bigint) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._confirm(route jsonb, slot bigint, limit_key bigint, stamp bigint) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._is_brisk(ahead integer, arrived timestamptz) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._next_slot(queue_id integer, active_limit integer) RETURNS integer LANGUAGE sql RETURN NULL::integer;
CREATE OR REPLACE FUNCTION pgslots._await_slot(queue_id integer, slot integer) RETURNS boolean LANGUAGE sql RETURN NULL::boolean;
CREATE OR REPLACE FUNCTION pgslots._tick() RETURNS bigint LANGUAGE sql RETURN 0;
CREATE OR REPLACE FUNCTION pgslots._trace(slot_key bigint, tick bigint) RETURNS bigint LANGUAGE sql RETURN slot_key;
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(queue_id integer, weight integer, rules jsonb) RETURNS boolean LANGUAGE sql RETURN false;

CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, may_wait boolean, for_session boolean DEFAULT false)
RETURNS double precision LANGUAGE sql
RETURN pgslots._admit(queue, timeout, weight, CASE WHEN may_wait THEN 'wait' ELSE 'try' END, for_session);

CREATE OR REPLACE FUNCTION pgslots._session_holds() RETURNS boolean
LANGUAGE sql STABLE
RETURN pgslots._is_held(pgslots._read_record('pgslots.admission'));

-- The old code asks whether a queue has rules, and takes its timeout from them.
CREATE OR REPLACE FUNCTION pgslots._config() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT jsonb_build_object('bound', '{0}', 'roles', '{}'::jsonb, 'observed', '{}'::jsonb, 'rules', coalesce(jsonb_object_agg(r.queue_id,
                       jsonb_strip_nulls(jsonb_build_object('limit', (r.lines[1]).capacity, 'max_waiting', (r.lines[1]).max_waiting,
                           'queue_timeout_ms', coalesce(r.queue_timeout_ms, 0), 'idle_timeout_ms', r.idle_timeout_ms))), '{}'))
            FROM (SELECT pgslots._entry_names() AS name) e, pgslots._queue_route(substring(e.name FROM '^route ([0-9]+)$')::integer) r
            WHERE r.lines IS NOT NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_config() RETURNS jsonb
LANGUAGE plpgsql STABLE AS 'BEGIN RETURN pgslots._config(); END';

CREATE OR REPLACE FUNCTION pgslots._entry_names() RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT jsonb_object_keys(pgslots._published());
    FOR shard IN 0 .. CASE WHEN pgslots._published() ? 'sharded' THEN 31 ELSE -1 END LOOP
        RETURN QUERY EXECUTE format('SELECT jsonb_object_keys(pgslots.%I())', '_shard_' || shard);
    END LOOP;
END
$$;

-- One look for slots, in the queue's own line. The old code finds the stamp two places after them.
CREATE OR REPLACE FUNCTION pgslots._gather(queue_id integer, weight integer, rules jsonb, first_slot integer, own bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._queue_route(queue_id);
    keys  bigint[];
BEGIN
    PERFORM rules, first_slot; -- Unused.
    IF (route.lines[1]).capacity < 0 OR route.lines IS NULL THEN
        RETURN '{}'::bigint[];
    END IF;
    keys := CASE WHEN own IS NULL THEN pgslots._gather(route.lines[1], weight, '{}') END;
    RETURN CASE WHEN keys IS NOT NULL AND pgslots._still_stands(route, '') THEN keys || pgslots._stamp('admitted') END;
END
$$;

-- With no room, the old code goes on to _wait().
CREATE OR REPLACE FUNCTION pgslots._take(queue_id integer, weight integer, own bigint[] DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._route_now(queue_id, NULL);
BEGIN
    RETURN CASE WHEN route.lines IS NULL THEN '{}' WHEN own IS NULL THEN pgslots._take(route, '', weight, NULL) END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._wait(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision, for_session boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._route_now(queue_id, NULL);
BEGIN
    PERFORM arrived; -- Unused.
    RETURN CASE WHEN route.lines IS NULL THEN '{}' ELSE (pgslots._wait(
        pgslots._arrive(route, NULL, weight, caller_timeout, for_session), route, '', false, for_session)).keys END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_may_wait(queue_id integer, for_session boolean) RETURNS integer
LANGUAGE sql RETURN cardinality(pgslots._arrivals(queue_id));

CREATE OR REPLACE FUNCTION pgslots._take_seat(queue_id integer, waiting integer, max_waiting integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM waiting, max_waiting; -- Unused.
    PERFORM pgslots._take_seats(pgslots._queue_route(queue_id));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._pass_gate(queue_id integer) RETURNS boolean
LANGUAGE sql RETURN pgslots._await(pgslots._key('gate', queue_id, 0));

-- A head from version 2 never sits down.
CREATE OR REPLACE FUNCTION pgslots._poll(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision, ahead integer)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    keys bigint[];
BEGIN
    PERFORM ahead; -- Unused.
    LOOP
        keys := pgslots._gather(queue_id, weight, NULL, NULL, NULL);
        EXIT WHEN keys IS NOT NULL
               OR clock_timestamp() >= arrived + least(caller_timeout, (pgslots._queue_route(queue_id)).queue_timeout_ms) * interval '1 ms';
        PERFORM pgslots._check_weight_fits(queue_id, weight), pg_sleep(0.005), pgslots._refresh();
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(queue_id integer, weight integer) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM pgslots._check_weight_fits(r, weight) FROM pgslots._queue_route(queue_id) r WHERE r.lines IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._observe(queue_id integer, weight integer) RETURNS bigint[] LANGUAGE sql RETURN '{}'::bigint[];

CREATE OR REPLACE FUNCTION pgslots._apply_idle_timeout(queue_id integer) RETURNS boolean
LANGUAGE sql RETURN pgslots._shorten('idle_in_transaction_session_timeout', (pgslots._queue_route(queue_id)).idle_timeout_ms, true) <> '';
