-- Installs or upgrades pgslots to schema version 2.
DO $pgslots$
DECLARE
    caller text[] := ARRAY[pg_catalog.current_setting('role'), pg_catalog.current_setting('lock_timeout'),
                           pg_catalog.current_setting('search_path')];
BEGIN
EXECUTE $step$
-- Runs before the migrations, in their transaction.
DO $$
DECLARE
    installed integer;
BEGIN
    IF pg_catalog.current_setting('server_version_num')::integer < 140000 THEN
        RAISE EXCEPTION 'pgslots needs PostgreSQL 14 or later, and this server is %',
            pg_catalog.current_setting('server_version') USING ERRCODE = '0A000';
    END IF;

    -- One installer at a time; the second may wait as long as the first takes.
    PERFORM pg_catalog.set_config('lock_timeout', '0', true);
    PERFORM pg_catalog.pg_advisory_xact_lock(x'7073f00000000000'::bigint);
    -- Behind a long reader, give up rather than make others queue behind us.
    PERFORM pg_catalog.set_config('lock_timeout', '5s', true);
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);

    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'pgslots') THEN
        IF NOT has_database_privilege(current_database(), 'CREATE') THEN
            RAISE EXCEPTION 'role "%" may not create a schema in database "%"', current_user, current_database()
                USING ERRCODE = '42501', HINT = 'Install pgslots as the owner of the database.';
        END IF;
        CREATE SCHEMA pgslots;
    ELSIF NOT pg_has_role((SELECT nspowner FROM pg_namespace WHERE nspname = 'pgslots'), 'MEMBER') THEN
        RAISE EXCEPTION 'pgslots belongs to role %', (SELECT nspowner::regrole FROM pg_namespace WHERE nspname = 'pgslots')
            USING ERRCODE = '42501', HINT = 'Connect as that role or as a member of it.';
    END IF;

    -- Whoever runs an upgrade, every object keeps one owner.
    PERFORM set_config('role', pg_get_userbyid(nspowner), true) FROM pg_namespace WHERE nspname = 'pgslots';

    IF to_regclass('pgslots.schema_version') IS NULL THEN
        IF EXISTS (SELECT FROM pg_depend
                   WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'pgslots'::regnamespace
                     AND classid <> 'pg_default_acl'::regclass) THEN
            RAISE EXCEPTION 'schema pgslots holds objects that pgslots did not create'
                USING ERRCODE = '42P06', HINT = 'Rename that schema, then install again.';
        END IF;
        CREATE TABLE pgslots.schema_version (version integer NOT NULL);
        -- Without this, a publication FOR ALL TABLES forbids updates.
        ALTER TABLE pgslots.schema_version REPLICA IDENTITY FULL;
    END IF;

    IF to_regprocedure('pgslots._installed_version()') IS NOT NULL THEN
        installed := pgslots._installed_version();
    END IF;
    installed := greatest(installed, (SELECT max(version) FROM pgslots.schema_version), 0);
    IF installed > 2 THEN
        RAISE EXCEPTION 'the database has pgslots schema version %, newer than version 2 of this release', installed
            USING ERRCODE = '55Q90', HINT = 'Use the pgslots release that upgraded it, or a later one.';
    END IF;
    DELETE FROM pgslots.schema_version;
    INSERT INTO pgslots.schema_version VALUES (installed);

    -- grants.sql resets the privileges of new objects only.
    PERFORM set_config('pgslots.existing_objects', CASE WHEN installed = 0 THEN '{}' ELSE ARRAY(
        SELECT oid FROM pg_proc WHERE pronamespace = 'pgslots'::regnamespace
        UNION ALL SELECT oid FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace
        UNION ALL SELECT 'pgslots'::regnamespace::oid)::text END, true);
END
$$;
$step$;
IF (SELECT version FROM pgslots.schema_version) < 1 THEN
EXECUTE $step$
-- At most one row. Its absence means the defaults, so that a data-only restore finds the table empty.
CREATE TABLE pgslots._settings (
    only_row      boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    enabled       boolean NOT NULL DEFAULT true,
    last_queue_id integer NOT NULL DEFAULT 0
);

CREATE TABLE pgslots._queue (
    id               integer PRIMARY KEY CHECK (id BETWEEN 1 AND 268435455),
    name             text COLLATE "C" NOT NULL UNIQUE,
    made_for_role    boolean NOT NULL,
    active_limit     integer NOT NULL CHECK (active_limit BETWEEN -1 AND 10000),
    queue_timeout_ms integer NOT NULL DEFAULT 0 CHECK (queue_timeout_ms >= 0),
    max_waiting      integer NOT NULL DEFAULT -1 CHECK (max_waiting BETWEEN -1 AND 10000),
    idle_timeout_ms  integer NOT NULL DEFAULT 0 CHECK (idle_timeout_ms >= 0),
    observe          boolean NOT NULL DEFAULT false,
    -- What becomes of newcomers during a pause.
    paused           text CHECK (paused IN ('wait', 'reject')),
    -- Never pruned: a holder admitted under any of them may live on, on a standby that we cannot see.
    former_limits    integer[] NOT NULL DEFAULT '{}'
);

-- A dump writes a regrole as the role's current name, or as a bare number once the role is dropped. On another
-- server that number may be someone else's. This decides, when a row is written or restored, which case it is.
-- It claims to be immutable only so that a generated column may call it.
CREATE FUNCTION pgslots._is_same_role(role regrole, seen_oid oid, seen_name text, seen_on_server bigint)
RETURNS boolean LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN role::oid = 0 OR EXISTS (
        SELECT FROM pg_roles r
        WHERE r.oid = role::oid
          AND (r.oid <> seen_oid OR r.rolname = seen_name
               OR seen_on_server = (pg_control_system()).system_identifier));
END
$$;

CREATE TABLE pgslots._queue_role (
    id             uuid PRIMARY KEY DEFAULT pg_catalog.gen_random_uuid(),
    queue_id       integer NOT NULL REFERENCES pgslots._queue ON DELETE CASCADE,
    -- 'owns' and 'bound' send the role's unnamed calls to the queue; 'granted' only lets it name the queue.
    relation       text NOT NULL CHECK (relation IN ('owns', 'bound', 'granted')),
    -- 0 is PUBLIC.
    role           regrole NOT NULL,
    seen_oid       oid NOT NULL,
    seen_name      text NOT NULL,
    seen_on_server bigint NOT NULL,
    valid          boolean GENERATED ALWAYS AS
                       (pgslots._is_same_role(role, seen_oid, seen_name, seen_on_server)) STORED
);
CREATE UNIQUE INDEX _queue_role_one_queue ON pgslots._queue_role (role) WHERE valid AND relation <> 'granted';
CREATE INDEX _queue_role_queue ON pgslots._queue_role (queue_id);

-- A relation that no dump, vacuum or LOCK TABLE ever locks: see _refresh() in sql/config.sql.
CREATE TYPE pgslots._refresh_target AS ();
$step$;
UPDATE pgslots.schema_version SET version = 1;
END IF;
IF (SELECT version FROM pgslots.schema_version) < 2 THEN
EXECUTE $step$
CREATE TABLE pgslots._batch_destination (
    id              integer PRIMARY KEY GENERATED BY DEFAULT AS IDENTITY,
    name            text COLLATE "C" NOT NULL UNIQUE,
    max_count       integer NOT NULL DEFAULT 500 CHECK (max_count > 0),
    max_bytes       bigint NOT NULL DEFAULT 4194304 CHECK (max_bytes > 0),
    max_age         interval NOT NULL DEFAULT '1 s' CHECK (max_age >= '0'),
    urgent_priority integer NOT NULL DEFAULT 1 CHECK (urgent_priority > 0),
    max_attempts    integer NOT NULL DEFAULT 5 CHECK (max_attempts > 0),
    max_backlog     integer NOT NULL DEFAULT -1 CHECK (max_backlog BETWEEN -1 AND 1000000),
    retry_delay     interval NOT NULL DEFAULT '500 ms' CHECK (retry_delay > '0'),
    -- The row stays, so that a message whose enqueue raced the drop is there when the name is set again.
    dropped         boolean NOT NULL DEFAULT false
);

CREATE SEQUENCE pgslots._batch_message_id;
CREATE SEQUENCE pgslots._batch_id;
CREATE SEQUENCE pgslots._batch_registration;
-- These two are variables that leave no dead rows: the segment being written, and the last sweep's time in milliseconds.
CREATE SEQUENCE pgslots._batch_segment MINVALUE 0 MAXVALUE 1 START 0;
CREATE SEQUENCE pgslots._batch_swept_at;

-- Written once. A track is the messages of one destination, priority and era; a cursor says how far it has been read.
CREATE TABLE pgslots._batch_message (
    xid            bigint NOT NULL,
    id             bigint NOT NULL,
    enqueued_at    timestamptz NOT NULL,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    -- Says whose transaction ids these are: it changes with a restore.
    era            integer NOT NULL,
    segment        smallint NOT NULL,
    payload        text NOT NULL
) PARTITION BY LIST (segment);

CREATE TABLE pgslots._batch_message_0 PARTITION OF pgslots._batch_message
    (PRIMARY KEY (destination_id, priority, era, xid, id)) FOR VALUES IN (0);
CREATE TABLE pgslots._batch_message_1 PARTITION OF pgslots._batch_message
    (PRIMARY KEY (destination_id, priority, era, xid, id)) FOR VALUES IN (1);

CREATE TABLE pgslots._batch_cursor (
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    era            integer NOT NULL,
    -- Rises at each move, so that the index gives the live row first however many dead ones an old snapshot keeps.
    version        bigint NOT NULL,
    after_xid      bigint NOT NULL,
    after_id       bigint NOT NULL,
    -- Transactions that were still open when the cursor passed them, and how far each has been read since.
    gap_xids       bigint[] NOT NULL,
    gap_after_ids  bigint[] NOT NULL,
    PRIMARY KEY (destination_id, priority, era, version)
);

-- New messages that follow each other in one transaction.
CREATE TYPE pgslots._batch_run AS (xid bigint, first_id bigint, last_id bigint, priority integer, era integer);

-- A batch that a consumer holds: its runs, and the rows of _batch_retry that name it.
CREATE TABLE pgslots._batch_lease (
    id             bigint PRIMARY KEY,
    destination_id integer NOT NULL,
    consumer       text NOT NULL,
    role           text NOT NULL,
    registration   bigint,
    messages       integer NOT NULL,
    lease          interval NOT NULL,
    expires_at     timestamptz NOT NULL,
    runs           pgslots._batch_run[] NOT NULL
);

-- Messages that came back from a consumer.
CREATE TABLE pgslots._batch_retry (
    id             bigint PRIMARY KEY,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    enqueued_at    timestamptz NOT NULL,
    due_at         timestamptz NOT NULL,
    batch_id       bigint,
    -- Messages that failed go out only with others of the same cohort.
    cohort         bigint,
    attempts       integer NOT NULL DEFAULT 0,
    -- The failures that were this message's alone.
    strikes        integer NOT NULL DEFAULT 0,
    payload        text NOT NULL
);
CREATE INDEX _batch_retry_due ON pgslots._batch_retry (destination_id, due_at, id) WHERE batch_id IS NULL;
CREATE INDEX _batch_retry_cohort ON pgslots._batch_retry (cohort, id) WHERE batch_id IS NULL AND cohort IS NOT NULL;
CREATE INDEX _batch_retry_batch ON pgslots._batch_retry (batch_id) WHERE batch_id IS NOT NULL;

CREATE TABLE pgslots._batch_dead (
    id             bigint PRIMARY KEY,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    enqueued_at    timestamptz NOT NULL,
    died_at        timestamptz NOT NULL,
    attempts       integer NOT NULL,
    error          text,
    payload        text NOT NULL
);
CREATE INDEX _batch_dead_destination ON pgslots._batch_dead (destination_id, id);

CREATE TABLE pgslots._batch_consumer (
    role         text NOT NULL,
    name         text NOT NULL,
    -- The number in the key of the session lock that a registered consumer holds.
    registration bigint,
    destinations text[],
    alive_until  timestamptz NOT NULL,
    PRIMARY KEY (role, name)
);

CREATE TABLE pgslots._batch_history (
    batch_id       bigint PRIMARY KEY,
    destination_id integer NOT NULL,
    claimed_at     timestamptz NOT NULL,
    reason         text NOT NULL,
    urgent         boolean NOT NULL,
    messages       integer NOT NULL,
    bytes          bigint NOT NULL
);
CREATE INDEX _batch_history_destination ON pgslots._batch_history (destination_id, batch_id);

-- At most one row. It only times the reclaiming of space, and may be lost or stale.
CREATE TABLE pgslots._batch_rotation (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    rotated_at  timestamptz NOT NULL,
    moved_bytes bigint NOT NULL,
    drained_at  timestamptz,
    drained_xid xid8
);

-- A row of batch_claim().
CREATE TYPE pgslots.batch_message AS (
    batch_id bigint, destination text, reason text, message_id bigint, payload text, attempt integer,
    priority integer, enqueued_at timestamptz
);
$step$;
UPDATE pgslots.schema_version SET version = 2;
END IF;
EXECUTE $step$
-- Advisory lock keys. README.md has the layout and what each kind of lock means.

CREATE OR REPLACE FUNCTION pgslots._kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN '{gate,slot,limit,seat,weight,arrived,admitted,lane,consumer,destination,observed,trace}'::text[];

CREATE OR REPLACE FUNCTION pgslots._key(kind text, queue_id integer, number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN x'7073000000000000'::bigint
    + (array_position(pgslots._kinds(), kind)::bigint << 44) + (queue_id::bigint << 16) + number;

-- A key that carries the time, which an acquire has nowhere else to write.
CREATE OR REPLACE FUNCTION pgslots._stamp(kind text) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._key(kind, 0, (date_part('epoch', clock_timestamp()) * 1000)::bigint);

-- Probes lock and unlock in one expression, so that no cancel can fall between the two.
CREATE OR REPLACE FUNCTION pgslots._nobody_holds(key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock(key) THEN pg_advisory_unlock(key) ELSE false END;

-- Shared, so that two newcomers do not take each other for a line.
CREATE OR REPLACE FUNCTION pgslots._nobody_waits(gate bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock_shared(gate) THEN pg_advisory_unlock_shared(gate) ELSE false END;

-- The tables are the truth. _config() is a copy of them in the catalog, which a waiter can read whatever its
-- snapshot and without a table lock.

CREATE OR REPLACE FUNCTION pgslots._read_config() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    config jsonb;
BEGIN
    -- A restore creates triggers after it has loaded the rows. An earlier caller would cache half of them.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pgslots._queue_role'::regclass AND tgname = 'publish') THEN
        RAISE EXCEPTION 'pgslots is not completely restored'
            USING ERRCODE = '55000', HINT = 'Wait for the restore to end, or run "pgslots migrate".';
    END IF;

    WITH settings AS (
        SELECT coalesce((SELECT s.enabled FROM pgslots._settings s), true) AS enabled
    ), members AS (
        SELECT m.queue_id,
               min(m.role::oid::bigint) FILTER (WHERE m.relation = 'owns') AS owner,
               array_agg(m.role::oid::bigint) FILTER (WHERE m.relation <> 'granted') AS bound,
               array_agg(m.role::oid::bigint) FILTER (WHERE m.relation = 'granted') AS granted
        FROM pgslots._queue_role m WHERE m.valid GROUP BY m.queue_id
    ), queues AS (
        SELECT q.id, q.name,
               s.enabled AND (q.paused IS NOT NULL OR q.active_limit >= 0 AND NOT q.observe) AS enforced,
               s.enabled AND q.paused IS NULL AND q.observe AS observed,
               to_jsonb(q) - '{id,made_for_role,former_limits}'::text[] || jsonb_build_object('owner', m.owner,
                   'bound', coalesce(m.bound, '{}')::text, 'granted', coalesce(m.granted, '{}')::text) AS settings,
               jsonb_strip_nulls(jsonb_build_object('paused', q.paused,
                   'limit', CASE WHEN q.paused IS NULL THEN q.active_limit ELSE 0 END, 'max_waiting', q.max_waiting,
                   'queue_timeout_ms', q.queue_timeout_ms, 'idle_timeout_ms', nullif(q.idle_timeout_ms, 0),
                   'higher_limits', (SELECT array_agg(l ORDER BY l DESC)::text FROM unnest(q.former_limits) l
                                     WHERE l > q.active_limit))) AS rules
        FROM settings s, pgslots._queue q LEFT JOIN members m ON m.queue_id = q.id
    )
    SELECT jsonb_build_object(
        'enabled', s.enabled,
        'queues', (SELECT coalesce(jsonb_object_agg(q.id, q.settings), '{}') FROM queues q),
        'names', (SELECT coalesce(jsonb_object_agg(q.name, q.id), '{}') FROM queues q),
        -- What is in force. A caller whose queue is in neither goes straight through.
        'rules', (SELECT coalesce(jsonb_object_agg(q.id, q.rules), '{}') FROM queues q WHERE q.enforced),
        'observed', (SELECT coalesce(jsonb_object_agg(q.id, true), '{}') FROM queues q WHERE q.observed),
        'roles', (SELECT coalesce(jsonb_object_agg(b, m.queue_id), '{}') FROM members m, unnest(m.bound) b),
        'bound', (SELECT coalesce(array_agg(b), '{}')::text FROM members m, unnest(m.bound) b))
    INTO config FROM settings s;

    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the table locks that the caller would otherwise keep.
    RETURN config;
END
$$;

-- Differs after a restore or pg_upgrade, when the copy's role numbers, or its rows, may no longer be the tables'.
CREATE OR REPLACE FUNCTION pgslots._origin() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format('%s/%s', (pg_control_system()).system_identifier, 'pgslots._queue'::regclass::oid);
END
$$;

-- _config() is immutable so that the planner folds it into each expression that calls it; replacing it discards
-- those plans. Call it directly: a plan does not depend on what an inlined function calls.
CREATE OR REPLACE FUNCTION pgslots._publish() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- "pgslots apply" publishes with its last change only, since each costs as much as there are queues.
    IF current_setting('pgslots.more_changes', true) = 'on' THEN
        RETURN;
    END IF;
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION pgslots._config() RETURNS jsonb LANGUAGE plpgsql IMMUTABLE '
        'SET search_path = pg_catalog, pg_temp AS %L',
        -- Until the first change there is no constant, so that rows restored with triggers off are seen too.
        CASE WHEN NOT EXISTS (SELECT FROM pgslots._settings) THEN 'BEGIN RETURN pgslots._read_config(); END' ELSE
        format('BEGIN IF pgslots._origin() = %L THEN RETURN %L::jsonb; END IF; RETURN pgslots._read_config(); END',
               pgslots._origin(), pgslots._read_config()) END);
    PERFORM set_config('pgslots.changing', '', true);
END
$$;

-- Covers rows that arrive around the functions, as in a data-only restore.
CREATE OR REPLACE FUNCTION pgslots._publish_after_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('pgslots.changing', true) IS DISTINCT FROM 'on' THEN
        LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
        PERFORM pgslots._publish();
    END IF;
    RETURN NULL;
END
$$;

CREATE OR REPLACE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON pgslots._settings
    FOR EACH STATEMENT EXECUTE FUNCTION pgslots._publish_after_write();
CREATE OR REPLACE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON pgslots._queue
    FOR EACH STATEMENT EXECUTE FUNCTION pgslots._publish_after_write();
CREATE OR REPLACE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON pgslots._queue_role
    FOR EACH STATEMENT EXECUTE FUNCTION pgslots._publish_after_write();

DO $$
BEGIN
    -- The views below need it to exist. install.sql publishes again once it holds the writers' lock.
    IF to_regprocedure('pgslots._config()') IS NULL THEN
        PERFORM pgslots._publish();
    END IF;
END
$$;

-- A backend takes in others' catalog changes only when it starts a transaction or newly locks a relation. This
-- locks one and lets it go again, with no subtransaction. It always returns true.
CREATE OR REPLACE FUNCTION pgslots._refresh() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_indexes_size('pgslots._refresh_target'::regclass) = 0;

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

-- Errors raised from more than one place.

CREATE OR REPLACE FUNCTION pgslots._raise_no_queue(queue text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE EXCEPTION 'queue "%" does not exist', queue USING ERRCODE = '42704',
        HINT = 'Names are exact, in letter case too. pgslots.queues lists them; pgslots.create_queue() adds one.';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_range(what text, value integer, lowest integer, hint text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value IS NULL OR value NOT BETWEEN lowest AND 10000 THEN
        RAISE EXCEPTION '% must be between % and 10000, not %', what, lowest, coalesce(value::text, 'NULL')
            USING ERRCODE = '22023', HINT = hint;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(queue_id integer, weight integer) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    active_limit integer := (pgslots._config() -> 'rules' -> queue_id::text -> 'limit')::integer;
BEGIN
    IF active_limit > 0 AND weight > active_limit THEN
        RAISE EXCEPTION 'weight % is above the limit of % of queue "%"', weight, active_limit, pgslots._queue_name(queue_id)
            USING ERRCODE = '55Q03', HINT = 'Ask for less weight, or raise the limit.';
    END IF;
END
$$;

-- Timeouts: reading ours, and keeping the server's out of a wait.

CREATE OR REPLACE FUNCTION pgslots._milliseconds(what text, span interval) RETURNS double precision
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF span < interval '0' OR extract(epoch FROM span) < 0 THEN
        RAISE EXCEPTION '% must not be negative, and is %', what, span
            USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5 min'', or ''0'' for no timeout.';
    END IF;
    -- Up, because 0 means for ever.
    RETURN ceil(extract(epoch FROM span) * 1000);
END
$$;

-- The shorter of the caller's two timeouts in milliseconds, or NULL for none.
CREATE OR REPLACE FUNCTION pgslots._caller_timeout(timeout interval) RETURNS double precision
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    setting text := nullif(trim(current_setting('pgslots.queue_timeout', true)), '');
    span    interval;
BEGIN
    IF setting IS NOT NULL THEN
        BEGIN
            -- A bare number is milliseconds, as in PostgreSQL's own timeout settings.
            span := CASE WHEN setting ~ '^[-+]?[0-9.]+$' THEN setting || 'ms' ELSE setting END::interval;
        EXCEPTION WHEN data_exception THEN
            RAISE EXCEPTION 'the setting pgslots.queue_timeout is "%", which is not a duration', setting
                USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5min'', or milliseconds as a number.';
        END;
    END IF;
    RETURN least(nullif(pgslots._milliseconds('timeout', timeout), 0),
                 nullif(pgslots._milliseconds('the setting pgslots.queue_timeout', span), 0));
END
$$;

-- The server arms these settings before a statement starts, so only an earlier statement can change them for it.
CREATE OR REPLACE FUNCTION pgslots.prepare_wait() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    saved text[] := ARRAY[current_setting('statement_timeout'), current_setting('transaction_timeout', true),
                          current_setting('client_connection_check_interval')];
BEGIN
    -- Expressions, here and below, because each PERFORM is a query that costs as much as the rest of the function.
    IF (CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN false
             ELSE set_config('pgslots.suspended', saved::text, true) IS NOT NULL
                  AND (saved[1] = '0' OR set_config('statement_timeout', '0', true) IS NOT NULL)
                  AND (coalesce(saved[2], '0') = '0' OR set_config('transaction_timeout', '0', true) IS NOT NULL)
                  AND saved[3] = '0' END) THEN
        BEGIN
            RETURN set_config('client_connection_check_interval', '1s', true) IS NOT NULL;
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL; -- This operating system cannot report a closed socket.
        END;
    END IF;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._restore_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := current_setting('pgslots.suspended')::text[];
BEGIN
    RETURN set_config('pgslots.suspended', '', true) IS NOT NULL
       AND (saved[1] = '0' OR set_config('statement_timeout', saved[1], true) IS NOT NULL)
       AND (coalesce(saved[2], '0') = '0' OR set_config('transaction_timeout', saved[2], true) IS NOT NULL)
       AND set_config('client_connection_check_interval', saved[3], true) IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._apply_idle_timeout(queue_id integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queues  integer := (pgslots._config() -> 'rules' -> queue_id::text -> 'idle_timeout_ms')::integer;
    callers interval := current_setting('idle_in_transaction_session_timeout')::interval;
BEGIN
    IF queues > 0 AND (callers = interval '0' OR callers > queues * interval '1 ms') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', queues::text, true);
    END IF;
    RETURN true;
END
$$;

-- Taking slots without waiting.

-- Locks the key of a limit, takes in catalog changes, and gives the stamp for an admission.
CREATE OR REPLACE FUNCTION pgslots._announce(limit_key bigint) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_xact_lock_shared(limit_key) AND pgslots._refresh() THEN pgslots._stamp('admitted') END;

-- Whether the slots held, ours included, fit the limit. Only holders from before a lowering can make this false.
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(queue_id integer, weight integer, rules jsonb)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former integer;
    held   integer := weight;
BEGIN
    FOREACH former IN ARRAY (rules ->> 'higher_limits')::integer[] LOOP
        CONTINUE WHEN pgslots._nobody_holds(pgslots._key('limit', queue_id, former));
        -- The list descends, so no slot above this one is held. Our own slots probe as free.
        FOR slot IN REVERSE former .. 1 LOOP
            CONTINUE WHEN pgslots._nobody_holds(pgslots._key('slot', queue_id, slot));
            held := held + 1;
            IF held > (rules -> 'limit')::integer THEN
                RETURN false;
            END IF;
        END LOOP;
        EXIT;
    END LOOP;
    RETURN true;
END
$$;

-- Tries the slots in turn from first_slot, and returns the keys of an admission, of which the stamp is yet to be
-- locked. After NULL, the caller may hold part of them. A holder that wants more passes the keys that it has.
CREATE OR REPLACE FUNCTION pgslots._gather(queue_id integer, weight integer, rules jsonb, first_slot integer, own bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    active_limit integer := (rules -> 'limit')::integer;
    key          bigint;
    keys         bigint[];
BEGIN
    FOR turn IN first_slot - 1 .. first_slot + active_limit - 2 LOOP
        key := pgslots._key('slot', queue_id, turn % active_limit + 1);
        CONTINUE WHEN CASE WHEN key = ANY (own) THEN true ELSE NOT pg_try_advisory_xact_lock(key) END;
        keys := keys || key;
        CONTINUE WHEN cardinality(keys) < weight;

        -- The locks come before the second look at the rules: whoever sees newer rules then sees these locks.
        key := pgslots._key('limit', queue_id, active_limit);
        keys := keys || ARRAY[key, pgslots._announce(key)];
        RETURN CASE WHEN keys[weight + 2] IS NOT NULL AND rules = pgslots._config() -> 'rules' -> queue_id::text
                         -- A holder from under another limit could not count its own slots: they probe as free.
                         AND (own IS NULL OR key = ANY (own))
                         AND (NOT rules ? 'higher_limits' OR pgslots._fits_beside_earlier_holders(
                                  queue_id, weight + coalesce(cardinality(own) - 2, 0), rules))
                    THEN keys END;
    END LOOP;
    RETURN NULL;
END
$$;

-- Takes the whole weight or nothing. Returns the keys now held, no keys when no limit is in force, or NULL when
-- there is no room.
CREATE OR REPLACE FUNCTION pgslots._take(queue_id integer, weight integer, own bigint[] DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    rules jsonb;
    keys  bigint[];
BEGIN
    LOOP
        rules := pgslots._config() -> 'rules' -> queue_id::text;
        IF rules IS NULL THEN
            RETURN '{}'::bigint[];
        END IF;
        BEGIN
            -- Scattered, so that a half-full queue takes about two tries; random() would disturb the caller's seed.
            keys := pgslots._gather(queue_id, weight, rules,
                1 + abs(hashint4(pg_backend_pid() + date_part('microseconds', clock_timestamp())::integer) / 2), own);
            IF pg_try_advisory_xact_lock_shared(keys[weight + 2]) THEN
                RETURN keys;
            END IF;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            PERFORM pgslots._refresh();
        END;
        EXIT WHEN rules = pgslots._config() -> 'rules' -> queue_id::text;
    END LOOP;
    RETURN NULL;
END
$$;

-- Shows the caller in the views of a queue that is only observed. It takes no slot.
CREATE OR REPLACE FUNCTION pgslots._observe(queue_id integer, weight integer) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    keys bigint[] := ARRAY[pgslots._key('observed', queue_id, weight), pgslots._stamp('admitted')];
BEGIN
    RETURN CASE WHEN NOT pgslots._config() -> 'observed' ? queue_id::text THEN '{}'
                WHEN pg_try_advisory_xact_lock_shared(keys[1]) AND pg_try_advisory_xact_lock_shared(keys[2]) THEN keys
                ELSE '{}' END;
END
$$;

-- In a line that moves every few milliseconds, a head that sleeps between looks wastes much of each slot. It then
-- blocks on the slot that should come free next. That is a guess about speed, on which no promise depends.

-- A lock timeout swallows a cancel or a statement timeout that comes with it. So the head blocks only where four or more
-- before it have left the line at under 10 ms each, and its statement_timeout is not near.
CREATE OR REPLACE FUNCTION pgslots._is_brisk(ahead integer, arrived timestamptz) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN ahead >= 4 AND clock_timestamp() < arrived + ahead * interval '10 ms'
   AND (current_setting('statement_timeout') = '0'
        OR clock_timestamp() + interval '1 s' < statement_timestamp() + current_setting('statement_timeout')::interval);

-- A head that is admitted holds this key, for its slot and the time in ticks of a quarter millisecond.
CREATE OR REPLACE FUNCTION pgslots._trace(slot_key bigint, tick bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('trace', 0, 0) + (slot_key & x'fffffff003f'::bigint) + ((tick & 1023) << 6);

CREATE OR REPLACE FUNCTION pgslots._tick() RETURNS bigint
LANGUAGE sql VOLATILE
RETURN (date_part('epoch', clock_timestamp()) * 4000)::bigint;

-- Heads take slots in rotation, so the one after the newest has been held longest. NULL if nobody was just admitted.
CREATE OR REPLACE FUNCTION pgslots._next_slot(queue_id integer, active_limit integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    base   bigint := pgslots._key('slot', queue_id, 0);
    now    bigint := pgslots._tick();
    newest integer;
BEGIN
    IF active_limit > 63 THEN
        RETURN NULL; -- The key has six bits for the slot.
    END IF;
    FOR tick IN REVERSE 0 .. -3 LOOP
        FOR slot IN 1 .. active_limit LOOP
            IF NOT pgslots._nobody_holds(pgslots._trace(base + slot, now + tick)) THEN
                newest := slot;
            ELSIF newest IS NOT NULL THEN
                RETURN slot;
            END IF;
        END LOOP;
        IF newest IS NOT NULL THEN
            RETURN 1;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._await_slot(queue_id integer, slot integer) RETURNS boolean
LANGUAGE plpgsql STRICT SET lock_timeout = 1 AS $$
BEGIN
    -- A timeout that comes with the grant is raised at the next statement, which must be in this block too.
    IF pg_advisory_xact_lock(pgslots._key('slot', queue_id, slot)) IS NOT NULL THEN
        RETURN true;
    END IF;
    RETURN false;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END
$$;

-- The line. README.md explains the gate, and how its holder keeps a slot while dropping it.

-- Refuses a transaction that could deadlock unseen, and otherwise returns how many wait already. A session that waits
-- between its transactions keeps its advisory locks: if refused, it could not even run the statement that frees them.
CREATE OR REPLACE FUNCTION pgslots._check_may_wait(queue_id integer, for_session boolean) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    gate    bigint := pgslots._key('gate', queue_id, 0);
    here    oid := pgslots._database_oid();
    held    text;
    waiting integer;
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        held := 'has already written';
    ELSE
        -- Drivers read the system catalogs (OIDs below 16384) behind their users' backs, so those reads are exempt.
        -- So are predicate locks, which block nobody and outlast the transaction that took them,
        -- and a batch consumer's lock, which nobody waits for.
        SELECT min(CASE WHEN l.locktype = 'advisory' THEN 'holds an advisory lock'
                        ELSE 'holds a lock on ' || l.relation::regclass::text END)
                   FILTER (WHERE l.pid = pg_backend_pid()),
               count(*) FILTER (WHERE l.pid <> pg_backend_pid())
        INTO held, waiting
        FROM pg_lock_status() l
        WHERE CASE WHEN l.pid = pg_backend_pid()
                   THEN l.locktype = 'advisory' AND NOT for_session
                        AND l.classid::bigint >> 12 <> pgslots._key('consumer', 0, 0) >> 44
                        OR l.locktype = 'relation' AND l.mode <> 'SIReadLock'
                           AND (l.relation >= 16384 OR l.mode <> 'AccessShareLock')
                   ELSE l.objid = (gate & 4294967295)::oid AND l.classid = (gate >> 32)::oid AND l.objsubid = 1
                        AND l.database = here AND l.mode = 'ExclusiveLock' END;
    END IF;
    IF held IS NOT NULL THEN
        RAISE EXCEPTION 'cannot wait for queue "%" (limit %): this transaction %', pgslots._queue_name(queue_id),
                pgslots._config() -> 'rules' -> queue_id::text -> 'limit', held
            USING ERRCODE = '25Q01', HINT = 'Call slot_acquire() first in the transaction.',
                  DETAIL = 'A holder could need that lock, and PostgreSQL would not see the deadlock.';
    END IF;
    RETURN waiting;
END
$$;

-- Immutable so that it is read once a plan; a session never changes its database.
CREATE OR REPLACE FUNCTION pgslots._database_oid() RETURNS oid
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here oid;
BEGIN
    SELECT d.oid INTO here FROM pg_database d WHERE d.datname = current_database();
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN here; -- The rollback has dropped the catalog lock.
END
$$;

-- Seats keep max_waiting exact in a burst. The count covers those who came before max_waiting was set.
CREATE OR REPLACE FUNCTION pgslots._take_seat(queue_id integer, waiting integer, max_waiting integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF waiting < max_waiting THEN
        FOR seat IN waiting .. waiting + max_waiting - 1 LOOP
            IF pg_try_advisory_xact_lock(pgslots._key('seat', queue_id, seat % max_waiting + 1)) THEN
                RETURN;
            END IF;
        END LOOP;
    END IF;
    RAISE EXCEPTION 'queue "%" is full: % waiting, max_waiting is %', pgslots._queue_name(queue_id),
            greatest(waiting, max_waiting), max_waiting
        USING ERRCODE = '55Q02', HINT = 'Try again later, or raise the queue''s max_waiting or its limit.';
END
$$;

-- Blocks until the caller is the head of the line. It runs as the owner only to raise deadlock_timeout.
CREATE OR REPLACE FUNCTION pgslots._pass_gate(queue_id integer) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual text;
BEGIN
    BEGIN
        usual := nullif(current_setting('deadlock_timeout'), set_config('deadlock_timeout', '24d', true));
    EXCEPTION WHEN insufficient_privilege THEN
        NULL;
    END;
    RETURN pg_advisory_xact_lock(pgslots._key('gate', queue_id & 268435455, 0)) IS NOT NULL
       AND (usual IS NULL OR set_config('deadlock_timeout', usual, true) IS NOT NULL);
END
$$;

-- The head's loop: returns the keys to keep, or NULL once a timeout has passed. What else it has gathered goes with
-- the gate. Only the head watches the queue's timeout, since those behind it came later; that is how a changed timeout
-- reaches them all.
CREATE OR REPLACE FUNCTION pgslots._poll(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision,
                                         ahead integer)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    keys    bigint[];
    rules   jsonb;
    left_ms double precision;
    slot    integer;
BEGIN
    FOR turn IN 0 .. 2147483647 LOOP
        rules := pgslots._config() -> 'rules' -> queue_id::text;
        keys := CASE WHEN rules IS NULL THEN '{}' ELSE pgslots._gather(queue_id, weight, rules, coalesce(slot, 1), NULL) END;
        EXIT WHEN keys IS NOT NULL;

        IF turn = 0 AND weight = 1 AND pgslots._is_brisk(ahead, arrived) THEN
            slot := pgslots._next_slot(queue_id, (rules -> 'limit')::integer);
        END IF;
        CONTINUE WHEN turn < 8 AND pgslots._await_slot(queue_id, slot) IS NOT NULL;

        IF weight > (rules -> 'limit')::integer THEN
            PERFORM pgslots._check_weight_fits(queue_id, weight);
        END IF;
        left_ms := least(caller_timeout, nullif((rules -> 'queue_timeout_ms')::double precision, 0))
                   - date_part('epoch', clock_timestamp() - arrived) * 1000;
        EXIT WHEN left_ms <= 0;
        -- From 1 ms to 10 ms as the wait goes on, and longer where a look at every slot is itself costly.
        PERFORM pg_sleep(least(left_ms, least(turn + 1, 200) / 20.0 + (rules -> 'limit')::integer / 100) / 1000), pgslots._refresh();
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._wait(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision,
                                         for_session boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    waiting integer := pgslots._check_may_wait(queue_id, for_session);
    rules   jsonb := pgslots._config() -> 'rules' -> queue_id::text;
    keeper  refcursor;
    keys    bigint[];
BEGIN
    IF rules ->> 'paused' = 'reject' THEN
        RAISE EXCEPTION 'queue "%" is paused, and lets nobody wait', pgslots._queue_name(queue_id)
            USING ERRCODE = '55Q02', HINT = 'Try again after an administrator has resumed it.';
    END IF;
    -- Locks taken while a cursor runs belong to the cursor, and outlive the subtransaction that fetched from it.
    OPEN keeper NO SCROLL FOR SELECT pg_advisory_xact_lock_shared(unnest(nullif(current_setting('pgslots.keys', true), '')::bigint[]));
    BEGIN
        IF (rules -> 'max_waiting')::integer >= 0 THEN
            PERFORM pgslots._take_seat(queue_id, waiting, (rules -> 'max_waiting')::integer);
        END IF;
        IF nullif(current_setting('pgslots.notify_position', true), '')::boolean THEN
            RAISE NOTICE 'waiting for queue "%" at position %', pgslots._queue_name(queue_id), waiting + 1;
        END IF;
        -- One expression and no query, since the whole line stands still for what follows the gate.
        keys := CASE WHEN num_nulls(
                    weight = 1 OR pg_try_advisory_xact_lock_shared(pgslots._key('weight', queue_id, weight)),
                    pg_try_advisory_xact_lock_shared(pgslots._stamp('arrived')),
                    set_config('lock_timeout', CASE WHEN caller_timeout < 2147483647 THEN caller_timeout ELSE 0 END::integer::text, true)
                ) = 0 AND pgslots._pass_gate(queue_id) AND pgslots._refresh()
                THEN pgslots._poll(queue_id, weight, arrived, caller_timeout, waiting) END;
        IF set_config('pgslots.keys', (keys || pgslots._trace(keys[1], pgslots._tick()))::text, true) <> '' THEN
            MOVE ALL IN keeper;
        END IF;
        RAISE SQLSTATE 'PS000';
    EXCEPTION
        WHEN SQLSTATE 'PS000' THEN NULL;
        WHEN lock_not_available THEN keys := NULL;
    END;
    CLOSE keeper;

    IF keys IS NULL THEN
        RAISE EXCEPTION 'timed out after % ms waiting for queue "%" (limit %, % ahead on arrival)',
                round(date_part('epoch', clock_timestamp() - arrived) * 1000), pgslots._queue_name(queue_id),
                pgslots._config() -> 'rules' -> queue_id::text -> 'limit', waiting
            USING ERRCODE = '55Q01',
                  HINT = 'Try again later, or raise the limit or the timeout. pgslots.tickets shows who holds the slots.';
    END IF;
    RETURN keys;
END
$$;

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
         AND pg_has_role((route -> 'groups' -> 0)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 1)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 2)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 3)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 4)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 5)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 6)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 7)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 8)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 9)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 10)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 11)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 12)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 13)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 14)::bigint::oid, 'MEMBER') IS NOT TRUE
         AND pg_has_role((route -> 'groups' -> 15)::bigint::oid, 'MEMBER') IS NOT TRUE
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
    WHEN pg_try_advisory_xact_lock((route -> 'slots' -> 0)::bigint) THEN (route -> 'slots' -> 0)::bigint
    WHEN pg_try_advisory_xact_lock((route -> 'slots' -> 1)::bigint) THEN (route -> 'slots' -> 1)::bigint
    WHEN pg_try_advisory_xact_lock((route -> 'slots' -> 2)::bigint) THEN (route -> 'slots' -> 2)::bigint
    WHEN pg_try_advisory_xact_lock((route -> 'slots' -> 3)::bigint) THEN (route -> 'slots' -> 3)::bigint
    END;

-- The second look at the rules: if they have changed, this has been planned again, with another route.
CREATE OR REPLACE FUNCTION pgslots._confirm(route jsonb, slot bigint, limit_key bigint, stamp bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN limit_key = (route -> 'limit_key')::bigint
                 AND slot = ANY (ARRAY[(route -> 'slots' -> 0)::bigint, (route -> 'slots' -> 1)::bigint, (route -> 'slots' -> 2)::bigint, (route -> 'slots' -> 3)::bigint])
                 AND (NOT route ? 'higher_limits' OR pgslots._fits_beside_earlier_holders((route -> 'queue_id')::integer, 1, route))
            THEN pg_try_advisory_xact_lock_shared(stamp)
                 AND (NOT route ? 'idle_timeout_ms' OR pgslots._apply_idle_timeout((route -> 'queue_id')::integer))
                 AND set_config('pgslots.admission', concat(route ->> 'admission', slot, ',' || (route ->> 'limit_key') || ',', stamp, '}"}'),
                                true) IS NOT NULL END;

-- Admission. The transaction-local setting pgslots.admission records it as {role, queue asked for, queue id, keys},
-- and is undone by the same rollback that frees the locks. The keys are the slots, and then two others.

-- Whether the admission that the transaction already has answers this call too.
CREATE OR REPLACE FUNCTION pgslots._already_admitted(queue text, weight integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    admission text[] := current_setting('pgslots.admission')::text[];
    repeated  boolean := admission[1] = current_user AND admission[2] IS NOT DISTINCT FROM queue;
    held_id   integer := admission[3]::integer;
    held      integer := cardinality(admission[4]::bigint[]) - 2;
    asked_id  integer;
BEGIN
    IF held < 1 THEN
        RETURN repeated;
    END IF;
    asked_id := CASE WHEN repeated THEN held_id
                     WHEN queue IS NULL THEN pgslots._inherited_queue()
                     ELSE pgslots._named_queue(queue) END;
    IF asked_id <> held_id THEN
        RAISE EXCEPTION 'cannot enter queue "%": this transaction holds weight % of queue "%"',
                pgslots._queue_name(asked_id), held, pgslots._queue_name(held_id)
            USING ERRCODE = '25Q02', HINT = 'A transaction holds one admission. Use a transaction for each queue.';
    ELSIF asked_id = held_id AND weight > held THEN
        RAISE EXCEPTION 'cannot take weight % of queue "%": this transaction was admitted with weight %',
                weight, pgslots._queue_name(held_id), held
            USING ERRCODE = '25Q02', HINT = 'Ask for the whole weight in the first call.';
    END IF;
    RETURN true;
END
$$;

-- Returns the milliseconds waited, or NULL when there is no room and the caller may not wait. It pins search_path
-- for the functions that it calls.
CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, may_wait boolean,
                                          for_session boolean DEFAULT false)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller_timeout double precision;
    queue_id       integer;
    keys           bigint[];
    arrived        timestamptz;
    admission      text;
    unusual        boolean;
BEGIN
    -- plpgsql prepares each expression anew in every transaction, so the common call passes one test, not five.
    unusual := pgslots._refresh() AND (weight IS DISTINCT FROM 1 OR timeout IS NOT NULL
        OR concat(current_setting('pgslots.admission', true), current_setting('pgslots.suspended', true),
                  current_setting('pgslots.queue_timeout', true)) <> '');
    <<admit>>
    BEGIN
        IF unusual THEN
            IF weight IS DISTINCT FROM 1 THEN
                PERFORM pgslots._check_range('weight', weight, 1, 'Leave the weight out to take one slot.');
            END IF;
            IF timeout IS NOT NULL OR current_setting('pgslots.queue_timeout', true) <> '' THEN
                caller_timeout := pgslots._caller_timeout(timeout);
            END IF;
            IF current_setting('pgslots.admission', true) <> '' THEN
                EXIT admit WHEN pgslots._already_admitted(queue, weight);
            END IF;
        END IF;

        queue_id := CASE WHEN queue IS NOT NULL THEN pgslots._named_queue(queue)
                         WHEN pgslots._config() -> 'rules' <> '{}' OR pgslots._config() -> 'observed' <> '{}' THEN coalesce(
                             (pgslots._config() -> 'roles' -> to_regrole(quote_ident(current_user))::oid::text)::integer,
                             pgslots._inherited_queue()) END;
        IF queue_id IS NOT NULL THEN
            -- A line that is being let through after its limit was removed holds nobody up.
            keys := CASE WHEN NOT pgslots._config() -> 'rules' ? queue_id::text THEN '{}'
                         WHEN pgslots._nobody_waits(pgslots._key('gate', queue_id, 0)) THEN pgslots._take(queue_id, weight) END;
            IF keys IS NULL THEN
                IF weight > 1 THEN
                    PERFORM pgslots._check_weight_fits(queue_id, weight);
                END IF;
                EXIT admit WHEN NOT may_wait;
                arrived := clock_timestamp();
                keys := pgslots._wait(queue_id, weight, arrived, caller_timeout, for_session);
            END IF;
            IF pgslots._config() -> 'observed' <> '{}' AND keys = '{}' THEN
                keys := pgslots._observe(queue_id, weight);
            END IF;
            IF pgslots._config() -> 'rules' -> queue_id::text ? 'idle_timeout_ms' THEN
                PERFORM pgslots._apply_idle_timeout(queue_id);
            END IF;
        END IF;
        admission := set_config('pgslots.admission',
                                ARRAY[current_user::text, queue, queue_id::text, coalesce(keys, '{}')::text]::text, true);
    END;

    IF unusual THEN
        unusual := CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN pgslots._restore_timeouts() END;
    END IF;
    IF arrived IS NOT NULL THEN
        RETURN date_part('epoch', clock_timestamp() - arrived) * 1000;
    END IF;
    RETURN CASE WHEN admission IS NOT NULL OR queue_id IS NULL THEN 0 END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    IF pgslots._is_plain_call(queue, timeout, weight) THEN
        IF pgslots._let_through(pgslots._route(pgslots._config())) THEN
            RETURN 0::double precision;
        END IF;
        limit_key := pgslots._limit_key_if_no_line(pgslots._route(pgslots._config()));
        IF limit_key IS NOT NULL THEN
            BEGIN
                slot := pgslots._try_slots(pgslots._route(pgslots._config()));
                IF slot IS NOT NULL THEN
                    stamp := pgslots._announce(limit_key);
                    IF pgslots._confirm(pgslots._route(pgslots._config()), slot, limit_key, stamp) THEN
                        RETURN 0::double precision;
                    END IF;
                    RAISE SQLSTATE 'PS000';
                END IF;
            EXCEPTION WHEN SQLSTATE 'PS000' THEN
                NULL;
            END;
        END IF;
    END IF;
    RETURN pgslots._admit(queue, timeout, weight, true);
END
$body$;
CREATE OR REPLACE FUNCTION pgslots.slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    IF pgslots._is_plain_call(queue, NULL, weight) THEN
        IF pgslots._let_through(pgslots._route(pgslots._config())) THEN
            RETURN true;
        END IF;
        limit_key := pgslots._limit_key_if_no_line(pgslots._route(pgslots._config()));
        IF limit_key IS NOT NULL THEN
            BEGIN
                slot := pgslots._try_slots(pgslots._route(pgslots._config()));
                IF slot IS NOT NULL THEN
                    stamp := pgslots._announce(limit_key);
                    IF pgslots._confirm(pgslots._route(pgslots._config()), slot, limit_key, stamp) THEN
                        RETURN true;
                    END IF;
                    RAISE SQLSTATE 'PS000';
                END IF;
            EXCEPTION WHEN SQLSTATE 'PS000' THEN
                NULL;
            END;
        END IF;
    END IF;
    RETURN pgslots._admit(queue, NULL, weight, false) IS NOT NULL;
END
$body$;

-- Carrying an admission into the next transaction, whose snapshot then dates from after the wait.

-- Under slot_hold() there is nothing to carry, and its locks are not ours to release.
CREATE OR REPLACE FUNCTION pgslots._session_holds() RETURNS boolean
LANGUAGE sql STABLE
RETURN (nullif(current_setting('pgslots.admission', true), '')::text[])[5] IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots.slot_reserve(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waited    double precision := pgslots._admit(queue, timeout, weight, true);
    admission text[] := set_config('pgslots.reserved', current_setting('pgslots.admission'), false)::text[];
    key       bigint;
BEGIN
    -- Session locks count, and slot_adopt() releases each once.
    IF admission[5] IS NULL AND current_setting('pgslots.reserving', true) IS DISTINCT FROM 'on' THEN
        FOREACH key IN ARRAY admission[4]::bigint[] LOOP
            CONTINUE WHEN pg_advisory_lock_shared(key) IS NOT NULL; -- Far cheaper than a PERFORM.
        END LOOP;
        RETURN CASE WHEN set_config('pgslots.reserving', 'on', true) <> '' THEN waited END;
    END IF;
    RETURN waited;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.reserved', true), '')::text[];
    key       bigint;
    adopted   boolean := admission IS NOT NULL;
BEGIN
    IF pgslots._session_holds() THEN
        RETURN set_config('pgslots.reserved', '', false) = '';
    END IF;
    -- A rollback can bring an old value of the setting back, so the locks have the last word.
    FOREACH key IN ARRAY coalesce(admission[4]::bigint[], '{}') LOOP
        adopted := CASE WHEN adopted AND pg_try_advisory_xact_lock_shared(key) THEN pg_advisory_unlock_shared(key) ELSE false END;
    END LOOP;
    IF NOT adopted THEN
        RAISE EXCEPTION 'this session has no reserved slot' USING ERRCODE = '55000',
            HINT = 'Call pgslots.slot_reserve(), COMMIT AND CHAIN and pgslots.slot_adopt() on one connection.';
    END IF;
    RETURN concat(set_config('pgslots.admission', admission::text, true), set_config('pgslots.reserved', '', false),
                  set_config('pgslots.reserving', '', true), pgslots._apply_idle_timeout(admission[3]::integer)) <> '';
END
$$;

-- Reads the lock table, because the error that calls for this has rolled back any note of what was reserved.
CREATE OR REPLACE FUNCTION pgslots.slot_unreserve() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    released boolean := false;
BEGIN
    IF pgslots._session_holds() THEN
        RETURN false;
    END IF;
    -- A lock taken twice must be released twice.
    WHILE (SELECT bool_or(pg_advisory_unlock_shared((l.classid::bigint << 32) + l.objid::bigint))
           FROM pg_lock_status() l
           WHERE l.pid = pg_backend_pid() AND l.locktype = 'advisory' AND l.objsubid = 1 AND l.mode = 'ShareLock'
             AND l.classid::bigint >> 16 = x'7073'::integer
             AND l.classid::bigint >> 12 <> pgslots._key('consumer', 0, 0) >> 44) LOOP
        released := true;
    END LOOP;
    PERFORM set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true);
    RETURN released;
END
$$;

-- An admission that lasts across transactions, until it is released. It makes pgslots.admission a setting of the
-- session, with three more elements: idle_in_transaction_session_timeout as it was, the same as the queue has made it,
-- and the key of a trace.

-- Returns the milliseconds waited, or NULL when the queue asks nothing of the caller and there is nothing to release.
CREATE OR REPLACE FUNCTION pgslots.slot_hold(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual     text := current_setting('idle_in_transaction_session_timeout');
    waited    double precision := pgslots._admit(queue, timeout, weight, true, true);
    admission text[] := current_setting('pgslots.admission')::text[];
    trace     bigint;
    key       bigint;
BEGIN
    IF admission[4] = '{}' THEN
        RETURN NULL;
    ELSIF admission[5] IS NULL THEN
        -- The wait's own trace would end with this transaction, before the next head has looked for it.
        trace := CASE WHEN waited > 0 THEN pgslots._trace((admission[4]::bigint[])[1], pgslots._tick()) END;
        FOREACH key IN ARRAY admission[4]::bigint[] || trace LOOP
            -- Far cheaper than a PERFORM. The next head may be probing the trace, which is not worth a wait.
            CONTINUE WHEN CASE WHEN key = trace THEN pg_try_advisory_lock_shared(key) ELSE pg_advisory_lock_shared(key) IS NOT NULL END;
        END LOOP;
        admission := admission || ARRAY[usual, current_setting('idle_in_transaction_session_timeout'), trace::text];
        RETURN CASE WHEN set_config('pgslots.admission', admission::text, false) <> ''
                         AND (admission[6] = usual OR set_config('idle_in_transaction_session_timeout', admission[6], false) <> '')
                    THEN waited END;
    END IF;
    RETURN waited;
END
$$;

-- Safe to repeat, and after any error. It hides the warning for a lock that the session has dropped by itself.
CREATE OR REPLACE FUNCTION pgslots.slot_release() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.admission', true), '')::text[];
    key       bigint;
    released  boolean := false;
BEGIN
    IF admission[5] IS NULL THEN
        -- A rollback or a RESET ALL has taken the note away, and left the locks.
        RETURN pgslots.slot_unreserve();
    END IF;
    FOREACH key IN ARRAY admission[4]::bigint[] || admission[7]::bigint LOOP
        released := pg_advisory_unlock_shared(key) IS TRUE OR released;
    END LOOP;
    IF admission[5] <> admission[6] AND admission[6] = current_setting('idle_in_transaction_session_timeout') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', admission[5], false);
    END IF;
    RETURN set_config('pgslots.admission', '', false) = '' AND released;
END
$$;

-- One admission for work that spreads over several connections.

-- Raises the transaction's weight towards up_to with the slots that are free, never waiting or passing a waiter.
-- Returns the weight now held, or NULL if it was admitted under no limit.
CREATE OR REPLACE FUNCTION pgslots.slot_widen(up_to integer) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission text[] := nullif(current_setting('pgslots.admission', true), '')::text[];
    keys      bigint[] := admission[4]::bigint[];
    taken     bigint[];
BEGIN
    IF keys = '{}' THEN
        RETURN NULL;
    ELSIF keys IS NULL THEN
        RAISE EXCEPTION 'this transaction has not been admitted' USING ERRCODE = '55000', HINT = 'Call slot_acquire() first.';
    END IF;
    IF (up_to BETWEEN 1 AND 10000) IS NOT TRUE THEN
        PERFORM pgslots._check_range('up_to', up_to, 1, 'Give the most weight that the work can use.');
    END IF;
    IF admission[5] IS NOT NULL THEN
        -- Behind the proxy, each further connection would queue for a slot of its own.
        RETURN greatest(cardinality(keys) - 2, 1);
    ELSIF cardinality(keys) = 2 THEN
        PERFORM pgslots._observe(admission[3]::integer, up_to);
        RETURN up_to;
    END IF;
    WHILE cardinality(keys) - 2 < up_to AND pgslots._nobody_waits(pgslots._key('gate', admission[3]::integer, 0)) LOOP
        taken := pgslots._take(admission[3]::integer, 1, keys);
        EXIT WHEN taken[1] IS NULL;
        keys := taken[1] || keys;
    END LOOP;
    admission[4] := keys::text;
    RETURN CASE WHEN set_config('pgslots.admission', admission::text, true) <> '' THEN cardinality(keys) - 2 END;
END
$$;

-- Shows this transaction among the lanes of another session's ticket, and lets its own calls for that queue through.
CREATE OR REPLACE FUNCTION pgslots.slot_share(leader_pid integer, queue text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (leader_pid > 0) IS NOT TRUE THEN
        RAISE EXCEPTION 'leader_pid must be a process id, not %', coalesce(leader_pid::text, 'NULL')
            USING ERRCODE = '22023', HINT = 'Give the pg_backend_pid() of the session that holds the slots.';
    ELSIF current_setting('pgslots.admission', true) <> '' THEN
        RAISE EXCEPTION 'this transaction has an admission of its own'
            USING ERRCODE = '25Q02', HINT = 'Call pgslots.slot_share() instead of slot_acquire(), not after it.';
    END IF;
    RETURN set_config('pgslots.admission', ARRAY[current_user::text, queue, NULL, '{}']::text, true) IS NOT NULL
       AND pg_try_advisory_xact_lock_shared(pgslots._key('lane', 0, leader_pid));
END
$$;

-- What every administrative function shares: _begin_change(), its own writes, then _publish().

CREATE OR REPLACE FUNCTION pgslots._lock_config() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- One writer at a time. Readers, pg_dump among them, are not held up.
    LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
    PERFORM set_config('pgslots.changing', 'on', true);
    -- Under REPEATABLE READ this fails if another change has committed unseen, rather than publish without it.
    UPDATE pgslots._settings SET enabled = enabled;
END
$$;

-- Brings the rows up to date with roles that were dropped, renamed or restored.
CREATE OR REPLACE FUNCTION pgslots._follow_roles() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    server bigint := (pg_control_system()).system_identifier;
BEGIN
    DELETE FROM pgslots._queue_role m
    WHERE NOT m.valid OR m.role::oid <> 0 AND NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = m.role::oid);

    UPDATE pgslots._queue_role m SET seen_oid = r.oid, seen_name = r.rolname, seen_on_server = server
    FROM pg_roles r
    WHERE r.oid = m.role::oid AND (m.seen_oid, m.seen_name, m.seen_on_server) <> (r.oid, r.rolname::text, server);

    -- One rename can free the name that another is waiting for.
    LOOP
        UPDATE pgslots._queue q SET name = m.seen_name
        FROM pgslots._queue_role m
        WHERE m.queue_id = q.id AND m.relation = 'owns'
          AND NOT EXISTS (SELECT FROM pgslots._queue other WHERE other.name = m.seen_name);
        EXIT WHEN NOT FOUND;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._begin_change() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A restore without privileges leaves every function executable by everyone.
    IF (SELECT proacl IS NULL FROM pg_proc WHERE oid = 'pgslots._begin_change'::regproc)
            AND NOT pg_has_role(session_user, current_user, 'MEMBER') THEN
        RAISE EXCEPTION 'pgslots was restored without its privileges, so only role "%" may change limits', current_user
            USING ERRCODE = '42501', HINT = 'Run "pgslots migrate" as that role.';
    END IF;
    PERFORM pgslots._lock_config();
    INSERT INTO pgslots._settings DEFAULT VALUES ON CONFLICT DO NOTHING;
    PERFORM pgslots._follow_roles();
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
    role_id oid := (SELECT r.oid FROM pg_roles r WHERE r.rolname = role);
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
    queue_id integer := (SELECT q.id FROM pgslots._queue q WHERE q.name = queue);
BEGIN
    PERFORM pgslots._check_given('queue', queue);
    IF queue_id IS NULL THEN
        PERFORM pgslots._raise_no_queue(queue);
    END IF;
    RETURN queue_id;
END
$$;

-- A waiter occupies a connection, so an unbounded line can lock every other role out of the server.
CREATE OR REPLACE FUNCTION pgslots._warn_if_unbounded(target_id integer) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue pgslots._queue;
BEGIN
    SELECT * INTO queue FROM pgslots._queue q WHERE q.id = target_id;
    IF coalesce(queue.paused = 'wait', queue.active_limit >= 0 AND NOT queue.observe) AND queue.max_waiting < 0 AND (
        WITH RECURSIVE users AS (
            SELECT m.role::oid AS id FROM pgslots._queue_role m WHERE m.queue_id = target_id
            UNION
            SELECT m.member FROM pg_auth_members m JOIN users u ON u.id = m.roleid
            WHERE NOT to_jsonb(m) @> '{"inherit_option": false, "set_option": false}'
        )
        -- A group with no login yet counts as unbounded, and so does PUBLIC.
        SELECT count(*) > 0 AND coalesce(
            bool_or(u.id = 0 OR r.rolconnlimit < 0 OR r.rolsuper) FILTER (WHERE u.id = 0 OR r.rolcanlogin), true)
        FROM users u LEFT JOIN pg_roles r ON r.oid = u.id
    ) THEN
        RAISE WARNING 'nothing bounds the waiters of queue "%", and each occupies one of the server''s % connections',
                queue.name, current_setting('max_connections')
            USING ERRCODE = '01Q01', HINT = 'Set max_waiting on the queue, or a CONNECTION LIMIT on each role that logs in to use it.';
    END IF;
END
$$;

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

-- Who holds and who waits, decoded from the lock table. It all runs with the reader's own rights.

-- A function, because a view that named the system views' columns could stop pg_upgrade.
CREATE OR REPLACE FUNCTION pgslots._tickets()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    -- pg_stat_activity is otherwise frozen for the reader's transaction, while locks are always current.
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.*, (l.classid::bigint << 32) + l.objid::bigint AS key FROM pg_lock_status() l
        WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.classid::bigint >> 16 = x'7073'::integer
              AND l.database = pgslots._database_oid()
           OR l.locktype = 'transactionid' AND l.pid IS NULL
    ), decoded AS (
        SELECT l.*, (pgslots._kinds())[(l.key >> 44) & 15] AS kind, ((l.key >> 16) & 268435455)::integer AS queue_id,
               (l.key & 65535)::integer AS number, to_timestamp((l.key & 17592186044415) / 1000.0) AS stamp
        FROM locks l
    ), sessions AS (
        SELECT d.pid,
               max(d.queue_id) FILTER (WHERE d.kind IN ('gate', 'limit', 'observed')) AS queue_id,
               greatest(count(DISTINCT d.number) FILTER (WHERE d.kind = 'slot' AND d.granted)::integer,
                        max(d.number) FILTER (WHERE d.kind = 'observed')) AS slots,
               bool_or(d.kind = 'observed') AS observed,
               max(d.number) FILTER (WHERE d.kind = 'weight') AS asked,
               max(d.stamp) FILTER (WHERE d.kind = 'arrived') AS arrived,
               min(d.stamp) FILTER (WHERE d.kind = 'admitted') AS admitted,
               bool_or(d.granted) FILTER (WHERE d.kind = 'gate' AND d.mode = 'ExclusiveLock') AS is_head,
               max(d.waitstart) FILTER (WHERE d.kind = 'gate') AS blocked_since,
               array_agg(d.transactionid) FILTER (WHERE d.locktype = 'transactionid') AS prepared_xids
        FROM decoded d GROUP BY d.pid, d.virtualtransaction
    ), tickets AS (
        -- Slots without the admission's stamp are an attempt that may yet be undone.
        SELECT s.*, s.admitted IS NOT NULL AS active FROM sessions s
        WHERE s.queue_id IS NOT NULL
          AND CASE WHEN s.admitted IS NOT NULL THEN s.slots > 0 ELSE s.is_head IS NOT NULL AND s.arrived IS NOT NULL END
    )
    SELECT t.queue_id, t.pid,
           coalesce(a.usename, (SELECT p.owner FROM pg_prepared_xacts p WHERE p.transaction = ANY (t.prepared_xids)))::text,
           CASE WHEN t.active THEN 'active' ELSE 'waiting' END,
           CASE WHEN NOT t.active THEN row_number() OVER (
               PARTITION BY t.queue_id, t.active ORDER BY t.is_head DESC, t.blocked_since, t.arrived, t.pid)::integer END,
           CASE WHEN t.active THEN t.slots ELSE coalesce(t.asked, 1) END,
           -- backend_start is NULL exactly where pg_stat_activity hides a session's details from the reader.
           CASE WHEN a.backend_start IS NOT NULL OR pg_has_role('pg_read_all_stats', 'USAGE')
                THEN coalesce(t.admitted, t.arrived) END,
           CASE WHEN a.state IS NOT NULL THEN t.active AND a.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE END,
           CASE WHEN t.active AND a.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE
                THEN greatest(a.state_change, l.changed) END,
           a.application_name,
           CASE WHEN a.backend_start IS NOT NULL THEN a.query END,
           coalesce(l.pids, '{}'),
           coalesce(t.observed AND sum(t.slots) OVER (PARTITION BY t.queue_id ORDER BY t.admitted, t.pid)
               > nullif((pgslots._config() -> 'queues' -> t.queue_id::text -> 'active_limit')::integer, -1), false)
    FROM tickets t LEFT JOIN pg_stat_activity a ON a.pid = t.pid
    LEFT JOIN (SELECT d.key & 4294967295 AS leader, array_agg(d.pid ORDER BY d.pid) AS pids,
                      bool_or(b.state = 'active') AS working, max(b.state_change) AS changed
               FROM decoded d LEFT JOIN pg_stat_activity b ON b.pid = d.pid WHERE d.kind = 'lane' GROUP BY 1) l ON l.leader = t.pid;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._role_names(roles text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(SELECT coalesce(r.rolname, 'public')::text
                 FROM unnest(roles::oid[]) id LEFT JOIN pg_roles r ON r.oid = id
                 WHERE id = 0 OR r.oid IS NOT NULL ORDER BY 1);
END
$$;

CREATE OR REPLACE VIEW pgslots.tickets AS
SELECT pgslots._queue_name(t.queue_id) AS queue, t.pid, t.role, t.state, t."position", t.weight, t.since,
       t.idle, t.idle_since, t.application_name, t.query, t.lanes, t.would_wait
FROM pgslots._tickets() t
WHERE pgslots._config() -> 'queues' ? t.queue_id::text
ORDER BY 1, t.state, t."position", t.since, t.pid;

CREATE OR REPLACE VIEW pgslots.queues AS
SELECT pgslots._queue_name(q.key::integer) AS queue,
       (q.value -> 'active_limit')::integer AS active_limit,
       coalesce(t.active, 0) AS active,
       coalesce(t.waiting, 0) AS waiting,
       CASE WHEN t.hidden THEN NULL ELSE coalesce(t.idle, 0) END AS idle_holders,
       CASE WHEN NOT t.hidden THEN t.waiting_since END AS waiting_since,
       (q.value -> 'queue_timeout_ms')::integer * interval '1 ms' AS queue_timeout,
       (q.value -> 'max_waiting')::integer AS max_waiting,
       (q.value -> 'idle_timeout_ms')::integer * interval '1 ms' AS idle_timeout,
       pgslots._role_names(q.value ->> 'bound') AS roles,
       pgslots._role_names(q.value ->> 'granted') AS granted_to,
       (pgslots._role_names('{' || (q.value ->> 'owner') || '}'))[1] AS own_role,
       (q.value -> 'observe')::boolean AS observe,
       coalesce(t.would_wait, 0) AS would_wait,
       q.value ->> 'paused' IS NOT NULL AS paused,
       q.value ->> 'paused' IS NOT DISTINCT FROM 'reject' AS rejecting
FROM jsonb_each(pgslots._config() -> 'queues') q
LEFT JOIN (
    SELECT queue_id,
           sum(weight) FILTER (WHERE state = 'active')::integer AS active,
           count(*) FILTER (WHERE state = 'waiting')::integer AS waiting,
           count(*) FILTER (WHERE idle)::integer AS idle,
           count(*) FILTER (WHERE would_wait)::integer AS would_wait,
           min(since) FILTER (WHERE state = 'waiting') AS waiting_since,
           bool_or(since IS NULL) AS hidden
    FROM pgslots._tickets() GROUP BY queue_id
) t ON t.queue_id = q.key::integer
ORDER BY 1;

-- Transactions of a limited role that hold no slot. It runs with the reader's own rights.

CREATE OR REPLACE FUNCTION pgslots._bypassers()
RETURNS TABLE (queue text, pid integer, role text, since timestamptz, idle boolean, application_name text, query text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
DECLARE
    earlier  jsonb;
    ticketed integer[];
BEGIN
    -- Locks and activity cannot be read at one instant. A statement that ran both before and after the locks were
    -- read, and had none, is no transaction caught as it began or ended.
    PERFORM pg_stat_clear_snapshot();
    SELECT jsonb_object_agg(a.pid, extract(epoch FROM a.query_start)) INTO earlier
    FROM pg_stat_activity a WHERE a.datname = current_database() AND a.xact_start IS NOT NULL;
    ticketed := ARRAY(SELECT p FROM pgslots._tickets() t, unnest(t.pid || t.lanes) p WHERE p IS NOT NULL);
    PERFORM pg_stat_clear_snapshot();

    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT a.* FROM pg_stat_activity a
        WHERE a.datname = current_database() AND a.backend_type = 'client backend' AND a.xact_start IS NOT NULL
          AND earlier -> a.pid::text = to_jsonb(extract(epoch FROM a.query_start))
          AND a.pid <> pg_backend_pid() AND a.pid <> ALL (ticketed)
          -- About to acquire, or letting go.
          AND a.query !~* '^\s*((begin|start\s+transaction|set|commit|end|rollback)\M[^;]*(;\s*|$))*$'
          AND NOT (a.query ~* '\mprepare_wait\M' OR a.state = 'active' AND a.query ~* '\mslot_[a-z_]+\s*\(')
    ), roles AS MATERIALIZED (
        SELECT s.usesysid, coalesce((pgslots._config() -> 'roles' -> s.usesysid::text)::integer,
                                    pgslots._group_queue(s.usesysid)) AS queue_id
        FROM sessions s GROUP BY s.usesysid
    )
    SELECT pgslots._queue_name(r.queue_id), s.pid, s.usename::text, s.xact_start, s.state LIKE 'idle%', s.application_name, s.query
    FROM sessions s JOIN roles r USING (usesysid)
    WHERE pgslots._config() -> 'rules' ? r.queue_id::text OR pgslots._config() -> 'observed' ? r.queue_id::text;
END
$$;

CREATE OR REPLACE VIEW pgslots.bypassers AS
SELECT b.queue, b.pid, b.role, b.since, b.idle, b.application_name, b.query FROM pgslots._bypassers() b
ORDER BY b.queue, b.since, b.pid;

-- Immutable so that it is computed once a plan; a restore makes a new table, and new plans.
CREATE OR REPLACE FUNCTION pgslots._batch_era() RETURNS integer IMMUTABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN hashtext(format('%s/%s', (pg_control_system()).system_identifier, 'pgslots._batch_message'::regclass::oid));
END
$$;

-- current_user is the owner in here.
CREATE OR REPLACE FUNCTION pgslots._batch_caller() RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none'), session_user::text);

CREATE OR REPLACE FUNCTION pgslots._batch_require(holds boolean, what text, expected text) RETURNS void
STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT holds THEN
        RAISE EXCEPTION '% must be %', what, expected USING ERRCODE = '22023', HINT = format('Give another value for %s.', what);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_find(destination text) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination;
BEGIN
    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.name = destination COLLATE "C" AND NOT d.dropped;
    IF NOT FOUND THEN
        PERFORM pgslots._check_given('destination', destination);
        RAISE EXCEPTION 'destination "%" does not exist', destination USING ERRCODE = '42704',
            HINT = 'Names are exact. Create it with pgslots.batch_set_destination(), or "pgslots batch set".';
    END IF;
    RETURN rules;
END
$$;

-- Under an older snapshot, two claims could each take the same messages.
CREATE OR REPLACE FUNCTION pgslots._batch_check_isolation() RETURNS void STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE EXCEPTION 'claims and sweeps need READ COMMITTED, and this transaction is %', upper(current_setting('transaction_isolation'))
            USING ERRCODE = '25000', HINT = 'Claim in a transaction of its own: BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
END
$$;

-- Reading new messages. These SQL functions are inlined into their callers' plans.

-- The cursor of each track that has rows, read or not, for a range of destinations. It hops through the index.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks(first_destination integer, last_destination integer)
RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track AS (
        (SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
         WHERE m.destination_id >= first_destination ORDER BY 1, 2, 3 LIMIT 1)
        UNION ALL
        SELECT next.* FROM track t, LATERAL (
            SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
            WHERE (m.destination_id, m.priority, m.era) > (t.destination_id, t.priority, t.era) ORDER BY 1, 2, 3 LIMIT 1) next
        WHERE t.destination_id <= last_destination
    )
    SELECT t.destination_id, t.priority, t.era, c.version, coalesce(c.after_xid, 0), coalesce(c.after_id, 0),
           coalesce(c.gap_xids, '{}'), coalesce(c.gap_after_ids, '{}')
    FROM track t LEFT JOIN LATERAL (
        SELECT * FROM pgslots._batch_cursor c WHERE (c.destination_id, c.priority, c.era) = (t.destination_id, t.priority, t.era)
        ORDER BY c.version DESC LIMIT 1) c ON true
    WHERE t.destination_id <= last_destination;
END;

-- What a cursor has not read: up to "most" rows from each gap, and as many from beyond it. NULL means all of them, and
-- both segments.
CREATE OR REPLACE FUNCTION pgslots._batch_unread(track pgslots._batch_cursor, most integer, only_segment integer)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id), LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (track.destination_id, track.priority, track.era, gap.xid)
          AND m.id > gap.after_id AND (only_segment IS NULL OR m.segment = only_segment)
        ORDER BY m.id LIMIT most) m
    UNION ALL
    (SELECT * FROM pgslots._batch_message m
     WHERE (m.destination_id, m.priority, m.era) = (track.destination_id, track.priority, track.era)
       AND (m.xid, m.id) > (track.after_xid, track.after_id) AND (only_segment IS NULL OR m.segment = only_segment)
     ORDER BY m.xid, m.id LIMIT most);
END;

CREATE OR REPLACE FUNCTION pgslots._batch_run_messages(destination integer, runs pgslots._batch_run[])
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM unnest(runs) run, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (destination, run.priority, run.era, run.xid)
          AND m.id BETWEEN run.first_id AND run.last_id
        ORDER BY m.id) m;
END;

-- Everything that waits for a destination, new or returned.
CREATE OR REPLACE FUNCTION pgslots._batch_backlog(destination integer)
RETURNS TABLE (priority integer, enqueued_at timestamptz, bytes integer, returned boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.priority, m.enqueued_at, octet_length(m.payload), false
    FROM pgslots._batch_tracks(destination, destination) t, pgslots._batch_unread(t, NULL, NULL) m
    UNION ALL
    SELECT r.priority, r.enqueued_at, octet_length(r.payload), true
    FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL;
END;

-- Takes a track's next messages, as many as fit, and moves its cursor. With must_take, the first fits whatever its size.
-- "blocked" says that one was left behind for lack of bytes. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_advance(
    track pgslots._batch_cursor, batch bigint, room_count integer, room_bytes bigint, must_take boolean,
    OUT runs pgslots._batch_run[], OUT taken integer, OUT taken_bytes bigint, OUT blocked boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    seen    pg_snapshot;
    open    bigint[];
    last    pgslots._batch_run;
    moved   pgslots._batch_cursor := track;
BEGIN
    -- One statement, so that the snapshot noted is the one that the rows were read with.
    SELECT pg_current_snapshot(),
           array_agg((g.xid, g.first_id, g.last_id, track.priority, track.era)::pgslots._batch_run ORDER BY g.xid) FILTER (WHERE g.fits),
           coalesce(sum(g.messages) FILTER (WHERE g.fits), 0), coalesce(sum(g.bytes) FILTER (WHERE g.fits), 0), bool_or(NOT g.fits)
    INTO seen, runs, taken, taken_bytes, blocked
    FROM (
        SELECT m.xid, m.fits, min(m.id) AS first_id, max(m.id) AS last_id, count(*) AS messages, sum(m.bytes) AS bytes
        FROM (
            SELECT m.*, sum(m.bytes) OVER earlier <= room_bytes OR must_take AND row_number() OVER earlier = 1 AS fits
            FROM (SELECT u.xid, u.id, octet_length(u.payload) AS bytes FROM pgslots._batch_unread(track, room_count, NULL) u
                  ORDER BY 1, 2 LIMIT room_count) m
            WINDOW earlier AS (ORDER BY m.xid, m.id ROWS UNBOUNDED PRECEDING)
        ) m GROUP BY m.xid, m.fits
    ) g;
    IF runs IS NULL THEN
        RETURN;
    END IF;

    last := runs[cardinality(runs)];
    IF (last.xid, last.last_id) > (track.after_xid, track.after_id) THEN
        moved.after_xid := last.xid;
        moved.after_id := last.last_id;
    END IF;
    -- Our own transaction may enqueue more, so it counts as open, and it can be ahead of others that the snapshot does not
    -- list yet. Those of another era have all ended.
    IF track.era = pgslots._batch_era() THEN
        open := ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(seen) x
                      UNION SELECT generate_series(pg_snapshot_xmax(seen)::text::bigint, last.xid)
                      UNION SELECT pg_current_xact_id()::text::bigint);
    END IF;
    -- A gap stays while its transaction is open, or has rows that we did not reach.
    SELECT coalesce(array_agg(gap.xid ORDER BY gap.xid), '{}'),
           coalesce(array_agg(coalesce((SELECT r.last_id FROM unnest(runs) r WHERE r.xid = gap.xid), gap.after_id) ORDER BY gap.xid), '{}')
    INTO moved.gap_xids, moved.gap_after_ids
    FROM (SELECT * FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id)
          WHERE gap.xid >= last.xid OR gap.xid = ANY (open)
          UNION ALL
          SELECT x, CASE WHEN x = track.after_xid THEN track.after_id ELSE 0 END FROM unnest(open) x
          WHERE x >= track.after_xid AND x < last.xid) gap;

    moved.version := batch;
    IF track.version IS NULL THEN
        INSERT INTO pgslots._batch_cursor SELECT moved.*;
    ELSE
        UPDATE pgslots._batch_cursor c
        SET version = greatest(batch, track.version + 1), after_xid = moved.after_xid, after_id = moved.after_id,
            gap_xids = moved.gap_xids, gap_after_ids = moved.gap_after_ids
        WHERE (c.destination_id, c.priority, c.era, c.version) = (track.destination_id, track.priority, track.era, track.version);
    END IF;
END
$$;

-- Administration of destinations and dead letters.

CREATE OR REPLACE FUNCTION pgslots.batch_set_destination(
    name text, max_count integer DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_age interval DEFAULT NULL,
    urgent_priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL, max_backlog integer DEFAULT NULL,
    retry_delay interval DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
BEGIN
    PERFORM pgslots._check_given('name', name),
            pgslots._batch_require(octet_length(name) BETWEEN 1 AND 63, 'name', '1 to 63 bytes long'),
            pgslots._batch_require(max_count > 0, 'max_count', 'at least 1'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'),
            pgslots._batch_require(max_age BETWEEN '0' AND '100 years', 'max_age', 'between 0 and 100 years'),
            pgslots._batch_require(urgent_priority > 0, 'urgent_priority', 'at least 1, since 0 is never urgent'),
            pgslots._batch_require(max_attempts > 0, 'max_attempts', 'at least 1'),
            pgslots._batch_require(max_backlog BETWEEN -1 AND 1000000, 'max_backlog', 'at most 1000000, or -1 for no bound'),
            pgslots._batch_require(retry_delay BETWEEN '1 ms' AND '1 hour', 'retry_delay', 'between 1 ms and 1 hour');
    INSERT INTO pgslots._batch_destination (name) VALUES (name) ON CONFLICT DO NOTHING;
    UPDATE pgslots._batch_destination d SET
        max_count = coalesce(max_count, d.max_count), max_bytes = coalesce(max_bytes, d.max_bytes),
        max_age = coalesce(max_age, d.max_age), urgent_priority = coalesce(urgent_priority, d.urgent_priority),
        max_attempts = coalesce(max_attempts, d.max_attempts), max_backlog = coalesce(max_backlog, d.max_backlog),
        retry_delay = coalesce(retry_delay, d.retry_delay), dropped = false
    WHERE d.name = name COLLATE "C";
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_drop_destination(name text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    IF EXISTS (SELECT FROM pgslots._batch_backlog(target))
            OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.destination_id = target)
            OR EXISTS (SELECT FROM pgslots._batch_dead m WHERE m.destination_id = target) THEN
        RAISE EXCEPTION 'destination "%" still has messages', name
            USING ERRCODE = '55006', HINT = 'Work its backlog, and replay or discard its dead letters.';
    END IF;
    UPDATE pgslots._batch_destination d SET dropped = true WHERE d.id = target;
    RETURN name;
END
$$;

-- Both take all of a destination's dead letters unless ids are given, and return how many there were.

CREATE OR REPLACE FUNCTION pgslots.batch_replay(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target   integer := (pgslots._batch_find(destination)).id;
    replayed bigint;
BEGIN
    WITH revived AS (
        DELETE FROM pgslots._batch_dead m
        WHERE m.destination_id = target AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids))) RETURNING m.*
    )
    -- A cohort of their own, in case they fail again.
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, cohort, payload)
    SELECT m.id, target, m.priority, m.enqueued_at, now(), min(m.id) OVER (), m.payload FROM revived m;
    GET DIAGNOSTICS replayed = ROW_COUNT;
    RETURN replayed;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_discard(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target    integer := (pgslots._batch_find(destination)).id;
    discarded bigint;
BEGIN
    DELETE FROM pgslots._batch_dead m
    WHERE m.destination_id = target AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids)));
    GET DIAGNOSTICS discarded = ROW_COUNT;
    RETURN discarded;
END
$$;

-- Producers. An enqueue inserts rows and updates none, so producers never wait for each other.

-- Counting takes time, so a session remembers its last count. The ids handed out since then bound the backlog's growth.
CREATE OR REPLACE FUNCTION pgslots._batch_check_backlog(rules pgslots._batch_destination, adding integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    setting text := 'pgslots.backlog_' || rules.id;
    last_id bigint := coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0);
    -- {backlog, last id, time in seconds}. Messages also come back from consumers, so it is not trusted for long.
    counted bigint[] := nullif(current_setting(setting, true), '')::bigint[];
    second  bigint := date_part('epoch', clock_timestamp())::bigint;
    backlog bigint;
BEGIN
    IF counted[1] + last_id - counted[2] + adding <= rules.max_backlog AND second - counted[3] < 5 THEN
        RETURN;
    END IF;
    SELECT count(*) INTO backlog FROM (SELECT FROM pgslots._batch_backlog(rules.id) LIMIT rules.max_backlog) waiting;
    IF backlog + adding > rules.max_backlog THEN
        RAISE EXCEPTION 'destination "%" is full: % more on a backlog of % would pass its max_backlog of %',
                rules.name, adding, backlog, rules.max_backlog
            USING ERRCODE = '55Q11', HINT = 'Try again later, add consumers, or raise max_backlog.';
    END IF;
    PERFORM set_config(setting, ARRAY[backlog, last_id, second]::text, false);
END
$$;

-- Returns the id of the last message.
CREATE OR REPLACE FUNCTION pgslots._batch_insert(destination text, payloads text[], new_priority integer) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules    pgslots._batch_destination := pgslots._batch_find(destination);
    own_xid  bigint;
    writable smallint := coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::smallint;
    refused  record;
BEGIN
    SELECT p.place, octet_length(p.payload) AS bytes INTO refused FROM unnest(payloads) WITH ORDINALITY p (payload, place)
    WHERE (octet_length(p.payload) <= rules.max_bytes) IS NOT TRUE LIMIT 1;
    IF FOUND THEN
        PERFORM pgslots._check_given(format('payload %s', refused.place), refused.bytes);
        RAISE EXCEPTION 'payload % is % bytes, above the max_bytes of % of destination "%"',
                refused.place, refused.bytes, rules.max_bytes, rules.name
            USING ERRCODE = '54Q01', HINT = 'Split the payload, or raise max_bytes.';
    ELSIF cardinality(payloads) = 0 THEN
        RETURN NULL;
    ELSIF rules.max_backlog >= 0 THEN
        PERFORM pgslots._batch_check_backlog(rules, cardinality(payloads));
    END IF;

    own_xid := pg_current_xact_id()::text::bigint;
    INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
    SELECT own_xid, nextval('pgslots._batch_message_id'), clock_timestamp(), rules.id, coalesce(new_priority, 0),
           pgslots._batch_era(), writable, p.payload
    FROM unnest(payloads) p (payload);
    -- Only then, because transactions that notify commit one at a time.
    IF new_priority >= rules.urgent_priority THEN
        NOTIFY pgslots_batch;
    END IF;
    RETURN currval('pgslots._batch_message_id');
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue(destination text, payload text, priority integer DEFAULT 0) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._batch_insert(destination, ARRAY[payload], priority);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue_many(destination text, payloads text[], priority integer DEFAULT 0) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('payloads', payloads), pgslots._batch_insert(destination, payloads, priority);
    RETURN cardinality(payloads);
END
$$;

-- How a batch ends. Whoever deletes its lease decides, so an acknowledgement and a takeover cannot both succeed.

CREATE OR REPLACE FUNCTION pgslots._batch_raise_lost(batch bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._check_given('batch_id', batch);
    IF EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.id = batch AND l.role <> pgslots._batch_caller()) THEN
        RAISE EXCEPTION 'batch % was claimed by another role', batch
            USING ERRCODE = '42501', HINT = 'Settle a batch as the role that claimed it.';
    END IF;
    RAISE EXCEPTION 'batch % is no longer held: it was settled, or taken from its consumer', batch
        USING ERRCODE = '55Q10', HINT = 'Roll its work back. Call batch_heartbeat() before the lease runs out.';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_end_lease(batch bigint) RETURNS pgslots._batch_lease LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch AND l.role = pgslots._batch_caller() RETURNING l.* INTO ended;
    IF NOT FOUND THEN
        PERFORM pgslots._batch_raise_lost(batch);
    END IF;
    RETURN ended;
END
$$;

-- Gives an ended lease's new messages rows of their own, which still name the batch.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_runs(ended pgslots._batch_lease) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copied integer;
BEGIN
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, batch_id, payload)
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, now(), ended.id, m.payload
    FROM pgslots._batch_run_messages(ended.destination_id, ended.runs) m;
    SELECT count(*) INTO copied FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    IF copied <> ended.messages THEN
        RAISE EXCEPTION 'only % of the % messages of batch % are visible to this transaction', copied, ended.messages, ended.id
            USING ERRCODE = '40001', HINT = 'Try again in a new transaction.';
    END IF;
END
$$;

-- Returns whatever still names the batch, spending no attempt.
CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(batch bigint, due timestamptz) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due WHERE r.batch_id = batch;
END
$$;

-- Counts a failure against the named messages, or against them all. Those that failed alone or by name get a strike, and
-- die at max_attempts of them; the others are split in two. Without a time that is given, they wait longer each time.
CREATE OR REPLACE FUNCTION pgslots._batch_blame(ended pgslots._batch_lease, named bigint[], cause text, due timestamptz)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules  pgslots._batch_destination;
    strike integer := (named IS NOT NULL OR ended.messages = 1)::integer;
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
BEGIN
    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.id = ended.destination_id;
    WITH died AS (
        DELETE FROM pgslots._batch_retry r
        WHERE r.batch_id = ended.id AND strike = 1 AND r.strikes + 1 >= rules.max_attempts
          AND (named IS NULL OR r.id IN (SELECT unnest(named)))
        RETURNING r.*
    )
    INSERT INTO pgslots._batch_dead
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, failed, m.attempts + 1, left(cause, 4000), m.payload FROM died m;

    -- A cohort is numbered by its first message.
    UPDATE pgslots._batch_retry r SET
        batch_id = NULL, attempts = r.attempts + 1, strikes = r.strikes + strike, cohort = s.cohort,
        due_at = coalesce(due, failed + jitter * least(interval '1 hour', rules.retry_delay * (s.splits / 4.0 + 2 ^ least(s.strikes - 1, 22))))
    FROM (SELECT h.id, min(h.id) OVER part AS cohort, max(h.strikes + strike) OVER part AS strikes,
                 max(h.attempts - h.strikes + 1 - strike) OVER part AS splits
          FROM (SELECT b.id, b.attempts, b.strikes, CASE WHEN strike = 1 THEN b.id ELSE ntile(2) OVER (ORDER BY b.id) END AS half
                FROM pgslots._batch_retry b WHERE b.batch_id = ended.id AND (named IS NULL OR b.id IN (SELECT unnest(named)))) h
          WINDOW part AS (PARTITION BY h.half)) s
    WHERE r.id = s.id AND r.batch_id = ended.id;
END
$$;

-- Takes a batch from a consumer that has died or moved on. Once, that may be bad luck, and the messages stay together.
-- Twice, one of them may be what kills it.
CREATE OR REPLACE FUNCTION pgslots._batch_recover(batch bigint, due timestamptz) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ended pgslots._batch_lease;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch RETURNING l.* INTO ended;
    PERFORM pgslots._batch_copy_runs(ended);
    IF EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.attempts > 0) THEN
        PERFORM pgslots._batch_blame(ended, NULL, format('consumer "%s" did not finish its batch', ended.consumer), due);
    ELSE
        UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due, attempts = 1, strikes = (ended.messages = 1)::integer
        WHERE r.batch_id = batch;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_ack(batch_id bigint) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_fail(batch_id bigint, error text DEFAULT NULL, message_ids bigint[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended    pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
    stranger bigint[];
BEGIN
    PERFORM pgslots._batch_copy_runs(ended);
    stranger := ARRAY(SELECT unnest(message_ids) EXCEPT SELECT r.id FROM pgslots._batch_retry r WHERE r.batch_id = ended.id);
    PERFORM pgslots._batch_require(stranger = '{}', 'message_ids', format('messages of batch %s, which %s is not', ended.id, stranger[1]));
    PERFORM pgslots._batch_blame(ended, nullif(message_ids, '{}'), error, NULL);
    PERFORM pgslots._batch_hand_back(ended.id, clock_timestamp());
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_release(batch_id bigint, delay interval DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    PERFORM pgslots._batch_require(delay BETWEEN '0' AND '100 years', 'delay', 'between 0 and 100 years');
    PERFORM pgslots._batch_copy_runs(ended);
    PERFORM pgslots._batch_hand_back(ended.id, clock_timestamp() + coalesce(delay, '0'));
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_heartbeat(batch_id bigint) RETURNS timestamptz LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    holder  text;
    expires timestamptz;
BEGIN
    UPDATE pgslots._batch_lease l SET expires_at = clock_timestamp() + l.lease
    WHERE l.id = batch_id AND l.role = pgslots._batch_caller() RETURNING l.consumer, l.expires_at INTO holder, expires;
    IF NOT FOUND THEN
        PERFORM pgslots._batch_raise_lost(batch_id);
    END IF;
    UPDATE pgslots._batch_consumer c SET alive_until = expires WHERE c.role = pgslots._batch_caller() AND c.name = holder;
    RETURN expires;
END
$$;

-- Consumers. A registered one holds a session lock, and its session notes that in the setting pgslots.consumers.

CREATE OR REPLACE FUNCTION pgslots._batch_own_registrations() RETURNS jsonb
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.consumers', true), ''), '{}')::jsonb;

-- The note matters because a session's own lock probes as free.
CREATE OR REPLACE FUNCTION pgslots._batch_disconnected(consumer text, registration bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN registration IS NULL OR (pgslots._batch_own_registrations() -> consumer)::bigint = registration THEN false
            ELSE pgslots._nobody_waits(pgslots._key('consumer', 0, registration)) END;

CREATE OR REPLACE FUNCTION pgslots._batch_check_destinations(accepted text[]) RETURNS void STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgslots._batch_require(accepted <> '{}', 'destinations', 'NULL for all of them, or at least one');
    -- A dropped one passes, or its consumers would stop serving their other destinations.
    PERFORM pgslots._batch_find(destination) FROM unnest(accepted) destination
    WHERE (SELECT d.id FROM pgslots._batch_destination d WHERE d.name = destination COLLATE "C") IS NULL;
END
$$;

-- Records that the consumer is alive. Most calls write nothing.
CREATE OR REPLACE FUNCTION pgslots._batch_note_consumer(consumer text, accepted text[], lease interval)
RETURNS pgslots._batch_consumer LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known pgslots._batch_consumer;
    noted pgslots._batch_consumer;
BEGIN
    SELECT * INTO known FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    noted := ROW(pgslots._batch_caller(), consumer,
                 coalesce((pgslots._batch_own_registrations() -> consumer)::bigint,
                          CASE WHEN NOT pgslots._batch_disconnected(consumer, known.registration) THEN known.registration END),
                 accepted, clock_timestamp() + lease);
    -- A claim narrows a registration for that claim only.
    IF known.registration = noted.registration THEN
        noted.destinations := known.destinations;
        IF accepted IS NOT NULL AND accepted IS DISTINCT FROM known.destinations THEN
            PERFORM pgslots._batch_check_destinations(accepted), pgslots._batch_require(accepted <@ known.destinations,
                'destinations', format('among those that consumer "%s" registered for', consumer));
        END IF;
    END IF;
    IF known.alive_until BETWEEN noted.alive_until - lease / 4 AND noted.alive_until
            AND (known.registration, known.destinations) IS NOT DISTINCT FROM (noted.registration, noted.destinations) THEN
        RETURN known;
    END IF;
    PERFORM pgslots._check_given('consumer', consumer),
            pgslots._batch_require(octet_length(consumer) BETWEEN 1 AND 200, 'consumer', '1 to 200 bytes long'),
            pgslots._batch_check_destinations(accepted);
    INSERT INTO pgslots._batch_consumer SELECT noted.* ON CONFLICT (role, name) DO UPDATE
    SET registration = excluded.registration, destinations = excluded.destinations, alive_until = excluded.alive_until;
    RETURN noted;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_register(consumer text, destinations text[] DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    registration bigint;
BEGIN
    PERFORM pgslots._check_given('consumer', consumer);
    -- A new number, so that it never waits for an earlier life of this consumer that the server has not yet missed.
    IF NOT pgslots._batch_own_registrations() ? consumer THEN
        registration := nextval('pgslots._batch_registration');
        PERFORM set_config('pgslots.consumers', (pgslots._batch_own_registrations() || jsonb_build_object(consumer, registration))::text, false);
    END IF;
    DELETE FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    PERFORM pgslots._batch_note_consumer(consumer, destinations, '30 s');
    PERFORM pg_advisory_lock(pgslots._key('consumer', 0, registration));
    RETURN consumer;
END
$$;

-- Returns the number of messages handed back.
CREATE OR REPLACE FUNCTION pgslots.batch_deregister(consumer text) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    handed_back bigint;
BEGIN
    PERFORM pgslots._check_given('consumer', consumer);
    SELECT coalesce(sum(pgslots.batch_release(held.id)), 0) INTO handed_back
    FROM (SELECT l.id FROM pgslots._batch_lease l
          WHERE l.role = pgslots._batch_caller() AND l.consumer = batch_deregister.consumer FOR UPDATE) held;
    DELETE FROM pgslots._batch_consumer c WHERE c.role = pgslots._batch_caller() AND c.name = consumer;
    PERFORM pg_advisory_unlock(pgslots._key('consumer', 0, (pgslots._batch_own_registrations() -> consumer)::bigint));
    PERFORM set_config('pgslots.consumers', (pgslots._batch_own_registrations() - consumer)::text, false);
    RETURN handed_back;
END
$$;

-- Takes back the batches of the named consumer and of dead ones, a bounded number at a time. Their due times, which are
-- before any real one, put them first and in that order.
CREATE OR REPLACE FUNCTION pgslots._batch_recover_abandoned(claimant text) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    abandoned record;
BEGIN
    FOR abandoned IN
        SELECT l.id, l.consumer = claimant AND l.role = pgslots._batch_caller() AS own FROM pgslots._batch_lease l
        WHERE l.consumer = claimant AND l.role = pgslots._batch_caller()
           OR l.expires_at < clock_timestamp() OR pgslots._batch_disconnected(l.consumer, l.registration)
        ORDER BY 2 DESC, l.id LIMIT 16 FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM pgslots._batch_recover(abandoned.id, CASE WHEN abandoned.own THEN '-infinity' ELSE 'epoch' END::timestamptz);
    END LOOP;
END
$$;

-- Housekeeping, which claims run at most once a second. Space returns by writing to one segment while the other drains,
-- and truncating that.

CREATE OR REPLACE FUNCTION pgslots._batch_segment_needed(old integer) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgslots._batch_tracks(0, 2147483647) t, pgslots._batch_unread(t, 1, old))
        OR EXISTS (SELECT FROM pgslots._batch_lease l, pgslots._batch_run_messages(l.destination_id, l.runs) m WHERE m.segment = old);
END
$$;

-- Moves some waiting messages out of the old segment, so that one slow destination cannot pin it. Their keys stay, and so
-- do the cursors. Unless forced it moves them only if they are few. Returns their bytes.
CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer, forced boolean) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    runs  record;
    moved bigint := 0;
BEGIN
    FOR runs IN
        WITH waiting AS MATERIALIZED (
            SELECT m.destination_id, m.priority, m.era, m.xid, m.id, octet_length(m.payload) + 100 AS bytes
            FROM pgslots._batch_tracks(0, 2147483647) t, pgslots._batch_unread(t, 1000, old) m LIMIT 1000
        )
        SELECT w.* FROM waiting w WHERE forced OR (SELECT count(*) FROM waiting) < 1000
    LOOP
        UPDATE pgslots._batch_message m SET segment = (1 - old)::smallint
        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id) = (old, runs.destination_id, runs.priority, runs.era, runs.xid, runs.id);
        moved := moved + runs.bytes;
        EXIT WHEN moved > 4194304;
    END LOOP;
    RETURN moved;
END
$$;

-- Gives up at once rather than make anyone wait behind a reader such as pg_dump.
CREATE OR REPLACE FUNCTION pgslots._batch_truncate(old integer) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10ms' AS $$
BEGIN
    IF old = 0 THEN
        LOCK TABLE pgslots._batch_message_0 IN ACCESS EXCLUSIVE MODE;
        -- Only this look is safe: no claim or late producer is under way now.
        IF NOT pgslots._batch_segment_needed(old) THEN
            TRUNCATE pgslots._batch_message_0;
        END IF;
    END IF;
    IF old = 1 THEN
        LOCK TABLE pgslots._batch_message_1 IN ACCESS EXCLUSIVE MODE;
        -- Only this look is safe: no claim or late producer is under way now.
        IF NOT pgslots._batch_segment_needed(old) THEN
            TRUNCATE pgslots._batch_message_1;
        END IF;
    END IF;
    DELETE FROM pgslots._batch_cursor c WHERE NOT EXISTS (
        SELECT FROM pgslots._batch_message m WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) OFFSET 0);
    UPDATE pgslots._batch_rotation SET drained_at = NULL, drained_xid = NULL;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_reclaim() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old      integer := 1 - coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::integer;
    sizes    bigint[] := ARRAY[pg_relation_size('pgslots._batch_message_0'), pg_relation_size('pgslots._batch_message_1')];
    written  bigint := pg_table_size(format('pgslots._batch_message_%s', 1 - old)::regclass);
    rotation pgslots._batch_rotation;
    moved    bigint;
BEGIN
    SELECT * INTO rotation FROM pgslots._batch_rotation;
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_rotation (rotated_at, moved_bytes) VALUES (now(), 0) RETURNING * INTO rotation;
    END IF;

    IF sizes[old + 1] = 0 THEN
        -- What was moved in is no reason to move it again.
        IF written > 1048576 + 4 * rotation.moved_bytes OR sizes[2 - old] > 0 AND rotation.rotated_at < now() - interval '5 min' THEN
            PERFORM setval('pgslots._batch_segment', old);
            UPDATE pgslots._batch_rotation SET rotated_at = now(), moved_bytes = 0, drained_at = NULL, drained_xid = NULL;
        END IF;
    ELSIF rotation.drained_at IS NULL THEN
        moved := pgslots._batch_move_stragglers(old, written > 2 * pg_table_size(format('pgslots._batch_message_%s', old)::regclass));
        IF NOT pgslots._batch_segment_needed(old) THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, drained_at = now(), drained_xid = pg_current_xact_id();
        ELSIF moved > 0 THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved;
        END IF;
    -- TRUNCATE ignores snapshots. An older one may be a dump's that has yet to lock the table, so it gets a minute to do so.
    ELSIF rotation.drained_at < now() - interval '1 min' OR NOT EXISTS (
            SELECT FROM pg_stat_activity a
            WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
              AND age(a.backend_xmin) >= age(rotation.drained_xid::xid)) THEN
        PERFORM pgslots._batch_truncate(old);
    END IF;
END
$$;

-- Returns the number of dead consumers removed.
CREATE OR REPLACE FUNCTION pgslots.batch_sweep() RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    removed integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, 0)) THEN
        RETURN 0;
    END IF;
    PERFORM setval('pgslots._batch_swept_at', (date_part('epoch', clock_timestamp()) * 1000)::bigint);
    -- First, while this transaction holds nothing that another claim could be waiting for.
    PERFORM pgslots._batch_reclaim();

    DELETE FROM pgslots._batch_consumer c WHERE (c.role, c.name) IN (
        SELECT dead.role, dead.name FROM pgslots._batch_consumer dead
        WHERE pgslots._batch_disconnected(dead.name, dead.registration)
           -- One that is connected but silent stays on show as not alive, and so keeps its choice of destinations.
           OR dead.registration IS NULL AND dead.alive_until < clock_timestamp()
        FOR UPDATE SKIP LOCKED);
    GET DIAGNOSTICS removed = ROW_COUNT;
    RETURN removed;
END
$$;

-- The claim: the only way to read messages, and the only place where the rules are judged.

-- How many urgent batches in a row this session has claimed. The history cannot say, since others' batches come between.
CREATE OR REPLACE FUNCTION pgslots._batch_urgent_run() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.batch_urgent_run', true), ''), '0')::integer;

-- Up to two of the accepted destinations that have a batch, in the order in which to serve them. All of them is NULL.
CREATE OR REPLACE FUNCTION pgslots._batch_ready(first_destination integer, last_destination integer, accepted text[], skipped integer[])
RETURNS TABLE (destination_id integer, reason text, urgent boolean, last_batch bigint) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
    own_urgent_run integer := pgslots._batch_urgent_run();
BEGIN
    RETURN QUERY
    WITH RECURSIVE returned AS (
        (SELECT r.destination_id, r.due_at FROM pgslots._batch_retry r
         WHERE r.batch_id IS NULL AND r.destination_id >= first_destination ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        SELECT next.* FROM returned previous, LATERAL (
            SELECT r.destination_id, r.due_at FROM pgslots._batch_retry r
            WHERE r.batch_id IS NULL AND r.destination_id > previous.destination_id ORDER BY 1, 2 LIMIT 1) next
        WHERE previous.destination_id < last_destination
    ), active AS (
        SELECT a.destination_id, array_agg(a.track) FILTER (WHERE a.due_at IS NULL) AS tracks,
               max((a.track).priority) AS top_priority, min(a.due_at) AS due_at
        FROM (SELECT t.destination_id, t AS track, NULL::timestamptz AS due_at
              FROM pgslots._batch_tracks(first_destination, last_destination) t, LATERAL (SELECT FROM pgslots._batch_unread(t, 1, NULL) LIMIT 1) u
              UNION ALL
              SELECT r.destination_id, NULL, r.due_at FROM returned r WHERE r.due_at <= moment AND r.destination_id <= last_destination) a
        WHERE a.destination_id <> ALL (skipped)
        GROUP BY a.destination_id
    ), in_turn AS MATERIALIZED (
        SELECT * FROM (
            SELECT a.*, d.max_count, d.max_bytes, d.max_age, coalesce(a.top_priority >= d.urgent_priority, false) AS urgent,
                   (SELECT h.batch_id FROM pgslots._batch_history h WHERE h.destination_id = a.destination_id
                    ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) AS last_batch
            FROM active a, LATERAL (SELECT * FROM pgslots._batch_destination d WHERE d.id = a.destination_id OFFSET 0) d
            WHERE accepted IS NULL OR d.name = ANY (accepted)) a
        -- Abandoned batches, then urgent messages, then whoever was served longest ago. After four urgent batches in a
        -- row, in this session or in all, one turn goes by age alone.
        ORDER BY CASE WHEN a.due_at <= 'epoch' THEN a.due_at END,
                 a.urgent AND own_urgent_run < 4 AND (
                     SELECT count(*) FILTER (WHERE h.urgent) < 4
                     FROM (SELECT * FROM pgslots._batch_history h ORDER BY h.batch_id DESC LIMIT 4) h) DESC,
                 a.last_batch NULLS FIRST, a.destination_id
    )
    SELECT a.destination_id, rule.reason, a.urgent, a.last_batch
    FROM in_turn a, LATERAL (
        SELECT CASE WHEN a.due_at IS NOT NULL THEN 'retry'
                    WHEN count(*) >= a.max_count THEN 'count'
                    WHEN sum(octet_length(m.payload)) >= a.max_bytes THEN 'bytes'
                    WHEN a.urgent THEN 'priority'
                    WHEN min(m.enqueued_at) <= moment - a.max_age THEN 'age' END AS reason
        FROM (SELECT m.payload, m.enqueued_at FROM unnest(a.tracks) t, pgslots._batch_unread(t, a.max_count, NULL) m
              WHERE a.due_at IS NULL LIMIT a.max_count) m) rule
    WHERE rule.reason IS NOT NULL
    LIMIT 2;
END
$$;

-- Picks a destination and locks it, or gives NULLs. A claim that is under way is waited for, but only briefly.
CREATE OR REPLACE FUNCTION pgslots._batch_choose(accepted text[], OUT chosen integer, OUT why text, OUT is_urgent boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- {destination, until}: where a survey was slow and found just one destination ready, the next few claims skip it.
    hint    double precision[] := nullif(current_setting('pgslots.batch_hint', true), '')::double precision[];
    started double precision := date_part('epoch', clock_timestamp());
    hinted  integer := CASE WHEN hint[2] > started THEN hint[1]::integer END;
    skipped integer[] := '{}'::integer[];
    best    record;
    spent   double precision;
BEGIN
    WHILE chosen IS NULL LOOP
        SELECT r.*, count(*) OVER () AS ready INTO best
        FROM pgslots._batch_ready(coalesce(hinted, 0), coalesce(hinted, 2147483647), accepted, skipped) r LIMIT 1;
        spent := date_part('epoch', clock_timestamp()) - started;
        IF best.destination_id IS NULL THEN
            EXIT WHEN hinted IS NULL AND (skipped = '{}' OR spent > 0.05);
            PERFORM pg_sleep(0.001) WHERE hinted IS NULL;
            hinted := NULL;
            skipped := '{}'::integer[];
        ELSIF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, best.destination_id)) THEN
            skipped := skipped || best.destination_id;
        -- Otherwise a claim has got in between the survey and the lock.
        ELSIF best.last_batch IS NOT DISTINCT FROM (SELECT h.batch_id FROM pgslots._batch_history h
                WHERE h.destination_id = best.destination_id ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) THEN
            chosen := best.destination_id;
            why := best.reason;
            is_urgent := best.urgent;
        END IF;
    END LOOP;
    IF best.ready = 1 AND hinted IS NULL AND spent > 0.005 AND skipped = '{}' AND (
            SELECT count(*) > 50 FROM (SELECT FROM pgslots._batch_tracks(0, 2147483647) LIMIT 51) t) THEN
        PERFORM set_config('pgslots.batch_hint', ARRAY[chosen, started + least(10 * spent, 0.5)]::text, false);
    END IF;
END
$$;

-- Puts returned messages that are due into the batch: one cohort of failed ones, or else any that have not failed.
CREATE OR REPLACE FUNCTION pgslots._batch_take_returned(
    destination integer, batch bigint, room_count integer, room_bytes bigint,
    OUT taken integer, OUT taken_bytes bigint, OUT blocked boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    failed bigint;
BEGIN
    SELECT r.cohort INTO failed FROM pgslots._batch_retry r
    WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.due_at, r.id LIMIT 1;
    WITH due AS (
        (SELECT r.id, r.due_at, octet_length(r.payload) AS bytes FROM pgslots._batch_retry r
         WHERE r.cohort = failed AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.id LIMIT room_count)
        UNION ALL
        (SELECT r.id, r.due_at, octet_length(r.payload) FROM pgslots._batch_retry r
         WHERE failed IS NULL AND r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment AND r.cohort IS NULL
         ORDER BY r.due_at, r.id LIMIT room_count)
    ), sized AS (
        SELECT d.id, d.bytes, sum(d.bytes) OVER earlier <= room_bytes OR row_number() OVER earlier = 1 AS fits
        FROM due d WINDOW earlier AS (ORDER BY d.due_at, d.id)
    ), marked AS (
        UPDATE pgslots._batch_retry r SET batch_id = batch WHERE r.id = ANY (ARRAY(SELECT s.id FROM sized s WHERE s.fits))
    )
    SELECT count(*) FILTER (WHERE s.fits), coalesce(sum(s.bytes) FILTER (WHERE s.fits), 0), bool_or(NOT s.fits) OR failed IS NOT NULL
    INTO taken, taken_bytes, blocked FROM sized s;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_claim(
    consumer text, lease interval DEFAULT NULL, destinations text[] DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_count integer DEFAULT NULL)
RETURNS SETOF pgslots.batch_message LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    claimant pgslots._batch_consumer;
    choice   record;
    rules    pgslots._batch_destination;
    held     pgslots._batch_lease;
    track    pgslots._batch_cursor;
    part     record;
    bytes    bigint := 0;
    blocked  boolean;
BEGIN
    lease := coalesce(lease, '30 s');
    PERFORM pgslots._batch_check_isolation(), pgslots._batch_require(lease BETWEEN '1 ms' AND '24 days', 'lease', 'between 1 ms and 24 days'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'), pgslots._batch_require(max_count > 0, 'max_count', 'at least 1');
    IF abs(date_part('epoch', clock_timestamp()) * 1000 - coalesce(pg_sequence_last_value('pgslots._batch_swept_at'), 0)) > 1000 THEN
        PERFORM pgslots.batch_sweep();
    END IF;
    -- Before any snapshot that reads messages: a truncate in between would hide those that were moved.
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    claimant := pgslots._batch_note_consumer(consumer, destinations, lease);
    PERFORM pgslots._batch_recover_abandoned(consumer);
    choice := pgslots._batch_choose(coalesce(destinations, claimant.destinations));
    IF choice.chosen IS NULL THEN
        RETURN;
    END IF;

    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.id = choice.chosen;
    max_count := least(max_count, rules.max_count);
    max_bytes := least(max_bytes, rules.max_bytes);
    held := ROW(nextval('pgslots._batch_id'), rules.id, consumer, claimant.role, claimant.registration, 0, lease,
                clock_timestamp() + lease, '{}'::pgslots._batch_run[]);
    IF choice.why = 'retry' THEN
        SELECT * INTO held.messages, bytes, blocked FROM pgslots._batch_take_returned(rules.id, held.id, max_count, max_bytes);
    END IF;
    -- Messages from before a restore are older than any since.
    FOR track IN SELECT * FROM pgslots._batch_tracks(rules.id, rules.id) t ORDER BY t.priority DESC, t.era = pgslots._batch_era() LOOP
        EXIT WHEN blocked OR held.messages = max_count;
        part := pgslots._batch_advance(track, held.id, max_count - held.messages, max_bytes - bytes, held.messages = 0);
        held.runs := held.runs || part.runs;
        held.messages := held.messages + part.taken;
        bytes := bytes + part.taken_bytes;
        blocked := part.blocked;
    END LOOP;
    IF held.messages = 0 THEN
        RETURN;
    END IF;

    IF choice.is_urgent OR pgslots._batch_urgent_run() > 0 THEN
        PERFORM set_config('pgslots.batch_urgent_run',
                           CASE WHEN choice.is_urgent THEN least(pgslots._batch_urgent_run() + 1, 4) ELSE 0 END::text, false);
    END IF;
    INSERT INTO pgslots._batch_lease SELECT held.*;
    INSERT INTO pgslots._batch_history VALUES (held.id, rules.id, clock_timestamp(), choice.why, choice.is_urgent, held.messages, bytes);
    DELETE FROM pgslots._batch_history h WHERE h.batch_id = (
        SELECT old.batch_id FROM pgslots._batch_history old WHERE old.destination_id = rules.id
        ORDER BY old.destination_id DESC, old.batch_id DESC OFFSET 100 LIMIT 1);
    IF choice.why = 'retry' THEN
        RETURN QUERY SELECT held.id, rules.name COLLATE "default", choice.why, r.id, r.payload, r.attempts + 1, r.priority, r.enqueued_at
        FROM pgslots._batch_retry r WHERE r.batch_id = held.id ORDER BY r.due_at, r.id;
    END IF;
    RETURN QUERY SELECT held.id, rules.name COLLATE "default", choice.why, m.id, m.payload, 1, m.priority, m.enqueued_at
    FROM pgslots._batch_run_messages(rules.id, held.runs) m;
END
$$;

-- The views that everyone may read have figures only, and no payloads.

-- Stable, so that it shares the view's snapshot and a message is always counted somewhere.
CREATE OR REPLACE FUNCTION pgslots._batch_measure_backlogs()
RETURNS TABLE (destination_id integer, backlog bigint, backlog_bytes bigint, retrying bigint, oldest_age interval, highest_priority integer)
STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT d.id, b.* FROM pgslots._batch_destination d, LATERAL (
        SELECT count(*), coalesce(sum(m.bytes), 0), count(*) FILTER (WHERE m.returned), clock_timestamp() - min(m.enqueued_at), max(m.priority)
        FROM pgslots._batch_backlog(d.id) m) b;
END
$$;

CREATE OR REPLACE VIEW pgslots.batch_consumers AS
SELECT c.name AS consumer, c.role, c.destinations, c.registration IS NOT NULL AS tied_to_connection,
       c.alive_until > clock_timestamp() AND NOT pgslots._batch_disconnected(c.name, c.registration) AS alive,
       c.alive_until,
       (SELECT max(l.id) FROM pgslots._batch_lease l WHERE l.role = c.role AND l.consumer = c.name) AS batch_id
FROM pgslots._batch_consumer c
ORDER BY 1, 2;

CREATE OR REPLACE VIEW pgslots.batch_history AS
SELECT d.name AS destination, h.batch_id, h.claimed_at, h.reason, h.messages, d.max_count, h.bytes, d.max_bytes
FROM pgslots._batch_history h JOIN pgslots._batch_destination d ON d.id = h.destination_id
WHERE NOT d.dropped
ORDER BY 1, 2 DESC;

-- The rules alone, which are quick to read whatever the backlog.
CREATE OR REPLACE VIEW pgslots.batch_destinations AS
SELECT d.name AS destination, d.max_count, d.max_bytes, d.max_age, d.urgent_priority, d.max_attempts, d.max_backlog, d.retry_delay
FROM pgslots._batch_destination d
WHERE NOT d.dropped
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_status AS
WITH consumers AS MATERIALIZED (SELECT c.destinations, c.alive FROM pgslots.batch_consumers c)
SELECT d.name AS destination, b.backlog, b.backlog_bytes, b.oldest_age, b.highest_priority, b.retrying,
       (SELECT coalesce(sum(l.messages), 0) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS leased,
       (SELECT count(*) FROM pgslots._batch_dead m WHERE m.destination_id = d.id) AS dead_letters,
       c.consumers_registered, c.consumers_alive,
       h.recent_batches, h.recent_mean_count, d.max_count, h.recent_mean_bytes, d.max_bytes,
       (SELECT coalesce(jsonb_object_agg(r.reason, r.batches), '{}')
        FROM (SELECT h.reason, count(*) AS batches FROM pgslots._batch_history h WHERE h.destination_id = d.id GROUP BY 1) r) AS recent_reasons
FROM pgslots._batch_destination d
JOIN pgslots._batch_measure_backlogs() b ON b.destination_id = d.id,
LATERAL (SELECT count(*) AS consumers_registered, count(*) FILTER (WHERE c.alive) AS consumers_alive
         FROM consumers c WHERE c.destinations IS NULL OR d.name = ANY (c.destinations)) c,
LATERAL (SELECT count(*) AS recent_batches, avg(h.messages)::double precision AS recent_mean_count,
                avg(h.bytes)::double precision AS recent_mean_bytes
         FROM pgslots._batch_history h WHERE h.destination_id = d.id) h
WHERE NOT d.dropped OR b.backlog > 0
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_dead_letters AS
SELECT d.name AS destination, m.id AS message_id, m.priority, m.enqueued_at, m.died_at, m.attempts, m.error, m.payload
FROM pgslots._batch_dead m JOIN pgslots._batch_destination d ON d.id = m.destination_id;

-- The unqualified names. They record no dependency on schema pgslots, so a dump of public alone still restores.
DO $$
DECLARE
    obstacle text := CASE
        WHEN to_regnamespace('public') IS NULL THEN 'there is no schema public'
        WHEN EXISTS (SELECT FROM pg_proc
                     WHERE pronamespace = to_regnamespace('public') AND proname IN ('slot_acquire', 'slot_try_acquire')
                       AND (strpos(prosrc, 'pgslots._admit(') = 0 OR NOT pg_has_role(proowner, 'USAGE')))
            THEN 'schema public has another function of that name'
        WHEN NOT has_schema_privilege('public', 'CREATE') OR NOT has_schema_privilege('public', 'USAGE')
            THEN format('role "%s" may not create functions in schema public', current_user) END;
BEGIN
    IF obstacle IS NOT NULL THEN
        RAISE WARNING 'slot_acquire() and slot_try_acquire() are not installed in schema public: %', obstacle
            USING HINT = 'Call pgslots.slot_acquire(), or add pgslots to the search_path.';
        RETURN;
    END IF;
    CREATE OR REPLACE FUNCTION public.slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    IF pgslots._is_plain_call(queue, timeout, weight) THEN
        IF pgslots._let_through(pgslots._route(pgslots._config())) THEN
            RETURN 0::double precision;
        END IF;
        limit_key := pgslots._limit_key_if_no_line(pgslots._route(pgslots._config()));
        IF limit_key IS NOT NULL THEN
            BEGIN
                slot := pgslots._try_slots(pgslots._route(pgslots._config()));
                IF slot IS NOT NULL THEN
                    stamp := pgslots._announce(limit_key);
                    IF pgslots._confirm(pgslots._route(pgslots._config()), slot, limit_key, stamp) THEN
                        RETURN 0::double precision;
                    END IF;
                    RAISE SQLSTATE 'PS000';
                END IF;
            EXCEPTION WHEN SQLSTATE 'PS000' THEN
                NULL;
            END;
        END IF;
    END IF;
    RETURN pgslots._admit(queue, timeout, weight, true);
END
$body$;
    CREATE OR REPLACE FUNCTION public.slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
DECLARE
    limit_key bigint;
    slot      bigint;
    stamp     bigint;
BEGIN
    IF pgslots._is_plain_call(queue, NULL, weight) THEN
        IF pgslots._let_through(pgslots._route(pgslots._config())) THEN
            RETURN true;
        END IF;
        limit_key := pgslots._limit_key_if_no_line(pgslots._route(pgslots._config()));
        IF limit_key IS NOT NULL THEN
            BEGIN
                slot := pgslots._try_slots(pgslots._route(pgslots._config()));
                IF slot IS NOT NULL THEN
                    stamp := pgslots._announce(limit_key);
                    IF pgslots._confirm(pgslots._route(pgslots._config()), slot, limit_key, stamp) THEN
                        RETURN true;
                    END IF;
                    RAISE SQLSTATE 'PS000';
                END IF;
            EXCEPTION WHEN SQLSTATE 'PS000' THEN
                NULL;
            END;
        END IF;
    END IF;
    RETURN pgslots._admit(queue, NULL, weight, false) IS NOT NULL;
END
$body$;
    GRANT EXECUTE ON FUNCTION public.slot_acquire, public.slot_try_acquire TO PUBLIC;
END
$$;

-- Privileges. Grants that an administrator made on existing objects stay as they are.
DO $$
DECLARE
    existing  oid[] := current_setting('pgslots.existing_objects');
    statement text;
BEGIN
    -- The installer's default privileges must not hand out the right to change limits.
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', o.name, a.grantee::regrole)
        FROM (SELECT oid, 'FUNCTION ' || oid::regprocedure, proowner, proacl FROM pg_proc
              WHERE pronamespace = 'pgslots'::regnamespace
              UNION ALL
              SELECT oid, 'TABLE ' || oid::regclass, relowner, relacl FROM pg_class
              WHERE relnamespace = 'pgslots'::regnamespace
              UNION ALL
              SELECT oid, 'SCHEMA pgslots', nspowner, nspacl FROM pg_namespace WHERE nspname = 'pgslots'
             ) o (id, name, owner, acl), aclexplode(o.acl) a
        WHERE o.id <> ALL (existing) AND a.grantee NOT IN (0, o.owner)
        UNION
        -- Not ON ALL TABLES: a REVOKE takes no lock, and collides with a claim's TRUNCATE over the table's catalog row.
        SELECT format('REVOKE ALL ON TABLE %s FROM PUBLIC', c.oid::regclass) FROM pg_class c, aclexplode(c.relacl) a
        WHERE c.relnamespace = 'pgslots'::regnamespace AND a.grantee = 0
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

REVOKE ALL ON SCHEMA pgslots FROM PUBLIC;
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgslots FROM PUBLIC;

GRANT USAGE ON SCHEMA pgslots TO PUBLIC;
GRANT SELECT ON pgslots.batch_destinations, pgslots.batch_status, pgslots.batch_history, pgslots.batch_consumers TO PUBLIC;
-- These tables say no more than the views, and an acquire reads them after a restore.
GRANT SELECT ON pgslots.queues, pgslots.tickets, pgslots.bypassers, pgslots.schema_version,
    pgslots._settings, pgslots._queue, pgslots._queue_role TO PUBLIC;

GRANT EXECUTE ON FUNCTION
    pgslots.slot_acquire, pgslots.slot_try_acquire, pgslots.prepare_wait, pgslots.slot_hold, pgslots.slot_release,
    pgslots.slot_reserve, pgslots.slot_adopt, pgslots.slot_unreserve, pgslots.slot_widen, pgslots.slot_share, pgslots.is_enabled,
    -- What those and the views call with the caller's rights.
    pgslots._kinds, pgslots._key, pgslots._stamp, pgslots._nobody_holds, pgslots._nobody_waits,
    pgslots._config, pgslots._origin, pgslots._read_config, pgslots._refresh,
    pgslots._queue_name, pgslots._named_queue, pgslots._group_queue, pgslots._inherited_queue, pgslots._oids,
    pgslots._raise_no_queue, pgslots._check_range, pgslots._check_weight_fits,
    pgslots._milliseconds, pgslots._caller_timeout, pgslots._restore_timeouts, pgslots._apply_idle_timeout,
    pgslots._fits_beside_earlier_holders, pgslots._gather, pgslots._take, pgslots._observe, pgslots._session_holds,
    pgslots._check_may_wait, pgslots._database_oid, pgslots._take_seat, pgslots._pass_gate, pgslots._poll, pgslots._wait,
    pgslots._route, pgslots._is_plain_call, pgslots._is_own_route, pgslots._let_through, pgslots._limit_key_if_no_line,
    pgslots._try_slots, pgslots._announce, pgslots._confirm,
    pgslots._is_brisk, pgslots._trace, pgslots._tick, pgslots._next_slot, pgslots._await_slot,
    pgslots._already_admitted, pgslots._admit, pgslots._tickets, pgslots._bypassers, pgslots._role_names,
    pgslots._batch_measure_backlogs, pgslots._batch_disconnected, pgslots._batch_own_registrations
TO PUBLIC;

-- Checks on the server itself.

-- The line relies on lock ownership that the PostgreSQL manual does not promise: see _wait().
DO $$
DECLARE
    keeper refcursor;
    held   bigint[];
BEGIN
    OPEN keeper FOR SELECT pg_advisory_xact_lock(pgslots._key('slot', 0, 1));
    BEGIN
        PERFORM pg_advisory_xact_lock(pgslots._key('gate', 0, 0)), pg_advisory_xact_lock(pgslots._key('slot', 0, 1));
        MOVE keeper;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        CLOSE keeper;
    END;
    SELECT array_agg(key) INTO held FROM pg_locks l, LATERAL (SELECT (l.classid::bigint << 32) + l.objid::bigint AS key) k
    WHERE l.pid = pg_backend_pid() AND key IN (pgslots._key('gate', 0, 0), pgslots._key('slot', 0, 1));
    IF held IS DISTINCT FROM ARRAY[pgslots._key('slot', 0, 1)] THEN
        RAISE EXCEPTION 'this server does not let a cursor keep its locks past a subtransaction, as pgslots needs'
            USING ERRCODE = '0A000', HINT = 'pgslots runs on stock PostgreSQL 14 to 18.';
    END IF;
END
$$;

DO $$
BEGIN
    PERFORM set_config('deadlock_timeout', current_setting('deadlock_timeout'), true);
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'role "%" may not set deadlock_timeout, so hundreds of waiters can stall the server in deadlock checks', current_user
        USING HINT = 'Keep each queue''s max_waiting at 256 or less.' || CASE
            WHEN current_setting('server_version_num')::integer >= 150000
            THEN format(' Or have a superuser run: GRANT SET ON PARAMETER deadlock_timeout TO %I.', current_user)
            ELSE ' Or install pgslots as a superuser.' END;
END
$$;


-- Kept in the catalog as well as in schema_version, which a schema-only dump leaves empty.
CREATE OR REPLACE FUNCTION pgslots._installed_version() RETURNS integer
LANGUAGE sql STABLE RETURN 2;

DO $$
BEGIN
    PERFORM pgslots._lock_config();
    PERFORM pgslots._follow_roles();
    PERFORM pgslots._publish();
END
$$;
$step$;
PERFORM set_config('role', caller[1], true), set_config('lock_timeout', caller[2], true),
        set_config('search_path', caller[3], true);
END
$pgslots$;
