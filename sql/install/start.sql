-- Runs before the migrations, in their transaction.
DO $$
DECLARE
    installed integer;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    IF pg_catalog.current_setting('server_version_num')::integer < 140000 THEN
        RAISE EXCEPTION 'pgslots needs PostgreSQL 14 or later, and this server is %',
            pg_catalog.current_setting('server_version') USING ERRCODE = '0A000';
    END IF;

    -- One installer at a time; the second may wait as long as the first takes.
    PERFORM pg_catalog.set_config('lock_timeout', '0', true);
    PERFORM pg_catalog.pg_advisory_xact_lock(x'7073f00000000000'::bigint);
    -- Behind a long reader, give up rather than make others queue behind us.
    PERFORM pg_catalog.set_config('lock_timeout', '5s', true);

    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'pgslots') THEN
        IF NOT has_database_privilege(current_database(), 'CREATE') THEN
            RAISE EXCEPTION 'role "%" may not create a schema in database "%"', current_user, current_database()
                USING ERRCODE = '42501', HINT = 'Install pgslots as the owner of the database.';
        END IF;
        CREATE SCHEMA pgslots;
    ELSIF NOT pg_has_role((SELECT nspowner FROM pg_namespace WHERE nspname = 'pgslots'), 'MEMBER') THEN
        RAISE EXCEPTION 'pgslots belongs to role %', (SELECT nspowner::regrole FROM pg_namespace WHERE nspname = 'pgslots')
            USING ERRCODE = '42501', HINT = 'Connect as that role or as a member of it.';
    END IF;

    -- Whoever runs an upgrade, every object keeps one owner.
    PERFORM set_config('role', pg_get_userbyid(nspowner), true) FROM pg_namespace WHERE nspname = 'pgslots';

    IF to_regclass('pgslots.schema_version') IS NULL THEN
        IF EXISTS (SELECT FROM pg_depend
                   WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'pgslots'::regnamespace
                     AND classid <> 'pg_default_acl'::regclass AND classid IS DISTINCT FROM to_regclass('pg_publication_namespace')) THEN
            RAISE EXCEPTION 'schema pgslots holds objects that pgslots did not create'
                USING ERRCODE = '42P06', HINT = 'Rename that schema, then install again.';
        END IF;
        CREATE TABLE pgslots.schema_version (version integer NOT NULL);
        -- Without this, a publication FOR ALL TABLES forbids updates.
        ALTER TABLE pgslots.schema_version REPLICA IDENTITY FULL;
    END IF;

    IF to_regprocedure('pgslots._installed_version()') IS NOT NULL THEN
        installed := pgslots._installed_version();
    END IF;
    installed := greatest(installed, (SELECT max(version) FROM pgslots.schema_version), 0);
    IF installed > {{ .version }} THEN
        RAISE EXCEPTION 'the database has pgslots schema version %, newer than version {{ .version }} of this release', installed
            USING ERRCODE = '55Q90', HINT = 'Use the pgslots release that upgraded it, or a later one.';
    END IF;
    -- Only if need be, since a write stops any subscriber that lacks the table.
    IF ARRAY(SELECT version FROM pgslots.schema_version) <> ARRAY[installed] THEN
        DELETE FROM pgslots.schema_version;
        INSERT INTO pgslots.schema_version VALUES (installed);
    END IF;

    PERFORM set_config('pgslots.installed_version', installed::text, true);
    PERFORM set_config('pgslots.lost_privileges', (
{{ template "lost_privileges.sql" }})::text, true);
    -- grants.sql resets the privileges of new objects only.
    PERFORM set_config('pgslots.existing_objects', CASE WHEN installed = 0 THEN '{}' ELSE ARRAY(
        SELECT oid FROM pg_proc WHERE pronamespace = 'pgslots'::regnamespace OR proname IN ('slot_acquire', 'slot_try_acquire')
        UNION ALL SELECT oid FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace
        UNION ALL SELECT 'pgslots'::regnamespace::oid)::text END, true);

    -- The search_path stays pinned, since whatever it could find would end up in our functions. Not every event trigger can
    -- work under it, and a trial finds that out before it can look like a fault of ours.
    IF EXISTS (SELECT FROM pg_event_trigger) THEN
        BEGIN
            CREATE FUNCTION pgslots._trial() RETURNS integer LANGUAGE sql RETURN 1;
            DROP FUNCTION pgslots._trial;
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            NULL;
        END;
    END IF;
EXCEPTION WHEN undefined_table OR undefined_function THEN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_event_trigger) THEN
        RAISE;
    END IF;
    RAISE EXCEPTION 'an event trigger cannot find its own objects while pgslots is being installed: %', SQLERRM USING ERRCODE = '09000',
        HINT = (SELECT 'Give it a search_path of its own, such as: '
                    || pg_catalog.string_agg(DISTINCT pg_catalog.format('ALTER FUNCTION %s SET search_path = public;', evtfoid::pg_catalog.regprocedure), ' ')
                FROM pg_catalog.pg_event_trigger);
END
$$;
