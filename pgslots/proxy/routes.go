package proxy

import (
	"encoding/hex"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/internal/sqlscan"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/triage"
)

const (
	// recheckInterval is how long the proxy believes what it has read of the rules. One session reads them for all that are alike.
	recheckInterval = 500 * time.Millisecond
	// earlyRecheck is when one of them does so, while the others go on.
	earlyRecheck = 400 * time.Millisecond
	// ownRecheckInterval is how long it believes that no function has changed a session's role or pgslots.queue.
	ownRecheckInterval = 5 * time.Second
)

// reported are settings that can pick a queue or a key, and of whose changes the server tells its client.
var reported = map[string]bool{"application_name": true, "session_authorization": true}

// isHidden says that a function could change the setting unseen.
func isHidden(setting string) bool {
	return setting != "" && !reported[setting] && !strings.HasPrefix(setting, sqlscan.TagPrefix)
}

// route is a row of pgslots.slot_routes().
type route struct {
	setting, pattern string
	applies          bool
	keyFrom, key     string
	// limits says that a call for a slot would get a ticket.
	limits bool
	triage.Queue
}

func (r *route) sorts() bool { return r.limits && r.SlowerThan > 0 }

// confirmation has the uptimes at which any session last read some rules, and last set out to.
type confirmation struct{ read, begun atomic.Int64 }

// isDue says that the caller should read the rules.
func (c *confirmation) isDue(now time.Duration) bool {
	age, begun := now-time.Duration(c.read.Load()), c.begun.Load()
	return age > recheckInterval || age > earlyRecheck && now-time.Duration(begun) > earlyRecheck && c.begun.CompareAndSwap(begun, int64(now))
}

// routes are where a session's statements could wait. They spare a statement that need not wait any round trip.
type routes struct {
	all []route
	// read is when this session read them.
	read      time.Duration
	confirmed *confirmation
	// local ones hold only for the transaction that read them.
	local, stale bool
}

func (r *routes) dependOn(setting string) bool {
	return setting == "role" || setting == "session_authorization" || setting == "pgslots.queue" || slices.ContainsFunc(r.all, func(next route) bool {
		return next.setting == setting || next.keyFrom == setting && reported[setting]
	})
}

// currentRoute is nil if the server must be asked. A transaction that has begun to work keeps the rules that it began under.
// The caller holds mu.
func (s *session) currentRoute(text *sqlscan.Text) *route {
	if s.routes.stale || s.routes.all == nil {
		return nil
	}
	if now := uptime(); !s.tx.worked && (now-s.routes.read > ownRecheckInterval || s.routes.confirmed.isDue(now)) {
		s.routes.stale = true
		return nil
	}
	return s.lastRoute(text)
}

// lastRoute goes by what was last read, however old. The caller holds mu.
func (s *session) lastRoute(text *sqlscan.Text) *route {
	for i := range s.routes.all {
		next := &s.routes.all[i]
		if value, tagged := text.Tag(next.setting); tagged && sqlscan.Matches(next.pattern, storable(value, s.spelling.isUnicode())) || !tagged && next.applies {
			return next
		}
	}
	return &route{}
}

// findRoute asks the server only if it must.
func (a *admission) findRoute() error {
	a.mu.Lock()
	a.route = a.currentRoute(a.request.text)
	greets := !a.keepalives && !a.inPlace
	a.mu.Unlock()
	if a.route != nil {
		return nil
	}
	if err := a.gatherSettings(); err != nil || a.failure != nil {
		return err
	}
	var found rows
	statements := slices.Concat(a.noTimeout(), set(a.settings, true), []statement{{sql: routesSQL, into: &found}})
	if greets {
		statements = append(statements, statement{sql: "SELECT " + admit.KeepalivesExpr})
	}
	asked := uptime()
	if err := a.ask(statements...); err != nil || a.failure != nil {
		return err
	}
	next, rules := a.parseRoutes(found)
	next.read, next.confirmed = asked, a.proxy.confirm(rules, asked)

	a.mu.Lock()
	defer a.mu.Unlock()
	next.local = next.local || a.seen.changedAny(next.dependOn)
	a.routes, a.keepalives = next, a.keepalives || greets
	a.route = a.lastRoute(a.request.text)
	return nil
}

// parseRoutes also gives a hash of all that is the same for sessions that are alike.
func (s *session) parseRoutes(found rows) (parsed routes, rules uint64) {
	rules = s.account
	for _, row := range found {
		text := func(column int) string {
			decoded, _ := hex.DecodeString(row[column])
			return string(decoded)
		}
		next := route{applies: row[0] == "t", key: text(1), setting: text(2), pattern: text(3), keyFrom: text(4), limits: row[6] != ""}
		if next.Name = text(5); row[8] != "t" {
			next.Name += "\x00" + s.hello.database
		}
		next.Slots, _ = strconv.Atoi(row[6])
		next.SlowerThan, _ = time.ParseDuration(row[7] + "s")
		takesTurns := s.proxy.Turn > 0 && next.limits && !next.sorts()
		parsed.all, parsed.local = append(parsed.all, next), parsed.local || isHidden(next.setting) || takesTurns && isHidden(next.keyFrom)
		rules = sqlscan.Mix(rules, sqlscan.Hash(strings.Join(row[2:], " ")))
	}
	return parsed, rules
}

// confirm notes that those rules held at that time.
func (p *proxy) confirm(rules uint64, when time.Duration) *confirmation {
	confirmed, found := p.confirmed.Get(rules)
	if !found {
		confirmed = new(confirmation)
		p.confirmed.Add(rules, confirmed)
	}
	confirmed.read.Store(int64(when))
	return confirmed
}
