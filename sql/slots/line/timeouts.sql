-- Timeouts: reading ours, and keeping the server's out of a wait.

CREATE OR REPLACE FUNCTION pgslots._milliseconds(what text, span interval) RETURNS double precision
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF span < interval '0' OR extract(epoch FROM span) < 0 THEN
        RAISE EXCEPTION '% must not be negative, and is %', what, span
            USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5 min'', or ''0'' for no timeout.';
    END IF;
    -- Up, because 0 means for ever.
    RETURN ceil(extract(epoch FROM span) * 1000);
END
$$;

-- One of our settings that is a duration, in milliseconds, or NULL for none.
CREATE OR REPLACE FUNCTION pgslots._setting_ms(name text) RETURNS double precision
LANGUAGE plpgsql STABLE AS $$
DECLARE
    setting text := nullif(trim(current_setting(name, true)), '');
    span    interval;
BEGIN
    IF setting IS NULL THEN
        RETURN NULL;
    END IF;
    BEGIN
        -- A bare number is milliseconds, as in PostgreSQL's own timeout settings.
        span := CASE WHEN setting ~ '^[-+]?[0-9.]+$' THEN setting || 'ms' ELSE setting END::interval;
    EXCEPTION WHEN data_exception THEN
        RAISE EXCEPTION 'the setting % is "%", which is not a duration', name, setting
            USING ERRCODE = '22023', HINT = 'Give a duration such as ''30s'' or ''5min'', or milliseconds as a number.';
    END;
    RETURN nullif(pgslots._milliseconds('the setting ' || name, span), 0);
END
$$;

-- Undoes prepare_wait(), if it was called.
CREATE OR REPLACE FUNCTION pgslots._restore_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := nullif(current_setting('pgslots.suspended', true), '')::text[];
BEGIN
    IF saved IS NOT NULL THEN
        PERFORM CASE WHEN saved[1] <> '0' THEN set_config('statement_timeout', saved[1], true) END,
                CASE WHEN saved[2] <> '0' THEN set_config('transaction_timeout', saved[2], true) END,
                set_config('client_connection_check_interval', saved[3], true), set_config('pgslots.suspended', '', true);
    END IF;
    RETURN saved IS NOT NULL;
END
$$;

-- Lowers one of the server's timeouts to that many milliseconds, and keeps a shorter one. It returns the value now in force.
CREATE OR REPLACE FUNCTION pgslots._shorten(setting text, most integer, is_local boolean) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF most > 0 AND current_setting(setting)::interval NOT BETWEEN '1 ms' AND most * interval '1 ms' THEN
        RETURN set_config(setting, most::text, is_local);
    END IF;
    RETURN current_setting(setting);
END
$$;

-- How many milliseconds a head waits before it sits down. Tests shorten it.
CREATE OR REPLACE FUNCTION pgslots._patience() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots._patience', true), '')::integer, 500);
