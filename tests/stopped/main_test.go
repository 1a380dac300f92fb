// Package stopped_test shows that a client that stops, or whose host vanishes, stops nobody else.
package stopped_test

import (
	"context"
	"flag"
	"sync"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/pgtest"
)

func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	h.Main(m)
}

// crowd bounds the cases that run at once. They mostly sleep, so there are far more of them than cores.
var crowd = make(chan struct{}, 90)

// sideBySide runs a subtest in the background.
func sideBySide(t *testing.T, group *sync.WaitGroup, name string, test func(*testing.T)) {
	group.Go(func() {
		crowd <- struct{}{}
		defer func() { <-crowd }()
		t.Run(name, test)
	})
}

// queues makes that many roles, each with a limit of one, in one transaction: every change of the rules wakes all waiters.
func queues(db *h.DB, count int, idleTimeout string) (roles []pgtest.Role) {
	var names []string
	for range count {
		role := db.Role("client")
		roles, names = append(roles, role), append(names, role.Name)
	}
	db.Admin.Exec("BEGIN").Exec("SELECT pgslots.set_role_limit(name, 1) FROM unnest($1::text[]) name", names)
	if idleTimeout != "" {
		db.Admin.Exec("SELECT pgslots.alter_queue(name, idle_timeout => $2::text::interval) FROM unnest($1::text[]) name", names, idleTimeout)
	}
	db.Admin.Exec("COMMIT")
	return roles
}

// acquire takes the slot within the timeout, and may then be idle for any time.
func acquire(timeout string) string {
	return "BEGIN; SELECT slot_acquire(timeout => '" + timeout + "'); SET LOCAL idle_in_transaction_session_timeout = 0"
}

// start runs a client until the test ends.
func start(t *testing.T, k kind, r *relay, role pgtest.Role, work job) <-chan error {
	ctx, stop := context.WithCancel(context.Background())
	run, done := k.prepare(t, r, role), make(chan struct{})
	t.Cleanup(func() {
		stop()
		r.close()
		h.Receive(t, "the client's end", done)
	})
	return h.Go(func() error {
		defer close(done)
		return run(ctx, work)
	})
}
