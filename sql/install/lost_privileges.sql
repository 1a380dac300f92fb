-- Whether pgslots was restored without its privileges. That leaves every function open to everyone, unless default
-- privileges say otherwise, and all else closed. Any role can ask; the installer and the doctor do.
SELECT EXISTS (
    SELECT FROM pg_catalog.pg_namespace n JOIN pg_catalog.pg_proc v ON v.pronamespace = n.oid AND v.proname = '_installed_version'
    WHERE n.nspname = 'pgslots' AND (
        (SELECT pg_catalog.bool_and(pg_catalog.has_function_privilege('public', p.oid, 'EXECUTE')) FROM pg_catalog.pg_proc p
         WHERE p.pronamespace = n.oid AND p.prosecdef)
        OR n.nspacl IS NULL AND NOT EXISTS (SELECT FROM pg_catalog.pg_class c WHERE c.relnamespace = n.oid AND c.relacl IS NOT NULL)))
