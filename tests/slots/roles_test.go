package slots_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// queueOf is the queue that an unnamed call lands in, or "".
func queueOf(s *h.Session) string {
	defer s.Exec("ROLLBACK")
	return h.Value[string](s.Exec(h.Acquire), "SELECT coalesce(min(queue), '') FROM pgslots.tickets WHERE pid = pg_backend_pid()")
}

func TestACallFindsTheNearestRolesQueue(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	user, far, middle, nearA, nearB := db.Role("user"), db.Role("a_far"), db.Role("middle"), db.Role("near_a"), db.Role("near_b")
	db.Admin.Exec(fmt.Sprintf("GRANT %s TO %s; GRANT %[2]s, %s, %s TO %s", far.Name, middle.Name, nearB.Name, nearA.Name, user.Name))
	s := db.Connect(user)
	h.Equal(t, "with no queue", queueOf(s), "")
	db.SetLimit(far, 1)
	h.Equal(t, "two grants away", queueOf(s), far.Name)
	db.SetLimit(nearB, 1)
	h.Equal(t, "one grant away", queueOf(s), nearB.Name)
	db.SetLimit(nearA, 1)
	h.Equal(t, "a tie", queueOf(s), nearA.Name)
	db.Admin.Exec(fmt.Sprintf("REVOKE %s FROM %s", nearA.Name, user.Name))
	h.Equal(t, "after a revoke", queueOf(s), nearB.Name)
	db.SetLimit(user, 1)
	h.Equal(t, "its own", queueOf(s), user.Name)
	h.Equal(t, "after SET ROLE", queueOf(s.Exec("SET ROLE "+middle.Name)), far.Name)
	db.Admin.Exec("SELECT pgslots.unbind_role($1)", far.Name)
	h.Equal(t, "after SET ROLE to a role with no queue", queueOf(s), user.Name)
	h.Equal(t, "a superuser", queueOf(db.Admin), "")
}

func TestCreatingARoleDoesNotJoinItsQueue(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	creator := db.Role("creator")
	db.Admin.Exec("ALTER ROLE " + creator.Name + " CREATEROLE")
	s := db.Connect(creator).Exec("CREATE ROLE " + creator.Name + "_made")
	defer db.Admin.Exec("DROP ROLE " + creator.Name + "_made")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 1)", creator.Name+"_made")
	h.Equal(t, "the creator's queue", queueOf(s), "")
}

func TestRolesShareANamedQueue(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	first, second := db.LimitedRole(5), db.Role("second")
	db.Admin.Exec("SELECT pgslots.create_queue('shared', 1), pgslots.bind_role('shared', $1), pgslots.bind_role('shared', $2)",
		first.Name, second.Name)
	holder := db.Hold(first)
	waiter := db.Wait(second)
	holder.Exec("COMMIT")
	waiter.Admitted()

	h.Expect(db.Admin, "shared", "SELECT pgslots.unbind_role($1)", first.Name)
	h.Equal(t, "after unbinding", queueOf(holder), "")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, NULL)", first.Name)
	h.Equal(t, "back on its own queue", queueOf(holder), first.Name)
	h.Expect(db.Admin, 5, "SELECT active_limit FROM pgslots.queues WHERE queue = $1", first.Name)
}

func TestNamingAQueueNeedsAGrant(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	group, member := db.Role("group"), db.Role("member")
	db.Admin.Exec("GRANT " + group.Name + " TO " + member.Name + "; SELECT pgslots.create_queue('exports', 1)")
	s := db.Connect(member)
	const named = "SELECT slot_acquire('exports')"
	h.Contains(t, s.Fails("42501", named).Hint, "grant_queue")
	h.Connect(t, db.DSN).Exec(named).Exec("SET ROLE "+member.Name).Fails("42501", named)
	for _, grantee := range []string{group.Name, "public"} {
		db.Admin.Exec("SELECT pgslots.grant_queue('exports', $1), pgslots.grant_queue('exports', $1)", grantee)
		h.Equal(t, "a grant alone binds nobody", queueOf(s), "")
		s.Exec("BEGIN; " + named)
		h.Expect(db.Admin, false, "SELECT slot_try_acquire('exports')")
		s.Exec("COMMIT")
		db.Admin.Exec("SELECT pgslots.revoke_queue('exports', $1)", grantee)
		s.Fails("42501", named)
	}
}

func TestAnyRoleNameWorks(t *testing.T) {
	t.Parallel()
	// Roles are per server, and these cannot be made unique.
	db := h.NewDBOn(t, h.OwnServer(t))
	for _, name := range []string{
		"Mixed Case", `qu"ote's`, `back\slash`, "12345", "-", "NULL", "select", "$$; DROP TABLE x; --", "a,b{c}", "%s %L",
		"new\nline", " ", "отчёты 📊", "PUBLIC", strings.Repeat("n", 63),
	} {
		db.Admin.Exec("CREATE ROLE "+h.Ident(name)).Exec("SELECT pgslots.set_role_limit($1, 1)", name)
		s := h.Connect(t, db.DSN).Exec("SET ROLE " + h.Ident(name))
		h.Equal(t, "the queue", queueOf(s), name)
		s.Exec(h.Acquire).Exec("SELECT slot_acquire($1), slot_acquire()", name)
		h.Expect(db.Admin, true, "SELECT roles = ARRAY[$1] AND active = 1 FROM pgslots.queues WHERE queue = $1", name)
	}
	db.Admin.Fails("42704", "SELECT pgslots.set_role_limit($1, 1)", strings.Repeat("n", 64))
	db.Admin.Fails("42704", "SELECT slot_acquire($1)", strings.Repeat("n", 64))
}

func TestTheCallersSearchPathCannotRedirectAnAcquire(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	db.Admin.Exec(`CREATE SCHEMA decoy; GRANT USAGE ON SCHEMA decoy TO PUBLIC;
		CREATE FUNCTION decoy.to_regrole(text) RETURNS regrole LANGUAGE sql AS 'SELECT 0::regrole'`)
	s := db.Connect(role).Exec("SET search_path = decoy, pg_catalog")
	h.Expect(s, false, "SELECT pgslots.slot_try_acquire()")
	h.Expect(db.Admin, "", `SELECT coalesce(string_agg(proname, ' '), '') FROM pg_proc
		WHERE pronamespace = 'pgslots'::regnamespace AND prosecdef AND NOT coalesce(replace(array_to_string(proconfig, ';'), '"', '') ~ '(^|;)search_path=pg_catalog, pg_temp(;|$)', false)`)
}
