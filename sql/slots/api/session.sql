-- The calls that give a ticket to the session, and take it back.

-- Returns the milliseconds waited, or NULL when the queue asks nothing of the caller and there is nothing to release.
CREATE OR REPLACE FUNCTION pgslots.slot_hold(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    waited double precision := pgslots._admit(queue, timeout, weight, 'wait', true);
BEGIN
    RETURN CASE WHEN pgslots._holds_locks() THEN waited END;
END
$$;

-- Lets a waiter's place outlive its transaction, until the next slot_wait(). It says whether there is a place. It sets no
-- idle timeout, which a rollback of the caller's work would bring back.
CREATE OR REPLACE FUNCTION pgslots.keep_place() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ticket pgslots._ticket := pgslots._own_ticket();
BEGIN
    IF ticket.keeper IS NOT NULL THEN
        PERFORM pgslots._erase_note(ticket), pgslots._give_to_session(ticket, 'pgslots.admission', NULL, NULL);
    END IF;
    RETURN ticket.places IS NOT NULL;
END
$$;

-- Carries an admission into the next transaction, whose snapshot then dates from after the wait. Its note is kept apart, so
-- that only slot_adopt() heeds it. Under slot_hold() there is nothing to carry.
CREATE OR REPLACE FUNCTION pgslots.slot_reserve(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    waited   double precision := pgslots._admit(queue, timeout, weight, 'wait', false);
    ticket   pgslots._ticket := pgslots._read_ticket('pgslots.admission');
    reserved pgslots._ticket := pgslots._read_ticket('pgslots.reserved');
BEGIN
    -- A note that a rollback has brought back can have the same keys, if it is from the same millisecond.
    IF NOT ticket.of_session AND (ticket.keys = '{}' OR ticket.keys IS DISTINCT FROM reserved.keys OR NOT pgslots._is_live(reserved)) THEN
        PERFORM pgslots._give_to_session(ticket, 'pgslots.reserved', NULL, NULL);
    END IF;
    RETURN waited;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ticket pgslots._ticket := pgslots._read_ticket('pgslots.reserved');
BEGIN
    ticket.of_session := true;
    IF (pgslots._read_ticket('pgslots.admission')).of_session THEN
        RETURN true;
    ELSIF ticket.keys IS NULL OR NOT pgslots._is_live(ticket) THEN
        RAISE EXCEPTION 'this session has no reserved slot' USING ERRCODE = '55000',
            HINT = 'Call pgslots.slot_reserve(), COMMIT AND CHAIN and pgslots.slot_adopt() on one connection.';
    END IF;
    PERFORM pgslots._lock_shared(ticket.keys), pgslots._unlock(ticket), set_config('pgslots.reserved', '', false),
            pgslots._shorten('idle_in_transaction_session_timeout', (pgslots._queue_route(ticket.queue_id)).idle_timeout_ms, true);
    RETURN pgslots._record(ticket.asked, ticket.queue_id, ticket.keys, ticket.key);
END
$$;

-- Gives up a held slot, a reserved one or a place in line. It is safe to repeat, and after any error.
CREATE OR REPLACE FUNCTION pgslots.slot_release() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ticket pgslots._ticket := pgslots._own_ticket();
BEGIN
    IF ticket.of_session OR ticket.keeper IS NOT NULL THEN
        PERFORM pgslots._unlock(ticket), pgslots._erase_note(ticket), pgslots._restore_timeouts(),
                set_config('pgslots._holds_are_noted', 'on', false);
        -- A place keeps its stamp from call to call, so after an error the note can be of an earlier call's locks.
        IF ticket.of_session AND ticket.places IS NOT NULL THEN
            PERFORM pgslots._unlock_leftovers();
        END IF;
        RETURN true;
    END IF;
    PERFORM set_config('pgslots.reserved', '', false), pgslots._restore_timeouts();
    RETURN pgslots._unlock_leftovers();
END
$$;

-- The same, but it leaves a held slot alone, which may be the proxy's.
CREATE OR REPLACE FUNCTION pgslots.slot_unreserve() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ticket pgslots._ticket := pgslots._read_ticket('pgslots.admission');
BEGIN
    RETURN CASE WHEN ticket.of_session AND ticket.places IS NULL THEN false ELSE pgslots.slot_release() END;
END
$$;
