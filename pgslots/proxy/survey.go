package proxy

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

var errNoRoom = refuse(tooManyConnections, "Try again later, or raise the server's max_connections, or give the proxy --max-connections.",
	"the server's last tenth of connections is kept for others")

// backendAgeSQL gives seconds.
const backendAgeSQL = "SELECT extract(epoch FROM pg_catalog.clock_timestamp() OPERATOR(pg_catalog.-) backend_start)" +
	" FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())"

// startSurvey keeps back the ReadyForQuery that ends a login, so that the survey can still refuse it.
func (s *session) startSurvey(h header) error {
	if err := s.server.skip(h); err != nil {
		return err
	}
	s.mu.Lock()
	s.exchange.ready(statusIdle)
	s.become(surveying)
	s.mu.Unlock()
	s.helpers.Go(func() {
		if err := s.survey(); err != nil {
			s.end(err)
		}
	})
	return nil
}

// announcedPID is the process id that a login names.
func announcedPID(cancelKey string) uint32 {
	return binary.BigEndian.Uint32([]byte(cancelKey + "\x00\x00\x00\x00"))
}

// look takes no failure for its own. The first wait fails in the same way, and its client is told.
func (s *session) look(statements ...statement) error {
	for attempts := 1; ; attempts++ {
		failure, err := s.newDetour().run(append(commands(noTimeoutSQL), statements...)...)
		if failure == nil || failure.Code != queryCanceled || attempts == maxAttempts {
			return err
		}
	}
}

func (s *session) survey() error {
	s.mu.Lock()
	pid := announcedPID(s.login.cancelKey)
	s.mu.Unlock()
	var found, connections, age rows
	statements := []statement{{sql: schemaSQL + ", " + admit.BackendExpr, into: &found}}
	if s.proxy.MaxConnections == 0 {
		statements = append(statements, statement{sql: connectionsSQL, into: &connections}, statement{sql: backendAgeSQL, into: &age})
	}
	err := s.look(statements...)
	if err == nil && found != nil {
		s.backend.pid, _, _ = strings.Cut(found.at(1), " ")
		if s.schema, s.probed = schema(found.at(0)), time.Now(); !admit.IsPlain(found.at(1), pid, s.server.conn) {
			err = s.markBackend()
		}
	}
	if err != nil {
		return err
	}
	// A login that gets a backend older than itself costs the server no connection: a pooler bounds those itself.
	seconds, unknown := strconv.ParseFloat(age.at(0), 64)
	isNamed := s.backend.pid == fmt.Sprint(pid)
	isNew := isNamed || unknown == nil && seconds <= (s.proxy.LoginTimeout-time.Until(s.hello.deadline)).Seconds()
	if share, err := strconv.ParseInt(connections.at(0), 10, 64); err == nil && isNew && !s.proxy.findRoom(s, max(share, 1), strings.Fields(connections.at(1)), isNamed) {
		return errNoRoom
	}
	// A backend's first call takes some milliseconds, which a pool that connects ahead of time can spare its first request.
	if s.schema == schemaCurrent {
		if err := s.look(statement{sql: warmUpSQL}); err != nil {
			return err
		}
	}
	if err := s.client.send(encode(&pgproto3.ParameterStatus{Name: admit.ProxyParameter, Value: "on"}, &pgproto3.ReadyForQuery{TxStatus: statusIdle})); err != nil {
		return err
	}
	return s.enter(unadmitted)
}

// findRoom takes the connections that the server may have, and the process ids of those that it has. Logins that this proxy
// has yet to decide do not count, or all of a burst would refuse each other.
func (p *proxy) findRoom(s *session, share int64, pids []string, areNamed bool) bool {
	p.capacity.Store(min(share, defaultMaxConnections))
	p.mu.Lock()
	defer p.mu.Unlock()
	own, used, others := make(map[string]bool, len(p.sessions)), int64(0), int64(0)
	for key, session := range p.sessions {
		switch {
		case session.roomFor != "":
			own[session.roomFor] = true
			used++
		case areNamed:
			own[fmt.Sprint(announcedPID(key))] = true
		default:
			others-- // It is one of the pids, though its login has not said which.
		}
	}
	for _, pid := range pids {
		if !own[pid] {
			others++
		}
	}
	if used+max(others, 0) < share {
		s.roomFor = s.backend.pid
	}
	return s.roomFor != ""
}
