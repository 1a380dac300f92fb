package proxy

import (
	"cmp"
	"crypto/tls"
	"errors"
	"log/slog"
	"time"

	"github.com/pgslots/pgslots/internal/hosted"
	"github.com/pgslots/pgslots/pgslots"
)

// Config says where the server is. Only Upstream is required.
type Config struct {
	// Upstream is the server's HOST:PORT, or the path of its Unix socket or of that socket's folder.
	Upstream string
	// UpstreamSSLMode and UpstreamSSLRootCert mean what sslmode and sslrootcert do in libpq. The default is "prefer".
	UpstreamSSLMode     string
	UpstreamSSLRootCert string
	// Certificate, if set, makes clients use TLS. AllowPlaintext also admits those who do not.
	Certificate    *tls.Certificate
	AllowPlaintext bool
	// AllowTrust admits clients from other hosts whom the server lets in with no password. The server sees the proxy's
	// address, so a trust rule meant for that host would otherwise open to everyone who reaches the proxy.
	AllowTrust bool
	// Reload, if set, makes the proxy read UpstreamSSLRootCert again and forget any transaction pooler that it has found, each
	// time that a value arrives. One that is not nil replaces Certificate for new connections.
	Reload <-chan *tls.Certificate
	// QueueAllQueries makes pings and reads of the catalogs take a slot too. It is --only-work=false.
	QueueAllQueries bool
	// Turn is how long after an admission a connection may start further transactions with the same slot.
	Turn time.Duration
	// LogWaits, if set, logs each wait that is longer.
	LogWaits time.Duration
	// MetricsListen, if set, is the HOST:PORT on which to serve /metrics and /readyz.
	MetricsListen string
	// NotifyPosition sends a notice to a client that has to wait.
	NotifyPosition bool
	// MaxConnections bounds the clients. The default leaves a tenth of the server's connections to others, and is at most 2,000.
	MaxConnections int
	// LoginTimeout bounds the time from connecting to being logged in. The default is 30 seconds.
	LoginTimeout time.Duration
	// ShutdownTimeout is how long transactions get to finish once the context has ended. The default is 30 seconds.
	ShutdownTimeout time.Duration
	// Logger defaults to slog's.
	Logger *slog.Logger
	// OnWait, if set, is called as each attempt to take a slot ends. The client waits for it to return.
	OnWait func(database, role string, wait pgslots.Wait)
	// Hooks are for "pgslots serve", and may change in any release.
	hosted.Hooks
}

// Check gives the error that Serve would for this Config.
func (c Config) Check() error {
	c, err := c.withDefaults()
	if err == nil {
		_, err = newUpstream(c)
	}
	return err
}

func (c Config) withDefaults() (Config, error) {
	if c.MaxConnections < 0 || c.LoginTimeout < 0 || c.ShutdownTimeout < 0 || c.Turn < 0 || c.LogWaits < 0 {
		return c, errors.New("proxy: the connection limit and the durations must not be negative")
	}
	c.UpstreamSSLMode = cmp.Or(c.UpstreamSSLMode, "prefer")
	c.LoginTimeout = cmp.Or(c.LoginTimeout, 30*time.Second)
	c.ShutdownTimeout = cmp.Or(c.ShutdownTimeout, 30*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}
