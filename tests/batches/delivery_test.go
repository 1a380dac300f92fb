package batches_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
)

func init() { h.SeedProperties(30) }

func TestALateCommitIsDeliveredAndARollbackIsNot(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 2")
	late, undone := put(h.Connect(t, db.DSN).Exec("BEGIN"), "d", 0, "late1 late2"), put(h.Connect(t, db.DSN).Exec("BEGIN"), "d", 0, "never")
	expectTakes(t, put(s, "d", 0, "a b c d"), "d count: a b", "d count: c d")
	put(late.Exec("SAVEPOINT s"), "d", 0, "never").Exec("ROLLBACK TO s")
	put(late, "d", 0, "late3").Exec("PREPARE TRANSACTION '" + db.Name + "'")
	undone.Exec("ROLLBACK")
	expectTakes(t, put(s, "d", 0, "e f g"), "d count: e f")
	late.Exec("COMMIT PREPARED '" + db.Name + "'")
	expectTakes(t, s, "d count: late1 late2", "d count: late3 g")
}

func TestClaimingItsOwnMessagesPassesNoOpenTransaction(t *testing.T) {
	t.Parallel()
	// Alone on its server, where no other commit makes snapshots list the open transaction.
	db := h.NewDBOn(t, h.OwnServer(t))
	s := setRules(db.Admin, "d", "max_age => '0'")
	earlier := put(h.Connect(t, db.DSN).Exec("BEGIN"), "d", 0, "earlier")
	expectTakes(t, put(s.Exec("BEGIN"), "d", 0, "own"), "d age: own")
	s.Exec("COMMIT")
	earlier.Exec("COMMIT")
	expectTakes(t, s, "d age: earlier")
}

// Producers commit in any order, and one of them claims inside its own transaction.
func TestEveryCommittedMessageIsDeliveredOnce(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		db, s := queue(t, "max_count => 3, max_bytes => 12, max_age => '0'")
		type producer struct {
			*h.Session
			uncommitted []string
		}
		producers := make([]*producer, 3)
		for i := range producers {
			producers[i] = &producer{Session: h.Connect(t, db.DSN).Exec("BEGIN")}
		}
		waiting, serial := map[string]bool{}, 0
		pick := func(t *rapid.T) *producer { return rapid.SampledFrom(producers).Draw(t, "producer") }
		deliver := func(s *h.Session) {
			_, payloads, _ := strings.Cut(take(s), ": ")
			h.Equal(t, "batch size", len(strings.Fields(payloads)), min(3, len(waiting)))
			for payload := range strings.FieldsSeq(payloads) {
				h.Equal(t, payload+" was waiting", waiting[payload], true)
				delete(waiting, payload)
			}
		}
		enqueue := func(t *rapid.T, p *producer) {
			for range rapid.IntRange(1, 4).Draw(t, "count") {
				serial++
				p.uncommitted = append(p.uncommitted, fmt.Sprint(serial))
				put(p.Session, "d", rapid.IntRange(0, 1).Draw(t, "priority"), fmt.Sprint(serial))
			}
		}
		publish := func(p *producer) {
			for _, payload := range p.uncommitted {
				waiting[payload] = true
			}
			p.uncommitted = nil
		}
		t.Repeat(map[string]func(*rapid.T){
			"enqueue":  func(t *rapid.T) { enqueue(t, pick(t)) },
			"commit":   func(t *rapid.T) { p := pick(t); p.Exec("COMMIT AND CHAIN"); publish(p) },
			"rollback": func(t *rapid.T) { p := pick(t); p.Exec("ROLLBACK AND CHAIN"); p.uncommitted = nil },
			"claim":    func(*rapid.T) { deliver(s) },
			"claim own": func(t *rapid.T) {
				p := pick(t)
				publish(p)
				deliver(p.Session)
				enqueue(t, p)
				p.Exec("COMMIT AND CHAIN")
				publish(p)
			},
		})
		for len(waiting) > 0 {
			deliver(s)
		}
		expectTakes(t, s)
	})
}

func TestConcurrentClaimsShareNothingAndAreFull(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 10")
	s.Exec("SELECT pgslots.batch_enqueue_many('d', ARRAY(SELECT generate_series(1, 2000)::text))")
	var mu sync.Mutex
	deliveries := map[string]int{}
	var consumers sync.WaitGroup
	for i := range 6 {
		s := h.Connect(t, db.DSN)
		consumers.Go(func() {
			for c := claim(s, fmt.Sprintf("'c%d'", i)); c.ID != 0; c = claim(s, fmt.Sprintf("'c%d'", i)) {
				s.Exec("SELECT pgslots.batch_ack($1)", c.ID)
				mu.Lock()
				for _, payload := range c.Payloads {
					deliveries[payload]++
				}
				mu.Unlock()
			}
		})
	}
	consumers.Wait()
	h.Equal(t, "messages and most deliveries", [2]int{len(deliveries), slices.Max(slices.Collect(maps.Values(deliveries)))}, [2]int{2000, 1})
	h.Expect(s, 10, "SELECT min(messages) FROM pgslots.batch_history")
}

func TestAClaimThatIsOvertakenAfterItsSurveyJudgesTheRulesAgain(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 2")
	// Every survey ends at a lock, which only its holder passes.
	put(s, "d", 0, "a b c").Exec(`ALTER FUNCTION pgslots._batch_judge RENAME TO judge;
		CREATE FUNCTION pgslots._batch_judge(look pgslots._batch_look) RETURNS pgslots._batch_look LANGUAGE plpgsql AS $$
		BEGIN look := pgslots.judge(look); PERFORM pg_advisory_xact_lock(1); RETURN look; END $$;
		SELECT pg_advisory_lock(1)`)
	slow := h.Connect(t, db.DSN)
	result := h.Go(func() string { return claim(slow, "'slow'").String() })
	h.AwaitValue(s, true, "SELECT pg_blocking_pids($1) <> '{}'", slow.PID)
	h.Equal(t, "the quick claim", take(s), "d count: a b")
	s.Exec("SELECT pg_advisory_unlock(1)")
	h.Equal(t, "the slow claim", h.Receive(t, "the slow claim", result), "")
}

func TestAClaimFillsWithItsOwnThenTheDeadsThenNewMessages(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 5, max_age => '0'")
	doomed := h.Connect(t, db.DSN).Exec("SELECT pgslots.batch_register('doomed')")
	deads := claim(put(doomed, "d", 0, "dead1 dead2"), "'doomed'")
	own := claim(put(s, "d", 0, "own"), "'me'")
	h.Equal(t, "while both live", claim(s, "'third'").String()+claim(doomed, "'fourth'").String(), "")
	db.Admin.Exec("SELECT pg_terminate_backend($1, 10000)", doomed.PID)

	again := claim(put(put(s, "d", 0, "new1 new2"), "d", 1, "high"), "'me'")
	h.Equal(t, "batch", fmt.Sprint(again, again.Attempts), "d retry: own dead1 dead2 high new1 [2 2 2 1 1]")
	for _, lost := range []claimed{own, deads} {
		s.Fails("55Q10", "SELECT pgslots.batch_ack($1)", lost.ID)
	}
	s.Exec("BEGIN").Exec("SELECT pgslots.batch_ack($1)", again.ID).Exec("ROLLBACK")
	h.Expect(s, 5, "SELECT pgslots.batch_deregister('me')")
	again = claim(s, "'next'")
	h.Equal(t, "attempts after handing back", fmt.Sprint(again.Attempts), "[2 2 2 1 1]")
}

func TestASilentConsumerIsDeadWhenItsLeaseRunsOut(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 1")
	hung := h.Connect(t, db.DSN).Exec("SELECT pgslots.batch_register('hung')")
	batch := claim(put(hung, "d", 0, "a"), "'hung', '1 h'")
	const heartbeat = "SELECT pgslots.batch_heartbeat($1)"
	s.Exec("UPDATE pgslots._batch_lease SET expires_at = expires_at - lease")
	hung.Exec(heartbeat, batch.ID)
	h.Equal(t, "while it beats", claim(s, "'other'").String(), "")
	s.Exec("UPDATE pgslots._batch_lease SET lease = '200 ms'")
	expires := h.Value[time.Time](hung, heartbeat, batch.ID)
	h.Equal(t, "afterwards", awaitClaim(t, s, "'other'").String(), "d retry: a")
	h.Expect(s, true, "SELECT now() > $1", expires)
	h.Expect(s, "2 1", "SELECT consumers_registered || ' ' || consumers_alive FROM pgslots.batch_status")
	hung.Fails("55Q10", "SELECT pgslots.batch_heartbeat($1)", batch.ID)
}

func TestAnAcknowledgementUnderWayIsNotTakenOver(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 1")
	slow := h.Connect(t, db.DSN)
	slow.Exec("BEGIN").Exec("SELECT pgslots.batch_ack($1)", claim(put(s, "d", 0, "a"), "'slow', '1 ms'").ID)
	h.AwaitValue(s, false, "SELECT alive FROM pgslots.batch_consumers")
	expectTakes(t, s)
	slow.Exec("ROLLBACK")
	expectTakes(t, s, "d retry: a")
}

func TestAHundredAndFiftyDeadConsumersAreSweptAndTheirWorkDone(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 2")
	s.Exec("SELECT pgslots.batch_enqueue_many('d', ARRAY(SELECT generate_series(1, 300)::text))")
	doomed := h.Connect(t, db.DSN)
	for i := range 150 {
		claim(doomed.Exec("SELECT pgslots.batch_register($1)", fmt.Sprint("c", i)), fmt.Sprintf("'c%d', '1 h'", i))
	}
	const consumers = "SELECT consumers_registered || ' ' || consumers_alive FROM pgslots.batch_status"
	h.Expect(s, "150 150", consumers)
	db.Admin.Exec("SELECT pg_terminate_backend($1, 10000)", doomed.PID)
	h.Expect(s, "150 0", consumers)
	for range 150 {
		h.Contains(t, take(s), "retry")
	}
	h.Expect(s, "0 0 0", counts)
	h.Await(t, "consumers", "1 1", func() string { take(s); return h.Value[string](s, consumers) })
}

func TestOneBadMessageAmongFiveHundredIsTheOneDeadLetter(t *testing.T) {
	t.Parallel()
	for name, crashes := range map[string]bool{"it fails": false, "it crashes its worker": true} {
		_, s := queue(t, "max_count => 500, max_attempts => 2")
		s.Exec("SELECT pgslots.batch_enqueue_many('d', ARRAY(SELECT generate_series(1, 500)::text))")
		done := 0
		h.Await(t, name, "0 0 1", func() string {
			switch c := claim(s, "'c'"); {
			case c.ID == 0:
			case !slices.Contains(c.Payloads, "333"):
				done += h.Value[int](s, "SELECT pgslots.batch_ack($1)", c.ID)
			case !crashes:
				s.Exec("SELECT pgslots.batch_fail($1, 'did not finish it')", c.ID)
			}
			return h.Value[string](s, counts)
		})
		h.Equal(t, "done", done, 499)
		h.Contains(t, h.Value[string](s, "SELECT payload || error FROM pgslots.batch_dead_letters"), "333", "did not finish")
		h.Expect(s, 1, "SELECT pgslots.batch_replay('d')")
		again := claim(s, "'c'")
		h.Equal(t, "replayed", fmt.Sprint(again, again.Attempts), "d retry: 333 [1]")
	}
}

func TestFailedMessagesWaitLongerEachTimeAndMixWithNothing(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 3, max_attempts => 4, retry_delay => '10 min'")
	c := claim(put(s, "d", 0, "good1 bad good2"), "'c'")
	bad := c.MessageIDs[1:2]
	for attempt := 1; attempt < 4; attempt++ {
		s.Exec("SELECT pgslots.batch_fail($1, 'no', $2)", c.ID, bad)
		if attempt == 1 {
			rest := claim(put(s, "d", 0, "new1 new2"), "'c'")
			h.Equal(t, "the rest", fmt.Sprint(rest, rest.Attempts), "d retry: good1 good2 new1 [1 1 1]")
			s.Exec("SELECT pgslots.batch_ack($1)", rest.ID)
		}
		h.Equal(t, "before its time", claim(s, "'c'").String(), "")
		h.Expect(s, true, "SELECT extract(epoch FROM due_at - failed_at) / $1::integer BETWEEN 1 AND 1.2 FROM pgslots._batch_retry", 300<<attempt)
		c = claim(s.Exec("UPDATE pgslots._batch_retry SET due_at = now()"), "'c'")
		h.Equal(t, "retry", fmt.Sprint(c, c.Attempts), fmt.Sprintf("d retry: bad [%d]", attempt+1))
	}
	for range 5 {
		s.Exec("SELECT pgslots.batch_release($1)", c.ID)
		c = claim(s, "'c'")
		h.Equal(t, "attempt after a release", c.Attempts[0], 4)
	}
	h.Expect(s.Exec("SELECT pgslots.batch_fail($1)", c.ID), "1 0 1", counts)
	h.Expect(s, 1, "SELECT pgslots.batch_discard_ids('d', $1)", bad)

	s.Exec("SELECT pgslots.batch_release($1, '1 h')", claim(put(s, "d", 100, "u"), "'c'").ID)
	expectTakes(t, s)
}

func TestARegisteredConsumerMayStillWaitForASlot(t *testing.T) {
	t.Parallel()
	db, _ := queue(t, "")
	s := h.Connect(t, db.DSN).Exec("SELECT pgslots.batch_register('c'), pgslots.create_queue('q', 0)")
	db.WaitIn(s, "SELECT slot_acquire('q')")
}
