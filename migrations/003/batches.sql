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

-- A vacuum that shortens a table takes the same lock as TRUNCATE, and so would end a dump on a standby too.
{{- range list "message_0" "message_1" "receipt_0" "receipt_1" "lease" "cursor" "retry" "dead" "consumer" }}
ALTER TABLE pgslots._batch_{{ . }} SET (vacuum_truncate = off, toast.vacuum_truncate = off);
{{- end }}
{{- range list "destination" "history" "rotation" "last_id" }}
ALTER TABLE pgslots._batch_{{ . }} SET (vacuum_truncate = off);
{{- end }}
