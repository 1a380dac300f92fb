package govern_test

import (
	"fmt"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/govern"
)

const step = "BEGIN; SET LOCAL synchronous_commit = on; SELECT slot_acquire('backfill'); INSERT INTO filled VALUES (1); COMMIT"

// newPrimary has the queue "backfill", with one slot.
func newPrimary(t *testing.T, settings ...string) (*localpg.Cluster, *h.Session) {
	primary := h.Cluster(t, settings...)
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", primary.DSN()))
	return primary, h.Connect(t, primary.DSN()).Exec("SELECT pgslots.create_queue('backfill', 1); CREATE TABLE filled (n integer)")
}

func awaitStandbys(admin *h.Session, count int) {
	h.AwaitValue(admin, count, "SELECT count(replay_lsn) FROM pg_stat_replication")
}

// awaitLags lets the governor read the lag that many times, and returns the lag that it then reports.
func (g *governor) awaitLags(admin *h.Session, count int) (seconds float64) {
	const lastReading = `SELECT coalesce(max(query_start), 'epoch') FROM pg_stat_activity
		WHERE application_name = 'pgslots govern' AND query LIKE '%wal_%' AND state = 'idle'`
	seen := map[int64]bool{0: true}
	h.Await(g.t, "readings of the lag", true, func() bool {
		seen[h.Value[time.Time](admin, lastReading).UnixMicro()] = true
		families, err := g.metrics.Gather()
		h.Check(g.t, err)
		for _, family := range families {
			if family.GetName() == "pgslots_governor_signal" {
				seconds = family.GetMetric()[0].GetGauge().GetValue()
				return len(seen) > count+1
			}
		}
		return false
	})
	return seconds
}

func TestABackfillStopsForAPausedStandbyResumesAndSurvivesAFailover(t *testing.T) {
	t.Parallel()
	primary, admin := newPrimary(t)
	standby := h.Standby(t, primary)
	replica := h.Connect(t, standby.DSN())
	awaitStandbys(admin, 1)
	a, b := h.Config(t, primary.DSN()), h.Config(t, standby.DSN())
	both := fmt.Sprintf("host=%s,%s port=%d,%d user=%s password=%s dbname=%s target_session_attrs=read-write", a.Host, b.Host, a.Port, b.Port, a.User, a.Password, a.Database)
	g := start(t, both, govern.Config{Queue: "backfill", Floor: new(0), ReplicaLag: 300 * time.Millisecond})
	g.awaitLog("governing")

	replica.Exec("SELECT pg_wal_replay_pause()")
	h.AwaitValue(replica, "paused", "SELECT pg_get_wal_replay_pause_state()")
	admin.Exec(step)
	awaitLimit(admin, 0)
	stopped := h.Connect(t, primary.DSN()).Start(step)
	h.AwaitValue(admin, 1, "SELECT waiting FROM pgslots.queues")
	replica.Exec("SELECT pg_wal_replay_resume()")
	h.Check(t, h.Receive(t, "the backfill resuming", stopped))
	g.awaitLog("replica_lag is")

	onStandby := start(t, standby.DSN(), govern.Config{Queue: "backfill", ReplicaLag: time.Hour})
	h.Check(t, primary.Stop(t.Context()))
	onStandby.awaitLog("does not stream from its primary")
	onStandby.stop()
	h.Check(t, standby.Tool(t.Context(), "pg_ctl", "promote", "--pgdata", standby.Data))
	awaitLimit(replica, 0)
	g.awaitLog("no standby is connected")
	// The promoted server is not missed as a standby of its own.
	h.Standby(t, standby)
	awaitLimit(replica, 1)
}

func TestAStandbyThatDropsOffStopsTheBackfillUntilItIsBackOrGivenUp(t *testing.T) {
	t.Parallel()
	primary, admin := newPrimary(t)
	h.Standby(t, primary)
	standby := h.Standby(t, primary)
	awaitStandbys(admin, 2)
	config := govern.Config{Queue: "backfill", Floor: new(0), ReplicaLag: time.Hour}
	g := start(t, primary.DSN(), config)
	g.awaitLags(admin, 2)

	h.Check(t, standby.Stop(t.Context()))
	awaitLimit(admin, 0)
	g.awaitLog("has dropped off; bring it back, or if it is gone for good, restart the governor")
	h.Check(t, standby.Start(t.Context()))
	awaitLimit(admin, 1)

	// A slot tells even a governor that never saw the standby.
	admin.Exec("SELECT pg_create_physical_replication_slot('second')")
	h.Connect(t, standby.DSN()).Exec("ALTER SYSTEM SET primary_slot_name = 'second'").Exec("SELECT pg_reload_conf()")
	h.AwaitValue(admin, true, "SELECT active AND restart_lsn IS NOT NULL FROM pg_replication_slots")
	g.stop()
	h.Check(t, standby.Stop(t.Context()))
	g = start(t, primary.DSN(), config)
	g.awaitLog("SELECT pg_drop_replication_slot('second')")
	awaitLimit(admin, 0)
	admin.Exec("SELECT pg_drop_replication_slot('second')")
	awaitLimit(admin, 1)
}

func TestALogThatIsFlushedToAPageBoundaryHasLagOnlyIfAStandbyIsBehind(t *testing.T) {
	t.Parallel()
	primary, admin := newPrimary(t, "wal_writer_delay=10ms", "autovacuum=off")
	replica := h.Connect(t, h.Standby(t, primary).DSN())
	awaitStandbys(admin, 1)
	g := start(t, primary.DSN(), govern.Config{Queue: "backfill", Floor: new(0), ReplicaLag: time.Hour})
	g.awaitLags(admin, 1)

	// The WAL writer flushes the full pages of a change that is not committed, and so ends in the middle of a record.
	writer := h.Connect(t, primary.DSN()).Exec("BEGIN")
	const inMidRecord = `SELECT (pg_current_wal_flush_lsn() - '0/0') % 8192 = 0 AND flush_lsn = pg_current_wal_flush_lsn() AND replay_lsn < flush_lsn
		FROM pg_stat_replication`
	// Every 15 seconds the server logs the running transactions, which completes the record. The try is then repeated.
	readInMidRecord := func() (lag float64) {
		for stayed := false; !stayed; {
			writer.Exec("SELECT pg_logical_emit_message(true, '', repeat('x', 100000))")
			g.awaitLags(admin, 3)
			stayed = h.Value[bool](admin, inMidRecord)
			lag = g.awaitLags(admin, 3)
			stayed = stayed && h.Value[bool](admin, inMidRecord)
		}
		return lag
	}
	h.Equal(t, "the lag of a standby that has replayed every whole record", readInMidRecord(), 0)

	replica.Exec("SELECT pg_wal_replay_pause()")
	h.AwaitValue(replica, "paused", "SELECT pg_get_wal_replay_pause_state()")
	readInMidRecord()
	h.Equal(t, "lag seen for a paused standby", readInMidRecord() > 0, true)
}
