// Package upstream gives a proxy the server that a connection string leads to.
package upstream

import (
	"context"
	"net"
	"net/url"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgslots/pgslots/internal/interrupt"
)

const (
	lookInterval = 500 * time.Millisecond
	// answerTimeout is how long a server may be silent before the others are tried.
	answerTimeout = 3 * time.Second
)

// The parser keeps the authorities, but not the name of their file.
var rootCertSetting = regexp.MustCompile(`(?:[?&]sslrootcert=([^&]*)|(?:^|\s)sslrootcert\s*=\s*(?:'([^']*)'|(\S+)))`)

// Of gives the first server's address, and the string's sslmode and sslrootcert, so that the proxy checks the server no less.
func Of(config *pgx.ConnConfig) (address, sslMode, rootCert string) {
	_, address = pgconn.NetworkAddress(config.Host, config.Port)
	if match := rootCertSetting.FindStringSubmatch(config.ConnString()); match != nil {
		rootCert, _ = url.PathUnescape(match[1])
		rootCert += match[2] + match[3]
	}
	// These modes try each host both with TLS and without.
	triesBoth := slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool {
		return f.Host == config.Host && (f.TLSConfig == nil) != (config.TLSConfig == nil)
	})
	switch tls := config.TLSConfig; {
	case triesBoth && tls == nil:
		sslMode = "allow"
	case triesBoth:
		sslMode = "prefer"
	case tls == nil:
		sslMode = "disable"
	case !tls.InsecureSkipVerify:
		sslMode = "verify-full"
	case tls.VerifyPeerCertificate != nil:
		sslMode = "verify-ca"
	default:
		sslMode = "require"
	}
	return address, sslMode, rootCert
}

// HasSeveral says that the string names more than one server.
func HasSeveral(config *pgx.ConnConfig) bool {
	return slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool { return f.Host != config.Host || f.Port != config.Port })
}

// Follow sends the address of the server that the string picks, and of another whenever a failover has made it pick that.
func Follow(ctx context.Context, config *pgx.ConnConfig, moves chan<- string) {
	for current := ""; ctx.Err() == nil; interrupt.Sleep(ctx, lookInterval) {
		conn, address, err := connect(ctx, config)
		if err != nil {
			continue
		}
		if address != current {
			select {
			case moves <- address:
				current = address
			case <-ctx.Done():
			}
		}
		for answers(ctx, conn) {
			interrupt.Sleep(ctx, lookInterval)
		}
		_ = conn.Close(ctx)
	}
}

// connect gives the address by its name, which the proxy needs to check the certificate.
func connect(ctx context.Context, config *pgx.ConnConfig) (conn *pgconn.PgConn, address string, err error) {
	var dialed atomic.Pointer[string]
	own := config.Config.Copy()
	own.ConnectTimeout = answerTimeout
	own.LookupFunc = func(_ context.Context, host string) ([]string, error) { return []string{host}, nil }
	own.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		dialed.Store(&address)
		return config.DialFunc(ctx, network, address)
	}
	if conn, err = pgconn.ConnectConfig(ctx, own); err != nil {
		return nil, "", err
	}
	return conn, *dialed.Load(), nil
}

func answers(ctx context.Context, conn *pgconn.PgConn) bool {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	return conn.Ping(ctx) == nil
}
