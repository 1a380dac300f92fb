-- Which queue a call belongs to.

-- A role's own queue follows the role's name at once, unless that name is another queue's.
CREATE OR REPLACE FUNCTION pgslots._queue_name(queue_id integer) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue      jsonb := pgslots._config() -> 'queues' -> queue_id::text;
    owner      oid := (queue ->> 'owner')::oid;
    owner_name text := pg_get_userbyid(owner);
BEGIN
    IF to_regrole(quote_ident(owner_name))::oid = owner AND NOT pgslots._config() -> 'names' ? owner_name THEN
        RETURN owner_name;
    END IF;
    RETURN queue ->> 'name';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._named_queue(queue text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer := coalesce(pgslots._config() -> 'names' ->> queue,
                                 pgslots._config() -> 'roles' ->> to_regrole(quote_ident(queue))::oid::text)::integer;
    entry    jsonb := pgslots._config() -> 'queues' -> queue_id::text;
    role     oid;
BEGIN
    IF pgslots._queue_name(queue_id) IS DISTINCT FROM queue THEN
        PERFORM pgslots._raise_no_queue(queue);
    END IF;
    FOREACH role IN ARRAY (entry ->> 'granted')::oid[] || (entry ->> 'bound')::oid[] LOOP
        IF role = 0 OR pg_has_role(role, 'MEMBER') THEN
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

-- The queue of the nearest role that this one was granted; among equally near ones, the first name in byte order.
CREATE OR REPLACE FUNCTION pgslots._group_queue(role oid) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    nearest  oid[] := ARRAY[role];
    queue_id integer;
BEGIN
    WHILE queue_id IS NULL AND nearest IS NOT NULL LOOP
        SELECT array_agg(DISTINCT m.roleid),
               (array_agg(q.id ORDER BY pg_get_userbyid(m.roleid)) FILTER (WHERE q.id IS NOT NULL))[1]
        INTO nearest, queue_id
        FROM pg_auth_members m,
             LATERAL (SELECT (pgslots._config() -> 'roles' -> m.roleid::text)::integer AS id) q
        WHERE m.member = ANY (nearest)
          -- From PostgreSQL 16, creating a role makes one its administrator without making one its member.
          AND NOT to_jsonb(m) @> '{"inherit_option": false, "set_option": false}';
    END LOOP;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the lock on a catalog that every login reads.
    RETURN queue_id;
END
$$;

-- The queue of an unnamed call when the current role has none of its own.
CREATE OR REPLACE FUNCTION pgslots._inherited_queue() RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role     oid;
    bound    oid;
    queue_id integer;
BEGIN
    FOREACH role IN ARRAY CASE WHEN current_user = session_user
            THEN ARRAY[to_regrole(quote_ident(current_user))]
            ELSE ARRAY[to_regrole(quote_ident(current_user)), to_regrole(quote_ident(session_user))] END LOOP
        queue_id := (pgslots._config() -> 'roles' -> role::text)::integer;
        EXIT WHEN queue_id IS NOT NULL;
        -- A few cached membership tests are cheaper than reading the grants; many are not.
        FOREACH bound IN ARRAY pgslots._oids(pgslots._config() ->> 'bound') LOOP
            IF cardinality(pgslots._oids(pgslots._config() ->> 'bound')) > 64 OR pg_has_role(role, bound, 'MEMBER') THEN
                queue_id := pgslots._group_queue(role);
                EXIT;
            END IF;
        END LOOP;
        EXIT WHEN queue_id IS NOT NULL;
    END LOOP;
    RETURN queue_id;
END
$$;

-- The plain cast is not immutable, and would parse the list at every call instead of once a plan.
CREATE OR REPLACE FUNCTION pgslots._oids(list text) RETURNS oid[]
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN list::oid[];
END
$$;
