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
    ELSIF EXISTS (SELECT FROM pgslots._queue q WHERE q.name = queue COLLATE "C") THEN
        RAISE EXCEPTION 'queue "%" already exists', queue
            USING ERRCODE = '42710', HINT = 'Change it with pgslots.alter_queue(), or choose another name.';
    END IF;

    -- Ids are not reused: holders of a dropped queue may still have its locks.
    queue_id := 1 + greatest((SELECT max(q.id) FROM pgslots._queue q), (SELECT l.last_queue_id FROM pgslots._ledger l),
                             (SELECT s.last_queue_id FROM pgslots._settings s), 0);
    INSERT INTO pgslots._queue (id, name, made_for_role, active_limit, revision) VALUES (queue_id, queue, for_role, -1, 0);
    RETURN queue_id;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_queue_count() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT count(*) FROM pgslots._queue) > 10000 THEN
        RAISE EXCEPTION 'a database can have at most 10000 queues'
            USING ERRCODE = '54000', HINT = 'Drop a queue, or let roles share one.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.create_queue(queue text, active_limit integer,
    queue_timeout interval DEFAULT NULL, max_waiting integer DEFAULT NULL, idle_timeout interval DEFAULT NULL,
    observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._begin_change();
    RETURN pgslots._configure(pgslots._insert_queue(queue, false, active_limit),
                              pgslots._given(active_limit, queue_timeout, max_waiting, idle_timeout, observe));
END
$$;

CREATE OR REPLACE FUNCTION pgslots.alter_queue(queue text, active_limit integer DEFAULT NULL,
    queue_timeout interval DEFAULT NULL, max_waiting integer DEFAULT NULL, idle_timeout interval DEFAULT NULL,
    observe boolean DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._begin_change();
    RETURN pgslots._configure(pgslots._queue_id(queue), pgslots._given(active_limit, queue_timeout, max_waiting, idle_timeout, observe));
END
$$;

-- Takes any of a queue's settings, by name. A JSON null sets one to none.
CREATE OR REPLACE FUNCTION pgslots.configure_queue(queue text, settings jsonb)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._begin_change();
    RETURN pgslots._configure(pgslots._queue_id(queue), settings);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.drop_queue(queue text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer;
BEGIN
    PERFORM pgslots._begin_change();
    queue_id := pgslots._queue_id(queue);
    IF pgslots._children(queue_id) IS NOT NULL THEN
        RAISE EXCEPTION 'queue "%" is the parent of %', queue, pgslots._children(queue_id)
            USING ERRCODE = '2BP01', HINT = 'Drop those queues first, or set their parent to none.';
    END IF;
    DELETE FROM pgslots._queue q WHERE q.id = queue_id;
    UPDATE pgslots._ledger l SET last_queue_id = queue_id WHERE l.last_queue_id < queue_id;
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
    RETURN pgslots._configure(queue_id, '{}');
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

-- It waits for no change of a queue. The table's trigger publishes it.
CREATE OR REPLACE FUNCTION pgslots.set_enabled(enabled boolean)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('enabled', enabled), pgslots._check_privileges_restored();
    LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
    INSERT INTO pgslots._settings (enabled) VALUES (enabled) ON CONFLICT (only_row) DO UPDATE SET enabled = excluded.enabled;
    RETURN enabled;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.is_enabled() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._refresh();
    RETURN pgslots._enabled();
END
$$;
