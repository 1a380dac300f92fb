package load_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/load"
)

const mebibyte = 1 << 20

// taking is a plan whose rows come to about that percentage of a mebibyte, one for each.
func taking(percent int) load.Plan[item] {
	return load.Query[item](fmt.Sprintf("SELECT generate_series(1, %d) AS id, repeat('x', 10400) AS body", percent))
}

func wholeLoaders() map[string]loader[item] {
	return map[string]loader[item]{
		"all": load.All[item],
		"graph": func(ctx context.Context, source load.Source, plan load.Plan[item], opts load.Options) (rows []item, err error) {
			roots, _, err := load.Graph(ctx, source, load.NewKind("item", itemID), plan, opts)
			for _, root := range roots {
				rows = append(rows, *root)
			}
			return rows, err
		},
	}
}

func TestABudgetAloneBoundsAllAndGraph(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, h.Route(t, db.LimitedRole(1).DSN), 2)
	shared := budget.New(mebibyte)
	opts := load.Options{Budget: shared}
	for name, run := range wholeLoaders() {
		for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool)} {
			_, err := run(t.Context(), source, taking(101), opts)
			h.ErrorIs(t, err, load.ErrTooLarge)

			others, err := shared.Reserve(t.Context(), mebibyte/2)
			h.Check(t, err)
			h.Equal(t, name+": rows that fit beside others", len(finished(t, start(t.Context(), run, source, taking(49), opts))), 49)
			pending := start(t.Context(), run, source, taking(60), opts)
			h.Await(t, name+": waiting for bytes", 1, func() int { return shared.Stats().Waiting })
			h.Equal(t, name+": bytes held meanwhile", shared.Stats().Used, others.Bytes())
			allReturned(db, pool)
			others.Release()
			h.Equal(t, name+": rows after the wait", len(finished(t, pending)), 60)
		}
	}
	h.Equal(t, "bytes reserved", shared.Stats().Used, 0)
}

func TestLoadsOfEveryKindShareABudgetAndASlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	for _, limit := range []int{1, 4} {
		source, shared := load.Snapshot(h.Pool(t, db.LimitedRole(limit).DSN, 4)), budget.New(mebibyte)
		var pending []<-chan result
		for range 3 {
			for _, run := range wholeLoaders() {
				counted := taking(60).WithScan(func(row pgx.CollectableRow) (item, error) {
					i, err := pgx.RowToStructByNameLax[item](row)
					if read := i.ID * int64(len(i.Body)); shared.Stats().Used < read {
						err = fmt.Errorf("%d bytes were read, and not reserved", read)
					}
					return i, err
				})
				pending = append(pending, start(t.Context(), run, source, counted, load.Options{Budget: shared}))
			}
			pending = append(pending, start(t.Context(), load.All[item], source, taking(60), load.Options{Budget: shared, MaxTotalBytes: mebibyte}),
				start(t.Context(), loaders[item]()["stream"], source, taking(60), load.Options{Budget: shared}))
		}
		for _, p := range pending {
			h.Equal(t, "rows", len(finished(t, p)), 60)
		}
		h.Equal(t, "bytes reserved", shared.Stats().Used, 0)
	}
}

func TestALoadDoesNotWaitForEverForItsOwnCaller(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
	defer cancel()
	shared := budget.New(mebibyte)
	opts := load.Options{Budget: shared, LockTimeout: 50 * time.Millisecond}
	source := load.Snapshot(h.Pool(t, db.DSN, 4))

	// A stream's loop holds half of the bytes, and a load that wants all of them is first in line.
	var greedy <-chan result
	for _, err := range load.Stream(ctx, source, taking(1), load.Options{Budget: shared}) {
		h.Check(t, err)
		greedy = start(ctx, load.All[item], source, taking(1), load.Options{Budget: shared, MaxTotalBytes: mebibyte})
		h.Await(t, "waiting for bytes", 1, func() int { return shared.Stats().Waiting })
		rows, err := load.All(ctx, source, taking(40), opts)
		h.Check(t, err)
		h.Equal(t, "rows", len(rows), 40)
		_, err = load.All(ctx, source, taking(60), opts)
		h.ErrorIs(t, err, budget.ErrExhausted)
	}
	finished(t, greedy)

	// A transaction holds the only slot, and a load that has all the bytes waits for it.
	pool := h.Pool(t, db.LimitedRole(1).DSN, 2)
	tx, err := pgslots.Begin(ctx, pool, pgslots.Options{})
	h.Check(t, err)
	greedy = start(ctx, load.All[item], load.Snapshot(pool), taking(1), load.Options{Budget: shared, MaxTotalBytes: mebibyte})
	db.AwaitCounts(1, 1)
	_, err = load.All(ctx, load.Tx(tx), taking(1), opts)
	h.Check(t, tx.Commit(ctx))
	h.ErrorIs(t, err, budget.ErrExhausted)
	finished(t, greedy)
	h.Equal(t, "bytes reserved", shared.Stats().Used, 0)
}
