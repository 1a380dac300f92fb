-- A keeper is a cursor that owns locks. A transaction's lock cannot be released, only rolled back, and a session's would
-- leak when a cancel landed badly. But locks taken while a cursor runs belong to the cursor: they outlive the
-- subtransaction that fetched from it, pass to the transaction when it is closed, and go at once if it fails.
-- The manual does not promise this, so install/verify.sql refuses a server where it is not so.

CREATE OR REPLACE FUNCTION pgslots._undo() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'PS000';
END
$$;

-- Call it outside the subtransaction that the locks must outlive.
CREATE OR REPLACE FUNCTION pgslots._new_keeper() RETURNS refcursor
LANGUAGE plpgsql AS $$
DECLARE
    keeper refcursor;
BEGIN
    OPEN keeper NO SCROLL FOR VALUES (pgslots._lock_shared(current_setting('pgslots._keys')::bigint[])), (pgslots._undo());
    RETURN keeper;
END
$$;

-- Names the keys that the next MOVE of a new keeper will lock, shared, in its name.
CREATE OR REPLACE FUNCTION pgslots._set_keys(keys bigint[]) RETURNS text
LANGUAGE sql VOLATILE
RETURN set_config('pgslots._keys', keys::text, true);

-- Releases what a keeper has kept, and closes it.
CREATE OR REPLACE FUNCTION pgslots._dismiss(keeper refcursor) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
BEGIN
    MOVE keeper;
    RETURN false;
EXCEPTION WHEN SQLSTATE 'PS000' THEN
    CLOSE keeper;
    RETURN true;
END
$$;
