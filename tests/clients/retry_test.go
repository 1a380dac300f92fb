//go:build clients

package clients_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// trial is a database in which a role can be refused and evicted.
type trial struct {
	*testing.T
	db   *h.DB
	role pgtest.Role
}

func newTrial(tt *testing.T) trial {
	t := trial{T: tt, db: h.NewDB(tt)}
	t.role = t.db.LimitedRole(1)
	t.configure(`{"key_from": "app.tenant"}`)
	t.db.Admin.Exec("CREATE TABLE orders AS SELECT generate_series(1, 4242) AS id; CREATE TABLE visits (); GRANT ALL ON orders, visits TO PUBLIC")
	return t
}

func (t trial) configure(settings string) {
	t.db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", t.role.Name, settings)
}

const refusal = "is paused"

func (t trial) whileRefusing(step func()) {
	t.db.Admin.Exec("SELECT pgslots.pause_queue($1, reject => true)", t.role.Name)
	step()
	t.db.Admin.Exec("SELECT pgslots.resume_queue($1)", t.role.Name)
}

func (t trial) evict(flags ...string) {
	pid := h.Value[string](t.db.Admin, "SELECT pid::text FROM pgslots.tickets")
	h.Succeed(t, h.CLI(t, nil, append([]string{"evict", pid, "--dsn", t.db.DSN}, flags...)...))
	t.db.AwaitCounts(0, 0)
}

// evictAt evicts the program that start leaves waiting for the table.
func (t trial) evictAt(table string, start func(), flags ...string) {
	locker := h.Connect(t, t.db.DSN).Exec("BEGIN; LOCK " + table)
	start()
	h.AwaitValue(t.db.Admin, 1, "SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND wait_event = 'relation'", t.role.Name)
	t.evict(flags...)
	locker.Exec("COMMIT")
}

func (t trial) refuseRetryAndEvict(client, file, recipe string) {
	if client == "psql" {
		t.runAgainEachTime(interpreter(t.T, file))
		return
	}
	drivers, err := filepath.Glob("testdata/retry/" + strings.ReplaceAll(client, "/", "-") + ".*")
	h.Check(t, err)
	h.Equal(t, "programs in testdata/retry for "+client, len(drivers), 1)
	driver, err := os.ReadFile(drivers[0])
	h.Check(t, err)
	if client == "JDBC" { // Java runs a file's first class.
		recipe = strings.Replace(recipe, "class Report", string(driver)+"class Report", 1)
	} else {
		recipe += string(driver)
	}
	h.Check(t, os.WriteFile(file, []byte(recipe), 0o600))
	cmd := connecting(t.T, t.role.DSN, interpreter(t.T, file))
	input, err := cmd.StdinPipe()
	h.Check(t, err)
	p := &retrier{trial: t, input: input, program: h.Start(t, cmd)}
	p.program.AwaitOutput("4242")
	t.db.AwaitCounts(0, 0)
	p.survives()
	if client == "SQLAlchemy" {
		p.send("switch")
		p.survives()
	}
	h.Check(t, input.Close())
	h.Equal(t, "exit code", p.program.ExitCode(), 0)
}

func (t trial) runAgainEachTime(args []string) {
	var program *h.Daemon
	start := func() { program = h.Start(t, connecting(t.T, t.role.DSN, args)) }
	ends := func(succeeds bool, saying string) {
		h.Equal(t, "success", program.ExitCode() == 0, succeeds)
		h.Contains(t, program.Output.String(), saying)
		h.Equal(t, "the query ran", strings.Contains(program.Output.String(), "4242"), succeeds)
	}
	t.whileRefusing(func() { start(); ends(false, refusal) })
	t.evictAt("orders", start)
	ends(false, "terminating connection")
	start()
	ends(true, "4242")
}

// retrier is a recipe with a loop from testdata/retry after it. At a line of input, the loop inserts a visit under a slot and
// prints "holding". At the next line it commits and prints "stored". It prints "failed:" after an error, and goes on.
type retrier struct {
	trial
	input           io.Writer
	program         *h.Daemon
	answers, stored int
}

var answer = regexp.MustCompile(`(?m)^(holding|stored|failed:.*)\n`)

func (r *retrier) send(line string) {
	_, err := fmt.Fprintln(r.input, line)
	h.Check(r, err)
}

func (r *retrier) next() { r.send("next") }

func (r *retrier) says(parts ...string) {
	r.Helper()
	r.answers++
	r.program.AwaitOutput(fmt.Sprintf("(?:%s(?s:.*?)){%d}", answer, r.answers))
	h.Contains(r, answer.FindAllString(r.program.Output.String(), -1)[r.answers-1], parts...)
}

func (r *retrier) holds() {
	r.Helper()
	r.next()
	r.says("holding")
	r.db.AwaitCounts(1, 0)
}

func (r *retrier) stores() {
	r.Helper()
	r.holds()
	h.Expect(r.db.Admin, r.stored, "SELECT count(*) FROM visits")
	r.next()
	r.says("stored")
	r.stored++
	h.Expect(r.db.Admin, r.stored, "SELECT count(*) FROM visits")
	r.db.AwaitCounts(0, 0)
}

func (r *retrier) survives() {
	r.whileRefusing(func() {
		for range 2 {
			r.next()
			r.says("failed:", refusal)
		}
	})
	r.stores()

	r.holds()
	r.evict()
	r.next()
	r.says("failed:")
	r.stores()

	for _, flags := range [][]string{nil, {"--cancel"}} {
		r.evictAt("visits", r.next, flags...)
		r.says("failed:")
		r.stores()
	}
}
