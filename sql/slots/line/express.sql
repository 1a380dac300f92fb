-- The express path takes the commonest call in half the instructions: no arguments, one line at most, nobody waiting. It makes the
-- moves of _take() and _admit(), and at any doubt leaves the call to them. A differential test compares the two.
-- The planner folds the role's plan into each expression, so only what applies to that role is left to run. It does not
-- pin search_path, so it must leave no unqualified name to resolve.

CREATE OR REPLACE FUNCTION pgslots._is_bare_call(query text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN left(query, 300) COLLATE "C" ~* E'^\\s*select\\s+([*]\\s*from\\s+)?(\\w+[.])?slot_(acquire|try_acquire|wait)\\s*[(][^()]*[)](\\s*(as\\s+)?\\w+)?[\\s;]*$';

-- Always true.
CREATE OR REPLACE FUNCTION pgslots._warn_if_bare() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._is_bare_call(pg_catalog.current_query()) THEN
        RAISE WARNING 'a slot can only be held in a transaction block' USING ERRCODE = '25P01',
            DETAIL = 'Under autocommit the slot ends with this statement, and limits nothing.', HINT = 'Send BEGIN first.';
    END IF;
    RETURN true;
END
$$;

-- Warns if the call is all that its transaction does. The two times are equal in a transaction's first message, but only in
-- the simple protocol: nothing cheap tells the same of a prepared statement. Always true.
CREATE OR REPLACE FUNCTION pgslots._check_autocommit() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN statement_timestamp() <> current_timestamp OR current_query() LIKE '%;%(%' OR pgslots._warn_if_bare();

-- A role's entry, or else the roles that have queues. Immutable so that it is read once a plan; each call checks that the
-- plan is the current role's.
CREATE OR REPLACE FUNCTION pgslots._express_plan_of(config jsonb, enabled boolean) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN enabled THEN coalesce(pgslots._entry(config, 'express ' || current_user), jsonb_build_object('bound', config -> 'bound'))
                ELSE '{"bound": "{}"}' END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_for_caller(plan jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN CASE WHEN plan ? 'role' THEN pg_get_userbyid((plan -> 'role')::bigint::oid) = current_user
            ELSE session_user = current_user AND NOT pgslots._is_member_of_any(pgslots._oids(plan ->> 'bound')) END;

-- The key of the limit, if the caller may try for a slot, or 0 if it may need none. That one takes in others' changes here.
CREATE OR REPLACE FUNCTION pgslots._express_entry(plan jsonb, queue text, timeout interval, weight integer) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE WHEN queue IS NULL AND timeout IS NULL AND weight = 1
             AND format('%s%s%s%s', current_setting('pgslots.admission', true), current_setting('pgslots.suspended', true),
                        current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = ''
             AND CASE WHEN plan ? 'limit_key' THEN pgslots._nobody_holds((plan -> 'waiters_mark')::bigint) ELSE pgslots._refresh() END
            THEN coalesce((plan -> 'limit_key')::bigint, 0) END;

CREATE OR REPLACE FUNCTION pgslots._express_passes(plan jsonb, limit_key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN NOT plan ? 'limit_key' AND limit_key IS NOT DISTINCT FROM 0 AND pgslots._is_for_caller(plan) IS TRUE
   AND pgslots._record(NULL, (plan -> 'queue')::integer, '{}', NULL);

-- Immutable so that a session works out its first try once a plan.
CREATE OR REPLACE FUNCTION pgslots._first_try(first_slot bigint, capacity integer) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN pgslots._nth_try(first_slot, nullif(capacity, 0), 0);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._express_slot(plan jsonb, limit_key bigint) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE WHEN limit_key = (plan -> 'limit_key')::bigint AND pg_try_advisory_xact_lock_shared(limit_key) THEN
       CASE WHEN pg_try_advisory_xact_lock(pgslots._first_try((plan -> 'first_slot')::bigint, (plan -> 'capacity')::integer))
            THEN pgslots._first_try((plan -> 'first_slot')::bigint, (plan -> 'capacity')::integer)
            ELSE pgslots._take_any((plan -> 'first_slot')::bigint, (plan -> 'capacity')::integer, least((plan -> 'capacity')::integer, 8)) END END;

-- The second look at the rules: if they have changed, this has been planned again.
CREATE OR REPLACE FUNCTION pgslots._express_confirms(plan jsonb, limit_key bigint, slot bigint, stamp bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN limit_key = (plan -> 'limit_key')::bigint AND pgslots._is_for_caller(plan)
             AND (NOT plan ? 'lowered_line' OR pgslots._fits_beside_earlier_holders((plan ->> 'lowered_line')::pgslots._line, 1))
             AND pg_try_advisory_xact_lock_shared(stamp)
            THEN (NOT plan ? 'idle_timeout_ms'
                  OR pgslots._shorten('idle_in_transaction_session_timeout', (plan -> 'idle_timeout_ms')::integer, true) IS NOT NULL)
             AND set_config('pgslots.admission', format(plan ->> 'note', slot, stamp), true) IS NOT NULL
             AND pgslots._check_autocommit() END;

{{/* The start of a function's body, which saves the call of another. */}}
{{- define "express" -}}
{{ $plan := "pgslots._express_plan_of(pgslots._published(), pgslots._enabled())" -}}
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    limit_key := pgslots._express_entry({{ $plan }}, queue, {{ .timeout }}, weight);
    IF limit_key OPERATOR(pg_catalog.>) 0 THEN
        BEGIN
            slot := pgslots._express_slot({{ $plan }}, limit_key);
            stamp := CASE WHEN slot IS NOT NULL AND pgslots._refresh() THEN pgslots._stamp('admitted') END;
            IF pgslots._express_confirms({{ $plan }}, limit_key, slot, stamp) THEN
                RETURN {{ .admitted }};
            END IF;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            NULL;
        END;
    ELSIF pgslots._express_passes({{ $plan }}, limit_key) THEN
        RETURN {{ .admitted }};
    END IF;
{{- end }}
