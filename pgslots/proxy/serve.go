package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/internal/waitmetrics"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

const (
	defaultMaxConnections = 2000
	// maxStrangers bounds the connections that have not yet said what they want. They are counted apart from
	// clients, so that silent ones use up no client's place and a cancel request gets through a full proxy.
	maxStrangers = 1024
	// farewellTimeout bounds the last words to a peer that may have stopped reading.
	farewellTimeout = time.Second
)

type proxy struct {
	Config
	upstream    atomic.Pointer[upstream]
	certificate atomic.Pointer[tls.Certificate]
	// port is nil for a listener of the caller's.
	port, metricsPort                  *port
	strangers, clients, longStatements *semaphore.Weighted
	// serving ends when the proxy is told to stop, draining when no new transaction may start, and living when those under way
	// have finished or had their time.
	serving, draining, living context.Context
	triage                    *triage.Triage
	// confirmed is by a hash of the rules and of whose they are.
	confirmed *lru.Cache[uint64, *confirmation]

	// capacity bounds the connections. Unless it was given, each login learns it from the server.
	capacity, connections, waiting atomic.Int64
	// handling counts those that have been accepted, whatever they turn out to be.
	handling   atomic.Int64
	waits      *waitmetrics.Waits
	statements *prometheus.CounterVec
	health     health

	mu sync.Mutex
	// sessions are by the process id and secret of their cancel requests, and marks by what they left on their backends.
	sessions, marks map[string]*session
	// pooled are the accounts that were seen to share backends.
	pooled  map[account]bool
	logged  map[string]bool
	gaveWay time.Time
}

func newProxy(config Config) (*proxy, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	upstream, err := newUpstream(config)
	if err != nil {
		return nil, err
	}
	p := &proxy{
		Config: config, strangers: semaphore.NewWeighted(maxStrangers), clients: semaphore.NewWeighted(math.MaxInt64),
		longStatements: semaphore.NewWeighted(maxLongStatements), triage: triage.New(),
		sessions: map[string]*session{}, marks: map[string]*session{}, pooled: map[account]bool{}, logged: map[string]bool{},
	}
	p.confirmed, _ = lru.New[uint64, *confirmation](defaultMaxConnections) // Only a size below 1 is an error.
	p.capacity.Store(int64(cmp.Or(config.MaxConnections, defaultMaxConnections)))
	p.upstream.Store(upstream)
	p.certificate.Store(config.Certificate)
	return p, nil
}

// Serve proxies the listener's connections until the context ends. It then closes the listener and idle connections,
// gives transactions that are running or waiting Config.ShutdownTimeout to finish, cancels the rest, and returns nil.
// A server that is down is an error for each client, not for Serve.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	defer func() { _ = listener.Close() }()
	p, err := newProxy(config)
	if err == nil && p.MetricsListen != "" {
		p.metricsPort, err = openPort(ctx, p.MetricsListen, "--metrics-listen", false)
	}
	if err != nil {
		return err
	}
	return p.run(ctx, listener)
}

// ListenAndServe is Serve on a HOST:PORT. On Linux it takes cancel requests while it drains, and a new proxy for the same
// server can take its ports at any time.
func ListenAndServe(ctx context.Context, address string, config Config) error {
	p, err := newProxy(config)
	if err != nil {
		return err
	}
	shared := canShare && isTaken(ctx, address) && knock(ctx, address, knockKey(p.Upstream)+p.SiteName)
	// The metrics port comes first, so that a proxy that sees the other one shared finds this one so too.
	if p.MetricsListen != "" {
		if p.metricsPort, err = openPort(ctx, p.MetricsListen, "--metrics-listen", shared); err != nil {
			return fmt.Errorf("%w%.0w", err, hosted.ErrMetricsPort) // %.0w adds no words.
		}
		defer func() { _ = p.metricsPort.Close() }()
	}
	if p.port, err = openPort(ctx, address, "--listen", shared); err != nil {
		return err
	}
	defer func() { _ = p.port.Close() }()
	if shared {
		p.Logger.Info("taking the port from another proxy, which shares it until it is stopped")
	}
	return p.run(ctx, p.port)
}

func (p *proxy) run(ctx context.Context, listener net.Listener) (err error) {
	var stop, drain, kill context.CancelFunc
	p.living, kill = context.WithCancel(context.WithoutCancel(ctx))
	p.draining, drain = context.WithCancel(p.living)
	p.serving, stop = context.WithCancel(ctx)
	defer stop()
	defer drain()
	defer kill()
	var metrics net.Addr
	if p.metricsPort != nil {
		metrics = p.metricsPort.Addr()
		defer p.startMonitor(p.metricsPort)()
	}
	if p.OnListen != nil {
		p.OnListen(listener.Addr(), metrics)
	}
	p.Logger.Info("listening", "address", listener.Addr().String(), "upstream", p.Upstream)

	var all sync.WaitGroup
	all.Go(p.reloadOnRequest)
	p.handling.Add(1)
	all.Go(func() {
		defer p.handling.Add(-1)
		err = p.accept(listener, &all)
		stop()
	})
	<-p.serving.Done()
	defer time.AfterFunc(p.ShutdownTimeout, kill).Stop()
	if p.port == nil || !canShare {
		_ = listener.Close()
	}
	if !canShare && p.metricsPort != nil {
		_ = p.metricsPort.Close()
	}
	hasSuccessor := p.giveWay()
	if !hasSuccessor {
		drain()
	}
	p.Logger.Info("draining", "connections", p.connections.Load())
	if hasSuccessor {
		p.linger()
		drain()
	}
	_ = p.clients.Acquire(p.living, math.MaxInt64)
	kill()
	_ = listener.Close()
	all.Wait()
	return err
}

func (p *proxy) reloadOnRequest() {
	for config := p.Config; ; {
		var certificate *tls.Certificate
		var open bool
		select {
		case <-p.living.Done():
			return
		case certificate, open = <-p.Reload:
		case config.Upstream, open = <-p.Moves:
		}
		if !open {
			return
		}
		if certificate != nil {
			p.certificate.Store(certificate)
		}
		p.mu.Lock()
		clear(p.pooled)
		p.mu.Unlock()
		if upstream, err := newUpstream(config); err != nil {
			p.Logger.Error("cannot reload the upstream's authorities, so the former ones stay", "error", err)
		} else {
			p.upstream.Store(upstream)
			p.Logger.Info("reloaded", "upstream", config.Upstream)
		}
	}
}

func (p *proxy) accept(listener net.Listener, connections *sync.WaitGroup) error {
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			p.handling.Add(1)
			connections.Go(func() { p.handle(conn) })
		case errors.Is(err, net.ErrClosed) && p.serving.Err() == nil:
			return err
		case p.serving.Err() != nil:
			return nil //nolint:nilerr // the shutdown closed the listener
		default:
			// Usually out of file descriptors, which ends as others disconnect.
			p.Logger.Warn("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (p *proxy) handle(conn net.Conn) {
	defer p.handling.Add(-1)
	if socket, isTCP := conn.(*net.TCPConn); isTCP {
		_ = socket.SetKeepAliveConfig(clientKeepalives)
	}
	hello := &hello{conn: quicken(conn), socket: conn, deadline: time.Now().Add(p.LoginTimeout)}
	defer func() { _ = hello.conn.Close() }()
	err := p.serve(hello)
	if refusal, ok := errors.AsType[*refusal](err); ok {
		p.Logger.Warn("refused a client", "client", conn.RemoteAddr().String(), "reason", refusal.message)
		_ = hello.conn.SetWriteDeadline(time.Now().Add(farewellTimeout))
		_, _ = hello.conn.Write(encode(refusal.report("FATAL")))
	}
}

func (p *proxy) serve(hello *hello) error {
	if !p.strangers.TryAcquire(1) {
		return refuse(tooManyConnections, "Try again later.", "%d connections are already starting up", maxStrangers)
	}
	conn := hello.conn
	stop := context.AfterFunc(p.living, func() { _ = conn.Close() })
	err := hello.read(p.living, p.certificate.Load())
	stop()
	if err == nil && strings.HasPrefix(hello.cancelKey, knockPrefix) {
		p.answerKnock(conn, hello.cancelKey)
	} else if err == nil && hello.cancelKey != "" {
		p.cancel(hello.cancelKey)
	}
	p.strangers.Release(1)

	switch {
	case err != nil || hello.cancelKey != "":
		return err
	case p.draining.Err() != nil:
		p.giveWay()
		return refuse(cannotConnectNow, "Connect again.", "the proxy is shutting down")
	case p.certificate.Load() != nil && !p.AllowPlaintext && !hello.encrypted:
		return refuse(notAuthorized, "Connect with sslmode=require, or start the proxy with --require-tls=false.", "this proxy requires TLS")
	}
	if !p.takeConnection() {
		return refuse(tooManyConnections, "Try again later, or raise --max-connections. By default that leaves a tenth of the server's max_connections to others.",
			"all %d connections are in use", p.capacity.Load())
	}
	defer p.clients.Release(1)
	defer p.connections.Add(-1)
	ctx, cancel := context.WithDeadline(p.draining, hello.deadline)
	server, err := p.upstream.Load().connect(ctx, hello.packet)
	cancel()
	if err != nil {
		// Any other code tells pg_isready that the server is up, and libpq not to try its next host.
		return refuse(cannotConnectNow, "Check that it runs, and the proxy's --upstream flags.", "cannot connect to the server: %v", err)
	}
	newSession(p, hello, server).run()
	return nil
}

// takeConnection also fails once a shutdown has begun to wait for the clients.
func (p *proxy) takeConnection() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.connections.Load() >= p.capacity.Load() || !p.clients.TryAcquire(1) {
		return false
	}
	p.connections.Add(1)
	return true
}

// cancel passes on a request that it does not know, since another proxy behind the same address may have the session.
func (p *proxy) cancel(key string) {
	p.mu.Lock()
	s := p.sessions[key]
	p.mu.Unlock()
	if s == nil || !s.takeCancel() {
		p.cancelUpstream(key)
	}
}

func (p *proxy) cancelUpstream(key string) { p.upstream.Load().cancel(key) }

func (p *proxy) register(key string, s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions[key] = s
}

func (p *proxy) unregister(s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.sessions, s.login.cancelKey)
	delete(p.marks, s.backend.mark)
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
