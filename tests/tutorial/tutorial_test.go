//go:build unix

// Package tutorial_test follows docs/tutorial.md and docs/web.md as a reader does.
package tutorial_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestTheTutorialDoesWhatItShows(t *testing.T) { followPage(t, "tutorial.md") }

func TestThePageForAWebApplicationDoesWhatItShows(t *testing.T) { followPage(t, "web.md") }

func followPage(t *testing.T, name string) {
	t.Parallel()
	source, err := os.ReadFile("../../docs/" + name)
	harness.Check(t, err)
	all := steps(onFreePorts(t, string(source), "6432", "6433", "9774"))
	if len(all) == 0 {
		t.Fatal("the page has no shell blocks")
	}
	// The page names its roles and its database, so it needs a server to itself.
	server := harness.Cluster(t)
	path := []string{filepath.Dir(harness.CLI(t, nil).Path), harness.Binaries(t), os.Getenv("PATH")}
	terminal := startShell(t, "PATH="+strings.Join(path, ":"), "HOME="+t.TempDir(), "LC_ALL=C", "no_proxy=127.0.0.1",
		"PGHOST=127.0.0.1", "PGPORT="+strconv.Itoa(server.Port), "PGUSER=postgres", "PGPASSWORD="+server.Password)
	for _, s := range all {
		follow(t, terminal, s)
	}
	left, _ := terminal.run("jobs -r\n")
	harness.Equal(t, "programs left running", left, "")
}

func follow(t *testing.T, terminal *shell, s step) {
	t.Helper()
	for started := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		output, ok := terminal.run(s.script)
		// psql goes on after an error in its input, and exits with 0.
		ok = ok && (s.shown != "" || !strings.Contains(output, "ERROR:"))
		if ok && s.shows(output) {
			t.Logf("line %d, after %v:\n%s", s.line, time.Since(started).Round(time.Millisecond), output)
			return
		}
		if !s.repeat || time.Since(started) > harness.Patience {
			t.Fatalf("line %d (succeeded: %t):\n%s\nprinted:\n%s\nThe page shows:\n%s", s.line, ok, s.script, output, s.shown)
		}
	}
}

func onFreePorts(t *testing.T, page string, ports ...string) string {
	t.Helper()
	var pairs []string
	for _, port := range ports {
		free, err := localpg.FreePort(t.Context())
		harness.Check(t, err)
		pairs = append(pairs, port, strconv.Itoa(free))
	}
	return strings.NewReplacer(pairs...).Replace(page)
}
