{{ template "slots/install.sql" . }}
{{ template "batch/install.sql" . }}
{{ template "install/shortcuts.sql" . }}
{{ template "install/grants.sql" . }}
{{ template "install/verify.sql" . }}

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
