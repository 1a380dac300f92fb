package proxy_test

import (
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// dial opens a socket and sends bytes.
func dial(t *testing.T, address string, bytes []byte) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	h.Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	h.Check(t, conn.SetDeadline(time.Now().Add(h.Patience)))
	_, err = conn.Write(bytes)
	h.Check(t, err)
	return conn
}

func lastWords(conn net.Conn) string {
	words, _ := io.ReadAll(conn)
	return string(words)
}

func loginError(t *testing.T, dsn string) error {
	conn, err := pgconn.Connect(t.Context(), dsn)
	if err == nil {
		err = conn.Close(t.Context())
	}
	return err
}

func TestBadStartsAreRefusedAndHarmNobody(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	bystander := s.client().Exec("BEGIN")
	packet := func(length, code uint32, rest string) []byte {
		return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, length), code), rest...)
	}
	for want, bytes := range map[string][]byte{
		"not 1195725856":            []byte("GET "),
		"not 4294967295":            {255, 255, 255, 255},
		"not 0":                     {0, 0, 0, 0},
		"unsupported protocol 2.0":  packet(8, 2<<16, ""),
		"names and values":          packet(14, 3<<16, "user\x00x"),
		"unsupported protocol 1234": append(packet(8, 80877103, ""), packet(8, 80877103, "")...),
	} {
		h.Contains(t, lastWords(dial(t, s.address, bytes)), "FATAL", want)
	}
	broken := connectRaw(t, s.dsn(s.role.DSN))
	_, err := broken.Write([]byte{'Q', 0, 0, 0, 1})
	h.Check(t, err)
	h.Contains(t, lastWords(broken), "08P01", "length of 1")
	h.WantSQLState(t, "a wrong password", loginError(t, s.dsn(s.role.DSN)+" password=wrong"), "28P01")
	bystander.Exec("COMMIT")
}

func TestALoginThatNeverFinishesIsEnded(t *testing.T) {
	s := newScene(t, 1, proxy.Config{LoginTimeout: 2 * time.Second})
	bystander := s.client()
	startup, err := (&pgproto3.StartupMessage{ProtocolVersion: 3 << 16, Parameters: map[string]string{"user": s.role.Name}}).Encode(nil)
	h.Check(t, err)
	for _, conn := range []net.Conn{dial(t, s.address, nil), dial(t, s.address, startup[:10]), dial(t, s.address, startup)} {
		h.Contains(t, lastWords(conn), "did not finish logging in")
	}
	bystander.Exec("SELECT 1")
}

func TestAFullProxyRefusesClientsButPassesCancels(t *testing.T) {
	s := newScene(t, 0, proxy.Config{MaxConnections: 1})
	dial(t, s.address, nil)
	waiter := s.WaitIn(s.client(), "SELECT 1")
	h.Contains(t, h.WantSQLState(t, "one too many", loginError(t, s.dsn(s.role.DSN)), "53300").Hint, "--max-connections")
	h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
	waiter.Refused("57014")
	h.Check(t, waiter.Conn.Close(t.Context()))
	h.Await(t, "room again", nil, func() error { return loginError(t, s.dsn(s.role.DSN)) })
}

func TestAShutdownLetsTransactionsFinish(t *testing.T) {
	s := newScene(t, 1, proxy.Config{ShutdownTimeout: time.Hour})
	idle, holder := connectRaw(t, s.dsn(s.role.DSN)), s.client().Exec("BEGIN")
	waiter := s.WaitIn(s.client(), "INSERT INTO items VALUES (2)")
	s.stop()
	h.Contains(t, lastWords(idle), "57P01")
	h.Await(t, "no more logins", true, func() bool { return loginError(t, s.dsn(s.role.DSN)) != nil })
	holder.Exec("INSERT INTO items VALUES (1)").Exec("COMMIT")
	waiter.Admitted()
	h.Receive(t, "the proxy stopping", s.stopped)
	h.Expect(s.Admin, 2, "SELECT count(*) FROM items")
}

func TestAShutdownCancelsWhatOutlastsItsDeadline(t *testing.T) {
	s := newScene(t, 1, proxy.Config{ShutdownTimeout: time.Millisecond})
	sleeping := s.client().Start("SELECT pg_sleep(600)")
	h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM pgslots.tickets WHERE query LIKE '%pg_sleep%'")
	waiter := s.WaitIn(s.client(), "SELECT pg_sleep(600)")
	s.stop()
	h.WantSQLState(t, "the statement", h.Receive(t, "its end", sleeping), "57P01")
	waiter.Refused("57P01")
	s.AwaitNoLocks()
}

func TestTheProxyOutlivesARestartOfTheServer(t *testing.T) {
	t.Parallel()
	cluster := h.Cluster(t)
	dsn := serve(t, cluster.DSN(), proxy.Config{}).dsn(cluster.DSN())
	client := connectRaw(t, dsn)
	h.Check(t, cluster.Stop(t.Context()))
	h.Contains(t, lastWords(client), "57P01")
	h.WantSQLState(t, "while it is down", loginError(t, dsn), "08001")
	h.Check(t, cluster.Start(t.Context()))
	h.Expect(h.Connect(t, dsn), 1, "SELECT 1")
}
