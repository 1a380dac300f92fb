package proxy_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// hungUp is what a raw client panics with once the proxy has closed its connection.
type hungUp struct{}

type tolerant struct{ h.T }

func (tolerant) Fatalf(string, ...any) { panic(hungUp{}) }

// The queue is shut while the client opens its transaction, and open or shut at random afterwards.
func TestNothingCommitsThatTheClientRollsBack(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.shut()
	proxies := []*running{s.running, serve(t, s.DSN, onlyWork)}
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

		func() {
			defer func() {
				if failure := recover(); failure != nil && failure != (hungUp{}) {
					panic(failure)
				}
			}()
			client.t = tolerant{t}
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
		}()
		blocker.Exec("SELECT pgslots.slot_release()")
		h.Expect(s.Admin, 0, "SELECT count(*) FROM items")
		s.AwaitNoLocks()
	})
}

func TestAfterARefusedBeginAClientEndsItBeginsAgainOrIsDisconnected(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	refused := func() *raw {
		client := connectRaw(t, s.dsn(s.role.DSN))
		client.send(simple("BEGIN")).expect("Error:55Q02, Ready:E")
		return client
	}
	stray, limbo, again, prepares, sneaks := refused(), refused(), refused(), refused(), refused()
	again.send(simple(";")).expect("EmptyQueryResponse, Ready:E")
	again.send(simple("BEGIN")).expect("Error:55Q02, Ready:E")
	sneaks.send(simple("PREPARE TRANSACTION 'x'; INSERT INTO items VALUES (1)")).expect("Error:55Q02, Ready:E")
	prepares.send(simple("PREPARE TRANSACTION 'x'")).expect("ROLLBACK, Ready:I")

	s.SetLimit(s.role, 1)
	h.Contains(t, lastWords(stray.send(simple("SELECT 1"))), "FATAL", "08006", "ROLLBACK")
	limbo.send(messages{&pgproto3.Parse{Name: "b", Query: "BEGIN"}}, syncPoint).until("Ready")
	h.Contains(t, lastWords(limbo.send(simple("INSERT INTO items VALUES (1)"))), "FATAL", "08006")
	again.send(extended("BEGIN"), syncPoint).expect("ParseComplete, BindComplete, BEGIN, Ready:T")
	s.AwaitCounts(1, 0)
	h.Expect(s.Admin, 0, "SELECT count(*) FROM items")
}

func TestARefusalFailsOnlyTheWorkAndSparesItsSavepoint(t *testing.T) {
	s := newScene(t, 0, onlyWork)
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
