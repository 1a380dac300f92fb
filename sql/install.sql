{{ template "keys.sql" . }}
{{ template "config.sql" . }}
{{ template "resolve.sql" . }}
{{ template "errors.sql" . }}
{{ template "timeouts.sql" . }}
{{ template "take.sql" . }}
{{ template "handover.sql" . }}
{{ template "wait.sql" . }}
{{ template "express.sql" . }}
{{ template "acquire.sql" . }}
{{ template "reserve.sql" . }}
{{ template "hold.sql" . }}
{{ template "lanes.sql" . }}
{{ template "change.sql" . }}
{{ template "queues.sql" . }}
{{ template "roles.sql" . }}
{{ template "views.sql" . }}
{{ template "bypassers.sql" . }}
{{ template "batch/common.sql" . }}
{{ template "batch/tracks.sql" . }}
{{ template "batch/destinations.sql" . }}
{{ template "batch/enqueue.sql" . }}
{{ template "batch/settle.sql" . }}
{{ template "batch/consumers.sql" . }}
{{ template "batch/sweep.sql" . }}
{{ template "batch/claim.sql" . }}
{{ template "batch/views.sql" . }}
{{ template "shortcuts.sql" . }}
{{ template "grants.sql" . }}
{{ template "verify.sql" . }}

-- Kept in the catalog as well as in schema_version, which a schema-only dump leaves empty.
CREATE OR REPLACE FUNCTION pgslots._installed_version() RETURNS integer
LANGUAGE sql STABLE RETURN {{ .version }};

DO $$
BEGIN
    PERFORM pgslots._lock_config();
    PERFORM pgslots._follow_roles();
    PERFORM pgslots._publish();
END
$$;
