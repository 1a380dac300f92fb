-- The batch queue. As in version 3, this changes no row and drops no column.

ALTER TABLE pgslots._batch_destination ADD retry_for interval NOT NULL DEFAULT '24 hours' CHECK (retry_for > '0');

-- When the message first failed through no known fault of its own.
ALTER TABLE pgslots._batch_retry ADD failing_since timestamptz;

-- Nothing goes out before this, since the sink asked for time.
ALTER TABLE pgslots._batch_destination ADD throttled_until timestamptz;

-- A message that expires is never in a segment, whose rows would all pay for the column.
{{- range list "retry" "delayed" "dead" }}
ALTER TABLE pgslots._batch_{{ . }} ADD expires_at timestamptz;
{{- end }}
CREATE INDEX _batch_retry_expiry ON pgslots._batch_retry (destination_id, expires_at) WHERE batch_id IS NULL AND expires_at IS NOT NULL;

-- Counts urgent enqueues, and so names the channel that wakes workers.
CREATE SEQUENCE pgslots._batch_rings;

-- No value has these types. USAGE on one marks a role as limited to its rows of _batch_grant, and goes wherever the role's
-- EXECUTE does, even where the rows do not. They are types because no GRANT ON ALL reaches those.
{{- range list "produce" "consume" "manage" }}
CREATE TYPE pgslots._batch_limited_{{ . }} AS ENUM ();
{{- end }}

DO $$
DECLARE
    reshaped  regprocedure[] := ARRAY(SELECT p.oid::regprocedure FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace
                                        AND p.proname IN ('batch_set_destination', 'batch_send', 'batch_replay', 'batch_discard'));
    statement text;
BEGIN
    -- install/grants.sql repeats these for the functions that take their places.
    PERFORM set_config('pgslots.carried_grants', string_agg(
        format('GRANT EXECUTE ON FUNCTION pgslots.%I TO %s%s', p.proname, a.grantee::regrole, CASE WHEN a.is_grantable THEN ' WITH GRANT OPTION' END), ';'), true)
    FROM pg_proc p, aclexplode(p.proacl) a WHERE p.oid = ANY (reshaped::oid[]) AND a.grantee NOT IN (0, p.proowner);
    FOR statement IN
        -- Under a private name, install/define.sql drops them once nothing of ours calls them.
        SELECT format('ALTER FUNCTION %s RENAME TO _reshaped_%s', f, f::oid) FROM unnest(reshaped) f
        UNION ALL
        -- The installer's default privileges must mark nobody.
        SELECT format('REVOKE USAGE ON TYPE %s FROM %s', t.oid::regtype, a.grantee::regrole) FROM pg_type t, aclexplode(t.typacl) a
        WHERE t.typnamespace = 'pgslots'::regnamespace AND starts_with(t.typname, '_batch_limited_') AND a.grantee NOT IN (0, t.typowner)
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
