-- What every administrative function shares: _begin_change(), its own writes, then _publish().

CREATE OR REPLACE FUNCTION pgslots._lock_config() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- One writer at a time. Readers, pg_dump among them, are not held up.
    LOCK TABLE pgslots._ledger IN EXCLUSIVE MODE;
    PERFORM set_config('pgslots.changing', 'on', true);
END
$$;

-- Brings the rows up to date with roles that were dropped, renamed, restored, or created since a restore.
CREATE OR REPLACE FUNCTION pgslots._follow_roles() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    server bigint := (pg_control_system()).system_identifier;
BEGIN
    DELETE FROM pgslots._queue_role m WHERE m.role_oid <> 0 AND NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = m.role_oid);

    UPDATE pgslots._queue_role m SET seen_oid = r.oid, seen_name = r.rolname, seen_on_server = server
    FROM pg_roles r
    WHERE r.oid = m.role_oid AND (m.seen_oid, m.seen_name, m.seen_on_server) <> (r.oid, r.rolname::text, server);

    UPDATE pgslots._queue_role m SET seen_oid = r.oid, seen_on_server = server
    FROM pg_roles r
    WHERE m.role_oid IS NULL AND r.rolname = m.seen_name
      AND NOT (m.relation IN ('owns', 'bound') AND EXISTS (
          SELECT FROM pgslots._queue_role own WHERE own.role_oid = r.oid AND own.relation IN ('owns', 'bound')));

    -- One rename can free the name that another is waiting for.
    LOOP
        UPDATE pgslots._queue q SET name = m.seen_name
        FROM pgslots._queue_role m
        WHERE m.queue_id = q.id AND m.relation = 'owns' AND q.name <> m.seen_name COLLATE "C"
          AND NOT EXISTS (SELECT FROM pgslots._queue other WHERE other.name = m.seen_name COLLATE "C");
        EXIT WHEN NOT FOUND;
    END LOOP;
END
$$;

-- A restore without privileges leaves every function executable by everyone.
CREATE OR REPLACE FUNCTION pgslots._check_privileges_restored() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT proacl IS NULL FROM pg_proc WHERE oid = 'pgslots.set_enabled'::regproc)
            AND NOT pg_has_role(session_user, current_user, 'MEMBER') THEN
        RAISE EXCEPTION 'pgslots was restored without its privileges, so only role "%" may change limits', current_user
            USING ERRCODE = '42501', HINT = 'Run "pgslots migrate" as that role.';
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._begin_change() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- On until the change is published. In between, the rest would take as long for each change as for all.
    begun boolean := current_setting('pgslots.changing', true) = 'on';
BEGIN
    PERFORM pgslots._check_privileges_restored();
    PERFORM pgslots._lock_config();
    IF begun IS NOT TRUE THEN
        -- Under REPEATABLE READ this fails if another change has committed unseen, rather than publish without it.
        INSERT INTO pgslots._ledger DEFAULT VALUES ON CONFLICT (only_row) DO UPDATE SET only_row = true;
        PERFORM pgslots._follow_roles();
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_given(what text, value anyelement) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value IS NULL THEN
        RAISE EXCEPTION '% must not be NULL', what USING ERRCODE = '22023', HINT = format('Give a value for %s.', what);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._role_id(role text) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role_id oid := (SELECT r.oid FROM pg_roles r WHERE r.rolname = role::name AND r.rolname = role);
BEGIN
    PERFORM pgslots._check_given('role', role);
    IF role_id IS NULL THEN
        RAISE EXCEPTION 'role "%" does not exist', role USING ERRCODE = '42704',
            HINT = 'Give the exact name, in its letter case and without quotes, or CREATE ROLE first.';
    END IF;
    RETURN role_id;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._queue_id(queue text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue_id integer := (SELECT q.id FROM pgslots._queue q WHERE q.name = queue COLLATE "C");
BEGIN
    PERFORM pgslots._check_given('queue', queue);
    IF queue_id IS NULL THEN
        PERFORM pgslots._raise_no_queue(queue);
    END IF;
    RETURN queue_id;
END
$$;
