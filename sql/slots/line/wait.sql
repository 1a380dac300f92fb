-- The line. README.md explains the gate, and how its holder keeps a slot while dropping it.

-- Refuses a transaction that could deadlock unseen, and otherwise returns how many wait already. A session that waits
-- between its transactions keeps its advisory locks: if refused, it could not even run the statement that frees them.
CREATE OR REPLACE FUNCTION pgslots._check_may_wait(queue_id integer, for_session boolean) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    gate    bigint := pgslots._key('gate', queue_id, 0);
    here    oid := pgslots._database_oid();
    held    text;
    waiting integer;
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        held := 'has already written';
    ELSE
        -- Drivers read the system catalogs (OIDs below 16384) behind their users' backs, so those reads are exempt.
        -- So are predicate locks, which block nobody and outlast the transaction that took them,
        -- and a batch consumer's lock, which nobody waits for.
        SELECT min(CASE WHEN l.locktype = 'advisory' THEN 'holds an advisory lock'
                        ELSE 'holds a lock on ' || l.relation::regclass::text END)
                   FILTER (WHERE l.pid = pg_backend_pid()),
               count(*) FILTER (WHERE l.pid <> pg_backend_pid())
        INTO held, waiting
        FROM pg_lock_status() l
        WHERE CASE WHEN l.pid = pg_backend_pid()
                   THEN l.locktype = 'advisory' AND NOT for_session
                        AND l.classid::bigint >> 12 <> pgslots._key('consumer', 0, 0) >> 44
                        OR l.locktype = 'relation' AND l.mode <> 'SIReadLock'
                           AND (l.relation >= 16384 OR l.mode <> 'AccessShareLock')
                   ELSE l.objid = (gate & 4294967295)::oid AND l.classid = (gate >> 32)::oid AND l.objsubid = 1
                        AND l.database = here AND l.mode = 'ExclusiveLock' END;
    END IF;
    IF held IS NOT NULL THEN
        RAISE EXCEPTION 'cannot wait for queue "%" (limit %): this transaction %', pgslots._queue_name(queue_id),
                pgslots._config() -> 'rules' -> queue_id::text -> 'limit', held
            USING ERRCODE = '25Q01', HINT = 'Call slot_acquire() first in the transaction.',
                  DETAIL = 'A holder could need that lock, and PostgreSQL would not see the deadlock.';
    END IF;
    RETURN waiting;
END
$$;

-- Immutable so that it is read once a plan; a session never changes its database.
CREATE OR REPLACE FUNCTION pgslots._database_oid() RETURNS oid
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here oid;
BEGIN
    SELECT d.oid INTO here FROM pg_database d WHERE d.datname = current_database();
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN here; -- The rollback has dropped the catalog lock.
END
$$;

-- Seats keep max_waiting exact in a burst. The count covers those who came before max_waiting was set.
CREATE OR REPLACE FUNCTION pgslots._take_seat(queue_id integer, waiting integer, max_waiting integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF waiting < max_waiting THEN
        FOR seat IN waiting .. waiting + max_waiting - 1 LOOP
            IF pg_try_advisory_xact_lock(pgslots._key('seat', queue_id, seat % max_waiting + 1)) THEN
                RETURN;
            END IF;
        END LOOP;
    END IF;
    RAISE EXCEPTION 'queue "%" is full: % waiting, max_waiting is %', pgslots._queue_name(queue_id),
            greatest(waiting, max_waiting), max_waiting
        USING ERRCODE = '55Q02', HINT = 'Try again later, or raise the queue''s max_waiting or its limit.';
END
$$;

-- Blocks until the caller is the head of the line. It runs as the owner only to raise deadlock_timeout.
CREATE OR REPLACE FUNCTION pgslots._pass_gate(queue_id integer) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual text;
BEGIN
    BEGIN
        usual := nullif(current_setting('deadlock_timeout'), set_config('deadlock_timeout', '24d', true));
    EXCEPTION WHEN insufficient_privilege THEN
        NULL;
    END;
    RETURN pg_advisory_xact_lock(pgslots._key('gate', queue_id & 268435455, 0)) IS NOT NULL
       AND (usual IS NULL OR set_config('deadlock_timeout', usual, true) IS NOT NULL);
END
$$;

-- The head's loop: returns the keys to keep, or NULL once a timeout has passed. What else it has gathered goes with
-- the gate. Only the head watches the queue's timeout, since those behind it came later; that is how a changed timeout
-- reaches them all.
CREATE OR REPLACE FUNCTION pgslots._poll(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision,
                                         ahead integer)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    keys    bigint[];
    rules   jsonb;
    left_ms double precision;
    slot    integer;
BEGIN
    FOR turn IN 0 .. 2147483647 LOOP
        rules := pgslots._config() -> 'rules' -> queue_id::text;
        keys := CASE WHEN rules IS NULL THEN '{}' ELSE pgslots._gather(queue_id, weight, rules, coalesce(slot, 1), NULL) END;
        EXIT WHEN keys IS NOT NULL;

        IF turn = 0 AND weight = 1 AND pgslots._is_brisk(ahead, arrived) THEN
            slot := pgslots._next_slot(queue_id, (rules -> 'limit')::integer);
        END IF;
        CONTINUE WHEN turn < 8 AND pgslots._await_slot(queue_id, slot) IS NOT NULL;

        IF weight > (rules -> 'limit')::integer THEN
            PERFORM pgslots._check_weight_fits(queue_id, weight);
        END IF;
        left_ms := least(caller_timeout, nullif((rules -> 'queue_timeout_ms')::double precision, 0))
                   - date_part('epoch', clock_timestamp() - arrived) * 1000;
        EXIT WHEN left_ms <= 0;
        -- From 1 ms to 10 ms as the wait goes on, and longer where a look at every slot is itself costly.
        PERFORM pg_sleep(least(left_ms, least(turn + 1, 200) / 20.0 + (rules -> 'limit')::integer / 100) / 1000), pgslots._refresh();
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._wait(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision,
                                         for_session boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    waiting integer := pgslots._check_may_wait(queue_id, for_session);
    rules   jsonb := pgslots._config() -> 'rules' -> queue_id::text;
    keeper  refcursor;
    keys    bigint[];
BEGIN
    IF rules ->> 'paused' = 'reject' THEN
        RAISE EXCEPTION 'queue "%" is paused, and lets nobody wait', pgslots._queue_name(queue_id)
            USING ERRCODE = '55Q02', HINT = 'Try again after an administrator has resumed it.';
    END IF;
    -- Locks taken while a cursor runs belong to the cursor, and outlive the subtransaction that fetched from it.
    OPEN keeper NO SCROLL FOR SELECT pg_advisory_xact_lock_shared(unnest(nullif(current_setting('pgslots.keys', true), '')::bigint[]));
    BEGIN
        IF (rules -> 'max_waiting')::integer >= 0 THEN
            PERFORM pgslots._take_seat(queue_id, waiting, (rules -> 'max_waiting')::integer);
        END IF;
        IF nullif(current_setting('pgslots.notify_position', true), '')::boolean THEN
            RAISE NOTICE 'waiting for queue "%" at position %', pgslots._queue_name(queue_id), waiting + 1;
        END IF;
        -- One expression and no query, since the whole line stands still for what follows the gate.
        keys := CASE WHEN num_nulls(
                    weight = 1 OR pg_try_advisory_xact_lock_shared(pgslots._key('weight', queue_id, weight)),
                    pg_try_advisory_xact_lock_shared(pgslots._stamp('arrived')),
                    set_config('lock_timeout', CASE WHEN caller_timeout < 2147483647 THEN caller_timeout ELSE 0 END::integer::text, true)
                ) = 0 AND pgslots._pass_gate(queue_id) AND pgslots._refresh()
                THEN pgslots._poll(queue_id, weight, arrived, caller_timeout, waiting) END;
        IF set_config('pgslots.keys', (keys || pgslots._trace(keys[1], pgslots._tick()))::text, true) <> '' THEN
            MOVE ALL IN keeper;
        END IF;
        RAISE SQLSTATE 'PS000';
    EXCEPTION
        WHEN SQLSTATE 'PS000' THEN NULL;
        WHEN lock_not_available THEN keys := NULL;
    END;
    CLOSE keeper;

    IF keys IS NULL THEN
        RAISE EXCEPTION 'timed out after % ms waiting for queue "%" (limit %, % ahead on arrival)',
                round(date_part('epoch', clock_timestamp() - arrived) * 1000), pgslots._queue_name(queue_id),
                pgslots._config() -> 'rules' -> queue_id::text -> 'limit', waiting
            USING ERRCODE = '55Q01',
                  HINT = 'Try again later, or raise the limit or the timeout. pgslots.tickets shows who holds the slots.';
    END IF;
    RETURN keys;
END
$$;
