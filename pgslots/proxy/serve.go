package proxy

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// maxStrangers bounds the connections that have not yet said what they want. They are counted apart from
	// clients, so that silent ones use up no client's place and a cancel request gets through a full proxy.
	maxStrangers = 1024
	// farewellTimeout bounds the last words to a peer that may have stopped reading.
	farewellTimeout = time.Second
)

type proxy struct {
	Config
	upstream  *upstream
	strangers *semaphore.Weighted
	clients   *semaphore.Weighted
	// draining ends when no new transaction may start, and living when those under way have had their time.
	draining, living context.Context

	mu sync.Mutex
	// sessions are by the process id and secret of their cancel requests.
	sessions map[string]*session
	logged   map[string]bool
}

// Serve proxies the listener's connections until the context ends. It then closes the listener and idle connections,
// gives transactions that are running or waiting Config.ShutdownTimeout to finish, cancels the rest, and returns nil.
// A server that is down is an error for each client, not for Serve.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	defer func() { _ = listener.Close() }()
	config, err := config.withDefaults()
	if err != nil {
		return err
	}
	upstream, err := newUpstream(config)
	if err != nil {
		return err
	}
	draining, drain := context.WithCancel(ctx)
	living, kill := context.WithCancel(context.WithoutCancel(ctx))
	defer kill()
	p := &proxy{
		Config: config, upstream: upstream, draining: draining, living: living,
		strangers: semaphore.NewWeighted(maxStrangers), clients: semaphore.NewWeighted(int64(config.MaxConnections)),
		sessions: map[string]*session{}, logged: map[string]bool{},
	}
	context.AfterFunc(draining, func() { _ = listener.Close() })
	p.Logger.Info("listening", "address", listener.Addr().String(), "upstream", p.Upstream)

	var connections sync.WaitGroup
	err = p.accept(listener, &connections)
	drain()
	defer time.AfterFunc(p.ShutdownTimeout, kill).Stop()
	connections.Wait()
	return err
}

func (p *proxy) accept(listener net.Listener, connections *sync.WaitGroup) error {
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			connections.Go(func() { p.handle(conn) })
		case p.draining.Err() != nil:
			return nil //nolint:nilerr // the shutdown closed the listener
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			// Usually out of file descriptors, which ends as others disconnect.
			p.Logger.Warn("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (p *proxy) handle(conn net.Conn) {
	hello := &hello{conn: conn, deadline: time.Now().Add(p.LoginTimeout)}
	defer func() { _ = hello.conn.Close() }()
	err := p.serve(hello)
	if refusal, ok := errors.AsType[*refusal](err); ok {
		p.Logger.Warn("refused a client", "client", conn.RemoteAddr().String(), "reason", refusal.message)
		_ = hello.conn.SetWriteDeadline(time.Now().Add(farewellTimeout))
		_, _ = hello.conn.Write(refusal.encode("FATAL"))
	}
}

func (p *proxy) serve(hello *hello) error {
	if !p.strangers.TryAcquire(1) {
		return refuse(tooManyConnections, "Try again later.", "%d connections are already starting up", maxStrangers)
	}
	conn := hello.conn
	stop := context.AfterFunc(p.draining, func() { _ = conn.Close() })
	err := hello.read(p.living, p.Certificate)
	stop()
	if err == nil && hello.cancelKey != "" {
		p.cancel(hello.cancelKey)
	}
	p.strangers.Release(1)

	switch {
	case err != nil || hello.cancelKey != "":
		return err
	case p.RequireTLS && !hello.encrypted:
		return refuse(notAuthorized, "Connect with sslmode=require.", "this proxy requires TLS")
	case !p.clients.TryAcquire(1):
		return refuse(tooManyConnections, "Try again later, or raise --max-connections.", "all %d connections are in use", p.MaxConnections)
	}
	defer p.clients.Release(1)
	ctx, cancel := context.WithDeadline(p.draining, hello.deadline)
	server, err := p.upstream.connect(ctx, hello.packet)
	cancel()
	if err != nil {
		return refuse(cannotConnect, "Check that it runs, and the proxy's --upstream flags.", "cannot connect to the server: %v", err)
	}
	newSession(p, hello, server).run()
	return nil
}

// cancel passes on a request that it does not know, since another proxy behind the same address may have the session.
func (p *proxy) cancel(key string) {
	p.mu.Lock()
	s := p.sessions[key]
	p.mu.Unlock()
	if s == nil || !s.cancelWait() {
		p.upstream.cancel(key)
	}
}

func (p *proxy) register(key string, s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions[key] = s
}

func (p *proxy) unregister(key string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.sessions, key)
}

// logOnce takes the names of databases that someone has logged in to, and so stays small.
func (p *proxy) logOnce(message, database string) {
	p.mu.Lock()
	first := !p.logged[message+database]
	p.logged[message+database] = true
	p.mu.Unlock()
	if first {
		p.Logger.Warn(message, "database", database)
	}
}
