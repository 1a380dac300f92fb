-- What the proxy asks, beyond the public calls.

-- The settings that pick the caller's queue or key, besides its role and pgslots.queue, each after a space. An
-- answer of slot_wait() stays true for as long as these keep their values.
CREATE OR REPLACE FUNCTION pgslots._deciding_settings() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bindings jsonb := pgslots._bindings(to_regrole(quote_ident(current_user)));
    names    text[];
BEGIN
    IF session_user <> current_user THEN
        bindings := bindings || pgslots._bindings(to_regrole(quote_ident(session_user)));
    END IF;
    FOR i IN 0 .. jsonb_array_length(bindings) - 1 LOOP
        names := names || (bindings -> i ->> 'setting') || (pgslots._queue_route((bindings -> i -> 'queue')::integer)).key_from;
    END LOOP;
    IF current_setting('pgslots.queue', true) <> '' THEN
        names := names || (pgslots._own_route()).key_from;
    END IF;
    RETURN rtrim(' ' || lower(coalesce(array_to_string(names, ' '), '')));
END
$$;

CREATE OR REPLACE FUNCTION pgslots._own_route() RETURNS pgslots._route
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._route_of(nullif(current_setting('pgslots.queue', true), ''));
BEGIN
    RETURN CASE WHEN route.key_from IS NULL THEN route ELSE pgslots._with_key(route, NULL) END;
END
$$;

-- Where a call with no arguments would wait.
CREATE OR REPLACE FUNCTION pgslots._destination(OUT queue text, OUT key text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    route pgslots._route := pgslots._own_route();
BEGIN
    queue := pgslots._queue_name(route.queue_id);
    key := left(route.key, 100);
END
$$;

-- Whether a holder in the caller's queue waits for a lock that the caller alone keeps from it. The caller can then work in that
-- holder's stead, and must, if either is ever to finish. If its transaction keeps anyone else from a table or a row, directly or
-- through others, it may wait no longer. It reads the lock table.
CREATE OR REPLACE FUNCTION pgslots._stalls_a_holder() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stalled      integer[];
    in_their_way boolean;
BEGIN
    WITH RECURSIVE blocked AS MATERIALIZED (
        SELECT l.pid, l.locktype, pg_blocking_pids(l.pid) AS blockers FROM pgslots._locks() l
        WHERE NOT l.granted AND pgslots._kind_of(l.key) IS NULL
    ), behind AS (
        -- An advisory lock can be the session's, which a refusal would not free.
        SELECT b.pid, b.locktype FROM blocked b WHERE pg_backend_pid() = ANY (b.blockers) AND b.locktype <> 'advisory'
        UNION
        SELECT b.pid, b.locktype FROM blocked b JOIN behind ON behind.pid = ANY (b.blockers)
    )
    SELECT ARRAY(SELECT b.pid FROM blocked b WHERE b.blockers = ARRAY[pg_backend_pid()]),
           -- CREATE INDEX CONCURRENTLY expects to wait for transactions.
           EXISTS (SELECT FROM behind b WHERE b.locktype <> 'virtualxid')
    INTO stalled, in_their_way;

    IF stalled <> '{}' AND EXISTS (SELECT FROM pgslots._sessions() s
                                   WHERE s.active AND s.queue_id = (pgslots._own_route()).queue_id AND s.pid = ANY (stalled)) THEN
        RETURN true;
    ELSIF in_their_way THEN
        RAISE EXCEPTION 'cannot go on waiting for a slot: another session waits for a lock that this transaction holds'
            USING ERRCODE = '25Q01', HINT = 'Try the transaction again. With --only-work=false, the proxy takes the slot before its first query.';
    END IF;
    RETURN false;
END
$$;
