package upkeep_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestADumpRestoresWhereALimitedRoleIsMissing(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, unwanted := db.LimitedRole(0), db.LimitedRole(0)
	db.Admin.Exec("SELECT pgslots.grant_queue($1, $2), pgslots.bind_role_when($1, $2, 'app.job', '*')", role.Name, unwanted.Name)
	target := h.Cluster(t).DSN()
	h.Psql(t, target, dump(t, db.DSN))
	doctor := func() string { return h.Run(t, h.CLI(t, nil, "doctor", "--dsn", target)).Stdout }
	h.Contains(t, doctor(), "warning  missing_roles", fmt.Sprintf("role %q of queue", role.Name), fmt.Sprintf("role %q of queue", unwanted.Name))

	s := h.Connect(t, target).Exec("CREATE ROLE " + role.Name)
	s.Exec("SELECT pgslots.unbind_role($2), pgslots.revoke_queue($1, $2), pgslots.unbind_role_when($2, 'app.job', '*')", role.Name, unwanted.Name)
	h.Equal(t, "held back once it exists", heldBack(s, role.Name), true)
	h.Contains(t, doctor(), "ok       missing_roles")
}

func TestChangesPassAnAuditTriggerOrNameIt(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, deputy := db.Role("reports"), db.Role("deputy")
	db.Admin.Exec(`CREATE TABLE audit_log (tag text);
		CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit_log VALUES (tg_tag); END';
		GRANT EXECUTE ON FUNCTION pgslots.set_enabled TO ` + deputy.Name + `;
		CREATE EVENT TRIGGER auditor ON ddl_command_end EXECUTE FUNCTION audit()`)
	cli := func(args ...string) h.Output { return h.Run(t, h.CLI(t, nil, append(args, "--dsn", db.DSN)...)) }
	for _, args := range [][]string{{"limit", role.Name, "1"}, {"pause", role.Name}, {"disable"}} {
		db.Admin.Exec("DELETE FROM audit_log")
		out := cli(args...)
		h.Equal(t, args[0]+": "+out.Stderr, out.Code, 0)
		h.Expect(db.Admin, true, "SELECT count(*) > 0 FROM audit_log")
	}

	h.Contains(t, cli("migrate").Stderr, "an event trigger", "audit", "() SET search_path = public")

	// The trigger runs as the owner, so a deputy's own table must not stand in for the log.
	s := db.Connect(deputy).Exec("SET search_path = pg_temp; SET client_min_messages = error")
	db.Admin.Exec("ALTER EVENT TRIGGER auditor DISABLE; DELETE FROM audit_log")
	s.Exec("CREATE TEMP TABLE audit_log (tag text)")
	db.Admin.Exec("ALTER EVENT TRIGGER auditor ENABLE")
	h.Expect(s.Exec("SELECT pgslots.set_enabled(true)"), 0, "SELECT count(*) FROM pg_temp.audit_log")
	h.Expect(db.Admin, 1, "SELECT count(*) FROM audit_log")

	db.Admin.Exec("ALTER EVENT TRIGGER auditor DISABLE; DROP TABLE audit_log; ALTER EVENT TRIGGER auditor ENABLE")
	h.Contains(t, cli("disable").Stderr, "an event trigger stopped", `"audit_log" does not exist`, "auditor")
}

func TestTheOffSwitchWaitsForNoOtherChange(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	waiter := db.Wait(role)
	changer := h.Connect(t, db.DSN).Exec("BEGIN; SELECT pgslots.create_queue('q', 1), pgslots.drop_queue('q')")
	db.Admin.Exec("SELECT pgslots.set_enabled(false)")
	waiter.Admitted()
	changer.Exec("COMMIT")
	h.Expect(db.Admin, false, "SELECT pgslots.is_enabled()")
}

func TestManyQueuesArePublishedInShards(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, member := db.LimitedRole(1), db.Role("member")
	db.Admin.Exec("GRANT " + role.Name + " TO " + member.Name)
	const many = "BEGIN; SET LOCAL pgslots.more_changes = on; SELECT pgslots.%s FROM generate_series(1, 300) n; SET LOCAL pgslots.more_changes = off; "
	holder, waiter := db.Hold(role), db.Wait(member)
	db.Admin.Exec(fmt.Sprintf(many, "create_queue('q' || n, 0)") + "SELECT pgslots.grant_queue('q7', 'public'); COMMIT")
	h.Expect(db.Admin, true, "SELECT pgslots._published() ? 'sharded'")
	s := db.Connect(role)
	h.Expect(s, false, "SELECT slot_try_acquire() OR slot_try_acquire('q7')")
	s.Fails("42501", "SELECT slot_try_acquire('q8')")
	named := db.WaitIn(s, "SELECT slot_acquire('q7')")
	db.Admin.Exec("SELECT pgslots.alter_queue('q7', 1)")
	named.Admitted()

	db.Admin.Exec(fmt.Sprintf(many, "drop_queue('q' || n)") + "SELECT pgslots.create_queue('last', 1); COMMIT")
	s.Fails("42704", "SELECT slot_try_acquire('q7')")
	db.StaysAtHead(waiter, 0)
	holder.Exec("COMMIT")
	waiter.Admitted()
}
