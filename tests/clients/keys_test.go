//go:build clients

package clients_test

import (
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestDoctorFindsAKeyThatAPoolerPassesOn(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant"}')`, role.Name).Exec("ALTER ROLE " + h.Ident(role.Name) + " SET app.tenant = 'usual'")
	pooled := h.PgBouncer(t, role.DSN, "transaction", 1)
	doctor := func() string { return h.Run(t, h.CLI(t, nil, "doctor", "--dsn", pooled)).Stdout }
	h.Connect(t, pooled).Exec("BEGIN; SET LOCAL app.tenant = 'acme'; COMMIT")
	h.Contains(t, strings.Join(strings.Fields(doctor()), " "), "ok keys")
	db.Connect(role).Exec("SET app.tenant = 'acme'")
	h.Contains(t, doctor(), "a client sets app.tenant for its session")
	h.Connect(t, pooled).Exec("SET app.tenant = 'acme'")
	h.Contains(t, doctor(), "came with another client's app.tenant")
}
