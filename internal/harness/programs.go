package harness

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// Output is what a program did.
type Output struct {
	Stdout, Stderr string
	Code           int
}

// Command prepares a program with none of the variables that name a database, apart from those in env. It is killed
// when the test ends.
func Command(t T, env []string, program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = os.TempDir()
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "PGSLOTS_PG_BIN=") || !strings.HasPrefix(variable, "PG") && !strings.HasPrefix(variable, "DATABASE_URL=") {
			cmd.Env = append(cmd.Env, variable)
		}
	}
	cmd.Env = append(cmd.Env, env...)
	return cmd
}

// Run runs a command to its end, whatever its exit code. One that hangs is killed.
func Run(t T, cmd *exec.Cmd) Output {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	Check(t, cmd.Start())
	defer time.AfterFunc(4*Patience, func() { _ = cmd.Process.Kill() }).Stop()
	err := cmd.Wait()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		Check(t, err)
	}
	return Output{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// Succeed runs a command that must exit with 0.
func Succeed(t T, cmd *exec.Cmd) Output {
	t.Helper()
	out := Run(t, cmd)
	if out.Code != 0 {
		t.Fatalf("%s exited with %d:\n%s%s", filepath.Base(cmd.Path), out.Code, out.Stdout, out.Stderr)
	}
	return out
}

// Contains fails the test unless text has every one of the parts.
func Contains(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in:\n%s", part, text)
		}
	}
}

// AwaitParts polls until a text has every one of the parts.
func AwaitParts(t T, observe func() string, parts ...string) {
	t.Helper()
	want := strings.Join(parts, ", ")
	Await(t, "a text with these parts", want, func() string {
		text := observe()
		for _, part := range parts {
			if !strings.Contains(text, part) {
				return text
			}
		}
		return want
	})
}

// Binaries is the folder of the installed PostgreSQL.
func Binaries(t T) string {
	t.Helper()
	folder, err := localpg.FindBinaries()
	Check(t, err)
	return folder
}

// Tool prepares one of PostgreSQL's client programs.
func Tool(t T, name string, args ...string) *exec.Cmd {
	t.Helper()
	return Command(t, nil, filepath.Join(Binaries(t), name), args...)
}

// Psql runs a script that must succeed.
func Psql(t T, dsn, script string) Output {
	t.Helper()
	cmd := Tool(t, "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", dsn)
	cmd.Stdin = strings.NewReader(script)
	return Succeed(t, cmd)
}

// Cluster starts a server for one test alone, with any settings given as name=value.
func Cluster(t T, settings ...string) *localpg.Cluster {
	t.Helper()
	cluster, err := localpg.Launch(context.Background(), Binaries(t), settings...)
	Check(t, err)
	t.Cleanup(func() { Check(t, cluster.Close()) })
	return cluster
}

// Standby starts a streaming standby of the primary.
func Standby(t T, primary *localpg.Cluster) *localpg.Cluster {
	t.Helper()
	standby, err := localpg.New(primary.Binaries)
	Check(t, err)
	t.Cleanup(func() { Check(t, standby.Close()) })
	standby.Password, standby.Overrides = primary.Password, []string{"hot_standby_feedback=on"}
	Check(t, standby.Tool(context.Background(), "pg_basebackup", "--dbname", primary.DSN(), "--pgdata", standby.Data,
		"--write-recovery-conf", "--checkpoint=fast", "--no-sync"))
	Check(t, standby.Start(context.Background()))
	return standby
}

// OwnServer is Cluster for tests that want scratch databases on it.
func OwnServer(t T, settings ...string) *pgtest.Server {
	t.Helper()
	return &pgtest.Server{DSN: Cluster(t, settings...).DSN()}
}
