//go:build !unix

package supervise

import (
	"os"
	"os/exec"
	"syscall"
)

var forwarded = []os.Signal{os.Interrupt}

// child gets Ctrl-C from its console, and can otherwise only be killed.
type child struct{ cmd *exec.Cmd }

func prepare(cmd *exec.Cmd) child { return child{cmd} }

func (c child) signal(syscall.Signal) { _ = c.cmd.Process.Kill() }

func (child) forward(os.Signal) {}
