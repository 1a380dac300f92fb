package batches_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestEachRuleAloneReleasesAndNothingElseDoes(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 3, max_bytes => 10")
	expectTakes(t, put(s, "d", 0, "a b"))
	expectTakes(t, put(s, "d", 0, "c d e f g"), "d count: a b c", "d count: d e f")
	expectTakes(t, put(s, "d", 0, "12345678"))
	expectTakes(t, put(s, "d", 0, "éé"), "d count: g 12345678")
	expectTakes(t, put(s, "d", 0, "123456"), "d bytes: éé 123456")
	expectTakes(t, put(s, "d", 99, "high"))
	expectTakes(t, put(s, "d", 100, "top"), "d priority: top high")

	setRules(s, "d", "max_age => '300 ms'")
	put(s, "d", -1, "old")
	h.Equal(t, "batch", awaitClaim(t, s, "'c'").String(), "d age: old")
	h.Expect(s, true, "SELECT max(claimed_at) - min(claimed_at) >= '300 ms' FROM (SELECT * FROM pgslots.batch_history LIMIT 2) h")
}

func TestChangedRulesApplyToMessagesAlreadyWaiting(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	expectTakes(t, put(put(s, "d", 0, "a oversized b c"), "d", 5, "high"))
	expectTakes(t, setRules(s, "d", "urgent_priority => 5, max_count => 2"), "d count: high a", "d count: oversized b")
	expectTakes(t, put(s, "d", 0, "oversized d"), "d count: c oversized")
	put(setRules(s, "d", "max_count => 9"), "d", 0, "oversized e")
	expectTakes(t, setRules(s, "d", "max_bytes => 4"), "d bytes: d", "d bytes: oversized")
	expectTakes(t, setRules(s, "d", "max_age => '0'"), "d age: e")
}

func TestNoDestinationStarves(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 1")
	for _, name := range []string{"e", "urgent"} {
		setRules(s, name, "max_count => 1")
	}
	put(put(put(s, "d", 0, "1 2 3"), "e", 0, "1 2"), "urgent", 1, "1 2 3 4 5 6")
	var order []string
	for batch := take(s); batch != ""; batch = take(s) {
		order = append(order, batch[:1])
	}
	h.Equal(t, "order", strings.Join(order, ""), "uuuuduueded")
}

func TestNoDestinationStarvesBesideAnotherConsumersTraffic(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 1")
	for _, name := range []string{"other", "urgent"} {
		put(setRules(s, name, "max_count => 1, urgent_priority => 1"), name, map[string]int{"urgent": 1}[name], "1 2 3 4 5 6 7")
	}
	put(s, "d", 0, "1")
	neighbour, order := h.Connect(t, db.DSN), ""
	for range 7 {
		mine, theirs := claim(s, "'c', destinations => '{d,urgent}'"), claim(neighbour, "'n', destinations => '{other}'")
		s.Exec("SELECT pgslots.batch_ack($1), pgslots.batch_ack($2)", mine.ID, theirs.ID)
		order += mine.Destination[:1]
	}
	h.Equal(t, "order", order, "uuuuduu")
}

func TestAConsumerCanRestrictItself(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 3")
	put(put(setRules(s, "e", "max_count => 1"), "d", 0, "a bb cc d e f g"), "e", 0, "x y")
	h.Equal(t, "by argument", claim(s, "'c1', destinations => '{e}'").String(), "e count: x")
	s.Exec("SELECT pgslots.batch_register('c2', '{e}')")
	h.Equal(t, "by registration", claim(s, "'c2'").String(), "e count: y")
	h.Equal(t, "others' messages stay", claim(s, "'c3', destinations => '{e}'").String(), "")
	h.Equal(t, "fewer bytes", claim(s, "'c4', max_bytes => 4").String(), "d count: a bb")
	h.Equal(t, "fewer messages", claim(s, "'c5', max_count => 1").String(), "d count: cc")
	h.Equal(t, "never more", claim(s, "'c6', max_count => 9").String(), "d count: d e f")
}

func TestAClaimNarrowsARegistrationWithoutChangingIt(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 1")
	setRules(s, "e", "max_count => 1").Exec("SELECT pgslots.batch_register('all'), pgslots.batch_register('only e', '{e}')")
	put(s, "d", 0, "a")
	h.Equal(t, "narrowed", claim(s, "'all', destinations => '{e}'").String(), "")
	h.Equal(t, "afterwards", claim(s, "'all'").String(), "d count: a")
	s.Fails("42704", "SELECT pgslots.batch_claim('all', destinations => '{missing}')")

	put(s, "d", 0, "b")
	h.Contains(t, s.Fails("22023", "SELECT pgslots.batch_claim('only e', destinations => '{d}')").Message, `"only e" registered`)
	s.Exec("UPDATE pgslots._batch_consumer SET alive_until = now() - interval '1 day'; SELECT pgslots.batch_sweep()")
	h.Equal(t, "after a day's silence", claim(s, "'only e'").String(), "")
}

func TestAFullBacklogRefuses(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 2, max_backlog => 4")
	put(s.Exec("BEGIN"), "d", 0, "x x x x").Exec("ROLLBACK")
	put(put(s, "d", 0, "a"), "d", 1, "b c")
	h.Contains(t, s.Fails("55Q11", "SELECT pgslots.batch_enqueue_many('d', '{x,y}')").Message, `"d"`, "backlog of 3", "max_backlog of 4")
	put(s, "d", 0, "d").Fails("55Q11", "SELECT pgslots.batch_enqueue('d', 'x')")
	take(s)
	put(s, "d", 0, "e f").Fails("55Q11", "SELECT pgslots.batch_enqueue('d', 'x')")
	put(setRules(s, "d", "max_backlog => -1"), "d", 0, "g")
}

func TestBadInputIsRefusedAndLosesNothing(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 1, max_bytes => 3")
	held := claim(put(s, "d", 0, "a"), "'holder'")
	for call, code := range map[string]string{
		"enqueue('D', 'x')": "42704", "enqueue(NULL, 'x')": "22023", "enqueue('d', NULL)": "22023", "enqueue('d', 'long')": "54Q01",
		"enqueue_many('d', '{x,long}')": "54Q01", "enqueue_many('d', ARRAY['x', NULL])": "22023", "enqueue_many('d', NULL)": "22023",
		"set_destination('')": "22023", "set_destination(NULL)": "22023", "set_destination('n', 0)": "22023",
		"set_destination('n', max_bytes => 0)": "22023", "set_destination('n', max_age => '-1 s')": "22023",
		"set_destination('n', urgent_priority => 0)": "22023", "set_destination('n', max_attempts => 0)": "22023",
		"claim(NULL)": "22023", "claim('')": "22023", "claim('c', '0')": "22023", "claim('c', destinations => '{missing}')": "42704",
		"register('c', '{}')": "22023", "ack(NULL)": "22023", "ack(999)": "55Q10", "heartbeat(999)": "55Q10",
		"fail(:id, 'e', '{999}')": "22023", "release(:id, '-1 s')": "22023", "replay('missing')": "42704", "drop_destination('d')": "55006",
	} {
		if refusal := s.Fails(code, "SELECT pgslots.batch_"+strings.ReplaceAll(call, ":id", fmt.Sprint(held.ID))); refusal.Hint == "" {
			t.Errorf("%s: no hint", call)
		}
	}
	s.Fails("25000", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pgslots.batch_claim('c')")
	h.Expect(s.Exec("ROLLBACK"), "0 1 0", counts)
	s.Exec("SELECT pgslots.batch_ack($1), pgslots.batch_drop_destination('d')", held.ID).Fails("42704", "SELECT pgslots.batch_enqueue('d', 'x')")
}

func TestNothingCanReadAroundTheRules(t *testing.T) {
	t.Parallel()
	db, _ := queue(t, "max_count => 1")
	producer, consumer, rival := db.Role("producer"), db.Role("consumer"), db.Role("rival")
	db.Admin.Exec(fmt.Sprintf(`GRANT EXECUTE ON FUNCTION pgslots.batch_enqueue, pgslots.batch_enqueue_many TO %s;
		GRANT EXECUTE ON FUNCTION pgslots.batch_claim, pgslots.batch_ack, pgslots.batch_heartbeat TO %s, %s`, producer.Name, consumer.Name, rival.Name))
	p, c := put(db.Connect(producer), "d", 0, "secret"), db.Connect(consumer)
	p.Fails("42501", "SELECT pgslots.batch_claim('p')")
	c.Fails("42501", "SELECT pgslots.batch_enqueue('d', 'x')")
	c.Fails("42501", "SELECT pgslots.batch_set_destination('d', 9)")
	h.Expect(c, "batch_consumers batch_destinations batch_grants batch_history batch_status", `SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class
		WHERE relnamespace = 'pgslots'::regnamespace AND relname LIKE '%batch%' AND relkind IN ('r', 'p', 'v', 'S')
		  AND has_table_privilege(oid, 'SELECT, INSERT, UPDATE, DELETE')`)

	batch := claim(c, "'same name'")
	h.Equal(t, "another role's consumer of that name", claim(db.Connect(rival), "'same name'").String(), "")
	for _, s := range []*h.Session{db.Connect(rival), h.Connect(t, db.DSN).Exec("SET ROLE " + rival.Name)} {
		s.Fails("42501", "SELECT pgslots.batch_ack($1)", batch.ID)
		s.Fails("42501", "SELECT pgslots.batch_heartbeat($1)", batch.ID)
	}
	h.Expect(c.Exec("SELECT pgslots.batch_ack($1)", batch.ID), "0 0 0", counts)
}

func TestStatusShowsBatchesAgainstTheRules(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 3")
	expectTakes(t, put(s, "d", 0, "a b c"), "d count: a b c")
	expectTakes(t, put(s, "d", 100, "u"), "d priority: u")
	put(put(s, "d", 7, "xx"), "d", 0, "yyy")
	h.Expect(s, `2 5 t 7 2 2 3 {"count": 1, "priority": 1}`, `SELECT concat_ws(' ', backlog, backlog_bytes, oldest_age > '0', highest_priority,
		recent_batches, recent_mean_count, max_count, recent_reasons) FROM pgslots.batch_status`)
}
