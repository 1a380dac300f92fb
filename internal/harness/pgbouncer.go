package harness

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"

	"github.com/pgslots/pgslots/internal/localpg"
)

// Route is how the library reaches dsn: directly, or with PGSLOTS_TEST_PGBOUNCER set, through a pooler.
func Route(t T, dsn string) string {
	t.Helper()
	if os.Getenv("PGSLOTS_TEST_PGBOUNCER") == "" {
		return dsn
	}
	return PgBouncer(t, dsn, "transaction", 12) + "&default_query_exec_mode=exec"
}

// PgBouncer starts a pooler in the given pool mode in front of dsn, and returns the connection string that goes
// through it.
func PgBouncer(t T, dsn, mode string, poolSize int) string {
	t.Helper()
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program = "/usr/sbin/pgbouncer"
	}
	sandbox, err := localpg.NewSandbox()
	Check(t, err)
	t.Cleanup(func() { Check(t, sandbox.Close()) })
	port, err := localpg.FreePort(context.Background())
	Check(t, err)
	target := Config(t, dsn)
	file, err := sandbox.WriteFile("pgbouncer.ini", fmt.Sprintf(`[databases]
app = host=%s port=%d dbname=%s user=%s password=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = %s
default_pool_size = %d
max_client_conn = 2000
pidfile = pgbouncer.pid
`, target.Host, target.Port, target.Database, target.User, target.Password, port, mode, poolSize))
	Check(t, err)

	cmd := sandbox.Command(context.Background(), program, "--quiet", file)
	Check(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Signal(os.Kill)
		_ = cmd.Wait()
		_ = os.Remove(sandbox.Dir + "/pgbouncer.pid")
	})
	address := net.JoinHostPort("127.0.0.1", strconv.Itoa(port))
	Await(t, "PgBouncer listening", true, func() bool {
		conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
		return err == nil && conn.Close() == nil
	})
	return "postgres://app@" + address + "/app?sslmode=disable"
}
