package slots_test

import (
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// tenants is a queue that has keys and no further setting.
type tenants struct {
	*h.DB
	role pgtest.Role
}

func newTenants(db *h.DB, limit int) tenants {
	role := db.LimitedRole(limit)
	configure(db, role.Name, `{"key_from": "pgslots.key"}`)
	return tenants{db, role}
}

func (q tenants) as(key string) *h.Session { return tenant(q.DB, q.role, key) }

func (q tenants) hold(key string, weight int) *h.Session { return q.as(key).Exec(weighing(weight)) }

// claiming waits until the waiter claims a slot for a key that holds so many.
func (q tenants) claiming(w h.Waiter, held int) h.Waiter {
	q.T.Helper()
	h.Await(q.T, "the claim", held, func() int { return claimOf(q.DB, w.PID) })
	return w
}

// claimOf is how many slots a waiter's key holds by its best claim, or -1 if it makes none.
func claimOf(db *h.DB, pid int) int {
	return h.Value[int](db.Admin, `SELECT coalesce(min(rank) / 4, -1) FROM pgslots._queue q, generate_series(0, 63) rank
		WHERE pgslots._claim(q.id, rank) IN (SELECT key FROM pgslots._locks() WHERE pid = $1 AND mode = 'ShareLock')`, pid)
}

func TestTheLastSlotIsForAKeyThatHoldsNothing(t *testing.T) {
	shortAndLong(t, func(t *testing.T, db *h.DB) {
		q := newTenants(db, 3)
		h.Expect(q.hold("noisy", 1), 3, "SELECT pgslots.slot_widen(9)")
		db.SetLimit(q.role, 4)
		h.Equal(t, "a try for the last slot", tries(q.as("noisy")), false)
		noisy := db.WaitIn(q.as("noisy"), h.Acquire)
		db.StaysAtHead(noisy, 0)
		quiet := q.as("quiet").Exec("BEGIN")
		h.Equal(t, "a quiet key's try", tries(quiet), true)
		db.SetLimit(q.role, 6)
		noisy.Admitted()
		h.Expect(quiet.Exec("COMMIT").Exec(h.Acquire), 1, "SELECT pgslots.slot_widen(9)")
		noisy.Exec("COMMIT")
		h.Expect(quiet, 2, "SELECT pgslots.slot_widen(9)")
	})
}

func TestTheKeyThatHoldsLeastGoesFirst(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		q := newTenants(db.NobodyIsAbsent(), 9)
		q.hold("most", 4)
		q.hold("least", 1)
		others := []*h.Session{q.hold("a", 1), q.hold("b", 1), q.hold("c", 1), q.hold("d", 1)}
		most := q.claiming(db.WaitIn(q.as("most"), h.Acquire), 4)
		least := q.claiming(db.WaitInSlices(q.as("least"), "BEGIN; ", h.NextSlice, "slot_wait(weight => 2)"), 1)
		nothing := awaitAt(db, db.WaitIn(q.as("nothing"), h.Acquire), q.role.Name)
		h.Expect(db.Admin, "nothing least most", "SELECT string_agg(key, ' ' ORDER BY position) FROM pgslots.tickets WHERE state = 'waiting'")

		others[0].Exec("COMMIT")
		nothing.Admitted().Exec("COMMIT")
		others[1].Exec("COMMIT")
		db.StaysAtHead(most, 0)
		others[2].Exec("COMMIT")
		least.Admitted()
		db.StaysAtHead(most, 0)
		others[3].Exec("COMMIT")
		most.Admitted()
	})
}

func TestANewcomerDoesNotPassAKeyThatHoldsAsMuch(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t), 4)
	q.hold("a", 1)
	q.hold("b", 1)
	q.claiming(q.WaitIn(q.as("a"), weighing(2)), 1)
	h.Equal(t, "a try", tries(q.as("b")), false)
}

func TestAWaiterAsHeavyAsTheLimitGetsItsTurn(t *testing.T) {
	shortAndLong(t, func(_ *testing.T, db *h.DB) {
		q := newTenants(db, 8)
		own, other := q.hold("heavy", 1), q.hold("other", 2)
		heavy := db.WaitIn(q.as("heavy"), weighing(8))
		db.StaysAtHead(heavy, 0)
		// Until its own key's holder ends, no slot is kept for it.
		q.hold("other", 1).Exec("COMMIT")
		own.Exec("COMMIT")
		awaitAt(db, heavy, q.role.Name)
		later := db.WaitIn(q.as("other"), h.Acquire)
		db.StaysAtHead(later, 0)
		other.Exec("COMMIT")
		heavy.Admitted().Exec("COMMIT")
		later.Admitted().Exec("COMMIT")
		db.AwaitNoLocks()
	})
}

func TestAClaimLastsBetweenSlicesButNotForEver(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t).Impatient(), 6)
	q.hold("most", 3)
	q.hold("least", 1)
	other := q.hold("other", 1)
	// The test says when a lease runs out.
	const lease = "CREATE OR REPLACE FUNCTION pgslots._lease(place bigint, seconds_ago integer) RETURNS bigint RETURN pgslots._signal(place, "
	q.Admin.Exec(lease + "1)")
	q.as("least").Exec(silences[1])
	most := q.WaitInSlices(q.as("most"), "BEGIN; ", h.NextSlice, "slot_wait()")
	other.Exec("COMMIT")
	q.StaysAtHead(most, 200*time.Millisecond)
	q.Admin.Exec(lease + "2)")
	most.Admitted()
}

func TestAGovernorsLimitDecidesWhetherASlotIsSpared(t *testing.T) {
	t.Parallel()
	for allowed, most := range map[int]int{5: 4, 3: 3} {
		q := newTenants(h.NewDB(t), 8)
		h.Connect(t, q.DSN).Exec(`SELECT pgslots._take_office(id), pgslots._announce(id, $1, NULL), pgslots._withhold(id, 8, $1, 1000, '{}')
			FROM pgslots._queue`, allowed)
		h.Expect(q.hold("noisy", 1), most, "SELECT pgslots.slot_widen(9)")
	}
}

func TestNoSlotIsLeftToAKeyThatAGovernorHasNoRoomFor(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t).Impatient(), 8)
	h.Connect(t, q.DSN).Exec(`SELECT pgslots._take_office(id), pgslots._announce(id, 5, NULL), pgslots._withhold(id, 8, 5, 1000, '{}')
		FROM pgslots._queue`)
	first, other := q.hold("heavy", 1), q.hold("other", 2)
	heavy := q.WaitIn(q.as("heavy"), weighing(4))
	q.AwaitSeated(heavy.PID)
	h.Expect(other, 3, "SELECT pgslots.slot_widen(9)")
	first.Exec("COMMIT")
	other.Exec("COMMIT")
	heavy.Admitted()
}

func TestNoisyKeysLeaveSeatsToQuietOnes(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t), 0)
	configure(q.DB, q.role.Name, `{"max_waiting": 6}`)
	for range 3 {
		q.WaitIn(q.as("noisy"), h.Acquire)
	}
	h.Contains(t, q.as("noisy").Fails("55Q02", h.Acquire).Message, "3 waiting, max_waiting is 6, and the last 3 are for keys that have no waiter")
	for key := range 3 {
		q.WaitIn(q.as(strconv.Itoa(key)), h.Acquire)
	}
	h.Contains(t, q.as("one too many").Fails("55Q02", h.Acquire).Message, "6 waiting")
}

func TestCallersOfOneKeyThatComeTogetherLeaveSeatsToo(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t), 0)
	configure(q.DB, q.role.Name, `{"max_waiting": 6}`)
	// Each stops between its seat and the gate.
	for range 3 {
		h.Connect(t, q.DSN).Exec("BEGIN").Exec("SELECT pgslots._take_seats(pgslots._with_key(pgslots._route_of($1), 'noisy'))", q.role.Name)
	}
	q.as("noisy").Fails("55Q02", "BEGIN; SELECT slot_acquire(timeout => '1 ms')")
	q.WaitIn(q.as("quiet"), h.Acquire)
}

func TestAWaiterForAFurtherSlotIsWatchedForDeadlocks(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t).Impatient(), 4)
	holder := q.hold("noisy", 3)
	waiter := q.WaitIn(q.as("noisy").Exec("SELECT pg_advisory_lock(1)"), h.Acquire)
	block(q.DB, holder, "SELECT pg_advisory_xact_lock(1)")
	waiter.Refused("25Q01")
}

// More keys wait at one rank than look keenly.
func TestEveryKeyOfACrowdGetsAFurtherSlot(t *testing.T) {
	t.Parallel()
	const keys = 11
	q := newTenants(h.NewDB(t), keys)
	for key := range keys {
		q.hold(strconv.Itoa(key), 1)
	}
	for key := range keys {
		q.as(strconv.Itoa(key)).Start(h.Acquire)
	}
	q.AwaitCounts(keys, keys)
	q.SetLimit(q.role, 2*keys)
	q.AwaitCounts(2*keys-1, 1)
}

func TestKeysThatRaceForFurtherSlotsLeaveTheSpare(t *testing.T) {
	t.Parallel()
	q := newTenants(h.NewDB(t).Impatient(), 5)
	var inside atomic.Int32
	var clients []*h.Session
	for _, key := range []string{"a", "b", "c"} {
		q.hold(key, 1)
		clients = append(clients, q.as(key), q.as(key))
	}
	var group sync.WaitGroup
	for _, s := range clients {
		group.Go(func() {
			for range 15 {
				if err := s.Try(h.Acquire); err != nil || inside.Add(1) > 1 {
					t.Errorf("the spare slot was taken, or the acquire failed: %v", err)
				}
				time.Sleep(time.Millisecond)
				inside.Add(-1)
				if err := s.Try("COMMIT"); err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
}
