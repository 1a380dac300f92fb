package slots_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func configure(db *h.DB, queue, settings string) {
	db.T.Helper()
	db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", queue, settings)
}

func tenant(db *h.DB, role pgtest.Role, key string) *h.Session {
	return db.Connect(role).Exec("SELECT set_config('pgslots.key', $1, false)", key)
}

// shortAndLong runs a test with waiters that stay at the gates, and with waiters that sit down at once.
func shortAndLong(t *testing.T, test func(*testing.T, *h.DB)) {
	t.Parallel()
	for name, patience := range map[string]string{"short": "100000", "long": "10"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			db.Admin.Exec("ALTER DATABASE " + db.Name + " SET pgslots._patience = " + patience)
			test(t, db)
		})
	}
}

// awaitAt waits until the waiter has passed its earlier lines, and stands in that queue's.
func awaitAt(db *h.DB, w h.Waiter, queue string) h.Waiter {
	db.T.Helper()
	h.AwaitValue(db.Admin, true, `SELECT EXISTS (SELECT FROM pgslots._locks() l, pgslots._queue q WHERE l.pid = $1 AND q.name = $2
		AND (l.key, l.mode) IN ((pgslots._key('gate', q.id, 0), 'ExclusiveLock'), (pgslots._key('bench', q.id, 0), 'ShareLock')))`, w.PID, queue)
	return w
}

func TestKeysTakeTurnsAndKeepTheirOwnOrder(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		role := db.LimitedRole(1)
		configure(db, role.Name, `{"key_from": "pgslots.key"}`)
		holder := tenant(db, role, "early").Exec(h.Acquire)
		waiters := map[string]h.Waiter{}
		for _, name := range strings.Fields("noisy1 noisy2 noisy3 quiet1 quiet2 other1") {
			waiters[name] = db.WaitIn(tenant(db, role, name[:5]), h.Acquire)
			if name[5] == '1' {
				awaitAt(db, waiters[name], role.Name)
			}
		}
		h.Expect(db.Admin, "noisy quiet other noisy quiet noisy", "SELECT string_agg(key, ' ' ORDER BY position) FROM pgslots.tickets WHERE state = 'waiting'")
		former := "early1"
		for _, name := range strings.Fields("noisy1 quiet1 other1 noisy2 quiet2 noisy3") {
			holder.Exec("COMMIT")
			if next, waits := waiters[fmt.Sprintf("%s%c", former[:5], former[5]+1)]; waits {
				awaitAt(db, next, role.Name)
			}
			holder, former = waiters[name].Admitted(), name
		}
		holder.Exec("COMMIT")
		db.AwaitNoLocks()
	})
}

func TestAKeyAtItsLimitHoldsNobodyElseUp(t *testing.T) {
	shortAndLong(t, func(t *testing.T, db *h.DB) {
		role := db.LimitedRole(6)
		configure(db, role.Name, `{"key_limit": 3, "key_max_waiting": 2}`)
		heavy, light := tenant(db, role, "a").Exec(weighing(2)), tenant(db, role, "a").Exec(h.Acquire)
		first, second := db.WaitIn(tenant(db, role, "a"), h.Acquire), db.WaitIn(tenant(db, role, "a"), h.Acquire)
		full := tenant(db, role, "a").Fails("55Q02", h.Acquire)
		h.Contains(t, full.Message+full.Detail, `key "a" of queue`, "key_max_waiting is 2", `"key":"a"`)
		h.Contains(t, tenant(db, role, "b").Fails("55Q03", weighing(4)).Message, `limit of 3 of key "b"`)
		other := tenant(db, role, "b").Exec(h.Acquire)
		h.Expect(other, 2, "SELECT pgslots.slot_widen(9)")
		other.Exec("COMMIT")
		h.Equal(t, "a caller with no key", tries(db.Connect(role)), true)

		configure(db, role.Name, `{"key_limit": 2}`)
		light.Exec("COMMIT")
		db.StaysAtHead(first, 0)
		heavy.Exec("COMMIT")
		first.Admitted()
		second.Admitted()
		third := db.WaitIn(tenant(db, role, "a"), h.Acquire)
		configure(db, role.Name, `{"key_limit": null, "key_max_waiting": null}`)
		third.Admitted()
		h.Expect(db.Admin, true, "SELECT key_from IS NULL FROM pgslots.queues")
	})
}

func TestAKeyLimitReachesThoseAlreadyWaiting(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		role := db.LimitedRole(0)
		for range 3 {
			db.WaitIn(tenant(db, role, "noisy"), h.Acquire)
		}
		quiet := db.WaitIn(tenant(db, role, "quiet"), h.Acquire)
		configure(db, role.Name, `{"key_limit": 1, "active_limit": 9}`)
		quiet.Admitted()
		db.AwaitCounts(2, 2)
	})
}

func TestAQueuesTimeoutReachesAWaiterBehindALaterOne(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		role := db.LimitedRole(0)
		configure(db, role.Name, `{"key_from": "pgslots.key", "queue_timeout": "1 h"}`)
		first, second := db.WaitIn(tenant(db, role, "a"), h.Acquire), db.WaitIn(tenant(db, role, "a"), "SELECT slot_acquire(timeout => '1 s')")
		later := awaitAt(db, db.WaitIn(tenant(db, role, "b"), h.Acquire), role.Name)
		third := db.WaitIn(tenant(db, role, "a"), h.Acquire)
		cancel(db, first)
		second.Refused("55Q01")
		configure(db, role.Name, `{"queue_timeout": "100 ms"}`)
		later.Refused("55Q01")
		third.Refused("55Q01")
		db.AwaitNoLocks()
	})
}

func TestAKeyIsAnyText(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(-1)
	configure(db, role.Name, `{"key_from": " App.Tenant ", "key_limit": 1}`)
	long := strings.Repeat("x", 100_000)
	for key, shown := range map[string]string{
		"": "", "NULL": "NULL", `{"a",b}\ ')(`: `{"a",b}\ ')(`, "new\nline": "new\nline", "12345": "12345", "A": "A", "a": "a",
		strings.Repeat("📊", 9): strings.Repeat("📊", 6), long + "1": long[:25], long + "2": long[:25],
	} {
		asTenant := func() *h.Session {
			return db.Connect(role).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").Exec("SELECT set_config('app.tenant', $1, true)", key)
		}
		holder := asTenant()
		h.Equal(t, "the first of key "+shown, tries(holder), true)
		h.Equal(t, "the second", tries(asTenant()), false)
		h.Expect(db.Admin, shown, "SELECT key FROM pgslots.tickets WHERE pid = $1 AND weight = 1", holder.PID)
	}
}

func TestObservingCountsWhoWouldWaitForAKeyOrAParent(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(9)
	db.Admin.Exec("SELECT pgslots.create_queue('total', 3, observe => true)")
	configure(db, role.Name, `{"key_limit": 1, "observe": true, "parent": "total"}`)
	for _, key := range strings.Fields("a a b c") {
		// Admissions are stamped in milliseconds.
		tenant(db, role, key).Exec(h.Acquire).Exec("SELECT pg_sleep(0.002)")
	}
	h.Expect(db.Admin, "a c", "SELECT string_agg(key, ' ' ORDER BY since) FROM pgslots.tickets WHERE would_wait")
	h.Expect(db.Admin, 4, "SELECT active FROM pgslots.queues WHERE queue = 'total'")
}
