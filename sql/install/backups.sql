-- pg_dump fails unless it may read every table and sequence, and messages are not for everyone.
DO $$
DECLARE
    existing oid[] := current_setting('pgslots.existing_objects');
    -- What pg_dump reads: ours, and then all the others.
    ours     oid[] := ARRAY(SELECT oid FROM pg_class WHERE relnamespace = 'pgslots'::regnamespace AND relkind IN ('r', 'p', 'S'));
    others   oid[] := ARRAY(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                            WHERE c.relkind IN ('r', 'p', 'S') AND n.nspname !~ '^(pg_|information_schema$|pgslots$)'
                              AND NOT EXISTS (SELECT FROM pg_depend d
                                              WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e'));
    earlier  oid[] := ARRAY(SELECT unnest(ours) INTERSECT SELECT unnest(existing));
    -- Roles that were granted all that was there before get what is new.
    readers  oid[] := ARRAY(SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a
                            WHERE c.oid = ANY (earlier) AND a.privilege_type = 'SELECT' AND a.grantee NOT IN (0, c.relowner)
                            GROUP BY a.grantee HAVING count(DISTINCT c.oid) = cardinality(earlier));
    missing  record;
    shut_out text[];
BEGIN
    -- pg_database_owner stands for whoever owns the database, now or later. Version 2 did not grant to it.
    IF current_setting('pgslots.installed_version')::integer < 3 OR current_setting('pgslots.lost_privileges')::boolean THEN
        readers := readers || 'pg_database_owner'::regrole::oid;
        GRANT USAGE ON SCHEMA pgslots TO pg_database_owner;
    END IF;
    FOR missing IN
        SELECT DISTINCT c.oid::regclass AS name, c.relkind, reader::regrole FROM pg_class c, unnest(readers) reader
        WHERE c.oid = ANY (ours) AND NOT EXISTS (SELECT FROM aclexplode(c.relacl) a WHERE a.grantee = reader AND a.privilege_type = 'SELECT')
        ORDER BY 1
    LOOP
        -- A GRANT takes no lock of its own, and would collide with a claim's TRUNCATE over the catalog row.
        IF missing.relkind <> 'S' THEN
            EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', missing.name);
        END IF;
        EXECUTE format('GRANT SELECT ON TABLE %s TO %s', missing.name, missing.reader);
    END LOOP;

    shut_out := ARRAY(
        SELECT format('"%s"', r.rolname) FROM pg_roles r
        WHERE r.rolname !~ '^pg_' AND has_database_privilege(r.oid, current_database(), 'CONNECT')
          AND NOT EXISTS (SELECT FROM unnest(earlier || others) id WHERE NOT has_table_privilege(r.oid, id, 'SELECT'))
          AND EXISTS (SELECT FROM unnest(ours) id WHERE NOT has_table_privilege(r.oid, id, 'SELECT'))
          -- In a database with no tables yet, only default privileges tell who is meant to read them all.
          AND (earlier || others <> '{}' OR EXISTS (
              SELECT FROM pg_default_acl d, aclexplode(d.defaclacl) a
              WHERE d.defaclobjtype = 'r' AND a.privilege_type = 'SELECT' AND a.grantee <> 0 AND pg_has_role(r.oid, a.grantee, 'USAGE')))
        ORDER BY r.rolname);
    IF shut_out <> '{}' THEN
        RAISE WARNING 'pg_dump will now fail for roles that could read every table, but may not read those of pgslots: %',
                array_to_string(shut_out[:20], ', ') || CASE WHEN cardinality(shut_out) > 20 THEN format(' and %s more', cardinality(shut_out) - 20) ELSE '' END
            USING HINT = 'For one that makes backups, GRANT SELECT ON ALL TABLES and ON ALL SEQUENCES IN SCHEMA pgslots, or GRANT pg_read_all_data.';
    END IF;
END
$$;
