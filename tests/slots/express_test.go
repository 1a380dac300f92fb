package slots_test

import (
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
)

// outcome is all that a call leaves behind, apart from the time and from which of the free slots it took.
const outcome = `SELECT concat_ws(' | ', a.role, a.asked, a.queue_id, a.key, cardinality(a.keys), current_setting('idle_in_transaction_session_timeout'),
	(SELECT string_agg(DISTINCT concat_ws(' ', pgslots._kind_of(key), mode, key = ANY (a.keys), CASE WHEN pgslots._kind_of(key) <> 'admitted' THEN pgslots._line_of(key) END,
		CASE WHEN pgslots._kind_of(key) = 'limit' THEN pgslots._number_of(key) END), ', ') FROM pgslots._locks() WHERE pid = pg_backend_pid() AND key IS NOT NULL))
	FROM pgslots._read_ticket('pgslots.admission') a`

func TestTheExpressLaneDoesWhatTheGeneralPathDoes(t *testing.T) {
	t.Parallel()
	taken, tries := 0, 0
	rapid.Check(t, func(t *rapid.T) {
		db := h.NewDB(t)
		role, group := db.Role("app"), db.LimitedRole(1)
		db.Admin.Exec("SELECT pgslots.create_queue('total', 2), pgslots.create_queue('q', 3), pgslots.bind_role('q', $1), pgslots.grant_queue('q', 'public')", role.Name)
		db.Admin.Exec("ALTER ROLE " + role.Name + " SET track_functions = pl")
		s, holders := db.Connect(role), []*h.Session{db.Connect(role), db.Connect(role), db.Connect(role)}
		setting := func(values ...string) func(*rapid.T) {
			return func(t *rapid.T) { configure(db, "q", rapid.SampledFrom(values).Draw(t, "settings")) }
		}
		admin := func(statements ...string) func(*rapid.T) {
			return func(t *rapid.T) { db.Admin.Exec(rapid.SampledFrom(statements).Draw(t, "statement")) }
		}
		t.Repeat(map[string]func(*rapid.T){
			"limit": setting(`{"active_limit": -1}`, `{"active_limit": 0}`, `{"active_limit": 1}`, `{"active_limit": 2}`, `{"active_limit": 20}`),
			"other": setting(`{"idle_timeout": "1h"}`, `{"observe": true}`, `{"key_limit": 1}`, `{"parent": "total"}`,
				`{"observe": null, "key_limit": null, "parent": null}`, `{"observe": null, "key_limit": null, "parent": null, "idle_timeout": null}`),
			"roles": admin("SELECT pgslots.bind_role('q', '"+role.Name+"')", "SELECT pgslots.unbind_role('"+role.Name+"')",
				"GRANT "+group.Name+" TO "+role.Name, "REVOKE "+group.Name+" FROM "+role.Name,
				"SELECT pgslots.bind_role_when('total', '"+role.Name+"', 'session_authorization', '*')",
				"SELECT pgslots.unbind_role_when('"+role.Name+"', 'session_authorization', '*')"),
			"switch": admin("SELECT pgslots.set_enabled(false)", "SELECT pgslots.pause_queue('q')", "SELECT pgslots.set_enabled(true), pgslots.resume_queue('q')"),
			"holder": func(t *rapid.T) {
				holders[rapid.IntRange(0, 2).Draw(t, "holder")].Exec("ROLLBACK; BEGIN; SELECT slot_try_acquire('q')")
			},
			"": func(t *rapid.T) {
				const general = "SELECT coalesce(pg_stat_get_xact_function_calls('pgslots._admit'::regproc), 0)"
				before := h.Value[int](s.Exec("BEGIN"), general)
				got := h.Value[string](s.Exec("SELECT slot_try_acquire()"), outcome)
				if tries++; h.Value[int](s, general) == before {
					taken++
				}
				s.Exec("ROLLBACK; BEGIN; SELECT pgslots._admit(NULL, NULL, 1, 'try', false)")
				h.Equal(t, "what the call left", got, h.Value[string](s, outcome))
				s.Exec("ROLLBACK")
			},
		})
	})
	h.Equal(t, "the lane was taken often", taken > tries/10, true)
}
