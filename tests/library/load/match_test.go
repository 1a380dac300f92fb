package load_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

// keyed is a row of the tables parents and children.
type keyed[K comparable] struct {
	ID       int64
	K        K
	Children []int64 `db:"-"`
}

func keysDB(t *testing.T) *h.DB {
	db := h.NewDB(t)
	db.Admin.Exec("CREATE EXTENSION citext")
	db.LooseCollations()
	return db
}

// everyMode connects once for each way in which pgx can send keys and read rows.
func everyMode(db *h.DB) map[string]load.Source {
	sources := map[string]load.Source{}
	for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
		if mode == "simple_protocol" && h.Awkward {
			continue // pgx itself refuses it without standard_conforming_strings.
		}
		sources[mode] = load.Snapshot(h.Pool(db.T, db.DSN+"&default_query_exec_mode="+mode, 1))
	}
	return sources
}

// matchesAsTheJoin loads the tables by their column k, with each way of writing the child's query.
func matchesAsTheJoin[K comparable](db *h.DB, sources map[string]load.Source, sqlType, parents, children string) {
	db.T.Helper()
	plain, _, _ := strings.Cut(sqlType, " COLLATE")
	db.Admin.Exec(fmt.Sprintf(`DROP TABLE IF EXISTS parents, children;
		CREATE TABLE parents (id serial, k %s); CREATE TABLE children (id serial, k %[1]s);
		INSERT INTO parents (k) SELECT unnest('{%s}'::%s[]); INSERT INTO children (k) SELECT unnest('{%s}'::%[3]s[])`, sqlType, parents, plain, children))
	want := fmt.Sprint(h.Value[[]string](db.Admin, `SELECT array_agg('[' || array_to_string(ARRAY(
		SELECT id FROM children c WHERE c.k = p.k ORDER BY id), ' ') || ']' ORDER BY id) FROM parents p`))
	key, id := func(r *keyed[K]) *K { return &r.K }, func(r *keyed[K]) *int64 { return &r.ID }
	for _, sql := range []string{
		"SELECT * FROM children WHERE k = ANY($1) ORDER BY id",
		"SELECT c.* FROM unnest($1::" + plain + "[]) asked JOIN children c ON c.k = asked ORDER BY id",
		"SELECT c.id, asked AS k FROM unnest($1::" + plain + "[]) asked JOIN children c ON c.k = asked ORDER BY id",
	} {
		// The comment keeps pgx from reusing what it knows of the last tables.
		roots, below := "SELECT * FROM parents ORDER BY id -- "+sqlType, load.Query[keyed[K]](sql+" -- "+sqlType)
		plan := load.Query(roots, load.Many("children", below, key, key, func(p *keyed[K], children []keyed[K]) {
			for _, c := range children {
				p.Children = append(p.Children, c.ID)
			}
		}))
		parent, child := load.NewKind("parent", id), load.NewKind("child", id)
		load.LinkMany(parent, "children", child, below, key, key, func(p *keyed[K], children []*keyed[K]) {
			for _, c := range children {
				p.Children = append(p.Children, c.ID)
			}
		})
		runs := loaders[keyed[K]]()
		runs["graph"] = func(ctx context.Context, source load.Source, _ load.Plan[keyed[K]], opts load.Options) (rows []keyed[K], err error) {
			entities, _, err := load.Graph(ctx, source, parent, load.Query[keyed[K]](roots), opts)
			for _, entity := range entities {
				rows = append(rows, *entity)
			}
			return rows, err
		}
		for mode, source := range sources {
			for how, run := range runs {
				rows, err := run(context.Background(), source, plan, load.Options{})
				var got [][]int64
				for _, row := range rows {
					got = append(got, row.Children)
				}
				if fmt.Sprint(got) != want || err != nil {
					db.T.Errorf("%s as %T, %s, %s, %s: got %v, %v; want %s", sqlType, *new(K), mode, how, sql, got, err, want)
				}
			}
		}
	}
}

func TestKeysMatchAsTheServersJoinDoes(t *testing.T) {
	t.Parallel()
	db := keysDB(t)
	sources := everyMode(db)
	const names, moreNames = "piña,PIÑA,pina,piña,kiwi,fig", "piña,Piña,PINA,KIWI"
	for _, sqlType := range []string{"text", "citext", "text COLLATE any_case", "varchar COLLATE any_accent"} {
		matchesAsTheJoin[string](db, sources, sqlType, names, moreNames)
	}
	matchesAsTheJoin[string](db, sources, "text COLLATE any_case", "piña,PIÑA", "piña")
	matchesAsTheJoin[string](db, sources, "text COLLATE any_case", "piña,PIÑA", "PIÑA,piña")
	matchesAsTheJoin[pgtype.Text](db, sources, "citext", names, moreNames)
	matchesAsTheJoin[string](db, sources, "bpchar", `a,"a ",b`, `"a  ",b`)
	const numbers, moreNumbers = "1.00,1,1.00,2,NaN,NaN,3", "1,1.0,2.000,NaN"
	matchesAsTheJoin[string](db, sources, "numeric", numbers, moreNumbers)
	matchesAsTheJoin[pgtype.Numeric](db, sources, "numeric", numbers, moreNumbers)
	matchesAsTheJoin[float64](db, sources, "float8", numbers+",0", moreNumbers+",-0")
	matchesAsTheJoin[pgtype.Interval](db, sources, "interval", `"1 day","24 hours","1 hour"`, `"1 day","60 minutes"`)
	matchesAsTheJoin[string](db, sources, "jsonb", `[1],[1.0],[2]`, `[1.00],[2]`)
	matchesAsTheJoin[time.Time](db, sources, "timestamptz", "2020-01-01T00:00+02,2019-12-31T22:00Z,2021-01-01", "2019-12-31T22:00Z")
}

func TestAGraphWithNumericIDsClosesItsCycle(t *testing.T) {
	t.Parallel()
	type node struct {
		ID, Next pgtype.Numeric
		To       *node `db:"-"`
	}
	id := func(n *node) *pgtype.Numeric { return &n.ID }
	nodes := load.NewKind("node", id)
	load.LinkOne(nodes, "next", nodes, load.Query[node]("SELECT id::numeric, (3.00 - id) AS next FROM generate_series(1, 2) id WHERE id = ANY($1::numeric[])"),
		func(n *node) *pgtype.Numeric { return &n.Next }, id, func(n, to *node) { n.To = to })
	roots, _, err := load.Graph(t.Context(), load.Conn(h.NewDB(t).Admin.Conn), nodes, load.Query[node]("SELECT 1::numeric AS id, 2.0 AS next"),
		load.Options{MaxEntities: 10})
	h.Check(t, err)
	h.Equal(t, "the cycle", roots[0].To.To, roots[0])
}

func TestACompositeKeyMayBeComparedColumnByColumn(t *testing.T) {
	t.Parallel()
	type pair struct {
		ID, A int64
		B     string
		Match *pair `db:"-"`
	}
	key := func(p *pair) *load.Key2[int64, string] { return load.NewKey2(&p.A, &p.B) }
	db := keysDB(t)
	db.Admin.Exec(`CREATE TABLE pairs (id, a, b) AS VALUES (1, 1, 'x'), (2, 1, 'y'), (3, 2, 'y'), (4, 2, 'x'), (5, 1, 'Y'), (6, 3, 'Y')`)
	const roots, apart = "SELECT * FROM pairs WHERE id IN (1, 3, 6) ORDER BY id", "SELECT * FROM pairs WHERE a = ANY($1) AND b = ANY($2)"
	plan := func(sql string) load.Plan[pair] {
		return load.Query(roots, load.One("match", load.Query[pair](sql), key, key, func(p, match *pair) { p.Match = match }))
	}
	for _, source := range everyMode(db) {
		for _, run := range loaders[pair]() {
			for sql, want := range map[string][3]int64{
				apart: {1, 3, 6},
				"SELECT id, a, upper(b)::citext AS b FROM pairs WHERE a = ANY($1) AND b::citext = ANY($2) AND id <> 5": {1, 3, 6},
			} {
				rows, err := run(t.Context(), source, plan(sql), load.Options{})
				h.Check(t, err)
				h.Equal(t, sql, [3]int64{rows[0].Match.ID, rows[1].Match.ID, rows[2].Match.ID}, want)
			}
			_, err := run(t.Context(), source, plan(strings.Replace(apart, "*", "id AS a, b", 1)), load.Options{})
			h.ErrorIs(t, err, load.ErrStrayRow)
		}
		pairs := load.NewKind("pair", func(p *pair) *int64 { return &p.ID })
		load.LinkOne(pairs, "match", pairs, load.Query[pair](apart), key, key, func(p, match *pair) { p.Match = match })
		_, all, err := load.Graph(t.Context(), source, pairs, load.Query[pair](roots), load.Options{})
		h.Check(t, err)
		h.Equal(t, "entities", len(pairs.In(all)), 3)
	}
}

func TestFloatKeysThatWereRoundedAreRefused(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	key := func(r *keyed[float64]) *float64 { return &r.K }
	const third = "SELECT k FROM (SELECT 1::float8 / 3 AS k) t"
	plan := load.Query(third, load.One("same", load.Query[keyed[float64]](third+" WHERE k = ANY($1)"), key, key, func(p, _ *keyed[float64]) { p.ID++ }))
	for mode, source := range everyMode(db) {
		rows, err := load.All(t.Context(), source, plan, load.Options{Setup: func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "SET LOCAL extra_float_digits = 0")
			return err
		}})
		if mode == "cache_describe" {
			h.Check(t, err)
			h.Equal(t, "matches", rows[0].ID, 1)
		} else {
			h.Contains(t, fmt.Sprint(err), "extra_float_digits")
		}
	}
}
