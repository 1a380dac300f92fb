-- Behind the proxy, only statements that run for longer than this take a slot. 0 is none.
ALTER TABLE pgslots._queue ADD slower_than_ms integer NOT NULL DEFAULT 0 CHECK (slower_than_ms >= 0);
-- Its limit counts the holders of the queues of that name in all databases.
ALTER TABLE pgslots._queue ADD server_wide boolean NOT NULL DEFAULT false;

-- What a caller has of a queue: a place in line, or an admission. Times are in milliseconds since 1970.
CREATE TYPE pgslots._ticket AS (
    role       text,
    -- The queue that it named, if any.
    asked      text,
    queue_id   integer,
    key        text,
    -- Its locks. The last is its stamp.
    keys       bigint[],
    -- Whether the session owns them, and not the transaction.
    of_session boolean,
    -- The timeouts that end a silent session: as they were, and as they are while this ticket stands.
    usual_timeouts text[],
    our_timeouts   text[],

    -- The rest describes a wait.
    weight     integer,
    arrived    bigint,
    -- The caller's own timeout. As a float, extra_float_digits would round it in the note.
    timeout    numeric,
    seats      bigint[],
    -- Its place on the bench of its key, its queue and the parent, or 0 for none. NULL once it is admitted.
    places     bigint[],
    -- When it became the first in the line where it waits.
    first_since bigint,
    -- The cursor that owns a waiter's locks for its transaction.
    keeper     text,
    -- When it last heard the alarm, and whether that was for it.
    heard      bigint,
    accused    boolean,
    -- The idle timeout of its queue.
    idle_timeout_ms integer,
    -- What it claims as the first of its key.
    rank       integer
);

-- What the first in a line carries from one look to the next.
CREATE TYPE pgslots._look AS (
    -- 'room', 'stop', or NULL to look again.
    outcome  text,
    -- The slots that its key holds.
    held     bigint[],
    rank     integer,
    may_take boolean,
    -- The locks of its latest claim, and how many claims it has made.
    claim    bigint[],
    claims   integer,
    -- False for one of a crowd, which looks less often.
    keen     boolean,
    -- In a server-wide queue: how far back it is, what a read of the lock table takes, and when the next is due.
    distance   integer,
    read_ms    double precision,
    not_before bigint
);
