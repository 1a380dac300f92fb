{{- /* The batch queue's public functions run as the owner. Its tables swing between empty and huge, faster than
statistics follow, so its plans are pinned to the indexes. Inner functions run beneath them, and inherit those settings. */ -}}
{{ define "batch_plans" -}}
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
{{- end -}}
{{ define "batch_entry" -}}
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
{{ template "batch_plans" }}
{{- end -}}

-- current_user is the owner in here.
CREATE OR REPLACE FUNCTION pgslots._batch_caller() RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none'), session_user::text);

CREATE OR REPLACE FUNCTION pgslots._batch_require(holds boolean, what text, expected text) RETURNS void
STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF NOT holds THEN
        RAISE EXCEPTION '% must be %', what, expected USING ERRCODE = '22023', HINT = format('Give another value for %s.', what);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_find(destination text) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
DECLARE
    rules pgslots._batch_destination;
BEGIN
    SELECT * INTO rules FROM pgslots._batch_destination d WHERE d.name = destination COLLATE "C" AND NOT d.dropped;
    IF NOT FOUND THEN
        PERFORM pgslots._check_given('destination', destination);
        RAISE EXCEPTION 'destination "%" does not exist', destination USING ERRCODE = '42704',
            HINT = 'Names are exact. Create it with pgslots.batch_set_destination(), or "pgslots batch set".';
    END IF;
    RETURN rules;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_rules(destination integer) RETURNS pgslots._batch_destination
STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT d FROM pgslots._batch_destination d WHERE d.id = destination);
END
$$;

-- Under an older snapshot, two claims could each take the same messages.
CREATE OR REPLACE FUNCTION pgslots._batch_check_isolation() RETURNS void STABLE LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE EXCEPTION 'claims and sweeps need READ COMMITTED, and this transaction is %', upper(current_setting('transaction_isolation'))
            USING ERRCODE = '25000', HINT = 'Claim in a transaction of its own: BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
END
$$;
