package proxy

import (
	"crypto/rand"
	"encoding/binary"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgslots/pgslots/internal/admit"
)

var errNoRoom = refuse(tooManyConnections, "Try again later, or raise the server's max_connections, or give the proxy --max-connections.",
	"the server's last tenth of connections is kept for others")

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
func announcedPID(cancelKey string) string {
	return strconv.FormatUint(uint64(binary.BigEndian.Uint32([]byte(cancelKey+"\x00\x00\x00\x00"))), 10)
}

// survey takes no failure for its own. The first wait fails in the same way, and its client is told.
func (s *session) survey() error {
	s.mu.Lock()
	pid, mark := announcedPID(s.login.cancelKey), rand.Text()
	s.mu.Unlock()
	var schema, found, connections rows
	statements := []statement{
		{sql: admit.NoTimeoutSQL}, {sql: admit.SchemaSQL, into: &schema}, {sql: admit.BackendSQL, arguments: []string{pid, mark}, into: &found},
	}
	if s.proxy.MaxConnections == 0 {
		statements = append(statements, statement{sql: admit.ConnectionsSQL, into: &connections})
	}
	for range maxAttempts {
		failure, err := s.newDetour().run(statements...)
		if err != nil {
			return err
		}
		if failure == nil || failure.Code != queryCanceled {
			break
		}
	}
	if found != nil {
		s.schema, s.probed, s.backend = admit.Schema(schema.at(0)), time.Now(), backend{found.at(0) != pid, found.at(0), mark}
	}
	if former, admission := found.at(1), found.at(2); s.backend.indirect && (s.proxy.mark(s, former) || former != "" && admission != "") {
		s.proxy.condemn(s.hello.account())
	}
	// A pooler bounds the server's connections itself.
	if share, err := strconv.ParseInt(connections.at(0), 10, 64); err == nil && !s.backend.indirect &&
		!s.proxy.findRoom(s, max(share, 1), strings.Fields(connections.at(1))) {
		return errNoRoom
	}
	if err := s.client.send(encode(&pgproto3.ReadyForQuery{TxStatus: statusIdle})); err != nil {
		return err
	}
	return s.enter(unadmitted)
}

// findRoom takes the connections that the server may have, and the process ids of those that it has. Logins that this proxy
// has yet to decide do not count, or all of a burst would refuse each other.
func (p *proxy) findRoom(s *session, share int64, pids []string) bool {
	p.capacity.Store(min(share, defaultMaxConnections))
	p.mu.Lock()
	defer p.mu.Unlock()
	own, used := make(map[string]bool, len(p.sessions)), int64(0)
	for key, session := range p.sessions {
		if own[announcedPID(key)] = true; session.hasRoom {
			used++
		}
	}
	for _, pid := range pids {
		if !own[pid] {
			used++
		}
	}
	s.hasRoom = used < share
	return s.hasRoom
}
