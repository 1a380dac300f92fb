package cli_test

import (
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestDoctorFindsKeysThatNobodyUses(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	db.Wait(role)
	h.Equal(t, "a finding with no key given", strings.Contains(run(db, "doctor").Stdout, "give keys"), false)
	db.WaitIn(db.Connect(role), "BEGIN; SET LOCAL pgslots.key = 'acme'; SELECT slot_acquire()")
	h.Contains(t, run(db, "doctor").Stdout, "warning  keys", "give keys, but the queue has none")
}

func TestALimitForAllDatabasesFromTheCommandLine(t *testing.T) {
	t.Parallel()
	db := h.NewDBOn(t, h.OwnServer(t))
	role := db.Role("app")
	db.Admin.Exec("CREATE DATABASE other").Exec("ALTER DATABASE postgres IS_TEMPLATE true")
	other := func(dsn string) *h.Session { return h.Connect(t, dsn+"&dbname=other") }
	policy := "roles: {" + role.Name + ": {active_limit: 2, server_wide: True}}"
	partly := apply(t, db, policy, "--all-databases")
	h.Contains(t, partly.Stdout+partly.Stderr, "server_wide true", "Applied.", `in database "other"`, "failed in 1 of 2 databases")
	h.Contains(t, succeed(db, "migrate", "--all-databases").Stdout, "Database other:\nInstalled", "up to date")
	h.Contains(t, run(db, "doctor").Stdout, `is not server-wide in database "other"`)
	h.Contains(t, apply(t, db, policy, "--all-databases").Stdout, "Database other:\n+", "No changes.")
	h.Contains(t, exportAppliesWithNoChange(t, db), "server_wide: true")

	other(role.DSN).Exec(h.Acquire)
	h.Contains(t, succeed(db, "status").Stdout, "0 (+1 elsewhere)")
	h.Contains(t, succeed(db, "status", "--json").Stdout, `"active_elsewhere": 1`)
	succeed(db, "limit", role.Name, "3")
	h.Contains(t, run(db, "doctor").Stdout, `has limit 3 here, and 2 in database "other"`)
	h.Contains(t, run(db, "limit", role.Name, "3", "--key-from", "app.tenant").Stderr, "cannot both be server-wide and have keys")
	succeed(db, "limit", role.Name, "3", "--key-from", "app.tenant", "--server-wide=false")
}
