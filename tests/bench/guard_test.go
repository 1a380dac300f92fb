package bench_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// processTime is the processor time that all threads of a process have had.
func processTime(b *testing.B, pid int) (total time.Duration) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	h.Check(b, err)
	for _, thread := range threads {
		text, err := os.ReadFile(thread)
		h.Check(b, err)
		total += time.Duration(number(b, string(text), `^(\d+)`))
	}
	return total
}

func BenchmarkGuard(b *testing.B) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=1100", "max_locks_per_transaction=512"))
	db.Admin.Exec("CREATE TABLE orders ()")
	h.Connect(b, db.DSN).Exec("BEGIN; TABLE orders")
	change, request := h.Connect(b, db.DSN), h.Connect(b, db.DSN)
	guard := h.Start(b, h.CLI(b, nil, "guard", "--dsn", db.DSN))
	guard.AwaitOutput("guarding")
	cost := func() time.Duration { return backendsTime(b, db, "pgslots guard") + processTime(b, guard.Pid) }

	sessions := 0
	for _, size := range []int{100, 1000} {
		for ; sessions < size; sessions++ {
			h.Connect(b, db.DSN).Exec("SELECT count(pg_advisory_lock($1, n)) FROM generate_series(1, 500) n", sessions)
		}
		started, before := time.Now(), cost()
		time.Sleep(8 * time.Second)
		idle := 100 * (cost() - before).Seconds() / time.Since(started).Seconds()

		var stood sample
		for round := range 5 {
			// Each round starts at another point between two looks.
			time.Sleep(time.Duration(round) * 100 * time.Millisecond)
			changed := change.Start("ALTER TABLE orders ADD note text")
			h.AwaitValue(db.Admin, true, "SELECT pg_blocking_pids($1) <> '{}'", change.PID)
			started := time.Now()
			request.Exec("TABLE orders")
			stood = append(stood, time.Since(started).Seconds()*1000)
			h.WantSQLState(b, "the change", <-changed, "57014")
		}
		fmt.Printf("| the guard beside %d sessions and %d locks | idle, %s%% of a core | a request stood %v ms |\n", size, size*500, figure(idle), stood)
	}
}
