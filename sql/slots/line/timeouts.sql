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
CREATE OR REPLACE FUNCTION pgslots._suspend_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := ARRAY[current_setting('statement_timeout'), coalesce(current_setting('transaction_timeout', true), '0'),
                          current_setting('client_connection_check_interval')];
    done  text := set_config('pgslots.suspended', saved::text, true);
BEGIN
    IF saved[1] <> '0' THEN
        done := set_config('statement_timeout', '0', true);
    END IF;
    IF saved[2] <> '0' THEN
        done := set_config('transaction_timeout', '0', true);
    END IF;
    IF saved[3] = '0' THEN
        BEGIN
            done := set_config('client_connection_check_interval', '1s', true);
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL; -- This operating system cannot report a closed socket.
        END;
    END IF;
    RETURN done IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._restore_timeouts() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    saved text[] := current_setting('pgslots.suspended')::text[];
    done  text := set_config('client_connection_check_interval', saved[3], true);
BEGIN
    IF saved[1] <> '0' THEN
        done := set_config('statement_timeout', saved[1], true);
    END IF;
    IF saved[2] NOT IN ('0', 'NULL') THEN
        done := set_config('transaction_timeout', saved[2], true);
    END IF;
    done := set_config('pgslots.suspended', '', true);
    RETURN done IS NOT NULL;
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

-- The lock_timeout that ends a wait at that time, or never. It errs on the late side, since _now() is rounded.
CREATE OR REPLACE FUNCTION pgslots._lock_timeout_until(deadline double precision) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF deadline IS NULL THEN
        RETURN set_config('lock_timeout', '0', true);
    END IF;
    RETURN set_config('lock_timeout', least(greatest(deadline - pgslots._now() + 1, 1), 2147483647)::integer::text, true);
END
$$;

-- How many milliseconds a head waits before it sits down. Tests shorten it.
CREATE OR REPLACE FUNCTION pgslots._patience() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots._patience', true), '')::integer, 800);
