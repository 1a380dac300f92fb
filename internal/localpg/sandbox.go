package localpg

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// janitor waits for its input to close, which also happens when this process is killed. It then stops whatever
// has left a pid file in the folder, and removes the folder.
const janitor = `
read -r _
for file in "$0"/*/postmaster.pid "$0"/*.pid; do
	read -r pid <"$file" && kill -QUIT "$pid" || continue
	tries=0
	while [ -e "$file" ] && kill -0 "$pid" && [ $((tries += 1)) -lt 200 ]; do sleep 0.05; done
done
rm -rf "$0" || { sleep 2; rm -rf "$0"; }`

// Sandbox is a temporary folder whose programs run unprivileged, and which does not outlive this process.
type Sandbox struct {
	Dir        string
	attributes *syscall.SysProcAttr
	janitor    *exec.Cmd
	lifeline   io.Closer
}

// NewSandbox creates the folder.
func NewSandbox() (*Sandbox, error) {
	dir, err := os.MkdirTemp("", "pgslots-")
	if err != nil {
		return nil, err
	}
	s := &Sandbox{Dir: dir}
	if s.attributes, err = processAttributes(dir); err == nil {
		s.janitor = s.Command(context.Background(), "/bin/sh", "-c", janitor, dir)
		if s.lifeline, err = s.janitor.StdinPipe(); err == nil {
			err = s.janitor.Start()
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot run programs in %s (set TMPDIR to a folder open to all users): %w", dir, err),
			os.RemoveAll(dir))
	}
	return s, nil
}

// Command prepares a program to run in the sandbox, without the libpq variables that point at other servers.
func (s *Sandbox) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...) //nolint:gosec // PostgreSQL's own programs
	cmd.Dir = s.Dir
	cmd.SysProcAttr = s.attributes
	for _, variable := range os.Environ() {
		if !strings.HasPrefix(variable, "PG") {
			cmd.Env = append(cmd.Env, variable)
		}
	}
	cmd.Env = append(cmd.Env, "HOME="+s.Dir, "LC_ALL=C")
	return cmd
}

// Run runs a program to its end; an error carries its output.
func (s *Sandbox) Run(ctx context.Context, program string, args ...string) error {
	output, err := s.Command(ctx, program, args...).CombinedOutput()
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w: under root it runs as user nobody, who must be able to reach it", err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(program), err, bytes.TrimSpace(output))
	}
	return nil
}

// WriteFile writes a file that the sandbox's programs can read, and returns its path. The folder itself is private.
func (s *Sandbox) WriteFile(name, content string) (string, error) {
	path := filepath.Join(s.Dir, name)
	return path, os.WriteFile(path, []byte(content), 0o644) //nolint:gosec // see above
}

// Close stops the sandbox's servers and removes the folder.
func (s *Sandbox) Close() error {
	return errors.Join(s.lifeline.Close(), s.janitor.Wait())
}

// FreePort returns a loopback port that nothing listens on just now. It is below those that the system hands out, so it
// stays free while a server starts or restarts.
func FreePort(ctx context.Context) (int, error) {
	for attempt := 1; ; attempt++ {
		port := 10000 + rand.IntN(22000) //nolint:gosec // no secret
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint("127.0.0.1:", port))
		if err == nil {
			return port, listener.Close()
		} else if attempt == 20 {
			return 0, err
		}
	}
}
