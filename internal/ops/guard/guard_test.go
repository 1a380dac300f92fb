package guard_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/ops/guard"
	"github.com/pgslots/pgslots/pgslots"
)

func TestMain(m *testing.M) { h.Main(m) }

const canceled = "57014"

// shop has tables that every role may use, and that its owner may change.
type shop struct {
	*h.DB
	t       *testing.T
	owner   string
	log     h.Transcript
	cancels chan guard.Cancel
}

func newShop(t *testing.T) *shop {
	t.Parallel()
	s := &shop{DB: h.NewDB(t), t: t, cancels: make(chan guard.Cancel, 100)}
	owner := s.Role("owner")
	s.owner = owner.DSN
	s.Admin.Exec("GRANT CREATE ON SCHEMA public TO " + owner.Name)
	for _, table := range []string{"orders", "items", "notes", "tags"} {
		s.Admin.Exec(fmt.Sprintf("CREATE TABLE %s (id int PRIMARY KEY); INSERT INTO %[1]s VALUES (1); GRANT ALL ON %[1]s TO PUBLIC; ALTER TABLE %[1]s OWNER TO %s", table, owner.Name))
	}
	return s
}

func (s *shop) guard(dsn string, after time.Duration) *prometheus.Registry {
	ctx, stop := context.WithCancel(context.Background())
	registry, config := prometheus.NewRegistry(), h.Config(s.t, dsn)
	ended := h.Go(func() error {
		return guard.Run(ctx, config, guard.Options{
			After: after, Logger: slog.New(slog.NewTextHandler(&s.log, nil)), Metrics: registry,
			OnCancel: func(_ context.Context, c guard.Cancel) { s.cancels <- c },
		})
	})
	s.t.Cleanup(func() {
		stop()
		h.Check(s.t, h.Receive(s.t, "the guard's end", ended))
	})
	return registry
}

// blocked starts statements, and returns once they wait for a lock or have ended.
func (s *shop) blocked(dsn, sql string) h.Waiter {
	session := h.Connect(s.t, dsn)
	w := h.Waiter{Session: session, Result: session.Start(sql)}
	h.Await(s.t, sql, true, func() bool {
		return len(w.Result) > 0 || h.Value[bool](s.Admin, "SELECT pg_blocking_pids($1) <> '{}'", w.PID)
	})
	return w
}

// pileUp puts a change behind a report, and a read behind that.
func (s *shop) pileUp(dsn, table string) (report *h.Session, change, read h.Waiter) {
	report = h.Connect(s.t, s.DSN).Exec("BEGIN; TABLE " + table)
	change = s.blocked(dsn, "ALTER TABLE "+table+" ADD note text DEFAULT 'secret sesame'")
	return report, change, s.blocked(s.DSN, "TABLE "+table)
}

func (s *shop) awaitLog(text string, times int) {
	h.Await(s.t, text, times, func() int { return strings.Count(s.log.String(), text) })
}

func (s *shop) counts(registry *prometheus.Registry) string {
	families, err := registry.Gather()
	h.Check(s.t, err)
	var text strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&text, family)
		h.Check(s.t, err)
	}
	problems, err := testutil.GatherAndLint(registry)
	h.Check(s.t, err)
	h.Equal(s.t, "problems", len(problems), 0)
	return text.String()
}

func TestItCancelsTheWaitingChangeAndSaysWhoWasInItsWay(t *testing.T) {
	s := newShop(t)
	report, change, read := s.pileUp(s.owner, "orders")
	write := s.blocked(s.DSN, "INSERT INTO orders VALUES (2)")
	registry := s.guard(s.DSN, 300*time.Millisecond)
	change.Refused(canceled)
	read.Admitted()
	write.Admitted()
	report.Exec("COMMIT")

	c := h.Receive(t, "the report", s.cancels)
	h.Equal(t, "the cancel", fmt.Sprint(c.Change.PID, c.Table, c.Mode, c.Behind, c.Stood >= 300*time.Millisecond, len(c.InTheWay), c.InTheWay[0].PID),
		fmt.Sprint(change.PID, "public.orders", "AccessExclusiveLock", 2, true, 1, report.PID))
	h.Contains(t, s.log.String(), "ALTER TABLE orders", "behind=2", fmt.Sprintf("pid %d of", report.PID), "idle in a transaction", "TABLE orders")
	h.Equal(t, "a secret in the log", strings.Contains(s.log.String(), "sesame"), false)
	h.Contains(t, s.counts(registry), `outcome="canceled"} 1`, `outcome="denied"} 0`, `"} 1`+"\n")
}

func TestItCancelsAChangeThatHasOneTableAndWaitsForAnother(t *testing.T) {
	s := newShop(t)
	h.Connect(t, s.DSN).Exec("BEGIN; INSERT INTO orders VALUES (2)")
	change := s.blocked(s.owner, "ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES orders")
	write := s.blocked(s.DSN, "INSERT INTO items VALUES (2)")
	s.guard(s.DSN, time.Millisecond)
	change.Refused(canceled)
	write.Admitted()
}

func TestItLeavesEveryOtherWaitAlone(t *testing.T) {
	s := newShop(t)
	role := s.LimitedRole(1)
	inTheWay := h.Connect(t, s.DSN).Exec("BEGIN; LOCK items; TABLE notes; UPDATE tags SET id = 1")
	holder := s.Hold(role)
	waits := []h.Waiter{
		// Behind a change that has its lock, a change with nobody behind it, and an index build with another behind it.
		s.blocked(s.DSN, "TABLE items"), s.blocked(s.DSN, "TABLE items"),
		s.blocked(s.owner, "ALTER TABLE notes ADD note text"),
		s.blocked(s.owner, "CREATE INDEX CONCURRENTLY ON tags (id)"), s.blocked(s.owner, "ALTER TABLE tags SET (fillfactor = 90)"),
		// Waits for a row, and in one of our lines.
		s.blocked(s.DSN, "UPDATE tags SET id = 1"), s.blocked(s.DSN, "UPDATE tags SET id = 1"),
		s.Wait(role), s.Wait(role),
	}
	s.guard(s.DSN, time.Millisecond)
	// The guard has seen all of those by the time that it ends a later pile-up.
	_, change, _ := s.pileUp(s.owner, "orders")
	change.Refused(canceled)
	s.awaitLog("canceled a statement", 1)
	for i, w := range waits {
		h.Equal(t, fmt.Sprint("the end of wait ", i), len(w.Result), 0)
	}
	inTheWay.Exec("COMMIT")
	holder.Exec("COMMIT")
}

func TestRequestsThatGiveUpSoonerAreStillAPileUp(t *testing.T) {
	s := newShop(t)
	h.Connect(t, s.DSN).Exec("BEGIN; TABLE orders")
	change := s.blocked(s.owner, "TRUNCATE orders")
	for i := range 3 {
		h.Connect(t, s.DSN).Exec(fmt.Sprintf("SET lock_timeout = %d", 70+i*13)).Start(
			"DO $$ BEGIN LOOP BEGIN PERFORM FROM orders; EXIT; EXCEPTION WHEN lock_not_available THEN NULL; END; END LOOP; END $$")
	}
	s.guard(s.DSN, 400*time.Millisecond)
	change.Refused(canceled)
}

func TestAChangeThatKeepsSteppingAsideIsNoPileUp(t *testing.T) {
	s := newShop(t)
	report := h.Connect(t, s.DSN).Exec("BEGIN; TABLE orders")
	change := s.blocked(s.owner, "SET lock_timeout = 50; "+
		"DO $$ BEGIN LOOP BEGIN TRUNCATE orders; EXIT; EXCEPTION WHEN lock_not_available THEN NULL; END; END LOOP; END $$")
	reader := h.Connect(t, s.DSN)
	reader.Start("DO $$ BEGIN WHILE EXISTS (TABLE orders) LOOP COMMIT; END LOOP; END $$")
	s.guard(s.DSN, 3*time.Second)
	s.awaitLog("guarding", 1)
	// Each of these takes the guard's time, for which it has then watched the first change too.
	for _, table := range []string{"items", "notes"} {
		_, other, _ := s.pileUp(s.owner, table)
		other.Refused(canceled)
	}
	report.Exec("COMMIT")
	change.Admitted()
}

func TestSeveralGuardsCancelOnce(t *testing.T) {
	s := newShop(t)
	for range 4 {
		s.guard(s.DSN, 200*time.Millisecond)
	}
	s.awaitLog("guarding", 4)
	for _, table := range []string{"orders", "items", "notes"} {
		_, change, _ := s.pileUp(s.owner, table)
		change.Refused(canceled)
		change.Exec("SELECT pg_sleep(0.05)")
		h.Equal(t, "the table", h.Receive(t, "the report", s.cancels).Table, "public."+table)
	}
	h.Equal(t, "further reports", len(s.cancels), 0)
}

func TestItSaysOnceThatItMayNotCancelASuperuser(t *testing.T) {
	s := newShop(t)
	role := s.Role("guard")
	s.Admin.Exec("GRANT pg_read_all_stats, pg_signal_backend TO " + role.Name)
	_, stays, _ := s.pileUp(s.DSN, "orders")
	registry := s.guard(role.DSN, time.Millisecond)
	s.awaitLog("only a superuser", 1)
	_, change, _ := s.pileUp(s.owner, "items")
	change.Refused(canceled)
	h.Equal(t, "the table", h.Receive(t, "the report", s.cancels).Table, "public.items")
	h.Contains(t, s.counts(registry), `outcome="canceled"} 1`, `outcome="denied"} 1`)
	h.Equal(t, "the end of the superuser's change", len(stays.Result), 0)
}

func TestItGuardsItsOwnRoleWithNoRightsAndConnectsAgain(t *testing.T) {
	s := newShop(t)
	s.Admin.Exec("DROP SCHEMA pgslots CASCADE")
	s.guard(h.Route(t, s.owner), time.Millisecond)
	s.awaitLog("guarding", 1)
	h.Contains(t, s.log.String(), "only its own role's")
	s.Admin.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgslots guard' AND datname = current_database()")
	_, change, read := s.pileUp(s.owner, "orders")
	change.Refused(canceled)
	read.Admitted()
	h.ErrorIs(t, guard.Run(t.Context(), h.Config(t, s.DSN), guard.Options{After: -1}), pgslots.ErrInvalid)
}
