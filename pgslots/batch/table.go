package batch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

// Table is an exactly-once sink for messages that are JSON objects. Each becomes a row of the table, whose name is written as
// in SQL, in one statement for the batch. A key names a column, in any letter case that is unambiguous; a column with no key
// gets its default. A message with a key that is no column fails, rather than lose that value.
func Table(table string) Handler {
	return ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b Batch) error {
		target, err := describeTable(ctx, tx, table)
		if err != nil {
			return Unavailable(err)
		}
		shapes, err := target.sortByShape(b.Messages)
		if err != nil {
			return err
		}
		sql, args := target.insertSQL(shapes)
		// The statement depends on the messages, so it is not worth preparing.
		_, err = tx.Exec(ctx, sql, append([]any{pgx.QueryExecModeExec}, args...)...)
		if refusesARow(err) {
			return Reject(err)
		}
		return err
	})
}

// refusesARow recognises a trigger, a limit, a view's check and a row security policy. The last has the SQLSTATE of a
// missing grant, which is no message's fault, and only the routine tells them apart in every language.
func refusesARow(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (strings.HasPrefix(refusal.Code, "P0") || strings.HasPrefix(refusal.Code, "54") || refusal.Code == "44000" ||
		refusal.Code == "42501" && refusal.Routine == "ExecWithCheckOptions")
}

// CheckTable reports whether Table could write to the table.
func CheckTable(ctx context.Context, db pgslots.Querier, table string) error {
	_, err := describeTable(ctx, db, table)
	return err
}

type column struct{ Table, Name, Type string }

type targetTable []column

// describeTable asks for each batch, so that a change to the table needs no restart.
func describeTable(ctx context.Context, db pgslots.Querier, table string) (targetTable, error) {
	columns, err := pgcall.Collect(ctx, db, pgx.RowToStructByPos[column], `
		SELECT attrelid::regclass::text, attname, pg_catalog.format_type(atttypid, atttypmod) FROM pg_catalog.pg_attribute
		WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' AND attidentity <> 'a'
		  AND pg_catalog.has_column_privilege(attrelid, attnum, 'INSERT')
		ORDER BY attnum`, table)
	if pgcall.SQLState(err) == "42602" {
		err = fmt.Errorf("%q is not a table's name as SQL writes it; put an unusual name in double quotes: %w", table, err)
	}
	if err == nil && len(columns) == 0 {
		err = fmt.Errorf("%w: this role can insert into no column of %s; grant it INSERT", pgslots.ErrPermission, table)
	}
	return columns, err
}

// shape is the messages that have the same keys.
type shape struct {
	keys     []string
	columns  []column
	payloads []string
}

func (t targetTable) sortByShape(messages []Message) (shapes []*shape, err error) {
	byKeys := map[string]*shape{}
	var bad []int64
	var firstErr error
	for _, m := range messages {
		s, err := t.shapeOf(m.Payload, byKeys)
		switch {
		case err == nil:
			if s.payloads = append(s.payloads, m.Payload); len(s.payloads) == 1 {
				shapes = append(shapes, s)
			}
		// One error is recorded for all that are named. Those with another cause are named in a later round.
		case firstErr == nil || err.Error() == firstErr.Error():
			bad, firstErr = append(bad, m.ID), err
		}
	}
	return shapes, Reject(firstErr, bad...)
}

func (t targetTable) shapeOf(payload string, known map[string]*shape) (*shape, error) {
	var object map[string]json.RawMessage
	err := json.Unmarshal([]byte(payload), &object)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("the payload is not a JSON object: %w", syntax)
	}
	if err != nil || object == nil {
		return nil, errors.New("the payload is not a JSON object")
	}
	s := &shape{keys: slices.Sorted(maps.Keys(object))}
	signature := strings.Join(append(s.keys, ""), "\x00")
	if same, ok := known[signature]; ok {
		return same, nil
	}
	for _, key := range s.keys {
		matches := slices.DeleteFunc(slices.Clone(t), func(c column) bool { return !strings.EqualFold(c.Name, key) })
		if len(matches) > 1 {
			matches = slices.DeleteFunc(matches, func(c column) bool { return c.Name != key })
		}
		if len(matches) != 1 {
			return nil, fmt.Errorf("key %q is not a writable column of %s; add the column, or leave the key out", key, t[0].Table)
		}
		if slices.Contains(s.columns, matches[0]) {
			return nil, fmt.Errorf("two keys name column %q of %s", matches[0].Name, t[0].Table)
		}
		s.columns = append(s.columns, matches[0])
	}
	known[signature] = s
	return s, nil
}

// insertSQL has an INSERT for each shape, since that is the only way to leave a column to its default.
func (t targetTable) insertSQL(shapes []*shape) (sql string, args []any) {
	var inserts []string
	for i, s := range shapes {
		var names, definitions []string
		for j, c := range s.columns {
			names = append(names, pgx.Identifier{c.Name}.Sanitize())
			definitions = append(definitions, pgx.Identifier{s.keys[j]}.Sanitize()+" "+c.Type)
		}
		source := fmt.Sprintf("SELECT FROM pg_catalog.json_array_elements($%d::json)", i+1)
		if len(names) > 0 {
			source = fmt.Sprintf("(%s) SELECT * FROM pg_catalog.json_to_recordset($%d::json) AS r (%s)",
				strings.Join(names, ", "), i+1, strings.Join(definitions, ", "))
		}
		inserts = append(inserts, fmt.Sprintf("INSERT INTO %s %s", t[0].Table, source))
		args = append(args, "["+strings.Join(s.payloads, ",")+"]")
	}
	last := len(inserts) - 1
	if last == 0 {
		return inserts[0], args
	}
	for i := range last {
		inserts[i] = fmt.Sprintf("shape_%d AS (%s)", i, inserts[i])
	}
	return "WITH " + strings.Join(inserts[:last], ", ") + " " + inserts[last], args
}
