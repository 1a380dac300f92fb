-- The express lane: the common call, with no arguments and nobody in line, in a few expressions. Any doubt sends the
-- call on to _admit(). plpgsql prepares each expression anew in every transaction, so all that can be known earlier is
-- in a route, which the planner folds into them. These bodies are parsed here, and so need no search_path.

-- Immutable so that it is read once a plan. The lane checks at each call that the role is still the one noted here.
CREATE OR REPLACE FUNCTION pgslots._route(config jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role         oid := to_regrole(quote_ident(current_user));
    queue_id     integer := (config -> 'roles' -> role::text)::integer;
    rules        jsonb := config -> 'rules' -> queue_id::text;
    active_limit integer := (rules -> 'limit')::integer;
    groups       bigint[] := (config ->> 'bound')::bigint[];
    route        jsonb := jsonb_build_object('role', role::bigint, 'name', current_user, 'queue_id', queue_id);
    slots        bigint[];
BEGIN
    IF config -> 'rules' = '{}' AND config -> 'observed' = '{}' THEN
        RETURN '{"lane": "everyone"}'::jsonb;
    ELSIF active_limit > 0 THEN
        FOR quarter IN 0 .. least(active_limit, 4) - 1 LOOP
            slots := slots || pgslots._key('slot', queue_id,
                (pg_backend_pid() + quarter * active_limit / least(active_limit, 4)) % active_limit + 1);
        END LOOP;
        RETURN route || rules || jsonb_build_object('lane', 'slot', 'slots', slots,
            'limit_key', pgslots._key('limit', queue_id, active_limit),
            'admission', left(ARRAY[current_user::text, NULL, queue_id::text]::text, -1) || ',"{');
    ELSIF rules IS NULL AND config -> 'observed' -> queue_id::text IS NULL AND (queue_id > 0 OR cardinality(groups) <= 16) THEN
        -- A JSON null is no SQL NULL: it cannot be cast, and it is its own element 0.
        RETURN jsonb_strip_nulls(route || jsonb_build_object('lane', 'free', 'groups', CASE WHEN queue_id IS NULL THEN groups END,
            'admission', ARRAY[current_user::text, NULL, queue_id::text, '{}']::text));
    END IF;
    RETURN '{"lane": "none"}'::jsonb;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_plain_call(queue text, timeout interval, weight integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN queue IS NULL AND timeout IS NULL AND weight = 1
   AND (current_setting('pgslots.admission', true) <> '') IS NOT TRUE
   AND (current_setting('pgslots.suspended', true) <> '') IS NOT TRUE
   AND (current_setting('pgslots.queue_timeout', true) <> '') IS NOT TRUE
   AND pgslots._refresh();

-- A rename discards no plan, and the route's admission has the name in it.
CREATE OR REPLACE FUNCTION pgslots._is_own_route(route jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN current_user = route ->> 'name' AND pg_get_userbyid((route -> 'role')::bigint::oid) = route ->> 'name';

-- Admits a caller of whom no queue asks anything. Grants change without a new plan, so they are tested at each call.
CREATE OR REPLACE FUNCTION pgslots._let_through(route jsonb) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE
    WHEN route ->> 'lane' = 'everyone'
    THEN set_config('pgslots.admission', ARRAY[current_user::text, NULL, NULL, '{}']::text, true)
    WHEN route ->> 'lane' = 'free' AND pgslots._is_own_route(route) AND session_user = current_user
         {{- range until 16 }}
         AND pg_has_role((route -> 'groups' -> {{ . }})::bigint::oid, 'MEMBER') IS NOT TRUE
         {{- end }}
    THEN set_config('pgslots.admission', route ->> 'admission', true)
    END IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots._limit_key_if_no_line(route jsonb) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE WHEN route ->> 'lane' = 'slot' AND pgslots._is_own_route(route)
                 AND pgslots._nobody_waits(pgslots._key('gate', (route -> 'queue_id')::integer, 0))
            THEN (route -> 'limit_key')::bigint END;

CREATE OR REPLACE FUNCTION pgslots._try_slots(route jsonb) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE
    {{- range until 4 }}
    WHEN pg_try_advisory_xact_lock((route -> 'slots' -> {{ . }})::bigint) THEN (route -> 'slots' -> {{ . }})::bigint
    {{- end }}
    END;

-- The second look at the rules: if they have changed, this has been planned again, with another route.
CREATE OR REPLACE FUNCTION pgslots._confirm(route jsonb, slot bigint, limit_key bigint, stamp bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN limit_key = (route -> 'limit_key')::bigint
                 AND slot = ANY (ARRAY[{{ range until 4 }}{{ if . }}, {{ end }}(route -> 'slots' -> {{ . }})::bigint{{ end }}])
                 AND (NOT route ? 'higher_limits' OR pgslots._fits_beside_earlier_holders((route -> 'queue_id')::integer, 1, route))
            THEN pg_try_advisory_xact_lock_shared(stamp)
                 AND (NOT route ? 'idle_timeout_ms' OR pgslots._apply_idle_timeout((route -> 'queue_id')::integer))
                 AND set_config('pgslots.admission', concat(route ->> 'admission', slot, ',' || (route ->> 'limit_key') || ',', stamp, '}"}'),
                                true) IS NOT NULL END;

{{- define "express" }}
{{- $route := "pgslots._route(pgslots._config())" }}
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    IF pgslots._is_plain_call(queue, {{ .timeout }}, weight) THEN
        IF pgslots._let_through({{ $route }}) THEN
            RETURN {{ .admitted }};
        END IF;
        limit_key := pgslots._limit_key_if_no_line({{ $route }});
        IF limit_key IS NOT NULL THEN
            BEGIN
                slot := pgslots._try_slots({{ $route }});
                IF slot IS NOT NULL THEN
                    stamp := pgslots._announce(limit_key);
                    IF pgslots._confirm({{ $route }}, slot, limit_key, stamp) THEN
                        RETURN {{ .admitted }};
                    END IF;
                    RAISE SQLSTATE 'PS000';
                END IF;
            EXCEPTION WHEN SQLSTATE 'PS000' THEN
                NULL;
            END;
        END IF;
    END IF;
    RETURN {{ .otherwise }};
END
{{- end }}
