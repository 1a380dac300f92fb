package proxy_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestMain(m *testing.M) {
	h.SeedProperties(60)
	// inParallel bounds the tests instead, so that those that sleep keep no others waiting. For the fuzzer, that flag
	// is the number of its processes, each of which starts a server.
	if flag.Parse(); flag.Lookup("test.fuzz").Value.String() == "" {
		if err := flag.Set("test.parallel", "1000"); err != nil {
			panic(err)
		}
	}
	h.Main(m, h.NoGoroutineLeft)
}

var working, settingUp = make(chan struct{}, 4), make(chan struct{}, 1)

func inParallel(t *testing.T) {
	t.Parallel()
	working <- struct{}{}
	t.Cleanup(func() { <-working })
}

// work takes a slot, and hold leaves its transaction open.
const work, hold = "SELECT random()", "BEGIN; SELECT random()"

// The gate is a lock that holds a statement up. atGate has a row for each that waits there, in this test's database alone.
const (
	shutGate, openGate = "SELECT pg_advisory_lock(42)", "SELECT pg_advisory_unlock(42)"
	atGate             = " FROM pg_locks WHERE objid = 42 AND NOT granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)

var allQueries = proxy.Config{QueueAllQueries: true}

// running is a proxy in this process, where the race detector sees it.
type running struct {
	t       *testing.T
	address string
	log     h.Transcript
	stop    context.CancelFunc
	stopped chan struct{}
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	h.Check(t, err)
	return listener
}

func serve(t *testing.T, dsn string, config proxy.Config) *running {
	t.Helper()
	return serveOn(t, listen(t), dsn, config)
}

func serveOn(t *testing.T, listener net.Listener, dsn string, config proxy.Config) *running {
	t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	p := &running{t: t, address: listener.Addr().String(), stop: stop, stopped: make(chan struct{})}
	if config.Upstream == "" {
		config.Upstream = h.Address(t, dsn)
	}
	config.Logger = slog.New(slog.NewTextHandler(&p.log, nil))
	go func() {
		defer close(p.stopped)
		if err := proxy.Serve(ctx, listener, config); err != nil {
			t.Errorf("Serve: %v", err)
		}
	}()
	t.Cleanup(func() {
		stop()
		h.Receive(t, "the proxy stopping", p.stopped)
	})
	return p
}

func (p *running) dsn(direct string) string { return h.Via(p.t, p.address, direct) }

// fetch gives the status and the body of a page on the metrics port.
func (p *running) fetch(path string) string {
	p.t.Helper()
	pattern := regexp.MustCompile(`url=(\S+)/metrics`)
	h.Await(p.t, "the metrics port", true, func() bool { return pattern.MatchString(p.log.String()) })
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodGet, pattern.FindStringSubmatch(p.log.String())[1]+path, nil)
	h.Check(p.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	h.Check(p.t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	h.Check(p.t, err)
	return fmt.Sprint(response.StatusCode, " ", string(body))
}

// scene is a database with a limited role behind a proxy.
type scene struct {
	*h.DB
	*running
	role pgtest.Role
}

func newScene(t *testing.T, limit int, config proxy.Config) scene {
	t.Helper()
	inParallel(t)
	return buildScene(t, limit, config)
}

// newSleepyScene is for a test that mostly waits for time to pass. All such tests run at once.
func newSleepyScene(t *testing.T, limit int, config proxy.Config) scene {
	t.Helper()
	t.Parallel()
	settingUp <- struct{}{}
	defer func() { <-settingUp }()
	return buildScene(t, limit, config)
}

func buildScene(t *testing.T, limit int, config proxy.Config) scene {
	t.Helper()
	db := h.NewDB(t)
	role := db.LimitedRole(limit)
	db.Admin.Exec("CREATE TABLE items (id integer PRIMARY KEY); ALTER TABLE items OWNER TO " + h.Ident(role.Name) +
		"; GRANT CREATE ON SCHEMA public TO PUBLIC")
	return scene{DB: db, running: serve(t, db.DSN, config), role: role}
}

func (s scene) client() *h.Session { return h.Connect(s.t, s.dsn(s.role.DSN)) }

// shut makes the queue refuse at once whoever would have to wait.
func (s scene) shut() { s.Admin.Exec("SELECT pgslots.alter_queue($1, max_waiting => 0)", s.role.Name) }

// raw is a logged-in connection on which a test sends the messages that it likes.
type raw struct {
	t h.T
	net.Conn
	frontend *pgproto3.Frontend
}

func connectRaw(t h.T, dsn string) *raw {
	t.Helper()
	session := h.Connect(t, dsn)
	hijacked, err := session.Conn.PgConn().Hijack()
	h.Check(t, err)
	t.Cleanup(func() { _ = hijacked.Conn.Close() })
	h.Check(t, hijacked.Conn.SetDeadline(time.Now().Add(h.Patience)))
	return &raw{t: t, Conn: hijacked.Conn, frontend: hijacked.Frontend}
}

type messages = []pgproto3.FrontendMessage

func simple(sql string) messages { return messages{&pgproto3.Query{String: sql}} }

func extended(sql string) messages {
	return messages{&pgproto3.Parse{Query: sql}, &pgproto3.Bind{}, &pgproto3.Execute{}}
}

var (
	syncPoint = messages{&pgproto3.Sync{}}
	flush     = messages{&pgproto3.Flush{}}
	closing   = messages{&pgproto3.Close{ObjectType: 'P', Name: "gone"}}
)

func (r *raw) send(groups ...messages) *raw {
	r.t.Helper()
	for _, group := range groups {
		for _, message := range group {
			r.frontend.Send(message)
		}
	}
	if r.Conn != nil {
		h.Check(r.t, r.SetDeadline(time.Now().Add(h.Patience)))
	}
	h.Check(r.t, r.frontend.Flush())
	return r
}

// until sums up the server's messages, to the first whose summary starts with last.
func (r *raw) until(last string) string {
	r.t.Helper()
	var seen []string
	for len(seen) == 0 || !strings.HasPrefix(seen[len(seen)-1], last) {
		message, err := r.frontend.Receive()
		if err != nil {
			r.t.Fatalf("after %v: %v", seen, err)
		}
		summary := strings.TrimPrefix(fmt.Sprintf("%T", message), "*pgproto3.")
		switch m := message.(type) {
		case *pgproto3.ReadyForQuery:
			summary = "Ready:" + string(m.TxStatus)
		case *pgproto3.ErrorResponse:
			summary = "Error:" + m.Code + m.Where
		case *pgproto3.CommandComplete:
			summary = string(m.CommandTag)
		case *pgproto3.DataRow:
			summary = fmt.Sprintf("%s", m.Values)
		}
		seen = append(seen, summary)
	}
	return strings.Join(seen, ", ")
}

func (r *raw) expect(want string) {
	r.t.Helper()
	h.Equal(r.t, "the answer", r.until("Ready"), want)
}
