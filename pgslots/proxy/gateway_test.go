package proxy_test

import (
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestInFrontOfNeonItStillLimitsAndLeavesConnectionsFree(t *testing.T) {
	inParallel(t)
	db := h.NewDBOn(t, h.OwnServer(t, "max_connections=10", "superuser_reserved_connections=3", "autovacuum=off"))
	role := db.LimitedRole(1)
	dsn := serve(t, h.Gateway{HidesPID: true}.Before(t, db.DSN), proxy.Config{}).dsn(role.DSN)
	holder := h.Connect(t, dsn).Exec("BEGIN; SELECT pg_sleep(0)")
	waited := h.Connect(t, dsn).Start("SELECT pg_sleep(0)")
	db.AwaitCounts(1, 1)
	holder.Exec("COMMIT")
	h.Check(t, h.Receive(t, "the waiter", waited))

	for h.Value[int](db.Admin, "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") < 6 {
		h.Connect(t, dsn)
	}
	h.Contains(t, h.WantSQLState(t, "one too many", loginError(t, dsn), "53300").Hint, "--max-connections")
}
