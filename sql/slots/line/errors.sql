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

CREATE OR REPLACE FUNCTION pgslots._check_weight_fits(queue_id integer, weight integer) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    active_limit integer := (pgslots._config() -> 'rules' -> queue_id::text -> 'limit')::integer;
BEGIN
    IF active_limit > 0 AND weight > active_limit THEN
        RAISE EXCEPTION 'weight % is above the limit of % of queue "%"', weight, active_limit, pgslots._queue_name(queue_id)
            USING ERRCODE = '55Q03', HINT = 'Ask for less weight, or raise the limit.';
    END IF;
END
$$;
