-- The tables are the truth. _published() and _enabled() are copies of them in the catalog, which a waiter can read whatever
-- its snapshot and without a table lock.
--
-- Both are immutable so that the planner folds them into each expression that calls them; replacing them discards those
-- plans. Call them directly, and pass the result on: a plan does not depend on what an inlined or folded function calls.

-- A backend takes in others' catalog changes only when it starts a transaction or newly locks a relation. This
-- locks one and lets it go again, with no subtransaction. It always returns true.
CREATE OR REPLACE FUNCTION pgslots._refresh() RETURNS boolean
LANGUAGE sql VOLATILE
RETURN pg_indexes_size('pgslots._refresh_target'::regclass) IS NOT NULL;

-- Differs after a restore or pg_upgrade, when the copy's role numbers, or its rows, may no longer be the tables'.
CREATE OR REPLACE FUNCTION pgslots._origin() RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.concat((pg_catalog.pg_control_system()).system_identifier, '/', 'pgslots._queue'::pg_catalog.regclass::pg_catalog.oid)
$$;

-- Every entry, and a version that differs whenever they do.
CREATE OR REPLACE FUNCTION pgslots._read_entries() RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_nestloop = off AS $$
DECLARE
    entries jsonb;
BEGIN
    -- A restore creates triggers after it has loaded the rows. An earlier caller would cache half of them.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'pgslots._queue_role'::regclass AND tgname = 'publish') THEN
        RAISE EXCEPTION 'pgslots is not completely restored'
            USING ERRCODE = '55000', HINT = 'Wait for the restore to end, or run "pgslots migrate".';
    END IF;
    SELECT jsonb_object_agg(e.name, e.entry) INTO entries FROM pgslots._entries() e;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    -- Rolling back drops the table locks that the caller would otherwise keep.
    RETURN entries || jsonb_build_object('version', hashtextextended(entries::text, 0)::text);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_enabled() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    enabled boolean;
BEGIN
    SELECT s.enabled INTO enabled FROM pgslots._settings s;
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN coalesce(enabled, true);
END
$$;

-- Until they are published these read the tables, so that rows restored with triggers off are seen too.
CREATE OR REPLACE FUNCTION pgslots._published() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN pgslots._read_entries(); END';

CREATE OR REPLACE FUNCTION pgslots._enabled() RETURNS boolean
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN pgslots._read_enabled(); END';

-- With many queues the entries are spread over these, so that a session loads only the few that it needs. With 1,000 queues, its
-- first acquire would otherwise take three and a half times the instructions.
{{- range until 32 }}
CREATE OR REPLACE FUNCTION pgslots._shard_{{ . }}() RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN NULL; END';
{{- end }}

CREATE OR REPLACE FUNCTION pgslots._shard_of(name text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '_shard_' || (hashtext(name COLLATE "C") & 31)::text;

CREATE OR REPLACE FUNCTION pgslots._entry_in_shard(name text) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry jsonb;
BEGIN
    -- So that no entry is older than the one that led to it.
    IF pgslots._refresh() THEN
        EXECUTE format('SELECT pgslots.%I() -> $1', pgslots._shard_of(name)) INTO entry USING name;
    END IF;
    RETURN entry;
END
$$;

-- config is _published().
CREATE OR REPLACE FUNCTION pgslots._entry(config jsonb, name text) RETURNS jsonb
LANGUAGE sql STABLE
RETURN CASE WHEN config ? 'sharded' THEN pgslots._entry_in_shard(name) ELSE config -> name END;

CREATE OR REPLACE FUNCTION pgslots._version(config jsonb, enabled boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN enabled THEN config ->> 'version' ELSE 'off' END;

-- The search_path that the current role gets when it logs in, which no caller can have changed.
CREATE OR REPLACE FUNCTION pgslots._login_search_path() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(
        (SELECT substr(c, length('search_path=') + 1) FROM pg_db_role_setting s, unnest(s.setconfig) c
         WHERE s.setrole IN (to_regrole(quote_ident(current_user)), 0) AND s.setdatabase IN (pgslots._database_oid(), 0)
           AND starts_with(c, 'search_path=')
         ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1),
        -- One who may act as this role anyway can be trusted with the path that the session began with.
        (SELECT CASE WHEN pg_has_role(session_user, current_user, 'MEMBER') THEN s.reset_val ELSE s.boot_val END
         FROM pg_settings s WHERE s.name = 'search_path'));
END
$$;

-- Gives one of the functions above a new body. That is DDL, so it fires the database's event triggers.
CREATE OR REPLACE FUNCTION pgslots._define(function_name text, body text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    existing  pg_proc;
    triggers  text := (SELECT string_agg(quote_ident(t.evtname), ', ' ORDER BY t.evtname) FROM pg_event_trigger t WHERE t.evtenabled <> 'D');
    statement text;
BEGIN
    SELECT * INTO existing FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND p.proname = function_name;
    IF existing.prosrc = body THEN
        RETURN;
    END IF;
    statement := format('CREATE OR REPLACE FUNCTION pgslots.%I() RETURNS %s LANGUAGE plpgsql IMMUTABLE '
                        'SET search_path = pg_catalog, pg_temp AS %L', function_name, existing.prorettype::regtype, body);
    -- An audit trigger may name its table with no schema, as it could for any other DDL of the owner's.
    IF triggers IS NOT NULL THEN
        PERFORM set_config('search_path', 'pg_catalog, ' || pgslots._login_search_path() || ', pg_temp', true);
    END IF;
    EXECUTE statement;
EXCEPTION
    WHEN transaction_rollback OR lock_not_available THEN
        RAISE;
    WHEN OTHERS THEN
        IF triggers IS NULL THEN
            RAISE;
        END IF;
        RAISE EXCEPTION 'an event trigger stopped pgslots from changing its limits: %', SQLERRM
            USING ERRCODE = '09000', DETAIL = pg_catalog.format('A change replaces a function, as role "%s".', current_user),
                  HINT = pg_catalog.format('Mend the event trigger (this database has %s), or turn it off with ALTER EVENT TRIGGER ... DISABLE.', triggers);
END
$$;

-- The body of a function that gives a constant in this database, and reads the tables in a copy of it.
CREATE OR REPLACE FUNCTION pgslots._constant_body(constant text, type text, reader text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format('BEGIN %sRETURN pgslots.%I(); END', CASE WHEN constant IS NOT NULL THEN
        format('IF pgslots._origin() = %L THEN RETURN %L::%s; END IF; ', pgslots._origin(), constant, type) END, reader);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._publish() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    config jsonb;
BEGIN
    -- "pgslots apply" publishes with its last change only, since each costs as much as there are queues.
    IF current_setting('pgslots.more_changes', true) = 'on' THEN
        RETURN;
    END IF;
    PERFORM pgslots._check_queue_count(), pgslots._check_server_wide();
    IF EXISTS (SELECT FROM pgslots._ledger) OR EXISTS (SELECT FROM pgslots._queue) THEN
        config := pgslots._read_entries();
        -- Only the first time in this database, since the switch must not wait for a change.
        PERFORM pgslots._publish_switch() FROM pg_proc p WHERE p.oid = 'pgslots._enabled'::regproc AND strpos(p.prosrc, pgslots._origin()) = 0;
    END IF;
    IF pg_column_size(config) > 32768 THEN
        PERFORM pgslots._define(s.shard, format('BEGIN RETURN %L::jsonb; END', s.entries))
        FROM (SELECT pgslots._shard_of(e.key) AS shard, jsonb_object_agg(e.key, e.value) AS entries
              FROM jsonb_each(config) e GROUP BY 1) s;
        -- A shard that has lost its last entry must not keep it.
        PERFORM pgslots._define(s.shard, 'BEGIN RETURN NULL; END')
        FROM (SELECT p.proname::text AS shard FROM pg_proc p WHERE p.pronamespace = 'pgslots'::regnamespace AND p.proname ~ '^_shard_[0-9]+$'
              EXCEPT SELECT pgslots._shard_of(name) FROM jsonb_object_keys(config) name) s;
        config := jsonb_strip_nulls(jsonb_build_object('sharded', true, 'version', config -> 'version', 'bound', config -> 'bound',
                                                       'server_wide', config -> 'server_wide'));
    END IF;
    PERFORM pgslots._define('_published', pgslots._constant_body(config::text, 'jsonb', '_read_entries'));
    PERFORM set_config('pgslots.changing', '', true);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._publish_switch() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOCK TABLE pgslots._settings IN EXCLUSIVE MODE;
    PERFORM pgslots._define('_enabled', pgslots._constant_body(
        coalesce((SELECT s.enabled FROM pgslots._settings s), (SELECT true FROM pgslots._queue LIMIT 1))::text, 'boolean', '_read_enabled'));
END
$$;

-- Covers rows that arrive around the functions, as in a data-only restore.
CREATE OR REPLACE FUNCTION pgslots._publish_after_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_TABLE_NAME = '_settings' THEN
        PERFORM pgslots._publish_switch();
    ELSIF current_setting('pgslots.changing', true) IS DISTINCT FROM 'on' THEN
        LOCK TABLE pgslots._ledger IN EXCLUSIVE MODE;
        PERFORM pgslots._publish();
    END IF;
    RETURN NULL;
END
$$;

{{ range list "_settings" "_queue" "_queue_role" -}}
CREATE OR REPLACE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON pgslots.{{ . }}
    FOR EACH STATEMENT EXECUTE FUNCTION pgslots._publish_after_write();
{{ end }}
