# PostgreSQL with pgslots installed in database "app", the proxy on port 6432, and the monitor's page at
# http://localhost:9774 (any user name, password "postgres"), for trying it out:
#   docker compose up -d --wait
#   docker compose exec postgres pgslots status
services:
  postgres:
    build:
      context: .
      target: postgres
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-postgres}
      PGSLOTS_DSN: host=/var/run/postgresql user=postgres dbname=app
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP, which opens only once the installation is done.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres, --dbname=app]
      interval: 2s
      retries: 30

  pgslots:
    build:
      context: .
      target: pgslots
    command: [serve, /etc/pgslots/serve.yaml]
    environment:
      PGSLOTS_DSN: host=postgres user=postgres dbname=app
      PGPASSWORD: ${POSTGRES_PASSWORD:-postgres}
      PGSLOTS_MONITOR_PASSWORD: ${MONITOR_PASSWORD:-${POSTGRES_PASSWORD:-postgres}}
    volumes:
      # The folder, since an editor replaces the file. After an edit: docker compose kill --signal HUP pgslots
      - ./examples:/etc/pgslots:ro
    ports:
      - 127.0.0.1:${PROXY_PORT:-6432}:6432
      - 127.0.0.1:${MONITOR_PORT:-9774}:9774
    # Longer than the proxy's shutdown_timeout.
    stop_grace_period: 40s
    depends_on:
      postgres:
        condition: service_healthy

volumes:
  data:
