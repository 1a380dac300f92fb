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
