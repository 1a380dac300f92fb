package plan

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgslots/pgslots/pgslots/load"
)

const rowAlias = "pgslots_row"

// Row is a row as the server's to_json gave it, with what was loaded beneath it.
type Row struct {
	json []byte
	// keys holds the row's own key, then its key for each child. An empty one is NULL.
	keys     []key
	children [][]Row
}

func keyAt(index int) func(*Row) *key {
	return func(r *Row) *key {
		if r.keys[index] == "" {
			return nil
		}
		return &r.keys[index]
	}
}

// Plan returns the load for a node that has passed Check.
func (n *Node) Plan() load.Plan[Row] {
	var relations []load.Relation[Row]
	keys := [][]keyPart{n.keyParts}
	for i, child := range n.children {
		keys = append(keys, child.parentKeyParts)
		if child.one {
			relations = append(relations, load.One(child.name, child.Plan(), keyAt(i+1), keyAt(0),
				func(parent, match *Row) { parent.children[i] = []Row{*match} }))
		} else {
			relations = append(relations, load.Many(child.name, child.Plan(), keyAt(i+1), keyAt(0),
				func(parent *Row, matches []Row) { parent.children[i] = matches }))
		}
	}
	outputs := []string{n.objectSQL()}
	for _, part := range slices.Concat(keys...) {
		outputs = append(outputs, part.sql)
	}
	return load.Query(n.selecting(outputs...), relations...).WithArgs(n.args...).WithScan(func(row pgx.CollectableRow) (Row, error) {
		return scanRow(row.RawValues(), keys)
	})
}

func (n *Node) objectSQL() string {
	if len(n.shown) == len(n.columns) {
		return "pg_catalog.to_json(" + rowAlias + ".*)::text"
	}
	var shown []string
	for _, c := range n.shown {
		shown = append(shown, c.sql())
	}
	return "(SELECT pg_catalog.to_json(shown.*)::text FROM (SELECT " + strings.Join(shown, ", ") + ") shown)"
}

func (n *Node) selecting(outputs ...string) string {
	sql := fmt.Sprintf("SELECT %s FROM (\n%s\n) %s", strings.Join(outputs, ", "), n.query, rowAlias)
	if len(n.typed) > 0 {
		// A parameter takes its type from its first use.
		return "WITH pgslots_types AS (SELECT " + strings.Join(n.typed, ", ") + ") " + sql
	}
	return sql
}

// scanRow reads raw values, which for text are the same in either wire format.
func scanRow(values [][]byte, keys [][]keyPart) (r Row, err error) {
	r = Row{json: bytes.Clone(values[0]), keys: make([]key, len(keys)), children: make([][]Row, len(keys)-1)}
	// A json column keeps its line breaks. They can only be white space there, and must not end the output's line.
	for _, lineBreak := range []byte("\r\n") {
		for rest := r.json; ; {
			i := bytes.IndexByte(rest, lineBreak)
			if i < 0 {
				break
			}
			rest[i], rest = ' ', rest[i:]
		}
	}
	values = values[1:]
	for i, parts := range keys {
		if r.keys[i], err = readKey(parts, values); err != nil {
			return r, err
		}
		values = values[len(parts):]
	}
	return r, nil
}

// Writer returns a function that writes one of the node's rows as a JSON object. Errors stay in the bufio.Writer.
func (n *Node) Writer(out *bufio.Writer) func(Row) {
	var writers []func([]Row)
	for i, child := range n.children {
		name, _ := json.Marshal(child.name)
		label, writeRow := ","+string(name)+":", child.Writer(out)
		if i == 0 && len(n.shown) == 0 {
			label = label[1:]
		}
		open, end, none := "[", "]", "[]"
		if child.one {
			open, end, none = "", "", "null"
		}
		writers = append(writers, func(rows []Row) {
			_, _ = out.WriteString(label)
			if len(rows) == 0 {
				_, _ = out.WriteString(none)
				return
			}
			separator := open
			for _, row := range rows {
				_, _ = out.WriteString(separator)
				writeRow(row)
				separator = ","
			}
			_, _ = out.WriteString(end)
		})
	}
	return func(r Row) {
		_, _ = out.Write(r.json[:len(r.json)-1])
		for i, writeChild := range writers {
			writeChild(r.children[i])
		}
		_ = out.WriteByte('}')
	}
}
