package upkeep_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
	"github.com/pgslots/pgslots/pgslots/schema"
)

// emptyDB is a database without pgslots, and its owner, who is no superuser.
func emptyDB(t *testing.T) (*h.DB, pgtest.Role) {
	t.Helper()
	db := h.NewEmptyDB(t)
	owner := db.Role("owner")
	db.Admin.Exec("ALTER DATABASE " + db.Name + " OWNER TO " + owner.Name)
	return db, owner
}

func migrate(t *testing.T, dsn string) schema.Result {
	t.Helper()
	result, err := schema.Migrate(t.Context(), h.Config(t, dsn))
	h.Check(t, err)
	return result
}

func script(t *testing.T) string {
	t.Helper()
	text, err := schema.Script()
	h.Check(t, err)
	return text
}

func TestAnOwnerWhoIsNoSuperuserCanInstall(t *testing.T) {
	t.Parallel()
	db, owner := emptyDB(t)
	role := db.Role("reports")
	_, err := schema.Migrate(t.Context(), h.Config(t, role.DSN))
	h.Contains(t, h.WantSQLState(t, "a stranger's install", err, "42501").Hint, "owner")

	result := migrate(t, owner.DSN)
	h.Equal(t, "versions", [2]int{result.From, result.To}, [2]int{0, schema.Latest})
	h.Equal(t, "warnings", len(result.Warnings), 1)
	h.Contains(t, result.Warnings[0], "deadlock_timeout", "256")

	db.Connect(owner).Exec("SELECT pgslots.set_role_limit($1, 1)", role.Name)
	holder, first, second := db.Hold(role), db.Wait(role), db.Wait(role)
	holder.Exec("COMMIT")
	first.Admitted().Exec("COMMIT")
	second.Admitted()

	if db.ServerVersion() >= 15 {
		db.Admin.Exec("GRANT SET ON PARAMETER deadlock_timeout TO " + owner.Name)
		defer db.Admin.Exec("REVOKE SET ON PARAMETER deadlock_timeout FROM " + owner.Name)
		h.Equal(t, "warnings after the grant", len(migrate(t, owner.DSN).Warnings), 0)
	}
}

func TestMigratingAgainKeepsLimitsGrantsAndTheLine(t *testing.T) {
	t.Parallel()
	db, owner := emptyDB(t)
	migrate(t, owner.DSN)
	role, deputy := db.LimitedRole(1), db.Role("deputy")
	db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.set_role_limit TO " + deputy.Name)
	holder, first, second := db.Hold(role), db.Wait(role), db.Wait(role)

	h.Equal(t, "version found", migrate(t, db.DSN).From, schema.Latest)
	h.Psql(t, db.DSN, script(t))
	h.Expect(db.Admin, owner.Name, "SELECT string_agg(DISTINCT pg_get_userbyid(proowner), ' ') FROM pg_proc WHERE pronamespace = 'pgslots'::regnamespace")
	db.StaysAtHead(first, 0)
	holder.Exec("COMMIT")
	first.Admitted()
	db.Connect(deputy).Exec("SELECT pgslots.set_role_limit($1, 2)", role.Name)
	second.Admitted()
}

// Writing those rows with no lock fails, or fails a claim, when it meets the claim's TRUNCATE.
func TestMigratingAgainLeavesTheMessageTablesCatalogRowsAlone(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	const versions = "SELECT string_agg(xmin::text, ' ' ORDER BY oid) FROM pg_class WHERE relname LIKE '\\_batch\\_message%'"
	before := h.Value[string](db.Admin, versions)
	db.Admin.Exec("GRANT SELECT ON pgslots.batch_dead_letters TO PUBLIC")
	migrate(t, db.DSN)
	h.Expect(db.Admin, before, versions)
	h.Expect(db.Admin, false, "SELECT has_table_privilege('public', 'pgslots.batch_dead_letters', 'SELECT')")
}

func TestSeveralInstallersAtOnce(t *testing.T) {
	t.Parallel()
	db, owner := emptyDB(t)
	db.Admin.Exec("ALTER DATABASE " + db.Name + " SET default_transaction_isolation = serializable")
	db.Admin.Exec("ALTER DATABASE " + db.Name + " SET lock_timeout = '1ms'")
	var results []<-chan int
	for range 5 {
		results = append(results, h.Go(func() int {
			result, err := schema.Migrate(t.Context(), h.Config(t, owner.DSN))
			if err != nil {
				t.Error(err)
			}
			return result.To - result.From
		}))
	}
	applied := 0
	for _, result := range results {
		applied += h.Receive(t, "an installer", result)
	}
	h.Equal(t, "migrations applied", applied, schema.Latest)
}

func TestANewerSchemaIsLeftAlone(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("UPDATE pgslots.schema_version SET version = version + 1")
	config := h.Config(t, db.DSN)
	_, migrateErr := schema.Migrate(t.Context(), config)
	_, uninstallErr := schema.Uninstall(t.Context(), config, true)
	h.Equal(t, "both refused", errors.Is(migrateErr, schema.ErrNewer) && errors.Is(uninstallErr, schema.ErrNewer), true)
	db.Admin.Fails("55Q90", script(t))
	version, err := schema.Version(t.Context(), config)
	h.Check(t, err)
	h.Equal(t, "version", version, schema.Latest+1)
}

func TestTheScriptInstallsWhatMigrateDoes(t *testing.T) {
	t.Parallel()
	migrated := h.NewDB(t)
	scripted, _ := emptyDB(t)
	const settings = "SELECT concat(current_user, current_setting('role'), current_setting('search_path'), current_setting('lock_timeout'))"
	before := h.Value[string](scripted.Admin, settings)
	h.Expect(scripted.Admin.Exec("BEGIN").Exec(script(t)), before, settings)
	scripted.Admin.Exec("COMMIT")
	h.Equal(t, "has a Flyway placeholder", strings.Contains(script(t), "${"), false)

	h.Equal(t, "dump", unstable.ReplaceAllString(dump(t, scripted.DSN), ""), unstable.ReplaceAllString(dump(t, migrated.DSN), ""))
}

func TestDefaultPrivilegesNeitherOpenNorCloseIt(t *testing.T) {
	t.Parallel()
	db, owner := emptyDB(t)
	app, other := db.Role("app"), db.Role("other")
	installer := db.Connect(owner).Exec("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
	for _, kind := range []string{"TABLES", "FUNCTIONS", "SCHEMAS"} {
		installer.Exec(fmt.Sprintf("ALTER DEFAULT PRIVILEGES GRANT ALL ON %s TO %s", kind, app.Name))
	}
	migrate(t, owner.DSN)
	s := db.Connect(app)
	s.Fails("42501", "SELECT pgslots.set_enabled(false)")
	s.Fails("42501", "DELETE FROM pgslots._queue")
	s.Fails("42501", "CREATE TABLE pgslots.mine ()")
	db.SetLimit(other, 1)
	db.Hold(other)
}

func TestSchemaPublicIsOptionalAndNeverOverwritten(t *testing.T) {
	t.Parallel()
	for cause, setup := range map[string]string{
		"no schema public": "DROP SCHEMA public",
		"may not create":   "ALTER SCHEMA public OWNER TO CURRENT_USER; REVOKE CREATE ON SCHEMA public FROM PUBLIC",
		"another function": "CREATE FUNCTION slot_acquire() RETURNS integer LANGUAGE sql RETURN 42",
	} {
		db, owner := emptyDB(t)
		db.Admin.Exec(setup)
		h.Contains(t, strings.Join(migrate(t, owner.DSN).Warnings, "\n"), cause, "pgslots.slot_acquire()")
		h.Expect(db.Connect(db.LimitedRole(0)), false, "SELECT pgslots.slot_try_acquire()")
		if cause == "another function" {
			_, err := schema.Uninstall(t.Context(), h.Config(t, owner.DSN), false)
			h.Check(t, err)
			h.Expect(db.Admin, 42, "SELECT slot_acquire()")
		}
	}
}

func TestSomeoneElsesSchemaIsNotTakenOver(t *testing.T) {
	t.Parallel()
	db, _ := emptyDB(t)
	db.Admin.Exec("CREATE SCHEMA pgslots; CREATE TABLE pgslots.precious ()")
	_, err := schema.Migrate(t.Context(), h.Config(t, db.DSN))
	h.WantSQLState(t, "install", err, "42P06")
	removed, err := schema.Uninstall(t.Context(), h.Config(t, db.DSN), true)
	h.Check(t, err)
	h.Equal(t, "removed", removed, false)
}

func TestUninstallRemovesPgslotsAndNothingElse(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	uninstall := func(force bool) error {
		_, err := schema.Uninstall(t.Context(), h.Config(t, db.DSN), force)
		return err
	}
	for _, definition := range []string{"SELECT * FROM pgslots.queues", "SELECT slot_acquire()"} {
		db.Admin.Exec("CREATE VIEW dashboard AS " + definition)
		h.Contains(t, h.WantSQLState(t, "uninstall", uninstall(true), "2BP01").Message, "dashboard")
		db.Admin.Exec("DROP VIEW dashboard")
	}
	db.Admin.Exec("CREATE TABLE pgslots.mine ()")
	h.Contains(t, h.WantSQLState(t, "uninstall", uninstall(true), "2BP01").Message, "mine")
	db.Admin.Exec("DROP TABLE pgslots.mine")

	role := db.LimitedRole(0)
	first, second := db.Wait(role), db.Wait(role)
	h.Equal(t, "refused while in use", errors.Is(uninstall(false), schema.ErrInUse), true)
	h.Check(t, uninstall(true))
	for _, waiter := range []h.Waiter{first, second} {
		h.Equal(t, "the waiter failed", h.Receive(t, "the end of the wait", waiter.Result) != nil, true)
	}
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pg_proc WHERE prosrc LIKE '%pgslots%'")
	version, err := schema.Version(t.Context(), h.Config(t, db.DSN))
	h.Check(t, err)
	h.Equal(t, "version", version, 0)
}
