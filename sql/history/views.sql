-- Reading the history. Everyone may, but a statement shows only to those who could have seen it in pgslots.tickets.

CREATE OR REPLACE VIEW pgslots.history_tickets AS
SELECT t.id, t.queue, t.key, t.pid, t.role, t.application_name, t.weight, t.state, t.since, t.until, t.holders,
       CASE WHEN pg_has_role('pg_read_all_stats', 'USAGE') OR pg_has_role(to_regrole(quote_ident(t.role)), 'USAGE') THEN t.query END AS query
FROM pgslots._history_ticket t;

CREATE OR REPLACE VIEW pgslots.history_levels AS
SELECT l.queue, l.since, l.seconds, l.active, l.effective_limit, l.waiting, l.longest_wait_ms FROM pgslots._history_level l;
