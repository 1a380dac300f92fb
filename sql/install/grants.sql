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
        'pgslots.history_tickets', 'pgslots.history_levels', 'pgslots.history_totals', 'pgslots.history_events',
        'pgslots.batch_destinations', 'pgslots.batch_status', 'pgslots.batch_history', 'pgslots.batch_consumers',
        'pgslots.batch_grants'];
    existing  oid[] := current_setting('pgslots.existing_objects');
    upgrading boolean := current_setting('pgslots.installed_version')::integer < {{ .version }};
    lost      boolean := current_setting('pgslots.lost_privileges');
    shortcuts oid[] := ARRAY(SELECT p.oid FROM pg_proc p WHERE {{ template "is_shortcut" }} AND pg_has_role(p.proowner, 'USAGE'));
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
    -- A migration that changes a function's arguments leaves here what roles had on it.
    EXECUTE coalesce(current_setting('pgslots.carried_grants', true), '');
    PERFORM set_config('pgslots.carried_grants', '', true), pgslots._batch_mark_limited_roles();
END
$$;
