package faults_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAFullLockTableRefusesAndLeaksNothing(t *testing.T) {
	db := h.NewDBOn(t, h.OwnServer(t, "max_connections=20", "max_locks_per_transaction=10"))
	role, roomy := db.LimitedRole(1), db.LimitedRole(5)
	holder := db.Hold(role)
	newcomer, other, hog := db.Connect(role), db.Connect(roomy), h.Connect(t, db.DSN)
	// Both have their plans before the table fills.
	h.Expect(newcomer, false, "SELECT slot_try_acquire()")
	h.Expect(other, true, "SELECT slot_try_acquire()")

	hog.Fails("53200", "SELECT count(pg_advisory_lock(n)) FROM generate_series(1, 10000000) n")
	newcomer.Fails("53200", "SELECT slot_acquire()")
	other.Fails("53200", "SELECT slot_acquire(weight => 5)")
	other.Fails("53200", "SELECT slot_acquire()")
	holder.Exec("SELECT 1")

	hog.Exec("SELECT pg_advisory_unlock_all()")
	db.AwaitCounts(1, 0)
	waiter := db.WaitIn(newcomer, h.Acquire)
	holder.Exec("COMMIT")
	waiter.Admitted().Exec("COMMIT")
	db.AwaitNoLocks()
}
