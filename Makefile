# GOTESTFLAGS=-race adds the race detector, which needs a C compiler.
GOTESTFLAGS ?=
GOTEST = scripts/with-postgres binaries go test -count=1 $(GOTESTFLAGS)

.PHONY: build demo test test-sql test-pgbouncer lint

build:
	go build -o bin/ ./cmd/pgslots

demo: build
	@scripts/with-postgres any bin/pgslots demo

test:
	$(GOTEST) ./...

# What depends on the server's version. PGSLOTS_PG_BIN picks the version.
test-sql:
	$(GOTEST) ./tests/slots ./tests/upkeep ./pgslots

# Needs pgbouncer.
test-pgbouncer:
	PGSLOTS_TEST_PGBOUNCER=1 $(GOTEST) ./pgslots

# Needs golangci-lint, and the plpgsql_check extension on the server.
lint:
	go vet -tags plpgsqlcheck ./...
	GOOS=windows go vet ./cmd/...
	golangci-lint run
	$(GOTEST) -tags plpgsqlcheck ./tests/plpgsql
