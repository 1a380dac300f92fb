-- For calls that waited for the upgrade from version 2. They carry on in their old code, which calls these by name.
-- Nothing else does.

-- Such a claim finds nothing, and such a sweep moves nothing. The next ones run today's code.
CREATE OR REPLACE FUNCTION pgslots._batch_choose(accepted text[], OUT chosen integer, OUT why text, OUT is_urgent boolean)
LANGUAGE sql BEGIN ATOMIC SELECT NULL::integer, NULL::text, false; END;

CREATE OR REPLACE FUNCTION pgslots._batch_move_stragglers(old integer, forced boolean) RETURNS bigint LANGUAGE sql RETURN 0;

-- The old code goes on to return the messages without a word to the claims.
CREATE OR REPLACE FUNCTION pgslots._batch_copy_runs(ended pgslots._batch_lease) RETURNS void {{ template "batch_inner" }} AS $$
BEGIN
    PERFORM pgslots._batch_copy_out(ended, NULL), pgslots._batch_came_back(ended.destination_id, ended.messages, NULL);
END
$$;

CREATE OR REPLACE FUNCTION pgslots._batch_hand_back(batch bigint, due timestamptz) RETURNS void {{ template "batch_inner" }} AS $$
BEGIN
    UPDATE pgslots._batch_retry r SET batch_id = NULL, due_at = due WHERE r.batch_id = batch;
END
$$;
