package cli_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func writeFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	h.Check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestPgbenchThroughTheProxyKeepsToTheLimit(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role, gauge := db.LimitedRole(2), db.Gauge(2)
	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)
	bench := func(dsn, protocol, script string) {
		out := h.Succeed(t, h.Tool(t, "pgbench", "-n", "-c6", "-t3", "-M", protocol, "-f", writeFile(t, "script", script), dsn))
		h.Contains(t, out.Stdout, "processed: 18/18")
	}
	for _, protocol := range []string{"simple", "extended", "prepared"} {
		bench(dsn, protocol, "SELECT work();\nBEGIN;\nSELECT work();\nCOMMIT;")
	}
	bench(dsn, "prepared", "\\startpipeline\nBEGIN;\nSELECT work();\nCOMMIT;\nSELECT work();\n\\endpipeline")
	gauge.LimitHeld(4 * 18 * 2)

	h.Await(t, "the gauge sees a direct connection exceed the limit", true, func() bool {
		bench(role.DSN, "simple", "SELECT work();")
		return gauge.Excess() > 0
	})
}

func TestPsqlSeesNoDifference(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	dsn := h.Via(t, h.StartProxy(t, db.DSN).Address, role.DSN)
	script := writeFile(t, "script.sql", `CREATE TEMP TABLE t (id integer PRIMARY KEY);
COPY t FROM STDIN;
1
2
\.
INSERT INTO t VALUES (2);
BEGIN; SAVEPOINT a; SELECT 1/0; ROLLBACK TO a; DECLARE c CURSOR WITH HOLD FOR TABLE t; COMMIT;
FETCH ALL c; PREPARE p AS TABLE t; EXECUTE p; VACUUM t; COMMIT; SELEC;
\copy t TO STDOUT
SELECT name FROM pg_prepared_statements; SHOW statement_timeout;
`)
	direct := h.Succeed(t, h.Tool(t, "psql", "-Xf", script, role.DSN))
	h.Contains(t, direct.Stderr, "duplicate key", "division by zero", "syntax error")
	h.Equal(t, "output", h.Succeed(t, h.Tool(t, "psql", "-Xf", script, dsn)), direct)

	db.Admin.Exec("CREATE TABLE kept (id integer); GRANT ALL ON kept TO PUBLIC").Exec("SELECT pgslots.pause_queue($1, true)", role.Name)
	out := h.Run(t, h.Tool(t, "psql", "-X", "-c", "BEGIN", "-c", "INSERT INTO kept VALUES (1)", "-c", "INSERT INTO kept VALUES (2)", "-c", "ROLLBACK", dsn))
	h.Contains(t, out.Stderr, "is paused", "current transaction is aborted")
	h.Equal(t, "psql's answer", out.Stdout, "BEGIN\nROLLBACK\n")
	h.Expect(db.Admin, 0, "SELECT count(*) FROM kept")
}

func TestDumpAndRestoreThroughTheProxy(t *testing.T) {
	t.Parallel()
	source, target := h.NewDB(t), h.NewDB(t)
	address := h.StartProxy(t, source.DSN).Address
	source.Admin.Exec(`CREATE TABLE a AS SELECT i, md5(i::text) FROM generate_series(1, 20000) i; CREATE TABLE b AS TABLE a; CREATE INDEX ON a (i)`)
	limit := func(n int, timeout string) {
		source.AwaitNoLocks()
		source.Admin.Exec("SELECT pgslots.set_role_limit(current_user, $1, queue_timeout => $2::text::interval)", n, timeout)
	}
	dump := func(flags ...string) (string, h.Output) {
		folder := filepath.Join(t.TempDir(), "dump")
		return folder, h.Run(t, h.Tool(t, "pg_dump", append(flags, "-Fd", "-t", "a", "-t", "b", "-f", folder, h.Via(t, address, source.DSN))...))
	}

	limit(1, "20s")
	_, out := dump()
	h.Equal(t, "a plain dump under a limit of 1", out, h.Output{})
	limit(1, "100ms")
	_, out = dump("-j2")
	h.Contains(t, out.Stderr, "could not obtain lock")
	limit(3, "20s")
	folder, out := dump("-j2")
	h.Equal(t, "two jobs under a limit of 3", out, h.Output{})

	target.Admin.Exec("SELECT pgslots.set_role_limit(current_user, 1)")
	h.Succeed(t, h.Tool(t, "pg_restore", "-j2", "-d", h.Via(t, address, target.DSN), folder))
	const digest = "SELECT md5(string_agg(a.md5 || b.md5, '' ORDER BY i)) FROM a JOIN b USING (i)"
	h.Expect(target.Admin, h.Value[string](source.Admin, digest), digest)
	source.AwaitNoLocks()
}

func TestATerminatedProxyFinishesAndAKilledOneLeavesNoSlot(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	proxy := h.StartProxy(t, db.DSN, "--shutdown-timeout", "5 Min")
	idle, holder := h.Connect(t, h.Via(t, proxy.Address, db.DSN)), h.Connect(t, h.Via(t, proxy.Address, role.DSN)).Exec("BEGIN; SELECT random()")
	h.Check(t, proxy.Signal(syscall.SIGHUP))
	proxy.AwaitOutput("(reloaded)")
	idle.Exec("SELECT 1")
	h.Check(t, proxy.Signal(syscall.SIGTERM))
	h.AwaitValue(db.Admin, 0, "SELECT count(*) FROM pg_stat_activity WHERE pid = $1", idle.PID)
	h.Contains(t, idle.Fails("57P01", "SELECT 1").Message, "the proxy is shutting down")
	holder.Exec("SELECT 1").Exec("COMMIT")
	h.Equal(t, "exit code", proxy.ExitCode(), 0)

	proxy = h.StartProxy(t, db.DSN)
	h.Connect(t, h.Via(t, proxy.Address, role.DSN)).Exec("BEGIN; SELECT random()")
	db.SetLimit(role, 0)
	db.WaitIn(h.Connect(t, h.Via(t, proxy.Address, role.DSN)), "SELECT random()")
	h.Check(t, proxy.Kill())
	db.AwaitNoLocks()
}

func TestANewProxyTakesThePortsBeforeOrDuringTheDrain(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shares ports")
	}
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	flags := []string{"--shutdown-timeout", "5m"}
	first := h.StartProxy(t, db.DSN, append(flags, "--metrics-listen", "127.0.0.1:0")...)
	flags = append(flags, "--listen", first.Address, "--metrics-listen", first.AwaitOutput(`url=http://(\S+)/metrics`))
	dsn := h.Via(t, first.Address, role.DSN)
	drain := func(proxy h.Proxy) {
		h.Check(t, proxy.Signal(syscall.SIGTERM))
		proxy.AwaitOutput("(draining)")
	}
	cancel := func(waiter h.Waiter) {
		h.Await(t, "the cancel", 1, func() int {
			h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
			return len(waiter.Result)
		})
		waiter.Refused("57014")
	}
	allReachTheNewOne := func() {
		for range 8 {
			h.Check(t, h.Connect(t, dsn).Exec("SELECT 1").Conn.Close(t.Context()))
		}
	}

	stranger := h.Run(t, h.CLI(t, nil, "proxy", "--listen", first.Address, "--upstream", "localhost:"+strings.Split(h.Address(t, db.DSN), ":")[1]))
	h.Contains(t, stranger.Stderr, "another --listen")
	holder := h.Connect(t, dsn).Exec("BEGIN").Exec("SELECT random()")
	early, late := db.WaitIn(h.Connect(t, dsn), "SELECT random()"), db.WaitIn(h.Connect(t, dsn), "SELECT random()")
	h.Contains(t, h.Succeed(t, h.CLI(t, nil, "status", "--dsn", dsn)).Stdout, "-- SELECT random()")
	drain(first)
	h.Contains(t, first.Scrape(), "pgslots_proxy_waiting 2")
	cancel(early)
	second := h.StartProxy(t, db.DSN, flags...)
	allReachTheNewOne()
	cancel(late)

	waiter := db.WaitIn(h.Connect(t, dsn), "SELECT random()")
	third := h.StartProxy(t, db.DSN, flags...)
	drain(second)
	allReachTheNewOne()
	holder.Exec("COMMIT")
	waiter.Admitted()
	h.Equal(t, "exit codes", first.ExitCode()+second.ExitCode(), 0)
	h.Contains(t, third.Scrape(), "pgslots_proxy_waiting 0")
}

func TestOnlyWorkWaitsUnlessTheFlagSaysOtherwise(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	role := db.LimitedRole(1)
	db.Admin.Exec("SELECT pgslots.pause_queue($1, true)", role.Name)
	begin := func(flags ...string) *h.Session {
		return h.Connect(t, h.Via(t, h.StartProxy(t, db.DSN, flags...).Address, role.DSN)).Exec("BEGIN")
	}
	begin().Exec("SELECT 1").Fails("55Q02", "SELECT random()")
	begin("--only-work").Exec("SELECT 1")
	begin("--only-work=false").Fails("55Q02", "SELECT 1")
}

func TestACertificateRequiresTLSUnlessTheFlagSaysOtherwise(t *testing.T) {
	t.Parallel()
	public, private, err := ed25519.GenerateKey(nil)
	h.Check(t, err)
	certificate, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), public, private)
	h.Check(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	h.Check(t, err)
	file := writeFile(t, "proxy.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}))+
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	via := func(flags ...string) string {
		return h.Via(t, h.StartProxy(t, h.Server.DSN, append(flags, "--tls-cert", file, "--tls-key", file)...).Address, h.Server.DSN)
	}
	strict := via()
	h.Connect(t, strict+" sslmode=require")
	h.Contains(t, h.Run(t, h.Tool(t, "psql", "-Xc", "SELECT 1", strict+" sslmode=disable")).Stderr, "requires TLS")
	h.Connect(t, via("--require-tls=false")+" sslmode=disable")
}

func TestWrongProxyFlags(t *testing.T) {
	t.Parallel()
	upstream := h.Address(t, h.Server.DSN)
	for want, flags := range map[string][]string{
		"--upstream HOST:PORT": {},
		"must be HOST:PORT":    {"--upstream", "postgres://u:hunter2@localhost:5432"},
		"--listen must be":     {"--upstream", upstream, "--listen", "6432"},
		"another --listen":     {"--upstream", upstream, "--listen", upstream},
		"verify-full":          {"--upstream", upstream, "--upstream-sslmode", "on"},
		"with its unit":        {"--upstream", upstream, "--login-timeout", "5"},
		"--turn must be":       {"--upstream", upstream, "--turn", "-1s"},
		"needs a certificate":  {"--upstream", upstream, "--require-tls"},
		"PEM files":            {"--upstream", upstream, "--tls-cert", "nowhere", "--tls-key", "nowhere"},
	} {
		out := h.Run(t, h.CLI(t, nil, append([]string{"proxy", "--listen", "127.0.0.1:0"}, flags...)...))
		h.Contains(t, out.Stderr, want)
		h.Equal(t, want+": failed, and kept the password", out.Code != 0 && !strings.Contains(out.Stderr, "hunter2"), true)
	}
}
