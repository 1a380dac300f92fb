-- Timeouts: reading ours, and keeping the server's out of a wait.

CREATE OR REPLACE FUNCTION pgslots._milliseconds(what text, span interval) RETURNS double precision
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF span < interval '0' OR extract(epoch FROM span) < 0 THEN
        RAISE EXCEPTION '% must not be negative, and is %', what, span
            USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5 min'', or ''0'' for no timeout.';
    END IF;
    -- Up, because 0 means for ever.
    RETURN ceil(extract(epoch FROM span) * 1000);
END
$$;

-- The shorter of the caller's two timeouts in milliseconds, or NULL for none.
CREATE OR REPLACE FUNCTION pgslots._caller_timeout(timeout interval) RETURNS double precision
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    setting text := nullif(trim(current_setting('pgslots.queue_timeout', true)), '');
    span    interval;
BEGIN
    IF setting IS NOT NULL THEN
        BEGIN
            -- A bare number is milliseconds, as in PostgreSQL's own timeout settings.
            span := CASE WHEN setting ~ '^[-+]?[0-9.]+$' THEN setting || 'ms' ELSE setting END::interval;
        EXCEPTION WHEN data_exception THEN
            RAISE EXCEPTION 'the setting pgslots.queue_timeout is "%", which is not a duration', setting
                USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5min'', or milliseconds as a number.';
        END;
    END IF;
    RETURN least(nullif(pgslots._milliseconds('timeout', timeout), 0),
                 nullif(pgslots._milliseconds('the setting pgslots.queue_timeout', span), 0));
END
$$;

-- The server arms these settings before a statement starts, so only an earlier statement can change them for it.
CREATE OR REPLACE FUNCTION pgslots.prepare_wait() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    saved text[] := ARRAY[current_setting('statement_timeout'), current_setting('transaction_timeout', true),
                          current_setting('client_connection_check_interval')];
BEGIN
    -- Expressions, here and below, because each PERFORM is a query that costs as much as the rest of the function.
    IF (CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN false
             ELSE set_config('pgslots.suspended', saved::text, true) IS NOT NULL
                  AND (saved[1] = '0' OR set_config('statement_timeout', '0', true) IS NOT NULL)
                  AND (coalesce(saved[2], '0') = '0' OR set_config('transaction_timeout', '0', true) IS NOT NULL)
                  AND saved[3] = '0' END) THEN
        BEGIN
            RETURN set_config('client_connection_check_interval', '1s', true) IS NOT NULL;
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL; -- This operating system cannot report a closed socket.
        END;
    END IF;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._restore_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := current_setting('pgslots.suspended')::text[];
BEGIN
    RETURN set_config('pgslots.suspended', '', true) IS NOT NULL
       AND (saved[1] = '0' OR set_config('statement_timeout', saved[1], true) IS NOT NULL)
       AND (coalesce(saved[2], '0') = '0' OR set_config('transaction_timeout', saved[2], true) IS NOT NULL)
       AND set_config('client_connection_check_interval', saved[3], true) IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._apply_idle_timeout(queue_id integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    queues  integer := (pgslots._config() -> 'rules' -> queue_id::text -> 'idle_timeout_ms')::integer;
    callers interval := current_setting('idle_in_transaction_session_timeout')::interval;
BEGIN
    IF queues > 0 AND (callers = interval '0' OR callers > queues * interval '1 ms') THEN
        PERFORM set_config('idle_in_transaction_session_timeout', queues::text, true);
    END IF;
    RETURN true;
END
$$;
