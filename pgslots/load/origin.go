package load

import (
	"context"
	"database/sql/driver"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// origin is the columns of one parent query that a relation's keys were read from. A key function does not tell, so they
// are found by their values. A key that Go computes has none.
type origin struct {
	sql  string
	args []any
	// candidates has, for each column of the key, those of the query that have held its value in every row so far.
	candidates [][]*column
	// settled says that later rows can tell nothing more. byName says that the first has yet to show that a column fills the key.
	settled, byName bool
	// described guards the columns' names, which runs on several lanes may ask for.
	described sync.Mutex
}

// origins has an entry for each relation of a plan, or link of a kind.
type origins []*origin

// originsAt returns where the keys of one relation came from, in those runs that gave any.
func originsAt(runs []origins, relation int) (found []*origin) {
	for _, run := range runs {
		if o := run[relation]; o.candidates != nil && !slices.ContainsFunc(found, o.isLike) {
			found = append(found, o)
		}
	}
	return found
}

func (o *origin) isLike(other *origin) bool {
	return o.sql == other.sql && slices.EqualFunc(o.candidates, other.candidates, func(a, b []*column) bool {
		return slices.EqualFunc(a, b, func(a, b *column) bool { return a.index == b.index && a.rounded == b.rounded })
	})
}

type column struct {
	pgconn.FieldDescription
	index int
	// array names the type of an array of it, and collation its collation, where they can change what a join matches.
	array, collation string
	described        bool
	// rounded says that a key which was read from it is not quite its value.
	rounded bool
}

// watcher narrows an origin down by one row of its query.
type watcher[P any] func(o *origin, parent *P, row pgx.CollectableRow) error

func watcherOf[P any, K comparable](relation string, parentKey func(*P) *K) watcher[P] {
	// Such keys are equal in Go whenever they are in a join.
	plain := formOfType(reflect.TypeFor[K]()) == plainForm
	return func(o *origin, parent *P, row pgx.CollectableRow) error {
		key := parentKey(parent)
		// A field that no column fills would be zero for every parent.
		if o.byName && key != nil && reflect.ValueOf(key).Elem().IsZero() {
			if name := fieldName(parent, key); name != "" && !slices.ContainsFunc(row.FieldDescriptions(), named(name)) {
				return fmt.Errorf("%w: the key of %q is the field %s, which no column fills; select it", pgslots.ErrInvalid, relation, name)
			}
		}
		o.byName, o.settled = false, plain
		if plain || key == nil {
			return nil
		}
		parts := keyArguments([]K{*key})
		if o.candidates == nil {
			o.begin(parts, row.FieldDescriptions(), fieldName(parent, key))
		}
		o.narrow(parts, row)
		return nil
	}
}

// watchers has one for each relation of a plan, or link of a kind.
type watchers[P any] []watcher[P]

// origins is for one run of the plan's query.
func (w watchers[P]) origins(plan Plan[P], keys []any) origins {
	found := make(origins, len(w))
	for i := range found {
		found[i] = &origin{sql: plan.sql, args: slices.Concat(keys, plan.args), byName: !plan.ownScan}
	}
	return found
}

func (w watchers[P]) see(found origins, parent *P, row pgx.CollectableRow) (err error) {
	for i, o := range found {
		if !o.settled && err == nil {
			err = w[i](o, parent, row)
		}
	}
	return err
}

// fieldName returns the column that pgx would read into the field that key points at, if it points at one.
func fieldName[P, K any](parent *P, key *K) string {
	value := reflect.ValueOf(parent).Elem()
	if value.Kind() != reflect.Struct {
		return ""
	}
	for _, field := range reflect.VisibleFields(value.Type()) {
		at, err := value.FieldByIndexErr(field.Index)
		if err != nil || field.Anonymous || field.Type.Size() == 0 {
			continue
		}
		if at.Kind() != reflect.Pointer {
			at = at.Addr()
		}
		if at.UnsafePointer() == reflect.ValueOf(key).UnsafePointer() {
			if tag, _, _ := strings.Cut(field.Tag.Get("db"), ","); tag != "" {
				return tag
			}
			return field.Name
		}
	}
	return ""
}

func named(name string) func(pgconn.FieldDescription) bool {
	return func(field pgconn.FieldDescription) bool {
		return strings.EqualFold(strings.ReplaceAll(field.Name, "_", ""), strings.ReplaceAll(name, "_", ""))
	}
}

func (o *origin) begin(parts []any, fields []pgconn.FieldDescription, name string) {
	byName := len(parts) == 1 && slices.ContainsFunc(fields, named(name))
	o.candidates = make([][]*column, len(parts))
	for i, part := range parts {
		for index, field := range fields {
			if formOf(part) != plainForm && (!byName || named(name)(field)) {
				o.candidates[i] = append(o.candidates[i], &column{FieldDescription: field, index: index})
			}
		}
	}
}

func (o *origin) narrow(parts []any, row pgx.CollectableRow) {
	if sized, is := row.(measuredRow); is {
		row = sized.CollectableRow
	}
	types, raw := row.(pgx.Rows).Conn().TypeMap(), row.RawValues()
	o.settled = true
	for i, part := range parts[:min(len(parts), len(o.candidates))] {
		var value driver.Value
		if list := reflect.ValueOf(part); list.Kind() == reflect.Slice && list.Len() == 1 && len(o.candidates[i]) > 0 {
			value, _ = driver.DefaultParameterConverter.ConvertValue(list.Index(0).Interface()) // Without one, only NULLs stay.
		}
		o.candidates[i] = slices.DeleteFunc(o.candidates[i], func(c *column) bool { return !c.holds(types, raw[c.index], value) })
		// Any later float may be the one that is rounded.
		o.settled = o.settled && (len(o.candidates[i]) == 0 || len(o.candidates[i]) == 1 && formOf(part) != floatForm)
	}
}

func (c *column) holds(types *pgtype.Map, raw []byte, value driver.Value) bool {
	switch value := value.(type) {
	case string:
		var text string
		return types.Scan(c.DataTypeOID, c.Format, raw, &text) == nil && text == value
	case float64:
		var number float64
		if types.Scan(c.DataTypeOID, c.Format, raw, &number) != nil {
			return false
		}
		if math.IsNaN(number) {
			return math.IsNaN(value)
		}
		c.rounded = c.rounded || c.losesDigits(types, raw, number, value)
		return float32(number) == float32(value)
	case time.Time:
		var moment time.Time
		return types.Scan(c.DataTypeOID, c.Format, raw, &moment) == nil && moment.Equal(value)
	}
	return raw == nil
}

// losesDigits takes the column's value, raw and as the nearest float64, and the key that was made of it.
func (c *column) losesDigits(types *pgtype.Map, raw []byte, nearest, key float64) bool {
	switch c.DataTypeOID {
	case pgtype.Float8OID:
		return nearest != key
	case pgtype.NumericOID, pgtype.Int8OID, pgtype.Int4OID:
		var text string
		if types.Scan(c.DataTypeOID, c.Format, raw, &text) == nil {
			if strings.Contains(text, ".") {
				text = strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
			}
			return !math.IsInf(nearest, 0) && text != strconv.FormatFloat(key, 'f', -1, 64)
		}
	}
	return false
}

// checkRounding refuses keys that would find no rows, or another key's.
func (o *origin) checkRounding() error {
	for _, candidates := range o.candidates {
		if len(candidates) > 0 && !slices.ContainsFunc(candidates, func(c *column) bool { return !c.rounded }) {
			return fmt.Errorf("%w: the parent's key %q is rounded in Go; read it into a type that holds it exactly, or round it in the query",
				pgslots.ErrInvalid, candidates[0].Name)
		}
	}
	return nil
}

const firstUserOID = 16384

// describe fills in what the server did not send with the rows.
func (o *origin) describe(ctx context.Context, db querier, t *tree, c *column) error {
	o.described.Lock()
	defer o.described.Unlock()
	if c.described {
		return nil
	}
	c.described, c.array = true, arrayNames[c.DataTypeOID]
	if c.DataTypeOID >= firstUserOID {
		if err := askText(ctx, db, &c.array, `SELECT pg_catalog.format_type(typarray, -1) FROM pg_catalog.pg_type
			WHERE oid = $1 AND typname = 'citext' AND pg_catalog.has_schema_privilege(typnamespace, 'USAGE')`, c.DataTypeOID); err != nil {
			return err
		}
		c.array = sqltext.TypeName(c.array)
	}
	if familyOf(c.array) != textFamily {
		return nil
	}
	loose, err := t.looseCollations(ctx, db)
	if err != nil || len(loose) == 0 {
		return err
	}
	if c.TableOID != 0 {
		err = askText(ctx, db, &c.collation, `SELECT attcollation::pg_catalog.regcollation::text FROM pg_catalog.pg_attribute
			WHERE attrelid = $1 AND attnum = $2`, c.TableOID, c.TableAttributeNumber)
	} else {
		var aliases []string
		for i := range c.index + 1 {
			aliases = append(aliases, fmt.Sprintf(`"pgslots:%d"`, i))
		}
		// The planner drops a join on false, so this reads no row.
		err = tryText(ctx, db, &c.collation, fmt.Sprintf("SELECT coalesce(pg_catalog.pg_collation_for(%s), '') FROM (SELECT) one LEFT JOIN (\n%s\n) q (%s) ON false",
			aliases[c.index], sqltext.WithoutEnding(o.sql), strings.Join(aliases, ", ")), o.args...)
	}
	if !slices.Contains(loose, c.collation) {
		c.collation = ""
	}
	return err
}
