package slots_test

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
)

// block starts statements, and returns once they wait for a lock.
func block(db *h.DB, s *h.Session, sql string) <-chan error {
	db.T.Helper()
	result := s.Start(sql)
	h.AwaitValue(db.Admin, true, "SELECT pg_blocking_pids($1) || pg_safe_snapshot_blocking_pids($1) <> '{}'", s.PID)
	return result
}

func finish(t h.T, results ...<-chan error) {
	t.Helper()
	for _, result := range results {
		h.Check(t, h.Receive(t, "a blocked statement", result))
	}
}

func TestAWaiterThatHasReadASharedCatalogLocksNobodyOut(t *testing.T) {
	t.Parallel()
	db := h.NewDBOn(t, h.OwnServer(t))
	role := db.LimitedRole(1)
	holder, vacuum := db.Hold(role), h.Connect(t, db.DSN)
	first := db.Wait(role)
	reader := db.WaitIn(db.Connect(role), "BEGIN; SELECT count(*) FROM pg_roles; SELECT slot_acquire()")
	finish(t, block(db, vacuum, "VACUUM FULL pg_authid"), holder.Start("SELECT count(*) FROM pg_roles"))
	h.Contains(t, reader.Refused("25Q01").Message, "pg_authid")
	holder.Exec("COMMIT")
	first.Admitted()
}

func TestAnIndexBuildBetweenAHolderAndTheLineEnds(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("CREATE TABLE items (n integer); ALTER TABLE items OWNER TO " + role.Name)
	holder := db.Hold(role)
	plain := []h.Waiter{db.Wait(role), db.Wait(role), db.Wait(role)}
	// This one's transaction ends by itself, so it need not be refused.
	sliced := db.WaitInSlices(db.Connect(role), begin, h.NextSlice, "slot_wait()")
	finish(t, block(db, h.Connect(t, db.DSN), "CREATE INDEX CONCURRENTLY ON items (n)"), holder.Start("ALTER TABLE items ADD m integer"))
	for _, w := range plain {
		w.Refused("40P01")
	}
	holder.Exec("COMMIT")
	sliced.Admitted()
}

func TestAWaiterThatADeferrableHolderWaitsForIsRefused(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	reader, head := db.Connect(role).Exec("SELECT pgslots.slot_hold()"), db.Wait(role)
	writer := db.WaitIn(db.Connect(role), "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT slot_acquire()")
	finish(t, reader.Start("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE; SELECT 1"))
	h.Contains(t, writer.Refused("40P01").Hint, "slot_reserve")
	db.StaysAtHead(head, 0)
}

func TestACycleThroughTwoQueuesOrALaneEnds(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	left, right := db.LimitedRole(1), db.LimitedRole(1)
	leftHolder, rightHolder := db.Hold(left), db.Hold(right)
	lane := db.Connect(right).Exec("BEGIN").Exec("SELECT pgslots.slot_share($1)", rightHolder.PID)
	leftWaiter := db.WaitIn(db.Connect(left), "BEGIN; SELECT pg_advisory_xact_lock(1); SELECT slot_acquire()")
	rightWaiter := db.WaitIn(db.Connect(right), "BEGIN; SELECT pg_advisory_xact_lock(2); SELECT slot_acquire()")

	// One queue's holder may wait for another's waiter, which will have its turn.
	block(db, leftHolder, "SELECT pg_advisory_xact_lock(2)")
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots._blocking_waiters()")
	lane.Start("SELECT pg_advisory_xact_lock(1)")
	h.Await(t, "a refusal", true, func() bool { return len(leftWaiter.Result)+len(rightWaiter.Result) > 0 })
}

func TestAWaiterMayHoldLocksUntilSomeoneHasWaitedForThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(0)
	db.Admin.Exec("CREATE TABLE ledger AS SELECT 1 AS n; GRANT ALL ON ledger TO PUBLIC")
	writer := db.WaitIn(db.Connect(role), "BEGIN; UPDATE ledger SET n = 2; SELECT slot_acquire()")
	reader := db.WaitIn(db.Connect(role), "BEGIN; SELECT pg_advisory_xact_lock(1) FROM ledger; SELECT slot_acquire()")
	block(db, h.Connect(t, db.DSN), "SELECT pg_advisory_xact_lock(1)")
	db.Admin.Exec("UPDATE ledger SET n = 3")
	writer.Refused("25Q01")
	db.SetLimit(role, 1)
	reader.Admitted()
}

// locks are pairs of statements. The second waits for whoever has run the first with the same number.
var locks = [][2]string{
	{"SELECT pg_advisory_xact_lock(%d)", "SELECT pg_advisory_xact_lock(%d)"},
	{"SELECT FROM t%d", "LOCK t%d"},
	{"UPDATE t%d SET n = 1", "UPDATE t%d SET n = 2"},
}

// Waiters, bystanders and holders each have a lock, and those of the last two kinds may ask for that of someone before them.
// Exactly the waiters at the end of a holder's chain must be refused.
func TestRandomLockGraphsRefuseExactlyTheWaitersThatAHolderWaitsFor(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := family(db, 0, 0)
	const size = 8
	for i := range size {
		db.Admin.Exec(fmt.Sprintf("CREATE TABLE t%d AS SELECT 0 AS n; GRANT ALL ON t%[1]d TO PUBLIC", i))
	}
	db.Admin.Exec(`SELECT pgslots.configure_queue(q, '{"active_limit": 2, "key_limit": 2}') FROM unnest('{bulk,web,total}'::text[]) q`)
	rapid.Check(t, func(t *rapid.T) {
		db := &h.DB{Database: db.Database, T: t, Admin: h.Connect(t, db.DSN)}
		db.AwaitNoLocks()
		var sessions []*h.Session
		var kinds []int
		for i := range size {
			s := db.Connect(role).Exec(fmt.Sprintf("SET pgslots.queue = %s; SET pgslots.key = %s; BEGIN",
				rapid.SampledFrom([]string{"bulk", "web"}).Draw(t, "queue"), rapid.SampledFrom([]string{"a", "b"}).Draw(t, "key")))
			kind := rapid.IntRange(0, len(locks)-1).Draw(t, "kind")
			sessions, kinds = append(sessions, s.Exec(fmt.Sprintf(locks[kind][0], i))), append(kinds, kind)
		}
		// 0 to 3 wait, 4 and 5 stand by, and 6 and 7 hold.
		sessions[6].Exec("SELECT slot_acquire()")
		sessions[7].Exec("SELECT slot_acquire()")
		var waiters []h.Waiter
		for _, s := range sessions[:4] {
			if rapid.Bool().Draw(t, "in slices") {
				waiters = append(waiters, db.WaitInSlices(s, "", "", "slot_wait()"))
			} else {
				waiters = append(waiters, db.WaitIn(s, "SELECT slot_acquire()"))
			}
		}
		end := []int{0, 1, 2, 3}
		var wanted []int
		for i := 4; i < size; i++ {
			target := rapid.IntRange(0, i-1).Filter(func(other int) bool { return !slices.Contains(wanted, other) }).Draw(t, "target")
			wanted, end = append(wanted, target), append(end, end[target])
		}
		// A bystander asks only if a holder waits for it, since any other would count too after two seconds.
		onChain := []int{6, 7}
		for i := 7; i >= 4; i-- {
			if slices.Contains(onChain, i) {
				target := wanted[i-4]
				onChain = append(onChain, target)
				sessions[i].Start(fmt.Sprintf(locks[kinds[target]][1], target))
			}
		}
		for _, i := range slices.Compact([]int{end[6], end[7]}) {
			waiters[i].Refused("25Q01")
		}
		h.AwaitValue(db.Admin, 0, "SELECT count(*) FROM pgslots._blocking_waiters()")
		for i, w := range waiters {
			h.Equal(t, fmt.Sprint("waiter ", i, " was disturbed"), len(w.Result) > 0, false)
		}
		db.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1", role.Name)
	})
}

func TestACallerOfAnObservedQueueMayWaitForAnother(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t).Impatient()
	role := db.LimitedRole(1)
	configure(db, role.Name, `{"observe": true}`)
	db.Admin.Exec("SELECT pgslots.create_queue('exports', 0); SELECT pgslots.grant_queue('exports', '" + role.Name + "')")
	db.Hold(role).Fails("55Q01", "SELECT slot_acquire('exports', '1 s')")
}
