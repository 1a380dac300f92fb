-- Advisory lock keys: making them, probing them, and reading them back. README.md says what each kind means.

CREATE OR REPLACE FUNCTION pgslots._kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN '[0:15]={spelling,gate,slot,limit,seat,weight,arrived,admitted,lane,consumer,destination,observed,signal,bench,place,install}'::text[];

-- 16 bits of 0x7073, 4 of kind, 28 of line and 16 of number. A kind that belongs to no line has all 44 for its number.
CREATE OR REPLACE FUNCTION pgslots._key(kind text, queue_id integer, number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN x'7073000000000000'::bigint + (array_position(pgslots._kinds(), kind)::bigint << 44) + number + queue_id * 65536::bigint;

-- The slot or seat that a session tries at that turn. Sessions start in different places, so that a half-full line takes
-- about two tries. first is the key of number 1.
CREATE OR REPLACE FUNCTION pgslots._nth_try(first bigint, count integer, turn integer) RETURNS bigint
LANGUAGE sql STABLE
RETURN first + (pg_backend_pid() * 7919::bigint + turn) % count;

-- Takes the first of them that is free, or gives NULL after that many tries.
CREATE OR REPLACE FUNCTION pgslots._take_any(first bigint, count integer, tries integer) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    FOR turn IN 1 .. tries LOOP
        IF pg_catalog.pg_try_advisory_xact_lock(pgslots._nth_try(first, count, turn)) THEN
            RETURN pgslots._nth_try(first, count, turn);
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._kind_of(key bigint) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN key >> 48 = x'7073'::integer THEN (pgslots._kinds())[(key >> 44) & 15] END;

CREATE OR REPLACE FUNCTION pgslots._line_of(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN ((key >> 16) & x'fffffff'::bigint)::integer;

CREATE OR REPLACE FUNCTION pgslots._number_of(key bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (key & x'ffff'::bigint)::integer;

CREATE OR REPLACE FUNCTION pgslots._long_number_of(key bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN key & x'fffffffffff'::bigint;

-- Queues have the lower half of the ids, and keys the upper.
CREATE OR REPLACE FUNCTION pgslots._line_of_key(queue_id integer, key text) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (x'8000000'::bigint | (hashtextextended(key COLLATE "C", queue_id) & x'7ffffff'::bigint))::integer;

CREATE OR REPLACE FUNCTION pgslots._is_line_of_key(line_id integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN line_id >= x'8000000'::integer;

CREATE OR REPLACE FUNCTION pgslots._now() RETURNS bigint
LANGUAGE sql VOLATILE
RETURN (date_part('epoch', clock_timestamp()) * 1000::float8)::bigint;

-- A key that carries the time, which an acquire has nowhere else to write.
CREATE OR REPLACE FUNCTION pgslots._stamp(kind text) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._key(kind, 0, 0) + pgslots._now();

-- A key that says something of a subject. Two that collide cause no more than a needless look.
CREATE OR REPLACE FUNCTION pgslots._signal(subject bigint, what bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._key('signal', 0, pgslots._long_number_of(hashint8extended(subject, what)));

CREATE OR REPLACE FUNCTION pgslots._proxied_mark() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN pgslots._signal(0, 3);

-- The first 25 bytes of a user's key, five to a lock, each after 4 bits that number it.
CREATE OR REPLACE FUNCTION pgslots._spell(key text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    digits text := left(encode(convert_to(left(key, 25), getdatabaseencoding()), 'hex'), 50);
    keys   bigint[];
BEGIN
    FOR piece IN 0 .. (length(digits) + 9) / 10 - 1 LOOP
        keys := keys || pgslots._key('spelling', 0, ('x' || piece || substr(digits, piece * 10 + 1, 10))::bit(44)::bigint);
    END LOOP;
    RETURN keys;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._read_spelling(keys bigint[]) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    bytes bytea := (SELECT rtrim(string_agg(substr(int8send(k), 4), '' ORDER BY k), decode('00', 'hex')) FROM (SELECT DISTINCT unnest(keys) k) s);
BEGIN
    -- The last character may be cut short.
    FOR whole IN REVERSE length(bytes) .. 1 LOOP
        BEGIN
            RETURN convert_from(substr(bytes, 1, whole), getdatabaseencoding());
        EXCEPTION WHEN character_not_in_repertoire THEN
            NULL;
        END;
    END LOOP;
    RETURN '';
END
$$;

-- Probes lock and unlock in one expression, so that no cancel can fall between the two. A session's own lock probes as free.
-- Pass a long or volatile expression in a variable, or the probe is not inlined, and is planned anew in every transaction.
CREATE OR REPLACE FUNCTION pgslots._nobody_holds(key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock(key) THEN pg_advisory_unlock(key) ELSE false END;

-- Whether nobody holds or wants the key exclusively. Two such probes do not notice each other.
CREATE OR REPLACE FUNCTION pgslots._nobody_excludes(key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock_shared(key) THEN pg_advisory_unlock_shared(key) ELSE false END;

-- Whether so many of those slots or seats are free. It takes none.
CREATE OR REPLACE FUNCTION pgslots._are_free(first bigint, count integer, wanted integer) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    FOR turn IN 1 .. count LOOP
        wanted := wanted - pgslots._nobody_holds(pgslots._nth_try(first, count, turn))::integer;
        EXIT WHEN wanted = 0;
    END LOOP;
    RETURN wanted = 0;
END
$$;

-- Always true.
CREATE OR REPLACE FUNCTION pgslots._lock_shared(keys bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    key bigint;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        EXIT WHEN pg_advisory_xact_lock_shared(key) IS NULL;
    END LOOP;
    RETURN true;
END
$$;

-- Says whether the session had them all. It hides the warning for one that it had not.
CREATE OR REPLACE FUNCTION pgslots._unlock_for_session(keys bigint[]) RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    key bigint;
    had boolean := true;
BEGIN
    FOREACH key IN ARRAY keys LOOP
        had := pg_advisory_unlock_shared(key) AND had;
    END LOOP;
    RETURN had;
END
$$;

CREATE OR REPLACE FUNCTION pgslots._lock_within(key bigint, exclusive boolean, milliseconds integer) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN (milliseconds IS NULL OR set_config('lock_timeout', milliseconds::text, true) IS NOT NULL)
   AND CASE WHEN exclusive THEN pg_advisory_xact_lock(key) ELSE pg_advisory_xact_lock_shared(key) END IS NOT NULL;

-- The milliseconds until then, or NULL for never. It errs on the late side, since _now() is rounded.
CREATE OR REPLACE FUNCTION pgslots._time_until(deadline double precision) RETURNS integer
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN least(greatest(deadline - pgslots._now() + 1, 1), 2e9)::integer;
END
$$;

-- Blocks until it has the key, or fails with lock_not_available after that many milliseconds. Hundreds of waiters that each ran
-- the deadlock detector would stall the server, so this runs as the owner, only to raise deadlock_timeout meanwhile.
-- It says whether it could, also for a NULL key, which takes no lock. Supabase allows that with SET, and not with set_config().
CREATE OR REPLACE FUNCTION pgslots._await(key bigint, exclusive boolean, milliseconds integer) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
DECLARE
    usual text := current_setting('deadlock_timeout');
BEGIN
    SET LOCAL deadlock_timeout = '24d';
    PERFORM pgslots._lock_within(key, exclusive, milliseconds);
    EXECUTE format('SET LOCAL deadlock_timeout = %L', usual);
    RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
    PERFORM pgslots._lock_within(key, exclusive, milliseconds);
    RETURN false;
END
$$;

-- Immutable so that it is read once a plan; a session never changes its database.
CREATE OR REPLACE FUNCTION pgslots._database_oid() RETURNS oid
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here oid;
BEGIN
    SELECT d.oid INTO here FROM pg_database d WHERE d.datname = current_database();
    RAISE SQLSTATE 'PS000';
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    RETURN here; -- The rollback has dropped the catalog lock.
END
$$;

-- The whole lock table, with the key of each advisory lock that is one bigint in this database. Reading it costs as much
-- as the server has locks. The body is a string, because one that named pg_lock_status()'s columns could stop pg_upgrade.
-- prepared tells prepared transactions apart. A session's virtualtransaction is no use, as it can change during the read.
CREATE OR REPLACE FUNCTION pgslots._locks()
RETURNS TABLE (pid integer, prepared text, locktype text, relation oid, transactionid xid, mode text, granted boolean,
               waitstart timestamptz, key bigint)
LANGUAGE sql STABLE AS $$
    SELECT l.pid, CASE WHEN l.pid IS NULL THEN l.virtualtransaction END,
           l.locktype, l.relation, l.transactionid, l.mode, l.granted, l.waitstart,
           CASE WHEN l.objsubid = 1 AND l.locktype = 'advisory' AND l.database = pgslots._database_oid()
                THEN (l.classid::bigint << 32) + l.objid::bigint END
    FROM pg_catalog.pg_lock_status() l
$$;
