-- A subscriber stops at the first change to a table or column that its copy lacks, and the user's own rows stop with it.
-- This only reads, so that it can run on its own before anything is created.
DO $$
DECLARE
    installed    integer := 0;
    publications text;
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_proc p WHERE p.pronamespace = pg_catalog.to_regnamespace('pgslots') AND p.proname = '_installed_version'
                 AND pg_catalog.has_schema_privilege(p.pronamespace, 'USAGE') AND pg_catalog.has_function_privilege(p.oid, 'EXECUTE')) THEN
        installed := pgslots._installed_version();
    END IF;
    SELECT pg_catalog.string_agg(pg_catalog.format('"%s"', p.pubname), ', ' ORDER BY p.pubname) INTO publications
    FROM pg_catalog.pg_publication p
    WHERE p.puballtables OR p.pubname IN (SELECT t.pubname FROM pg_catalog.pg_publication_tables t WHERE t.schemaname = 'pgslots');
    IF publications IS NOT NULL AND installed < {{ .version }} THEN
        RAISE WARNING 'publication % will carry the tables and columns that pgslots adds, and a subscriber that lacks them stops receiving all rows', publications
            USING HINT = 'Run "pgslots migrate" on every subscriber first, or publish only your own tables. A stopped subscriber goes on once it is migrated.';
    END IF;
END
$$;
