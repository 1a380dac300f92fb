package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestNoWorkSlipsIntoAClosedQueue(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	db.Admin.Exec("CREATE SEQUENCE work; GRANT ALL ON work TO PUBLIC")
	for range 3 {
		db.Connect(role).Exec("SET client_connection_check_interval = 20").Start(`DO $$ BEGIN LOOP
			IF slot_try_acquire() THEN PERFORM pg_sleep(0.001), nextval('work'); ELSE PERFORM pg_sleep(0.001); END IF;
			COMMIT; END LOOP; END $$`)
	}
	closer, done := db.Connect(role), 1
	for range 20 {
		h.AwaitValue(db.Admin, true, "SELECT last_value > $1 FROM work", done)
		h.AwaitValue(closer.Exec("BEGIN ISOLATION LEVEL READ COMMITTED"), "admitted", "SELECT pgslots._hold_all(NULL, NULL, false)")
		done = h.Value[int](db.Admin, "SELECT last_value FROM work")
		h.Expect(db.Admin.Exec("SELECT pg_sleep(0.01)"), done, "SELECT last_value FROM work")
		closer.Exec("COMMIT")
	}
}
