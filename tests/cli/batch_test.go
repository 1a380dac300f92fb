package cli_test

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/text/encoding/unicode"

	h "github.com/pgslots/pgslots/internal/harness"
)

func enqueue(db *h.DB, input string, flags ...string) h.Output {
	cmd := h.CLI(db.T, nil, append([]string{"batch", "enqueue", "events", "--dsn", db.DSN}, flags...)...)
	cmd.Stdin = strings.NewReader(input)
	return h.Run(db.T, cmd)
}

func TestFromJSONLinesToRowsAndThroughDeadLetters(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE events (id serial, name text)")
	h.Contains(t, succeed(db, "batch", "set", "events", "--max-age", "0", "--max-attempts", "1", "--max-bytes", "1KiB").Stdout, "events", "1.0 KiB")
	h.Contains(t, enqueue(db, `{"name": "a"}`+"\n"+`{"name": "b", "size": 2}`).Stdout, "Enqueued 2")
	h.Contains(t, succeed(db, "batch", "status", "--json").Stdout, `"backlog": 2`, `"consumers_alive": 0`)
	h.Contains(t, run(db, "batch", "work", "events", "--table", "evnts").Stderr, `"evnts" does not exist`)
	h.Contains(t, run(db, "batch", "work", "evnts", "--table", "events").Stderr, `destination "evnts"`)
	h.Contains(t, run(db, "batch", "work", "events", "--table", "events", "--until-empty").Stderr, `1 message became a dead letter; "pgslots batch dead list events"`)
	h.Contains(t, succeed(db, "batch", "dead", "list", "events").Stdout, `key "size"`)
	h.Contains(t, succeed(db, "batch", "dead", "list", "events", "--json").Stdout, `"message_id":2`)

	db.Admin.Exec("ALTER TABLE events ADD size integer")
	h.Contains(t, succeed(db, "batch", "dead", "discard", "events", "--id", "1").Stdout, "Discarded 0")
	h.Contains(t, succeed(db, "batch", "dead", "replay", "events").Stdout, "Replayed 1")
	succeed(db, "batch", "work", "events", "--table", "events", "--until-empty")
	h.Expect(db.Admin, "(1,a,) (2,b,2)", "SELECT string_agg(e::text, ' ' ORDER BY id) FROM events e")
	h.Contains(t, succeed(db, "batch", "status").Stdout, "1 of 500", "age 1, retry 2")
	h.Contains(t, succeed(db, "batch", "status", "--json").Stdout, `"oldest_age_ms": null`, `"highest_priority": null`)
	succeed(db, "batch", "drop", "events")
	h.Equal(t, "listed", strings.Contains(succeed(db, "batch", "list").Stdout, "events"), false)
}

func TestLinesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	succeed(db, "batch", "set", "events", "--max-age", "0", "--max-bytes", "20")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("é\r\nb\r\n")
	h.Check(t, err)
	for _, input := range []string{"é\nb\n", "é\nb", "\ufeffé\r\n\r\n  \r\nb\r\n", utf16} {
		h.Equal(t, "error", enqueue(db, input).Stderr, "")
		h.Expect(db.Admin, "é,b", `SELECT string_agg(payload, ',') FROM pgslots.batch_claim('c')`)
		db.Admin.Exec("SELECT pgslots.batch_ack(max(batch_id)) FROM pgslots.batch_history")
	}
	for input, says := range map[string]string{
		"a\n\xe9\n": "line 2 is not UTF-8", "a\n\n" + strings.Repeat("x", 21): "line 3 is longer", "a\n" + strings.Repeat("x", 5000) + "\n": "line 2 is longer",
	} {
		h.Contains(t, enqueue(db, input).Stderr, "nothing was enqueued", says)
	}
	h.Expect(db.Admin, 0, "SELECT backlog FROM pgslots.batch_status")
}

func TestKilledWorkersAndAServerCrashLoseAndDoubleNothing(t *testing.T) {
	t.Parallel()
	cluster := h.Cluster(t)
	dsn := cluster.DSN()
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", dsn))
	s := h.Connect(t, dsn).Exec(`CREATE TABLE events (n integer); SELECT pgslots.batch_set_destination('events', 50, max_age => '0');
		SELECT pgslots.batch_enqueue_many('events', ARRAY(SELECT json_build_object('n', n)::text FROM generate_series(1, 40000) n))`)
	start := func() *exec.Cmd {
		cmd := h.CLI(t, nil, "batch", "work", "events", "--table", "events", "--dsn", dsn)
		h.Check(t, cmd.Start())
		return cmd
	}
	workers := []*exec.Cmd{start(), start()}
	random := rand.New(rand.NewPCG(3, 4))
	for round := range 20 {
		rows := h.Value[int](s, "SELECT count(*) FROM events")
		h.AwaitValue(s, true, "SELECT count(*) >= least($1::integer, 40000) FROM events", rows+50+random.IntN(500))
		if round == 10 {
			// Both have started, so both must reconnect.
			h.AwaitValue(s, 2, "SELECT consumers_alive FROM pgslots.batch_status")
			h.Check(t, cluster.Tool(t.Context(), "pg_ctl", "stop", "--pgdata", cluster.Data, "--mode", "immediate"))
			h.Check(t, cluster.Start(t.Context()))
			s = h.Connect(t, dsn)
			continue
		}
		victim := random.IntN(len(workers))
		h.Check(t, workers[victim].Process.Signal(os.Kill))
		_ = workers[victim].Wait()
		workers[victim] = start()
	}
	for rows := 4000; rows <= 40000; rows += 4000 {
		h.AwaitValue(s, true, "SELECT count(*) >= $1 FROM events", rows)
	}
	h.AwaitValue(s, "0 0 2", "SELECT concat_ws(' ', backlog + leased, dead_letters, consumers_alive) FROM pgslots.batch_status")
	h.Expect(s, [2]int{40000, 40000}, "SELECT ARRAY[count(*), count(DISTINCT n)] FROM events")
	for _, worker := range workers {
		h.Check(t, worker.Process.Signal(syscall.SIGTERM))
		h.Check(t, worker.Wait())
	}
}

func TestDeliveryRulesOnTheCommandLineAndInThePolicy(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	const rules = "SELECT concat_ws(' ', ordered, max_in_flight, rate, to_char(dedup_window, 'HH24:MI:SS')) FROM pgslots.batch_destinations"
	h.Contains(t, succeed(db, "batch", "set", "events", "--ordered", "--max-in-flight", "2", "--rate", "30/Min", "--dedup-window", "5min", "--retry-for", "3d").Stdout, "30/min")
	h.Expect(db.Admin, "t 2 0.5 00:05:00", rules)
	// Roles belong to the server, where other tests change them.
	destinations := func() string {
		_, rules, _ := strings.Cut(succeed(db, "export").Stdout, "destinations:")
		return "destinations:" + rules
	}
	exported := destinations()
	h.Contains(t, exported, "ordered: true", "max_in_flight: 2", "rate: 30/min", "dedup_window: 5min", "retry_for: 72h")

	succeed(db, "batch", "set", "events", "--ordered=false", "--max-in-flight", "none", "--rate", "none")
	h.Expect(db.Admin, "f -1 -1 00:05:00", rules)
	for _, bad := range [][]string{{"--rate", "0"}, {"--rate", "1,5"}, {"--rate", "3/week"}, {"--max-in-flight", "0"}, {"--dedup-window", "none"}, {"--retry-for", "none"}} {
		h.Contains(t, strings.ReplaceAll(run(db, append([]string{"batch", "set", "events"}, bad...)...).Stderr, "_", "-"), bad[0][2:]+" ")
	}

	succeed(db, "batch", "drop", "events")
	file := filepath.Join(t.TempDir(), "policy.yaml")
	h.Check(t, os.WriteFile(file, []byte(exported), 0o600))
	h.Contains(t, succeed(db, "apply", file).Stdout, "+ destination events: rate 30/min")
	h.Equal(t, "exported again", destinations(), exported)
}

func TestSeeingAndClearingWhatIsStuck(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	succeed(db, "batch", "set", "events", "--max-age", "0", "--retry-delay", "1h")
	h.Contains(t, enqueue(db, "stuck", "--dedup-key", "k").Stdout, "Enqueued 1")
	h.Contains(t, enqueue(db, "a\nb", "--dedup-key", "k").Stdout, "Enqueued 0", "duplicate")
	db.Admin.Exec("SELECT pgslots.batch_fail(batch_id, E'503 \\e[31m') FROM pgslots.batch_claim('c')")
	h.Contains(t, enqueue(db, "a\nb", "--not-before", "10min", "--dedup-key", "other").Stdout, "Enqueued 2")
	h.Contains(t, enqueue(db, "c", "--not-before", "2099-01-31T09:00:00+01:00").Stdout, "Enqueued 1")
	for _, unclear := range []string{"09:00", "2099-01-31", "2099-01-31 09:00:00", "10"} {
		h.Contains(t, enqueue(db, "x", "--not-before", unclear).Stderr, "with its zone")
	}

	succeed(db, "batch", "pause", "events")
	status := succeed(db, "batch", "status").Stdout
	h.Contains(t, status, "events: paused; 3 delayed; 1 retrying, next attempt at ", ": 503")
	h.Equal(t, "an escape printed", strings.Contains(status, "\x1b"), false)
	h.Contains(t, succeed(db, "batch", "status", "--json").Stdout, `"paused": true`, `"delayed": 3`, `"last_error": "503`, `"next_attempt_at": "`)
	h.Contains(t, succeed(db, "batch", "peek", "events").Stdout, "retrying", "stuck", "503", "delayed")
	h.Contains(t, succeed(db, "batch", "peek", "events", "--json").Stdout, `"due_at":"2099-01-31T08:00:00Z"`)
	succeed(db, "batch", "resume", "events")
	h.Contains(t, succeed(db, "batch", "purge", "events").Stdout, "Purged 4 messages")
	h.Contains(t, succeed(db, "batch", "status", "--json").Stdout, `"paused": false`, `"backlog": 0`, `"last_error": null`, `"next_attempt_at": null`)
	h.Contains(t, enqueue(db, "a\nb", "--expires-at", "2020-01-31T09:00:00Z").Stdout, "Enqueued 2")
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.batch_claim('c')")
	h.Contains(t, succeed(db, "batch", "dead", "list", "events").Stdout, "expired")

	role := db.Role("web")
	h.Contains(t, run(db, "batch", "grant", "ev*", role.Name).Stderr, "--produce")
	succeed(db, "batch", "grant", "ev*", role.Name, "--produce", "--manage")
	web := db.Connect(role).Exec("SELECT pgslots.batch_send('events', 'x'), pgslots.batch_pause('events')")
	succeed(db, "batch", "revoke", "ev*", role.Name, "--produce")
	web.Fails("42501", "SELECT pgslots.batch_send('events', 'x')")
}
