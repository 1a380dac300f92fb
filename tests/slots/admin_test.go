package slots_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const allQueues = "SELECT string_agg(q::text, ' ') FROM pgslots.queues q"

func TestBadInputIsRefusedAndChangesNothing(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, namesake := db.LimitedRole(4), db.Role("namesake")
	db.Admin.Exec("SELECT pgslots.create_queue('q', 2), pgslots.create_queue($1, 2)", namesake.Name)
	before := h.Value[string](db.Admin, allQueues)
	for _, c := range []struct{ call, code, says string }{
		{"set_role_limit(:role, -2)", "22023", "between -1 and 10000, not -2"},
		{"set_role_limit(:role, 10001)", "22023", "not 10001"},
		{"set_role_limit(:role, 1, '-1 s')", "22023", "queue_timeout must not be negative"},
		{"set_role_limit(:role, 1, '25 days')", "22023", "at most 24 days"},
		{"set_role_limit(:role, 1, max_waiting => -2)", "22023", "max_waiting"},
		{"set_role_limit(:role, 1, idle_timeout => '-1 s')", "22023", "idle_timeout"},
		{"set_role_limit(NULL, 1)", "22023", "role must not be NULL"},
		{"set_role_limit('nobody here', 1)", "42704", `"nobody here"`},
		{"set_role_limit(upper(:role), 1)", "42704", "does not exist"},
		{"set_role_limit(current_user, NULL)", "22023", "active_limit"},
		{"set_role_limit('" + namesake.Name + "', 1)", "42710", "is not the queue of role"},
		{"create_queue('q', 1)", "42710", `"q"`},
		{"create_queue(NULL, 1)", "22023", "queue must not be NULL"},
		{"create_queue('', 1)", "22023", "1 to 63 bytes"},
		{"create_queue(repeat('x', 64), 1)", "22023", "1 to 63 bytes"},
		{"create_queue('new', NULL)", "22023", "active_limit"},
		{"create_queue('new', -5)", "22023", "not -5"},
		{"alter_queue('Q', 1)", "42704", `"Q"`},
		{"alter_queue(NULL, 1)", "22023", "NULL"},
		{"drop_queue('missing')", "42704", "missing"},
		{"bind_role('missing', :role)", "42704", "missing"},
		{"bind_role('q', 'missing')", "42704", "missing"},
		{"unbind_role('missing')", "42704", "missing"},
		{"grant_queue('q', NULL)", "22023", "NULL"},
		{"revoke_queue('q', 'missing')", "42704", "missing"},
		{"set_enabled(NULL)", "22023", "NULL"},
		{"slot_acquire('missing')", "42704", "missing"},
		{"slot_acquire('')", "42704", "does not exist"},
		{"slot_acquire(weight => 0)", "22023", "weight"},
		{"slot_acquire(weight => 10001)", "22023", "weight"},
		{"slot_try_acquire(weight => NULL)", "22023", "not NULL"},
		{"slot_acquire(timeout => '-1 s')", "22023", "negative"},
		{"slot_acquire() WHERE set_config('pgslots.queue_timeout', 'soon', true) <> ''", "22023", `"soon"`},
		{"slot_acquire() WHERE set_config('pgslots.queue_timeout', '-5', true) <> ''", "22023", "negative"},
	} {
		refusal := db.Admin.Fails(c.code, "SELECT pgslots."+strings.ReplaceAll(c.call, ":role", "'"+role.Name+"'"))
		h.Contains(t, refusal.Message, c.says)
		if refusal.Hint == "" {
			t.Errorf("%s: no hint", c.call)
		}
	}
	h.Expect(db.Admin, before, allQueues)
}

func TestNullLeavesASettingAsItIs(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SET IntervalStyle = postgres")
	const settings = "SELECT concat_ws(' ', active_limit, queue_timeout, max_waiting, idle_timeout) FROM pgslots.queues"
	h.Expect(db.Admin.Exec("SELECT pgslots.create_queue('q', 10000)"), "10000 00:00:00 -1 00:00:00", settings)
	h.Expect(db.Admin.Exec("SELECT pgslots.alter_queue('q', NULL, '5 min', 7, '1 s')"), "10000 00:05:00 7 00:00:01", settings)
	h.Expect(db.Admin.Exec("SELECT pgslots.alter_queue('q', -1)"), "-1 00:05:00 7 00:00:01", settings)
}

func TestOnlyTheOwnerAndItsGranteesChangeLimits(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	s := db.Connect(role)
	for _, sql := range []string{
		"SELECT pgslots.set_role_limit(current_user, 9)", "SELECT pgslots.create_queue('q', 1)",
		"SELECT pgslots.alter_queue(current_user, 9)", "SELECT pgslots.drop_queue(current_user)",
		"SELECT pgslots.bind_role(current_user, current_user)", "SELECT pgslots.unbind_role(current_user)",
		"SELECT pgslots.grant_queue(current_user, 'public')", "SELECT pgslots.revoke_queue(current_user, 'public')",
		"SELECT pgslots.set_enabled(false)", "SELECT pgslots._publish()",
		"UPDATE pgslots._queue SET active_limit = 9", "DELETE FROM pgslots._queue_role", "LOCK pgslots._settings",
	} {
		s.Fails("42501", "BEGIN; "+sql)
		s.Exec("ROLLBACK")
	}
	db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.set_role_limit TO " + role.Name)
	s.Exec("SELECT pgslots.set_role_limit(current_user, 9)").Fails("42501", "SELECT pgslots.set_enabled(false)")
	h.Expect(s, 9, "SELECT active_limit FROM pgslots.queues")
}

func TestConcurrentChangesAllTakeEffect(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	stale := h.Connect(t, db.DSN).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	var results []<-chan error
	for i := range 8 {
		results = append(results, h.Connect(t, db.DSN).Start(fmt.Sprintf("SELECT pgslots.create_queue('q%d', 1)", i)))
	}
	for _, result := range results {
		h.Check(t, h.Receive(t, "a change", result))
	}
	stale.Fails("40001", "SELECT pgslots.create_queue('from an old snapshot', 1)")
	h.Expect(db.Admin, 8, "SELECT count(*) FROM pgslots.queues")
}
