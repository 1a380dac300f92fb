-- Defines every function and view, and retires the private functions (_name) that are gone or have changed shape.
--
-- There is no list to keep: add, change or delete the CREATE OR REPLACE. An upgrade first rehearses the definitions with
-- every private function out of the way, notes the shapes that result, and rolls that back. A function whose shape is
-- among them is replaced in place and keeps its OID. One that is in a new one's way is renamed, so that the views stay valid
-- until their new definitions let go of it, and is then dropped. The rest are left to retire.sql. No view is dropped, so grants
-- and users' views over ours stay.
-- A function that a table uses, in a column, constraint or index, is its migration's and is left alone.
DO $define$
DECLARE
    definitions text := $definitions$
{{ template "slots/install.sql" . }}
{{ template "batch/install.sql" . }}
{{ template "history/totals.sql" . }}
{{ template "history/events.sql" . }}
{{ template "history/record.sql" . }}
{{ template "history/views.sql" . }}

-- Kept in the catalog as well as in schema_version, which a schema-only dump leaves empty.
CREATE OR REPLACE FUNCTION pgslots._installed_version() RETURNS integer
LANGUAGE sql STABLE RETURN {{ .version }};
$definitions$;
    -- A shape is what CREATE OR REPLACE cannot change. It can add defaults, but not remove them.
    private CURSOR FOR
        SELECT p.oid, p.oid::regprocedure::text AS signature, p.pronargdefaults AS defaults,
               format('%s(%s) %s', p.proname, pg_get_function_identity_arguments(p.oid), pg_get_function_result(p.oid)) AS shape
        FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND starts_with(p.proname, '_')
          AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = p.oid
                            AND d.classid IN ('pg_class'::regclass, 'pg_attrdef'::regclass, 'pg_constraint'::regclass));
    set_aside CONSTANT text := 'ALTER ROUTINE %s RENAME TO _retired_%s';
    pairs      text[] := '{}';
    wanted     jsonb;
    retired    regprocedure[] := '{}';
    in_the_way regprocedure[] := '{}';
    gone       text[] := '{}';
    dependents text;
BEGIN
    IF current_setting('pgslots.installed_version') <> '0' THEN
        -- A change of limit replaces a function, and must not do so while it is being renamed.
        LOCK TABLE pgslots._ledger, pgslots._settings IN EXCLUSIVE MODE;
        BEGIN
            FOR f IN private LOOP
                EXECUTE format(set_aside, f.signature, f.oid);
            END LOOP;
            EXECUTE definitions;
            FOR f IN private LOOP
                pairs := pairs || ARRAY[f.shape, f.defaults::text, f.signature, ''];
            END LOOP;
            wanted := jsonb_object(pairs);
            RAISE SQLSTATE 'PS000';
        EXCEPTION WHEN SQLSTATE 'PS000' THEN
            NULL;
        END;
        FOR f IN private LOOP
            CONTINUE WHEN (wanted ->> f.shape)::integer >= f.defaults;
            retired := retired || f.oid::regprocedure;
            -- With its defaults, it could also make a call of a shorter one ambiguous.
            IF wanted ? f.signature OR f.defaults > 0 AND EXISTS (
                    SELECT FROM jsonb_object_keys(wanted) other WHERE starts_with(f.signature, rtrim(other, ')'))) THEN
                EXECUTE format(set_aside, f.signature, f.oid);
                in_the_way := in_the_way || f.oid::regprocedure;
            ELSE
                gone := gone || f.signature;
            END IF;
        END LOOP;
    END IF;

    EXECUTE definitions;

    SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, 0), ', ') INTO dependents FROM pg_depend d
    WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = ANY (retired::oid[])
      AND NOT (d.classid = 'pg_proc'::regclass AND d.objid = ANY (retired::oid[]));
    IF dependents IS NOT NULL THEN
        RAISE EXCEPTION 'cannot upgrade pgslots, because other objects use private functions that it replaces: %', dependents
            USING ERRCODE = '2BP01', HINT = 'Make them use only names in schema pgslots that do not start with an underscore.';
    END IF;
    IF in_the_way <> '{}' THEN
        EXECUTE format('DROP ROUTINE %s CASCADE', array_to_string(in_the_way, ', '));
    END IF;
    PERFORM set_config('pgslots.retired', array_to_string(gone, ', '), false);
END
$define$;
