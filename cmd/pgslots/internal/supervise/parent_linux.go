package supervise

import "syscall"

// endWithParent covers a kill -9 of this program, which frees the slot.
func endWithParent(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGTERM }
