package plan

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Keys travel as text, and package load has the server compare them as the type of the child's parameter. So a key's text
// must read back as the same value, and must mean in that type what it would mean in a join.

type column struct {
	name, typeName string
	// nested says that it is an array, a range or a row.
	nested bool
	// looseCollation is its collation, if that is nondeterministic.
	looseCollation string
}

// A type that is not listed matches only itself.
var families = map[string]string{
	"smallint": "number", "integer": "number", "bigint": "number", "oid": "number", "numeric": "number",
	"text": "text", "character varying": "text", "character": "text", "name": "text",
}

func (c column) family() string {
	if family, listed := families[c.typeName]; listed {
		return family
	}
	return c.typeName
}

func (c column) sql() string { return pgx.Identifier{rowAlias, c.name}.Sanitize() }

// keyPart is one column of a key, as a query selects it.
type keyPart struct {
	sql string
	// integer says that both sides give it as one, which spares the server a comparison.
	integer bool
	// guarded says that sql gives inexact for a value whose text does not read back.
	guarded bool
}

const inexact = "inexact"

var integerMax = map[string]int64{"smallint": math.MaxInt16, "integer": math.MaxInt32, "bigint": math.MaxInt64}

// keyPart selects the column for a child whose query reads keys as that type.
func (c column) keyPart(readAs string) keyPart {
	value, form := c.sql(), "%s::text"
	switch {
	case c.typeName == "numeric":
		form = "pg_catalog.trim_scale(%s)::text"
	case c.typeName == "interval":
		form = "pg_catalog.justify_interval(%s)::text"
	case c.typeName == "timestamp with time zone":
		// Some DateStyles print a zone's abbreviation, which can read back as another zone.
		form = "(pg_catalog.to_json(%s) #>> '{}')"
	case c.typeName == "citext":
		form = "%s" // Package load would take a cast to mean that the parent's key heeds case.
	case readAs == "text":
	case c.typeName == "real" || c.typeName == "double precision":
		// With extra_float_digits below 1 the usual text is rounded.
		as := "float8"
		if readAs == "real" && c.typeName == "real" {
			as = "float4"
		}
		form = "CASE WHEN %[1]s::text::" + as + " = %[1]s THEN %[1]s::text ELSE pg_catalog.to_char(%[1]s::float8, '9.9999999999999999EEEE') END"
	case c.nested && readAs == c.typeName:
		return keyPart{guarded: true, sql: fmt.Sprintf(
			"CASE WHEN %s::text::%s = %[1]s THEN %[1]s::text WHEN %[1]s::text IS NOT NULL THEN '%[3]s' END", value, c.typeName, inexact)}
	}
	return keyPart{sql: fmt.Sprintf(form, value)}
}

// parentKeyPart gives NULL for a value that can equal none of the child's, but would when read as the parameter's type.
func (c column) parentKeyPart(readAs string) keyPart {
	part, fits := c.keyPart(readAs), ""
	switch most, integer := integerMax[readAs]; {
	case c.typeName == readAs:
	case integer && c.family() == "number" && c.typeName != "oid":
		fits = fmt.Sprintf("%s BETWEEN %d AND %d AND %[1]s %% 1 = 0", c.sql(), -most-1, most)
	case readAs == "character" && c.typeName == "character varying":
		part.sql = c.sql() + "::bpchar::text" // Trailing spaces count on neither side.
	case readAs == "character" && c.family() == "text":
		fits = fmt.Sprintf(`%s::bpchar::text COLLATE "C" = %[1]s::text`, c.sql())
	case readAs == "name" && c.family() == "text":
		fits = fmt.Sprintf(`%s::text::name::text COLLATE "C" = %[1]s::text`, c.sql())
	}
	if fits != "" {
		part.sql = fmt.Sprintf("CASE WHEN %s THEN %s END", fits, part.sql)
	}
	return part
}

// key has, for each of its columns, a letter for its kind, its text, and a NUL, which text cannot contain. It is empty for NULL.
type key string

const (
	integerKind = "i"
	textKind    = "t"
)

var errInexact = errors.New("a key's text does not read back as the same value; add --set extra_float_digits=1 --set datestyle=ISO")

func readKey(parts []keyPart, values [][]byte) (k key, err error) {
	for i, part := range parts {
		kind := textKind
		switch {
		case values[i] == nil:
			return "", nil
		case part.guarded && string(values[i]) == inexact:
			return "", errInexact
		case part.integer:
			kind = integerKind
		}
		k += key(kind + string(values[i]) + "\x00")
	}
	return k, nil
}

func (k key) columns() []string { return strings.Split(strings.TrimSuffix(string(k), "\x00"), "\x00") }

func (k key) String() string {
	columns := k.columns()
	for i := range columns {
		columns[i] = columns[i][1:]
	}
	return "(" + strings.Join(columns, ", ") + ")"
}

// Arrays implements load.Composite. The server reads each array as whatever type the query wants.
func (key) Arrays(keys []key) []any {
	width := len(keys[0].columns())
	integers, texts := make([][]int64, width), make([][]string, width)
	for _, k := range keys {
		for i, column := range k.columns() {
			if text, isInteger := strings.CutPrefix(column, integerKind); isInteger {
				number, _ := strconv.ParseInt(text, 10, 64) // The server printed it.
				integers[i] = append(integers[i], number)
			} else {
				texts[i] = append(texts[i], column[1:])
			}
		}
	}
	arrays := make([]any, width)
	for i := range arrays {
		if arrays[i] = texts[i]; integers[i] != nil {
			arrays[i] = integers[i]
		}
	}
	return arrays
}
