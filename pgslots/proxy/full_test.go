package proxy_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAFullLineRefusesNoStatementWhoseTrialProvesQuick(t *testing.T) {
	s := newSorting(t, 1)
	s.configure(`{"slower_than": "1min"}`)
	s.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", s.role.Name)
	s.Hold(s.role)
	open := s.shutGate()
	trial, client := s.startRunning("SELECT busy(1)"), s.client()
	result := client.Start("SELECT busy(0)")
	h.Await(t, "the server's refusal", true, func() bool {
		return len(result) > 0 || h.Value[bool](s.Admin, "SELECT state = 'idle' AND query = 'ROLLBACK' FROM pg_stat_activity WHERE pid = $1", client.PID)
	})
	open()
	trial.Admitted()
	h.Check(t, h.Receive(t, "the statement", result))
	client.Exec("TABLE items")
	s.AwaitCounts(1, 0)
}
