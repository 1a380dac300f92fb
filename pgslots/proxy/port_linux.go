package proxy

import (
	"cmp"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// sharing lets a process of the same user listen on the same port.
var sharing = func() (config net.ListenConfig) {
	config.Control = func(_, _ string, raw syscall.RawConn) error {
		var optionErr error
		err := raw.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return cmp.Or(err, optionErr)
	}
	// Go's default is a multipath listener, which cannot be steered.
	config.SetMultipathTCP(false)
	return config
}()

const canShare = true

// steer sends all new connections to one of the listeners that share a port. They are numbered as they came, and a number that
// none has changes nothing.
func steer(listener net.Listener, number uint32) {
	program := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: number}}
	if raw, err := listener.(*net.TCPListener).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program)
		})
	}
}
