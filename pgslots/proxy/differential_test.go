package proxy_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// disguises write to notes, in statements that look like pings and reads of the catalogs.
const disguises = `
	CREATE TABLE notes (id serial, note text); GRANT ALL ON notes, notes_id_seq TO PUBLIC;
	CREATE FUNCTION translate(text, text) RETURNS text BEGIN ATOMIC INSERT INTO notes (note) VALUES ($1 || $2) RETURNING note; END;
	CREATE OPERATOR ### (FUNCTION = translate, LEFTARG = text, RIGHTARG = text);
	CREATE DOMAIN noted AS text CHECK (translate(VALUE, 'cast') <> '');
	CREATE VIEW pg_stat_notes AS SELECT translate('a', 'view'); GRANT ALL ON pg_stat_notes TO PUBLIC;
	CREATE FUNCTION lower(integer) RETURNS text RETURN set_config('app.note', 'hidden', true);
	CREATE FUNCTION public.set_config(text, text, boolean) RETURNS text RETURN translate($1, $2)`

var (
	beginnings = []string{"BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE", "START TRANSACTION ISOLATION LEVEL REPEATABLE READ, DEFERRABLE", "BEGIN READ ONLY"}
	endings    = []string{"COMMIT", "ROLLBACK"}
	works      = []string{"INSERT INTO notes (note) VALUES (current_setting('app.note'))", "SELECT count(*) FROM notes", "LOCK items", "TABLE nowhere"}
	repertoire = [][]string{
		works, beginnings, endings,
		{"COMMIT AND CHAIN", "ROLLBACK AND CHAIN"},
		{"SAVEPOINT a", "ROLLBACK TO a", "RELEASE a"},
		{"SELECT 1/0", "SET work_mem = lots"},
		{"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SET TRANSACTION READ ONLY", "SET default_transaction_isolation = serializable"},
		{"SET app.note = 'session'", "SET LOCAL app.note = 'local'", "RESET ALL", "LISTEN news", "SET search_path = public, pg_catalog"},
		{"SET standard_conforming_strings = off", "SET LOCAL standard_conforming_strings = on", `SET app.note = 'a\\b'`, "SET NAMES 'LATIN1'", "SET app.note = 'é'"},
		{"SELECT translate('a', 'function')", "SELECT 'an' ### 'operator'", "SELECT 'a'::noted", "TABLE pg_stat_notes", "SELECT lower(1)"},
		{"SELECT 1", "SELECT set_config('app.note', 'configured', true)", "SELECT set_config('app.note', current_setting('app.note') || '+', false)", "PREPARE p AS TABLE notes"},
	}
	probes = []string{
		"SHOW transaction_isolation", "SHOW transaction_read_only", "SHOW transaction_deferrable", "SHOW app.note", "SHOW client_encoding", "SHOW standard_conforming_strings",
	}
)

// batch is statements that a client sends together: by one of the ways each, or in one message, or in one pipeline.
type batch struct {
	Way        string
	Statements []string
}

func (b batch) run(client *raw) (answers string) {
	switch b.Way {
	case "one message":
		return client.send(simple(strings.Join(b.Statements, "; "))).until("Ready")
	case "one pipeline":
		for _, sql := range b.Statements {
			client.send(extended(sql))
		}
		return client.send(syncPoint).until("Ready")
	}
	for _, sql := range b.Statements {
		answers += ways[b.Way](client, sql) + "; "
	}
	return answers
}

// comparison runs scripts directly, and through a proxy at which a rival has the only slot until someone waits for it.
type comparison struct {
	scene
	rival *h.Session
	waits int
}

func newComparison(t *testing.T) *comparison {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec(disguises)
	return &comparison{scene: s, rival: s.Connect(s.role)}
}

func (c *comparison) check(t h.T, script []batch) {
	t.Helper()
	direct := c.transcript(t, h.Via(t, h.Address(t, c.DSN), c.role.DSN), script, batch.run)
	for i, answers := range c.transcript(t, c.dsn(c.role.DSN), script, c.runAgainstRival) {
		h.Equal(t, fmt.Sprintf("after %.200q", script[:min(i+1, len(script))]), answers, direct[i])
	}
}

func (c *comparison) transcript(t h.T, dsn string, script []batch, run func(batch, *raw) string) (transcript []string) {
	c.Admin.Exec("DELETE FROM notes; SELECT setval('notes_id_seq', 1)")
	client := connectRaw(t, dsn+" app.note=none escape_string_warning=off")
	defer func() { _ = client.Close() }()
	for _, b := range script {
		// The protocol lets a ParameterStatus come at any time. The probes show the settings.
		transcript = append(transcript, strings.ReplaceAll(run(b, client), "ParameterStatus, ", ""))
	}
	// The sequence counts calls that were rolled back too.
	return append(transcript, batch{"simple", []string{"ROLLBACK", "SHOW app.note", "SELECT pg_listening_channels()"}}.run(client)+
		h.Value[string](c.Admin, "SELECT concat(string_agg(id || note, ' ' ORDER BY id), ' of ', nextval('notes_id_seq')) FROM notes"))
}

func (c *comparison) runAgainstRival(b batch, client *raw) string {
	if !h.Value[bool](c.rival, "SELECT CASE WHEN pgslots.slot_try_acquire() THEN pgslots.slot_hold() IS NOT NULL ELSE false END") {
		return b.run(client)
	}
	answered := make(chan struct{})
	released := h.Go(func() error {
		for waiting := false; !waiting; {
			select {
			case <-answered:
				return c.rival.Try("SELECT pgslots.slot_release()")
			default:
			}
			if err := c.rival.Conn.QueryRow(c.t.Context(), "SELECT waiting > 0 FROM pgslots.queues").Scan(&waiting); err != nil {
				return err
			}
		}
		c.waits++
		return c.rival.Try("SELECT pgslots.slot_release()")
	})
	defer func() {
		close(answered)
		h.Check(client.t, <-released)
	}()
	return b.run(client)
}

func TestRandomScriptsGoAsOnADirectConnection(t *testing.T) {
	newComparison(t).checkRandomScripts(t, works)
}

// Under so low a threshold, shapes keep changing from quick to slow and back.
func TestRandomScriptsGoAsOnADirectConnectionWhereOnlySomeWait(t *testing.T) {
	c := newComparison(t)
	c.configure(`{"slower_than": "1ms"}`)
	c.checkRandomScripts(t, append([]string{"SELECT pg_sleep(0.003)", "SELECT count(pg_sleep(0.003)) FROM notes"}, works...))
}

func (c *comparison) checkRandomScripts(t *testing.T, works []string) {
	way := rapid.SampledFrom(append([]string{"one message", "one pipeline"}, slices.Sorted(maps.Keys(ways))...))
	statement := rapid.Custom(func(t *rapid.T) string {
		kind := rapid.Permutation(repertoire).Draw(t, "kinds")[0]
		return rapid.SampledFrom(kind).Draw(t, "statement")
	})
	batches := rapid.Custom(func(t *rapid.T) batch {
		return batch{way.Draw(t, "way"), rapid.SliceOfN(statement, 1, 3).Draw(t, "statements")}
	})
	rapid.Check(t, func(t *rapid.T) {
		var script []batch
		for range 2 {
			script = append(script, batch{way.Draw(t, "way"), []string{rapid.SampledFrom(beginnings).Draw(t, "beginning")}})
			script = append(script, rapid.SliceOfN(batches, 0, 3).Draw(t, "before")...)
			work := batches.Draw(t, "with the work")
			work.Statements = append(work.Statements, rapid.SampledFrom(works).Draw(t, "work"))
			script = append(script, work, batch{"one message", probes}, batches.Draw(t, "after"), batch{"one message", probes},
				batch{"simple", []string{rapid.SampledFrom(endings).Draw(t, "ending")}})
		}
		c.check(t, script)
	})
	h.Equal(t, "some scripts waited", c.waits > 0, true)
}

func TestScriptsThatAGuessWouldGetWrong(t *testing.T) {
	c := newComparison(t)
	const insert, serializable = "INSERT INTO notes (note) VALUES (current_setting('app.note'))", "BEGIN ISOLATION LEVEL SERIALIZABLE"
	for _, messages := range [][]string{
		{"BEGIN", "SELECT translate('a', 'b')", insert, "ROLLBACK"},
		{"BEGIN", "SELECT lower(1)", insert, "COMMIT"},
		{"SET search_path = public, pg_catalog", "BEGIN; SELECT set_config('app.note', 'a', true); " + insert, "COMMIT"},
		{serializable, "COMMIT AND CHAIN", "TABLE nowhere", "ROLLBACK AND CHAIN"},
		{serializable, "COMMIT AND CHAIN", "SELECT 1/0", "ROLLBACK AND CHAIN; " + insert},
		{serializable, "SELECT 1/0", "ROLLBACK AND CHAIN", insert},
		{serializable, "COMMIT AND CHAIN; SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "TABLE nowhere", "ROLLBACK AND CHAIN"},
		{serializable, "COMMIT AND CHAIN", "LOCK items", "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"},
		{`BEGIN; SET standard_conforming_strings = off; SET app.note = 'a\\b'`, insert, "COMMIT"},
		{"BEGIN; SET NAMES 'LATIN1'; SET app.note = 'é'", insert, "COMMIT"},
		{"BEGIN", "SET LOCAL app.note = '" + strings.Repeat("x", 70_000) + "'", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; LOCK items", "COMMIT"},
	} {
		waits := c.waits
		c.check(t, []batch{{"simple", messages}, {"simple", probes}})
		h.Equal(t, "waited in "+strings.Join(messages, "; "), c.waits > waits, true)
	}
}
