-- Queues and their roles.
SELECT;
