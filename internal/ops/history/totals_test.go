package history_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/history"
	"github.com/pgslots/pgslots/pgslots"
)

var always = history.Selection{Period: history.Period{From: time.Now().Add(-30 * 24 * time.Hour), To: time.Now().Add(24 * time.Hour)}}

// replay notes the queues as they are now once a second, as if from start on, and writes it all.
func replay(t *testing.T, db *h.DB, r *history.Recorder, start time.Time, seconds int) {
	t.Helper()
	now, err := census.Read(t.Context(), db.Admin.Conn)
	h.Check(t, err)
	for second := range seconds + 1 {
		now.Time = start.Add(time.Duration(second) * time.Second)
		r.Note(now)
	}
	r.NoteEnd()
	_, err = r.Write(t.Context(), db.Admin.Conn)
	h.Check(t, err)
}

func totals(t *testing.T, s *h.Session, selection history.Selection, by history.By) string {
	t.Helper()
	var lines []string
	_, err := history.Totals(t.Context(), s.Conn, selection, by, func(total history.Total) error {
		lines = append(lines, fmt.Sprint(total.NameText(by), " ", total.Figures))
		return nil
	})
	h.Check(t, err)
	return strings.Join(lines, "|")
}

func asTenant(key string) string {
	return "BEGIN; SET LOCAL pgslots.key = '" + key + "'; SELECT slot_acquire()"
}

func TestTotalsSayWhoHeldWaitedAndWasTurnedAway(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(8)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_limit": 2, "key_max_waiting": 1}')`, role.Name)
	quiet := db.Connect(role).Exec(asTenant("quiet")).Exec("SELECT 'other', now()")
	first, second := db.Connect(role).Exec(asTenant("noisy")).Exec("SELECT 1 IN (1, 2)"), db.Connect(role).Exec(asTenant("noisy")).Exec("select 7 in (3,4,5)")
	waiter := db.WaitIn(db.Connect(role).Exec("BEGIN; SET LOCAL pgslots.key = 'noisy'"), "SELECT slot_acquire()")
	start, one := time.Now().Add(-time.Minute), history.NewRecorder()
	replay(t, db, one, start, 4)
	replay(t, db, history.NewRecorder(), start.Add(2*time.Second), 4)
	h.Equal(t, "6 s by key, from two monitors", totals(t, db.Admin, always, history.ByKey), "noisy {12000 6000 0 6000 0 0}|quiet {6000 0 0 0 0 0}")
	h.Equal(t, "by query", totals(t, db.Connect(role), always, history.ByQuery),
		"select ? in (?,?,?) {12000 0 0 0 0 0}|select ?, now() {6000 0 0 0 0 0}|select slot_acquire() {0 6000 0 6000 0 0}")
	h.Equal(t, "for another role", totals(t, db.Connect(db.Role("stranger")), always, history.ByQuery), "(others) {18000 6000 0 0 0 0}")
	h.Equal(t, fmt.Sprint("whom a tenant at its own limit is behind, not ", quiet.PID), waits(t, db.Admin, "")[0].Behind(), fmt.Sprint(first.PID, ",", second.PID))

	// The first monitor has sampled 4 s of this wait.
	one.Count(history.Delay{Queue: role.Name, Key: "noisy", Role: role.Name, Shape: 1, PID: waiter.PID, Waited: 4300 * time.Millisecond, Outcome: pgslots.OutcomeTimeout})
	for i := range 50 {
		for range i + 1 {
			one.Count(history.Delay{Queue: role.Name, Key: fmt.Sprint("k", i), Role: role.Name, Shape: 1, Outcome: pgslots.OutcomeFull})
		}
	}
	replay(t, db, one, start.Add(4*time.Second), 0)
	h.Equal(t, "by role, with the proxy's counts", totals(t, db.Admin, always, history.ByRole), role.Name+" {18000 6300 0 6000 1275 1}")
	largest := always
	largest.Most = 1
	h.Equal(t, "the largest of each figure", totals(t, db.Admin, largest, history.ByKey), "noisy {12000 6300 0 6000 0 1}|k49 {0 0 0 0 50 0}|(others) {6000 0 0 0 1225 0}")
	h.Expect(db.Admin, true, "SELECT count(DISTINCT name) < 25 FROM pgslots.history_totals WHERE kind = 'key'")
}

func TestLongKeysAreToldApartAlikeInSamplesAndCounts(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, r := db.LimitedRole(8), history.NewRecorder()
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_limit": 2}')`, role.Name)
	const start = "exactly twenty-five bytes"
	for _, key := range []string{start, start + " 1", start + " 2", strings.Repeat("é", 20)} {
		db.Connect(role).Exec(asTenant(key))
		r.Count(history.Delay{Queue: role.Name, Key: key, Outcome: pgslots.OutcomeFull})
	}
	replay(t, db, r, time.Now(), 1)
	found := totals(t, db.Admin, always, history.ByKey)
	h.Equal(t, found, [3]int{strings.Count(found, " {1000 0 0 0 1 0}"), strings.Count(found, "...#"), strings.Count(found, start+" {")}, [3]int{4, 3, 1})
}

func TestAnObservedQueueRecordsWhoWouldHaveWaited(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"observe": true}')`, role.Name)
	holder := db.Hold(role)
	h.AwaitValue(db.Admin, true, "SELECT clock_timestamp() > since + '2ms' FROM pgslots.tickets")
	uncalled := db.Connect(role).Exec("BEGIN; SELECT 1")
	replay(t, db, history.NewRecorder(), time.Now(), 3)
	h.Equal(t, "the totals", totals(t, db.Admin, always, history.ByRole), role.Name+" {6000 3000 3000 0 0 0}")
	all := waits(t, db.Admin, "")
	h.Equal(t, "the waits", fmt.Sprintln(len(all), all[0].PIDText(), all[0].Outcome, all[0].Behind(), all[0].WaitedMs >= 2900), fmt.Sprintln(1, uncalled.PID, "observed", holder.PID, true))
	h.Expect(db.Admin, "2 1", "SELECT max(active) || ' ' || max(waiting) FROM pgslots.history_levels")
}

func TestAWaitKeepsItsEarlierHoldersWhenTheMonitorRestarts(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	earlier := db.Hold(role)
	later, last := db.Wait(role), db.Wait(role)
	sample(t, db, history.NewRecorder())
	earlier.Exec("COMMIT")
	later.Admitted()
	sample(t, db, history.NewRecorder())
	for _, w := range waits(t, db.Admin, "") {
		if *w.PID == last.PID {
			h.Equal(t, "its holders", len(w.Holders), 2)
			h.Contains(t, w.Behind(), fmt.Sprint(earlier.PID), fmt.Sprint(later.PID))
			return
		}
	}
	t.Fatal("the wait is not listed")
}

func TestEventsAreListedOnceAndShowStatementsOnlyToThoseWhoMaySeeThem(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, recorders := db.LimitedRole(1), []*history.Recorder{history.NewRecorder(), history.NewRecorder()}
	sample(t, db, recorders...)
	for _, command := range []string{"pause", "resume"} {
		h.Succeed(t, h.CLI(t, nil, command, role.Name, "--dsn", db.DSN))
		sample(t, db, recorders...)
	}
	recorders[0].Event(history.Event{Kind: history.Guard, Message: "cancelled", Role: role.Name, Query: "ALTER", InTheWay: "SELECT"})
	sample(t, db, recorders...)
	for s, want := range map[*h.Session]string{db.Admin: "ALTERSELECT", db.Connect(role): "ALTER", db.Connect(db.Role("stranger")): ""} {
		var events []history.Event
		_, err := history.Events(t.Context(), s.Conn, history.Selection{Period: always.Period, Queue: role.Name}, history.Into(&events))
		h.Check(t, err)
		var found []string
		for _, e := range events {
			found = append(found, e.Message+e.Query+e.InTheWay)
		}
		h.Equal(t, "the events", strings.Join(found, " "), "paused resumed cancelled"+want)
	}
}

func TestThinningKeepsTheSumsTheWorstTenantAndTheRareEvent(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`
		INSERT INTO pgslots._history_total
		SELECT date_bin('10s', now(), 'epoch') - n * interval '1 hour', k, NULL, CASE k WHEN 0 THEN 5000 ELSE 10 END, 1, 0, 0, 1, 0, 10, 'key', 'app',
		       CASE k WHEN 0 THEN 'worst' ELSE n || ' ' || k END
		FROM generate_series(1, 100) n, generate_series(0, 39) k;
		INSERT INTO pgslots._history_event SELECT n, now() - n * interval '1s', CASE n WHEN 2000 THEN 'guard' ELSE 'governor' END, 'app', 'x' FROM generate_series(1, 2000) n`)
	h.Check(t, history.Prune(t.Context(), db.Admin.Conn, 7*24*time.Hour, 200_000))
	h.Expect(db.Admin, "539000 4000 500000 t", `SELECT concat_ws(' ', sum(held_ms), sum(refused), sum(held_ms) FILTER (WHERE name = 'worst'), sum(pg_column_size(t.*)) <= 50000)
		FROM pgslots._history_total t`)
	h.Expect(db.Admin, true, "SELECT sum(pg_column_size(e.*)) BETWEEN 10000 AND 12500 AND bool_or(kind = 'guard') FROM pgslots._history_event e")
}

func TestTheHistoryOfSchema3OpensWholeAndItsMonitorMayStillRecord(t *testing.T) {
	t.Parallel()
	db := h.NewReleasedDB(t, 3)
	watcher := db.Role("watcher")
	db.Admin.Exec("GRANT EXECUTE ON FUNCTION pgslots.history_record, pgslots.history_prune TO " + watcher.Name)
	s := db.Connect(watcher).Exec(`SELECT pgslots.history_record(jsonb_agg(t), '[]') FROM (
		SELECT id, now() - interval '1 hour' AS since, now() AS until, id AS pid, 1 AS weight, state, 'app' AS queue, current_user AS role, 'SELECT 1' AS query, holders
		FROM (VALUES (1, 'active', '{}'::bigint[]), (2, 'admitted', '{1}')) v (id, state, holders)) t`)
	db.Upgrade()
	r := history.NewRecorder()
	r.Event(history.Event{Kind: history.Guard})
	_, err := r.Write(t.Context(), s.Conn)
	h.Check(t, err)
	h.Check(t, history.Prune(t.Context(), s.Conn, 24*time.Hour, 1e6))
	all := waits(t, s, "")
	h.Equal(t, "the wait", fmt.Sprintln(len(all), all[0].WaitedMs, all[0].Behind(), all[0].Holders[0].QueryText()), "1 3600000 1 SELECT 1\n")
}

func TestACountTakesBackTheSamplesOfItsOwnTenantOnAPooledConnection(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, r, start := db.LimitedRole(1), history.NewRecorder(), time.Now()
	db.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_limit": 1}')`, role.Name)
	db.Connect(role).Exec(asTenant("holder"))
	pooled := db.Connect(role)
	waiter := db.WaitIn(pooled, asTenant("first"))
	replay(t, db, r, start, 3)
	db.Admin.Exec("SELECT pg_cancel_backend($1)", pooled.PID)
	waiter.Refused("57014")
	r.Count(history.Delay{Queue: role.Name, Key: "first", PID: pooled.PID, Waited: 3500 * time.Millisecond})
	db.WaitIn(pooled.Exec("ROLLBACK"), asTenant("second"))
	replay(t, db, r, start.Add(4*time.Second), 0)
	r.Count(history.Delay{Queue: role.Name, Key: "second", PID: pooled.PID, Waited: 700 * time.Millisecond})
	replay(t, db, r, start.Add(4*time.Second), 0)
	h.Equal(t, "the totals", totals(t, db.Admin, always, history.ByKey), "holder {4000 0 0 0 0 0}|first {0 3500 0 0 0 0}|second {0 700 0 0 0 0}")
}

func TestAHugeKeyIsNotKeptWhole(t *testing.T) {
	t.Parallel()
	db, r := h.NewDB(t), history.NewRecorder()
	r.Count(history.Delay{Queue: "dropped", Key: strings.Repeat("é", 1<<20), Outcome: pgslots.OutcomeFull})
	replay(t, db, r, time.Now(), 0)
	h.Expect(db.Admin, true, "SELECT length(name) <= 1000 AND refused = 1 FROM pgslots.history_totals WHERE kind = 'key'")
}

// Many queues are to the default size as one is to this one: there is room for only a few steps.
func TestBusyQueuesDoNotPushTheWeekOutOfTheTotals(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`
		INSERT INTO pgslots._history_total
		SELECT date_bin('10s', now(), 'epoch') - age, k, NULL, 10, 1, 0, 0, 1, 0, 10, 'key', 'app', 'tenant ' || k
		FROM (SELECT n * interval '1 day' FROM generate_series(1, 6) n UNION SELECT n * interval '1 hour' FROM generate_series(1, 23) n
		      UNION SELECT n * interval '10s' FROM generate_series(0, 59) n) a (age), generate_series(1, 10) k`)
	h.Check(t, history.Prune(t.Context(), db.Admin.Conn, 7*24*time.Hour, 4*11_000))
	h.Expect(db.Admin, "890 t", "SELECT concat_ws(' ', sum(refused), sum(pg_column_size(t.*)) <= 11000) FROM pgslots._history_total t")
}
