-- The totals. A step names few keys, queries and roles, and grows longer with age, so that their number does not matter.

-- A key as its locks spell it. One that was cut says so, and ends in the number of its line, which tells it from those spelled alike.
CREATE OR REPLACE FUNCTION pgslots._key_label(queue_id integer, spelled text, line integer) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN octet_length(spelled) NOT BETWEEN 22 AND 25 OR line = pgslots._line_of_key(queue_id, spelled) THEN spelled
            WHEN line IS NOT NULL THEN spelled || '...#' || right(to_hex(line), 6)
            WHEN octet_length(spelled) = 25 OR octet_length(spelled) > length(spelled) THEN spelled || '...'
            ELSE spelled END;

-- Adds rows in steps of that many seconds. Each keeps the ten that held most, waited most and were turned away most.
CREATE OR REPLACE FUNCTION pgslots._history_add(totals pgslots._history_total[], step integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgslots._history_total
    WITH summed AS (
        SELECT date_bin(step * interval '1s', t.since, 'epoch') AS since, t.queue, t.kind, t.shape, t.role, max(t.name) AS name,
               sum(t.held_ms) AS held, sum(t.waited_ms) AS waited, sum(t.would_wait_ms) AS would_wait, sum(t.full_ms) AS was_full,
               sum(t.refused) AS refused, sum(t.timed_out) AS timed_out
        FROM unnest(totals) t GROUP BY 1, t.queue, t.kind, t.shape, t.role, CASE WHEN t.shape IS NULL THEN t.name END
    ), ranked AS (
        -- A waiting time below zero takes back what was sampled of a wait that has since been counted.
        SELECT s.*, CASE WHEN s.name IS NOT NULL AND 10 >= least(
                    row_number() OVER (one_step ORDER BY s.held DESC, s.name),
                    row_number() OVER (one_step ORDER BY abs(s.waited) DESC, s.held DESC, s.name),
                    row_number() OVER (one_step ORDER BY s.refused + s.timed_out DESC, s.was_full DESC, s.held DESC, s.name)) THEN true END AS named
        FROM summed s WINDOW one_step AS (PARTITION BY s.since, s.queue, s.kind, s.name IS NULL)
    )
    SELECT r.since, hashtextextended(gen_random_uuid()::text, 0), CASE WHEN r.named THEN r.shape END, sum(r.held), sum(r.waited), sum(r.would_wait),
           coalesce(sum(r.was_full) FILTER (WHERE r.named), 0), sum(r.refused), sum(r.timed_out), step, r.kind, r.queue,
           CASE WHEN r.named THEN r.name END, CASE WHEN r.named THEN r.role END
    FROM ranked r GROUP BY r.since, 3, r.kind, r.queue, 13, 14;
END
$$;

-- Gives all that is older than that age steps of that many seconds, one step at a time.
CREATE OR REPLACE FUNCTION pgslots._history_coarsen(age interval, step integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    length interval := step * interval '1s';
    start  timestamptz;
    totals pgslots._history_total[];
BEGIN
    FOR start IN SELECT DISTINCT date_bin(length, t.since, 'epoch') FROM pgslots._history_total t
                 WHERE t.seconds < step AND t.since < date_bin(length, now() - age, 'epoch') LOOP
        WITH gone AS (DELETE FROM pgslots._history_total t WHERE t.since >= start AND t.since < start + length AND t.seconds <= step RETURNING t)
        SELECT array_agg(g.t) INTO totals FROM gone g;
        PERFORM pgslots._history_add(totals, step);
    END LOOP;
END
$$;

-- Returns the size that is left.
CREATE OR REPLACE FUNCTION pgslots._history_thin_totals(max_bytes bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    rung  record;
    bytes bigint;
BEGIN
    PERFORM pgslots._history_coarsen('5 min', 60);
    -- An age below zero takes in the step that is under way, whose short steps would otherwise push out the week.
    FOR rung IN SELECT * FROM (VALUES (interval '2 hours', 300), ('1 day', 3600), ('2 hours', 3600), ('1 day', 86400), ('0', 300), ('0', 3600), ('0', 86400),
                                      ('-5 min', 300), ('-1 hour', 3600), ('-24 hours', 86400)) r (age, step) LOOP
        PERFORM pgslots._history_coarsen(rung.age, rung.step);
        SELECT coalesce(sum(pg_column_size(t.*)), 0) INTO bytes FROM pgslots._history_total t;
        IF bytes <= max_bytes THEN
            RETURN bytes;
        END IF;
    END LOOP;
    DELETE FROM pgslots._history_total t USING (
        SELECT t.ctid, sum(pg_column_size(t.*)) OVER (ORDER BY t.since DESC, t.held_ms + t.waited_ms DESC, t.id) AS bytes FROM pgslots._history_total t) kept
    WHERE kept.ctid = t.ctid AND kept.bytes > max_bytes * 0.9;
    RETURN max_bytes;
END
$$;
