package proxy_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/internal/localpg"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// identity is a self-signed certificate for localhost, in files that the cluster can read.
type identity struct {
	certificate tls.Certificate
	file        string
}

func newIdentity(t *testing.T, cluster *localpg.Cluster, name string, hosts ...string) identity {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	h.Check(t, err)
	template := &x509.Certificate{DNSNames: hosts, NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	template.Subject.CommonName = name
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	h.Check(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	h.Check(t, err)
	file, err := cluster.WriteFile(name+".crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
	h.Check(t, err)
	keyFile, err := cluster.WriteFile(name+".pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})))
	h.Check(t, err)
	// The server takes only a key that is its own user's alone.
	h.Check(t, cluster.Run(t.Context(), "install", "-m", "600", keyFile, name+".key"))
	return identity{certificate: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, file: file}
}

// restartWith replaces pg_hba.conf.
func restartWith(t *testing.T, cluster *localpg.Cluster, rules string) {
	t.Helper()
	h.Check(t, os.WriteFile(filepath.Join(cluster.Data, "pg_hba.conf"), []byte(rules), 0o600))
	h.Check(t, cluster.Stop(t.Context()))
	h.Check(t, cluster.Start(t.Context()))
}

func TestTLSOnEitherSide(t *testing.T) {
	inParallel(t)
	cluster := h.Cluster(t)
	servers, others := newIdentity(t, cluster, "server", "localhost"), newIdentity(t, cluster, "other", "localhost")
	// psql reports whether the proxy's connection to the server is encrypted, or its error.
	try := func(config proxy.Config, settings string) string {
		cmd := h.Tool(t, "psql", "-XAtc", "SELECT 'encrypted=' || ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
			serve(t, cluster.DSN(), config).dsn(cluster.DSN())+" "+settings)
		out := h.Run(t, cmd)
		return out.Stdout + out.Stderr
	}
	h.Contains(t, try(proxy.Config{UpstreamSSLMode: "require"}, ""), "does not offer TLS")
	h.Contains(t, try(proxy.Config{Certificate: &others.certificate}, "sslmode=verify-ca sslrootcert="+others.file), "encrypted=false")

	h.Psql(t, cluster.DSN(), fmt.Sprintf(`ALTER SYSTEM SET ssl = on; ALTER SYSTEM SET ssl_cert_file = '%s/server.crt';
		ALTER SYSTEM SET ssl_key_file = '%[1]s/server.key'; CREATE DATABASE tls_only; CREATE DATABASE plain_only;`, cluster.Dir))
	restartWith(t, cluster, "host postgres all all scram-sha-256\nhostssl tls_only all all scram-sha-256\nhostnossl plain_only all all scram-sha-256\n")
	byName := fmt.Sprintf("localhost:%d", cluster.Port)
	for _, c := range []struct {
		config         proxy.Config
		settings, want string
	}{
		{proxy.Config{}, "", "encrypted=true"},
		{proxy.Config{}, "dbname=plain_only", "encrypted=false"},
		{proxy.Config{UpstreamSSLMode: "allow"}, "", "encrypted=false"},
		{proxy.Config{UpstreamSSLMode: "allow"}, "dbname=tls_only", "encrypted=true"},
		{proxy.Config{UpstreamSSLMode: "disable"}, "dbname=tls_only", "no pg_hba.conf entry"},
		{proxy.Config{UpstreamSSLMode: "verify-ca", UpstreamSSLRootCert: servers.file}, "", "encrypted=true"},
		{proxy.Config{UpstreamSSLMode: "verify-ca", UpstreamSSLRootCert: others.file}, "", "unknown authority"},
		{proxy.Config{UpstreamSSLMode: "require", UpstreamSSLRootCert: others.file}, "", "unknown authority"},
		{proxy.Config{UpstreamSSLMode: "verify-full", UpstreamSSLRootCert: servers.file}, "", "cannot validate certificate for 127.0.0.1"},
		{proxy.Config{UpstreamSSLMode: "verify-full", UpstreamSSLRootCert: servers.file, Upstream: byName}, "", "encrypted=true"},
		{proxy.Config{Certificate: &servers.certificate}, "sslmode=require channel_binding=require", "encrypted=true"},
		{proxy.Config{Certificate: &others.certificate}, "sslmode=require", "Connect with channel_binding=disable"},
		{proxy.Config{Certificate: &others.certificate}, "sslmode=require channel_binding=disable", "encrypted=true"},
		{proxy.Config{Certificate: &others.certificate}, "sslmode=disable", "requires TLS"},
		{proxy.Config{Certificate: &others.certificate}, "sslmode=prefer", "requires TLS"},
		{proxy.Config{Certificate: &others.certificate, AllowPlaintext: true}, "sslmode=disable", "encrypted=true"},
	} {
		h.Contains(t, try(c.config, c.settings), c.want)
	}

	plain, err := new(net.Dialer).DialContext(t.Context(), "tcp", serve(t, cluster.DSN(), proxy.Config{}).address)
	h.Check(t, err)
	willing := &raw{t: t, frontend: pgproto3.NewFrontend(plain, plain)}
	willing.send(messages{&pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": "postgres"}}}).until("AuthenticationSASL")
	willing.send(messages{&pgproto3.SASLInitialResponse{AuthMechanism: "SCRAM-SHA-256", Data: []byte("y,,n=*,r=nonce")}})
	answer, _ := io.ReadAll(plain)
	h.Contains(t, string(answer), "Channel Binding=Disable")
	h.Check(t, plain.Close())

	reloads := make(chan *tls.Certificate)
	reloading := serve(t, cluster.DSN(), proxy.Config{Certificate: &others.certificate, Reload: reloads})
	trusting := func(who identity) string {
		return reloading.dsn(cluster.DSN()) + " channel_binding=disable sslmode=verify-ca sslrootcert=" + who.file
	}
	before := h.Connect(t, trusting(others))
	reloads <- &servers.certificate
	h.Await(t, "the new certificate", nil, func() error { return loginError(t, trusting(servers)) })
	before.Exec("SELECT 1")

	// A server that negotiates the protocol says so ahead of its refusal.
	h.Check(t, loginError(t, serve(t, cluster.DSN(), proxy.Config{}).dsn(cluster.DSN())+" dbname=plain_only max_protocol_version=3.2"))

	direct := serve(t, cluster.DSN(), proxy.Config{Certificate: &servers.certificate}).dsn(cluster.DSN()) + " sslmode=require sslnegotiation=direct"
	client := h.Connect(t, direct)
	sleeping := client.Start("SELECT pg_sleep(60)")
	h.AwaitValue(h.Connect(t, cluster.DSN()), "SELECT pg_sleep(60)", "SELECT query FROM pg_stat_activity WHERE pid = $1", client.PID)
	h.Check(t, client.Conn.PgConn().CancelRequest(t.Context()))
	h.WantSQLState(t, "a cancel over TLS", h.Receive(t, "its end", sleeping), "57014")
}

func TestVerifyFullAcceptsTheNamesThatLibpqDoes(t *testing.T) {
	inParallel(t)
	cluster := h.Cluster(t)
	admin := h.Connect(t, cluster.DSN())
	stranger := newIdentity(t, cluster, "stranger", "localhost")
	libpqKnowsAddresses := h.Value[bool](admin, "SELECT current_setting('server_version_num')::integer >= 150000")
	for _, c := range []struct {
		name  string
		hosts []string
		// want is for the hosts localhost and 127.0.0.1.
		want string
	}{{"localhost", nil, "[true false]"}, {"127.0.0.1", []string{"example.com"}, "[false true]"}, {"LOCALHOST", []string{"127.0.0.1"}, "[false true]"}} {
		server := newIdentity(t, cluster, c.name, c.hosts...)
		admin.Exec("ALTER SYSTEM SET ssl = on").Exec("ALTER SYSTEM SET ssl_cert_file = '" + server.file + "'").
			Exec(fmt.Sprintf("ALTER SYSTEM SET ssl_key_file = '%s/%s.key'", cluster.Dir, c.name)).Exec("SELECT pg_reload_conf()")
		h.Await(t, "the certificate", nil, func() error { return loginError(t, cluster.DSN()+"&sslmode=verify-ca&sslrootcert="+server.file) })
		accepts := func(host, root string) bool {
			config := proxy.Config{Upstream: fmt.Sprint(host, ":", cluster.Port), UpstreamSSLMode: "verify-full", UpstreamSSLRootCert: root}
			accepted := loginError(t, serve(t, "", config).dsn(cluster.DSN())) == nil
			psql := h.Run(t, h.Tool(t, "psql", "-XAtc", "SELECT 'in'", h.Via(t, config.Upstream, cluster.DSN())+" sslmode=verify-full sslrootcert="+root))
			if host == "localhost" || libpqKnowsAddresses {
				h.Equal(t, "psql agrees on "+host+" for "+c.name, psql.Stdout == "in\n", accepted)
			}
			return accepted
		}
		h.Equal(t, c.name, fmt.Sprint([]bool{accepts("localhost", server.file), accepts("127.0.0.1", server.file)}), c.want)
		h.Equal(t, "under another authority", accepts("localhost", stranger.file), false)
	}
}

// faraway makes its connections seem to come from another host.
type (
	faraway     struct{ net.Listener }
	farawayConn struct{ net.Conn }
)

func (l faraway) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return farawayConn{conn}, err
}

func (farawayConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1)} }

func TestPasswordsPassAndTrustStaysOnThisHost(t *testing.T) {
	inParallel(t)
	// In the server's own folder.
	cluster := h.Cluster(t, "unix_socket_directories=.")
	h.Psql(t, cluster.DSN(), "SET password_encryption = md5; CREATE USER hashed PASSWORD 'secret1'; CREATE USER clear PASSWORD 'secret1'; CREATE USER trusted;")
	self, err := user.Current()
	h.Check(t, err)
	restartWith(t, cluster, "host all hashed all md5\nhost all clear all password\nhost all trusted all trust\nlocal all hashed md5\nlocal all all peer\n")
	remote := serveOn(t, faraway{listen(t)}, cluster.DSN(), proxy.Config{})
	for _, socket := range []string{fmt.Sprintf("%s:%d", cluster.Data, cluster.Port), fmt.Sprintf("%s/.s.PGSQL.%d", cluster.Data, cluster.Port)} {
		local := serve(t, "", proxy.Config{Upstream: socket}).dsn(cluster.DSN())
		h.Expect(h.Connect(t, local+" password=secret1 user=hashed"), true, "SELECT inet_client_addr() IS NULL")
		h.Contains(t, h.WantSQLState(t, "peer", loginError(t, local+" user="+self.Username), "28000").Hint, "--allow-trust")
	}
	for _, user := range []string{"hashed", "clear"} {
		h.Check(t, loginError(t, remote.dsn(cluster.DSN())+" password=secret1 user="+user))
		h.WantSQLState(t, "a wrong password", loginError(t, remote.dsn(cluster.DSN())+" password=secret2 user="+user), "28P01")
	}
	h.Contains(t, h.WantSQLState(t, "trust", loginError(t, remote.dsn(cluster.DSN())+" user=trusted"), "28000").Hint, "--allow-trust")
	h.Equal(t, "a password in the log", strings.Contains(remote.log.String(), "secret"), false)
	h.Check(t, loginError(t, serve(t, cluster.DSN(), proxy.Config{}).dsn(cluster.DSN())+" user=trusted"))
	h.Check(t, loginError(t, serveOn(t, faraway{listen(t)}, cluster.DSN(), proxy.Config{AllowTrust: true}).dsn(cluster.DSN())+" user=trusted"))
}
