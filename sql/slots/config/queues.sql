-- Administration of queues.

CREATE OR REPLACE FUNCTION pgslots._insert_queue(queue text, for_role boolean, new_limit integer) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer;
BEGIN
    PERFORM pgslots._check_given('queue', queue), pgslots._check_given('active_limit of a new queue', new_limit);
    IF octet_length(queue) NOT BETWEEN 1 AND 63 THEN
        RAISE EXCEPTION 'a queue name must be 1 to 63 bytes long, and this one is %', octet_length(queue)
            USING ERRCODE = '22023', HINT = 'Choose another name.';
    ELSIF EXISTS (SELECT FROM pgslots._queue q WHERE q.name = queue) THEN
        RAISE EXCEPTION 'queue "%" already exists', queue
            USING ERRCODE = '42710', HINT = 'Change it with pgslots.alter_queue(), or choose another name.';
    ELSIF (SELECT count(*) FROM pgslots._queue) >= 10000 THEN
        RAISE EXCEPTION 'a database can have at most 10000 queues'
            USING ERRCODE = '54000', HINT = 'Drop a queue, or let roles share one.';
    END IF;

    -- Ids are not reused: holders of a dropped queue may still have its locks.
    UPDATE pgslots._settings SET last_queue_id = greatest(last_queue_id, (SELECT max(id) FROM pgslots._queue)) + 1
    RETURNING last_queue_id INTO queue_id;
    INSERT INTO pgslots._queue (id, name, made_for_role, active_limit) VALUES (queue_id, queue, for_role, -1);
    RETURN queue_id;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._stored_timeout(what text, span interval) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF span > interval '24 days' THEN
        RAISE EXCEPTION '% must be at most 24 days, not %', what, span
            USING ERRCODE = '22023', HINT = 'Use ''0'' for no timeout.';
    END IF;
    RETURN pgslots._milliseconds(what, span)::integer;
END
$$;

-- Applies the settings that are not NULL, and ends the change.
CREATE OR REPLACE FUNCTION pgslots._configure(
    queue_id integer, new_limit integer DEFAULT NULL, new_queue_timeout interval DEFAULT NULL,
    new_max_waiting integer DEFAULT NULL, new_idle_timeout interval DEFAULT NULL, new_observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue text;
BEGIN
    PERFORM pgslots._check_range('active_limit', coalesce(new_limit, -1), -1, '-1 means no limit; 0 holds everyone back.'),
            pgslots._check_range('max_waiting', coalesce(new_max_waiting, -1), -1, '-1 means no bound; 0 lets nobody wait.');
    UPDATE pgslots._queue q SET
        active_limit = coalesce(new_limit, q.active_limit),
        former_limits = CASE WHEN q.active_limit > 0 AND q.active_limit <> new_limit AND q.active_limit <> ALL (q.former_limits)
                             THEN q.former_limits || q.active_limit ELSE q.former_limits END,
        queue_timeout_ms = coalesce(pgslots._stored_timeout('queue_timeout', new_queue_timeout), q.queue_timeout_ms),
        max_waiting = coalesce(new_max_waiting, q.max_waiting),
        idle_timeout_ms = coalesce(pgslots._stored_timeout('idle_timeout', new_idle_timeout), q.idle_timeout_ms),
        observe = coalesce(new_observe, q.observe)
    WHERE q.id = queue_id
    RETURNING q.name INTO queue;
    PERFORM pgslots._publish();
    PERFORM pgslots._warn_if_unbounded(queue_id);
    RETURN queue;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.create_queue(queue text, active_limit integer,
    queue_timeout interval DEFAULT NULL, max_waiting integer DEFAULT NULL, idle_timeout interval DEFAULT NULL,
    observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._begin_change();
    RETURN pgslots._configure(pgslots._insert_queue(queue, false, active_limit),
                              active_limit, queue_timeout, max_waiting, idle_timeout, observe);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.alter_queue(queue text, active_limit integer DEFAULT NULL,
    queue_timeout interval DEFAULT NULL, max_waiting integer DEFAULT NULL, idle_timeout interval DEFAULT NULL,
    observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._begin_change();
    RETURN pgslots._configure(pgslots._queue_id(queue), active_limit, queue_timeout, max_waiting, idle_timeout, observe);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.drop_queue(queue text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer;
BEGIN
    PERFORM pgslots._begin_change();
    queue_id := pgslots._queue_id(queue);
    DELETE FROM pgslots._queue q WHERE q.id = queue_id;
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;

-- The limit itself stays as it is, so that a resume, or a change made meanwhile, needs no memory of it.
CREATE OR REPLACE FUNCTION pgslots.pause_queue(queue text, reject boolean DEFAULT false)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer;
BEGIN
    PERFORM pgslots._check_given('reject', reject);
    PERFORM pgslots._begin_change();
    queue_id := pgslots._queue_id(queue);
    UPDATE pgslots._queue q SET paused = CASE WHEN reject THEN 'reject' ELSE 'wait' END WHERE q.id = queue_id;
    RETURN pgslots._configure(queue_id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.resume_queue(queue text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer;
BEGIN
    PERFORM pgslots._begin_change();
    queue_id := pgslots._queue_id(queue);
    UPDATE pgslots._queue q SET paused = NULL WHERE q.id = queue_id;
    PERFORM pgslots._publish();
    RETURN queue;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.set_enabled(enabled boolean)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('enabled', enabled);
    PERFORM pgslots._begin_change();
    UPDATE pgslots._settings SET enabled = set_enabled.enabled;
    PERFORM pgslots._publish();
    RETURN enabled;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.is_enabled() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._refresh();
    RETURN (pgslots._config() -> 'enabled')::boolean;
END
$$;
