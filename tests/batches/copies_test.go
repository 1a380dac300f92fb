package batches_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/schema"
)

func migrate(t *testing.T, dsn string) {
	_, err := schema.Migrate(t.Context(), h.Config(t, dsn))
	h.Check(t, err)
}

// ownQueue is a server with the destination "d", which releases at once.
func ownQueue(t *testing.T) (*localpg.Cluster, *h.Session) {
	server := h.Cluster(t)
	migrate(t, server.DSN())
	return server, setRules(h.Connect(t, server.DSN()), "d", "max_count => 1000, max_age => '0', max_attempts => 1")
}

func spendTransactionIDs(s *h.Session, count int) *h.Session {
	return s.Exec(fmt.Sprintf("DO $$ BEGIN FOR i IN 1 .. %d LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$", count))
}

func sweepDownTo(t *testing.T, s *h.Session, rows int) {
	t.Helper()
	h.Await(t, "rows stored", rows, func() int {
		return h.Value[int](s.Exec("SELECT pgslots.batch_sweep()"), "SELECT count(*) FROM pgslots._batch_message")
	})
}

// moveOn takes a server's transaction ids and sequences past those of its clone, and leaves a message in each state.
func moveOn(t *testing.T, s *h.Session) {
	setRules(spendTransactionIDs(s, 2000), "later", "")
	s.Exec("SELECT pgslots.batch_fail($1, 'bad')", claim(put(s, "d", 0, "dead"), "'c'").ID)
	expectTakes(t, put(s, "d", 0, "done"), "d age: done")
	claim(put(s.Exec("SELECT pgslots.batch_register('holder')"), "d", 0, "leased"), "'holder'")
	put(s, "d", 0, "waiting")
}

// expectToCarryOn checks a copy of what moveOn left.
func expectToCarryOn(t *testing.T, copied *h.Session) {
	t.Helper()
	put(copied.Exec("SELECT pgslots.batch_register('newcomer')"), "d", 0, "new1 new2")
	// The copy's transaction ids pass the cursor before anyone claims.
	put(spendTransactionIDs(copied, 3000), "d", 0, "new3")
	h.Expect(copied, "4 1 1", counts)
	c := claim(copied, "'c'")
	h.Equal(t, "batch", c.String(), "d retry: leased waiting new1 new2 new3")
	h.Equal(t, "ids go on rising", c.MessageIDs[2] > c.MessageIDs[1] && c.ID > 3, true)
	h.Expect(copied.Exec("SELECT pgslots.batch_fail($1, 'bad', $2)", c.ID, c.MessageIDs), "0 0 6", counts)
	expectTakes(t, put(setRules(copied, "newest", "max_age => '0'"), "newest", 0, "a"), "newest age: a")
}

func TestABlueGreenUpgradeLosesNothing(t *testing.T) {
	t.Parallel()
	blue, s := ownQueue(t)
	green := h.Connect(t, h.LogicalClone(t, blue).DSN())
	moveOn(t, s)
	h.EndSubscription(s, green)
	expectToCarryOn(t, green)
}

func TestAnUpgradedCloneOfTheReleaseSendsNothingTwice(t *testing.T) {
	t.Parallel()
	blue := h.Cluster(t)
	h.Psql(t, blue.DSN(), h.ReleasedScripts(t)[2])
	s := setRules(h.Connect(t, blue.DSN()), "d", "max_count => 1000, max_age => '0', max_attempts => 1")
	clone := h.LogicalClone(t, blue)
	migrate(t, clone.DSN())
	green := h.Connect(t, clone.DSN())
	moveOn(t, s)
	h.EndSubscription(s, green)
	h.Expect(green, 0, "SELECT count(*) FROM pgslots._batch_count_stranded()")
	expectToCarryOn(t, green)
	expectTakes(t, green.Exec("SELECT pgslots.batch_sweep(); UPDATE pgslots._batch_rotation SET audited_at = '-infinity'; SELECT pgslots.batch_sweep()"))
}

func TestANewSubscriberCarriesOn(t *testing.T) {
	t.Parallel()
	publisher, s := ownQueue(t)
	target := h.Cluster(t)
	migrate(t, target.DSN())
	subscriber := h.Connect(t, target.DSN()).Exec("ALTER SYSTEM SET wal_retrieve_retry_interval = '20ms'").Exec("SELECT pg_reload_conf()")
	subscriber.Exec("CREATE ROLE reports")
	s.Exec("CREATE PUBLICATION green FOR ALL TABLES WITH (publish_via_partition_root)")
	subscriber.Exec("CREATE SUBSCRIPTION green CONNECTION '" + publisher.DSN() + "' PUBLICATION green")
	h.AwaitValue(subscriber, 0, "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')")
	// Such a publication would leave a partition's TRUNCATE out.
	expectTakes(t, put(setRules(s, "later", "max_age => '0'"), "later", 0, "gone"), "later age: gone")
	s.Exec("SELECT setval('pgslots._batch_segment', 1)")
	sweepDownTo(t, s, 0)
	moveOn(t, s)
	s.Exec("CREATE ROLE reports; SELECT pgslots.set_role_limit('reports', 0)")
	h.EndSubscription(s, subscriber)
	migrate(t, target.DSN())
	h.Expect(subscriber.Exec("SET ROLE reports"), false, "SELECT slot_try_acquire()")
	subscriber.Exec("RESET ROLE")
	expectToCarryOn(t, subscriber)
}

// Such a server has compared its sequences with the rows already, as has one that traffic is switched back to.
func TestIDsGoOnAtASubscriberThatWasTriedOutBeforeTheCutover(t *testing.T) {
	t.Parallel()
	publisher, s := ownQueue(t)
	put(setDelivery(s, "ordered => true"), "d", 0, "a b c")
	s.Exec("SELECT pgslots.create_queue('kept', 1), pgslots.create_queue('dropped', 1), pgslots.drop_queue('dropped')")
	target := h.Cluster(t)
	migrate(t, target.DSN())
	subscriber := h.Connect(t, target.DSN()).Exec("ALTER SYSTEM SET wal_retrieve_retry_interval = '20ms'").Exec("SELECT pg_reload_conf()")
	put(setRules(subscriber.Exec("BEGIN"), "trial", ""), "trial", 0, "x").Exec("ROLLBACK")
	s.Exec("CREATE PUBLICATION green FOR ALL TABLES")
	subscriber.Exec("CREATE SUBSCRIPTION green CONNECTION '" + publisher.DSN() + "' PUBLICATION green")
	setRules(setRules(s, "second", ""), "third", "")
	h.EndSubscription(s, subscriber)
	migrate(t, target.DSN())

	expectTakes(t, put(subscriber, "d", 0, "d"), "d age: a b c d")
	h.Expect(setRules(subscriber, "fourth", ""), 4, "SELECT count(*) FROM pgslots.batch_destinations")
	h.Expect(subscriber.Exec("SELECT pgslots.create_queue('next', 1)"), "1 kept, 3 next",
		"SELECT string_agg(id || ' ' || name, ', ' ORDER BY id) FROM pgslots._queue")
}

func TestADataOnlyRestoreIntoAnOlderSnapshotLosesNothing(t *testing.T) {
	t.Parallel()
	server, s := ownQueue(t)
	// A copy of the disk, which is started as it is and so keeps its timeline.
	snapshot, err := localpg.New(server.Binaries)
	h.Check(t, err)
	t.Cleanup(func() { h.Check(t, snapshot.Close()) })
	snapshot.Password = server.Password
	h.Check(t, snapshot.Tool(t.Context(), "pg_basebackup", "--dbname", server.DSN(), "--pgdata", snapshot.Data, "--checkpoint=fast", "--no-sync"))
	h.Check(t, snapshot.Start(t.Context()))
	moveOn(t, s)
	clone := h.Connect(t, snapshot.DSN()).Exec("TRUNCATE pgslots._batch_destination")
	h.Psql(t, snapshot.DSN(), h.Succeed(t, h.Tool(t, "pg_dump", "--data-only", "--table=pgslots._batch_*", server.DSN())).Stdout)
	expectToCarryOn(t, clone)
}

func TestATransactionPreparedBeforeARestartIsDelivered(t *testing.T) {
	t.Parallel()
	server, s := ownQueue(t)
	put(put(s.Exec("BEGIN"), "d", 0, "prepared").Exec("PREPARE TRANSACTION 'p'"), "d", 0, "before")
	h.Check(t, server.Stop(t.Context()))
	h.Check(t, server.Start(t.Context()))
	s = h.Connect(t, server.DSN())
	expectTakes(t, put(s, "d", 0, "after"), "d age: before after")
	expectTakes(t, s.Exec("COMMIT PREPARED 'p'"), "d age: prepared")
	h.Expect(s, 4, "SELECT pgslots.batch_enqueue('d', 'a restart skips no ids')")
}

func TestTheSweepKeepsAndSendsWhatACursorSkipped(t *testing.T) {
	t.Parallel()
	db, s := queue(t, "")
	skip := func(payload string) {
		expectTakes(t, put(s, "d", 100, "first"), "d priority: first")
		expectTakes(t, put(s, "d", 100, payload).Exec("UPDATE pgslots._batch_cursor SET after_id = after_id + 1, after_xid = txid_current() WHERE priority = 100"))
	}
	s.Exec("INSERT INTO pgslots._batch_rotation (rotated_at, moved_bytes, audited_at) VALUES (now(), 0, 'infinity')")
	skip("skipped")
	fillAndDrain(t, s)
	doctor := func() string { return h.Run(t, h.CLI(t, nil, "doctor", "--dsn", db.DSN)).Stdout }
	h.Contains(t, doctor(), "fault    stranded_messages", `1 messages of destination "d"`)
	h.Await(t, "megabytes stored", 0, func() int { return h.Value[int](s.Exec("SELECT pgslots.batch_sweep()"), megabytesStored) })
	expectTakes(t, s, "d retry: skipped")
	h.Equal(t, "still reported", strings.Contains(doctor(), "passed over"), false)

	// With no truncate in sight.
	skip("too")
	expectTakes(t, s.Exec("UPDATE pgslots._batch_rotation SET audited_at = '-infinity'; SELECT pgslots.batch_sweep()"), "d retry: too")
}

func TestADumpOnAStandbySurvivesReclaiming(t *testing.T) {
	t.Parallel()
	primary, s := ownQueue(t)
	standby := h.Standby(t, primary)
	replica := h.Connect(t, standby.DSN()).Exec("ALTER SYSTEM SET max_standby_streaming_delay = 0").Exec("SELECT pg_reload_conf()")
	awaitReplay := func() {
		h.AwaitValue(replica, true, "SELECT pg_last_wal_replay_lsn() >= $1::text::pg_lsn", h.Value[string](s, "SELECT pg_current_wal_lsn()::text"))
	}
	fillAndDrain(t, s)
	put(setRules(s, "d", "max_age => '1 h'"), "d", 0, "waiting")
	awaitReplay()

	// pg_dump stops at the pipe, with its tables locked.
	output, input, err := os.Pipe()
	h.Check(t, err)
	dump := h.Tool(t, "pg_dump", standby.DSN())
	dump.Stdout, dump.Stderr = input, os.Stderr
	h.Check(t, dump.Start())
	h.Check(t, input.Close())
	// Its first output shows that it is done with the catalog, whose vacuum would cancel it.
	_, err = output.Read(make([]byte, 1))
	h.Check(t, err)
	h.Expect(replica, true, "SELECT count(*) > 0 FROM pg_locks WHERE relation = 'pgslots._batch_message_0'::regclass")
	sweepDownTo(t, s, 1)
	h.AwaitValue(s, true, "SELECT count(backend_xmin) > 0 FROM pg_stat_replication")
	s.Exec("VACUUM")
	awaitReplay()

	dumped, err := io.ReadAll(output)
	h.Check(t, errors.Join(err, dump.Wait(), output.Close()))
	h.Contains(t, string(dumped), "\twaiting\n")
	expectTakes(t, setRules(s, "d", "max_age => '0'"), "d age: waiting")
}
