package proxy_test

import (
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// The threshold leaves a quick statement room for a stall. One that sleeps for justOver is slow, and for longSleep beyond doubt,
// even in a pipeline, where a stalled proxy starts its clock late.
const threshold, justOver, longSleep = 3 * time.Second, "3.2", "8"

// newSorting has a queue with slower_than. busy(1) runs, and waits for no lock, for as long as the gate is shut. busy(0) is quick.
func newSorting(t *testing.T, limit int) scene {
	t.Helper()
	s := newSleepyScene(t, limit, proxy.Config{MetricsListen: "127.0.0.1:0"})
	s.configure(fmt.Sprintf(`{"slower_than": %q}`, threshold))
	s.Admin.Exec(`INSERT INTO items VALUES (1), (2); CREATE FUNCTION busy(gate integer) RETURNS integer LANGUAGE plpgsql AS $$ BEGIN
		WHILE NOT pg_try_advisory_xact_lock_shared(7, gate) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN gate; END $$`)
	return s
}

func (s scene) configure(settings string) {
	s.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", s.role.Name, settings)
}

func (s scene) shutGate() (open func()) {
	s.Admin.Exec("SELECT pg_advisory_lock(7, 1)")
	return func() { s.Admin.Exec("SELECT pg_advisory_unlock(7, 1)") }
}

// startRunning starts a statement in a new session, and returns once the server runs it.
func (s scene) startRunning(sql string) h.Waiter {
	client := s.client()
	result := client.Start(sql)
	h.AwaitValue(s.Admin, true, "SELECT state = 'active' AND query = $2 FROM pg_stat_activity WHERE pid = $1", client.PID, sql)
	return h.Waiter{Session: client, Result: result}
}

func (s scene) awaitOverdue(runs ...h.Waiter) {
	for _, run := range runs {
		h.AwaitValue(s.Admin, true, "SELECT clock_timestamp() - query_start > $2 FROM pg_stat_activity WHERE pid = $1", run.PID, 2*threshold)
	}
}

func (s scene) counted(kind string) int {
	match := regexp.MustCompile(`pgslots_proxy_statements_total\{.*kind="` + kind + `".*\} (\d+)`).FindStringSubmatch(s.fetch("/metrics"))
	if match == nil {
		return 0
	}
	count, _ := strconv.Atoi(match[1])
	return count
}

func (s scene) awaitLog(text string) {
	h.Await(s.t, text, true, func() bool { return strings.Contains(s.log.String(), text) })
}

func TestOnlyASlowShapeNeedsASlotHoweverItArrives(t *testing.T) {
	s := newSorting(t, 0)
	s.shut()
	const slow, quick = "SELECT pg_sleep(0) FROM items WHERE id IN (2, 3) /* again */", "SELECT id FROM items WHERE id = 1"
	s.client().Exec("SELECT pg_sleep(" + longSleep + ") FROM items WHERE id IN (1)")
	s.awaitLog(`msg="a shape has become slow"`)
	h.Contains(t, s.log.String(), `shape="select pg_sleep(?) from items where id in (?)"`)

	all := map[string]func(*raw, string) string{
		"EXECUTE": func(client *raw, sql string) string {
			client.send(simple("DEALLOCATE ALL; PREPARE p AS " + sql)).until("Ready")
			return client.send(simple("EXECUTE p")).until("Ready")
		},
		"a cursor": func(client *raw, sql string) string {
			return batch{"extended", []string{"BEGIN", "DECLARE c CURSOR FOR " + sql, "FETCH ALL FROM c", "ROLLBACK"}}.run(client)
		},
		"after a write": func(client *raw, sql string) string {
			return batch{"simple", []string{"BEGIN", "DELETE FROM items WHERE id = 9", sql, "ROLLBACK"}}.run(client)
		},
		"in a pipeline": func(client *raw, sql string) string {
			return batch{"one pipeline", []string{quick, sql, quick}}.run(client)
		},
		"in a block": func(client *raw, sql string) string {
			return batch{"simple", []string{"BEGIN; " + sql + "; COMMIT", "ROLLBACK"}}.run(client)
		},
	}
	for name, way := range ways {
		all[name] = way
	}
	for name, send := range all {
		client := connectRaw(t, s.dsn(s.role.DSN))
		h.Contains(t, name+": "+send(client, slow), "55Q02")
		if answer := send(client, quick); !strings.Contains(answer, "[1]") || strings.Contains(answer, "Error") {
			t.Errorf("%s: the quick one gave %s", name, answer)
		}
	}
	s.client().Exec("SELECT 'slot_wait' AS slot_hold FROM items").Fails("55Q02", "SELECT slot_acquire()")
	h.Equal(t, "slow, and some quick and trials", fmt.Sprint(s.counted("slow"), s.counted("quick") > len(all), s.counted("trial") >= 3), fmt.Sprint(len(all)+1, true, true))
}

func TestEachStatementHasItsOwnTimeAndAllOfIt(t *testing.T) {
	s := newSorting(t, 1)
	const before, after = "SELECT 1 FROM items", "SELECT 2 AS two FROM items"
	client := connectRaw(t, s.dsn(s.role.DSN))
	batch{"simple", []string{before, after}}.run(client)
	batch{"one pipeline", []string{before, "SELECT pg_sleep(" + longSleep + ")", after}}.run(client)
	const bySQL, byProtocol = "SELECT pg_sleep(1.1) AS a FROM generate_series(1, 6)", "SELECT pg_sleep(1.1) AS b FROM generate_series(1, 6)"
	client.send(simple("BEGIN; DECLARE c CURSOR FOR " + bySQL)).until("Ready")
	client.send(messages{&pgproto3.Parse{Query: byProtocol}, &pgproto3.Bind{DestinationPortal: "p"}}, syncPoint).until("Ready")
	for range 6 {
		client.send(simple("FETCH 1 FROM c")).until("Ready")
		client.send(messages{&pgproto3.Execute{Portal: "p", MaxRows: 1}}, syncPoint).until("Ready")
	}
	client.send(simple("COMMIT")).until("Ready")
	s.Hold(s.role)
	s.shut()
	for sql, isSlow := range map[string]bool{before: false, after: false, "SELECT pg_sleep(0)": true, bySQL: true, byProtocol: true} {
		h.Equal(t, sql, strings.Contains(ways["simple"](client, sql), "55Q02"), isSlow)
	}
}

func TestACursorIsTimedWhereItsWorkHappens(t *testing.T) {
	s := newSorting(t, 0)
	s.shut()
	s.Admin.Exec(`CREATE FUNCTION opened(seconds float8) RETURNS refcursor LANGUAGE plpgsql AS $$ DECLARE c refcursor := 'r';
		BEGIN OPEN c FOR SELECT pg_sleep(seconds); RETURN c; END $$`)
	client := connectRaw(t, s.dsn(s.role.DSN))
	refused := func(way string, statements ...string) bool {
		return strings.Contains(batch{way, statements}.run(client), "55Q02")
	}
	for _, seconds := range []string{longSleep, "0"} {
		h.Equal(t, "held", refused("extended", "BEGIN", "DECLARE c CURSOR WITH HOLD FOR SELECT pg_sleep("+seconds+")", "COMMIT"), seconds == "0")
		h.Equal(t, "a function's", refused("simple", "BEGIN", "SELECT opened("+seconds+")", "FETCH ALL FROM r", "COMMIT"), seconds == "0")
		h.Equal(t, "a fetch of what is held", refused("simple", "FETCH 1 FROM c"), false)
	}
	// A trial that is never forgotten would leave no room for the next.
	client.send(simple("BEGIN; DECLARE q CURSOR FOR TABLE items")).until("Ready")
	client.send(messages{&pgproto3.Close{ObjectType: 'P', Name: "q"}}, simple("COMMIT")).until("Ready")
	h.Equal(t, "a new shape", refused("simple", "SELECT count(*) FROM items"), false)
}

func TestNoSnapshotIsTakenBeforeALock(t *testing.T) {
	s := newSorting(t, 1)
	s.configure(`{"slower_than": "300ms"}`)
	s.Admin.Exec("CREATE TABLE others (); GRANT ALL ON others TO PUBLIC")
	client := s.client()
	for id := 3; id <= 4; id++ {
		writer := s.Connect(s.role).Exec("BEGIN").Exec("INSERT INTO items VALUES ($1)", id)
		locked := client.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ").Exec("LOCK others").Start("LOCK items")
		h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM pg_locks WHERE pid = $1 AND clock_timestamp() - waitstart > '600ms'", client.PID)
		writer.Exec("COMMIT")
		h.Check(t, h.Receive(t, "the lock", locked))
		h.Expect(client, id, "SELECT count(*) FROM items")
		client.Exec("COMMIT")
	}
}

func TestAStatementThatNeedNotWaitCostsNoRoundTrip(t *testing.T) {
	s := newSorting(t, 0)
	free := s.Role("free")
	s.configure(`{"key_from": "app.tenant", "slower_than": "1min"}`)
	s.Admin.Exec("GRANT ALL ON items TO PUBLIC; SELECT pgslots.create_queue('jobs', 0)").
		Exec("SELECT pgslots.bind_role_when('jobs', role, 'pgslots.tag.job', 'export*') FROM unnest($1::text[]) role", []string{s.role.Name, free.Name})
	const transactions = "SELECT split_part(virtualtransaction, '/', 2)::integer FROM pg_locks WHERE pid = pg_backend_pid() LIMIT 1"
	for _, dsn := range []string{s.role.DSN, free.DSN} {
		client := h.Connect(t, s.dsn(dsn))
		h.Value[int](client, transactions)
		started, first := time.Now(), h.Value[int](client, transactions)
		for i := range 100 {
			client.Exec(fmt.Sprintf("BEGIN; SET LOCAL app.tenant = %d", i)).Exec(fmt.Sprintf("TABLE items /*job='mail%d'*/", i)).Exec("COMMIT")
		}
		// A look at the rules takes up to five transactions. One is due every 400 ms.
		extra := h.Value[int](client, transactions) - first - 101
		h.Equal(t, fmt.Sprint(extra, " more transactions are those of the looks"), extra <= 5*(2+int(time.Since(started)/(400*time.Millisecond))), true)
	}
}

func TestUnknownShapesAreTriedAsManyAtOnceAsThereAreSlots(t *testing.T) {
	s := newSorting(t, 2)
	s.client().Exec("TABLE items")
	open := s.shutGate()
	var runs []h.Waiter
	for i := range 4 {
		runs = append(runs, s.startRunning(fmt.Sprintf("SELECT busy(1) AS c%d", i)))
	}
	s.AwaitCounts(2, 0)
	s.awaitOverdue(runs...)
	runs = append(runs, s.WaitIn(s.client(), "SELECT busy(1) AS c4"), s.WaitIn(s.client(), "SELECT busy(1) AS c0"))
	s.client().Exec("TABLE items")

	// A new quick shape waits until someone asks for it again. The first then leaves the line, wherever it stands.
	for i, begin := range []string{"", "BEGIN", "BEGIN; TABLE items"} {
		sql := fmt.Sprintf("SELECT count(*) AS c%d FROM items", i)
		first := s.WaitIn(s.client().Exec(begin), sql)
		s.client().Exec(sql)
		first.Admitted().Exec("TABLE items")
		s.AwaitCounts(2, 2)
	}
	open()
	for _, run := range runs {
		run.Admitted()
	}
	s.AwaitCounts(0, 0)
}

func TestAQuickShapeIsSlowWhileSeveralAreOverdueAndFindsItsWayBack(t *testing.T) {
	s := newSorting(t, 1)
	s.client().Exec("SELECT busy(0)")
	holder, open := s.Hold(s.role), s.shutGate()
	runs := []h.Waiter{s.startRunning("SELECT busy(1)"), s.startRunning("SELECT busy(1)")}
	s.awaitOverdue(runs...)
	waiter := s.WaitIn(s.client(), "SELECT busy(0)")
	open()
	waiter.Admitted()

	for range 3 {
		s.client().Exec("SELECT pg_sleep(0) AS x")
	}
	for range 3 {
		s.client().Exec("SELECT pg_sleep(" + justOver + ") AS x")
	}
	waiter = s.WaitIn(s.client(), "SELECT pg_sleep(0) AS x")
	holder.Exec("COMMIT")
	waiter.Admitted()
	s.Hold(s.role)
	s.client().Exec("SELECT pg_sleep(0) AS x").Exec("SELECT pg_sleep(0) AS x")
	s.awaitLog(`msg="a shape has become quick"`)
}

func TestAWaitForARowMakesNoShapeSlow(t *testing.T) {
	s := newSorting(t, 0)
	s.shut()
	update := func(id int) string { return fmt.Sprintf("UPDATE items SET id = id WHERE id = %d", id) }
	s.client().Exec(update(1))
	locker := h.Connect(t, s.DSN).Exec("BEGIN").Exec(update(1))
	var blocked []h.Waiter
	for range 2 {
		blocked = append(blocked, s.startRunning(update(1)), s.startRunning(update(1)))
		s.awaitOverdue(blocked...)
	}
	s.client().Exec(update(2))
	locker.Exec("COMMIT")
	for _, client := range blocked {
		client.Admitted().Exec(update(1))
	}
}

func TestAShapeCanBeSlowForOneTenantOnly(t *testing.T) {
	t.Parallel()
	const report = "SELECT pg_sleep($1)"
	for name, c := range map[string]struct {
		keyFrom string
		run     func(client *h.Session, tenant, seconds string) error
	}{
		"SET LOCAL": {"app.tenant", func(client *h.Session, tenant, seconds string) error {
			return client.Exec("ROLLBACK; BEGIN; SET LOCAL app.tenant = "+tenant).Try(report, seconds)
		}},
		"a parameter": {"app.tenant", func(client *h.Session, tenant, seconds string) error {
			return client.Exec("ROLLBACK; BEGIN").Exec("SELECT set_config('app.tenant', $1, true)", tenant).Try(report, seconds)
		}},
		"a tag": {"pgslots.tag.tenant", func(client *h.Session, tenant, seconds string) error {
			return client.Try(report+" /*tenant='"+tenant+"'*/", seconds)
		}},
		"no keys": {"", func(client *h.Session, tenant, seconds string) error {
			return client.Exec("SET app.tenant = "+tenant).Try(report, seconds)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSorting(t, 0)
			s.configure(`{"max_waiting": 0, "key_from": "` + c.keyFrom + `"}`)
			client := s.client()
			h.Check(t, c.run(client, "small", "0"))
			h.Check(t, c.run(client, "large", longSleep))
			h.Check(t, c.run(client, "large", justOver))
			h.WantSQLState(t, "the large tenant", c.run(client, "large", "0"), "55Q02")
			h.Check(t, c.run(client, "small", "0"))
			h.Check(t, c.run(client, "new", "0"))
		})
	}
}

func TestALargeTenantThatComesFirstGetsNoSmallOneRefused(t *testing.T) {
	s := newSorting(t, 0)
	s.configure(`{"max_waiting": 0}`)
	client := s.client().Exec("SELECT pg_sleep(" + longSleep + ") /*tenant='large'*/")
	client.Fails("55Q02", "SELECT pg_sleep(0) /*tenant='large'*/")
	client.Exec("SELECT pg_sleep(0) /*tenant='small'*/")
}

func TestAWaiterThatBlocksAnyoneGoesAhead(t *testing.T) {
	s := newSorting(t, 1)
	s.client().Exec("SELECT pg_sleep(" + longSleep + ")")
	s.Hold(s.role)
	innocent := s.WaitIn(s.client().Exec("BEGIN; UPDATE items SET id = id WHERE id = 2"), "SELECT pg_sleep("+justOver+")")
	// Only a waiter that gives way heeds a bystander's advisory lock, so this would wait for ever under the rule for others.
	for i, lock := range []string{"BEGIN; UPDATE items SET id = id WHERE id = 1", "BEGIN; SELECT pg_advisory_xact_lock(42)", "SELECT pg_advisory_lock(43)"} {
		waiter := s.WaitIn(s.client().Exec(lock), "SELECT pg_sleep("+justOver+")")
		bystander := h.Connect(t, s.DSN).Start(lock + "; ROLLBACK")
		waiter.Admitted().Exec("SELECT pg_advisory_unlock_all(); COMMIT")
		h.Check(t, h.Receive(t, "the bystander", bystander))
		h.Equal(t, "went ahead", s.counted("went_ahead"), i+1)
	}
	s.StaysAtHead(innocent, 0)
	s.awaitLog("a waiter went ahead")
	s.SetLimit(s.role, 2)
	innocent.Admitted().Exec("COMMIT")
}

// dawdling is over the threshold of its test, which is one that even a large result meets on a busy machine.
const dawdling = 10100 * time.Millisecond

// dawdler gives one line of COPY data, late.
type dawdler struct{}

func (dawdler) Read(p []byte) (int, error) {
	time.Sleep(dawdling)
	return copy(p, "3\n"), io.EOF
}

func TestAClientsOwnDelayIsNoPartOfATime(t *testing.T) {
	s := newSorting(t, 0)
	s.shut()
	s.configure(`{"slower_than": "10s", "active_limit": 2}`)
	writer, reader := s.client(), connectRaw(t, s.dsn(s.role.DSN))
	reader.send(simple("SELECT repeat('x', 12000000)"))
	_, err := writer.Conn.PgConn().CopyFrom(t.Context(), dawdler{}, "COPY items FROM STDIN")
	h.Check(t, err)
	reader.until("Ready")
	s.SetLimit(s.role, 0)
	_, err = s.client().Conn.PgConn().CopyFrom(t.Context(), strings.NewReader("4\n"), "COPY items FROM STDIN")
	h.Check(t, err)
	s.client().Exec("SELECT repeat('x', 1)")
	h.Equal(t, "a shape became slow", strings.Contains(s.log.String(), "has become"), false)
}

func TestAChangeOfSlowerThanReachesOpenConnectionsAndAParentsChildren(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.shut()
	client := s.client()
	follows := func(settings string, passes bool) {
		s.configure(settings)
		h.Await(t, settings, passes, func() bool { return client.Try("TABLE items") == nil })
	}
	s.Admin.Exec(`SELECT pgslots.configure_queue(pgslots.create_queue('total', 0), '{"slower_than": "1min"}')`)
	follows(`{}`, false)
	follows(`{"slower_than": "1min"}`, true)
	follows(`{"slower_than": null, "parent": "total"}`, false)
	follows(`{"active_limit": null}`, true)
}

func TestQuickStatementsAreNeitherBypassersNorWouldTheyWait(t *testing.T) {
	s := newSorting(t, 0)
	s.client().Exec("SELECT pg_sleep(" + longSleep + ")").Exec("DISCARD ALL").Exec("BEGIN").Exec("TABLE items")
	direct := s.Connect(s.role).Exec("BEGIN").Exec("TABLE items")
	h.Expect(s.Admin, fmt.Sprint(direct.PID), "SELECT string_agg(pid::text, ' ') FROM pgslots.bypassers")

	s.configure(`{"observe": true}`)
	h.Expect(s.Admin, 0, "SELECT would_wait FROM pgslots.queues")
	s.client().Exec("BEGIN").Exec("SELECT pg_sleep(0)")
	h.Expect(s.Admin, 1, "SELECT would_wait FROM pgslots.queues")
	open := s.shutGate()
	defer open()
	direct.Start("SELECT busy(1)")
	h.AwaitValue(s.Admin, 2, "SELECT would_wait FROM pgslots.queues")
}

func TestATaggedStatementTakesASlotWhereverItStands(t *testing.T) {
	s := newScene(t, -1, proxy.Config{})
	s.Admin.Exec("SELECT pgslots.create_queue('jobs', 0), pgslots.bind_role_when('jobs', $1, 'pgslots.tag.job', 'Export*')", s.role.Name)
	client := s.client().Exec("BEGIN").Exec("INSERT INTO items VALUES (1) /*job='Mail'*/")
	waiter := s.WaitIn(client, "TABLE items /*job='ExportAll'*/")
	s.Admin.Exec("SELECT pgslots.alter_queue('jobs', 1)")
	waiter.Admitted()
	s.AwaitCounts(1, 0)
	client.Exec("COMMIT")
	s.AwaitNoLocks()
	h.Expect(s.Admin, 1, "SELECT count(*) FROM items")
}

func TestTheDatabasesOfAServerWideQueueShareItsTrials(t *testing.T) {
	s := newSorting(t, 1)
	other := h.NewDB(t)
	other.Admin.Exec(`SELECT pgslots.configure_queue(pgslots.set_role_limit($1, 1), '{"server_wide": true, "slower_than": "3s"}')`, s.role.Name).
		Exec("GRANT CONNECT ON DATABASE " + other.Name + " TO PUBLIC")
	s.configure(`{"server_wide": true}`)
	defer s.shutGate()()
	s.startRunning("SELECT busy(1)")
	h.Connect(t, s.dsn(s.role.DSN)+" dbname="+other.Name).Exec("BEGIN").Exec(work)
	other.AwaitCounts(1, 0)
}
