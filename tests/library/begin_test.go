package pgslots_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

func TestBeginSharesTheLineWithSQLCallers(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(3)
		holder := f.Hold(f.role)
		first := start(t.Context(), c.begin, pgslots.Options{})
		f.AwaitCounts(1, 1)
		second := f.Wait(f.role)
		third := start(t.Context(), func(ctx context.Context, opts pgslots.Options) (transaction, error) {
			return c.acquire(ctx, "SELECT 1", opts)
		}, pgslots.Options{})
		f.AwaitCounts(1, 3)
		_, err := c.tryBegin(t.Context(), pgslots.Options{})
		h.ErrorIs(t, err, pgslots.ErrBusy)

		holder.Exec("COMMIT")
		h.Check(t, admitted(t, first).commit())
		second.Admitted().Exec("COMMIT")
		h.Check(t, admitted(t, third).commit())
		tx := admitted(t, start(t.Context(), c.tryBegin, pgslots.Options{}))
		f.AwaitCounts(1, 0)
		h.Check(t, tx.commit())
		f.AwaitNoLocks()
	})
}

func TestOptionsReachTheServer(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		const queue = `it's \ "$1" ?; --é📊`
		f.Admin.Exec("SELECT pgslots.create_queue($1, 3, idle_timeout => '1 h'), pgslots.grant_queue($1, 'public')", queue)
		c := f.connect(1)
		for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
			opts := pgslots.Options{Queue: queue, Weight: 3, Timeout: 10000 * time.Hour,
				TxOptions: pgx.TxOptions{IsoLevel: level, AccessMode: pgx.ReadOnly, DeferrableMode: pgx.NotDeferrable}}
			holder := f.Connect(f.role).Exec("BEGIN").Exec("SELECT slot_acquire($1)", queue)
			pending := start(t.Context(), c.begin, opts)
			f.AwaitCounts(1, 1)
			holder.Exec("COMMIT")
			check := func(tx transaction) {
				h.Expect(f.Admin, 3, "SELECT active FROM pgslots.queues WHERE queue = $1", queue)
				h.Equal(t, "modes", tx.value(`SELECT concat_ws(' ', current_setting('transaction_isolation'),
					current_setting('transaction_read_only'), current_setting('idle_in_transaction_session_timeout'))`), string(level)+" on 1h")
				h.Check(t, tx.commit())
			}
			check(admitted(t, pending))
			check(admitted(t, start(t.Context(), c.tryBegin, opts)))
		}
	})
}

func TestTheSnapshotDatesFromAfterTheWait(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
		f.Admin.Exec("ALTER ROLE " + f.role.Name + " SET default_transaction_isolation = serializable")
		c := f.connect(1)
		for i, level := range []pgx.TxIsoLevel{pgx.RepeatableRead, pgx.Serializable, ""} {
			holder := f.Hold(f.role).Exec("INSERT INTO ledger VALUES (1)")
			pending := start(t.Context(), c.begin, at(level))
			f.AwaitCounts(1, 1)
			holder.Exec("COMMIT")
			tx := admitted(t, pending)
			f.Admin.Exec("INSERT INTO ledger VALUES (2)")
			h.Equal(t, "rows seen", tx.value("SELECT count(*)::text FROM ledger"), fmt.Sprint(2*i+1))
			h.Equal(t, "serializable", tx.value("SHOW transaction_isolation") == "serializable", level != pgx.RepeatableRead)
			h.Check(t, tx.commit())
			f.AwaitNoLocks()
		}
	})
}

func TestALimitOfOneServesAsAMutexUnderRepeatableRead(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("CREATE TABLE counter AS SELECT 0 AS n; GRANT ALL ON counter TO PUBLIC")
		f.Admin.Exec("ALTER ROLE " + f.role.Name + " SET default_transaction_isolation = 'repeatable read'")
		c := f.connect(4)
		var workers sync.WaitGroup
		for _, begin := range []beginFunc{c.begin, c.tryBegin} {
			for _, level := range bothForms {
				workers.Go(func() {
					for done := 0; done < 40; {
						tx, err := begin(t.Context(), at(level))
						if errors.Is(err, pgslots.ErrBusy) {
							continue
						}
						if done++; err == nil {
							err = errors.Join(tx.exec("UPDATE counter SET n = n + 1"), tx.commit())
						}
						if err != nil {
							t.Error(err)
						}
					}
				})
			}
		}
		workers.Wait()
		h.Expect(f.Admin, 160, "SELECT n FROM counter")
	})
}

// The try is held up between its snapshot and its look at the slots, and the holder commits meanwhile.
func TestASlotThatIsFreeAtOnceStillShowsTheLastHoldersCommit(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("CREATE TABLE ledger (n integer); GRANT ALL ON ledger TO PUBLIC")
		f.Admin.Exec("ALTER ROLE " + f.role.Name + " SET default_transaction_isolation = 'repeatable read'")
		c, rows := f.connect(1), 0
		for _, begin := range []beginFunc{c.begin, c.tryBegin} {
			for _, level := range bothForms {
				holder := f.Hold(f.role).Exec("INSERT INTO ledger VALUES (1)")
				delay := h.Connect(t, f.DSN).Exec("BEGIN; ALTER TYPE pgslots._refresh_target ADD ATTRIBUTE a integer")
				pending := start(t.Context(), begin, at(level))
				h.AwaitValue(f.Admin, true, "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid)))", delay.PID)
				holder.Exec("COMMIT")
				delay.Exec("ROLLBACK")
				tx := admitted(t, pending)
				rows++
				h.Equal(t, "rows seen", tx.value("SELECT count(*)::text FROM ledger"), fmt.Sprint(rows))
				h.Check(t, tx.commit())
			}
		}
	})
}

func TestTheWaitDoesNotCountAgainstStatementTimeout(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		holder := f.Connect(f.role)
		f.Admin.Exec("ALTER ROLE " + f.role.Name + " SET statement_timeout = '500ms'")
		c := f.connect(1)
		for _, level := range bothForms {
			var result outcome
			// On a busy machine the timeout can end a statement that does not wait, and the round is then repeated.
			h.Await(t, "the error after a wait of over 600 ms", nil, func() error {
				holder.Exec(h.Acquire)
				pending := start(t.Context(), c.begin, at(level))
				h.Await(t, "a long wait, or its end", true, func() bool {
					return len(pending) > 0 ||
						h.Value[bool](f.Admin, "SELECT EXISTS (SELECT FROM pgslots.tickets WHERE state = 'waiting' AND since < now() - interval '600 ms')")
				})
				h.Equal(t, "holders", h.Value[int](f.Admin, "SELECT count(*) FROM pgslots.tickets WHERE state = 'active'"), 1)
				holder.Exec("COMMIT")
				result = h.Receive(t, "admission", pending)
				return result.err
			})
			tx := result.tx
			h.Equal(t, "statement_timeout", tx.value("SHOW statement_timeout"), "500ms")
			h.Check(t, tx.commit())
		}
	})
}

func TestTimeoutsAndRefusalsCostNoConnection(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec(`SELECT pgslots.create_queue('full', 0, max_waiting => 0), pgslots.grant_queue('full', 'public'),
			pgslots.create_queue('brief', 0, '5 ms'), pgslots.grant_queue('brief', 'public'), pgslots.create_queue('private', 1)`)
		c := f.connect(1)
		h.Check(t, admitted(t, start(t.Context(), c.begin, pgslots.Options{})).commit())
		holder := f.Hold(f.role)
		// A connection is rightly given up when a stalled server takes two seconds to answer.
		stalls, begin := int64(0), c.begin
		c.begin = func(ctx context.Context, opts pgslots.Options) (transaction, error) {
			defer func(started time.Time) { stalls += min(int64(time.Since(started)/(2*time.Second)), 1) }(time.Now())
			return begin(ctx, opts)
		}
		for _, level := range bothForms {
			for _, refusal := range []struct {
				opts pgslots.Options
				kind error
				code string
			}{
				{pgslots.Options{Timeout: 200 * time.Millisecond}, pgslots.ErrTimeout, "55Q01"},
				{pgslots.Options{Queue: "brief", Timeout: time.Hour}, pgslots.ErrTimeout, "55Q01"},
				{pgslots.Options{Queue: "full"}, pgslots.ErrQueueFull, "55Q02"},
				{pgslots.Options{Weight: 2}, pgslots.ErrTooHeavy, "55Q03"},
				{pgslots.Options{Queue: "missing"}, pgslots.ErrNotFound, "42704"},
				{pgslots.Options{Queue: "private"}, pgslots.ErrPermission, "42501"},
				{pgslots.Options{Weight: -1}, pgslots.ErrInvalid, "22023"},
			} {
				refusal.opts.TxOptions.IsoLevel = level
				var err error
				// The library cancels the wait itself if a busy server is late with its timeout.
				h.Await(t, "the server's own refusal", refusal.code, func() string {
					_, err = c.begin(t.Context(), refusal.opts)
					h.ErrorIs(t, err, refusal.kind)
					return pgcall.SQLState(err)
				})
				h.Equal(t, "blames the context", errors.Is(err, context.DeadlineExceeded), false)
			}
			within := func(patience time.Duration) string {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				_, err := c.begin(ctx, at(level))
				h.ErrorIs(t, err, pgslots.ErrTimeout, context.DeadlineExceeded)
				return pgcall.SQLState(err)
			}
			for _, patience := range []time.Duration{0, 100 * time.Microsecond, time.Millisecond, 5 * time.Millisecond} {
				within(patience)
			}
			h.Await(t, "a deadline that the server timed", "55Q01", func() string { return within(300 * time.Millisecond) })
			_, err := c.tryBegin(t.Context(), at(level))
			h.ErrorIs(t, err, pgslots.ErrBusy)
		}
		holder.Exec("COMMIT")
		f.AwaitNoLocks()
		h.Check(t, admitted(t, start(t.Context(), c.begin, pgslots.Options{})).commit())
		h.Equal(t, "connections opened", max(c.opened.Load()-stalls, 1), 1)
	})
}

func TestACancelledWaiterLeavesTheLine(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(1)
		f.Hold(f.role)
		for _, level := range bothForms {
			ctx, cancel := context.WithCancel(t.Context())
			pending := start(ctx, c.begin, at(level))
			f.AwaitCounts(1, 1)
			cancel()
			h.ErrorIs(t, h.Receive(t, "the cancel", pending).err, context.Canceled)
			f.AwaitCounts(1, 0)
		}
	})
}

func TestCancelsThatRaceGrantsLeaveNothingHeld(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(4)
		var workers sync.WaitGroup
		for worker := range uint64(4) {
			workers.Go(func() {
				random := rand.New(rand.NewPCG(7, worker))
				for i := range 60 {
					ctx, cancel := context.WithCancel(t.Context())
					time.AfterFunc(time.Duration(random.IntN(6000))*time.Microsecond, cancel)
					tx, err := c.begin(ctx, at(bothForms[i%2]))
					if err == nil {
						_ = tx.commit() // database/sql may have rolled it back by now.
					} else if !errors.Is(err, context.Canceled) {
						t.Error(err)
					}
				}
			})
		}
		workers.Wait()
		f.AwaitNoLocks()
	})
}

func TestAFailureAfterTheGrantGivesTheSlotBack(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec(`CREATE OR REPLACE FUNCTION pgslots.slot_adopt() RETURNS boolean LANGUAGE sql AS 'SELECT 1 / pg_my_temp_schema()::integer = 1'`)
		c := f.connect(1)
		for range 2 {
			_, err := c.begin(t.Context(), at(pgx.RepeatableRead))
			h.WantSQLState(t, "begin", err, "22012")
			f.AwaitNoLocks()
		}
		h.Equal(t, "connections opened", c.opened.Load(), 1)
	})
}

func TestAcquireRefusesWhatCouldDeadlock(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(1)
		_, err := c.acquire(t.Context(), "SELECT slot_acquire()", pgslots.Options{Weight: 2})
		h.ErrorIs(t, err, pgslots.ErrAlreadyAdmitted)
		holder := f.Hold(f.role)
		late := h.Go(func() error {
			_, err := c.acquire(t.Context(), "SELECT pg_advisory_xact_lock(1)", pgslots.Options{})
			return err
		})
		f.AwaitCounts(1, 1)
		holder.Exec("SELECT pg_advisory_xact_lock(1)")
		h.ErrorIs(t, h.Receive(t, "the refusal", late), pgslots.ErrHoldsLocks)
		_, err = c.acquire(t.Context(), "SELECT", at(pgx.Serializable))
		h.ErrorIs(t, err, pgslots.ErrInvalid)
	})
}

func TestBadOptionsNeverReachTheServer(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(1)
		for _, opts := range []pgslots.Options{
			{Timeout: -1}, {Queue: "a\x00b"}, {Queue: "\xff"}, at("serializable; DROP TABLE x"), {TxOptions: pgx.TxOptions{BeginQuery: "BEGIN"}},
		} {
			_, err := c.begin(t.Context(), opts)
			h.ErrorIs(t, err, pgslots.ErrInvalid)
		}
		h.Equal(t, "connections opened", c.opened.Load(), 0)
	})
}

func TestNotInstalledNamesTheCure(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		f.Admin.Exec("DROP SCHEMA pgslots CASCADE")
		c := f.connect(1)
		for _, level := range bothForms {
			_, err := c.begin(t.Context(), at(level))
			h.ErrorIs(t, err, pgslots.ErrNotInstalled)
			h.Contains(t, err.Error(), "pgslots migrate")
		}
		h.Equal(t, "connections opened", c.opened.Load(), 1)
	})
}

func TestTheHookReportsEachAttempt(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(2)
		var waits []pgslots.Wait
		opts := pgslots.Options{Timeout: time.Minute, OnWait: func(_ context.Context, w pgslots.Wait) { waits = append(waits, w) }}
		admitted(t, start(t.Context(), c.begin, opts))
		_, _ = c.tryBegin(t.Context(), opts)
		canceled, cancel := context.WithCancel(t.Context())
		cancel()
		_, _ = c.begin(canceled, opts)
		opts.Timeout = 100 * time.Millisecond
		_, timeoutErr := c.begin(t.Context(), opts)
		opts.Timeout = 0
		f.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", f.role.Name)
		_, _ = c.begin(t.Context(), opts)
		opts.Queue = "missing"
		_, _ = c.begin(t.Context(), opts)

		got := ""
		for _, w := range waits {
			got += fmt.Sprintf("%s:%s:%d ", w.Outcome, w.Queue, w.Weight)
		}
		h.Equal(t, "outcomes", got, "admitted::1 busy::1 canceled::1 timeout::1 full::1 error:missing:1 ")
		h.ErrorIs(t, waits[3].Err, timeoutErr)
		h.Equal(t, "the timeout's duration is there", waits[3].Duration >= 90*time.Millisecond, true)
	})
}
