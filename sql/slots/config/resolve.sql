-- Which queue a call belongs to, and which lines it must walk.

-- A role's own queue follows the role's name at once, unless that name is another queue's.
CREATE OR REPLACE FUNCTION pgslots._queue_name(queue_id integer) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue      jsonb := pgslots._entry(pgslots._published(), 'queue ' || queue_id);
    owner      oid := (queue ->> 'owner')::oid;
    owner_name text := pg_get_userbyid(owner);
BEGIN
    IF owner_name <> queue ->> 'name' AND to_regrole(quote_ident(owner_name))::oid = owner
            AND pgslots._entry(pgslots._published(), 'name ' || owner_name) IS NULL THEN
        RETURN owner_name;
    END IF;
    RETURN queue ->> 'name';
END
$$;

-- NULL for none. A queue with no limit and no such setting of its own has its parent's.
CREATE OR REPLACE FUNCTION pgslots._slower_than(queue_id integer) RETURNS interval
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (pgslots._entry(pgslots._published(), 'queue ' || queue_id) ->> 'slower_than_ms')::integer * interval '1 ms';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._named_queue(queue text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    queue_id integer := pgslots._entry(pgslots._published(), 'name ' || queue)::integer;
    entry    jsonb := pgslots._entry(pgslots._published(), 'queue ' || queue_id);
    role     oid;
BEGIN
    -- Only a role's own queue can have changed its name since it was published.
    IF entry IS NULL OR pg_get_userbyid((entry ->> 'owner')::oid) <> queue THEN
        queue_id := coalesce(queue_id, pgslots._plain_queue(to_regrole(quote_ident(queue))));
        IF pgslots._queue_name(queue_id) IS DISTINCT FROM queue THEN
            PERFORM pgslots._raise_no_queue(queue);
        END IF;
        entry := pgslots._entry(pgslots._published(), 'queue ' || queue_id);
    END IF;
    FOREACH role IN ARRAY (entry ->> 'users')::oid[] LOOP
        IF role = 0 OR pgslots._is_member(to_regrole(quote_ident(current_user)), role) THEN
            RETURN queue_id;
        END IF;
    END LOOP;
    IF NOT has_schema_privilege('pgslots', 'CREATE') THEN
        RAISE EXCEPTION 'role "%" may not use queue "%"', current_user, queue USING ERRCODE = '42501',
            HINT = format('An administrator can allow it: SELECT pgslots.grant_queue(%L, %L).', queue, current_user);
    END IF;
    RETURN queue_id;
END
$$;

-- The queue of the role's own binding that has no condition.
CREATE OR REPLACE FUNCTION pgslots._plain_queue(role oid) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last jsonb := pgslots._entry(pgslots._published(), 'role ' || role) -> -1;
BEGIN
    RETURN CASE WHEN NOT last ? 'setting' THEN (last -> 'queue')::integer END;
END
$$;

-- From PostgreSQL 16, creating a role makes one its administrator without making one its member.
CREATE OR REPLACE FUNCTION pgslots._is_membership(grant_row jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN NOT grant_row @> '{"inherit_option": false, "set_option": false}';

-- The roles that this one was granted: the nearest first, and equally near ones by name in byte order.
CREATE OR REPLACE FUNCTION pgslots._groups(role oid) RETURNS oid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    nearest oid[] := ARRAY[role];
    groups  oid[] := '{}'::oid[];
BEGIN
    WHILE nearest <> '{}' LOOP
        nearest := ARRAY(SELECT m.roleid FROM pg_auth_members m
                         WHERE m.member = ANY (nearest) AND m.roleid <> ALL (groups) AND pgslots._is_membership(to_jsonb(m))
                         ORDER BY pg_get_userbyid(m.roleid));
        groups := groups || nearest;
    END LOOP;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the lock on a catalog that every login reads.
    RETURN groups;
END
$$;

-- pg_has_role() also calls an administrator a member. Its answers are cached, so the grants are read only where they leave a doubt.
CREATE OR REPLACE FUNCTION pgslots._is_member(member oid, role oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_has_role(member, role, 'USAGE') OR pg_has_role(member, role, 'MEMBER') AND role = ANY (pgslots._groups(member));

-- The plain cast is not immutable, and would parse the list at every call instead of once a plan.
CREATE OR REPLACE FUNCTION pgslots._oids(list text) RETURNS oid[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN list::oid[];
END
$$;

-- Cached tests, which are cheaper than reading the grants. The express path calls it, so it leaves no name to resolve.
CREATE OR REPLACE FUNCTION pgslots._is_member_of_any(roles oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    role pg_catalog.oid;
BEGIN
    FOREACH role IN ARRAY roles LOOP
        IF pg_catalog.pg_has_role(role, 'MEMBER') THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- The bindings that may apply to a role, in order, up to the first that has no condition.
CREATE OR REPLACE FUNCTION pgslots._bindings(role oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bindings jsonb := coalesce(pgslots._entry(pgslots._published(), 'role ' || role), '[]');
    other    oid;
BEGIN
    IF (bindings -> -1 ? 'setting') IS NOT false THEN
        FOREACH other IN ARRAY pgslots._groups(role) LOOP
            bindings := bindings || coalesce(pgslots._entry(pgslots._published(), 'role ' || other), '[]');
            EXIT WHEN NOT bindings -> -1 ? 'setting';
        END LOOP;
    END IF;
    RETURN bindings;
END
$$;

-- A setting that is unset or empty matches no pattern, or "*" would cover every transaction.
CREATE OR REPLACE FUNCTION pgslots._matches(binding jsonb, value text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN NOT binding ? 'setting' OR coalesce(value <> '' AND value LIKE binding ->> 'like', false);

CREATE OR REPLACE FUNCTION pgslots._bound_queue(role name) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bindings jsonb := pgslots._bindings(to_regrole(quote_ident(role)));
    binding  jsonb;
BEGIN
    FOR i IN 0 .. jsonb_array_length(bindings) - 1 LOOP
        binding := bindings -> i;
        IF pgslots._matches(binding, current_setting(binding ->> 'setting', true)) THEN
            RETURN (binding -> 'queue')::integer;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The queue of a call that names none. SET ROLE to a role with no queue is no way out.
CREATE OR REPLACE FUNCTION pgslots._inherited_queue() RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        CASE WHEN pgslots._is_member_of_any(pgslots._oids(pgslots._published() ->> 'bound')) IS NOT false
             THEN pgslots._bound_queue(current_user) END,
        CASE WHEN session_user <> current_user THEN pgslots._bound_queue(session_user) END);
END
$$;

-- The queue's route for any key. With queuing off, or no such queue, it has no lines.
CREATE OR REPLACE FUNCTION pgslots._queue_route(queue_id integer) RETURNS pgslots._route
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    route pgslots._route := (CASE WHEN pgslots._enabled() THEN pgslots._entry(pgslots._published(), 'route ' || queue_id) #>> '{}' END)::pgslots._route;
BEGIN
    route.queue_id := queue_id;
    RETURN route;
END
$$;

-- Puts the key's line in front. With no key given, it is the caller's.
CREATE OR REPLACE FUNCTION pgslots._with_key(route pgslots._route, key text) RETURNS pgslots._route
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line pgslots._line := route.key_line;
BEGIN
    -- Most programs have an application_name without asking for one, so a key that was given on purpose goes before it.
    IF route.key_from = 'application_name' THEN
        key := coalesce(key, nullif(current_setting('pgslots.key', true), ''));
    END IF;
    route.key := coalesce(key, nullif(current_setting(route.key_from, true), ''), current_setting('pgslots.key', true), '');
    IF route.lines IS NOT NULL THEN
        line.id := pgslots._line_of_key(route.queue_id, route.key);
        route.lines := array_prepend(pgslots._new_line(line.id, 0, line.capacity, line.max_waiting, line.higher_limits, line.revision), route.lines);
    END IF;
    RETURN route;
END
$$;

-- The route as it is now. A caller that has a key keeps it, even if the queue no longer asks for one.
CREATE OR REPLACE FUNCTION pgslots._route_now(queue_id integer, key text) RETURNS pgslots._route
LANGUAGE plpgsql STABLE AS $$
DECLARE
    route pgslots._route := pgslots._queue_route(queue_id);
BEGIN
    RETURN CASE WHEN coalesce(key, route.key_from) IS NULL THEN route ELSE pgslots._with_key(route, key) END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._route_of(queue text) RETURNS pgslots._route
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF queue IS NOT NULL THEN
        RETURN pgslots._queue_route(pgslots._named_queue(queue));
    END IF;
    RETURN pgslots._queue_route(CASE WHEN pgslots._enabled() THEN pgslots._inherited_queue() END);
END
$$;

-- These two are immutable so that the commonest answer is worked out once a plan: the route of a role whose first binding
-- has no condition. Whoever uses it checks that the role is still the planned one.
CREATE OR REPLACE FUNCTION pgslots._planned_role() RETURNS oid
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN to_regrole(quote_ident(current_user))::oid;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._planned_route(config jsonb, enabled boolean, role oid) RETURNS pgslots._route
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    first jsonb := pgslots._entry(config, 'role ' || role::text) -> 0;
BEGIN
    RETURN (CASE WHEN enabled AND NOT first ? 'setting' THEN pgslots._entry(config, 'route ' || (first ->> 'queue')) #>> '{}' END)::pgslots._route;
END
$$;
