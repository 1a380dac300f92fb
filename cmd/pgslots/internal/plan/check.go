package plan

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

type column struct {
	name, typeName string
}

// Keys are matched as text, so equal values need equal text. A type that is not listed matches only itself, as it prints.
var keyForms = map[string]struct{ family, sql string }{
	"smallint":          {"number", "%s::text"},
	"integer":           {"number", "%s::text"},
	"bigint":            {"number", "%s::text"},
	"oid":               {"number", "%s::text"},
	"numeric":           {"number", "pg_catalog.trim_scale(%s)::text"},
	"text":              {"text", "%s::text"},
	"character varying": {"text", "%s::text"},
	"character":         {"text", "%s::text"},
	"name":              {"text", "%s::text"},
	"citext":            {"citext", "pg_catalog.lower(%s::text)"},
	"interval":          {"interval", "pg_catalog.justify_interval(%s)::text"},
	// Some DateStyles print a zone's abbreviation, which can read back as another zone.
	"timestamp with time zone": {"timestamp with time zone", "(pg_catalog.to_json(%s) #>> '{}')"},
}

func (c column) family() string {
	if form, listed := keyForms[c.typeName]; listed {
		return form.family
	}
	return c.typeName
}

func (c column) keySQL() string {
	sql := "%s::text"
	if form, listed := keyForms[c.typeName]; listed {
		sql = form.sql
	}
	return fmt.Sprintf(sql, pgx.Identifier{rowAlias, c.name}.Sanitize())
}

var integerMax = map[string]int64{"smallint": math.MaxInt16, "integer": math.MaxInt32, "bigint": math.MaxInt64}

// parentKeySQL is keySQL for a key that the child's query will read as another type.
func (c column) parentKeySQL(readAs string) string {
	name := pgx.Identifier{rowAlias, c.name}.Sanitize()
	switch most, integer := integerMax[readAs]; {
	case c.typeName == readAs:
	case integer && c.family() == "number" && c.typeName != "oid":
		// A number that the type cannot hold matches nothing, and the server would refuse the whole array for it.
		return fmt.Sprintf("CASE WHEN %s BETWEEN %d AND %d AND %[1]s %% 1 = 0 THEN %[4]s END", name, -most-1, most, c.keySQL())
	case readAs == "character" && c.family() == "text":
		return name + "::bpchar::text" // Trailing spaces do not count there.
	}
	return c.keySQL()
}

// Check has the server describe every query, without running any, and compares that with the plan.
func (n *Node) Check(ctx context.Context, conn *pgx.Conn) error {
	if err := n.describe(ctx, conn); err != nil {
		return err
	}
	key, err := n.find(n, "key", n.key)
	if err != nil {
		return err
	}
	for _, c := range key {
		n.keySQL = append(n.keySQL, c.keySQL())
	}
	for _, child := range n.children {
		if slices.ContainsFunc(n.columns, func(c column) bool { return c.name == child.name }) {
			return child.errorf("the parent's query has a column of this name too; rename one of them")
		}
		parentKey, err := n.find(child, "parent_key", child.parentKey)
		if err != nil {
			return err
		}
		if err := child.Check(ctx, conn); err != nil {
			return err
		}
		childKey, _ := child.find(child, "key", child.key)
		for i, c := range parentKey {
			if c.family() != childKey[i].family() {
				return child.errorf("parent_key %q is %s and key %q is %s, which cannot match; cast one of them in its query",
					c.name, c.typeName, childKey[i].name, childKey[i].typeName)
			}
			// These keys travel in lower case, and as text would silently miss the others.
			if c.typeName == "citext" && child.parameters[i] == "text" {
				return child.errorf("key %q is citext, but $%d is compared as text; write $%[2]d::citext[], with citext's schema in the search_path",
					childKey[i].name, i+1)
			}
			n.keySQL = append(n.keySQL, c.parentKeySQL(child.parameters[i]))
		}
	}
	return nil
}

func (n *Node) describe(ctx context.Context, conn *pgx.Conn) error {
	description, err := conn.PgConn().Prepare(ctx, "", n.query, nil)
	if err != nil {
		return n.errorf("%w", err)
	}
	switch parameters := len(description.ParamOIDs); {
	case len(description.Fields) == 0:
		return n.errorf("the query returns no columns; write a SELECT")
	case len(n.key) == 0 && parameters > 0:
		return n.errorf("the root query cannot have parameters")
	case parameters != len(n.key):
		return n.errorf("the query must take an array for each key column, as in WHERE %s = ANY($1); it has %d parameters for %d",
			n.key[0], parameters, len(n.key))
	}
	if _, err := conn.PgConn().Prepare(ctx, "", n.selecting("1"), nil); err != nil {
		return n.errorf("the query must be a SELECT that can stand as a subquery, with no comment after a semicolon: %w", err)
	}
	types := slices.Clone(description.ParamOIDs)
	for _, field := range description.Fields {
		types = append(types, field.DataTypeOID)
	}
	var names []string
	if err := conn.QueryRow(ctx, `SELECT array_agg(regexp_replace(format_type(id, NULL), '^.*\.citext$', 'citext') ORDER BY place)
		FROM unnest($1::oid[]) WITH ORDINALITY t (id, place)`, pgx.QueryExecModeExec, types).Scan(&names); err != nil {
		return n.errorf("%w", err)
	}
	for i := range n.key {
		element, isArray := strings.CutSuffix(names[i], "[]")
		if !isArray {
			return n.errorf("$%d receives all the keys as an array, but is used as %s; write = ANY($%[1]d)", i+1, names[i])
		}
		n.parameters = append(n.parameters, element)
	}
	for i, field := range description.Fields {
		if slices.ContainsFunc(n.columns, func(c column) bool { return c.name == field.Name }) {
			return n.errorf("the query has two columns named %q; give one an alias", field.Name)
		}
		n.columns = append(n.columns, column{field.Name, names[len(n.key)+i]})
	}
	return nil
}

// find looks columns up on behalf of asker. Letter case matters only where it tells two of them apart.
func (n *Node) find(asker *Node, setting string, names []string) (found []column, err error) {
	for _, name := range names {
		var matches []column
		var all []string
		for _, c := range n.columns {
			all = append(all, c.name)
			if c.name == name {
				matches = []column{c}
				break
			}
			if strings.EqualFold(c.name, name) {
				matches = append(matches, c)
			}
		}
		if len(matches) != 1 {
			return nil, asker.errorf("%s %q is not a column of the query of %s, which has %s", setting, name, n.path, strings.Join(all, ", "))
		}
		found = append(found, matches[0])
	}
	return found, nil
}
