package bench_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// backendsTime is the processor time that an application's backends have had.
func backendsTime(b *testing.B, db *h.DB, application string) (total time.Duration) {
	for _, pid := range h.Value[[]int](db.Admin, "SELECT array_agg(pid) FROM pg_stat_activity WHERE application_name = $1", application) {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", pid))
		h.Check(b, err)
		total += time.Duration(number(b, string(text), `^(\d+)`))
	}
	return total
}

func BenchmarkMonitorBesideWaiters(b *testing.B) {
	monitorBeside(b, "waiters", `{"max_waiting": 2000}`)
}

func BenchmarkMonitorBesideTenants(b *testing.B) {
	monitorBeside(b, "waiters, each of another tenant", `{"max_waiting": 2000, "key_from": "app.tenant"}`)
}

func monitorBeside(b *testing.B, whom, settings string) {
	db := h.NewDBOn(b, h.OwnServer(b, "max_connections=1100"))
	role := db.LimitedRole(4)
	db.Admin.Exec("SELECT pgslots.configure_queue($1, $2)", role.Name, settings)
	for i := range 1004 {
		db.Connect(role).Exec(fmt.Sprintf("SET app.tenant = 'tenant %d'", i)).Start(h.Acquire)
	}
	db.AwaitCounts(4, 1000)
	h.Start(b, h.CLI(b, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", db.DSN)).AwaitOutput("serving")
	for _, period := range []string{"its first", "the next"} {
		started, before := time.Now(), backendsTime(b, db, "pgslots monitor")
		time.Sleep(15 * time.Second)
		fmt.Printf("| the monitor beside 1,000 %s, %s 15 s | %s%% of a core | |\n", whom, period, figure(100*(backendsTime(b, db, "pgslots monitor")-before).Seconds()/time.Since(started).Seconds()))
	}
	h.Expect(db.Admin, 1000, "SELECT count(*) FROM pgslots.history_tickets WHERE state = 'waiting'")
}

// A day of 100 queues that are never empty, and of 30,000 waits, each behind 8 of 10,000 holders.
const busyDay = `
INSERT INTO pgslots._history_level
SELECT date_bin('5 min', now(), 'epoch') - %[1]d * interval '1 day' - n * interval '5 min', 1, random() * 90000, 300, q, 8, 8, 1 + random() * 50, 'queue ' || q
FROM generate_series(0, 287) n, generate_series(1, 100) q;
INSERT INTO pgslots._history_ticket
SELECT hashint8extended(n, %[1]d), since, since + random() * interval '1 min', n, 1, CASE WHEN n %% 4 = 0 THEN 'active' ELSE 'admitted' END, 'queue ' || 1 + n / 400 %% 100,
       NULL, 'reports', 'dashboards', CASE WHEN n %% 4 = 0 THEN repeat(md5(n::text), 15) ELSE 'SELECT slot_acquire()' END,
       ARRAY(SELECT hashint8extended((n / 4 - k) * 4, %[1]d) FROM generate_series(1, 8) k WHERE n %% 4 > 0)
FROM generate_series(1, 40000) n, LATERAL (SELECT now() - (%[1]d + n / 40000.0) * interval '1 day' AS since) s`

// A day of two queues, in which every step names as many of 10,000 tenants and 5,000 shapes as it may. That is already more than
// the monitor adds between two prunings.
const tenantsDay = `
INSERT INTO pgslots._history_total
SELECT date_bin('5 min', now(), 'epoch') - %[1]d * interval '1 day' - n * interval '5 min', row_number() OVER (), CASE kind WHEN 'query' THEN who END,
       random() * 9000, random() * 9000, 0, 0, random() * 9, 0, 300, kind, 'queue ' || q,
       CASE kind WHEN 'query' THEN repeat(md5(who::text), 6) ELSE kind || ' ' || who END, CASE kind WHEN 'query' THEN 'reports' END
FROM generate_series(0, 287) n, generate_series(1, 2) q, (VALUES ('key', 30, 5000), ('query', 30, 2500), ('role', 1, 1)) k (kind, named, names),
     generate_series(1, named) i, LATERAL (SELECT q * names + abs(hashint4(((%[1]d * 288 + n) * 30 + i) * 10 + q)) %% names) w (who);
INSERT INTO pgslots._history_event
SELECT %[1]d * 10000 + n, now() - (%[1]d + n / 10000.0) * interval '1 day', 'governor', 'queue ' || 1 + n %% 10, 'changed the limit from 4 to 3: latency is 12ms, over 10ms'
FROM generate_series(0, 9999) n`

func BenchmarkMonitorWeek(b *testing.B) {
	db := h.NewDB(b)
	var pruning time.Duration
	for day := 6; day >= 0; day-- {
		db.Admin.Exec(fmt.Sprintf(busyDay, day)).Exec(fmt.Sprintf(tenantsDay, day))
		started := time.Now()
		db.Admin.Exec("SELECT pgslots.history_prune('7 days', 64000000)")
		pruning = max(pruning, time.Since(started))
		db.Admin.Exec("VACUUM ANALYZE")
	}
	fmt.Printf("| a week of 100 busy queues, 210,000 waits, 10,000 tenants and 5,000 shapes | %s | slowest pruning %v |\n", h.Value[string](db.Admin, `
		SELECT format('%s MB on disk, %s waits kept', (SELECT sum(pg_total_relation_size(oid))::bigint / 1000000 FROM pg_class WHERE relkind = 'r' AND relname ^@ '_history'),
		              (SELECT count(*) FROM pgslots._history_ticket WHERE state <> 'active'))`), pruning.Round(time.Millisecond))

	page := h.Start(b, h.CLI(b, []string{"PGSLOTS_MONITOR_PASSWORD=sesame"}, "monitor", "--listen", "127.0.0.1:0", "--dsn", db.DSN)).AwaitOutput(`page=(\S+)`)
	for _, view := range []string{"?range=week", fmt.Sprint("?range=week&peak=", time.Now().Add(-72*time.Hour).Unix()), "?range=week&at=yesterday"} {
		fmt.Printf("| its page, %s | %s ms | |\n", view, figure(milliseconds(3, func() {
			request, err := http.NewRequestWithContext(b.Context(), http.MethodGet, page+view, nil)
			h.Check(b, err)
			request.SetBasicAuth("", "sesame")
			response, err := http.DefaultClient.Do(request)
			h.Check(b, err)
			body, err := io.ReadAll(response.Body)
			h.Check(b, errors.Join(err, response.Body.Close()))
			h.Contains(b, string(body), "Longest wait 1m30s", "By key", "By query")
		})()))
	}
}
