package proxy_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// outlastLease returns once the session has been idle for longer than the lease, or has gone.
func (s scene) outlastLease() {
	h.AwaitValue(s.Admin, true, `SELECT coalesce(bool_and(state_change < now() - interval '6 s'), true) FROM pg_stat_activity WHERE usename = $1`, s.role.Name)
}

func TestAClientThatIsSlowToReadKeepsItsConnection(t *testing.T) {
	s := newSleepyScene(t, 1, proxy.Config{})
	client := connectRaw(t, s.dsn(s.role.DSN))
	// The server is done once the rest fits in the sockets, which the client makes so by reading as little as it can.
	client.send(simple("SELECT repeat('x', 100000) FROM generate_series(1, 300)"))
	client.until("[")
	for h.Value[bool](s.Admin, "SELECT state = 'active' FROM pg_stat_activity WHERE usename = $1", s.role.Name) {
		client.until("[")
		time.Sleep(5 * time.Millisecond)
	}
	s.outlastLease()
	h.Equal(t, "the end", strings.HasSuffix(client.until("Ready"), "SELECT 300, Ready:I"), true)
	client.send(simple("TABLE items")).expect("RowDescription, SELECT 0, Ready:I")
	s.AwaitNoLocks()
}

func TestAClientThatIsSlowToWriteKeepsItsConnection(t *testing.T) {
	s := newSleepyScene(t, 1, proxy.Config{})
	client := connectRaw(t, s.dsn(s.role.DSN))
	client.send(messages{&pgproto3.Parse{Name: "s", Query: "SELECT length($1), count(*) FROM items"}}, syncPoint).expect("ParseComplete, Ready:I")
	bind, err := (&pgproto3.Bind{PreparedStatement: "s", Parameters: [][]byte{[]byte(strings.Repeat("x", 100_000))}}).Encode(nil)
	h.Check(t, err)
	_, err = client.Write(bind[:50_000])
	h.Check(t, err)
	s.AwaitCounts(1, 0)
	s.outlastLease()
	_, err = client.Write(bind[50_000:])
	h.Check(t, err)
	client.send(messages{&pgproto3.Execute{}}, syncPoint).expect("BindComplete, [100000 0], SELECT 1, Ready:I")
}

func TestOnlyASessionWithASlotIsEndedForNotReading(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	const settings = "SELECT concat_ws(' ', current_setting('tcp_keepalives_idle'), current_setting('tcp_user_timeout'), current_setting('client_connection_check_interval'))"
	const atWork = settings + ", count(*) FROM items"
	value := func(session *h.Session, sql string) string {
		results, err := session.Conn.PgConn().Exec(t.Context(), sql).ReadAll()
		h.Check(t, err)
		return string(results[0].Rows[0][0])
	}
	s.Admin.Exec("GRANT ALL ON items TO PUBLIC")
	h.Equal(t, "with no limit", value(h.Connect(t, s.dsn(s.Role("free").DSN)), atWork), "15 0 5s")
	client := s.client()
	for _, before := range []string{"", "RESET ALL", "DISCARD ALL", "RESET ALL; BEGIN; SELECT 1"} {
		h.Equal(t, "after "+before, value(client.Exec(before), atWork), "15 25000 5s")
		h.Equal(t, "afterwards", value(client.Exec("COMMIT"), settings), "15 0 5s")
	}
	h.Equal(t, "the client's own", value(client.Exec("SET tcp_user_timeout = '10min'"), atWork), "15 600000 5s")
	h.Equal(t, "afterwards", value(client, settings), "15 600000 5s")
}
