package sqlscan_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

func TestAShapeLeavesOutConstantsCommentsAndTheLengthsOfLists(t *testing.T) {
	groups := [][]string{
		{"SELECT a FROM t WHERE b = 1", "select A from T /* x */ where b=-2.5e3 -- y", "SELECT a FROM t WHERE b = $1;", "SELECT a FROM t WHERE b = $x$ ' $x$",
			"SELECT a FROM t WHERE b = NULL", "SELECT a FROM t WHERE b = 0xDEAD_beef", "SELECT a FROM t WHERE b = 4_111e-5", "PREPARE p (int) AS SELECT a FROM t WHERE b = $1", "DECLARE c NO SCROLL CURSOR WITH HOLD FOR SELECT a FROM t WHERE b = 'x'"},
		{"SELECT a FROM t WHERE c = 1"},
		{"SELECT a FROM u WHERE b = 1"},
		{"SELECT a FROM t WHERE b < 1"},
		{"SELECT a, b FROM t WHERE b = 1"},
		{"SELECT a FROM t WHERE b IN (1)", "SELECT a FROM t WHERE b IN ($1, $2)", "SELECT a FROM t WHERE b IN (1" + strings.Repeat(", 2", 3*sqlscan.MaxTokens) + ")"},
		{"SELECT f(ARRAY[1::int])", "SELECT f(ARRAY[$1::int, $2::int, $3::int])"},
		{"INSERT INTO t VALUES (1, now()) RETURNING a", "INSERT INTO t VALUES (1, now()), ('b', now()), (NULL, now()) RETURNING a"},
		{"INSERT INTO t VALUES (1, now())"},
		{"DO $$ BEGIN PERFORM f(1); END $$", "DO $a$ BEGIN /* x */ PERFORM f('b'); END $a$"},
		{"DO $$ BEGIN PERFORM g(1); END $$"},
		{"FETCH 10 FROM a", "MOVE ALL IN b"},
	}
	owners := map[uint64]int{}
	for i, group := range groups {
		for _, sql := range group {
			hash := read(sql).Parts[0].Hash
			h.Equal(t, fmt.Sprintf("the shape of %.80s", sql), hash, read(group[0]).Parts[0].Hash)
			if owner, taken := owners[hash]; taken && owner != i {
				t.Errorf("%.80s has the shape of %s", sql, groups[owner][0])
			}
			owners[hash] = i
		}
	}
}

func TestACutStatementHasOneShapeWhereverTheCutFalls(t *testing.T) {
	whole := "INSERT INTO t VALUES " + strings.Repeat("(1, 'two', 3), ", 10)
	shape := func(length int) sqlscan.Shape {
		return sqlscan.Read([]byte(whole[:length]), sqlscan.Options{Cut: true}).Parts[0].Shape
	}
	for length := 60; length < len(whole); length++ {
		h.Equal(t, whole[:length], shape(length), shape(len(whole)))
	}
	h.Equal(t, "it is that of a short one", shape(60) == read(whole + "(1, 2, 3)").Parts[0].Shape, false)
}

func TestKinNameTheSameTablesAndFunctions(t *testing.T) {
	kin := func(sql string) uint64 { return read(sql).Parts[0].Kin }
	h.Equal(t, "other columns", kin("SELECT sum(a) AS x FROM s.t WHERE b > 1"), kin("SELECT c, sum(d) FROM s.t GROUP BY c"))
	h.Equal(t, "another table", kin("SELECT sum(a) FROM s.t") == kin("SELECT sum(a) FROM s.u"), false)
	h.Equal(t, "another function", kin("SELECT sum(a) FROM t") == kin("SELECT a FROM t"), false)
}

func TestAnOutlineHasNoConstant(t *testing.T) {
	for sql, want := range map[string]string{
		"BEGIN; /* secret */ SELECT a\n FROM t WHERE b IN (77, 'secret') -- secret": "select a from t where b in (?, ?)",
		"ALTER ROLE r PASSWORD $a$secret$a$":                                        "alter role r password ?",
		`SELECT f('a\', ' secret ')`:                                                "select f( ...",
		"SELECT f('" + strings.Repeat("secret ", 500) + "')":                        "select f( ...",
	} {
		h.Equal(t, sql, read(sql).Outline(), want)
	}
}

func TestSettingsAreReadWhereTheyCanBe(t *testing.T) {
	for sql, want := range map[string]string{
		"SET LOCAL App.Tenant TO 'Acme'":                                       "[{{app.tenant 0} {Acme 0} true}] false",
		"SET SESSION ROLE a; RESET SESSION AUTHORIZATION":                      "[{{role 0} {a 0} false} {{session_authorization 0} { 0} false}] false",
		"SELECT set_config('a.b', $2::text, true), set_config($1, 'c', false)": "[{{a.b 0} { 2} true} {{ 1} {c 0} false}] false",
		"SELECT set_config('ro' || 'le', 'a', true)":                           "[] true",
		"SELECT f('SELECT set_config(''role'', ''a'', true)')":                 "[] true",
		"RESET ALL": "[] true", "DISCARD ALL": "[] true", "DO ''": "[] true", "UPDATE t SET role = 1": "[] false",
	} {
		text := read(sql)
		h.Equal(t, sql, fmt.Sprint(text.Settings, text.Resets), want)
	}
}

func TestPatternsMatchAsTheServersDo(t *testing.T) {
	for pattern, values := range map[string][2][]string{
		"*": {{"a"}, {""}}, "a": {{"a"}, {"ab", "A"}}, "a*": {{"a", "ab"}, {"ba"}}, "a*a": {{"aa", "aba"}, {"a", "ab"}}, "*b*%": {{"b%", "abc%"}, {"bc", "%b"}},
	} {
		for i, want := range []bool{true, false} {
			for _, value := range values[i] {
				h.Equal(t, pattern+" on "+value, sqlscan.Matches(pattern, value), want)
			}
		}
	}
}
