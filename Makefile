# GOTESTFLAGS=-race adds the race detector, which needs a C compiler.
GOTESTFLAGS ?=
# By default a program with the detector sleeps for a second as it exits.
export GORACE ?= atexit_sleep_ms=0
# The lint target vets everything once. Most tests wait for the server more than they compute, so four run at once.
GOTEST = scripts/with-postgres binaries go test -count=1 -vet=off -parallel 4 $(GOTESTFLAGS)

.PHONY: build dist demo test test-sql test-pgbouncer test-clients lint lint-go lint-sql check-model baseline bench chart soak fuzz

build:
	go build -o bin/ ./cmd/pgslots

# Needs dpkg-deb for Linux. VERSION is by default from git's tags.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
dist:
	packaging/build $(PLATFORMS)

demo: build
	@scripts/with-postgres any bin/pgslots demo

test:
	$(GOTEST) ./...

# What depends on the server's version. PGSLOTS_PG_BIN picks the version.
test-sql:
	$(GOTEST) ./tests/slots ./tests/batches
	$(GOTEST) -run 'WhoIsNoSuperuser|BusyService|EitherProtocol|Snapshot|Awkward' ./tests/upkeep ./tests/library ./tests/library/load ./pgslots/proxy

# Needs pgbouncer.
test-pgbouncer:
	PGSLOTS_TEST_PGBOUNCER=1 $(GOTEST) ./tests/library ./tests/library/load ./tests/library/batch
	PGSLOTS_TEST_PGBOUNCER=1 $(GOTEST) -run BehindAPooler ./tests/cli

# Needs promtool; /usr/bin/python3 or $PYTHON with psycopg, psycopg2, asyncpg, SQLAlchemy 1.4 and Django; python3 or
# $PYTHON_SQLALCHEMY2 with psycopg and SQLAlchemy 2; pgbouncer; goose; ruby with pg, Active Record and Action Pack; java with
# postgresql.jar, HikariCP.jar and slf4j in /usr/share/java or on $CLASSPATH; node with pg, knex, Prisma 7 and puppeteer-core in the
# folder $NODE_PATH; chromium; and firefox-esr.
test-clients:
	$(GOTEST) -tags clients ./tests/clients

lint: lint-go lint-sql

# Needs golangci-lint.
lint-go:
	go vet -tags plpgsqlcheck,clients ./...
	golangci-lint run
	cd tests/bench && golangci-lint run

# Needs the plpgsql_check extension on the server.
lint-sql:
	$(GOTEST) -tags plpgsqlcheck ./tests/plpgsql

# Needs spin and a C compiler.
check-model:
	scripts/check-model

# Records this commit's schema as released. The tests upgrade from every recorded one.
baseline: build
	bin/pgslots migrate --print >internal/harness/released/v$$(bin/pgslots version | sed 's/.*schema version //').sql

# BENCH picks benchmarks by name.
BENCH ?= .
bench:
	scripts/with-postgres binaries go test -C tests/bench -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 60m

chart:
	go run ./internal/chart <docs/performance.md >docs/performance.svg

# The soak ends when it has checked both counts. Each of its databases goes through ROUNDS rounds of faults.
SEED ?= 1
ROUNDS ?= 4
ADMISSIONS ?= 10000000
MESSAGES ?= 3000000
soak:
	$(GOTEST) -v -timeout 0 -run HistoryHolds ./tests/faults -seed $(SEED) -rounds $(ROUNDS) -admissions $(ADMISSIONS) -messages $(MESSAGES)

# FUZZTIME is for each target, and FUZZ picks targets by name. An input that fails is saved in its package's testdata.
# Left alone, Go spends up to a minute on shortening each input that it finds of interest.
FUZZTIME ?= 1m
FUZZ ?= .
fuzz:
	@grep -rHo --include='*_test.go' '^func Fuzz[[:alnum:]_]*' . | sed 's|/[^/]*:func | |' | sort | grep -e '$(FUZZ)' | { \
		while read -r package target; do \
			echo "$$package $$target"; \
			$(GOTEST) -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 200x $$package </dev/null || failed="$$failed $$target"; \
		done; \
		[ -z "$$failed" ] || { echo "Failed:$$failed"; exit 1; }; }
