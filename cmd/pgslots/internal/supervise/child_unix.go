//go:build unix

package supervise

import (
	"os"
	"os/exec"
	"syscall"
)

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}

// child has a process group of its own, so that a signal reaches all that a script has started. Under a terminal it
// stays in ours, which alone may read from there.
type child struct{ cmd *exec.Cmd }

func prepare(cmd *exec.Cmd) child {
	terminal, err := os.Open("/dev/tty")
	if err == nil {
		_ = terminal.Close()
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: err != nil}
	endWithParent(cmd.SysProcAttr)
	return child{cmd}
}

func (c child) signal(signal syscall.Signal) {
	if c.cmd.SysProcAttr.Setpgid {
		_ = syscall.Kill(-c.cmd.Process.Pid, signal)
	} else {
		_ = c.cmd.Process.Signal(signal)
	}
}

func (c child) forward(signal os.Signal) {
	// The terminal has sent its keys' signals to the child already.
	if c.cmd.SysProcAttr.Setpgid || signal != syscall.SIGINT && signal != syscall.SIGQUIT {
		c.signal(signal.(syscall.Signal))
	}
}
