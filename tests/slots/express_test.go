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
	// Past the number of groups that the express lane tests by itself.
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
