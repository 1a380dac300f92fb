package proxy_test

import (
	"testing"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/proxy"
)

// wantLock returns once the session is blocked on an advisory lock of the application's.
func (s scene) wantLock(session *h.Session) <-chan error {
	locked := session.Start("SELECT pg_advisory_lock(42), pg_advisory_unlock(42)")
	h.AwaitValue(s.Admin, 1, "SELECT count(*) FROM pg_locks WHERE pid = $1 AND objid = 42 AND NOT granted", session.PID)
	return locked
}

func TestAWaiterGoesAheadOnceAHolderWaitsForItButNotForABystander(t *testing.T) {
	s := newSleepyScene(t, 1, proxy.Config{})
	client := s.client().Exec("SELECT pg_advisory_lock(42)")
	holder := s.Hold(s.role)
	waiter := s.WaitIn(client, "INSERT INTO items VALUES (1)")
	bystanders := s.wantLock(h.Connect(t, s.DSN))
	s.StaysAtHead(waiter, 3500*time.Millisecond)
	holders := s.wantLock(holder)
	waiter.Admitted()
	s.AwaitCounts(1, 0)
	client.Exec("SELECT pg_advisory_unlock(42)")
	h.Check(t, h.Receive(t, "the bystander's lock", bystanders))
	h.Check(t, h.Receive(t, "the holder's lock", holders))
	h.Equal(t, "notices", len(client.Notices), 0)
	s.WaitIn(client, work)
}

func TestAWaiterGoesAheadForAHolderOfItsFamilyInEveryState(t *testing.T) {
	s := newScene(t, 5, proxy.Config{})
	sibling := s.LimitedRole(5)
	s.Admin.Exec("SELECT pgslots.create_queue('total', 1)").
		Exec(`SELECT pgslots.configure_queue(name, '{"parent": "total"}') FROM unnest($1::text[]) name`, []string{s.role.Name, sibling.Name})
	for before, want := range map[string]string{
		"SET work_mem = '2MB'": "Ready:I", "SELECT 1": "Ready:I", "BEGIN": "Ready:T", "BEGIN; SELECT 1": "Ready:T",
	} {
		client := connectRaw(t, s.dsn(s.role.DSN))
		client.send(simple("SELECT pg_advisory_lock(42)")).until("Ready")
		holder := s.Hold(sibling)
		if want == "Ready:T" {
			client.send(simple(before)).until("Ready")
		} else {
			client.send(extended(before))
		}
		client.send(extended("TABLE items"), syncPoint)
		s.AwaitCounts(2, 2)
		locked := s.wantLock(holder)
		h.Contains(t, client.until("Ready"), "ParseComplete, BindComplete, SELECT 0, "+want)
		client.send(simple("SELECT pg_advisory_unlock(42); ROLLBACK")).until("Ready")
		h.Check(t, h.Receive(t, "the holder's lock", locked))
		holder.Exec("COMMIT")
		s.AwaitNoLocks()
	}
}

func TestAWaitBeforeASyncFailsAsTheClientsOwnStatement(t *testing.T) {
	s := newScene(t, 0, proxy.Config{})
	s.Admin.Exec("REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC")
	client := connectRaw(t, s.dsn(s.role.DSN))
	const ping = "ParseComplete, BindComplete, [1], SELECT 1, "
	client.send(extended("SELECT 1"), extended("INSERT INTO items VALUES (1)"), syncPoint)
	s.AwaitCounts(0, 1)
	s.Admin.Exec("SELECT pgslots.alter_queue($1, queue_timeout => '1ms')", s.role.Name)
	client.expect(ping + "Error:55Q01, Ready:I")
	client.send(extended("SELECT 1"), simple("INSERT INTO items VALUES (1)")).expect(ping + "Error:55Q01, Ready:I")
	client.send(extended("SELECT 1"), simple("BEGIN; INSERT INTO items VALUES (1)")).expect(ping + "Error:55Q01, Ready:E")
	s.SetLimit(s.role, 1)
	client.send(simple("ROLLBACK")).expect("ROLLBACK, Ready:I")
	client.send(extended("SELECT 1"), extended("TABLE items"), syncPoint).expect(ping + "ParseComplete, BindComplete, SELECT 0, Ready:I")
	s.AwaitNoLocks()
}
