-- A subscriber stops at the first change to a table or column that its copy lacks, and the user's own rows stop with it.
-- Even an upgrade that adds neither sends its version number, and the subscriber would then skip that migration.
-- This only reads, so that it can run on its own before anything is created. It is given the level to raise.
DO $$
DECLARE
    installed    integer := 0;
    ours         oid := pg_catalog.to_regnamespace('pgslots');
    by_schema    oid[];
    publications text;
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_proc p WHERE p.pronamespace = ours AND p.proname = '_installed_version'
                 AND pg_catalog.has_schema_privilege(p.pronamespace, 'USAGE') AND pg_catalog.has_function_privilege(p.oid, 'EXECUTE')) THEN
        installed := pgslots._installed_version();
    END IF;
    IF pg_catalog.current_setting('server_version_num')::integer >= 150000 THEN
        by_schema := ARRAY(SELECT n.pnpubid FROM pg_catalog.pg_publication_namespace n WHERE n.pnnspid = ours);
    END IF;
    SELECT pg_catalog.string_agg(pg_catalog.format('"%s"', p.pubname), ', ' ORDER BY p.pubname) INTO publications
    FROM pg_catalog.pg_publication p
    WHERE p.puballtables OR p.oid = ANY (by_schema) OR p.oid IN (
        SELECT r.prpubid FROM pg_catalog.pg_publication_rel r JOIN pg_catalog.pg_class c ON c.oid = r.prrelid WHERE c.relnamespace = ours);
    IF publications IS NOT NULL AND installed < {{ .version }} THEN
        RAISE {{ .level }} 'publication % will carry the tables and columns that pgslots adds, and a subscriber that lacks them stops receiving all rows', publications
            USING ERRCODE = '55Q91', HINT = 'Run "pgslots migrate" on every subscriber first. Then give --yes here, also with --print, '
                'or in Go call schema.MigratePublisher. Or publish only your own tables.';
    END IF;
END
$$;
