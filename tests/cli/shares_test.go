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
