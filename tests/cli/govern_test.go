package cli_test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAKilledGovernorGivesTheLimitBack(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	for says, flags := range map[string][]string{
		"what must stay healthy": {}, "one --below": {"--signal", "SELECT 1"}, "plain number": {"--signal", "SELECT 1", "--below", "1,5"},
		"with its unit": {"--latency", "10"}, "--latency, the goal": {"--probe", "SELECT 1"},
	} {
		out := run(db, append([]string{"govern", role.Name}, flags...)...)
		h.Contains(t, fmt.Sprint("exit ", out.Code, " ", out.Stderr), "exit 2 ", says)
	}
	h.Contains(t, h.Run(t, h.CLI(t, nil, "govern", role.Name, "--latency", "1s", "--dsn", "host="+t.TempDir())).Stderr, "failed to connect")

	governor := h.Start(t, h.CLI(t, nil, "govern", role.Name, "--floor", "0", "--latency", "1 min", "--signal", "SELECT greatest(1, 2)", "--below", "-1",
		"--metrics-listen", "127.0.0.1:0", "--dsn", db.DSN))
	governor.AwaitOutput(`to=0 reason="signal_1 is 2, against a goal of -1"`)
	waiters := []h.Waiter{db.Wait(role), db.Wait(role)}
	h.Contains(t, succeed(db, "status").Stdout, "0 of 2 (governed)")
	h.Contains(t, succeed(db, "status", "--json").Stdout, `"effective_limit": 0`, `"governor_pid"`)
	labels := fmt.Sprintf("{database=%q,queue=%q", db.Name, role.Name)
	h.AwaitParts(t, governor.Scrape, "governor_effective_limit"+labels+"} 0", "governor_signal"+labels+`,signal="signal_1"} 2`, "governor_signal_healthy"+labels+`,signal="latency"} 1`)

	h.Check(t, governor.Kill())
	for _, waiter := range waiters {
		waiter.Admitted()
	}
	h.Expect(db.Admin, 2, "SELECT effective_limit FROM pgslots.queues WHERE governor_pid IS NULL")
}

func TestTheDemoShowsAGovernorAtWork(t *testing.T) {
	t.Parallel()
	out := succeed(h.NewDB(t), "demo", "--govern", "--duration", "200ms", "--reporters", "2")
	h.Contains(t, out.Stderr, "pgslots govern")
	if !regexp.MustCompile(`web p90 +[0-9.]+ ms +[0-9.]+ ms\n(.*\n)*limit at the end +2 +[12]\n`).MatchString(out.Stdout) {
		t.Fatalf("no comparison in:\n%s", out.Stdout)
	}
}

func TestEvictingRunawaysAndWaiters(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(2)
	runaway, idle := db.Hold(role), db.Hold(role)
	report := runaway.Start("SELECT pg_sleep(600)")
	h.AwaitValue(db.Admin, 1, "SELECT idle_holders FROM pgslots.queues")
	cancelled, evicted, patient := db.Wait(role), db.Wait(role), db.Wait(role)
	h.Contains(t, run(db, "doctor", "--older-than", "1ms").Stdout, "warning  old_holders", fmt.Sprintf("holders [%d] of queue", runaway.PID), "pg_sleep(600)")

	h.Contains(t, succeed(db, "evict", strconv.Itoa(evicted.PID)).Stdout, "waiting for queue")
	evicted.Refused("57P01")
	succeed(db, "evict", strconv.Itoa(cancelled.PID), "--cancel")
	cancelled.Refused("57014")
	h.Contains(t, succeed(db, "evict", "--older-than", "1 day").Stdout, "No holder")
	h.Equal(t, "exit code for an empty --queue", run(db, "evict", "--older-than", "1ms", "--queue", "").Code, 2)

	out := run(db, "evict", "--older-than", "1ms", "--cancel", "--queue", role.Name)
	h.Contains(t, out.Stdout+out.Stderr, fmt.Sprint("Cancelled ", runaway.PID), fmt.Sprint(idle.PID, " is idle"))
	h.WantSQLState(t, "the runaway", h.Receive(t, "the cancel", report), "57014")
	runaway.Exec("ROLLBACK")
	patient.Admitted().Exec("COMMIT")
	h.Contains(t, succeed(db, "evict", "--older-than", "1ms").Stdout, fmt.Sprint("Evicted ", idle.PID))
	db.AwaitNoLocks()
}

func TestObservingCountsClientsThatCallNothingAndMetricsHideWhatIsUnknown(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	bi, other, blind := db.Role("bi"), db.Role("other"), db.Role("blind")
	succeed(db, "limit", bi.Name, "2", "--observe")
	db.Admin.Exec("SELECT pgslots.create_queue($1, 1)", "bell\a\x1b[2J\r")
	db.Connect(bi)
	db.Connect(other).Exec("BEGIN; SELECT 1")
	for range 4 {
		db.Connect(bi).Exec("BEGIN; SELECT 1")
	}
	caller := db.Hold(bi)
	for _, reader := range []*h.Session{db.Admin, db.Connect(blind), db.Connect(bi)} {
		h.Expect(reader, "1 3", "SELECT concat_ws(' ', active, would_wait) FROM pgslots.queues WHERE observe")
	}
	h.Expect(db.Admin, caller.PID, "SELECT pid FROM pgslots.tickets WHERE would_wait")

	exporter := h.Start(t, h.CLI(t, nil, "metrics", "--listen", "127.0.0.1:0", "--dsn", blind.DSN))
	scrape := func() string { return strings.ReplaceAll(exporter.Scrape(), fmt.Sprintf("database=%q", db.Name), "") }
	served, ofBI := scrape(), fmt.Sprintf("{,queue=%q}", bi.Name)
	h.Contains(t, served, "pgslots_sees_all_sessions{} 0", "queue_would_wait"+ofBI+" 3", `queue="bell\\a\\x1b[2J\\r"`)
	unknown := []string{"oldest_holder_seconds" + ofBI, "oldest_waiter_seconds" + ofBI, "oldest_idle_seconds" + ofBI, "idle_holders" + ofBI, "bypassers" + ofBI}
	for _, part := range append(unknown, "\x1b", "\a", "\r") {
		h.Equal(t, fmt.Sprintf("%q served", part), strings.Contains(served, part), false)
	}
	db.Admin.Exec("GRANT pg_read_all_stats TO " + blind.Name)
	h.Contains(t, scrape(), unknown...)
}
