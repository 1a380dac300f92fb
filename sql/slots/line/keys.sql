-- Advisory lock keys. README.md has the layout and what each kind of lock means.

CREATE OR REPLACE FUNCTION pgslots._kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN '{gate,slot,limit,seat,weight,arrived,admitted,lane,consumer,destination,observed,trace}'::text[];

CREATE OR REPLACE FUNCTION pgslots._key(kind text, queue_id integer, number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN x'7073000000000000'::bigint
    + (array_position(pgslots._kinds(), kind)::bigint << 44) + (queue_id::bigint << 16) + number;

-- A key that carries the time, which an acquire has nowhere else to write.
CREATE OR REPLACE FUNCTION pgslots._stamp(kind text) RETURNS bigint
LANGUAGE sql VOLATILE
RETURN pgslots._key(kind, 0, (date_part('epoch', clock_timestamp()) * 1000)::bigint);

-- Probes lock and unlock in one expression, so that no cancel can fall between the two.
CREATE OR REPLACE FUNCTION pgslots._nobody_holds(key bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock(key) THEN pg_advisory_unlock(key) ELSE false END;

-- Shared, so that two newcomers do not take each other for a line.
CREATE OR REPLACE FUNCTION pgslots._nobody_waits(gate bigint) RETURNS boolean
LANGUAGE sql VOLATILE
RETURN CASE WHEN pg_try_advisory_lock_shared(gate) THEN pg_advisory_unlock_shared(gate) ELSE false END;
