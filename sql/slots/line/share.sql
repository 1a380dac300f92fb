-- How the keys of a queue share its slots. What a key holds is the taken slots of its own line. The first waiter of a key
-- that holds nothing goes on to the queue's line. Any other stays in its key's line, looks until _may_take() lets it go, and
-- meanwhile shows the other keys a claim.

-- The slots of a line that others have: of all, or among those that they had before.
CREATE OR REPLACE FUNCTION pgslots._taken_slots(line pgslots._line, among bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    taken bigint[] := '{}'::bigint[];
BEGIN
    FOR i IN 1 .. coalesce(cardinality(among), line.capacity) LOOP
        CONTINUE WHEN pgslots._nobody_holds(coalesce(among[i], line.first_slot + i - 1));
        taken := taken || coalesce(among[i], line.first_slot + i - 1);
    END LOOP;
    RETURN taken;
END
$$;

-- Whether the queue's limit is less than that. A governor's limit counts. Another's probe can look like a governor's mark, but
-- not like its office.
CREATE OR REPLACE FUNCTION pgslots._allows_less_than(queue pgslots._line, slots integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    FOR low IN 1 .. slots - 1 LOOP
        IF queue.capacity BETWEEN 0 AND low OR NOT pgslots._nobody_holds(pgslots._allowance_key(queue.id, low))
                                               AND NOT pgslots._nobody_excludes(pgslots._office_key(queue.id)) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- How many slots a queue keeps for keys that hold nothing: one, from a limit of 4 up.
CREATE OR REPLACE FUNCTION pgslots._spare(queue pgslots._line) RETURNS integer
LANGUAGE sql VOLATILE
RETURN (queue.capacity > 0 AND NOT pgslots._allows_less_than(queue, 4))::integer;

-- The lower goes first. Equals are told apart by how many milliseconds they have been first of their key, or -1 for a newcomer.
-- The steps are coarse, so that a free slot need not wait for one sleeper among many.
CREATE OR REPLACE FUNCTION pgslots._rank(held integer, waited bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 4 * held + 3 - width_bucket(waited, '{0,20,400}'::bigint[]);

-- Rank -1 stands for any.
CREATE OR REPLACE FUNCTION pgslots._claim(queue_id integer, rank integer) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(pgslots._key('slot', queue_id, 0), rank);

-- A claim needs a fresh lease, as a place does, so that a waiter who stays away holds nobody up.
CREATE OR REPLACE FUNCTION pgslots._claim_keys(queue_id integer, rank integer) RETURNS bigint[]
LANGUAGE sql VOLATILE
RETURN CASE WHEN rank IS NOT NULL
            THEN ARRAY[pgslots._claim(queue_id, -1), pgslots._claim(queue_id, rank), pgslots._lease(pgslots._claim(queue_id, rank), 0)] END;

-- The rule: whether a key that holds so many slots may have the caller's weight too. A key that holds nothing may. Any other
-- must leave the spare slot free, and let every lower rank go first. Nobody starves: while a waiter is first of its key, that key
-- gains nothing, so its rank only falls. The caller's own slots probe as free, so the answer is the same once it has taken them.
CREATE OR REPLACE FUNCTION pgslots._may_take(queue pgslots._line, weight integer, held integer, waited bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF held = 0 THEN
        RETURN true;
    ELSIF NOT pgslots._has_room(queue, weight + pgslots._spare(queue)) THEN
        RETURN false;
    ELSIF NOT pgslots._nobody_holds(pgslots._claim(queue.id, -1)) THEN
        FOR rank IN 0 .. pgslots._rank(held, waited) - 1 LOOP
            IF NOT pgslots._nobody_holds(pgslots._claim(queue.id, rank)) AND NOT pgslots._is_absent(pgslots._claim(queue.id, rank)) THEN
                RETURN false;
            END IF;
        END LOOP;
    END IF;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._may_keep(route pgslots._route, weight integer, own bigint[], waited bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN waited IS NULL OR pgslots._may_take(
        route.lines[2], weight, cardinality(pgslots._taken_slots(route.lines[1], NULL)) + pgslots._weight_of(coalesce(own, '{}')), waited);
END
$$;

-- Asks the rule for a caller that has taken its slots, so that of two who count on one spare, the later sees both. It counts
-- the key's slots only where the answer can depend on them. With no time given, the rule does not apply.
CREATE OR REPLACE FUNCTION pgslots._is_within_share(route pgslots._route, queue pgslots._line, weight integer, own bigint[], waited bigint)
RETURNS boolean LANGUAGE sql VOLATILE
RETURN pgslots._nobody_holds(pgslots._claim(route.queue_id, -1))
       AND queue.higher_limits IS NULL AND pgslots._are_free(queue.first_slot, queue.capacity, weight + 1)
    OR pgslots._may_keep(route, weight, own, waited);

-- How long a waiter that has left its key's line counts as having waited: for ever, since the order among equals was settled
-- there. One that came before the queue had keys keeps its turn, or a later one of its key could pass it.
CREATE OR REPLACE FUNCTION pgslots._seniority(waiter pgslots._ticket) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN waiter.key IS NOT NULL AND (waiter.places[1] <> 0 OR waiter.places[2] = 0) THEN 1e9 END;

-- The rank that the first of a key claims. It has none while only its own key's holders can make room for it, since the
-- others would leave slots to it in vain.
CREATE OR REPLACE FUNCTION pgslots._rank_to_claim(waiter pgslots._ticket, route pgslots._route, held integer) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._has_room(route.lines[1], waiter.weight)
            AND (held = 0 OR NOT pgslots._allows_less_than(route.lines[2], held + waiter.weight + pgslots._spare(route.lines[2]))) THEN
        RETURN pgslots._rank(held, coalesce(pgslots._now() - waiter.first_since, 0));
    END IF;
    RETURN NULL;
END
$$;

-- One look by the first of a key, given its last.
CREATE OR REPLACE FUNCTION pgslots._look_for_share(last pgslots._look, waiter pgslots._ticket, route pgslots._route) RETURNS pgslots._look
LANGUAGE plpgsql AS $$
DECLARE
    look  pgslots._look := last;
    queue pgslots._line := route.lines[2];
    held  integer;
BEGIN
    look.held := pgslots._taken_slots(route.lines[1], last.held);
    held := cardinality(look.held);
    look.rank := pgslots._rank_to_claim(waiter, route, held);
    look.may_take := look.rank IS NOT NULL AND (held = 0 OR last.keen IS NOT false AND pgslots._is_empty(queue)
                                                            AND pgslots._may_take(queue, waiter.weight, held, pgslots._now() - waiter.first_since));
    -- A slot that another key has freed is left for one more look, in which that key can notice that it holds less.
    IF look.may_take AND (held = 0 OR last.may_take OR look.held IS DISTINCT FROM last.held) THEN
        look.outcome := 'room';
        RETURN look;
    -- Only the end of the spell drops claims: one that is too good, or a heap of outdated ones.
    ELSIF last.claims > 8 OR coalesce(look.rank, 1e9) > coalesce(last.rank, waiter.rank) THEN
        look.outcome := 'stop';
        RETURN look;
    END IF;

    look.claim := pgslots._claim_keys(queue.id, look.rank);
    IF look.claim IS DISTINCT FROM last.claim THEN
        PERFORM pgslots._lock_shared(look.claim);
        look.claims := coalesce(last.claims, 0) + 1;
    END IF;
    -- Eight of a rank are enough to fill free slots. The rest look less often, and only at their own key.
    IF last.keen IS NOT true OR look.rank IS DISTINCT FROM last.rank THEN
        look.keen := pgslots._take_any(pgslots._signal(pgslots._claim(queue.id, coalesce(look.rank, -1)), 0) & -8, 8, 8) IS NOT NULL;
    END IF;
    RETURN look;
END
$$;
