// Package harness is what this project's tests share: a real server, a database for each test, and sessions that
// are ordered by what the server shows.
package harness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// Patience is how long a test waits for something that should happen at once.
const Patience = 30 * time.Second

// Server is the server of the running test binary.
var Server *pgtest.Server

// AsInProduction gives up the shortcuts of localpg.Quick, for other drivers and for benchmarks. Set it before Main.
var AsInProduction bool

// T is what testing.T and rapid.T have in common.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
	Errorf(format string, args ...any)
	Cleanup(func())
}

// Main runs a package's tests on a server, and then the checks. Without a server the tests fail.
func Main(m *testing.M, checks ...func() error) {
	localpg.Quick = !AsInProduction
	if Awkward {
		localpg.Settings = append(localpg.Settings, AwkwardSettings...)
	}
	err := watchRaces()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	if Server, err = pgtest.Start(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "these tests need PostgreSQL:", err)
		os.Exit(1)
	}
	code := m.Run()
	for _, check := range append([]func() error{dropTemplates, Server.Close, noRaceReported}, checks...) {
		if err := check(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

// Check ends the test on an error.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("unexpected error: %v", err)
	}
}

// Equal fails the test unless got is want.
func Equal[V comparable](t T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// ErrorIs fails the test unless err matches all the kinds.
func ErrorIs(t T, err error, kinds ...error) {
	t.Helper()
	for _, kind := range kinds {
		if !errors.Is(err, kind) {
			t.Fatalf("got %v, want %v", err, kind)
		}
	}
}

// NoGoroutineLeft is a check for Main.
func NoGoroutineLeft() error {
	// A closed pool's health check sleeps out its last half second.
	return goleak.Find(goleak.IgnoreAnyFunction("github.com/jackc/pgx/v5/pgxpool.(*Pool).triggerHealthCheck.func1"))
}

// SeedProperties makes rapid repeatable and quick. -rapid.seed and -rapid.checks on the command line still win.
func SeedProperties(checks int) {
	for name, value := range map[string]string{"seed": "20", "checks": strconv.Itoa(checks), "steps": "40", "nofailfile": "true"} {
		if err := flag.Set("rapid."+name, value); err != nil {
			panic(err)
		}
	}
}

// Await polls until observe gives want.
func Await[V comparable](t T, what string, want V, observe func() V) {
	t.Helper()
	started := time.Now()
	for got := observe(); got != want; got = observe() {
		if time.Since(started) > Patience {
			t.Fatalf("%s: still %v, want %v", what, got, want)
		}
		// Each look costs the server a query, so a long wait looks less often.
		time.Sleep(2*time.Millisecond + min(time.Since(started)/4, 40*time.Millisecond))
	}
}

// Receive returns the channel's next value.
func Receive[V any](t T, what string, values <-chan V) (value V) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(Patience):
		t.Fatalf("%s: nothing happened", what)
	}
	return value
}

// Go runs work in the background and delivers its result.
func Go[V any](work func() V) <-chan V {
	result := make(chan V, 1)
	go func() { result <- work() }()
	return result
}

// DB is a test's own database, with pgslots installed.
type DB struct {
	*pgtest.Database
	T T
	// Admin is a superuser's session.
	Admin *Session
}

// NewDB creates a database on the shared server.
func NewDB(t T) *DB {
	t.Helper()
	return NewDBOn(t, Server)
}

// NewDBOn creates a database on the given server.
func NewDBOn(t T, server *pgtest.Server) *DB {
	t.Helper()
	database := createDatabase(t, server)
	return &DB{Database: database, T: t, Admin: Connect(t, database.DSN)}
}

func createDatabase(t T, server *pgtest.Server) *pgtest.Database {
	t.Helper()
	database, err := server.CreateDatabase(context.Background())
	Check(t, err)
	t.Cleanup(func() { Check(t, database.Drop(context.Background())) })
	return database
}

// Role creates a login role.
func (db *DB) Role(prefix string) pgtest.Role {
	db.T.Helper()
	role, err := db.CreateRole(context.Background(), prefix)
	Check(db.T, err)
	return role
}

// LimitedRole creates a login role with a queue of its own.
func (db *DB) LimitedRole(limit int) pgtest.Role {
	db.T.Helper()
	role := db.Role("reports")
	db.SetLimit(role, limit)
	return role
}

// SetLimit commits a role's limit.
func (db *DB) SetLimit(role pgtest.Role, limit int) {
	db.T.Helper()
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, $2)", role.Name, limit)
}

// Connect opens a session as the role.
func (db *DB) Connect(role pgtest.Role) *Session {
	db.T.Helper()
	return Connect(db.T, role.DSN)
}

// Pool opens a pool of at most size connections.
func Pool(t T, dsn string, size int32, adjust ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(dsn)
	Check(t, err)
	config.MaxConns, config.ConnConfig = size, Config(t, dsn)
	for _, change := range adjust {
		change(config)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	Check(t, err)
	// A failed test may keep a connection, and Close would wait for it for ever.
	t.Cleanup(func() { Receive(t, "closing the pool", Go(func() bool { pool.Close(); return true })) })
	return pool
}

// Config parses a connection string. Go's strings are UTF-8, whatever the server's default for clients.
func Config(t T, dsn string) *pgx.ConnConfig {
	t.Helper()
	config, err := pgx.ParseConfig(dsn)
	Check(t, err)
	config.RuntimeParams["client_encoding"] = "UTF8"
	return config
}

// Ident quotes a name for SQL.
func Ident(name string) string { return pgx.Identifier{name}.Sanitize() }
