-- Admission. The transaction-local setting pgslots.admission records it as {role, queue asked for, queue id, keys},
-- and is undone by the same rollback that frees the locks. The keys are the slots, and then two others.

-- Whether the admission that the transaction already has answers this call too.
CREATE OR REPLACE FUNCTION pgslots._already_admitted(queue text, weight integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    admission text[] := current_setting('pgslots.admission')::text[];
    repeated  boolean := admission[1] = current_user AND admission[2] IS NOT DISTINCT FROM queue;
    held_id   integer := admission[3]::integer;
    held      integer := cardinality(admission[4]::bigint[]) - 2;
    asked_id  integer;
BEGIN
    IF held < 1 THEN
        RETURN repeated;
    END IF;
    asked_id := CASE WHEN repeated THEN held_id
                     WHEN queue IS NULL THEN pgslots._inherited_queue()
                     ELSE pgslots._named_queue(queue) END;
    IF asked_id <> held_id THEN
        RAISE EXCEPTION 'cannot enter queue "%": this transaction holds weight % of queue "%"',
                pgslots._queue_name(asked_id), held, pgslots._queue_name(held_id)
            USING ERRCODE = '25Q02', HINT = 'A transaction holds one admission. Use a transaction for each queue.';
    ELSIF asked_id = held_id AND weight > held THEN
        RAISE EXCEPTION 'cannot take weight % of queue "%": this transaction was admitted with weight %',
                weight, pgslots._queue_name(held_id), held
            USING ERRCODE = '25Q02', HINT = 'Ask for the whole weight in the first call.';
    END IF;
    RETURN true;
END
$$;

-- Returns the milliseconds waited, or NULL when there is no room and the caller may not wait. It pins search_path
-- for the functions that it calls.
CREATE OR REPLACE FUNCTION pgslots._admit(queue text, timeout interval, weight integer, may_wait boolean,
                                          for_session boolean DEFAULT false)
RETURNS double precision LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller_timeout double precision;
    queue_id       integer;
    keys           bigint[];
    arrived        timestamptz;
    admission      text;
    unusual        boolean;
BEGIN
    -- plpgsql prepares each expression anew in every transaction, so the common call passes one test, not five.
    unusual := pgslots._refresh() AND (weight IS DISTINCT FROM 1 OR timeout IS NOT NULL
        OR concat(current_setting('pgslots.admission', true), current_setting('pgslots.suspended', true),
                  current_setting('pgslots.queue_timeout', true)) <> '');
    <<admit>>
    BEGIN
        IF unusual THEN
            IF weight IS DISTINCT FROM 1 THEN
                PERFORM pgslots._check_range('weight', weight, 1, 'Leave the weight out to take one slot.');
            END IF;
            IF timeout IS NOT NULL OR current_setting('pgslots.queue_timeout', true) <> '' THEN
                caller_timeout := pgslots._caller_timeout(timeout);
            END IF;
            IF current_setting('pgslots.admission', true) <> '' THEN
                EXIT admit WHEN pgslots._already_admitted(queue, weight);
            END IF;
        END IF;

        queue_id := CASE WHEN queue IS NOT NULL THEN pgslots._named_queue(queue)
                         WHEN pgslots._config() -> 'rules' <> '{}' OR pgslots._config() -> 'observed' <> '{}' THEN coalesce(
                             (pgslots._config() -> 'roles' -> to_regrole(quote_ident(current_user))::oid::text)::integer,
                             pgslots._inherited_queue()) END;
        IF queue_id IS NOT NULL THEN
            -- A line that is being let through after its limit was removed holds nobody up.
            keys := CASE WHEN NOT pgslots._config() -> 'rules' ? queue_id::text THEN '{}'
                         WHEN pgslots._nobody_waits(pgslots._key('gate', queue_id, 0)) THEN pgslots._take(queue_id, weight) END;
            IF keys IS NULL THEN
                IF weight > 1 THEN
                    PERFORM pgslots._check_weight_fits(queue_id, weight);
                END IF;
                EXIT admit WHEN NOT may_wait;
                arrived := clock_timestamp();
                keys := pgslots._wait(queue_id, weight, arrived, caller_timeout, for_session);
            END IF;
            IF pgslots._config() -> 'observed' <> '{}' AND keys = '{}' THEN
                keys := pgslots._observe(queue_id, weight);
            END IF;
            IF pgslots._config() -> 'rules' -> queue_id::text ? 'idle_timeout_ms' THEN
                PERFORM pgslots._apply_idle_timeout(queue_id);
            END IF;
        END IF;
        admission := set_config('pgslots.admission',
                                ARRAY[current_user::text, queue, queue_id::text, coalesce(keys, '{}')::text]::text, true);
    END;

    IF unusual THEN
        unusual := CASE WHEN current_setting('pgslots.suspended', true) <> '' THEN pgslots._restore_timeouts() END;
    END IF;
    IF arrived IS NOT NULL THEN
        RETURN date_part('epoch', clock_timestamp() - arrived) * 1000;
    END IF;
    RETURN CASE WHEN admission IS NOT NULL OR queue_id IS NULL THEN 0 END;
END
$$;

{{ define "slot_acquire" -}}
slot_acquire(queue text DEFAULT NULL, timeout interval DEFAULT NULL, weight integer DEFAULT 1)
RETURNS double precision LANGUAGE plpgsql AS $body$
{{- template "express" dict "timeout" "timeout" "admitted" "0::double precision" "otherwise" "pgslots._admit(queue, timeout, weight, true)" }}
$body$
{{- end }}
{{- define "slot_try_acquire" -}}
slot_try_acquire(queue text DEFAULT NULL, weight integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $body$
{{- template "express" dict "timeout" "NULL" "admitted" "true" "otherwise" "pgslots._admit(queue, NULL, weight, false) IS NOT NULL" }}
$body$
{{- end -}}

CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_acquire" }};
CREATE OR REPLACE FUNCTION pgslots.{{ template "slot_try_acquire" }};
