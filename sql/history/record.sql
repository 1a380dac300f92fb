-- Writing the history. "pgslots monitor" calls these as the owner, or as a role that was granted both.

-- Each argument is an array of rows of its table. A row that is there already is brought up to date.
CREATE OR REPLACE FUNCTION pgslots.history_record(tickets jsonb, levels jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The history is worth less than a wait for the disk, or for a synchronous standby that is away.
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO pgslots._history_ticket SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_ticket, tickets)
    ON CONFLICT (id) DO UPDATE SET until = excluded.until, state = excluded.state, query = excluded.query, holders = excluded.holders;
    INSERT INTO pgslots._history_level SELECT * FROM jsonb_populate_recordset(NULL::pgslots._history_level, levels)
    ON CONFLICT (seconds, since, queue_id, recorder) DO UPDATE
    SET active = excluded.active, effective_limit = excluded.effective_limit, waiting = excluded.waiting, longest_wait_ms = excluded.longest_wait_ms;
END
$$;

-- Deletes what is older than keep, and then whatever takes the rows past max_bytes, of which tickets get three quarters.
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
