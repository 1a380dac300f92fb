package pgslots_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/pgcall"
	"github.com/pgslots/pgslots/pgslots"
)

func refusalOf(t *testing.T, err error) string {
	t.Helper()
	r, refused := errors.AsType[*pgslots.Refusal](err)
	h.Equal(t, fmt.Sprint("a Refusal in ", err), refused, true)
	return fmt.Sprint(r.Cause, " ", r.Queue, " ", r.Key, " ", r.Ahead)
}

func TestRefusalsSayWhyInTheDatabaseAndInALine(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		h.Check(t, pgslots.AlterQueue(t.Context(), f.Admin.Conn, f.role.Name, pgslots.Settings{ActiveLimit: new(0), KeyMaxWaiting: new(5)}))
		c, line := f.connect(8), pgslots.NewLineWith(pgslots.LineConfig{MaxWaiting: 3, KeyMaxWaiting: 2})
		refused := func(kind error, opts pgslots.Options) string {
			t.Helper()
			_, err := c.begin(t.Context(), opts)
			h.ErrorIs(t, err, kind)
			return refusalOf(t, err)
		}
		var waiting []<-chan outcome
		join := func(key string) {
			waiting = append(waiting, start(t.Context(), c.begin, pgslots.Options{Line: line, Key: key}))
			h.Await(t, "the Line's length", len(waiting), line.Len)
		}
		join("a")
		f.AwaitCounts(0, 1)
		h.Await(t, "a timeout that ran out in the Line", "timeout "+f.role.Name+" a 1", func() string {
			return refused(pgslots.ErrTimeout, pgslots.Options{Line: line, Key: "a", Timeout: 50 * time.Millisecond})
		})
		join("a")
		h.Equal(t, "a full key in the Line", refused(pgslots.ErrQueueFull, pgslots.Options{Line: line, Key: "a"}), "key_max_waiting "+f.role.Name+" a 2")
		join("b")
		h.Equal(t, "a full Line", refused(pgslots.ErrQueueFull, pgslots.Options{Line: line, Key: "b"}), "max_waiting "+f.role.Name+" b 3")
		f.AwaitCounts(0, 2)
		h.Check(t, pgslots.AlterQueue(t.Context(), f.Admin.Conn, f.role.Name, pgslots.Settings{KeyMaxWaiting: new(2)}))
		direct := start(t.Context(), c.begin, pgslots.Options{Key: "a"})
		f.AwaitCounts(0, 3)
		h.Equal(t, "a full key", refused(pgslots.ErrQueueFull, pgslots.Options{Key: "a"}), "key_max_waiting "+f.role.Name+" a 2")
		waiting = []<-chan outcome{waiting[0], direct, waiting[1], waiting[2]}

		f.SetLimit(f.role, 10)
		for _, next := range waiting {
			h.Check(t, admitted(t, next).commit())
		}
		h.Equal(t, "the Line's length", line.Len(), 0)
	})
}

func TestClassifyLeavesOtherErrorsAlone(t *testing.T) {
	t.Parallel()
	err := h.NewDB(t).Admin.Try("SELECT FROM missing")
	h.Equal(t, "the error", pgslots.Classify(err), err)
	h.Check(t, pgslots.Classify(nil))
}

func TestAWaitCanNameTheRolesOwnQueue(t *testing.T) {
	forBothDrivers(t, func(t *testing.T, f fixture) {
		c := f.connect(1)
		for _, level := range bothForms {
			for _, contended := range []bool{false, true} {
				var seen pgslots.Wait
				opts := at(level)
				opts.NameQueue, opts.OnWait = true, func(_ context.Context, w pgslots.Wait) { seen = w }
				holder := f.Hold(f.role)
				if !contended {
					holder.Exec("COMMIT")
				}
				pending := start(t.Context(), c.begin, opts)
				if contended {
					f.AwaitCounts(1, 1)
					holder.Exec("COMMIT")
				}
				h.Check(t, admitted(t, pending).commit())
				h.Equal(t, "the queue", seen.Queue, f.role.Name)
			}
		}
	})
}

type queryLog struct{ h.Transcript }

func (l *queryLog) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	_, _ = fmt.Fprintln(l, data.SQL)
	return ctx
}

func (*queryLog) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestAWrappedPoolWorksAndItsTracerSeesTheAdmission(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, log := db.LimitedRole(1), new(queryLog)
	pool := h.Pool(t, h.Route(t, role.DSN), 1, func(c *pgxpool.Config) { c.ConnConfig.Tracer = log })
	for _, wrapped := range []pgslots.DB{struct{ *pgxpool.Pool }{pool}, struct{ pgslots.DB }{pool}} {
		h.Check(t, pgslots.BeginFunc(t.Context(), wrapped, pgslots.Options{}, func(pgx.Tx) error {
			db.AwaitCounts(1, 0)
			return nil
		}))
		db.AwaitNoLocks()
		h.Equal(t, "connections in use", pool.Stat().AcquiredConns(), 0)
	}
	h.Equal(t, "admissions traced", strings.Count(log.String(), "slot_try_acquire"), 2)
}

func TestATurnPassesASlotOnWithinItsKeyAndItsTime(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	hooked := func(c *pgxpool.Config) { c.AfterRelease = func(*pgx.Conn) bool { return true } }
	for name, c := range map[string]struct {
		turn      time.Duration
		pool      *pgxpool.Pool
		key       string
		inherited bool
	}{
		"within a turn":     {time.Hour, h.Pool(t, role.DSN, 4), "a", true},
		"after it":          {time.Nanosecond, h.Pool(t, role.DSN, 4), "a", false},
		"another key":       {time.Hour, h.Pool(t, role.DSN, 4), "b", false},
		"a pool with hooks": {time.Hour, h.Pool(t, role.DSN, 4, hooked), "a", false},
	} {
		line := pgslots.NewLineWith(pgslots.LineConfig{Turn: c.turn})
		first, err := pgslots.Begin(t.Context(), c.pool, pgslots.Options{Line: line, Key: "a"})
		h.Check(t, err)
		outsider, ran := db.Wait(role), make(chan struct{}, 2)
		var goroutines sync.WaitGroup
		for i := range 2 {
			goroutines.Go(func() {
				if err := pgslots.BeginFunc(t.Context(), c.pool, pgslots.Options{Line: line, Key: c.key}, func(pgx.Tx) error { ran <- struct{}{}; return nil }); err != nil {
					t.Error(err)
				}
			})
			h.Await(t, "the Line's length", i+1, line.Len)
		}
		db.AwaitCounts(1, 2)
		h.Check(t, first.Commit(t.Context()))
		outsider.Admitted()
		h.Equal(t, name+": a goroutine passed the outsider", len(ran) == 1, c.inherited)
		outsider.Exec("COMMIT")
		goroutines.Wait()
		db.AwaitNoLocks()
	}
}

func TestEachTransactionOfATurnIsItsOwn(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec("CREATE TABLE once (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED); GRANT ALL ON once TO PUBLIC")
	role := db.LimitedRole(1)
	pool, line := h.Pool(t, role.DSN, 2), pgslots.NewLineWith(pgslots.LineConfig{Turn: time.Hour})
	first, err := pgslots.Begin(t.Context(), pool, pgslots.Options{Line: line})
	h.Check(t, err)
	steps := []struct {
		level      pgx.TxIsoLevel
		sql, wants string
	}{
		{"", "", "read committed off 0 "}, // This one stays at the front, and so comes last.
		{"", "SET TRANSACTION READ ONLY", "read committed off 0 "},
		{"", "INSERT INTO once VALUES (1)", "read committed off 0 "},
		{pgx.Serializable, "INSERT INTO once VALUES (1)", "serializable off 1 23505"},
		{pgx.Serializable, "INSERT INTO once VALUES (2)", "serializable off 1 "},
		{"", "DELETE FROM once; SELECT 1 / 0", "read committed off 2 rolled back"},
		{"", "DELETE FROM once", "read committed off 2 "},
	}
	var results []<-chan string
	for i, step := range steps {
		opts := at(step.level)
		opts.Line = line
		results = append(results, h.Go(func() (saw string) {
			err := pgslots.BeginFunc(t.Context(), pool, opts, func(tx pgx.Tx) error {
				err := tx.QueryRow(t.Context(), `SELECT concat_ws(' ', current_setting('transaction_isolation'),
					current_setting('transaction_read_only'), (SELECT count(*) FROM once), '')`).Scan(&saw)
				_, _ = tx.Exec(t.Context(), step.sql)
				return err
			})
			if errors.Is(err, pgx.ErrTxCommitRollback) {
				return saw + "rolled back"
			}
			return saw + pgcall.SQLState(err)
		}))
		h.Await(t, "the Line's length", i+1, line.Len)
	}
	h.Check(t, first.Commit(t.Context()))
	for i, step := range steps {
		h.Equal(t, fmt.Sprint("transaction ", i), h.Receive(t, "its end", results[i]), step.wants)
	}
	db.AwaitNoLocks()
}

func TestTurnsKeepTheLimitWhenGoroutinesGiveUp(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	gauge, pool := db.Gauge(2), h.Pool(t, h.Route(t, db.LimitedRole(2).DSN), 6)
	line := pgslots.NewLineWith(pgslots.LineConfig{Turn: 50 * time.Millisecond})
	var goroutines sync.WaitGroup
	for i := range 40 {
		goroutines.Go(func() {
			opts := pgslots.Options{Line: line, Timeout: time.Duration(i%2*i) * 5 * time.Millisecond}
			if err := pgslots.BeginFunc(t.Context(), pool, opts, func(tx pgx.Tx) error {
				_, err := tx.Exec(t.Context(), "SELECT work()")
				return err
			}); err != nil && (opts.Timeout == 0 || !errors.Is(err, pgslots.ErrTimeout)) {
				t.Error(err)
			}
		})
	}
	goroutines.Wait()
	h.Equal(t, "calls beyond the limit", gauge.Excess(), 0)
	h.Equal(t, "the Line's length", line.Len(), 0)
	db.AwaitNoLocks()
}
