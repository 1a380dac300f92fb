-- Which destination a claim serves. This is the only place where the rules are judged.

-- How many urgent batches in a row this session has claimed. The history cannot say, since others' batches come between.
CREATE OR REPLACE FUNCTION pgslots._batch_urgent_run() RETURNS integer
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('pgslots.batch_urgent_run', true), ''), '0')::integer;

-- After four urgent batches in a row, in this session or in all, one turn goes by age alone.
CREATE OR REPLACE FUNCTION pgslots._batch_urgency_counts() RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN pgslots._batch_urgent_run() < 4 AND (
        SELECT count(*) FILTER (WHERE h.urgent) < 4 FROM (SELECT h.urgent FROM pgslots._batch_history h ORDER BY h.batch_id DESC LIMIT 4) h);
END
$$;

-- The destinations worth a look: those that need no notice, and the first few with urgent notices and with others.
CREATE OR REPLACE FUNCTION pgslots._batch_candidates(
    names text[], patterns text[], left_out text[], scope text[], skipped integer[], moment timestamptz, width integer)
RETURNS integer[] STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF patterns = '{}' AND cardinality(names) <= pgslots._batch_most_polled() THEN
        RETURN ARRAY(SELECT d.id FROM pgslots._batch_destination d
                     WHERE d.name = ANY (names) AND d.name <> ALL (left_out) AND d.name LIKE ANY (scope) AND d.id <> ALL (skipped));
    END IF;
    RETURN ARRAY(
        SELECT d.id FROM pgslots._batch_destination d
        WHERE d.id <= pgslots._batch_most_polled()
          AND pgslots._batch_selects(d.name, names, patterns, left_out) AND d.name LIKE ANY (scope) AND d.id <> ALL (skipped)
        UNION ALL
        SELECT n.destination_id FROM unnest('{t,f}'::boolean[]) line (urgent), LATERAL (
            SELECT n.destination_id FROM pgslots._batch_notice n
            WHERE n.urgent = line.urgent AND n.due_at <= moment
              AND pgslots._batch_selects(n.name, names, patterns, left_out) AND n.name LIKE ANY (scope) AND n.destination_id <> ALL (skipped)
            ORDER BY n.due_at LIMIT width) n);
END
$$;

-- The survey of a lone candidate that has one track, which is not urgent, and nothing else. It gives NULLs for any other.
-- That is how a backlog is usually drained, and this takes a third of the time.
CREATE OR REPLACE FUNCTION pgslots._batch_survey_plain(destination integer) RETURNS pgslots._batch_look STABLE LANGUAGE plpgsql AS $$
DECLARE
    look pgslots._batch_look;
BEGIN
    SELECT d, (SELECT h FROM pgslots._batch_history h WHERE h.destination_id = destination ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1),
           ARRAY[c.track], false, NULL::timestamptz, false, NULL::pgslots._batch_notice[], NULL::timestamptz,
           NULL::text, NULL::timestamptz, NULL::pgslots._batch_front
    INTO look
    FROM pgslots._batch_destination d,
         (SELECT c AS track, c.priority, c.era FROM pgslots._batch_cursor c WHERE c.destination_id = destination
          ORDER BY c.priority DESC, c.era DESC, c.version DESC LIMIT 1) c
    WHERE d.id = destination AND CASE
        WHEN d.ordered OR c.priority >= d.urgent_priority THEN false
        WHEN (SELECT true FROM pgslots._batch_cursor o WHERE o.destination_id = destination AND (o.priority, o.era) < (c.priority, c.era)
              ORDER BY o.priority DESC, o.era DESC LIMIT 1) THEN false
        WHEN EXISTS (SELECT FROM pgslots._batch_retry r WHERE r.destination_id = destination AND r.batch_id IS NULL) THEN false
        WHEN EXISTS (SELECT FROM pgslots._batch_message m WHERE m.destination_id = destination AND (m.priority, m.era) > (c.priority, c.era)) THEN false
        ELSE (SELECT false FROM pgslots._batch_message m WHERE m.destination_id = destination AND (m.priority, m.era) < (c.priority, c.era)
              ORDER BY m.priority DESC, m.era DESC LIMIT 1) IS NULL END;
    RETURN look;
END
$$;

-- The front of each candidate's backlog, in the order in which to serve them: abandoned batches, then urgent messages,
-- then whoever was served longest ago.
CREATE OR REPLACE FUNCTION pgslots._batch_survey(candidates integer[]) RETURNS pgslots._batch_look[] STABLE LANGUAGE plpgsql AS $$
DECLARE
    plain pgslots._batch_look;
BEGIN
    IF cardinality(candidates) = 1 AND candidates[1] <= pgslots._batch_most_polled() THEN
        plain := pgslots._batch_survey_plain(candidates[1]);
        IF plain.tracks IS NOT NULL THEN
            RETURN ARRAY[plain];
        END IF;
    END IF;
    RETURN ARRAY(
    SELECT (d, previous.batch, new.tracks, waiting.urgent, returned.due_at, returned.cohort IS NOT NULL, noticed.notices, noticed.due_at,
           NULL::text, NULL::timestamptz, NULL::pgslots._batch_front)::pgslots._batch_look
    FROM pgslots._batch_destination d
    CROSS JOIN LATERAL (
        SELECT array_agg(t ORDER BY t.priority DESC, head.id) AS tracks, max(t.priority) AS top_priority
        FROM pgslots._batch_tracks(d.id) t, LATERAL (SELECT u.id FROM pgslots._batch_unread(t, 1, NULL) u LIMIT 1) head) new
    LEFT JOIN LATERAL (
        SELECT r.due_at, r.cohort, r.fresh FROM pgslots._batch_retry r WHERE r.destination_id = d.id AND r.batch_id IS NULL
        ORDER BY r.due_at, r.id LIMIT 1) returned ON true
    LEFT JOIN LATERAL (
        SELECT h AS batch FROM pgslots._batch_history h WHERE h.destination_id = d.id
        ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1) previous ON true
    CROSS JOIN LATERAL (
        SELECT array_agg(n) AS notices, min(n.due_at) AS due_at, bool_or(n.urgent) AS urgent
        FROM pgslots._batch_notice n WHERE n.destination_id = d.id) noticed
    CROSS JOIN LATERAL (
        SELECT coalesce(new.top_priority >= d.urgent_priority, false)
               OR (d.ordered OR returned.fresh IS TRUE) AND pgslots._batch_line_is_urgent(d) AS urgent) waiting
    WHERE d.id = ANY (candidates) AND (new.tracks IS NOT NULL OR returned.due_at IS NOT NULL OR noticed.notices IS NOT NULL)
    -- An urgent notice that is out of date gets its turn too, or it would stay ahead of the true ones.
    ORDER BY CASE WHEN returned.due_at <= 'epoch' THEN returned.due_at END,
             (waiting.urgent OR noticed.urgent IS TRUE) AND (SELECT pgslots._batch_urgency_counts()) DESC,
             (previous.batch).batch_id NULLS FIRST, d.id);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_line_is_urgent(rules pgslots._batch_destination) RETURNS boolean STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT r.priority FROM pgslots._batch_retry r WHERE r.destination_id = rules.id AND r.batch_id IS NULL AND r.priority > 0
            ORDER BY r.priority DESC LIMIT 1) >= rules.urgent_priority IS TRUE;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_most_in_flight(rules pgslots._batch_destination) RETURNS integer
LANGUAGE sql IMMUTABLE RETURN CASE WHEN rules.ordered THEN 1 ELSE nullif(rules.max_in_flight, -1) END;

-- When the rate allows the next batch. One that has been raised since the last applies at once.
CREATE OR REPLACE FUNCTION pgslots._batch_paid_until(rules pgslots._batch_destination, previous pgslots._batch_history) RETURNS timestamptz
STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(coalesce(previous.paid_until, '-infinity'), previous.claimed_at + make_interval(secs => previous.messages / rules.rate));
END
$$;

-- Fills in the reason for which the destination has a batch, or else when it will have one if nothing else happens.
CREATE OR REPLACE FUNCTION pgslots._batch_judge(look pgslots._batch_look) RETURNS pgslots._batch_look STABLE LANGUAGE plpgsql AS $$
DECLARE
    rules    pgslots._batch_destination := look.rules;
    moment   timestamptz := clock_timestamp();
    head     record;
    messages bigint;
    bytes    bigint;
    oldest   timestamptz;
    expiring boolean;
BEGIN
    IF rules.paused OR look.tracks IS NULL AND look.retry_at IS NULL THEN
        RETURN look;
    ELSIF rules.throttled_until > moment THEN
        look.wake_at := rules.throttled_until;
        RETURN look;
    ELSIF rules.rate > 0 AND pgslots._batch_paid_until(rules, look.previous) > moment THEN
        look.wake_at := pgslots._batch_paid_until(rules, look.previous);
        RETURN look;
    ELSIF pgslots._batch_most_in_flight(rules) IS NOT NULL THEN
        IF (SELECT count(*) FROM pgslots._batch_lease l WHERE l.destination_id = rules.id) >= pgslots._batch_most_in_flight(rules) THEN
            -- A lease from before the bound was set ends with no notice.
            look.wake_at := moment + interval '1 s';
            RETURN look;
        END IF;
    END IF;

    IF rules.ordered AND look.tracks IS NOT NULL THEN
        look.reason := 'gather';
        RETURN look;
    ELSIF rules.ordered THEN
        SELECT r.fresh, r.due_at INTO head FROM pgslots._batch_line(rules.id) r LIMIT 1;
        look.retry_at := CASE WHEN NOT head.fresh THEN head.due_at END;
        SELECT count(*), sum(octet_length(r.payload)), min(r.enqueued_at), count(r.expires_at) > 0 INTO messages, bytes, oldest, expiring
        FROM (SELECT * FROM pgslots._batch_line(rules.id) WHERE head.fresh LIMIT rules.max_count) r;
    -- Failed messages take turns with new ones, and so do expiring ones that overflow a batch. Others that came back go first.
    ELSIF look.tracks IS NOT NULL AND (look.retry_at <= moment AND (look.retry_at <= 'epoch' OR CASE (look.previous).reason
            WHEN 'retry' THEN NOT look.retry_failed WHEN 'expiry' THEN look.retry_at > (look.previous).claimed_at ELSE true END)) IS NOT TRUE THEN
        look.front := pgslots._batch_read_front(look.tracks[1], rules.max_count);
        messages := (look.front).messages;
        bytes := (look.front).bytes;
        oldest := (look.front).oldest;
        IF messages < rules.max_count AND cardinality(look.tracks) > 1 THEN
            SELECT messages + count(*), bytes + coalesce(sum(m.size), 0), least(oldest, min(m.enqueued_at)) INTO messages, bytes, oldest
            FROM (SELECT octet_length(m.payload) AS size, m.enqueued_at FROM unnest(look.tracks[2:]) t, pgslots._batch_unread(t, NULL, NULL) m
                  LIMIT rules.max_count - messages) m;
        END IF;
    END IF;
    look.reason := CASE WHEN messages >= rules.max_count THEN 'count'
                        WHEN bytes >= rules.max_bytes THEN 'bytes'
                        WHEN messages > 0 AND look.urgent THEN 'priority'
                        WHEN oldest <= moment - rules.max_age THEN 'age'
                        WHEN expiring THEN 'expiry'
                        WHEN look.retry_at <= moment THEN 'retry' END;
    look.wake_at := least(look.retry_at, oldest + rules.max_age);
    RETURN look;
END
$$;

-- Swaps the notices of destinations that have no batch for one at the time when they will. Returns the destinations some
-- of whose notices another claim has locked.
CREATE OR REPLACE FUNCTION pgslots._batch_put_off(looks pgslots._batch_look[]) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    contested integer[];
BEGIN
    WITH taken AS (
        SELECT n.destination_id FROM pgslots._batch_take_notices(ARRAY(SELECT unnest(l.notices) FROM unnest(looks) l)) n
    ), renewed AS (
        INSERT INTO pgslots._batch_notice (destination_id, name, due_at, urgent)
        SELECT (l.rules).id, (l.rules).name, l.wake_at, l.urgent FROM unnest(looks) l
        WHERE l.wake_at IS NOT NULL AND ((l.rules).id IN (SELECT * FROM taken)) IS TRUE
    )
    SELECT ARRAY(SELECT n.destination_id FROM unnest(looks) l, unnest(l.notices) n EXCEPT ALL SELECT * FROM taken) INTO contested;
    RETURN contested;
END
$$;

-- Picks a destination and locks it, or gives NULLs. A claim that is under way is waited for, but only briefly.
CREATE OR REPLACE FUNCTION pgslots._batch_choose_destination(accepted text[]) RETURNS pgslots._batch_look LANGUAGE plpgsql AS $$
DECLARE
    selection record := pgslots._batch_selection(accepted);
    scope     text[] := coalesce(pgslots._batch_scope('consume'), '{%}');
    started   timestamptz := clock_timestamp();
    moment    timestamptz := started;
    width     integer := 2;
    -- Destinations that have no batch and would come up again, and those that another claim has.
    passed    integer[] := '{}'::integer[];
    busy      integer[] := '{}'::integer[];
    unready   pgslots._batch_look[];
    cleared   integer;
    contested integer[];
    moved     integer;
    look      pgslots._batch_look;
    again     boolean;
BEGIN
    LOOP
        unready := '{}'::pgslots._batch_look[];
        cleared := 0;
        again := false;
        FOREACH look IN ARRAY pgslots._batch_survey(pgslots._batch_candidates(
                selection.names, selection.patterns, selection.left_out, scope, passed || busy, moment, width)) LOOP
            look := pgslots._batch_judge(look);
            IF look.reason IS NULL THEN
                IF look.noticed_at <= moment THEN
                    unready := array_append(unready, look);
                    cleared := cleared + cardinality(look.notices);
                ELSE
                    passed := array_append(passed, (look.rules).id);
                END IF;
                CONTINUE;
            END IF;
            again := true;
            -- The notices behind those may be for destinations that have waited longer than this one.
            EXIT WHEN cleared >= width;
            IF NOT pg_try_advisory_xact_lock(pgslots._key('destination', 0, (look.rules).id)) THEN
                busy := array_append(busy, (look.rules).id);
                CONTINUE;
            END IF;
            -- Otherwise a claim has got in between the survey and the lock.
            EXIT WHEN (look.previous).batch_id IS DISTINCT FROM (
                SELECT h.batch_id FROM pgslots._batch_history h WHERE h.destination_id = (look.rules).id
                ORDER BY h.destination_id DESC, h.batch_id DESC LIMIT 1);
            IF look.reason = 'retry' OR (look.rules).ordered THEN
                -- Messages from before the destination was ordered, or that were delayed, join its line, and expired ones
                -- leave. None goes until all have.
                moved := CASE look.reason WHEN 'gather' THEN pgslots._batch_withdraw((look.rules).id, true) ELSE pgslots._batch_expire(look.rules) END;
                IF moved = pgslots._batch_most_withdrawn() THEN
                    passed := array_append(passed, (look.rules).id);
                END IF;
                EXIT WHEN moved > 0 OR look.reason = 'gather';
            END IF;
            IF cleared > 0 THEN
                PERFORM pgslots._batch_put_off(unready);
            END IF;
            RETURN look;
        END LOOP;

        IF cleared > 0 THEN
            contested := pgslots._batch_put_off(unready);
            passed := passed || contested;
            width := CASE WHEN cleared >= width THEN least(width * 8, 256) ELSE width END;
        ELSIF NOT again THEN
            EXIT WHEN busy = '{}' OR clock_timestamp() > started + interval '50 ms';
            PERFORM pg_sleep(0.001);
            busy := '{}'::integer[];
            moment := clock_timestamp();
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;
