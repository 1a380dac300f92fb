-- Administration of the ties between roles and queues.

-- The rows of a role, and those that a restore has left waiting for a role of that name. "public" is everyone, since
-- PostgreSQL reserves that name.
CREATE OR REPLACE FUNCTION pgslots._rows_of_role(role_name text) RETURNS uuid[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waiting uuid[] := ARRAY(SELECT m.id FROM pgslots._queue_role m WHERE m.role_oid IS NULL AND m.seen_name = role_name);
    role_id oid;
BEGIN
    IF waiting = '{}' OR to_regrole(quote_ident(role_name)) IS NOT NULL THEN
        role_id := pgslots._grantee_id(role_name);
    END IF;
    RETURN waiting || ARRAY(SELECT m.id FROM pgslots._queue_role m WHERE m.role_oid = role_id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._grantee_id(role text) RETURNS oid
LANGUAGE sql STABLE
RETURN CASE WHEN role = 'public' THEN 0::oid ELSE pgslots._role_id(role) END;

-- A role has one queue for its unnamed calls, one for each condition, and any number that it may name.
CREATE OR REPLACE FUNCTION pgslots._relate(role_id oid, target_id integer, new_relation text,
                                           new_setting text DEFAULT NULL, new_pattern text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former text;
BEGIN
    WITH replaced AS (
        DELETE FROM pgslots._queue_role m
        WHERE m.role_oid = role_id
          AND CASE WHEN new_relation = 'granted' THEN m.relation = 'granted' AND m.queue_id = target_id
                   ELSE m.relation <> 'granted' AND (m.setting, m.pattern) IS NOT DISTINCT FROM (new_setting, new_pattern) END
        RETURNING m.queue_id)
    SELECT (SELECT q.name FROM pgslots._queue q WHERE q.id = r.queue_id) INTO former FROM replaced r WHERE r.queue_id <> target_id;
    IF former IS NOT NULL THEN
        RAISE NOTICE 'role "%" no longer uses queue "%"%', pg_get_userbyid(role_id), former,
            coalesce(' when ' || new_setting || '=' || new_pattern, '');
    END IF;
    INSERT INTO pgslots._queue_role (queue_id, relation, setting, pattern, seen_oid, seen_name, seen_on_server)
    VALUES (target_id, new_relation, new_setting, new_pattern, role_id,
            CASE WHEN role_id = 0 THEN 'public' ELSE pg_get_userbyid(role_id) END, (pg_control_system()).system_identifier);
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
    SELECT * INTO namesake FROM pgslots._queue q WHERE q.name = role COLLATE "C";
    SELECT m.queue_id INTO target_id FROM pgslots._queue_role m
    WHERE m.role_oid = role_id AND (m.relation = 'owns' OR m.relation = 'bound' AND m.queue_id = namesake.id);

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
    RETURN pgslots._configure(target_id, pgslots._given(active_limit, queue_timeout, max_waiting, idle_timeout, observe));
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
                SELECT FROM pgslots._queue_role m WHERE m.queue_id = q.id AND m.relation = 'owns' AND m.role_oid <> role_id)
            THEN 'owns' ELSE 'bound' END)
    FROM pgslots._queue q WHERE q.id = target_id;
    RETURN pgslots._configure(target_id, '{}');
END
$$;

-- Returns the queue that the role has left, or NULL if it had none.
CREATE OR REPLACE FUNCTION pgslots._unbind(role_name text, old_setting text, old_pattern text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own_rows uuid[];
    queue    text;
BEGIN
    PERFORM pgslots._begin_change();
    own_rows := pgslots._rows_of_role(role_name);
    WITH removed AS (
        DELETE FROM pgslots._queue_role m
        WHERE m.id = ANY (own_rows) AND m.relation <> 'granted' AND (m.setting, m.pattern) IS NOT DISTINCT FROM (old_setting, old_pattern)
        RETURNING m.queue_id)
    SELECT (SELECT q.name FROM pgslots._queue q WHERE q.id = r.queue_id) INTO queue FROM removed r;
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.unbind_role(role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._unbind(role, NULL, NULL);
END
$$;

-- A binding that applies only while the setting matches the pattern, in which * is any text.
CREATE OR REPLACE FUNCTION pgslots.bind_role_when(queue text, role text, setting text, pattern text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
    role_id   oid;
BEGIN
    PERFORM pgslots._check_given('setting', setting), pgslots._check_given('pattern', pattern);
    IF octet_length(pattern) NOT BETWEEN 1 AND 200 OR pattern ~ '^[[:space:]]|[[:space:]]$' THEN
        RAISE EXCEPTION 'pattern must be 1 to 200 bytes long, with no space at either end'
            USING ERRCODE = '22023', HINT = 'Write * for any value. A caller with no value gets the role''s plain binding.';
    END IF;
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    role_id := pgslots._role_id(role);
    PERFORM pgslots._relate(role_id, target_id, 'when', pgslots._setting_name('setting', setting), pattern);
    IF (SELECT count(*) FROM pgslots._queue_role m WHERE m.role_oid = role_id AND m.relation = 'when') > 100 THEN
        RAISE EXCEPTION 'a role can have at most 100 conditional bindings'
            USING ERRCODE = '54000', HINT = 'Cover several values with one pattern, or let them take turns in one queue with key_from.';
    END IF;
    RETURN pgslots._configure(target_id, '{}');
END
$$;

CREATE OR REPLACE FUNCTION pgslots.unbind_role_when(role text, setting text, pattern text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('setting', setting), pgslots._check_given('pattern', pattern);
    RETURN pgslots._unbind(role, lower(trim(setting)), pattern);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.grant_queue(queue text, role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
BEGIN
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    PERFORM pgslots._relate(pgslots._grantee_id(role), target_id, 'granted');
    RETURN pgslots._configure(target_id, '{}');
END
$$;

CREATE OR REPLACE FUNCTION pgslots.revoke_queue(queue text, role text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target_id integer;
    own_rows  uuid[];
BEGIN
    PERFORM pgslots._begin_change();
    target_id := pgslots._queue_id(queue);
    own_rows := pgslots._rows_of_role(role);
    DELETE FROM pgslots._queue_role m WHERE m.queue_id = target_id AND m.id = ANY (own_rows) AND m.relation = 'granted';
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;
