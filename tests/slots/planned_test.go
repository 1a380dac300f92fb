package slots_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// passes makes the plain call in a transaction of its own, with the plans that the session has from earlier calls.
func passes(s *h.Session) bool { return h.Value[bool](s, "SELECT slot_try_acquire()") }

func TestAPlannedRouteFollowsGrants(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	member := db.Role("member")
	s := db.Connect(member)
	// Past the number of groups that the express path tests by itself.
	for range 18 {
		group := db.LimitedRole(0)
		h.Equal(t, "before the grant", passes(s), true)
		db.Admin.Exec(fmt.Sprintf("GRANT %s TO %s", group.Name, member.Name))
		h.Equal(t, "as a member", passes(s), false)
		db.Admin.Exec(fmt.Sprintf("REVOKE %s FROM %s", group.Name, member.Name))
	}
}

func TestAPlannedRouteFollowsTheRole(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	closed := db.LimitedRole(0).Name
	for _, open := range []string{db.Role("free").Name, db.LimitedRole(1).Name} {
		s := h.Connect(t, db.DSN)
		passesAs := func(role string) bool { return passes(s.Exec("SET SESSION AUTHORIZATION " + role)) }
		h.Equal(t, "the first role", passesAs(open), true)
		h.Equal(t, "another role", passesAs(closed), false)
		h.Equal(t, "the first again", passesAs(open), true)
		db.Admin.Exec(fmt.Sprintf("ALTER ROLE %[1]s RENAME TO %[1]s_; ALTER ROLE %[2]s RENAME TO %[1]s; ALTER ROLE %[1]s_ RENAME TO %[2]s", open, closed))
		h.Equal(t, "another role under the first's name", passesAs(open), false)
		closed = open
	}

	free := db.Role("free").Name
	s := h.Connect(t, db.DSN).Exec("GRANT " + free + " TO " + closed)
	h.Equal(t, "a role with no queue", passes(s.Exec("SET SESSION AUTHORIZATION "+free)), true)
	h.Equal(t, "the same under a limited login", passes(s.Exec("SET SESSION AUTHORIZATION "+closed+"; SET ROLE "+free)), false)
}

func TestAPlannedRouteFollowsAChangeMadeSinceBegin(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	s := db.Connect(role)
	for _, earlier := range []int{-1, 1, 100} {
		db.SetLimit(role, earlier)
		h.Equal(t, "before the change", passes(s), true)
		s.Exec("BEGIN")
		db.SetLimit(role, 0)
		h.Equal(t, "after it", passes(s), false)
		db.AwaitNoLocks()
		s.Exec("ROLLBACK")
	}
}

func TestEveryKindOfQueueAdmitsBesideALimitedOne(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.LimitedRole(0)
	for _, settings := range []string{"-1", "1", "5, idle_timeout => '1h'", "0, observe => true"} {
		role, member := db.Role("own"), db.Role("member")
		db.Admin.Exec("GRANT "+role.Name+" TO "+member.Name).Exec("SELECT pgslots.set_role_limit($1, "+settings+")", role.Name)
		for _, s := range []*h.Session{db.Connect(role), db.Connect(member)} {
			h.Equal(t, "under "+settings, passes(s), true)
			s.Exec(h.Acquire).Exec("SELECT slot_acquire(), pgslots.slot_widen(2), pgslots.slot_hold()")
			s.Exec("COMMIT").Exec("SELECT pgslots.slot_release()")
			db.AwaitNoLocks()
		}
	}
}

func TestARenamedRoleStaysAdmitted(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.LimitedRole(0)
	role := db.Role("free")
	s := db.Connect(role)
	h.Equal(t, "before the rename", passes(s), true)
	db.Admin.Exec(fmt.Sprintf("ALTER ROLE %[1]s RENAME TO %[1]s_", role.Name))
	h.Equal(t, "after it", passes(s.Exec("BEGIN")), true)
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 0)", role.Name+"_")
	again := passes(s)
	db.Admin.Exec(fmt.Sprintf("ALTER ROLE %[1]s_ RENAME TO %[1]s", role.Name))
	h.Equal(t, "a second call", again, true)
}

// Each look at the rules locks _refresh_target, so two lockers in turn stop a call between its first and its second.
func TestAChangeBetweenTheTwoLooksAtTheRulesApplies(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	s, first, second := db.Connect(role), h.Connect(t, db.DSN), h.Connect(t, db.DSN)
	const lock = "BEGIN; ALTER TYPE pgslots._refresh_target ADD ATTRIBUTE a integer; ALTER TYPE pgslots._refresh_target DROP ATTRIBUTE a"
	const blocked = "SELECT $2 = ANY (pg_blocking_pids($1))"
	for _, arguments := range []string{"", "weight => 2"} {
		for _, limit := range []int{0, 1} {
			db.SetLimit(role, 2+limit)
			holder := h.Connect(t, db.DSN).Exec("BEGIN")
			if limit > 0 {
				holder.Exec("SELECT slot_acquire($1)", role.Name)
			}
			first.Exec(lock)
			call := s.Start("SELECT set_config('test.passed', slot_try_acquire(" + arguments + ")::text, false)")
			h.AwaitValue(db.Admin, true, blocked, s.PID, first.PID)
			// The express path has only the second look.
			if arguments == "" {
				first, second = second, first
			} else {
				locked := second.Start(lock)
				h.AwaitValue(db.Admin, true, blocked, second.PID, first.PID)
				first.Exec("COMMIT")
				h.Check(t, h.Receive(t, "the second lock", locked))
				h.AwaitValue(db.Admin, true, blocked, s.PID, second.PID)
			}
			h.Expect(db.Admin, true, "SELECT count(*) > 1 FROM pg_locks WHERE pid = $1 AND locktype = 'advisory'", s.PID)
			second.Exec("SELECT pgslots.set_role_limit($1, $2)", role.Name, limit).Exec("COMMIT")
			if err := h.Receive(t, "the call", call); arguments != "" && limit > 0 {
				h.WantSQLState(t, "a weight above the new limit", err, "55Q03")
			} else {
				h.Check(t, err)
				h.Expect(s, "false", "SHOW test.passed")
			}
			holder.Exec("COMMIT")
		}
	}
}

func TestAPlannedRouteHoldsUnderTheCallersSettings(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, closed := db.LimitedRole(1), db.LimitedRole(0)
	db.Admin.Exec(`CREATE FUNCTION as_closed() RETURNS boolean LANGUAGE sql SECURITY DEFINER RETURN slot_try_acquire();
		ALTER FUNCTION as_closed OWNER TO ` + closed.Name)
	parallel := "debug_parallel_query = on"
	if h.Value[bool](db.Admin, "SELECT current_setting('debug_parallel_query', true) IS NULL") {
		parallel = "force_parallel_mode = on"
	}
	s := db.Connect(role)
	for _, setting := range []string{
		"plan_cache_mode = force_custom_plan", parallel, "IntervalStyle = sql_standard", "DateStyle = German", "search_path = public, pg_catalog",
	} {
		holder := db.Hold(role)
		h.Equal(t, "a full queue under "+setting, passes(s.Exec("SET "+setting)), false)
		waiter := db.WaitIn(s, h.Acquire)
		holder.Exec("COMMIT")
		waiter.Admitted().Exec("COMMIT")
		h.Equal(t, "an empty one", passes(s), true)
		h.Expect(s, false, "SELECT as_closed()")
		db.AwaitNoLocks()
	}
}

// A real head takes free slots within milliseconds, which would hide a missing probe. This one stays between two looks.
func TestNobodyTakesAFreeSlotPastTheHead(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(4)
	holder, s := db.Hold(role), db.Connect(role)
	head := h.Connect(t, db.DSN).Exec("BEGIN; SELECT pg_advisory_xact_lock_shared(pgslots._key('weight', id, 1)), pg_advisory_xact_lock(pgslots._key('gate', id, 0)) FROM pgslots._queue")
	h.Equal(t, "a plain call", passes(s), false)
	h.Expect(s, false, "SELECT slot_try_acquire($1)", role.Name)
	h.Expect(holder, 1, "SELECT pgslots.slot_widen(2)")
	head.Exec("COMMIT")
	h.Equal(t, "with no line", passes(s), true)
}
