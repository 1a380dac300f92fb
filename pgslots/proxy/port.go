package proxy

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"
)

// Two proxies can listen on one port, so that one can replace the other with no moment at which nobody does. Closing a
// listener drops the connections that it has yet to accept, so new ones are steered away from it first. One that drains listens
// only while it is alone, for the sake of cancel requests.
//
// A new proxy first knocks. That tells one that drains to stop listening, and keeps proxies for different servers from
// sharing a port by mistake.

const (
	// knockTimeout leaves room for a proxy on an overloaded host, which would otherwise be taken for another program.
	knockTimeout = 5 * time.Second
	// handshakeTime is for the connections that were on their way when the steering changed.
	handshakeTime                = 100 * time.Millisecond
	olderListener, newerListener = 0, 1
	welcome                      = "pgslots"
	// knockPrefix makes a knock a cancel request for process 0, which does no harm to whatever else may have the port.
	knockPrefix = "\x00\x00\x00\x00" + welcome
)

// port is a listener that can give way to another proxy's.
type port struct {
	mu       sync.Mutex
	listener net.Listener
	closed   bool
	// isNewer says that another proxy had the port before, and isOlder that one has come since.
	isNewer, isOlder bool
}

func isTaken(ctx context.Context, address string) bool {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err == nil {
		_ = listener.Close()
	}
	return err != nil
}

// openPort shares an address that is taken only if it may.
func openPort(ctx context.Context, address, flag string, mayShare bool) (*port, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("proxy: %s must be HOST:PORT, such as 127.0.0.1:6432", flag)
	}
	if !mayShare {
		// This also picks a free port for port 0, which a socket that shares might not get.
		alone, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			return nil, fmt.Errorf("%w; choose another %s", err, flag)
		}
		host, _, _ := net.SplitHostPort(address)
		_, number, _ := net.SplitHostPort(alone.Addr().String())
		address = net.JoinHostPort(host, number)
		_ = alone.Close()
	}
	listener, err := sharing.Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another %s", err, flag)
	}
	steer(listener, newerListener)
	return &port{listener: listener, isNewer: mayShare}, nil
}

func (p *port) current() net.Listener {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listener
}

func (p *port) Addr() net.Addr { return p.current().Addr() }

func (p *port) Accept() (net.Conn, error) {
	for {
		listener := p.current()
		if conn, err := listener.Accept(); !errors.Is(err, net.ErrClosed) || listener == p.current() {
			return conn, err
		}
	}
}

func (p *port) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	return p.listener.Close()
}

// giveWay closes the port if another proxy has it too, and says so. The only way to tell is to close it, and see whether it is free.
func (p *port) giveWay() bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	if p.isNewer && !p.isOlder {
		steer(p.listener, olderListener)
	}
	wasShared := p.isNewer || p.isOlder
	p.isNewer, p.isOlder = false, false
	p.mu.Unlock()
	if wasShared {
		time.Sleep(handshakeTime)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return false
	}
	ctx, address := context.Background(), p.listener.Addr().String()
	_ = p.listener.Close()
	if p.closed = true; isTaken(ctx, address) {
		return true
	}
	if listener, err := sharing.Listen(ctx, "tcp", address); err == nil {
		p.listener, p.closed = listener, false
	}
	return false
}

func (p *port) noteNewcomer() {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.isOlder = true
	}
}

func knockKey(upstream string) string {
	digest := sha256.Sum256([]byte(upstream))
	return knockPrefix + string(digest[:])
}

// knock says whether a proxy has the address, and will share it.
func knock(ctx context.Context, address, key string) bool {
	conn, err := (&net.Dialer{Timeout: knockTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(knockTimeout))
	if _, err := conn.Write(cancelPacket(key)); err != nil {
		return false
	}
	answer, _ := io.ReadAll(io.LimitReader(conn, int64(len(welcome))))
	return string(answer) == welcome
}

// answerKnock heeds only this host.
func (p *proxy) answerKnock(conn net.Conn, key string) {
	from, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	to, _, _ := net.SplitHostPort(conn.LocalAddr().String())
	draining := p.serving.Err() != nil
	sameServer := slices.ContainsFunc([]string{p.Upstream, p.upstream.Load().address}, func(upstream string) bool {
		site, same := strings.CutPrefix(key, knockKey(upstream))
		return same && (site == "" || p.SiteName == "" || site == p.SiteName)
	})
	if p.port == nil || from != to && !isLocal(conn.RemoteAddr()) || !draining && !sameServer {
		return
	}
	if draining {
		_ = p.port.Close()
		// The newcomer opens its metrics port in the meantime.
		time.AfterFunc(handshakeTime, func() { p.metricsPort.giveWay() })
	} else {
		p.port.noteNewcomer()
		p.metricsPort.noteNewcomer()
	}
	p.Logger.Info("another proxy is taking this port")
	_, _ = conn.Write([]byte(welcome))
}
