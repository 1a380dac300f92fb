// Package supervise runs a command on this program's streams, and passes signals on to it.
package supervise

import (
	"context"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

// Run returns the command's exit code, or 128 plus the signal that ended it. When the context ends the command gets
// SIGTERM, and after killAfter SIGKILL. The variables in env are added to this program's.
func Run(ctx context.Context, args, env []string, killAfter time.Duration) (int, error) {
	// The signal that a child gets at its parent's death goes by the thread that started it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 8)
	for _, s := range forwarded {
		// Catching a signal that nohup has had ignored would expose the command to it again.
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)

	cmd := exec.Command(args[0], args[1:]...) //nolint:gosec,noctx // the user names the command, and we stop it ourselves
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), env...)
	c := prepare(cmd)
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()

	stop := ctx.Done()
	var kill <-chan time.Time
	for {
		select {
		case received := <-signals:
			c.forward(received)
		case <-stop:
			c.signal(syscall.SIGTERM)
			stop, kill = nil, time.After(killAfter)
		case <-kill:
			c.signal(syscall.SIGKILL)
		case err := <-ended:
			if kill != nil {
				c.signal(syscall.SIGKILL) // Whatever it has left running has no slot either.
			}
			if cmd.ProcessState == nil {
				return 0, err
			}
			if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return cmd.ProcessState.ExitCode(), nil
		}
	}
}
