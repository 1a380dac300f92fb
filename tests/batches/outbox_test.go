package batches_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// eitherKind runs a test with "d" among the first few destinations, which every claim looks at, and then among those
// that claims learn of by notices.
func eitherKind(t *testing.T, rules, delivery string, test func(t *testing.T, db *h.DB, s *h.Session)) {
	t.Parallel()
	for name, earlier := range map[string]int{"polled": 0, "noticed": 10} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := h.NewDB(t)
			s := db.Admin.Exec("SELECT pgslots.batch_set_destination('other' || n) FROM generate_series(1, $1::integer) n", earlier)
			setRules(setRules(s, "d", "max_count => 1000, max_age => '0', urgent_priority => 100, retry_delay => '1 ms'"), "d", rules)
			// With no sweep, nothing makes up for a notice that is missing.
			h.Connect(t, db.DSN).Exec("SELECT pg_advisory_lock(pgslots._key('destination', 0, 0))")
			test(t, db, setDelivery(s, delivery))
		})
	}
}

func setDelivery(s *h.Session, rules string) *h.Session {
	return s.Exec(strings.TrimSuffix("SELECT pgslots.batch_set_delivery('d', "+rules, ", ") + ")")
}

func ack(s *h.Session, c claimed) *h.Session { return s.Exec("SELECT pgslots.batch_ack($1)", c.ID) }

func TestEachMessageHasItsOwnResult(t *testing.T) {
	eitherKind(t, "max_attempts => 1", "", func(t *testing.T, db *h.DB, s *h.Session) {
		c := claim(put(s, "d", 0, "done dead soon later back unnamed"), "'c'")
		const settle = "SELECT pgslots.batch_settle($1, $2, $3, $4, $5::text[]::interval[])"
		for _, bad := range []string{
			"'{999}', '{done}'", "'{1,1}', '{done,dead}'", "'{1}', '{fine}'", "'{1}', '{NULL}'", "'{1,2}', '{done}'", "NULL, NULL",
			"'{1}', '{retry}', NULL, '{-1 s}'",
		} {
			s.Fails("22023", "SELECT pgslots.batch_settle($1, "+bad+")", c.ID)
		}
		db.Connect(db.Role("stranger")).Fails("42501", "SELECT pgslots.batch_settle($1, '{1}', '{done}')", c.ID)
		s.Exec(settle, c.ID, c.MessageIDs[:5], strings.Fields("done dead retry retry release"),
			[]*string{nil, new("gone"), new("busy"), new("slow down"), nil}, []*string{nil, nil, new("50 ms"), new("1 h"), nil})
		s.Fails("55Q10", "SELECT pgslots.batch_settle($1, '{}', '{}')", c.ID)
		h.Expect(s, "dead 1 gone", "SELECT concat_ws(' ', payload, attempts, error) FROM pgslots.batch_dead_letters")

		c = claim(s, "'c'")
		h.Equal(t, "handed back", fmt.Sprint(c, c.Attempts), "d retry: back unnamed [1 1]")
		c = awaitClaim(t, ack(s, c), "'c'")
		h.Equal(t, "retried", fmt.Sprint(c, c.Attempts), "d retry: soon [2]")
		expectTakes(t, s.Exec("SELECT pgslots.batch_settle($1, $2, '{retry}', '{still busy}')", c.ID, c.MessageIDs))
		h.Expect(s, "1 2 t still busy", `SELECT concat_ws(' ', retrying, dead_letters, next_attempt_at > now() + '59 min', last_error)
			FROM pgslots.batch_status WHERE destination = 'd'`)
		h.Expect(db.Connect(db.Role("watcher")), true, "SELECT last_error IS NULL AND last_error_at IS NOT NULL FROM pgslots.batch_status WHERE destination = 'd'")
	})
}

func TestAFailureThatSpendsNoAttemptIsRetriedWithGrowingPausesUntilRetryFor(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_age => '0', max_attempts => 1, retry_delay => '1 min'")
	s.Fails("22023", "SELECT pgslots.batch_set_destination('d', retry_for => '0')")
	for _, outcome := range []string{"unknown", "unavailable"} {
		put(s, "d", 0, outcome)
		// Each step lets time pass, fails the message, and gives the pause in minutes before any is added at random.
		for _, step := range [][2]float64{{0, 1}, {4, 2}, {8, 4}, {23 * 60, 6}, {60, 0}} {
			s.Exec("UPDATE pgslots._batch_retry SET due_at = now(), failing_since = failing_since - $1 * interval '1 min'", step[0])
			c := claim(s, "'c'")
			s.Exec("SELECT pgslots.batch_settle($1, $2, ARRAY[$3], '{down}')", c.ID, c.MessageIDs, outcome)
			pause := h.Value[float64](s, "SELECT coalesce(extract(epoch FROM min(due_at - failed_at)) / 60, 0) FROM pgslots._batch_retry")
			h.Equal(t, fmt.Sprint("a pause of ", pause, " at ", step), pause >= step[1] && pause <= step[1]*1.25, true)
		}
		h.Expect(s, "down", "SELECT error FROM pgslots.batch_dead_letters WHERE payload = $1", outcome)
	}
	c := claim(s.Exec("SELECT pgslots.batch_replay('d')"), "'c'")
	h.Expect(s.Exec("SELECT pgslots.batch_settle($1, $2, '{unknown,unavailable}')", c.ID, c.MessageIDs), "2 0 0", counts)
}

func TestAHandlersShortDelayGrowsWhileItsMessageKeepsFailing(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_age => '0', retry_delay => '1 hour'")
	put(s, "d", 0, "a")
	for _, step := range []struct{ passed, delay, minutes int }{{0, 1, 1}, {2, 1, 1}, {10, 1, 3}, {60, 0, 5}, {0, 30, 30}} {
		s.Exec("UPDATE pgslots._batch_retry SET due_at = now(), failing_since = failing_since - $1 * interval '1 min'", step.passed)
		c := claim(s, "'c'")
		s.Exec("SELECT pgslots.batch_settle($1, $2, '{retry}', '{busy}', ARRAY[$3 * interval '1 min'])", c.ID, c.MessageIDs, step.delay)
		h.Expect(s, step.minutes, "SELECT (extract(epoch FROM due_at - failed_at) / 60)::integer FROM pgslots._batch_retry")
	}
}

func TestADelayedMessageWaitsForItsTimeAndThenForTheRules(t *testing.T) {
	eitherKind(t, "max_count => 2, max_age => '1 h'", "", func(t *testing.T, _ *h.DB, s *h.Session) {
		s.Exec("SELECT pgslots.batch_send('d', 'next year', 100, now() + '1 year'), pgslots.batch_send('d', 'past', not_before => now() - interval '1 h')")
		due := h.Value[time.Time](s, "SELECT now() + '300 ms' FROM pgslots.batch_send('d', 'soon', not_before => now() + '300 ms')")
		h.Equal(t, "batch", awaitClaim(t, s, "'c'").String(), "d count: past soon")
		h.Expect(s, true, "SELECT max(claimed_at) >= $1 FROM pgslots.batch_history", due)
		h.Expect(s, "1 1 t", "SELECT concat_ws(' ', backlog, delayed, oldest_age = '0') FROM pgslots.batch_status WHERE destination = 'd'")
		s.Fails("55006", "SELECT pgslots.batch_drop_destination('d')")
		s.Fails("22023", "SELECT pgslots.batch_send('d', 'x', not_before => 'infinity')")
	})
}

func TestADelayedMessageThatFallsDueWithinAClaimingTransactionIsNotPassedOver(t *testing.T) {
	eitherKind(t, "", "", func(t *testing.T, _ *h.DB, s *h.Session) {
		s.Exec("SELECT pgslots.batch_send('d', 'delayed', not_before => now() + '1 h')").Exec("BEGIN")
		expectTakes(t, put(s, "d", 0, "own"), "d age: own")
		take(s.Exec("UPDATE pgslots._batch_delayed SET not_before = now()"))
		expectTakes(t, s.Exec("COMMIT"), "d age: delayed")
	})
}

func TestASecondMessageWithAKeyIsDroppedWithinTheWindow(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_age => '0', max_bytes => 20")
	const send = "SELECT pgslots.batch_send($1, $2, dedup_key => $3) IS NOT NULL"
	h.Expect(s.Exec("BEGIN"), true, send, "d", "undone", "k")
	s.Exec("ROLLBACK").Fails("54Q01", send, "d", strings.Repeat("x", 21), "k")
	s.Fails("22023", send, "d", "x", "")

	first, second := h.Connect(t, db.DSN).Exec("BEGIN"), h.Connect(t, db.DSN)
	h.Expect(first, true, send, "d", "first", "k")
	sent := h.Go(func() bool { return h.Value[bool](second, send, "d", "second", "k") })
	h.AwaitValue(s, true, "SELECT pg_blocking_pids($1) <> '{}'", second.PID)
	first.Exec("COMMIT")
	h.Equal(t, "the concurrent one was sent", h.Receive(t, "the second send", sent), false)
	expectTakes(t, s, "d age: first")
	h.Expect(s, false, send, "d", "after delivery", "k")
	h.Expect(setRules(s, "e", "max_age => '1 h'"), true, send, "e", "elsewhere", "k")
	h.Expect(s, true, send, "d", "long key", strings.Repeat("k", 100_000))

	h.AwaitValue(setDelivery(s, "dedup_window => '1 ms'"), true, send, "d", "again", "k")
	expectTakes(t, s, "d age: long key again")
	h.Await(t, "keys kept", 1, func() int {
		return h.Value[int](s.Exec("UPDATE pgslots._batch_rotation SET audited_at = '-infinity'; SELECT pgslots.batch_sweep()"), "SELECT count(*) FROM pgslots._batch_key")
	})
}

func TestNothingPassesARetryInAnOrderedDestination(t *testing.T) {
	eitherKind(t, "max_count => 1, max_attempts => 2", "ordered => true", func(t *testing.T, db *h.DB, s *h.Session) {
		late := put(h.Connect(t, db.DSN).Exec("BEGIN"), "d", 0, "late")
		c := claim(put(put(s, "d", 0, "created updated"), "d", 100, "deleted"), "'c'")
		h.Equal(t, "first", c.String(), "d count: created")
		expectTakes(t, s)
		s.Exec("SELECT pgslots.batch_release($1, '200 ms')", c.ID)
		late.Exec("COMMIT")
		c = awaitClaim(t, s, "'c'")
		h.Equal(t, "after an outage", c.String(), "d retry: created")
		c = awaitClaim(t, s.Exec("SELECT pgslots.batch_fail($1)", c.ID), "'c'")
		h.Equal(t, "after a failure", c.String(), "d retry: created")
		c = claim(s.Exec("SELECT pgslots.batch_fail($1)", c.ID), "'c'")
		h.Equal(t, "after a dead letter", c.String(), "d count: late")
		expectTakes(t, s.Exec("SELECT pgslots.batch_replay('d')"))
		expectTakes(t, ack(s, c), "d count: created", "d count: updated", "d count: deleted")
	})
}

func TestOrderFollowsTheEnqueuesAndNotTheStartsOfTheirTransactions(t *testing.T) {
	eitherKind(t, "max_count => 4", "", func(t *testing.T, db *h.DB, s *h.Session) {
		slow := h.Connect(t, db.DSN).Exec("BEGIN; SELECT pg_current_xact_id()")
		put(s, "d", 0, "a")
		put(slow, "d", 5, "b").Exec("COMMIT")
		c := claim(put(setDelivery(s, "ordered => true"), "d", 0, "c d e"), "'c'")
		h.Equal(t, "with those from before the rule", c.String(), "d count: a b c d")
		c = awaitClaim(t, s.Exec("SELECT pgslots.batch_fail($1)", c.ID), "'c'")
		h.Equal(t, "first half", c.String(), "d retry: a b")
		c = awaitClaim(t, s.Exec("SELECT pgslots.batch_settle($1, $2, '{done,retry}')", c.ID, c.MessageIDs), "'c'")
		h.Equal(t, "its rest", c.String(), "d retry: b")
		c = awaitClaim(t, ack(s, c), "'c'")
		h.Equal(t, "second half", c.String(), "d retry: c d")
		expectTakes(t, ack(s, c), "d age: e")
		expectTakes(t, put(setRules(s, "d", "max_age => '1 h'"), "d", 0, "f"))
		expectTakes(t, put(s, "d", 100, "g"), "d priority: f g")
	})
}

func TestOrderHoldsWhenAProducerThatMissedTheRuleCommitsDuringAClaim(t *testing.T) {
	eitherKind(t, "", "", func(t *testing.T, db *h.DB, s *h.Session) {
		stale := h.Connect(t, db.DSN).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
		// Judging ends at a lock, which only its holder passes.
		put(setDelivery(s, "ordered => true"), "d", 0, "a").Exec(`ALTER FUNCTION pgslots._batch_judge RENAME TO judge;
			CREATE FUNCTION pgslots._batch_judge(look pgslots._batch_look) RETURNS pgslots._batch_look LANGUAGE plpgsql AS $$
			BEGIN look := pgslots.judge(look); PERFORM pg_advisory_xact_lock(1) WHERE (look.rules).name = 'd'; RETURN look; END $$;
			SELECT pg_advisory_lock(1)`)
		slow := h.Connect(t, db.DSN)
		first := h.Go(func() string { return take(slow) })
		h.AwaitValue(s, true, "SELECT pg_blocking_pids($1) <> '{}'", slow.PID)
		put(stale, "d", 0, "b").Exec("COMMIT")
		put(s, "d", 0, "c").Exec("SELECT pg_advisory_unlock(1)")
		h.Equal(t, "the claim that was under way", h.Receive(t, "the slow claim", first), "d age: a")
		expectTakes(t, s, "d age: b c")
	})
}

func TestMaxInFlightHoldsAcrossConsumers(t *testing.T) {
	eitherKind(t, "max_count => 1", "max_in_flight => 2", func(t *testing.T, db *h.DB, s *h.Session) {
		put(s, "d", 0, "1 2 3 4 5 6 7 8")
		var results []<-chan claimed
		for i := range 6 {
			consumer := h.Connect(t, db.DSN)
			results = append(results, h.Go(func() claimed { return claim(consumer, fmt.Sprintf("'c%d'", i)) }))
		}
		var held []claimed
		for _, result := range results {
			if c := h.Receive(t, "a claim", result); c.ID != 0 {
				held = append(held, c)
			}
		}
		// A claim gives up on a destination that another has for long.
		if len(held) == 1 {
			held = append(held, claim(s, "'spare'"))
		}
		h.Equal(t, "batches out", len(held), 2)
		expectTakes(t, s)
		h.Equal(t, "after one has ended", claim(ack(s, held[0]), "'c'").String(), "d count: 3")
		expectTakes(t, s)
		h.Equal(t, "with no bound", take(setDelivery(s, "max_in_flight => -1")), "d count: 4")
	})
}

func TestABoundHoldsAgainstAnotherClaimThatIsUnderWay(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"ordered => true", "max_in_flight => 1", "rate => 0.001"} {
		t.Run(rule, func(t *testing.T) {
			eitherKind(t, "max_count => 1", rule, func(t *testing.T, db *h.DB, s *h.Session) {
				// A claim that went on would wait for the other's rows.
				rival := h.Connect(t, db.DSN).Exec("SET lock_timeout = '1 s'")
				h.Equal(t, "uncommitted", claim(put(s, "d", 0, "a b").Exec("BEGIN"), "'c'").String(), "d count: a")
				h.Equal(t, "meanwhile", claim(rival, "'rival'").String(), "")

				// Judging ends at a lock, which only its holder passes.
				s.Exec("ROLLBACK").Exec(`ALTER FUNCTION pgslots._batch_judge RENAME TO judge;
					CREATE FUNCTION pgslots._batch_judge(look pgslots._batch_look) RETURNS pgslots._batch_look LANGUAGE plpgsql AS $$
					BEGIN look := pgslots.judge(look); PERFORM pg_advisory_xact_lock(1); RETURN look; END $$;
					SELECT pg_advisory_lock(1)`)
				overtaken := h.Go(func() string { return claim(rival.Exec("RESET lock_timeout"), "'rival'").String() })
				h.AwaitValue(s, true, "SELECT pg_blocking_pids($1) <> '{}'", rival.PID)
				h.Equal(t, "the quick claim", claim(s, "'c'").String(), "d count: a")
				s.Exec("SELECT pg_advisory_unlock(1)")
				h.Equal(t, "the slow claim", h.Receive(t, "the slow claim", overtaken), "")
			})
		})
	}
}

func TestARateSpacesTheBatches(t *testing.T) {
	eitherKind(t, "max_count => 5", "rate => 40", func(t *testing.T, _ *h.DB, s *h.Session) {
		put(s, "d", 0, strings.Repeat("x ", 30))
		for range 5 {
			ack(s, awaitClaim(t, s, "'c'"))
		}
		h.Expect(s, true, "SELECT max(claimed_at) - min(claimed_at) >= '500 ms' FROM pgslots.batch_history")
		h.Equal(t, "a second's worth", awaitClaim(t, setDelivery(s, "rate => 0.001"), "'c'").String(), "d count: x")
		expectTakes(t, s)
		h.Equal(t, "at a raised rate", awaitClaim(t, setDelivery(s, "rate => 1000"), "'other'").String(), "d age: x x x x")
		for _, bad := range []string{"rate => 0", "rate => 'NaN'", "max_in_flight => 0", "dedup_window => '0'"} {
			s.Fails("22023", "SELECT pgslots.batch_set_delivery('d', "+bad+")")
		}
	})
}

func TestPeekPauseResumeAndPurge(t *testing.T) {
	eitherKind(t, "max_count => 1, max_attempts => 2, retry_delay => '1 h'", "", func(t *testing.T, _ *h.DB, s *h.Session) {
		s.Exec("SELECT pgslots.batch_fail($1, 'no')", claim(put(s, "d", 0, "failed"), "'c'").ID)
		held := claim(put(s, "d", 0, "leased low"), "'c'")
		put(s, "d", 1, "high").Exec("SELECT pgslots.batch_send('d', 'delayed', not_before => now() + '1 h'), pgslots.batch_pause('d')")
		expectTakes(t, s)
		const peek = "SELECT coalesce(string_agg(concat_ws(' ', state, payload, error), ', '), '') FROM pgslots.batch_peek('d', $1)"
		h.Expect(s, "retrying failed no, new high, new low, delayed delayed", peek, 10)
		h.Expect(s, "retrying failed no, new high", peek, 2)
		h.Equal(t, "resumed", take(s.Exec("SELECT pgslots.batch_resume('d')")), "d count: high")
		h.Expect(s, 3, "SELECT pgslots.batch_purge('d')")
		h.Expect(s, "0 1 0", counts)
		h.Expect(s, 0, "SELECT count(*) FROM pgslots._batch_count_stranded()")
		expectTakes(t, put(s.Exec("SELECT pgslots.batch_release($1)", held.ID), "d", 0, "new"), "d retry: leased", "d count: new")
	})
}

func TestADestinationThatIsMadeAgainHasTheDefaults(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_bytes => 9, max_attempts => 9, retry_for => '9 s', max_backlog => 9")
	setDelivery(s, "ordered => true, max_in_flight => 9, rate => 9, dedup_window => '9 s'").Exec("SELECT pgslots.batch_pause('d')")
	setRules(setRules(s.Exec("SELECT pgslots.batch_drop_destination('d')"), "d", "max_count => 7"), "new", "max_count => 7")
	h.Expect(s, 1, "SELECT count(DISTINCT to_jsonb(d) - 'destination') FROM pgslots.batch_destinations d")
}

func TestAPatternServesDestinationsMadeLater(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_age => '0'")
	s.Exec("SELECT pgslots.batch_register('c', '{hook_*}')")
	for i := range 12 {
		put(setRules(s, fmt.Sprint("hook_", i), "max_age => '0'"), fmt.Sprint("hook_", i), 0, "x")
	}
	put(put(setRules(s, "hooks", "max_age => '0'"), "hooks", 0, "x"), "d", 0, "x")
	var served []string
	for c := claim(s, "'c', destinations => '{hook_*,!hook_2,!hook_10}'"); c.ID != 0; c = claim(ack(s, c), "'c', destinations => '{hook_*,!hook_2,!hook_10}'") {
		served = append(served, strings.TrimPrefix(c.Destination, "hook_"))
	}
	h.Equal(t, "served", strings.Join(served, " "), "0 1 3 4 5 6 7 8 9 11")
	h.Equal(t, "narrowed", claim(s, "'c', destinations => '{hook_10}'").String(), "hook_10 age: x")
	s.Fails("22023", "SELECT pgslots.batch_claim('c', destinations => '{d}')")
	h.Expect(s, 12, "SELECT sum(consumers_alive) FROM pgslots.batch_status")
	h.Equal(t, "a name with a star", claim(setRules(s, "h*", ""), "'literal', destinations => '{h*}'").String(), "")
}

func TestAGrantCanBeForSomeDestinationsOnly(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_age => '0'")
	group, member := db.Role("group"), db.Role("member")
	setRules(s, "hook.a", "max_age => '0'").Exec("GRANT " + group.Name + " TO " + member.Name)
	s.Exec("SELECT pgslots.batch_grant('hook.*', $1, action) FROM unnest('{produce,consume,manage}'::text[]) action", group.Name)
	m := db.Connect(member)
	put(s, "d", 0, "secret")
	refused := func() {
		t.Helper()
		for _, call := range []string{
			"enqueue('d', 'x')", "enqueue_many('d', '{x}')", "send('d', 'x')", "claim('c', destinations => '{d}')", "register('c', '{d}')",
			"peek('d')", "pause('d')", "resume('d')", "purge('d')", "replay('d')", "discard_ids('d', '{1}')", "grant('*', current_user, 'produce')",
		} {
			m.Fails("42501", "SELECT pgslots.batch_"+call)
		}
	}
	refused()
	expectTakes(t, put(m, "hook.a", 0, "mine"), "hook.a age: mine")

	s.Exec("ALTER ROLE " + group.Name + " RENAME TO " + group.Name + "_2")
	refused()
	h.Expect(s, group.Name+"_2", "SELECT min(role) FROM pgslots.batch_grants")
	s.Exec("ALTER ROLE " + group.Name + "_2 RENAME TO " + group.Name)

	s.Exec("SELECT pgslots.batch_revoke('hook.*', $1, action) FROM unnest('{produce,consume,manage}'::text[]) action", group.Name)
	refused()
	m.Fails("42501", "SELECT pgslots.batch_enqueue('hook.a', 'x')")
	s.Fails("42704", "SELECT pgslots.batch_revoke('hook.*', $1, 'produce')", group.Name)
	s.Fails("42704", "SELECT pgslots.batch_grant('hok.a', $1, 'produce')", group.Name)
	s.Fails("22023", "SELECT pgslots.batch_grant('d', $1, 'read')", group.Name)
}

func TestAThrottledMessageHoldsItsDestinationBack(t *testing.T) {
	eitherKind(t, "max_count => 1", "", func(t *testing.T, _ *h.DB, s *h.Session) {
		c := claim(put(s, "d", 0, "a b"), "'c'")
		s.Exec("SELECT pgslots.batch_settle($1, $2, '{throttled}', delays => '{300 ms}')", c.ID, c.MessageIDs)
		awaitClaim(t, put(s, "d", 100, "urgent"), "'c'")
		h.Expect(s, true, "SELECT max(claimed_at) - min(claimed_at) >= '300 ms' FROM pgslots.batch_history")
	})
}

func TestAnExpiredMessageIsADeadLetterWhereverItWaits(t *testing.T) {
	t.Parallel()
	for _, delivery := range []string{"ordered => false", "ordered => true"} {
		t.Run(delivery, func(t *testing.T) {
			eitherKind(t, "max_backlog => 2000", delivery, func(t *testing.T, _ *h.DB, s *h.Session) {
				const send = "SELECT pgslots.batch_send('d', $1, not_before => now() + $2::text::interval, expires_at => now() + $3::text::interval)"
				s.Fails("22023", send, "never due", "2 h", "1 h")
				c := claim(s.Exec(send, "failed", nil, "1 h"), "'c'")
				s.Exec("SELECT pgslots.batch_fail($1, 'busy')", c.ID).Exec(send, "delayed", "1 h", "2 h")
				s.Exec(`UPDATE pgslots._batch_retry SET due_at = now(), expires_at = now();
					UPDATE pgslots._batch_delayed SET not_before = now(), expires_at = now()`)
				c = claim(put(s.Exec(send, "stale", nil, "-1 s").Exec(send, "fresh", nil, "1 h"), "d", 0, "plain"), "'c'")
				h.Equal(t, "sent", fmt.Sprint(c.Payloads), "[fresh plain]")
				const dead = "SELECT string_agg(payload || ' ' || error, '; ' ORDER BY message_id) FROM pgslots.batch_dead_letters"
				h.Expect(ack(s, c), "failed expired, after: busy; delayed expired; stale expired", dead)
				expectTakes(t, s.Exec("SELECT pgslots.batch_replay('d')"))
				h.Expect(s, "0 0 3", counts)
				h.Expect(s, 0, "SELECT sum(messages) FROM pgslots._batch_tally")
			})
		})
	}
}

const sendExpiring = "SELECT pgslots.batch_send('d', $1, expires_at => now() + '1 h')"

func TestAnExpiringMessageWaitsForNoBatchInAnOrderedLine(t *testing.T) {
	eitherKind(t, "max_age => '2 h'", "ordered => true", func(t *testing.T, _ *h.DB, s *h.Session) {
		c := claim(put(s, "d", 0, "plain").Exec(sendExpiring, "code"), "'c'")
		h.Equal(t, "sent", fmt.Sprint(c.Payloads, c.Reason), "[plain code]expiry")
	})
}

func TestExpiringMessagesStarveNoOthers(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 1")
	put(s, "d", 0, "x y").Exec(sendExpiring, "a").Exec(sendExpiring, "b").Exec(sendExpiring, "c")
	expectTakes(t, s, "d expiry: a", "d count: x", "d expiry: b", "d count: y", "d expiry: c")
}

func TestAnExpiringMessageKeepsItsPriority(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 2")
	s.Exec(sendExpiring, "a").Exec(sendExpiring, "b").Exec("SELECT pgslots.batch_send('d', 'code', 100, expires_at => now() + '1 h')")
	expectTakes(t, s, "d expiry: a code", "d expiry: b")
}

func TestNoMessageHoldsUpItsLineBeyondItsExpiry(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "retry_delay => '1 h'")
	s.Exec("SELECT pgslots.batch_set_delivery('d', ordered => true)")
	for _, ending := range []string{"batch_fail(id)", "batch_release(id, '1 h')",
		"batch_settle(id, ids, '{retry}', delays => '{1 h}')", "batch_settle(id, ids, '{release}', delays => '{1 h}')"} {
		c := claim(s.Exec(sendExpiring, "code"), "'c'")
		s.Exec("UPDATE pgslots._batch_retry SET expires_at = now() + '50 ms'")
		s.Exec("SELECT pgslots."+ending+" FROM (SELECT $1::bigint, $2::bigint[]) held (id, ids)", c.ID, c.MessageIDs)
		c = awaitClaim(t, put(s, "d", 100, "next"), "'c'")
		h.Equal(t, ending, fmt.Sprint(c.Payloads), "[next]")
		ack(s, c)
	}
}

// A claim that buried them all could outlast its statement_timeout, and then so would every later one.
func TestAClaimBuriesABoundedNumberOfExpiredMessages(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	s.Exec("CREATE OR REPLACE FUNCTION pgslots._batch_most_withdrawn() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 3")
	s.Exec("SELECT pgslots.batch_send('d', 'stale', expires_at => now()) FROM generate_series(1, 4)").Exec(sendExpiring, "fresh")
	h.Equal(t, "the first claim", claim(s, "'c'").ID, 0)
	h.Expect(s, "2 0 3", counts)
	expectTakes(t, s, "d expiry: fresh")
}
