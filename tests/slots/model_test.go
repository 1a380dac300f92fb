package slots_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func init() { h.SeedProperties(25) }

type modelWaiter struct {
	h.Waiter
	weight int
}

// model is what one queue should do, beside the real sessions that must agree with it.
type model struct {
	db      *h.DB
	role    pgtest.Role
	limit   int
	idle    []*h.Session
	holders map[*h.Session]int
	// inside lists the holders in a repeatable order.
	inside []*h.Session
	line   []modelWaiter
}

func (m *model) fits(weight int) bool {
	held := 0
	for weight := range maps.Values(m.holders) {
		held += weight
	}
	return m.limit < 0 || held+weight <= m.limit
}

func (m *model) tooHeavy(weight int) bool { return m.limit > 0 && weight > m.limit }

func (m *model) admit(s *h.Session, weight int) {
	if m.limit < 0 {
		weight = 0
	}
	m.holders[s] = weight
	m.inside = append(m.inside, s)
}

func (m *model) rest(s *h.Session) { m.idle = append(m.idle, s.Exec("ROLLBACK")) }

func (m *model) session() *h.Session {
	if len(m.idle) == 0 {
		return m.db.Connect(m.role)
	}
	s := m.idle[0]
	m.idle = m.idle[1:]
	return s
}

func (m *model) acquire(t *rapid.T) {
	s, weight := m.session(), rapid.IntRange(1, 3).Draw(t, "weight")
	switch {
	case m.tooHeavy(weight):
		s.Fails("55Q03", weighing(weight))
		m.rest(s)
	case len(m.line) == 0 && m.fits(weight):
		m.admit(s.Exec(weighing(weight)), weight)
	default:
		m.line = append(m.line, modelWaiter{m.db.WaitIn(s, weighing(weight)), weight})
	}
}

func (m *model) try(*rapid.T) {
	s := m.session().Exec("BEGIN")
	want := len(m.line) == 0 && m.fits(1)
	h.Expect(s, want, "SELECT slot_try_acquire()")
	if want {
		m.admit(s, 1)
	} else {
		m.rest(s)
	}
}

func pick[V any](t *rapid.T, from *[]V) V {
	if len(*from) == 0 {
		t.Skip("nobody to pick")
	}
	i := rapid.IntRange(0, len(*from)-1).Draw(t, "index")
	picked := (*from)[i]
	*from = slices.Delete(*from, i, i+1)
	return picked
}

func (m *model) kill(s *h.Session) {
	m.db.Admin.Exec("SELECT pg_terminate_backend($1)", s.PID)
	h.AwaitValue(m.db.Admin, 0, "SELECT count(*) FROM pg_locks WHERE pid = $1", s.PID)
}

// check lets the model's line advance, and compares every ticket.
func (m *model) check(*rapid.T) {
	for ; len(m.line) > 0; m.line = m.line[1:] {
		head := m.line[0]
		if m.tooHeavy(head.weight) {
			head.Refused("55Q03")
			m.rest(head.Session)
			continue
		}
		if !m.fits(head.weight) {
			break
		}
		m.admit(head.Admitted(), head.weight)
	}
	var want []string
	for s, weight := range m.holders {
		if weight > 0 {
			want = append(want, fmt.Sprintf("%d:active:%d:", s.PID, weight))
		}
	}
	for i, w := range m.line {
		want = append(want, fmt.Sprintf("%d:waiting:%d:%d", w.PID, w.weight, i+1))
	}
	slices.Sort(want)
	h.AwaitValue(m.db.Admin, strings.Join(want, " "), `SELECT coalesce(string_agg(ticket, ' ' ORDER BY ticket COLLATE "C"), '')
		FROM pgslots.tickets, format('%s:%s:%s:%s', pid, state, weight, position) ticket`)
}

func TestAQueueFollowsItsModel(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		m := &model{db: h.NewDB(t), limit: rapid.IntRange(1, 5).Draw(t, "limit"), holders: map[*h.Session]int{}}
		m.role = m.db.LimitedRole(m.limit)
		t.Repeat(map[string]func(*rapid.T){
			"":              m.check,
			"acquire":       m.acquire,
			"acquire again": m.acquire,
			"try":           m.try,
			"end": func(t *rapid.T) {
				s := pick(t, &m.inside)
				delete(m.holders, s)
				m.rest(s)
			},
			"kill a holder": func(t *rapid.T) {
				s := pick(t, &m.inside)
				delete(m.holders, s)
				m.kill(s)
			},
			"cancel": func(t *rapid.T) {
				w := pick(t, &m.line)
				m.db.Admin.Exec("SELECT pg_cancel_backend($1)", w.PID)
				w.Refused("57014")
				m.rest(w.Session)
			},
			"kill a waiter": func(t *rapid.T) { m.kill(pick(t, &m.line).Session) },
			"resize": func(t *rapid.T) {
				m.limit = rapid.IntRange(-1, 6).Draw(t, "limit")
				m.db.SetLimit(m.role, m.limit)
			},
		})
	})
}
