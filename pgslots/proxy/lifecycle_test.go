package proxy_test

import (
	"encoding/binary"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots"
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
	bystander := s.client().Exec(hold)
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
	s := newSleepyScene(t, 1, proxy.Config{LoginTimeout: 10 * time.Second})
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
	waiter := s.WaitIn(s.client(), work)
	h.Contains(t, h.WantSQLState(t, "one too many", loginError(t, s.dsn(s.role.DSN)), "53300").Hint, "--max-connections")
	h.Check(t, waiter.Conn.PgConn().CancelRequest(t.Context()))
	waiter.Refused("57014")
	h.Check(t, waiter.Conn.Close(t.Context()))
	h.Await(t, "room again", nil, func() error { return loginError(t, s.dsn(s.role.DSN)) })
}

func TestProxiesLeaveATenthOfTheServersConnectionsUnlessGivenANumber(t *testing.T) {
	inParallel(t)
	db := h.NewDBOn(t, h.OwnServer(t, "max_connections=20", "superuser_reserved_connections=3", "autovacuum=off"))
	role := db.Role("crowd")
	first, second := serve(t, db.DSN, proxy.Config{}).dsn(role.DSN), serve(t, db.DSN, proxy.Config{}).dsn(role.DSN)
	const connections = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
	h.Connect(t, second)
	for h.Value[int](db.Admin, connections) < 15 {
		h.Connect(t, first)
	}
	for _, dsn := range []string{first, second} {
		h.Contains(t, h.WantSQLState(t, "one too many", loginError(t, dsn), "53300").Hint, "--max-connections")
		h.AwaitValue(db.Admin, 15, connections)
	}
	h.Connect(t, serve(t, db.DSN, proxy.Config{MaxConnections: 100}).dsn(role.DSN))
	_, err := pgslots.ReadStatus(t.Context(), db.Connect(role).Conn)
	h.Check(t, err)
}

func TestAProxyThatHasItsShareRefusesWithoutAskingTheServer(t *testing.T) {
	inParallel(t)
	cluster := h.Cluster(t, "max_connections=10", "superuser_reserved_connections=3", "autovacuum=off")
	p := serve(t, cluster.DSN(), proxy.Config{MetricsListen: "127.0.0.1:0"})
	for range 6 {
		h.Connect(t, p.dsn(cluster.DSN()))
	}
	h.Contains(t, h.WantSQLState(t, "one too many", loginError(t, p.dsn(cluster.DSN())), "53300").Message, "all 6 connections")
	h.Contains(t, p.fetch("/metrics"), "\npgslots_proxy_max_connections 6")
	h.Contains(t, p.fetch("/readyz"), "503")
}

func TestAShutdownLetsTransactionsFinish(t *testing.T) {
	s := newScene(t, 1, proxy.Config{ShutdownTimeout: time.Hour})
	idle, holder := connectRaw(t, s.dsn(s.role.DSN)), s.client().Exec(hold)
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
	inParallel(t)
	cluster := h.Cluster(t)
	p := serve(t, cluster.DSN(), proxy.Config{MetricsListen: "127.0.0.1:0"})
	dsn := p.dsn(cluster.DSN())
	client := connectRaw(t, dsn)
	h.Check(t, cluster.Stop(t.Context()))
	h.Contains(t, lastWords(client), "57P01")
	h.WantSQLState(t, "while it is down", loginError(t, dsn), "57P03")
	h.Equal(t, "pg_isready's exit code", h.Run(t, h.Tool(t, "pg_isready", "-d", dsn)).Code, 1)
	h.AwaitParts(t, func() string { return p.fetch("/readyz") }, "503", "does not answer")
	h.Contains(t, p.fetch("/metrics"), "\npgslots_proxy_upstream_up 0")
	h.Check(t, cluster.Start(t.Context()))
	h.Expect(h.Connect(t, dsn), 1, "SELECT 1")
	h.Await(t, "readiness", "200 ready\n", func() string { return p.fetch("/readyz") })
}

func TestWaitsAreCountedShownAndLogged(t *testing.T) {
	s := newScene(t, 0, proxy.Config{LogWaits: time.Nanosecond, MetricsListen: "127.0.0.1:0"})
	s.Admin.Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "pgslots.tag.job"}')`, s.role.Name)
	waiter := s.WaitIn(s.client(), "INSERT INTO items\nVALUES (1) /*job:Export*/")
	h.Contains(t, h.Value[string](s.Admin, "SELECT query FROM pgslots.tickets"), "INSERT INTO items VALUES (1)")
	s.WaitIn(s.client(), "ALTER ROLE CURRENT_USER PASSWORD 'hunter2'")
	h.AwaitParts(t, func() string { return s.fetch("/metrics") }, "\npgslots_proxy_connections 2", "\npgslots_proxy_waiting 2", "\npgslots_proxy_upstream_up 1")

	h.Check(t, waiter.Conn.PgConn().Conn().Close())
	h.Await(t, "the hang-up in the log", true, func() bool { return strings.Contains(s.log.String(), "outcome=canceled") })
	h.AwaitParts(t, func() string { return s.fetch("/metrics") }, `outcome="canceled",role="`+s.role.Name+`"} 1`, "\npgslots_proxy_waiting 1")
	s.SetLimit(s.role, 1)
	h.Await(t, "the admission in the log", true, func() bool { return strings.Contains(s.log.String(), "outcome=admitted") })
	h.Contains(t, s.log.String(), "queue="+s.role.Name+" key=Export", "role="+s.role.Name+" client=127.0.0.1:", `statement="INSERT INTO items VALUES (1)`, "PASSWORD ...")
	h.Equal(t, "a password in the log", strings.Contains(s.log.String(), "hunter2"), false)
}
