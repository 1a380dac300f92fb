-- The one path: resolve the lines, take or wait, record the admission.

-- Drops every lock of ours that the session holds, as far as it holds them for itself. It reads the lock table, because
-- the error or the RESET that calls for this has taken away any note of them.
CREATE OR REPLACE FUNCTION pgslots._unlock_leftovers() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key      bigint;
    released boolean := false;
BEGIN
    FOR key IN SELECT l.key FROM pgslots._locks() l
               WHERE l.pid = pg_backend_pid() AND l.mode = 'ShareLock' AND pgslots._kind_of(l.key) <> 'consumer' LOOP
        WHILE pgslots._unlock_for_session(ARRAY[key]) LOOP
            released := true;
        END LOOP;
    END LOOP;
    -- Missing in a session that has never held, and empty after a RESET or a rollback.
    IF current_setting('pgslots._holds_are_noted', true) = '' THEN
        PERFORM set_config('pgslots._holds_are_noted', 'on', false);
    END IF;
    RETURN released;
END
$$;

-- Makes the transaction's admission the session's. It says whether there is anything to release.
CREATE OR REPLACE FUNCTION pgslots._hold(admission pgslots._admission, idle_timeout_ms integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF admission.keys = '{}' OR pgslots._is_held(admission) THEN
        RETURN admission.keys <> '{}';
    END IF;
    admission.usual_idle_timeout := current_setting('idle_in_transaction_session_timeout');
    admission.held_idle_timeout := CASE WHEN idle_timeout_ms IS NULL THEN admission.usual_idle_timeout
                                        ELSE pgslots._shorten('idle_in_transaction_session_timeout', idle_timeout_ms, false) END;
    RETURN concat(set_config('pgslots._holds_are_noted', 'on', false), set_config('pgslots.admission', pgslots._record_text(admission), false)) <> ''
       AND pgslots._lock_for_session(admission.keys);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_plain_call(timeout interval, weight integer) RETURNS boolean
LANGUAGE sql STABLE
RETURN timeout IS NULL AND weight IS NOT DISTINCT FROM 1
   AND concat(current_setting('pgslots.admission', true), current_setting('pgslots._waiter', true),
              current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = '';

-- manner is 'try', 'wait', or 'slice' to return during a long wait. It gives the milliseconds waited, or NULL if the caller
-- is not admitted. It pins search_path for all that it calls.
CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, manner text, for_session boolean)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller_timeout double precision;
    version        text;
    route          pgslots._route;
    keys           bigint[];
    waiter         pgslots._waiter;
    waited         pgslots._outcome;
    done           boolean;
BEGIN
    <<admit>>
    BEGIN
        -- plpgsql prepares each expression anew in every transaction, so the common call passes one test, not five.
        IF pgslots._refresh() AND (for_session OR NOT pgslots._is_plain_call(timeout, weight)) THEN
            queue := coalesce(queue, nullif(current_setting('pgslots.queue', true), ''));
            IF weight IS DISTINCT FROM 1 THEN
                PERFORM pgslots._check_range('weight', weight, 1, 'Leave the weight out to take one slot.');
            END IF;
            IF timeout IS NOT NULL OR current_setting('pgslots.queue_timeout', true) <> '' THEN
                caller_timeout := pgslots._caller_timeout(timeout);
            END IF;
            IF (current_setting('pgslots.admission', true) <> '') IS TRUE AND pgslots._already_admitted(queue, weight) THEN
                done := NOT for_session OR pgslots._hold(pgslots._read_record('pgslots.admission'), NULL);
                EXIT admit;
            ELSIF current_setting('pgslots._waiter', true) <> '' THEN
                waiter := pgslots._come_back();
            ELSIF for_session AND current_setting('pgslots._holds_are_noted', true) = '' THEN
                done := pgslots._unlock_leftovers();
            END IF;
        END IF;

        WHILE waiter.kept IS NULL LOOP
            version := pgslots._version(pgslots._published(), pgslots._enabled());
            route := coalesce(CASE WHEN queue IS NULL AND pg_get_userbyid(pgslots._planned_role()) = current_user
                                   THEN pgslots._planned_route(pgslots._published(), pgslots._enabled(), pgslots._planned_role()) END,
                              pgslots._route_of(queue));
            IF route.key_from IS NOT NULL THEN
                route := pgslots._with_key(route, NULL);
            END IF;
            IF route.lines IS NOT NULL AND NOT for_session AND pgslots._is_bare_call() THEN
                RAISE WARNING 'a slot can only be held in a transaction block' USING ERRCODE = '25P01',
                    DETAIL = 'Under autocommit the slot ends with this statement, and limits nothing.', HINT = 'Send BEGIN first.';
            END IF;
            keys := CASE WHEN route.lines IS NULL THEN pgslots._pass_freely(route, version, weight)
                         ELSE pgslots._take(route, version, weight, NULL) END;
            -- A waiter looks at the rules again anyway.
            EXIT WHEN keys IS NOT NULL OR manner <> 'try' AND route.lines IS NOT NULL OR pgslots._still_stands(route, version);
        END LOOP;

        IF keys IS NULL THEN
            IF weight > 1 AND waiter.kept IS NULL THEN
                PERFORM pgslots._check_weight_fits(route, weight);
            END IF;
            IF manner = 'try' THEN
                waited := CASE WHEN waiter.kept IS NOT NULL THEN pgslots._step_away(waiter, for_session) END;
                done := CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN pgslots._restore_timeouts() END;
                RETURN NULL;
            END IF;
            waiter := coalesce(waiter, pgslots._arrive(route, queue, weight, caller_timeout, for_session));
            waited := pgslots._wait(waiter, route, version, manner = 'slice', for_session);
            IF waited.keys IS NULL THEN
                RETURN NULL;
            END IF;
            keys := waited.keys;
            route := waited.route;
        END IF;

        done := pgslots._record(coalesce(waiter.asked, queue), route.queue_id, keys, route.key);
        IF for_session THEN
            done := pgslots._hold(ROW(current_user, coalesce(waiter.asked, queue), route.queue_id, keys, route.key, NULL, NULL)::pgslots._admission,
                                  route.idle_timeout_ms);
        ELSIF route.idle_timeout_ms IS NOT NULL THEN
            done := pgslots._shorten('idle_in_transaction_session_timeout', route.idle_timeout_ms, true) <> '';
        END IF;
    END;

    IF current_setting('pgslots.suspended', true) <> '' THEN
        done := pgslots._restore_timeouts() AND done;
    END IF;
    IF waiter.arrived IS NULL THEN
        RETURN 0::double precision;
    END IF;
    RETURN greatest(pgslots._now() - waiter.arrived, 1)::double precision;
END
$$;
