package cli_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestUnderServeTheHistorySaysWhoWasTurnedAwayAndWhatWasDone(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	s := serve(t, db.DSN, fmt.Sprintf("roles: {%s: {active_limit: 1, max_waiting: 0, key_from: app.tenant}}\n", role.Name)+
		"queues: {idle: {active_limit: 4}}\n"+anyPorts+"  govern:\n    idle: {signal: ['SELECT 2'], below: 1, floor: 3}")
	dsn := h.Via(t, s.proxy, role.DSN)
	holder := h.Connect(t, dsn).Exec("SET app.tenant = 'greedy'").Exec("BEGIN").Exec("SELECT random() + 1")
	refused := h.Connect(t, dsn).Exec("SET app.tenant = 'unlucky'")
	for i := range 3 {
		refused.Fails("55Q02", fmt.Sprintf("SELECT random() * %d", i))
	}
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.history_totals WHERE name = 'greedy' AND full_ms > 0)")
	holder.Exec("COMMIT")
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"max_waiting": 5, "slower_than": "1ms"}')`, role.Name)
	h.Await(t, "a slow shape", true, func() bool {
		refused.Exec("SELECT pg_sleep(0.01)")
		return h.Value[bool](db.Admin, "SELECT EXISTS (SELECT FROM pgslots.history_events WHERE kind = 'slow')")
	})
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.history_events WHERE kind = 'governor')")
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.history_levels WHERE queue = 'idle')")
	h.AwaitValue(db.Admin, 3, "SELECT sum(refused)::integer FROM pgslots.history_totals WHERE kind = 'key'")

	for by, name := range map[string]string{"key": "unlucky", "query": "select random() * ?", "role": role.Name} {
		lines := succeed(db, "history", "--by", by, "--json").Stdout
		line := fmt.Sprintf(`(?m)^\{%s,"queue":%q,"others":false,"held_ms":\d+,"waited_ms":\d+,.*"refused":3,`, regexp.QuoteMeta(fmt.Sprintf("%q:%q", by, name)), role.Name)
		h.Equal(t, lines, regexp.MustCompile(line).MatchString(lines), true)
		h.Contains(t, succeed(db, "history", "--by", by).Stdout, name, "counted", "sampled")
	}
	h.Contains(t, succeed(db, "history").Stdout, "3 refused", "changed the limit from 4", "signal_1", "became slow", "select pg_sleep(?)")
	h.Contains(t, succeed(db, "history", "--events", "--queue", "idle", "--json").Stdout, `"queue":"idle","kind":"governor"`)
	h.Equal(t, "exit code for another grouping", run(db, "history", "--by", "tenant").Code, 2)
	page, loggedIn := logIn(t, s.AwaitOutput(`Open the page at (\S+)\n`))
	h.Contains(t, get(t, page, loggedIn), "unlucky", "select random() * ?", "changed the limit from 4", `class="marks" d="M`)
}

func TestAGovernorOnItsOwnRecordsTheRunawayThatItEnds(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	holder := db.Hold(role)
	holder.Start("SELECT pg_sleep(1000)")
	h.AwaitValue(db.Admin, "PgSleep", "SELECT coalesce(wait_event, '') FROM pg_stat_activity WHERE pid = $1", holder.PID)
	waiter := db.Wait(role)
	governor := h.Start(t, h.CLI(t, nil, "govern", role.Name, "--max-hold", "1ms", "--dsn", db.DSN))
	waiter.Admitted()
	h.AwaitValue(db.Admin, true, "SELECT EXISTS (SELECT FROM pgslots.history_events)")
	h.Contains(t, succeed(db, "history").Stdout, fmt.Sprintf("cancelled pid %d of role %s", holder.PID, role.Name), "pg_sleep(1000)")
	h.Check(t, governor.Signal(syscall.SIGTERM))
	h.Equal(t, "exit code", governor.ExitCode(), 0)
}

func TestThePageAsksForMigrateAndThenLeavesNothingOutSilently(t *testing.T) {
	t.Parallel()
	db := h.NewEmptyDB(t)
	monitor := h.Start(t, h.CLI(t, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", db.DSN))
	page, loggedIn := logIn(t, monitor.AwaitOutput(`Open the page at (\S+)\n`))
	for _, told := range []string{get(t, page, loggedIn), monitor.AwaitOutput(`cannot read.*`)} {
		h.Contains(t, told, "pgslots migrate")
		h.Equal(t, "the server's own error", strings.Contains(told, "3F000"), false)
	}

	succeed(db, "migrate")
	for i := range 5 {
		db.Admin.Exec("SELECT pgslots.create_queue($1, 1)", fmt.Sprint("q", i))
		h.Connect(t, db.DSN).Exec(fmt.Sprintf("BEGIN; SELECT slot_acquire('q%d')", i)).Exec("SELECT 1,\n  2")
	}
	h.Await(t, "the plots' and the sessions' link to the fifth queue", 2, func() int {
		return len(regexp.MustCompile(`1 more in use[^<]*<a href="\?queue=q4`).FindAllString(get(t, page, loggedIn), -1))
	})
	h.Contains(t, get(t, page+"?queue=q4", loggedIn), "<h3>q4</h3>", "SELECT 1,\n  2")

	db.Admin.Exec(`INSERT INTO pgslots._history_ticket VALUES (1, '2020-01-05 03:00:10+09', '2020-01-05 03:00:20+09', 4711, 1, 'ended', 'q0', NULL, 'app', '', '', '{}')`)
	inTokyo := func(r *http.Request) { r.Header.Set("Cookie", r.Header.Get("Cookie")+"; pgslots_zone=Asia/Tokyo") }
	h.Contains(t, get(t, page+"?at=2020-01-05+03:00", loggedIn, inTokyo), "4711", `value="2020-01-05 03:00:00 to 03:00:59"`, "ended&#34; means")
}
