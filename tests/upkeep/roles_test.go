package upkeep_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const limits = "SELECT coalesce(string_agg(concat_ws(' ', queue, active_limit, roles, granted_to), '; '), '') FROM pgslots.queues"

// heldBack reports whether a role, whose limit in these tests is 0 or none, is queued.
func heldBack(s *h.Session, role string) bool {
	defer s.Exec("RESET ROLE")
	return !h.Value[bool](s.Exec("SET ROLE "+h.Ident(role)), "SELECT pgslots.slot_try_acquire()")
}

func TestALimitFollowsARenamedRole(t *testing.T) {
	t.Parallel()
	db := h.NewDBOn(t, h.OwnServer(t))
	s := db.Admin.Exec("CREATE ROLE old; SELECT pgslots.set_role_limit('old', 0); ALTER ROLE old RENAME TO new; CREATE ROLE old")
	h.Expect(s, "new 0 {new} {}", limits)
	h.Equal(t, "held back", [2]bool{heldBack(s, "new"), heldBack(s, "old")}, [2]bool{true, false})
	h.Expect(s, false, "SELECT slot_try_acquire('new')")
	s.Fails("42704", "SELECT slot_try_acquire('old')")

	s.Exec("SELECT pgslots.set_role_limit('old', 7), pgslots.set_role_limit('new', 3)")
	h.Expect(s, "new 3 {new} {}; old 7 {old} {}", limits)

	s.Exec("SELECT pgslots.create_queue('taken', 9); ALTER ROLE new RENAME TO taken; SELECT pgslots.set_role_limit('taken', 2)")
	h.Expect(s, "new 2 {taken} {}; old 7 {old} {}; taken 9 {} {}", limits)
}

func TestARoleWithALimitCanBeDropped(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	s := db.Admin.Exec("SELECT pgslots.grant_queue($1, $1)", role.Name).Exec("DROP ROLE " + role.Name)
	h.Expect(s, role.Name+" 0 {} {}", limits)

	s.Exec("CREATE ROLE " + role.Name)
	h.Equal(t, "a new role of that name is held back", heldBack(s, role.Name), false)
	s.Exec("SELECT pgslots.set_role_limit($1, NULL)", role.Name)
	h.Equal(t, "held back once it is given the queue", heldBack(s, role.Name), true)
}

func TestOwnershipCanBeReassigned(t *testing.T) {
	t.Parallel()
	db, owner := emptyDB(t)
	migrate(t, owner.DSN)
	heir, role := db.Role("heir"), db.LimitedRole(0)
	db.Admin.Exec("REASSIGN OWNED BY " + owner.Name + " TO " + heir.Name + "; DROP OWNED BY " + owner.Name + "; DROP ROLE " + owner.Name)
	waiter := db.Wait(role)
	migrate(t, heir.DSN)
	db.Connect(heir).Exec("SELECT pgslots.set_role_limit($1, 1)", role.Name)
	waiter.Admitted()
}

func TestHoldersAndWaitersBlockNoMaintenance(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Hold(role)
	waiter := db.Wait(role)
	for _, sql := range []string{
		"VACUUM FULL pgslots._queue, pgslots._queue_role, pgslots._settings", "REINDEX SCHEMA pgslots",
		"ALTER TABLE pgslots._queue ADD COLUMN later integer", "CREATE PUBLICATION everything FOR ALL TABLES",
	} {
		db.Admin.Exec(sql)
	}
	migrate(t, db.DSN)
	db.SetLimit(role, 2)
	waiter.Admitted()
	db.Admin.Exec("SELECT pgslots.drop_queue($1)", role.Name)
}
