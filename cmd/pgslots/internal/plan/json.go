package plan

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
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

// key is the text of each of a key's columns, each followed by a NUL, which text cannot contain.
type key string

func (k key) columns() []string { return strings.Split(strings.TrimSuffix(string(k), "\x00"), "\x00") }

func (k key) String() string { return "(" + strings.Join(k.columns(), ", ") + ")" }

var arrayEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// Arrays implements load.Composite with array literals, which the server reads as whatever type the query wants.
func (key) Arrays(keys []key) []any {
	literals := make([]strings.Builder, len(keys[0].columns()))
	for _, k := range keys {
		for i, text := range k.columns() {
			_, _ = literals[i].WriteString(`,"` + arrayEscaper.Replace(text) + `"`)
		}
	}
	arrays := make([]any, len(literals))
	for i := range literals {
		arrays[i] = "{" + literals[i].String()[1:] + "}"
	}
	return arrays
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
	keyWidths := []int{len(n.key)}
	for i, child := range n.children {
		keyWidths = append(keyWidths, len(child.parentKey))
		if child.one {
			relations = append(relations, load.One(child.name, child.Plan(), keyAt(i+1), keyAt(0),
				func(parent, match *Row) { parent.children[i] = []Row{*match} }))
		} else {
			relations = append(relations, load.Many(child.name, child.Plan(), keyAt(i+1), keyAt(0),
				func(parent *Row, matches []Row) { parent.children[i] = matches }))
		}
	}
	outputs := append([]string{"pg_catalog.to_json(" + rowAlias + ".*)::text"}, n.keySQL...)
	return load.Query(n.selecting(outputs...), relations...).WithScan(func(row pgx.CollectableRow) (Row, error) {
		return scanRow(row.RawValues(), keyWidths), nil
	})
}

func (n *Node) selecting(outputs ...string) string {
	return fmt.Sprintf("SELECT %s FROM (\n%s\n) %s", strings.Join(outputs, ", "), n.query, rowAlias)
}

// scanRow reads raw values, which for text are the same in either wire format.
func scanRow(values [][]byte, keyWidths []int) Row {
	r := Row{json: bytes.Clone(values[0]), keys: make([]key, len(keyWidths)), children: make([][]Row, len(keyWidths)-1)}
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
	for i, width := range keyWidths {
		for _, value := range values[:width] {
			if value == nil {
				r.keys[i] = ""
				break
			}
			r.keys[i] += key(value) + "\x00"
		}
		values = values[width:]
	}
	return r
}

// Writer returns a function that writes one of the node's rows as a JSON object. Errors stay in the bufio.Writer.
func (n *Node) Writer(out *bufio.Writer) func(Row) {
	var writers []func([]Row)
	for _, child := range n.children {
		name, _ := json.Marshal(child.name)
		label, writeRow := ","+string(name)+":", child.Writer(out)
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
