package proxy_test

import (
	"io"
	"net"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

var goodbye = messages{&pgproto3.Terminate{}}

// unwatched keeps the server from noticing by itself that a client has gone.
const unwatched = " client_connection_check_interval=1h"

func TestTheStatementOfAClientThatVanishesIsCanceled(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	const sleep = "SELECT pg_sleep(3600)"
	for _, sent := range [][]messages{{simple(sleep)}, {extended(sleep), syncPoint}, {extended(sleep)}, {simple(sleep), simple("SELECT 1")}} {
		client := connectRaw(t, s.dsn(s.role.DSN)+unwatched).send(sent...)
		h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM pgslots.tickets WHERE query = $1", sleep)
		h.Check(t, client.Close())
		s.AwaitNoLocks()
	}
}

func TestAStatementThatIsFollowedByATerminateFinishes(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	const insert = "INSERT INTO items SELECT count(*) FROM items, pg_advisory_xact_lock(42)"
	s.Admin.Exec(shutGate)
	client := connectRaw(t, s.dsn(s.role.DSN)).send(simple(insert), goodbye)
	h.AwaitValue(s.Admin, 1, "SELECT count(*)"+atGate)
	h.Check(t, client.Close())
	// A later client's whole visit gives the proxy the time to notice.
	h.Check(t, s.client().Conn.Close(t.Context()))
	s.Admin.Exec(openGate)
	s.AwaitNoLocks()
	h.Expect(s.Admin, 1, "SELECT count(*) FROM items")
}

func TestATerminateBeforeTheStartGetsNoError(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", s.address)
	h.Check(t, err)
	(&raw{t: t, frontend: pgproto3.NewFrontend(conn, conn)}).send(messages{&pgproto3.SSLRequest{}}, goodbye)
	answer, err := io.ReadAll(conn)
	h.Check(t, err)
	h.Equal(t, "the answer", string(answer), "N")
	h.Check(t, conn.Close())
}
