package batch_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/batch"
)

func TestAValueThatItsTypeRefusesIsADeadLetterWhateverTheErrorsClass(t *testing.T) {
	f := setUp(t, 100)
	f.Admin.Exec("CREATE TABLE target (q tsquery, path jsonpath, class regclass, kind regtype, who regrole)")
	for _, bad := range []string{`{"q": "a b c"}`, `{"path": "$$$"}`, `{"class": "nothing"}`, `{"class": "no.where"}`, `{"kind": "a b c"}`, `{"who": "no_one"}`} {
		f.drainInto("target", bad)
	}
	f.drainInto("target", `{"q": "a & b"}`, `{"q": "a b c"}`, `{"q": "c"}`)
	f.awaitCounts(0, 0, 7)
	h.Expect(f.Admin, 2, "SELECT count(*) FROM target")
}

func TestARowThatAnExpressionChokesOnDoesNotStopTheOthers(t *testing.T) {
	f := setUp(t, 100)
	f.Admin.Exec("CREATE TABLE target (words text, q tsquery GENERATED ALWAYS AS (to_tsquery('simple', words)) STORED)")
	f.drainInto("target", `{"words": "a"}`, `{"words": "a b c"}`, `{"words": "c"}`)
	f.awaitCounts(0, 0, 1)
	h.Expect(f.Admin, 2, "SELECT count(*) FROM target")
}

func TestATablesOwnTroubleMakesNoDeadLetters(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ broken, cure string }{
		"a sequence at its end": {
			"CREATE TABLE target (id smallserial, n integer); SELECT setval('target_id_seq', 32767)", "SELECT setval('target_id_seq', 1)",
		},
		"a missing partition": {"CREATE TABLE target (n integer) PARTITION BY RANGE (n)", "CREATE TABLE rest PARTITION OF target DEFAULT"},
		"a broken trigger": {
			`CREATE TABLE target (n integer); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM audit; RETURN NEW; END';
			CREATE TRIGGER note BEFORE INSERT ON target FOR EACH ROW EXECUTE FUNCTION note()`, "CREATE TABLE audit ()",
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 100)
			f.Admin.Exec(c.broken).Exec(`SELECT pgslots.batch_enqueue_many('d', ARRAY['{"n": 1}', '{"n": 2}'])`)
			f.work(batch.Table("target"), batch.Config{})
			h.AwaitValue(f.Admin, true, "SELECT recent_batches > 9 OR dead_letters > 0 FROM pgslots.batch_status")
			h.AwaitValue(f.Admin.Exec(c.cure), 0, "SELECT backlog + leased FROM pgslots.batch_status")
			h.Expect(f.Admin, 2, "SELECT count(*) FROM target")
		})
	}
}

func TestTheTableSinkStoresTheSameUnderAwkwardSettings(t *testing.T) {
	f := setUp(t, 100)
	f.Admin.Exec(`CREATE TABLE stored (x float8 DEFAULT '0.123456789012'::float8, at timestamptz DEFAULT '2024-03-04 05:06:07Z', span interval,
			words text[], page xml, note text DEFAULT E'a\\b');
		CREATE VIEW target AS TABLE stored`)
	f.pool = h.Pool(t, f.DSN+"&default_query_exec_mode=exec&extra_float_digits=-15&DateStyle=SQL,DMY&TimeZone=Asia/Kolkata&array_nulls=off"+
		"&IntervalStyle=sql_standard&xmloption=document&standard_conforming_strings=off&quote_all_identifiers=on", 2)
	for _, table := range []string{"stored", "target"} {
		f.Admin.Exec("TRUNCATE stored").Exec("SELECT pgslots.batch_enqueue_many('d', $1)", []string{
			`{"x": 0.123456789012, "at": "2024-03-04T05:06:07Z", "span": "-1 2:00:00", "words": "{a,NULL}", "page": "text", "note": "é€"}`,
			`{"span": "-22 hours", "words": ["a", null], "page": "text"}`, `{"€": 1}`,
		})
		f.drainInto(table)
		h.Expect(f.Admin, `a\b é€`, `SELECT coalesce(string_agg(note, ' ' ORDER BY note COLLATE "C"), '') FROM stored
			WHERE x = 0.123456789012 AND at = '2024-03-04 05:06:07Z' AND span = '-22 hours' AND words[2] IS NULL`)
	}
	h.Expect(f.Admin, 2, `SELECT count(*) FROM pgslots.batch_dead_letters WHERE strpos(error, 'key "€"') = 1`)
	h.Check(t, batch.SetDestination(t.Context(), f.pool, "d", batch.Rules{Rate: new(1234.5)}))
	destinations, err := batch.Destinations(t.Context(), f.pool)
	h.Check(t, err)
	h.Equal(t, "rate", fmt.Sprint(destinations[0].Rate), "1234.5")
}
