package faults_test

import (
	"os"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
)

// cutOverToClone is a blue/green upgrade. The clone's transaction ids and sequences are behind the rows that it is sent.
func (w *world) cutOverToClone() {
	blue := w.server
	var green *localpg.Cluster
	w.atEase(func() { green = h.LogicalClone(w.t, blue) })
	w.awaitProgress()
	w.blows = append(w.blows, blow{causes: append([]string{loginRefused}, disconnections...)})
	for _, role := range roles {
		w.admin.Exec("ALTER ROLE " + role + " NOLOGIN")
	}
	h.AwaitValue(w.admin, 0, "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename <> 'postgres'")
	w.atEase(func() {
		h.EndSubscription(w.admin, h.Connect(w.t, green.DSN()))
		h.Check(w.t, blue.Tool(w.t.Context(), "pg_ctl", "stop", "--pgdata", blue.Data, "--mode", "immediate"))
		h.Check(w.t, os.RemoveAll(blue.Data))
		w.moveTo(green)
	})
}
