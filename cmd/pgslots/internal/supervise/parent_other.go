//go:build unix && !linux

package supervise

import "syscall"

// endWithParent can ask for nothing here: a command outlives a kill -9 of this program.
func endWithParent(*syscall.SysProcAttr) {}
