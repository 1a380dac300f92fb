package proxy

import (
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
