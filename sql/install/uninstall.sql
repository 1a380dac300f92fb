-- Removes schema pgslots and the shortcuts, unless that would take anyone's data or anything outside with it.
DO $$
DECLARE
    shortcuts  oid[] := ARRAY(SELECT oid FROM pg_proc
                              WHERE pronamespace = to_regnamespace('public') AND strpos(prosrc, 'pgslots._admit(') > 0
                                AND proname IN ('slot_acquire', 'slot_try_acquire'));
    shortcut   oid;
    dependents text;
BEGIN
    WITH RECURSIVE ours (classid, objid) AS (
        SELECT d.classid, d.objid FROM pg_depend d
        WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'pgslots'::regnamespace
        UNION
        SELECT 'pg_proc'::regclass::oid, unnest(shortcuts)
        UNION
        -- Parts of an object: a table's constraints and triggers, a view's rule, a row type.
        SELECT d.classid, d.objid FROM pg_depend d JOIN ours o ON (d.refclassid, d.refobjid) = (o.classid, o.objid)
        WHERE d.deptype IN ('a', 'i')
    )
    SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, d.objsubid), ', ') INTO dependents
    FROM pg_depend d JOIN ours o ON (d.refclassid, d.refobjid) = (o.classid, o.objid)
    WHERE (d.classid, d.objid) NOT IN (SELECT * FROM ours);
    IF dependents IS NOT NULL THEN
        RAISE EXCEPTION 'cannot uninstall pgslots, because other objects depend on it: %', dependents
            USING ERRCODE = '2BP01', HINT = 'Drop or change them first.';
    END IF;

    SELECT string_agg(oid::regclass::text, ', ') INTO dependents FROM pg_class
    WHERE relnamespace = 'pgslots'::regnamespace AND relkind IN ('r', 'p', 'm') AND relname !~ '^(_|schema_version$)';
    IF dependents IS NOT NULL THEN
        RAISE EXCEPTION 'cannot uninstall pgslots, because its schema holds tables of yours: %', dependents
            USING ERRCODE = '2BP01', HINT = 'Move them with ALTER TABLE ... SET SCHEMA, or drop them.';
    END IF;

    FOREACH shortcut IN ARRAY shortcuts LOOP
        EXECUTE format('DROP FUNCTION %s', shortcut::regprocedure);
    END LOOP;
    SET LOCAL client_min_messages = warning;
    DROP SCHEMA pgslots CASCADE;
END
$$;
