-- A limit for the whole server. Each database has its own line and slots, as for any queue. Its holders and waiters also have a
-- mark that comes from the queue's name. Locks of different databases do not conflict, so a taker counts those marks after it has
-- made its own: of two takers, the later sees both.

-- config is _published(). Where no queue has the setting, this folds to NULL when it is planned.
CREATE OR REPLACE FUNCTION pgslots._is_server_wide(config jsonb, queue_id integer) RETURNS boolean
LANGUAGE sql STABLE
RETURN config -> 'server_wide' ? queue_id::text;

-- A holder's mark has its weight, and a waiter's has 0. It is the same whatever a database's encoding.
CREATE OR REPLACE FUNCTION pgslots._server_mark(queue_id integer, weight integer) RETURNS bigint
LANGUAGE sql STABLE
RETURN pgslots._key('signal', ('x' || encode(sha256(convert_to(pgslots._queue_name(queue_id), 'UTF8')), 'hex'))::bit(28)::integer, weight);

-- The queue's takers, holders and waiters in all databases. An absent waiter has no arrival. A waiter is held back if its own
-- database would not admit it whatever the others did: its line is closed, or a governor leaves it no room.
CREATE OR REPLACE FUNCTION pgslots._on_the_server(queue_id integer, capacity integer)
RETURNS TABLE (database oid, pid integer, weight integer, admitted boolean, arrived bigint, held_back boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    mark bigint := pgslots._server_mark(queue_id, 0);
BEGIN
    RETURN QUERY
    WITH locks AS MATERIALIZED (
        SELECT l.database, l.pid, CASE WHEN l.pid IS NULL THEN l.virtualtransaction END AS prepared, l.mode,
               (l.classid::bigint << 32) + l.objid::bigint AS key
        FROM pg_lock_status() l WHERE l.objsubid = 1 AND l.locktype = 'advisory' AND l.classid::bigint >> 16 = mark >> 48
    ), sessions AS (
        SELECT l.database, l.pid, array_agg(l.key) AS keys, max(l.key - mark) FILTER (WHERE l.key - mark BETWEEN 0 AND 10000)::integer AS weight,
               bool_or(pgslots._kind_of(l.key) = 'admitted') AS admitted,
               max(l.key) FILTER (WHERE pgslots._kind_of(l.key) = 'weight') AS asked,
               max(pgslots._long_number_of(l.key)) FILTER (WHERE pgslots._kind_of(l.key) = 'arrived') AS arrived,
               bool_or(l.mode = 'ExclusiveLock' AND pgslots._kind_of(l.key) IN ('gate', 'place')) AS present
        FROM locks l GROUP BY l.database, l.pid, l.prepared
    ), governed AS MATERIALIZED (
        SELECT l.database, pgslots._line_of(l.key) AS line, count(DISTINCT l.key) AS taken
        FROM locks l WHERE pgslots._kind_of(l.key) = 'slot' GROUP BY 1, 2
        HAVING bool_or(l.pid IN (SELECT g.pid FROM locks g WHERE g.mode = 'ExclusiveLock' AND g.key = pgslots._office_key(pgslots._line_of(g.key))))
    )
    SELECT s.database, s.pid, s.weight, s.admitted,
           CASE WHEN mark = ANY (s.keys) AND (s.present OR EXISTS (
               SELECT FROM unnest(s.keys) place, generate_series(0, 3) seconds_ago WHERE pgslots._lease(place, seconds_ago) = ANY (s.keys)))
           THEN s.arrived END,
           (s.database, pgslots._closing_key(pgslots._line_of(s.asked))) IN (SELECT l.database, l.key FROM locks l WHERE l.mode = 'ExclusiveLock')
           OR EXISTS (SELECT FROM governed g WHERE (g.database, g.line) = (s.database, pgslots._line_of(s.asked))
                                               AND g.taken + pgslots._number_of(s.asked) > capacity)
    FROM sessions s WHERE s.weight IS NOT NULL;
END
$$;

-- 0 if the caller may have that weight. Otherwise it is about how many must go first: one for a full server, and one for each
-- database that has an earlier waiter than any in this one, unless that waiter is held back. Comparing databases, and not waiters,
-- leaves one that may always go on.
CREATE OR REPLACE FUNCTION pgslots._distance_on_the_server(queue pgslots._line, weight integer) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        WITH databases AS (
            SELECT s.database, sum(s.weight) FILTER (WHERE s.pid IS DISTINCT FROM pg_backend_pid()) AS held, min(s.arrived) AS oldest,
                   (array_agg(s.held_back ORDER BY s.arrived, s.held_back DESC))[1] AS held_back
            FROM pgslots._on_the_server(queue.id, queue.capacity) s GROUP BY s.database)
        SELECT (coalesce(sum(d.held), 0) + weight > queue.capacity)::integer
               + count(*) FILTER (WHERE NOT d.held_back AND (d.oldest, d.database) < (
                     coalesce((SELECT here.oldest FROM databases here WHERE here.database = pgslots._database_oid()), 1e15::bigint),
                     pgslots._database_oid()))
        FROM databases d);
END
$$;

-- One look by a database's first waiter, once that database has room. Reading the lock table takes a tenth of its time at most,
-- and less the further back it is. What a read costs is the least that one has taken, since a busy machine stretches some.
CREATE OR REPLACE FUNCTION pgslots._look_at_the_server(last pgslots._look, queue pgslots._line, weight integer) RETURNS pgslots._look
LANGUAGE plpgsql AS $$
DECLARE
    look     pgslots._look := last;
    began    timestamptz := clock_timestamp();
BEGIN
    IF pgslots._now() < last.not_before THEN
        RETURN last;
    END IF;
    look.distance := pgslots._distance_on_the_server(queue, weight);
    look.outcome := CASE WHEN look.distance = 0 THEN 'room' END;
    look.read_ms := least(last.read_ms, date_part('epoch', clock_timestamp() - began) * 1000);
    look.not_before := pgslots._now() + least(10 * look.read_ms * CASE WHEN last.read_ms IS NULL THEN 1 ELSE look.distance END, 5000);
    RETURN look;
END
$$;
