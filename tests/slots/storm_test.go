package slots_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// meter tracks the weight that clients believe they hold.
type meter struct {
	mu         sync.Mutex
	held, peak int
}

func (m *meter) add(weight int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.held += weight
	m.peak = max(m.peak, m.held)
}

func TestACancelStormLeavesNoLock(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	db.Admin.Exec("SELECT pgslots.set_role_limit($1, 9, max_waiting => 50)", role.Name)
	db.SetLimit(role, 3)

	var admitted, cancelled atomic.Int64
	var stop atomic.Bool
	var clients sync.WaitGroup
	var held meter
	var pids []int
	for i := range 12 {
		s := db.Connect(role)
		pids = append(pids, s.PID)
		clients.Go(func() {
			weight := 1 + i%3
			for !stop.Load() {
				switch err := s.Try(weighing(weight)); {
				case err == nil:
					admitted.Add(1)
					held.add(weight)
					held.add(-weight)
				case sqlState(err) == "57014":
					cancelled.Add(1)
				default:
					t.Errorf("acquire: %v", err)
					return
				}
				for sqlState(s.Try("ROLLBACK")) == "57014" { //nolint:revive // retries until no cancel hits it
				}
			}
		})
	}
	random := rand.New(rand.NewPCG(1, 2))
	for (admitted.Load() < 500 || cancelled.Load() < 2000) && !t.Failed() {
		db.Admin.Exec("SELECT pg_cancel_backend($1)", pids[random.IntN(len(pids))])
	}
	stop.Store(true)
	clients.Wait()

	db.AwaitNoLocks()
	if held.peak > 3 {
		t.Fatalf("weight %d was held at once under a limit of 3", held.peak)
	}
	h.Expect(db.Connect(role), 0.0, "SELECT slot_acquire(weight => 3)")
}

// A newcomer races each lowering. Whoever starts after the commit must find the earlier holders counted.
func TestLoweringUnderLoadNeverAdmitsAboveTheLimit(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(8)
	sessions := make([]*h.Session, 8)
	for i := range sessions {
		sessions[i] = db.Connect(role)
	}
	late := db.Connect(role)
	for round := range 60 {
		db.SetLimit(role, 8)
		var racers sync.WaitGroup
		var won atomic.Int64
		for _, s := range sessions[:1+round%8] {
			racers.Go(func() {
				if err := s.Try("BEGIN; SELECT 1 / slot_try_acquire()::integer"); err == nil {
					won.Add(1)
				}
			})
		}
		db.SetLimit(role, 2)
		racers.Wait()
		h.Equal(t, fmt.Sprintf("try beside %d holders under a limit of 2", won.Load()), tries(late), won.Load() < 2)
		for _, s := range sessions {
			s.Exec("ROLLBACK")
		}
	}
}
