package harness

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
)

func hasRaceDetector() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// buildCLI keeps the program in the checkout's bin/, where go install finds it up to date for every package but the first.
var buildCLI = sync.OnceValues(func() (string, error) {
	_, thisFile, _, _ := runtime.Caller(0)
	checkout := filepath.Join(thisFile, "../../..")
	race := fmt.Sprintf("-race=%t", hasRaceDetector())
	folder := filepath.Join(checkout, "bin", "test"+race)
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Open(folder)
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	if err := lockAgainstOtherProcesses(lock); err != nil {
		return "", err
	}
	install := exec.CommandContext(context.Background(), "go", "install", race, "-ldflags=-w", "./cmd/pgslots")
	install.Dir = checkout
	install.Env = append(os.Environ(), "GOBIN="+folder)
	if output, err := install.CombinedOutput(); err != nil {
		return "", fmt.Errorf("go install: %w\n%s", err, output)
	}
	return filepath.Join(folder, "pgslots"), nil
})

// CLI prepares the pgslots command, as go install makes it, to run outside the checkout. It has the race detector if the
// tests do.
func CLI(t T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	path, err := buildCLI()
	Check(t, err)
	return Command(t, env, path, args...)
}

// raceReports is a folder, since neither the exit code nor the output of a program that a test kills shows a race.
var raceReports string

// watchRaces applies to the programs that tests start, and those that they start in turn.
func watchRaces() (err error) {
	if raceReports, err = os.MkdirTemp("", "pgslots-races-"); err != nil {
		return err
	}
	// By default a program with the detector sleeps for a second as it exits.
	return os.Setenv("GORACE", fmt.Sprintf("atexit_sleep_ms=0 log_path='%s'", filepath.Join(raceReports, "race")))
}

func noRaceReported() error {
	defer func() { _ = os.RemoveAll(raceReports) }()
	reports, err := os.ReadDir(raceReports)
	if err != nil || len(reports) == 0 {
		return err
	}
	first, err := os.ReadFile(filepath.Join(raceReports, reports[0].Name()))
	if err != nil {
		return err
	}
	return fmt.Errorf("%d programs that the tests ran had a data race; the first:\n%s", len(reports), first)
}
