package cli_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

const endlessPlan = "query: SELECT generate_series(1, 1000000000) AS n"

// unquoted is for names that the server quotes under quote_all_identifiers.
func unquoted(text string) string { return strings.ReplaceAll(text, `"`, "") }

func planFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "plan.yaml")
	h.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func examplePlan(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../examples/tasks.yaml")
	h.Check(t, err)
	return string(text)
}

func TestLoadPrintsTheTreeInEveryMode(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(h.TasksSQL(300))
	role := db.LimitedRole(1)
	file := planFile(t, examplePlan(t))
	for _, flags := range []string{"", "--mode read-committed", "--mode connection", "--lanes 2 --max-bytes 8KiB", "--max-bytes 1gb --max-stall 1min"} {
		out := h.Succeed(t, h.CLI(t, nil, append([]string{"load", file, "--dsn", role.DSN}, strings.Fields(flags)...)...))
		h.Equal(t, "standard error", out.Stderr, "")
		lines := strings.Split(strings.TrimSuffix(out.Stdout, "\n"), "\n")
		h.Equal(t, flags, h.Value[bool](db.Admin, "SELECT $1::text::jsonb = ("+h.TasksJSON+")", "["+strings.Join(lines, ",")+"]"), true)
	}
}

func TestPlansAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(h.TasksSQL(8)).Exec("DROP SCHEMA pgslots CASCADE")
	clean := examplePlan(t)
	want := succeed(db, "load", planFile(t, clean)).Stdout
	h.Contains(t, want, `{"id":5,"title":"task 5","assignee_id":null,"assignee":null,"notes":[{`, `"notes":[],"subtasks"`)
	for name, text := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"letter case":  strings.NewReplacer("query:", "Query:", "key: id", "KEY: ID", "one: true", "one: Yes").Replace(clean),
		"semicolons":   strings.NewReplacer("ORDER BY id\n", "ORDER BY id;\n", "DESC\n", "DESC -- newest first\n").Replace(clean),
		"comments":     strings.ReplaceAll(clean, "ORDER BY id\n", "ORDER BY id; -- it's all\n"),
		"markers":      "---\n" + clean + "---\n",
		"anchors": strings.Replace(clean[:strings.LastIndex(clean, "{")], "  assignee:\n", "  assignee: &user\n", 1) +
			"{<<: *user, one: true}\n",
	} {
		h.Equal(t, name, succeed(db, "load", planFile(t, text)).Stdout, want)
	}
}

func TestLoadKeepsValuesExactAndMatchesEqualKeys(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`CREATE TYPE mood AS ENUM ('NULL'); CREATE TABLE things AS SELECT 9007199254740993 AS big, 1.50 AS price,
		E'a "b" \\,{}' AS label, 'NULL'::mood AS mood, ''::text AS blank, E'{"x":\r\n1}'::json AS doc`)
	out := succeed(db, "load", planFile(t, `
query: SELECT * FROM things
children:
  by "price": {query: 'SELECT 1.5000 AS p WHERE 1.5 = ANY($1)', parent_key: price, key: p, one: true}
  by_big: {query: 'SELECT big::numeric FROM things WHERE big = ANY($1)', parent_key: big, key: big}
  by_three:
    query: SELECT label::varchar, mood, blank FROM things WHERE (label, mood, blank) IN (SELECT * FROM unnest($1::text[], $2::mood[], $3::text[]))
    parent_key: [label, mood, blank]
    key: [label, mood, blank]
`))
	const texts = `"label":"a \"b\" \\,{}","mood":"NULL","blank":""`
	h.Equal(t, "output", out.Stdout, `{"big":9007199254740993,"price":1.50,`+texts+`,"doc":{"x":  1},`+
		`"by \"price\"":{"p":1.5000},"by_big":[{"big":9007199254740993}],"by_three":[{`+texts+"}]}\n")
}

func TestLoadPrintsTheSameUnderAwkwardSettings(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`CREATE TABLE things AS SELECT 1::float8 / 3 AS third, date '2020-02-01' AS day, make_interval(days => -1, hours => 2) AS span,
		decode('00ff', 'hex') AS bytes, daterange('2020-02-01', NULL) AS days, 'NULL piña'::varchar AS label, ARRAY[NULL, 'NULL'] AS texts`)
	plan := "query: SELECT * FROM things WHERE day = $1\nchildren:\n"
	want := `{"third":0.3333333333333333,"day":"2020-02-01","span":"-1 days +02:00:00","bytes":"\\x00ff","days":"[2020-02-01,)",` +
		`"label":"NULL piña","texts":[null,"NULL"]`
	for _, key := range []string{"third", "day", "span", "bytes", "days", "label"} {
		plan += fmt.Sprintf("  by_%s: {query: 'SELECT %[1]s FROM things WHERE %[1]s = ANY($1)', parent_key: %[1]s, key: %[1]s, omit: %[1]s}\n", key)
		want += `,"by_` + key + `":[{}]`
	}
	load := func(flags ...string) string {
		return h.Succeed(t, h.CLI(t, []string{"PGOPTIONS=-c " + strings.Join(h.AwkwardSettings, " -c ")},
			append([]string{"load", "--dsn", db.DSN, "--arg", "2020-02-01", planFile(t, plan)}, flags...)...)).Stdout
	}
	h.Equal(t, "output", load(), want+"}\n")
	h.Contains(t, load("--set", "intervalstyle=iso_8601"), `"span":"P-1DT2H"`, `"by_span":[{}]`)
}

func TestKeysMatchAsTheServerComparesThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE EXTENSION citext")
	match := func(parents, child, array string) h.Output {
		return h.Run(t, h.CLI(t, []string{"PGOPTIONS=-c datestyle=SQL,DMY -c timezone=Asia/Kolkata"}, "load", "--dsn", db.DSN, planFile(t, fmt.Sprintf(`
query: SELECT unnest(ARRAY[%s]) AS k
children:
  c: {query: "SELECT k FROM (SELECT %s AS k) s WHERE k = ANY(%s)", parent_key: k, key: k, one: true}`, parents, child, array))))
	}
	for _, c := range []struct{ parents, child, want string }{
		{"5000000000, -2147483648", "(-2147483648)::integer", `{"k":5000000000,"c":null} {"k":-2147483648,"c":{"k":-2147483648}}`},
		{"1.5, 'NaN', 2.00", "2::bigint", `{"k":1.5,"c":null} {"k":"NaN","c":null} {"k":2.00,"c":{"k":2}}`},
		{"'a'::varchar, 'a '", "'a'::char(3)", `{"k":"a","c":{"k":"a  "}} {"k":"a ","c":{"k":"a  "}}`},
		{"'Bob'::citext", "'BOB'::citext", `{"k":"Bob","c":{"k":"BOB"}}`},
		{"to_timestamp(0)", "to_timestamp(0)", `{"k":"1970-01-01T05:30:00+05:30","c":{"k":"1970-01-01T05:30:00+05:30"}}`},
	} {
		out := match(c.parents, c.child, "$1")
		h.Equal(t, c.parents, strings.ReplaceAll(out.Stdout, "\n", " ")+out.Stderr, c.want+" ")
	}
	h.Contains(t, match("'Bob'::citext", "'Bob'::citext", "$1::text[]").Stderr, "line 4, c", "$1::citext[]")
}

func TestALoadMatchesAsTheServersJoinDoes(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE EXTENSION citext; CREATE TYPE point2 AS (x float8, y text)")
	collationRefusal := ""
	if db.LooseCollations() {
		collationRefusal = "k COLLATE any_case = ANY($1)"
	}
	const names, spaces, thirds = "'piña', 'PIÑA', 'fig'", "'a', 'a ', 'b ', 'c'", "1 / 3::float8, 0.333333333333333, 0, '-0', 'NaN'"
	long := "'" + strings.Repeat("x", 63) + "', '" + strings.Repeat("x", 64) + "'"
	cases := []struct{ parentType, childType, parents, children, refusal string }{
		{"text COLLATE any_case", "text COLLATE any_case", names, "'piña'", ""},
		{"text", "text COLLATE any_case", names, "'Piña', 'PIÑA'", ""},
		{"text", "text", names, "'Piña', 'PIÑA'", ""},
		{"citext", "citext", names, "'Piña', 'PIÑA'", ""},
		{"text", "char(3)", spaces, spaces, ""},
		{"varchar", "char(3)", spaces, spaces, ""},
		{"char(3)", "text", spaces, spaces, ""},
		{"char(3)", "varchar", spaces, spaces, ""},
		{"text", "name", long, long, ""},
		{"float8", "float8", thirds, thirds, ""},
		{"real", "real", thirds, thirds, ""},
		{"jsonb", "jsonb", "'[1]', '[1.0]', '[2]'", "'[1.00]'", ""},
		{"numrange", "numrange", "'[1,2)', '[1.0,2)'", "'[1,2.0)'", ""},
		{"point2", "point2", "'(0,a)', '(-0,a)', '(1,)'", "'(0,a)'", ""},
		{"point2", "point2", "'(0.3333333333333333,a)'", "'(0,a)'", "--set extra_float_digits=1"},
		{"text COLLATE any_case", "text", names, names, collationRefusal},
		{"real", "float8", thirds, thirds, "cannot match"},
	}
	// The cases that work share one load.
	together, joins := "query: SELECT 1 AS one\nomit: one\nchildren:\n", "SELECT '{}'::jsonb"
	for i, c := range cases {
		rows := func(values string) string { return "(" + strings.ReplaceAll(values, ", ", "), (") + ")" }
		db.Admin.Exec(fmt.Sprintf(`CREATE TABLE p%d (id serial, k %s); CREATE TABLE c%[1]d (id serial, k %[3]s);
			INSERT INTO p%[1]d (k) VALUES %[4]s; INSERT INTO c%[1]d (k) VALUES %[5]s`, i, c.parentType, c.childType, rows(c.parents), rows(c.children)))
		array := "$1"
		if c.childType == "point2" {
			array += "::point2[]"
		}
		child := fmt.Sprintf(`  p%d: {query: "SELECT 1 AS one, * FROM p%[1]d WHERE 1 = ANY($1) ORDER BY id", parent_key: one, key: one, omit: [one, k], children:
    {c: {query: "SELECT * FROM c%[1]d WHERE k = ANY(%s) ORDER BY id", parent_key: k, key: k, omit: k}}}`+"\n", i, array)
		if c.refusal != "" {
			out := run(db, "load", "--set", "extra_float_digits=0", planFile(t, "query: SELECT 1 AS one\nchildren:\n"+child))
			h.Contains(t, unquoted(out.Stderr), c.refusal)
			h.Equal(t, "exit code and output", fmt.Sprint(out.Code, out.Stdout), "1")
			continue
		}
		together += child
		joins += fmt.Sprintf(` || jsonb_build_object('p%d', ARRAY(SELECT jsonb_build_object('id', id, 'c', ARRAY(
			SELECT jsonb_build_object('id', id) FROM c%[1]d c WHERE c.k = p.k ORDER BY id)) FROM p%[1]d p ORDER BY id))`, i)
	}
	got := succeed(db, "load", "--set", "extra_float_digits=0", planFile(t, together)).Stdout
	h.Equal(t, "the load", h.Value[string](db.Admin, "SELECT $1::text::jsonb::text", got), h.Value[string](db.Admin, "SELECT ("+joins+")::text"))
}

func TestATenantsLoadTakesSettingsAndArguments(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`CREATE SCHEMA app; CREATE TABLE app.cells (tenant, a, b) AS VALUES ('x, y=', 1, 1), ('x, y=', 1, 2), ('x, y=', 2, 2), ('z', 1, 1);
		GRANT USAGE ON SCHEMA app TO PUBLIC; GRANT SELECT ON app.cells TO PUBLIC;
		ALTER TABLE app.cells ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON app.cells USING (tenant = current_setting('app.tenant', true))`)
	file := planFile(t, `
query: SELECT a, b, $2::text AS note FROM cells WHERE a = b AND a > $1 ORDER BY a
omit: [A, b]
children:
  a: &same {query: 'SELECT a, b FROM cells WHERE a = ANY($1) AND b = ANY($2)', parent_key: [a, b], key: [a, b], one: true, omit: a}
  b: {<<: *same, omit: [a, b]}
`)
	role := db.LimitedRole(2)
	for _, mode := range []string{"snapshot", "read-committed"} {
		out := h.Succeed(t, h.CLI(t, nil, "load", file, "--dsn", role.DSN, "--mode", mode,
			"--set", "app.tenant=x, y=", "--set", "search_path=app", "--arg", "-1", "--arg", " it's, $1 "))
		h.Equal(t, mode, out.Stdout, `{"note":" it's, $1 ","a":{"b":1},"b":{}}`+"\n"+`{"note":" it's, $1 ","a":{"b":2},"b":{}}`+"\n")
	}
	h.Equal(t, "a setting with no value", run(db, "load", file, "--set", "app.tenant").Code, 2)
	h.Contains(t, run(db, "load", file, "--set", "serch_path=app").Stderr, "--set", "serch_path")
	h.Contains(t, run(db, "load", file, "--set", "search_path=app", "--arg", "one", "--arg", "").Stderr, "$root", `"one"`)
}

func TestAWrongPlanGetsItsPath(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(h.TasksSQL(8))
	clean := examplePlan(t)
	changed := func(from, to string) string { return strings.Replace(clean, from, to, 1) }
	const inner = "{query: 'SELECT id, name FROM users WHERE id = ANY($1)', parent_key: assignee_id, key: id, one: true}"
	nested := func(from, to string) string { return changed(inner, strings.Replace(inner, from, to, 1)) }
	var bomb strings.Builder
	bomb.WriteString("query: q\nchildren:\n  n0: &n0 {query: q, key: k, parent_key: k}\n")
	for i := range 14 {
		fmt.Fprintf(&bomb, "  n%d: &n%[1]d {query: q, key: k, parent_key: k, children: {a: *n%d, b: *n%[2]d, c: *n%[2]d}}\n", i+1, i)
	}
	for text, says := range map[string][]string{
		nested("one:", "uno:"):                  {"line 17, subtasks.assignee", `unknown key "uno"`},
		nested("one: true", "one: perhaps"):     {"subtasks.assignee", "true or false"},
		nested("key: id", "key: uid"):           {"subtasks.assignee", `key "uid"`, "id, name"},
		nested("assignee_id", "owner_id"):       {"subtasks.assignee", `parent_key "owner_id"`, "query of subtasks"},
		nested("key: id", "key: name"):          {"subtasks.assignee", "bigint", "text", "cannot match"},
		nested("key: id", "key: [id, name]"):    {"subtasks.assignee", "as many columns"},
		nested("users", "users, notes n (nid)"): {"subtasks.assignee", "several rows"},
		nested("users", "missing"):              {"subtasks.assignee", `"missing" does not exist`},
		nested("ANY($1)", "$1"):                 {"subtasks.assignee", "ANY($1)"},
		nested(" WHERE id = ANY($1)", ""):       {"subtasks.assignee", "ANY($1)"},
		nested("id, name", "id, name AS id"):    {"subtasks.assignee", "two columns"},
		nested("name", "1 / (id - id)"):         {"subtasks.assignee", "division by zero"},
		nested("one:", "omit: [nick], one:"):    {"line 17, subtasks.assignee", `omit "nick"`, "id, name"},
		"query: SELECT $1::text":                {"1 parameter", "--arg"},
		nested(", key: id", ""):                 {"subtasks.assignee", "needs parent_key"},
		changed("  notes:", "  null:"):          {"$root", `"null" on line 8`, "quotes"},
		"query: q\nchildren:\n  - query: q":     {"$root", "without dashes"},
		"query: SHOW timezone":                  {"line 1, $root", "subquery"},
		changed("  notes:", "  title:"):         {"title", "column of this name"},
		changed("  notes:", "  assignee:"):      {"$root", "already defined"},
		clean + "key: id\n":                     {"line 18, $root", `unknown key "key"`},
		clean + "---\n" + clean:                 {"second plan"},
		"children: {}":                          {"$root", "query is missing"},
		"# nothing":                             {"empty"},
		"query: DELETE FROM tasks":              {"$root", "SELECT"},
		strings.Repeat("#", 2<<20):              {"1 MiB"},
		bomb.String():                           {"at most 256 queries"},
		"query: q\nchildren: &c {deep: {query: q, key: k, parent_key: k, children: *c}}": {"deep.deep", "at most 16 deep"},
	} {
		out := run(db, "load", planFile(t, text))
		h.Contains(t, out.Stderr, says...)
		h.Equal(t, "exit code and output", fmt.Sprint(out.Code, out.Stdout), "1")
	}
}

func TestALoadThatFailsHalfwaySaysSo(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	out := run(db, "load", planFile(t, "query: SELECT 1 / (3000 - n) AS x FROM generate_series(1, 5000) n"), "--max-bytes", "64KiB")
	h.Equal(t, "exit code", out.Code, 1)
	h.Contains(t, out.Stderr, "$root", "division by zero", fmt.Sprintf("stops after %d rows", strings.Count(out.Stdout, "}\n")))
}

func TestAClosedPipeOrAnInterruptEndsALoadCleanly(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	file := planFile(t, endlessPlan)
	for _, interrupt := range []bool{false, true} {
		cmd := h.CLI(t, nil, "load", file, "--dsn", role.DSN)
		var stderr strings.Builder
		cmd.Stderr = &stderr
		stdout, err := cmd.StdoutPipe()
		h.Check(t, err)
		h.Check(t, cmd.Start())
		line, err := bufio.NewReader(stdout).ReadString('\n')
		h.Check(t, err)
		h.Equal(t, "first line", line, "{\"n\":1}\n")
		db.AwaitCounts(1, 0)

		want := "0"
		if interrupt {
			want = "130pgslots: interrupted\n"
			h.Check(t, cmd.Process.Signal(os.Interrupt))
		} else {
			h.Check(t, stdout.Close())
		}
		_ = cmd.Wait()
		h.Equal(t, "exit code and message", fmt.Sprint(cmd.ProcessState.ExitCode(), stderr.String()), want)
		h.Expect(db.Admin, 0, "SELECT active FROM pgslots.queues")
	}
}

// A Unix socket reports a lost server as EPIPE, like a closed pipe.
func TestALostServerIsNoClosedPipe(t *testing.T) {
	t.Parallel()
	cluster := h.Cluster(t)
	h.Check(t, cluster.Stop(t.Context()))
	h.Check(t, cluster.Tool(t.Context(), "pg_ctl", "start", "--pgdata", cluster.Data, "--log", filepath.Join(cluster.Dir, "server.log"),
		"--options", "-h '' -p 5432 -k "+cluster.Dir))
	dsn := "user=postgres port=5432 host=" + cluster.Dir
	cmd := h.CLI(t, nil, "load", planFile(t, endlessPlan), "--max-bytes", "64KiB", "--dsn", dsn)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	h.Check(t, err)
	h.Check(t, cmd.Start())
	_, err = stdout.Read(make([]byte, 1))
	h.Check(t, err)
	h.AwaitValue(h.Connect(t, dsn), 1, `SELECT count(pg_terminate_backend(pid, 10000)) FROM pg_stat_activity
		WHERE state = 'idle in transaction' AND state_change < now() - interval '200 ms'`)
	_, err = io.Copy(io.Discard, stdout)
	h.Check(t, err)
	_ = cmd.Wait()
	h.Equal(t, "exit code", cmd.ProcessState.ExitCode(), 1)
	h.Contains(t, stderr.String(), "the output is incomplete")
}

func TestAStalledOutputEndsALoad(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	file := planFile(t, endlessPlan)
	cmd := h.CLI(t, nil, "load", file, "--max-stall", "50ms", "--dsn", db.LimitedRole(1).DSN)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	_, err := cmd.StdoutPipe()
	h.Check(t, err)
	_ = h.Receive(t, "the end of the load", h.Go(cmd.Run))
	h.Equal(t, "exit code", cmd.ProcessState.ExitCode(), 1)
	h.Contains(t, stderr.String(), "incomplete", "--max-stall")
	h.Expect(db.Admin, 0, "SELECT active FROM pgslots.queues")

	h.Contains(t, run(db, "load", file, "--max-stall=-1s").Stderr, "--max-stall must not be negative")
}

func TestAnInterruptEndsTheWaitForAPlan(t *testing.T) {
	t.Parallel()
	cmd := h.CLI(t, nil, "load", "-", "--dsn", h.NewDB(t).DSN)
	stdin, err := cmd.StdinPipe()
	h.Check(t, err)
	h.Check(t, cmd.Start())
	// More than a pipe holds, so the command is reading by the time this returns.
	_, err = io.WriteString(stdin, strings.Repeat("#", 1<<20))
	h.Check(t, err)
	h.Check(t, cmd.Process.Signal(os.Interrupt))
	_ = h.Receive(t, "the end of the command", h.Go(cmd.Wait))
	h.Equal(t, "exit code", cmd.ProcessState.ExitCode(), 130)
}

func TestProgressEndsWithTheTrueCount(t *testing.T) {
	t.Parallel()
	if exec.CommandContext(t.Context(), "script", "--version").Run() != nil {
		t.Skip("needs util-linux's script for a terminal")
	}
	env := []string{"CLI=" + h.CLI(t, nil).Path, "PLAN=" + planFile(t, "query: SELECT generate_series(1, 5000)"), "PGSLOTS_DSN=" + h.NewDB(t).DSN}
	out := h.Succeed(t, h.Command(t, env, "script", "-qec", `"$CLI" load "$PLAN" > /dev/null`, os.DevNull))
	h.Contains(t, out.Stdout, "5,000 rows in all")
}

func TestLoadFailsWhenATableIsTruncatedUnderIt(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE notes AS SELECT 1 AS id; SELECT pg_advisory_lock(1)")
	cmd := h.CLI(t, []string{"PGSLOTS_DSN=" + db.DSN}, "load", "-")
	cmd.Stdin = strings.NewReader(`{query: "SELECT 1 AS id FROM pg_advisory_xact_lock(1)",
  children: {notes: {query: "SELECT id FROM notes WHERE id = ANY($1)", parent_key: id, key: id}}}`)
	running := h.Start(t, cmd)
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'")
	db.Admin.Exec("TRUNCATE notes; INSERT INTO notes VALUES (1)").Exec("SELECT pg_advisory_unlock(1)")
	h.Equal(t, "exit code", running.ExitCode(), 1)
	h.Contains(t, unquoted(running.Output.String()), "public.notes was truncated")
}
