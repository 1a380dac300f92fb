# PostgreSQL with pgslots installed in database "app", for trying it out:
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

volumes:
  data:
