package govern_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/govern"
)

// family is a parent "all" with the children "a" and "b". Each has a limit of 2, until the statements change that.
type family struct {
	*h.DB
	t *testing.T
}

func newFamily(t *testing.T, statements ...string) family {
	db := h.NewDB(t)
	db.Admin.Exec(`SELECT pgslots.create_queue(q, 2) FROM unnest('{all,a,b}'::text[]) q;
		SELECT pgslots.configure_queue(q, '{"parent": "all"}') FROM unnest('{a,b}'::text[]) q`)
	db.Admin.Exec(strings.Join(statements, ";"))
	return family{db, t}
}

func set(queue, settings string) string {
	return fmt.Sprintf("SELECT pgslots.configure_queue('%s', '{%s}')", queue, settings)
}

func pause(queue string) string { return fmt.Sprintf("SELECT pgslots.pause_queue('%s')", queue) }

type caller struct {
	queue, key string
	weight     int
}

func (c caller) acquire() string {
	return fmt.Sprintf("BEGIN; SET LOCAL pgslots.key = '%s'; SELECT slot_acquire('%s', weight => %d)", c.key, c.queue, c.weight)
}

func (f family) hold(c caller) *h.Session { return h.Connect(f.t, f.DSN).Exec(c.acquire()) }

func (f family) wait(c caller) h.Waiter { return f.WaitIn(h.Connect(f.t, f.DSN), c.acquire()) }

// awaitTurns returns once the queue's governor has looked at it and acted, more than once.
func (f family) awaitTurns(queue string) {
	const lastStatement = `SELECT coalesce(max(a.query_start), 'epoch') FROM pgslots.queues q JOIN pg_stat_activity a ON a.pid = q.governor_pid
		WHERE q.queue = $1 AND a.state = 'idle' AND a.state_change < clock_timestamp() - interval '50 ms'`
	seen := map[int64]bool{0: true}
	h.Await(f.t, "the governor's turns", true, func() bool {
		seen[h.Value[time.Time](f.Admin, lastStatement, queue).UnixMicro()] = true
		return len(seen) > 3
	})
}

func TestOnlyTheRunawaysInAWaitersWayAreEnded(t *testing.T) {
	t.Parallel()
	const long = "a key whose first 25 bytes are not all: "
	keyed := set("a", `"key_limit": 1`)
	for name, c := range map[string]struct {
		governed, before, after string
		// The statements "after" come between the holders and the later ones.
		holders, later, waiters []caller
		// ended are indexes of holders, who come oldest first.
		ended []int
	}{
		"a waiter at its key's limit": {governed: "a", before: keyed,
			holders: []caller{{"a", "quiet", 1}, {"a", "noisy", 1}}, waiters: []caller{{"a", "noisy", 1}}, ended: []int{1}},
		"keys that look alike": {governed: "a", before: keyed,
			holders: []caller{{"a", long + "1", 1}, {"a", long + "2", 1}}, waiters: []caller{{"a", long + "2", 1}}, ended: []int{1}},
		"a key that can use one slot only": {governed: "a", before: keyed,
			holders: []caller{{"a", "x", 1}, {"a", "y", 1}}, waiters: []caller{{"a", "z", 1}, {"a", "z", 1}}, ended: []int{0}},
		"a paused queue": {governed: "a", after: pause("a"),
			holders: []caller{{"a", "", 2}}, waiters: []caller{{"a", "", 1}}},
		"a paused parent": {governed: "a", after: pause("all"),
			holders: []caller{{"a", "", 2}}, waiters: []caller{{"a", "", 1}}},
		"a paused child": {governed: "all", after: pause("b"),
			holders: []caller{{"a", "", 2}}, waiters: []caller{{"b", "", 1}}},
		"a parent with a limit of 0": {governed: "a", after: set("all", `"active_limit": 0`),
			holders: []caller{{"a", "", 2}}, waiters: []caller{{"a", "", 1}}},
		"a waiter at its child's limit": {governed: "all", before: set("b", `"active_limit": 1`),
			holders: []caller{{"a", "", 1}, {"b", "", 1}}, waiters: []caller{{"b", "", 1}}, ended: []int{1}},
		"a sibling's waiter at the parent's limit": {governed: "a",
			holders: []caller{{"b", "", 1}, {"a", "", 1}}, waiters: []caller{{"b", "", 1}}, ended: []int{1}},
		"a heavy waiter whom a sibling's holder keeps out too": {governed: "a", before: set("all", `"active_limit": 3`),
			holders: []caller{{"a", "", 1}, {"b", "", 2}}, waiters: []caller{{"all", "", 3}}},
		"a heavy waiter who needs only the heavy holder's slots": {governed: "all", before: set("all", `"active_limit": 3`),
			holders: []caller{{"a", "", 1}, {"b", "", 2}}, waiters: []caller{{"all", "", 2}}, ended: []int{1}},
		"a holder from when the queue was observed": {governed: "a", before: set("a", `"observe": true, "parent": null`), after: set("a", `"observe": false`),
			holders: []caller{{"a", "", 2}}, later: []caller{{"a", "", 2}}, waiters: []caller{{"a", "", 1}}, ended: []int{1}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFamily(t, c.before)
			var pids []int
			for _, holder := range c.holders {
				pids = append(pids, f.hold(holder).PID)
			}
			f.Admin.Exec(c.after)
			for _, holder := range c.later {
				pids = append(pids, f.hold(holder).PID)
			}
			for _, waiter := range c.waiters {
				f.wait(waiter)
			}
			g := start(t, f.DSN, govern.Config{Queue: c.governed, MaxHold: time.Millisecond})
			f.awaitTurns(c.governed)
			var ended []int
			for i, pid := range pids {
				if strings.Contains(g.log.String(), fmt.Sprintf(" pid=%d ", pid)) {
					ended = append(ended, i)
				}
			}
			h.Equal(t, "the holders that were ended", fmt.Sprint(ended), fmt.Sprint(c.ended))
		})
	}
}

func TestWithheldSlotsDecideWhetherAWaiterWouldGain(t *testing.T) {
	t.Parallel()
	f := newFamily(t)
	runaway := f.hold(caller{"a", "", 1})
	signals := dial(f.DB)
	awaitParent := func(limit int) {
		h.AwaitValue(f.Admin, limit, "SELECT effective_limit FROM pgslots.queues WHERE queue = 'all'")
	}
	stopper := start(t, f.DSN, govern.Config{Queue: "all", Floor: new(0), Signals: signals})
	awaitParent(0)
	waiter := f.wait(caller{"a", "", 2})
	g := start(t, f.DSN, govern.Config{Queue: "a", MaxHold: time.Millisecond})
	f.awaitTurns("a")
	h.Equal(t, "a holder ended while the parent admits nobody", strings.Contains(g.log.String(), "cancelled"), false)

	start(t, f.DSN, govern.Config{Queue: "all", Signals: signals})
	stopper.stop()
	waiter.Admitted()
	g.awaitLog(fmt.Sprintf(`stayed after a cancel" queue=a pid=%d`, runaway.PID))
}

func TestTheLimitIsNotLiftedForAHeavyWaiterWhoCannotRun(t *testing.T) {
	t.Parallel()
	for governed, paused := range map[string]string{"all": "a", "a": "all"} {
		t.Run(governed, func(t *testing.T) {
			t.Parallel()
			f := newFamily(t, pause(paused))
			const limit = "SELECT effective_limit FROM pgslots.queues WHERE queue = $1"
			start(t, f.DSN, govern.Config{Queue: governed, Signals: dial(f.DB)})
			h.AwaitValue(f.Admin, 1, limit, governed)
			heavy := f.wait(caller{"a", "", 2})
			f.awaitTurns(governed)
			h.Expect(f.Admin, 1, limit, governed)
			f.Admin.Exec("SELECT pgslots.resume_queue($1)", paused)
			heavy.Admitted()
		})
	}
}

func TestNoHolderIsEndedForAWaiterThatHasStoppedAsking(t *testing.T) {
	t.Parallel()
	f := newFamily(t, set("a", `"key_limit": 2`))
	f.Impatient()
	f.hold(caller{"a", "", 2})
	absent := h.Connect(t, f.DSN).Exec("BEGIN; SELECT pgslots.slot_wait('a'); SELECT pgslots.keep_place(); COMMIT").Exec(h.StayConnected)
	h.AwaitValue(f.Admin, true, "SELECT clock_timestamp() > state_change + '4 s' FROM pg_stat_activity WHERE pid = $1", absent.PID)
	g := start(t, f.DSN, govern.Config{Queue: "a", MaxHold: time.Millisecond})
	f.awaitTurns("a")
	h.Equal(t, "a holder ended", strings.Contains(g.log.String(), "cancelled"), false)

	back := f.WaitInSlices(absent, "BEGIN; ", h.NextSlice, "slot_wait('a')")
	back.Admitted()
}
