package cli_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestDoctorCountsTheConnectionsInUse(t *testing.T) {
	t.Parallel()
	// Ordinary roles can have 17 connections, and a proxy stops at 15.
	db := h.NewDBOn(t, h.OwnServer(t, "max_connections=20"))
	app, other := db.LimitedRole(2), db.Role("other")
	db.Admin.Exec("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC")
	succeed(db, "limit", app.Name, "2", "--max-waiting", "6", "--slower-than", "1min")
	verdict := func(parts ...string) {
		t.Helper()
		h.Contains(t, run(db, "doctor").Stdout, parts...)
	}
	diagnose(t, db.DSN, "")

	for range 6 {
		db.Connect(other)
	}
	verdict("warning  connections", "2 holders and 6 waiters are allowed, beside", "a proxy refuses logins at 15")
	succeed(db, "limit", app.Name, "2", "--max-waiting", "1")
	diagnose(t, db.DSN, "")
	db.Admin.Exec("ALTER ROLE " + h.Ident(other.Name) + " CONNECTION LIMIT 6")
	verdict("uses all 6 of its connections")

	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, app.DSN)
	h.AwaitValue(db.Admin, 7, "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")
	for range 8 {
		h.Connect(t, dsn).Exec("SELECT random()")
	}
	verdict("fault    connections", "16 of 17 connections are in use, at least 8 of them through a proxy", app.Name+`":8`)
	h.Contains(t, h.Run(t, h.Tool(t, "psql", "-Xc", "SELECT 1", dsn)).Stderr, "connections")
}
