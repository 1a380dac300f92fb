package batches_test

import (
	"errors"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

const megabytesStored = "SELECT (pg_table_size('pgslots._batch_message_0') + pg_table_size('pgslots._batch_message_1')) / 1000000"

func fillAndDrain(t *testing.T, s *h.Session) {
	s.Exec("SELECT pgslots.batch_enqueue_many('d', array_fill(repeat('x', 200), '{10000}'))")
	// No sweep comes between these claims, however long they take.
	sweeper := h.Connect(t, s.Conn.Config().ConnString()).Exec("BEGIN; SELECT pg_advisory_xact_lock(pgslots._key('destination', 0, 0))")
	defer func() { sweeper.Exec("COMMIT") }()
	for range 10 {
		h.Contains(t, take(s), "d count")
	}
	h.Equal(t, "stored", h.Value[int](s, megabytesStored) >= 2, true)
}

func TestClaimsAloneReclaimSpaceAroundASlowDestination(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "")
	put(setRules(s, "slow", "max_age => '1 day'"), "slow", 0, "straggler")
	late := put(h.Connect(t, db.DSN).Exec("BEGIN"), "slow", 0, "late")
	for round := range 2 {
		fillAndDrain(t, s)
		if round == 0 {
			for range 5 {
				s.Exec("SELECT pgslots.batch_sweep()")
			}
			late.Exec("COMMIT")
		}
		h.Await(t, "megabytes stored", 0, func() int { expectTakes(t, s); return h.Value[int](s, megabytesStored) })
	}
	expectTakes(t, setRules(s, "slow", "max_age => '0'"), "slow age: straggler late")
}

func TestSpaceReturnsOnceMessagesThatWereMovedHaveGone(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "max_count => 4000")
	s.Exec("SELECT pgslots.batch_enqueue_many('d', array_fill(repeat('x', 400), '{15000}'))")
	for range 3 {
		h.Contains(t, take(s), "d count")
	}
	h.Await(t, "the first segment's size", 0, func() int {
		return h.Value[int](s.Exec("SELECT pgslots.batch_sweep()"), "SELECT pg_relation_size('pgslots._batch_message_0')")
	})
	h.Contains(t, take(setRules(s, "d", "max_age => '0'")), "d age")
	awaitSpace(t, s)
}

func TestSpaceReturnsWhenEverySweepFallsToAClaimThatFindsABatch(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	fillAndDrain(t, s)
	const sweptAgo = "SELECT setval('pgslots._batch_swept_at', (extract(epoch FROM clock_timestamp()) * 1000)::bigint - $1)"
	h.Await(t, "megabytes stored", 0, func() int {
		h.Contains(t, take(put(s.Exec(sweptAgo, 2000), "d", 100, "x")), "x")
		expectTakes(t, s.Exec(sweptAgo, 501))
		return h.Value[int](s, megabytesStored)
	})
}

func TestAClaimThatHandsOutABatchKeepsNoExclusiveLock(t *testing.T) {
	t.Parallel()
	_, s := queue(t, "")
	fillAndDrain(t, s)
	const sweepIsDue, rows = "SELECT setval('pgslots._batch_swept_at', 1)", "SELECT count(*) FROM pgslots._batch_message_0"
	// This consumer polls, and then works, in one transaction.
	round := func() {
		for range 2 {
			h.Equal(t, "a poll", claim(s.Exec(sweepIsDue), "'c'").ID, 0)
		}
		c := claim(put(s.Exec(sweepIsDue), "d", 100, "x"), "'c'")
		h.Expect(s, 0, "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND locktype = 'relation'")
		ack(s, c).Exec("COMMIT AND CHAIN")
	}
	s.Exec("BEGIN")
	for range 3 {
		round()
	}
	h.Expect(s, true, "SELECT drained_at IS NOT NULL FROM pgslots._batch_rotation")
	s.Exec("UPDATE pgslots._batch_rotation SET drained_at = drained_at - interval '2 min'")
	h.Await(t, "rows stored", 0, func() int { round(); return h.Value[int](s, rows) })
}

func TestReclaimingGivesWayAndKeepsWhatIsNeeded(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "")
	held := claim(put(s, "d", 100, "leased"), "'holder', '1 h'")
	// A lease keeps its segment only for its first five seconds, and filling can take longer.
	s.Exec("UPDATE pgslots._batch_history SET claimed_at = now() + interval '1 hour' WHERE batch_id = $1", held.ID)
	fillAndDrain(t, s)
	stillStored := func(why string) {
		t.Helper()
		for range 5 {
			s.Exec("SELECT pgslots.batch_sweep()")
		}
		h.Equal(t, "stored while "+why, h.Value[int](s, megabytesStored) >= 2, true)
	}
	stillStored("a batch is leased")
	dump := h.Connect(t, db.DSN).Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	s.Exec("SELECT pgslots.batch_release($1)", held.ID)
	stillStored("a dump may be about to lock")
	dump.Exec("LOCK pgslots._batch_message IN ACCESS SHARE MODE")
	s.Exec("UPDATE pgslots._batch_rotation SET drained_at = drained_at - interval '2 min'")
	stillStored("a dump reads")

	dump.Exec("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	h.Await(t, "megabytes stored", 0, func() int {
		s.Exec("UPDATE pgslots._batch_rotation SET drained_at = drained_at - interval '2 min'; SELECT pgslots.batch_sweep()")
		return h.Value[int](s, megabytesStored)
	})
	expectTakes(t, s, "d retry: leased")
}

func TestHandingBackUnderASnapshotOlderThanATruncateLosesNothing(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 1")
	put(s, "d", 0, "moved").Exec("SELECT setval('pgslots._batch_segment', 1)").Exec("BEGIN; SELECT pgslots.batch_sweep()")
	holder := h.Connect(t, db.DSN)
	held := claim(holder, "'holder'")
	holder.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	s.Exec("COMMIT")
	h.Await(t, "the old segment's size", 0, func() int {
		s.Exec("UPDATE pgslots._batch_rotation SET drained_at = drained_at - interval '2 min'; SELECT pgslots.batch_sweep()")
		return h.Value[int](s, "SELECT pg_relation_size('pgslots._batch_message_0')")
	})
	holder.Fails("40001", "SELECT pgslots.batch_release($1)", held.ID)
	holder.Exec("ROLLBACK").Exec("SELECT pgslots.batch_release($1)", held.ID)
	expectTakes(t, s, "d retry: moved")
}

func TestMessagesSurviveADumpIntoANewServer(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "max_count => 2, max_attempts => 1")
	// The new server's transaction ids are far behind these.
	s.Exec("DO $$ BEGIN FOR i IN 1 .. 2000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
	late := put(h.Connect(t, db.DSN).Exec("BEGIN"), "d", 0, "late")
	expectTakes(t, put(s, "d", 0, "done1 done2"), "d count: done1 done2")
	s.Exec("SELECT pgslots.batch_fail($1, 'bad')", claim(put(s, "d", 100, "dead"), "'c'").ID)
	claim(put(s.Exec("SELECT pgslots.batch_register('holder')"), "d", 0, "leased1 leased2 pending1 pending2"), "'holder'")
	late.Exec("COMMIT")
	_, err := schema.Uninstall(t.Context(), h.Config(t, db.DSN), false)
	h.Equal(t, "uninstall refuses", errors.Is(err, schema.ErrInUse), true)

	dsn := h.Cluster(t).DSN()
	h.Psql(t, dsn, h.Succeed(t, h.Tool(t, "pg_dump", "--no-owner", db.DSN)).Stdout)
	restored := h.Connect(t, dsn)
	h.Expect(restored, "3 2 1", counts)
	expectTakes(t, put(restored, "d", 0, "new1 new2 new3"),
		"d retry: leased1 leased2", "d count: late pending1", "d count: pending2 new1", "d count: new2 new3")
	expectTakes(t, restored.Exec("SELECT pgslots.batch_replay('d')"), "d retry: dead")
	h.Equal(t, "the source is untouched", strings.HasPrefix(h.Value[string](s, counts), "3 2"), true)
}
