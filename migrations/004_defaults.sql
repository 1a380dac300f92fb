{{ template "004/waiters.sql" . }}
{{ template "003/locks.sql" . }}
{{ template "004/slots.sql" . }}
{{ template "004/batches.sql" . }}
{{ template "004/history.sql" . }}
