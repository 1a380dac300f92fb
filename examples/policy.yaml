# pgslots apply examples/policy.yaml --dry-run
# The roles must exist. Setting deadlock_timeout takes a superuser.
roles:
  web_production:
    connection_limit: 20
    active_limit: 20
    queue_timeout: none
    settings:
      statement_timeout: 0
      deadlock_timeout: 1s
      work_mem: 1MB
  management_reports:
    connection_limit: 50
    active_limit: 4
    queue_timeout: 5min
    settings:
      statement_timeout: 5min
      deadlock_timeout: 30s
      work_mem: 64MB
  power_users:
    connection_limit: 10
    active_limit: 2
    queue_timeout: none
    settings:
      statement_timeout: 0
      deadlock_timeout: 30s
      work_mem: 256MB
