package batch

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// mostValues bounds a VALUES list, whose every item takes the server's memory.
const mostValues = 10_000

// insert writes the rows with one INSERT ... SELECT. Where some leave out a column whose default only the server can supply,
// it takes a VALUES list, the one place where SQL allows DEFAULT.
func (t targetTable) insert(ctx context.Context, tx pgx.Tx, rows []row) error {
	uses := map[int]int{}
	for _, r := range rows {
		for i := range r {
			uses[i]++
		}
	}
	used := slices.Sorted(maps.Keys(uses))
	var names, values, fields []string
	var flagged []int
	needsServer := false
	for _, i := range used {
		value := fmt.Sprintf("r.v%d", i)
		fields = append(fields, fmt.Sprintf("v%d %s", i, t[i].Type))
		switch fallback := t[i].Default; {
		case uses[i] == len(rows):
		case fallback == nil:
			needsServer = true
		case *fallback != "NULL":
			value = fmt.Sprintf("CASE WHEN r.d%d THEN (%s)::%s ELSE %s END", i, *fallback, t[i].Type, value)
			fields, flagged = append(fields, fmt.Sprintf("d%d boolean", i)), append(flagged, i)
		}
		names, values = append(names, pgx.Identifier{t[i].Name}.Sanitize()), append(values, value)
	}
	into := fmt.Sprintf("INSERT INTO %s (%s) ", t[0].Table, strings.Join(names, ", "))
	source := recordset(fields)
	if len(used) == 0 {
		into, source = "INSERT INTO "+t[0].Table+" ", " FROM pg_catalog.json_array_elements($1::json)"
	}
	if !needsServer {
		// The statement depends on the messages, so it is not worth preparing.
		_, err := tx.Exec(ctx, into+"SELECT "+strings.Join(values, ", ")+source, pgx.QueryExecModeExec, encode(rows, flagged))
		return err
	}
	for part := range slices.Chunk(rows, mostValues/len(used)) {
		if err := insertValues(ctx, tx, into, source, used, part); err != nil {
			return err
		}
	}
	return nil
}

// checkValues has the server read each value as its column's type, and writes nothing.
func (t targetTable) checkValues(ctx context.Context, tx pgx.Tx, rows []row) error {
	fields := []string{"nothing text"}
	for i, c := range t {
		if slices.ContainsFunc(rows, func(r row) bool { return r[i] != nil }) {
			fields = append(fields, fmt.Sprintf("v%d %s", i, c.Type))
		}
	}
	_, err := tx.Exec(ctx, "SELECT count(*)"+recordset(fields), pgx.QueryExecModeExec, encode(rows, nil))
	return err
}

func recordset(fields []string) string {
	return " FROM pg_catalog.json_to_recordset($1::json) AS r (" + strings.Join(fields, ", ") + ")"
}

// encode writes the rows as a JSON array. Key vN has the value of column N, and dN says that a flagged column has none.
func encode(rows []row, flagged []int) string {
	text := []byte{'['}
	for _, r := range rows {
		text = append(text, '{')
		for i, value := range r {
			text = append(append(append(strconv.AppendInt(append(text, `"v`...), int64(i), 10), `":`...), value...), ',')
		}
		for _, i := range flagged {
			if r[i] == nil {
				text = fmt.Appendf(text, `"d%d":true,`, i)
			}
		}
		text = append(closeList(text, '}'), ',')
	}
	return string(closeList(text, ']'))
}

func closeList(text []byte, bracket byte) []byte {
	if text[len(text)-1] == ',' {
		text = text[:len(text)-1]
	}
	return append(text, bracket)
}

// insertValues first has the server turn the JSON into each type's text, so that a value means the same on both paths.
func insertValues(ctx context.Context, tx pgx.Tx, into, source string, used []int, rows []row) error {
	var texts []string
	for _, i := range used {
		texts = append(texts, fmt.Sprintf("r.v%d::text", i))
	}
	converted, err := tx.Query(ctx, "SELECT ARRAY["+strings.Join(texts, ", ")+"]"+source, pgx.QueryExecModeExec, encode(rows, nil))
	if err != nil {
		return err
	}
	values, err := pgx.CollectRows(converted, pgx.RowTo[[]*string])
	if err != nil {
		return err
	}
	args := []any{pgx.QueryExecModeExec}
	lists := make([]string, len(rows))
	for n, r := range rows {
		items := slices.Repeat([]string{"DEFAULT"}, len(used))
		for place, i := range used {
			if r[i] != nil {
				items[place], args = "$"+strconv.Itoa(len(args)), append(args, values[n][place])
			}
		}
		lists[n] = "(" + strings.Join(items, ", ") + ")"
	}
	_, err = tx.Exec(ctx, into+"VALUES "+strings.Join(lists, ", "), args...)
	return err
}
