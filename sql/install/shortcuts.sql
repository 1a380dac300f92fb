-- The unqualified names. They record no dependency on schema pgslots, so a dump of public alone still restores.
{{- define "is_shortcut" -}}
p.pronamespace = to_regnamespace('public') AND p.proname IN ('slot_acquire', 'slot_try_acquire') AND strpos(p.prosrc, 'pgslots._admit(') > 0
{{- end }}
DO $$
DECLARE
    obstacle text := CASE
        WHEN to_regnamespace('public') IS NULL THEN 'there is no schema public'
        WHEN EXISTS (SELECT FROM pg_proc
                     WHERE pronamespace = to_regnamespace('public') AND proname IN ('slot_acquire', 'slot_try_acquire')
                       AND (strpos(prosrc, 'pgslots._admit(') = 0 OR NOT pg_has_role(proowner, 'USAGE')))
            THEN 'schema public has another function of that name'
        WHEN NOT has_schema_privilege('public', 'CREATE') OR NOT has_schema_privilege('public', 'USAGE')
            THEN format('role "%s" may not create functions in schema public', current_user) END;
BEGIN
    IF obstacle IS NOT NULL THEN
        RAISE WARNING 'slot_acquire() and slot_try_acquire() are not installed in schema public: %', obstacle
            USING HINT = 'Call pgslots.slot_acquire(), or add pgslots to the search_path.';
        RETURN;
    END IF;
    CREATE OR REPLACE FUNCTION public.{{ template "slot_acquire" }};
    CREATE OR REPLACE FUNCTION public.{{ template "slot_try_acquire" }};
END
$$;
