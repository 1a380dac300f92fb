-- Administration of the ties between roles and queues.

CREATE OR REPLACE FUNCTION pgslots._relate(role_id oid, target_id integer, new_relation text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former text;
BEGIN
    -- A role has one queue for its unnamed calls, and any number that it may name.
    DELETE FROM pgslots._queue_role m
    WHERE m.role::oid = role_id
      AND CASE WHEN new_relation = 'granted' THEN m.relation = 'granted' AND m.queue_id = target_id
               ELSE m.relation <> 'granted' END
    RETURNING (SELECT q.name FROM pgslots._queue q WHERE q.id = m.queue_id AND q.id <> target_id) INTO former;
    IF former IS NOT NULL THEN
        RAISE NOTICE 'role "%" no longer uses queue "%"', pg_get_userbyid(role_id), former;
    END IF;
    INSERT INTO pgslots._queue_role (queue_id, relation, role, seen_oid, seen_name, seen_on_server)
    VALUES (target_id, new_relation, role_id::regrole, role_id, pg_get_userbyid(role_id),
            (pg_control_system()).system_identifier);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.set_role_limit(role text, active_limit integer,
    queue_timeout interval DEFAULT NULL, max_waiting integer DEFAULT NULL, idle_timeout interval DEFAULT NULL,
    observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role_id   oid;
    target_id integer;
    namesake  pgslots._queue;
BEGIN
    PERFORM pgslots._begin_change();
    role_id := pgslots._role_id(role);
    SELECT * INTO namesake FROM pgslots._queue q WHERE q.name = role;
    SELECT m.queue_id INTO target_id FROM pgslots._queue_role m
    WHERE m.role::oid = role_id AND (m.relation = 'owns' OR m.relation = 'bound' AND m.queue_id = namesake.id);

    IF target_id IS NULL THEN
        -- A queue left behind by a dropped or unbound role of this name is taken over; anyone else's is not.
        IF NOT namesake.made_for_role
                OR EXISTS (SELECT FROM pgslots._queue_role m WHERE m.queue_id = namesake.id AND m.relation = 'owns') THEN
            RAISE EXCEPTION 'queue "%" exists, and is not the queue of role "%"', role, role USING ERRCODE = '42710',
                HINT = 'Bind the role to it with pgslots.bind_role(), or to a new queue of another name.';
        END IF;
        target_id := coalesce(namesake.id, pgslots._insert_queue(role, true, active_limit));
        PERFORM pgslots._relate(role_id, target_id, 'owns');
    END IF;
    RETURN pgslots._configure(target_id, active_limit, queue_timeout, max_waiting, idle_timeout, observe);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.bind_role(queue text, role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
    role_id   oid;
BEGIN
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    role_id := pgslots._role_id(role);
    PERFORM pgslots._relate(role_id, target_id, CASE WHEN q.made_for_role AND q.name = role AND NOT EXISTS (
                SELECT FROM pgslots._queue_role m WHERE m.queue_id = q.id AND m.relation = 'owns' AND m.role::oid <> role_id)
            THEN 'owns' ELSE 'bound' END)
    FROM pgslots._queue q WHERE q.id = target_id;
    RETURN pgslots._configure(target_id);
END
$$;

-- Returns the queue that the role has left, or NULL if it had none.
CREATE OR REPLACE FUNCTION pgslots.unbind_role(role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role_id oid;
    queue   text;
BEGIN
    PERFORM pgslots._begin_change();
    role_id := pgslots._role_id(role);
    DELETE FROM pgslots._queue_role m USING pgslots._queue q
    WHERE q.id = m.queue_id AND m.role::oid = role_id AND m.relation <> 'granted'
    RETURNING q.name INTO queue;
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;

-- PostgreSQL reserves the role name "public", so it is free to mean everyone.
CREATE OR REPLACE FUNCTION pgslots._grantee_id(role text) RETURNS oid
LANGUAGE sql STABLE
RETURN CASE WHEN role = 'public' THEN 0::oid ELSE pgslots._role_id(role) END;

CREATE OR REPLACE FUNCTION pgslots.grant_queue(queue text, role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
BEGIN
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    PERFORM pgslots._relate(pgslots._grantee_id(role), target_id, 'granted');
    RETURN pgslots._configure(target_id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.revoke_queue(queue text, role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
    role_id   oid;
BEGIN
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    role_id := pgslots._grantee_id(role);
    DELETE FROM pgslots._queue_role m WHERE m.queue_id = target_id AND m.role::oid = role_id AND m.relation = 'granted';
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;
