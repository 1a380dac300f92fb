-- Queues and their roles. The triggers are made anew once the functions that they call fit these tables.
{{- range list "_settings" "_queue" "_queue_role" }}
DROP TRIGGER IF EXISTS publish ON pgslots.{{ . }};
{{- end }}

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
