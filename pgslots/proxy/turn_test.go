package proxy_test

import (
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

func TestATurnKeepsTheSlotUntilTheQueueOrTheKeyChanges(t *testing.T) {
	s := newScene(t, 1, proxy.Config{Turn: time.Hour})
	s.Admin.Exec("CREATE FUNCTION move_to(text) RETURNS text RETURN set_config('app.tenant', $1, false)").
		Exec("SELECT pgslots.create_queue('jobs', 1), pgslots.bind_role_when('jobs', $1, 'pgslots.tag.job', '*')", s.role.Name).
		Exec(`SELECT pgslots.configure_queue($1, '{"key_from": "app.tenant"}')`, s.role.Name)
	client := s.client().Exec("TABLE items")
	// One of the client's own key would wait in that key's line, which another key may pass.
	waiter := s.WaitIn(s.Connect(s.role).Exec("SET app.tenant = a"), h.Acquire)
	client.Exec("TABLE items /*controller:a*/").Exec("BEGIN").Exec("TABLE items").Exec("COMMIT").Exec("SELECT move_to('b')")
	s.AwaitCounts(1, 1)
	behind := s.WaitIn(client, "TABLE items")
	waiter.Admitted().Exec("COMMIT")
	behind.Admitted()

	const ticket = "SELECT coalesce(string_agg(queue || ' ' || coalesce(key, ''), ', '), '') FROM pgslots.tickets"
	h.Expect(s.Admin, s.role.Name+" b", ticket)
	client.Exec("TABLE items /*job:a*/")
	h.Expect(s.Admin, "jobs ", ticket)
	client.Exec("TABLE items").Exec("BEGIN").Exec("SET LOCAL app.tenant = c")
	h.Expect(s.Admin, "", ticket)
	client.Exec("TABLE items")
	h.Expect(s.Admin, s.role.Name+" c", ticket)
	client.Exec("COMMIT")
	s.AwaitNoLocks()

	// Whatever drops the slot ends the turn, or the next transaction would work without one.
	for _, sql := range []string{"DISCARD ALL", "SELECT pg_advisory_unlock_all() FROM (SELECT count(*) FROM items) i"} {
		client.Exec("TABLE items").Exec(sql)
		h.Expect(client, 1, "SELECT count(*) FROM pgslots.tickets, (SELECT count(*) FROM items) i")
	}
}

func TestASlotIdlesForOneTurnAtMost(t *testing.T) {
	s := newScene(t, 1, proxy.Config{Turn: 100 * time.Millisecond})
	client := s.client().Exec("TABLE items")
	s.Hold(s.role).Exec("COMMIT")
	client.Exec("TABLE items").Exec("BEGIN READ ONLY")
	s.Hold(s.role).Exec("COMMIT")
	client.Fails("25006", "INSERT INTO items VALUES (1)")
	client.Exec("ROLLBACK")
	s.AwaitNoLocks()
}

func TestTurnsKeepToTheLimit(t *testing.T) {
	s := newScene(t, 2, proxy.Config{Turn: 30 * time.Millisecond})
	gauge := s.Gauge(2)
	var clients errgroup.Group
	for range 5 {
		client := s.client()
		clients.Go(func() (err error) {
			for _, sql := range []string{"SELECT work()", "BEGIN", "SELECT work()", "COMMIT", "SELECT work()", "SELECT 1", "SELECT work()", "SELECT work()"} {
				if err == nil {
					err = client.Try(sql)
				}
			}
			return err
		})
	}
	h.Check(t, clients.Wait())
	gauge.LimitHeld(25)
	s.AwaitNoLocks()
}
