//go:build unix

package tutorial_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pgslots/pgslots/internal/harness"
)

// shell is the reader's terminal: one bash, which keeps its variables and background programs from block to block.
type shell struct {
	*harness.Daemon
	t      *testing.T
	input  io.Writer
	script string
	blocks int
}

func startShell(t *testing.T, env ...string) *shell {
	t.Helper()
	cmd := harness.Command(t, env, "bash", "--noprofile", "--norc", "-o", "pipefail", "-s")
	cmd.Dir = t.TempDir()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	harness.Check(t, err)
	s := &shell{Daemon: harness.Start(t, cmd), t: t, input: input, script: filepath.Join(t.TempDir(), "block.sh")}
	// After a failure, the page's programs are still in the background.
	t.Cleanup(func() { _ = syscall.Kill(-s.Pid, syscall.SIGKILL) })
	return s
}

// run returns both streams of a block, and whether all of its commands succeeded.
func (s *shell) run(script string) (output string, ok bool) {
	s.t.Helper()
	s.blocks++
	before := len(s.Output.String())
	harness.Check(s.t, os.WriteFile(s.script, []byte("trap 'failed=1' ERR\n"+script), 0o600))
	_, err := fmt.Fprintf(s.input, "failed=0; source '%s' < /dev/null; echo \"end of block %d: $failed\"\n", s.script, s.blocks)
	harness.Check(s.t, err)
	end := fmt.Sprintf("end of block %d: ", s.blocks)
	failed := s.AwaitOutput(end + `(\d)\n`)
	output, _, _ = strings.Cut(s.Output.String()[before:], end)
	return output, failed == "0"
}
