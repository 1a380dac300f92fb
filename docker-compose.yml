# PostgreSQL with pgslots installed in database "app", and the proxy on port 6432, for trying it out:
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

  proxy:
    build:
      context: .
      target: proxy
    command: [--listen, "0.0.0.0:6432", --upstream, "postgres:5432"]
    ports:
      - 127.0.0.1:${PROXY_PORT:-6432}:6432
    # Longer than the proxy's --shutdown-timeout.
    stop_grace_period: 40s
    depends_on:
      postgres:
        condition: service_healthy

volumes:
  data:
