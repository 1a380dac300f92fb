package cli_test

import (
	"strconv"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// startRun runs a script with no terminal, as cron does.
func startRun(db *h.DB, script string, flags ...string) *h.Daemon {
	db.T.Helper()
	cmd := h.CLI(db.T, []string{"PGSLOTS_DSN=" + db.DSN}, append(append([]string{"run", "--queue", "cron"}, flags...), "--", "sh", "-c", script)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return h.Start(db.T, cmd)
}

func cronDB(t *testing.T) *h.DB {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.create_queue('cron', 1, idle_timeout => '1ms')")
	return db
}

func TestRunHoldsASlotAndPassesSignalsAndTheExitCode(t *testing.T) {
	db := cronDB(t)
	first := startRun(db, `trap 'echo hup' HUP; trap 'exit 7' TERM; echo started; while :; do sleep 1; done`)
	first.AwaitOutput("started")
	h.AwaitValue(db.Admin, true, "SELECT backend_xmin IS NULL AND NOT idle FROM pgslots.tickets JOIN pg_stat_activity USING (pid)")
	second, interrupted := startRun(db, "echo second; kill -USR1 $$"), startRun(db, "echo third")
	db.AwaitCounts(1, 2)
	h.Check(t, interrupted.Signal(syscall.SIGINT))
	h.Equal(t, "interrupted while waiting", interrupted.ExitCode(), 130)
	db.AwaitCounts(1, 1)
	h.Equal(t, "after a timeout", startRun(db, "echo never", "--timeout", "1ms").ExitCode(), 125)

	h.Check(t, first.Signal(syscall.SIGHUP))
	first.AwaitOutput("hup\n")
	h.Equal(t, "the second's output so far", second.Output.String(), "")
	h.Check(t, first.Signal(syscall.SIGTERM))
	h.Equal(t, "the command's own code", first.ExitCode(), 7)
	h.Equal(t, "the code of a signal", second.ExitCode(), 128+int(syscall.SIGUSR1))
	db.AwaitNoLocks()

	cat := h.CLI(t, []string{"PGSLOTS_DSN=" + db.DSN}, "run", "sh", "-c", `cat; echo "$@"`, "sh", "--queue", "-1", "--help")
	cat.Stdin = strings.NewReader("in ")
	h.Equal(t, "streams and arguments", h.Run(t, cat), h.Output{Stdout: "in --queue -1 --help\n",
		Stderr: "warning: no limit is in force for this role, so the command holds no slot; name a queue with --queue\n"})
	h.Equal(t, "a limited role", h.Run(t, h.CLI(t, nil, "run", "--dsn", db.LimitedRole(1).DSN, "--", "true")), h.Output{})
	h.Equal(t, "an empty queue name", run(db, "run", "--queue", "", "--", "true").Code, 2)
	h.Equal(t, "no such command", run(db, "run", "--", "no-such-command").Code, 127)
	h.Equal(t, "no such queue", run(db, "run", "--queue", "nowhere", "--", "true").Code, 125)
}

func TestRunStopsItsCommandWhenTheSlotIsLost(t *testing.T) {
	db := cronDB(t)
	stubborn := startRun(db, `trap '' TERM; sleep 600 & echo started; wait`, "--kill-after", "10ms")
	stubborn.AwaitOutput("started")
	succeed(db, "evict", strconv.Itoa(h.Value[int](db.Admin, "SELECT pid FROM pgslots.tickets")))
	// This also waits for the sleep, which has the output open.
	h.Equal(t, "exit code", stubborn.ExitCode(), 125)
	h.Contains(t, stubborn.Output.String(), "slot was lost")

	orphan := startRun(db, `echo started; exec sleep 600`)
	orphan.AwaitOutput("started")
	h.Check(t, orphan.Kill())
	h.Equal(t, "exit code", orphan.ExitCode(), -1)
	db.AwaitNoLocks()
}

func TestRunKeepsTheLimitBehindAPoolerAndTheProxy(t *testing.T) {
	db := cronDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.create_queue('other', 1), pgslots.grant_queue('other', 'public')")
	routes := []string{h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)}
	if pooled := h.Route(t, role.DSN); pooled != role.DSN {
		routes = append(routes, pooled)
	}
	for _, dsn := range routes {
		first := h.Start(t, h.CLI(t, nil, "run", "--dsn", dsn, "--", "sh", "-c", "echo started; exec sleep 600"))
		first.AwaitOutput("started")
		second := h.Start(t, h.CLI(t, nil, "run", "--dsn", dsn, "--", "echo", "second"))
		db.AwaitCounts(1, 1)
		h.Equal(t, "the second's output so far", second.Output.String(), "")
		h.Equal(t, "after a timeout", h.Run(t, h.CLI(t, nil, "run", "--dsn", dsn, "--timeout", "10ms", "--", "true")).Code, 125)
		h.Equal(t, "in another queue", h.Run(t, h.CLI(t, nil, "run", "--dsn", dsn, "--queue", "other", "--", "true")), h.Output{})
		h.Check(t, first.Signal(syscall.SIGTERM))
		h.Equal(t, "the second's exit code", second.ExitCode(), 0)
		h.Equal(t, "its output", second.Output.String(), "second\n")
		db.AwaitNoLocks()
	}
}

func TestRunUnderNohupOutlastsAHangup(t *testing.T) {
	db := cronDB(t)
	program := h.CLI(t, nil).Path
	out := h.Run(t, h.Command(t, nil, "nohup", program, "run", "--dsn", db.DSN, "--queue", "cron", "--", "sh", "-c", "kill -HUP $PPID $$; echo alive"))
	h.Equal(t, "the outcome", out, h.Output{Stdout: "alive\n"})
}
