package slots_test

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

// caller holds or waits in the queue bulk or web.
type caller struct {
	h.Waiter
	queue, key string
	weight     int
	// passedBy counts the admissions of each other key since it was seen in its queue's line.
	passedBy map[string]int
	// claims is how many slots its key held by the claim that it was last seen to make, or 0.
	claims int
}

func (c *caller) lines() []string { return []string{c.queue + "/" + c.key, c.queue, "total"} }

// nested judges the real sessions by the promises alone, since turns that race have no one right order.
type nested struct {
	db               *h.DB
	role             pgtest.Role
	limits           map[string]int
	idle             []*h.Session
	holders, waiters []*caller
}

func (n *nested) limit(line string) int {
	if limit, isQueue := n.limits[line]; isQueue {
		return limit
	}
	if n.limits["key"] < 0 {
		return n.limits["total"]
	}
	return n.limits["key"]
}

func (n *nested) fits(line string, weight int) bool { return n.held(line)+weight <= n.limit(line) }

// needs is the room that the caller must find in one of its lines, the spare slot included.
func (n *nested) needs(c *caller, line string) int {
	if line == c.queue && n.limit(line) >= 4 && n.heldByKey(c) > 0 {
		return c.weight + 1
	}
	return c.weight
}

func (n *nested) heldByKey(c *caller) int { return n.held(c.lines()[0]) }

// wantsMore says that the caller is the first of a key that holds something, and that other keys' holders could make room for it.
func (n *nested) wantsMore(c *caller) bool {
	return n.heldByKey(c) > 0 && n.isFirstOfKey(c) && n.fits(c.lines()[0], c.weight) && n.heldByKey(c)+n.needs(c, c.queue) <= n.limit(c.queue)
}

func (n *nested) held(line string) (weight int) {
	for _, c := range n.holders {
		if slices.Contains(c.lines(), line) {
			weight += c.weight
		}
	}
	return weight
}

func (n *nested) isFirstOfKey(c *caller) bool {
	return n.waiters[slices.IndexFunc(n.waiters, func(w *caller) bool { return w.lines()[0] == c.lines()[0] })] == c
}

// mayWait says that a line of the caller's lacks room, for it or for another that can have reached that line. In its
// queue's line, that other may itself be waiting for the parent, and counts only if its key holds no more than the caller's.
func (n *nested) mayWait(c *caller) bool {
	return !n.isFirstOfKey(c) || slices.ContainsFunc(n.waiters, func(w *caller) bool {
		full := slices.IndexFunc(w.lines(), func(line string) bool { return !n.fits(line, n.needs(w, line)) })
		if full == 1 && w != c && n.heldByKey(w) > 0 && (!n.wantsMore(w) || n.heldByKey(w) > n.heldByKey(c)) {
			return false
		}
		return full >= 0 && n.isFirstOfKey(w) && slices.Contains(c.lines(), w.lines()[full])
	})
}

func (n *nested) acquire(t *rapid.T) {
	c := &caller{
		queue: rapid.SampledFrom([]string{"bulk", "bulk", "bulk", "web"}).Draw(t, "queue"), key: rapid.SampledFrom([]string{"", "a", "a", "a", "b", "b"}).Draw(t, "key"),
		weight: rapid.SampledFrom([]int{1, 1, 1, 2}).Draw(t, "weight"),
	}
	if len(n.idle) == 0 {
		n.idle = append(n.idle, n.db.Connect(n.role))
	}
	s, f := n.idle[0], rapid.SampledFrom(forms).Draw(t, "form")
	n.idle = n.idle[1:]
	s.Exec(fmt.Sprintf("SET pgslots.queue = %s; SET pgslots.key = '%s'; SET pgslots._patience = %s", c.queue, c.key,
		rapid.SampledFrom([]string{"10", "10", "100000"}).Draw(t, "patience")))
	c.Waiter = f.start(s, c.weight)
	h.AwaitValue(n.db.Admin, 1, "SELECT count(*) FROM pgslots.tickets WHERE pid = $1", s.PID)
	n.waiters = append(n.waiters, c)
}

// noteAdmissions reads the lock table once, so that it judges those admitted together as one step, and counts against a
// waiter only those admitted after it was seen in its queue's line.
func (n *nested) noteAdmissions(t *rapid.T) (inLine []int) {
	seen := h.Value[map[string][]int](n.db.Admin, `SELECT jsonb_build_object('active', array_agg(pid) FILTER (WHERE active),
		'in line', array_agg(pid) FILTER (WHERE queue_rank IS NOT NULL AND NOT active)) FROM pgslots._sessions()`)
	active := seen["active"]
	// Of those admitted together, any may have been the last.
	spareMayBeTaken := slices.ContainsFunc(n.waiters, func(c *caller) bool { return slices.Contains(active, c.PID) && n.heldByKey(c) == 0 })
	for _, c := range slices.Clone(n.waiters) {
		if !slices.Contains(active, c.PID) {
			continue
		}
		h.Equal(t, "the first of its key", n.isFirstOfKey(c), true)
		for _, line := range c.lines() {
			h.Equal(t, "room in "+line, n.fits(line, c.weight), true)
		}
		h.Equal(t, "a spare slot", spareMayBeTaken || n.fits(c.queue, n.needs(c, c.queue)), true)
		h.Equal(t, "passing a key that holds less", slices.ContainsFunc(n.waiters, func(w *caller) bool {
			return w.queue == c.queue && !slices.Contains(active, w.PID) && w.claims > 0 && n.wantsMore(w) && w.claims < n.heldByKey(c)
		}), false)
		c.Admitted()
		n.holders, n.waiters = append(n.holders, c), slices.DeleteFunc(n.waiters, func(w *caller) bool { return w == c })
		for _, w := range n.waiters {
			if w.passedBy != nil && w.queue == c.queue && !slices.Contains(active, w.PID) {
				w.passedBy[c.key]++
				h.Equal(t, "times that key "+c.key+" passed key "+w.key, w.passedBy[c.key], 1)
			}
		}
	}
	for _, c := range n.waiters {
		if c.passedBy == nil && n.heldByKey(c) == 0 && slices.Contains(seen["in line"], c.PID) {
			c.passedBy = map[string]int{}
		}
	}
	return seen["in line"]
}

func (n *nested) check(t *rapid.T) {
	h.Await(t, "a slot that stays free, or a claim that is not made", false, func() bool {
		inLine := n.noteAdmissions(t)
		return slices.ContainsFunc(n.waiters, func(c *caller) bool {
			if c.claims = 0; n.wantsMore(c) && !slices.Contains(inLine, c.PID) {
				c.claims = claimOf(n.db, c.PID)
				return c.claims != n.heldByKey(c) || !n.mayWait(c)
			}
			return !n.mayWait(c)
		})
	})
}

// resize only raises: a lowering races with admissions under way, and the tests of each kind of line cover it.
func (n *nested) resize(t *rapid.T) {
	line := rapid.SampledFrom([]string{"key", "bulk", "web", "total"}).Draw(t, "line")
	if n.limits[line] > 0 {
		n.limits[line]++
	}
	n.apply()
}

func (n *nested) apply() {
	n.db.Admin.Exec(`SELECT pgslots.configure_queue(q, jsonb_build_object('active_limit', $1::jsonb -> q, 'key_limit', $1::jsonb -> 'key', 'key_from', 'pgslots.key'))
		FROM unnest('{bulk,web,total}'::text[]) q`, n.limits)
}

func TestKeysAndParentsKeepTheirPromises(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		n := &nested{db: h.NewDB(t).NobodyIsAbsent(), limits: map[string]int{
			"key": rapid.SampledFrom([]int{-1, -1, 2}).Draw(t, "key"), "bulk": rapid.SampledFrom([]int{5, 4, 2}).Draw(t, "bulk"),
			"web": 3, "total": rapid.SampledFrom([]int{9, 6, 4, 2}).Draw(t, "total"),
		}}
		n.role = family(n.db, 0, 0)
		n.apply()
		t.Repeat(map[string]func(*rapid.T){
			"": n.check, "acquire": n.acquire, "acquire again": n.acquire, "and again": n.acquire, "resize": n.resize,
			"end": func(t *rapid.T) { n.idle = append(n.idle, leave(pick(t, &n.holders).Session)) },
			"kill a waiter": func(t *rapid.T) {
				c := pick(t, &n.waiters)
				n.db.Admin.Exec("SELECT pg_terminate_backend($1)", c.PID)
				h.AwaitValue(n.db.Admin, 0, "SELECT count(*) FROM pg_locks WHERE pid = $1", c.PID)
			},
		})
	})
}
