-- Patterns, and grants for some destinations only. EXECUTE lets a role call a function; rows of _batch_grant narrow it.
-- A role that has had such rows is also marked in the catalog, so that losing them leaves it nothing, and not everything.

-- Reads a consumer's list. An entry that is a destination's name means that one, whatever its characters. Otherwise one
-- that starts with "!" leaves a destination out, and one with "*" is a pattern. "patterns" is for LIKE.
CREATE OR REPLACE FUNCTION pgslots._batch_selection(entries text[], OUT names text[], OUT patterns text[], OUT left_out text[])
STABLE LANGUAGE plpgsql AS $$
BEGIN
    names := coalesce(entries, '{}');
    patterns := CASE WHEN entries IS NULL THEN '{%}' ELSE '{}' END::text[];
    left_out := '{}'::text[];
    IF array_to_string(entries, '') ~ '[*!]' THEN
        SELECT coalesce(array_agg(e.entry) FILTER (WHERE e.kind = 'name'), '{}'),
               coalesce(array_agg(pgslots._like_pattern(e.entry)) FILTER (WHERE e.kind = 'pattern'), '{}'),
               coalesce(array_agg(substr(e.entry, 2)) FILTER (WHERE e.kind = 'left out'), '{}')
        INTO names, patterns, left_out
        FROM (SELECT entry, CASE WHEN (SELECT true FROM pgslots._batch_destination d WHERE d.name = entry COLLATE "C") THEN 'name'
                                 WHEN starts_with(entry, '!') THEN 'left out'
                                 WHEN strpos(entry, '*') > 0 THEN 'pattern' ELSE 'name' END AS kind
              FROM unnest(entries) entry OFFSET 0) e;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_selects(destination text, names text[], patterns text[], left_out text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (destination LIKE ANY (patterns) OR destination = ANY (names)) AND destination <> ALL (left_out);

CREATE OR REPLACE FUNCTION pgslots._batch_grantee(given pgslots._batch_grant) RETURNS oid
STABLE LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(to_regrole(quote_ident(given.role))::oid,
                    (SELECT r.oid FROM pg_roles r WHERE r.oid = given.role_oid AND given.server = (pg_control_system()).system_identifier));
END
$$;

-- USAGE on this type is the mark.
CREATE OR REPLACE FUNCTION pgslots._batch_mark(action text) RETURNS regtype
LANGUAGE sql IMMUTABLE
RETURN CASE action WHEN 'produce' THEN 'pgslots._batch_limited_produce'::regtype WHEN 'consume' THEN 'pgslots._batch_limited_consume'::regtype
                   WHEN 'manage' THEN 'pgslots._batch_limited_manage'::regtype END;

CREATE OR REPLACE FUNCTION pgslots._batch_caller_is_marked(action text) RETURNS boolean
LANGUAGE sql STABLE
RETURN has_type_privilege(pgslots._batch_caller(), pgslots._batch_mark(action)::oid, 'USAGE')
   AND NOT pg_has_role(pgslots._batch_caller(), current_user, 'USAGE');

-- For an install. Rows may be older than the marks, or copied in. And a type that is new, or was restored without its
-- privileges, marks everyone.
CREATE OR REPLACE FUNCTION pgslots._batch_mark_limited_roles() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    mark    regtype;
    limited name;
BEGIN
    LOCK TABLE pgslots._batch_grant IN SHARE UPDATE EXCLUSIVE MODE;
    REVOKE USAGE ON TYPE pgslots._batch_limited_produce, pgslots._batch_limited_consume, pgslots._batch_limited_manage FROM PUBLIC;
    FOR mark, limited IN
        SELECT DISTINCT pgslots._batch_mark(g.action), r.rolname FROM pgslots._batch_grant g JOIN pg_roles r ON r.oid = pgslots._batch_grantee(g)
    LOOP
        EXECUTE format('GRANT USAGE ON TYPE %s TO %I', mark, limited);
    END LOOP;
END
$$;

-- The LIKE patterns of the destinations that the caller may act on, or NULL for all.
CREATE OR REPLACE FUNCTION pgslots._batch_scope(wanted text) RETURNS text[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(array_agg(pgslots._like_pattern(g.destinations)), CASE WHEN pgslots._batch_caller_is_marked(wanted) THEN '{}'::text[] END)
            FROM pgslots._batch_grant g
            WHERE g.action = wanted AND pg_has_role(pgslots._batch_caller(), pgslots._batch_grantee(g), 'USAGE')
              AND NOT pg_has_role(pgslots._batch_caller(), current_user, 'USAGE'));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_open(destination text, wanted text) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination;
BEGIN
    -- One statement while there are no such grants, since every enqueue comes this way.
    SELECT * INTO rules FROM pgslots._batch_destination d
    WHERE d.name = destination COLLATE "C" AND NOT d.dropped AND NOT EXISTS (SELECT FROM pgslots._batch_grant);
    IF FOUND AND NOT pgslots._batch_caller_is_marked(wanted) THEN
        RETURN rules;
    ELSIF NOT destination LIKE ANY (pgslots._batch_scope(wanted)) THEN
        RAISE EXCEPTION 'role "%" has no grant to % for destination "%"', pgslots._batch_caller(), wanted, destination
            USING ERRCODE = '42501', HINT = 'The view pgslots.batch_grants shows its destinations, and pgslots.batch_grant() adds one.';
    END IF;
    RETURN pgslots._batch_find(destination);
END
$$;

-- For a function that has no grant of its own.
CREATE OR REPLACE FUNCTION pgslots._batch_require_grant(called text, granted regproc) RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_function_privilege(pgslots._batch_caller(), granted::oid, 'EXECUTE') THEN
        RAISE EXCEPTION 'permission denied for function %', called USING ERRCODE = '42501', HINT = format('It needs the grant of %s().', granted);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_reads_dead_letters() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT bool_and(has_column_privilege(pgslots._batch_caller(), 'pgslots.batch_dead_letters', name, 'SELECT'))
            FROM unnest('{destination,message_id,priority,enqueued_at,died_at,attempts,error,payload}'::text[]) name);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_functions_for(action text) RETURNS regproc[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_require(coalesce(action IN ('produce', 'consume', 'manage'), false), 'action', 'produce, consume or manage');
    RETURN ARRAY(SELECT ('pgslots.batch_' || name)::regproc FROM unnest(CASE action
        WHEN 'produce' THEN '{enqueue,enqueue_many,send}'
        WHEN 'consume' THEN '{register,claim,heartbeat,ack,fail,release,deregister}'
        ELSE '{peek,pause,resume,purge,replay,discard}' END::text[]) name);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_follow_roles() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgslots._batch_grant g SET role = r.rolname, role_oid = r.oid, server = (pg_control_system()).system_identifier
    FROM pg_roles r
    WHERE r.oid = pgslots._batch_grantee(g) AND (g.role, g.role_oid, g.server) <> (r.rolname::text, r.oid, (pg_control_system()).system_identifier)
      AND NOT EXISTS (SELECT FROM pgslots._batch_grant twin
                      WHERE (twin.action, twin.role, twin.destinations) = (g.action, r.rolname::text, g.destinations) AND twin.role <> g.role);
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_grant(destinations text, role text, action text) RETURNS text {{ template "batch_entry" }} AS $$
DECLARE
    grantee   oid := pgslots._role_id(role);
    functions regproc[] := pgslots._batch_functions_for(action);
    callable  regproc;
BEGIN
    PERFORM pgslots._check_given('destinations', destinations),
            pgslots._batch_require(octet_length(destinations) BETWEEN 1 AND 63, 'destinations', 'a name or a pattern of 1 to 63 bytes');
    PERFORM pgslots._batch_find(destinations) WHERE strpos(destinations, '*') = 0;
    LOCK TABLE pgslots._batch_grant IN SHARE UPDATE EXCLUSIVE MODE;
    INSERT INTO pgslots._batch_grant VALUES (action, role, destinations, grantee, (pg_control_system()).system_identifier) ON CONFLICT DO NOTHING;
    EXECUTE format('GRANT USAGE ON TYPE %s TO %I', pgslots._batch_mark(action), role);
    FOREACH callable IN ARRAY functions LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %I', callable, role);
    END LOOP;
    RETURN destinations;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_revoke(destinations text, role text, action text) RETURNS text {{ template "batch_entry" }} AS $$
#variable_conflict use_variable
DECLARE
    grantee   oid := to_regrole(quote_ident(role));
    functions regproc[] := pgslots._batch_functions_for(action);
    callable  regproc;
BEGIN
    LOCK TABLE pgslots._batch_grant IN SHARE UPDATE EXCLUSIVE MODE;
    DELETE FROM pgslots._batch_grant g
    WHERE (g.action, g.destinations) = (action, destinations) AND (g.role = role OR pgslots._batch_grantee(g) = grantee);
    IF NOT FOUND THEN
        RAISE EXCEPTION 'role "%" has no grant to % for "%"', role, action, destinations
            USING ERRCODE = '42704', HINT = 'Give a grant exactly as the view pgslots.batch_grants shows it.';
    END IF;
    -- The last row takes the mark and EXECUTE with it.
    IF grantee <> to_regrole(quote_ident(current_user))::oid
            AND NOT EXISTS (SELECT FROM pgslots._batch_grant g WHERE g.action = action AND pgslots._batch_grantee(g) = grantee) THEN
        EXECUTE format('REVOKE USAGE ON TYPE %s FROM %I', pgslots._batch_mark(action), role);
        FOREACH callable IN ARRAY functions LOOP
            EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM %I', callable, role);
        END LOOP;
    END IF;
    RETURN destinations;
END
$$;
