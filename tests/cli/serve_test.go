package cli_test

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http/httptest"
	"os"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

// served is a running "pgslots serve".
type served struct {
	*h.Daemon
	t                 *testing.T
	file, proxy, site string
}

const anyPorts = "serve:\n  proxy: {listen: '127.0.0.1:0'}\n  monitor: {listen: '127.0.0.1:0'}\n"

func startServe(t *testing.T, dsn, policy string) *served {
	t.Helper()
	s := &served{t: t, file: writeFile(t, "policy.yaml", policy)}
	s.Daemon = h.Start(t, h.CLI(t, nil, "serve", s.file, "--dsn", dsn))
	return s
}

func serve(t *testing.T, dsn, policy string) *served {
	t.Helper()
	return startServe(t, dsn, policy).listening()
}

func (s *served) listening() *served {
	s.proxy, s.site = s.AwaitOutput(`Point the application at (\S+)\n`), s.AwaitOutput(`url=http://(\S+)/metrics`)
	return s
}

// reload returns what it has logged since.
func (s *served) reload(policy string) (logged string) {
	s.t.Helper()
	before := len(s.Output.String())
	h.Check(s.t, os.WriteFile(s.file, []byte(policy), 0o600))
	h.Check(s.t, s.Signal(syscall.SIGHUP))
	h.Await(s.t, "the reload", true, func() bool {
		logged = s.Output.String()[before:]
		return strings.Contains(logged, "applied the file again") || strings.Contains(logged, "nothing has changed")
	})
	return logged
}

func (s *served) awaitReadiness(status string) {
	s.t.Helper()
	h.Await(s.t, "/readyz", true, func() bool { return strings.HasPrefix(get(s.t, "http://"+s.site+"/readyz"), status) })
}

const governorSQL = "SELECT coalesce(governor_pid, 0) FROM pgslots.queues WHERE queue = $1"

func awaitGovernor(admin *h.Session, queue string) int {
	h.AwaitValue(admin, true, "SELECT ("+governorSQL+") > 0", queue)
	return h.Value[int](admin, governorSQL, queue)
}

func TestServeRunsEveryPartAtOneAddress(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	db.Admin.Exec("CREATE TABLE t (id integer); GRANT ALL ON t TO PUBLIC")
	s := serve(t, db.DSN, fmt.Sprintf("roles: {%s: {active_limit: 1}}\nqueues: {broken: {active_limit: 1}}\n", role.Name)+anyPorts+
		fmt.Sprintf("  guard: {after: 50ms}\n  govern:\n    %s: {latency: 1min}\n    broken: {signal: ['SELECT nothing, at_all'], below: 1}", role.Name))
	s.AwaitOutput(`the others go on.*line 9: govern broken: cannot use signal 1`)
	awaitGovernor(db.Admin, role.Name)

	dsn := h.Via(t, s.proxy, role.DSN)
	holder := h.Connect(t, dsn).Exec("BEGIN").Exec("TABLE t")
	waiter := db.WaitIn(h.Connect(t, dsn), "TABLE t")
	migrator := h.Connect(t, db.DSN)
	altered := migrator.Start("ALTER TABLE t ADD c text")
	h.AwaitValue(db.Admin, 1, "SELECT cardinality(pg_blocking_pids($1))", migrator.PID)
	db.Admin.Exec("TABLE t")
	h.WantSQLState(t, "the change", h.Receive(t, "the guard", altered), "57014")

	h.AwaitParts(t, s.Scrape, "pgslots_proxy_waiting 1", "pgslots_queue_active{", "pgslots_governor_acting{", "pgslots_guard_", "pgslots_monitor_recording{")
	s.awaitReadiness("status 200")
	h.Contains(t, get(t, "http://"+s.site+"/"), "status 401")
	page, loggedIn := logIn(t, s.AwaitOutput(`Open the page at (\S+)\n`))
	h.Contains(t, get(t, page, loggedIn), role.Name)

	h.Check(t, s.Signal(syscall.SIGTERM))
	s.AwaitOutput("draining")
	holder.Exec("COMMIT")
	waiter.Admitted()
	h.Equal(t, "exit code", s.ExitCode(), 0)
	db.AwaitNoLocks()
}

func TestSIGHUPAppliesAGoodFileAndNothingOfABadOne(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	policy := func(settings, parts string) string {
		return fmt.Sprintf("roles: {%s: {%s}}\n%s%s", role.Name, settings, anyPorts, strings.ReplaceAll(parts, "APP", role.Name))
	}
	const governed = "  govern: {APP: {latency: 1min}}\n"
	s := serve(t, db.DSN, policy("active_limit: 1, observe: true", governed))
	client := h.Connect(t, h.Via(t, s.proxy, role.DSN)).Exec("BEGIN").Exec("SELECT random()")
	h.Contains(t, s.reload(policy("active_limit: 2", governed)), "active_limit 1 -> 2", "observe true -> false")
	governor := awaitGovernor(db.Admin, role.Name)

	for bad, want := range map[string]string{
		policy("active_limit: 3, max_waiting: many", ""):                                                   "line 1: max_waiting must be",
		policy("active_limit: 3", "  guard: {after: 5}"):                                                   "line 5: guard: after must be a duration",
		policy("active_limit: 3", "  govern: {nobody: {latency: 1s}}"):                                     "line 5: govern nobody: there is no such queue",
		strings.Replace(policy("active_limit: 3", ""), "proxy: {", "proxy: {tls_cert: a, tls_key: b, ", 1): "line 3: proxy: cannot use tls_cert",
		"": "the policy is empty",
	} {
		h.Contains(t, s.reload(bad), "nothing has changed", want)
		h.Expect(db.Admin, 2, "SELECT active_limit FROM pgslots.queues")
	}
	logged := s.reload(policy("active_limit: 3", governed+"  guard:"))
	h.Equal(t, "a warning in "+logged, strings.Contains(logged, "former settings"), false)
	h.AwaitValue(db.Admin, 1, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgslots guard'")
	h.Expect(db.Admin, governor, governorSQL, role.Name)

	s.reload(policy("active_limit: 3", "  govern: {APP: {latency: 2min}}"))
	h.Await(t, "the new goal", true, func() bool { return strings.Contains(s.Scrape(), `signal="latency"} 120`) })
	h.Contains(t, s.reload(strings.Replace(policy("active_limit: 3", ""), "proxy: {", "proxy: {turn: 1ms, ", 1)), `started again" part=proxy`)
	h.AwaitValue(db.Admin, 0, governorSQL, role.Name)
	client.Exec("SELECT random()").Exec("COMMIT")
}

func TestSIGHUPWithAFirstCertificateRefusesNoClient(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	s := serve(t, db.DSN, anyPorts)
	site := httptest.NewTLSServer(nil) // For its certificate.
	site.Close()
	secret, err := x509.MarshalPKCS8PrivateKey(site.TLS.Certificates[0].PrivateKey)
	h.Check(t, err)
	certificate := writeFile(t, "certificate.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: site.Certificate().Raw})))
	key := writeFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret})))
	logged := s.reload(strings.Replace(anyPorts, "proxy: {", fmt.Sprintf("proxy: {tls_cert: %q, tls_key: %q, ", certificate, key), 1))
	s.AwaitOutput("msg=reloaded")
	h.Connect(t, h.Via(t, s.proxy, db.DSN)+" sslmode=disable")
	h.Contains(t, logged, `started again" part=proxy`)
}

func TestApplyChecksTheServeSectionAndLeavesItAlone(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	const start = "queues: {q: {active_limit: 2}, open: {active_limit: none}}\nserve:\n"
	for section, want := range map[string]string{
		"  proxi:":                    `line 3: unknown key "proxi"; the nearest is "proxy"`,
		"  proxy:\n    log-waits: 1s": `line 4: unknown key "log-waits"; the nearest is "log_waits"`,
		"  proxy:\n    turn: 1ms\n    listen: 6432":                "line 5: proxy: listen must be HOST:PORT",
		"  proxy:\n    upstream: postgres://u:hunter2@localhost:1": "line 4: proxy: cannot use upstream: ",
		"  proxy:\n    upstream_sslmode: on":                       "line 4: proxy: cannot use upstream_sslmode: ",
		"  proxy:\n    allow_trust: maybe":                         "line 4: proxy: allow_trust must be true or false",
		"  proxy:\n    turn: [1ms, 2ms]":                           "line 4: proxy: turn takes one value",
		"  proxy:\n    turn:":                                      "line 4: turn needs one value",
		"  proxy:\n    metrics_listen: ':1'":                       "line 4: proxy: leave out metrics_listen",
		"  monitor:\n    max_bytes: 1":                             "line 4: monitor: max_bytes must be a size",
		"  guard: true":                                            "line 3: found a list or a bare value",
		"  govern: [q]":                                            "line 3: govern takes a line for each queue",
		"  govern:\n    q:":                                        "line 4: govern q: say what must stay healthy: latency, replica_lag",
		"  govern:\n    q: {latency: 1s, from_proxy: true}":        `line 4: govern q: from_proxy needs "proxy:"`,
		"  govern:\n    q:\n      latency: 1s\n      floor: 3":     "line 6: govern q: floor is above",
		"  govern:\n    open: {latency: 1s}":                       "line 4: govern open: the queue needs an active_limit",
	} {
		out := apply(t, db, start+section)
		h.Contains(t, out.Stderr, want)
		h.Equal(t, section+": failed, and kept the password", out.Code == 1 && !strings.Contains(out.Stderr, "hunter2"), true)
	}
	h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.queues")
	h.Contains(t, apply(t, db, start+"  proxy: {tls_cert: elsewhere, tls_key: elsewhere}\n  govern: {q: {latency: 1s}}").Stdout, "Applied.")
	h.Contains(t, run(db, "serve", writeFile(t, "policy.yaml", "queues:")).Stderr, "nothing to run")
	example, err := os.ReadFile("../../examples/serve.yaml")
	h.Check(t, err)
	h.Equal(t, "the example", apply(t, db, string(example), "--dry-run").Code, 0)
}

func TestServeSaysWhatToDoAboutATakenPort(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	other, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	h.Check(t, err)
	defer func() { _ = other.Close() }()
	go func() {
		for conn, err := other.Accept(); err == nil; conn, err = other.Accept() {
			_ = conn.Close()
		}
	}()
	for file, want := range map[string][]string{
		"serve:\n  proxy:\n    listen: TAKEN":                                    {"line 3: proxy: ", "choose another listen", "PgBouncer"},
		"serve:\n  monitor:\n    listen: TAKEN":                                  {"line 3: monitor: ", "choose another listen"},
		"serve:\n  proxy: {listen: '127.0.0.1:0'}\n  monitor: {listen: 'TAKEN'}": {"line 3: monitor: ", "choose another listen"},
	} {
		out := run(db, "serve", writeFile(t, "policy.yaml", strings.ReplaceAll(file, "TAKEN", other.Addr().String())+"\nqueues: {q: {active_limit: 1}}"))
		h.Contains(t, out.Stderr, want...)
		h.Equal(t, "exit code", out.Code, 1)
		h.Expect(db.Admin, 0, "SELECT count(*) FROM pgslots.queues")
	}
}

func TestServeWithNoProxyAppliesItsFile(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	for i, part := range []string{"guard:", "monitor: {listen: '127.0.0.1:0'}"} {
		startServe(t, db.DSN, fmt.Sprintf("queues: {q: {active_limit: %d}}\nserve:\n  %s", i, part)).AwaitOutput("applied the file")
		h.Expect(db.Admin, i, "SELECT active_limit FROM pgslots.queues")
	}
}

func TestASecondCopyTakesOverThePortsAndTheQueue(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shares ports")
	}
	t.Parallel()
	db := h.NewDB(t)
	role := db.Role("app")
	policy := fmt.Sprintf("roles: {%s: {active_limit: 1}}\n%s  guard:\n  govern: {%[1]s: {latency: 1min}}", role.Name, anyPorts)
	first := serve(t, db.DSN, policy)
	governor, dsn := awaitGovernor(db.Admin, role.Name), h.Via(t, first.proxy, role.DSN)
	holder := h.Connect(t, dsn).Exec("BEGIN").Exec("SELECT random()")

	samePorts := strings.Replace(strings.Replace(policy, "127.0.0.1:0", first.proxy, 1), "127.0.0.1:0", first.site, 1)
	h.Contains(t, run(h.NewDB(t), "serve", writeFile(t, "policy.yaml", samePorts)).Stderr, "choose another listen")
	second := serve(t, db.DSN, samePorts)
	second.AwaitOutput("another governor has the queue")
	for range 7 {
		h.Connect(t, dsn)
	}
	waiter := db.WaitIn(h.Connect(t, dsn), "SELECT random()")
	h.Contains(t, second.Scrape(), "pgslots_proxy_connections 8")
	h.Check(t, first.Signal(syscall.SIGTERM))
	first.AwaitOutput("draining")
	h.Check(t, holder.Exec("COMMIT").Conn.Close(t.Context()))
	h.Equal(t, "exit code", first.ExitCode(), 0)
	waiter.Admitted().Exec("SELECT random()")
	h.AwaitValue(db.Admin, true, "SELECT ("+governorSQL+") NOT IN (0, $2)", role.Name, governor)
	second.awaitReadiness("status 200")
}

func TestServeOutlivesARestartAndAFailover(t *testing.T) {
	t.Parallel()
	primary := h.Cluster(t)
	h.Succeed(t, h.CLI(t, nil, "migrate", "--dsn", primary.DSN()))
	h.Connect(t, primary.DSN()).Exec("SELECT pgslots.create_queue('q', 2)")
	standby := h.Standby(t, primary)
	h.Check(t, primary.Stop(t.Context()))
	s := startServe(t, fmt.Sprintf("host=127.0.0.1,127.0.0.1 port=%d,%d user=postgres password=%s target_session_attrs=read-write",
		standby.Port, primary.Port, primary.Password), anyPorts+"  guard:\n  govern: {q: {latency: 1min}}")
	s.AwaitOutput("cannot reach the server")
	allWorkOn := func(dsn string) {
		t.Helper()
		s.awaitReadiness("status 200")
		client := h.Connect(t, h.Via(t, s.proxy, dsn))
		h.Expect(client, int(h.Config(t, dsn).Port), "SELECT inet_server_port()")
		awaitGovernor(client, "q")
		h.AwaitValue(client, 1, "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgslots guard'")
		h.Await(t, "the monitor", true, func() bool { return strings.Contains(s.Scrape(), `pgslots_monitor_recording{database="postgres"} 1`) })
	}
	h.Check(t, primary.Start(t.Context()))
	s.listening()
	allWorkOn(primary.DSN())

	h.Check(t, primary.Stop(t.Context()))
	s.awaitReadiness("status 503")
	h.Check(t, primary.Start(t.Context()))
	allWorkOn(primary.DSN())

	h.Check(t, primary.Stop(t.Context()))
	s.awaitReadiness("status 503")
	h.Connect(t, standby.DSN()).Exec("SELECT pg_promote()")
	allWorkOn(standby.DSN())
}

func TestAGovernorFollowsTheQuickStatementsAtTheProxy(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	web := db.Role("web")
	// The web has no queue. Its statements take 20 ms, and the probe far less.
	s := serve(t, db.DSN, "queues: {q: {active_limit: 4}}\n"+anyPorts+"  govern: {q: {latency: 10ms, from_proxy: true}}")
	client := h.Connect(t, h.Via(t, s.proxy, web.DSN))
	signal := regexp.MustCompile(`pgslots_governor_signal\{.*\} 0\.0[2-9]`)
	h.Await(t, "the signal", true, func() bool {
		for range 5 {
			client.Exec("SELECT pg_sleep(0.02)")
		}
		return signal.MatchString(s.Scrape())
	})
	h.Contains(t, run(db, "govern", "q", "--latency", "1s", "--from-proxy").Stderr, "pgslots serve")
}
