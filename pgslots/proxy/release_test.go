package proxy_test

import (
	"errors"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// newGatedScene makes each release wait while the administrator has the gate's lock. The queue refuses whoever would have to wait.
func newGatedScene(t *testing.T) scene {
	t.Helper()
	s := newScene(t, 1, proxy.Config{})
	s.shut()
	s.Admin.Exec(`ALTER FUNCTION pgslots.slot_release RENAME TO ungated_release;
		CREATE FUNCTION pgslots.slot_release() RETURNS boolean LANGUAGE plpgsql AS
		'BEGIN PERFORM pg_advisory_xact_lock_shared(42); RETURN pgslots.ungated_release(); END';
		GRANT EXECUTE ON FUNCTION pgslots.slot_release TO PUBLIC`)
	return s
}

// awaitRelease gives the attempt that is at the gate, once it is another than the one before. Each is a transaction of its own.
func (s scene) awaitRelease(before string) string {
	h.AwaitValue(s.Admin, 1, "SELECT count(*)"+atGate+" AND virtualtransaction <> $1", before)
	return h.Value[string](s.Admin, "SELECT virtualtransaction"+atGate)
}

// expectNoReady reads all that has been sent. The deadline orders nothing: an early message would be in the socket by now.
func (r *raw) expectNoReady() {
	r.t.Helper()
	h.Check(r.t, r.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	for {
		message, err := r.frontend.Receive()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		h.Check(r.t, err)
		if _, early := message.(*pgproto3.ReadyForQuery); early {
			r.t.Fatalf("the client has heard that its transaction is over, and still has its slot")
		}
	}
	h.Check(r.t, r.SetReadDeadline(time.Now().Add(h.Patience)))
}

func TestASlotIsFreeByTheTimeItsClientHearsThatTheTransactionIsOver(t *testing.T) {
	s := newGatedScene(t)
	client, next := connectRaw(t, s.dsn(s.role.DSN)), s.client()
	for _, c := range []struct {
		before string
		ending []messages
	}{
		{"", []messages{simple(work)}},
		{"", []messages{extended(work), syncPoint}},
		{"", []messages{extended(work), syncPoint, flush}},
		{"", []messages{simple("SELECT count(*) / 0 FROM items")}},
		{"", []messages{simple("LISTEN news; NOTIFY news; " + work)}},
		{hold, []messages{simple("COMMIT")}},
		{hold, []messages{extended("ROLLBACK"), syncPoint}},
	} {
		client.send(simple(c.before)).until("Ready")
		s.Admin.Exec(shutGate)
		client.send(c.ending...)
		first := s.awaitRelease("")
		client.expectNoReady()
		// A cancel request that was meant for the client's statement can hit the release, which is then repeated.
		s.Admin.Exec("SELECT pg_cancel_backend(pid)" + atGate)
		s.awaitRelease(first)
		client.expectNoReady()
		s.Admin.Exec(openGate)
		client.until("Ready:I")
		next.Exec(work)
	}
}

func TestAClientHearsOfItsCommitEvenIfTheReleaseFails(t *testing.T) {
	for farewell, breakRelease := range map[string]string{
		"57P01": "SELECT pg_terminate_backend(pid)" + atGate,
		"08006": "DROP FUNCTION pgslots.ungated_release; COMMIT; " + openGate,
	} {
		t.Run(farewell, func(t *testing.T) {
			s := newGatedScene(t)
			s.Admin.Exec(shutGate)
			client := connectRaw(t, s.dsn(s.role.DSN)).send(simple("INSERT INTO items VALUES (1)"))
			s.awaitRelease("")
			s.Admin.Exec(breakRelease)
			client.expect("INSERT 0 1, Ready:I")
			h.Contains(t, client.until("Error"), farewell)
		})
	}
}

// stallingListener gives connections whose writes wait while stall is locked, as they do for a client that reads nothing.
type stallingListener struct {
	net.Listener
	stall *sync.Mutex
}

type stallingConn struct {
	net.Conn
	stall *sync.Mutex
}

func (l stallingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return stallingConn{conn, l.stall}, err
}

func (c stallingConn) Write(p []byte) (int, error) {
	c.stall.Lock()
	defer c.stall.Unlock()
	return c.Conn.Write(p)
}

func TestASlowReaderHearsOfItsCommitAfterTheServerHasHungUp(t *testing.T) {
	s := newSleepyScene(t, 1, proxy.Config{})
	var stall sync.Mutex
	client := connectRaw(t, serveOn(t, stallingListener{listen(t), &stall}, s.DSN, proxy.Config{}).dsn(s.role.DSN))
	func() {
		stall.Lock()
		defer stall.Unlock()
		client.send(simple("INSERT INTO items VALUES (1)"), goodbye)
		h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM items")
		s.AwaitNoLocks()
		time.Sleep(1500 * time.Millisecond) // Longer than a farewell may take.
	}()
	client.expect("INSERT 0 1, Ready:I")
}
