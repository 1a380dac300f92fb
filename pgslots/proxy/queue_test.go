package proxy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sync/errgroup"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/load"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// forSimpleProtocol is what pgx demands before it will quote arguments itself.
const forSimpleProtocol = " standard_conforming_strings=on"

func TestTwoProxiesAndADirectCallerShareOneLine(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.NobodyIsAbsent()
	other := serve(t, s.DSN, proxy.Config{})
	holder := s.client().Exec(hold)
	var line []h.Waiter
	for range 2 {
		line = append(line, s.WaitIn(h.Connect(t, other.dsn(s.role.DSN)), hold), s.Wait(s.role), s.WaitIn(s.client().Exec("BEGIN"), work))
	}
	for i, waiter := range line {
		holder.Exec("SELECT 1")
		s.AwaitCounts(1, len(line)-i)
		holder.Exec("COMMIT")
		holder = waiter.Admitted()
	}
	holder.Fails("22012", "SELECT 1/0")
	s.AwaitCounts(1, 0)
	holder.Exec("ROLLBACK")
	s.AwaitNoLocks()
}

func TestPgxKeepsToTheLimitInEachQueryMode(t *testing.T) {
	s := newScene(t, 2, proxy.Config{})
	gauge := s.Gauge(2)
	var clients errgroup.Group
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		conn := h.Connect(t, s.dsn(s.role.DSN)+forSimpleProtocol+" default_query_exec_mode="+mode).Conn
		clients.Go(func() error {
			for i := range 3 {
				var sum int
				if err := conn.QueryRow(t.Context(), "SELECT work() + $1", i).Scan(&sum); err != nil || sum != i+1 {
					return fmt.Errorf("%s: got %d, %w", mode, sum, err)
				}
				if _, err := conn.Exec(t.Context(), "SELECT 1 / $1::integer", 0); !strings.Contains(fmt.Sprint(err), "22012") {
					return fmt.Errorf("%s: dividing by zero gave %w", mode, err)
				}
				var batch pgx.Batch
				batch.Queue("SELECT work()")
				batch.Queue("SELECT work()")
				if err := pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error { return tx.SendBatch(t.Context(), &batch).Close() }); err != nil {
					return fmt.Errorf("%s: %w", mode, err)
				}
			}
			return nil
		})
	}
	h.Check(t, clients.Wait())
	gauge.LimitHeld(45)
	s.AwaitNoLocks()
}

func TestTheWaitIsOutsideTheStatementAndItsSnapshot(t *testing.T) {
	s := newSleepyScene(t, 1, proxy.Config{})
	client := s.client().Exec("SET default_transaction_isolation = 'repeatable read'; SET statement_timeout = '3s'")
	holder := s.Hold(s.role).Exec("INSERT INTO items VALUES (1)")
	waiter := s.WaitIn(client, `CREATE TABLE seen AS SELECT count(*), statement_timestamp() AS began, current_setting('statement_timeout') FROM items`)
	s.StaysAtHead(waiter, 3200*time.Millisecond)
	freed := h.Value[time.Time](holder, "SELECT clock_timestamp()")
	holder.Exec("COMMIT")
	waiter.Admitted().Fails("57014", "SELECT pg_sleep(60)")
	h.Expect(s.Admin, true, "SELECT count = 1 AND began > $1 AND current_setting = '3s' FROM seen", freed)
	client.Exec("RESET statement_timeout").Exec("VACUUM items")
}

func TestEachTransactionOfAPipelineQueuesForItself(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Admin.Exec("BEGIN; LOCK items")
	watcher := h.Connect(t, s.DSN)
	client := connectRaw(t, s.dsn(s.role.DSN)).send(extended("INSERT INTO items VALUES (1)"), syncPoint, extended("INSERT INTO items VALUES (2)"), syncPoint)
	h.AwaitValue(watcher, 1, "SELECT active FROM pgslots.queues")
	between := s.Connect(s.role)
	admitted := between.Start(h.Acquire)
	h.AwaitValue(watcher, 1, "SELECT waiting FROM pgslots.queues")
	s.Admin.Exec("COMMIT")
	h.Check(t, h.Receive(t, "admission", admitted))
	s.AwaitCounts(1, 1)
	h.Expect(between, 1, "SELECT count(*) FROM items")
	between.Exec("COMMIT")
	client.expect("ParseComplete, BindComplete, INSERT 0 1, Ready:I")
	client.expect("ParseComplete, BindComplete, INSERT 0 1, Ready:I")
}

func TestARefusalIsTheFailureOfTheClientsOwnStatement(t *testing.T) {
	waits := make(chan pgslots.Wait, 100)
	s := newScene(t, 0, proxy.Config{OnWait: func(_, _ string, wait pgslots.Wait) { waits <- wait }})
	client := connectRaw(t, s.dsn(s.role.DSN))
	s.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '1ms')", s.role.Name)
	client.send(simple("INSERT INTO items VALUES (1)")).expect("Error:55Q01, Ready:I")
	h.ErrorIs(t, (<-waits).Err, pgslots.ErrTimeout)
	s.shut()
	h.Equal(t, "before the Sync", client.send(extended("INSERT INTO items VALUES (1)"), flush).until("Error"), "Error:55Q02")
	client.send(extended("INSERT INTO items VALUES (2)"), syncPoint).expect("Ready:I")
	h.Equal(t, "outcome", (<-waits).Outcome, pgslots.OutcomeFull)
	client.send(simple("SELECT random(), '" + strings.Repeat("x", 100_000) + "'")).expect("Error:55Q02, Ready:I")

	client.send(messages{&pgproto3.Parse{Name: "b", Query: "/* hi */ START TRANSACTION"}}, syncPoint).expect("ParseComplete, Ready:I")
	for want, begin := range map[string][]messages{
		"Error:55Q02": {simple("begin; TABLE items")},
		"BindComplete, START TRANSACTION, Error:55Q02": {{&pgproto3.Bind{PreparedStatement: "b"}, &pgproto3.Execute{}}, extended(work), syncPoint},
	} {
		client.send(begin...).expect(want + ", Ready:E")
		client.send(simple("INSERT INTO items VALUES (3)")).expect("Error:25P02, Ready:E")
		client.send(simple("ROLLBACK; INSERT INTO items VALUES (4)")).expect("Error:55Q02, Ready:E")
		client.send(simple("COMMIT")).expect("ROLLBACK, Ready:I")
	}

	client.send(simple(hold)).expect("Error:55Q02, Ready:E")
	s.SetLimit(s.role, 1)
	client.send(simple("ROLLBACK AND CHAIN")).expect("ROLLBACK, Ready:T")
	s.AwaitNoLocks()
	client.send(simple("COMMIT; SELECT (SELECT count(*) FROM items), array_agg(name) FROM pg_prepared_statements")).
		expect("COMMIT, RowDescription, [0 {b}], SELECT 1, Ready:I")
	s.AwaitNoLocks()
}

// JDBC closes what it no longer needs ahead of its next statement, which may be a simple query with no Sync after it.
func TestARefusalSparesTheClosesBeforeTheStatement(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	client := connectRaw(t, s.dsn(s.role.DSN))
	client.send(closing, closing, simple(work)).expect("CloseComplete, CloseComplete, Error:55Q02, Ready:I")
	client.send(closing, simple(hold), extended(work), syncPoint).expect("CloseComplete, Error:55Q02, Ready:E")
	client.expect("Error:25P02, Ready:E")
	client.send(closing, simple("ROLLBACK; TABLE items")).expect("CloseComplete, Error:55Q02, Ready:E")
	client.send(closing, simple("ROLLBACK")).expect("CloseComplete, ROLLBACK, Ready:I")
	client.send(closing, syncPoint).expect("CloseComplete, Ready:I")
}

func TestWhatNeedsNoSlotPassesAClosedQueue(t *testing.T) {
	s := newScene(t, 0, allQueries)
	s.shut()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeSimpleProtocol, pgx.QueryExecModeCacheStatement, pgx.QueryExecModeDescribeExec} {
		client := h.Connect(t, s.dsn(s.role.DSN)+forSimpleProtocol)
		for _, sql := range []string{
			"", "-- ping", ";", "BEGIN", "COMMIT", "CREATE UNIQUE INDEX CONCURRENTLY first ON items (id)", "reindex (verbose) table concurrently items",
			"SET work_mem = '1MB'", "SHOW work_mem", "RESET ALL", "LISTEN a", "UNLISTEN *", "CLOSE ALL", "SELECT pg_advisory_unlock_all()",
			"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query = 'none'",
			"REINDEX INDEX CONCURRENTLY first", "REINDEX (VERBOSE, CONCURRENTLY on) INDEX first", "DROP INDEX CONCURRENTLY first", "DISCARD ALL",
		} {
			rows, _ := client.Conn.Query(t.Context(), sql, mode)
			rows.Close()
			h.Check(t, rows.Err())
		}
		client.Fails("55Q02", "-- ping\nSELECT 1")
		client.Fails("55Q02", "DISCARD ALL; SELECT 1")
		client.Fails("55Q02", "REINDEX (CONCURRENTLY off) TABLE items")
	}
}

func TestANewLimitReachesOpenConnections(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	free := s.Role("free")
	client := h.Connect(t, s.dsn(free.DSN)).Exec(hold)
	s.AwaitNoLocks()
	client.Exec("COMMIT")
	s.Admin.Exec("SELECT pgslots.bind_role($1, $2)", s.role.Name, free.Name)
	h.Await(t, "the limit applying", true, func() bool { return client.Try(work) != nil })

	s.Admin.Exec("SELECT pgslots.unbind_role($1)", free.Name)
	h.Connect(t, s.dsn(s.DSN)).Exec("SET ROLE "+h.Ident(s.role.Name)).Fails("55Q02", work)
}

func TestADatabaseWithoutPgslotsPassesThroughAndAnyOtherFailureDoesNot(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	before := s.client().Exec(work)
	s.AwaitNoLocks()
	s.Admin.Exec("REVOKE EXECUTE ON FUNCTION pgslots.slot_wait FROM PUBLIC")
	before.Fails("42501", work)
	s.Admin.Exec("DROP SCHEMA pgslots CASCADE")
	h.Expect(before, 0, "SELECT count(*) FROM items")
	h.Expect(s.client(), 0, "SELECT count(*) FROM items")
	h.Equal(t, "log lines", strings.Count(s.log.String(), "not installed"), 1)
}

func TestAClientThatAcquiresToo(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	pool := h.Pool(t, s.dsn(s.role.DSN), 4)
	for _, isolation := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
		h.Check(t, pgslots.BeginFunc(t.Context(), pool, pgslots.Options{TxOptions: pgx.TxOptions{IsoLevel: isolation}}, func(tx pgx.Tx) error {
			_, err := tx.Exec(t.Context(), "SELECT slot_acquire()")
			s.AwaitCounts(1, 0)
			return err
		}))
		s.AwaitNoLocks()
	}

	// With spare slots a load would widen, and its lanes would queue behind their own leader.
	s.SetLimit(s.role, 2)
	group, err := load.OpenGroup(t.Context(), pool, load.Options{Lanes: 3})
	h.Check(t, err)
	h.Equal(t, "lanes", group.Lanes(), 1)
	h.Check(t, group.Close(t.Context()))
	s.AwaitNoLocks()
}

func TestAHoldersSessionStateIsItsOwn(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	client := s.client().Exec("SELECT pg_advisory_lock(7)")
	holder := s.Hold(s.role)
	waiter := s.WaitIn(client, "SELECT pg_advisory_unlock_all(), count(*) FROM items")
	holder.Exec("COMMIT")
	waiter.Admitted().Exec("RESET ALL").Exec("DEALLOCATE ALL").Exec("DISCARD ALL").Exec(work)
	s.AwaitNoLocks()
	h.Equal(t, "notices", len(client.Notices), 0)

	s.Admin.Exec("SELECT pgslots.alter_queue($1, idle_timeout => '50ms')", s.role.Name)
	client.Exec(hold)
	s.Hold(s.role)
	client.Fails("25P03", "SELECT 1")
}

func TestAWaiterGetsItsNotificationsAndIfAskedItsPosition(t *testing.T) {
	s := newScene(t, 1, proxy.Config{NotifyPosition: true})
	client := s.client().Exec("LISTEN news")
	s.Admin.Exec("NOTIFY news, 'idle'")
	s.AwaitNoLocks()
	holder, ahead := s.Hold(s.role), s.Wait(s.role)
	waiter := s.WaitIn(client, work)
	holder.Exec("NOTIFY news, 'waiting'; COMMIT")
	ahead.Admitted().Exec("COMMIT")
	waiter.Admitted()
	for _, want := range []string{"idle", "waiting"} {
		notification, err := client.Conn.WaitForNotification(t.Context())
		h.Check(t, err)
		h.Equal(t, "payload", notification.Payload, want)
	}
	h.Equal(t, "notices", len(client.Notices), 1)
	h.Contains(t, client.Notices[0].Message, "position 2")
}

func TestTheProxysOwnCallsWaitForNoSafeSnapshot(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	s.Connect(s.role).Exec("BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO items VALUES (1)")
	client := h.Connect(t, s.dsn(s.role.DSN)+" default_transaction_isolation=serializable default_transaction_read_only=on default_transaction_deferrable=on")
	client.Exec("BEGIN NOT DEFERRABLE").Exec(work)
	h.Expect(client, "serializable", "SHOW transaction_isolation")
	s.AwaitCounts(1, 0)
	client.Exec("COMMIT")
	s.AwaitNoLocks()
}

func TestEndingNoTransactionNeedsNoSlot(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.WaitIn(s.client().Exec("ROLLBACK").Exec("commit;"), "COMMIT; TABLE items")
}
