package slots_test

import (
	"strconv"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestQueuesWithNoMaxWaitingShareHalfOfTheConnections(t *testing.T) {
	t.Parallel()
	server := h.OwnServer(t, "max_connections=24")
	db, other := h.NewDBOn(t, server), h.NewDBOn(t, server)
	first, second, elsewhere := db.LimitedRole(0), db.LimitedRole(0), other.LimitedRole(0)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_max_waiting": 100}')`, second.Name)
	var waiters []h.Waiter
	for key := range 6 {
		waiters = append(waiters, db.Wait(first), db.WaitIn(tenant(db, second, strconv.Itoa(key)), h.Acquire))
		if key == 3 {
			h.Contains(t, tenant(db, second, "0").Fails("55Q02", h.Acquire).Message, "the last 6 are for keys that have no waiter")
		}
	}
	late, stranger := db.Connect(second), other.Connect(elsewhere)
	for _, s := range []*h.Session{late, stranger} {
		refusal := s.Fails("55Q02", h.Acquire)
		h.Contains(t, refusal.Message+refusal.Detail, "half of max_connections", `"cause":"max_waiting"`, `"ahead":12`)
		s.Exec("ROLLBACK")
	}

	// A number that someone gives wins, a parent's too.
	db.Admin.Exec("SELECT pgslots.create_queue('total', -1, max_waiting => 20)")
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"parent": "total"}')`, second.Name)
	db.WaitIn(late, h.Acquire)
	db.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 20)", first.Name)
	db.Wait(first)

	db.Admin.Exec("SELECT pg_terminate_backend($1, 30000)", waiters[0].PID)
	other.WaitIn(stranger, h.Acquire)
}

func TestABareCallUnderAutocommitWarnsWhereALimitApplies(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	limited, free := db.Connect(db.LimitedRole(2)), db.Connect(db.Role("free"))
	warnings := func(s *h.Session, messages ...string) (codes string) {
		s.Notices = nil
		for _, message := range messages {
			s.Exec(message)
		}
		for _, notice := range s.Notices {
			codes += notice.Severity + " " + notice.Code
		}
		return codes
	}
	asSetLocal := warnings(limited, "SET LOCAL work_mem = '1MB'")
	h.Equal(t, "SET LOCAL", asSetLocal, "WARNING 25P01")
	for _, bare := range []string{
		"SELECT slot_acquire()", " select pgslots.slot_acquire ( ) ;\n", "SELECT slot_acquire(weight => 2) AS waited",
		"SELECT * FROM slot_try_acquire()", "SELECT pgslots.slot_wait()",
	} {
		h.Equal(t, bare, warnings(limited, bare), asSetLocal)
		h.Equal(t, bare+" in a transaction", warnings(limited, "BEGIN", bare, "COMMIT"), "")
		h.Equal(t, bare+" under no limit", warnings(free, bare), "")
	}
	for _, limiting := range []string{
		"BEGIN; SELECT slot_acquire(); COMMIT", "SELECT slot_acquire(); SELECT 1", "SELECT slot_acquire(), pg_sleep(0)",
		"DO 'BEGIN PERFORM slot_acquire(); END'", "SELECT pgslots.slot_wait(hold => true)", "SELECT slot_acquire()",
	} {
		h.Equal(t, limiting, warnings(limited, limiting), "")
	}
}
