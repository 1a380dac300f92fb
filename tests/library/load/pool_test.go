package load_test

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/budget"
	"github.com/pgslots/pgslots/pgslots/load"
)

var oneUser = load.Query[User]("SELECT abs(1) AS id")

func TestWaitingLoadsLeaveHalfOfThePool(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(0)
	pool := h.Pool(t, role.DSN, 4)
	var loads []<-chan error
	for range 12 {
		loads = append(loads, h.Go(func() error {
			_, err := load.All(t.Context(), load.Snapshot(pool), oneUser, load.Options{})
			return err
		}))
	}
	// Each load takes a connection to try. All of them have when the pool has given out that many, and the seated ones a second.
	h.Await(t, "every load has tried", true, func() bool { return pool.Stat().AcquireCount() >= 14 })
	db.AwaitCounts(0, 2)
	h.Await(t, "connections in use", 2, func() int32 { return pool.Stat().AcquiredConns() })
	db.SetLimit(role, 1)
	for _, done := range loads {
		h.Check(t, h.Receive(t, "a load", done))
	}
	db.AwaitNoLocks()
}

func TestTimeoutCoversTheWaitsForBytesAndForAConnection(t *testing.T) {
	t.Parallel()
	pool, bytes := h.Pool(t, h.NewDB(t).DSN, 1), budget.New(1<<20)
	_, err := bytes.Reserve(t.Context(), 1<<20)
	h.Check(t, err)
	conn, err := pool.Acquire(t.Context())
	h.Check(t, err)
	defer conn.Release()
	for _, opts := range []load.Options{{Budget: bytes}, {Budget: bytes, MaxTotalBytes: 5000}, {}} {
		opts.Timeout = 10 * time.Millisecond
		for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool)} {
			_, err := load.All(t.Context(), source, oneUser, opts)
			h.ErrorIs(t, err, pgslots.ErrTimeout)
			for _, err = range load.Stream(t.Context(), source, oneUser, opts) {
				h.ErrorIs(t, err, pgslots.ErrTimeout)
			}
		}
	}
	h.Equal(t, "waiters for bytes", bytes.Stats().Waiting, 0)
}
