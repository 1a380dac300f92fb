package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/pgslots/pgslots/internal/waitmetrics"
)

const (
	// healthInterval keeps many probes from becoming as many connections to the server.
	healthInterval = 250 * time.Millisecond
	healthTimeout  = 2 * time.Second
)

// health is the latest answer to whether the server accepts connections.
type health struct {
	mu      sync.Mutex
	checked time.Time
	err     error
}

func (p *proxy) checkUpstream() error {
	p.health.mu.Lock()
	defer p.health.mu.Unlock()
	if time.Since(p.health.checked) >= healthInterval {
		ctx, cancel := context.WithTimeout(p.living, healthTimeout)
		defer cancel()
		p.health.err = p.upstream.Load().ping(ctx)
		p.health.checked = time.Now()
	}
	return p.health.err
}

func (p *proxy) answerReadiness(w http.ResponseWriter, _ *http.Request) {
	if p.serving.Err() != nil {
		http.Error(w, "the proxy is shutting down", http.StatusServiceUnavailable)
	} else if p.connections.Load() >= p.capacity.Load() {
		http.Error(w, "all connections are in use", http.StatusServiceUnavailable)
	} else if err := p.checkUpstream(); err != nil {
		http.Error(w, "the server does not answer: "+err.Error(), http.StatusServiceUnavailable)
	} else {
		_, _ = fmt.Fprintln(w, "ready")
	}
}

// startMonitor serves /metrics and /readyz until stopped.
func (p *proxy) startMonitor(listener net.Listener) (stop func()) {
	gauge := func(name, help string, value func() float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "pgslots_proxy_" + name, Help: help}, value)
	}
	p.waits = waitmetrics.New("pgslots_proxy", "database", "role")
	p.statements = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "pgslots_proxy_statements_total",
		Help: "Statements that passed as quick or as a trial, that asked for a slot as slow, and waiters that went ahead with none."}, []string{"database", "role", "kind"})
	registry := cmp.Or(p.Metrics, prometheus.NewRegistry())
	registry.MustRegister(p.waits, p.statements,
		gauge("connections", "Clients that are connected.", func() float64 { return float64(p.connections.Load()) }),
		gauge("max_connections", "The most clients that may be connected.", func() float64 { return float64(p.capacity.Load()) }),
		gauge("waiting", "Clients that wait for a slot.", func() float64 { return float64(p.waiting.Load()) }),
		gauge("upstream_up", "1 if the server accepts connections.", func() float64 {
			if p.checkUpstream() != nil {
				return 0
			}
			return 1
		}))
	mux := http.NewServeMux()
	if p.Site != nil {
		mux.Handle("/", p.Site)
	} else {
		mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	}
	mux.HandleFunc("GET /readyz", p.answerReadiness)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	// A connection that was kept open would stay with this proxy after another has taken the port.
	context.AfterFunc(p.serving, func() { server.SetKeepAlivesEnabled(false) })

	p.Logger.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
			p.Logger.Error("cannot serve metrics", "error", err)
		}
	})
	return func() {
		_ = server.Close()
		serving.Wait()
	}
}
