package batches_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const grantAllActions = "SELECT pgslots.batch_grant('hook.*', $1, action) FROM unnest('{produce,consume,manage}'::text[]) action"

func TestALimitedRoleGainsNothingWhenItsGrantRowsAreLost(t *testing.T) {
	t.Parallel()
	for name, newDB := range map[string]func(h.T) *h.DB{"fresh": h.NewDB, "upgraded": func(t h.T) *h.DB { return h.NewReleasedDB(t, 3) }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, restored := newDB(t), h.NewEmptyDB(t)
			group, member, free := db.Role("group"), db.Role("member"), db.Role("free")
			db.Admin.Exec("GRANT "+group.Name+" TO "+member.Name).Exec(grantAllActions, group.Name)
			db.Upgrade()
			db.Admin.Exec("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgslots TO " + free.Name)
			h.Psql(t, restored.DSN, h.Succeed(t, h.Tool(t, "pg_dump", "--schema-only", db.DSN)).Stdout)
			restored.Upgrade()
			s := setRules(setRules(restored.Admin, "d", "max_age => '0'"), "hook.a", "")

			put(h.Connect(t, restored.DSN).Exec("SET ROLE "+free.Name), "d", 0, "secret")
			m := h.Connect(t, restored.DSN).Exec("SET ROLE " + member.Name)
			for _, call := range []string{"enqueue('d', 'x')", "enqueue('hook.a', 'x')", "register('c', '{d}')", "peek('d')", "discard('d')"} {
				m.Fails("42501", "SELECT pgslots.batch_"+call)
			}
			expectTakes(t, m)
			h.Contains(t, h.Run(t, h.CLI(t, nil, "doctor", "--dsn", restored.DSN)).Stdout, group.Name, "batch grant")

			s.Exec(grantAllActions, group.Name)
			put(m, "hook.a", 0, "x").Fails("42501", "SELECT pgslots.batch_enqueue('d', 'x')")
			s.Exec("SELECT pgslots.batch_revoke('hook.*', $1, 'produce')", group.Name).Exec("GRANT EXECUTE ON FUNCTION pgslots.batch_enqueue_many TO " + group.Name)
			put(m, "d", 0, "x")
		})
	}
}

func TestAnUpgradeKeepsTheGrantsOfFunctionsWhoseArgumentsChanged(t *testing.T) {
	t.Parallel()
	for version := range h.ReleasedScripts(t) {
		db := h.NewReleasedDB(t, version)
		deputy, other := db.Role("deputy"), db.Role("other")
		db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.batch_set_destination, pgslots.batch_discard TO " + deputy.Name + " WITH GRANT OPTION").
			Exec("GRANT EXECUTE ON FUNCTION pgslots.batch_replay TO " + other.Name).Exec("SELECT pgslots.batch_set_destination('old')").
			Exec("ALTER DEFAULT PRIVILEGES GRANT USAGE ON TYPES TO " + deputy.Name)
		db.Upgrade()
		d := db.Connect(deputy).Exec("SELECT pgslots.batch_set_destination('d', 5), pgslots.batch_discard('d'), pgslots.batch_discard_ids('d', '{1}')")
		d.Fails("42883", "SELECT pgslots.batch_discard('d', NULL)")
		db.Admin.Fails("42883", "SELECT pgslots.batch_replay('d', NULL)")
		d.Fails("42501", "SELECT pgslots.batch_replay('d')")
		d.Fails("42501", "SELECT pgslots.batch_replay_ids('d', '{1}')")
		d.Exec("GRANT EXECUTE ON FUNCTION pgslots.batch_discard TO " + other.Name)
		db.Connect(other).Exec("SELECT pgslots.batch_replay('d'), pgslots.batch_replay_ids('d', '{1}'), pgslots.batch_discard('d')")
		h.Expect(d, true, "SELECT retry_for = '24 hours' FROM pgslots.batch_destinations WHERE destination = 'old'")
	}
}
