package batches_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
)

func awaitSpace(t *testing.T, s *h.Session) {
	t.Helper()
	h.Await(t, "megabytes stored", 0, func() int {
		return h.Value[int](s.Exec("UPDATE pgslots._batch_rotation SET drained_at = drained_at - interval '2 min'; SELECT pgslots.batch_sweep()"), megabytesStored)
	})
}

func TestSpaceReturnsAroundManyStragglersAndALongLease(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	setRules(s, "slow", "max_count => 9000, max_age => '1 day'").Exec("SELECT pgslots.batch_enqueue_many('slow', array_fill('x'::text, '{6000}'))")
	held := claim(put(s, "d", 100, "leased"), "'holder', '1 h'")
	s.Exec("UPDATE pgslots._batch_history SET claimed_at = claimed_at - interval '1 min'")
	for range 2 {
		fillAndDrain(t, s)
		fillAndDrain(t, s)
		awaitSpace(t, s)
	}
	h.Expect(s, "6000 1 0", counts)
	expectTakes(t, s.Exec("SELECT pgslots.batch_release($1)", held.ID), "d retry: leased")
}

func TestAnIdleReaderHoldsNoSpaceOrIsNamed(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "")
	reader := db.Connect(db.Role("reader")).Exec("BEGIN; SELECT * FROM pgslots.batch_status")
	fillAndDrain(t, s)
	awaitSpace(t, s)
	reader.Exec("COMMIT")

	peeker := h.Connect(t, db.DSN).Exec("BEGIN; SELECT * FROM pgslots.batch_peek('d')")
	fillAndDrain(t, s)
	h.Contains(t, h.Run(t, h.CLI(t, nil, "doctor", "--older-than", "1ms", "--dsn", db.DSN)).Stdout, "warning  batch_space", fmt.Sprintf("[pid %d]", peeker.PID))
}

func TestFailedMessagesTakeTurnsWithNewOnes(t *testing.T) {
	eitherKind(t, "max_count => 50", "", func(t *testing.T, _ *h.DB, s *h.Session) {
		c := claim(put(s, "d", 0, strings.Repeat("bad ", 50)), "'c'")
		s.Exec("SELECT pgslots.batch_fail($1, 'bad', $2)", c.ID, c.MessageIDs)
		h.AwaitValue(s, true, "SELECT max(due_at) < now() FROM pgslots.batch_peek('d', 50)")
		put(setRules(s, "d", "max_count => 1"), "d", 0, "new1 new2")
		for _, want := range []string{"d retry: bad", "d count: new1", "d retry: bad", "d count: new2", "d retry: bad", "d retry: bad"} {
			h.Equal(t, "batch", take(s), want)
		}
	})
}

func TestUrgentAndRecentRetriesPassAnOldHeap(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 200, max_age => '0'")
	c := claim(put(s, "d", 0, strings.Repeat("bad ", 200)), "'c'")
	s.Exec("SELECT pgslots.batch_fail($1, 'bad', $2)", c.ID, c.MessageIDs).Exec("UPDATE pgslots._batch_retry SET due_at = now() + '1 h'")
	s.Exec("SELECT pgslots.batch_fail($1)", claim(put(put(s, "d", 0, "new1 new2 new3"), "d", 100, "urgent"), "'c'").ID)
	s.Exec("UPDATE pgslots._batch_retry SET due_at = now() - interval '1 min' WHERE payload = 'bad'")
	var passed []string
	for range 30 {
		passed = append(passed, take(s))
	}
	h.Equal(t, "batches", strings.Join(slices.DeleteFunc(passed, func(b string) bool { return b == "d retry: bad" }), ", "), "d retry: urgent, d retry: new1 new2 new3")
}

func TestAMessageFarPastMaxAgeGetsAShare(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 1, max_age => '1 min'")
	put(put(put(s, "d", -1, "old"), "d", 0, "recent"), "d", 1, strings.Repeat("high ", 10))
	s.Exec("UPDATE pgslots._batch_message SET enqueued_at = now() - interval '1 h' WHERE priority <> 0")
	var order string
	for batch := take(s); batch != ""; batch = take(s) {
		order += strings.TrimPrefix(batch, "d count: ")[:1]
	}
	h.Equal(t, "order", order, "hhhhohhhhhhr")
}

func TestManyDestinationsTakeTurnsAndUrgentOnesGoFirst(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	s.Exec(`SELECT pgslots.batch_enqueue(pgslots.batch_set_destination('idle' || n, max_age => '1 h'), 'x') FROM generate_series(1, 300) n;
		SELECT pgslots.batch_enqueue_many(pgslots.batch_set_destination('busy' || n, 1), '{1,2}') FROM generate_series(1, 20) n`)
	h.Equal(t, "urgent", take(put(s, "idle77", 1, "now")), "idle77 priority: now x")
	for round := range 2 {
		served := map[string]bool{}
		for range 20 {
			batch := take(s)
			h.Contains(t, batch, fmt.Sprint("count: ", round+1))
			served[batch] = true
		}
		h.Equal(t, "destinations served", len(served), 20)
	}
	expectTakes(t, s)
	h.Expect(s, 0, "SELECT count(*) FROM pgslots._batch_notice WHERE due_at < now()")
	expectTakes(t, setRules(s, "idle99", "max_age => '0'"), "idle99 age: x")
}

func TestALargeBacklogBoundFollowsEveryChange(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 100, max_attempts => 1")
	fill := func(count int) { put(s, "d", 0, strings.Repeat("x ", count)) }
	expectRoom := func(room int) {
		t.Helper()
		p := h.Connect(t, db.DSN)
		p.Fails("55Q11", "SELECT pgslots.batch_enqueue_many('d', array_fill('x'::text, ARRAY[$1::integer]))", room+1)
		put(p.Exec("BEGIN"), "d", 0, strings.Repeat("x ", room)).Exec("ROLLBACK")
	}
	fill(1500)
	setRules(s, "d", "max_backlog => 2000").Exec("SELECT pgslots.batch_send('d', 'x', not_before => now() + '1 h')")
	expectRoom(499)
	c := claim(s, "'c'")
	expectRoom(599)
	s.Exec("SELECT pgslots.batch_settle($1, $2, '{done,dead,release}')", c.ID, c.MessageIDs[:3])
	expectRoom(501)
	s.Exec("SELECT pgslots.batch_replay('d')")
	for range 150 {
		fill(1)
	}
	expectRoom(350)
	s.Exec("SELECT pgslots.batch_sweep(), pgslots.batch_purge('d')")
	fill(1200)
	expectRoom(800)
}

// A claim must find a batch whenever there is one, whatever was committed, rolled back or put off meanwhile.
func TestNoNoticeIsLost(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		db := h.NewDB(t)
		s := db.Admin.Exec("SELECT pgslots.batch_set_destination(n::text, 2, max_age => '1 h') FROM generate_series(1, 11) n")
		h.Connect(t, db.DSN).Exec("SELECT pg_advisory_lock(pgslots._key('destination', 0, 0))")
		producer, uncommitted, waiting := h.Connect(t, db.DSN).Exec("BEGIN"), []string{}, map[string]int{}
		destination := rapid.SampledFrom([]string{"1", "9", "10", "11"})
		expectABatchIfDue := func(s *h.Session) {
			c := claim(s, "'c'")
			if c.ID != 0 {
				waiting[c.Destination] -= len(c.Payloads)
				ack(s, c)
			}
			for name, count := range waiting {
				h.Equal(t, "a batch of "+name+" was missed", c.ID == 0 && count >= 2, false)
			}
		}
		publish := func() {
			for _, name := range uncommitted {
				waiting[name]++
			}
			uncommitted = nil
		}
		t.Repeat(map[string]func(*rapid.T){
			"enqueue": func(t *rapid.T) {
				name := destination.Draw(t, "destination")
				put(producer, name, 0, "x")
				uncommitted = append(uncommitted, name)
			},
			"commit": func(*rapid.T) { producer.Exec("COMMIT AND CHAIN"); publish() },
			"claim":  func(*rapid.T) { expectABatchIfDue(s) },
			"undo":   func(*rapid.T) { claim(s.Exec("BEGIN"), "'c'"); s.Exec("ROLLBACK") },
			"claim own": func(t *rapid.T) {
				publish()
				expectABatchIfDue(producer)
				name := destination.Draw(t, "destination")
				put(producer, name, 0, "x").Exec("COMMIT AND CHAIN")
				waiting[name]++
			},
		})
	})
}

func TestDestinationsOfTheReleaseAreFoundAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 2)
	s := db.Admin.Exec(`SELECT pgslots.batch_set_destination('idle' || n) FROM generate_series(1, 10) n;
		SELECT pgslots.batch_enqueue_many(pgslots.batch_set_destination('d', 1, max_backlog => 1500), array_fill('x'::text, '{1500}'))`)
	db.Upgrade()
	h.Connect(t, db.DSN).Fails("55Q11", "SELECT pgslots.batch_enqueue('d', 'x')")
	h.Equal(t, "batch", take(s), "d count: x")
	put(s, "d", 0, "x").Fails("55Q11", "SELECT pgslots.batch_enqueue('d', 'x')")
}
