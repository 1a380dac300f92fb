package stopped_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// stopAfter lets a client wait, work and leave, as far as that many steps take it. It returns how many it tried to take.
func stopAfter(t *testing.T, db *h.DB, k kind, role pgtest.Role, steps int) int {
	// The server ends an absent waiter after 15 seconds, which must not be what frees the line. Only a hold's lease is longer.
	timeout := map[bool]string{false: "13s", true: "28s"}[k.leased && k.holds]
	other := h.Connect(t, role.DSN).Exec(acquire("0"))
	r := newRelay(t, h.Address(t, db.DSN), steps)
	result := start(t, k, r, role, job{sql: "SELECT random()"})
	h.Await(t, "a second slice", true, func() bool {
		return r.hasStopped() || r.waits.Load() > 1 || len(result) > 0 ||
			k.blocks && h.Value[bool](other, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE queue = $1 AND state = 'waiting')", role.Name)
	})
	began := time.Now()
	for over := false; !over; {
		over = r.hasStopped() || len(result) > 0
		other.Exec("COMMIT; " + acquire(timeout))
		time.Sleep(50 * time.Millisecond)
	}
	t.Logf("held up for %.1f s", time.Since(began).Seconds())
	if !r.hasStopped() {
		h.Check(t, <-result)
	}
	return int(r.steps.Load())
}

func TestAClientThatStopsAtAnyStepStopsNobodyElse(t *testing.T) {
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	for _, k := range kinds {
		sideBySide(t, &all, k.name, func(t *testing.T) {
			var cases sync.WaitGroup
			defer cases.Wait()
			db, idleTimeout := h.NewDB(t), map[bool]string{false: "4s"}[k.leased]
			steps := stopAfter(t, db, k, queues(db, 1, idleTimeout)[0], never)
			for i, role := range queues(db, steps, idleTimeout) {
				sideBySide(t, &cases, fmt.Sprint("after step ", i+1), func(t *testing.T) { stopAfter(t, db, k, role, i+1) })
			}
		})
	}
}
