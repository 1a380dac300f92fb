package cli_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// ranQuickly leaves a session whose last statement was quick, also on a busy machine.
func ranQuickly(db *h.DB, role pgtest.Role, sql string) {
	s := db.Connect(role)
	h.Await(db.T, "a quick run", true, func() bool {
		return h.Value[bool](db.Admin, "SELECT coalesce(state = 'idle' AND state_change - query_start < '20ms', false) FROM pg_stat_activity WHERE pid = $1", s.Exec(sql).PID)
	})
}

var comments = regexp.MustCompile(`(?m)^ *#.*\n`)

func TestAdviceFitsEachKindOfRoleAndApplies(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	mixed, slow, quick, idle, blocked := db.Role("mixed"), db.Role("slow"), db.Role("quick"), db.Role("idle"), db.Role("blocked")
	succeed(db, "uninstall")
	db.Connect(idle)
	ranQuickly(db, quick, "SELECT random()")
	for i := range 13 {
		ranQuickly(db, mixed, fmt.Sprintf("SELECT random() /*controller='c%d',tenant='t%d'*/", i, i%3))
	}
	db.Connect(mixed).Exec("SELECT pg_sleep(0.15), 'secret' AS \"export\nroles: {}\"")
	for _, user := range []string{"ann", "bob", "cy"} {
		db.Connect(slow).Exec("SET application_name = " + user).Exec("SELECT pg_sleep(0.11)")
	}
	db.Connect(slow).Exec("BEGIN").Exec("COMMIT")
	db.Admin.Exec("SELECT pg_advisory_lock(1)")
	waiter := db.Connect(blocked)
	waited := waiter.Start("SELECT pg_advisory_lock(1)")
	h.AwaitValue(db.Admin, true, "SELECT coalesce(wait_event_type = 'Lock' AND now() - query_start > '60ms', false) FROM pg_stat_activity WHERE pid = $1", waiter.PID)
	db.Admin.Exec("SELECT 1")

	advice := succeed(db, "advise", "--duration", "100ms").Stdout
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	h.Check(t, h.Receive(t, "the lock", waited))
	waiter.Exec("SELECT 1")
	h.Contains(t, comments.ReplaceAllString(advice, ""),
		mixed.Name+":\n    slower_than: 50ms\n    active_limit: 4\n    max_waiting: 3\n    observe: true\n",
		slow.Name+":\n    active_limit: 4\n    max_waiting: 3\n    observe: true\n",
		"serve:\n  proxy:", "  govern:\n", mixed.Name+": {latency: ", slow.Name+": {latency: ", "floor: 1}")
	h.Contains(t, advice, "select pg_sleep(?), ? as", "# key_from: pgslots.tag.tenant\n", "# key_from: application_name\n",
		"# "+quick.Name+" needs no limit", "# "+blocked.Name+" needs no limit", "delete the next line.\n    observe: true")
	h.Equal(t, "a constant or the idle role in\n"+advice, strings.Contains(advice, "secret") || strings.Contains(advice, idle.Name), false)
	h.Contains(t, h.Run(t, h.CLI(t, nil, "advise", "--dsn", idle.DSN)).Stderr, "pg_read_all_stats")

	succeed(db, "migrate")
	h.Equal(t, "applying it", apply(t, db, advice).Stderr, "")
	for range 5 {
		db.Hold(slow)
	}
	h.Contains(t, succeed(db, "status").Stdout, "4 (observed)", "1 would", "would wait")
	h.Contains(t, succeed(db, "advise", "--duration", "1ms").Stdout, slow.Name+":\n", "active_limit: 10\n")

	enforced := strings.NewReplacer("    observe: true\n", "", "# key_from:", "key_from:").Replace(advice)
	h.Contains(t, apply(t, db, enforced).Stdout, "observe true -> false", "key_from none -> pgslots.tag.tenant")
	h.Start(t, h.CLI(t, nil, "govern", mixed.Name, "--latency", "1min", "--dsn", db.DSN))
	awaitGovernor(db.Admin, mixed.Name)
	again := succeed(db, "advise", "--duration", "1ms").Stdout
	h.Contains(t, again, "slower_than: 50ms", "key_from: pgslots.tag.tenant", mixed.Name+": {latency: ")
	h.Equal(t, "advice for roles with a limit", apply(t, db, again).Stdout, "No changes.\n")
}

func TestAdviceSeesQuickTransactionsByTheirCommits(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	db.Connect(role).Exec("SELECT pg_sleep(0.11)")
	web := db.Connect(role).Exec("BEGIN").Exec("COMMIT")
	h.Await(t, "slower_than", true, func() bool {
		advice := h.Go(func() h.Output { return run(db, "advise", "--duration", "300ms") })
		for len(advice) == 0 {
			web.Exec("BEGIN").Exec("COMMIT")
			time.Sleep(10 * time.Millisecond)
		}
		return strings.Contains((<-advice).Stdout, "slower_than: 50ms")
	})
}

func TestAdviceQuotesAnyRole(t *testing.T) {
	const name = "null\n\"é\": #"
	db := ownRoles(t, name)
	config := h.Config(t, db.DSN)
	h.Connect(t, fmt.Sprintf("host=%s port=%d dbname=%s user='%s' password=secret", config.Host, config.Port, db.Name, name)).Exec("SELECT pg_sleep(0.06)")
	h.Equal(t, "applying it", apply(t, db, succeed(db, "advise", "--duration", "1ms").Stdout).Code, 0)
	h.Expect(db.Admin, 1, "SELECT count(*) FROM pgslots.queues WHERE queue = $1", name)
}

func TestAdviceLiftsNoLimitOfAGroupOrANamesake(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	group, member, namesake := db.LimitedRole(1), db.Role("member"), db.LimitedRole(1)
	db.Admin.Exec("GRANT " + h.Ident(group.Name) + " TO " + h.Ident(member.Name))
	db.Admin.Exec("SELECT pgslots.unbind_role($1)", namesake.Name)
	db.Hold(member).Exec("SELECT pg_sleep(0.06)")
	db.Connect(namesake).Exec("SELECT pg_sleep(0.06)")
	db.Admin.Exec("SELECT 1")
	advice := succeed(db, "advise", "--duration", "1ms").Stdout
	h.Contains(t, advice, fmt.Sprintf("queue %q through a group", group.Name), "has its name")
	h.Equal(t, "applying\n"+advice, apply(t, db, advice).Stdout, "No changes.\n")
}
