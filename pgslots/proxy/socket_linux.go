package proxy

import (
	"io"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// quickSocket reads and writes short messages without telling Go's scheduler. An ordinary system call wakes the runtime's
// monitor thread, in case it blocks, which these never do; between short messages that took a third of the proxy's time.
type quickSocket struct {
	net.Conn
	raw              syscall.RawConn
	reading, writing transfer
	// streaming says that the last read filled its buffer. A goroutine that never waits needs the monitor to preempt it.
	streaming bool
}

// transfer is one direction's system call. It is kept so that a call allocates nothing.
type transfer struct {
	trap   uintptr
	buffer []byte
	done   int
	errno  syscall.Errno
	try    func(fd uintptr) bool
}

func quicken(conn net.Conn) net.Conn {
	var raw syscall.RawConn
	switch socket := conn.(type) {
	case *net.TCPConn:
		raw, _ = socket.SyscallConn()
	case *net.UnixConn:
		raw, _ = socket.SyscallConn()
	}
	if raw == nil {
		return conn
	}
	q := &quickSocket{Conn: conn, raw: raw, reading: transfer{trap: unix.SYS_READ}, writing: transfer{trap: unix.SYS_WRITE}}
	q.reading.try, q.writing.try = q.reading.attempt, q.writing.attempt
	return q
}

func (t *transfer) attempt(fd uintptr) bool {
	for {
		//nolint:gosec // the kernel uses the buffer only during the call
		done, _, errno := unix.RawSyscall(t.trap, fd, uintptr(unsafe.Pointer(&t.buffer[0])), uintptr(len(t.buffer)))
		if t.done, t.errno = int(done), errno; errno != unix.EINTR {
			return errno != unix.EAGAIN
		}
	}
}

func (t *transfer) run(whenReady func(func(uintptr) bool) error, name string, buffer []byte) (int, error) {
	t.buffer = buffer
	err := whenReady(t.try)
	if t.buffer = nil; err != nil {
		return 0, err
	}
	if t.errno != 0 {
		return 0, os.NewSyscallError(name, t.errno)
	}
	return t.done, nil
}

// Read and Write each serve one goroutine at a time.
func (q *quickSocket) Read(p []byte) (n int, err error) {
	if q.streaming || len(p) == 0 {
		n, err = q.Conn.Read(p)
	} else if n, err = q.reading.run(q.raw.Read, "read", p); n == 0 && err == nil {
		err = io.EOF
	}
	q.streaming = n == len(p)
	return n, err
}

func (q *quickSocket) Write(p []byte) (written int, err error) {
	for n := 0; written < len(p) && err == nil; written += n {
		n, err = q.writing.run(q.raw.Write, "write", p[written:])
	}
	return written, err
}

// setUserTimeout bounds how long data may go unacknowledged. With 0 the system decides.
func setUserTimeout(conn net.Conn, timeout time.Duration) {
	if socket, isTCP := conn.(*net.TCPConn); isTCP {
		raw, _ := socket.SyscallConn()
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(timeout.Milliseconds()))
		})
	}
}
