package cli_test

import (
	"strconv"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestPauseDrainEvictResume(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(3)
	idle, busy, named := db.Hold(role), db.Hold(role), db.Hold(role)
	busy.Start("SELECT pg_sleep(600)")
	h.AwaitValue(db.Admin, 2, "SELECT idle_holders FROM pgslots.queues")
	h.Contains(t, succeed(db, "pause", role.Name).Stdout, "is paused: 3 active")
	waiter := db.Wait(role)
	h.Contains(t, succeed(db, "pause", role.Name, "--reject").Stdout, "rejecting")
	db.Connect(role).Fails("55Q02", h.Acquire)

	timedOut := run(db, "drain", role.Name, "--timeout", "1ms")
	h.Equal(t, "exit code", timedOut.Code, 1)
	h.Contains(t, timedOut.Stdout, "pg_sleep")
	draining := h.Start(t, h.CLI(t, nil, "drain", role.Name, "--dsn", db.DSN))
	draining.AwaitOutput("Holders left: 3")

	h.Contains(t, run(db, "evict", strconv.Itoa(db.Admin.PID)).Stderr, "holds no slot")
	outsider := db.Role("outsider")
	h.Contains(t, h.Run(t, h.CLI(t, nil, "evict", strconv.Itoa(named.PID), "--dsn", outsider.DSN)).Stderr, "pg_signal_backend")
	h.Contains(t, h.Run(t, h.CLI(t, nil, "evict", "--idle", "1ms", "--dsn", outsider.DSN)).Stderr, "pg_read_all_stats")
	h.Contains(t, succeed(db, "evict", "--idle", "1h").Stdout, "No holder")
	succeed(db, "evict", strconv.Itoa(named.PID))
	draining.AwaitOutput("Holders left: 2")
	h.Contains(t, succeed(db, "evict", "--idle", "1ms", "--queue", role.Name).Stdout, strconv.Itoa(idle.PID))
	draining.AwaitOutput("Holders left: 1")
	h.Expect(db.Admin, busy.PID, "SELECT pid FROM pgslots.tickets WHERE state = 'active'")
	succeed(db, "evict", strconv.Itoa(busy.PID))
	h.Equal(t, "drain's exit code", draining.ExitCode(), 0)

	db.StaysAtHead(waiter, 0)
	succeed(db, "resume", role.Name)
	waiter.Admitted()
	h.Expect(db.Admin, 3, "SELECT active_limit FROM pgslots.queues")
	for _, command := range []string{"pause", "resume", "drain"} {
		h.Contains(t, run(db, command, "nowhere").Stderr, "does not exist")
	}
}

func TestDrainWarnsWhenNoHolderDoesNotMeanQuiet(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	h.Contains(t, succeed(db, "drain", role.Name).Stderr, "not paused")
	succeed(db, "pause", role.Name)
	h.Equal(t, "warnings when paused", succeed(db, "drain", role.Name).Stderr, "")
	succeed(db, "disable")
	db.Hold(role)
	h.Contains(t, succeed(db, "drain", role.Name).Stderr, "queuing is off")
}
