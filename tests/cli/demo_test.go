package cli_test

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestTheDemoMeasuresBothRunsAndCleansUp(t *testing.T) {
	t.Parallel()
	cluster := h.Cluster(t)
	admin := h.Connect(t, cluster.DSN()).Exec("CREATE ROLE visitor LOGIN CREATEDB PASSWORD 'visitor'")
	// A run can be over before all of its reports have begun. Only then is a longer one needed.
	tooShort := regexp.MustCompile(`most reports active at once +([0-3] +[0-2]|4 +[01])\n`)
	var out h.Output
	for _, duration := range []string{"750ms", "3s", "12s"} {
		out = h.Succeed(t, h.CLI(t, nil, "demo", "--duration", duration, "--reporters", "4", "--active-limit", "2",
			"--dsn", cluster.DSN()+"&user=visitor&password=visitor"))
		if !tooShort.MatchString(out.Stdout) {
			break
		}
	}
	for _, row := range []string{
		`web p50 +[0-9.]+ ms +[0-9.]+ ms`, `web p99 +[0-9.]+ ms +[0-9.]+ ms`, `reports finished +\d+ +\d+`, `most reports active at once +4 +2\n`,
	} {
		if !regexp.MustCompile(row).MatchString(out.Stdout) {
			t.Fatalf("no row %q in:\n%s", row, out.Stdout)
		}
	}
	h.Expect(admin, "postgres template0 template1", "SELECT string_agg(datname, ' ' ORDER BY datname) FROM pg_database")
}

func TestAnInterruptedDemoLeavesNoServer(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	for signal, code := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGKILL: -1} {
		// Not t.TempDir, which under root the server's account could not enter.
		folder, err := os.MkdirTemp("", "demo-")
		h.Check(t, err)
		t.Cleanup(func() { h.Check(t, os.RemoveAll(folder)) })
		h.Check(t, os.Chmod(folder, 0o777))

		// It must not go near the databases that the environment names.
		dsn := db.Role("no_createdb").DSN
		cmd := h.CLI(t, []string{"TMPDIR=" + folder, "DATABASE_URL=" + dsn, "PGSLOTS_DSN=" + dsn}, "demo", "--reporters", "2", "--duration", "1m")
		progress, err := cmd.StderrPipe()
		h.Check(t, err)
		h.Check(t, cmd.Start())
		for lines := bufio.NewScanner(progress); !strings.HasPrefix(lines.Text(), "Run 1"); {
			if !lines.Scan() {
				t.Fatal("the demo ended before its first run")
			}
		}
		pidFiles, err := filepath.Glob(folder + "/*/data/postmaster.pid")
		h.Check(t, err)
		h.Equal(t, "servers running", len(pidFiles), 1)

		h.Check(t, cmd.Process.Signal(signal))
		_, _ = io.Copy(io.Discard, progress)
		_ = cmd.Wait()
		h.Equal(t, "exit code", cmd.ProcessState.ExitCode(), code)
		h.Await(t, "files left", 0, func() int {
			left, err := os.ReadDir(folder)
			h.Check(t, err)
			return len(left)
		})
	}
}
