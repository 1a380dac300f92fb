package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// family has the queues bulk and web, which anyone may name, under the parent total.
func family(db *h.DB, total, bulk int) pgtest.Role {
	db.Admin.Exec("SELECT pgslots.create_queue('total', $1), pgslots.create_queue('bulk', $2), pgslots.create_queue('web', -1)", total, bulk)
	db.Admin.Exec(`SELECT pgslots.grant_queue(pgslots.configure_queue(q, '{"parent": "total"}'), 'public') FROM unnest('{bulk,web}'::text[]) q`)
	return db.Role("app")
}

func inQueue(db *h.DB, role pgtest.Role, queue string) *h.Session {
	return db.Connect(role).Exec("SET pgslots.queue = " + queue)
}

func TestChildrenShareTheirParentsTotal(t *testing.T) {
	shortAndLong(t, func(t *testing.T, db *h.DB) {
		role := family(db, 4, 3)
		bulk := inQueue(db, role, "bulk").Exec(weighing(3))
		moreBulk := db.WaitIn(inQueue(db, role, "bulk"), h.Acquire)
		web := inQueue(db, role, "web").Exec(h.Acquire)
		moreWeb := awaitAt(db, db.WaitIn(inQueue(db, role, "web"), weighing(2)), "total")
		h.Expect(db.Admin, "bulk 3 1, total 4 2, web 1 1", "SELECT string_agg(concat_ws(' ', queue, active, waiting), ', ') FROM pgslots.queues")
		h.Contains(t, inQueue(db, role, "web").Fails("55Q03", weighing(5)).Message, `limit of 4 of queue "total"`)

		db.Admin.Exec("SELECT pgslots.pause_queue('total', reject => true)")
		h.Contains(t, inQueue(db, role, "web").Fails("55Q02", h.Acquire).Message, `"total" is paused`)
		bulk.Exec("COMMIT")
		db.StaysAtHead(moreWeb, 0)
		db.Admin.Exec("SELECT pgslots.resume_queue('total')")
		moreWeb.Admitted().Exec("COMMIT")
		moreBulk.Admitted().Exec("COMMIT")
		h.Expect(web, 4, "SELECT pgslots.slot_widen(9)")
		web.Exec("COMMIT")
		db.AwaitNoLocks()
	})
}

func TestSiblingsTakeTurns(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		role := family(db, 1, 9)
		holder := inQueue(db, role, "bulk").Exec(h.Acquire)
		first := awaitAt(db, db.WaitIn(inQueue(db, role, "bulk"), h.Acquire), "total")
		second := db.WaitIn(inQueue(db, role, "bulk"), h.Acquire)
		urgent := awaitAt(db, db.WaitIn(inQueue(db, role, "web"), h.Acquire), "total")
		for _, next := range []h.Waiter{first, urgent, second} {
			holder.Exec("COMMIT")
			holder = next.Admitted()
		}
	})
}

func TestAPausedOrDepartedChildMakesWayInItsParent(t *testing.T) {
	shortAndLong(t, func(t *testing.T, db *h.DB) {
		role := family(db, 1, 9)
		holder := inQueue(db, role, "web").Exec(h.Acquire)
		bulk := awaitAt(db, db.WaitIn(inQueue(db, role, "bulk"), h.Acquire), "total")
		web := awaitAt(db, db.WaitIn(inQueue(db, role, "web"), h.Acquire), "total")
		db.Admin.Exec("SELECT pgslots.pause_queue('bulk')")
		holder.Exec("COMMIT")
		web.Admitted()

		db.Admin.Exec("SELECT pgslots.resume_queue('bulk'), pgslots.create_queue('other', 0)")
		awaitAt(db, bulk, "total")
		configure(db, "bulk", `{"parent": "other"}`)
		awaitAt(db, bulk, "other")
		web.Exec("COMMIT")
		h.Equal(t, "a try in the old parent", tries(holder), true)
		configure(db, "bulk", `{"parent": null}`)
		bulk.Admitted()
	})
}

// seatedInTotal has a holder of the parent's one slot, and then a waiter of each queue on the parent's bench.
func seatedInTotal(t *testing.T, first, second string) (db *h.DB, holder *h.Session, ahead, behind h.Waiter) {
	t.Parallel()
	db = h.NewDB(t).Impatient()
	role := family(db, 1, 9)
	db.Admin.Exec("SELECT pgslots.grant_queue('total', 'public')")
	holder = inQueue(db, role, "total").Exec(h.Acquire)
	seat := func(queue string) h.Waiter {
		w := db.WaitIn(inQueue(db, role, queue), h.Acquire)
		h.AwaitValue(db.Admin, true, `SELECT EXISTS (SELECT FROM pgslots._locks() l, pgslots._queue q
			WHERE l.pid = $1 AND q.name = 'total' AND l.key = pgslots._key('bench', q.id, 0) AND l.mode = 'ShareLock')`, w.PID)
		return w
	}
	return db, holder, seat(first), seat(second)
}

func TestAWaiterBehindOthersLeavesItsFormerParent(t *testing.T) {
	db, holder, direct, bulk := seatedInTotal(t, "total", "bulk")
	configure(db, "bulk", `{"parent": null}`)
	bulk.Admitted().Exec("COMMIT")
	holder.Exec("COMMIT")
	direct.Admitted().Exec("COMMIT")
	db.AwaitNoLocks()
}

func TestAParentAndItsChildSwapPlacesUnderTheirWaiters(t *testing.T) {
	db, holder, direct, bulk := seatedInTotal(t, "total", "bulk")
	db.Admin.Exec(`SELECT pgslots.configure_queue('web', '{"parent": null}'), pgslots.configure_queue('bulk', '{"parent": null}'),
		pgslots.configure_queue('total', '{"parent": "bulk"}')`)
	holder.Exec("COMMIT")
	bulk.Admitted().Exec("COMMIT")
	direct.Admitted().Exec("COMMIT")
	db.AwaitNoLocks()
}

func TestANewTimeoutReachesAParentsOwnWaiter(t *testing.T) {
	db, _, _, direct := seatedInTotal(t, "bulk", "total")
	db.Admin.Exec("SELECT pgslots.alter_queue('total', queue_timeout => '1 ms')")
	direct.Refused("55Q01")
}

func TestAParentWithNoLimitBoundsItsChildrensWaiters(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := family(db, -1, 1)
	db.Admin.Exec("SELECT pgslots.alter_queue('total', max_waiting => 1)")
	holder := inQueue(db, role, "bulk").Exec(h.Acquire)
	waiter := db.WaitIn(inQueue(db, role, "bulk"), h.Acquire)
	h.Contains(t, inQueue(db, role, "bulk").Fails("55Q02", h.Acquire).Message, `"total" is full`)
	holder.Exec("COMMIT")
	waiter.Admitted().Exec("COMMIT")
	db.AwaitNoLocks()
}

func TestBadSettingsNameTheirCure(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	family(db, 4, 3)
	db.Admin.Exec("SELECT pgslots.create_queue('lone', 1), pgslots.create_queue('None', 1)")
	before := h.Value[string](db.Admin, allQueues)
	for _, c := range []struct{ queue, settings, code, says string }{
		{"lone", `{"parent": "lone"}`, "22023", "itself"},
		{"total", `{"parent": "bulk"}`, "22023", "cycle"},
		{"lone", `{"parent": "bulk"}`, "22023", `Make "total" the parent`},
		{"total", `{"parent": "lone"}`, "22023", `the parent of "bulk", "web"`},
		{"lone", `{"parent": "None"}`, "22023", "no parent"},
		{"lone", `{"parent": "missing"}`, "42704", "missing"},
		{"lone", `{"key_from": "tenant"}`, "22023", "with a dot"},
		{"lone", `{"key_from": "data_directory"}`, "22023", "with a dot"},
		{"lone", `{"key_limit": 10001}`, "22023", "key_limit must be between"},
		{"lone", `{"key_limit": "two"}`, "22023", "whole number"},
		{"lone", `{"active_limit": 5, "keylimit": 1}`, "22023", "key_limit"},
		{"lone", `[]`, "22023", "JSON object"},
	} {
		refusal := db.Admin.Fails(c.code, "SELECT pgslots.configure_queue($1, $2)", c.queue, c.settings)
		h.Contains(t, refusal.Message+refusal.Hint, c.says)
	}
	refusal := db.Admin.Fails("2BP01", "SELECT pgslots.drop_queue('total')")
	h.Contains(t, refusal.Message+refusal.Hint, `"bulk", "web"`, "parent to none")
	h.Expect(db.Admin, before, allQueues)
}
