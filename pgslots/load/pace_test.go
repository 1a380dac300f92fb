package load

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestAQuickPlanRunsOnOneLaneUntilItIsSlow(t *testing.T) {
	t.Parallel()
	type row struct{ ID, Lanes int }
	db := h.NewDB(t)
	source := Snapshot(h.Pool(t, db.LimitedRole(2).DSN, 2))
	id := func(r *row) *int { return &r.ID }
	child := Many("child", Query[row]("SELECT unnest($1::integer[]) AS id FROM pg_sleep(0.02)"), id, id, func(*row, []row) {})
	plan := func() Plan[row] { return Query("SELECT 1 AS id, weight AS lanes FROM pgslots.tickets", child, child) }
	lanes := func() int {
		roots, err := All(t.Context(), source, plan(), Options{})
		h.Check(t, err)
		return roots[0].Lanes
	}
	for range 100 {
		paceOf(plan().shape).record(time.Microsecond, time.Microsecond)
	}
	h.Equal(t, "lanes after quick loads", lanes(), 1)
	h.Await(t, "lanes after a slow one", 2, lanes)
}

func TestAPlanThatIsSometimesSlowKeepsItsLanes(t *testing.T) {
	var p pace
	for range 10 {
		p.record(50*time.Millisecond, 50*time.Millisecond)
		for range 30 {
			p.record(time.Microsecond, time.Microsecond)
		}
		h.Equal(t, "quick", p.isQuick(), false)
	}
}

func TestAQuickLoadRunsAgainWhenItMeetsDDL(t *testing.T) {
	t.Parallel()
	type row struct{ ID, Matches int }
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE refilled AS SELECT 1 AS id")
	id := func(r *row) *int { return &r.ID }
	runs := 0
	plan := Query("SELECT 1", Many("child", Query[row]("SELECT id FROM refilled WHERE id = ANY($1)"), id, id, func(r *row, rows []row) { r.Matches = len(rows) })).
		WithScan(func(pgx.CollectableRow) (row, error) {
			if runs++; runs == 1 {
				db.Admin.Exec("TRUNCATE refilled; INSERT INTO refilled VALUES (1)")
			}
			return row{ID: 1}, nil
		})
	*paceOf(plan.shape) = pace{credit: trustedCredit, repeatable: true}
	roots, err := All(t.Context(), Snapshot(h.Pool(t, db.DSN, 1)), plan, Options{})
	h.Check(t, err)
	h.Equal(t, "matches and runs", [2]int{roots[0].Matches, runs}, [2]int{1, 2})
}
