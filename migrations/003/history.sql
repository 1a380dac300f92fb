-- What "pgslots monitor" records. Every key has a random part, and there is no sequence, so rows from two monitors, from a
-- logical publisher or from a restore never collide. Readers merge the rows that describe the same thing.

-- A wait, or a hold that someone waited behind.
CREATE TABLE pgslots._history_ticket (
    id               bigint PRIMARY KEY,
    since            timestamptz NOT NULL,
    -- When it was last seen.
    until            timestamptz NOT NULL,
    pid              integer,
    weight           integer NOT NULL,
    -- 'active' for a hold. A wait is 'waiting' until it has 'ended' or was 'admitted'.
    state            text NOT NULL,
    queue            text NOT NULL,
    key              text,
    role             text,
    application_name text,
    query            text,
    -- The ids of the holds that a wait was behind, the longest first.
    holders          bigint[] NOT NULL
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
CREATE INDEX _history_ticket_since ON pgslots._history_ticket (since);

-- A queue's peaks during one step of that many seconds.
CREATE TABLE pgslots._history_level (
    since           timestamptz NOT NULL,
    recorder        bigint NOT NULL,
    longest_wait_ms bigint NOT NULL,
    seconds         integer NOT NULL,
    queue_id        integer NOT NULL,
    active          integer NOT NULL,
    -- The lowest in that step.
    effective_limit integer NOT NULL,
    waiting         integer NOT NULL,
    queue           text NOT NULL,
    PRIMARY KEY (seconds, since, queue_id, recorder)
) WITH (vacuum_truncate = off, toast.vacuum_truncate = off);
