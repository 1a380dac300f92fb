package proxy

import (
	"crypto/rand"
	"encoding/binary"
	"strconv"
	"time"

	"github.com/pgslots/pgslots/internal/admit"
)

// A slot is a lock of the server's session, so it means nothing behind a pooler that gives each transaction another one. A
// pooler in session mode does no harm, and nothing in a login tells the two apart. So where the backend is not the process that
// the login named, the proxy marks it, and checks before each wait that it still has the same one to itself.

const poolerCure = "Point --upstream at the server itself, or at a pooler in session mode. A hosted service calls that its direct connection. " +
	"A transaction pooler can go in front of the proxy."

var errPooler = refuse(notSupported, poolerCure, "the upstream is a transaction pooler, behind which a limit cannot hold")

// backend is the server's process for a session.
type backend struct {
	indirect  bool
	pid, mark string
}

// survey runs in the state surveying, before the client's first statement.
func (s *session) survey() error {
	s.mu.Lock()
	announced := binary.BigEndian.Uint32([]byte(s.login.cancelKey + "\x00\x00\x00\x00"))
	s.mu.Unlock()
	pid, mark := strconv.FormatUint(uint64(announced), 10), rand.Text()
	var schema, found rows
	d := s.newDetour()
	for range maxAttempts {
		failure, err := d.run(statement{sql: admit.NoTimeoutSQL}, statement{sql: admit.SchemaSQL, into: &schema},
			statement{sql: admit.BackendSQL, arguments: textArguments(pid, mark), into: &found})
		if err != nil {
			return err
		}
		if failure == nil {
			s.schema, s.probed, s.backend = admit.Schema(schema.at(0)), time.Now(), backend{found.at(0) != pid, found.at(0), mark}
		}
		// After any other failure, the first wait fails in the same way, and its client is told.
		if failure == nil || failure.Code != queryCanceled {
			break
		}
	}
	if former, admission := found.at(1), found.at(2); s.backend.indirect && (s.proxy.mark(s, former) || former != "" && admission != "") {
		s.proxy.condemn(s.hello.account())
	}
	return s.enter(unadmitted)
}

// checkPooler refuses a limited role behind a transaction pooler. Others come to no harm there.
func (a *admission) checkPooler() error {
	if !a.backend.indirect || !a.proxy.isCondemned(a.hello.account()) {
		return nil
	}
	var limited rows
	if err := a.ask(append(set(a.settings, true), statement{sql: admit.LimitedSQL, into: &limited})...); err != nil || a.failure != nil {
		return err
	}
	if limited.at(0) == "f" {
		a.next = passing
		return nil
	}
	a.proxy.logOnce("limited roles are refused, because the upstream is a transaction pooler. "+poolerCure, a.hello.database)
	// The release may come upon a backend on which an earlier one has left its slot.
	a.failure, a.asked, a.owes = errPooler.report("ERROR"), true, true
	return nil
}

// mark notes the session's mark, and says whether the one that it found belongs to a client that is still connected.
func (p *proxy) mark(s *session, former string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.marks[s.backend.mark] = s
	other := p.marks[former]
	return other != nil && !other.hasEnded()
}

func (p *proxy) condemn(who account) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pooled[who] = true
}

func (p *proxy) isCondemned(who account) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pooled[who]
}
