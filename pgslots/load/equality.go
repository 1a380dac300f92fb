package load

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgslots/pgslots/internal/sqltext"
)

// form is what a Go type tells about the equality of its values.
type form int

const (
	// plainForm values are equal on the server exactly when they are in Go.
	plainForm form = iota
	// textForm values are too, if the server reads them as text under a deterministic collation.
	textForm
	floatForm
	timeForm
	otherForm
)

// formOf takes one column of keys.
func formOf(column any) form {
	t := reflect.TypeOf(column)
	if t == nil || t.Kind() != reflect.Slice {
		return otherForm
	}
	return formOfType(t.Elem())
}

func formOfType(t reflect.Type) form {
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[time.Time]():
		return timeForm
	case kind >= reflect.Bool && kind <= reflect.Uint64, kind == reflect.Array && t.Elem().Kind() == reflect.Uint8:
		return plainForm
	case kind == reflect.String:
		return textForm
	case kind == reflect.Float32 || kind == reflect.Float64:
		return floatForm
	case kind == reflect.Struct && t.NumField() == 2 && t.Field(1).Name == "Valid": // pgtype.Int8, sql.NullString and their kin
		return formOfType(t.Field(0).Type)
	}
	return otherForm
}

// checkFloatDigits refuses floats that were rounded on their way here, and so would find no rows.
func checkFloatDigits(ctx context.Context, db querier, columns []any) error {
	if !slices.ContainsFunc(columns, func(column any) bool { return formOf(column) == floatForm }) || !readsText(db) {
		return nil
	}
	rows, _ := db.Query(ctx, "SELECT pg_catalog.current_setting('extra_float_digits')::integer < 1")
	rounded, err := pgx.CollectOneRow(rows, pgx.RowTo[bool])
	if rounded {
		return errors.New("extra_float_digits is below 1, so the keys were rounded as they were read; do not lower it in Options.Setup or in the plan")
	}
	return err
}

// comparison is how a query may compare one column of its keys.
type comparison struct {
	form form
	// array is the type of the query's parameter.
	array      string
	collatable bool
	// collations are the database's nondeterministic ones. Nothing tells which of them, if any, a query uses.
	collations []string
}

func (c comparison) isLoose() bool {
	isText := c.array == "text[]" || c.array == "character varying[]"
	return c.form != plainForm && (c.form != textForm || !isText || len(c.collations) > 0)
}

// comparisons returns nil for a query that takes its keys as something other than arrays.
func (t *tree) comparisons(ctx context.Context, db querier, sql string, resultTypes []uint32, columns []any) ([]comparison, error) {
	comparisons, err := parameterTypes(ctx, db, sql, resultTypes)
	if err != nil || len(comparisons) < len(columns) {
		return nil, err
	}
	comparisons = slices.Clone(comparisons[:len(columns)])
	for i := range comparisons {
		c := &comparisons[i]
		switch c.form = formOf(columns[i]); {
		case !strings.HasSuffix(c.array, "[]"):
			return nil, nil
		// As a date or a real, values that differ would be rounded to the same one.
		case c.form == timeForm:
			c.array = "pg_catalog.timestamptz[]"
		case c.form == floatForm:
			c.array = "pg_catalog.float8[]"
		case c.collatable:
			if c.collations, err = t.looseCollations(ctx, db); err != nil {
				return nil, err
			}
		}
	}
	return comparisons, nil
}

func (t *tree) looseCollations(ctx context.Context, db querier) ([]string, error) {
	if known := t.collations.Load(); known != nil {
		return *known, nil
	}
	rows, _ := db.Query(ctx, `SELECT oid::pg_catalog.regcollation::text FROM pg_catalog.pg_collation
		WHERE oid >= 16384 AND NOT collisdeterministic AND pg_catalog.has_schema_privilege(collnamespace, 'USAGE')`)
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err == nil {
		t.collations.Store(&names)
	}
	return names, err
}

const (
	describedKey  = "pgslots/load: parameter types"
	mostDescribed = 256
)

type described struct {
	resultTypes []uint32
	parameters  []comparison
}

// parameterTypes remembers its answers on the connection, for as long as the query gives columns of the same types.
func parameterTypes(ctx context.Context, db querier, sql string, resultTypes []uint32) ([]comparison, error) {
	conn := connOf(db).PgConn()
	known, _ := conn.CustomData()[describedKey].(map[string]described)
	if d, has := known[sql]; has && slices.Equal(d.resultTypes, resultTypes) {
		return d.parameters, nil
	}
	description, err := conn.Prepare(ctx, "", sql, nil)
	if err != nil {
		return nil, err
	}
	// Naming a type takes the right to use its schema. Without that, keys can only be told apart by their text.
	rows, _ := db.Query(ctx, `SELECT CASE WHEN pg_catalog.has_schema_privilege(t.typnamespace, 'USAGE') THEN pg_catalog.format_type(t.oid, -1)
			WHEN (SELECT typtype FROM pg_catalog.pg_type WHERE oid = t.typelem) = 'e' THEN 'text[]' ELSE pg_catalog.format_type(t.oid, -1) END,
			t.typcollation <> 0
		FROM pg_catalog.unnest($1::pg_catalog.oid[]) WITH ORDINALITY p (oid, place) JOIN pg_catalog.pg_type t USING (oid) ORDER BY place`,
		description.ParamOIDs)
	parameters, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (c comparison, err error) {
		err = row.Scan(&c.array, &c.collatable)
		c.array = sqltext.TypeName(c.array)
		return c, err
	})
	if err != nil {
		return nil, err
	}
	if known == nil || len(known) >= mostDescribed {
		known = map[string]described{}
		conn.CustomData()[describedKey] = known
	}
	known[sql] = described{resultTypes, parameters}
	return parameters, nil
}

// classes joins the keys whose values in one column may be equal.
type classes struct {
	joinedTo []int
	// spellings has each value as the server prints it, or nothing for one that is alone in its class.
	spellings []string
}

func (c classes) of(key int) int {
	for c.joinedTo[key] != key {
		c.joinedTo[key] = c.joinedTo[c.joinedTo[key]]
		key = c.joinedTo[key]
	}
	return key
}

// classify has the server group each column of count keys, by its type's equality and under each collation.
func classify(ctx context.Context, db querier, comparisons []comparison, columns []any, count int) ([]classes, error) {
	all := make([]classes, len(columns))
	var lists, groupings []string
	for i, c := range comparisons {
		all[i] = classes{joinedTo: make([]int, count), spellings: make([]string, count)}
		for key := range count {
			all[i].joinedTo[key] = key
		}
		lists = append(lists, fmt.Sprintf("c%d AS (SELECT pg_catalog.unnest($%d::%s) AS k, pg_catalog.generate_series(0, $%d::integer) AS n)",
			i, i+1, c.array, len(columns)+1))
		grouping := fmt.Sprintf("SELECT %d, pg_catalog.array_agg(n), pg_catalog.array_agg(pg_catalog.format('%%s', k)) FROM c%[1]d GROUP BY k", i)
		groupings = append(groupings, grouping)
		for _, collation := range c.collations {
			groupings = append(groupings, grouping+" COLLATE "+collation)
		}
	}
	const several = " HAVING pg_catalog.count(*) > 1"
	rows, _ := db.Query(ctx, "WITH "+strings.Join(lists, ", ")+" "+strings.Join(groupings, several+" UNION ALL ")+several,
		append(columns[:len(columns):len(columns)], count-1)...)
	var column int
	var keys pgtype.FlatArray[int]
	var spellings []string
	_, err := pgx.ForEachRow(rows, []any{&column, &keys, &spellings}, func() error {
		c := all[column]
		for i, key := range keys {
			c.joinedTo[c.of(key)], c.spellings[key] = c.of(keys[0]), spellings[i]
		}
		return nil
	})
	return all, err
}
