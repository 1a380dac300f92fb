# pgslots serve examples/serve.yaml
# docker-compose.yml runs this file. It listens on every address, as a container must; elsewhere, use 127.0.0.1 or add TLS.
roles:
  # The role must exist.
  # app: {active_limit: 4, slower_than: 50ms, max_waiting: 20}
serve:
  proxy: {listen: "0.0.0.0:6432"}
  monitor: {listen: "0.0.0.0:9774"}
  guard: {after: 1s}
  govern:
    # app: {latency: 10ms, from_proxy: true}
