-- Installs or upgrades pgslots to schema version 3.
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
    IF installed > 3 THEN
        RAISE EXCEPTION 'the database has pgslots schema version %, newer than version 3 of this release', installed
            USING ERRCODE = '55Q90', HINT = 'Use the pgslots release that upgraded it, or a later one.';
    END IF;
    DELETE FROM pgslots.schema_version;
    INSERT INTO pgslots.schema_version VALUES (installed);

    PERFORM set_config('pgslots.installed_version', installed::text, true);
    PERFORM set_config('pgslots.lost_privileges', (
-- Whether pgslots was restored without its privileges. That leaves every function open to everyone, unless default
-- privileges say otherwise, and all else closed. Any role can ask; the installer and the doctor do.
SELECT EXISTS (
    SELECT FROM pg_catalog.pg_namespace n JOIN pg_catalog.pg_proc v ON v.pronamespace = n.oid AND v.proname = '_installed_version'
    WHERE n.nspname = 'pgslots' AND (
        (SELECT pg_catalog.bool_and(pg_catalog.has_function_privilege('public', p.oid, 'EXECUTE')) FROM pg_catalog.pg_proc p
         WHERE p.pronamespace = n.oid AND p.prosecdef)
        OR n.nspacl IS NULL AND NOT EXISTS (SELECT FROM pg_catalog.pg_class c WHERE c.relnamespace = n.oid AND c.relacl IS NOT NULL)))
)::text, true);
    -- grants.sql resets the privileges of new objects only.
    PERFORM set_config('pgslots.existing_objects', CASE WHEN installed = 0 THEN '{}' ELSE ARRAY(
        SELECT oid FROM pg_proc WHERE pronamespace = 'pgslots'::regnamespace OR proname IN ('slot_acquire', 'slot_try_acquire')
        UNION ALL SELECT oid FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace
        UNION ALL SELECT 'pgslots'::regnamespace::oid)::text END, true);

    -- The search_path stays pinned, since whatever it could find would end up in our functions. Not every event trigger can
    -- work under it, and a trial finds that out before it can look like a fault of ours.
    IF EXISTS (SELECT FROM pg_event_trigger) THEN
        BEGIN
            CREATE FUNCTION pgslots._trial() RETURNS integer LANGUAGE sql RETURN 1;
            DROP FUNCTION pgslots._trial;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            NULL;
        END;
    END IF;
EXCEPTION WHEN undefined_table OR undefined_function THEN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_event_trigger) THEN
        RAISE;
    END IF;
    RAISE EXCEPTION 'an event trigger cannot find its own objects while pgslots is being installed: %', SQLERRM USING ERRCODE = '09000',
        HINT = (SELECT 'Give it a search_path of its own, such as: '
                    || pg_catalog.string_agg(DISTINCT pg_catalog.format('ALTER FUNCTION %s SET search_path = public;', evtfoid::pg_catalog.regprocedure), ' ')
                FROM pg_catalog.pg_event_trigger);
END
$$;

-- A subscriber stops at the first change to a table or column that its copy lacks, and the user's own rows stop with it.
-- This only reads, so that it can run on its own before anything is created.
DO $$
DECLARE
    installed    integer := 0;
    publications text;
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_proc p WHERE p.pronamespace = pg_catalog.to_regnamespace('pgslots') AND p.proname = '_installed_version'
                 AND pg_catalog.has_schema_privilege(p.pronamespace, 'USAGE') AND pg_catalog.has_function_privilege(p.oid, 'EXECUTE')) THEN
        installed := pgslots._installed_version();
    END IF;
    SELECT pg_catalog.string_agg(pg_catalog.format('"%s"', p.pubname), ', ' ORDER BY p.pubname) INTO publications
    FROM pg_catalog.pg_publication p
    WHERE p.puballtables OR p.pubname IN (SELECT t.pubname FROM pg_catalog.pg_publication_tables t WHERE t.schemaname = 'pgslots');
    IF publications IS NOT NULL AND installed < 3 THEN
        RAISE WARNING 'publication % will carry the tables and columns that pgslots adds, and a subscriber that lacks them stops receiving all rows', publications
            USING HINT = 'Run "pgslots migrate" on every subscriber first, or publish only your own tables. A stopped subscriber goes on once it is migrated.';
    END IF;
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
IF (SELECT version FROM pgslots.schema_version) < 3 THEN
EXECUTE $step$
-- Readers, producers and claims lock these in different orders. Letting go well within deadlock_timeout spares them all.
DO $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + interval '5 s';
    view     record;
BEGIN
    PERFORM set_config('lock_timeout', '50ms', true);
    LOOP
        BEGIN
            -- This changes nothing. LOCK would also lock the catalogs that a view reads.
            FOR view IN SELECT viewname, viewowner FROM pg_views WHERE schemaname = 'pgslots' AND pg_has_role(viewowner, 'USAGE') LOOP
                EXECUTE format('ALTER VIEW pgslots.%I OWNER TO %I', view.viewname, view.viewowner);
            END LOOP;
            LOCK TABLE pgslots._settings, pgslots._queue, pgslots._queue_role,
                pgslots._batch_destination, pgslots._batch_message, pgslots._batch_lease, pgslots._batch_retry, pgslots._batch_cursor,
                pgslots._batch_history, pgslots._batch_rotation, pgslots._batch_consumer, pgslots._batch_dead IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() > deadline THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;

-- Queues and their roles. The triggers are made anew once the functions that they call fit these tables.
DROP TRIGGER IF EXISTS publish ON pgslots._settings;
DROP TRIGGER IF EXISTS publish ON pgslots._queue;
DROP TRIGGER IF EXISTS publish ON pgslots._queue_role;

-- At most one row, which every change of a queue updates. _settings is left to the off switch, which thus waits for none.
CREATE TABLE pgslots._ledger (
    only_row      boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The highest id of a dropped queue. _settings.last_queue_id covers those from before this table.
    last_queue_id integer NOT NULL DEFAULT 0
);

ALTER TABLE pgslots._queue
    ADD key_from          text,
    ADD key_limit         integer NOT NULL DEFAULT -1 CHECK (key_limit BETWEEN -1 AND 10000),
    ADD key_max_waiting   integer NOT NULL DEFAULT -1 CHECK (key_max_waiting BETWEEN -1 AND 10000),
    -- No foreign key, which would make pg_dump --data-only warn of a cycle.
    ADD parent_id         integer,
    ADD former_key_limits integer[] NOT NULL DEFAULT '{}',
    -- Counts the changes, so that a limit that went up and came down again does not look untouched.
    ADD revision          bigint NOT NULL DEFAULT 1,
    -- When max_waiting or key_max_waiting last changed, in milliseconds.
    ADD bounded_at        bigint NOT NULL DEFAULT 0;
CREATE INDEX _queue_parent ON pgslots._queue (parent_id) WHERE parent_id IS NOT NULL;

-- A regrole cannot be restored where its role is missing, so a row now keeps only the role's name and number.
DELETE FROM pgslots._queue_role m
WHERE NOT m.valid OR m.role::oid <> 0 AND NOT EXISTS (SELECT FROM pg_catalog.pg_roles r WHERE r.oid = m.role::oid);
UPDATE pgslots._queue_role
SET seen_oid = role::oid, seen_name = CASE WHEN role::oid = 0 THEN 'public' ELSE pg_catalog.pg_get_userbyid(role::oid) END,
    seen_on_server = (pg_catalog.pg_control_system()).system_identifier;
-- The column stays, unused, because a logical subscriber is upgraded first, and its publisher still sends it.
ALTER TABLE pgslots._queue_role DROP valid, ALTER role DROP NOT NULL, ALTER role TYPE text USING NULL;
DROP FUNCTION pgslots._is_same_role;

-- Says whose row this is, when it is written or restored: 0 is PUBLIC, and NULL a role that this server lacks. On another
-- server the number may be someone else's. It claims to be immutable only so that a generated column may call it.
CREATE FUNCTION pgslots._find_role(seen_oid oid, seen_name text, seen_on_server bigint)
RETURNS oid LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(to_regrole(quote_ident(seen_name))::oid,
                    CASE WHEN seen_oid = 0 OR seen_on_server = (pg_control_system()).system_identifier THEN seen_oid END);
END
$$;

ALTER TABLE pgslots._queue_role
    ADD role_oid oid GENERATED ALWAYS AS (pgslots._find_role(seen_oid, seen_name, seen_on_server)) STORED,
    -- A row whose relation is 'when' binds the role only while this setting matches this pattern.
    ADD setting  text,
    ADD pattern  text,
    DROP CONSTRAINT _queue_role_relation_check,
    ADD CHECK (relation IN ('owns', 'bound', 'when', 'granted'));
CREATE INDEX _queue_role_role ON pgslots._queue_role (role_oid);

-- The values that sql/slots passes around. Times are in milliseconds since 1970, which no setting can misprint.

CREATE TYPE pgslots._line AS (
    id            integer,
    -- 0 for a key's line, 1 for the caller's queue, 2 for that queue's parent.
    depth         integer,
    -- The number of slots, or -1 for a line that only keeps order.
    capacity      integer,
    max_waiting   integer,
    -- The earlier capacities above this one, descending, or NULL. It is text so that only its readers parse it.
    higher_limits text,
    revision      bigint,
    -- Its lock keys, which would cost more to work out at each use than the locks themselves.
    gate          bigint,
    bench         bigint,
    first_slot    bigint,
    limit_key     bigint
);

-- All that an admission needs to know of a queue.
CREATE TYPE pgslots._route AS (
    queue_id         integer,
    -- The lines to walk, or NULL where nothing is in force.
    lines            pgslots._line[],
    -- The ids of the queues on the way that are only observed, or NULL.
    observed         integer[],
    key_from         text,
    key              text,
    -- What the line of any key is like.
    key_line         pgslots._line,
    -- The id of a queue on the way that is paused and lets nobody wait.
    rejecting        integer,
    queue_timeout_ms integer,
    idle_timeout_ms  integer,
    -- NULL where nothing bounds the waiters.
    bounded_at       bigint
);

-- What the express path knows of a role. With no role it stands for all that have no queue, and lists those that have.
CREATE TYPE pgslots._express_plan AS (
    role oid, bound oid[], queue_id integer, idle_timeout_ms integer,
    -- The queue's one line, if it has a limit. It is text, as it is read only after the limit was lowered.
    lowered_line text,
    tries integer, capacity integer, gate bigint, bench bigint, first_slot bigint, limit_key bigint
);

CREATE TYPE pgslots._admission AS (
    role text, asked text, queue_id integer, keys bigint[], key text,
    -- Under slot_hold(), idle_in_transaction_session_timeout as it was, and as the queue has made it.
    usual_idle_timeout text, held_idle_timeout text
);

CREATE TYPE pgslots._waiter AS (
    asked       text,
    queue_id    integer,
    key         text,
    weight      integer,
    arrived     bigint,
    -- The caller's own timeout.
    timeout     double precision,
    seats       bigint[],
    -- The first lines of its route, on whose benches it sits, and its place on each.
    benches     integer[],
    places      bigint[],
    -- When it became the first on the last of those benches.
    first_since bigint,
    -- The place of the hundredth waiter ahead of it. While that is taken, it can doze until its deadline, or until the
    -- rules have another version.
    horizon     bigint,
    deadline    double precision,
    version     text,
    -- The locks that it keeps while it sits, and the cursor that owns them. carried says that the session holds
    -- them too, or did until this call.
    kept        bigint[],
    keeper      text,
    carried     boolean,
    -- The two idle timeouts as they were, while it is away between two calls.
    idle_timeouts text[]
);

-- How a walk or a wait ended: with the keys of an admission on that route, or else with the waiter as it now sits.
CREATE TYPE pgslots._outcome AS (keys bigint[], route pgslots._route, seated pgslots._waiter);

-- The batch queue. A logical subscriber is upgraded before its publisher, so this changes no row and drops no column, and
-- every new column has a default. The sweep brings old rows up to date.

-- A subscriber that is sent changes by the parent's name needs the segment to find a row.
ALTER TABLE pgslots._batch_message REPLICA IDENTITY FULL;
ALTER TABLE pgslots._batch_message_0 REPLICA IDENTITY FULL;
ALTER TABLE pgslots._batch_message_1 REPLICA IDENTITY FULL;

-- Says which messages a claim took from one track and segment. Only a message with a receipt is ever removed.
CREATE TABLE pgslots._batch_receipt (
    batch_id       bigint NOT NULL,
    -- The sum of the hashes of the ids.
    checksum       bigint NOT NULL,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    era            integer NOT NULL,
    messages       integer NOT NULL,
    segment        smallint NOT NULL,
    xids           bigint[] NOT NULL,
    ids            bigint[] NOT NULL
) PARTITION BY LIST (segment);
ALTER TABLE pgslots._batch_receipt ALTER xids SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL;

CREATE TABLE pgslots._batch_receipt_0 PARTITION OF pgslots._batch_receipt
    (PRIMARY KEY (batch_id, priority, era)) FOR VALUES IN (0);
CREATE TABLE pgslots._batch_receipt_1 PARTITION OF pgslots._batch_receipt
    (PRIMARY KEY (batch_id, priority, era)) FOR VALUES IN (1);
ALTER TABLE pgslots._batch_receipt REPLICA IDENTITY FULL;
ALTER TABLE pgslots._batch_receipt_0 REPLICA IDENTITY FULL;
ALTER TABLE pgslots._batch_receipt_1 REPLICA IDENTITY FULL;

-- False where the cursor passed messages before there were receipts.
ALTER TABLE pgslots._batch_cursor ADD has_receipts boolean NOT NULL DEFAULT false;
CREATE INDEX _batch_cursor_without_receipts ON pgslots._batch_cursor (destination_id) WHERE NOT has_receipts;

-- At most one row. Logical replication copies rows and not sequences, so this tells a copy which ids are used.
CREATE TABLE pgslots._batch_last_id (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    message_id bigint NOT NULL
);
-- A variable: the era in which the sequences were last compared with the rows.
CREATE SEQUENCE pgslots._batch_checked_era MINVALUE -2147483648;

ALTER TABLE pgslots._batch_rotation ADD audited_at timestamptz NOT NULL DEFAULT now();

ALTER TABLE pgslots._batch_destination
    ADD ordered       boolean NOT NULL DEFAULT false,
    ADD max_in_flight integer NOT NULL DEFAULT -1 CHECK (max_in_flight = -1 OR max_in_flight > 0),
    ADD rate          double precision NOT NULL DEFAULT -1 CHECK (rate = -1 OR rate > 0),
    ADD dedup_window  interval NOT NULL DEFAULT '1 hour' CHECK (dedup_window > '0'),
    ADD paused        boolean NOT NULL DEFAULT false,
    -- Whether its notices and its tally have been kept. Schema version 2 kept neither.
    ADD adopted       boolean NOT NULL DEFAULT false;

-- Only schema version 2 wrote runs.
ALTER TABLE pgslots._batch_lease
    ADD by_receipt boolean NOT NULL DEFAULT false,
    -- Whether other batches may be waiting for this one to end.
    ADD in_the_way boolean NOT NULL DEFAULT false;

ALTER TABLE pgslots._batch_history
    -- Counts the destination's batches of new messages.
    ADD turn       bigint NOT NULL DEFAULT 0,
    -- When the destination's rate allows the next batch.
    ADD paid_until timestamptz;

-- An ordered destination keeps all its messages here. One is fresh until it first goes out.
ALTER TABLE pgslots._batch_retry ADD fresh boolean NOT NULL DEFAULT false, ADD failed_at timestamptz, ADD error text;
CREATE INDEX _batch_retry_line ON pgslots._batch_retry (destination_id, fresh, id) WHERE batch_id IS NULL;
CREATE INDEX _batch_retry_priority ON pgslots._batch_retry (destination_id, priority, id) WHERE batch_id IS NULL AND priority > 0;

-- Asks claims to look at a destination from a time on. Rows are inserted and deleted, so that nobody waits for one.
CREATE TABLE pgslots._batch_notice (
    id             uuid NOT NULL DEFAULT gen_random_uuid(),
    due_at         timestamptz NOT NULL,
    destination_id integer NOT NULL,
    urgent         boolean NOT NULL,
    name           text COLLATE "C" NOT NULL,
    PRIMARY KEY (destination_id, id)
);
CREATE INDEX _batch_notice_due ON pgslots._batch_notice (urgent, due_at);

-- The keys of a track's next messages, as one snapshot saw them.
CREATE TYPE pgslots._batch_front AS (
    track    pgslots._batch_cursor,
    seen     pg_snapshot,
    messages integer,
    bytes    bigint,
    oldest   timestamptz,
    checksum bigint,
    xids     bigint[],
    ids      bigint[],
    segments smallint[],
    -- Whether the next one was left behind for lack of bytes.
    cut      boolean
);

-- What a claim knows of a destination.
CREATE TYPE pgslots._batch_look AS (
    rules        pgslots._batch_destination,
    previous     pgslots._batch_history,
    -- Those with messages to read, in the order in which to read them.
    tracks       pgslots._batch_cursor[],
    urgent       boolean,
    -- When the first returned message is due, and whether it failed.
    retry_at     timestamptz,
    retry_failed boolean,
    notices      pgslots._batch_notice[],
    noticed_at   timestamptz,
    reason       text,
    wake_at      timestamptz,
    -- Of the first track, if judging took reading it.
    front        pgslots._batch_front
);

-- Changes to a backlog, whose sum is its size.
CREATE TABLE pgslots._batch_tally (
    id             uuid NOT NULL DEFAULT gen_random_uuid(),
    messages       bigint NOT NULL,
    destination_id integer NOT NULL,
    PRIMARY KEY (destination_id, id)
);

CREATE TABLE pgslots._batch_delayed (
    id             bigint PRIMARY KEY,
    not_before     timestamptz NOT NULL,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    payload        text NOT NULL
);
CREATE INDEX _batch_delayed_due ON pgslots._batch_delayed (not_before, id);
CREATE INDEX _batch_delayed_destination ON pgslots._batch_delayed (destination_id, not_before, id);

CREATE TABLE pgslots._batch_key (
    sent_at        timestamptz NOT NULL,
    destination_id integer NOT NULL,
    digest         bytea NOT NULL,
    PRIMARY KEY (destination_id, digest)
);
CREATE INDEX _batch_key_age ON pgslots._batch_key (destination_id, sent_at);

-- The role is a name, so that a dump restores without it. The number follows a rename, on the server that gave it out.
CREATE TABLE pgslots._batch_grant (
    action       text NOT NULL,
    role         text NOT NULL,
    destinations text NOT NULL,
    role_oid     oid NOT NULL,
    server       bigint NOT NULL,
    PRIMARY KEY (action, role, destinations)
);

-- A vacuum that shortens a table takes the same lock as TRUNCATE, and so would end a dump on a standby too.
ALTER TABLE pgslots._batch_message_0 SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_message_1 SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_receipt_0 SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_receipt_1 SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_lease SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_cursor SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_retry SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_dead SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_consumer SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_delayed SET (vacuum_truncate = off, toast.vacuum_truncate = off);
ALTER TABLE pgslots._batch_destination SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_history SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_rotation SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_last_id SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_notice SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_tally SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_key SET (vacuum_truncate = off);
ALTER TABLE pgslots._batch_grant SET (vacuum_truncate = off);

-- What "pgslots monitor" records. Every key has a random part, and there is no sequence, so rows from two monitors, from a
-- logical publisher or from a restore never collide. Readers merge the rows that describe the same thing.

-- A wait, or a hold that someone waited behind.
CREATE TABLE pgslots._history_ticket (
    id               bigint PRIMARY KEY,
    since            timestamptz NOT NULL,
    -- When it was last seen.
    until            timestamptz NOT NULL,
    pid              integer,
    weight           integer NOT NULL,
    -- 'active' for a hold. A wait is 'waiting' until it has 'ended' or was 'admitted'.
    state            text NOT NULL,
    queue            text NOT NULL,
    key              text,
    role             text,
    application_name text,
    query            text,
    -- The ids of the holds that a wait was behind, the longest first.
    holders          bigint[] NOT NULL
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
CREATE INDEX _history_ticket_since ON pgslots._history_ticket (since);

-- A queue's peaks during one step of that many seconds.
CREATE TABLE pgslots._history_level (
    since           timestamptz NOT NULL,
    recorder        bigint NOT NULL,
    longest_wait_ms bigint NOT NULL,
    seconds         integer NOT NULL,
    queue_id        integer NOT NULL,
    active          integer NOT NULL,
    -- The lowest in that step.
    effective_limit integer NOT NULL,
    waiting         integer NOT NULL,
    queue           text NOT NULL,
    PRIMARY KEY (seconds, since, queue_id, recorder)
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
$step$;
UPDATE pgslots.schema_version SET version = 3;
END IF;
EXECUTE $step$
-- Defines every function and view, and retires the private functions (_name) that are gone or have changed shape.
--
-- There is no list to keep: add, change or delete the CREATE OR REPLACE. An upgrade first rehearses the definitions with
-- every private function out of the way, notes the shapes that result, and rolls that back. A function whose shape is
-- among them is replaced in place and keeps its OID. The others are renamed, so that the views stay valid until their new
-- definitions let go of them, and are then dropped. No view is dropped, so grants and users' views over ours stay.
-- A function that a table uses, in a column, constraint or index, is its migration's and is left alone.
DO $define$
DECLARE
    definitions text := $definitions$
-- Advisory lock keys: making them, probing them, and reading them back. README.md says what each kind means.

CREATE OR REPLACE FUNCTION pgslots._kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN '[0:15]={spelling,gate,slot,limit,seat,weight,arrived,admitted,lane,consumer,destination,observed,trace,bench,place,install}'::text[];

-- 16 bits of 0x7073, 4 of kind, 28 of line and 16 of number. A kind that belongs to no line has all 44 for its number.
CREATE OR REPLACE FUNCTION pgslots._key(kind text, queue_id integer, number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN x'7073000000000000'::bigint + (array_position(pgslots._kinds(), kind)::bigint << 44) + number + queue_id * 65536::bigint;

-- The slot or seat that a session tries at that turn. Sessions start in different places, so that a half-full line takes
-- about two tries. first is the key of number 1.
CREATE OR REPLACE FUNCTION pgslots._nth_try(first bigint, count integer, turn integer) RETURNS bigint
LANGUAGE sql STABLE
RETURN first + (pg_backend_pid() * 7919::bigint + turn) % count;

CREATE OR REPLACE FUNCTION pgslots._kind_of(key bigint) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN key >> 48 = x'7073'::integer THEN (pgslots._kinds())[(key >> 44) & 15] END;

CREATE OR REPLACE FUNCTION pgslots._line_of(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN ((key >> 16) & x'fffffff'::bigint)::integer;

CREATE OR REPLACE FUNCTION pgslots._number_of(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (key & x'ffff'::bigint)::integer;

CREATE OR REPLACE FUNCTION pgslots._long_number_of(key bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN key & x'fffffffffff'::bigint;

-- Queues have the lower half of the ids, and keys the upper.
CREATE OR REPLACE FUNCTION pgslots._line_of_key(queue_id integer, key text) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (x'8000000'::bigint | (hashtextextended(key COLLATE "C", queue_id) & x'7ffffff'::bigint))::integer;

CREATE OR REPLACE FUNCTION pgslots._is_line_of_key(line_id integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN line_id >= x'8000000'::integer;

CREATE OR REPLACE FUNCTION pgslots._now() RETURNS bigint
LANGUAGE sql VOLATILE
RETURN (date_part('epoch', clock_timestamp()) * 1000::float8)::bigint;

-- A key that carries the time, which an acquire has nowhere else to write.
CREATE OR REPLACE FUNCTION pgslots._stamp(kind text) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._key(kind, 0, 0) + pgslots._now();

-- A place on a bench: 42 bits of the time in steps of 10 microseconds, and 2 of the line's depth.
CREATE OR REPLACE FUNCTION pgslots._new_place(depth integer) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._key('place', 0, pgslots._long_number_of((date_part('epoch', clock_timestamp()) * 100000)::bigint << 2) + depth);

CREATE OR REPLACE FUNCTION pgslots._depth_of(place bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (place & 3)::integer;

CREATE OR REPLACE FUNCTION pgslots._is_place(key bigint, depth integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN key >> 44 = pgslots._key('place', 0, 0) >> 44 AND pgslots._depth_of(key) = depth;

-- Above zero if place is the older. The time wraps round, so the difference is read as a signed number of 44 bits.
CREATE OR REPLACE FUNCTION pgslots._seniority(place bigint, other bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN ((other - place) << 20) >> 20;

-- The first 25 bytes of a user's key, five to a lock, each after 4 bits that number it.
CREATE OR REPLACE FUNCTION pgslots._spell(key text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    digits text := left(encode(convert_to(left(key, 25), getdatabaseencoding()), 'hex'), 50);
    keys   bigint[];
BEGIN
    FOR piece IN 0 .. (length(digits) + 9) / 10 - 1 LOOP
        keys := keys || pgslots._key('spelling', 0, ('x' || piece || substr(digits, piece * 10 + 1, 10))::bit(44)::bigint);
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_spelling(keys bigint[]) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    bytes bytea := (SELECT rtrim(string_agg(substr(int8send(k), 4), '' ORDER BY k), '\x00'::bytea) FROM (SELECT DISTINCT unnest(keys) k) s);
BEGIN
    -- The last character may be cut short.
    FOR whole IN REVERSE length(bytes) .. 1 LOOP
        BEGIN
            RETURN convert_from(substr(bytes, 1, whole), getdatabaseencoding());
        EXCEPTION WHEN character_not_in_repertoire THEN
            NULL;
        END;
    END LOOP;
    RETURN '';
END
$$;

-- Probes lock and unlock in one expression, so that no cancel can fall between the two. A session's own lock probes as free.
CREATE OR REPLACE FUNCTION pgslots._nobody_holds(key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock(key) THEN pg_advisory_unlock(key) ELSE false END;

-- Shared, so that two newcomers do not take each other for a line.
CREATE OR REPLACE FUNCTION pgslots._nobody_waits(gate bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock_shared(gate) THEN pg_advisory_unlock_shared(gate) ELSE false END;

-- Those who sit hold the key shared. If it is held exclusively, or free at a second try, a probe has only met another.
CREATE OR REPLACE FUNCTION pgslots._is_only_probed(bench bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT pgslots._nobody_waits(bench) OR pgslots._nobody_holds(bench);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._nobody_sits(bench bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_holds(bench) OR pgslots._is_only_probed(bench);

-- The gate first, since a waiter takes the bench before it drops the gate.
CREATE OR REPLACE FUNCTION pgslots._is_empty(gate bigint, bench bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._nobody_waits(gate) AND pgslots._nobody_sits(bench);

-- Always true. On the path of an acquire, a call is assigned or tested, since a PERFORM costs several times as much.
CREATE OR REPLACE FUNCTION pgslots._lock_shared(keys bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key    bigint;
    locked boolean := true;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        locked := pg_advisory_xact_lock_shared(key) IS NOT NULL;
    END LOOP;
    RETURN locked;
END
$$;

-- The same for the session. Such locks count: each must be released as often as it was taken.
CREATE OR REPLACE FUNCTION pgslots._lock_for_session(keys bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key    bigint;
    locked boolean := true;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        locked := pg_advisory_lock_shared(key) IS NOT NULL;
    END LOOP;
    RETURN locked;
END
$$;

-- Says whether the session had them all. It hides the warning for one that it had not.
CREATE OR REPLACE FUNCTION pgslots._unlock_for_session(keys bigint[]) RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    key bigint;
    had boolean := true;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        had := pg_advisory_unlock_shared(key) AND had;
    END LOOP;
    RETURN had;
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

-- The whole lock table, with the key of each advisory lock that is one bigint in this database. Reading it costs as much
-- as the server has locks. The body is a string, because one that named pg_lock_status()'s columns could stop pg_upgrade.
-- prepared tells prepared transactions apart. A session's virtualtransaction is no use, as it can change during the read.
CREATE OR REPLACE FUNCTION pgslots._locks()
RETURNS TABLE (pid integer, prepared text, locktype text, relation oid, transactionid xid, mode text, granted boolean,
               waitstart timestamptz, key bigint)
LANGUAGE sql STABLE AS $$
    SELECT l.pid, CASE WHEN l.pid IS NULL THEN l.virtualtransaction END,
           l.locktype, l.relation, l.transactionid, l.mode, l.granted, l.waitstart,
           CASE WHEN l.objsubid = 1 AND l.locktype = 'advisory' AND l.database = pgslots._database_oid()
                THEN (l.classid::bigint << 32) + l.objid::bigint END
    FROM pg_catalog.pg_lock_status() l
$$;

-- What the tables mean: the route of each queue, and the entries through which a call finds it.

CREATE OR REPLACE FUNCTION pgslots._higher_limits(former integer[], capacity integer) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT array_agg(l ORDER BY l DESC)::text FROM unnest(former) l WHERE l > capacity AND capacity > 0);

CREATE OR REPLACE FUNCTION pgslots._new_line(id integer, depth integer, capacity integer, max_waiting integer, higher_limits text, revision bigint)
RETURNS pgslots._line LANGUAGE sql IMMUTABLE
RETURN ROW(id, depth, capacity, max_waiting, higher_limits, revision, pgslots._key('gate', id, 0), pgslots._key('bench', id, 0),
           pgslots._key('slot', id, 1), pgslots._key('limit', id, capacity))::pgslots._line;

CREATE OR REPLACE FUNCTION pgslots._key_from(queue pgslots._queue) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce(queue.key_from, CASE WHEN queue.key_limit >= 0 OR queue.key_max_waiting >= 0 THEN 'pgslots.key' END);

-- A pause is in force even in a queue that is only observed.
CREATE OR REPLACE FUNCTION pgslots._routes() RETURNS SETOF pgslots._route
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH in_force AS (
        SELECT q.id, q.parent_id, q.revision, q.former_limits, q.former_key_limits, q.queue_timeout_ms, q.bounded_at,
               pgslots._key_from(q) AS key_from, o.observed, CASE WHEN q.paused = 'reject' THEN q.id END AS rejecting,
               CASE WHEN q.paused IS NOT NULL THEN 0 WHEN o.observed THEN -1 ELSE q.active_limit END AS capacity,
               CASE WHEN o.observed THEN -1 ELSE q.key_limit END AS key_capacity,
               CASE WHEN o.observed THEN -1 ELSE q.max_waiting END AS max_waiting,
               CASE WHEN o.observed THEN -1 ELSE q.key_max_waiting END AS key_max_waiting,
               CASE WHEN NOT o.observed THEN nullif(q.idle_timeout_ms, 0) END AS idle_timeout_ms
        FROM pgslots._queue q, LATERAL (SELECT q.observe AND q.paused IS NULL AS observed) o
    )
    SELECT q.id,
           CASE WHEN p.capacity >= 0 OR l.limited AND p.max_waiting >= 0 THEN ARRAY[l.own, l.parent] WHEN l.limited THEN ARRAY[l.own] END,
           nullif(array_remove(ARRAY[CASE WHEN q.observed THEN q.id END, CASE WHEN p.observed THEN p.id END], NULL), '{}'),
           q.key_from, NULL::text,
           pgslots._new_line(NULL, 0, q.key_capacity, q.key_max_waiting, pgslots._higher_limits(q.former_key_limits, q.key_capacity), q.revision),
           coalesce(q.rejecting, p.rejecting), nullif(q.queue_timeout_ms, 0), CASE WHEN l.limited THEN q.idle_timeout_ms END,
           CASE WHEN greatest(q.max_waiting, q.key_max_waiting, p.max_waiting) >= 0 THEN greatest(q.bounded_at, p.bounded_at) END
    FROM in_force q LEFT JOIN in_force p ON p.id = q.parent_id, LATERAL (
        SELECT greatest(q.capacity, q.key_capacity, p.capacity) >= 0 AS limited,
               pgslots._new_line(q.id, 1, q.capacity, q.max_waiting, pgslots._higher_limits(q.former_limits, q.capacity), q.revision) AS own,
               pgslots._new_line(p.id, 2, p.capacity, p.max_waiting, pgslots._higher_limits(p.former_limits, p.capacity), p.revision) AS parent) l;
END;

-- A pattern of a binding or of destinations, for LIKE.
CREATE OR REPLACE FUNCTION pgslots._like_pattern(pattern text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(regexp_replace(pattern, E'[\\\\%_]', E'\\\\\\&', 'g'), '*', '%');

-- The entries are:
--   route ID   the queue's route, as text
--   queue ID   its name, its owner, and the roles that may name it
--   name NAME  its id
--   role OID   the role's bindings, in the order in which they are tried
--   plan NAME  the role's plan for the express path, if it has a plain queue with one line at most
--   bound      the roles that have bindings, unless they are too many to test one by one
--   plan       the express path's plan for all other roles
CREATE OR REPLACE FUNCTION pgslots._entries() RETURNS TABLE (name text, entry jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH routes AS (SELECT * FROM pgslots._routes())
    SELECT 'route ' || r.queue_id, to_jsonb(r::text) FROM routes r
    UNION ALL
    SELECT 'queue ' || q.id, jsonb_build_object('name', q.name, 'owner', min(m.role_oid::bigint) FILTER (WHERE m.relation = 'owns'),
                                                'users', array_remove(array_agg(DISTINCT m.role_oid), NULL)::text)
    FROM pgslots._queue q LEFT JOIN pgslots._queue_role m ON m.queue_id = q.id GROUP BY q.id, q.name
    UNION ALL
    SELECT 'name ' || q.name COLLATE "default", to_jsonb(q.id) FROM pgslots._queue q
    UNION ALL
    -- The pattern with the most letters of its own comes first, and the plain binding last.
    SELECT 'role ' || m.role_oid,
           jsonb_agg(jsonb_strip_nulls(jsonb_build_object('queue', m.queue_id, 'setting', m.setting, 'like', pgslots._like_pattern(m.pattern)))
                     ORDER BY length(replace(m.pattern, '*', '')) DESC NULLS LAST, length(m.pattern), m.setting COLLATE "C", m.pattern COLLATE "C")
    FROM pgslots._queue_role m WHERE m.relation <> 'granted' AND m.role_oid IS NOT NULL GROUP BY m.role_oid
    UNION ALL
    SELECT 'plan ' || m.seen_name, to_jsonb(ROW(m.role_oid, NULL, r.queue_id, r.idle_timeout_ms, CASE WHEN l.higher_limits IS NOT NULL THEN l::text END,
                                                least(l.capacity, CASE WHEN l.id IS NOT NULL THEN 8 END), l.capacity,
                                                l.gate, l.bench, l.first_slot, l.limit_key)::text)
    FROM pgslots._queue_role m JOIN routes r ON r.queue_id = m.queue_id, unnest(ARRAY[r.lines[1]]) l
    WHERE m.relation IN ('owns', 'bound') AND m.role_oid IS NOT NULL AND r.key_from IS NULL AND r.observed IS NULL AND (r.lines[2]).id IS NULL
      AND NOT EXISTS (SELECT FROM pgslots._queue_role c WHERE c.role_oid = m.role_oid AND c.relation = 'when')
    UNION ALL
    SELECT e.name, to_jsonb(e.entry)
    FROM (SELECT coalesce(array_agg(DISTINCT m.role_oid), '{}') AS roles FROM pgslots._queue_role m WHERE m.relation <> 'granted' AND m.role_oid IS NOT NULL) b,
         LATERAL (VALUES ('bound', b.roles::text), ('plan', ROW(NULL, b.roles, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::text)) e (name, entry)
    WHERE cardinality(b.roles) <= 250;
END;

-- The tables are the truth. _published() and _enabled() are copies of them in the catalog, which a waiter can read whatever
-- its snapshot and without a table lock.
--
-- Both are immutable so that the planner folds them into each expression that calls them; replacing them discards those
-- plans. Call them directly, and pass the result on: a plan does not depend on what an inlined or folded function calls.

-- A backend takes in others' catalog changes only when it starts a transaction or newly locks a relation. This
-- locks one and lets it go again, with no subtransaction. It always returns true.
CREATE OR REPLACE FUNCTION pgslots._refresh() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_indexes_size('pgslots._refresh_target'::regclass) = 0;

-- Differs after a restore or pg_upgrade, when the copy's role numbers, or its rows, may no longer be the tables'.
CREATE OR REPLACE FUNCTION pgslots._origin() RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.concat((pg_catalog.pg_control_system()).system_identifier, '/', 'pgslots._queue'::pg_catalog.regclass::pg_catalog.oid)
$$;

-- Every entry, and a version that differs whenever they do.
CREATE OR REPLACE FUNCTION pgslots._read_entries() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
DECLARE
    entries jsonb;
BEGIN
    -- A restore creates triggers after it has loaded the rows. An earlier caller would cache half of them.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pgslots._queue_role'::regclass AND tgname = 'publish') THEN
        RAISE EXCEPTION 'pgslots is not completely restored'
            USING ERRCODE = '55000', HINT = 'Wait for the restore to end, or run "pgslots migrate".';
    END IF;
    SELECT jsonb_object_agg(e.name, e.entry) INTO entries FROM pgslots._entries() e;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the table locks that the caller would otherwise keep.
    RETURN entries || jsonb_build_object('version', hashtextextended(entries::text, 0)::text);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_enabled() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    enabled boolean;
BEGIN
    SELECT s.enabled INTO enabled FROM pgslots._settings s;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN coalesce(enabled, true);
END
$$;

-- Until they are published these read the tables, so that rows restored with triggers off are seen too.
CREATE OR REPLACE FUNCTION pgslots._published() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN pgslots._read_entries(); END';

CREATE OR REPLACE FUNCTION pgslots._enabled() RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN pgslots._read_enabled(); END';

-- With many queues the entries are spread over these, so that a session loads only the few that it needs.
CREATE OR REPLACE FUNCTION pgslots._shard_0() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_1() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_2() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_3() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_4() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_5() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_6() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_7() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_8() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_9() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_10() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_11() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_12() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_13() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_14() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_15() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_16() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_17() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_18() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_19() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_20() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_21() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_22() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_23() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_24() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_25() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_26() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_27() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_28() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_29() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_30() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
CREATE OR REPLACE FUNCTION pgslots._shard_31() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';

CREATE OR REPLACE FUNCTION pgslots._shard_of(name text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '_shard_' || (hashtext(name COLLATE "C") & 31)::text;

CREATE OR REPLACE FUNCTION pgslots._entry_in_shard(name text) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry jsonb;
BEGIN
    -- So that no entry is older than the one that led to it.
    IF pgslots._refresh() THEN
        EXECUTE format('SELECT pgslots.%I() -> $1', pgslots._shard_of(name)) INTO entry USING name;
    END IF;
    RETURN entry;
END
$$;

-- config is _published().
CREATE OR REPLACE FUNCTION pgslots._entry(config jsonb, name text) RETURNS jsonb
LANGUAGE sql STABLE
RETURN CASE WHEN config ? 'sharded' THEN pgslots._entry_in_shard(name) ELSE config -> name END;

CREATE OR REPLACE FUNCTION pgslots._version(config jsonb, enabled boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN enabled THEN config ->> 'version' ELSE 'off' END;

-- The search_path that the current role gets when it logs in, which no caller can have changed.
CREATE OR REPLACE FUNCTION pgslots._login_search_path() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(
        (SELECT substr(c, length('search_path=') + 1) FROM pg_db_role_setting s, unnest(s.setconfig) c
         WHERE s.setrole IN (to_regrole(quote_ident(current_user)), 0) AND s.setdatabase IN (pgslots._database_oid(), 0)
           AND starts_with(c, 'search_path=')
         ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
        -- One who may act as this role anyway can be trusted with the path that the session began with.
        (SELECT CASE WHEN pg_has_role(session_user, current_user, 'MEMBER') THEN s.reset_val ELSE s.boot_val END
         FROM pg_settings s WHERE s.name = 'search_path'));
END
$$;

-- Gives one of the functions above a new body. That is DDL, so it fires the database's event triggers.
CREATE OR REPLACE FUNCTION pgslots._define(function_name text, body text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    existing  pg_proc;
    triggers  text := (SELECT string_agg(quote_ident(t.evtname), ', ' ORDER BY t.evtname) FROM pg_event_trigger t WHERE t.evtenabled <> 'D');
    statement text;
BEGIN
    SELECT * INTO existing FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND p.proname = function_name;
    IF existing.prosrc = body THEN
        RETURN;
    END IF;
    statement := format('CREATE OR REPLACE FUNCTION pgslots.%I() RETURNS %s LANGUAGE plpgsql IMMUTABLE '
                        'SET search_path = pg_catalog, pg_temp AS %L', function_name, existing.prorettype::regtype, body);
    -- An audit trigger may name its table with no schema, as it could for any other DDL of the owner's.
    IF triggers IS NOT NULL THEN
        PERFORM set_config('search_path', 'pg_catalog, ' || pgslots._login_search_path() || ', pg_temp', true);
    END IF;
    EXECUTE statement;
EXCEPTION
    WHEN transaction_rollback OR lock_not_available THEN
        RAISE;
    WHEN OTHERS THEN
        IF triggers IS NULL THEN
            RAISE;
        END IF;
        RAISE EXCEPTION 'an event trigger stopped pgslots from changing its limits: %', SQLERRM
            USING ERRCODE = '09000', DETAIL = pg_catalog.format('A change replaces a function, as role "%s".', current_user),
                  HINT = pg_catalog.format('Mend the event trigger (this database has %s), or turn it off with ALTER EVENT TRIGGER ... DISABLE.', triggers);
END
$$;

-- The body of a function that gives a constant in this database, and reads the tables in a copy of it.
CREATE OR REPLACE FUNCTION pgslots._constant_body(constant text, type text, reader text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format('BEGIN %sRETURN pgslots.%I(); END', CASE WHEN constant IS NOT NULL THEN
        format('IF pgslots._origin() = %L THEN RETURN %L::%s; END IF; ', pgslots._origin(), constant, type) END, reader);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._publish() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    config jsonb;
BEGIN
    -- "pgslots apply" publishes with its last change only, since each costs as much as there are queues.
    IF current_setting('pgslots.more_changes', true) = 'on' THEN
        RETURN;
    END IF;
    PERFORM pgslots._check_queue_count();
    IF EXISTS (SELECT FROM pgslots._ledger) OR EXISTS (SELECT FROM pgslots._queue) THEN
        config := pgslots._read_entries();
        -- Only the first time in this database, since the switch must not wait for a change.
        PERFORM pgslots._publish_switch() FROM pg_proc p WHERE p.oid = 'pgslots._enabled'::regproc AND strpos(p.prosrc, pgslots._origin()) = 0;
    END IF;
    IF pg_column_size(config) > 32768 THEN
        PERFORM pgslots._define(s.shard, format('BEGIN RETURN %L::jsonb; END', s.entries))
        FROM (SELECT pgslots._shard_of(e.key) AS shard, jsonb_object_agg(e.key, e.value) AS entries
              FROM jsonb_each(config) e GROUP BY 1) s;
        -- A shard that has lost its last entry must not keep it.
        PERFORM pgslots._define(s.shard, 'BEGIN RETURN NULL; END')
        FROM (SELECT p.proname::text AS shard FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND p.proname ~ '^_shard_[0-9]+$'
              EXCEPT SELECT pgslots._shard_of(name) FROM jsonb_object_keys(config) name) s;
        config := jsonb_strip_nulls(jsonb_build_object('sharded', true, 'version', config -> 'version', 'bound', config -> 'bound', 'plan', config -> 'plan'));
    END IF;
    PERFORM pgslots._define('_published', pgslots._constant_body(config::text, 'jsonb', '_read_entries'));
    PERFORM set_config('pgslots.changing', '', true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._publish_switch() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
    PERFORM pgslots._define('_enabled', pgslots._constant_body(
        coalesce((SELECT s.enabled FROM pgslots._settings s), (SELECT true FROM pgslots._queue LIMIT 1))::text, 'boolean', '_read_enabled'));
END
$$;

-- Covers rows that arrive around the functions, as in a data-only restore.
CREATE OR REPLACE FUNCTION pgslots._publish_after_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_TABLE_NAME = '_settings' THEN
        PERFORM pgslots._publish_switch();
    ELSIF current_setting('pgslots.changing', true) IS DISTINCT FROM 'on' THEN
        LOCK TABLE pgslots._ledger IN EXCLUSIVE MODE;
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

-- How a message names a line.
CREATE OR REPLACE FUNCTION pgslots._describe(route pgslots._route, line pgslots._line) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN line.depth = 0 THEN format('key %s of queue "%s"', to_json(left(route.key, 100)), pgslots._queue_name(route.queue_id))
                ELSE format('queue "%s"', pgslots._queue_name(line.id)) END;
END
$$;

-- The same for a whole route, with the limits on the way.
CREATE OR REPLACE FUNCTION pgslots._describe_limits(route pgslots._route) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format('queue "%s" (%s)', pgslots._queue_name(route.queue_id), (
        SELECT string_agg(CASE l.depth WHEN 0 THEN 'key limit ' WHEN 1 THEN 'limit '
                                       ELSE format('parent "%s" with limit ', pgslots._queue_name(l.id)) END || l.capacity, ', ')
        FROM unnest(route.lines) l WHERE l.capacity >= 0));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(route pgslots._route, weight integer) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line pgslots._line;
BEGIN
    FOREACH line IN ARRAY route.lines LOOP
        IF line.capacity > 0 AND weight > line.capacity THEN
            RAISE EXCEPTION 'weight % is above the limit of % of %', weight, line.capacity, pgslots._describe(route, line)
                USING ERRCODE = '55Q03', HINT = 'Ask for less weight, or raise the limit.';
        END IF;
    END LOOP;
END
$$;

-- Turns a caller away. The detail is JSON, for programs.
CREATE OR REPLACE FUNCTION pgslots._refuse(route pgslots._route, cause text, ahead integer, message text, hint text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = CASE WHEN cause = 'timeout' THEN '55Q01' ELSE '55Q02' END, MESSAGE = message, HINT = hint,
        DETAIL = json_strip_nulls(json_build_object(
            'cause', cause, 'queue', pgslots._queue_name(route.queue_id), 'key', left(route.key, 100), 'ahead', ahead))::text;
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
CREATE OR REPLACE FUNCTION pgslots._suspend_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := ARRAY[current_setting('statement_timeout'), coalesce(current_setting('transaction_timeout', true), '0'),
                          current_setting('client_connection_check_interval')];
    done  text := set_config('pgslots.suspended', saved::text, true);
BEGIN
    IF saved[1] <> '0' THEN
        done := set_config('statement_timeout', '0', true);
    END IF;
    IF saved[2] <> '0' THEN
        done := set_config('transaction_timeout', '0', true);
    END IF;
    IF saved[3] = '0' THEN
        BEGIN
            done := set_config('client_connection_check_interval', '1s', true);
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL; -- This operating system cannot report a closed socket.
        END;
    END IF;
    RETURN done IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._restore_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := current_setting('pgslots.suspended')::text[];
    done  text := set_config('client_connection_check_interval', saved[3], true);
BEGIN
    IF saved[1] <> '0' THEN
        done := set_config('statement_timeout', saved[1], true);
    END IF;
    IF saved[2] NOT IN ('0', 'NULL') THEN
        done := set_config('transaction_timeout', saved[2], true);
    END IF;
    done := set_config('pgslots.suspended', '', true);
    RETURN done IS NOT NULL;
END
$$;

-- Lowers one of the server's timeouts to that many milliseconds, and keeps a shorter one. It returns the value now in force.
CREATE OR REPLACE FUNCTION pgslots._shorten(setting text, most integer, is_local boolean) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF most > 0 AND current_setting(setting)::interval NOT BETWEEN '1 ms' AND most * interval '1 ms' THEN
        RETURN set_config(setting, most::text, is_local);
    END IF;
    RETURN current_setting(setting);
END
$$;

-- The lock_timeout that ends a wait at that time, or never. It errs on the late side, since _now() is rounded.
CREATE OR REPLACE FUNCTION pgslots._lock_timeout_until(deadline double precision) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF deadline IS NULL THEN
        RETURN set_config('lock_timeout', '0', true);
    END IF;
    RETURN set_config('lock_timeout', least(greatest(deadline - pgslots._now() + 1, 1), 2147483647)::integer::text, true);
END
$$;

-- How many milliseconds a head waits before it sits down. Tests shorten it.
CREATE OR REPLACE FUNCTION pgslots._patience() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots._patience', true), '')::integer, 800);

-- The admission record. The transaction-local setting pgslots.admission holds it, and so is undone by the same rollback
-- that frees the locks. Under slot_hold() it is a setting of the session. It is an array of text, because sessions that
-- were admitted before an upgrade keep theirs. Only this file knows the positions.

CREATE OR REPLACE FUNCTION pgslots._record(asked text, queue_id integer, keys bigint[], key text) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN set_config('pgslots.admission',
                  ARRAY[current_user::text, asked, queue_id::text, keys::text, NULL, NULL, NULL, key]::text, true) IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots._record_text(admission pgslots._admission) RETURNS text
LANGUAGE sql STABLE
RETURN ARRAY[admission.role, admission.asked, admission.queue_id::text, admission.keys::text,
             admission.usual_idle_timeout, admission.held_idle_timeout, NULL, admission.key]::text;

-- Reads pgslots.admission, or a copy of it. With none, every field is NULL. Version 2 kept one more lock in seventh place.
CREATE OR REPLACE FUNCTION pgslots._read_record(setting text) RETURNS pgslots._admission
LANGUAGE plpgsql STABLE SET array_nulls = on AS $$
DECLARE
    fields text[] := nullif(current_setting(setting, true), '')::text[];
BEGIN
    RETURN ROW(fields[1], fields[2], fields[3]::integer,
               CASE WHEN fields[7] IS NULL THEN fields[4]::bigint[] ELSE fields[4]::bigint[] || fields[7]::bigint END,
               fields[8], fields[5], fields[6])::pgslots._admission;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_held(admission pgslots._admission) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN admission.usual_idle_timeout IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots._slots_among(keys bigint[], line_id integer) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    key   bigint;
    slots bigint[] := '{}'::bigint[];
BEGIN
    FOREACH key IN ARRAY keys LOOP
        IF pgslots._kind_of(key) = 'slot' AND pgslots._line_of(key) = line_id THEN
            slots := slots || key;
        END IF;
    END LOOP;
    RETURN slots;
END
$$;

-- The weight for which an admission holds slots, which is the same in each line that has any.
CREATE OR REPLACE FUNCTION pgslots._weight_of(keys bigint[]) RETURNS integer
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    key bigint;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        IF pgslots._kind_of(key) = 'slot' THEN
            RETURN cardinality(pgslots._slots_among(keys, pgslots._line_of(key)));
        END IF;
    END LOOP;
    RETURN 0;
END
$$;

-- Whether the admission that the transaction already has answers this call too.
CREATE OR REPLACE FUNCTION pgslots._already_admitted(queue text, weight integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
    repeated  boolean := admission.role = current_user AND admission.asked IS NOT DISTINCT FROM queue;
    held      integer := pgslots._weight_of(admission.keys);
    asked_id  integer;
BEGIN
    IF held = 0 THEN
        RETURN repeated;
    END IF;
    asked_id := CASE WHEN repeated THEN admission.queue_id
                     WHEN queue IS NULL THEN pgslots._inherited_queue()
                     ELSE pgslots._named_queue(queue) END;
    IF asked_id <> admission.queue_id THEN
        RAISE EXCEPTION 'cannot enter queue "%": this transaction holds weight % of queue "%"',
                pgslots._queue_name(asked_id), held, pgslots._queue_name(admission.queue_id)
            USING ERRCODE = '25Q02', HINT = 'A transaction holds one admission. Use a transaction for each queue.';
    ELSIF asked_id = admission.queue_id AND weight > held THEN
        RAISE EXCEPTION 'cannot take weight % of queue "%": this transaction was admitted with weight %',
                weight, pgslots._queue_name(admission.queue_id), held
            USING ERRCODE = '25Q02', HINT = 'Ask for the whole weight in the first call.';
    END IF;
    RETURN true;
END
$$;

-- False for an admission under no limit.
CREATE OR REPLACE FUNCTION pgslots._holds_locks() RETURNS boolean
LANGUAGE sql STABLE
RETURN (current_setting('pgslots.admission')::text[])[4] <> '{}';

-- Taking slots. A newcomer and the head of a line use the same two steps: _gather() in each line, then _confirm().

-- Whether the slots held, ours included, fit the line's capacity. Only holders from before a lowering can make this false.
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(line pgslots._line, weight integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    memo    text := 'pgslots._settled_' || line.depth::text;
    settled text := concat(line.id, '/', line.revision);
    former  integer;
    held    integer := weight;
BEGIN
    IF current_setting(memo, true) = settled THEN
        RETURN true;
    END IF;
    FOREACH former IN ARRAY line.higher_limits::integer[] LOOP
        CONTINUE WHEN pgslots._nobody_holds(pgslots._key('limit', line.id, former));
        -- The list descends, so no slot above this one is held. Our own slots probe as free.
        FOR slot IN REVERSE former .. 1 LOOP
            CONTINUE WHEN pgslots._nobody_holds(pgslots._key('slot', line.id, slot));
            held := held + 1;
            EXIT WHEN held > line.capacity;
        END LOOP;
        RETURN held <= line.capacity;
    END LOOP;
    -- The earlier holders have gone, and there can be no more. Where the list is long, the session remembers that.
    IF length(line.higher_limits) > 30 THEN
        PERFORM set_config(memo, settled, false);
    END IF;
    RETURN true;
END
$$;

-- Tries each slot of the line, and returns the keys that make up the weight. After NULL, the caller may hold part of
-- them. A holder that wants more passes the slots that it has.
CREATE OR REPLACE FUNCTION pgslots._gather(line pgslots._line, weight integer, own bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    slot bigint;
    keys bigint[] := own;
BEGIN
    FOR turn IN 1 .. line.capacity LOOP
        slot := pgslots._nth_try(line.first_slot, line.capacity, turn);
        CONTINUE WHEN CASE WHEN slot = ANY (own) THEN true ELSE NOT pg_try_advisory_xact_lock(slot) END;
        keys := array_append(keys, slot);
        CONTINUE WHEN cardinality(keys) < weight;
        RETURN CASE WHEN pg_try_advisory_xact_lock_shared(line.limit_key)
                         AND (line.higher_limits IS NULL OR pgslots._fits_beside_earlier_holders(line, weight))
                    THEN array_append(keys, line.limit_key) END;
    END LOOP;
    RETURN CASE WHEN line.capacity < 0 THEN own END;
END
$$;

-- The keys that tell the views whose ticket this is, where its slots alone would not.
CREATE OR REPLACE FUNCTION pgslots._marks(route pgslots._route, weight integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys     bigint[] := ARRAY[pgslots._key('weight', route.queue_id, weight)];
    observed integer;
BEGIN
    IF route.observed IS NOT NULL THEN
        FOREACH observed IN ARRAY route.observed LOOP
            keys := array_append(keys, pgslots._key('observed', observed, weight));
        END LOOP;
    END IF;
    RETURN CASE WHEN route.key <> '' THEN array_cat(keys, pgslots._spell(route.key)) ELSE keys END;
END
$$;

-- Takes in others' changes, and says whether the route, which was read at that version, still stands.
CREATE OR REPLACE FUNCTION pgslots._still_stands(route pgslots._route, version text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- Two statements, so that the second is planned anew if the first finds a change.
    IF pgslots._refresh() THEN
        RETURN version = pgslots._version(pgslots._published(), pgslots._enabled())
            OR pgslots._is_unchanged(route);
    END IF;
    RETURN false;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_unchanged(route pgslots._route) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN route::text = pgslots._route_now(route.queue_id, route.key)::text;
END
$$;

-- Makes the gathered keys an admission, or returns NULL. The locks come before this second look at the rules: whoever
-- sees newer rules then sees these locks.
CREATE OR REPLACE FUNCTION pgslots._confirm(route pgslots._route, version text, weight integer, keys bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    stamp bigint := pgslots._stamp('admitted');
    marks bigint[];
    -- Before the next statement, so that it is planned anew if this one finds a change.
    done  boolean := pgslots._refresh();
BEGIN
    IF version <> pgslots._version(pgslots._published(), pgslots._enabled()) AND NOT pgslots._is_unchanged(route) THEN
        RETURN NULL;
    ELSIF cardinality(route.lines) > 1 OR route.observed IS NOT NULL THEN
        marks := pgslots._marks(route, weight);
        done := pgslots._lock_shared(marks);
        keys := array_cat(keys, marks);
    END IF;
    RETURN CASE WHEN done AND pg_try_advisory_xact_lock_shared(stamp) THEN array_append(keys, stamp) END;
END
$$;

-- The keys of an admission on a route with no lines, or NULL if the route has changed.
CREATE OR REPLACE FUNCTION pgslots._pass_freely(route pgslots._route, version text, weight integer) RETURNS bigint[]
LANGUAGE sql VOLATILE
RETURN CASE WHEN route.observed IS NULL THEN '{}' ELSE pgslots._confirm(route, version, weight, NULL) END;

-- Takes the whole weight in every line, if nobody waits in any. Otherwise it takes nothing, and returns NULL.
CREATE OR REPLACE FUNCTION pgslots._take(route pgslots._route, version text, weight integer, own bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line  pgslots._line;
    slots bigint[];
    keys  bigint[];
BEGIN
    FOREACH line IN ARRAY route.lines LOOP
        IF NOT pgslots._is_empty(line.gate, line.bench) THEN
            RETURN NULL;
        END IF;
    END LOOP;
    BEGIN
        FOREACH line IN ARRAY route.lines LOOP
            slots := pgslots._gather(line, weight, CASE WHEN own IS NULL THEN '{}' ELSE pgslots._slots_among(own, line.id) END);
            EXIT WHEN slots IS NULL;
            keys := array_cat(keys, slots);
        END LOOP;
        keys := CASE WHEN slots IS NOT NULL THEN pgslots._confirm(route, version, weight, keys) END;
        IF keys IS NOT NULL THEN
            RETURN keys;
        END IF;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        RETURN NULL;
    END;
END
$$;

-- Whether a holder's keys are those of today's limits. One from under other limits could not count its own slots, which
-- probe as free, and so may not take more.
CREATE OR REPLACE FUNCTION pgslots._was_admitted_under(route pgslots._route, keys bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line pgslots._line;
BEGIN
    FOREACH line IN ARRAY coalesce(route.lines, '{}') LOOP
        IF line.capacity >= 0 AND line.limit_key <> ALL (keys) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN route.lines IS NOT NULL;
END
$$;

-- The express path takes the commonest call in under half the time: no arguments, one line at most, nobody waiting. It makes
-- the moves of _take() and _admit() with the same probes, and at any doubt leaves the call to them. A differential test
-- compares the two. It saves most by not pinning search_path, so it must leave no unqualified name to resolve.

-- Also takes in others' changes.
CREATE OR REPLACE FUNCTION pgslots._nothing_is_set() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN concat(current_setting('pgslots.admission', true), current_setting('pgslots._waiter', true), current_setting('pgslots.suspended', true),
              current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = '' AND pgslots._refresh();

CREATE OR REPLACE FUNCTION pgslots._has_no_arguments(queue text, timeout interval, weight integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN queue IS NULL AND timeout IS NULL AND weight IS NOT DISTINCT FROM 1;

-- Immutable so that it is read once a plan. The path checks at each call that the plan is the current role's.
CREATE OR REPLACE FUNCTION pgslots._plan_express(config jsonb, enabled boolean) RETURNS pgslots._express_plan
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN enabled THEN coalesce(pgslots._entry(config, 'plan ' || current_user::text) #>> '{}', config ->> 'plan')
            ELSE '(,{},,,,,,,,,)' END::pgslots._express_plan;

CREATE OR REPLACE FUNCTION pgslots._is_for_caller(role oid, bound oid[]) RETURNS boolean
LANGUAGE sql STABLE
RETURN CASE WHEN role IS NOT NULL THEN pg_get_userbyid(role) = current_user
            ELSE session_user = current_user AND NOT pgslots._is_member_of_any(bound) END;

CREATE OR REPLACE FUNCTION pgslots._is_version(version text, config jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN version = config ->> 'version';

-- Says whether the caller is admitted.
CREATE OR REPLACE FUNCTION pgslots._express() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    version pg_catalog.text;
    plan    pgslots._express_plan;
    slot    bigint;
    stamp   bigint;
BEGIN
    IF NOT pgslots._nothing_is_set() THEN
        RETURN false;
    END IF;
    version := pgslots._version(pgslots._published(), true);
    plan := pgslots._plan_express(pgslots._published(), pgslots._enabled());
    IF pgslots._is_for_caller(plan.role, plan.bound) IS NOT true THEN
        RETURN false;
    ELSIF plan.gate IS NULL THEN
        RETURN pgslots._record(NULL, plan.queue_id, '{}', NULL);
    ELSIF NOT pgslots._is_empty(plan.gate, plan.bench) THEN
        RETURN false;
    END IF;
    BEGIN
        FOR turn IN 1 .. plan.tries LOOP
            slot := pgslots._nth_try(plan.first_slot, plan.capacity, turn);
            CONTINUE WHEN NOT pg_catalog.pg_try_advisory_xact_lock(slot);
            EXIT WHEN NOT (pg_catalog.pg_try_advisory_xact_lock_shared(plan.limit_key) AND pgslots._refresh());
            EXIT WHEN NOT pgslots._is_version(version, pgslots._published());
            IF plan.lowered_line IS NOT NULL OR plan.idle_timeout_ms IS NOT NULL THEN
                EXIT WHEN plan.lowered_line IS NOT NULL AND NOT pgslots._fits_beside_earlier_holders(plan.lowered_line::pgslots._line, 1);
                EXIT WHEN plan.idle_timeout_ms IS NOT NULL AND pgslots._shorten('idle_in_transaction_session_timeout', plan.idle_timeout_ms, true) IS NULL;
            END IF;
            stamp := pgslots._stamp('admitted');
            RETURN pg_catalog.pg_advisory_xact_lock_shared(stamp) IS NOT NULL
               AND pgslots._record(NULL, plan.queue_id, ARRAY[slot, plan.limit_key, stamp], NULL);
        END LOOP;
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        RETURN false;
    END;
END
$$;

-- A keeper is a cursor that owns locks. A transaction's lock cannot be released, only rolled back, and a session's would
-- leak when a cancel landed badly. But locks taken while a cursor runs belong to the cursor: they outlive the
-- subtransaction that fetched from it, pass to the transaction when it is closed, and go at once if it fails.
-- The manual does not promise this, so install/verify.sql refuses a server where it is not so.

CREATE OR REPLACE FUNCTION pgslots._undo() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'PS000';
END
$$;

-- Call it outside the subtransaction that the locks must outlive.
CREATE OR REPLACE FUNCTION pgslots._new_keeper() RETURNS refcursor
LANGUAGE plpgsql AS $$
DECLARE
    keeper refcursor;
BEGIN
    OPEN keeper NO SCROLL FOR VALUES (pgslots._lock_shared(current_setting('pgslots._keys')::bigint[])), (pgslots._undo());
    RETURN keeper;
END
$$;

-- Locks the keys, shared, in a new keeper's name. Always true.
CREATE OR REPLACE FUNCTION pgslots._keep(keeper refcursor, keys bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    passed text := set_config('pgslots._keys', keys::text, true);
BEGIN
    MOVE keeper;
    RETURN passed IS NOT NULL;
END
$$;

-- Releases what a keeper has kept, and closes it. It returns false if the keeper had ended already.
CREATE OR REPLACE FUNCTION pgslots._dismiss(keeper refcursor) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
BEGIN
    MOVE keeper;
    RETURN false;
EXCEPTION
    WHEN SQLSTATE 'PS000' THEN
        CLOSE keeper;
        RETURN true;
    WHEN invalid_cursor_name OR object_not_in_prerequisite_state THEN
        RETURN false;
END
$$;

-- Joining a line: a waiter takes a seat in each line that has a max_waiting.

-- When each of the others arrived who wait for a queue, its children included, or in a key's line. It reads the lock table.
CREATE OR REPLACE FUNCTION pgslots._arrivals(line_id integer) RETURNS bigint[]
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT s.since FROM pgslots._sessions() s
                 WHERE NOT s.active AND s.pid <> pg_backend_pid()
                   AND (line_id IN (s.queue_id, s.key_line) OR line_id = ((pgslots._queue_route(s.queue_id)).lines[2]).id));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._take_seat(line pgslots._line) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    seat bigint;
BEGIN
    FOR turn IN 1 .. line.max_waiting LOOP
        seat := pgslots._nth_try(pgslots._key('seat', line.id, 1), line.max_waiting, turn);
        IF pg_try_advisory_xact_lock(seat) THEN
            RETURN seat;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- Those who came before max_waiting was set or lowered may have no seat below it. While there can be any, which is just after
-- the change or on a bench, this counts the waiters. Otherwise the seats are exact, and it returns NULL.
CREATE OR REPLACE FUNCTION pgslots._count_if_some_lack_seats(route pgslots._route, line pgslots._line) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    -- A standby learns of the change a little late.
    doubtful_until bigint := route.bounded_at + 3000;
    memo           text := 'pgslots._all_seated_' || line.depth::text;
    settled        text := concat(line.id, '/', route.bounded_at);
    arrivals       bigint[];
BEGIN
    IF pgslots._now() > doubtful_until AND (current_setting(memo, true) = settled
            OR pgslots._nobody_sits(line.bench) AND pgslots._nobody_sits(pgslots._key('bench', line.id, 1))) THEN
        RETURN NULL;
    END IF;
    arrivals := pgslots._arrivals(line.id);
    IF doubtful_until < ALL (arrivals || pgslots._now()) THEN
        PERFORM set_config(memo, settled, false);
    END IF;
    RETURN cardinality(arrivals);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._take_seats(route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    line    pgslots._line;
    seat    bigint;
    seats   bigint[];
    waiting integer;
    setting text;
BEGIN
    FOREACH line IN ARRAY route.lines LOOP
        CONTINUE WHEN line.max_waiting < 0;
        seat := pgslots._take_seat(line);
        waiting := CASE WHEN seat IS NULL THEN line.max_waiting
                        WHEN route.bounded_at > 0 THEN pgslots._count_if_some_lack_seats(route, line) END;
        IF waiting >= line.max_waiting THEN
            setting := CASE WHEN line.depth = 0 THEN 'key_max_waiting' ELSE 'max_waiting' END;
            PERFORM pgslots._refuse(route, setting, waiting,
                format('%s is full: %s waiting, %s is %s', pgslots._describe(route, line), waiting, setting, line.max_waiting),
                format('Try again later, or raise the queue''s %s or its limit.', setting));
        END IF;
        seats := array_append(seats, seat);
    END LOOP;
    RETURN seats;
END
$$;

-- Deadlocks that PostgreSQL cannot see, because a head sleeps instead of blocking on a slot.

-- Why a lock of the waiter's own forbids it to wait, or NULL. A session that waits between its transactions keeps its
-- advisory locks: if refused, it could not even run the statement that frees them.
CREATE OR REPLACE FUNCTION pgslots._hazard(locktype text, relation oid, mode text, key bigint, for_session boolean) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN pgslots._kind_of(key) = 'admitted' THEN 'runs in a session that still holds a slot, which pgslots.slot_release() frees'
    -- Nobody waits for a batch consumer's lock.
    WHEN locktype = 'advisory' AND NOT for_session AND pgslots._kind_of(key) IS DISTINCT FROM 'consumer' THEN 'holds an advisory lock'
    -- Drivers read the system catalogs (OIDs below 16384) behind their users' backs. Predicate locks block nobody.
    WHEN locktype = 'relation' AND mode <> 'SIReadLock' AND (relation >= 16384 OR mode <> 'AccessShareLock')
    THEN 'holds a lock on ' || relation::regclass::text END;

CREATE OR REPLACE FUNCTION pgslots._refuse_hazard(route pgslots._route, hazard text) RETURNS void
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RAISE EXCEPTION 'cannot wait for %: this transaction %', pgslots._describe_limits(route), hazard
        USING ERRCODE = '25Q01', HINT = 'Call slot_acquire() first in the transaction.',
              DETAIL = 'A holder could need that lock, and PostgreSQL would not see the deadlock.';
END
$$;

-- Like PostgreSQL, we look for trouble only once a wait is long: see _survey(). But a write is cheap to notice, and a
-- session's first wait is checked at once, so that a wrong program fails in its first test.
CREATE OR REPLACE FUNCTION pgslots._check_may_wait(route pgslots._route, for_session boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        PERFORM pgslots._refuse_hazard(route, 'has already written');
    END IF;
    PERFORM pgslots._refuse_hazard(route, max(pgslots._hazard(l.locktype, l.relation, l.mode, l.key, for_session)))
    FROM pgslots._locks() l WHERE l.pid = pg_backend_pid() AND NOT for_session;
    -- From now on this setting is empty rather than missing, whatever is rolled back.
    PERFORM set_config('pgslots._has_waited', '', true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._needs_checking() RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_current_xact_id_if_assigned() IS NOT NULL OR current_setting('pgslots._has_waited', true) IS NULL;

-- A SERIALIZABLE READ ONLY DEFERRABLE transaction takes no snapshot until such a one has ended.
CREATE OR REPLACE FUNCTION pgslots._delays_safe_snapshots() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') = 'serializable' AND current_setting('transaction_read_only') = 'off';

-- Refuses to go on waiting where a line's holders all wait for a safe snapshot, and a holder waits for this transaction.
CREATE OR REPLACE FUNCTION pgslots._check_safe_snapshots(route pgslots._route) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    delayed integer[];
BEGIN
    PERFORM pg_stat_clear_snapshot();
    delayed := ARRAY(SELECT a.pid FROM pg_stat_get_activity(NULL) a WHERE pg_backend_pid() = ANY (pg_safe_snapshot_blocking_pids(a.pid)));
    PERFORM pg_stat_clear_snapshot();
    IF delayed <> '{}' AND (
            WITH holders AS MATERIALIZED (SELECT * FROM pgslots._sessions() s WHERE s.active)
            SELECT EXISTS (SELECT FROM holders h WHERE h.pid = ANY (delayed))
               AND EXISTS (SELECT FROM holders h JOIN unnest(route.lines) l ON l.id IN (h.key_line, h.queue_id, h.parent_id)
                           WHERE l.capacity >= 0 GROUP BY l.id HAVING every(coalesce(pg_safe_snapshot_blocking_pids(h.pid), '{}') <> '{}'))) THEN
        RAISE EXCEPTION 'deadlock: this SERIALIZABLE transaction waits for %, whose holders wait for a safe snapshot', pgslots._describe_limits(route)
            USING ERRCODE = '40P01', DETAIL = 'A SERIALIZABLE READ ONLY DEFERRABLE holder cannot start until this transaction has ended.',
                  HINT = 'Try again. To avoid it, wait at READ COMMITTED with pgslots.slot_reserve(), as the Go library and the proxy do.';
    END IF;
END
$$;

-- Blocks until it has the key. Hundreds of waiters that each ran the deadlock detector would stall the server, so this
-- runs as the owner, only to raise deadlock_timeout meanwhile.
CREATE OR REPLACE FUNCTION pgslots._await(key bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual text := current_setting('deadlock_timeout');
    done  boolean;
BEGIN
    BEGIN
        done := set_config('deadlock_timeout', '24d', true) IS NOT NULL;
    EXCEPTION WHEN insufficient_privilege THEN
        usual := NULL;
    END;
    done := pg_advisory_xact_lock(key) IS NOT NULL;
    RETURN done AND (usual IS NULL OR set_config('deadlock_timeout', usual, true) IS NOT NULL);
END
$$;

-- One walk along a route: through each line's gate, and then for its slots. It ends in an admission, or on the bench.

-- What a waiter holds apart from gates and slots. Bench 1 says that someone has waited long, but on an earlier line's bench.
CREATE OR REPLACE FUNCTION pgslots._waiting_keys(waiter pgslots._waiter, route pgslots._route) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys bigint[] := ARRAY[pgslots._key('weight', route.queue_id, waiter.weight), pgslots._key('arrived', 0, waiter.arrived)] || waiter.seats;
    line pgslots._line;
BEGIN
    IF route.key <> '' THEN
        keys := keys || pgslots._spell(route.key);
    END IF;
    IF waiter.places IS NOT NULL THEN
        FOREACH line IN ARRAY route.lines LOOP
            keys := keys || pgslots._key('bench', line.id, CASE WHEN line.id = ANY (waiter.benches) THEN 0 ELSE 1 END);
        END LOOP;
        keys := keys || waiter.places;
    END IF;
    RETURN keys;
END
$$;

-- The head's loop. It returns the line's keys, or NULL once it is time to stop or the route has changed. Nothing waits for
-- "any of N locks", so it sleeps between looks. Those who sit on the bench come before it, unless it is their first.
CREATE OR REPLACE FUNCTION pgslots._look(route pgslots._route, version text, line pgslots._line, weight integer, first_since bigint,
                                         until double precision)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    since  bigint := first_since;
    moment bigint;
    keys   bigint[];
    slept  boolean;
BEGIN
    LOOP
        keys := CASE WHEN first_since IS NOT NULL OR pgslots._nobody_sits(line.bench) THEN pgslots._gather(line, weight, '{}') END;
        EXIT WHEN keys IS NOT NULL;
        moment := pgslots._now();
        EXIT WHEN moment >= until;
        -- A twentieth of its time as the head, from 1 ms to 100 ms, because every key and queue can have a head.
        -- Longer where a look at every slot is itself costly. pg_sleep() rounds up to a millisecond.
        since := coalesce(since, moment);
        slept := pg_sleep((least((moment - since) / 20, 99, until - moment) + line.capacity / 100 + 0.5::float8) / 1000) IS NOT NULL;
        EXIT WHEN NOT slept OR NOT pgslots._still_stands(route, version);
    END LOOP;
    RETURN keys;
END
$$;

-- Gives the waiter a place on the bench of each of the route's first lines, and on no other. It holds the gates of those
-- where it had none, so places are in the gates' order.
CREATE OR REPLACE FUNCTION pgslots._sit(waiter pgslots._waiter, route pgslots._route, count integer) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    line  pgslots._line;
    place bigint;
BEGIN
    waiter.benches := coalesce(waiter.benches[1:count], '{}');
    waiter.places := coalesce(waiter.places[1:count], '{}');
    FOREACH line IN ARRAY route.lines[cardinality(waiter.places) + 1:count] LOOP
        LOOP
            place := pgslots._new_place(line.depth);
            EXIT WHEN pg_try_advisory_xact_lock(place);
        END LOOP;
        waiter.benches := waiter.benches || line.id;
        waiter.places := waiter.places || place;
    END LOOP;
    waiter.kept := pgslots._waiting_keys(waiter, route);
    RETURN waiter;
END
$$;

-- Returns the keys of an admission, or else the waiter as it now sits, or neither if it timed out at a gate. All that it
-- locks goes with its subtransaction, apart from what the keeper takes over.
CREATE OR REPLACE FUNCTION pgslots._walk(waiter pgslots._waiter, route pgslots._route, version text, until double precision)
RETURNS pgslots._outcome LANGUAGE plpgsql AS $$
DECLARE
    keeper    refcursor := pgslots._new_keeper();
    line      pgslots._line;
    step      integer := 0;
    has_place boolean;
    slots     bigint[];
    keys      bigint[];
    done      boolean;
BEGIN
    BEGIN
        IF waiter.kept IS NULL THEN
            waiter.seats := CASE WHEN route.bounded_at IS NOT NULL THEN pgslots._take_seats(route) END;
            done := pgslots._lock_shared(pgslots._waiting_keys(waiter, route));
        END IF;
        FOREACH line IN ARRAY route.lines LOOP
            step := step + 1;
            has_place := coalesce(waiter.benches[step] = line.id, false);
            IF NOT has_place THEN
                -- In the first line those ahead came earlier, so the queue's timeout is the head's to watch, and a change
                -- of it reaches everyone.
                done := pgslots._lock_timeout_until(waiter.arrived + least(waiter.timeout, CASE WHEN step > 1 THEN route.queue_timeout_ms END)) <> '';
                done := pgslots._await(line.gate);
            END IF;
            -- One that has lost its room here must not go on blocking a later line.
            slots := pgslots._look(route, version, line, waiter.weight, CASE WHEN has_place THEN waiter.first_since END,
                                   CASE WHEN waiter.places[step + 1] IS NULL THEN until ELSE 0 END);
            EXIT WHEN slots IS NULL;
            keys := array_cat(keys, slots);
        END LOOP;

        keys := CASE WHEN slots IS NOT NULL THEN pgslots._confirm(route, version, waiter.weight, keys) END;
        IF keys IS NULL THEN
            waiter := pgslots._sit(waiter, route, step);
            waiter.keeper := keeper::text;
        END IF;
        done := pgslots._keep(keeper, coalesce(keys, waiter.kept)) AND done IS NOT false;
        RAISE SQLSTATE 'PS000';
    EXCEPTION
        WHEN SQLSTATE 'PS000' THEN
            IF keys IS NULL THEN
                RETURN ROW(NULL, NULL, waiter)::pgslots._outcome;
            END IF;
        WHEN lock_not_available THEN
            keys := NULL;
    END;
    CLOSE keeper;
    RETURN ROW(keys, route, NULL)::pgslots._outcome;
END
$$;

-- Sitting on a bench. The setting pgslots._ahead lists the places that were ahead of the waiter's, the youngest first.
-- It is 'unknown' until the waiter has looked.

-- Reads the lock table, once for each new place. It returns the older places on that bench, and refuses a waiter that
-- holds a lock which a holder could need.
CREATE OR REPLACE FUNCTION pgslots._survey(waiter pgslots._waiter, route pgslots._route, for_session boolean) RETURNS bigint[]
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    line_id integer := waiter.benches[cardinality(waiter.benches)];
    own     bigint := waiter.places[cardinality(waiter.places)];
    me      integer := pg_backend_pid();
    bench   bigint := pgslots._key('bench', line_id, 0);
    mark    bigint := pgslots._key('weight', line_id, 0);
    ahead   bigint[];
    hazard  text;
BEGIN
    WITH locks AS (
        -- OFFSET 0 has each key worked out once.
        SELECT l.pid, l.locktype, l.relation, l.mode, l.key FROM pgslots._locks() l
        WHERE l.granted AND (l.pid = me OR l.mode = 'ShareLock') OFFSET 0
    ), sessions AS (
        SELECT l.pid <> me AND bool_or(l.key = bench) AS sits,
               -- A place tells its line only by its depth, which is 1 if the sitter has marked this line as its queue.
               CASE WHEN pgslots._is_line_of_key(line_id) THEN max(l.key) FILTER (WHERE pgslots._is_place(l.key, 0))
                    WHEN bool_or(l.key BETWEEN mark AND mark + 65535) THEN max(l.key) FILTER (WHERE pgslots._is_place(l.key, 1))
                    ELSE max(l.key) FILTER (WHERE pgslots._is_place(l.key, 2)) END AS place,
               max(pgslots._hazard(l.locktype, l.relation, l.mode, l.key, for_session))
                   FILTER (WHERE l.pid = me AND (l.key = ANY (waiter.kept)) IS NOT TRUE) AS hazard
        FROM locks l GROUP BY l.pid
    )
    SELECT array_agg(s.place ORDER BY pgslots._seniority(s.place, own)) FILTER (WHERE s.sits AND pgslots._seniority(s.place, own) > 0),
           max(s.hazard)
    INTO ahead, hazard FROM sessions s;
    PERFORM pgslots._refuse_hazard(route, hazard);
    RETURN coalesce(ahead, '{}');
END
$$;

-- A waiter with this many ahead of it is far back. Tests lower it.
CREATE OR REPLACE FUNCTION pgslots._crowd() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 100;

-- In milliseconds. Breaks cost the server something, so in a crowd they are rare.
CREATE OR REPLACE FUNCTION pgslots._slice(crowded boolean) RETURNS integer
LANGUAGE sql STABLE
RETURN pgslots._patience() * CASE WHEN crowded THEN 11 ELSE 2 END;

-- Returns the waiter's horizon.
CREATE OR REPLACE FUNCTION pgslots._note_those_ahead(places bigint[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('pgslots._ahead', array_to_string(places, ','), true);
    RETURN places[pgslots._crowd()];
END
$$;

-- Blocks until the place is given up, or until that time. It says which. Meanwhile it holds the other key, if there is one.
CREATE OR REPLACE FUNCTION pgslots._await_place(place bigint, until double precision, other bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A timeout that comes with the grant is raised at the next statement, which must be in this block too.
    IF concat(pg_advisory_xact_lock_shared(other), pgslots._lock_timeout_until(until)) <> '' THEN
        RETURN pgslots._await(place) AND pgslots._undo();
    END IF;
    RETURN false;
EXCEPTION
    WHEN SQLSTATE 'PS000' THEN RETURN true;
    WHEN lock_not_available THEN RETURN false;
END
$$;

-- Waits for those ahead to go, or until the deadline, or for one slice of time from sliced_from. It says whether the waiter is
-- now the first on its bench. Those far back hold seat 0, which tells the others that there is a crowd.
CREATE OR REPLACE FUNCTION pgslots._await_turn(waiter pgslots._waiter, deadline double precision, sliced_from bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    crowd    bigint := pgslots._key('seat', waiter.queue_id, 0);
    far_back boolean := waiter.horizon IS NOT NULL AND NOT pgslots._nobody_holds(waiter.horizon);
    until    double precision := least(deadline, sliced_from + pgslots._slice(far_back OR NOT pgslots._nobody_sits(crowd)));
    ahead    text := current_setting('pgslots._ahead');
    place    bigint;
    rest     bigint[];
BEGIN
    WHILE ahead <> '' LOOP
        IF NOT pgslots._await_place(split_part(ahead, ',', 1)::bigint, until, CASE WHEN far_back THEN crowd END) THEN
            RETURN false;
        END IF;
        -- The youngest has gone. Usually it was admitted, and so were all before it.
        rest := '{}';
        FOREACH place IN ARRAY string_to_array(ahead, ',')::bigint[] LOOP
            CONTINUE WHEN cardinality(rest) = 0 AND pgslots._nobody_holds(place);
            rest := array_append(rest, place);
        END LOOP;
        ahead := set_config('pgslots._ahead', array_to_string(rest, ','), true);
    END LOOP;
    RETURN true;
END
$$;

-- A waiter between two calls of slot_wait(). The setting pgslots._waiter describes it. Its locks stay with its keeper, so
-- that they end with the transaction, unless it is carried: then the session holds them too.

-- A client that stays away would stop the line, so the server ends its session after this many milliseconds.
CREATE OR REPLACE FUNCTION pgslots._longest_absence() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 15000;

CREATE OR REPLACE FUNCTION pgslots._read_waiter() RETURNS pgslots._waiter
LANGUAGE sql STABLE
RETURN nullif(current_setting('pgslots._waiter', true), '')::pgslots._waiter;

-- A carried waiter holds this key twice. Releasing it once shows that the session still has the place, and leaves it so.
CREATE OR REPLACE FUNCTION pgslots._token(waiter pgslots._waiter) RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY[pgslots._key('arrived', 0, waiter.arrived)];

-- Lets the waiter's place outlive its transaction.
CREATE OR REPLACE FUNCTION pgslots._carry(waiter pgslots._waiter) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    waiter.carried := true;
    RETURN concat(set_config('pgslots._waiter', waiter::text, false), set_config('pgslots._ahead', current_setting('pgslots._ahead'), false)) <> ''
       AND pgslots._lock_for_session(waiter.kept || pgslots._token(waiter));
END
$$;

-- Returns NULL, for its caller to pass on.
CREATE OR REPLACE FUNCTION pgslots._step_away(waiter pgslots._waiter, for_session boolean) RETURNS pgslots._outcome
LANGUAGE plpgsql AS $$
DECLARE
    former refcursor := waiter.keeper::refcursor;
    done   boolean;
BEGIN
    waiter.idle_timeouts := ARRAY[current_setting('idle_in_transaction_session_timeout'), current_setting('idle_session_timeout')];
    done := pgslots._shorten('idle_in_transaction_session_timeout', pgslots._longest_absence(), NOT for_session) <> '';
    -- A cursor holds the snapshot of when it was opened. So a new one takes over, unless the transaction is about to end again.
    IF NOT (for_session OR waiter.carried) THEN
        waiter.keeper := pgslots._new_keeper()::text;
        done := pgslots._keep(waiter.keeper::refcursor, waiter.kept) AND pgslots._dismiss(former);
    END IF;
    waiter.carried := false;
    done := set_config('pgslots._keeper', waiter.keeper, true) <> '' AND done;
    IF for_session THEN
        done := pgslots._shorten('idle_session_timeout', pgslots._longest_absence(), false) <> '' AND pgslots._carry(waiter);
    ELSE
        done := set_config('pgslots._waiter', waiter::text, true) <> '';
    END IF;
    RETURN NULL;
END
$$;

-- Undoes the settings of _step_away() and _carry(), apart from the list of those ahead.
CREATE OR REPLACE FUNCTION pgslots._forget(waiter pgslots._waiter) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY['idle_in_transaction_session_timeout', 'idle_session_timeout'];
    done  text := set_config('pgslots._waiter', '', NOT waiter.carried);
BEGIN
    FOR i IN 1 .. 2 LOOP
        CONTINUE WHEN current_setting(names[i]) = waiter.idle_timeouts[i];
        IF current_setting(names[i])::interval = pgslots._longest_absence() * interval '1 ms' THEN
            done := set_config(names[i], waiter.idle_timeouts[i], NOT waiter.carried);
        END IF;
    END LOOP;
    RETURN done IS NOT NULL;
END
$$;

-- Returns the waiter, with its locks in a new keeper's hands alone, so that an error leaves nothing behind. A rollback can
-- bring an old value of the setting back, so the locks have the last word: without them it returns NULL.
CREATE OR REPLACE FUNCTION pgslots._come_back() RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
    had    boolean := pgslots._forget(waiter);
    keeper refcursor;
BEGIN
    -- Its seat may be another's by now, and to lock that would be to wait.
    IF waiter.carried AND NOT pgslots._unlock_for_session(pgslots._token(waiter)) THEN
        RETURN NULL;
    END IF;
    keeper := pgslots._new_keeper();
    had := pgslots._keep(keeper, waiter.kept) AND had;
    -- That setting is gone if the keeper's transaction has ended.
    had := current_setting('pgslots._keeper') = waiter.keeper AND pgslots._dismiss(waiter.keeper::refcursor) AND had;
    IF waiter.carried THEN
        had := pgslots._unlock_for_session(waiter.kept);
    END IF;
    IF NOT had THEN
        PERFORM pgslots._dismiss(keeper);
        RETURN NULL;
    END IF;
    waiter.keeper := keeper::text;
    RETURN waiter;
END
$$;

-- Spends a slice in place of slot_wait(), at a fraction of its cost, and says whether it did. That is for a carried waiter far
-- back, which has nothing to do but wait. The place stays the session's, so the caller must give it up if it does not go on.
CREATE OR REPLACE FUNCTION pgslots._doze() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
    done   text;
BEGIN
    IF waiter.horizon IS NULL OR NOT waiter.carried OR pgslots._nobody_holds(waiter.horizon) OR NOT pgslots._refresh() THEN
        RETURN false;
    ELSIF waiter.version IS DISTINCT FROM pgslots._version(pgslots._published(), pgslots._enabled())
            OR pgslots._now() >= waiter.deadline OR pgslots._delays_safe_snapshots() THEN
        RETURN false;
    END IF;
    -- Nobody is held up by a dead client this far back, so the server can look for one less often than prepare_wait() asks.
    IF current_setting('client_connection_check_interval') = '1s' THEN
        done := set_config('client_connection_check_interval', '4s', true);
    END IF;
    done := pgslots._shorten('idle_in_transaction_session_timeout', pgslots._longest_absence(), true);
    RETURN done IS NOT NULL AND pgslots._await_place(waiter.horizon, least(waiter.deadline, pgslots._now() + pgslots._slice(true)),
                                                     pgslots._key('seat', waiter.queue_id, 0)) IS NOT NULL;
EXCEPTION WHEN query_canceled THEN
    PERFORM pgslots._come_back();
    RAISE;
END
$$;

-- Waiting: walks and spells on the bench, until the caller is admitted or refused.

-- Turns away whoever may not wait, and describes the rest.
CREATE OR REPLACE FUNCTION pgslots._arrive(route pgslots._route, asked text, weight integer, timeout double precision, for_session boolean)
RETURNS pgslots._waiter LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._needs_checking() OR route.rejecting IS NOT NULL OR current_setting('pgslots.notify_position', true) <> '' THEN
        IF pgslots._needs_checking() THEN
            PERFORM pgslots._check_may_wait(route, for_session);
        END IF;
        IF route.rejecting IS NOT NULL THEN
            PERFORM pgslots._refuse(route, 'paused', NULL, format('queue "%s" is paused, and lets nobody wait', pgslots._queue_name(route.rejecting)),
                                    'Try again after an administrator has resumed it.');
        END IF;
        IF nullif(current_setting('pgslots.notify_position', true), '')::boolean THEN
            RAISE NOTICE 'waiting for queue "%" at position %', pgslots._queue_name(route.queue_id),
                cardinality(pgslots._arrivals((route.lines[1]).id)) + 1;
        END IF;
    END IF;
    RETURN ROW(asked, route.queue_id, route.key, weight, pgslots._now(), timeout,
               NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL)::pgslots._waiter;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._time_out(waiter pgslots._waiter, route pgslots._route) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ahead integer;
BEGIN
    -- Nobody behind should wait while we count.
    PERFORM pgslots._dismiss(waiter.keeper::refcursor);
    SELECT count(*) INTO ahead FROM pgslots._sessions() s
    WHERE NOT s.active AND s.queue_id = route.queue_id AND s.since <= waiter.arrived AND s.pid <> pg_backend_pid();
    PERFORM pgslots._refuse(route, 'timeout', ahead,
        format('timed out after %s ms waiting for %s, with %s still ahead', pgslots._now() - waiter.arrived, pgslots._describe_limits(route), ahead),
        'Try again later, or raise the limit or the timeout. pgslots.tickets shows who holds the slots.');
END
$$;

-- A waiter keeps the places that lie on its route from the start, so that all hold their lines in one order.
CREATE OR REPLACE FUNCTION pgslots._follow_route(waiter pgslots._waiter, route pgslots._route) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
DECLARE
    former refcursor := waiter.keeper::refcursor;
    count  integer := 0;
BEGIN
    WHILE waiter.benches[count + 1] = (route.lines[count + 1]).id LOOP
        count := count + 1;
    END LOOP;
    waiter.key := route.key;
    IF count < cardinality(waiter.benches) THEN
        waiter.seats := ARRAY(SELECT s FROM unnest(waiter.seats) s, unnest(route.lines) l WHERE l.id = pgslots._line_of(s));
        waiter := pgslots._sit(waiter, route, count);
        waiter.keeper := pgslots._new_keeper()::text;
        PERFORM pgslots._keep(waiter.keeper::refcursor, waiter.kept), pgslots._dismiss(former);
    END IF;
    RETURN waiter;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._sits_in_former_parent(waiter pgslots._waiter, route pgslots._route) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN pgslots._depth_of(waiter.places[cardinality(waiter.places)]) = 2
   AND waiter.benches[cardinality(waiter.benches)] <> (route.lines[cardinality(route.lines)]).id;

-- Takes over from a walk that ended without an admission.
CREATE OR REPLACE FUNCTION pgslots._settle(waiter pgslots._waiter, seated pgslots._waiter, route pgslots._route) RETURNS pgslots._waiter
LANGUAGE plpgsql AS $$
BEGIN
    IF seated.kept IS NULL THEN
        PERFORM pgslots._time_out(waiter, route);
    END IF;
    PERFORM pgslots._dismiss(waiter.keeper::refcursor),
            set_config('pgslots._ahead', CASE WHEN seated.places <@ waiter.places THEN '' ELSE 'unknown' END, true);
    seated.first_since := CASE WHEN seated.places = waiter.places THEN waiter.first_since END;
    RETURN seated;
END
$$;

-- When the slice that ends in the waiter's next break began, or NULL. It takes no break unless it has something to look after,
-- because a lock timeout swallows a cancel or a statement timeout that comes in the same instant. It has where those ahead
-- would not time out first: past its first line, and in a parent behind the children's waiters.
CREATE OR REPLACE FUNCTION pgslots._break_from(waiter pgslots._waiter) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(waiter.benches) > 1 OR pgslots._delays_safe_snapshots()
            OR EXISTS (SELECT FROM string_to_table(current_setting('pgslots._ahead'), ',') p WHERE pgslots._depth_of(p::bigint) = 2) THEN
        RETURN pgslots._now();
    END IF;
    RETURN NULL;
END
$$;

-- What a statement that has waited since then checks at each break.
CREATE OR REPLACE FUNCTION pgslots._look_after(route pgslots._route, since bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    allowed double precision := date_part('epoch', current_setting('statement_timeout')::interval) * 1000;
BEGIN
    IF allowed > 0 AND pgslots._now() > since + allowed + 100 THEN
        RAISE EXCEPTION 'canceling statement due to statement timeout' USING ERRCODE = '57014';
    END IF;
    IF pgslots._delays_safe_snapshots() THEN
        PERFORM pgslots._check_safe_snapshots(route);
    END IF;
END
$$;

-- Returns the keys of the admission, with the route that they belong to. In slices, it steps away every few seconds, and
-- returns NULL. A waiter that has come back passes no route.
CREATE OR REPLACE FUNCTION pgslots._wait(waiter pgslots._waiter, route pgslots._route, version text, in_slices boolean, for_session boolean)
RETURNS pgslots._outcome LANGUAGE plpgsql AS $$
DECLARE
    since    bigint := pgslots._now();
    deadline double precision;
    outcome  pgslots._outcome;
BEGIN
    LOOP
        IF waiter.kept IS NOT NULL AND pgslots._refresh() THEN
            version := pgslots._version(pgslots._published(), pgslots._enabled());
            route := pgslots._route_now(waiter.queue_id, waiter.key);
            IF route.lines IS NULL THEN
                outcome := ROW(pgslots._pass_freely(route, version, waiter.weight), route, NULL)::pgslots._outcome;
                EXIT WHEN outcome.keys IS NOT NULL;
                CONTINUE;
            END IF;
        END IF;
        deadline := waiter.arrived + least(waiter.timeout, route.queue_timeout_ms);

        IF waiter.kept IS NOT NULL THEN
            IF pgslots._now() >= deadline THEN
                PERFORM pgslots._time_out(waiter, route);
            ELSIF pgslots._sits_in_former_parent(waiter, route) THEN
                waiter.horizon := pgslots._note_those_ahead('{}');
            ELSIF current_setting('pgslots._ahead') = 'unknown' THEN
                waiter.horizon := pgslots._note_those_ahead(pgslots._survey(waiter, route, for_session));
            END IF;
            IF NOT in_slices OR pgslots._delays_safe_snapshots() THEN
                PERFORM pgslots._look_after(route, since);
            END IF;
            IF current_setting('pgslots._ahead') <> '' THEN
                CONTINUE WHEN pgslots._await_turn(waiter, deadline, CASE WHEN in_slices THEN since ELSE pgslots._break_from(waiter) END)
                           OR NOT in_slices OR pgslots._now() >= deadline;
                waiter.deadline := deadline;
                waiter.version := version;
                RETURN pgslots._step_away(waiter, for_session);
            END IF;
            -- Those ahead may have gone because the limit rose during the survey.
            IF waiter.weight > 1 AND pgslots._still_stands(route, version) THEN
                PERFORM pgslots._check_weight_fits(route, waiter.weight);
            END IF;
            waiter := pgslots._follow_route(waiter, route);
            waiter.first_since := coalesce(waiter.first_since, pgslots._now());
        END IF;

        outcome := pgslots._walk(waiter, route, version,
                                 least(deadline, CASE WHEN in_slices THEN since ELSE pgslots._now() END + pgslots._patience()));
        EXIT WHEN outcome.keys IS NOT NULL;
        waiter := pgslots._settle(waiter, outcome.seated, route);
        IF in_slices AND pgslots._now() >= since + pgslots._patience() AND (pgslots._now() >= deadline) IS NOT TRUE THEN
            RETURN pgslots._step_away(waiter, for_session);
        END IF;
    END LOOP;
    IF waiter.keeper IS NOT NULL THEN
        PERFORM pgslots._dismiss(waiter.keeper::refcursor);
    END IF;
    RETURN outcome;
END
$$;

-- The one path: resolve the lines, take or wait, record the admission.

-- Drops every lock of ours that the session holds, as far as it holds them for itself. It reads the lock table, because
-- the error or the RESET that calls for this has taken away any note of them.
CREATE OR REPLACE FUNCTION pgslots._unlock_leftovers() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key      bigint;
    released boolean := false;
BEGIN
    FOR key IN SELECT l.key FROM pgslots._locks() l
               WHERE l.pid = pg_backend_pid() AND l.mode = 'ShareLock' AND pgslots._kind_of(l.key) <> 'consumer' LOOP
        WHILE pgslots._unlock_for_session(ARRAY[key]) LOOP
            released := true;
        END LOOP;
    END LOOP;
    -- Missing in a session that has never held, and empty after a RESET or a rollback.
    IF current_setting('pgslots._holds_are_noted', true) = '' THEN
        PERFORM set_config('pgslots._holds_are_noted', 'on', false);
    END IF;
    RETURN released;
END
$$;

-- Makes the transaction's admission the session's. It says whether there is anything to release.
CREATE OR REPLACE FUNCTION pgslots._hold(admission pgslots._admission, idle_timeout_ms integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF admission.keys = '{}' OR pgslots._is_held(admission) THEN
        RETURN admission.keys <> '{}';
    END IF;
    admission.usual_idle_timeout := current_setting('idle_in_transaction_session_timeout');
    admission.held_idle_timeout := CASE WHEN idle_timeout_ms IS NULL THEN admission.usual_idle_timeout
                                        ELSE pgslots._shorten('idle_in_transaction_session_timeout', idle_timeout_ms, false) END;
    RETURN concat(set_config('pgslots._holds_are_noted', 'on', false), set_config('pgslots.admission', pgslots._record_text(admission), false)) <> ''
       AND pgslots._lock_for_session(admission.keys);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._is_plain_call(timeout interval, weight integer) RETURNS boolean
LANGUAGE sql STABLE
RETURN timeout IS NULL AND weight IS NOT DISTINCT FROM 1
   AND concat(current_setting('pgslots.admission', true), current_setting('pgslots._waiter', true),
              current_setting('pgslots.queue', true), current_setting('pgslots.queue_timeout', true)) = '';

-- manner is 'try', 'wait', or 'slice' to return during a long wait. It gives the milliseconds waited, or NULL if the caller
-- is not admitted. It pins search_path for all that it calls.
CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, manner text, for_session boolean)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller_timeout double precision;
    version        text;
    route          pgslots._route;
    keys           bigint[];
    waiter         pgslots._waiter;
    waited         pgslots._outcome;
    done           boolean;
BEGIN
    <<admit>>
    BEGIN
        -- plpgsql prepares each expression anew in every transaction, so the common call passes one test, not five.
        IF pgslots._refresh() AND (for_session OR NOT pgslots._is_plain_call(timeout, weight)) THEN
            queue := coalesce(queue, nullif(current_setting('pgslots.queue', true), ''));
            IF weight IS DISTINCT FROM 1 THEN
                PERFORM pgslots._check_range('weight', weight, 1, 'Leave the weight out to take one slot.');
            END IF;
            IF timeout IS NOT NULL OR current_setting('pgslots.queue_timeout', true) <> '' THEN
                caller_timeout := pgslots._caller_timeout(timeout);
            END IF;
            IF (current_setting('pgslots.admission', true) <> '') IS TRUE AND pgslots._already_admitted(queue, weight) THEN
                done := NOT for_session OR pgslots._hold(pgslots._read_record('pgslots.admission'), NULL);
                EXIT admit;
            ELSIF current_setting('pgslots._waiter', true) <> '' THEN
                waiter := pgslots._come_back();
            ELSIF for_session AND current_setting('pgslots._holds_are_noted', true) = '' THEN
                done := pgslots._unlock_leftovers();
            END IF;
        END IF;

        WHILE waiter.kept IS NULL LOOP
            version := pgslots._version(pgslots._published(), pgslots._enabled());
            route := coalesce(CASE WHEN queue IS NULL AND pg_get_userbyid(pgslots._planned_role()) = current_user
                                   THEN pgslots._planned_route(pgslots._published(), pgslots._enabled(), pgslots._planned_role()) END,
                              pgslots._route_of(queue));
            IF route.key_from IS NOT NULL THEN
                route := pgslots._with_key(route, NULL);
            END IF;
            keys := CASE WHEN route.lines IS NULL THEN pgslots._pass_freely(route, version, weight)
                         ELSE pgslots._take(route, version, weight, NULL) END;
            -- A waiter looks at the rules again anyway.
            EXIT WHEN keys IS NOT NULL OR manner <> 'try' AND route.lines IS NOT NULL OR pgslots._still_stands(route, version);
        END LOOP;

        IF keys IS NULL THEN
            IF weight > 1 AND waiter.kept IS NULL THEN
                PERFORM pgslots._check_weight_fits(route, weight);
            END IF;
            IF manner = 'try' THEN
                waited := CASE WHEN waiter.kept IS NOT NULL THEN pgslots._step_away(waiter, for_session) END;
                done := CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN pgslots._restore_timeouts() END;
                RETURN NULL;
            END IF;
            waiter := coalesce(waiter, pgslots._arrive(route, queue, weight, caller_timeout, for_session));
            waited := pgslots._wait(waiter, route, version, manner = 'slice', for_session);
            IF waited.keys IS NULL THEN
                RETURN NULL;
            END IF;
            keys := waited.keys;
            route := waited.route;
        END IF;

        done := pgslots._record(coalesce(waiter.asked, queue), route.queue_id, keys, route.key);
        IF for_session THEN
            done := pgslots._hold(ROW(current_user, coalesce(waiter.asked, queue), route.queue_id, keys, route.key, NULL, NULL)::pgslots._admission,
                                  route.idle_timeout_ms);
        ELSIF route.idle_timeout_ms IS NOT NULL THEN
            done := pgslots._shorten('idle_in_transaction_session_timeout', route.idle_timeout_ms, true) <> '';
        END IF;
    END;

    IF current_setting('pgslots.suspended', true) <> '' THEN
        done := pgslots._restore_timeouts() AND done;
    END IF;
    IF waiter.arrived IS NULL THEN
        RETURN 0::double precision;
    END IF;
    RETURN greatest(pgslots._now() - waiter.arrived, 1)::double precision;
END
$$;

-- Taking a slot for a transaction. install/shortcuts.sql makes the first two in schema public as well.

CREATE OR REPLACE FUNCTION pgslots.slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
BEGIN
    IF pgslots._has_no_arguments(queue, timeout, weight) AND pgslots._express() THEN
        RETURN 0::double precision;
    END IF;
    RETURN pgslots._admit(queue, timeout, weight, 'wait', false);
END
$body$;
CREATE OR REPLACE FUNCTION pgslots.slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
BEGIN
    IF pgslots._has_no_arguments(queue, NULL, weight) AND pgslots._express() THEN
        RETURN true;
    END IF;
    RETURN pgslots._admit(queue, NULL, weight, 'try', false) IS NOT NULL;
END
$body$;

CREATE OR REPLACE FUNCTION pgslots.prepare_wait() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (current_setting('pgslots.suspended', true) <> '') IS TRUE OR pgslots._suspend_timeouts();
END
$$;

-- Like slot_acquire(), or with hold like slot_hold(), but it returns during a long wait, to be called again.
CREATE OR REPLACE FUNCTION pgslots.slot_wait(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1,
                                             hold boolean DEFAULT false)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN pgslots._admit(queue, timeout, weight, 'slice', hold IS TRUE) IS NULL THEN 'waiting'
                WHEN pgslots._holds_locks() THEN 'admitted' ELSE 'unlimited' END;
END
$$;

-- Lets a waiter's place outlive its transaction, until the next slot_wait(). It says whether there is a place.
CREATE OR REPLACE FUNCTION pgslots.keep_place() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waiter pgslots._waiter := pgslots._read_waiter();
BEGIN
    RETURN waiter.kept IS NOT NULL AND (waiter.carried OR pgslots._carry(waiter));
END
$$;

-- The queue that has admitted this transaction or session, or in which it is between two calls of slot_wait().
CREATE OR REPLACE FUNCTION pgslots.current_queue() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgslots._queue_name(coalesce((pgslots._read_record('pgslots.admission')).queue_id, (pgslots._read_waiter()).queue_id));
END
$$;

-- Carrying an admission into the next transaction, whose snapshot then dates from after the wait. Under slot_hold() there
-- is nothing to carry, and its locks are not ours to release.

CREATE OR REPLACE FUNCTION pgslots.slot_reserve(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    waited    double precision := pgslots._admit(queue, timeout, weight, 'wait', false);
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
    done      boolean := set_config('pgslots.reserved', current_setting('pgslots.admission'), false) <> '';
BEGIN
    -- slot_adopt() releases each lock once.
    IF NOT pgslots._is_held(admission) AND current_setting('pgslots.reserving', true) IS DISTINCT FROM 'on' THEN
        done := set_config('pgslots.reserving', 'on', true) <> '' AND pgslots._lock_for_session(admission.keys);
    END IF;
    RETURN CASE WHEN done THEN waited END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.reserved');
    adopted   boolean := admission.keys IS NOT NULL;
    key       bigint;
BEGIN
    IF pgslots._is_held(pgslots._read_record('pgslots.admission')) THEN
        RETURN set_config('pgslots.reserved', '', false) = '';
    END IF;
    -- A rollback can bring an old value of the setting back, so the locks have the last word.
    FOREACH key IN ARRAY coalesce(admission.keys, '{}') LOOP
        adopted := adopted AND pg_try_advisory_xact_lock_shared(key);
    END LOOP;
    IF NOT (adopted AND pgslots._unlock_for_session(admission.keys)) THEN
        RAISE EXCEPTION 'this session has no reserved slot' USING ERRCODE = '55000',
            HINT = 'Call pgslots.slot_reserve(), COMMIT AND CHAIN and pgslots.slot_adopt() on one connection.';
    END IF;
    RETURN concat(set_config('pgslots.admission', current_setting('pgslots.reserved'), true),
                  set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true),
                  pgslots._shorten('idle_in_transaction_session_timeout', (pgslots._queue_route(admission.queue_id)).idle_timeout_ms, true)) <> '';
END
$$;

-- Gives up a reserved slot, or a place in line.
CREATE OR REPLACE FUNCTION pgslots.slot_unreserve() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    had_place boolean;
BEGIN
    IF pgslots._is_held(pgslots._read_record('pgslots.admission')) THEN
        RETURN false;
    ELSIF current_setting('pgslots._waiter', true) <> '' THEN
        had_place := pgslots._dismiss((pgslots._come_back()).keeper::refcursor);
    END IF;
    IF current_setting('pgslots.suspended', true) <> '' THEN
        PERFORM pgslots._restore_timeouts();
    END IF;
    PERFORM set_config('pgslots.reserved', '', false), set_config('pgslots.reserving', '', true);
    RETURN pgslots._unlock_leftovers() OR had_place IS TRUE;
END
$$;

-- An admission that lasts across transactions, until it is released.

-- Returns the milliseconds waited, or NULL when the queue asks nothing of the caller and there is nothing to release.
CREATE OR REPLACE FUNCTION pgslots.slot_hold(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    waited double precision := pgslots._admit(queue, timeout, weight, 'wait', true);
BEGIN
    RETURN CASE WHEN pgslots._holds_locks() THEN waited END;
END
$$;

-- Safe to repeat, and after any error.
CREATE OR REPLACE FUNCTION pgslots.slot_release() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
BEGIN
    IF NOT pgslots._is_held(admission) THEN
        -- A rollback or a RESET ALL has taken the record away, and left the locks.
        RETURN pgslots.slot_unreserve();
    END IF;
    IF admission.usual_idle_timeout <> admission.held_idle_timeout
            AND admission.held_idle_timeout = current_setting('idle_in_transaction_session_timeout') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', admission.usual_idle_timeout, false);
    END IF;
    RETURN set_config('pgslots.admission', '', false) = '' AND pgslots._unlock_for_session(admission.keys);
END
$$;

-- One admission for work that spreads over several connections.

-- Raises the transaction's weight towards up_to with the slots that are free, never waiting or passing a waiter.
-- Returns the weight now held, or NULL if it was admitted under no limit.
CREATE OR REPLACE FUNCTION pgslots.slot_widen(up_to integer) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._admission := pgslots._read_record('pgslots.admission');
    weight    integer;
    version   text := pgslots._version(pgslots._published(), pgslots._enabled());
    route     pgslots._route;
    taken     bigint[];
BEGIN
    IF admission.keys = '{}' THEN
        RETURN NULL;
    ELSIF admission.keys IS NULL THEN
        RAISE EXCEPTION 'this transaction has not been admitted' USING ERRCODE = '55000', HINT = 'Call slot_acquire() first.';
    ELSIF (up_to BETWEEN 1 AND 10000) IS NOT TRUE THEN
        PERFORM pgslots._check_range('up_to', up_to, 1, 'Give the most weight that the work can use.');
    END IF;
    weight := pgslots._weight_of(admission.keys);
    route := pgslots._route_now(admission.queue_id, admission.key);
    IF pgslots._is_held(admission) THEN
        -- Behind the proxy, each further connection would queue for a slot of its own.
        RETURN greatest(weight, 1);
    ELSIF weight = 0 THEN
        PERFORM pgslots._lock_shared(pgslots._marks(route, up_to));
        RETURN up_to;
    END IF;
    WHILE weight < up_to AND pgslots._was_admitted_under(route, admission.keys) LOOP
        taken := pgslots._take(route, version, weight + 1, admission.keys);
        EXIT WHEN taken IS NULL;
        admission.keys := taken;
        weight := weight + 1;
    END LOOP;
    RETURN CASE WHEN set_config('pgslots.admission', pgslots._record_text(admission), true) <> '' THEN weight END;
END
$$;

-- Whether one session may work under another's ticket. Otherwise it could make a stranger's idle holder look busy.
CREATE OR REPLACE FUNCTION pgslots._may_share(lane_role oid, leader_role oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_has_role(lane_role, leader_role, 'MEMBER');

-- Shows this transaction among the lanes of another session's ticket, and lets its own calls for that queue through.
CREATE OR REPLACE FUNCTION pgslots.slot_share(leader_pid integer, queue text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    leader_role oid;
BEGIN
    IF (leader_pid > 0) IS NOT TRUE THEN
        RAISE EXCEPTION 'leader_pid must be a process id, not %', coalesce(leader_pid::text, 'NULL')
            USING ERRCODE = '22023', HINT = 'Give the pg_backend_pid() of the session that holds the slots.';
    ELSIF current_setting('pgslots.admission', true) <> '' THEN
        RAISE EXCEPTION 'this transaction has an admission of its own'
            USING ERRCODE = '25Q02', HINT = 'Call pgslots.slot_share() instead of slot_acquire(), not after it.';
    END IF;
    SELECT a.usesysid INTO leader_role FROM pg_stat_get_activity(leader_pid) a;
    PERFORM pg_stat_clear_snapshot();
    IF NOT pgslots._may_share(to_regrole(quote_ident(session_user)), leader_role) THEN
        RAISE EXCEPTION 'process % belongs to role "%", whose slots role "%" may not share', leader_pid, pg_get_userbyid(leader_role), session_user
            USING ERRCODE = '42501', HINT = 'Log the lanes in as the same role as their leader.';
    END IF;
    RETURN pgslots._record(coalesce(queue, nullif(current_setting('pgslots.queue', true), '')), NULL, '{}', NULL)
       AND pg_try_advisory_xact_lock_shared(pgslots._key('lane', 0, leader_pid));
END
$$;

-- What the proxy asks, beyond the public calls.

-- The settings that pick the caller's queue or key, besides its role and pgslots.queue, each after a space. An
-- answer of slot_wait() stays true for as long as these keep their values.
CREATE OR REPLACE FUNCTION pgslots._deciding_settings() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bindings jsonb := pgslots._bindings(to_regrole(quote_ident(current_user)));
    names    text[];
BEGIN
    IF session_user <> current_user THEN
        bindings := bindings || pgslots._bindings(to_regrole(quote_ident(session_user)));
    END IF;
    FOR i IN 0 .. jsonb_array_length(bindings) - 1 LOOP
        names := names || (bindings -> i ->> 'setting') || (pgslots._queue_route((bindings -> i -> 'queue')::integer)).key_from;
    END LOOP;
    IF current_setting('pgslots.queue', true) <> '' THEN
        names := names || (pgslots._own_route()).key_from;
    END IF;
    RETURN rtrim(' ' || lower(coalesce(array_to_string(names, ' '), '')));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._own_route() RETURNS pgslots._route
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._route_of(nullif(current_setting('pgslots.queue', true), ''));
BEGIN
    RETURN CASE WHEN route.key_from IS NULL THEN route ELSE pgslots._with_key(route, NULL) END;
END
$$;

-- Where a call with no arguments would wait.
CREATE OR REPLACE FUNCTION pgslots._destination(OUT queue text, OUT key text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._own_route();
BEGIN
    queue := pgslots._queue_name(route.queue_id);
    key := left(route.key, 100);
END
$$;

-- Whether a holder in the caller's queue waits for an advisory lock that the caller alone keeps from it. The caller can then
-- work in that holder's stead, and must, if either is ever to finish. It reads the lock table.
CREATE OR REPLACE FUNCTION pgslots._stalls_a_holder() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own_queue integer := (pgslots._own_route()).queue_id;
    blocked   integer[] := ARRAY(SELECT l.pid FROM pgslots._locks() l
                                 WHERE NOT l.granted AND l.locktype = 'advisory' AND pgslots._kind_of(l.key) IS NULL);
BEGIN
    IF blocked = '{}' THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM pgslots._sessions() s WHERE s.active AND s.queue_id = own_queue
                   AND CASE WHEN s.pid = ANY (blocked) THEN pg_blocking_pids(s.pid) = ARRAY[pg_backend_pid()] END);
END
$$;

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

-- A waiter occupies a connection, so an unbounded line can lock every other role out of the server.
CREATE OR REPLACE FUNCTION pgslots._warn_if_unbounded(target_id integer) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queue pgslots._queue;
BEGIN
    SELECT * INTO queue FROM pgslots._queue q WHERE q.id = target_id;
    IF coalesce(queue.paused = 'wait', greatest(queue.active_limit, queue.key_limit) >= 0 AND NOT queue.observe) AND queue.max_waiting < 0 AND (
        WITH RECURSIVE users AS (
            SELECT m.role_oid AS id FROM pgslots._queue_role m WHERE m.queue_id = target_id AND m.role_oid IS NOT NULL
            UNION
            SELECT m.member FROM pg_auth_members m JOIN users u ON u.id = m.roleid
            WHERE pgslots._is_membership(to_jsonb(m))
        )
        -- A group with no login yet counts as unbounded, and so does PUBLIC.
        SELECT count(*) > 0 AND coalesce(
            bool_or(u.id = 0 OR r.rolconnlimit < 0 OR r.rolsuper) FILTER (WHERE u.id = 0 OR r.rolcanlogin), true)
        FROM users u LEFT JOIN LATERAL (SELECT * FROM pg_roles r WHERE r.oid = u.id OFFSET 0) r ON true
    ) THEN
        RAISE WARNING 'nothing bounds the waiters of queue "%", and each occupies one of the server''s % connections',
                queue.name, current_setting('max_connections')
            USING ERRCODE = '01Q01', HINT = 'Set max_waiting on the queue, or a CONNECTION LIMIT on each role that logs in to use it.';
    END IF;
END
$$;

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
            setting_name ~ '^[a-z_][a-z0-9_$]*(\.[a-z_][a-z0-9_$]*)+$' OR setting_name IN ('session_authorization', 'role')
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
        WHEN 'max_waiting' THEN queue.max_waiting := pgslots._stored_count(setting, value, '-1 means no bound; 0 lets nobody wait.');
        WHEN 'idle_timeout' THEN queue.idle_timeout_ms := pgslots._stored_timeout(setting, value::interval);
        WHEN 'observe' THEN queue.observe := coalesce(value::boolean, false);
        WHEN 'key_from' THEN queue.key_from := pgslots._setting_name(setting, nullif(value, ''));
        WHEN 'key_limit' THEN queue.key_limit := pgslots._stored_count(setting, value, '-1 means no limit; 0 holds every key back.');
        WHEN 'key_max_waiting' THEN queue.key_max_waiting := pgslots._stored_count(setting, value, '-1 means no bound; 0 lets nobody wait.');
        WHEN 'parent' THEN queue.parent_id := pgslots._parent_for(queue, nullif(value, ''));
        ELSE RAISE EXCEPTION 'a queue has no setting "%"', left(setting, 100) USING ERRCODE = '22023', HINT =
            'The settings are active_limit, queue_timeout, max_waiting, idle_timeout, observe, key_from, key_limit, key_max_waiting and parent.';
    END CASE;
    RETURN queue;
EXCEPTION WHEN invalid_text_representation OR invalid_datetime_format OR numeric_value_out_of_range OR interval_field_overflow THEN
    RAISE EXCEPTION '% cannot be "%"', setting, left(value, 100) USING ERRCODE = '22023',
        HINT = 'Give a whole number for a limit, a duration such as "30s" for a timeout, true or false for observe, or null for none.';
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
        (active_limit, queue_timeout_ms, max_waiting, idle_timeout_ms, observe, key_from, key_limit, key_max_waiting, parent_id) =
            (queue.active_limit, queue.queue_timeout_ms, queue.max_waiting, queue.idle_timeout_ms, queue.observe, queue.key_from,
             queue.key_limit, queue.key_max_waiting, queue.parent_id),
        former_limits = pgslots._with_former(q.former_limits, q.active_limit, queue.active_limit),
        former_key_limits = pgslots._with_former(q.former_key_limits, q.key_limit, queue.key_limit),
        revision = q.revision + 1,
        -- Nobody can have waited in a queue that is new.
        bounded_at = CASE WHEN (q.max_waiting, q.key_max_waiting, q.parent_id) IS DISTINCT FROM (queue.max_waiting, queue.key_max_waiting, queue.parent_id)
                               AND q.revision > 0 THEN pgslots._now() ELSE q.bounded_at END
    WHERE q.id = queue_id AND settings <> '{}';
    PERFORM pgslots._publish();
    PERFORM pgslots._warn_if_unbounded(queue_id);
    RETURN queue.name;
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
    IF octet_length(pattern) NOT BETWEEN 1 AND 200 OR pattern ~ '^\s|\s$' THEN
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

-- A governor lowers a queue's limit by holding some of its slots for its session. That writes nothing, and ends with the
-- session. Beside the slots it holds two numbers of the queue's gate: 1, which makes it the only governor, and 2 + the limit
-- that it allows, for the views. Only the governor's own connection calls these functions, and it disconnects after any error.

CREATE OR REPLACE FUNCTION pgslots._allowance_key(queue_id integer, allowed integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('gate', queue_id, 2 + allowed);

CREATE OR REPLACE FUNCTION pgslots._allowed_by(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN pgslots._kind_of(key) = 'gate' AND pgslots._number_of(key) >= 2 THEN pgslots._number_of(key) - 2 END;

-- Says whether the session is now the queue's governor.
CREATE OR REPLACE FUNCTION pgslots._take_office(queue_id integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_try_advisory_lock(pgslots._key('gate', queue_id, 1));

-- Replaces the former mark, if there was one.
CREATE OR REPLACE FUNCTION pgslots._announce(queue_id integer, allowed integer, former integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_lock_shared(pgslots._allowance_key(queue_id, allowed));
    PERFORM pg_advisory_unlock_shared(pgslots._allowance_key(queue_id, former));
END
$$;

-- Stands in the lock manager's line for a slot, which makes others' tries fail. It says whether the session got it.
CREATE OR REPLACE FUNCTION pgslots._await_slot(slot bigint, milliseconds integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', milliseconds::text, true);
    PERFORM pg_advisory_lock_shared(slot);
    PERFORM set_config('lock_timeout', '0', true);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    -- The timeout may have come with the grant.
    RETURN pgslots._unlock_for_session(ARRAY[slot]) AND pg_try_advisory_lock_shared(slot);
END
$$;

-- Works for up to that many milliseconds towards holding all but `allowed` of the slots alone. held has a flag for each slot
-- that the session holds. While more than `allowed` are in use it holds every slot that it can, so that nobody is admitted,
-- as after a lowering of the limit. It holds them shared, which it can do beside a holder that came through the line.
CREATE OR REPLACE FUNCTION pgslots._withhold(queue_id integer, capacity integer, allowed integer, milliseconds integer,
                                             INOUT held boolean[], OUT settled boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    until     bigint := pgslots._now() + milliseconds;
    slot_0    bigint := pgslots._key('slot', queue_id, 0);
    slot      integer;
    missing   integer;
    alone     boolean[];
    contested integer[];
BEGIN
    FOR turn IN 0 .. milliseconds LOOP
        missing := capacity - allowed;
        alone := array_fill(false, ARRAY[capacity]);
        contested := '{}';
        FOREACH slot IN ARRAY ARRAY(SELECT s FROM generate_series(1, capacity) s ORDER BY held[s] IS NOT TRUE, s DESC) LOOP
            EXIT WHEN missing <= 0;
            IF held[slot] IS NOT TRUE THEN
                held[slot] := pg_try_advisory_lock_shared(slot_0 + slot);
            END IF;
            IF NOT held[slot] THEN
                contested := contested || slot;
            ELSIF pgslots._nobody_holds(slot_0 + slot) THEN
                alone[slot] := true;
                missing := missing - 1;
            END IF;
        END LOOP;
        settled := missing <= 0;
        EXIT WHEN settled OR pgslots._now() >= until;
        IF contested = '{}' THEN
            PERFORM pg_sleep((5 + capacity / 20) / 1000.0);
        ELSE
            slot := contested[1 + turn % cardinality(contested)];
            held[slot] := pgslots._await_slot(slot_0 + slot, CASE WHEN cardinality(contested) = 1 THEN 25 ELSE 1 END + capacity / 20);
        END IF;
    END LOOP;

    FOR s IN 1 .. cardinality(held) LOOP
        IF held[s] AND (s > capacity OR settled AND NOT alone[s]) THEN
            held[s] := NOT pg_advisory_unlock_shared(slot_0 + s);
        END IF;
    END LOOP;
END
$$;

-- The lock table, decoded. It runs with the reader's own rights.

-- A row for each holder and waiter. A waiter's rank in its first line, and in its queue's if that comes second, is lowest for
-- the next to be admitted. In the other rows active is NULL: a lane has its leader, a governor the limit that it allows, and
-- with_others adds every other transaction on the server.
CREATE OR REPLACE FUNCTION pgslots._sessions(with_others boolean DEFAULT false)
RETURNS TABLE (pid integer, active boolean, queue_id integer, parent_id integer, key_line integer, spelling bigint[], weight integer,
               observed integer[], since bigint, key_rank bigint[], queue_rank bigint[], leader integer, prepared_xids xid[],
               allowed integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.*, pgslots._kind_of(l.key) AS kind, pgslots._line_of(l.key) AS line, pgslots._number_of(l.key) AS number
        FROM (SELECT * FROM pgslots._locks() OFFSET 0) l
        WHERE pgslots._kind_of(l.key) IS NOT NULL OR l.locktype = 'transactionid' AND l.pid IS NULL
           OR with_others AND l.locktype = 'virtualxid'
    ), ranked AS (
        -- The bench by its places, then the head, then those at the gate as they came.
        SELECT l.*, l.kind IN ('gate', 'bench', 'limit', 'slot') AND pgslots._is_line_of_key(l.line) AS of_key,
               max(l.line) FILTER (WHERE l.kind = 'weight') OVER own AS marked,
               CASE WHEN l.kind = 'place' AND l.mode = 'ShareLock'
                    THEN ARRAY[0, -pgslots._seniority(l.key, (SELECT pgslots._new_place(0)))]
                    WHEN l.kind = 'gate' AND l.number = 0 AND l.mode = 'ExclusiveLock'
                    THEN ARRAY[2 - l.granted::integer, (date_part('epoch', l.waitstart) * 1000000)::bigint] END AS rank
        FROM locks l WINDOW own AS (PARTITION BY l.pid, l.prepared)
    ), sessions AS (
        SELECT l.pid,
               -- A holder in one line alone has no mark, and neither has a waiter from version 2.
               coalesce(l.marked, max(l.line) FILTER (WHERE l.kind IN ('gate', 'limit', 'observed'))) AS queue_id,
               max(l.line) FILTER (WHERE l.kind IN ('limit', 'observed') AND NOT l.of_key AND l.line <> l.marked) AS parent_id,
               max(l.line) FILTER (WHERE l.of_key) AS key_line,
               array_agg(l.key) FILTER (WHERE l.kind = 'spelling') AS spelling,
               max(l.number) FILTER (WHERE l.kind IN ('weight', 'observed')) AS asked,
               count(DISTINCT l.key) FILTER (WHERE l.kind = 'slot' AND l.granted)::integer AS slots,
               array_agg(l.line) FILTER (WHERE l.kind = 'observed') AS observed,
               max(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'arrived') AS arrived,
               min(pgslots._long_number_of(l.key)) FILTER (WHERE l.kind = 'admitted') AS admitted,
               min(l.rank) FILTER (WHERE l.of_key OR l.kind = 'place' AND pgslots._depth_of(l.key) = 0) AS key_rank,
               min(l.rank) FILTER (WHERE l.kind = 'gate' AND l.line = coalesce(l.marked, l.line)
                                      OR l.kind = 'place' AND pgslots._depth_of(l.key) = 1) AS queue_rank,
               bool_or(l.rank IS NOT NULL OR l.kind = 'bench' AND l.mode = 'ShareLock') AS in_line,
               max(pgslots._long_number_of(l.key) & x'7fffffff'::bigint) FILTER (WHERE l.kind = 'lane')::integer AS leader,
               array_agg(l.transactionid) FILTER (WHERE l.locktype = 'transactionid') AS prepared_xids,
               min(pgslots._allowed_by(l.key)) FILTER (WHERE l.kind = 'gate') AS allowed,
               bool_or(l.locktype = 'virtualxid') AS in_transaction
        FROM ranked l GROUP BY l.pid, l.prepared, l.marked
    )
    SELECT s.pid, t.active, s.queue_id, s.parent_id, s.key_line, s.spelling,
           coalesce(s.asked, CASE WHEN s.admitted IS NOT NULL THEN s.slots END, 1), s.observed, coalesce(s.admitted, s.arrived),
           s.key_rank, s.queue_rank, s.leader, s.prepared_xids, s.allowed
    FROM sessions s, LATERAL (
        -- Slots without the admission's stamp are an attempt that may yet be undone.
        SELECT CASE WHEN s.leader IS NOT NULL OR s.queue_id IS NULL THEN NULL
                    WHEN s.admitted IS NOT NULL THEN CASE WHEN s.slots > 0 OR s.asked > 0 THEN true END
                    WHEN s.in_line AND s.arrived IS NOT NULL THEN false END AS active) t
    WHERE t.active IS NOT NULL OR s.leader IS NOT NULL OR s.allowed IS NOT NULL OR s.in_transaction;
END
$$;

-- Who holds and who waits. It all runs with the reader's own rights.

-- Everyone who counts in a queue, from one read of the lock table. state is one of:
--   active, waiting  a ticket
--   governing        the queue's governor; its weight is the limit that it allows
--   uncalled         a transaction that took no ticket, but would be an observed queue's if it did
-- stamp is since in milliseconds, which pg_locks shows to all.
-- A function, because a view that named the system views' columns could stop pg_upgrade.
CREATE OR REPLACE FUNCTION pgslots._occupants()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean, key text, parent_id integer, stamp bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    observing boolean := pgslots._enabled() AND EXISTS (SELECT FROM pgslots._queue q WHERE q.observe);
BEGIN
    -- pg_stat_activity is otherwise frozen for the reader's transaction, while locks are always current.
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH sessions AS MATERIALIZED (
        SELECT s.*, a.usesysid, a.usename, a.backend_start, a.xact_start, a.state, a.state_change, a.application_name, a.query,
               -- The type is NULL where the session is hidden from the reader.
               s.active IS NULL AND s.leader IS NULL AND s.allowed IS NULL AND a.datid = pgslots._database_oid() AND a.usesysid IS NOT NULL
                   AND coalesce(a.backend_type = 'client backend', true) AND NOT pgslots._only_watches(a.pid, a.application_name) AS uncalled
        FROM pgslots._sessions(observing) s LEFT JOIN pg_stat_activity a ON a.pid = s.pid
    ), lanes AS (
        SELECT l.leader, array_agg(l.pid ORDER BY l.pid) AS pids, bool_or(l.state = 'active') AS working, max(l.state_change) AS changed
        FROM sessions l JOIN sessions s ON s.pid = l.leader WHERE pgslots._may_share(l.usesysid, s.usesysid) GROUP BY l.leader
    ), tickets AS (
        SELECT s.*, l.pids, greatest(s.state_change, l.changed) AS changed,
               s.active AND s.state LIKE 'idle in transaction%' AND l.working IS NOT TRUE AS idle,
               -- Keys take turns: first each key's first waiter, then each key's second.
               CASE WHEN s.key_line IS NULL THEN 1 ELSE row_number() OVER own_line END AS turn,
               first_value(s.queue_rank) OVER own_line AS turn_rank
        FROM sessions s LEFT JOIN lanes l ON l.leader = s.pid WHERE s.active IS NOT NULL
        WINDOW own_line AS (PARTITION BY coalesce(s.key_line, -s.pid), s.active ORDER BY s.key_rank, s.since)
    ), presumed AS MATERIALIZED (
        SELECT s.usesysid, s.application_name, pgslots._queue_route(pgslots._presumed_queue(s.usesysid, s.application_name)) AS route
        FROM sessions s WHERE s.uncalled GROUP BY s.usesysid, s.application_name
    ), occupants AS (
        SELECT t.queue_id, t.pid,
               coalesce(t.usename, (SELECT p.owner FROM pg_prepared_xacts p WHERE p.transaction = ANY (t.prepared_xids)))::text AS role,
               CASE WHEN t.active THEN 'active' ELSE 'waiting' END AS state,
               CASE WHEN NOT t.active THEN row_number() OVER (PARTITION BY t.queue_id, t.active ORDER BY t.turn, t.turn_rank, t.since, t.pid)::integer END AS place,
               t.weight, t.since AS stamp, t.backend_start, CASE WHEN t.state IS NOT NULL THEN t.idle END AS idle,
               CASE WHEN t.idle THEN t.changed END AS idle_since, t.application_name, t.query, t.pids, t.observed,
               coalesce(pgslots._read_spelling(t.spelling), CASE WHEN t.key_line IS NOT NULL THEN '' END) AS key, t.parent_id
        FROM tickets t
        UNION ALL
        SELECT s.queue_id, s.pid, s.usename::text, 'governing', NULL, s.allowed, NULL, s.backend_start, NULL, NULL,
               s.application_name, s.query, NULL, NULL, NULL, NULL
        FROM sessions s WHERE s.allowed IS NOT NULL
        UNION ALL
        SELECT (k.route).queue_id, s.pid, s.usename::text, 'uncalled', NULL, 1, (date_part('epoch', s.xact_start) * 1000)::bigint, s.backend_start,
               NULL, NULL, s.application_name, s.query, NULL, (k.route).observed,
               pgslots._visible_setting((k.route).key_from, s.usesysid, s.application_name), NULL
        FROM sessions s JOIN presumed k USING (usesysid, application_name) WHERE s.uncalled AND (k.route).observed IS NOT NULL
    ), keyed AS (
        SELECT o.*, q.parent_id AS parent_now, o.state IN ('active', 'uncalled') AS running, q.active_limit, q.key_limit,
               coalesce(o.key, CASE WHEN o.state IN ('active', 'waiting') AND pgslots._key_from(q) IS NOT NULL THEN '' END) AS known_key
        FROM occupants o LEFT JOIN pgslots._queue q ON q.id = o.queue_id
    )
    SELECT o.queue_id, o.pid, o.role, o.state, o.place, o.weight,
           -- backend_start is NULL exactly where pg_stat_activity hides a session's details from the reader.
           CASE WHEN o.backend_start IS NOT NULL OR pg_has_role('pg_read_all_stats', 'USAGE') THEN to_timestamp(o.stamp / 1000.0) END,
           o.idle, o.idle_since, o.application_name, CASE WHEN o.backend_start IS NOT NULL THEN o.query END, coalesce(o.pids, '{}'),
           coalesce(o.queue_id = ANY (o.observed) AND (
                        sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY o.queue_id ORDER BY o.stamp, o.pid) > nullif(o.active_limit, -1)
                        OR o.known_key IS NOT NULL
                           AND sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY o.queue_id, o.known_key ORDER BY o.stamp, o.pid) > nullif(o.key_limit, -1))
                    OR p.id = ANY (o.observed)
                       AND sum(o.weight) FILTER (WHERE o.running) OVER (PARTITION BY p.id ORDER BY o.stamp, o.pid) > nullif(p.active_limit, -1), false),
           o.known_key, CASE o.state WHEN 'active' THEN o.parent_id WHEN 'governing' THEN NULL ELSE o.parent_now END, o.stamp
    FROM keyed o LEFT JOIN pgslots._queue p ON p.id = coalesce(o.parent_now, o.queue_id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._tickets()
RETURNS TABLE (queue_id integer, pid integer, role text, state text, "position" integer, weight integer,
               since timestamptz, idle boolean, idle_since timestamptz, application_name text, query text, lanes integer[],
               would_wait boolean, key text, parent_id integer, stamp bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM pgslots._occupants() o WHERE o.state IN ('active', 'waiting');
END
$$;

CREATE OR REPLACE VIEW pgslots.tickets AS
SELECT n.queue, t.pid, t.role, t.state, t."position", t.weight, t.since,
       t.idle, t.idle_since, t.application_name, t.query, t.lanes, t.would_wait, t.key
FROM pgslots._tickets() t, LATERAL (SELECT pgslots._queue_name(t.queue_id) AS queue OFFSET 0) n
WHERE n.queue IS NOT NULL
ORDER BY 1, t.state, t."position", t.since, t.pid;

-- The queues with their settings and totals, and the roles' bindings.

-- The ties that are in force, by today's names.
CREATE OR REPLACE FUNCTION pgslots._ties()
RETURNS TABLE (queue_id integer, relation text, role text, setting text, pattern text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT m.queue_id, m.relation, coalesce(r.rolname::text, 'public') COLLATE "default", m.setting, m.pattern
    FROM pgslots._queue_role m LEFT JOIN pg_roles r ON r.oid = m.role_oid WHERE m.role_oid = 0 OR r.oid IS NOT NULL;
END
$$;

-- A parent's figures include its children's.
CREATE OR REPLACE FUNCTION pgslots._queues()
RETURNS TABLE (queue text, active_limit integer, active integer, waiting integer, idle_holders integer, waiting_since timestamptz,
               queue_timeout interval, max_waiting integer, idle_timeout interval, roles text[], granted_to text[], own_role text,
               observe boolean, would_wait integer, paused boolean, rejecting boolean,
               key_from text, key_limit integer, key_max_waiting integer, parent text, effective_limit integer, governor_pid integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH ties AS MATERIALIZED (
        SELECT t.queue_id, array_agg(t.role ORDER BY t.role COLLATE "C") FILTER (WHERE t.relation IN ('owns', 'bound')) AS roles,
               array_agg(t.role ORDER BY t.role COLLATE "C") FILTER (WHERE t.relation = 'granted') AS granted_to,
               min(t.role) FILTER (WHERE t.relation = 'owns') AS own_role
        FROM pgslots._ties() t GROUP BY t.queue_id
    ), totals AS MATERIALIZED (
        SELECT l.id, sum(t.weight) FILTER (WHERE t.state = 'active')::integer AS active,
               count(*) FILTER (WHERE t.state = 'waiting')::integer AS waiting,
               count(*) FILTER (WHERE t.idle)::integer AS idle,
               count(*) FILTER (WHERE t.would_wait)::integer AS would_wait,
               min(t.since) FILTER (WHERE t.state = 'waiting') AS waiting_since,
               bool_or(t.since IS NULL) FILTER (WHERE t.state IN ('active', 'waiting')) AS hidden,
               min(t.weight) FILTER (WHERE t.state = 'governing') AS allowed,
               min(t.pid) FILTER (WHERE t.state = 'governing') AS governor_pid
        FROM pgslots._occupants() t, unnest(ARRAY[t.queue_id, t.parent_id]) l (id) WHERE l.id IS NOT NULL GROUP BY l.id
    )
    SELECT CASE WHEN m.own_role <> q.name THEN coalesce(pgslots._queue_name(q.id), q.name) ELSE q.name END COLLATE "default",
           q.active_limit, coalesce(t.active, 0), coalesce(t.waiting, 0),
           CASE WHEN t.hidden IS NOT TRUE THEN coalesce(t.idle, 0) END, CASE WHEN NOT t.hidden THEN t.waiting_since END,
           q.queue_timeout_ms * interval '1 ms', q.max_waiting, q.idle_timeout_ms * interval '1 ms',
           coalesce(m.roles, '{}'), coalesce(m.granted_to, '{}'), m.own_role,
           q.observe, coalesce(t.would_wait, 0), q.paused IS NOT NULL, q.paused IS NOT DISTINCT FROM 'reject',
           pgslots._key_from(q), q.key_limit, q.key_max_waiting, CASE WHEN q.parent_id IS NOT NULL THEN pgslots._queue_name(q.parent_id) END,
           least(q.active_limit, t.allowed), t.governor_pid
    FROM pgslots._queue q LEFT JOIN ties m ON m.queue_id = q.id LEFT JOIN totals t ON t.id = q.id;
END
$$;

CREATE OR REPLACE VIEW pgslots.queues AS SELECT * FROM pgslots._queues() ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.bindings AS
SELECT t.role, pgslots._queue_name(t.queue_id) AS queue, t.setting, t.pattern FROM pgslots._ties() t WHERE t.relation <> 'granted'
ORDER BY 1, 3, 4;

-- Transactions of a limited role that hold no slot. It runs with the reader's own rights.

-- Of another session's settings only these two can be seen.
CREATE OR REPLACE FUNCTION pgslots._visible_setting(setting text, role oid, application_name text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE setting WHEN 'application_name' THEN application_name WHEN 'session_authorization' THEN pg_get_userbyid(role)::text END;

-- The reader, a governor and a monitor are no part of the workload, even if they log in as one of its roles.
CREATE OR REPLACE FUNCTION pgslots._only_watches(pid integer, application_name text) RETURNS boolean
LANGUAGE sql STABLE
RETURN pid = pg_backend_pid() OR application_name IN ('pgslots govern', 'pgslots monitor');

-- The queue that another session's unnamed call would get. A condition on a setting that cannot be seen counts as unmet.
-- But if that one could have sent it to a queue that gives no ticket, there is no telling.
CREATE OR REPLACE FUNCTION pgslots._presumed_queue(role oid, application_name text) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    binding jsonb;
    value   text;
BEGIN
    FOR binding IN SELECT jsonb_array_elements(pgslots._bindings(role)) LOOP
        value := pgslots._visible_setting(binding ->> 'setting', role, application_name);
        IF pgslots._matches(binding, value) THEN
            RETURN (binding -> 'queue')::integer;
        END IF;
        EXIT WHEN value IS NULL AND NOT pgslots._gives_tickets((binding -> 'queue')::integer);
    END LOOP;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._gives_tickets(queue_id integer) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._queue_route(queue_id);
BEGIN
    RETURN route.lines IS NOT NULL OR route.observed IS NOT NULL;
END
$$;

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
          AND NOT pgslots._only_watches(a.pid, a.application_name) AND a.pid <> ALL (ticketed)
          -- About to acquire, or letting go.
          AND a.query !~* '^\s*((begin|start\s+transaction|set|commit|end|rollback)\M[^;]*(;\s*|$))*$'
          AND NOT (a.query ~* '\mprepare_wait\M' OR a.state = 'active' AND a.query ~* '\mslot_[a-z_]+\s*\(')
    ), kinds AS MATERIALIZED (
        SELECT s.usesysid, s.application_name, pgslots._presumed_queue(s.usesysid, s.application_name) AS queue_id
        FROM sessions s GROUP BY s.usesysid, s.application_name
    )
    SELECT pgslots._queue_name(k.queue_id), s.pid, s.usename::text, s.xact_start, s.state LIKE 'idle%', s.application_name, s.query
    FROM sessions s JOIN kinds k USING (usesysid, application_name)
    WHERE pgslots._gives_tickets(k.queue_id);
END
$$;

CREATE OR REPLACE VIEW pgslots.bypassers AS
SELECT b.queue, b.pid, b.role, b.since, b.idle, b.application_name, b.query FROM pgslots._bypassers() b
ORDER BY b.queue, b.since, b.pid;

-- What "pgslots doctor" and "pgslots advise" need to know, so that they decode no lock and follow no grant themselves.

-- Locks in our range that no holder, waiter or governor explains. An acquire holds its first locks for an instant before its stamp.
CREATE OR REPLACE FUNCTION pgslots._stray_locks() RETURNS TABLE (pid integer, key bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT l.pid, l.key FROM (
        SELECT l.pid, l.key, pgslots._kind_of(l.key) AS kind,
               bool_or(pgslots._kind_of(l.key) IN ('arrived', 'admitted') OR pgslots._allowed_by(l.key) IS NOT NULL)
                   OVER (PARTITION BY l.pid, l.prepared) AS stamped
        FROM pgslots._locks() l WHERE pgslots._kind_of(l.key) IS NOT NULL) l
    WHERE CASE WHEN l.kind = 'install' THEN l.key <> pgslots._key('install', 0, 0)
               ELSE NOT l.stamped AND l.kind NOT IN ('lane', 'consumer', 'destination') END;
END
$$;

-- Each role that can use a queue, through its groups too. bound says that it need not name the queue. PUBLIC is 0.
CREATE OR REPLACE FUNCTION pgslots._users() RETURNS TABLE (queue text, role oid, bound boolean)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE users AS (
        SELECT m.queue_id, m.role_oid AS id, m.relation <> 'granted' AS by_binding FROM pgslots._queue_role m WHERE m.role_oid IS NOT NULL
        UNION
        SELECT u.queue_id, m.member, u.by_binding FROM pg_auth_members m JOIN users u ON u.id = m.roleid WHERE pgslots._is_membership(to_jsonb(m))
    )
    SELECT pgslots._queue_name(u.queue_id), u.id, bool_or(u.by_binding) FROM users u GROUP BY u.queue_id, u.id;
END
$$;

-- The queue that a role gets from its groups, whatever its settings.
CREATE OR REPLACE FUNCTION pgslots._group_queue(role oid) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT q.id FROM unnest(pgslots._groups(role)) WITH ORDINALITY g (id, nearness), pgslots._plain_queue(g.id) q (id)
            WHERE q.id IS NOT NULL ORDER BY g.nearness LIMIT 1);
END
$$;

-- Ties to a role that this server lacks, or that has another name now than a dump would give it.
CREATE OR REPLACE FUNCTION pgslots._stale_roles() RETURNS TABLE (stored_name text, current_name text, queue text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT m.seen_name, r.rolname::text COLLATE "default", pgslots._queue_name(m.queue_id)
    FROM pgslots._queue_role m LEFT JOIN pg_roles r ON r.oid = m.role_oid WHERE m.role_oid IS NULL OR r.rolname <> m.seen_name;
END
$$;

-- Queues that had roles, and have none left.
CREATE OR REPLACE FUNCTION pgslots._deserted_queues() RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT q.name COLLATE "default" FROM pgslots._queue q LEFT JOIN pgslots._queue_role m ON m.queue_id = q.id LEFT JOIN pg_roles r ON r.oid = m.role_oid
    WHERE NOT EXISTS (SELECT FROM pgslots._queue child WHERE child.parent_id = q.id)
    GROUP BY q.id HAVING (q.made_for_role OR count(m.id) > 0) AND count(m.id) FILTER (WHERE r.oid IS NOT NULL OR m.role_oid = 0 OR m.role_oid IS NULL) = 0;
END
$$;

-- For calls that were under way when version 2 was upgraded. They carry on in their old code, which calls these by name.
-- Nothing else does. Each keeps its old shape, and hands over to today's pieces as soon as it can.

-- The express path now always gives way to _admit(), and there is no blocking on a slot.
CREATE OR REPLACE FUNCTION pgslots._is_plain_call(queue text, timeout interval, weight integer) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._route(config jsonb) RETURNS jsonb LANGUAGE sql RETURN NULL::jsonb;
CREATE OR REPLACE FUNCTION pgslots._is_own_route(route jsonb) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._let_through(route jsonb) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._limit_key_if_no_line(route jsonb) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._try_slots(route jsonb) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._announce(limit_key bigint) RETURNS bigint LANGUAGE sql RETURN NULL::bigint;
CREATE OR REPLACE FUNCTION pgslots._confirm(route jsonb, slot bigint, limit_key bigint, stamp bigint) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._is_brisk(ahead integer, arrived timestamptz) RETURNS boolean LANGUAGE sql RETURN false;
CREATE OR REPLACE FUNCTION pgslots._next_slot(queue_id integer, active_limit integer) RETURNS integer LANGUAGE sql RETURN NULL::integer;
CREATE OR REPLACE FUNCTION pgslots._await_slot(queue_id integer, slot integer) RETURNS boolean LANGUAGE sql RETURN NULL::boolean;
CREATE OR REPLACE FUNCTION pgslots._tick() RETURNS bigint LANGUAGE sql RETURN 0;
CREATE OR REPLACE FUNCTION pgslots._trace(slot_key bigint, tick bigint) RETURNS bigint LANGUAGE sql RETURN slot_key;
CREATE OR REPLACE FUNCTION pgslots._fits_beside_earlier_holders(queue_id integer, weight integer, rules jsonb) RETURNS boolean LANGUAGE sql RETURN false;

CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, may_wait boolean, for_session boolean DEFAULT false)
RETURNS double precision LANGUAGE sql
RETURN pgslots._admit(queue, timeout, weight, CASE WHEN may_wait THEN 'wait' ELSE 'try' END, for_session);

CREATE OR REPLACE FUNCTION pgslots._session_holds() RETURNS boolean
LANGUAGE sql STABLE
RETURN pgslots._is_held(pgslots._read_record('pgslots.admission'));

-- The old code asks whether a queue has rules, and takes its timeout from them.
CREATE OR REPLACE FUNCTION pgslots._config() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT jsonb_build_object('bound', '{0}', 'roles', '{}'::jsonb, 'observed', '{}'::jsonb, 'rules', coalesce(jsonb_object_agg(r.queue_id,
                       jsonb_strip_nulls(jsonb_build_object('limit', (r.lines[1]).capacity, 'max_waiting', (r.lines[1]).max_waiting,
                           'queue_timeout_ms', coalesce(r.queue_timeout_ms, 0), 'idle_timeout_ms', r.idle_timeout_ms))), '{}'))
            FROM (SELECT pgslots._entry_names() AS name) e, pgslots._queue_route(substring(e.name FROM '^route (\d+)$')::integer) r
            WHERE r.lines IS NOT NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_config() RETURNS jsonb
LANGUAGE plpgsql STABLE AS 'BEGIN RETURN pgslots._config(); END';

CREATE OR REPLACE FUNCTION pgslots._entry_names() RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT jsonb_object_keys(pgslots._published());
    FOR shard IN 0 .. CASE WHEN pgslots._published() ? 'sharded' THEN 31 ELSE -1 END LOOP
        RETURN QUERY EXECUTE format('SELECT jsonb_object_keys(pgslots.%I())', '_shard_' || shard);
    END LOOP;
END
$$;

-- One look for slots, in the queue's own line. The old code finds the stamp two places after them.
CREATE OR REPLACE FUNCTION pgslots._gather(queue_id integer, weight integer, rules jsonb, first_slot integer, own bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._queue_route(queue_id);
    keys  bigint[];
BEGIN
    PERFORM rules, first_slot; -- Unused.
    IF (route.lines[1]).capacity < 0 OR route.lines IS NULL THEN
        RETURN '{}'::bigint[];
    END IF;
    keys := CASE WHEN own IS NULL THEN pgslots._gather(route.lines[1], weight, '{}') END;
    RETURN CASE WHEN keys IS NOT NULL AND pgslots._still_stands(route, '') THEN keys || pgslots._stamp('admitted') END;
END
$$;

-- With no room, the old code goes on to _wait().
CREATE OR REPLACE FUNCTION pgslots._take(queue_id integer, weight integer, own bigint[] DEFAULT NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._route_now(queue_id, NULL);
BEGIN
    RETURN CASE WHEN route.lines IS NULL THEN '{}' WHEN own IS NULL THEN pgslots._take(route, '', weight, NULL) END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._wait(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision, for_session boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    route pgslots._route := pgslots._route_now(queue_id, NULL);
BEGIN
    PERFORM arrived; -- Unused.
    RETURN CASE WHEN route.lines IS NULL THEN '{}' ELSE (pgslots._wait(
        pgslots._arrive(route, NULL, weight, caller_timeout, for_session), route, '', false, for_session)).keys END;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_may_wait(queue_id integer, for_session boolean) RETURNS integer
LANGUAGE sql RETURN cardinality(pgslots._arrivals(queue_id));

CREATE OR REPLACE FUNCTION pgslots._take_seat(queue_id integer, waiting integer, max_waiting integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM waiting, max_waiting; -- Unused.
    PERFORM pgslots._take_seats(pgslots._queue_route(queue_id));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._pass_gate(queue_id integer) RETURNS boolean
LANGUAGE sql RETURN pgslots._await(pgslots._key('gate', queue_id, 0));

-- A head from version 2 never sits down.
CREATE OR REPLACE FUNCTION pgslots._poll(queue_id integer, weight integer, arrived timestamptz, caller_timeout double precision, ahead integer)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    keys bigint[];
BEGIN
    PERFORM ahead; -- Unused.
    LOOP
        keys := pgslots._gather(queue_id, weight, NULL, NULL, NULL);
        EXIT WHEN keys IS NOT NULL
               OR clock_timestamp() >= arrived + least(caller_timeout, (pgslots._queue_route(queue_id)).queue_timeout_ms) * interval '1 ms';
        PERFORM pgslots._check_weight_fits(queue_id, weight), pg_sleep(0.005), pgslots._refresh();
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(queue_id integer, weight integer) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM pgslots._check_weight_fits(r, weight) FROM pgslots._queue_route(queue_id) r WHERE r.lines IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._observe(queue_id integer, weight integer) RETURNS bigint[] LANGUAGE sql RETURN '{}'::bigint[];

CREATE OR REPLACE FUNCTION pgslots._apply_idle_timeout(queue_id integer) RETURNS boolean
LANGUAGE sql RETURN pgslots._shorten('idle_in_transaction_session_timeout', (pgslots._queue_route(queue_id)).idle_timeout_ms, true) <> '';


-- current_user is the owner in here.
CREATE OR REPLACE FUNCTION pgslots._batch_caller() RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none'), session_user::text);

CREATE OR REPLACE FUNCTION pgslots._batch_require(holds boolean, what text, expected text) RETURNS void
STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT holds THEN
        RAISE EXCEPTION '% must be %', what, expected USING ERRCODE = '22023', HINT = format('Give another value for %s.', what);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_find(destination text) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION pgslots._batch_rules(destination integer) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT d FROM pgslots._batch_destination d WHERE d.id = destination);
END
$$;

-- Under an older snapshot, two claims could each take the same messages.
CREATE OR REPLACE FUNCTION pgslots._batch_check_isolation() RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE EXCEPTION 'claims and sweeps need READ COMMITTED, and this transaction is %', upper(current_setting('transaction_isolation'))
            USING ERRCODE = '25000', HINT = 'Claim in a transaction of its own: BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
END
$$;

-- Patterns, and grants for some destinations only. EXECUTE lets a role call a function; rows of _batch_grant narrow it.

-- Reads a consumer's list. An entry that is a destination's name means that one, whatever its characters. Otherwise one
-- that starts with "!" leaves a destination out, and one with "*" is a pattern. "patterns" is for LIKE.
CREATE OR REPLACE FUNCTION pgslots._batch_selection(entries text[], OUT names text[], OUT patterns text[], OUT left_out text[])
STABLE LANGUAGE plpgsql AS $$
BEGIN
    names := coalesce(entries, '{}');
    patterns := CASE WHEN entries IS NULL THEN '{%}' ELSE '{}' END::text[];
    left_out := '{}'::text[];
    IF array_to_string(entries, '') ~ '[*!]' THEN
        SELECT coalesce(array_agg(e.entry) FILTER (WHERE e.kind = 'name'), '{}'),
               coalesce(array_agg(pgslots._like_pattern(e.entry)) FILTER (WHERE e.kind = 'pattern'), '{}'),
               coalesce(array_agg(substr(e.entry, 2)) FILTER (WHERE e.kind = 'left out'), '{}')
        INTO names, patterns, left_out
        FROM (SELECT entry, CASE WHEN (SELECT true FROM pgslots._batch_destination d WHERE d.name = entry COLLATE "C") THEN 'name'
                                 WHEN starts_with(entry, '!') THEN 'left out'
                                 WHEN strpos(entry, '*') > 0 THEN 'pattern' ELSE 'name' END AS kind
              FROM unnest(entries) entry OFFSET 0) e;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_selects(destination text, names text[], patterns text[], left_out text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (destination LIKE ANY (patterns) OR destination = ANY (names)) AND destination <> ALL (left_out);

CREATE OR REPLACE FUNCTION pgslots._batch_grantee(given pgslots._batch_grant) RETURNS oid
STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(to_regrole(quote_ident(given.role))::oid,
                    (SELECT r.oid FROM pg_roles r WHERE r.oid = given.role_oid AND given.server = (pg_control_system()).system_identifier));
END
$$;

-- The LIKE patterns of the destinations that the caller may act on, or NULL for all.
CREATE OR REPLACE FUNCTION pgslots._batch_scope(wanted text) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT array_agg(pgslots._like_pattern(g.destinations)) FROM pgslots._batch_grant g
            WHERE g.action = wanted AND pg_has_role(pgslots._batch_caller(), pgslots._batch_grantee(g), 'USAGE')
              AND NOT pg_has_role(pgslots._batch_caller(), current_user, 'USAGE'));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_open(destination text, wanted text) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination;
BEGIN
    -- One statement while there are no such grants, since every enqueue comes this way.
    SELECT * INTO rules FROM pgslots._batch_destination d
    WHERE d.name = destination COLLATE "C" AND NOT d.dropped AND NOT EXISTS (SELECT FROM pgslots._batch_grant);
    IF FOUND THEN
        RETURN rules;
    ELSIF NOT destination LIKE ANY (pgslots._batch_scope(wanted)) THEN
        RAISE EXCEPTION 'role "%" has no grant to % for destination "%"', pgslots._batch_caller(), wanted, destination
            USING ERRCODE = '42501', HINT = 'The view pgslots.batch_grants shows its destinations, and pgslots.batch_grant() adds one.';
    END IF;
    RETURN pgslots._batch_find(destination);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_reads_dead_letters() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT bool_and(has_column_privilege(pgslots._batch_caller(), 'pgslots.batch_dead_letters', name, 'SELECT'))
            FROM unnest('{destination,message_id,priority,enqueued_at,died_at,attempts,error,payload}'::text[]) name);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_functions_for(action text) RETURNS regproc[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_require(coalesce(action IN ('produce', 'consume', 'manage'), false), 'action', 'produce, consume or manage');
    RETURN ARRAY(SELECT ('pgslots.batch_' || name)::regproc FROM unnest(CASE action
        WHEN 'produce' THEN '{enqueue,enqueue_many,send}'
        WHEN 'consume' THEN '{register,claim,heartbeat,ack,fail,release,deregister}'
        ELSE '{peek,pause,resume,purge,replay,discard}' END::text[]) name);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_follow_roles() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgslots._batch_grant g SET role = r.rolname, role_oid = r.oid, server = (pg_control_system()).system_identifier
    FROM pg_roles r
    WHERE r.oid = pgslots._batch_grantee(g) AND (g.role, g.role_oid, g.server) <> (r.rolname::text, r.oid, (pg_control_system()).system_identifier)
      AND NOT EXISTS (SELECT FROM pgslots._batch_grant twin
                      WHERE (twin.action, twin.role, twin.destinations) = (g.action, r.rolname::text, g.destinations) AND twin.role <> g.role);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_grant(destinations text, role text, action text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    grantee   oid := pgslots._role_id(role);
    functions regproc[] := pgslots._batch_functions_for(action);
    callable  regproc;
BEGIN
    PERFORM pgslots._check_given('destinations', destinations),
            pgslots._batch_require(octet_length(destinations) BETWEEN 1 AND 63, 'destinations', 'a name or a pattern of 1 to 63 bytes');
    PERFORM pgslots._batch_find(destinations) WHERE strpos(destinations, '*') = 0;
    LOCK TABLE pgslots._batch_grant IN SHARE UPDATE EXCLUSIVE MODE;
    INSERT INTO pgslots._batch_grant VALUES (action, role, destinations, grantee, (pg_control_system()).system_identifier) ON CONFLICT DO NOTHING;
    FOREACH callable IN ARRAY functions LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %I', callable, role);
    END LOOP;
    RETURN destinations;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_revoke(destinations text, role text, action text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    grantee   oid := to_regrole(quote_ident(role));
    functions regproc[] := pgslots._batch_functions_for(action);
    callable  regproc;
BEGIN
    LOCK TABLE pgslots._batch_grant IN SHARE UPDATE EXCLUSIVE MODE;
    DELETE FROM pgslots._batch_grant g
    WHERE (g.action, g.destinations) = (action, destinations) AND (g.role = role OR pgslots._batch_grantee(g) = grantee);
    IF NOT FOUND THEN
        RAISE EXCEPTION 'role "%" has no grant to % for "%"', role, action, destinations
            USING ERRCODE = '42704', HINT = 'Give a grant exactly as the view pgslots.batch_grants shows it.';
    END IF;
    -- With no rows left, EXECUTE would be for all destinations.
    IF grantee <> to_regrole(quote_ident(current_user))::oid
            AND NOT EXISTS (SELECT FROM pgslots._batch_grant g WHERE g.action = action AND pgslots._batch_grantee(g) = grantee) THEN
        FOREACH callable IN ARRAY functions LOOP
            EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM %I', callable, role);
        END LOOP;
    END IF;
    RETURN destinations;
END
$$;

-- What makes rows safe to copy between servers, which each count transactions and sequences for themselves.

-- Two servers that grew from one backup or disk snapshot share everything but the time at which they started. Immutable
-- so that it is computed once a plan; a restore makes a new table, and new plans.
CREATE OR REPLACE FUNCTION pgslots._batch_era() RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN hashtext(format('%s/%s/%s', (pg_control_system()).system_identifier, 'pgslots._batch_message'::regclass::oid,
                           extract(epoch FROM pg_postmaster_start_time())));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_ids_unchecked() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_sequence_last_value('pgslots._batch_checked_era') IS DISTINCT FROM pgslots._batch_era();

-- For an install, which ends a cutover. Rows may have been copied in since this era's check, and the next call repeats it.
CREATE OR REPLACE FUNCTION pgslots._batch_distrust_ids() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval('pgslots._batch_checked_era', -2147483648, false);
END
$$;

-- The margin covers ids that were used and left no row.
CREATE OR REPLACE FUNCTION pgslots._batch_skip_past(counter regclass, used bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF used > coalesce(pg_sequence_last_value(counter), 0) THEN
        PERFORM setval(counter, used + 1000000);
    END IF;
END
$$;

-- Moves the sequences past every id in the rows. It reads all messages, once in an era.
CREATE OR REPLACE FUNCTION pgslots._batch_skip_used_ids() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    message      bigint;
    batch        bigint;
    registration bigint;
BEGIN
    SELECT greatest((SELECT l.message_id FROM pgslots._batch_last_id l), (SELECT max(m.id) FROM pgslots._batch_message m),
                    (SELECT max(r.id) FROM pgslots._batch_retry r), (SELECT max(m.id) FROM pgslots._batch_dead m),
                    (SELECT max(m.id) FROM pgslots._batch_delayed m)),
           greatest((SELECT max(h.batch_id) FROM pgslots._batch_history h), (SELECT max(r.batch_id) FROM pgslots._batch_receipt r)),
           greatest((SELECT max(c.registration) FROM pgslots._batch_consumer c), (SELECT max(l.registration) FROM pgslots._batch_lease l))
    INTO message, batch, registration;
    -- One at a time, or the second would set a sequence back. The rollback frees the lock, and leaves the sequences.
    PERFORM pg_advisory_xact_lock(pgslots._key('destination', 0, 2147483648));
    PERFORM pgslots._batch_skip_past('pgslots._batch_message_id', message), pgslots._batch_skip_past('pgslots._batch_id', batch),
            pgslots._batch_skip_past('pgslots._batch_registration', registration);
    -- An older snapshot may have missed rows, but those took their ids from this server's sequences.
    PERFORM setval('pgslots._batch_checked_era', pgslots._batch_era());
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN;
END
$$;

-- Notes the last id, before the sweep removes the rows that show it.
CREATE OR REPLACE FUNCTION pgslots._batch_note_last_id() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    noted bigint := coalesce((SELECT l.message_id FROM pgslots._batch_last_id l), 0);
BEGIN
    IF pgslots._batch_ids_unchecked() OR noted > coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0) THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    IF pg_sequence_last_value('pgslots._batch_message_id') > noted THEN
        INSERT INTO pgslots._batch_last_id (message_id) VALUES (pg_sequence_last_value('pgslots._batch_message_id'))
        ON CONFLICT (only_row) DO UPDATE SET message_id = excluded.message_id;
    END IF;
END
$$;

-- Reading new messages. These SQL functions are inlined into their callers' plans.

CREATE OR REPLACE FUNCTION pgslots._batch_cursor_of(destination integer, of_priority integer, of_era integer)
RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT destination, of_priority, of_era, c.version, coalesce(c.after_xid, 0), coalesce(c.after_id, 0),
           coalesce(c.gap_xids, '{}'), coalesce(c.gap_after_ids, '{}'), coalesce(c.has_receipts, true)
    FROM (SELECT) always LEFT JOIN (
        SELECT * FROM pgslots._batch_cursor c WHERE (c.destination_id, c.priority, c.era) = (destination, of_priority, of_era)
        ORDER BY c.version DESC LIMIT 1) c ON true;
END;

-- The cursors of a destination's tracks, from the highest priority down. It looks for messages only between the tracks
-- that have cursors, and so never steps over the deleted rows that those may start with.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks(destination integer) RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track (priority, era) AS (
        SELECT 2147483648, 0
        UNION ALL
        SELECT next.priority::bigint, next.era FROM track t LEFT JOIN LATERAL (
            SELECT c.priority, c.era FROM pgslots._batch_cursor c
            WHERE c.destination_id = destination AND (c.priority, c.era) < (t.priority, t.era)
            ORDER BY 1 DESC, 2 DESC LIMIT 1) known ON true,
        LATERAL (
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority = t.priority AND m.era < t.era
               AND m.era > CASE WHEN known.priority = t.priority THEN known.era ELSE -2147483649 END ORDER BY 2 DESC LIMIT 1)
            UNION ALL
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority < t.priority AND m.priority > coalesce(known.priority, -2147483649)
             ORDER BY 1 DESC, 2 DESC LIMIT 1)
            UNION ALL
            (SELECT m.priority, m.era FROM pgslots._batch_message m
             WHERE m.destination_id = destination AND m.priority = known.priority AND m.era > known.era AND known.priority < t.priority
             ORDER BY 2 DESC LIMIT 1)
            UNION ALL
            SELECT known.priority, known.era WHERE known.priority IS NOT NULL
            LIMIT 1) next
    )
    SELECT c.* FROM track t, pgslots._batch_cursor_of(destination, t.priority::integer, t.era) c WHERE t.priority < 2147483648;
END;

-- The cursors of the tracks that have rows in one segment, of all destinations.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks_in(only_segment integer) RETURNS SETOF pgslots._batch_cursor LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE track AS (
        (SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m WHERE m.segment = only_segment ORDER BY 1, 2, 3 LIMIT 1)
        UNION ALL
        SELECT next.* FROM track t, LATERAL (
            SELECT m.destination_id, m.priority, m.era FROM pgslots._batch_message m
            WHERE m.segment = only_segment AND (m.destination_id, m.priority, m.era) > (t.destination_id, t.priority, t.era)
            ORDER BY 1, 2, 3 LIMIT 1) next
    )
    SELECT c.* FROM track t, pgslots._batch_cursor_of(t.destination_id, t.priority, t.era) c;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_beyond(track pgslots._batch_cursor, most integer, only_segment integer)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_message m
    WHERE (m.destination_id, m.priority, m.era) = (track.destination_id, track.priority, track.era)
      AND (m.xid, m.id) > (track.after_xid, track.after_id) AND (only_segment IS NULL OR m.segment = only_segment)
    ORDER BY m.xid, m.id LIMIT most;
END;

-- What a cursor has not read, in order: up to "most" rows from each gap, and as many from beyond it. NULL means all of them, and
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
    SELECT * FROM pgslots._batch_beyond(track, most, only_segment);
END;

CREATE OR REPLACE FUNCTION pgslots._batch_message_at(destination integer, at_priority integer, at_era integer, at_xid bigint, at_id bigint)
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_message m
    WHERE (m.destination_id, m.priority, m.era, m.xid, m.id) = (destination, at_priority, at_era, at_xid, at_id) LIMIT 1;
END;

-- A receipt for messages of one transaction names it once.
CREATE OR REPLACE FUNCTION pgslots._batch_receipt_keys(xids bigint[], ids bigint[]) RETURNS TABLE (xid bigint, id bigint) LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT coalesce(k.xid, k.first_xid), k.id FROM (SELECT unnest(xids) AS xid, unnest(ids) AS id, xids[1] AS first_xid) k;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_read_front(track pgslots._batch_cursor, most integer) RETURNS pgslots._batch_front
STABLE LANGUAGE plpgsql AS $$
DECLARE
    front pgslots._batch_front;
BEGIN
    IF track.gap_xids = '{}' THEN
        SELECT track, pg_current_snapshot(), count(*), coalesce(sum(octet_length(m.payload)), 0), min(m.enqueued_at), sum(hashint8(m.id)),
               array_agg(m.xid), array_agg(m.id), array_agg(m.segment), false
        INTO front FROM pgslots._batch_beyond(track, most, NULL) m;
    ELSE
        SELECT track, pg_current_snapshot(), count(*), coalesce(sum(octet_length(m.payload)), 0), min(m.enqueued_at), sum(hashint8(m.id)),
               array_agg(m.xid), array_agg(m.id), array_agg(m.segment), false
        INTO front FROM (SELECT * FROM pgslots._batch_unread(track, NULL, NULL) LIMIT most) m;
    END IF;
    RETURN front;
END
$$;

-- Whether a transaction that was open may yet add messages among those of the front.
CREATE OR REPLACE FUNCTION pgslots._batch_has_gaps(front pgslots._batch_front) RETURNS boolean
LANGUAGE sql STABLE
RETURN (front.track).gap_xids <> '{}' OR pg_snapshot_xmin(front.seen)::text::bigint <= front.xids[front.messages];

-- The messages of a front, in order.
CREATE OR REPLACE FUNCTION pgslots._batch_front_messages(track pgslots._batch_cursor, ids bigint[])
RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_unread(track, NULL, NULL) m WHERE (m.id IN (SELECT unnest(ids))) IS TRUE LIMIT cardinality(ids);
END;

-- Moves a cursor past its front, and writes the receipts. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_pass(front pgslots._batch_front, batch bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    track    pgslots._batch_cursor := front.track;
    last_xid bigint := front.xids[front.messages];
    last_id  bigint := front.ids[front.messages];
    open     bigint[];
    moved    pgslots._batch_cursor := track;
BEGIN
    IF front.segments[1] = ALL (front.segments) THEN
        INSERT INTO pgslots._batch_receipt
        VALUES (batch, front.checksum, track.destination_id, track.priority, track.era, front.messages, front.segments[1],
                CASE WHEN front.xids[1] = last_xid THEN ARRAY[last_xid] ELSE front.xids END, front.ids);
    ELSE
        INSERT INTO pgslots._batch_receipt
        SELECT batch, sum(hashint8(m.id)), track.destination_id, track.priority, track.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
        FROM unnest(front.xids, front.ids, front.segments) m (xid, id, segment) GROUP BY m.segment;
    END IF;

    IF (last_xid, last_id) > (track.after_xid, track.after_id) THEN
        moved.after_xid := last_xid;
        moved.after_id := last_id;
    END IF;
    IF pgslots._batch_has_gaps(front) THEN
        -- Our own transaction may enqueue more, so it counts as open, and it can be ahead of others that the snapshot does
        -- not list yet. A prepared transaction stays open from one era to the next.
        open := ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(front.seen) x
                      UNION SELECT generate_series(pg_snapshot_xmax(front.seen)::text::bigint, last_xid)
                            WHERE last_xid = pg_current_xact_id()::text::bigint
                      UNION SELECT pg_current_xact_id()::text::bigint);
        -- A gap stays while its transaction is open, or has rows that we did not reach.
        SELECT coalesce(array_agg(gap.xid ORDER BY gap.xid), '{}'),
               coalesce(array_agg(coalesce(front.ids[(SELECT max(place) FROM unnest(array_positions(front.xids, gap.xid)) place)], gap.after_id)
                                  ORDER BY gap.xid), '{}')
        INTO moved.gap_xids, moved.gap_after_ids
        FROM (SELECT * FROM unnest(track.gap_xids, track.gap_after_ids) gap (xid, after_id)
              WHERE gap.xid >= last_xid OR gap.xid = ANY (open)
              UNION ALL
              SELECT x, CASE WHEN x = track.after_xid THEN track.after_id ELSE 0 END FROM unnest(open) x
              WHERE x >= track.after_xid AND x < last_xid) gap;
    END IF;

    moved.version := greatest(batch, track.version + 1);
    UPDATE pgslots._batch_cursor c
    SET version = moved.version, after_xid = moved.after_xid, after_id = moved.after_id,
        gap_xids = moved.gap_xids, gap_after_ids = moved.gap_after_ids
    WHERE (c.destination_id, c.priority, c.era, c.version) = (track.destination_id, track.priority, track.era, track.version);
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_cursor SELECT moved.*;
    END IF;
    PERFORM set_config('pgslots.batch_passed', 'on', true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_most_withdrawn() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 20000;

-- Takes some of a destination's new messages without sending them, and returns how many. Those that are kept go
-- to its ordered line. The caller holds the destination's lock.
CREATE OR REPLACE FUNCTION pgslots._batch_withdraw(destination integer, keep boolean) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    track pgslots._batch_cursor;
    front pgslots._batch_front;
    total integer := 0;
BEGIN
    FOR track IN SELECT * FROM pgslots._batch_tracks(destination) LOOP
        front := pgslots._batch_read_front(track, pgslots._batch_most_withdrawn() - total);
        CONTINUE WHEN front.messages = 0;
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, fresh, payload)
        SELECT m.id, m.destination_id, m.priority, m.enqueued_at, m.enqueued_at, true, m.payload
        FROM pgslots._batch_front_messages(track, front.ids) m WHERE keep;
        PERFORM pgslots._batch_pass(front, nextval('pgslots._batch_id'));
        total := total + front.messages;
    END LOOP;
    RETURN total;
END
$$;

-- What waits for a destination, and the bound on it.

CREATE OR REPLACE FUNCTION pgslots._batch_backlog(destination integer)
RETURNS TABLE (state text, priority integer, enqueued_at timestamptz, due_at timestamptz, bytes integer) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT 'new', m.priority, m.enqueued_at, NULL::timestamptz, octet_length(m.payload)
    FROM pgslots._batch_tracks(destination) t, pgslots._batch_unread(t, NULL, NULL) m
    UNION ALL
    SELECT CASE WHEN r.fresh THEN 'new' ELSE 'retrying' END, r.priority, r.enqueued_at, r.due_at, octet_length(r.payload)
    FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL
    UNION ALL
    SELECT 'delayed', m.priority, m.not_before, m.not_before, octet_length(m.payload)
    FROM pgslots._batch_delayed m WHERE m.destination_id = destination;
END;

-- An ordered destination's messages, in order. Those that have been out come first, whatever commits late.
CREATE OR REPLACE FUNCTION pgslots._batch_line(destination integer) RETURNS SETOF pgslots._batch_retry LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL ORDER BY r.fresh, r.id;
END;

CREATE OR REPLACE FUNCTION pgslots._batch_count(destination integer, most integer) RETURNS bigint STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM (SELECT FROM pgslots._batch_backlog(destination) LIMIT most) waiting);
END
$$;

-- A small bound is checked by counting, and a large one by a tally.
CREATE OR REPLACE FUNCTION pgslots._batch_most_counted() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 1000;

CREATE OR REPLACE FUNCTION pgslots._batch_is_tallied(rules pgslots._batch_destination) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN rules.max_backlog > pgslots._batch_most_counted();

CREATE OR REPLACE FUNCTION pgslots._batch_add_to_tally(rules pgslots._batch_destination, change bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_is_tallied(rules) AND change <> 0 THEN
        INSERT INTO pgslots._batch_tally (destination_id, messages) VALUES (rules.id, change);
    END IF;
END
$$;

-- Makes a tally right. The caller has locked the destination's row.
CREATE OR REPLACE FUNCTION pgslots._batch_recount(destination integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._batch_tally (destination_id, messages)
    SELECT destination, pgslots._batch_count(destination, NULL) - coalesce(sum(t.messages), 0)
    FROM pgslots._batch_tally t WHERE t.destination_id = destination;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_fold_tally(destination integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH folded AS (
        DELETE FROM pgslots._batch_tally t WHERE t.ctid = ANY (ARRAY(
            SELECT old.ctid FROM pgslots._batch_tally old WHERE old.destination_id = destination FOR UPDATE SKIP LOCKED))
        RETURNING t.messages
    )
    INSERT INTO pgslots._batch_tally (destination_id, messages) SELECT destination, sum(f.messages) FROM folded f HAVING count(*) > 0;
END
$$;

-- A session remembers its last look. The ids handed out since then bound the backlog's growth.
CREATE OR REPLACE FUNCTION pgslots._batch_check_backlog(rules pgslots._batch_destination, adding integer) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    setting text := 'pgslots.backlog_' || rules.id;
    last_id bigint := coalesce(pg_sequence_last_value('pgslots._batch_message_id'), 0);
    -- {backlog, last id, time in seconds}. Messages also come back from consumers, so it is not trusted for long.
    counted bigint[] := nullif(current_setting(setting, true), '')::bigint[];
    second  bigint := date_part('epoch', clock_timestamp())::bigint;
    tallied boolean := rules.adopted AND pgslots._batch_is_tallied(rules);
    backlog bigint;
    changes bigint;
BEGIN
    IF counted[1] + last_id - counted[2] + adding <= rules.max_backlog AND second - counted[3] < 2 THEN
        RETURN;
    END IF;
    backlog := pgslots._batch_count(rules.id, CASE WHEN tallied THEN pgslots._batch_most_counted() ELSE rules.max_backlog END);
    IF tallied AND backlog = pgslots._batch_most_counted() THEN
        SELECT greatest(sum(t.messages), backlog), count(*) INTO backlog, changes FROM pgslots._batch_tally t WHERE t.destination_id = rules.id;
        -- Under an older snapshot this could fail the producer's transaction.
        IF changes > 100 AND current_setting('transaction_isolation') = 'read committed' THEN
            PERFORM pgslots._batch_fold_tally(rules.id);
        END IF;
    END IF;
    IF backlog + adding > rules.max_backlog THEN
        RAISE EXCEPTION 'destination "%" is full: % more on a backlog of % would pass its max_backlog of %',
                rules.name, adding, backlog, rules.max_backlog
            USING ERRCODE = '55Q11', HINT = 'Try again later, add consumers, or raise max_backlog.';
    END IF;
    PERFORM set_config(setting, ARRAY[backlog, last_id, second]::text, false);
END
$$;

-- Notices tell claims which of many destinations to look at. Whoever may have made one ready writes a notice in the same
-- transaction, and a claim deletes only notices that it saw before it looked.

-- Every claim looks at the first few destinations, whose producers are spared the notices.
CREATE OR REPLACE FUNCTION pgslots._batch_most_polled() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 8;

CREATE OR REPLACE FUNCTION pgslots._batch_needs_notice(rules pgslots._batch_destination) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN rules.id > pgslots._batch_most_polled();

CREATE OR REPLACE FUNCTION pgslots._batch_announce(rules pgslots._batch_destination, due timestamptz, is_urgent boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_needs_notice(rules) THEN
        INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent) VALUES (rules.id, rules.name, due, is_urgent);
    END IF;
END
$$;

-- Books messages that have joined a backlog other than by an enqueue.
CREATE OR REPLACE FUNCTION pgslots._batch_came_back(destination integer, messages bigint, due timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_rules(destination);
BEGIN
    PERFORM pgslots._batch_add_to_tally(rules, messages), pgslots._batch_announce(rules, least(due, clock_timestamp()), false);
END
$$;

-- Deletes those of the notices that no other claim is deleting, and returns them.
CREATE OR REPLACE FUNCTION pgslots._batch_take_notices(notices pgslots._batch_notice[]) RETURNS SETOF pgslots._batch_notice
LANGUAGE plpgsql AS $$
BEGIN
    -- An enqueue later in this transaction must write a new one.
    PERFORM set_config('pgslots.batch_announced', '', true);
    RETURN QUERY
    DELETE FROM pgslots._batch_notice n WHERE n.ctid = ANY (ARRAY(
        SELECT free.ctid FROM unnest(notices) seen, LATERAL (
            SELECT n.ctid FROM pgslots._batch_notice n WHERE (n.destination_id, n.id) = (seen.destination_id, seen.id) FOR UPDATE SKIP LOCKED) free))
    RETURNING n.*;
END
$$;

-- Notices pile up where nobody consumes, and others' claims would have to step over them.
CREATE OR REPLACE FUNCTION pgslots._batch_fold_notices() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
    SELECT n.destination_id, n.name, min(n.due_at), bool_or(n.urgent) FROM pgslots._batch_take_notices(ARRAY(
        SELECT n FROM (SELECT n.destination_id FROM pgslots._batch_notice n GROUP BY 1 HAVING count(*) > 10) piled,
        LATERAL (SELECT n FROM pgslots._batch_notice n WHERE n.destination_id = piled.destination_id OFFSET 0) one (n) LIMIT 20000)) n
    GROUP BY 1, 2;
END
$$;

-- Rows that were copied in, or written by an enqueue that an upgrade overtook, may have come with no notice. Each call
-- checks a sixtieth of the destinations.
CREATE OR REPLACE FUNCTION pgslots._batch_replace_lost_notices() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_announce(d, clock_timestamp(), false) FROM pgslots._batch_destination d
    WHERE d.id % 60 = floor(date_part('second', now()))::integer AND pgslots._batch_needs_notice(d) AND NOT d.paused
      AND CASE WHEN NOT EXISTS (SELECT FROM pgslots._batch_notice n WHERE n.destination_id = d.id OFFSET 0)
               THEN pgslots._batch_count(d.id, 1) > 0 END;
END
$$;

-- How a batch ends. Whoever deletes its lease decides, so an acknowledgement and a takeover cannot both succeed.

CREATE OR REPLACE FUNCTION pgslots._batch_raise_lost(batch bigint) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION pgslots._batch_end_lease(batch bigint) RETURNS pgslots._batch_lease LANGUAGE plpgsql AS $$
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

-- A lease's messages that are still only in the segments.
CREATE OR REPLACE FUNCTION pgslots._batch_leased(held pgslots._batch_lease) RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM pgslots._batch_receipt r, pgslots._batch_receipt_keys(r.xids, r.ids) taken,
        pgslots._batch_message_at(r.destination_id, r.priority, r.era, taken.xid, taken.id) m
    WHERE held.by_receipt AND r.batch_id = held.id
    UNION ALL
    SELECT m.* FROM unnest(held.runs) run, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era, m.xid) = (held.destination_id, run.priority, run.era, run.xid)
          AND m.id BETWEEN run.first_id AND run.last_id OFFSET 0) m;
END;

-- Gives a lease's messages rows of their own, which still name the batch, apart from those that are done. Returns the ids
-- of them all.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_out(held pgslots._batch_lease, done bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
BEGIN
    LOCK TABLE pgslots._batch_message, pgslots._batch_receipt IN ACCESS SHARE MODE;
    WITH leased AS MATERIALIZED (
        SELECT * FROM pgslots._batch_leased(held)
    ), copied AS (
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, batch_id, payload)
        SELECT m.id, m.destination_id, m.priority, m.enqueued_at, now(), held.id, m.payload FROM leased m WHERE m.id NOT IN (SELECT unnest(done))
    )
    SELECT ARRAY(SELECT m.id FROM leased m UNION ALL SELECT r.id FROM pgslots._batch_retry r WHERE r.batch_id = held.id) INTO ids;
    IF cardinality(ids) <> held.messages THEN
        RAISE EXCEPTION 'only % of the % messages of batch % are visible to this transaction', cardinality(ids), held.messages, held.id
            USING ERRCODE = '40001', HINT = 'Try again in a new transaction.';
    END IF;
    RETURN ids;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_check_named(batch bigint, ids bigint[], named bigint[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
DECLARE
    strangers bigint[] := ARRAY(SELECT unnest(named) EXCEPT SELECT unnest(ids));
BEGIN
    PERFORM pgslots._batch_require(strangers = '{}', 'message_ids', format('messages of batch %s, which %s is not', batch, strangers[1]));
END
$$;

-- Makes a lease, which the caller has locked, independent of the segments.
CREATE OR REPLACE FUNCTION pgslots._batch_unpin(held pgslots._batch_lease) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_copy_out(held, NULL);
    UPDATE pgslots._batch_lease l SET runs = '{}', by_receipt = false WHERE l.id = held.id;
END
$$;

-- Ends every settlement that leaves messages. Whatever still names the batch is returned, spending no attempt.
CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(ended pgslots._batch_lease, due timestamptz, gone integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due WHERE r.batch_id = ended.id;
    PERFORM pgslots._batch_came_back(ended.destination_id, ended.messages - gone, due);
END
$$;

-- Splits are the failures that a message shared with others.
CREATE OR REPLACE FUNCTION pgslots._batch_backoff(rules pgslots._batch_destination, strikes integer, splits integer) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN least(interval '1 hour', rules.retry_delay * (splits / 4.0 + 2 ^ least(strikes - 1, 22)));

-- Every message of a failed batch has a copy, so only a dead letter's is long.
CREATE OR REPLACE FUNCTION pgslots._batch_error_kept(error text, dies boolean) RETURNS text
LANGUAGE sql IMMUTABLE RETURN left(error, CASE WHEN dies THEN 4000 ELSE 500 END);

-- Makes dead letters of the batch's messages that are named, and returns how many.
CREATE OR REPLACE FUNCTION pgslots._batch_bury(batch bigint, ids bigint[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    buried integer;
BEGIN
    WITH died AS (
        DELETE FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.id IN (SELECT unnest(ids)) IS TRUE RETURNING r.*
    )
    INSERT INTO pgslots._batch_dead
    SELECT m.id, m.destination_id, m.priority, m.enqueued_at, m.failed_at, m.attempts, m.error, m.payload FROM died m;
    GET DIAGNOSTICS buried = ROW_COUNT;
    RETURN buried;
END
$$;

-- Counts a failure against the named messages, or against them all. Those that failed alone or by name get a strike, and
-- die at max_attempts of them; the others are split in two. Without a time that is given, they wait longer each time.
-- Returns the number that died.
CREATE OR REPLACE FUNCTION pgslots._batch_blame(ended pgslots._batch_lease, named bigint[], cause text, due timestamptz)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    rules  pgslots._batch_destination := pgslots._batch_rules(ended.destination_id);
    strike integer := (named IS NOT NULL OR ended.messages = 1)::integer;
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
    spent  bigint[];
    blamed record;
BEGIN
    -- Row by row, since statistics that are out of date would turn a join into a scan of the table.
    FOR blamed IN
        -- A cohort is numbered by its first message.
        SELECT b.id, min(b.id) OVER part AS cohort, max(b.strikes + strike) OVER part AS strikes,
               max(b.attempts - b.strikes + 1 - strike) OVER part AS splits, strike = 1 AND b.strikes + 1 >= rules.max_attempts AS dies
        FROM (SELECT r.id, r.attempts, r.strikes,
                     CASE WHEN strike = 1 THEN r.id
                          -- An urgent message does not wait for every halving of the others.
                          WHEN NOT rules.ordered AND max(r.priority) OVER () >= rules.urgent_priority AND min(r.priority) OVER () < rules.urgent_priority
                          THEN (r.priority >= rules.urgent_priority)::integer
                          ELSE ntile(2) OVER (ORDER BY r.id) END AS half
              FROM (SELECT * FROM pgslots._batch_retry r WHERE r.batch_id = ended.id OFFSET 0) r
              WHERE named IS NULL OR r.id IN (SELECT unnest(named))) b
        WINDOW part AS (PARTITION BY b.half)
    LOOP
        UPDATE pgslots._batch_retry r SET
            batch_id = CASE WHEN blamed.dies THEN r.batch_id END, attempts = r.attempts + 1, strikes = r.strikes + strike, cohort = blamed.cohort,
            due_at = coalesce(due, failed + jitter * pgslots._batch_backoff(rules, blamed.strikes, blamed.splits)),
            failed_at = failed, error = pgslots._batch_error_kept(cause, blamed.dies)
        WHERE r.id = blamed.id;
        IF blamed.dies THEN
            spent := array_append(spent, blamed.id);
        END IF;
    END LOOP;
    RETURN CASE WHEN spent IS NULL THEN 0 ELSE pgslots._batch_bury(ended.id, spent) END;
END
$$;

-- Takes a batch from a consumer that has died or moved on. Once, that may be bad luck, and the messages stay together.
-- Twice, one of them may be what kills it.
CREATE OR REPLACE FUNCTION pgslots._batch_recover(batch bigint, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended pgslots._batch_lease;
    cause text;
    died  integer := 0;
BEGIN
    DELETE FROM pgslots._batch_lease l WHERE l.id = batch RETURNING l.* INTO ended;
    cause := format('consumer "%s" did not finish its batch', ended.consumer);
    PERFORM pgslots._batch_copy_out(ended, NULL);
    IF EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.attempts > 0) THEN
        died := pgslots._batch_blame(ended, NULL, cause, due);
    ELSE
        UPDATE pgslots._batch_retry r SET attempts = 1, strikes = (ended.messages = 1)::integer, failed_at = clock_timestamp(), error = cause
        WHERE r.batch_id = batch;
    END IF;
    PERFORM pgslots._batch_hand_back(ended, due, died);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_ack(batch_id bigint) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = ended.id;
    IF ended.in_the_way THEN
        PERFORM pgslots._batch_came_back(ended.destination_id, 0, NULL);
    END IF;
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_fail(batch_id bigint, error text DEFAULT NULL, message_ids bigint[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
    died  integer;
BEGIN
    PERFORM pgslots._batch_check_named(ended.id, pgslots._batch_copy_out(ended, NULL), message_ids);
    died := pgslots._batch_blame(ended, nullif(message_ids, '{}'), error, NULL);
    PERFORM pgslots._batch_hand_back(ended, clock_timestamp(), died);
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_release(batch_id bigint, delay interval DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended pgslots._batch_lease := pgslots._batch_end_lease(batch_id);
BEGIN
    PERFORM pgslots._batch_require(delay BETWEEN '0' AND '100 years', 'delay', 'between 0 and 100 years');
    PERFORM pgslots._batch_copy_out(ended, NULL);
    PERFORM pgslots._batch_hand_back(ended, clock_timestamp() + coalesce(delay, '0'), 0);
    RETURN ended.messages;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_heartbeat(batch_id bigint) RETURNS timestamptz LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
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

-- Settling a batch with a result for each message.

CREATE OR REPLACE FUNCTION pgslots._batch_check_results(ids bigint[], outcomes text[], errors text[], delays interval[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._check_given('message_ids', ids), pgslots._check_given('outcomes', outcomes);
    PERFORM pgslots._batch_require(cardinality(ids) = ALL (ARRAY[cardinality(outcomes), cardinality(errors), cardinality(delays)]),
                                   'outcomes, errors and delays', 'as long as message_ids'),
            pgslots._batch_require(count(DISTINCT given.id) = count(*), 'message_ids', 'all different, and not NULL'),
            pgslots._batch_require(bool_and(coalesce(given.outcome IN ('done', 'dead', 'retry', 'release'), false)), 'outcomes', 'done, dead, retry or release'),
            pgslots._batch_require(bool_and(given.delay BETWEEN '0' AND '100 years'), 'delays', 'between 0 and 100 years')
    FROM unnest(ids, outcomes, delays) given (id, outcome, delay);
END
$$;

-- Everyone may call this, since it reaches only a batch that the caller's own role has claimed and may acknowledge.
CREATE OR REPLACE FUNCTION pgslots._batch_settle(batch bigint, ids bigint[], outcomes text[], errors text[], delays interval[])
RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ended  pgslots._batch_lease;
    rules  pgslots._batch_destination;
    done   bigint[] := ARRAY(SELECT given.id FROM unnest(ids, outcomes) given (id, outcome) WHERE given.outcome = 'done');
    jitter double precision := 1 + random() / 5;
    failed timestamptz := clock_timestamp();
    spent  bigint[];
    result record;
BEGIN
    IF NOT has_function_privilege(pgslots._batch_caller(), 'pgslots.batch_ack(bigint)', 'EXECUTE') THEN
        RAISE EXCEPTION 'permission denied for function batch_settle' USING ERRCODE = '42501', HINT = 'It needs the grant of pgslots.batch_ack().';
    END IF;
    PERFORM pgslots._batch_check_results(ids, outcomes, errors, delays);
    ended := pgslots._batch_end_lease(batch);
    rules := pgslots._batch_rules(ended.destination_id);
    PERFORM pgslots._batch_check_named(batch, pgslots._batch_copy_out(ended, done), ids);
    DELETE FROM pgslots._batch_retry r WHERE r.batch_id = batch AND r.id IN (SELECT unnest(done)) IS TRUE;

    FOR result IN
        -- Those to retry stay together, since their consumer can tell them apart.
        SELECT given.*, min(given.id) FILTER (WHERE given.outcome = 'retry') OVER () AS cohort, given.outcome = 'dead' OR given.outcome = 'retry'
                   AND (SELECT r.strikes FROM pgslots._batch_retry r WHERE r.id = given.id) + 1 >= rules.max_attempts AS dies
        FROM unnest(ids, outcomes, errors, delays) given (id, outcome, error, delay) WHERE given.outcome <> 'done'
    LOOP
        IF result.outcome = 'release' THEN
            UPDATE pgslots._batch_retry r SET
                batch_id = NULL, due_at = failed + coalesce(result.delay, '0'),
                failed_at = CASE WHEN result.error IS NULL THEN r.failed_at ELSE failed END,
                error = coalesce(pgslots._batch_error_kept(result.error, false), r.error)
            WHERE r.id = result.id;
        ELSE
            UPDATE pgslots._batch_retry r SET
                batch_id = CASE WHEN result.dies THEN r.batch_id END, attempts = r.attempts + 1, strikes = r.strikes + 1, cohort = result.cohort,
                due_at = failed + coalesce(result.delay, jitter * pgslots._batch_backoff(rules, r.strikes + 1, 0)),
                failed_at = failed, error = pgslots._batch_error_kept(result.error, result.dies)
            WHERE r.id = result.id;
        END IF;
        IF result.dies THEN
            spent := array_append(spent, result.id);
        END IF;
    END LOOP;
    PERFORM pgslots._batch_hand_back(ended, failed, cardinality(done) + pgslots._batch_bury(batch, spent));
    RETURN ended.messages;
END
$$;

-- It has no grant of its own, so that roles which could consume before it existed can use it.
CREATE OR REPLACE FUNCTION pgslots.batch_settle(
    batch_id bigint, message_ids bigint[], outcomes text[], errors text[] DEFAULT NULL, delays interval[] DEFAULT NULL) RETURNS integer
LANGUAGE sql RETURN pgslots._batch_settle(batch_id, message_ids, outcomes, errors, delays);

-- Receipts are the evidence that a message went to a consumer. A cursor only says where to look for the next one.


CREATE OR REPLACE FUNCTION pgslots._batch_all_have_receipts(old integer) RETURNS boolean STABLE LANGUAGE plpgsql SET enable_seqscan = on SET enable_sort = on SET jit = off AS $$
BEGIN
    RETURN (SELECT ARRAY[count(*), coalesce(sum(hashint8(m.id)), 0)] FROM pgslots._batch_message m WHERE m.segment = old)
         = (SELECT ARRAY[coalesce(sum(r.messages), 0), coalesce(sum(r.checksum), 0)::bigint] FROM pgslots._batch_receipt r WHERE r.segment = old);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_passed() RETURNS SETOF pgslots._batch_message LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT m.* FROM pgslots._batch_cursor c, LATERAL (
        SELECT * FROM pgslots._batch_message m
        WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) AND (m.xid, m.id) <= (c.after_xid, c.after_id)
          AND (m.id > c.gap_after_ids[array_position(c.gap_xids, m.xid)]) IS NOT TRUE
        OFFSET 0) m;
END;

-- Messages that a cursor has passed and no claim has taken. There are none unless rows came from elsewhere, as when a
-- logical subscriber is consumed from while the publisher still takes messages.
CREATE OR REPLACE FUNCTION pgslots._batch_stranded() RETURNS SETOF pgslots._batch_message STABLE LANGUAGE plpgsql SET enable_seqscan = on SET enable_sort = on SET jit = off AS $$
BEGIN
    -- The sums are much the cheaper, and almost always agree.
    IF (SELECT coalesce(sum(hashint8(m.id)), 0) FROM pgslots._batch_passed() m) = (SELECT coalesce(sum(r.checksum), 0) FROM pgslots._batch_receipt r) THEN
        RETURN;
    END IF;
    -- No join, which stale statistics could turn into a nested loop.
    RETURN QUERY SELECT m.* FROM (
        SELECT p.destination_id, p.priority, p.era, p.xid, p.id FROM pgslots._batch_passed() p
        EXCEPT SELECT r.destination_id, r.priority, r.era, taken.xid, taken.id FROM pgslots._batch_receipt r, pgslots._batch_receipt_keys(r.xids, r.ids) taken
    ) k, LATERAL pgslots._batch_message_at(k.destination_id, k.priority, k.era, k.xid, k.id) m;
END
$$;

-- Sends stranded messages as it would returned ones.
CREATE OR REPLACE FUNCTION pgslots._batch_rescue() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rescued pgslots._batch_receipt;
BEGIN
    FOR rescued IN
        WITH stranded AS MATERIALIZED (
            SELECT * FROM pgslots._batch_stranded()
        ), queued AS (
            -- One whose id is in use stays stranded until that other message has gone.
            INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, payload)
            SELECT DISTINCT ON (m.id) m.id, m.destination_id, m.priority, m.enqueued_at, now(), m.payload FROM stranded m
            ON CONFLICT DO NOTHING RETURNING id, enqueued_at
        )
        INSERT INTO pgslots._batch_receipt
        SELECT nextval('pgslots._batch_id'), sum(hashint8(m.id)), m.destination_id, m.priority, m.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
        FROM stranded m WHERE ((m.id, m.enqueued_at) IN (SELECT * FROM queued)) IS TRUE
        GROUP BY m.destination_id, m.priority, m.era, m.segment, m.id / 1000
        RETURNING *
    LOOP
        -- The tally has had them all along.
        PERFORM pgslots._batch_came_back(rescued.destination_id, 0, NULL);
    END LOOP;
END
$$;

-- Writes the receipts that schema version 2 did not, trusting its cursors. Returns whether none is missing any more.
CREATE OR REPLACE FUNCTION pgslots._batch_adopt() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE NOT c.has_receipts) THEN
        RETURN true;
    END IF;
    -- These receipts will name no batch, and so keep no leased message.
    PERFORM pgslots._batch_unpin(held.l) FROM (SELECT l FROM pgslots._batch_lease l WHERE l.runs <> '{}' FOR UPDATE SKIP LOCKED) held;
    IF EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.runs <> '{}') THEN
        RETURN false;
    END IF;
    WITH adopted AS (
        UPDATE pgslots._batch_cursor c SET has_receipts = true
        WHERE c.ctid = ANY (ARRAY(SELECT old.ctid FROM pgslots._batch_cursor old WHERE NOT old.has_receipts FOR UPDATE SKIP LOCKED))
        RETURNING c.destination_id, c.priority, c.era
    )
    INSERT INTO pgslots._batch_receipt
    SELECT nextval('pgslots._batch_id'), sum(hashint8(m.id)), m.destination_id, m.priority, m.era, count(*), m.segment, array_agg(m.xid), array_agg(m.id)
    FROM pgslots._batch_stranded() m WHERE ((m.destination_id, m.priority, m.era) IN (SELECT * FROM adopted)) IS TRUE
    GROUP BY m.destination_id, m.priority, m.era, m.segment, m.id / 1000;
    RETURN NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE NOT c.has_receipts);
END
$$;

-- For "pgslots doctor".
CREATE OR REPLACE FUNCTION pgslots._batch_count_stranded() RETURNS TABLE (destination text, messages bigint)
STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT d.name COLLATE "default", count(*)
    FROM pgslots._batch_stranded() m JOIN pgslots._batch_destination d ON d.id = m.destination_id
    WHERE NOT EXISTS (SELECT FROM pgslots._batch_cursor c WHERE c.destination_id = d.id AND NOT c.has_receipts)
    GROUP BY d.name ORDER BY d.name;
END
$$;

-- Destinations and their rules.

-- Has claims and the tally take in a change to a destination's row, which the caller has locked.
CREATE OR REPLACE FUNCTION pgslots._batch_changed(destination integer, recount boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_rules(destination);
BEGIN
    IF recount AND pgslots._batch_is_tallied(rules) THEN
        PERFORM pgslots._batch_recount(rules.id);
    END IF;
    PERFORM pgslots._batch_announce(rules, clock_timestamp(), false);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_set_destination(
    name text, max_count integer DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_age interval DEFAULT NULL,
    urgent_priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL, max_backlog integer DEFAULT NULL,
    retry_delay interval DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    former pgslots._batch_destination;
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
    -- In a logical copy the next ids may be taken.
    WHILE NOT EXISTS (SELECT FROM pgslots._batch_destination d WHERE d.name = name COLLATE "C") LOOP
        INSERT INTO pgslots._batch_destination (name) VALUES (name) ON CONFLICT DO NOTHING;
    END LOOP;
    SELECT * INTO former FROM pgslots._batch_destination d WHERE d.name = name COLLATE "C" FOR UPDATE;
    -- A dropped destination keeps its row, but the next one of that name must not inherit its rules.
    IF former.dropped THEN
        UPDATE pgslots._batch_destination d SET ordered = DEFAULT, max_in_flight = DEFAULT, rate = DEFAULT, dedup_window = DEFAULT,
            max_count = DEFAULT, max_bytes = DEFAULT, max_age = DEFAULT, urgent_priority = DEFAULT, max_attempts = DEFAULT,
            max_backlog = DEFAULT, retry_delay = DEFAULT
        WHERE d.id = former.id;
    END IF;
    UPDATE pgslots._batch_destination d SET
        max_count = coalesce(max_count, d.max_count), max_bytes = coalesce(max_bytes, d.max_bytes),
        max_age = coalesce(max_age, d.max_age), urgent_priority = coalesce(urgent_priority, d.urgent_priority),
        max_attempts = coalesce(max_attempts, d.max_attempts), max_backlog = coalesce(max_backlog, d.max_backlog),
        retry_delay = coalesce(retry_delay, d.retry_delay), dropped = false, adopted = true
    WHERE d.id = former.id;
    PERFORM pgslots._batch_changed(former.id, NOT (former.adopted AND pgslots._batch_is_tallied(former)));
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_set_delivery(
    name text, ordered boolean DEFAULT NULL, max_in_flight integer DEFAULT NULL, rate double precision DEFAULT NULL,
    dedup_window interval DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    PERFORM pgslots._batch_require(max_in_flight > 0 OR max_in_flight = -1, 'max_in_flight', 'at least 1, or -1 for no bound'),
            pgslots._batch_require(rate BETWEEN 1e-5 AND 1e9 OR rate = -1, 'rate', 'between 0.00001 and a billion messages a second, or -1 for no bound'),
            pgslots._batch_require(dedup_window BETWEEN '1 ms' AND '100 years', 'dedup_window', 'between 1 ms and 100 years');
    UPDATE pgslots._batch_destination d SET
        ordered = coalesce(ordered, d.ordered), max_in_flight = coalesce(max_in_flight, d.max_in_flight),
        rate = coalesce(rate, d.rate), dedup_window = coalesce(dedup_window, d.dedup_window)
    WHERE d.id = target;
    PERFORM pgslots._batch_changed(target, false);
    RETURN name;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_drop_destination(name text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target integer := (pgslots._batch_find(name)).id;
BEGIN
    IF pgslots._batch_count(target, 1) > 0
            OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE l.destination_id = target)
            OR EXISTS (SELECT FROM pgslots._batch_dead m WHERE m.destination_id = target) THEN
        RAISE EXCEPTION 'destination "%" still has messages', name
            USING ERRCODE = '55006', HINT = 'Work or purge its backlog, and replay or discard its dead letters.';
    END IF;
    UPDATE pgslots._batch_destination d SET dropped = true, paused = false WHERE d.id = target;
    RETURN name;
END
$$;

-- Dead letters.

-- Both take all of a destination's dead letters unless ids are given, and return how many there were.

CREATE OR REPLACE FUNCTION pgslots.batch_replay(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    rules    pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
    replayed bigint;
BEGIN
    WITH revived AS (
        DELETE FROM pgslots._batch_dead m
        WHERE m.destination_id = rules.id AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids))) RETURNING m.*
    )
    -- A cohort of their own, in case they fail again.
    INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, cohort, fresh, payload)
    SELECT m.id, rules.id, m.priority, m.enqueued_at, now(), min(m.id) OVER (), rules.ordered, m.payload FROM revived m;
    GET DIAGNOSTICS replayed = ROW_COUNT;
    PERFORM pgslots._batch_came_back(rules.id, replayed, NULL);
    RETURN replayed;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_discard(destination text, message_ids bigint[] DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target    integer := (pgslots._batch_open(destination, 'manage')).id;
    discarded bigint;
BEGIN
    DELETE FROM pgslots._batch_dead m
    WHERE m.destination_id = target AND (message_ids IS NULL OR m.id IN (SELECT unnest(message_ids)));
    GET DIAGNOSTICS discarded = ROW_COUNT;
    RETURN discarded;
END
$$;

-- array_agg() of no rows is NULL, which here means none. They need the grant of the function that they call.

CREATE OR REPLACE FUNCTION pgslots.batch_replay_ids(destination text, message_ids bigint[]) RETURNS bigint
LANGUAGE sql RETURN pgslots.batch_replay(destination, coalesce(message_ids, '{}'));

CREATE OR REPLACE FUNCTION pgslots.batch_discard_ids(destination text, message_ids bigint[]) RETURNS bigint
LANGUAGE sql RETURN pgslots.batch_discard(destination, coalesce(message_ids, '{}'));

-- A page of the view batch_dead_letters, for those who may read it. Through the view, the plan depends on statistics.
CREATE OR REPLACE FUNCTION pgslots._batch_dead_page(destination text, after_id bigint, most bigint) RETURNS SETOF pgslots._batch_dead
STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    target integer := (pgslots._batch_find(destination)).id;
BEGIN
    IF NOT pgslots._batch_reads_dead_letters() THEN
        RAISE EXCEPTION 'permission denied for view batch_dead_letters' USING ERRCODE = '42501', HINT = 'Ask for SELECT on pgslots.batch_dead_letters.';
    END IF;
    RETURN QUERY SELECT * FROM pgslots._batch_dead m
    WHERE (m.destination_id, m.id) > (target, after_id) AND m.destination_id <= target ORDER BY m.destination_id, m.id LIMIT most;
END
$$;

-- Seeing and clearing what is stuck.

CREATE OR REPLACE FUNCTION pgslots._batch_set_paused(destination text, pause boolean) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target integer := (pgslots._batch_open(destination, 'manage')).id;
BEGIN
    UPDATE pgslots._batch_destination d SET paused = pause WHERE d.id = target;
    PERFORM pgslots._batch_changed(target, false);
    RETURN destination;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_pause(destination text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN pgslots._batch_set_paused(destination, true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_resume(destination text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN pgslots._batch_set_paused(destination, false);
END
$$;

-- Deletes the backlog, and returns its size. Leased messages and dead letters stay.
CREATE OR REPLACE FUNCTION pgslots.batch_purge(destination text) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    rules  pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
    purged bigint;
    part   integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    PERFORM pg_advisory_xact_lock(pgslots._key('destination', 0, rules.id));
    PERFORM pgslots._batch_skip_used_ids() WHERE pgslots._batch_ids_unchecked();
    WITH delayed AS (
        DELETE FROM pgslots._batch_delayed m WHERE m.destination_id = rules.id RETURNING 1
    ), returned AS (
        DELETE FROM pgslots._batch_retry r WHERE r.destination_id = rules.id AND r.batch_id IS NULL RETURNING 1
    )
    SELECT (SELECT count(*) FROM delayed) + (SELECT count(*) FROM returned) INTO purged;
    LOOP
        part := pgslots._batch_withdraw(rules.id, false);
        purged := purged + part;
        EXIT WHEN part < pgslots._batch_most_withdrawn();
    END LOOP;
    PERFORM pgslots._batch_add_to_tally(rules, -purged);
    RETURN purged;
END
$$;

-- The front of the backlog: messages that came back, new ones, then delayed ones.
CREATE OR REPLACE FUNCTION pgslots.batch_peek(destination text, max_count integer DEFAULT 10)
RETURNS TABLE (message_id bigint, state text, priority integer, enqueued_at timestamptz, due_at timestamptz, attempts integer, error text, payload text)
STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'manage');
BEGIN
    PERFORM pgslots._batch_require(coalesce(max_count BETWEEN 1 AND 10000, false), 'max_count', 'between 1 and 10000');
    RETURN QUERY
    SELECT r.id, CASE WHEN r.fresh THEN 'new' ELSE 'retrying' END, r.priority, r.enqueued_at,
           CASE WHEN NOT r.fresh THEN greatest(r.due_at, r.failed_at, r.enqueued_at) END, r.attempts, r.error, r.payload
    FROM (SELECT * FROM pgslots._batch_line(rules.id) WHERE rules.ordered
          UNION ALL
          (SELECT * FROM pgslots._batch_retry r WHERE NOT rules.ordered AND r.destination_id = rules.id AND r.batch_id IS NULL ORDER BY r.due_at, r.id)) r
    UNION ALL
    SELECT m.id, 'new', m.priority, m.enqueued_at, NULL, 0, NULL, m.payload
    FROM pgslots._batch_tracks(rules.id) t, pgslots._batch_unread(t, max_count, NULL) m
    UNION ALL
    (SELECT m.id, 'delayed', m.priority, m.not_before, m.not_before, 0, NULL, m.payload
     FROM pgslots._batch_delayed m WHERE m.destination_id = rules.id ORDER BY m.not_before, m.id)
    LIMIT max_count;
END
$$;

-- Producers. An enqueue inserts rows and updates none, so producers wait for each other only over a de-duplication key.

CREATE OR REPLACE FUNCTION pgslots._batch_check_payloads(rules pgslots._batch_destination, payloads text[]) RETURNS void
STABLE LANGUAGE plpgsql AS $$
DECLARE
    payload text;
    place   integer := 0;
BEGIN
    FOREACH payload IN ARRAY payloads LOOP
        place := place + 1;
        CONTINUE WHEN octet_length(payload) <= rules.max_bytes;
        PERFORM pgslots._check_given(format('payload %s', place), payload);
        RAISE EXCEPTION 'payload % is % bytes, above the max_bytes of % of destination "%"', place, octet_length(payload), rules.max_bytes, rules.name
            USING ERRCODE = '54Q01', HINT = 'Split the payload, or raise max_bytes.';
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_writable_segment() RETURNS smallint
LANGUAGE sql VOLATILE RETURN coalesce(pg_sequence_last_value('pgslots._batch_segment'), 0)::smallint;

-- Returns the id of the last message.
CREATE OR REPLACE FUNCTION pgslots._batch_insert(rules pgslots._batch_destination, payloads text[], new_priority integer, not_before timestamptz)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    urgent   boolean := new_priority >= rules.urgent_priority;
    own_xid  bigint;
    writable smallint := pgslots._batch_writable_segment();
BEGIN
    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    IF rules.max_backlog >= 0 THEN
        PERFORM pgslots._batch_check_backlog(rules, cardinality(payloads)), pgslots._batch_add_to_tally(rules, cardinality(payloads));
    END IF;

    IF not_before > clock_timestamp() THEN
        INSERT INTO pgslots._batch_delayed (id, not_before, destination_id, priority, payload)
        SELECT nextval('pgslots._batch_message_id'), _batch_insert.not_before, rules.id, new_priority, p.payload FROM unnest(payloads) p (payload);
        RETURN currval('pgslots._batch_message_id');
    ELSIF rules.ordered THEN
        INSERT INTO pgslots._batch_retry (id, destination_id, priority, enqueued_at, due_at, fresh, payload)
        SELECT nextval('pgslots._batch_message_id'), rules.id, new_priority, clock_timestamp(), now(), true, p.payload FROM unnest(payloads) p (payload);
    ELSE
        own_xid := pg_current_xact_id()::text::bigint;
        INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
        SELECT own_xid, nextval('pgslots._batch_message_id'), clock_timestamp(), rules.id, new_priority, pgslots._batch_era(), writable, p.payload
        FROM unnest(payloads) p (payload);
    END IF;

    IF pgslots._batch_needs_notice(rules) THEN
        -- Once is enough for a run of enqueues in one transaction.
        PERFORM pgslots._batch_announce(rules, clock_timestamp(), urgent), set_config('pgslots.batch_announced', (rules.id, urgent)::text, true)
        WHERE current_setting('pgslots.batch_announced', true) IS DISTINCT FROM (rules.id, urgent)::text;
    END IF;
    -- Only then, because transactions that notify commit one at a time.
    IF urgent THEN
        NOTIFY pgslots_batch;
    END IF;
    RETURN currval('pgslots._batch_message_id');
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue(destination text, payload text, priority integer DEFAULT 0) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    IF (octet_length(payload) <= rules.max_bytes) IS NOT TRUE THEN
        PERFORM pgslots._batch_check_payloads(rules, ARRAY[payload]);
    END IF;
    RETURN pgslots._batch_insert(rules, ARRAY[payload], coalesce(priority, 0), NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_enqueue_many(destination text, payloads text[], priority integer DEFAULT 0) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    PERFORM pgslots._check_given('payloads', payloads), pgslots._batch_check_payloads(rules, payloads);
    PERFORM pgslots._batch_insert(rules, payloads, coalesce(priority, 0), NULL) WHERE cardinality(payloads) > 0;
    RETURN cardinality(payloads);
END
$$;

-- Returns whether the key was free. If an open transaction has used it, this waits to see whether that commits.
CREATE OR REPLACE FUNCTION pgslots._batch_use_key(rules pgslots._batch_destination, dedup_key text) RETURNS boolean
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    hashed bytea := sha256(convert_to(dedup_key, 'UTF8'));
BEGIN
    -- Looking first spares a duplicate the lock on the row.
    IF (SELECT k.sent_at FROM pgslots._batch_key k WHERE (k.destination_id, k.digest) = (rules.id, hashed)) > clock_timestamp() - rules.dedup_window THEN
        RETURN false;
    END IF;
    INSERT INTO pgslots._batch_key AS k (destination_id, digest, sent_at) VALUES (rules.id, hashed, clock_timestamp())
    ON CONFLICT (destination_id, digest) DO UPDATE SET sent_at = excluded.sent_at WHERE k.sent_at <= excluded.sent_at - rules.dedup_window;
    RETURN FOUND;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_forget_keys() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgslots._batch_key k WHERE k.ctid = ANY (ARRAY(
        SELECT old.ctid FROM pgslots._batch_destination d, LATERAL (
            SELECT k.ctid FROM pgslots._batch_key k WHERE k.destination_id = d.id AND k.sent_at < now() - d.dedup_window
            ORDER BY k.sent_at FOR UPDATE SKIP LOCKED) old
        WHERE EXISTS (SELECT FROM pgslots._batch_key) LIMIT 100000));
END
$$;

-- Returns the message's id, or NULL for a duplicate.
CREATE OR REPLACE FUNCTION pgslots.batch_send(
    destination text, payload text, priority integer DEFAULT 0, not_before timestamptz DEFAULT NULL, dedup_key text DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_open(destination, 'produce');
BEGIN
    PERFORM pgslots._batch_check_payloads(rules, ARRAY[payload]),
            pgslots._batch_require(not_before < now() + interval '100 years', 'not_before', 'within 100 years'),
            pgslots._batch_require(dedup_key <> '', 'dedup_key', 'NULL for none, or at least one character');
    IF dedup_key IS NOT NULL AND NOT pgslots._batch_use_key(rules, dedup_key) THEN
        RETURN NULL;
    END IF;
    RETURN pgslots._batch_insert(rules, ARRAY[payload], coalesce(priority, 0), not_before);
END
$$;

-- Enqueues the delayed messages whose time has come, a bounded number at a time.
CREATE OR REPLACE FUNCTION pgslots._batch_admit_delayed() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment   timestamptz := clock_timestamp();
    writable smallint;
BEGIN
    -- They keep their ids, which could put them behind a cursor that this transaction has moved.
    IF current_setting('pgslots.batch_passed', true) = 'on' OR NOT EXISTS (SELECT FROM pgslots._batch_delayed m WHERE m.not_before <= moment) THEN
        RETURN;
    END IF;
    writable := pgslots._batch_writable_segment();
    WITH due AS (
        DELETE FROM pgslots._batch_delayed m WHERE m.id = ANY (ARRAY(
            SELECT m.id FROM pgslots._batch_delayed m WHERE m.not_before <= moment ORDER BY m.not_before, m.id LIMIT 2000 FOR UPDATE SKIP LOCKED))
        RETURNING m.*
    ), enqueued AS (
        INSERT INTO pgslots._batch_message (xid, id, enqueued_at, destination_id, priority, era, segment, payload)
        SELECT pg_current_xact_id()::text::bigint, m.id, m.not_before, m.destination_id, m.priority, pgslots._batch_era(), writable, m.payload FROM due m
    )
    INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
    SELECT d.id, d.name, moment, top.priority >= d.urgent_priority
    FROM (SELECT m.destination_id, max(m.priority) AS priority FROM due m GROUP BY 1) top, pgslots._batch_rules(top.destination_id) d
    WHERE pgslots._batch_needs_notice(d);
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

CREATE OR REPLACE FUNCTION pgslots._batch_check_destinations(accepted text[]) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_require(accepted <> '{}', 'destinations', 'NULL for all of them, or at least one');
    -- A dropped one passes, or its consumers would stop serving their other destinations.
    PERFORM pgslots._batch_open(destination, 'consume') FROM unnest((pgslots._batch_selection(accepted)).names) destination
    WHERE (SELECT d.id FROM pgslots._batch_destination d WHERE d.name = destination COLLATE "C") IS NULL
       OR NOT destination LIKE ANY ((SELECT pgslots._batch_scope('consume'))::text[]);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_narrows(accepted text[], registered text[]) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM (SELECT unnest(accepted) EXCEPT SELECT unnest(registered)) extra (entry), pgslots._batch_selection(registered) s
        WHERE NOT pgslots._batch_selects(extra.entry, s.names, s.patterns, s.left_out)
          AND (pgslots._batch_selection(ARRAY[extra.entry])).left_out = '{}');
END
$$;

-- Records that the consumer is alive. Most calls write nothing.
CREATE OR REPLACE FUNCTION pgslots._batch_note_consumer(consumer text, accepted text[], lease interval)
RETURNS pgslots._batch_consumer LANGUAGE plpgsql AS $$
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
            PERFORM pgslots._batch_check_destinations(accepted), pgslots._batch_require(pgslots._batch_narrows(accepted, known.destinations),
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
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    registration bigint;
BEGIN
    PERFORM pgslots._check_given('consumer', consumer);
    -- A new number, so that it never waits for an earlier life of this consumer that the server has not yet missed.
    IF NOT pgslots._batch_own_registrations() ? consumer THEN
        PERFORM pgslots._batch_skip_used_ids() WHERE pgslots._batch_ids_unchecked();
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
CREATE OR REPLACE FUNCTION pgslots.batch_deregister(consumer text) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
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
CREATE OR REPLACE FUNCTION pgslots._batch_recover_abandoned(claimant text) RETURNS void LANGUAGE plpgsql AS $$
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

-- The destinations on a consumer's list that the caller may consume from.
CREATE OR REPLACE FUNCTION pgslots._batch_served(entries text[]) RETURNS SETOF pgslots._batch_destination STABLE LANGUAGE plpgsql AS $$
DECLARE
    s     record := pgslots._batch_selection(entries);
    scope text[] := coalesce(pgslots._batch_scope('consume'), '{%}');
BEGIN
    RETURN QUERY SELECT * FROM pgslots._batch_destination d
    WHERE pgslots._batch_selects(d.name, s.names, s.patterns, s.left_out) AND d.name LIKE ANY (scope);
END
$$;

-- These two are for workers, and say no more than the views.

CREATE OR REPLACE FUNCTION pgslots._batch_is_drained(entries text[]) RETURNS boolean STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM pgslots._batch_served(entries) d
                       WHERE d.id IN (SELECT l.destination_id FROM pgslots._batch_lease l) OR pgslots._batch_count(d.id, 1) > 0);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_largest(entries text[]) RETURNS bigint STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN (SELECT coalesce(max(d.max_bytes), 1) FROM pgslots._batch_served(entries) d WHERE NOT d.dropped);
END
$$;

-- Giving space back. Producers write to one segment while the other drains, and is then truncated. Where a TRUNCATE
-- could end a standby's query, rows are deleted instead, and left to vacuum.

CREATE OR REPLACE FUNCTION pgslots._batch_segment_size(segment integer) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pg_table_size(format('pgslots._batch_message_%s', segment)::regclass);

CREATE OR REPLACE FUNCTION pgslots._batch_pins(held pgslots._batch_lease, old integer) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN held.by_receipt AND EXISTS (SELECT FROM pgslots._batch_receipt r WHERE r.segment = old AND r.batch_id = held.id);
END
$$;

-- Copies out the messages of leases that use the old segment, unless they were claimed since the given time.
CREATE OR REPLACE FUNCTION pgslots._batch_unpin_segment(old integer, since timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_unpin(held.l) FROM (
        SELECT l FROM pgslots._batch_lease l
        WHERE pgslots._batch_pins(l, old) AND ((SELECT h.claimed_at FROM pgslots._batch_history h WHERE h.batch_id = l.id) > since) IS NOT TRUE
        FOR UPDATE SKIP LOCKED) held;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_segment_needed(old integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, 1, old))
        OR EXISTS (SELECT FROM pgslots._batch_lease l WHERE pgslots._batch_pins(l, old));
END
$$;

-- Whether what waits in the old segment is at most a quarter of both, so that moving it costs less than it frees. It
-- gives up at "most" messages.
CREATE OR REPLACE FUNCTION pgslots._batch_worth_moving(old integer, most integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) BETWEEN 1 AND most - 1 AND 4 * sum(w.bytes) <= pgslots._batch_segment_size(0) + pgslots._batch_segment_size(1)
            FROM (SELECT pg_column_size(m.payload) + 70 AS bytes
                  FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, NULL, old) m LIMIT most) w);
END
$$;

-- Moves some waiting messages out of the old segment, so that one slow destination cannot pin it. Their keys stay, and so
-- do the cursors. Returns their bytes.
CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    straggler record;
    moved     bigint := 0;
BEGIN
    FOR straggler IN
        SELECT m.destination_id, m.priority, m.era, m.xid, m.id, pg_column_size(m.payload) + 70 AS bytes
        FROM pgslots._batch_tracks_in(old) t, pgslots._batch_unread(t, NULL, old) m LIMIT 5000
    LOOP
        UPDATE pgslots._batch_message m SET segment = (1 - old)::smallint
        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id)
            = (old, straggler.destination_id, straggler.priority, straggler.era, straggler.xid, straggler.id);
        moved := moved + straggler.bytes;
        EXIT WHEN moved > 8388608;
    END LOOP;
    RETURN moved;
END
$$;

-- Deletes the cursors of tracks that have no rows. Where rows are deleted, a cursor also leads past the dead ones, so a
-- destination's usual few are kept.
CREATE OR REPLACE FUNCTION pgslots._batch_forget_empty_tracks(keep_usual boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM pgslots._batch_cursor c WHERE c.ctid = ANY (ARRAY(
        SELECT c.ctid FROM (SELECT c.ctid, c.*, count(*) OVER (PARTITION BY c.destination_id) AS tracks FROM pgslots._batch_cursor c) c
        WHERE CASE WHEN NOT keep_usual OR c.tracks > 8 OR c.era <> pgslots._batch_era() THEN NOT EXISTS (
            SELECT FROM pgslots._batch_message m WHERE (m.destination_id, m.priority, m.era) = (c.destination_id, c.priority, c.era) OFFSET 0) END));
END
$$;

-- Gives up at once rather than make anyone wait behind a reader such as pg_dump.
CREATE OR REPLACE FUNCTION pgslots._batch_truncate(old integer) RETURNS void LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
    tables text := format('pgslots._batch_message_%s, pgslots._batch_receipt_%1$s', old);
BEGIN
    -- A sweep that began in version 2 comes here first, and what was delivered then would look stranded.
    IF NOT pgslots._batch_adopt() THEN
        RETURN;
    END IF;
    EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', tables);
    -- Only this look is safe: no claim or late producer is under way now.
    IF NOT pgslots._batch_segment_needed(old) THEN
        IF NOT pgslots._batch_all_have_receipts(old) THEN
            RAISE SQLSTATE 'PS000';
        END IF;
        EXECUTE 'TRUNCATE ' || tables;
        PERFORM pgslots._batch_forget_empty_tracks(false);
    END IF;
    UPDATE pgslots._batch_rotation SET drained_at = NULL, drained_xid = NULL;
EXCEPTION
    WHEN lock_not_available THEN
        RETURN;
    -- With the locks given up. Either a message is stranded, or a claim took one while it was being moved.
    WHEN SQLSTATE 'PS000' THEN
        PERFORM pgslots._batch_unpin_segment(old, 'infinity');
        IF pgslots._batch_delete_delivered(old) THEN
            PERFORM pgslots._batch_rescue();
        END IF;
END
$$;

-- Deletes the messages of settled batches by one segment's receipts, the newest first, for a bounded time. Returns whether
-- it finished.
CREATE OR REPLACE FUNCTION pgslots._batch_delete_delivered(old integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '200 ms';
    receipt  pgslots._batch_receipt;
    place    integer;
    deleted  integer;
BEGIN
    FOR receipt IN
        SELECT * FROM pgslots._batch_receipt r WHERE r.segment = old AND NOT EXISTS (
            SELECT FROM pgslots._batch_lease l WHERE l.id = r.batch_id AND l.by_receipt OFFSET 0)
        ORDER BY r.batch_id DESC
    LOOP
        -- A message that was moved while it was being claimed is in the other segment.
        FOREACH place IN ARRAY ARRAY[old, 1 - old] LOOP
            DELETE FROM pgslots._batch_message m WHERE m.segment = place AND m.ctid = ANY (ARRAY(
                SELECT (SELECT m.ctid FROM pgslots._batch_message m
                        WHERE (m.segment, m.destination_id, m.priority, m.era, m.xid, m.id)
                            = (place, receipt.destination_id, receipt.priority, receipt.era, taken.xid, taken.id))
                FROM pgslots._batch_receipt_keys(receipt.xids, receipt.ids) taken));
            GET DIAGNOSTICS deleted = ROW_COUNT;
            EXIT WHEN deleted = receipt.messages;
        END LOOP;
        DELETE FROM pgslots._batch_receipt r
        WHERE (r.segment, r.batch_id, r.priority, r.era) = (receipt.segment, receipt.batch_id, receipt.priority, receipt.era);
        IF clock_timestamp() > deadline THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

-- A standby replays TRUNCATE's lock by ending whoever has read the table. Feedback comes too late to tell whether anyone
-- has, so having it on is enough. A standby that has just started may not have said yet.
CREATE OR REPLACE FUNCTION pgslots._batch_standby_may_read() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_replication_slots s WHERE s.slot_type = 'physical' AND s.xmin IS NOT NULL)
        OR EXISTS (SELECT FROM pg_stat_get_wal_senders() w, pg_stat_get_activity(w.pid) a
                   WHERE a.datid IS NULL AND (a.backend_xmin IS NOT NULL OR a.backend_start > now() - interval '30 s'));
END
$$;

-- A subscriber would keep the messages and lose their cursors.
CREATE OR REPLACE FUNCTION pgslots._batch_published_without_truncate() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_publication p WHERE (p.pubviaroot OR NOT p.pubtruncate) AND EXISTS (
        SELECT FROM pg_publication_tables t WHERE t.pubname = p.pubname AND t.schemaname = 'pgslots' OFFSET 0));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_rotate(rotation pgslots._batch_rotation) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old     integer := 1 - pgslots._batch_writable_segment();
    sizes   bigint[] := ARRAY[pg_relation_size('pgslots._batch_message_0'), pg_relation_size('pgslots._batch_message_1')];
    -- Long enough for consumers to drain the old segment by themselves, and many times what counting it takes.
    patience interval := make_interval(secs => sizes[old + 1] / 50e6);
    overdue boolean := rotation.rotated_at + patience < now();
    moved   bigint := 0;
BEGIN
    IF sizes[old + 1] = 0 THEN
        -- What was moved in is no reason to move it again.
        IF pgslots._batch_segment_size(1 - old) > 1048576 + 4 * rotation.moved_bytes
                OR sizes[2 - old] > 0 AND rotation.rotated_at < now() - interval '5 min' THEN
            PERFORM setval('pgslots._batch_segment', old);
            UPDATE pgslots._batch_rotation SET rotated_at = now(), moved_bytes = 0, drained_at = NULL, drained_xid = NULL;
        END IF;
    ELSIF rotation.drained_at IS NULL THEN
        IF rotation.moved_bytes > 0 OR pgslots._batch_worth_moving(old, CASE WHEN overdue THEN 2147483647 ELSE 5000 END) THEN
            moved := pgslots._batch_move_stragglers(old);
        END IF;
        PERFORM pgslots._batch_unpin_segment(old, now() - interval '5 s');
        IF NOT pgslots._batch_segment_needed(old) THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, drained_at = now(), drained_xid = pg_current_xact_id();
        ELSIF moved > 0 OR overdue AND patience > '1 s' THEN
            UPDATE pgslots._batch_rotation SET moved_bytes = moved_bytes + moved, rotated_at = now();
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

CREATE OR REPLACE FUNCTION pgslots._batch_reclaim(rotation pgslots._batch_rotation, thorough boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_standby_may_read() OR pgslots._batch_published_without_truncate() THEN
        PERFORM pgslots._batch_delete_delivered(0), pgslots._batch_delete_delivered(1);
        PERFORM pgslots._batch_forget_empty_tracks(true) WHERE thorough;
    ELSE
        PERFORM pgslots._batch_rotate(rotation);
    END IF;
    -- The search reads every receipt. While there are many, it is left to the truncate that will remove them.
    IF thorough AND (SELECT coalesce(sum(r.messages), 0) < 20000 FROM (SELECT * FROM pgslots._batch_receipt LIMIT 20000) r) THEN
        PERFORM pgslots._batch_rescue();
    END IF;
END
$$;

-- Housekeeping, which claims run at most once a second.

-- Starts the notices and tallies of destinations from schema version 2, and folds the tallies of the others.
CREATE OR REPLACE FUNCTION pgslots._batch_tend_destinations() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    target integer;
BEGIN
    FOR target IN SELECT d.id FROM pgslots._batch_destination d WHERE NOT d.adopted FOR UPDATE SKIP LOCKED LOOP
        UPDATE pgslots._batch_destination d SET adopted = true WHERE d.id = target;
        PERFORM pgslots._batch_changed(target, true);
    END LOOP;
    FOR target IN SELECT t.destination_id FROM pgslots._batch_tally t GROUP BY 1 HAVING count(*) > 10 LOOP
        -- Transactions that were open when the tally began left it a little out. A short backlog is cheap to count.
        IF pgslots._batch_count(target, pgslots._batch_most_counted()) < pgslots._batch_most_counted() THEN
            PERFORM pgslots._batch_recount(free.id) FROM (SELECT d.id FROM pgslots._batch_destination d WHERE d.id = target FOR UPDATE SKIP LOCKED) free;
        END IF;
        PERFORM pgslots._batch_fold_tally(target);
    END LOOP;
END
$$;

-- Returns the number of dead consumers removed.
CREATE OR REPLACE FUNCTION pgslots.batch_sweep() RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    rotation pgslots._batch_rotation;
    thorough boolean;
    removed  integer;
BEGIN
    PERFORM pgslots._batch_check_isolation();
    IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, 0)) THEN
        RETURN 0;
    END IF;
    PERFORM setval('pgslots._batch_swept_at', (date_part('epoch', clock_timestamp()) * 1000)::bigint);
    PERFORM pgslots._batch_note_last_id();
    SELECT * INTO rotation FROM pgslots._batch_rotation;
    IF NOT FOUND THEN
        INSERT INTO pgslots._batch_rotation (rotated_at, moved_bytes) VALUES (now(), 0) RETURNING * INTO rotation;
    END IF;
    thorough := rotation.audited_at < now() - interval '10 s';
    -- Early, while this transaction holds nothing that another claim could be waiting for.
    IF pgslots._batch_adopt() THEN
        PERFORM pgslots._batch_reclaim(rotation, thorough);
    END IF;
    PERFORM pgslots._batch_tend_destinations(), pgslots._batch_fold_notices(), pgslots._batch_replace_lost_notices();
    IF thorough THEN
        UPDATE pgslots._batch_rotation SET audited_at = now();
        PERFORM pgslots._batch_forget_keys(), pgslots._batch_follow_roles();
    END IF;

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

-- Which destination a claim serves. This is the only place where the rules are judged.

-- How many urgent batches in a row this session has claimed. The history cannot say, since others' batches come between.
CREATE OR REPLACE FUNCTION pgslots._batch_urgent_run() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.batch_urgent_run', true), ''), '0')::integer;

-- After four urgent batches in a row, in this session or in all, one turn goes by age alone.
CREATE OR REPLACE FUNCTION pgslots._batch_urgency_counts() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgslots._batch_urgent_run() < 4 AND (
        SELECT count(*) FILTER (WHERE h.urgent) < 4 FROM (SELECT h.urgent FROM pgslots._batch_history h ORDER BY h.batch_id DESC LIMIT 4) h);
END
$$;

-- The destinations worth a look: those that need no notice, and the first few with urgent notices and with others.
CREATE OR REPLACE FUNCTION pgslots._batch_candidates(
    names text[], patterns text[], left_out text[], scope text[], skipped integer[], moment timestamptz, width integer)
RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF patterns = '{}' AND cardinality(names) <= pgslots._batch_most_polled() THEN
        RETURN ARRAY(SELECT d.id FROM pgslots._batch_destination d
                     WHERE d.name = ANY (names) AND d.name <> ALL (left_out) AND d.name LIKE ANY (scope) AND d.id <> ALL (skipped));
    END IF;
    RETURN ARRAY(
        SELECT d.id FROM pgslots._batch_destination d
        WHERE d.id <= pgslots._batch_most_polled()
          AND pgslots._batch_selects(d.name, names, patterns, left_out) AND d.name LIKE ANY (scope) AND d.id <> ALL (skipped)
        UNION ALL
        SELECT n.destination_id FROM unnest('{t,f}'::boolean[]) line (urgent), LATERAL (
            SELECT n.destination_id FROM pgslots._batch_notice n
            WHERE n.urgent = line.urgent AND n.due_at <= moment
              AND pgslots._batch_selects(n.name, names, patterns, left_out) AND n.name LIKE ANY (scope) AND n.destination_id <> ALL (skipped)
            ORDER BY n.due_at LIMIT width) n);
END
$$;

-- The survey of a lone candidate that has one track, which is not urgent, and nothing else. It gives NULLs for any other.
-- That is how a backlog is usually drained, and this takes a third of the time.
CREATE OR REPLACE FUNCTION pgslots._batch_survey_plain(destination integer) RETURNS pgslots._batch_look STABLE LANGUAGE plpgsql AS $$
DECLARE
    look pgslots._batch_look;
BEGIN
    SELECT d, (SELECT h FROM pgslots._batch_history h WHERE h.destination_id = destination ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1),
           ARRAY[c.track], false, NULL::timestamptz, false, NULL::pgslots._batch_notice[], NULL::timestamptz,
           NULL::text, NULL::timestamptz, NULL::pgslots._batch_front
    INTO look
    FROM pgslots._batch_destination d,
         (SELECT c AS track, c.priority, c.era FROM pgslots._batch_cursor c WHERE c.destination_id = destination
          ORDER BY c.priority DESC, c.era DESC, c.version DESC LIMIT 1) c
    WHERE d.id = destination AND CASE
        WHEN d.ordered OR c.priority >= d.urgent_priority THEN false
        WHEN (SELECT true FROM pgslots._batch_cursor o WHERE o.destination_id = destination AND (o.priority, o.era) < (c.priority, c.era)
              ORDER BY o.priority DESC, o.era DESC LIMIT 1) THEN false
        WHEN EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL) THEN false
        WHEN EXISTS (SELECT FROM pgslots._batch_message m WHERE m.destination_id = destination AND (m.priority, m.era) > (c.priority, c.era)) THEN false
        ELSE (SELECT false FROM pgslots._batch_message m WHERE m.destination_id = destination AND (m.priority, m.era) < (c.priority, c.era)
              ORDER BY m.priority DESC, m.era DESC LIMIT 1) IS NULL END;
    RETURN look;
END
$$;

-- The front of each candidate's backlog, in the order in which to serve them: abandoned batches, then urgent messages,
-- then whoever was served longest ago.
CREATE OR REPLACE FUNCTION pgslots._batch_survey(candidates integer[]) RETURNS pgslots._batch_look[] STABLE LANGUAGE plpgsql AS $$
DECLARE
    plain pgslots._batch_look;
BEGIN
    IF cardinality(candidates) = 1 AND candidates[1] <= pgslots._batch_most_polled() THEN
        plain := pgslots._batch_survey_plain(candidates[1]);
        IF plain.tracks IS NOT NULL THEN
            RETURN ARRAY[plain];
        END IF;
    END IF;
    RETURN ARRAY(
    SELECT (d, previous.batch, new.tracks, waiting.urgent, returned.due_at, returned.cohort IS NOT NULL, noticed.notices, noticed.due_at,
           NULL::text, NULL::timestamptz, NULL::pgslots._batch_front)::pgslots._batch_look
    FROM pgslots._batch_destination d
    CROSS JOIN LATERAL (
        SELECT array_agg(t ORDER BY t.priority DESC, head.id) AS tracks, max(t.priority) AS top_priority
        FROM pgslots._batch_tracks(d.id) t, LATERAL (SELECT u.id FROM pgslots._batch_unread(t, 1, NULL) u LIMIT 1) head) new
    LEFT JOIN LATERAL (
        SELECT r.due_at, r.cohort FROM pgslots._batch_retry r WHERE r.destination_id = d.id AND r.batch_id IS NULL
        ORDER BY r.due_at, r.id LIMIT 1) returned ON true
    LEFT JOIN LATERAL (
        SELECT h AS batch FROM pgslots._batch_history h WHERE h.destination_id = d.id
        ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) previous ON true
    CROSS JOIN LATERAL (
        SELECT array_agg(n) AS notices, min(n.due_at) AS due_at, bool_or(n.urgent) AS urgent
        FROM pgslots._batch_notice n WHERE n.destination_id = d.id) noticed
    CROSS JOIN LATERAL (
        SELECT coalesce(new.top_priority >= d.urgent_priority, false) OR d.ordered AND pgslots._batch_line_is_urgent(d) AS urgent) waiting
    WHERE d.id = ANY (candidates) AND (new.tracks IS NOT NULL OR returned.due_at IS NOT NULL OR noticed.notices IS NOT NULL)
    -- An urgent notice that is out of date gets its turn too, or it would stay ahead of the true ones.
    ORDER BY CASE WHEN returned.due_at <= 'epoch' THEN returned.due_at END,
             (waiting.urgent OR noticed.urgent IS TRUE) AND (SELECT pgslots._batch_urgency_counts()) DESC,
             (previous.batch).batch_id NULLS FIRST, d.id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_line_is_urgent(rules pgslots._batch_destination) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT r.priority FROM pgslots._batch_retry r WHERE r.destination_id = rules.id AND r.batch_id IS NULL AND r.priority > 0
            ORDER BY r.priority DESC LIMIT 1) >= rules.urgent_priority IS TRUE;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_most_in_flight(rules pgslots._batch_destination) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN CASE WHEN rules.ordered THEN 1 ELSE nullif(rules.max_in_flight, -1) END;

-- When the rate allows the next batch. One that has been raised since the last applies at once.
CREATE OR REPLACE FUNCTION pgslots._batch_paid_until(rules pgslots._batch_destination, previous pgslots._batch_history) RETURNS timestamptz
STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(coalesce(previous.paid_until, '-infinity'), previous.claimed_at + make_interval(secs => previous.messages / rules.rate));
END
$$;

-- Fills in the reason for which the destination has a batch, or else when it will have one if nothing else happens.
CREATE OR REPLACE FUNCTION pgslots._batch_judge(look pgslots._batch_look) RETURNS pgslots._batch_look STABLE LANGUAGE plpgsql AS $$
DECLARE
    rules    pgslots._batch_destination := look.rules;
    moment   timestamptz := clock_timestamp();
    head     record;
    messages bigint;
    bytes    bigint;
    oldest   timestamptz;
BEGIN
    IF rules.paused OR look.tracks IS NULL AND look.retry_at IS NULL THEN
        RETURN look;
    ELSIF rules.rate > 0 AND pgslots._batch_paid_until(rules, look.previous) > moment THEN
        look.wake_at := pgslots._batch_paid_until(rules, look.previous);
        RETURN look;
    ELSIF pgslots._batch_most_in_flight(rules) IS NOT NULL THEN
        IF (SELECT count(*) FROM pgslots._batch_lease l WHERE l.destination_id = rules.id) >= pgslots._batch_most_in_flight(rules) THEN
            -- A lease from before the bound was set ends with no notice.
            look.wake_at := moment + interval '1 s';
            RETURN look;
        END IF;
    END IF;

    IF rules.ordered AND look.tracks IS NOT NULL THEN
        look.reason := 'gather';
        RETURN look;
    ELSIF rules.ordered THEN
        SELECT r.fresh, r.due_at INTO head FROM pgslots._batch_line(rules.id) r LIMIT 1;
        look.retry_at := CASE WHEN NOT head.fresh THEN head.due_at END;
        SELECT count(*), sum(octet_length(r.payload)), min(r.enqueued_at) INTO messages, bytes, oldest
        FROM (SELECT * FROM pgslots._batch_line(rules.id) WHERE head.fresh LIMIT rules.max_count) r;
    -- Failed messages take turns with new ones. Others that came back go first.
    ELSIF look.tracks IS NOT NULL AND (look.retry_at <= moment
            AND (look.retry_at <= 'epoch' OR NOT look.retry_failed OR (look.previous).reason IS DISTINCT FROM 'retry')) IS NOT TRUE THEN
        look.front := pgslots._batch_read_front(look.tracks[1], rules.max_count);
        messages := (look.front).messages;
        bytes := (look.front).bytes;
        oldest := (look.front).oldest;
        IF messages < rules.max_count AND cardinality(look.tracks) > 1 THEN
            SELECT messages + count(*), bytes + coalesce(sum(m.size), 0), least(oldest, min(m.enqueued_at)) INTO messages, bytes, oldest
            FROM (SELECT octet_length(m.payload) AS size, m.enqueued_at FROM unnest(look.tracks[2:]) t, pgslots._batch_unread(t, NULL, NULL) m
                  LIMIT rules.max_count - messages) m;
        END IF;
    END IF;
    look.reason := CASE WHEN messages >= rules.max_count THEN 'count'
                        WHEN bytes >= rules.max_bytes THEN 'bytes'
                        WHEN messages > 0 AND look.urgent THEN 'priority'
                        WHEN oldest <= moment - rules.max_age THEN 'age'
                        WHEN look.retry_at <= moment THEN 'retry' END;
    look.wake_at := least(look.retry_at, oldest + rules.max_age);
    RETURN look;
END
$$;

-- Swaps the notices of destinations that have no batch for one at the time when they will. Returns the destinations some
-- of whose notices another claim has locked.
CREATE OR REPLACE FUNCTION pgslots._batch_put_off(looks pgslots._batch_look[]) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    contested integer[];
BEGIN
    WITH taken AS (
        SELECT n.destination_id FROM pgslots._batch_take_notices(ARRAY(SELECT unnest(l.notices) FROM unnest(looks) l)) n
    ), renewed AS (
        INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
        SELECT (l.rules).id, (l.rules).name, l.wake_at, l.urgent FROM unnest(looks) l
        WHERE l.wake_at IS NOT NULL AND ((l.rules).id IN (SELECT * FROM taken)) IS TRUE
    )
    SELECT ARRAY(SELECT n.destination_id FROM unnest(looks) l, unnest(l.notices) n EXCEPT ALL SELECT * FROM taken) INTO contested;
    RETURN contested;
END
$$;

-- Picks a destination and locks it, or gives NULLs. A claim that is under way is waited for, but only briefly.
CREATE OR REPLACE FUNCTION pgslots._batch_choose_destination(accepted text[]) RETURNS pgslots._batch_look LANGUAGE plpgsql AS $$
DECLARE
    selection record := pgslots._batch_selection(accepted);
    scope     text[] := coalesce(pgslots._batch_scope('consume'), '{%}');
    started   timestamptz := clock_timestamp();
    moment    timestamptz := started;
    width     integer := 2;
    -- Destinations that have no batch and would come up again, and those that another claim has.
    passed    integer[] := '{}'::integer[];
    busy      integer[] := '{}'::integer[];
    unready   pgslots._batch_look[];
    cleared   integer;
    look      pgslots._batch_look;
    again     boolean;
BEGIN
    LOOP
        unready := '{}'::pgslots._batch_look[];
        cleared := 0;
        again := false;
        FOREACH look IN ARRAY pgslots._batch_survey(pgslots._batch_candidates(
                selection.names, selection.patterns, selection.left_out, scope, passed || busy, moment, width)) LOOP
            look := pgslots._batch_judge(look);
            IF look.reason IS NULL THEN
                IF look.noticed_at <= moment THEN
                    unready := array_append(unready, look);
                    cleared := cleared + cardinality(look.notices);
                ELSE
                    passed := array_append(passed, (look.rules).id);
                END IF;
                CONTINUE;
            END IF;
            again := true;
            -- The notices behind those may be for destinations that have waited longer than this one.
            EXIT WHEN cleared >= width;
            IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, (look.rules).id)) THEN
                busy := array_append(busy, (look.rules).id);
                CONTINUE;
            END IF;
            -- Otherwise a claim has got in between the survey and the lock.
            EXIT WHEN (look.previous).batch_id IS DISTINCT FROM (
                SELECT h.batch_id FROM pgslots._batch_history h WHERE h.destination_id = (look.rules).id
                ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1);
            IF look.reason = 'gather' THEN
                -- Messages from before the destination was ordered, or that were delayed. None goes until all have joined.
                IF pgslots._batch_withdraw((look.rules).id, true) = pgslots._batch_most_withdrawn() THEN
                    passed := array_append(passed, (look.rules).id);
                END IF;
                EXIT;
            END IF;
            IF cleared > 0 THEN
                PERFORM pgslots._batch_put_off(unready);
            END IF;
            RETURN look;
        END LOOP;

        IF cleared > 0 THEN
            passed := passed || pgslots._batch_put_off(unready);
            width := CASE WHEN cleared >= width THEN least(width * 8, 256) ELSE width END;
        ELSIF NOT again THEN
            EXIT WHEN busy = '{}' OR clock_timestamp() > started + interval '50 ms';
            PERFORM pg_sleep(0.001);
            busy := '{}'::integer[];
            moment := clock_timestamp();
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- Which of the chosen destination's messages a claim takes.

-- The returned message to build a batch around: the one that has been due longest. But when retries have fallen behind,
-- about every other turn goes to an urgent or a recent one, so that an old heap of bad messages does not hold them up.
CREATE OR REPLACE FUNCTION pgslots._batch_next_cohort(look pgslots._batch_look, moment timestamptz) RETURNS bigint
STABLE LANGUAGE plpgsql AS $$
DECLARE
    destination integer := (look.rules).id;
    favoured    bigint;
BEGIN
    IF look.retry_at BETWEEN timestamptz 'epoch' + interval '1 s' AND moment - interval '250 ms' AND hashint8((look.previous).batch_id) % 2 = 0 THEN
        SELECT r.cohort INTO favoured FROM (
            (SELECT r.cohort, r.due_at FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.priority > 0
             ORDER BY r.priority DESC, r.id DESC LIMIT 500)
            UNION ALL
            (SELECT r.cohort, r.due_at FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL
             ORDER BY r.fresh DESC, r.id DESC LIMIT 500)) r
        WHERE r.due_at <= moment AND r.cohort IS NOT NULL AND look.retry_failed LIMIT 1;
    END IF;
    RETURN coalesce(favoured, (SELECT r.cohort FROM pgslots._batch_retry r
                               WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment ORDER BY r.due_at, r.id LIMIT 1));
END
$$;

-- The ids of returned messages that may go together, in order: one cohort of failed ones, or else any that have not failed.
-- In an ordered line they end at the first that may not. "closed" says that no new message may join them.
CREATE OR REPLACE FUNCTION pgslots._batch_due_together(look pgslots._batch_look, most integer, OUT ids bigint[], OUT closed boolean)
STABLE LANGUAGE plpgsql AS $$
DECLARE
    destination integer := (look.rules).id;
    moment      timestamptz := clock_timestamp();
    failed      bigint;
BEGIN
    IF (look.rules).ordered THEN
        ids := ARRAY(SELECT r.id FROM (
            SELECT r.id, bool_and(r.due_at <= moment OR r.fresh) OVER earlier
                         AND count(*) FILTER (WHERE (r.fresh, r.cohort) IS DISTINCT FROM (head.fresh, head.cohort)) OVER earlier = 0 AS joins
            FROM (SELECT * FROM pgslots._batch_line(destination) LIMIT 1) head, (SELECT * FROM pgslots._batch_line(destination) LIMIT most) r
            WINDOW earlier AS (ORDER BY r.fresh, r.id)) r WHERE r.joins);
        closed := true;
        RETURN;
    END IF;
    failed := pgslots._batch_next_cohort(look, moment);
    closed := failed IS NOT NULL;
    IF closed THEN
        ids := ARRAY(SELECT r.id FROM (SELECT r.id, r.due_at FROM pgslots._batch_retry r WHERE r.cohort = failed AND r.batch_id IS NULL ORDER BY r.id) r
                     WHERE r.due_at <= moment LIMIT most);
    ELSE
        -- It does not look far, since a heap of failed ones may come next.
        ids := ARRAY(SELECT r.id FROM (SELECT r.id, r.cohort FROM pgslots._batch_retry r
                                       WHERE r.destination_id = destination AND r.batch_id IS NULL AND r.due_at <= moment
                                       ORDER BY r.due_at, r.id LIMIT most + 1000::bigint) r
                     WHERE r.cohort IS NULL LIMIT most);
    END IF;
END
$$;

-- Puts as many of those into the batch as fit. The first fits whatever its size.
CREATE OR REPLACE FUNCTION pgslots._batch_take_returned(
    look pgslots._batch_look, batch bigint, room_count integer, room_bytes bigint,
    OUT taken integer, OUT taken_bytes bigint, OUT closed boolean)
LANGUAGE plpgsql AS $$
DECLARE
    due record := pgslots._batch_due_together(look, room_count);
BEGIN
    WITH sized AS (
        SELECT d.id, d.bytes, sum(d.bytes) OVER (ORDER BY d.place) <= room_bytes OR d.place = 1 AS fits
        FROM (SELECT d.*, (SELECT octet_length(r.payload) FROM pgslots._batch_retry r WHERE r.id = d.id) AS bytes
              FROM unnest(due.ids) WITH ORDINALITY d (id, place) OFFSET 0) d
    ), marked AS (
        UPDATE pgslots._batch_retry r SET batch_id = batch, fresh = false WHERE r.id = ANY (ARRAY(SELECT s.id FROM sized s WHERE s.fits))
    )
    SELECT count(*) FILTER (WHERE s.fits), coalesce(sum(s.bytes) FILTER (WHERE s.fits), 0), due.closed OR bool_or(NOT s.fits) IS TRUE
    INTO taken, taken_bytes, closed FROM sized s;
END
$$;

-- A track's front, cut to fit. With must_take, the first message fits whatever its size. "known" spares a second reading,
-- if it is of that track and fits.
CREATE OR REPLACE FUNCTION pgslots._batch_fitting_front(
    track pgslots._batch_cursor, known pgslots._batch_front, room_count integer, room_bytes bigint, must_take boolean)
RETURNS pgslots._batch_front LANGUAGE plpgsql AS $$
DECLARE
    front pgslots._batch_front;
BEGIN
    -- A purge may have moved the cursor since the survey.
    SELECT * INTO track FROM pgslots._batch_cursor_of(track.destination_id, track.priority, track.era);
    front := CASE WHEN known.track = track AND known.messages <= room_count THEN known ELSE pgslots._batch_read_front(track, room_count) END;
    WHILE front.bytes > room_bytes AND front.messages > must_take::integer LOOP
        SELECT greatest(count(*), must_take::integer) INTO room_count FROM (
            SELECT sum(octet_length(m.payload)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
            FROM pgslots._batch_unread(track, NULL, NULL) m LIMIT front.messages) m
        WHERE m.bytes <= room_bytes;
        front := pgslots._batch_read_front(track, room_count);
        front.cut := true;
    END LOOP;
    RETURN front;
END
$$;

-- The tracks by priority. Every fifth batch starts with a lower one whose first message is far past max_age, if any is.
CREATE OR REPLACE FUNCTION pgslots._batch_tracks_in_turn(look pgslots._batch_look, turn bigint) RETURNS pgslots._batch_cursor[]
STABLE LANGUAGE plpgsql AS $$
DECLARE
    starved integer;
BEGIN
    IF turn % 5 = 0 AND cardinality(look.tracks) > 1 THEN
        SELECT place INTO starved
        FROM generate_subscripts(look.tracks, 1) place, LATERAL (SELECT u.enqueued_at FROM pgslots._batch_unread(look.tracks[place], 1, NULL) u LIMIT 1) head
        WHERE look.tracks[place].priority < look.tracks[1].priority
          AND head.enqueued_at < clock_timestamp() - greatest(3 * (look.rules).max_age, '1 s')
        ORDER BY head.enqueued_at LIMIT 1;
    END IF;
    RETURN CASE WHEN starved IS NULL THEN look.tracks ELSE look.tracks[starved] || look.tracks[:starved - 1] || look.tracks[starved + 1:] END;
END
$$;

-- The claim: the only way to receive messages.

-- Books a batch. "more" says that the destination may have messages left.
CREATE OR REPLACE FUNCTION pgslots._batch_record(look pgslots._batch_look, held pgslots._batch_lease, bytes bigint, turn bigint, more boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rules  pgslots._batch_destination := look.rules;
    moment timestamptz := clock_timestamp();
    paid   timestamptz;
BEGIN
    IF look.urgent OR pgslots._batch_urgent_run() > 0 THEN
        PERFORM set_config('pgslots.batch_urgent_run', CASE WHEN look.urgent THEN least(pgslots._batch_urgent_run() + 1, 4) ELSE 0 END::text, false);
    END IF;
    IF rules.rate > 0 THEN
        -- A claim that comes a little late, as a polling one does, loses none of the rate.
        paid := pgslots._batch_paid_until(rules, look.previous);
        paid := CASE WHEN paid > moment - interval '250 ms' THEN paid ELSE moment END + make_interval(secs => held.messages / rules.rate);
    END IF;
    INSERT INTO pgslots._batch_lease SELECT held.*;
    INSERT INTO pgslots._batch_history VALUES (held.id, rules.id, moment, look.reason, look.urgent, held.messages, bytes, turn, paid);
    DELETE FROM pgslots._batch_history h WHERE h.batch_id = (
        SELECT old.batch_id FROM pgslots._batch_history old WHERE old.destination_id = rules.id
        ORDER BY old.destination_id DESC, old.batch_id DESC OFFSET 100 LIMIT 1);
    IF pgslots._batch_is_tallied(rules) THEN
        PERFORM pgslots._batch_add_to_tally(rules, -held.messages);
    END IF;
    IF pgslots._batch_needs_notice(rules) THEN
        PERFORM pgslots._batch_take_notices(look.notices);
        PERFORM pgslots._batch_announce(rules, moment, look.urgent) WHERE more;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_claim(
    consumer text, lease interval DEFAULT NULL, destinations text[] DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_count integer DEFAULT NULL)
RETURNS SETOF pgslots.batch_message LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    claimant pgslots._batch_consumer;
    look     pgslots._batch_look;
    rules    pgslots._batch_destination;
    batch    bigint;
    name     text;
    reason   text;
    turn     bigint;
    messages integer := 0;
    bytes    bigint := 0;
    closed   boolean := false;
    returned integer;
    track    pgslots._batch_cursor;
    front    pgslots._batch_front;
BEGIN
    lease := coalesce(lease, '30 s');
    PERFORM pgslots._batch_check_isolation(), pgslots._batch_require(lease BETWEEN '1 ms' AND '24 days', 'lease', 'between 1 ms and 24 days'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'), pgslots._batch_require(max_count > 0, 'max_count', 'at least 1');
    IF abs(date_part('epoch', clock_timestamp()) * 1000 - coalesce(pg_sequence_last_value('pgslots._batch_swept_at'), 0)) > 1000 THEN
        PERFORM pgslots.batch_sweep();
    END IF;
    -- Before any snapshot that reads messages: a truncate in between would hide those that were moved.
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    claimant := pgslots._batch_note_consumer(consumer, destinations, lease);
    PERFORM pgslots._batch_recover_abandoned(consumer), pgslots._batch_admit_delayed();
    look := pgslots._batch_choose_destination(coalesce(destinations, claimant.destinations));
    IF look.reason IS NULL THEN
        RETURN;
    END IF;

    rules := look.rules;
    name := rules.name;
    reason := look.reason;
    batch := nextval('pgslots._batch_id');
    turn := coalesce((look.previous).turn, 0) + (reason <> 'retry')::integer;
    max_count := least(max_count, rules.max_count, CASE WHEN rules.rate > 0 THEN ceil(rules.rate)::integer END);
    max_bytes := least(max_bytes, rules.max_bytes);
    IF reason = 'retry' OR rules.ordered THEN
        SELECT * INTO messages, bytes, closed FROM pgslots._batch_take_returned(look, batch, max_count, max_bytes);
        RETURN QUERY SELECT batch, name, reason, r.id, r.payload, r.attempts + 1, r.priority, r.enqueued_at
        FROM pgslots._batch_retry r WHERE r.batch_id = batch ORDER BY CASE WHEN NOT rules.ordered THEN r.due_at END, r.id;
    END IF;
    returned := messages;

    FOREACH track IN ARRAY coalesce(pgslots._batch_tracks_in_turn(look, turn), '{}') LOOP
        EXIT WHEN closed OR messages = max_count;
        front := pgslots._batch_fitting_front(track, look.front, max_count - messages, max_bytes - bytes, messages = 0);
        closed := front.cut;
        CONTINUE WHEN front.messages = 0;
        PERFORM pgslots._batch_pass(front, batch);
        track := front.track;
        -- Others may have come between them since. Rows from another server's era arrive with no gap to show for it.
        IF track.era <> pgslots._batch_era() OR pgslots._batch_has_gaps(front) THEN
            RETURN QUERY SELECT batch, name, reason, m.id, m.payload, 1, m.priority, m.enqueued_at FROM pgslots._batch_front_messages(track, front.ids) m;
        ELSE
            RETURN QUERY SELECT batch, name, reason, m.id, m.payload, 1, m.priority, m.enqueued_at FROM pgslots._batch_beyond(track, front.messages, NULL) m;
        END IF;
        messages := messages + front.messages;
        bytes := bytes + front.bytes;
    END LOOP;

    IF messages > 0 THEN
        PERFORM pgslots._batch_record(look,
            ROW(batch, rules.id, consumer, claimant.role, claimant.registration, messages, lease, clock_timestamp() + lease, '{}',
                messages > returned, pgslots._batch_needs_notice(rules) AND pgslots._batch_most_in_flight(rules) IS NOT NULL),
            bytes, turn, closed OR messages = max_count OR look.retry_at IS NOT NULL);
    END IF;
END
$$;

-- The views that everyone may read have figures only, and no payloads.

-- An error may quote a payload, so it is for those who could read one.
CREATE OR REPLACE FUNCTION pgslots._batch_may_see_errors(destination text) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgslots._batch_reads_dead_letters() OR EXISTS (
        SELECT FROM (VALUES ('consume', 'pgslots.batch_claim'::regproc), ('manage', 'pgslots.batch_peek'::regproc)) way (action, function)
        WHERE has_function_privilege(pgslots._batch_caller(), way.function::oid, 'EXECUTE')
          AND destination LIKE ANY (coalesce(pgslots._batch_scope(way.action), '{%}')));
END
$$;

-- Stable, so that it shares the view's snapshot and a message is always counted somewhere.
CREATE OR REPLACE FUNCTION pgslots._batch_measure_backlogs() RETURNS TABLE (
    destination_id integer, backlog bigint, backlog_bytes bigint, retrying bigint, delayed bigint, oldest_age interval,
    highest_priority integer, next_attempt_at timestamptz, last_error text, last_error_at timestamptz)
STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT d.id, b.messages, b.bytes, b.retrying, b.delayed, CASE WHEN b.messages > 0 THEN moment - least(b.oldest, moment) END, b.top_priority,
           CASE WHEN b.retrying = 0 THEN NULL
                WHEN d.ordered THEN greatest((SELECT r.due_at FROM pgslots._batch_line(d.id) r LIMIT 1), moment)
                ELSE greatest(b.due_at, moment) END,
           CASE WHEN f.error IS NOT NULL AND pgslots._batch_may_see_errors(d.name) THEN f.error END, f.failed_at
    FROM pgslots._batch_destination d
    CROSS JOIN LATERAL (
        SELECT count(*) AS messages, coalesce(sum(m.bytes), 0) AS bytes, count(*) FILTER (WHERE m.state = 'retrying') AS retrying,
               count(*) FILTER (WHERE m.state = 'delayed' AND m.due_at > moment) AS delayed, min(m.enqueued_at) AS oldest,
               max(m.priority) AS top_priority, min(m.due_at) FILTER (WHERE m.state = 'retrying') AS due_at
        FROM pgslots._batch_backlog(d.id) m) b
    LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT r.error, r.failed_at FROM pgslots._batch_retry r WHERE r.destination_id = d.id AND r.batch_id IS NULL AND NOT r.fresh
            UNION ALL
            SELECT r.error, r.failed_at FROM pgslots._batch_lease l, LATERAL (SELECT * FROM pgslots._batch_retry r WHERE r.batch_id = l.id OFFSET 0) r
            WHERE l.destination_id = d.id
            UNION ALL
            SELECT m.error, m.died_at FROM pgslots._batch_dead m WHERE m.destination_id = d.id) f
        WHERE f.failed_at IS NOT NULL ORDER BY f.failed_at DESC LIMIT 1) f ON true;
    -- The rollback gives up the locks on the segments, which would keep them from being truncated until the reader's
    -- transaction ended. The results stay.
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN;
END
$$;

-- Whether a consumer's list takes in a destination.
CREATE OR REPLACE FUNCTION pgslots._batch_serves(entries text[], destination text) RETURNS boolean STABLE LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    s record := pgslots._batch_selection(entries);
BEGIN
    RETURN pgslots._batch_selects(destination, s.names, s.patterns, s.left_out);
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
SELECT d.name AS destination, d.max_count, d.max_bytes, d.max_age, d.urgent_priority, d.max_attempts, d.max_backlog, d.retry_delay,
       d.ordered, d.max_in_flight, d.rate, d.dedup_window
FROM pgslots._batch_destination d
WHERE NOT d.dropped
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_status AS
WITH consumers AS MATERIALIZED (
    SELECT c.destinations, count(*) AS registered, count(*) FILTER (WHERE c.alive) AS alive,
           array_to_string(c.destinations, '') ~ '[*!]' AS has_patterns
    FROM pgslots.batch_consumers c GROUP BY 1)
SELECT d.name AS destination, b.backlog, b.backlog_bytes, b.oldest_age, b.highest_priority, b.retrying,
       (SELECT coalesce(sum(l.messages), 0) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS leased,
       (SELECT count(*) FROM pgslots._batch_dead m WHERE m.destination_id = d.id) AS dead_letters,
       c.consumers_registered, c.consumers_alive,
       h.recent_batches, h.recent_mean_count, d.max_count, h.recent_mean_bytes, d.max_bytes,
       (SELECT coalesce(jsonb_object_agg(r.reason, r.batches), '{}')
        FROM (SELECT h.reason, count(*) AS batches FROM pgslots._batch_history h WHERE h.destination_id = d.id GROUP BY 1) r) AS recent_reasons,
       b.delayed, (SELECT count(*) FROM pgslots._batch_lease l WHERE l.destination_id = d.id) AS in_flight,
       d.paused, b.next_attempt_at, b.last_error, b.last_error_at
FROM pgslots._batch_destination d
JOIN pgslots._batch_measure_backlogs() b ON b.destination_id = d.id,
LATERAL (SELECT coalesce(sum(c.registered), 0)::bigint AS consumers_registered, coalesce(sum(c.alive), 0)::bigint AS consumers_alive
         FROM consumers c WHERE CASE WHEN c.has_patterns THEN pgslots._batch_serves(c.destinations, d.name)
                                     ELSE c.destinations IS NULL OR d.name = ANY (c.destinations) END) c,
LATERAL (SELECT count(*) AS recent_batches, avg(h.messages)::double precision AS recent_mean_count,
                avg(h.bytes)::double precision AS recent_mean_bytes
         FROM pgslots._batch_history h WHERE h.destination_id = d.id) h
WHERE NOT d.dropped OR b.backlog > 0
ORDER BY 1;

CREATE OR REPLACE VIEW pgslots.batch_dead_letters AS
SELECT d.name AS destination, m.id AS message_id, m.priority, m.enqueued_at, m.died_at, m.attempts, m.error, m.payload
FROM pgslots._batch_dead m JOIN pgslots._batch_destination d ON d.id = m.destination_id;

CREATE OR REPLACE VIEW pgslots.batch_grants AS
SELECT g.destinations, coalesce(pg_get_userbyid(pgslots._batch_grantee(g))::text, g.role) AS role, g.action
FROM pgslots._batch_grant g
ORDER BY 1, 2, 3;

-- For calls that waited for the upgrade from version 2. They carry on in their old code, which calls these by name.
-- Nothing else does.

-- Such a claim finds nothing, and such a sweep moves nothing. The next ones run today's code.
CREATE OR REPLACE FUNCTION pgslots._batch_choose(accepted text[], OUT chosen integer, OUT why text, OUT is_urgent boolean)
LANGUAGE sql BEGIN ATOMIC SELECT NULL::integer, NULL::text, false; END;

CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer, forced boolean) RETURNS bigint LANGUAGE sql RETURN 0;

-- The old code goes on to return the messages without a word to the claims.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_runs(ended pgslots._batch_lease) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_copy_out(ended, NULL), pgslots._batch_came_back(ended.destination_id, ended.messages, NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(batch bigint, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due WHERE r.batch_id = batch;
END
$$;


-- Writing the history. "pgslots monitor" calls these as the owner, or as a role that was granted both.

-- Each argument is an array of rows of its table. A row that is there already is brought up to date.
CREATE OR REPLACE FUNCTION pgslots.history_record(tickets jsonb, levels jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The history is worth less than a wait for the disk, or for a synchronous standby that is away.
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO pgslots._history_ticket SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_ticket, tickets)
    ON CONFLICT (id) DO UPDATE SET until = excluded.until, state = excluded.state, query = excluded.query, holders = excluded.holders;
    INSERT INTO pgslots._history_level SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_level, levels)
    ON CONFLICT (seconds, since, queue_id, recorder) DO UPDATE
    SET active = excluded.active, effective_limit = excluded.effective_limit, waiting = excluded.waiting, longest_wait_ms = excluded.longest_wait_ms;
END
$$;

-- Deletes what is older than keep, and then whatever takes the rows past max_bytes, of which tickets get three quarters.
CREATE OR REPLACE FUNCTION pgslots.history_prune(keep interval, max_bytes bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB'
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    ticket_bytes bigint := max_bytes / 4 * 3;
    level_bytes  bigint := max_bytes / 4;
BEGIN
    IF (keep > interval '0' AND max_bytes > 0) IS NOT TRUE THEN
        RAISE EXCEPTION 'keep and max_bytes must be above zero' USING ERRCODE = '22023', HINT = 'Give, for example, ''7 days'' and 64000000.';
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    DELETE FROM pgslots._history_ticket t WHERE t.since < now() - keep AND t.until < now() - keep;
    -- Steps of under a minute serve only the plots of the last hour.
    DELETE FROM pgslots._history_level l WHERE l.since < now() - CASE WHEN l.seconds < 60 THEN least(keep, interval '2 hours') ELSE keep END;

    -- One storm must not push out the rest of the week, so each queue keeps the longest of every minute first.
    IF pg_table_size('pgslots._history_ticket') > ticket_bytes AND (SELECT sum(pg_column_size(t.*)) FROM pgslots._history_ticket t) > ticket_bytes THEN
        DELETE FROM pgslots._history_ticket t USING (
            SELECT r.id, sum(r.bytes) OVER (ORDER BY r.rank, r.length DESC, r.id) AS bytes
            FROM (SELECT t.id, pg_column_size(t.*) AS bytes, t.until - t.since AS length,
                         row_number() OVER (PARTITION BY floor(date_part('epoch', t.since) / 60), t.queue COLLATE "C", t.state = 'active'
                                            ORDER BY t.until - t.since DESC) AS rank
                  FROM pgslots._history_ticket t) r) kept
        WHERE kept.id = t.id AND kept.bytes > ticket_bytes * 0.9;
    END IF;
    -- Of the levels, those in which nobody waited go first, and then the oldest.
    IF pg_table_size('pgslots._history_level') > level_bytes AND (SELECT sum(pg_column_size(l.*)) FROM pgslots._history_level l) > level_bytes THEN
        DELETE FROM pgslots._history_level l USING (
            SELECT l.ctid, sum(pg_column_size(l.*)) OVER (ORDER BY l.waiting = 0, l.since DESC, l.ctid) AS bytes FROM pgslots._history_level l) kept
        WHERE kept.ctid = l.ctid AND kept.bytes > level_bytes * 0.9;
    END IF;
END
$$;

-- Reading the history. Everyone may, but a statement shows only to those who could have seen it in pgslots.tickets.

CREATE OR REPLACE VIEW pgslots.history_tickets AS
SELECT t.id, t.queue, t.key, t.pid, t.role, t.application_name, t.weight, t.state, t.since, t.until, t.holders,
       CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(to_regrole(quote_ident(t.role)), 'USAGE') THEN t.query END AS query
FROM pgslots._history_ticket t;

CREATE OR REPLACE VIEW pgslots.history_levels AS
SELECT l.queue, l.since, l.seconds, l.active, l.effective_limit, l.waiting, l.longest_wait_ms FROM pgslots._history_level l;


-- Kept in the catalog as well as in schema_version, which a schema-only dump leaves empty.
CREATE OR REPLACE FUNCTION pgslots._installed_version() RETURNS integer
LANGUAGE sql STABLE RETURN 3;
$definitions$;
    -- A shape is what CREATE OR REPLACE cannot change. It can add defaults, but not remove them.
    private CURSOR FOR
        SELECT p.oid, p.oid::regprocedure::text AS signature, p.pronargdefaults AS defaults,
               format('%s(%s) %s', p.proname, pg_get_function_identity_arguments(p.oid), pg_get_function_result(p.oid)) AS shape
        FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND starts_with(p.proname, '_')
          AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = p.oid
                            AND d.classid IN ('pg_class'::regclass, 'pg_attrdef'::regclass, 'pg_constraint'::regclass));
    set_aside CONSTANT text := 'ALTER ROUTINE %s RENAME TO _retired_%s';
    wanted     jsonb := '{}';
    retired    regprocedure[] := '{}';
    dependents text;
BEGIN
    IF current_setting('pgslots.installed_version') <> '0' THEN
        -- A change of limit replaces a function, and must not do so while it is being renamed.
        LOCK TABLE pgslots._ledger, pgslots._settings IN EXCLUSIVE MODE;
        BEGIN
            FOR f IN private LOOP
                EXECUTE format(set_aside, f.signature, f.oid);
            END LOOP;
            EXECUTE definitions;
            FOR f IN private LOOP
                wanted := wanted || jsonb_build_object(f.shape, f.defaults);
            END LOOP;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            NULL;
        END;
        FOR f IN private LOOP
            CONTINUE WHEN (wanted -> f.shape)::integer >= f.defaults;
            EXECUTE format(set_aside, f.signature, f.oid);
            retired := retired || f.oid::regprocedure;
        END LOOP;
    END IF;

    EXECUTE definitions;

    SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, 0), ', ') INTO dependents FROM pg_depend d
    WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = ANY (retired::oid[])
      AND NOT (d.classid = 'pg_proc'::regclass AND d.objid = ANY (retired::oid[]));
    IF dependents IS NOT NULL THEN
        RAISE EXCEPTION 'cannot upgrade pgslots, because other objects use private functions that it replaces: %', dependents
            USING ERRCODE = '2BP01', HINT = 'Make them use only names in schema pgslots that do not start with an underscore.';
    END IF;
    IF retired <> '{}' THEN
        EXECUTE 'DROP ROUTINE ' || array_to_string(retired, ', ');
    END IF;
END
$define$;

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
BEGIN
    IF pgslots._has_no_arguments(queue, timeout, weight) AND pgslots._express() THEN
        RETURN 0::double precision;
    END IF;
    RETURN pgslots._admit(queue, timeout, weight, 'wait', false);
END
$body$;
    CREATE OR REPLACE FUNCTION public.slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
BEGIN
    IF pgslots._has_no_arguments(queue, NULL, weight) AND pgslots._express() THEN
        RETURN true;
    END IF;
    RETURN pgslots._admit(queue, NULL, weight, 'try', false) IS NOT NULL;
END
$body$;
END
$$;

-- Privileges. Functions get theirs by rule:
--   * One that runs with its caller's rights gives the caller nothing new, so everyone may call it.
--   * A public SECURITY DEFINER function is for the owner, and whoever the owner grants it to.
--   * A private one is SECURITY DEFINER only to lend its rights to an acquire or a view, so everyone may call it, and it
--     must be safe for that. A helper of the administrative functions has their rights already.
--   * A trigger function is for nobody.
-- On objects that were there before, an administrator's grants to roles stay, and so does what was revoked from PUBLIC.
DO $$
DECLARE
    -- The tables say no more than the views, and an acquire reads them after a restore.
    readable regclass[] := ARRAY[
        'pgslots.queues', 'pgslots.tickets', 'pgslots.bypassers', 'pgslots.bindings', 'pgslots.schema_version',
        'pgslots._settings', 'pgslots._queue', 'pgslots._queue_role',
        'pgslots.history_tickets', 'pgslots.history_levels',
        'pgslots.batch_destinations', 'pgslots.batch_status', 'pgslots.batch_history', 'pgslots.batch_consumers',
        'pgslots.batch_grants'];
    existing  oid[] := current_setting('pgslots.existing_objects');
    upgrading boolean := current_setting('pgslots.installed_version')::integer < 3;
    lost      boolean := current_setting('pgslots.lost_privileges');
    shortcuts oid[] := ARRAY(SELECT p.oid FROM pg_proc p WHERE p.pronamespace = to_regnamespace('public') AND p.proname IN ('slot_acquire', 'slot_try_acquire') AND strpos(p.prosrc, 'pgslots._admit(') > 0 AND pg_has_role(p.proowner, 'USAGE'));
    statement text;
BEGIN
    -- Only what must change: a GRANT or REVOKE takes no lock, and collides with a claim's TRUNCATE over the catalog row.
    FOR statement IN
        WITH objects (id, name, owner, acl, for_everyone, renew) AS (
            SELECT p.oid, 'ROUTINE ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner)),
                   CASE WHEN p.prorettype <> 'trigger'::regtype AND (NOT p.prosecdef OR starts_with(p.proname, '_')) THEN 'EXECUTE' END,
                   -- A new release may call, with the caller's rights, a helper that the last one kept closed.
                   upgrading AND NOT p.prosecdef AND starts_with(p.proname, '_')
            FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace OR p.oid = ANY (shortcuts)
            UNION ALL
            SELECT c.oid, 'TABLE ' || c.oid::regclass, c.relowner, c.relacl, CASE WHEN c.oid = ANY (readable::oid[]) THEN 'SELECT' END, false
            FROM pg_class c WHERE c.relnamespace = 'pgslots'::regnamespace
            UNION ALL
            SELECT n.oid, 'SCHEMA pgslots', n.nspowner, n.nspacl, 'USAGE', false FROM pg_namespace n WHERE n.nspname = 'pgslots'
        )
        -- The installer's default privileges must not hand out the right to change limits.
        SELECT format('REVOKE ALL ON %s FROM %s', o.name, a.grantee::regrole) FROM objects o, aclexplode(o.acl) a
        WHERE o.id <> ALL (existing) AND a.grantee NOT IN (0, o.owner)
        UNION
        SELECT format('REVOKE %s ON %s FROM PUBLIC', a.privilege_type, o.name) FROM objects o, aclexplode(o.acl) a
        WHERE a.grantee = 0 AND a.privilege_type IS DISTINCT FROM o.for_everyone
        UNION
        SELECT format('GRANT %s ON %s TO PUBLIC', o.for_everyone, o.name) FROM objects o
        WHERE o.for_everyone IS NOT NULL AND (o.id <> ALL (existing) OR lost OR o.renew)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;

-- pg_dump fails unless it may read every table and sequence, and messages are not for everyone.
DO $$
DECLARE
    existing oid[] := current_setting('pgslots.existing_objects');
    -- What pg_dump reads: ours, and then all the others.
    ours     oid[] := ARRAY(SELECT oid FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace AND relkind IN ('r', 'p', 'S'));
    others   oid[] := ARRAY(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                            WHERE c.relkind IN ('r', 'p', 'S') AND n.nspname !~ '^(pg_|information_schema$|pgslots$)'
                              AND NOT EXISTS (SELECT FROM pg_depend d
                                              WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e'));
    earlier  oid[] := ARRAY(SELECT unnest(ours) INTERSECT SELECT unnest(existing));
    -- Roles that were granted all that was there before get what is new.
    readers  oid[] := ARRAY(SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a
                            WHERE c.oid = ANY (earlier) AND a.privilege_type = 'SELECT' AND a.grantee NOT IN (0, c.relowner)
                            GROUP BY a.grantee HAVING count(DISTINCT c.oid) = cardinality(earlier));
    missing  record;
    shut_out text[];
BEGIN
    -- pg_database_owner stands for whoever owns the database, now or later. Version 2 did not grant to it.
    IF current_setting('pgslots.installed_version')::integer < 3 OR current_setting('pgslots.lost_privileges')::boolean THEN
        readers := readers || 'pg_database_owner'::regrole::oid;
        GRANT USAGE ON SCHEMA pgslots TO pg_database_owner;
    END IF;
    FOR missing IN
        SELECT DISTINCT c.oid::regclass AS name, c.relkind, reader::regrole FROM pg_class c, unnest(readers) reader
        WHERE c.oid = ANY (ours) AND NOT EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee = reader AND a.privilege_type = 'SELECT')
        ORDER BY 1
    LOOP
        -- A GRANT takes no lock of its own, and would collide with a claim's TRUNCATE over the catalog row.
        IF missing.relkind <> 'S' THEN
            EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', missing.name);
        END IF;
        EXECUTE format('GRANT SELECT ON TABLE %s TO %s', missing.name, missing.reader);
    END LOOP;

    shut_out := ARRAY(
        SELECT format('"%s"', r.rolname) FROM pg_roles r
        WHERE r.rolname !~ '^pg_' AND has_database_privilege(r.oid, current_database(), 'CONNECT')
          AND NOT EXISTS (SELECT FROM unnest(earlier || others) id WHERE NOT has_table_privilege(r.oid, id, 'SELECT'))
          AND EXISTS (SELECT FROM unnest(ours) id WHERE NOT has_table_privilege(r.oid, id, 'SELECT'))
          -- In a database with no tables yet, only default privileges tell who is meant to read them all.
          AND (earlier || others <> '{}' OR EXISTS (
              SELECT FROM pg_default_acl d, aclexplode(d.defaclacl) a
              WHERE d.defaclobjtype = 'r' AND a.privilege_type = 'SELECT' AND a.grantee <> 0 AND pg_has_role(r.oid, a.grantee, 'USAGE')))
        ORDER BY r.rolname);
    IF shut_out <> '{}' THEN
        RAISE WARNING 'pg_dump will now fail for roles that could read every table, but may not read those of pgslots: %',
                array_to_string(shut_out[:20], ', ') || CASE WHEN cardinality(shut_out) > 20 THEN format(' and %s more', cardinality(shut_out) - 20) ELSE '' END
            USING HINT = 'For one that makes backups, GRANT SELECT ON ALL TABLES and ON ALL SEQUENCES IN SCHEMA pgslots, or GRANT pg_read_all_data.';
    END IF;
END
$$;

-- Checks on the server itself.

-- The line relies on lock ownership that the PostgreSQL manual does not promise: see slots/line/keeper.sql.
DO $$
DECLARE
    keeper refcursor := pgslots._new_keeper();
    gate   bigint := pgslots._key('gate', 0, 0);
    slot   bigint := pgslots._key('slot', 0, 1);
    kept   bigint[];
BEGIN
    BEGIN
        PERFORM pg_advisory_xact_lock(gate), pg_advisory_xact_lock(slot), pgslots._keep(keeper, ARRAY[slot]);
        RAISE SQLSTATE 'PS000';
    EXCEPTION WHEN SQLSTATE 'PS000' THEN
        kept := ARRAY(SELECT l.key FROM pgslots._locks() l WHERE l.pid = pg_backend_pid() AND l.key IN (gate, slot));
    END;
    PERFORM pgslots._dismiss(keeper);
    IF kept <> ARRAY[slot] OR EXISTS (SELECT FROM pgslots._locks() l WHERE l.pid = pg_backend_pid() AND l.key = slot) THEN
        RAISE EXCEPTION 'this server does not let a cursor own its locks, as pgslots needs'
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


DO $$
BEGIN
    PERFORM pgslots._lock_config();
    PERFORM pgslots._follow_roles();
    PERFORM pgslots._publish();
    PERFORM pgslots._publish_switch();
    PERFORM pgslots._batch_distrust_ids();
END
$$;
$step$;
PERFORM set_config('role', caller[1], true), set_config('lock_timeout', caller[2], true),
        set_config('search_path', caller[3], true);
END
$pgslots$;
