package proxy_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// The queue is shut while the client opens its transaction, and open or shut at random afterwards.
func TestNothingCommitsThatTheClientRollsBack(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.shut()
	proxies := []*running{s.running, serve(t, s.DSN, allQueries)}
	blocker, names := s.Connect(s.role), slices.Sorted(maps.Keys(ways))
	const insert = "INSERT INTO items VALUES (1)"
	alone := []string{"BEGIN", "begin work", "START TRANSACTION ISOLATION LEVEL SERIALIZABLE", "/* /* */ */ BEGIN;"}
	together := [][]string{
		{"SET work_mem = '1MB'", "BEGIN"}, {"SELECT 1", "BEGIN"}, {"TABLE items", "BEGIN"}, {"BEGIN", insert}, {"COMMIT", "BEGIN"},
		{"BEGIN", "COMMIT AND CHAIN"}, {"BEGIN", "SAVEPOINT a"}, {"SELECT '" + strings.Repeat(";", 9000) + "'", "BEGIN"},
		{"BEGIN", "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END"},
	}
	later := []string{insert, insert, "SELECT 1", "", "ROLLBACK AND CHAIN", "BEGIN", "ROLLBACK TO a", "SET work_mem = '1MB'"}
	laterTogether := []string{"ROLLBACK; BEGIN", "ROLLBACK AND CHAIN; " + insert, "ROLLBACK TO a; " + insert, "ABORT; BEGIN; " + insert}

	rapid.Check(t, func(t *rapid.T) {
		client := connectRaw(t, proxies[rapid.IntRange(0, 1).Draw(t, "proxy")].dsn(s.role.DSN))
		send := func(sql string) string { return ways[rapid.SampledFrom(names).Draw(t, "way")](client, sql) }
		mustBeOpen := func(answer string) { h.Equal(t, "idle after "+answer, strings.HasSuffix(answer, "Ready:I"), false) }
		blocker.Exec("SELECT pgslots.slot_hold()")
		switch statements := rapid.SampledFrom(together).Draw(t, "statements"); rapid.IntRange(0, 2).Draw(t, "opening") {
		case 0:
			mustBeOpen(send(rapid.SampledFrom(alone).Draw(t, "begin")))
		case 1:
			mustBeOpen(client.send(simple(strings.Join(statements, "; "))).until("Ready"))
		default:
			mustBeOpen(client.send(extended(statements[0]), extended(statements[1]), syncPoint).until("Ready"))
		}

		for range rapid.IntRange(1, 5).Draw(t, "steps") {
			if rapid.Bool().Draw(t, "free the slot") {
				blocker.Exec("SELECT pgslots.slot_release()")
			}
			if rapid.IntRange(0, 3).Draw(t, "several") == 3 {
				mustBeOpen(client.send(simple(rapid.SampledFrom(laterTogether).Draw(t, "text"))).until("Ready"))
			} else {
				mustBeOpen(send(rapid.SampledFrom(later).Draw(t, "statement")))
			}
		}
		h.Contains(t, send("ROLLBACK"), "ROLLBACK, Ready:I")
		blocker.Exec("SELECT pgslots.slot_release()")
		h.Expect(s.Admin, 0, "SELECT count(*) FROM items")
		s.AwaitNoLocks()
	})
}

func TestARefusalFailsOnlyTheWorkAndSparesItsSavepoint(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	client := s.client().Exec("BEGIN").Exec("SET LOCAL work_mem = '3MB'").Exec("SAVEPOINT a")
	client.Fails("55Q02", "INSERT INTO items VALUES (1)")
	client.Fails("25P02", "INSERT INTO items VALUES (2)")
	client.Fails("55Q02", "ROLLBACK TO a; INSERT INTO items VALUES (3)")
	s.SetLimit(s.role, 1)
	client.Exec("ROLLBACK TO a; INSERT INTO items VALUES (4)")
	s.AwaitCounts(1, 0)
	h.Expect(client, "3MB", "SHOW work_mem")
	h.Expect(client.Exec("COMMIT"), 4, "SELECT sum(id) FROM items")
	h.Equal(t, "notices", len(client.Notices), 0)
}

func TestARollbackAfterAWaitInPlaceLeavesNothingInTheServersLog(t *testing.T) {
	inParallel(t)
	cluster := h.Cluster(t, "logging_collector=on")
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", cluster.DSN()))
	admin := h.Connect(t, cluster.DSN()).Exec("SELECT pgslots.set_role_limit(current_user, 1)")
	client := h.Connect(t, serve(t, cluster.DSN(), proxy.Config{}).dsn(cluster.DSN()))
	for range 2 {
		client.Exec("BEGIN").Exec("SELECT 1").Exec(work).Exec("ROLLBACK")
	}
	client.Exec("DO $$ BEGIN RAISE LOG 'the last line'; END $$")
	const log = "SELECT pg_read_file(pg_current_logfile())"
	h.AwaitValue(admin, true, log+" LIKE '%the last line%'")
	h.Expect(admin, false, log+" LIKE '%own a lock%'")
}
