package slots_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func init() { h.SeedProperties(15) }

// form is a way to ask for a slot. %d is the weight.
type form struct {
	statements string
	// between makes it a call of slot_wait(), which is repeated with this in front.
	first, between string
	holds          bool
}

var forms = []form{
	{statements: "BEGIN; SELECT slot_acquire(weight => %d)"},
	{statements: "BEGIN; SELECT pgslots.slot_reserve(weight => %d); COMMIT AND CHAIN; SELECT pgslots.slot_adopt()"},
	{statements: "SELECT pgslots.slot_hold(weight => %d)", holds: true},
	{statements: "slot_wait(weight => %d)", first: "BEGIN; ", between: h.NextSlice},
	{statements: "slot_wait(weight => %d)", first: "BEGIN; ", between: " "},
	{statements: "slot_wait(weight => %d, hold => true)", between: " ", holds: true},
}

func (f form) sql(weight int) string {
	if f.between != "" {
		return f.first + "SELECT pgslots." + fmt.Sprintf(f.statements, weight)
	}
	return fmt.Sprintf(f.statements, weight)
}

func (f form) start(s *h.Session, weight int) h.Waiter {
	if f.between != "" {
		return h.Waiter{Session: s, Result: s.StartSlices(f.first, f.between, fmt.Sprintf(f.statements, weight))}
	}
	return h.Waiter{Session: s, Result: s.Start(f.sql(weight))}
}

func (f form) wait(db *h.DB, s *h.Session, weight int) h.Waiter {
	return db.AwaitInLine(f.start(s, weight), f.sql(weight))
}

// cancel repeats itself, since a request that lands between two slices is lost.
func cancel(db *h.DB, w h.Waiter) {
	h.Await(db.T, "the end of the wait", true, func() bool {
		db.Admin.Exec("SELECT pg_cancel_backend($1)", w.PID)
		time.Sleep(5 * time.Millisecond)
		return len(w.Result) > 0
	})
	w.Refused("57014")
}

// leave ends whatever the session holds or waits for.
func leave(s *h.Session) *h.Session { return s.Exec("ROLLBACK").Exec("SELECT pgslots.slot_release()") }

type modelWaiter struct {
	h.Waiter
	weight int
	form   form
}

// model is what one queue should do, beside the real sessions that must agree with it.
type model struct {
	db     *h.DB
	role   pgtest.Role
	limit  int
	paused bool
	// admittedUnder is the limit at which each holder may widen, and has no entry for one that never may.
	admittedUnder map[*h.Session]int
	idle          []*h.Session
	holders       map[*h.Session]int
	// inside lists the holders in a repeatable order.
	inside []*h.Session
	line   []modelWaiter
}

func (m *model) inForce() int {
	if m.paused {
		return 0
	}
	return m.limit
}

func (m *model) fits(weight int) bool {
	held := 0
	for weight := range maps.Values(m.holders) {
		held += weight
	}
	return m.inForce() < 0 || held+weight <= m.inForce()
}

func (m *model) tooHeavy(weight int) bool { return m.inForce() > 0 && weight > m.inForce() }

func (m *model) admit(s *h.Session, weight int, f form) {
	if m.limit < 0 {
		weight = 0
	}
	m.holders[s] = weight
	if delete(m.admittedUnder, s); !f.holds {
		m.admittedUnder[s] = m.limit
	}
	m.inside = append(m.inside, s)
}

func (m *model) rest(s *h.Session) { m.idle = append(m.idle, leave(s)) }

func (m *model) session() *h.Session {
	if len(m.idle) == 0 {
		return m.db.Connect(m.role)
	}
	s := m.idle[0]
	m.idle = m.idle[1:]
	return s
}

func (m *model) acquire(t *rapid.T) {
	s, weight, f := m.session(), rapid.IntRange(1, 3).Draw(t, "weight"), rapid.SampledFrom(forms).Draw(t, "form")
	// Some sit down at once and some never do, and all must keep their order.
	s.Exec("SET pgslots._patience = " + rapid.SampledFrom([]string{"10", "10", "100000"}).Draw(t, "patience"))
	switch {
	case m.tooHeavy(weight):
		s.Fails("55Q03", f.sql(weight))
		m.rest(s)
	case len(m.line) == 0 && m.fits(weight):
		m.admit(s.Exec(f.sql(weight)), weight, f)
	default:
		m.line = append(m.line, modelWaiter{f.wait(m.db, s, weight), weight, f})
	}
}

func (m *model) widen(t *rapid.T) {
	s, upTo := pick(t, &m.inside), rapid.IntRange(1, 5).Draw(t, "up to")
	m.inside = append(m.inside, s)
	if m.holders[s] == 0 {
		return
	}
	if under, may := m.admittedUnder[s]; may && under > 0 && under == m.inForce() {
		for len(m.line) == 0 && m.holders[s] < upTo && m.fits(1) {
			m.holders[s]++
		}
	}
	h.Expect(s, m.holders[s], "SELECT pgslots.slot_widen($1)", upTo)
}

func (m *model) try(*rapid.T) {
	s := m.session().Exec("BEGIN")
	want := len(m.line) == 0 && m.fits(1)
	h.Expect(s, want, "SELECT slot_try_acquire()")
	if want {
		m.admit(s, 1, forms[0])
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
	// A change reaches every waiter, and not only the first.
	m.line = slices.DeleteFunc(m.line, func(w modelWaiter) bool {
		if m.tooHeavy(w.weight) {
			w.Refused("55Q03")
			m.rest(w.Session)
		}
		return m.tooHeavy(w.weight)
	})
	for ; len(m.line) > 0 && m.fits(m.line[0].weight); m.line = m.line[1:] {
		head := m.line[0]
		m.admit(head.Admitted(), head.weight, head.form)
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
		m := &model{db: h.NewDB(t).NobodyIsAbsent(), limit: rapid.IntRange(1, 5).Draw(t, "limit"), holders: map[*h.Session]int{}, admittedUnder: map[*h.Session]int{}}
		m.role = m.db.LimitedRole(m.limit)
		t.Repeat(map[string]func(*rapid.T){
			"":              m.check,
			"acquire":       m.acquire,
			"acquire again": m.acquire,
			"try":           m.try,
			"widen":         m.widen,
			"pause or resume": func(*rapid.T) {
				m.paused = !m.paused
				m.db.Admin.Exec("SELECT CASE WHEN $2 THEN pgslots.pause_queue($1) ELSE pgslots.resume_queue($1) END", m.role.Name, m.paused)
			},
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
				cancel(m.db, w.Waiter)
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
