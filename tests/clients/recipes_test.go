//go:build clients

package clients_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// program matches a block of code, and the line that introduces it.
var program = regexp.MustCompile("([^\n]*)\n\n```(\\w+)\n((?s:.*?))```")

// firstProgram gives the first block of code under a heading of the manual.
func firstProgram(t *testing.T, page, heading string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/" + page)
	h.Check(t, err)
	_, section, found := strings.Cut(string(manual), "\n## "+heading)
	h.Equal(t, page+" has "+heading, found, true)
	return program.FindStringSubmatch(section)[3]
}

func TestTheRecipesAsTheManualHasThem(t *testing.T) {
	manual, err := os.ReadFile("../../docs/recipes.md")
	h.Check(t, err)
	var found []string
	run := func(name, client, language, source string) {
		found = append(found, name)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			file, wrong := filepath.Join(t.TempDir(), "Report."+language), strings.HasSuffix(name, "wrong")
			h.Check(t, os.WriteFile(file, []byte(source), 0o600))
			if client == "Prisma" {
				generatePrismaClient(t, filepath.Dir(file))
			}
			args, trial := interpreter(t, file), newTrial(t)
			if trial.runThreeUnderALimitOfOne(args, wrong); wrong {
				return
			}
			if client != "psql" {
				trial.answersRefusals(args)
			}
			trial.refuseRetryAndEvict(client, file, source)
		})
	}
	for _, section := range strings.Split(string(manual), "\n## ")[1:] {
		client, _, _ := strings.Cut(section, "\n")
		for _, match := range program.FindAllStringSubmatch(section, -1) {
			switch language, source := match[2], match[3]; {
			case language == "sql": // PostgREST has a test of its own.
			case strings.HasPrefix(match[1], "Wrong"):
				run(client+" wrong", client, language, source)
			case client == "SQLAlchemy":
				run("SQLAlchemy 2", client, "python-sqlalchemy2", source)
				run("SQLAlchemy 1.4", client, language, strings.Replace(source, `"postgresql+psycopg://"`, `"postgresql://", future=True`, 1))
			default:
				run(client, client, language, source)
			}
		}
	}
	h.Equal(t, "recipes", strings.Join(found, ", "), "psql, psql wrong, psycopg, SQLAlchemy 2, SQLAlchemy 1.4, Django, Django wrong, Rails, "+
		"JDBC, node-postgres, node-postgres wrong, knex, Prisma, database/sql, GORM")
}

func generatePrismaClient(t *testing.T, folder string) {
	schema, err := os.ReadFile("testdata/schema.prisma")
	h.Check(t, err)
	h.Check(t, os.WriteFile(filepath.Join(folder, "schema.prisma"), schema, 0o600))
	h.Check(t, os.Symlink(os.Getenv("NODE_PATH"), filepath.Join(folder, "node_modules")))
	// Otherwise it reports to its makers, and downloads an engine that only migrations use.
	generate := h.Command(t, []string{"CHECKPOINT_DISABLE=1", "PRISMA_SCHEMA_ENGINE_BINARY=/bin/false"}, "node", "node_modules/.bin/prisma", "generate")
	generate.Dir = folder
	h.Succeed(t, ownShare(generate))
}

func TestTheManualsLongWait(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "Report.python")
	h.Check(t, os.WriteFile(file, []byte(firstProgram(t, "slots.md", "Long waits")), 0o600))
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("CREATE TABLE orders AS SELECT generate_series(1, 4242) AS id; GRANT SELECT ON orders TO PUBLIC")
	report := h.Start(t, connecting(t, role.DSN, interpreter(t, file)))
	db.AwaitCounts(0, 1)
	db.Admin.Exec("CREATE INDEX CONCURRENTLY ON orders (id)")
	db.SetLimit(role, 1)
	h.Equal(t, "exit code", report.ExitCode(), 0)
	h.Contains(t, report.Output.String(), "4242")
}

func (t trial) runThreeUnderALimitOfOne(args []string, wrong bool) {
	db, role := t.db, t.role
	locker := h.Connect(t, db.DSN).Exec("BEGIN; LOCK orders")
	var programs []*h.Daemon
	for range 3 {
		programs = append(programs, h.Start(t, connecting(t.T, role.DSN, args)))
	}

	want := map[bool][4]int{false: {1, 1, 2, 0}, true: {3, 0, 0, 3}}[wrong]
	h.AwaitValue(db.Admin, want, `SELECT ARRAY[(SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND wait_event = 'relation'),
		active, waiting, (SELECT count(*) FROM pgslots.bypassers WHERE query LIKE '%orders%')] FROM pgslots.queues`, role.Name)
	if !wrong {
		h.Expect(db.Admin, "acme acme acme", "SELECT string_agg(key, ' ') FROM pgslots.tickets")
	}
	locker.Exec("COMMIT")
	for _, p := range programs {
		code := p.ExitCode()
		h.Contains(t, p.Output.String(), "4242")
		h.Equal(t, "exit code", code, 0)
	}
}

// refusals are the settings under which a request gets each HTTP status.
var refusals = []struct{ settings, status string }{
	{`{"active_limit": 0, "queue_timeout": "1ms"}`, "503"},
	{`{"key_max_waiting": 0, "queue_timeout": null}`, "429"},
}

func (t trial) answersRefusals(args []string) {
	for _, r := range refusals {
		t.configure(r.settings)
		h.Contains(t, h.Succeed(t, connecting(t.T, t.role.DSN, args)).Stdout, r.status+" busy\n")
	}
	t.configure(`{"active_limit": 1, "key_max_waiting": null}`)
}
