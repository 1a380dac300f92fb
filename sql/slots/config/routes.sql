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

-- A pause is in force even in a queue that is only observed. A key with no limit has as many slots as it could ever use, which
-- show what it holds.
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
           pgslots._new_line(NULL, 0, CASE WHEN q.key_capacity >= 0 OR q.key_from IS NULL OR q.observed THEN q.key_capacity
                                           ELSE coalesce(nullif(least(nullif(q.capacity, -1), nullif(p.capacity, -1)), 0), -1) END,
                             q.key_max_waiting, pgslots._higher_limits(q.former_key_limits, q.key_capacity), q.revision),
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
--   route ID      the queue's route, as text
--   queue ID      its name, its owner, the roles that may name it, and the slower_than that applies to it
--   name NAME     its id
--   role OID      the role's bindings, in the order in which they are tried
--   express NAME  what the express path needs to admit the role, if its plain queue has no keys, parent or children, and is not server-wide
--   server_wide   the ids of the queues that are, if there are any
--   bound         the roles that have bindings, unless they are too many to test one by one
CREATE OR REPLACE FUNCTION pgslots._entries() RETURNS TABLE (name text, entry jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH routes AS (SELECT * FROM pgslots._routes())
    SELECT 'route ' || r.queue_id, to_jsonb(r::text) FROM routes r
    UNION ALL
    SELECT 'queue ' || q.id, jsonb_build_object('name', q.name, 'owner', min(m.role_oid::bigint) FILTER (WHERE m.relation = 'owns'),
                                                'users', array_remove(array_agg(DISTINCT m.role_oid), NULL)::text,
                                                'slower_than_ms', nullif(min(CASE WHEN q.slower_than_ms = 0 AND greatest(q.active_limit, q.key_limit) < 0
                                                                                  THEN p.slower_than_ms ELSE q.slower_than_ms END), 0))
    FROM pgslots._queue q LEFT JOIN pgslots._queue p ON p.id = q.parent_id LEFT JOIN pgslots._queue_role m ON m.queue_id = q.id GROUP BY q.id, q.name
    UNION ALL
    SELECT 'name ' || q.name COLLATE "default", to_jsonb(q.id) FROM pgslots._queue q
    UNION ALL
    -- The pattern with the most letters of its own comes first, and the plain binding last.
    SELECT 'role ' || m.role_oid,
           jsonb_agg(jsonb_strip_nulls(jsonb_build_object('queue', m.queue_id, 'setting', m.setting, 'pattern', m.pattern,
                                                          'like', pgslots._like_pattern(m.pattern)))
                     ORDER BY length(replace(m.pattern, '*', '')) DESC NULLS LAST, length(m.pattern), m.setting COLLATE "C", m.pattern COLLATE "C")
    FROM pgslots._queue_role m WHERE m.relation <> 'granted' AND m.role_oid IS NOT NULL GROUP BY m.role_oid
    UNION ALL
    SELECT 'express ' || m.seen_name, jsonb_strip_nulls(jsonb_build_object(
               'role', m.role_oid::bigint, 'queue', r.queue_id, 'idle_timeout_ms', r.idle_timeout_ms,
               'note', ARRAY[replace(m.seen_name, '%', '%%'), NULL, r.queue_id::text, format('{%%s,%s,%%s}', l.limit_key)]::text,
               'capacity', l.capacity, 'waiters_mark', pgslots._key('weight', l.id, 1), 'first_slot', l.first_slot, 'limit_key', l.limit_key,
               'lowered_line', CASE WHEN l.higher_limits IS NOT NULL THEN l::text END))
    FROM pgslots._queue_role m JOIN routes r ON r.queue_id = m.queue_id, unnest(ARRAY[r.lines[1]]) l
    WHERE m.relation IN ('owns', 'bound') AND m.role_oid IS NOT NULL AND r.key_from IS NULL AND r.observed IS NULL AND (r.lines[2]).id IS NULL
      AND NOT EXISTS (SELECT FROM pgslots._queue child WHERE child.parent_id = r.queue_id)
      AND r.queue_id NOT IN (SELECT q.id FROM pgslots._queue q WHERE q.server_wide)
      AND NOT EXISTS (SELECT FROM pgslots._queue_role c WHERE c.role_oid = m.role_oid AND c.relation = 'when')
    UNION ALL
    SELECT 'server_wide', jsonb_agg(q.id::text ORDER BY q.id) FROM pgslots._queue q WHERE q.server_wide HAVING count(*) > 0
    UNION ALL
    SELECT 'bound', to_jsonb(coalesce(array_agg(DISTINCT m.role_oid), '{}')::text) FROM pgslots._queue_role m
    WHERE m.relation <> 'granted' AND m.role_oid IS NOT NULL HAVING count(DISTINCT m.role_oid) <= 250;
END;
