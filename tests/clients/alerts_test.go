//go:build clients

package clients_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/metrics"
)

func TestTheAlertRulesFireAndNameRealMetrics(t *testing.T) {
	t.Parallel()
	rules := absolute(t, "../../examples/alerts.yaml")
	h.Contains(t, h.Succeed(t, h.Command(t, nil, "promtool", "check", "rules", rules)).Stdout, "16 rules")
	h.Succeed(t, h.Command(t, nil, "promtool", "test", "rules", absolute(t, "testdata/alerts_test.yaml")))

	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('events')")
	proxy := h.StartProxy(t, db.DSN, "--metrics-listen", "127.0.0.1:0")
	h.Connect(t, h.Via(t, proxy.Address, role.DSN)).Exec("SELECT random()")
	waits := metrics.NewCollector()
	waits.OnWait(t.Context(), pgslots.Wait{})
	library, err := testutil.CollectAndFormat(waits, expfmt.TypeTextPlain, "pgslots_waits_total", "pgslots_wait_seconds")
	h.Check(t, err)
	governor := h.Start(t, h.CLI(t, nil, "govern", role.Name, "--signal", "SELECT 1", "--below", "0", "--floor", "0", "--metrics-listen", "127.0.0.1:0", "--dsn", db.DSN))
	governor.AwaitOutput("changed the limit")
	served := string(library) + proxy.Scrape() + governor.Scrape() + h.Start(t, h.CLI(t, nil, "monitor", "--listen", "127.0.0.1:0", "--dsn", db.DSN)).Scrape()

	lint := h.Command(t, nil, "promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(served)
	h.Succeed(t, lint)
	text, err := os.ReadFile(rules)
	h.Check(t, err)
	for _, name := range regexp.MustCompile(`pgslots_\w+`).FindAllString(string(text), -1) {
		h.Contains(t, served, "\n"+name+"{")
	}
}
