-- Reading the history. Everyone may, but a statement shows only to those who could have seen it in pgslots.tickets.

CREATE OR REPLACE VIEW pgslots.history_tickets AS
SELECT t.id, t.queue, t.key, t.pid, t.role, t.application_name, t.weight, t.state, t.since, t.until, t.holders,
       CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(to_regrole(quote_ident(t.role)), 'USAGE') THEN t.query END AS query
FROM pgslots._history_ticket t;

CREATE OR REPLACE VIEW pgslots.history_levels AS
SELECT l.queue, l.since, l.seconds, l.active, l.effective_limit, l.waiting, l.longest_wait_ms FROM pgslots._history_level l;

CREATE OR REPLACE VIEW pgslots.history_totals AS
SELECT t.queue, t.since, t.seconds, t.kind, CASE WHEN v.visible THEN t.name END AS name, CASE WHEN v.visible THEN t.shape END AS shape,
       t.held_ms, t.waited_ms, t.would_wait_ms, t.full_ms, t.refused, t.timed_out
FROM pgslots._history_total t, LATERAL (
    SELECT t.role IS NULL OR (SELECT pg_has_role('pg_read_all_stats', 'USAGE')) OR pg_has_role(to_regrole(quote_ident(t.role)), 'USAGE') AS visible) v;

CREATE OR REPLACE VIEW pgslots.history_events AS
SELECT e.at, e.queue, e.kind, e.message, e.role,
       CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(to_regrole(quote_ident(e.role)), 'USAGE') THEN e.query END AS query,
       CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') THEN e.in_the_way END AS in_the_way
FROM pgslots._history_event e;
