//go:build unix

package harness

import (
	"os"
	"syscall"
)

// lockAgainstOtherProcesses lasts until the file is closed.
func lockAgainstOtherProcesses(file *os.File) error {
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
}
