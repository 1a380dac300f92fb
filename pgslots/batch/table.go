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

	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/internal/sqltext"
	"github.com/pgslots/pgslots/pgslots"
)

// Table is an exactly-once sink for messages that are JSON objects. Each becomes a row of the table, whose name is written as
// in SQL, in the order of the batch. A key names a column, in any letter case that is unambiguous; a column with no key
// gets its default. A message with a key that is no column fails, rather than lose that value.
func Table(table string) Handler {
	return ExactlyOnce(func(ctx context.Context, tx pgx.Tx, b Batch) error {
		if _, err := tx.Exec(ctx, plainValuesSQL); err != nil {
			return Unavailable(err)
		}
		target, err := describeTable(ctx, tx, table)
		if err != nil {
			return Unavailable(err)
		}
		rows, err := target.readRows(b.Messages)
		if err != nil {
			return err
		}
		// A type may refuse a value with an error of any class. Reading the values by themselves tells that from the
		// table's own trouble, and is worth its time once they have failed.
		if b.Messages[0].Attempt > 1 {
			if err := target.checkValues(ctx, tx, rows); err != nil {
				return rejectIf(refusesAValue(err), err)
			}
		}
		err = target.insert(ctx, tx, rows)
		return rejectIf(refusesARow(err), err)
	})
}

// plainValuesSQL makes values, and the defaults that are printed and read again, mean the same on every server. It leaves
// the time zone and the order of day and month, which supply what a value leaves unsaid.
var plainValuesSQL = strings.Join(sqltext.DefaultFormats(), "; ") + "; SET LOCAL array_nulls = on; SET LOCAL xmloption = content"

func rejectIf(rowsFault bool, err error) error {
	if rowsFault {
		return Reject(err)
	}
	return err
}

// refusesAValue is for the error of a statement that only reads values, which is theirs unless the server is in trouble.
func refusesAValue(err error) bool {
	code := pgcall.SQLState(err)
	return code != "" && !inClass(code, "57") && judge(err).fault != sinkFault
}

// refusesARow recognises a trigger, a limit and a view's check.
func refusesARow(err error) bool { return inClass(pgcall.SQLState(err), "P0", "54", "44") }

// CheckTable reports whether Table could write to the table.
func CheckTable(ctx context.Context, db pgslots.Querier, table string) error {
	_, err := describeTable(ctx, db, table)
	return err
}

type column struct {
	// Type is the one to read a value as: for a domain, its base.
	Table, Name, Type string
	// Default is its SQL, or nil where only the server can supply it: in a view, a domain or an identity column, or where this
	// role could not name what it uses.
	Default *string
}

type targetTable []column

// describeTable asks for each batch, so that a change to the table needs no restart.
func describeTable(ctx context.Context, db pgslots.Querier, table string) (columns targetTable, err error) {
	// In the connection's own query mode, since planning this takes longer than running it.
	rows, err := db.Query(ctx, `
		SELECT c.oid::regclass::text, a.attname,
		       CASE t.typtype WHEN 'd' THEN pg_catalog.format_type(t.typbasetype, t.typtypmod) ELSE pg_catalog.format_type(a.atttypid, a.atttypmod) END,
		       CASE WHEN c.relkind IN ('r', 'p') AND t.typtype <> 'd' AND t.typdefault IS NULL AND a.attidentity = '' AND NOT EXISTS (
		                SELECT FROM pg_catalog.pg_depend p, pg_catalog.pg_identify_object(p.refclassid, p.refobjid, 0) o
		                WHERE p.classid = 'pg_catalog.pg_attrdef'::regclass AND p.objid = d.oid
		                  AND NOT pg_catalog.has_schema_privilege(o.schema::regnamespace, 'USAGE'))
		            THEN coalesce(pg_catalog.pg_get_expr(d.adbin, d.adrelid), 'NULL') END
		FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
		LEFT JOIN pg_catalog.pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
		WHERE c.oid = $1::text::regclass AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = '' AND a.attidentity <> 'a'
		  AND pg_catalog.has_column_privilege(c.oid, a.attnum, 'INSERT')
		ORDER BY a.attnum`, table)
	if err == nil {
		columns, err = pgx.CollectRows(rows, pgx.RowToStructByPos[column])
	}
	if pgcall.SQLState(err) == "42602" {
		err = fmt.Errorf("%q is not a table's name as SQL writes it; put an unusual name in double quotes: %w", table, err)
	}
	if err == nil && len(columns) == 0 {
		err = fmt.Errorf("%w: this role can insert into no column of %s; grant it INSERT", pgslots.ErrPermission, table)
	}
	return columns, err
}

// row has a message's values by the index of their columns.
type row map[int]json.RawMessage

func (t targetTable) readRows(messages []Message) (rows []row, err error) {
	columnByKey := map[string]int{}
	var bad []int64
	var firstErr error
	for _, m := range messages {
		r, err := t.readRow(m.Payload, columnByKey)
		switch {
		case err == nil:
			rows = append(rows, r)
		// One error is recorded for all that are named. Those with another cause are named in a later round.
		case firstErr == nil || err.Error() == firstErr.Error():
			bad, firstErr = append(bad, m.ID), err
		}
	}
	if firstErr != nil {
		return nil, Reject(firstErr, bad...)
	}
	return rows, nil
}

func (t targetTable) readRow(payload string, columnByKey map[string]int) (row, error) {
	var object map[string]json.RawMessage
	err := json.Unmarshal([]byte(payload), &object)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("the payload is not a JSON object: %w", syntax)
	}
	if err != nil || object == nil {
		return nil, errors.New("the payload is not a JSON object")
	}
	r := make(row, len(object))
	for _, key := range slices.Sorted(maps.Keys(object)) {
		i, known := columnByKey[key]
		if !known {
			if i, err = t.find(key); err != nil {
				return nil, err
			}
			columnByKey[key] = i
		}
		if r[i] != nil {
			return nil, fmt.Errorf("two keys name column %q of %s", t[i].Name, t[0].Table)
		}
		r[i] = object[key]
	}
	return r, nil
}

func (t targetTable) find(key string) (int, error) {
	matches := slices.DeleteFunc(slices.Clone(t), func(c column) bool { return !strings.EqualFold(c.Name, key) })
	if len(matches) > 1 {
		matches = slices.DeleteFunc(matches, func(c column) bool { return c.Name != key })
	}
	if len(matches) != 1 {
		return 0, fmt.Errorf("key %q is not a writable column of %s; add the column, or leave the key out", key, t[0].Table)
	}
	return slices.Index(t, matches[0]), nil
}
