package sqlscan_test

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/sqlscan"
)

func TestMain(m *testing.M) {
	h.SeedProperties(500)
	m.Run()
}

func read(sql string) *sqlscan.Text { return sqlscan.Read([]byte(sql), sqlscan.Options{}) }

var examples = map[sqlscan.Effect][]string{
	sqlscan.Works: {
		"beginning", "TABLE t", "SELECT f()", "SELECT pg_sleep(1)", "SELECT pg_catalog.nextval('s')", "SELECT public.version()", `SELECT "Version"()`,
		"SELECT * FROM pg_search_documents", "SELECT * FROM public.pg_class", "TABLE pg_largeobject", "TABLE pgslots._queue", "SELECT 1 INTO t",
		"SELECT FROM pg_class FOR UPDATE", "SELECT FROM pg_class FOR KEY SHARE", "SELECT count(*) FROM pg_class, generate_series(1, 1e9)",
		"SELECT generate_series(1, 32)", "SELECT 1 AS as FROM t", "SELECT 1 distinct FROM t", "SELECT c.is distinct FROM t c", "SELECT FROM pg_class values, t", "SELECT 1from t",
		"SELECT FROM pg_class c JOIN pg_am a ON c.where, t", "SELECT DISTINCT ON (1) f(2)", "SELECT FROM (t JOIN pg_am ON true)", `SELECT U&"abs" UESCAPE 'a' (1)`,
		"WITH t AS (SELECT * FROM t) TABLE t", "SELECT FROM (WITH t AS (SELECT 1) SELECT 1) a, t", "WITH a AS (DELETE FROM t RETURNING 1) SELECT 1",
		"WITH RECURSIVE r AS (SELECT 1 UNION ALL TABLE r) TABLE r", "WITH a AS (SELECT 1) (SELECT 1) ORDER BY 1, f(2)", "SELECT pg_advisory_lock(1)",
		"SELECT pg_advisory_unlock(id) FROM t", "SELECT set_config('a', f(), true)", "EXECUTE p", "FETCH c", "EXPLAIN SELECT 1", "DO $$$$", "NOTIFY a",
		"CREATE INDEX ON t (concurrently)", "REFRESH MATERIALIZED VIEW CONCURRENTLY v", "REINDEX (CONCURRENTLY false) TABLE t", `REINDEX TABLE "concurrently"`,
		"REINDEX TABLE CONCURRENTLY t; SELECT 1", "$", "'", `"`, "SELECT 1 /* /* */", "SELECT )", "SELECT E'\x95\\'; TABLE t; --'", "SELECT E'a'\n'\\' --'; TABLE t",
	},
	sqlscan.Nothing: {
		"SHOW all", "discard  all;", "CLOSE ALL", "DEALLOCATE p", "COMMIT PREPARED 'x'",
		"Create\tUnique/**/Index\nConcurrently i ON t (a) WHERE b = 'x'", "REINDEX (CONCURRENTLY) INDEX i", `ALTER TABLE s."a b" DETACH PARTITION p CONCURRENTLY;`,
	},
	sqlscan.Pins: {
		"PREPARE p AS TABLE t", "PREPARE transaction AS TABLE t", "SET TRANSACTION SNAPSHOT 'a'", "SELECT now(), CURRENT_TIMESTAMP",
		"SELECT set_config('a', $1, true), pg_catalog.set_config('b', current_setting('c'), false)",
		"SELECT 1", "select pg_catalog.version()", "SELECT CAST('x' AS VARCHAR(60)) AS anon_1", "VALUES (1), (2)", "(SELECT $1::numeric(3))", `TABLE "pg_class"`,
		"SELECT extract(epoch FROM backend_start), 1 IS NOT DISTINCT FROM 2 FROM pg_stat_activity", "SELECT 'from t', $a$ $A$; TABLE t $a$, E'\\'; TABLE t'",
		"SELECT FROM generate_series(1, array_upper(current_schemas(false), 1)) s(i), pg_am, LATERAL unnest('{}') WITH ORDINALITY AS u(a, b)",
		"WITH RECURSIVE r(a) AS (SELECT oid FROM pg_type UNION TABLE r), b AS NOT MATERIALIZED (TABLE r) SELECT FROM b, r",
		"SELECT FROM information_schema.tables JOIN (pgslots.tickets JOIN pg_am ON a = ANY (ARRAY[b, c])) USING (x) ORDER BY a, b", "SELECT pg_advisory_unlock(hashtext('a'))",
	},
	sqlscan.Begins:        {"BEGIN", "; BEGIN READ ONLY", "/* a */START TRANSACTION", "--\r\nbegin"},
	sqlscan.Ends:          {"ROLLBACK", "commit work;", "END; -- done", "ABORT AND NO CHAIN", "PREPARE TRANSACTION 'x'"},
	sqlscan.Chains:        {"ROLLBACK AND CHAIN", "COMMIT TRANSACTION AND CHAIN"},
	sqlscan.Characterizes: {"SET TRANSACTION READ ONLY", "SET LOCAL transaction_isolation = serializable"},
	sqlscan.Sets:          {"SET a = 1", "RESET ALL", "SET LOCAL ROLE r"},
	sqlscan.Marks:         {"SAVEPOINT a", "RELEASE a", "LISTEN a", "UNLISTEN *"},
	sqlscan.Returns:       {"ROLLBACK TO a", "ROLLBACK WORK TO SAVEPOINT a"},
}

func TestWhatStatementsDo(t *testing.T) {
	for want, texts := range examples {
		for _, sql := range texts {
			if text := read(sql); text.Works != (want == sqlscan.Works) || want != sqlscan.Works && (len(text.Lead) != 1 || text.Lead[0].Effect != want) {
				t.Errorf("%q: got %+v, want effect %d", sql, text, want)
			}
		}
	}
	const ambiguous = `SELECT '\' --'; TABLE t`
	h.Equal(t, "with standard strings", read(ambiguous).Works, false)
	h.Equal(t, "with backslashes", sqlscan.Read([]byte(ambiguous), sqlscan.Options{Backslashes: true}).Works, true)
	h.Equal(t, "when that is not known", sqlscan.Read([]byte(ambiguous), sqlscan.Options{Unsure: true}).Works, true)
	h.Equal(t, "the start of a long text", sqlscan.Read([]byte("SELECT 1"), sqlscan.Options{Cut: true}).Works, true)
	for sql, want := range map[string]bool{
		"SET a = 1": true, "SET local.a = 1": true, "SET LOCAL a = 1": false, "SELECT set_config('a', 'b', true)": false,
		"SELECT set_config('a', 'b', true), set_config('c', 'd', $1)": true, "SELECT set_config('a', 'b', NOT true)": true,
	} {
		h.Equal(t, sql+" lasts", read(sql).Lead[0].Lasting, want)
	}
}

// drawQuery draws a SELECT over the catalogs. If it is to work, it has one table or function of a user's somewhere.
func drawQuery(t *rapid.T, works bool, depth int) string {
	if depth == 0 && works {
		return rapid.SampledFrom([]string{"SELECT f ( 1 )", "TABLE t", `SELECT 1 FROM "t"`, "SELECT 1 FROM pg_am , s . pg_class", "SELECT 1 FROM f ( )"}).Draw(t, "work")
	} else if depth == 0 {
		return rapid.SampledFrom([]string{"SELECT 1", "TABLE pg_am", "SELECT 'f()' FROM pg_catalog . pg_type", "VALUES ( $q$;$q$ )"}).Draw(t, "no work")
	}
	form := rapid.SampledFrom([]string{
		"SELECT ( %s ) , ( %s )", "SELECT 1 FROM ( %s ) a , LATERAL ( %s ) b ( c )", "WITH w AS ( %s ) SELECT 1 FROM w WHERE EXISTS ( %s )",
		"( %s ) UNION ALL ( %s )", "SELECT ARRAY [ ( %s ) ] FROM pg_am JOIN pg_type ON 1 IN ( %s )", "SELECT substring ( ( %s ) FROM 1 ) ORDER BY ( %s )",
		"SELECT CASE WHEN 1 IS DISTINCT FROM ( %s ) THEN 1 END AS from FROM pg_am LIMIT ( %s )",
	}).Draw(t, "form")
	left := rapid.Bool().Draw(t, "on the left")
	return fmt.Sprintf(form, drawQuery(t, works && left, depth-1), drawQuery(t, works && !left, depth-1))
}

func TestWorkIsFoundHoweverItIsDressed(t *testing.T) {
	gaps := rapid.SampledFrom([]string{" ", "\n\t", "/**/", "/* ' /* FROM t; */ \" */", "-- f(); '\r", "\f"})
	rapid.Check(t, func(t *rapid.T) {
		works := rapid.Bool().Draw(t, "works")
		sql := rapid.SampledFrom([]string{"", "BEGIN ; ", "SET a = ';' ; ; "}).Draw(t, "before") + drawQuery(t, works, rapid.IntRange(0, 3).Draw(t, "depth")) +
			rapid.SampledFrom([]string{"", " ; COMMIT", " ; SELECT 1 ;"}).Draw(t, "after")
		if rapid.Bool().Draw(t, "lower case") {
			sql = strings.ToLower(sql)
		}
		dressed := regexp.MustCompile(" ").ReplaceAllStringFunc(sql, func(string) string { return gaps.Draw(t, "gap") })
		h.Equal(t, dressed, read(dressed).Works, works)
	})
}

func TestTagsOfEachTool(t *testing.T) {
	for sql, want := range map[string]string{
		`TABLE t /*controller='a%2Fb',db_driver='x',job='it\'s'*/;`:                  "[{controller a/b} {db_driver x} {job it's}]",
		"TABLE t; /*application:Shop,job:Admin::Export,line:/a.rb:1:in `x'*/":        "[{application Shop} {job Admin::Export} {line /a.rb:1:in `x'}]",
		"-- Metabase:: userID: 1 queryType: MBQL\r\nTABLE t":                         "[{userid 1} {querytype MBQL}]",
		`/* {"app": "dbt", "node-id": "m.a", "n": null, "o": {}, "1": 1} */ TABLE t`: "[{app dbt} {node_id m.a}]",
		`-- Looker Query Context '{"user_id":7,"history_slug":"a"}'` + "\nTABLE t":   "[{history_slug a} {user_id 7}]",
		"BEGIN /*job:a,x:1*/; TABLE t /*job:b*/":                                     "[{job b} {x 1}]",
		"TABLE t" + strings.Repeat("/*a:1*/", 100) + "/*job:b*/":                     "[{a 1} {job b}]",
		"SELECT '/*job:a*/' FROM t -- job:b\n/* a remark, no more */":                "[]",
	} {
		h.Equal(t, sql, fmt.Sprint(read(sql).Tags), want)
	}
}

func TestAnExcerptShowsNoSecret(t *testing.T) {
	for sql, want := range map[string]string{
		"SELECT\r\n\t'a'":                                   "SELECT 'a'",
		"ALTER ROLE r Password $$x$$":                       "ALTER ROLE r Password ...",
		"CREATE SUBSCRIPTION s CONNECTION 'postgres://u:p@": "CREATE SUBSCRIPTION s CONNECTION ...",
	} {
		h.Equal(t, sql, read(sql).Excerpt(), want)
	}
}

// FuzzRead checks that no text hides work that follows it, that a replayed statement reads as it did, and the bounds on tags.
func FuzzRead(f *testing.F) {
	for _, texts := range examples {
		for _, sql := range texts {
			f.Add(sql+` /*a='%00'*/ /*{"b":1}*/ /*c:d*/`, false)
		}
	}
	name := regexp.MustCompile(`^[a-z_][a-z0-9_]{0,62}$`)
	f.Fuzz(func(t *testing.T, sql string, backslashes bool) {
		options := sqlscan.Options{Backslashes: backslashes}
		text := sqlscan.Read([]byte(sql), options)
		// In an open bracket the server fails the whole text.
		if more := sqlscan.Read([]byte(sql+"\n;TABLE t"), options); !more.Works && strings.Count(sql, "(") == 0 {
			t.Errorf("work after it is not seen: %+v", more)
		}
		for _, statement := range text.Lead {
			if again := sqlscan.Read([]byte(statement.SQL), options); statement.Effect.Replayed() && !reflect.DeepEqual(again.Lead, []sqlscan.Statement{statement}) {
				t.Errorf("%+v reads again as %+v", statement, again)
			}
		}
		for _, tag := range text.Tags {
			if !name.MatchString(tag.Name) || len(tag.Value) > sqlscan.MaxTagValue || len(text.Tags) > sqlscan.MaxTags {
				t.Errorf("among %d tags is %q", len(text.Tags), tag)
			}
		}
		if quoted := sqlscan.Read([]byte("SELECT f($q$hidden"+strings.ReplaceAll(sql, "$", "")+"$q$); "+sql), options); !strings.Contains(strings.ToLower(sql), "hidden") &&
			strings.Contains(quoted.Outline(), "hidden") {
			t.Errorf("the outline %q shows a constant", quoted.Outline())
		}
		if excerpt := text.Excerpt(); strings.ContainsAny(excerpt, "\r\n\x00") {
			t.Errorf("the excerpt %q would end its comment", excerpt)
		}
	})
}
