package history_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/ops/census"
	"github.com/pgslots/pgslots/internal/ops/history"
)

func TestMain(m *testing.M) { h.Main(m) }

// sample returns how many rows the first recorder wrote.
func sample(t *testing.T, db *h.DB, recorders ...*history.Recorder) (rows int) {
	t.Helper()
	now, err := census.Read(t.Context(), db.Admin.Conn)
	h.Check(t, err)
	for _, r := range recorders {
		r.Note(now)
		rows, err = r.Write(t.Context(), db.Admin.Conn)
		h.Check(t, err)
	}
	return rows
}

func waits(t *testing.T, s *h.Session, queue string) (all []history.Wait) {
	t.Helper()
	period := history.Period{From: time.Now().Add(-30 * 24 * time.Hour), To: time.Now().Add(time.Minute)}
	_, err := history.Waits(t.Context(), s.Conn, history.Selection{Period: period, Queue: queue}, func(w history.Wait) error {
		all = append(all, w)
		return nil
	})
	h.Check(t, err)
	return all
}

func TestEachWaitIsListedOnceBehindThoseWhoWereInItsWay(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, stranger := db.Role("app"), db.Role("stranger")
	for _, args := range [][]string{{"all", "2"}, {"keyed", "5", "--parent", "all", "--key-limit", "1"}, {"other", "5", "--parent", "all"}} {
		h.Succeed(t, h.CLI(t, nil, append([]string{"queue", "create", "--dsn", db.DSN}, args...)...))
		db.Admin.Exec("SELECT pgslots.grant_queue($1, $2)", args[0], role.Name)
	}
	recorders := []*history.Recorder{history.NewRecorder(), history.NewRecorder()}
	h.Equal(t, "rows written while nothing is held", sample(t, db, recorders...), 0)

	const keyed, other = "BEGIN; SET LOCAL pgslots.key = 'acme'; SELECT slot_acquire('keyed')", "BEGIN; SELECT slot_acquire('other')"
	sibling := db.Connect(role).Exec(other)
	sameKey := db.Connect(role).Exec(keyed).Exec("SELECT 'secret'")
	first, second := db.WaitIn(db.Connect(role), keyed), db.WaitIn(db.Connect(role), other)
	sample(t, db, recorders...)
	sample(t, db, recorders...)
	db.Admin.Exec("SELECT pg_cancel_backend($1)", second.PID)
	second.Refused("57014")
	sameKey.Exec("COMMIT")
	first.Admitted()
	sample(t, db, recorders...)

	describe := func(waits []history.Wait) (lines []string) {
		for _, w := range waits {
			lines = append(lines, fmt.Sprint(w.Queue, " ", w.KeyText(), " ", w.PIDText(), " ", w.Outcome, " behind ", w.Behind(), ": ", w.Holders[len(w.Holders)-1].QueryText()))
		}
		return lines
	}
	want := fmt.Sprintf("keyed acme %d admitted behind %d: SELECT 'secret'|other  %d ended behind %d,%[2]d: SELECT 'secret'", first.PID, sameKey.PID, second.PID, sibling.PID)
	h.Equal(t, "the waits", strings.Join(describe(waits(t, db.Admin, "")), "|"), want)
	h.Equal(t, "the parent's, for their own role", strings.Join(describe(waits(t, db.Connect(role), "all")), "|"), want)
	h.Equal(t, "a child's", len(waits(t, db.Admin, "other")), 1)

	outsider := db.Connect(stranger)
	h.Equal(t, "for another role", strings.Join(describe(waits(t, outsider, "")), "|"), strings.ReplaceAll(want, "SELECT 'secret'", ""))
	outsider.Fails("42501", "SELECT query FROM pgslots._history_ticket")
	outsider.Fails("42501", "SELECT pgslots.history_prune('1s', 1)")
	outsider.Fails("42501", "SELECT pgslots.history_record('[]', '[]')")

	peaks, err := history.Peaks(t.Context(), db.Admin.Conn, time.Now().Add(-time.Hour), 1000*24*time.Hour, "all", 1)
	h.Check(t, err)
	h.Equal(t, "the parent's peak", [4]int{len(peaks), peaks[0].Active, peaks[0].Limit, peaks[0].Waiting}, [4]int{1, 2, 2, 2})
}

func TestPruningKeepsEachMinutesLongestWaitThroughAStorm(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`
		INSERT INTO pgslots._history_ticket
		SELECT n, since, since + length * interval '1s', n, 1, 'ended', queue, NULL, 'app', '', repeat('x', 200), '{}'
		FROM (SELECT 1, 'expired', now() - interval '8 days', 50 UNION ALL SELECT 2, 'brief', now() - interval '6 days', 1
		      UNION ALL SELECT n, 'storm', now() - interval '2 hours', n FROM generate_series(3, 2000) n) t (n, queue, since, length);
		INSERT INTO pgslots._history_level
		SELECT now() - n * interval '5 min', 1, 0, seconds, 1, 1, 1, (n = 2000)::integer, 'storm' FROM generate_series(1, 3000) n, unnest('{10,300}'::integer[]) seconds`)
	h.Check(t, history.Prune(t.Context(), db.Admin.Conn, 7*24*time.Hour, 200_000))
	h.Expect(db.Admin, "brief storm 2000", "SELECT concat_ws(' ', min(queue), max(queue), max(id)) FROM pgslots._history_ticket WHERE queue <> 'expired'")
	h.Expect(db.Admin, true, "SELECT sum(pg_column_size(t.*)) BETWEEN 100000 AND 150000 AND min(id) = 2 FROM pgslots._history_ticket t")
	h.Expect(db.Admin, true, `SELECT sum(pg_column_size(l.*)) BETWEEN 30000 AND 50000 AND max(waiting) = 1 AND count(*) FILTER (WHERE seconds = 10) <= 24
		FROM pgslots._history_level l`)
}

func TestTheHistoryIsTheSameInAnyTimeZoneAndUnderAnySearchPath(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Hold(role)
	db.Wait(role)
	since := h.Value[time.Time](db.Admin, "SELECT since FROM pgslots.tickets WHERE state = 'waiting'")
	// No format for times has room for this offset. Packages that imitate other databases put functions before pg_catalog's.
	db.Admin.Exec(`SET TimeZone = 'FAR-100'; SET search_path = public, pg_catalog;
		CREATE FUNCTION "left"(text, integer) RETURNS text RETURN 'shadowed';
		CREATE FUNCTION statement_timestamp() RETURNS timestamptz RETURN timestamptz 'epoch';
		CREATE FUNCTION to_timestamp(numeric) RETURNS timestamptz RETURN timestamptz 'epoch';
		CREATE FUNCTION date_part(text, timestamptz) RETURNS float8 RETURN 0`)
	sample(t, db, history.NewRecorder())
	all := waits(t, db.Admin, "")
	h.Equal(t, "the waits", len(all), 1)
	h.Equal(t, "the wait", fmt.Sprint(all[0].Since, all[0].QueryText()), fmt.Sprint(since.UTC(), h.Acquire))
	peaks, err := history.Peaks(t.Context(), db.Admin.Conn, since.Add(-time.Hour), history.FineStep, "", 1)
	h.Check(t, err)
	h.Equal(t, "a peak at that time", len(peaks) == 1 && since.Sub(peaks[0].Start) < time.Minute, true)
}
