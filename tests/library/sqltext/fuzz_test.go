package sqltext_test

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/sqltext"
)

func TestMain(m *testing.M) { h.Main(m) }

func isText(text string) bool { return utf8.ValidString(text) && !strings.Contains(text, "\x00") }

// FuzzLiteral checks that the server reads back the text, whatever it thinks of backslashes.
func FuzzLiteral(f *testing.F) {
	f.Add(`it's \' é; --`+"\n1", true)
	f.Add(`\x41 $$`, false)
	conn := h.Connect(f, h.Server.DSN).Conn.PgConn()
	f.Fuzz(func(t *testing.T, text string, standard bool) {
		if !isText(text) {
			return
		}
		h.Check(t, conn.Exec(t.Context(), "SET standard_conforming_strings = "+map[bool]string{true: "on", false: "off"}[standard]).Close())
		result := conn.ExecParams(t.Context(), "SELECT "+sqltext.Literal(text), nil, nil, nil, nil).Read()
		h.Check(t, result.Err)
		h.Equal(t, "the text", string(result.Rows[0][0]), text)
	})
}

// FuzzStatement has the server parse a query, and never run it, before and after each change.
func FuzzStatement(f *testing.F) {
	for _, text := range []string{
		"1; -- one", `';' AS ";" /* ; /* ; */ */ ;;`, `E'\';', $1::text[];`, "$a$ it's $1; $$ $a$, $1 AS a$1;", "/* /* */ ' */ $1 --'\r;",
		"e'a' -- b\n'\\' --';", "1 -- $1\r, $01",
	} {
		f.Add(text)
	}
	conn := h.Connect(f, h.Server.DSN).Conn.PgConn()
	f.Fuzz(func(t *testing.T, text string) {
		describe := func(sql string) (*pgconn.StatementDescription, error) { return conn.Prepare(t.Context(), "", sql, nil) }
		sql := "SELECT " + text
		cut := sqltext.WithoutEnding(sql)
		h.Equal(t, "cut again", sqltext.WithoutEnding(cut), cut)
		if !isText(sql) {
			return
		}
		whole, err := describe(sql)
		if err != nil {
			return
		}
		nested, err := describe("(" + cut + "\n)")
		h.Check(t, err)
		h.Equal(t, "columns", len(nested.Fields), len(whole.Fields))
		switch replaced := sqltext.ReplaceParameters(sql, map[int]string{1: "(NULL)"}); len(whole.ParamOIDs) {
		case 0:
			h.Equal(t, "with no parameter", replaced, sql)
		case 1:
			if without, err := describe(replaced); err == nil { // NULL may not have the type that the query needs.
				h.Equal(t, "parameters in "+replaced, len(without.ParamOIDs), 0)
			}
		}
	})
}
