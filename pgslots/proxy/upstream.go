package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

const cancelTimeout = 5 * time.Second

var sslModes = []string{"disable", "allow", "prefer", "require", "verify-ca", "verify-full"}

// upstream is the way to the server.
type upstream struct {
	network, address string
	// systemUser is the one that the proxy runs as, which the server can see at the other end of a Unix socket.
	systemUser string
	// attempts are what the sslmode tries, in order. nil is a connection in the clear.
	attempts []*tls.Config
}

func newUpstream(config Config) (*upstream, error) {
	mode := strings.ToLower(config.UpstreamSSLMode)
	if !slices.Contains(sslModes, mode) {
		return nil, fmt.Errorf("proxy: the upstream's sslmode must be one of %s", strings.Join(sslModes, ", "))
	}
	if path := strings.TrimPrefix(config.Upstream, "unix:"); strings.HasPrefix(path, "/") {
		return socketUpstream(path), nil
	}
	host, port, err := net.SplitHostPort(config.Upstream)
	// The text is not repeated: it may be a connection string, with its password.
	if number, notNumber := strconv.ParseUint(port, 10, 16); err != nil || notNumber != nil || number == 0 ||
		host == "" || strings.ContainsAny(host, "/@=, ") {
		return nil, errors.New("proxy: the upstream must be HOST:PORT, such as localhost:5432, or the path of a Unix socket")
	}
	settings := url.Values{"sslmode": {mode}, "sslnegotiation": {"postgres"}}
	if config.UpstreamSSLRootCert != "" {
		settings.Set("sslrootcert", config.UpstreamSSLRootCert)
	}
	dsn := url.URL{Scheme: "postgres", Host: config.Upstream, Path: "/", RawQuery: strings.ReplaceAll(settings.Encode(), "+", "%20")}
	parsed, err := pgconn.ParseConfig(dsn.String())
	if err != nil {
		return nil, fmt.Errorf("proxy: %w", err)
	}
	u := &upstream{network: "tcp", address: config.Upstream, attempts: []*tls.Config{parsed.TLSConfig}}
	for _, fallback := range parsed.Fallbacks {
		u.attempts = append(u.attempts, fallback.TLSConfig)
	}
	for _, attempt := range u.attempts {
		if attempt != nil {
			attempt.Certificates = nil // One from the environment would vouch for every client.
		}
		if attempt != nil && !attempt.InsecureSkipVerify {
			verifyAsLibpq(attempt)
		}
	}
	return u, nil
}

var socketFolder = regexp.MustCompile(`(?s)^(.*?)(?::(\d+))?$`)

// socketUpstream takes the socket itself, or its folder as libpq does, with any port after a colon. There is no TLS on it.
func socketUpstream(path string) *upstream {
	if info, err := os.Stat(path); (err != nil || info.IsDir()) && !strings.HasPrefix(filepath.Base(path), ".s.PGSQL.") {
		parts := socketFolder.FindStringSubmatch(path)
		path = filepath.Join(parts[1], ".s.PGSQL."+cmp.Or(parts[2], "5432"))
	}
	u := &upstream{network: "unix", address: filepath.Clean(path), attempts: []*tls.Config{nil}}
	if self, err := user.Current(); err == nil {
		u.systemUser = self.Username
	}
	return u
}

// vouchesFor says that peer authentication would let any client in as this role.
func (u *upstream) vouchesFor(role string) bool { return u.systemUser != "" && role == u.systemUser }

var pingPacket = encode(&pgproto3.StartupMessage{
	ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": "pgslots_readyz", "database": "postgres"},
})

// ping does what pg_isready does: it begins a login, and takes any answer but "not now" for a yes.
func (u *upstream) ping(ctx context.Context) error {
	server, err := u.connect(ctx, pingPacket)
	if err != nil {
		return err
	}
	defer func() { _ = server.conn.Close() }()
	h, err := server.peekHeader(0)
	if err != nil || h.kind != errorResponse {
		return err
	}
	body, whole, err := server.peekBody(h)
	if report := decodeReport(body, whole); err == nil && report.Code == cannotConnectNow {
		return errors.New(report.Message)
	}
	return err
}

// connect sends a start-up packet, and returns once the server has begun to answer. Like libpq, it makes the
// sslmode's next attempt if that answer is an error.
func (u *upstream) connect(ctx context.Context, packet []byte) (server *wire, err error) {
	for i, attempt := range u.attempts {
		var conn net.Conn
		if conn, err = u.send(ctx, attempt, packet); err != nil {
			continue
		}
		next := newWire(conn)
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		var answer header
		answer, err = next.peekHeader(0)
		if err == nil && answer.kind == negotiateVersion && answer.size <= bufferSize-headerSize {
			answer, err = next.peekHeader(answer.size)
		}
		stop()
		if err != nil {
			_ = conn.Close()
			continue
		}
		if server != nil {
			_ = server.conn.Close()
		}
		if server = next; answer.kind != errorResponse || i == len(u.attempts)-1 {
			break
		}
	}
	if server != nil {
		return server, nil
	}
	return nil, err
}

// send returns a new connection, with the context's deadline, on which the packet has been sent.
func (u *upstream) send(ctx context.Context, attempt *tls.Config, packet []byte) (net.Conn, error) {
	plain, err := new(net.Dialer).DialContext(ctx, u.network, u.address)
	if err != nil {
		return nil, err
	}
	conn := quicken(plain)
	deadline, _ := ctx.Deadline()
	if err = conn.SetDeadline(deadline); err == nil && attempt != nil {
		conn, err = startTLS(ctx, conn, attempt)
	}
	if err == nil {
		_, err = conn.Write(packet)
	}
	if err != nil {
		_ = plain.Close()
		return nil, err
	}
	return conn, nil
}

func startTLS(ctx context.Context, conn net.Conn, config *tls.Config) (net.Conn, error) {
	if _, err := conn.Write(encode(&pgproto3.SSLRequest{})); err != nil {
		return nil, err
	}
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return nil, err
	}
	if answer[0] != 'S' {
		return nil, errors.New("it does not offer TLS")
	}
	encrypted := tls.Client(conn, config)
	return encrypted, encrypted.HandshakeContext(ctx)
}

func cancelPacket(key string) []byte {
	packet := binary.BigEndian.AppendUint32(nil, uint32(8+len(key))) //nolint:gosec // from a message of bounded size
	return append(binary.BigEndian.AppendUint32(packet, cancelRequestCode), key...)
}

// cancel returns once the server has signalled its backend, so that the request cannot hit a later statement.
func (u *upstream) cancel(key string) {
	ctx, stop := context.WithTimeout(context.Background(), cancelTimeout)
	defer stop()
	for _, attempt := range u.attempts {
		if conn, err := u.send(ctx, attempt, cancelPacket(key)); err == nil {
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
			return
		}
	}
}
