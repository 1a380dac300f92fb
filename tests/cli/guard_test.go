package cli_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func startBlocked(db *h.DB, s *h.Session, sql string) h.Waiter {
	w := h.Waiter{Session: s, Result: s.Start(sql)}
	h.AwaitValue(db.Admin, true, "SELECT pg_blocking_pids($1) <> '{}'", s.PID)
	return w
}

func TestAPileUpIsShownAndThenEnded(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE orders (); GRANT ALL ON orders TO PUBLIC")
	report := h.Connect(t, db.DSN).Exec("BEGIN; SELECT count(*) FROM orders")
	change := startBlocked(db, h.Connect(t, db.DSN), "ALTER TABLE orders ADD note text")
	holder := startBlocked(db, db.Hold(role), "TABLE orders; COMMIT")
	other := db.Wait(role)

	h.Contains(t, strings.Join(strings.Fields(succeed(db, "status").Stdout), " "),
		fmt.Sprint(holder.PID, change.PID, " ", role.Name), fmt.Sprint(change.PID, report.PID), "ALTER TABLE orders", "idle after BEGIN")
	var status struct {
		Blocking []struct {
			PID       int
			BlockedBy []int `json:"blocked_by"`
		}
	}
	// A role with no rights still sees who blocks whom.
	h.Check(t, json.Unmarshal([]byte(h.Succeed(t, h.CLI(t, nil, "status", "--json", "--dsn", db.Role("reader").DSN)).Stdout), &status))
	h.Contains(t, fmt.Sprint(status), fmt.Sprintf("{%d [%d]}", holder.PID, change.PID), fmt.Sprintf("{%d [%d]}", change.PID, report.PID))
	h.Contains(t, run(db, "doctor", "--older-than", "1ms").Stdout, "fault    blocked_holders",
		fmt.Sprintf("is blocked by pid %d ", change.PID), fmt.Sprintf("text), which is blocked by pid %d ", report.PID))

	h.Equal(t, "with no unit", run(db, "guard", "--after", "5").Code, 2)
	guard := h.Start(t, h.CLI(t, nil, "guard", "--after", "10ms", "--metrics-listen", "127.0.0.1:0", "--dsn", db.DSN))
	change.Refused("57014")
	holder.Admitted()
	other.Admitted()
	guard.AwaitOutput("canceled a statement")
	h.AwaitParts(t, guard.Scrape, `outcome="canceled"} 1`)
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pgslots.history_events")
	h.Contains(t, succeed(db, "history").Stdout, "ALTER TABLE orders", "1 stood behind it", fmt.Sprintf("in its way: pid %d ", report.PID), "count(*) FROM orders")
	h.Check(t, guard.Signal(syscall.SIGTERM))
	h.Equal(t, "exit code", guard.ExitCode(), 0)
}

func TestTheGuardSaysThatItIsBehindTheProxy(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, db.DSN)
	h.Start(t, h.CLI(t, nil, "guard", "--dsn", dsn)).AwaitOutput("the guard is behind the proxy")
}
