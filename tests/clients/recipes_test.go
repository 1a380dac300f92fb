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

func TestTheRecipesAsTheManualHasThem(t *testing.T) {
	manual, err := os.ReadFile("../../docs/recipes.md")
	h.Check(t, err)
	var found []string
	for _, section := range strings.Split(string(manual), "\n## ")[1:] {
		client, _, _ := strings.Cut(section, "\n")
		for _, match := range program.FindAllStringSubmatch(section, -1) {
			name, wrong := client, strings.HasPrefix(match[1], "Wrong")
			if wrong {
				name += " wrong"
			}
			found = append(found, name)
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				file := filepath.Join(t.TempDir(), "Report."+match[2])
				h.Check(t, os.WriteFile(file, []byte(match[3]), 0o600))
				runThreeUnderALimitOfOne(t, interpreter(t, file), wrong)
				if !wrong {
					refuseRetryAndEvict(t, client, file, match[3])
				}
			})
		}
	}
	h.Equal(t, "recipes", strings.Join(found, ", "), "psql, psql wrong, psycopg, SQLAlchemy, SQLAlchemy wrong, Django, Django wrong, "+
		"JDBC, node-postgres, node-postgres wrong, database/sql, GORM")
}

func TestTheManualsLongWait(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../../docs/slots.md")
	h.Check(t, err)
	_, section, _ := strings.Cut(string(manual), "\n## Long waits")
	file := filepath.Join(t.TempDir(), "Report.python")
	h.Check(t, os.WriteFile(file, []byte(program.FindStringSubmatch(section)[3]), 0o600))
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

func runThreeUnderALimitOfOne(t *testing.T, args []string, wrong bool) {
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE orders AS SELECT generate_series(1, 4242) AS id; GRANT SELECT ON orders TO PUBLIC")
	locker := h.Connect(t, db.DSN).Exec("BEGIN; LOCK orders")
	var programs []*h.Daemon
	for range 3 {
		programs = append(programs, h.Start(t, connecting(t, role.DSN, args)))
	}

	want := map[bool][4]int{false: {1, 1, 2, 0}, true: {3, 0, 0, 3}}[wrong]
	h.AwaitValue(db.Admin, want, `SELECT ARRAY[(SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND wait_event = 'relation'),
		active, waiting, (SELECT count(*) FROM pgslots.bypassers WHERE query LIKE '%orders%')] FROM pgslots.queues`, role.Name)
	locker.Exec("COMMIT")
	for _, p := range programs {
		code := p.ExitCode()
		h.Contains(t, p.Output.String(), "4242")
		h.Equal(t, "exit code", code, 0)
	}
}
