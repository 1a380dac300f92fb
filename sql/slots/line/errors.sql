-- Errors raised from more than one place.

CREATE OR REPLACE FUNCTION pgslots._raise_no_queue(queue text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE EXCEPTION 'queue "%" does not exist', queue USING ERRCODE = '42704',
        HINT = 'Names are exact, in letter case too. pgslots.queues lists them; pgslots.create_queue() adds one.';
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_range(what text, value integer, lowest integer, hint text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value IS NULL OR value NOT BETWEEN lowest AND 10000 THEN
        RAISE EXCEPTION '% must be between % and 10000, not %', what, lowest, coalesce(value::text, 'NULL')
            USING ERRCODE = '22023', HINT = hint;
    END IF;
END
$$;

-- How a message names a line.
CREATE OR REPLACE FUNCTION pgslots._describe(route pgslots._route, line pgslots._line) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN line.depth = 0 THEN format('key %s of queue "%s"', to_json(left(route.key, 100)), pgslots._queue_name(route.queue_id))
                ELSE format('queue "%s"', pgslots._queue_name(line.id)) END;
END
$$;

-- The lines that have a limit to speak of. A key's has as many slots as its queue or the parent, if it has no limit of its own.
CREATE OR REPLACE FUNCTION pgslots._limits(route pgslots._route) RETURNS pgslots._line[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN route.key IS NOT NULL AND (route.lines[1]).capacity IN ((route.lines[2]).capacity, (route.lines[3]).capacity)
            THEN route.lines[2:] ELSE route.lines END;

-- How a message names a whole route, with the limits on the way.
CREATE OR REPLACE FUNCTION pgslots._describe_limits(route pgslots._route) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format('queue "%s" (%s%s)', pgslots._queue_name(route.queue_id),
                  CASE WHEN pgslots._is_server_wide(pgslots._published(), route.queue_id) THEN 'server-wide ' END, (
        SELECT string_agg(CASE l.depth WHEN 0 THEN 'key limit ' WHEN 1 THEN 'limit '
                                       ELSE format('parent "%s" with limit ', pgslots._queue_name(l.id)) END || l.capacity, ', ')
        FROM unnest(pgslots._limits(route)) l WHERE l.capacity >= 0));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(route pgslots._route, weight integer) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line pgslots._line;
BEGIN
    FOREACH line IN ARRAY pgslots._limits(route) LOOP
        IF line.capacity > 0 AND weight > line.capacity THEN
            RAISE EXCEPTION 'weight % is above the limit of % of %', weight, line.capacity, pgslots._describe(route, line)
                USING ERRCODE = '55Q03', HINT = 'Ask for less weight, or raise the limit.';
        END IF;
    END LOOP;
END
$$;

-- Turns a caller away. The detail is JSON, for programs.
CREATE OR REPLACE FUNCTION pgslots._refuse(route pgslots._route, cause text, ahead integer, message text, hint text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = CASE WHEN cause = 'timeout' THEN '55Q01' ELSE '55Q02' END, MESSAGE = message, HINT = hint,
        DETAIL = json_strip_nulls(json_build_object(
            'cause', cause, 'queue', pgslots._queue_name(route.queue_id), 'key', left(route.key, 100), 'ahead', ahead))::text;
END
$$;
