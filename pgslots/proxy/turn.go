package proxy

import (
	"slices"
	"strings"
	"time"

	"github.com/pgslots/pgslots/internal/admit"
	"github.com/pgslots/pgslots/pgslots/proxy/internal/sqlscan"
)

// recheckInterval is how long the proxy believes what it has read of the rules, such as that a role has no queue.
const recheckInterval = 500 * time.Millisecond

// reported are settings that can pick a queue or a key, and of whose changes the server tells its client.
var reported = map[string]bool{"application_name": true, "session_authorization": true}

// grant lets later transactions go without asking: for a turn, or while a role is believed to have no queue. A statement
// that may change a setting ends it.
type grant struct {
	turn  admit.Turn
	until time.Time
	// settings are those that mattered, as of read. Of the tags, only those named there decide anything.
	settings rows
	read     time.Time
	tags     []sqlscan.Tag
	// hidden says that a function could change a deciding setting unseen, so that each transaction must compare them.
	hidden bool
}

func (g *grant) deciding() rows { return g.settings[min(len(callerSettings), len(g.settings)):] }

func (g *grant) lasts() bool { return g.turn.Left() > 0 || time.Now().Before(g.until) }

func (g *grant) covers(r *request) bool {
	if !g.lasts() || r.text.Unsettles && len(r.text.Lead) > 0 {
		return false
	}
	for _, setting := range g.deciding() {
		if name, isTag := strings.CutPrefix(setting[0], tagPrefix); isTag && tagValue(g.tags, name) != tagValue(r.text.Tags, name) {
			return false
		}
	}
	return true
}

func tagValue(tags []sqlscan.Tag, name string) string {
	if i := slices.IndexFunc(tags, func(tag sqlscan.Tag) bool { return tag.Name == name }); i >= 0 {
		return tags[i].Value
	}
	return ""
}

// mayGrant is false in a transaction with settings of its own, since the next one may not have them.
func (a *admission) mayGrant() bool {
	return !a.inPlace && !a.request.text.Unsettles && !setsAnything(a.tx.steps)
}

// keep takes a grant that has its settings.
func (a *admission) keep(g grant) {
	g.tags = a.request.text.Tags
	g.hidden = slices.ContainsFunc(g.deciding(), func(setting []string) bool {
		return !reported[setting[0]] && !strings.HasPrefix(setting[0], tagPrefix)
	})
	// With no slot to keep, comparing the settings costs as much as asking.
	if !a.mayGrant() || g.hidden && a.next != holding {
		return
	}
	a.mu.Lock()
	a.grant = g
	a.mu.Unlock()
	if a.next != holding {
		return
	}
	if a.turnTimer != nil {
		a.turnTimer.Stop()
	}
	a.turnTimer = time.AfterFunc(g.turn.Left(), a.endIdleTurn)
}

// continueTurn keeps the slot that a resting session has, if the message would get the same one. Otherwise it releases it.
func (a *admission) continueTurn() error {
	if !a.owes {
		return nil
	}
	a.mu.Lock()
	g := a.grant
	a.mu.Unlock()
	if g.covers(a.request) {
		var settings rows
		err := a.ask(append(set(a.tagSettings(a.request.text.Tags), true), statement{sql: settingsSQL, into: &settings})...)
		if err != nil || a.failure != nil {
			return err
		}
		if slices.EqualFunc(settings, g.settings, slices.Equal) {
			a.next = holding
			return nil
		}
	}
	a.mu.Lock()
	a.owes, a.grant.turn = false, admit.Turn{}
	a.mu.Unlock()
	return a.release()
}

// keepsTurn says that the message leaves the transaction such that the slot can be released at any time.
func keepsTurn(r *request) bool {
	return !r.runs() || r.portal == "" && !slices.ContainsFunc(r.text.Lead, func(s sqlscan.Statement) bool {
		return s.Effect != sqlscan.Begins && s.Effect != sqlscan.Ends
	})
}

// endIdleTurn runs when a turn is over. A transaction that is at work releases the slot as it ends.
func (s *session) endIdleTurn() {
	s.mu.Lock()
	over := s.state == resting && !s.grant.lasts() && !s.hasEnded()
	free := s.exchange.answeredAll() && !s.tx.hasOpenPortal(true)
	if over && free {
		s.become(tidying)
	}
	s.mu.Unlock()
	if over && free {
		s.releaseOrEnd()
	} else if over {
		time.AfterFunc(min(s.proxy.Turn, recheckInterval)+time.Millisecond, s.endIdleTurn)
	}
}

// giveUpSlot runs in the state tidying.
func (s *session) giveUpSlot() error {
	d := s.newDetour()
	if err := d.release(); err != nil {
		return err
	}
	if err := d.finish(); err != nil {
		return err
	}
	s.mu.Lock()
	s.grant.turn = admit.Turn{}
	s.mu.Unlock()
	return s.enter(unadmitted)
}

func (s *session) releaseOrEnd() {
	if err := s.giveUpSlot(); err != nil {
		s.end(err)
	}
}
