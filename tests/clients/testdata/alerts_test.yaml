# For promtool: each rule fires on the series that is wrong, and not on the one that is fine.
rule_files: [../../../examples/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pgslots_up{is="wrong"}', values: 0+0x40}
      - {series: 'pgslots_up{is="fine"}', values: 1+0x40}
      - {series: 'pgslots_up{is="wrong",database="dead"}', values: 1+0x10}
      - {series: 'pgslots_sees_all_sessions{is="wrong"}', values: 0+0x40}
      - {series: 'pgslots_sees_all_sessions{is="fine"}', values: 1+0x40}
      - {series: 'pgslots_monitor_recording{is="wrong"}', values: 0+0x40}
      - {series: 'pgslots_monitor_recording{is="fine"}', values: 1+0x40}
      - {series: 'pgslots_governor_signal_healthy{is="wrong"}', values: 0+0x40}
      - {series: 'pgslots_governor_signal_healthy{is="fine"}', values: 1+0x37 0 1}
      - {series: 'pgslots_enabled{is="fine"}', values: 1+0x40}
      - {series: 'pgslots_queue_paused{is="wrong"}', values: 1+0x40}
      - {series: 'pgslots_queue_oldest_waiter_seconds{is="wrong"}', values: 301+0x40}
      - {series: 'pgslots_queue_oldest_waiter_seconds{is="fine"}', values: 20+0x40}
      - {series: 'pgslots_queue_waiting{is="wrong"}', values: 9+0x40}
      - {series: 'pgslots_queue_max_waiting{is="wrong"}', values: 10+0x40}
      - {series: 'pgslots_queue_waiting{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_queue_max_waiting{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_queue_oldest_idle_seconds{is="wrong"}', values: 61+0x40}
      - {series: 'pgslots_queue_oldest_idle_seconds{is="fine"}', values: 61+0x40}
      - {series: 'pgslots_queue_bypassers{is="wrong"}', values: 1+0x40}
      - {series: 'pgslots_queue_bypassers{is="fine"}', values: 0+0x37 1 0}
      - {series: 'pgslots_proxy_waits_total{is="wrong",outcome="full"}', values: 0+1x40}
      - {series: 'pgslots_waits_total{is="fine",outcome="admitted"}', values: 0+1x40}
      - {series: 'pgslots_batch_backlog{is="wrong"}', values: 9000+0x40}
      - {series: 'pgslots_batch_backlog{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_batch_consumers_alive{is="wrong"}', values: 0+0x40}
      - {series: 'pgslots_batch_consumers_alive{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_batch_consumers_registered{is="wrong"}', values: 150+0x40}
      - {series: 'pgslots_batch_consumers_registered{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_batch_max_messages{is="wrong"}', values: 500+0x40}
      - {series: 'pgslots_batch_recent_mean_messages{is="wrong"}', values: 2+0x40}
      - {series: 'pgslots_batch_max_bytes{is="wrong"}', values: 100000+0x40}
      - {series: 'pgslots_batch_recent_mean_bytes{is="wrong"}', values: 400+0x40}
      - {series: 'pgslots_batch_dead_letters{is="wrong"}', values: 1+0x40}
      - {series: 'pgslots_batch_dead_letters{is="fine"}', values: 0+0x40}
      - {series: 'pgslots_doctor_level{is="wrong"}', values: 2+0x40}
      - {series: 'pgslots_doctor_level{is="fine"}', values: 1+0x40}
    promql_expr_test:
      - expr: count by (is) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples: [{labels: '{is="wrong"}', value: 16}]
  # An exporter that has never answered.
  - promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="PgslotsExporterDown"}', value: 1}]
  # A rollout replaces an exporter. Another, for a database of the same name, dies but stays a target.
  - interval: 1m
    input_series:
      - {series: 'pgslots_up{database="app",job="eu",instance="old",pod="a"}', values: 1+0x10 stale}
      - {series: 'up{job="eu",instance="old",pod="a"}', values: 1+0x10 0 stale}
      - {series: 'pgslots_up{database="app",job="eu",instance="new",pod="b"}', values: _x10 1+0x30}
      - {series: 'up{job="eu",instance="new",pod="b"}', values: _x10 1+0x30}
      - {series: 'pgslots_up{database="app",job="us",instance="dead"}', values: 1+0x10 stale}
      - {series: 'up{job="us",instance="dead"}', values: 1+0x10 0+0x30}
      - {series: 'up{job="node",instance="unrelated"}', values: 0+0x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples: [{labels: '{alertname="PgslotsExporterDown",instance="dead"}', value: 1}]
