-- A ticket is a place in line or an admission. Its locks belong either to the transaction or to the session, and the setting
-- pgslots.admission describes it for as long. A rollback undoes the setting and the transaction's locks together. It does
-- not touch the session's locks, so of those the setting is only a hint.
--
-- The setting is an array of text, whose first eight fields stay as they are, because holders keep theirs across an upgrade. The
-- ninth has the whole ticket, if there is more to it. Only this file and the express path know the positions.

-- Notes an admission of the transaction's. Always true.
CREATE OR REPLACE FUNCTION pgslots._record(asked text, queue_id integer, keys bigint[], key text) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN set_config('pgslots.admission',
                  ARRAY[current_user::text, asked, queue_id::text, keys::text, NULL, NULL, NULL, key]::text, true) IS NOT NULL;

CREATE OR REPLACE FUNCTION pgslots._new_ticket(role text, asked text, queue_id integer, key text, keys bigint[], of_session boolean)
RETURNS pgslots._ticket LANGUAGE sql IMMUTABLE
RETURN ROW(role, asked, queue_id, key, keys, of_session, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::pgslots._ticket;

-- With no ticket in that setting, its keys are NULL.
CREATE OR REPLACE FUNCTION pgslots._read_ticket(setting text) RETURNS pgslots._ticket
LANGUAGE plpgsql STABLE SET array_nulls = on AS $$
DECLARE
    f text[] := nullif(current_setting(setting, true), '')::text[];
BEGIN
    IF f[9] IS NOT NULL THEN
        RETURN f[9]::pgslots._ticket;
    END IF;
    RETURN pgslots._new_ticket(f[1], f[2], f[3]::integer, f[8], f[4]::bigint[], f[5] IS NOT NULL);
END
$$;

-- False for an admission under no limit.
CREATE OR REPLACE FUNCTION pgslots._holds_locks() RETURNS boolean
LANGUAGE sql STABLE
RETURN (current_setting('pgslots.admission')::text[])[4] <> '{}';

-- A session holds a ticket's stamp twice. Releasing it once shows that the session has the ticket, and leaves it so.
CREATE OR REPLACE FUNCTION pgslots._stamp_of(keys bigint[]) RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN keys[cardinality(keys):];

-- Whether the locks are there. A rollback can bring back the note of a ticket that has been given up.
CREATE OR REPLACE FUNCTION pgslots._is_live(ticket pgslots._ticket) RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    stamp bigint := (pgslots._stamp_of(ticket.keys))[1];
BEGIN
    IF ticket.keeper IS NOT NULL THEN
        RETURN EXISTS (SELECT FROM pg_cursor() c WHERE c.name = ticket.keeper);
    END IF;
    RETURN NOT ticket.of_session OR stamp IS NULL OR pg_advisory_unlock_shared(stamp) AND pg_try_advisory_lock_shared(stamp);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._timeouts() RETURNS text[]
LANGUAGE sql VOLATILE
RETURN ARRAY[current_setting('idle_in_transaction_session_timeout'), current_setting('idle_session_timeout'), current_setting('tcp_user_timeout')];

-- Writes the note. While it stands, the server ends a session that is idle for idle_ms, if that is given. A lease takes that
-- one's place between transactions, and also ends a session whose host takes none of the data that is sent to it.
CREATE OR REPLACE FUNCTION pgslots._note(ticket pgslots._ticket, setting text, idle_ms integer, lease_ms double precision) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    ticket.usual_timeouts := pgslots._timeouts();
    IF idle_ms IS NOT NULL THEN
        PERFORM pgslots._shorten('idle_in_transaction_session_timeout', idle_ms, NOT ticket.of_session),
                CASE WHEN ticket.of_session THEN pgslots._shorten('idle_session_timeout', idle_ms, false) END;
    END IF;
    IF lease_ms IS NOT NULL THEN
        PERFORM set_config('idle_session_timeout', least(lease_ms, 2e9)::integer::text, false),
                CASE WHEN ticket.usual_timeouts[3] = '0' THEN set_config('tcp_user_timeout', '25s', false) END;
    END IF;
    ticket.our_timeouts := pgslots._timeouts();
    PERFORM set_config(setting, ARRAY[ticket.role, ticket.asked, ticket.queue_id::text, ticket.keys::text, CASE WHEN ticket.of_session THEN 'session' END,
                                      NULL, NULL, ticket.key, ticket::text]::text, NOT ticket.of_session);
END
$$;

-- Undoes _note() of pgslots.admission. A timeout that the caller has changed since stays.
CREATE OR REPLACE FUNCTION pgslots._erase_note(ticket pgslots._ticket) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('pgslots.admission', '', NOT ticket.of_session);
    FOR i IN 1 .. 3 LOOP
        IF (pgslots._timeouts())[i] = nullif(ticket.our_timeouts[i], ticket.usual_timeouts[i]) THEN
            PERFORM set_config(('{idle_in_transaction_session_timeout,idle_session_timeout,tcp_user_timeout}'::text[])[i],
                               ticket.usual_timeouts[i], NOT ticket.of_session);
        END IF;
    END LOOP;
END
$$;

-- Releases what can be released before the transaction ends: a waiter's locks, and the session's.
CREATE OR REPLACE FUNCTION pgslots._unlock(ticket pgslots._ticket) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN ticket.of_session THEN pgslots._unlock_for_session(ticket.keys || pgslots._stamp_of(ticket.keys))
            ELSE pgslots._dismiss(ticket.keeper::refcursor) END;

-- The caller's ticket, or NULL.
CREATE OR REPLACE FUNCTION pgslots._own_ticket() RETURNS pgslots._ticket
LANGUAGE plpgsql AS $$
DECLARE
    ticket pgslots._ticket := pgslots._read_ticket('pgslots.admission');
BEGIN
    IF ticket.keys IS NULL THEN
        RETURN NULL;
    ELSIF pgslots._is_live(ticket) THEN
        RETURN ticket;
    END IF;
    PERFORM pgslots._erase_note(ticket);
    RETURN NULL;
END
$$;

-- The one way for a ticket to outlive its transaction.
CREATE OR REPLACE FUNCTION pgslots._give_to_session(ticket pgslots._ticket, setting text, idle_ms integer, lease_ms double precision)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keeper refcursor := ticket.keeper::refcursor;
BEGIN
    PERFORM pg_advisory_lock_shared(key) FROM unnest(ticket.keys || pgslots._stamp_of(ticket.keys)) key;
    ticket.of_session := true;
    ticket.keeper := NULL;
    PERFORM pgslots._dismiss(keeper), pgslots._note(ticket, setting, idle_ms, lease_ms);
END
$$;

-- Drops every lock of ours that the session holds for itself. It reads the lock table, because the error or the RESET that
-- calls for this has taken away any note of them.
CREATE OR REPLACE FUNCTION pgslots._unlock_leftovers() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key      bigint;
    released boolean := false;
BEGIN
    FOR key IN SELECT l.key FROM pgslots._locks() l
               WHERE l.pid = pg_backend_pid() AND l.mode = 'ShareLock' AND pgslots._kind_of(l.key) <> 'consumer' AND l.key <> pgslots._proxied_mark() LOOP
        WHILE pgslots._unlock_for_session(ARRAY[key]) LOOP
            released := true;
        END LOOP;
    END LOOP;
    RETURN released;
END
$$;
