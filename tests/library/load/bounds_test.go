package load_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/load"
)

func TestMaxTotalBytesBoundsAllAndGraph(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	pool := h.Pool(t, h.Route(t, db.DSN), 2)
	shared := budget.New(1 << 20)
	opts := load.Options{MaxTotalBytes: 4096, Budget: shared}
	read := 0
	endless := load.Query[item]("SELECT generate_series(1, 1e12::bigint) AS id").WithScan(func(row pgx.CollectableRow) (item, error) {
		h.Equal(t, "bytes reserved", shared.Stats().Used, 4096)
		read++
		return pgx.RowToStructByNameLax[item](row)
	})
	for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool)} {
		read = 0
		_, err := load.All(t.Context(), source, endless, opts)
		h.ErrorIs(t, err, load.ErrTooLarge)
		h.Equal(t, "rows read", read, 60)
		_, _, err = load.Graph(t.Context(), source, load.NewKind("item", itemID), endless, opts)
		h.ErrorIs(t, err, load.ErrTooLarge)

		// Each of them fits alone.
		const large = "SELECT unnest($1::bigint[]) AS parent, repeat('x', 2500) AS body"
		rows, err := load.All(t.Context(), source, load.Query("SELECT 1 AS id", child("a", large)), opts)
		h.Check(t, err)
		h.Equal(t, "the child's size", len(rows[0].Below["a"][0].Body), 2500)
		_, err = load.All(t.Context(), source, load.Query("SELECT 1 AS id", child("a", large), child("b", large)), opts)
		h.ErrorIs(t, err, load.ErrTooLarge)
	}
	h.Equal(t, "bytes reserved", shared.Stats().Used, 0)
	allReturned(db, pool)
}

func TestAStreamsLoopCanUseItsBudget(t *testing.T) {
	t.Parallel()
	source := load.Snapshot(h.Pool(t, h.NewDB(t).DSN, 4))
	shared := budget.New(1 << 20)
	opts := load.Options{Budget: shared}
	ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
	defer cancel()
	// The second root needs more than half of the budget.
	sizes := []int{10, 700_000, 10}
	roots := 0
	for root, err := range load.Stream(ctx, source, load.Query[item]("SELECT repeat('x', unnest($1::integer[])) AS body").WithArgs(sizes), opts) {
		h.Check(t, err)
		h.Equal(t, "the root's size", len(root.Body), sizes[roots])
		h.Equal(t, "its bytes are reserved", shared.Stats().Used > int64(len(root.Body)), true)
		roots++
		for _, err := range load.Stream(ctx, source, fan("1"), opts) {
			h.Check(t, err)
			permit, err := shared.Reserve(ctx, 100_000)
			h.Check(t, err)
			permit.Release()
		}
	}
	h.Equal(t, "roots and bytes reserved", [2]int{roots, int(shared.Stats().Used)}, [2]int{3, 0})
}

func TestAMeasuredQueryMayEndAndNameItsColumnsAnyhow(t *testing.T) {
	t.Parallel()
	type row struct {
		Body                                     string
		PgslotsBytes, PgslotsTotal, PgslotsAhead int
		Q, R, S, M                               int
	}
	const columns = "SELECT 1 AS pgslots_bytes, 2 AS pgslots_total, 3 AS pgslots_ahead, 4 AS q, 5 AS r, 6 AS s, 7 AS m, "
	// The endings are written for these settings.
	source := load.Conn(h.NewDB(t).Admin.Exec("SET standard_conforming_strings = on; SET backslash_quote = on").Conn)
	for ending, body := range map[string]string{
		"'a' AS body; -- it's the end":                         "a",
		"'; --' AS body;\r\n/* one /* two; */ ' */ ;\n-- more": "; --",
		`E'\'; --' AS "body" ; --`:                             "'; --",
		`'\' AS body; -- '`:                                    `\`,
		"$x$;$$ --$x$ AS body FROM (SELECT) a$b$; -- $x$":      ";$$ --",
		"-- first;\n';' AS body -- last;":                      ";",
	} {
		for _, run := range loaders[row]() {
			rows, err := run(t.Context(), source, load.Query[row](columns+ending), load.Options{MaxTotalBytes: 4096})
			h.Check(t, err)
			h.Equal(t, ending, rows[0], row{body, 1, 2, 3, 4, 5, 6, 7})
		}
	}
}
