# Prometheus alert rules for "pgslots metrics" or "pgslots monitor", the governor, the proxy and the Go collector. Adjust the times to your workload.
groups:
  - name: pgslots
    rules:
      - alert: PgslotsUnreadable
        expr: pgslots_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Database {{ $labels.database }} cannot be read. The exporter's log says why."
      - alert: PgslotsExporterDown
        # No exporter at all; a database that has lost its last one; or one that Prometheus still scrapes in vain.
        # The last two fire for a day. An exporter that is replaced, and so changes its labels, is none of these.
        expr: >-
          absent(pgslots_up)
          or (max_over_time(pgslots_up[1d]) unless on (database) pgslots_up)
          or (max_over_time(pgslots_up[1d]) and on (job, instance) up == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "pgslots metrics or pgslots monitor does not answer, so the other alerts cannot fire."
      - alert: PgslotsBlind
        expr: pgslots_sees_all_sessions == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Long waits, idle holders and bypassers of {{ $labels.database }} raise no alert. Grant pg_read_all_stats to the exporter's role."
      - alert: PgslotsNoHistory
        expr: pgslots_monitor_recording == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The history of {{ $labels.database }} is not being recorded. The monitor's page says why."
      - alert: PgslotsGovernorCannotCure
        expr: pgslots_governor_signal_healthy == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Signal {{ $labels.signal }} stays unhealthy although {{ $labels.queue }} is held back. Look for another cause."
      - alert: PgslotsOff
        expr: pgslots_enabled == 0 or pgslots_queue_paused == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Queuing is off, or a queue is paused, in {{ $labels.database }}. Run pgslots enable or pgslots resume."
      - alert: PgslotsLongWait
        expr: pgslots_queue_oldest_waiter_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "A waiter of {{ $labels.queue }} has waited five minutes. pgslots top shows who holds the slots."
      - alert: PgslotsLineNearlyFull
        expr: pgslots_queue_waiting / (pgslots_queue_max_waiting > 0) > 0.8
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }} is close to refusing newcomers."
      - alert: PgslotsIdleHolder
        expr: pgslots_queue_oldest_idle_seconds > 60 and pgslots_queue_waiting > 0
        labels: {severity: critical}
        annotations:
          summary: "An idle holder keeps others of {{ $labels.queue }} waiting. Run pgslots evict --idle 1min."
      - alert: PgslotsBypassers
        expr: max_over_time(pgslots_queue_bypassers[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Roles of {{ $labels.queue }} keep running with no slot. pgslots status lists them."
      - alert: PgslotsRefusals
        expr: >-
          rate(pgslots_waits_total{outcome=~"timeout|full"}[5m]) > 0
          or rate(pgslots_proxy_waits_total{outcome=~"timeout|full"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients keep being refused a slot ({{ $labels.outcome }})."
      - alert: PgslotsNoConsumer
        expr: pgslots_batch_backlog > 0 and pgslots_batch_consumers_alive == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Destination {{ $labels.destination }} has messages and no live consumer."
      - alert: PgslotsDeadConsumers
        expr: pgslots_batch_consumers_registered > pgslots_batch_consumers_alive
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.destination }} died without deregistering."
      - alert: PgslotsSmallBatches
        expr: >-
          pgslots_batch_backlog > 10 * pgslots_batch_max_messages
          and pgslots_batch_recent_mean_messages < 0.1 * pgslots_batch_max_messages
          and pgslots_batch_recent_mean_bytes < 0.1 * pgslots_batch_max_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Destination {{ $labels.destination }} has a long backlog, yet its batches are small."
      - alert: PgslotsDeadLetters
        expr: pgslots_batch_dead_letters > 0
        labels: {severity: warning}
        annotations:
          summary: "Destination {{ $labels.destination }} has dead letters. Run pgslots batch dead list."
      - alert: PgslotsDoctorFault
        expr: pgslots_doctor_level == 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Check {{ $labels.check }} has a fault. pgslots doctor names the cure."
