package load

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgslots/pgslots/internal/localpg"
)

// These tests set a plan's pace, so they are in the package. They do without the harness, whose modules would reach users' go.sum.

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPaceOnAServer(t *testing.T) {
	binaries, err := localpg.FindBinaries()
	check(t, err)
	localpg.Quick = true
	cluster, err := localpg.Launch(t.Context(), binaries)
	check(t, err)
	defer func() { check(t, cluster.Close()) }()
	for name, test := range map[string]func(*testing.T, *pgxpool.Pool){
		"a quick plan runs on one lane until it is slow": oneLaneUntilSlow,
		"a quick load runs again when it meets DDL":      againAfterDDL,
	} {
		t.Run(name, func(t *testing.T) {
			pool, err := pgxpool.New(t.Context(), cluster.DSN())
			check(t, err)
			defer pool.Close()
			test(t, pool)
		})
	}
}

func oneLaneUntilSlow(t *testing.T, pool *pgxpool.Pool) {
	type row struct{ ID int }
	id := func(r *row) *int { return &r.ID }
	child := Many("child", Query[row]("SELECT unnest($1::integer[]) AS id FROM pg_sleep(0.02)"), id, id, func(*row, []row) {})
	plan := func() Plan[row] { return Query("SELECT 1 AS id", child, child) }
	lanes := func() int32 {
		var count atomic.Int32
		_, err := All(t.Context(), Snapshot(pool), plan(), Options{Setup: func(context.Context, *pgx.Conn) error { count.Add(1); return nil }})
		check(t, err)
		return count.Load()
	}
	for range 100 {
		paceOf(plan().shape).record(time.Microsecond, time.Microsecond)
	}
	if got := lanes(); got != 1 {
		t.Fatalf("%d lanes after quick loads", got)
	}
	// A lane that is slow to join is left out.
	for started := time.Now(); lanes() != 2; {
		if time.Since(started) > 30*time.Second {
			t.Fatal("still one lane after slow loads")
		}
	}
}

func againAfterDDL(t *testing.T, pool *pgxpool.Pool) {
	type row struct{ ID, Matches int }
	_, err := pool.Exec(t.Context(), "CREATE TABLE refilled AS SELECT 1 AS id")
	check(t, err)
	id := func(r *row) *int { return &r.ID }
	runs := 0
	plan := Query("SELECT 1", Many("child", Query[row]("SELECT id FROM refilled WHERE id = ANY($1)"), id, id, func(r *row, rows []row) { r.Matches = len(rows) })).
		WithScan(func(pgx.CollectableRow) (_ row, err error) {
			if runs++; runs == 1 {
				_, err = pool.Exec(t.Context(), "TRUNCATE refilled; INSERT INTO refilled VALUES (1)")
			}
			return row{ID: 1}, err
		})
	*paceOf(plan.shape) = pace{credit: trustedCredit, repeatable: true}
	roots, err := All(t.Context(), Snapshot(pool), plan, Options{})
	check(t, err)
	if roots[0].Matches != 1 || runs != 2 {
		t.Fatalf("%d matches in %d runs, want 1 in 2", roots[0].Matches, runs)
	}
}

func TestAPlanThatIsSometimesSlowKeepsItsLanes(t *testing.T) {
	var p pace
	for range 10 {
		p.record(50*time.Millisecond, 50*time.Millisecond)
		for range 30 {
			p.record(time.Microsecond, time.Microsecond)
		}
		if p.isQuick() {
			t.Fatal("the plan counts as quick")
		}
	}
}
