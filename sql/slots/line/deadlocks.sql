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
    -- The proxy asks _stalls_a_holder() between slices instead.
    IF current_setting('pgslots._watches_its_locks', true) = 'on' THEN
        RETURN;
    END IF;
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
