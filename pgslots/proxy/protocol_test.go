package proxy_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// step sends messages, and reads up to each of the answers.
type step struct {
	send    []messages
	answers string
}

func TestConversationsGoAsOnADirectConnection(t *testing.T) {
	s := newScene(t, 1, allQueries)
	s.Admin.Exec("CREATE VIEW fixed AS SELECT 1 AS id; GRANT ALL ON fixed TO PUBLIC")
	data := func(text string) messages { return messages{&pgproto3.CopyData{Data: []byte(text)}} }
	done, copyIn := messages{&pgproto3.CopyDone{}}, "COPY items FROM STDIN"
	long := "SELECT md5('" + strings.Repeat("x", 50_000) + "'), repeat('y', 50000)"
	function := h.Value[uint32](s.Admin, "SELECT 'pg_is_in_recovery'::regproc::oid")

	for name, steps := range map[string][]step{
		"the unnamed statement lasts": {
			{[]messages{{&pgproto3.Parse{Query: "SELECT 7"}}, syncPoint}, "Ready"},
			{[]messages{{&pgproto3.Bind{}, &pgproto3.Execute{}}, syncPoint}, "Ready"},
			{[]messages{{&pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Close{ObjectType: 'S'}}, syncPoint}, "Ready"},
		},
		"a flush ends nothing": {
			{[]messages{{&pgproto3.Parse{Query: "SELECT generate_series(1, 3)"}}, flush}, "ParseComplete"},
			{[]messages{{&pgproto3.Bind{}, &pgproto3.Execute{MaxRows: 2}}, flush}, "PortalSuspended"},
			{[]messages{{&pgproto3.Execute{}}, syncPoint}, "Ready"},
		},
		"an error skips to the sync": {
			{[]messages{extended("SELECT 1/0"), simple("SELECT 2"), syncPoint, extended("SELECT 3"), syncPoint, syncPoint}, "Ready Ready Ready"},
		},
		"a pipeline goes on after a query that ended extended messages": {
			{[]messages{extended("SELECT 1"), simple("SELECT pg_sleep(0.02)"), simple("SELECT 1/0"), closing, simple("SELECT 2"), closing, syncPoint}, "Ready Ready Ready Ready"},
			{[]messages{closing, simple("SELECT pg_sleep(0.02)"), extended("SELECT 1/0"), syncPoint}, "Ready Ready"},
		},
		"a query after an error that has arrived is skipped": {
			{[]messages{extended("SELECT 1/0"), flush}, "Error"},
			{[]messages{closing, simple("SELECT 2"), simple("SELECT 3"), syncPoint}, "Ready"},
		},
		"long messages":    {{[]messages{simple(long), extended(long), syncPoint}, "Ready Ready"}},
		"function call":    {{[]messages{{&pgproto3.FunctionCall{Function: function}}}, "Ready"}},
		"parameter change": {{[]messages{simple("SET TimeZone = 'Asia/Tokyo'"), simple("DO $$BEGIN RAISE NOTICE 'hi'; END$$")}, "Ready Ready"}},
		"copy out":         {{[]messages{simple("COPY (SELECT generate_series(1, 3000)) TO STDOUT")}, "Ready"}},
		"simple copy in": {
			{[]messages{simple(copyIn + "; " + copyIn)}, "CopyIn"},
			{[]messages{data("1\n"), syncPoint, flush, data("2\n"), done}, "CopyIn"},
			{[]messages{data("3\n"), done}, "Ready"},
		},
		"extended copy in": {
			{[]messages{extended(copyIn), syncPoint}, "CopyIn"},
			{[]messages{data("1\n"), syncPoint, done, syncPoint}, "Ready"},
			{[]messages{extended(copyIn), data("2\n"), done, syncPoint}, "Ready"},
			{[]messages{extended(copyIn), syncPoint, data("3\n"), done, syncPoint}, "Ready"},
		},
		"copy of bad data": {
			{[]messages{extended(copyIn), syncPoint}, "CopyIn"},
			{[]messages{data("x\n"), done, syncPoint}, "Ready"},
			{[]messages{simple(copyIn), data("x\n")}, "Ready"},
			{[]messages{data("1\n"), done, extended(copyIn), syncPoint}, "CopyIn"},
			{[]messages{{&pgproto3.CopyFail{Message: "no"}}, syncPoint}, "Ready"},
		},
		"copy that fails before it reads the sync": {
			{[]messages{extended("COPY fixed FROM STDIN"), syncPoint}, "Ready"},
			{[]messages{extended("COPY fixed FROM STDIN"), syncPoint, done, syncPoint}, "Ready Ready"},
		},
	} {
		converse := func(dsn string) (transcript string) {
			s.Admin.Exec("TRUNCATE items")
			client := connectRaw(t, dsn)
			for _, step := range append(steps, step{[]messages{simple("SELECT count(*) FROM items")}, "Ready"}) {
				client.send(step.send...)
				for last := range strings.FieldsSeq(step.answers) {
					transcript += client.until(last) + "\n"
				}
				if strings.HasSuffix(step.answers, "Ready") || step.answers == "ParseComplete" {
					s.AwaitNoLocks()
				} else if dsn != s.role.DSN {
					s.AwaitCounts(1, 0)
				}
			}
			return transcript
		}
		t.Log(name)
		h.Equal(t, name, converse(s.dsn(s.role.DSN)), converse(s.role.DSN))
	}
}

func TestACancelEndsAWaitOrAStatementInEitherProtocol(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	for _, version := range []string{"3.0", "3.2"} {
		client := h.Connect(t, s.dsn(s.role.DSN)+" max_protocol_version="+version)
		h.Equal(t, "a long key", len(client.Conn.PgConn().SecretKey()) > 4, version == "3.2" && s.ServerVersion() >= 18)
		holder := s.Hold(s.role)
		waiter := s.WaitIn(client, "INSERT INTO items VALUES (1)")
		h.Check(t, client.Conn.PgConn().CancelRequest(t.Context()))
		waiter.Refused("57014")
		s.AwaitCounts(1, 0)
		holder.Exec("COMMIT")

		sleeping := client.Start("SELECT pg_sleep(60)")
		h.AwaitValue(s.Admin, "SELECT pg_sleep(60)", "SELECT query FROM pg_stat_activity WHERE pid = $1", client.PID)
		h.Check(t, client.Conn.PgConn().CancelRequest(t.Context()))
		h.WantSQLState(t, "the statement", h.Receive(t, "its end", sleeping), "57014")
		h.Expect(client, 0, "SELECT count(*) FROM items")
		s.AwaitNoLocks()
	}
}

func TestAStormOfCancelsLeavesNoSlotHeld(t *testing.T) {
	s := newScene(t, 1, proxy.Config{})
	lenient := serve(t, s.DSN, proxy.Config{Turn: time.Millisecond}).dsn(s.role.DSN)
	var ends []<-chan error
	for client, round := range map[*h.Session][]string{
		s.client():            {work},
		h.Connect(t, lenient): {"TABLE items", "BEGIN", "SET LOCAL work_mem = '1MB'", "TABLE items", "COMMIT"},
		h.Connect(t, lenient): {"BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT 1", "TABLE items", "COMMIT"},
		h.Connect(t, lenient): {"BEGIN READ ONLY", "COMMIT AND CHAIN", "TABLE items", "COMMIT"},
	} {
		working := h.Go(func() error {
			for i := 0; i < 150 || client.Conn.PgConn().TxStatus() != 'I'; i++ {
				sql := round[i%len(round)]
				if i >= 150 || client.Conn.PgConn().TxStatus() == 'E' {
					sql = "ROLLBACK"
				}
				if err := client.Try(sql); err != nil && !strings.Contains(err.Error(), "57014") {
					return err
				}
			}
			return nil
		})
		ends = append(ends, h.Go(func() error {
			for len(working) == 0 {
				_ = client.Conn.PgConn().CancelRequest(t.Context())
			}
			return <-working
		}))
	}
	for _, end := range ends {
		h.Check(t, h.Receive(t, "the storm's end", end))
	}
	s.AwaitNoLocks()
}

func TestAClientThatHangsUpLeavesTheLine(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	for _, padding := range []int{0, 20_000} {
		client := connectRaw(t, s.dsn(s.role.DSN)).send(simple("INSERT INTO items VALUES (1)" + strings.Repeat(" ", padding)))
		s.AwaitCounts(0, 1)
		h.Check(t, client.Close())
		s.AwaitNoLocks()
	}
	s.SetLimit(s.role, 1)
	holder := connectRaw(t, s.dsn(s.role.DSN))
	holder.send(simple("BEGIN; LOCK items")).expect("BEGIN, LOCK TABLE, Ready:T")
	h.Check(t, holder.Close())
	h.Expect(s.client(), 0, "SELECT count(*) FROM items")
}

func TestAReplicationConnectionPassesThrough(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", s.role.Name).Exec("ALTER ROLE " + h.Ident(s.role.Name) + " REPLICATION")
	for range 2 {
		h.Contains(t, h.Psql(t, s.dsn(s.role.DSN)+" replication=database", "IDENTIFY_SYSTEM;").Stdout, "xlogpos")
	}
	h.Equal(t, "log lines", strings.Count(s.log.String(), "replication"), 1)
	h.Connect(t, s.dsn(s.role.DSN)+" replication=off").Fails("55Q02", work)
}
