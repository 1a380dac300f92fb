-- One admission for work that spreads over several connections.

-- Raises the transaction's weight towards up_to with the slots that are free, never waiting or passing a waiter.
-- Returns the weight now held, or NULL if it was admitted under no limit.
CREATE OR REPLACE FUNCTION pgslots.slot_widen(up_to integer) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    admission pgslots._ticket := pgslots._read_ticket('pgslots.admission');
    weight    integer;
    version   text := pgslots._version(pgslots._published(), pgslots._enabled());
    route     pgslots._route;
    taken     bigint[];
BEGIN
    IF admission.keys = '{}' THEN
        RETURN NULL;
    ELSIF admission.keys IS NULL OR admission.places IS NOT NULL THEN
        RAISE EXCEPTION 'this transaction has not been admitted' USING ERRCODE = '55000', HINT = 'Call slot_acquire() first.';
    ELSIF (up_to BETWEEN 1 AND 10000) IS NOT TRUE THEN
        PERFORM pgslots._check_range('up_to', up_to, 1, 'Give the most weight that the work can use.');
    END IF;
    weight := pgslots._weight_of(admission.keys);
    route := pgslots._route_now(admission.queue_id, admission.key);
    IF admission.of_session THEN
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
    RETURN CASE WHEN pgslots._record(admission.asked, admission.queue_id, admission.keys, admission.key) THEN weight END;
END
$$;

-- Whether one session may work under another's ticket. Otherwise it could make a stranger's idle holder look busy.
CREATE OR REPLACE FUNCTION pgslots._may_share(lane_role oid, leader_role oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN pgslots._is_member(lane_role, leader_role);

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
