package proxy

import (
	"crypto/rand"

	"github.com/pgslots/pgslots/internal/admit"
)

// A slot is a lock of the server's session, so it means nothing behind a pooler that gives each transaction another one. A
// pooler in session mode does no harm, and nothing in a login tells the two apart. The proxy has no password for the trial
// login of admit.CheckSession. So where the connection is not plain, it marks the backend, and checks before each wait that it still has
// the same one to itself.

const poolerCure = "Point --upstream at the server itself, or at a pooler in session mode. A hosted service calls that its direct connection. " +
	"A transaction pooler can go in front of the proxy."

var errPooler = refuse(notSupported, poolerCure, "the upstream is a transaction pooler, behind which a limit cannot hold")

const (
	markExpr      = "coalesce(pg_catalog.current_setting('pgslots._proxy', true), '')"
	leaveMarkExpr = "pg_catalog.set_config('pgslots._proxy', $1, false)"
	// markSQL gives the backend, the mark that a proxy has left on it, and whether it has an admission. It leaves the mark $1.
	markSQL = "SELECT " + admit.BackendExpr + ", " + markExpr + ", pg_catalog.current_setting('pgslots.admission', true)" + differs + "'', " + leaveMarkExpr
	shared  = "shared"
)

// backend is the server's process for a session.
type backend struct {
	// identity is its answer to admit.BackendExpr. A plain one has no mark.
	identity, mark string
	pid            string
}

// unlessShared makes expr give shared instead if it reaches another backend, or one that another client has used since.
func (b backend) unlessShared(expr string) (_ string, arguments []string) {
	if b.mark == "" {
		return expr, nil
	}
	return "CASE WHEN " + admit.BackendExpr + differs + "$2 OR " + markExpr + differs + "ALL (ARRAY['', $1]) OR " + leaveMarkExpr +
		" IS NULL THEN '" + shared + "' ELSE " + expr + " END", []string{b.mark, b.identity}
}

// markBackend is for a connection that is not plain.
func (s *session) markBackend() error {
	var found rows
	mark := rand.Text()
	if err := s.look(statement{sql: markSQL, arguments: []string{mark}, into: &found}); err != nil || found == nil {
		return err
	}
	s.backend.identity, s.backend.mark = found.at(0), mark
	if former := found.at(1); s.proxy.mark(s, former) || former != "" && found.at(2) == "t" {
		s.proxy.condemn(s.hello.account())
	}
	return nil
}

func (a *admission) foundPooler() {
	a.proxy.condemn(a.hello.account())
	a.proxy.logOnce("limited roles are refused, because the upstream is a transaction pooler. "+poolerCure, a.hello.database)
	// The release may come upon a backend on which an earlier one has left its slot.
	a.failure, a.asked, a.owes = errPooler.report("ERROR"), true, true
}

// checkPooler refuses a statement that needs a slot behind a transaction pooler. Others come to no harm there.
func (a *admission) checkPooler() error {
	if a.backend.mark != "" && a.proxy.isCondemned(a.hello.account()) {
		a.foundPooler()
	}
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
