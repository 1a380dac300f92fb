package cli_test

import (
	"context"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestSlowerThanIsASettingLikeTheOthers(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	h.Contains(t, succeed(db, "limit", role.Name, "4", "--slower-than", "50ms").Stdout, "slower than 50ms")
	h.Expect(db.Admin, true, "SELECT slower_than = '50ms' FROM pgslots.queues")
	h.Contains(t, succeed(db, "status", "--json").Stdout, `"slower_than_ms": 50`)
	exported := succeed(db, "export").Stdout
	h.Contains(t, exported, "slower_than: 50ms")
	h.Contains(t, run(db, "limit", role.Name, "4", "--slower-than", "soon").Stderr, "--slower-than")
	succeed(db, "limit", role.Name, "4", "--slower-than", "none")
	h.Contains(t, apply(t, db, exported).Stdout, "slower_than none -> 50ms")
}

func TestDoctorSeesQuickStatementsWaitBehindSlowOnes(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)
	says := func() bool {
		h.AwaitValue(db.Admin, true, "SELECT max(since) < clock_timestamp() - interval '100ms' FROM pgslots.tickets")
		return strings.Contains(run(db, "doctor").Stdout, "--slower-than")
	}
	h.Connect(t, dsn).Start("SELECT pg_sleep(3600)")
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pgslots.tickets WHERE query LIKE '%3600)'")
	db.WaitIn(h.Connect(t, dsn), "SELECT pg_sleep(60)")
	h.Equal(t, "with slow ones alone", says(), false)
	db.WaitIn(h.Connect(t, dsn), "SELECT random()")
	h.Equal(t, "with a quick one", says(), true)
}

func TestDoctorNamesAConditionThatNothingMeets(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	succeed(db, "queue", "create", "jobs", "1", "--max-waiting", "5")
	for _, condition := range []string{"pgslots.tag.job=Export*", "pgslots.tag.jbo=*", "application_name=web*", "application_name=wroker*"} {
		succeed(db, "queue", "bind", "jobs", role.Name, "--when", condition)
	}
	named := func() string {
		return strings.Join(regexp.MustCompile(`--when \S+`).FindAllString(run(db, "doctor").Stdout, -1), " ")
	}
	h.Equal(t, "with nobody connected", named(), "")
	h.Connect(t, role.DSN+"&application_name=web1")
	h.Connect(t, h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)).Exec("SELECT random() /*job='ExportAll'*/")
	h.AwaitValue(db.Admin, 2, "SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND state = 'idle' AND query NOT LIKE 'SELECT%'", role.Name)
	h.Equal(t, "conditions", named(), "--when application_name=wroker* --when pgslots.tag.jbo=*")
}

func TestTheMixedDemoShowsEachSetUp(t *testing.T) {
	t.Parallel()
	out := h.Succeed(t, h.CLI(t, nil, "demo", "--mixed", "--duration", "300ms", "--reporters", "2", "--dsn", h.Server.DSN)).Stdout
	for _, title := range []string{"no reports", "no limit", "limit 1", "limit 1, slower than 50ms", "limit 1 on the reports alone"} {
		if !regexp.MustCompile(title + ` +[0-9.]+ ms +[0-9.]+ ms +[1-9]\d* +\d+\n`).MatchString(out) {
			t.Fatalf("no row %q in:\n%s", title, out)
		}
	}
}

func TestAnUpgradeUnderLoadDropsNoRequest(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shares ports")
	}
	t.Parallel()
	db := h.NewDB(t)
	older := h.StartProxy(t, db.DSN, "--shutdown-timeout", "10m")
	dsn := h.Via(t, older.Address, db.LimitedRole(4).DSN) + " sslmode=disable"
	running, stop := context.WithCancel(t.Context())
	defer stop()
	var clients errgroup.Group
	var visits atomic.Int64
	for range 4 {
		clients.Go(func() error {
			for ; running.Err() == nil; visits.Add(1) {
				began := time.Now()
				conn, err := pgx.Connect(t.Context(), dsn)
				for i := 0; i < 3 && err == nil; i++ {
					_, err = conn.Exec(t.Context(), "SELECT 1")
				}
				// A leaving proxy closes a connection that has been unused for a second, as that of a stalled client has.
				if err != nil && (conn == nil || !conn.IsClosed() || time.Since(began) < time.Second) {
					stop()
					return err
				}
				_ = conn.Close(t.Context())
			}
			return nil
		})
	}
	awaitVisits := func() {
		until := visits.Load() + 8
		h.Await(t, "more visits", true, func() bool { return visits.Load() >= until || running.Err() != nil })
	}
	// The last round takes a new proxy back.
	for round := range 3 {
		awaitVisits()
		leaving, staying := older, h.StartProxy(t, db.DSN, "--shutdown-timeout", "10m", "--listen", older.Address)
		if awaitVisits(); round == 2 {
			leaving, staying = staying, leaving
		}
		h.Check(t, leaving.Signal(syscall.SIGTERM))
		h.Equal(t, "the exit code", leaving.ExitCode(), 0)
		older = staying
	}
	awaitVisits()
	stop()
	h.Check(t, clients.Wait())
}
