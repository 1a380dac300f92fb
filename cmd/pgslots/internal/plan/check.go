package plan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/internal/sqltext"
)

// Check has the server describe every query, without running any, and compares that with the plan. args are the root
// query's parameters.
func (n *Node) Check(ctx context.Context, conn *pgx.Conn, args []string) error {
	for _, arg := range args {
		n.args = append(n.args, arg)
	}
	if err := n.describe(ctx, conn); err != nil {
		return err
	}
	return n.checkBeneath(ctx, conn)
}

func (n *Node) checkBeneath(ctx context.Context, conn *pgx.Conn) error {
	omitted, err := n.find(n, "omit", n.omit)
	if err != nil {
		return err
	}
	n.shown = slices.DeleteFunc(slices.Clone(n.columns), func(c column) bool { return slices.Contains(omitted, c) })
	for _, child := range n.children {
		if slices.ContainsFunc(n.shown, func(c column) bool { return c.name == child.name }) {
			return child.errorf("the parent's query has a column of this name too; rename one of them, or omit the column")
		}
		parentKey, err := n.find(child, "parent_key", child.parentKey)
		if err != nil {
			return err
		}
		if err := child.describe(ctx, conn); err != nil {
			return err
		}
		key, err := child.find(child, "key", child.key)
		if err != nil {
			return err
		}
		for i := range key {
			if err := child.join(i, parentKey[i], key[i]); err != nil {
				return err
			}
		}
		if err := child.checkBeneath(ctx, conn); err != nil {
			return err
		}
	}
	return nil
}

// join makes a pair of key columns match as they would in a join, or refuses them.
func (n *Node) join(i int, parent, own column) error {
	readAs := n.parameters[i]
	switch {
	case parent.family() != own.family():
		return n.errorf("parent_key %q is %s and key %q is %s, which cannot match; cast one of them in its query",
			parent.name, parent.typeName, own.name, own.typeName)
	case parent.typeName == "citext" && readAs == "text":
		return n.errorf("key %q is citext, but $%d is compared as text; write $%[2]d::citext[], with citext's schema in the search_path", own.name, i+1)
	case parent.looseCollation != "" && parent.looseCollation != own.looseCollation && !strings.Contains(strings.ToUpper(n.query), "COLLATE"):
		return n.errorf("parent_key %q has the collation %s and key %q has another; say which to match by, as in %s COLLATE %[2]s = ANY($%[5]d)",
			parent.name, parent.looseCollation, own.name, own.name, i+1)
	case parent.typeName == "character" && own.typeName == "character varying" && readAs == "text":
		// A join ignores trailing spaces on both sides, and so does the query once its parameter has this type.
		readAs, n.typed = "character", append(n.typed, fmt.Sprintf("$%d::bpchar[]", i+1))
	}
	parents, owns := parent.parentKeyPart(readAs), own.keyPart(readAs)
	parents.integer = integerMax[readAs] > 0 && integerMax[own.typeName] > 0 && parent.typeName != "oid"
	owns.integer = parents.integer
	n.parentKeyParts, n.keyParts = append(n.parentKeyParts, parents), append(n.keyParts, owns)
	return nil
}

type sqlType struct {
	Name   string
	Nested bool
	// MayBeLoose says that it takes a collation, and that the database has a nondeterministic one.
	MayBeLoose bool
}

func (n *Node) describe(ctx context.Context, conn *pgx.Conn) error {
	description, err := conn.PgConn().Prepare(ctx, "", n.query, nil)
	if err != nil {
		return n.errorf("%w", err)
	}
	parameters := len(description.ParamOIDs)
	switch {
	case len(description.Fields) == 0:
		return n.errorf("the query returns no columns; write a SELECT")
	case len(n.key) == 0 && parameters != len(n.args):
		return n.errorf("the query has %s and got %s; give one --arg for each",
			english.Plural(parameters, "parameter", ""), english.Plural(len(n.args), "value", ""))
	case len(n.key) > 0 && parameters != len(n.key):
		return n.errorf("the query must take an array for each key column, as in WHERE %s; it has %d parameters for %d",
			n.exampleCondition(), parameters, len(n.key))
	}
	if _, err := conn.PgConn().Prepare(ctx, "", n.selecting("1"), nil); err != nil {
		return n.errorf("the query must be a SELECT that can stand as a subquery: %w", err)
	}
	ids := slices.Clone(description.ParamOIDs)
	for _, field := range description.Fields {
		ids = append(ids, field.DataTypeOID)
	}
	rows, _ := conn.Query(ctx, `SELECT CASE typname WHEN 'citext' THEN 'citext' ELSE format_type(oid, NULL) END,
			typcategory IN ('A', 'C', 'R') AND typtype <> 'p',
			typcollation <> 0 AND EXISTS (SELECT FROM pg_collation WHERE NOT collisdeterministic)
		FROM unnest($1::oid[]) WITH ORDINALITY t (oid, place) JOIN pg_type USING (oid) ORDER BY place`, pgx.QueryExecModeExec, ids)
	types, err := pgx.CollectRows(rows, pgx.RowToStructByPos[sqlType])
	if err != nil {
		return n.errorf("%w", err)
	}
	for i := range types {
		types[i].Name = sqltext.TypeName(types[i].Name)
	}
	for i := range n.key {
		element, isArray := strings.CutSuffix(types[i].Name, "[]")
		if !isArray {
			return n.errorf("$%d receives all the keys as an array, but is used as %s; write = ANY($%[1]d)", i+1, types[i].Name)
		}
		n.parameters = append(n.parameters, element)
	}
	for i, field := range description.Fields {
		if slices.ContainsFunc(n.columns, func(c column) bool { return c.name == field.Name }) {
			return n.errorf("the query has two columns named %q; give one an alias", field.Name)
		}
		t := types[parameters+i]
		c := column{name: field.Name, typeName: t.Name, nested: t.Nested}
		if t.MayBeLoose && n.joinsOn(c) {
			if c.looseCollation, err = n.looseCollation(ctx, conn, c, parameters); err != nil {
				return n.errorf("%w", err)
			}
		}
		n.columns = append(n.columns, c)
	}
	return nil
}

func (n *Node) exampleCondition() string {
	var conditions []string
	for i, name := range n.key {
		conditions = append(conditions, fmt.Sprintf("%s = ANY($%d)", name, i+1))
	}
	return strings.Join(conditions, " AND ")
}

func (n *Node) joinsOn(c column) bool {
	named := func(name string) bool { return strings.EqualFold(name, c.name) }
	return slices.ContainsFunc(n.key, named) ||
		slices.ContainsFunc(n.children, func(child *Node) bool { return slices.ContainsFunc(child.parentKey, named) })
}

// looseCollation reads no row of the query, since the planner drops a join on false.
func (n *Node) looseCollation(ctx context.Context, conn *pgx.Conn, c column, parameters int) (name string, err error) {
	args := make([]any, parameters+1)
	args[0] = pgx.QueryExecModeExec
	err = conn.QueryRow(ctx, fmt.Sprintf(`SELECT coalesce((SELECT oid::regcollation::text FROM pg_collation
		WHERE NOT collisdeterministic AND oid::regcollation::text = pg_collation_for(%s)), '') FROM (SELECT) one LEFT JOIN (
%s
) %s ON false`, c.sql(), n.query, rowAlias), args...).Scan(&name)
	return name, err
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
