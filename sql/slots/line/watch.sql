-- Deadlocks that PostgreSQL cannot see, because the first in line sleeps instead of blocking on a slot. There is one rule:
-- a waiter that a holder of its own family of queues is waiting for, through any locks and any other lines, gets an error.
-- Anyone who has waited two seconds for a table or a row counts as such a holder, since that wait may have no end either.
-- For a waiter that gives way, so does anyone who waits for any lock but ours, however briefly. While a queue is closed that
-- holds for every waiter, because the closer's command has no ticket.
--
-- One first in line keeps the watch for the whole database. When it finds such waiters it sounds the alarm, which wakes each
-- line from the front. Those whom it accuses then look for themselves.

CREATE OR REPLACE FUNCTION pgslots._blockers(pid integer) RETURNS integer[]
LANGUAGE sql VOLATILE
RETURN pg_blocking_pids(pid) || pg_safe_snapshot_blocking_pids(pid);

-- The waiters that a holder waits for, each with the session that is blocked by it. A holder in line waits for itself.
-- An absent waiter is left out until it comes back: it could not hear the alarm, which would only slow every line.
CREATE OR REPLACE FUNCTION pgslots._blocking_waiters() RETURNS TABLE (pid integer, blocked integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    -- The family of those who count only for a waiter that gives way.
    bystanders   CONSTANT integer := -1;
    stuck_pids   integer[];
    blocked_pids integer[];
    giving_way   integer[];
    suspicious   boolean;
    any_closed   boolean := NOT pgslots._nobody_holds(pgslots._closing_key(0));
BEGIN
    -- Nearly always nobody waits for anything, which is much cheaper to find out.
    SELECT array_agg(l.pid) FILTER (WHERE l.stuck), array_agg(l.pid) FILTER (WHERE l.blocked), array_agg(l.pid) FILTER (WHERE l.gives_way),
           bool_or(l.holds AND (l.waits OR pgslots._blockers(l.pid) <> '{}'))
    INTO stuck_pids, blocked_pids, giving_way, suspicious FROM (
        SELECT l.pid, bool_or(pgslots._kind_of(l.key) IN ('admitted', 'lane')) AS holds, bool_or(pgslots._kind_of(l.key) = 'arrived') AS waits,
               bool_or(l.waitstart < clock_timestamp() - interval '2 s' AND l.locktype NOT IN ('advisory', 'virtualxid')
                       OR any_closed AND NOT l.granted AND l.locktype <> 'advisory') AS stuck,
               bool_or(NOT l.granted) AS blocked, bool_or(l.key = pgslots._giving_way_mark()) AS gives_way
        FROM pgslots._locks() l
        WHERE NOT l.granted AND pgslots._kind_of(l.key) IS NULL OR l.key = pgslots._giving_way_mark()
           OR l.key BETWEEN pgslots._key('arrived', 0, 0) AND pgslots._key('consumer', 0, -1)
        GROUP BY l.pid) l;
    IF stuck_pids IS NULL AND (blocked_pids IS NULL OR giving_way IS NULL) AND suspicious IS NOT TRUE THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH RECURSIVE sessions AS MATERIALIZED (
        SELECT s.pid, s.active, s.in_line, s.leader, s.queue_id, s.observed,
               coalesce(s.key_line, s.queue_id) AS line_id, coalesce(s.key_rank, s.queue_rank) AS rank
        FROM pgslots._sessions() s
    ), families AS MATERIALIZED (
        SELECT q.queue_id, coalesce(((pgslots._queue_route(q.queue_id)).lines[2]).id, q.queue_id) AS family
        FROM (SELECT DISTINCT s.queue_id FROM sessions s) q
    ), holders AS MATERIALIZED (
        SELECT s.pid, f.family FROM sessions s JOIN sessions t ON t.pid = coalesce(s.leader, s.pid) JOIN families f ON f.queue_id = t.queue_id
        WHERE t.active AND NOT (t.in_line AND t.observed IS NOT NULL) -- An observed queue has given it no slot.
    ), waiters AS MATERIALIZED (
        SELECT s.pid, f.family, s.line_id, s.rank FROM sessions s JOIN families f USING (queue_id) WHERE s.in_line
    ), chain (family, pid, blocked) AS (
        SELECT h.family, h.pid, h.pid FROM holders h
        UNION
        SELECT NULL, s.pid, s.pid FROM unnest(stuck_pids) s (pid) WHERE s.pid NOT IN (SELECT w.pid FROM waiters w)
        UNION
        SELECT bystanders, b.pid, b.pid FROM unnest(blocked_pids) b (pid) WHERE b.pid NOT IN (SELECT w.pid FROM waiters w)
        UNION
        SELECT c.family, next.pid, c.pid
        FROM chain c LEFT JOIN waiters w ON w.pid = c.pid, LATERAL (
            SELECT unnest(pgslots._blockers(c.pid)) WHERE w.pid IS NULL
            UNION ALL
            SELECT h.pid FROM holders h WHERE h.family = w.family AND w.family <> c.family) next (pid)
    )
    SELECT c.pid, min(c.blocked) FROM chain c JOIN waiters w ON w.pid = c.pid
    WHERE w.family = coalesce(c.family, w.family) OR c.family = bystanders AND w.pid = ANY (giving_way)
    GROUP BY c.pid, w.line_id, w.rank HAVING c.pid = pg_backend_pid() OR NOT pgslots._stays_away(w.line_id, w.rank);
END
$$;

-- The alarm for one session, or with 0 for all.
CREATE OR REPLACE FUNCTION pgslots._alarm(pid integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(pid, 0);

CREATE OR REPLACE FUNCTION pgslots._anyone_gives_way() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pgslots._gives_way() OR NOT pgslots._nobody_holds(pgslots._giving_way_mark());

-- Whether the caller, which has slept since that time, has the watch and has found someone. It looks every 750 ms, or 50 while
-- someone gives way. After an alarm it looks more often, because an index build waits for one transaction after another.
CREATE OR REPLACE FUNCTION pgslots._watch(since bigint, heard bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    period integer := CASE WHEN since < heard + 1000 THEN 20 WHEN pgslots._anyone_gives_way() THEN 50 ELSE 750 END;
BEGIN
    IF pgslots._now() / period <= since / period OR NOT pg_try_advisory_xact_lock(pgslots._signal(0, 1)) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM pgslots._blocking_waiters());
END
$$;

-- Keeps the alarm up until the others that it accuses have gone, but not for so long that the caller would count as absent.
-- It says whether the caller is accused too.
CREATE OR REPLACE FUNCTION pgslots._sound_alarm() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    until   bigint := pgslots._now() + 2000;
    accused integer[] := ARRAY(SELECT w.pid FROM pgslots._blocking_waiters() w);
    began   bigint;
BEGIN
    WHILE accused <> '{}' LOOP
        PERFORM pg_try_advisory_xact_lock(pgslots._alarm(pid)) FROM unnest(accused || 0) pid;
        PERFORM pg_sleep(greatest(0.03, (pgslots._now() - began) / 200.0));
        began := pgslots._now();
        accused := ARRAY(SELECT w.pid FROM pgslots._blocking_waiters() w);
        EXIT WHEN accused = ARRAY[pg_backend_pid()] OR began > until;
    END LOOP;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN pg_backend_pid() = ANY (accused);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._refuse_if_blocking(route pgslots._route) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    blocked integer := (SELECT w.blocked FROM pgslots._blocking_waiters() w WHERE w.pid = pg_backend_pid());
    wanted  text;
BEGIN
    IF blocked IS NULL THEN
        RETURN;
    ELSIF blocked = pg_backend_pid() THEN
        RAISE EXCEPTION 'cannot wait for %: this session still holds a slot', pgslots._describe_limits(route)
            USING ERRCODE = '25Q01', HINT = 'Call pgslots.slot_release() first.';
    END IF;
    SELECT max(coalesce('a lock on ' || l.relation::regclass::text, 'a lock of type ' || l.locktype)) INTO wanted
    FROM pgslots._locks() l WHERE l.pid = blocked AND NOT l.granted AND l.locktype <> 'virtualxid';
    IF wanted IS NOT NULL THEN
        RAISE EXCEPTION 'cannot wait for %: others cannot go on while this session has %', pgslots._describe_limits(route), wanted
            USING ERRCODE = '25Q01', DETAIL = format('Process %s wants that lock.', blocked),
                  HINT = 'Try again. To avoid it, call slot_acquire() first in the transaction.';
    END IF;
    RAISE EXCEPTION 'deadlock: this transaction waits for %, and others cannot go on until it ends', pgslots._describe_limits(route)
        USING ERRCODE = '40P01', DETAIL = format('Process %s needs older transactions to end, as an index build or a DEFERRABLE transaction does.', blocked),
              HINT = 'Try again. To avoid it, wait at READ COMMITTED with pgslots.slot_wait() and slot_reserve(), as the Go library and the proxy do.';
END
$$;
