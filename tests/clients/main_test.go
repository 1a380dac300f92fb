//go:build clients

// Package clients_test runs other people's programs against pgslots. "make test-clients" says what it needs.
package clients_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
)

func TestMain(m *testing.M) {
	h.AsInProduction = true
	h.Main(m)
}

// interpreter returns the command line that runs a source file. A Go program is built first, in the module that has GORM.
func interpreter(t *testing.T, file string) []string {
	t.Helper()
	switch filepath.Ext(file) {
	case ".sh":
		return []string{"sh", file}
	case ".python", ".py":
		return []string{cmp.Or(os.Getenv("PYTHON"), "/usr/bin/python3"), file}
	case ".python-sqlalchemy2":
		return []string{cmp.Or(os.Getenv("PYTHON_SQLALCHEMY2"), "python3"), file}
	case ".ruby":
		return []string{"ruby", file}
	case ".js":
		return []string{"node", file}
	case ".java":
		return []string{"java", "-XX:TieredStopAtLevel=1", "-cp", cmp.Or(os.Getenv("CLASSPATH"), "/usr/share/java/postgresql.jar"), file}
	}
	h.Succeed(t, ownShare(h.Command(t, nil, "go", "build", "-C", absolute(t, "../bench"), "-o", file+".bin", file)))
	return []string{file + ".bin"}
}

func absolute(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(path)
	h.Check(t, err)
	return path
}

// connecting prepares a command line that finds its database in libpq's variables.
func connecting(t *testing.T, dsn string, args []string) *exec.Cmd {
	t.Helper()
	c := h.Config(t, dsn)
	return ownShare(h.Command(t, []string{
		"PGHOST=" + c.Host, fmt.Sprint("PGPORT=", c.Port), "PGDATABASE=" + c.Database, "PGUSER=" + c.User, "PGPASSWORD=" + c.Password,
		"PATH=" + os.Getenv("PATH") + ":" + h.Binaries(t),
	}, args[0], args[1:]...))
}

// ownShare is for a program that computes for seconds as it starts. Linux shares the processors among sessions, and each backend is one.
func ownShare(cmd *exec.Cmd) *exec.Cmd {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}
