-- A waiter between two calls of slot_wait(). The setting pgslots._waiter describes it. Its locks stay with its keeper, so
-- that they end with the transaction, unless it is carried: then the session holds them too.

-- A client that stays away would stop the line, so the server ends its session after this many milliseconds.
CREATE OR REPLACE FUNCTION pgslots._longest_absence() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 15000;

CREATE OR REPLACE FUNCTION pgslots._read_waiter() RETURNS pgslots._waiter
LANGUAGE sql STABLE
RETURN nullif(current_setting('pgslots._waiter', true), '')::pgslots._waiter;

-- A carried waiter holds this key twice. Releasing it once shows that the session still has the place, and leaves it so.
CREATE OR REPLACE FUNCTION pgslots._token(waiter pgslots._waiter) RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY[pgslots._key('arrived', 0, waiter.arrived)];

-- Lets the waiter's place outlive its transaction.
CREATE OR REPLACE FUNCTION pgslots._carry(waiter pgslots._waiter) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    waiter.carried := true;
    RETURN concat(set_config('pgslots._waiter', waiter::text, false), set_config('pgslots._ahead', current_setting('pgslots._ahead'), false)) <> ''
       AND pgslots._lock_for_session(waiter.kept || pgslots._token(waiter));
END
$$;

-- Returns NULL, for its caller to pass on.
CREATE OR REPLACE FUNCTION pgslots._step_away(waiter pgslots._waiter, for_session boolean) RETURNS pgslots._outcome
LANGUAGE plpgsql AS $$
DECLARE
    former refcursor := waiter.keeper::refcursor;
    done   boolean;
BEGIN
    waiter.idle_timeouts := ARRAY[current_setting('idle_in_transaction_session_timeout'), current_setting('idle_session_timeout')];
    done := pgslots._shorten('idle_in_transaction_session_timeout', pgslots._longest_absence(), NOT for_session) <> '';
    -- A cursor holds the snapshot of when it was opened. So a new one takes over, unless the transaction is about to end again.
    IF NOT (for_session OR waiter.carried) THEN
        waiter.keeper := pgslots._new_keeper()::text;
        done := pgslots._keep(waiter.keeper::refcursor, waiter.kept) AND pgslots._dismiss(former);
    END IF;
    waiter.carried := false;
    done := set_config('pgslots._keeper', waiter.keeper, true) <> '' AND done;
    IF for_session THEN
        done := pgslots._shorten('idle_session_timeout', pgslots._longest_absence(), false) <> '' AND pgslots._carry(waiter);
    ELSE
        done := set_config('pgslots._waiter', waiter::text, true) <> '';
    END IF;
    RETURN NULL;
END
$$;

-- Undoes the settings of _step_away() and _carry(), apart from the list of those ahead.
CREATE OR REPLACE FUNCTION pgslots._forget(waiter pgslots._waiter) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY['idle_in_transaction_session_timeout', 'idle_session_timeout'];
    done  text := set_config('pgslots._waiter', '', NOT waiter.carried);
BEGIN
    FOR i IN 1 .. 2 LOOP
        CONTINUE WHEN current_setting(names[i]) = waiter.idle_timeouts[i];
        IF current_setting(names[i])::interval = pgslots._longest_absence() * interval '1 ms' THEN
            done := set_config(names[i], waiter.idle_timeouts[i], NOT waiter.carried);
        END IF;
    END LOOP;
    RETURN done IS NOT NULL;
END
$$;

-- Returns the waiter, with its locks in a new keeper's hands alone, so that an error leaves nothing behind. A rollback can
-- bring an old value of the setting back, so the locks have the last word: without them it returns NULL.
CREATE OR REPLACE FUNCTION pgslots._come_back() RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
    had    boolean := pgslots._forget(waiter);
    keeper refcursor;
BEGIN
    -- Its seat may be another's by now, and to lock that would be to wait.
    IF waiter.carried AND NOT pgslots._unlock_for_session(pgslots._token(waiter)) THEN
        RETURN NULL;
    END IF;
    keeper := pgslots._new_keeper();
    had := pgslots._keep(keeper, waiter.kept) AND had;
    -- That setting is gone if the keeper's transaction has ended.
    had := current_setting('pgslots._keeper') = waiter.keeper AND pgslots._dismiss(waiter.keeper::refcursor) AND had;
    IF waiter.carried THEN
        had := pgslots._unlock_for_session(waiter.kept);
    END IF;
    IF NOT had THEN
        PERFORM pgslots._dismiss(keeper);
        RETURN NULL;
    END IF;
    waiter.keeper := keeper::text;
    RETURN waiter;
END
$$;

-- Spends a slice in place of slot_wait(), at a fraction of its cost, and says whether it did. That is for a carried waiter far
-- back, which has nothing to do but wait. The place stays the session's, so the caller must give it up if it does not go on.
CREATE OR REPLACE FUNCTION pgslots._doze() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
    done   text;
BEGIN
    IF waiter.horizon IS NULL OR NOT waiter.carried OR pgslots._nobody_holds(waiter.horizon) OR NOT pgslots._refresh() THEN
        RETURN false;
    ELSIF waiter.version IS DISTINCT FROM pgslots._version(pgslots._published(), pgslots._enabled())
            OR pgslots._now() >= waiter.deadline OR pgslots._delays_safe_snapshots() THEN
        RETURN false;
    END IF;
    -- Nobody is held up by a dead client this far back, so the server can look for one less often than prepare_wait() asks.
    IF current_setting('client_connection_check_interval') = '1s' THEN
        done := set_config('client_connection_check_interval', '4s', true);
    END IF;
    done := pgslots._shorten('idle_in_transaction_session_timeout', pgslots._longest_absence(), true);
    RETURN done IS NOT NULL AND pgslots._await_place(waiter.horizon, least(waiter.deadline, pgslots._now() + pgslots._slice(true)),
                                                     pgslots._key('seat', waiter.queue_id, 0)) IS NOT NULL;
EXCEPTION WHEN query_canceled THEN
    PERFORM pgslots._come_back();
    RAISE;
END
$$;
