package upkeep_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestTheDatabasesOwnerCanDumpWhatASuperuserInstalled(t *testing.T) {
	t.Parallel()
	for _, db := range []*h.DB{h.NewEmptyDB(t), h.NewReleasedDB(t, 2)} {
		owner := db.Role("owner")
		db.Admin.Exec("ALTER DATABASE " + db.Name + " OWNER TO " + owner.Name)
		h.Equal(t, "warnings", strings.Join(db.Upgrade().Warnings, "\n"), "")
		db.Admin.Exec("SELECT pgslots.batch_set_destination('events'), pgslots.batch_enqueue('events', 'precious')")
		h.Contains(t, dump(t, owner.DSN), "precious")
		db.Connect(owner).Fails("42501", "SELECT pgslots.set_enabled(false)")
	}
}

func TestRolesWhoseBackupsWouldFailAreNamed(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	backup, partial, allData := db.Role("backup"), db.Role("partial"), db.Role("all_data")
	db.Admin.Exec("CREATE TABLE orders (id serial); GRANT SELECT ON orders, orders_id_seq TO " + backup.Name +
		"; GRANT SELECT ON orders TO " + partial.Name + "; GRANT pg_read_all_data TO " + allData.Name)
	dump(t, backup.DSN)

	warnings := strings.Join(db.Upgrade().Warnings, "\n")
	h.Contains(t, warnings, "pg_dump", backup.Name, "GRANT SELECT")
	h.Equal(t, "others named", strings.Contains(warnings, partial.Name) || strings.Contains(warnings, allData.Name), false)
	h.Contains(t, h.Run(t, h.Tool(t, "pg_dump", backup.DSN)).Stderr, "permission denied")
	h.Equal(t, "warnings when nothing is added", len(db.Upgrade().Warnings), 0)

	db.Admin.Exec(strings.ReplaceAll(fromTheManual(t, "sql", "TO backup"), "backup", backup.Name))
	dump(t, backup.DSN)
}

func TestARoleThatWasToReadFutureTablesIsNamed(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	backup, stranger := db.Role("backup"), db.Role("stranger")
	db.Admin.Exec("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO " + backup.Name)
	warnings := strings.Join(db.Upgrade().Warnings, "\n")
	h.Contains(t, warnings, backup.Name)
	h.Equal(t, "a stranger named", strings.Contains(warnings, stranger.Name), false)
}

func TestABackupRoleCanDumpTheTablesThatAnUpgradeAdds(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 2)
	backup := db.Role("backup")
	db.Admin.Exec(strings.ReplaceAll(fromTheManual(t, "sql", "TO backup"), "backup", backup.Name))
	// Stands in for a migration's new table: it appears after the installer has noted what exists.
	db.Admin.Exec(`CREATE FUNCTION add_table() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN CREATE TABLE IF NOT EXISTS pgslots._added (id serial); END';
		CREATE EVENT TRIGGER add_table ON ddl_command_end WHEN TAG IN ('CREATE VIEW') EXECUTE FUNCTION add_table()`)
	h.Equal(t, "warnings", strings.Join(db.Upgrade().Warnings, "\n"), "")
	h.Contains(t, dump(t, backup.DSN), "COPY pgslots._added")
}

func TestARestoreWithoutPrivilegesIsDiagnosedAndCured(t *testing.T) {
	t.Parallel()
	archive := filepath.Join(t.TempDir(), "archive")
	dump(t, h.NewDB(t).DSN, "--format=custom", "--file", archive)
	for _, defaults := range []string{"GRANT EXECUTE ON FUNCTIONS TO", "REVOKE EXECUTE ON FUNCTIONS FROM"} {
		db := h.NewEmptyDB(t)
		role := db.Role("unlimited")
		db.Admin.Exec("ALTER DEFAULT PRIVILEGES " + defaults + " PUBLIC")
		h.Succeed(t, h.Tool(t, "pg_restore", "--exit-on-error", "-O", "-x", "--dbname", db.DSN, archive))
		for _, dsn := range []string{db.DSN, role.DSN} {
			out := h.Run(t, h.CLI(t, nil, "doctor", "--dsn", dsn))
			h.Equal(t, out.Stdout, out.Code, 1)
			h.Contains(t, out.Stdout, "fault    privileges", `"pgslots migrate"`)
		}
		proxy := h.StartProxy(t, db.DSN)
		client := h.Connect(t, h.Via(t, proxy.Address, role.DSN))
		h.Contains(t, client.Fails("42501", "SELECT random()").Hint, "pgslots migrate")
		proxy.AwaitOutput("pgslots migrate.*database=" + db.Name)

		db.Upgrade()
		client.Exec("SELECT slot_acquire()").Fails("42501", "SELECT pgslots.set_enabled(false)")
		h.Contains(t, h.Succeed(t, h.CLI(t, nil, "doctor", "--dsn", db.DSN)).Stdout, "ok       privileges")
		expectSameDefinitions(t, db.Admin.Exec("ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO PUBLIC").Conn.Config().ConnString(), h.NewDB(t).DSN)
	}
}

func TestDoctorNamesRolesThatMayNotTakeASlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("forgotten")
	db.Admin.Exec("REVOKE EXECUTE ON FUNCTION pgslots.slot_hold FROM PUBLIC; REVOKE CONNECT ON DATABASE " + db.Name + " FROM PUBLIC; GRANT CONNECT ON DATABASE " + db.Name + " TO " + role.Name)
	h.Contains(t, h.Succeed(t, h.CLI(t, nil, "doctor", "--dsn", db.DSN)).Stdout, "warning  privileges", role.Name)
}

// fromTheManual returns the block of docs/install.md in that language that has the words.
func fromTheManual(t *testing.T, language, words string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/install.md")
	h.Check(t, err)
	for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(manual), -1) {
		if strings.Contains(block[1], words) {
			return block[1]
		}
	}
	t.Fatalf("the manual has no block with %q", words)
	return ""
}

func TestTheRecipeForACheckedInSchema(t *testing.T) {
	t.Parallel()
	source, built := h.NewDB(t), h.NewEmptyDB(t)
	role := source.LimitedRole(0)
	source.Admin.Exec("CREATE TABLE orders (id integer); CREATE VIEW dashboard AS SELECT queue FROM pgslots.queues; CREATE VIEW gated AS SELECT slot_acquire()")
	path := strings.Join([]string{filepath.Dir(h.CLI(t, nil).Path), h.Binaries(t), os.Getenv("PATH")}, string(os.PathListSeparator))
	recipe := h.Command(t, []string{"PATH=" + path, "DATABASE_URL=" + source.DSN, "TEST_DATABASE_URL=" + built.DSN},
		"sh", "-ec", fromTheManual(t, "sh", "schema.sql"))
	recipe.Dir = t.TempDir()
	h.Succeed(t, recipe)

	s := built.Admin.Exec("SET ROLE " + role.Name).Exec("SELECT slot_acquire()").Exec("RESET ROLE").Exec("SELECT FROM gated, orders")
	built.SetLimit(role, 0)
	h.Expect(s, false, "SELECT slot_try_acquire(queue) FROM dashboard")
	h.Equal(t, "warnings of a later migrate", len(built.Upgrade().Warnings), 0)

	checkedIn, err := os.ReadFile(filepath.Join(recipe.Dir, "schema.sql"))
	h.Check(t, err)
	h.Equal(t, "the file has a limit in it", strings.Contains(string(checkedIn), role.Name), false)
}
