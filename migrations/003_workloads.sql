{{ template "003/locks.sql" . }}
{{ template "003/slots.sql" . }}
{{ template "003/batches.sql" . }}
{{ template "003/history.sql" . }}
