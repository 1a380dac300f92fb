package slots_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestASettingNamesTheQueueWithTheSameGrant(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.create_queue('urgent', 1)")
	s := db.Connect(role)
	h.Equal(t, "before the setting", queueOf(s), role.Name)
	s.Exec("SET pgslots.queue = urgent").Fails("42501", "SELECT slot_acquire()")
	db.Admin.Exec("SELECT pgslots.grant_queue('urgent', $1)", role.Name)
	h.Equal(t, "with a grant", queueOf(s), "urgent")
	s.Exec("BEGIN").Exec("SELECT slot_acquire($1)", role.Name).Fails("25Q02", "SELECT slot_acquire()")
	s.Exec("ROLLBACK; SET pgslots.queue = missing").Fails("42704", "SELECT slot_acquire()")
}

func TestAConditionalBindingComesFirstAndIsInherited(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	group, member := db.Role("group"), db.Role("member")
	db.Admin.Exec("GRANT " + group.Name + " TO " + member.Name)
	db.Admin.Exec("SELECT pgslots.create_queue(q, 1) FROM unnest('{plain,workers,mail,jobs,odd}'::text[]) q")
	for queue, when := range map[string][2]string{
		"workers": {"application_name", "worker*"}, "mail": {"Application_Name", "worker-mail*"}, "jobs": {"pgslots.tag.job", "*"}, "odd": {"app.x", `1%_\.`},
	} {
		db.Admin.Exec("SELECT pgslots.bind_role_when($1, $2, $3, $4)", queue, group.Name, when[0], when[1])
	}
	expectQueues := func(otherwise string) {
		t.Helper()
		for _, s := range []*h.Session{db.Connect(group), db.Connect(member)} {
			for setting, want := range map[string]string{
				"application_name = web": otherwise, "application_name = 'worker'": "workers", "application_name = 'worker-mail-1'": "mail",
				"application_name = 'a worker'": otherwise, "pgslots.tag.job = 'Export'": "jobs", "pgslots.tag.job = ''": otherwise,
				`app.x = $$1%_\.$$`: "odd", `app.x = $$1ab\.$$`: otherwise,
			} {
				h.Equal(t, setting, queueOf(s.Exec("RESET ALL; SET "+setting)), want)
			}
		}
	}
	expectQueues("")
	db.Admin.Exec("SELECT pgslots.bind_role('plain', $1)", group.Name)
	expectQueues("plain")
	h.Expect(db.Admin, "jobs", "SELECT pgslots.unbind_role_when($1, 'pgslots.tag.job', '*')", group.Name)
	h.Equal(t, "after unbinding", queueOf(db.Connect(member).Exec("SET pgslots.tag.job = x")), "plain")
	h.Expect(db.Admin, "odd workers mail plain", `SELECT string_agg(queue, ' ' ORDER BY setting COLLATE "C", length(pattern)) FROM pgslots.bindings`)
}

func TestATransactionThatNoConditionCoversIsNoBypasser(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	db.Admin.Exec(`SELECT pgslots.create_queue('jobs', 1), pgslots.bind_role_when('jobs', $1, 'application_name', 'worker*'),
		pgslots.bind_role_when('jobs', $1, 'pgslots.tag.job', '*')`, role.Name)
	db.Connect(role).Exec("SET application_name = web").Exec("BEGIN; SELECT 1")
	worker := db.Connect(role).Exec("SET application_name = worker").Exec("BEGIN; SELECT 1")
	h.Expect(db.Admin, [1]int{worker.PID}, "SELECT array_agg(pid) FROM pgslots.bypassers WHERE queue = 'jobs'")
}
