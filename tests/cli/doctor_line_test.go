package cli_test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// lockEntries is the doctor's count, which it gives only once a queue "ballast" has made it large.
func lockEntries(t *testing.T, db *h.DB) int {
	t.Helper()
	db.Admin.Exec("SELECT pgslots.create_queue('ballast', 10000)")
	defer db.Admin.Exec("SELECT pgslots.drop_queue('ballast')")
	found := regexp.MustCompile(`would take (\d+) entries`).FindStringSubmatch(run(db, "doctor").Stdout)
	h.Equal(t, "the doctor gives a count", found != nil, true)
	entries, err := strconv.Atoi(found[1])
	h.Check(t, err)
	return entries - 10000
}

func TestDoctorCountsTheLocksOfFullQueues(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		settings                 string
		weight, holders, waiters int
	}{
		"plain":             {`{"active_limit": 2}`, 2, 1, 6},
		"heavy keys":        {`{"active_limit": 600, "key_limit": 600}`, 600, 1, 6},
		"a key limit alone": {`{"active_limit": -1, "key_limit": 200}`, 200, 7, 0},
		"a parent":          {`{"active_limit": -1, "key_limit": 200, "parent": "total"}`, 200, 2, 5},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t).Impatient()
			role := db.LimitedRole(1)
			db.Admin.Exec(fmt.Sprintf("ALTER ROLE %s CONNECTION LIMIT %d", h.Ident(role.Name), c.holders+c.waiters))
			if strings.Contains(c.settings, "total") {
				db.Admin.Exec("SELECT pgslots.create_queue('total', 400)")
			}
			db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", role.Name, c.settings)
			for i := range c.holders + c.waiters {
				acquire := fmt.Sprintf("SET pgslots.key = 'tenant %d, whose name fills every piece'; BEGIN; SELECT slot_acquire(weight => %d)", i, c.weight)
				if i < c.holders {
					db.Connect(role).Exec(acquire)
				} else {
					db.AwaitSeated(db.WaitIn(db.Connect(role), acquire).PID)
				}
			}
			taken := h.Value[int](db.Admin, "SELECT count(DISTINCT (pid, key)) FROM pgslots._locks() WHERE key IS NOT NULL")
			if counted := lockEntries(t, db); counted < taken || counted > taken+100 {
				t.Errorf("the doctor counts %d entries, and the callers take %d", counted, taken)
			}
		})
	}
}

func TestDoctorKnowsTheLocksThatOutliveATransaction(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(2)
	db.Connect(role).Exec("SELECT pgslots.slot_hold()")
	db.Connect(role).Exec("SELECT pgslots.slot_reserve()")
	db.Connect(role).Exec("BEGIN; SELECT pgslots.slot_wait(); SELECT pgslots.keep_place(); COMMIT")
	db.Admin.Exec("SELECT pg_advisory_lock(pgslots._alarm(0))")
	h.Contains(t, run(db, "doctor").Stdout, "ok       foreign_locks")
}

func TestDoctorNamesAWaiterThatHasStoppedAsking(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	absent := db.Connect(role).Exec("BEGIN; SELECT pgslots.slot_wait(); SELECT pgslots.keep_place(); COMMIT").Exec(h.StayConnected)
	db.WaitInSlices(db.Connect(role), "BEGIN; ", h.NextSlice, "slot_wait()")
	h.AwaitValue(db.Admin, true, "SELECT clock_timestamp() > state_change + '4 s' FROM pg_stat_activity WHERE pid = $1", absent.PID)
	h.Contains(t, run(db, "doctor").Stdout, "warning  absent_waiters", fmt.Sprint([]int{absent.PID}))
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 2)", role.Name)
	h.Contains(t, run(db, "doctor").Stdout, "fault    absent_waiters")
}
