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
