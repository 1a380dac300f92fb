package load

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAQuickPlanRunsOnOneLaneUntilItIsSlow(t *testing.T) {
	t.Parallel()
	type row struct{ ID, Lanes int }
	db := h.NewDB(t)
	source := Snapshot(h.Pool(t, db.LimitedRole(2).DSN, 2))
	id := func(r *row) *int { return &r.ID }
	child := Many("child", Query[row]("SELECT unnest($1::integer[]) AS id FROM pg_sleep(0.02)"), id, id, func(*row, []row) {})
	plan := Query("SELECT 1 AS id, weight AS lanes FROM pgslots.tickets", child, child)
	lanes := func() int {
		roots, err := All(t.Context(), source, plan, Options{})
		h.Check(t, err)
		return roots[0].Lanes
	}
	for range 100 {
		plan.pace.record(time.Microsecond)
	}
	h.Equal(t, "lanes after quick loads", lanes(), 1)
	h.Await(t, "lanes after a slow one", 2, lanes)
}

func TestAPlanThatIsSometimesSlowKeepsItsLanes(t *testing.T) {
	var p pace
	for range 10 {
		p.record(50 * time.Millisecond)
		for range 30 {
			p.record(time.Microsecond)
		}
		h.Equal(t, "quick", p.isQuick(), false)
	}
}
