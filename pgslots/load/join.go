package load

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// A child's query compares the keys in its own type and collation, where a join would heed the parent's too. If they differ,
// the server runs the query again with the keys as the parent has them, and the load is refused if that finds other rows.
// To use those rows instead would silently take others from a query that makes up for the difference by itself.

// arrayNames has the types that a join can compare with others than themselves, as format_type names their arrays.
var arrayNames = map[uint32]string{
	pgtype.TextOID: "text[]", pgtype.VarcharOID: "text[]", pgtype.BPCharOID: "bpchar[]",
	pgtype.Float4OID: "real[]", pgtype.Float8OID: "double precision[]", pgtype.NumericOID: "numeric[]",
	pgtype.DateOID: "date[]", pgtype.TimestampOID: "timestamp without time zone[]", pgtype.TimestamptzOID: "timestamp with time zone[]",
}

type family int

const (
	noFamily family = iota
	textFamily
	numberFamily
	timeFamily
)

func familyOf(array string) family {
	switch strings.TrimSuffix(array[strings.LastIndex(array, ".")+1:], "[]") {
	case "text", "character varying", "bpchar", "name", "citext":
		return textFamily
	case "real", "double precision", "numeric":
		return numberFamily
	case "date", "timestamp without time zone", "timestamp with time zone":
		return timeFamily
	}
	return noFamily
}

// mismatches returns, for each column of the key, the parent's columns that a join may compare otherwise than the query
// does, added to found. That stays nil if there is none. widened says whether a parameter's type may have let in rows that
// plain text would not.
func (o *origin) mismatches(
	ctx context.Context, db querier, t *tree, sql string, resultTypes []uint32, widened func(part int, array string) bool, found [][]*column,
) ([][]*column, error) {
	for i, candidates := range o.candidates {
		for _, c := range candidates {
			if err := o.describe(ctx, db, t, c); err != nil {
				return nil, err
			}
			plainText := c.array == "text[]" && c.collation == ""
			if c.array == "" || plainText && resultTypes == nil {
				continue
			}
			parameters, err := parameterTypes(ctx, db, sql, resultTypes)
			if err != nil {
				return nil, err
			}
			if i >= len(parameters) || plainText && !widened(i, parameters[i].array) {
				continue
			}
			if familyOf(c.array) == familyOf(parameters[i].array) && (c.array != parameters[i].array || c.collation != "") {
				if found == nil {
					found = make([][]*column, len(o.candidates))
				}
				found[i] = append(found[i], c)
			}
		}
	}
	return found, nil
}

// isPadded reports whether one of a column of keys ends with a space.
func isPadded(column any) bool {
	keys := reflect.ValueOf(column)
	for i := 0; keys.Kind() == reflect.Slice && i < keys.Len(); i++ {
		value, _ := driver.DefaultParameterConverter.ConvertValue(keys.Index(i).Interface())
		if text, _ := value.(string); strings.HasSuffix(text, " ") {
			return true
		}
	}
	return false
}

// differsSQL counts the rows that only the query as a join gives, or if the third argument is true only the query itself,
// beyond those that differ between any two runs of the query.
const differsSQL = `WITH "pgslots:loaded" AS (SELECT ROW(q.*)::text COLLATE "C" FROM (%[1]s) q),
		"pgslots:joined" AS (SELECT ROW(q.*)::text COLLATE "C" FROM (%[2]s) q)
	SELECT 'differs' FROM (SELECT greatest(
		(SELECT pg_catalog.count(*) FROM (TABLE "pgslots:joined" EXCEPT ALL TABLE "pgslots:loaded") r),
		(SELECT pg_catalog.count(*) FROM (TABLE "pgslots:loaded" EXCEPT ALL TABLE "pgslots:joined") r WHERE %[3]t)) OFFSET 0) differing (n)
	WHERE CASE WHEN n > 0 THEN n > (SELECT pg_catalog.count(*) FROM (
		SELECT ROW(q.*)::text COLLATE "C" FROM (%[1]s) q EXCEPT ALL TABLE "pgslots:loaded") r) END`

var bareComparison = regexp.MustCompile(`(?i)[\s(][\w."]+\s*=\s*ANY\s*\(\s*\$(\d+)\s*\)`)

// comparesBarely reports whether these parameters stand only in conditions such as k = ANY($1). A query with a cast or an
// expression there says by itself how to match, and may find more than a join.
func comparesBarely(sql string, parameters map[int]string) bool {
	const mark = "\x00" // No query has one.
	marks, bare := map[int]string{}, 0
	for number := range parameters {
		marks[number] = mark
	}
	for _, match := range bareComparison.FindAllStringSubmatch(sql, -1) {
		if number, _ := strconv.Atoi(match[1]); marks[number] != "" {
			bare++
		}
	}
	return bare >= strings.Count(sqltext.ReplaceParameters(sql, marks), mark)
}

// checkJoin refuses a run of the query that misses rows, or finds too many. args start with the keys.
func checkJoin(ctx context.Context, db querier, mismatches [][]*column, sql string, args []any) error {
	sql = "\n" + sqltext.WithoutEnding(sql) + "\n"
	for choice := 0; ; choice++ {
		// The original parameters stay in use, with their types.
		allArgs, asParent := slices.Clone(args), map[int]string{}
		var causes []string
		for i, columns := range mismatches {
			if len(columns) == 0 {
				continue
			}
			c := columns[min(choice, len(columns)-1)]
			allArgs = append(allArgs, args[i])
			asParent[i+1] = fmt.Sprintf("($%d::%s%s)", len(allArgs), c.array, c.collateSQL())
			if choice < len(columns) {
				causes = append(causes, c.advice(i+1))
			}
		}
		if causes == nil {
			return nil
		}
		joined := sqltext.ReplaceParameters(sql, asParent)
		var differs string
		if err := tryText(ctx, db, &differs, fmt.Sprintf(differsSQL, sql, joined, comparesBarely(sql, asParent)), allArgs...); err != nil {
			return fmt.Errorf("cannot compare the query with a join: %w", err)
		}
		if differs != "" {
			return fmt.Errorf("%w: the query finds other rows than a join would: %s", pgslots.ErrInvalid, strings.Join(causes, "; and "))
		}
	}
}

func (c *column) collateSQL() string {
	if c.collation == "" {
		return ""
	}
	return " COLLATE " + c.collation
}

func (c *column) advice(parameter int) string {
	if c.collation != "" {
		return fmt.Sprintf(`the parent's key %q has the collation %s; write = ANY($%d::%s COLLATE %[2]s), or COLLATE "C" there to match exactly`,
			c.Name, c.collation, parameter, c.array)
	}
	return fmt.Sprintf("the parent's key %q is %s and $%d is compared as another type; cast both keys to one type in their queries",
		c.Name, strings.TrimSuffix(c.array, "[]"), parameter)
}

// askText reads a query's one value into *text, if it gives a row.
func askText(ctx context.Context, db querier, text *string, sql string, args ...any) error {
	rows, _ := db.Query(ctx, sql, append([]any{(&query{args: args}).unpreparedMode(db)}, args...)...)
	_, err := pgx.ForEachRow(rows, []any{text}, func() error { return nil })
	return err
}

// tryText is askText for a query built around the user's. One that the server cannot make sense of gives no row: then there
// is no such join, or the user's query has named a collation itself.
func tryText(ctx context.Context, db querier, text *string, sql string, args ...any) error {
	conn := connOf(db)
	if _, err := conn.Exec(ctx, "SAVEPOINT pgslots_join"); err != nil {
		return err
	}
	err := askText(ctx, db, text, sql, args...)
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); err != nil && (!ok || !strings.HasPrefix(pgErr.Code, "42") && pgErr.Code != "0A000") {
		return err
	}
	_, err = conn.Exec(ctx, "ROLLBACK TO pgslots_join; RELEASE pgslots_join")
	return err
}
