package upkeep_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const waitsFor = "SELECT $1 = ANY (pg_blocking_pids($2))"

// A call of the last release that waits for the upgrade's table locks goes on in its old code, among the new functions.
func TestAnUpgradeLetsBatchCallsUnderWayFinish(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3)
	calls := []string{
		"batch_sweep()", // First, or a claim would do its work.
		"batch_claim('NAME', destinations => '{NAME}')", "batch_ack(BATCH)", "batch_fail(BATCH, 'no')", "batch_release(BATCH)",
		"batch_heartbeat(BATCH)", "batch_register('NAME')", "batch_deregister('NAME')", "batch_enqueue('NAME', 'new')",
		"batch_enqueue_many('NAME', '{new}')", "batch_replay('NAME')", "batch_discard('NAME')", "batch_set_destination('NAME', 5)",
		"batch_drop_destination('empty')",
	}
	db.Admin.Exec("SELECT pgslots.batch_set_destination('empty'), pgslots.batch_sweep()")
	sessions := make([]*h.Session, len(calls))
	for i, call := range calls {
		name, s := fmt.Sprint("d", i), h.Connect(t, db.DSN)
		s.Exec("SELECT pgslots.batch_set_destination($1, 1, max_age => '0', max_backlog => 10, retry_delay => '1 ms')", name)
		s.Exec("SELECT pgslots.batch_enqueue_many($1, '{held,waiting}')", name)
		var batch string
		h.Await(t, "a batch", true, func() bool {
			batch = h.Value[string](s, "SELECT coalesce(min(batch_id)::text, '') FROM pgslots.batch_claim($1, '1 hour', ARRAY[$1])", name)
			return batch != ""
		})
		sessions[i], calls[i] = s, "SELECT pgslots."+strings.NewReplacer("NAME", name, "BATCH", batch).Replace(call)
	}
	// The sweep then finds messages to move out of the older segment.
	db.Admin.Exec("SELECT setval('pgslots._batch_segment', 1)")

	upgrade := h.Connect(t, db.DSN).Exec("BEGIN").Exec(script(t))
	results := map[string]<-chan error{}
	for i, call := range calls {
		results[call] = sessions[i].Start(call)
		h.AwaitValue(db.Admin, true, waitsFor, upgrade.PID, sessions[i].PID)
	}
	upgrade.Exec("COMMIT")
	for call, result := range results {
		if err := h.Receive(t, call, result); err != nil {
			t.Errorf("%s: %v", call, err)
		}
	}
	// Each destination had two. One was acknowledged, and two are new.
	h.Expect(db.Admin, 2*len(calls)+1, "SELECT sum(backlog + leased) FROM pgslots.batch_status")
}

func TestReadersOfTheViewsDoNotDeadlockWithAnUpgrade(t *testing.T) {
	t.Parallel()
	for version := range h.ReleasedScripts(t) {
		db := h.NewReleasedDB(t, version)
		views := h.Value[[]string](db.Admin, "SELECT array_agg(viewname::text) FROM pg_views WHERE schemaname = 'pgslots'")
		// This stops the upgrade between its tables and its views.
		db.Admin.Exec(`SELECT pg_advisory_lock(1);
			CREATE FUNCTION halt() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); END';
			CREATE EVENT TRIGGER halt ON ddl_command_start WHEN TAG IN ('CREATE VIEW') EXECUTE FUNCTION halt()`)
		upgrade := h.Connect(t, db.DSN)
		results := map[string]<-chan error{"the upgrade": upgrade.Start(script(t))}
		h.AwaitValue(db.Admin, true, waitsFor, db.Admin.PID, upgrade.PID)
		for _, view := range views {
			reader := h.Connect(t, db.DSN)
			results[view] = reader.Start("TABLE pgslots." + view)
			h.Await(t, view+" is read, or waits", true, func() bool {
				return len(results[view]) > 0 || h.Value[bool](db.Admin, waitsFor, upgrade.PID, reader.PID)
			})
		}
		db.Admin.Exec("SELECT pg_advisory_unlock(1)")
		for what, result := range results {
			if err := h.Receive(t, what, result); err != nil {
				t.Errorf("%s: %v", what, err)
			}
		}
	}
}
