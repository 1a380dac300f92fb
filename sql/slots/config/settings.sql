-- A queue's settings: their names, what they may be, and how they are stored.

-- The arguments of create_queue() and its kin, where NULL leaves a setting as it is.
CREATE OR REPLACE FUNCTION pgslots._given(active_limit integer, queue_timeout interval, max_waiting integer, idle_timeout interval, observe boolean)
RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_strip_nulls(jsonb_build_object('active_limit', active_limit, 'queue_timeout', queue_timeout, 'max_waiting', max_waiting,
                                            'idle_timeout', idle_timeout, 'observe', observe));

CREATE OR REPLACE FUNCTION pgslots._stored_count(what text, value text, hint text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_range(what, coalesce(value::integer, -1), -1, hint);
    RETURN coalesce(value::integer, -1);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._stored_timeout(what text, span interval) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF span > interval '24 days' THEN
        RAISE EXCEPTION '% must be at most 24 days, not %', what, span
            USING ERRCODE = '22023', HINT = 'Use ''0'' for no timeout.';
    END IF;
    RETURN coalesce(pgslots._milliseconds(what, span)::integer, 0);
END
$$;

-- The name of a setting that any caller can read, in lower case.
CREATE OR REPLACE FUNCTION pgslots._setting_name(what text, typed text) RETURNS text
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    setting_name text := lower(trim(typed) COLLATE "C");
BEGIN
    IF length(setting_name) <= 200 AND (
            setting_name ~ '^[a-z_][a-z0-9_$]*([.][a-z_][a-z0-9_$]*)+$' OR setting_name IN ('session_authorization', 'role')
            OR EXISTS (SELECT FROM pg_settings s WHERE lower(s.name) = setting_name AND s.context IN ('user', 'backend'))) THEN
        RETURN setting_name;
    END IF;
    RAISE EXCEPTION '% must name a setting of the caller''s, and "%" is none', what, left(typed, 200) USING ERRCODE = '22023',
        HINT = 'Give application_name, session_authorization, or a name of your own with a dot in it, such as app.tenant.';
END
$$;

-- The first few of a queue's children, for a message, or NULL.
CREATE OR REPLACE FUNCTION pgslots._children(queue_id integer) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT string_agg('"' || c.name || '"', ', ') FROM (SELECT q.name FROM pgslots._queue q WHERE q.parent_id = queue_id ORDER BY 1 LIMIT 5) c);

CREATE OR REPLACE FUNCTION pgslots._parent_for(child pgslots._queue, parent_name text) RETURNS integer
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent_id   integer := pgslots._queue_id(parent_name);
    grandparent text := (SELECT g.name FROM pgslots._queue p JOIN pgslots._queue g ON g.id = p.parent_id WHERE p.name = parent_name COLLATE "C");
BEGIN
    IF parent_id = child.id THEN
        RAISE EXCEPTION 'parent cannot be the queue itself' USING ERRCODE = '22023', HINT = 'Create another queue for the total, and name that.';
    ELSIF lower(trim(parent_name)) = 'none' THEN
        RAISE EXCEPTION 'parent cannot be a queue called "%"', parent_name
            USING ERRCODE = '22023', HINT = 'Flags and policy files would read that as no parent. Use a queue of another name.';
    ELSIF grandparent = child.name THEN
        RAISE EXCEPTION 'parent "%" is a child of queue "%", so they would form a cycle', parent_name, child.name
            USING ERRCODE = '22023', HINT = format('Set the parent of "%s" to none first.', parent_name);
    ELSIF grandparent IS NOT NULL THEN
        RAISE EXCEPTION 'parent "%" has a parent of its own, and queues nest only one level', parent_name
            USING ERRCODE = '22023', HINT = format('Make "%s" the parent instead, or set the parent of "%s" to none first.', grandparent, parent_name);
    ELSIF pgslots._children(child.id) IS NOT NULL THEN
        RAISE EXCEPTION 'parent cannot be set, because queue "%" is the parent of %, and queues nest only one level', child.name, pgslots._children(child.id)
            USING ERRCODE = '22023', HINT = format('Make "%s" the parent of those queues instead, or set their parent to none first.', parent_name);
    END IF;
    RETURN parent_id;
END
$$;

-- NULL is none.
CREATE OR REPLACE FUNCTION pgslots._with_setting(queue pgslots._queue, setting text, value text) RETURNS pgslots._queue
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    CASE setting
        WHEN 'active_limit' THEN queue.active_limit := pgslots._stored_count(setting, value, '-1 means no limit; 0 holds everyone back.');
        WHEN 'queue_timeout' THEN queue.queue_timeout_ms := pgslots._stored_timeout(setting, value::interval);
        WHEN 'max_waiting' THEN queue.max_waiting := pgslots._stored_count(setting, value, '-1 shares half of max_connections; 0 lets nobody wait.');
        WHEN 'idle_timeout' THEN queue.idle_timeout_ms := pgslots._stored_timeout(setting, value::interval);
        WHEN 'observe' THEN queue.observe := coalesce(value::boolean, false);
        WHEN 'key_from' THEN queue.key_from := pgslots._setting_name(setting, nullif(value, ''));
        WHEN 'key_limit' THEN queue.key_limit := pgslots._stored_count(setting, value, '-1 means no limit; 0 holds every key back.');
        WHEN 'key_max_waiting' THEN queue.key_max_waiting := pgslots._stored_count(setting, value, '-1 means no bound; 0 lets nobody wait.');
        WHEN 'slower_than' THEN queue.slower_than_ms := pgslots._stored_timeout(setting, value::interval);
        WHEN 'server_wide' THEN queue.server_wide := coalesce(value::boolean, false);
        WHEN 'parent' THEN queue.parent_id := pgslots._parent_for(queue, nullif(value, ''));
        ELSE RAISE EXCEPTION 'a queue has no setting "%"', left(setting, 100) USING ERRCODE = '22023', HINT =
            'The settings are active_limit, queue_timeout, max_waiting, idle_timeout, observe, key_from, key_limit, key_max_waiting, slower_than, server_wide and parent.';
    END CASE;
    RETURN queue;
EXCEPTION WHEN invalid_text_representation OR invalid_datetime_format OR numeric_value_out_of_range OR interval_field_overflow THEN
    RAISE EXCEPTION '% cannot be "%"', setting, left(value, 100) USING ERRCODE = '22023',
        HINT = 'Give a whole number for a limit, a duration such as "30s" for a timeout, true or false for a switch, or null for none.';
END
$$;

-- Shares, parents and observing all go by the locks of one database.
CREATE OR REPLACE FUNCTION pgslots._check_server_wide() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue pgslots._queue;
    clash text;
BEGIN
    FOR queue IN SELECT * FROM pgslots._queue q WHERE q.server_wide LOOP
        clash := CASE WHEN pgslots._key_from(queue) IS NOT NULL THEN 'have keys' WHEN queue.parent_id IS NOT NULL THEN 'have a parent'
                      WHEN queue.observe THEN 'be observed' ELSE 'be the parent of ' || pgslots._children(queue.id) END;
        IF clash IS NOT NULL THEN
            RAISE EXCEPTION 'queue "%" cannot both be server-wide and %', queue.name, clash
                USING ERRCODE = '22023', HINT = 'Keys, parents and observing work within one database. Remove that setting, or server_wide.';
        END IF;
    END LOOP;
END
$$;

-- A holder admitted under any former limit may live on, on a standby that we cannot see, so none is ever forgotten.
CREATE OR REPLACE FUNCTION pgslots._with_former(former integer[], old_limit integer, new_limit integer) RETURNS integer[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN old_limit > 0 AND old_limit <> new_limit AND old_limit <> ALL (former) THEN former || old_limit ELSE former END;

-- Applies the settings, and ends the change.
CREATE OR REPLACE FUNCTION pgslots._configure(queue_id integer, settings jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue pgslots._queue;
    given record;
BEGIN
    IF jsonb_typeof(settings) IS DISTINCT FROM 'object' THEN
        RAISE EXCEPTION 'settings must be a JSON object' USING ERRCODE = '22023', HINT = 'Write one such as ''{"key_limit": 2}''.';
    END IF;
    SELECT * INTO queue FROM pgslots._queue q WHERE q.id = queue_id;
    FOR given IN SELECT * FROM jsonb_each_text(settings) LOOP
        queue := pgslots._with_setting(queue, given.key, given.value);
    END LOOP;
    UPDATE pgslots._queue q SET
        (active_limit, queue_timeout_ms, max_waiting, idle_timeout_ms, observe, key_from, key_limit, key_max_waiting, slower_than_ms, server_wide, parent_id) =
            (queue.active_limit, queue.queue_timeout_ms, queue.max_waiting, queue.idle_timeout_ms, queue.observe, queue.key_from,
             queue.key_limit, queue.key_max_waiting, queue.slower_than_ms, queue.server_wide, queue.parent_id),
        former_limits = pgslots._with_former(q.former_limits, q.active_limit, queue.active_limit),
        former_key_limits = pgslots._with_former(q.former_key_limits, q.key_limit, queue.key_limit),
        revision = q.revision + 1,
        -- Nobody can have waited in a queue that is new.
        bounded_at = CASE WHEN (q.max_waiting, q.key_max_waiting, q.parent_id) IS DISTINCT FROM (queue.max_waiting, queue.key_max_waiting, queue.parent_id)
                               AND q.revision > 0 THEN pgslots._now() ELSE q.bounded_at END
    WHERE q.id = queue_id AND settings <> '{}';
    PERFORM pgslots._publish();
    RETURN queue.name;
END
$$;
