package upkeep_test

import (
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/schema"
)

func TestAnUpgradeRefusesToStrandWaiters(t *testing.T) {
	t.Parallel()
	for version := range h.ReleasedScripts(t) {
		db := h.NewReleasedDB(t, version)
		waiter := db.Wait(db.LimitedRole(0))
		_, err := schema.Migrate(t.Context(), h.Config(t, db.DSN))
		h.Contains(t, h.WantSQLState(t, "the upgrade", err, "55006").Message, "pgslots disable")
		db.Admin.Exec("SELECT pgslots.set_enabled(false)")
		h.Equal(t, "version", db.Upgrade().To, schema.Latest)
		waiter.Admitted()
	}
}

// The clients send what the release's library and manual do, before, during and after the manual's steps for an upgrade.
func TestABusyServiceIsUpgradedWithNoFailedTransaction(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3).Impatient()
	limited, keyed, free := db.LimitedRole(2), db.LimitedRole(1), db.Role("free")
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_limit": 1}')`, keyed.Name)
	const wait, work = "SELECT pgslots.prepare_wait(); ", "SELECT pg_sleep(0.01); COMMIT"
	var stop atomic.Bool
	var clients sync.WaitGroup
	var rounds []*atomic.Int64
	repeat := func(round func() error) {
		count := new(atomic.Int64)
		rounds = append(rounds, count)
		clients.Go(func() {
			for ; !stop.Load(); count.Add(1) {
				if err := round(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	send := func(s *h.Session, messages ...string) func() error {
		return func() (err error) {
			for i := 0; i < len(messages) && err == nil; i++ {
				err = s.Try(messages[i])
			}
			return err
		}
	}
	for _, s := range []*h.Session{db.Connect(limited), db.Connect(keyed), db.Connect(keyed)} {
		repeat(func() error {
			if err := <-s.StartSlices("BEGIN; "+wait, h.NextSlice+wait, "slot_wait()"); err != nil {
				return err
			}
			return send(s, "SELECT pgslots.slot_reserve(); COMMIT AND CHAIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SELECT pgslots.slot_adopt()", work)()
		})
	}
	repeat(send(db.Connect(limited), h.Acquire, work))
	repeat(send(db.Connect(limited), wait+"SELECT pgslots.slot_hold(weight => 2)", "SELECT pg_sleep(0.01)", "SELECT pgslots.slot_release()"))
	repeat(send(db.Connect(free), h.Acquire+"; COMMIT"))
	awaitProgress := func() {
		for _, count := range rounds {
			earlier := count.Load()
			h.Await(t, "rounds of a client", true, func() bool { return count.Load() > earlier+1 || t.Failed() })
		}
	}
	defer clients.Wait()
	defer stop.Store(true)

	awaitProgress()
	h.Succeed(t, h.CLI(t, nil, "disable", "--dsn", db.DSN))
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", db.DSN))
	h.Succeed(t, h.CLI(t, nil, "enable", "--dsn", db.DSN))
	awaitProgress()
	stop.Store(true)
	clients.Wait()
	db.AwaitNoLocks()
}

func TestOldFunctionsStayWhileATransactionFromBeforeTheUpgradeIsOpen(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3)
	holder := db.Hold(db.LimitedRole(1))
	private := h.Value[[]string](db.Admin, `SELECT array_agg(oid::regprocedure::text) FROM pg_proc
		WHERE pronamespace = 'pgslots'::regnamespace AND starts_with(proname, '_')`)
	h.Contains(t, strings.Join(db.Upgrade().Warnings, " "), "Migrate again")
	h.Expect(db.Admin, "", "SELECT coalesce(string_agg(f, ' '), '') FROM unnest($1::text[]) f WHERE to_regprocedure(f) IS NULL", private)
	holder.Exec("SELECT slot_acquire()").Exec("COMMIT")
	h.Equal(t, "warnings", len(db.Upgrade().Warnings), 0)
	h.Expect(db.Admin, true, "SELECT to_regproc('pgslots._doze') IS NULL")
}

// To resolve a call, PostgreSQL looks up the argument types of every function that could be meant. If one of those types is
// dropped meanwhile, the call fails with "cache lookup failed", even in a transaction that began after the upgrade.
func TestNoCallOfANewFunctionLooksUpATypeThatGoes(t *testing.T) {
	t.Parallel()
	for version := range h.ReleasedScripts(t) {
		db := h.NewReleasedDB(t, version)
		holder := db.Hold(db.LimitedRole(1))
		h.Psql(t, db.DSN, script(t))
		db.Admin.Exec(`CREATE TEMP TABLE namesakes AS
			SELECT f.oid AS called, other.oid::regprocedure::text AS other, unnest(other.proargtypes) AS type
			FROM pg_proc f JOIN pg_proc other USING (pronamespace, proname)
			WHERE pronamespace = 'pgslots'::regnamespace AND other.oid <> f.oid
			  AND other.pronargs - other.pronargdefaults <= f.pronargs AND f.pronargs - f.pronargdefaults <= other.pronargs`)
		holder.Exec("COMMIT")
		h.Equal(t, "warnings", len(db.Upgrade().Warnings), 0)
		h.Expect(db.Admin, true, "SELECT to_regtype('pgslots._waiter') IS NULL AND EXISTS (SELECT FROM namesakes)")
		h.Expect(db.Admin, "", `SELECT coalesce(string_agg(DISTINCT other, ' '), '') FROM namesakes
			WHERE called IN (SELECT oid FROM pg_proc) AND type NOT IN (SELECT oid FROM pg_type)`)
	}
}

func TestCallsUnderWayOutliveAnUpgrade(t *testing.T) {
	t.Parallel()
	t.Run("queuing off", func(t *testing.T) { callsOutliveAnUpgrade(t, false, 1) })
	t.Run("a slot for each", func(t *testing.T) { callsOutliveAnUpgrade(t, true, 20) })
}

// The upgrade's transaction stops each call at its look at the rules, so that it goes on in its old code after the commit.
func callsOutliveAnUpgrade(t *testing.T, enabled bool, limit int) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3)
	role := db.LimitedRole(limit)
	db.Admin.Exec("SELECT pgslots.set_enabled($1)", enabled).Exec(`SELECT pg_advisory_lock(1);
		CREATE FUNCTION halt() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
			IF current_setting('test.halted', true) IS NULL THEN
				PERFORM set_config('test.halted', 'yes', false);
				ALTER TYPE pgslots._refresh_target ADD ATTRIBUTE a integer;
				PERFORM pg_advisory_xact_lock(1);
			END IF;
		END $$;
		CREATE EVENT TRIGGER halt ON ddl_command_start WHEN TAG IN ('CREATE VIEW') EXECUTE FUNCTION halt()`)
	calls := map[string]*h.Session{}
	for _, call := range []string{"slot_acquire()", "slot_try_acquire(weight => 2)", "slot_wait()", "slot_wait(hold => true)", "slot_reserve()", "slot_hold()"} {
		calls[call] = db.Connect(role)
	}
	var upgrade schema.Result
	upgraded := h.Go(func() (err error) {
		upgrade, err = schema.Migrate(t.Context(), h.Config(t, db.DSN))
		return err
	})
	const blocked = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
	h.AwaitValue(db.Admin, 1, blocked)
	results := map[string]<-chan error{"the upgrade": upgraded}
	for call, s := range calls {
		results[call] = s.Start("BEGIN; SELECT pgslots." + call + "; COMMIT")
	}
	h.AwaitValue(db.Admin, len(results), blocked)
	released := time.Now()
	db.Admin.Exec("SELECT pg_advisory_unlock(1)")
	for what, result := range results {
		if err := h.Receive(t, what, result); err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
	// The upgrade waits three seconds for the calls, and says so if one has taken longer.
	if time.Since(released) > 3*time.Second && strings.Contains(strings.Join(upgrade.Warnings, " "), "Migrate again") {
		db.Upgrade()
	}
	h.Expect(db.Admin, true, "SELECT to_regproc('pgslots._doze') IS NULL")
}
