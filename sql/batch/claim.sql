-- The claim: the only way to receive messages.

-- Books a batch. "more" says that the destination may have messages left.
CREATE OR REPLACE FUNCTION pgslots._batch_record(look pgslots._batch_look, held pgslots._batch_lease, bytes bigint, turn bigint, more boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rules  pgslots._batch_destination := look.rules;
    moment timestamptz := clock_timestamp();
    paid   timestamptz;
BEGIN
    IF look.urgent OR pgslots._batch_urgent_run() > 0 THEN
        PERFORM set_config('pgslots.batch_urgent_run', CASE WHEN look.urgent THEN least(pgslots._batch_urgent_run() + 1, 4) ELSE 0 END::text, false);
    END IF;
    IF rules.rate > 0 THEN
        -- A claim that comes a little late, as a polling one does, loses none of the rate.
        paid := pgslots._batch_paid_until(rules, look.previous);
        paid := CASE WHEN paid > moment - interval '250 ms' THEN paid ELSE moment END + make_interval(secs => held.messages / rules.rate);
    END IF;
    INSERT INTO pgslots._batch_lease SELECT held.*;
    INSERT INTO pgslots._batch_history VALUES (held.id, rules.id, moment, look.reason, look.urgent, held.messages, bytes, turn, paid);
    DELETE FROM pgslots._batch_history h WHERE h.batch_id = (
        SELECT old.batch_id FROM pgslots._batch_history old WHERE old.destination_id = rules.id
        ORDER BY old.destination_id DESC, old.batch_id DESC OFFSET 100 LIMIT 1);
    IF pgslots._batch_is_tallied(rules) THEN
        PERFORM pgslots._batch_add_to_tally(rules, -held.messages);
    END IF;
    IF pgslots._batch_needs_notice(rules) THEN
        PERFORM pgslots._batch_take_notices(look.notices);
        IF more THEN
            PERFORM pgslots._batch_announce(rules, moment, look.urgent);
        END IF;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots.batch_claim(
    consumer text, lease interval DEFAULT NULL, destinations text[] DEFAULT NULL, max_bytes bigint DEFAULT NULL, max_count integer DEFAULT NULL)
RETURNS SETOF pgslots.batch_message {{ template "batch_entry" }} AS $$
DECLARE
    claimant pgslots._batch_consumer;
    look     pgslots._batch_look;
    rules    pgslots._batch_destination;
    batch    bigint;
    name     text;
    reason   text;
    turn     bigint;
    messages integer := 0;
    bytes    bigint := 0;
    closed   boolean := false;
    returned integer;
    expiring boolean;
    track    pgslots._batch_cursor;
    front    pgslots._batch_front;
    swept    boolean := pgslots._batch_unswept_ms() > 1000;
BEGIN
    lease := coalesce(lease, '30 s');
    PERFORM pgslots._batch_check_isolation(), pgslots._batch_require(lease BETWEEN '1 ms' AND '24 days', 'lease', 'between 1 ms and 24 days'),
            pgslots._batch_require(max_bytes > 0, 'max_bytes', 'at least 1'), pgslots._batch_require(max_count > 0, 'max_count', 'at least 1');
    IF swept THEN
        PERFORM pgslots._batch_sweep(false);
    END IF;
    -- Before any snapshot that reads messages: a truncate in between would hide those that were moved.
    LOCK TABLE pgslots._batch_message IN ACCESS SHARE MODE;
    IF pgslots._batch_ids_unchecked() THEN
        PERFORM pgslots._batch_skip_used_ids();
    END IF;
    claimant := pgslots._batch_note_consumer(consumer, destinations, lease);
    PERFORM pgslots._batch_recover_abandoned(consumer);
    PERFORM pgslots._batch_admit_delayed();
    look := pgslots._batch_choose_destination(coalesce(destinations, claimant.destinations));
    IF look.reason IS NULL THEN
        PERFORM pgslots._batch_use_idle_claim(swept, lease);
        RETURN;
    ELSIF current_setting('pgslots.batch_polled_in', true) = extract(epoch FROM now())::text THEN
        PERFORM set_config('pgslots.batch_polled_in', '', false);
    END IF;

    rules := look.rules;
    name := rules.name;
    reason := look.reason;
    batch := nextval('pgslots._batch_id');
    turn := coalesce((look.previous).turn, 0) + (reason <> 'retry')::integer;
    max_count := least(max_count, rules.max_count, CASE WHEN rules.rate > 0 THEN ceil(rules.rate)::integer END);
    max_bytes := least(max_bytes, rules.max_bytes);
    IF reason = 'retry' OR rules.ordered THEN
        SELECT * INTO messages, bytes, closed, expiring FROM pgslots._batch_take_returned(look, batch, max_count, max_bytes);
        IF expiring AND reason = 'retry' THEN
            reason := 'expiry';
            look.reason := reason;
        END IF;
        RETURN QUERY SELECT batch, name, reason, r.id, r.payload, r.attempts + 1, r.priority, r.enqueued_at
        FROM pgslots._batch_retry r WHERE r.batch_id = batch ORDER BY CASE WHEN NOT rules.ordered THEN r.due_at END, r.id;
    END IF;
    returned := messages;

    FOREACH track IN ARRAY coalesce(pgslots._batch_tracks_in_turn(look, turn), '{}') LOOP
        EXIT WHEN closed OR messages = max_count;
        front := pgslots._batch_fitting_front(track, look.front, max_count - messages, max_bytes - bytes, messages = 0);
        closed := front.cut;
        CONTINUE WHEN front.messages = 0;
        PERFORM pgslots._batch_pass(front, batch);
        track := front.track;
        -- Others may have come between them since. Rows from another server's era arrive with no gap to show for it.
        IF track.era <> pgslots._batch_era() OR pgslots._batch_has_gaps(front) THEN
            RETURN QUERY SELECT batch, name, reason, m.id, m.payload, 1, m.priority, m.enqueued_at FROM pgslots._batch_front_messages(track, front.ids) m;
        ELSE
            RETURN QUERY SELECT batch, name, reason, m.id, m.payload, 1, m.priority, m.enqueued_at FROM pgslots._batch_beyond(track, front.messages, NULL) m;
        END IF;
        messages := messages + front.messages;
        bytes := bytes + front.bytes;
    END LOOP;

    IF messages > 0 THEN
        PERFORM pgslots._batch_record(look,
            ROW(batch, rules.id, consumer, claimant.role, claimant.registration, messages, lease, clock_timestamp() + lease, '{}',
                messages > returned, pgslots._batch_needs_notice(rules) AND pgslots._batch_most_in_flight(rules) IS NOT NULL),
            bytes, turn, closed OR messages = max_count OR look.retry_at IS NOT NULL);
    END IF;
END
$$;
