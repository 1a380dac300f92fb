-- Notices tell claims which of many destinations to look at. Whoever may have made one ready writes a notice in the same
-- transaction, and a claim deletes only notices that it saw before it looked.

-- Every claim looks at the first few destinations, whose producers are spared the notices.
CREATE OR REPLACE FUNCTION pgslots._batch_most_polled() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 8;

CREATE OR REPLACE FUNCTION pgslots._batch_needs_notice(rules pgslots._batch_destination) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN rules.id > pgslots._batch_most_polled();

CREATE OR REPLACE FUNCTION pgslots._batch_announce(rules pgslots._batch_destination, due timestamptz, is_urgent boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF pgslots._batch_needs_notice(rules) THEN
        INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent) VALUES (rules.id, rules.name, due, is_urgent);
    END IF;
END
$$;

-- Books messages that have joined a backlog other than by an enqueue.
CREATE OR REPLACE FUNCTION pgslots._batch_came_back(destination integer, messages bigint, due timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination := pgslots._batch_rules(destination);
BEGIN
    PERFORM pgslots._batch_add_to_tally(rules, messages);
    PERFORM pgslots._batch_announce(rules, least(due, clock_timestamp()), false);
END
$$;

-- Deletes those of the notices that no other claim is deleting, and returns them.
CREATE OR REPLACE FUNCTION pgslots._batch_take_notices(notices pgslots._batch_notice[]) RETURNS SETOF pgslots._batch_notice
LANGUAGE plpgsql AS $$
BEGIN
    -- An enqueue later in this transaction must write a new one.
    PERFORM set_config('pgslots.batch_announced', '', true);
    RETURN QUERY
    DELETE FROM pgslots._batch_notice n WHERE n.ctid = ANY (ARRAY(
        SELECT free.ctid FROM unnest(notices) seen, LATERAL (
            SELECT n.ctid FROM pgslots._batch_notice n WHERE (n.destination_id, n.id) = (seen.destination_id, seen.id) FOR UPDATE SKIP LOCKED) free))
    RETURNING n.*;
END
$$;

-- Notices pile up where nobody consumes, and others' claims would have to step over them.
CREATE OR REPLACE FUNCTION pgslots._batch_fold_notices() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
    SELECT n.destination_id, n.name, min(n.due_at), bool_or(n.urgent) FROM pgslots._batch_take_notices(ARRAY(
        SELECT n FROM (SELECT n.destination_id FROM pgslots._batch_notice n GROUP BY 1 HAVING count(*) > 10) piled,
        LATERAL (SELECT n FROM pgslots._batch_notice n WHERE n.destination_id = piled.destination_id OFFSET 0) one (n) LIMIT 20000)) n
    GROUP BY 1, 2;
END
$$;

-- Rows that were copied in, or written by an enqueue that an upgrade overtook, may have come with no notice. Each call
-- checks a sixtieth of the destinations.
CREATE OR REPLACE FUNCTION pgslots._batch_replace_lost_notices() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgslots._batch_announce(d, clock_timestamp(), false) FROM pgslots._batch_destination d
    WHERE d.id % 60 = floor(date_part('second', now()))::integer AND pgslots._batch_needs_notice(d) AND NOT d.paused
      AND CASE WHEN NOT EXISTS (SELECT FROM pgslots._batch_notice n WHERE n.destination_id = d.id OFFSET 0)
               THEN pgslots._batch_count(d.id, 1) > 0 END;
END
$$;
