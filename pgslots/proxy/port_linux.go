package proxy

import (
	"cmp"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// sharing lets a process of the same user listen on the same port.
var sharing = net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
	var optionErr error
	err := raw.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
	return cmp.Or(err, optionErr)
}}

const canShare = true
