package slots_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// site is one of the databases that share a server-wide queue, and a role that is bound to it there.
type site struct {
	*h.DB
	role  pgtest.Role
	queue string
}

func newSites(t *testing.T, count, limit int) (sites []site) {
	for i := range count {
		db := h.NewDB(t).Impatient()
		s := site{db, db.Role("app"), db.Name}
		if i > 0 {
			s.queue = sites[0].queue
			db.Admin.Exec("SELECT pgslots.create_queue('so that the ids differ', 1)")
		}
		db.Admin.Exec("SELECT pgslots.bind_role(pgslots.create_queue($1, $2), $3)", s.queue, limit, s.role.Name)
		configure(db, s.queue, `{"server_wide": true}`)
		sites = append(sites, s)
	}
	return sites
}

func (s site) setLimit(limit int) { s.Admin.Exec("SELECT pgslots.alter_queue($1, $2)", s.queue, limit) }

func TestDatabasesShareALimitInArrivalOrder(t *testing.T) {
	t.Parallel()
	sites := newSites(t, 3, 3)
	a, b := sites[0], sites[1]
	first, holder := a.Hold(a.role), b.Hold(b.role)
	h.Expect(holder, 2, "SELECT pgslots.slot_widen(3)")
	h.Equal(t, "a try", tries(a.Connect(a.role)), false)
	h.Expect(a.Admin, [2]int{1, 2}, "SELECT ARRAY[active, active_elsewhere] FROM pgslots.queues")
	h.Contains(t, a.Connect(a.role).Fails("55Q01", "SELECT slot_acquire(timeout => '1 ms')").Message, "server-wide limit 3")

	var line []h.Waiter
	for i, at := range []int{2, 0, 0, 1, 2, 1} {
		s := sites[at]
		line = append(line, forms[i].wait(s.DB, s.Connect(s.role), 2))
		s.Admin.Exec("SELECT pg_sleep(0.002)") // Arrivals are stamped in milliseconds.
	}
	first.Exec("COMMIT")
	for _, next := range line {
		leave(holder)
		holder = next.Admitted()
	}
	leave(holder)
	for _, s := range sites {
		s.AwaitNoLocks()
	}
}

func TestOnlyWaitersThatCanGoOnHoldUpOtherDatabases(t *testing.T) {
	t.Parallel()
	sites := newSites(t, 2, 2)
	a, b := sites[0], sites[1]
	b.Hold(b.role)
	heavy := a.WaitIn(a.Connect(a.role), weighing(2))
	newcomer := b.Connect(b.role)
	h.Equal(t, "a try past a heavy waiter elsewhere", tries(newcomer), false)
	a.Admin.Exec("SELECT pgslots.pause_queue($1)", a.queue)
	newcomer.Exec(h.Acquire).Exec("COMMIT")
	cancel(a.DB, heavy)

	a.Admin.Exec("SELECT pgslots.resume_queue($1)", a.queue)
	// The test says when a lease runs out.
	const lease = "CREATE OR REPLACE FUNCTION pgslots._lease(place bigint, seconds_ago integer) RETURNS bigint RETURN pgslots._signal(place, "
	a.Admin.Exec(lease + "1)")
	b.Admin.Exec(lease + "1)")
	a.Connect(a.role).Exec("SELECT pgslots.slot_wait(weight => 2, hold => true)")
	h.Equal(t, "a try past one that is between two calls", tries(newcomer), false)
	b.Admin.Exec(lease + "2)")
	h.Equal(t, "a try past an absent one", tries(newcomer), true)
}

func TestServerWideRefusesWhatItCannotHonour(t *testing.T) {
	t.Parallel()
	s := newSites(t, 1, 2)[0]
	s.Admin.Exec("SELECT pgslots.create_queue('other', 1)")
	const change = "SELECT pgslots.configure_queue($1, $2)"
	for settings, want := range map[string]string{
		`{"key_from": "app.tenant"}`: "have keys", `{"key_limit": 1}`: "have keys", `{"parent": "other"}`: "have a parent", `{"observe": true}`: "be observed",
	} {
		h.Contains(t, s.Admin.Fails("22023", change, s.queue, settings).Message, "cannot both be server-wide and "+want)
	}
	h.Contains(t, s.Admin.Fails("22023", change, "other", `{"parent": "`+s.queue+`"}`).Message, `be the parent of "other"`)
}

// The clients count themselves only while the server says that they hold, so the count errs on the low side.
func TestAServerWideLimitHoldsUnderKillsAndChanges(t *testing.T) {
	t.Parallel()
	sites := newSites(t, 20, 4)
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	var mu sync.Mutex
	var admissions atomic.Int64
	// limit is the highest that is in force in any database.
	limit, changes, holders := 4, 0, map[uint32]int{}
	work := func(conn *pgx.Conn, weight int) error {
		mu.Lock()
		began := changes
		mu.Unlock()
		if _, err := conn.Exec(ctx, weighing(weight)); err != nil {
			return err
		}
		mu.Lock()
		if _, err := conn.Exec(ctx, "SELECT"); err == nil {
			holders[conn.PgConn().PID()] = weight
			held := 0
			for _, weight := range holders {
				held += weight
			}
			if held > 4 || held > limit && began == changes {
				t.Errorf("%d are held under a limit of %d", held, limit)
			}
		}
		mu.Unlock()
		admissions.Add(1)
		time.Sleep(5 * time.Millisecond)
		mu.Lock()
		delete(holders, conn.PgConn().PID())
		mu.Unlock()
		_, err := conn.Exec(ctx, "COMMIT")
		return err
	}
	for i, s := range sites {
		clients.Go(func() {
			for ctx.Err() == nil {
				if conn, err := pgx.Connect(ctx, s.role.DSN); err == nil {
					for err == nil {
						err = work(conn, 1+i%4/3)
					}
					_ = conn.Close(context.Background())
				}
			}
		})
	}
	defer clients.Wait()
	defer stop()

	random := rand.New(rand.NewPCG(1, 2))
	note := func(change func()) {
		mu.Lock()
		defer mu.Unlock()
		change()
	}
	for _, next := range []int{2, 4, 3} {
		note(func() { limit, changes = max(limit, next), changes+1 })
		for _, s := range sites {
			s.setLimit(next)
		}
		note(func() { limit, changes = next, changes+1 })
		for range 4 {
			goal := admissions.Load() + 10
			h.Await(t, "more admissions", true, func() bool { return admissions.Load() >= goal })
			note(func() {
				victim := sites[random.IntN(len(sites))]
				for pid := range holders {
					delete(holders, pid)
					victim.Admin.Exec("SELECT pg_terminate_backend($1, 30000)", pid)
					break
				}
				for _, pid := range h.Value[[]uint32](victim.Admin, `SELECT ARRAY(SELECT pid FROM pg_stat_activity WHERE usename = $1)`, victim.role.Name) {
					delete(holders, pid)
					victim.Admin.Exec("SELECT pg_terminate_backend($1, 30000)", pid)
				}
			})
		}
	}
}

func TestAClosedOrGovernedDatabaseDoesNotHoldUpTheOthers(t *testing.T) {
	t.Parallel()
	const govern = "SELECT pgslots._take_office(id), pgslots._withhold(id, 3, %d, 1000, '{}') FROM pgslots._queue"
	for name, stop := range map[string]string{
		"closed":   "SELECT pgslots._hold_all(name, NULL, true) FROM pgslots._queue",
		"resting":  fmt.Sprintf(govern, 0),
		"governed": fmt.Sprintf(govern, 2),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sites := newSites(t, 2, 3)
			a, b := sites[0], sites[1]
			holder := a.Hold(a.role)
			stopper := h.Connect(t, a.DSN).Exec(stop)
			heavy := a.WaitIn(a.Connect(a.role), weighing(2))
			light := a.Wait(a.role)
			elsewhere := b.Connect(b.role).Exec("BEGIN")
			h.Equal(t, "a try in another database", tries(elsewhere), true)

			stopper.Exec("SELECT pg_advisory_unlock_all()")
			h.Equal(t, "a try once they can go on", tries(b.Connect(b.role)), false)
			holder.Exec("COMMIT")
			heavy.Admitted()
			elsewhere.Exec("COMMIT")
			light.Admitted()
		})
	}
}

func TestAGovernedDatabaseWithRoomKeepsItsTurn(t *testing.T) {
	t.Parallel()
	sites := newSites(t, 2, 3)
	a, b := sites[0], sites[1]
	h.Connect(t, a.DSN).Exec("SELECT pgslots._take_office(id), pgslots._withhold(id, 3, 2, 1000, '{}') FROM pgslots._queue")
	holder := b.Connect(b.role).Exec(weighing(2))
	heavy := a.WaitIn(a.Connect(a.role), weighing(2))
	h.Equal(t, "a try in another database", tries(b.Connect(b.role)), false)
	holder.Exec("COMMIT")
	heavy.Admitted()
}
