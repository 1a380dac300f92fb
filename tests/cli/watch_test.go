package cli_test

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMetricsFollowTheDatabase(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("reports")
	db.Admin.Exec("SELECT pgslots.create_queue($1, 1, '1min'), pgslots.bind_role($1, $2)", "a\"}\n", role.Name)
	db.Admin.Exec("SELECT pgslots.batch_set_destination('events', 50), pgslots.batch_enqueue('events', 'four')")
	db.Hold(role)
	db.Wait(role)
	db.Connect(role).Exec("BEGIN; SELECT 1")
	exporter := h.Start(t, h.CLI(t, nil, "metrics", "--listen", "127.0.0.1:0", "--dsn", db.DSN))
	scrape := func() string { return strings.ReplaceAll(exporter.Scrape(), fmt.Sprintf("database=%q", db.Name), "") }
	served := scrape()
	for _, gauge := range []string{"active_limit", "active", "holders", "waiting", "idle_holders", "bypassers"} {
		h.Contains(t, served, "pgslots_queue_"+gauge+`{,queue="a\"}\n"} 1`+"\n")
	}
	h.Contains(t, served, "pgslots_up{} 1", `pgslots_batch_backlog_bytes{,destination="events"} 4`, `pgslots_batch_max_messages{,destination="events"} 50`,
		`pgslots_batch_paused{,destination="events"} 0`, `pgslots_batch_max_in_flight{,destination="events"} -1`,
		`pgslots_batch_consumers_alive{,destination="events"} 0`, `pgslots_doctor_level{check="bypassers",} 2`)

	db.Admin.Exec("ALTER SCHEMA pgslots RENAME TO away")
	h.Contains(t, scrape(), "pgslots_up{} 0")
	db.Admin.Exec("ALTER SCHEMA away RENAME TO pgslots")
	h.Contains(t, scrape(), "pgslots_up{} 1")
	h.Check(t, exporter.Signal(syscall.SIGTERM))
	h.Equal(t, "exit code", exporter.ExitCode(), 0)
}

func TestTheProxyCountsEveryWait(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	proxy := h.StartProxy(t, db.DSN, "--metrics-listen", "127.0.0.1:0")
	client := h.Connect(t, h.Via(t, proxy.Address, role.DSN)).Exec("SELECT random()").Exec("SET pgslots.queue_timeout = '30ms'")
	db.Hold(role)
	client.Fails("55Q01", "SELECT random()")
	labels := func(outcome string) string {
		return fmt.Sprintf("{database=%q,outcome=%q,role=%q", db.Name, outcome, role.Name)
	}
	h.Contains(t, proxy.Scrape(), "pgslots_proxy_waits_total"+labels("admitted")+"} 1\n",
		"pgslots_proxy_wait_seconds_bucket"+labels("timeout")+`,le="0.025"} 0`, "pgslots_proxy_wait_seconds_count"+labels("timeout")+"} 1\n")
}

func TestEveryCommandHasAnExampleAndCompletes(t *testing.T) {
	t.Parallel()
	name := regexp.MustCompile(`(?m)^[a-z]+`)
	var visit func(path ...string) int
	visit = func(path ...string) int {
		help := h.Succeed(t, h.CLI(t, nil, append(path, "--help")...)).Stdout
		h.Contains(t, help, "Example:", "pgslots "+strings.Join(path, " "))
		visited := 1
		if strings.Contains(help, "COMMANDS:") && strings.Join(path, " ") != "completion" {
			for _, sub := range name.FindAllString(h.Succeed(t, h.CLI(t, nil, append(path, "--generate-shell-completion")...)).Stdout, -1) {
				if sub != "help" {
					visited += visit(append(path[:len(path):len(path)], sub)...)
				}
			}
		}
		return visited
	}
	for _, shell := range []string{"bash", "zsh", "fish", "pwsh"} {
		visit("completion", shell)
	}
	h.Equal(t, "over 35 commands", visit() > 35, true)
	h.Contains(t, h.Succeed(t, h.CLI(t, nil, "pause", "--re", "--generate-shell-completion")).Stdout, "--reject")
	h.Equal(t, "completing a command to run", h.Run(t, h.CLI(t, nil, "run", "--", "echo", "ran", "--generate-shell-completion")), h.Output{})
	h.Contains(t, h.Succeed(t, h.CLI(t, nil, "completion", "bash")).Stdout, "complete ", "pgslots")
	h.Contains(t, h.Run(t, h.CLI(t, nil, "top")).Stderr, "needs a terminal")
}
