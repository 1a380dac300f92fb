-- The history's totals and events. Each table has a key, without which a publication would refuse its deletes.

-- What one key, query or role did during a step of that many seconds. Rows add up, so there may be several of them.
CREATE TABLE pgslots._history_total (
    since         timestamptz NOT NULL,
    id            bigint NOT NULL,
    -- The hash of a query's shape. Its name is only an example.
    shape         bigint,
    held_ms       bigint NOT NULL,
    waited_ms     bigint NOT NULL,
    would_wait_ms bigint NOT NULL,
    full_ms       bigint NOT NULL,
    refused       bigint NOT NULL,
    timed_out     bigint NOT NULL,
    seconds       integer NOT NULL,
    kind          text COLLATE "C" NOT NULL,
    queue         text COLLATE "C" NOT NULL,
    -- NULL for the sum of the others.
    name          text COLLATE "C",
    -- Whose query it is.
    role          text COLLATE "C",
    PRIMARY KEY (since, id)
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);

-- How far the totals have been sampled, by whichever monitor.
CREATE TABLE pgslots._history_clock (
    only_row      boolean PRIMARY KEY CHECK (only_row),
    sampled_until timestamptz NOT NULL
) WITH (vacuum_truncate = off);

CREATE TABLE pgslots._history_event (
    id         bigint PRIMARY KEY,
    at         timestamptz NOT NULL,
    kind       text COLLATE "C" NOT NULL,
    queue      text COLLATE "C",
    message    text NOT NULL,
    role       text,
    query      text,
    in_the_way text
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
CREATE INDEX _history_event_at ON pgslots._history_event (at);

-- history_record gains arguments. Its grants are carried over, and it is retired, as in batches.sql.
DO $$
DECLARE
    former regprocedure := to_regprocedure('pgslots.history_record(jsonb, jsonb)');
BEGIN
    IF former IS NOT NULL THEN
        PERFORM set_config('pgslots.carried_grants', concat_ws(';', current_setting('pgslots.carried_grants', true), string_agg(
            format('GRANT EXECUTE ON FUNCTION pgslots.history_record TO %s%s', a.grantee::regrole, CASE WHEN a.is_grantable THEN ' WITH GRANT OPTION' END), ';')), true)
        FROM pg_proc p, aclexplode(p.proacl) a WHERE p.oid = former AND a.grantee NOT IN (0, p.proowner);
        EXECUTE format('ALTER FUNCTION %s RENAME TO _reshaped_%s', former, former::oid);
    END IF;
END
$$;
