package pgslots_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
)

// crowd starts goroutines that each commit as soon as they are admitted.
func crowd(t *testing.T, c client, size int, opts func(int) pgslots.Options) <-chan error {
	results := make(chan error, size)
	for i := range size {
		go func() {
			tx, err := c.begin(t.Context(), opts(i))
			if err == nil {
				err = tx.commit()
			}
			results <- err
		}()
	}
	return results
}

func TestWaitersLeaveHalfOfThePoolAndKeepNobodyFromAnotherQueue(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("SELECT pgslots.create_queue('other', 1), pgslots.grant_queue('other', 'public')")
		other := pgslots.Options{Queue: "other"}
		// With one key a seat is taken from it at once, and with many when its tenure is over.
		for _, keys := range []int{1, 3} {
			f.SetLimit(f.role, 0)
			c := f.connect(4)
			results := crowd(t, c, 30, func(i int) pgslots.Options { return pgslots.Options{Key: fmt.Sprint(i % keys)} })
			h.AwaitValue(f.Admin, true, "SELECT count(*) >= 2 FROM pgslots.tickets")
			holder := admitted(t, start(t.Context(), c.begin, other))
			next := start(t.Context(), c.begin, other)
			h.AwaitValue(f.Admin, true, "SELECT waiting = 1 FROM pgslots.queues WHERE queue = 'other'")
			h.Check(t, holder.commit())
			holder = admitted(t, next)
			_, err := c.tryBegin(t.Context(), other) // It needs the last connection.
			h.ErrorIs(t, err, pgslots.ErrBusy)
			h.Check(t, holder.commit())

			f.SetLimit(f.role, 1)
			for range 30 {
				h.Check(t, h.Receive(t, "a waiter", results))
			}
			f.AwaitNoLocks()
		}
	})
}

func TestTheQueuesBoundsReachThoseWhoWaitInTheProcess(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		for _, line := range []func() *pgslots.Line{
			func() *pgslots.Line { return nil },
			func() *pgslots.Line { return new(pgslots.Line) },
			func() *pgslots.Line { return pgslots.NewLineWith(pgslots.LineConfig{Turn: time.Hour}) },
		} {
			for cause, settings := range map[pgslots.Cause]string{
				pgslots.CauseMaxWaiting:    `{"max_waiting": 5, "key_max_waiting": -1, "queue_timeout": "0"}`,
				pgslots.CauseKeyMaxWaiting: `{"max_waiting": -1, "key_max_waiting": 5, "queue_timeout": "0"}`,
				pgslots.CauseTimeout:       `{"max_waiting": -1, "key_max_waiting": -1, "queue_timeout": "300ms"}`,
			} {
				f.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"active_limit": 0, "key_from": "pgslots.key"}'::jsonb || $2)`, f.role.Name, settings)
				// One after the other, the timeouts of so many would outlast a test's patience.
				size, stay := 20, 5
				if cause == pgslots.CauseTimeout {
					size, stay = 400, 0
				}
				opts := pgslots.Options{Key: "a", Line: line()}
				results := crowd(t, f.connect(2), size, func(int) pgslots.Options { return opts })
				h.Receive(t, "the refusals", h.Go(func() bool {
					for range size - stay {
						want := fmt.Sprint(cause, " ", f.role.Name, " a ")
						if got := refusalOf(t, <-results); got[:min(len(want), len(got))] != want {
							t.Errorf("got %q, want %q", got, want)
						}
					}
					return true
				}))
				f.SetLimit(f.role, 1)
				for range stay {
					h.Check(t, h.Receive(t, "a waiter within the bound", results))
				}
			}
		}
	})
}

func TestALineRefusesNobodyWhileSlotsAreFree(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("SELECT pgslots.set_role_limit($1, 0, max_waiting => 0)", f.role.Name)
		c, opts := f.connect(2), pgslots.Options{Line: new(pgslots.Line)}
		_, err := c.begin(t.Context(), opts)
		h.ErrorIs(t, err, pgslots.ErrQueueFull)
		f.SetLimit(f.role, 2)
		results := crowd(t, c, 20, func(int) pgslots.Options { return opts })
		for range 20 {
			h.Check(t, h.Receive(t, "a caller", results))
		}
	})
}

func TestHoldsLeaveThePoolToTheirWorkAndUseItsHooks(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.create_queue('exports', 4), pgslots.grant_queue('exports', 'public')")
	pool := h.Pool(t, h.Route(t, db.Role("app").DSN), 2, func(c *pgxpool.Config) {
		c.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error {
			c.RuntimeParams["application_name"] = "hooked"
			return nil
		}
	})
	var running atomic.Int32
	finish, results := make(chan struct{}), make(chan error, 6)
	for range 6 {
		go func() {
			results <- pgslots.Hold(t.Context(), pool, pgslots.Options{Queue: "exports"}, func(ctx context.Context) error {
				err := pool.Ping(ctx)
				running.Add(1)
				<-finish
				return err
			})
		}()
	}
	h.Await(t, "functions that have used the pool", 4, running.Load)
	db.AwaitCounts(4, 2)
	h.Equal(t, "the pool's connections in use", pool.Stat().AcquiredConns(), 0)
	h.Expect(db.Admin, 6, "SELECT count(*) FROM pgslots.tickets JOIN pg_stat_activity a USING (pid) WHERE a.application_name = 'hooked'")
	close(finish)
	for range 6 {
		h.Check(t, h.Receive(t, "a hold", results))
	}
	pool.Close()
	if db.Admin.Conn.Config().ConnString() == h.Route(t, db.DSN) { // A pooler keeps its own.
		h.AwaitValue(db.Admin, 0, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'hooked'")
	}
}

func TestWaitersHoldUpNobodyWhomAPoolsHookTellsApart(t *testing.T) {
	t.Parallel()
	type tenant struct{}
	for _, setting := range []string{"pgslots.queue", "app.tenant"} {
		db := h.NewDB(t)
		role := db.LimitedRole(3)
		db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant", "key_limit": 1}')`, role.Name)
		db.Admin.Exec("SELECT pgslots.create_queue(q, 1), pgslots.grant_queue(q, 'public') FROM unnest('{stuck,moving}'::text[]) q")
		pool := h.Pool(t, role.DSN, 5, func(c *pgxpool.Config) {
			c.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
				_, err := conn.Exec(ctx, "SELECT set_config($1, $2, false)", setting, ctx.Value(tenant{}))
				return err == nil, err
			}
		})
		begin := func(name string) <-chan outcome {
			return h.Go(func() outcome {
				tx, err := pgslots.Begin(context.WithValue(t.Context(), tenant{}, name), pool, pgslots.Options{})
				if err != nil {
					return outcome{err: err}
				}
				return outcome{tx: transaction{commit: func() error { return tx.Commit(t.Context()) }}}
			})
		}
		stuck, results := admitted(t, begin("stuck")), make(chan error, 5)
		for range 5 {
			go func() {
				next := <-begin("stuck")
				if next.err == nil {
					next.err = next.tx.commit()
				}
				results <- next.err
			}()
		}
		db.AwaitCounts(1, 2)
		holder := admitted(t, begin("moving"))
		next := begin("moving")
		h.AwaitValue(db.Admin, 2, "SELECT count(*) FROM pgslots.tickets WHERE 'moving' IN (queue, key)")
		h.Check(t, holder.commit())
		h.Check(t, admitted(t, next).commit())
		h.Check(t, stuck.commit())
		for range 5 {
			h.Check(t, h.Receive(t, "a waiter", results))
		}
	}
}

func TestHoldsLeaveConnectionsForThoseInsideThem(t *testing.T) {
	t.Parallel()
	pool := h.Pool(t, h.NewDB(t).Role("app").DSN, 1)
	const most = 16
	var outer sync.WaitGroup
	outer.Add(most)
	results, oneAtATime := make(chan error, most), new(sync.Mutex)
	for range most {
		go func() {
			results <- pgslots.Hold(t.Context(), pool, pgslots.Options{}, func(ctx context.Context) error {
				outer.Done()
				outer.Wait()
				oneAtATime.Lock()
				defer oneAtATime.Unlock()
				return pgslots.Hold(ctx, pool, pgslots.Options{}, func(context.Context) error { return nil })
			})
		}()
	}
	for range most {
		h.Check(t, h.Receive(t, "a hold", results))
	}
}

// Two waiters share the one place in the database, and each keeps it twice as long as the time before.
func TestAWaiterInTheProcessKeepsAskingForAFreeSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("SELECT pgslots.create_queue(q, 0), pgslots.grant_queue(q, 'public') FROM unnest('{a,b}'::text[]) q")
	pool, results := h.Pool(t, h.Route(t, db.Role("app").DSN), 2), map[string]<-chan error{}
	for _, queue := range []string{"a", "b"} {
		results[queue] = h.Go(func() error {
			return pgslots.BeginFunc(t.Context(), pool, pgslots.Options{Queue: queue}, func(pgx.Tx) error { return nil })
		})
	}
	h.Await(t, "more tries than changes of place would give", true, func() bool { return pool.Stat().AcquireCount() >= 20 })
	for queue, result := range results {
		h.Check(t, pgslots.AlterQueue(t.Context(), db.Admin.Conn, queue, pgslots.Settings{ActiveLimit: new(1)}))
		h.Check(t, h.Receive(t, "its waiter", result))
	}
	db.AwaitNoLocks()
}
