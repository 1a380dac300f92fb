-- Writing the history. "pgslots monitor" calls these as the owner, or as a role that was granted both.

-- Each of the first four is an array of rows of its table. A ticket or a level that is there already is brought up to date.
-- The totals that were sampled are of the time from sampled_from to sampled_to.
CREATE OR REPLACE FUNCTION pgslots.history_record(tickets jsonb, levels jsonb, totals jsonb DEFAULT '[]', events jsonb DEFAULT '[]',
                                                  sampled_from timestamptz DEFAULT NULL, sampled_to timestamptz DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    covered timestamptz;
    unseen  double precision := 0;
BEGIN
    -- The history is worth less than a wait for the disk, or for a synchronous standby that is away.
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO pgslots._history_ticket SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_ticket, tickets)
    ON CONFLICT (id) DO UPDATE SET until = excluded.until, state = excluded.state, query = excluded.query, holders = excluded.holders;
    INSERT INTO pgslots._history_level SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_level, levels)
    ON CONFLICT (seconds, since, queue_id, recorder) DO UPDATE
    SET active = excluded.active, effective_limit = excluded.effective_limit, waiting = excluded.waiting, longest_wait_ms = excluded.longest_wait_ms;

    -- Every monitor samples the same sessions, so each adds only the share of its time that no other has covered.
    IF sampled_to > sampled_from THEN
        INSERT INTO pgslots._history_clock AS c VALUES (true, sampled_from)
        ON CONFLICT (only_row) DO UPDATE SET sampled_until = greatest(least(c.sampled_until, clock_timestamp()), sampled_from)
        RETURNING c.sampled_until INTO covered;
        UPDATE pgslots._history_clock c SET sampled_until = greatest(covered, sampled_to) WHERE c.only_row;
        unseen := greatest(date_part('epoch', sampled_to - covered) / date_part('epoch', sampled_to - sampled_from), 0);
    END IF;
    IF totals <> '[]' THEN
        PERFORM pgslots._history_add(ARRAY(
            SELECT (t.since, 0, t.shape, t.held_ms * share, t.waited_ms * share, t.would_wait_ms * share, t.full_ms * share, t.refused, t.timed_out, 0, t.kind, t.queue,
                    -- The proxy knows the whole of a key.
                    CASE WHEN t.key_in IS NULL THEN t.name ELSE pgslots._key_label(
                        t.key_in, pgslots._read_spelling(pgslots._spell(t.name)), pgslots._line_of_key(t.key_in, t.name)) END, t.role)::pgslots._history_total
            FROM jsonb_to_recordset(totals) t (since timestamptz, queue text, kind text, name text, shape bigint, role text, key_in integer, sampled boolean,
                                               held_ms bigint, waited_ms bigint, would_wait_ms bigint, full_ms bigint, refused bigint, timed_out bigint),
                 LATERAL (SELECT CASE WHEN t.sampled THEN unseen ELSE 1 END) s (share) WHERE share > 0), 10);
    END IF;
    IF events <> '[]' THEN
        PERFORM pgslots._history_note(events);
    END IF;
END
$$;

-- Deletes what is older than keep, and then whatever takes the rows past max_bytes. Levels and totals get up to a quarter
-- each, events up to a sixteenth, and tickets what totals and events leave of three quarters.
CREATE OR REPLACE FUNCTION pgslots.history_prune(keep interval, max_bytes bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB'
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    ticket_bytes bigint := max_bytes / 4 * 3;
    level_bytes  bigint := max_bytes / 4;
BEGIN
    IF (keep > interval '0' AND max_bytes > 0) IS NOT TRUE THEN
        RAISE EXCEPTION 'keep and max_bytes must be above zero' USING ERRCODE = '22023', HINT = 'Give, for example, ''7 days'' and 64000000.';
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    DELETE FROM pgslots._history_ticket t WHERE t.since < now() - keep AND t.until < now() - keep;
    -- Steps of under a minute serve only the plots of the last hour.
    DELETE FROM pgslots._history_level l WHERE l.since < now() - CASE WHEN l.seconds < 60 THEN least(keep, interval '2 hours') ELSE keep END;
    DELETE FROM pgslots._history_total t WHERE t.since < now() - keep AND t.since + t.seconds * interval '1s' < now() - keep;
    DELETE FROM pgslots._history_event e WHERE e.at < now() - keep;
    ticket_bytes := ticket_bytes - pgslots._history_thin_totals(max_bytes / 4) - pgslots._history_thin_events(max_bytes / 16);

    -- One storm must not push out the rest of the week, so each queue keeps the longest of every minute first.
    IF pg_table_size('pgslots._history_ticket') > ticket_bytes AND (SELECT sum(pg_column_size(t.*)) FROM pgslots._history_ticket t) > ticket_bytes THEN
        DELETE FROM pgslots._history_ticket t USING (
            SELECT r.id, sum(r.bytes) OVER (ORDER BY r.rank, r.length DESC, r.id) AS bytes
            FROM (SELECT t.id, pg_column_size(t.*) AS bytes, t.until - t.since AS length,
                         row_number() OVER (PARTITION BY floor(date_part('epoch', t.since) / 60), t.queue COLLATE "C", t.state = 'active'
                                            ORDER BY t.until - t.since DESC) AS rank
                  FROM pgslots._history_ticket t) r) kept
        WHERE kept.id = t.id AND kept.bytes > ticket_bytes * 0.9;
    END IF;
    -- Of the levels, those in which nobody waited go first, and then the oldest.
    IF pg_table_size('pgslots._history_level') > level_bytes AND (SELECT sum(pg_column_size(l.*)) FROM pgslots._history_level l) > level_bytes THEN
        DELETE FROM pgslots._history_level l USING (
            SELECT l.ctid, sum(pg_column_size(l.*)) OVER (ORDER BY l.waiting = 0, l.since DESC, l.ctid) AS bytes FROM pgslots._history_level l) kept
        WHERE kept.ctid = l.ctid AND kept.bytes > level_bytes * 0.9;
    END IF;
END
$$;
