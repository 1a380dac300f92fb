{{ template "install/define.sql" . }}
{{ template "install/shortcuts.sql" . }}
{{ template "install/grants.sql" . }}
{{ template "install/backups.sql" . }}
{{ template "install/verify.sql" . }}

DO $$
BEGIN
    PERFORM pgslots._lock_config();
    PERFORM pgslots._follow_roles();
    PERFORM pgslots._publish();
    PERFORM pgslots._publish_switch();
    PERFORM pgslots._batch_distrust_ids();
END
$$;
