package bench_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

// crowdConnections lets 1,000 wait with no max_waiting.
const crowdConnections = "max_connections=2100"

// crowd is a number of callers in a queue whose slots are all held. Their connections are open, and have waited before.
type crowd struct {
	b      *testing.B
	db     *h.DB
	holder *h.Session
	role   string
	pids   []int
	call   func(context.Context) error
}

func newCrowd(b *testing.B, db *h.DB, way string, size int) *crowd {
	role := db.LimitedRole(4)
	pool := h.Pool(b, role.DSN, 2*int32(size)) // Waiters get half of it.
	c := &crowd{b: b, db: db, holder: db.Connect(role), role: role.Name, pids: make([]int, size), call: func(ctx context.Context) error {
		if way == "library" {
			return pgslots.BeginFunc(ctx, pool, pgslots.Options{}, func(pgx.Tx) error { return nil })
		}
		_, err := pool.Exec(ctx, oneAcquire)
		return err
	}}
	_, admit := c.lineUp()
	c.pids = h.Value[[]int](db.Admin, "SELECT array_agg(pid) FROM pg_stat_activity WHERE usename = $1 AND pid <> $2", role.Name, c.holder.PID)
	admit()
	return c
}

// lineUp returns once all have their places on the bench. It looks by probing, which costs the server nothing.
func (c *crowd) lineUp() (took time.Duration, admit func()) {
	c.holder.Exec("BEGIN; SELECT slot_acquire(weight => 4)")
	started := time.Now()
	await := join(c.b, len(c.pids), c.call)
	for h.Value[int](c.db.Admin, "SELECT pgslots._number_before((pgslots._route_of($1)).queue_id, 65536, true)", c.role) < len(c.pids) {
		time.Sleep(20 * time.Millisecond)
	}
	return time.Since(started), func() {
		c.holder.Exec("COMMIT")
		await()
	}
}

// p99While is that of a point select each millisecond, in milliseconds, for as long as during runs.
func p99While(s *h.Session, during func()) float64 {
	done := h.Go(func() bool { during(); return true })
	var times []float64
	for ; len(done) == 0; time.Sleep(time.Millisecond) {
		started := time.Now()
		s.Exec("SELECT abalance FROM pgbench_accounts WHERE aid = $1", 1+rand.IntN(100_000))
		times = append(times, time.Since(started).Seconds()*1000)
	}
	slices.Sort(times)
	return times[len(times)*99/100]
}

func BenchmarkCrowd(b *testing.B) {
	for _, way := range []string{"SQL", "library"} {
		b.Run(way, func(b *testing.B) {
			db := accountsDB(b, "max_connections=2400")
			bystander := db.Connect(db.Role("web"))
			thousand, hundred := newCrowd(b, db, way, 1000), newCrowd(b, db, way, 100)
			rest := func() { time.Sleep(2 * time.Second) }
			var inLine, drained, shares, meanwhile, afterwards, alone sample
			// The time includes two seconds after the last has sat down, in which a deadlock check would fall.
			cost := func(c *crowd) func() float64 {
				return func() float64 {
					before := p99While(bystander, rest)
					var took time.Duration
					var admit func()
					used := processorSeconds(b, c.pids)
					during := p99While(bystander, func() { took, admit = c.lineUp() })
					after := p99While(bystander, rest)
					lined := processorSeconds(b, c.pids)
					if c == thousand {
						rest()
						shares = append(shares, 50*(processorSeconds(b, c.pids)-lined))
						inLine, meanwhile, afterwards, alone = append(inLine, took.Seconds()), append(meanwhile, during), append(afterwards, after), append(alone, before)
						defer func(started time.Time) { drained = append(drained, time.Since(started).Seconds()) }(time.Now())
					}
					admit()
					return lined - used
				}
			}
			compare("processor time to line up 1,000 "+way+" callers, against 100", "s", 3, cost(thousand), cost(hundred))
			fmt.Printf("| all in line after %v s | drained in %v s | then %v %% of a core |\n", inLine, drained, shares)
			fmt.Printf("| a bystander's p99 | alone %v ms | meanwhile %v ms | afterwards %v ms |\n", alone, meanwhile, afterwards)
		})
	}
}
