-- The batch queue. A logical subscriber is upgraded before its publisher, so this changes no row and drops no column, and
-- every new column has a default. The sweep brings old rows up to date.

-- A subscriber that is sent changes by the parent's name needs the segment to find a row.
{{- range list "" "_0" "_1" }}
ALTER TABLE pgslots._batch_message{{ . }} REPLICA IDENTITY FULL;
{{- end }}

-- Says which messages a claim took from one track and segment. Only a message with a receipt is ever removed.
CREATE TABLE pgslots._batch_receipt (
    batch_id       bigint NOT NULL,
    -- The sum of the hashes of the ids.
    checksum       bigint NOT NULL,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    era            integer NOT NULL,
    messages       integer NOT NULL,
    segment        smallint NOT NULL,
    xids           bigint[] NOT NULL,
    ids            bigint[] NOT NULL
) PARTITION BY LIST (segment);
ALTER TABLE pgslots._batch_receipt ALTER xids SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL;
{{ range list 0 1 }}
CREATE TABLE pgslots._batch_receipt_{{ . }} PARTITION OF pgslots._batch_receipt
    (PRIMARY KEY (batch_id, priority, era)) FOR VALUES IN ({{ . }});
{{- end }}
{{- range list "" "_0" "_1" }}
ALTER TABLE pgslots._batch_receipt{{ . }} REPLICA IDENTITY FULL;
{{- end }}

-- False where the cursor passed messages before there were receipts.
ALTER TABLE pgslots._batch_cursor ADD has_receipts boolean NOT NULL DEFAULT false;
CREATE INDEX _batch_cursor_without_receipts ON pgslots._batch_cursor (destination_id) WHERE NOT has_receipts;

-- At most one row. Logical replication copies rows and not sequences, so this tells a copy which ids are used.
CREATE TABLE pgslots._batch_last_id (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    message_id bigint NOT NULL
);
-- A variable: the era in which the sequences were last compared with the rows.
CREATE SEQUENCE pgslots._batch_checked_era MINVALUE -2147483648;

ALTER TABLE pgslots._batch_rotation ADD audited_at timestamptz NOT NULL DEFAULT now();

ALTER TABLE pgslots._batch_destination
    ADD ordered       boolean NOT NULL DEFAULT false,
    ADD max_in_flight integer NOT NULL DEFAULT -1 CHECK (max_in_flight = -1 OR max_in_flight > 0),
    ADD rate          double precision NOT NULL DEFAULT -1 CHECK (rate = -1 OR rate > 0),
    ADD dedup_window  interval NOT NULL DEFAULT '1 hour' CHECK (dedup_window > '0'),
    ADD paused        boolean NOT NULL DEFAULT false,
    -- Whether its notices and its tally have been kept. Schema version 2 kept neither.
    ADD adopted       boolean NOT NULL DEFAULT false;

-- Only schema version 2 wrote runs.
ALTER TABLE pgslots._batch_lease
    ADD by_receipt boolean NOT NULL DEFAULT false,
    -- Whether other batches may be waiting for this one to end.
    ADD in_the_way boolean NOT NULL DEFAULT false;

ALTER TABLE pgslots._batch_history
    -- Counts the destination's batches of new messages.
    ADD turn       bigint NOT NULL DEFAULT 0,
    -- When the destination's rate allows the next batch.
    ADD paid_until timestamptz;

-- An ordered destination keeps all its messages here. One is fresh until it first goes out.
ALTER TABLE pgslots._batch_retry ADD fresh boolean NOT NULL DEFAULT false, ADD failed_at timestamptz, ADD error text;
CREATE INDEX _batch_retry_line ON pgslots._batch_retry (destination_id, fresh, id) WHERE batch_id IS NULL;
CREATE INDEX _batch_retry_priority ON pgslots._batch_retry (destination_id, priority, id) WHERE batch_id IS NULL AND priority > 0;

-- Asks claims to look at a destination from a time on. Rows are inserted and deleted, so that nobody waits for one.
CREATE TABLE pgslots._batch_notice (
    id             uuid NOT NULL DEFAULT gen_random_uuid(),
    due_at         timestamptz NOT NULL,
    destination_id integer NOT NULL,
    urgent         boolean NOT NULL,
    name           text COLLATE "C" NOT NULL,
    PRIMARY KEY (destination_id, id)
);
CREATE INDEX _batch_notice_due ON pgslots._batch_notice (urgent, due_at);

-- The keys of a track's next messages, as one snapshot saw them.
CREATE TYPE pgslots._batch_front AS (
    track    pgslots._batch_cursor,
    seen     pg_snapshot,
    messages integer,
    bytes    bigint,
    oldest   timestamptz,
    checksum bigint,
    xids     bigint[],
    ids      bigint[],
    segments smallint[],
    -- Whether the next one was left behind for lack of bytes.
    cut      boolean
);

-- What a claim knows of a destination.
CREATE TYPE pgslots._batch_look AS (
    rules        pgslots._batch_destination,
    previous     pgslots._batch_history,
    -- Those with messages to read, in the order in which to read them.
    tracks       pgslots._batch_cursor[],
    urgent       boolean,
    -- When the first returned message is due, and whether it failed.
    retry_at     timestamptz,
    retry_failed boolean,
    notices      pgslots._batch_notice[],
    noticed_at   timestamptz,
    reason       text,
    wake_at      timestamptz,
    -- Of the first track, if judging took reading it.
    front        pgslots._batch_front
);

-- Changes to a backlog, whose sum is its size.
CREATE TABLE pgslots._batch_tally (
    id             uuid NOT NULL DEFAULT gen_random_uuid(),
    messages       bigint NOT NULL,
    destination_id integer NOT NULL,
    PRIMARY KEY (destination_id, id)
);

CREATE TABLE pgslots._batch_delayed (
    id             bigint PRIMARY KEY,
    not_before     timestamptz NOT NULL,
    destination_id integer NOT NULL,
    priority       integer NOT NULL,
    payload        text NOT NULL
);
CREATE INDEX _batch_delayed_due ON pgslots._batch_delayed (not_before, id);
CREATE INDEX _batch_delayed_destination ON pgslots._batch_delayed (destination_id, not_before, id);

CREATE TABLE pgslots._batch_key (
    sent_at        timestamptz NOT NULL,
    destination_id integer NOT NULL,
    digest         bytea NOT NULL,
    PRIMARY KEY (destination_id, digest)
);
CREATE INDEX _batch_key_age ON pgslots._batch_key (destination_id, sent_at);

-- The role is a name, so that a dump restores without it. The number follows a rename, on the server that gave it out.
CREATE TABLE pgslots._batch_grant (
    action       text NOT NULL,
    role         text NOT NULL,
    destinations text NOT NULL,
    role_oid     oid NOT NULL,
    server       bigint NOT NULL,
    PRIMARY KEY (action, role, destinations)
);

-- A vacuum that shortens a table takes the same lock as TRUNCATE, and so would end a dump on a standby too.
{{- range list "message_0" "message_1" "receipt_0" "receipt_1" "lease" "cursor" "retry" "dead" "consumer" "delayed" }}
ALTER TABLE pgslots._batch_{{ . }} SET (vacuum_truncate = off, toast.vacuum_truncate = off);
{{- end }}
{{- range list "destination" "history" "rotation" "last_id" "notice" "tally" "key" "grant" }}
ALTER TABLE pgslots._batch_{{ . }} SET (vacuum_truncate = off);
{{- end }}
