package upkeep_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
)

func inDatabase(cluster *localpg.Cluster, name string) string {
	return strings.Replace(cluster.DSN(), "/postgres?", "/"+name+"?", 1)
}

func dump(t *testing.T, dsn string, options ...string) string {
	t.Helper()
	return h.Succeed(t, h.Tool(t, "pg_dump", append(options, dsn)...)).Stdout
}

// configured starts a server whose roles were created before anything else, so that their numbers are the first
// that another new server hands out too.
func configured(t *testing.T) (*localpg.Cluster, *h.Session) {
	t.Helper()
	cluster := h.Cluster(t)
	s := h.Connect(t, cluster.DSN()).Exec("CREATE ROLE dropped; CREATE ROLE dropped_too; CREATE ROLE before; CREATE ROLE kept")
	migrate(t, cluster.DSN())
	s.Exec(`SELECT pgslots.set_role_limit(role, 0) FROM unnest('{dropped,dropped_too,before,kept}'::text[]) role;
		SELECT pgslots.grant_queue('kept', 'dropped'), pgslots.grant_queue('kept', 'before');
		DROP ROLE dropped, dropped_too; ALTER ROLE before RENAME TO renamed`)
	return cluster, s
}

const configuredLimits = "dropped 0 {} {}; dropped_too 0 {} {}; kept 0 {kept} {renamed}; renamed 0 {renamed} {}"

func expectConfigured(t *testing.T, dsn string) {
	t.Helper()
	s := h.Connect(t, dsn)
	h.Expect(s, configuredLimits, limits)
	h.Equal(t, "held back", [2]bool{heldBack(s, "kept"), heldBack(s, "renamed")}, [2]bool{true, true})
	waiter := (&h.DB{T: t, Admin: s}).WaitIn(h.Connect(t, dsn).Exec("SET ROLE kept"), "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT slot_acquire()")
	s.Exec("SELECT pgslots.set_role_limit('kept', 1)")
	waiter.Admitted().Exec("COMMIT")
	s.Exec("SELECT pgslots.set_role_limit('kept', 0)")
	h.Expect(s, configuredLimits, limits)
}

func TestLimitsSurviveARestoreIntoAnotherServer(t *testing.T) {
	t.Parallel()
	source, old := configured(t)
	target := h.Cluster(t)
	// The numbers of the dropped roles now belong to a stranger, and to a role that has a queue of its own.
	s := h.Connect(t, target.DSN()).Exec("CREATE ROLE innocent; CREATE ROLE kept; CREATE ROLE other; CREATE ROLE renamed")
	h.Expect(old, h.Value[uint32](s, "SELECT 'innocent'::regrole::oid"), "SELECT min(role_oid) FROM pgslots._queue_role")

	h.Contains(t, h.Run(t, h.CLI(t, nil, "doctor", "--dsn", source.DSN())).Stdout, `role "before"`, `"renamed"`, "before the next backup")
	// Only the rename is noted, so that the dump still has the dropped roles.
	old.Exec("UPDATE pgslots._queue_role SET seen_name = 'renamed' WHERE seen_name = 'before'")

	archive := filepath.Join(t.TempDir(), "archive")
	dump(t, source.DSN(), "--format=custom", "--file", archive)
	s.Exec("CREATE DATABASE parallel")
	h.Succeed(t, h.Tool(t, "pg_restore", "--exit-on-error", "--jobs=3", "--dbname", inDatabase(target, "parallel"), archive))
	h.Psql(t, target.DSN(), dump(t, source.DSN()))

	for _, dsn := range []string{target.DSN(), inDatabase(target, "parallel")} {
		restored := h.Connect(t, dsn)
		h.Equal(t, "strangers held back", heldBack(restored, "innocent") || heldBack(restored, "other"), false)
		expectConfigured(t, dsn)
	}
	h.Succeed(t, h.Tool(t, "pg_restore", "--exit-on-error", "--clean", "--dbname", inDatabase(target, "parallel"), archive))
	expectConfigured(t, inDatabase(target, "parallel"))
}

func TestLimitsSurviveCopiesWithinAServer(t *testing.T) {
	t.Parallel()
	source, s := configured(t)
	create := func(name string) string {
		s.Exec("CREATE DATABASE " + name)
		return inDatabase(source, name)
	}

	h.Psql(t, create("whole"), dump(t, source.DSN(), "--inserts"))
	s.Exec("CREATE DATABASE copied TEMPLATE whole").Exec("ALTER DATABASE whole RENAME TO moved")
	expectConfigured(t, inDatabase(source, "copied"))
	expectConfigured(t, inDatabase(source, "moved"))

	h.Psql(t, create("public_only"), dump(t, source.DSN(), "--exclude-schema=pgslots"))

	structure := create("structure")
	h.Psql(t, structure, dump(t, source.DSN(), "--schema-only"))
	early := h.Connect(t, structure)
	h.Equal(t, "held back with no rows restored", heldBack(early, "kept"), false)
	h.Equal(t, "version found", migrate(t, structure).From > 0, true)
	h.Psql(t, structure, dump(t, source.DSN(), "--data-only"))
	h.Equal(t, "held back once the rows are in", heldBack(early, "kept"), true)
	expectConfigured(t, structure)

	untriggered := create("untriggered")
	migrate(t, untriggered)
	h.Psql(t, untriggered, dump(t, source.DSN(), "--data-only", "--disable-triggers"))
	expectConfigured(t, untriggered)

	bare := create("bare")
	h.Psql(t, bare, dump(t, source.DSN(), "--no-acl", "--no-owner"))
	h.Connect(t, bare).Exec("GRANT USAGE ON SCHEMA pgslots TO PUBLIC; SET SESSION AUTHORIZATION kept").
		Fails("42501", "SELECT pgslots.set_enabled(false)")
	migrate(t, bare)
	expectConfigured(t, bare)

	s.Exec("CREATE ROLE backup IN ROLE pg_read_all_data")
	h.Contains(t, dump(t, source.DSN(), "--role=backup"), "COPY pgslots._queue_role")
}

func TestLimitsSurvivePgUpgrade(t *testing.T) {
	t.Parallel()
	old, _ := configured(t)
	h.Check(t, old.Stop(t.Context()))
	data := filepath.Join(old.Dir, "upgraded")
	upgraded := *old
	upgraded.Data = data
	h.Check(t, upgraded.Init(t.Context()))
	h.Check(t, old.Tool(t.Context(), "pg_upgrade", "--username", "postgres", "--old-bindir", old.Binaries,
		"--new-bindir", old.Binaries, "--old-datadir", old.Data, "--new-datadir", data))
	h.Check(t, upgraded.Start(t.Context()))
	expectConfigured(t, upgraded.DSN())
}

func TestAStandbyQueuesByThePrimarysLimits(t *testing.T) {
	t.Parallel()
	primary, s := configured(t)
	standby := h.Standby(t, primary)

	replica := &h.DB{T: t, Admin: h.Connect(t, standby.DSN())}
	h.Expect(replica.Admin, true, "SELECT pg_is_in_recovery()")
	var line []h.Waiter
	for range 3 {
		line = append(line, replica.WaitIn(h.Connect(t, standby.DSN()).Exec("SET ROLE kept"), h.Acquire))
	}
	setLimit := func(limit int) {
		s.Exec(fmt.Sprintf("SELECT pgslots.set_role_limit('kept', %d)", limit))
		h.AwaitValue(replica.Admin, limit, "SELECT active_limit FROM pgslots.queues WHERE queue = 'kept'")
	}
	setLimit(2)
	line[0].Admitted()
	line[1].Admitted()
	setLimit(1)
	line[0].Exec("COMMIT")
	replica.StaysAtHead(line[2], 0)
	h.Equal(t, "held back on the primary", heldBack(s, "kept"), false)
	h.Check(t, standby.Tool(t.Context(), "pg_ctl", "promote", "--pgdata", standby.Data))
	replica.AwaitCounts(1, 1)
	line[1].Exec("COMMIT")
	line[2].Admitted()
}
