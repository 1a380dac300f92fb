-- The express path takes the commonest call in under half the time: no arguments, one line at most, nobody waiting. It makes
-- the moves of _take() and _admit() with the same probes, and at any doubt leaves the call to them. A differential test
-- compares the two. It saves most by not pinning search_path, so it must leave no unqualified name to resolve.

-- Whether the call is all that its transaction does. The two times are equal in a transaction's first message, but only in
-- the simple protocol: nothing cheap tells the same of a prepared statement.
CREATE OR REPLACE FUNCTION pgslots._is_bare_call() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN statement_timestamp() = transaction_timestamp() AND coalesce(left(current_query(), 300) COLLATE "C" ~*
       E'^\\s*select\\s+([*]\\s*from\\s+)?(\\w+[.])?slot_(acquire|try_acquire|wait)\\s*[(][^()]*[)](\\s*(as\\s+)?\\w+)?[\\s;]*$', false);

-- Also takes in others' changes.
CREATE OR REPLACE FUNCTION pgslots._nothing_is_set() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN concat(current_setting('pgslots.admission', true), current_setting('pgslots._waiter', true), current_setting('pgslots.suspended', true),
              current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = '' AND pgslots._refresh();

CREATE OR REPLACE FUNCTION pgslots._has_no_arguments(queue text, timeout interval, weight integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN queue IS NULL AND timeout IS NULL AND weight IS NOT DISTINCT FROM 1;

-- Immutable so that it is read once a plan. The path checks at each call that the plan is the current role's.
CREATE OR REPLACE FUNCTION pgslots._plan_express(config jsonb, enabled boolean) RETURNS pgslots._express_plan
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN enabled THEN coalesce(pgslots._entry(config, 'plan ' || current_user::text) #>> '{}', config ->> 'plan')
            ELSE '(,{},,,,,,,,,)' END::pgslots._express_plan;

CREATE OR REPLACE FUNCTION pgslots._is_for_caller(role oid, bound oid[]) RETURNS boolean
LANGUAGE sql STABLE
RETURN CASE WHEN role IS NOT NULL THEN pg_get_userbyid(role) = current_user
            ELSE session_user = current_user AND NOT pgslots._is_member_of_any(bound) END;

CREATE OR REPLACE FUNCTION pgslots._is_version(version text, config jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN version = config ->> 'version';

-- Says whether the caller is admitted.
CREATE OR REPLACE FUNCTION pgslots._express() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    version pg_catalog.text;
    plan    pgslots._express_plan;
    slot    bigint;
    stamp   bigint;
BEGIN
    IF NOT pgslots._nothing_is_set() THEN
        RETURN false;
    END IF;
    version := pgslots._version(pgslots._published(), true);
    plan := pgslots._plan_express(pgslots._published(), pgslots._enabled());
    IF pgslots._is_for_caller(plan.role, plan.bound) IS NOT true THEN
        RETURN false;
    ELSIF plan.gate IS NULL THEN
        RETURN pgslots._record(NULL, plan.queue_id, '{}', NULL);
    ELSIF pgslots._is_bare_call() OR NOT pgslots._is_empty(plan.gate, plan.bench) THEN
        RETURN false;
    END IF;
    BEGIN
        FOR turn IN 1 .. plan.tries LOOP
            slot := pgslots._nth_try(plan.first_slot, plan.capacity, turn);
            CONTINUE WHEN NOT pg_catalog.pg_try_advisory_xact_lock(slot);
            EXIT WHEN NOT (pg_catalog.pg_try_advisory_xact_lock_shared(plan.limit_key) AND pgslots._refresh());
            EXIT WHEN NOT pgslots._is_version(version, pgslots._published());
            IF plan.lowered_line IS NOT NULL OR plan.idle_timeout_ms IS NOT NULL THEN
                EXIT WHEN plan.lowered_line IS NOT NULL AND NOT pgslots._fits_beside_earlier_holders(plan.lowered_line::pgslots._line, 1);
                EXIT WHEN plan.idle_timeout_ms IS NOT NULL AND pgslots._shorten('idle_in_transaction_session_timeout', plan.idle_timeout_ms, true) IS NULL;
            END IF;
            stamp := pgslots._stamp('admitted');
            RETURN pg_catalog.pg_advisory_xact_lock_shared(stamp) IS NOT NULL
               AND pgslots._record(NULL, plan.queue_id, ARRAY[slot, plan.limit_key, stamp], NULL);
        END LOOP;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        RETURN false;
    END;
END
$$;
