package load_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
)

// sides is a key column of parents and one of children.
type sides struct {
	parentType, parents, childType, children string
	// condition replaces k = ANY($1).
	condition string
	// refusal is part of the error, if the load may not give the join's rows. It may do so in one of pgx's modes only.
	refusal string
}

func matchesOrRefuses[K comparable](db *h.DB, sources map[string]load.Source, s sides) {
	db.T.Helper()
	table := func(name, sqlType, values string) {
		plain, _, _ := strings.Cut(sqlType, " COLLATE")
		db.Admin.Exec(fmt.Sprintf("DROP TABLE IF EXISTS %s; CREATE TABLE %[1]s (id serial, k %s); INSERT INTO %[1]s (k) SELECT unnest('{%[3]s}'::%s[])",
			name, sqlType, values, plain))
	}
	table("parents", s.parentType, s.parents)
	table("children", s.childType, s.children)
	const zone = "SET timezone = 'Asia/Tokyo'"
	db.Admin.Exec(zone)
	want := fmt.Sprint(h.Value[[]int](db.Admin, "SELECT array_agg((SELECT count(*) FROM children c WHERE c.k = p.k) ORDER BY id) FROM parents p"))
	if s.condition == "" {
		s.condition = "k = ANY($1)"
	}
	// The comment keeps pgx from reusing what it knows of the last tables.
	comment := " -- " + s.parentType + s.childType
	key, id := func(r *keyed[K]) *K { return &r.K }, func(r *keyed[K]) *int64 { return &r.ID }
	below := load.Query[keyed[K]]("SELECT * FROM children WHERE '$1' = '$' || 1 AND " + s.condition + comment)
	children := load.Many("children", below, key, key, func(p *keyed[K], rows []keyed[K]) { p.Children = make([]int64, len(rows)) })
	parent, child := load.NewKind("parent", id), load.NewKind("child", id)
	load.LinkMany(parent, "children", child, below, key, key, func(p *keyed[K], rows []*keyed[K]) { p.Children = make([]int64, len(rows)) })
	ctx, opts := context.Background(), load.Options{Setup: executing(zone)}
	for mode, source := range sources {
		check := func(how string, rows []keyed[K], err error) {
			var got []int
			for _, row := range rows {
				got = append(got, len(row.Children))
			}
			refused := s.refusal != "" && errors.Is(err, pgslots.ErrInvalid) && strings.Contains(strings.ReplaceAll(err.Error(), `"`, ""), strings.ReplaceAll(s.refusal, `"`, ""))
			if !refused && (err != nil || fmt.Sprint(got) != want) {
				db.T.Errorf("%+v, %s, %s: got %v, %v; want %s", s, mode, how, got, err, want)
			}
		}
		roots := "SELECT * FROM parents ORDER BY id" + comment
		for how, run := range loaders[keyed[K]]() {
			rows, err := run(ctx, source, load.Query(roots, children), opts)
			check(how, rows, err)
		}
		entities, _, err := load.Graph(ctx, source, parent, load.Query[keyed[K]](roots), opts)
		var rows []keyed[K]
		for _, entity := range entities {
			rows = append(rows, *entity)
		}
		check("graph", rows, err)

		// Here neither a name nor a table tells of the key's column, and its query has a parameter.
		middle := load.Query("SELECT id AS a, coalesce(k) AS b FROM parents WHERE 1 = ANY($1::bigint[]) ORDER BY id"+comment, children).
			WithScan(func(row pgx.CollectableRow) (r keyed[K], err error) { return r, row.Scan(&r.ID, &r.K) })
		_, err = load.All(ctx, source, load.Query("SELECT 1 AS id", load.Many("parents", middle, itemID,
			func(*keyed[K]) *int64 { return new(int64(1)) }, func(_ *item, parents []keyed[K]) { rows = parents })), opts)
		check("nested", rows, err)
	}
}

func TestSidesOfDifferentTypesMatchAsTheJoinDoesOrAreRefused(t *testing.T) {
	t.Parallel()
	db := keysDB(t)
	sources := everyMode(db)
	const loose = "text COLLATE any_case"
	for _, s := range []sides{
		{"char(3)", "a,abc", "text", "a,abc", "", `is bpchar and $1 is compared as another type; cast both`},
		{"char(3)", "a,b", "text", `"a  ",b`, "", "bpchar"},
		{"char(2)", "ab", "varchar", `"ab "`, "", "bpchar"},
		{"bpchar", `a,"a "`, "text", "a", "", "bpchar"},
		{"char(3)", "a,abc", "text", "abc", "", ""},
		{"char(3)", "a,abc", "text", "a,abc", "k = ANY($1::bpchar[])", ""},
		{loose, "a,b", "text", "A,b", "", "COLLATE any_case"},
		{loose, "a,A", "text", "a", "k = ANY($1::text[])", "COLLATE any_case"},
		{loose, "a,b", "text", "a,b,b", "", ""},
		{loose, "a,A", "text", "a", "k = ANY($1::text[] COLLATE any_case)", ""},
		{"citext", "a,A,b", "text", "a,B", "", ""},
		{"citext", "a,A", "citext", "a", "k = ANY($1::text[])", "citext"},
		{"char(3)", "a", "text", `"a  "`, "", "bpchar"},
		{"text", "a,b", "citext", "A,b", "", "is text"},
		{"text", "a,A", "citext", "a", "", "is text"},
		{"text", "a,b", "citext", "a,b", "", ""},
		{"text", `"a ",b`, "char(3)", "a,b", "", "is text"},
		{"text", "a,b", "char(3)", "a,b", "", ""},
	} {
		matchesOrRefuses[string](db, sources, s)
	}
	matchesOrRefuses[float64](db, sources, sides{"real", "0.1,0.5", "float8", "0.10000000149011612,0.5", "", "is real"})
	matchesOrRefuses[float32](db, sources, sides{"real", "0.5", "float8", "0.5", "", ""})
	matchesOrRefuses[float32](db, sources, sides{"float8", "0.5,0.1", "float8", "0.5,0.1", "", "rounded in Go"})
	matchesOrRefuses[float32](db, sources, sides{"float8", "0.5,100", "float8", "0.5,100", "", ""})
	matchesOrRefuses[float64](db, sources, sides{"numeric", "1,9007199254740993", "numeric", "1,9007199254740993", "", "rounded in Go"})
	matchesOrRefuses[float64](db, sources, sides{"numeric", "0.10,100,100.0,0.00,-3", "numeric", "0.1,100,0", "", ""})
	matchesOrRefuses[time.Time](db, sources, sides{"date", "2020-01-01", "timestamptz", "2020-01-01T00:00Z", "", "is date"})
	matchesOrRefuses[time.Time](db, sources, sides{"date", "2020-01-01", "timestamptz", "2020-01-01T00:00+09", "", "is date"})
	matchesOrRefuses[time.Time](db, sources, sides{"timestamptz", "2020-01-01T00:00+09", "timestamp", "2020-01-01", "", "with time zone"})
	matchesOrRefuses[time.Time](db, sources, sides{"date", "2020-01-01", "timestamp", "2020-01-01", "", ""})
}

func TestAKeyThatIsNotSelectedIsRefused(t *testing.T) {
	t.Parallel()
	ctx, source := t.Context(), load.Conn(h.NewDB(t).Admin.Conn)
	const below = "SELECT unnest($1::bigint[]) AS parent"
	for _, run := range loaders[item]() {
		_, err := run(ctx, source, load.Query("SELECT 1 AS value", child("c", below)), load.Options{})
		h.ErrorIs(t, err, pgslots.ErrInvalid)
		h.Contains(t, err.Error(), `"c"`, "field ID")
		rows, err := run(ctx, source, load.Query("SELECT 0 AS id", child("c", below)), load.Options{})
		h.Check(t, err)
		h.Equal(t, "children of the key 0", len(rows[0].Below["c"]), 1)
	}
	kind := load.NewKind("item", itemID)
	load.LinkOne(kind, "up", kind, load.Query[item]("SELECT unnest($1::bigint[]) AS id"), func(i *item) *int64 { return &i.Parent }, itemID, func(_, _ *item) {})
	_, _, err := load.Graph(ctx, source, kind, load.Query[item]("SELECT 1 AS id"), load.Options{})
	h.ErrorIs(t, err, pgslots.ErrInvalid)
}

func TestAQueryThatMakesUpForTheParentsTypeIsNotRefused(t *testing.T) {
	t.Parallel()
	type row struct {
		K, Other string
		Matches  int `db:"-"`
	}
	source, key := load.Conn(keysDB(t).Admin.Conn), func(r *row) *string { return &r.K }
	const values = " FROM (VALUES ('a'), ('A')) c (k) WHERE "
	for parents, children := range map[string]string{
		"SELECT 'a'::char(3) AS k":                       "SELECT rpad(k, 3) AS k" + values + "rpad(k, 3) = ANY($1)",
		"SELECT 'a' AS k":                                "SELECT 'A'::citext AS k WHERE 'A'::citext = ANY($1::citext[])",
		"SELECT 'a'::char(1) AS k":                       "SELECT k, random()::text AS other" + values + "k = ANY($1)",
		"SELECT 'a' COLLATE any_case AS k":               "SELECT k" + values + `k = ANY($1::text[] COLLATE "C")`,
		"SELECT 'a' COLLATE any_accent AS k":             "SELECT k" + values + `k COLLATE "C" = ANY($1)`,
		"SELECT 'a' COLLATE any_case AS other, 'a' AS k": "SELECT k" + values + "k = ANY($1)",
	} {
		rows, err := load.All(t.Context(), source, load.Query(parents,
			load.Many("c", load.Query[row](children), key, key, func(p *row, c []row) { p.Matches = len(c) })), load.Options{})
		h.Check(t, err)
		h.Equal(t, children, rows[0].Matches, 1)
	}
}
